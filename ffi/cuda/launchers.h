// The host functions that launch the kernels. Each .cu file defines one or two of them.
#pragma once

#include <cuda_runtime.h>

#include <span>

#include "common/admission.h"
#include "common/blocks.h"
#include "common/deduplicate.h"
#include "common/fill.h"
#include "common/index.h"
#include "common/move.h"
#include "cuda/work.h"

namespace jtbe::cuda {

// The work of the count handler. It adds `taken` to the step counter, and adds an update's counts
// of bounds errors, times `taken`, to the tables' counters.
struct Count {
  const int32_t* error_counts;  // [tables, kBoundsErrorKinds]
  const int32_t* taken;         // 1, or 0 for a step that was skipped.
  float* step;
  float* counters[kBoundsErrorKinds];  // Each is [tables, kCounterDigits].
  int32_t tables;
};

// These come in the order in which a call needs them. `tiles` only sizes the grid. `words` are to
// be uploaded to the start of the workspace, and hold a copy of `id_batches`.
void LaunchPrepare(cudaStream_t stream, const Work& work, std::span<const uint64_t> words,
                   std::span<const IdBatch> id_batches);
void LaunchLookup(cudaStream_t stream, const Work& work, Reader reader, int64_t tiles);
void LaunchLengths(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchWeightGrad(cudaStream_t stream, const Work& work, Reader reader, int64_t tiles);
void LaunchExpand(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchPlainStep(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchGeneralStep(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchColumnStep(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchNorm(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchClearSpareSums(cudaStream_t stream, const Work& work, int32_t dim);
void LaunchLocate(cudaStream_t stream, const Work& work, int64_t tiles);
void LaunchQueue(cudaStream_t stream, const Work& work, int64_t tiles);

// These serve dynamic tables, after LaunchPrepare. A claim's `workspace` is a ClaimSpace, for so
// many ids, and its stacks have so many groups.
void LaunchFind(cudaStream_t stream, const Work& work, const IndexOperands& index, int64_t tiles);
void LaunchReadAbsent(cudaStream_t stream, const Work& work, const IndexOperands& index,
                      int64_t tiles);
void LaunchClaim(cudaStream_t stream, const Work& work, const IndexOperands& index, int64_t tiles,
                 int64_t ids, int64_t groups, char* workspace);

// Each of these is a call by itself. Those with a workspace lay it out as a SortSpace.
void LaunchUpload(cudaStream_t stream, std::span<const uint64_t> words, uint64_t* target);
void LaunchCopyBlocks(cudaStream_t stream, const BlockCopies& work, int64_t target_size,
                      ErrorWord* mailbox);
void LaunchDeduplicate(cudaStream_t stream, const Deduplication& work, char* workspace);
void LaunchAdmit(cudaStream_t stream, const Admission& work, char* workspace);
void LaunchCount(cudaStream_t stream, const Count& count);
void LaunchMove(cudaStream_t stream, const Move& move);
void LaunchFill(cudaStream_t stream, const Fill* fills, int32_t num_fills,
                const FillTarget& target);

}  // namespace jtbe::cuda
