// The update of stacks that are all float32 with no cache, and the norm.
#include "cuda/chunks.cuh"

namespace jtbe::cuda {
namespace {

// Zeroes the sums, rows and tables in the spare room. XLA reads them along with the others, and
// though no result depends on them, a sanitizer would report each read of uninitialised memory.
// Grid: any size.
__global__ void __launch_bounds__(kThreads)
    ClearSpareSumsKernel(const RowGradients list, int32_t dim) {
  const int64_t first = int64_t{Clamp(*list.count, 0, list.room)} * dim;
  for (int64_t i = first + int64_t{blockIdx.x} * kThreads + threadIdx.x;
       i < int64_t{list.room} * dim; i += int64_t{gridDim.x} * kThreads) {
    list.sums[i] = 0.0f;
    if (i % dim == 0) list.rows[i / dim] = list.tables[i / dim] = 0;
  }
}

}  // namespace

void LaunchClearSpareSums(cudaStream_t stream, const Work& work, int32_t dim) {
  const int64_t tiles = int64_t{work.gradients.room} * dim / (4 * kThreads) + 1;
  Launch<ClearSpareSumsKernel>("spare_sums", Blocks(tiles, work.tuning), kThreads, stream,
                               work.gradients, dim);
}

void LaunchPlainStep(cudaStream_t stream, const Work& work, int64_t tiles) {
  LaunchPasses<Job::kPlainStep>(stream, work, tiles);
}

void LaunchNorm(cudaStream_t stream, const Work& work, int64_t tiles) {
  LaunchPasses<Job::kNorm>(stream, work, tiles);
}

}  // namespace jtbe::cuda
