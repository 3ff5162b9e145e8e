// Fills a new table.
#include "cuda/device.cuh"

namespace jtbe::cuda {
namespace {

// Grid: any size, as its blocks loop over the rows. Each row gets up to one warp.
__global__ void __launch_bounds__(kThreads)
    FillKernel(const Fill* fills, int32_t num_fills, const FillTarget target) {
  const int lanes = Min(target.dim, kWarp), groups = kThreads / lanes;
  const int group = threadIdx.x / lanes;
  if (group >= groups) return;
  for (int64_t row = int64_t{blockIdx.x} * groups + group; row < target.rows;
       row += int64_t{gridDim.x} * groups) {
    const auto index = static_cast<int32_t>(row);
    FillRow(FindFill(fills, num_fills, index), index, target.dim, threadIdx.x % lanes, lanes,
            target.data + row * target.dim);
  }
}

}  // namespace

void LaunchFill(cudaStream_t stream, const Fill* fills, int32_t num_fills,
                const FillTarget& target) {
  const int64_t tiles = CeilDiv<int64_t>(int64_t{target.rows} * target.dim, 4 * kThreads);
  Launch<FillKernel>("fill", Blocks(tiles, CurrentTuning()), kThreads, stream, fills, num_fills,
                     target);
}

}  // namespace jtbe::cuda
