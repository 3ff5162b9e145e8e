// Copies chosen rows between two arrays, either of which may be in host memory.
#include "cuda/device.cuh"

namespace jtbe::cuda {
namespace {

// Grid: any size, as its threads loop over the rows' words of kBytes. Neighbouring threads take
// neighbouring words, so a row crosses the bus in one piece.
template <int kBytes>
__global__ void __launch_bounds__(kThreads) MoveKernel(const Move move) {
  const int64_t words = move.row_bytes / kBytes;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < move.count * words;
       i += int64_t{gridDim.x} * kThreads) {
    const int64_t entry = i / words, at = i % words * kBytes;
    if (!move.IsWithin(entry)) continue;
    uint32_t word[CeilDiv(kBytes, 4)];
    LoadWords<kBytes>(move.From(entry) + at, word);
    StoreWords<kBytes>(move.To(entry) + at, word);
  }
}

template <int kBytes>
void MoveInWords(cudaStream_t stream, const Move& move) {
  const int64_t tiles = CeilDiv<int64_t>(move.count * (move.row_bytes / kBytes), kThreads);
  Launch<MoveKernel<kBytes>>("move", Blocks(tiles, CurrentTuning()), kThreads, stream, move);
}

}  // namespace

void LaunchMove(cudaStream_t stream, const Move& move) {
  // The widest word is used that both arrays and their rows are aligned to.
  const auto low_bits = reinterpret_cast<uintptr_t>(move.target) |
                        reinterpret_cast<uintptr_t>(move.source) | move.row_bytes;
  if (low_bits % 16 == 0) return MoveInWords<16>(stream, move);
  if (low_bits % 4 == 0) return MoveInWords<4>(stream, move);
  if (low_bits % 2 == 0) return MoveInWords<2>(stream, move);
  MoveInWords<1>(stream, move);
}

}  // namespace jtbe::cuda
