// The kernels that prepare a call's work. PrepareKernel alone is enough unless the call has many
// offsets or inputs.
#include <algorithm>

#include "cuda/tiling.cuh"

namespace jtbe::cuda {
namespace {

// Words to write to the start of the workspace. They travel as a kernel's parameter, which is the
// one way to the device that a CUDA graph replays by value.
template <int N>
struct Upload {
  uint64_t* to;
  int32_t count;
  uint64_t words[N];

  Upload(std::span<const uint64_t> from, uint64_t* to)
      : to(to), count(static_cast<int32_t>(from.size())), words{} {
    std::copy(from.begin(), from.end(), words);
  }
  JTBE_DEVICE void Copy() const {
    for (int32_t i = threadIdx.x; i < count; i += kThreads) to[i] = words[i];
  }
};

// A launch copies all its parameters, so most calls take a small kernel. The large one holds some
// 400 inputs or stacks.
constexpr int kSmallUpload = 432, kLargeUpload = 4016;
static_assert(sizeof(Work) + sizeof(Upload<kSmallUpload>) + 8 <= 4096);
static_assert(sizeof(Work) + sizeof(Upload<kLargeUpload>) + 8 <= 32764, "CUDA's limit");

// Uploads words that no PrepareKernel takes along.
// Grid: one block.
template <int N>
__global__ void __launch_bounds__(kThreads) UploadKernel(const __grid_constant__ Upload<N> upload) {
  upload.Copy();
}

// Zeroes what later kernels add to or may skip, apart from the weights' gradients.
JTBE_DEVICE void ClearScratch(const Work& work, int64_t thread, int64_t threads) {
  for (int64_t i = thread; i < work.capacity; i += threads) {
    work.lengths[i] = 0;
    if (work.squares) work.squares[i] = 0.0f;
    const ColumnPass& pass = work.columns;
    for (int32_t sum = 0; sum < pass.measured; ++sum)
      pass.new_sums[sum * int64_t{pass.entries} + i] = 0.0f;
    if (pass.new_range) pass.SetRange(static_cast<int32_t>(i), {0.0f, 0.0f, 0.0f});
  }
  for (int64_t i = thread; i < work.num_tickets; i += threads) work.tickets[i] = 0;
}

// The first block uploads, and all blocks zero what later kernels add to or may skip. If it
// `assigns_tiles`, the first block also checks all the offsets and then does so. Otherwise all
// blocks share the check, and leave their findings to TilingKernel.
// Grid: x divides an id batch's offsets and gradients, and y divides the id batches.
template <int N>
__global__ void __launch_bounds__(kThreads)
    PrepareKernel(const __grid_constant__ Work work, const __grid_constant__ Upload<N> upload,
                  bool has_offsets, bool assigns_tiles) {
  // The other blocks cannot wait for the upload, so all read the id batches from its source.
  const IdBatch* id_batches = work.id_batches;
  if (upload.count > 0) {
    id_batches = reinterpret_cast<const IdBatch*>(
        upload.words + (reinterpret_cast<uint64_t*>(work.id_batches) - upload.to));
  }
  const uint32_t block = blockIdx.y * gridDim.x + blockIdx.x;
  if (block == 0) upload.Copy();

  const uint32_t first = blockIdx.x * kThreads + threadIdx.x, stride = gridDim.x * kThreads;
  int32_t findings = 0;
  if (!assigns_tiles || work.op == Op::kWeightGrad) {
    for (int32_t p = blockIdx.y; p < work.in.num_id_batches; p += gridDim.y) {
      const IdBatch id_batch = id_batches[p];
      if (!assigns_tiles) findings |= CheckOffsets(work, id_batch, first, stride);
      const uint32_t grads = id_batch.weight_grads ? id_batch.shards * id_batch.capacity : 0;
      for (uint32_t i = first; i < grads; i += stride) id_batch.weight_grads[i] = 0.0f;
    }
  }
  ClearScratch(work, block * kThreads + threadIdx.x, gridDim.y * stride);

  if (!assigns_tiles) {
    findings = ShareFindings(findings);
    if (threadIdx.x == 0) work.findings[block] = findings;
  } else if (block == 0) {
    for (int32_t p = 0; has_offsets && p < work.in.num_id_batches; ++p) {
      findings |= CheckOffsets(work, id_batches[p], threadIdx.x, kThreads);
    }
    AssignTiles(work, findings);
  }
}

// Assigns the tiles of a call whose offsets PrepareKernel's blocks have checked together.
// Grid: one block.
__global__ void __launch_bounds__(kThreads)
    TilingKernel(const __grid_constant__ Work work, int32_t prepare_blocks) {
  int32_t findings = 0;
  for (int32_t i = threadIdx.x; i < prepare_blocks; i += kThreads) findings |= work.findings[i];
  AssignTiles(work, findings);
}

template <int N>
void PrepareAndTile(cudaStream_t stream, const Work& work, const Upload<N>& upload,
                    std::span<const IdBatch> id_batches) {
  constexpr int64_t kBlockElements = 4 * kThreads;
  int64_t largest_batch = 0, to_check = 0;
  bool has_offsets = false;
  for (const IdBatch& id_batch : id_batches) {
    const int64_t offsets = id_batch.offsets ? id_batch.shards * (int64_t{id_batch.bags} + 1) : 0;
    const int64_t grads = id_batch.weight_grads ? int64_t{id_batch.shards} * id_batch.capacity : 0;
    largest_batch = Max(largest_batch, Max(offsets, grads));
    // One block would take the id batches in turn, so even a small one costs it a round of loads.
    to_check += Max(offsets, kBlockElements);
    if (offsets > 0) has_offsets = true;
  }
  const bool assigns_tiles = !has_offsets || to_check <= work.tuning.merged_offsets;

  const int64_t most = Min(kMaxPrepareBlocks, work.tuning.max_blocks);
  const int64_t rows = largest_batch > 0 ? Min<int64_t>(id_batches.size(), most) : 1;
  const int64_t elements = Max(largest_batch, Max<int64_t>(work.capacity, work.num_tickets) / rows);
  const int64_t columns = Clamp<int64_t>(CeilDiv(elements, kBlockElements), 1, most / rows);
  const dim3 grid(static_cast<unsigned>(columns), static_cast<unsigned>(rows));
  Launch<PrepareKernel<N>>("prepare", grid, kThreads, stream, work, upload, has_offsets,
                           assigns_tiles);
  if (assigns_tiles) return;
  Launch<TilingKernel>("tiling", 1, kThreads, stream, work, static_cast<int32_t>(rows * columns));
}

}  // namespace

void LaunchUpload(cudaStream_t stream, std::span<const uint64_t> words, uint64_t* target) {
  if (words.size() <= kSmallUpload) {
    const Upload<kSmallUpload> upload(words, target);
    return Launch<UploadKernel<kSmallUpload>>("upload", 1, kThreads, stream, upload);
  }
  for (size_t i = 0; i < words.size(); i += kLargeUpload) {
    const auto some = words.subspan(i, Min<size_t>(kLargeUpload, words.size() - i));
    const Upload<kLargeUpload> upload(some, target + i);
    Launch<UploadKernel<kLargeUpload>>("upload", 1, kThreads, stream, upload);
  }
}

void LaunchPrepare(cudaStream_t stream, const Work& work, std::span<const uint64_t> words,
                   std::span<const IdBatch> id_batches) {
  auto* target = reinterpret_cast<uint64_t*>(work.status);
  if (words.size() > kLargeUpload) {
    LaunchUpload(stream, words, target);
    words = {};
  }
  if (words.size() <= kSmallUpload) {
    PrepareAndTile(stream, work, Upload<kSmallUpload>(words, target), id_batches);
  } else {
    PrepareAndTile(stream, work, Upload<kLargeUpload>(words, target), id_batches);
  }
}

}  // namespace jtbe::cuda
