// Packs and unpacks the blocks of common/blocks.h.
#include "cuda/data.cuh"

namespace jtbe::cuda {
namespace {

// Returns whether a thread can move four columns of any of a window's rows at once.
JTBE_DEVICE bool IsAligned(const Rows& window) {
  const uint64_t low_bits = reinterpret_cast<uintptr_t>(window.data) | window.stride_bytes;
  return low_bits % (4 * ElementBytes(window.format)) == 0;
}

// Writes W columns of one row of a block.
template <int W>
JTBE_DEVICE void CopyVector(const BlockCopies& work, const BlockCopy& block, int32_t row,
                            int32_t column) {
  Vec<W> sum{};
  for (int32_t i = 0; i < block.terms; ++i) {
    const Rows term = work.Term(block, i);
    const Vec<W> x = VisitData<W>(
        term.format, IsAligned(term), [&]<class E, class Aligned>(E, Aligned) JTBE_LAMBDA {
          return E::template Load<Aligned::value>(term.Row(row), column).Decode(term.format);
        });
    sum = i == 0 ? x : sum + x;
  }
  sum = Clip(sum, block.limit);
  if (block.is_scaled) sum = sum * *reinterpret_cast<const float*>(work.Scales(block).Row(row));
  const Rows target = work.Target(block);
  VisitData<W>(
      target.format, IsAligned(target), [&]<class E, class Aligned>(E, Aligned) JTBE_LAMBDA {
        E::Encode(sum, target.format).template Store<Aligned::value>(target.Row(row), column);
      });
}

// Grid: any size. Each block of floats is `parts` tiles, whose threads interleave along its rows.
__global__ void __launch_bounds__(kThreads)
    CopyBlocksKernel(const __grid_constant__ BlockCopies work, int32_t parts, ErrorWord* mailbox) {
  for (int64_t tile = blockIdx.x; tile < int64_t{work.num_blocks} * parts; tile += gridDim.x) {
    const BlockCopy block = work.blocks[tile / parts];
    if (!work.IsValid(block)) {
      if (threadIdx.x == 0) Post(mailbox, PackError(kMalformed, 0, 0));
      continue;
    }
    const int32_t width = VectorWidth(block.columns), vectors = block.columns / width;
    for (int64_t i = tile % parts * kThreads + threadIdx.x; i < int64_t{block.rows} * vectors;
         i += int64_t{parts} * kThreads) {
      const auto row = static_cast<int32_t>(i / vectors);
      const auto column = static_cast<int32_t>(i - int64_t{row} * vectors) * width;
      if (width == 4) {
        CopyVector<4>(work, block, row, column);
      } else {
        CopyVector<1>(work, block, row, column);
      }
    }
  }
}

}  // namespace

void LaunchCopyBlocks(cudaStream_t stream, const BlockCopies& work, int64_t target_size,
                      ErrorWord* mailbox) {
  // A thread takes some four vectors of a block of the mean size.
  constexpr int64_t kTileFloats = 4 * 4 * kThreads;
  const Tuning tuning = CurrentTuning();
  const int32_t parts = Blocks(CeilDiv(target_size / Max(work.num_blocks, 1), kTileFloats), tuning);
  const int blocks = Blocks(int64_t{work.num_blocks} * parts, tuning);
  Launch<CopyBlocksKernel>("copy blocks", blocks, kThreads, stream, work, parts, mailbox);
}

}  // namespace jtbe::cuda
