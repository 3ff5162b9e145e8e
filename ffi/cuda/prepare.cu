// The kernels that come before the work. One is enough unless a call has many offsets or inputs.
#include <algorithm>

#include "cuda/plan.cuh"

namespace jtbe::cuda {
namespace {

// The start of the workspace, or some of it. Kernel parameters are the one way to the device that a
// CUDA graph replays by value.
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
constexpr int kSmallUpload = 448, kLargeUpload = 4032;
static_assert(sizeof(Work) + sizeof(Upload<kSmallUpload>) + 8 <= 4096);
static_assert(sizeof(Work) + sizeof(Upload<kLargeUpload>) + 8 <= 32764, "CUDA's limit");

__global__ void __launch_bounds__(kThreads)
    UploadKernel(const __grid_constant__ Upload<kLargeUpload> upload) {
  upload.Copy();
}

// Grid: (blocks of a part, parts). The first block uploads, and all zero what later kernels add to
// or may skip. If it `plans`, the first block also checks all offsets and plans. Otherwise all
// blocks share the check, and leave their findings to PlanKernel.
template <int N>
__global__ void __launch_bounds__(kThreads)
    PrepareKernel(const __grid_constant__ Work work, const __grid_constant__ Upload<N> upload,
                  bool has_offsets, bool plans) {
  // The other blocks cannot wait for the upload, so all read the parts from its source.
  const Part* parts = work.parts;
  if (upload.count > 0) {
    parts = reinterpret_cast<const Part*>(upload.words +
                                          (reinterpret_cast<uint64_t*>(work.parts) - upload.to));
  }
  const uint32_t block = blockIdx.y * gridDim.x + blockIdx.x;
  if (block == 0) upload.Copy();

  const uint32_t first = blockIdx.x * kThreads + threadIdx.x, step = gridDim.x * kThreads;
  int32_t findings = 0;
  if (!plans || work.op == Op::kWeightGrad) {
    for (int32_t p = blockIdx.y; p < work.in.num_parts; p += gridDim.y) {
      const Part part = parts[p];
      if (!plans) findings |= CheckOffsets(work, part, first, step);
      const uint32_t grads = part.weight_grads ? part.shards * part.capacity : 0;
      for (uint32_t i = first; i < grads; i += step) part.weight_grads[i] = 0.0f;
    }
  }
  const int64_t thread = block * kThreads + threadIdx.x, threads = gridDim.y * step;
  for (int64_t i = thread; i < work.capacity; i += threads) {
    work.lengths[i] = 0;
    if (work.squares) work.squares[i] = 0.0f;
  }
  for (int64_t i = thread; i < work.num_tickets; i += threads) work.tickets[i] = 0;

  if (!plans) {
    findings = ShareFindings(findings);
    if (threadIdx.x == 0) work.findings[block] = findings;
  } else if (block == 0) {
    for (int32_t p = 0; has_offsets && p < work.in.num_parts; ++p) {
      findings |= CheckOffsets(work, parts[p], threadIdx.x, kThreads);
    }
    Plan(work, findings);
  }
}

// Grid: one block.
__global__ void __launch_bounds__(kThreads)
    PlanKernel(const __grid_constant__ Work work, int32_t prepare_blocks) {
  int32_t findings = 0;
  for (int32_t i = threadIdx.x; i < prepare_blocks; i += kThreads) findings |= work.findings[i];
  Plan(work, findings);
}

template <int N>
void PrepareAndPlan(cudaStream_t stream, const Work& work, const Upload<N>& upload,
                    std::span<const Part> parts) {
  constexpr int64_t kBlockElements = 4 * kThreads;
  int64_t largest_part = 0, to_check = 0;
  bool has_offsets = false;
  for (const Part& part : parts) {
    const int64_t offsets = part.offsets ? part.shards * (int64_t{part.bags} + 1) : 0;
    const int64_t grads = part.weight_grads ? int64_t{part.shards} * part.capacity : 0;
    largest_part = Max(largest_part, Max(offsets, grads));
    // One block would take the parts in turn, so even a small one costs it a round of loads.
    to_check += Max(offsets, kBlockElements);
    has_offsets |= offsets > 0;
  }
  const bool plans = !has_offsets || to_check <= work.tuning.merged_offsets;

  const int64_t most = Min(kMaxPrepareBlocks, work.tuning.max_blocks);
  const int64_t rows = largest_part > 0 ? Min<int64_t>(parts.size(), most) : 1;
  const int64_t elements = Max(largest_part, Max<int64_t>(work.capacity, work.num_tickets) / rows);
  const int64_t columns = Clamp<int64_t>(CeilDiv(elements, kBlockElements), 1, most / rows);
  const dim3 grid(static_cast<unsigned>(columns), static_cast<unsigned>(rows));
  Launch<PrepareKernel<N>>("prepare", grid, kThreads, stream, work, upload, has_offsets, plans);
  if (!plans)
    Launch<PlanKernel>("plan", 1, kThreads, stream, work, static_cast<int32_t>(rows * columns));
}

}  // namespace

void LaunchPlan(cudaStream_t stream, const Work& work, std::span<const uint64_t> words,
                std::span<const Part> parts) {
  auto* target = reinterpret_cast<uint64_t*>(work.status);
  if (words.size() > kLargeUpload) {
    for (size_t i = 0; i < words.size(); i += kLargeUpload) {
      const auto some = words.subspan(i, Min<size_t>(kLargeUpload, words.size() - i));
      Launch<UploadKernel>("upload", 1, kThreads, stream, Upload<kLargeUpload>(some, target + i));
    }
    words = {};
  }
  if (words.size() <= kSmallUpload) {
    PrepareAndPlan(stream, work, Upload<kSmallUpload>(words, target), parts);
  } else {
    PrepareAndPlan(stream, work, Upload<kLargeUpload>(words, target), parts);
  }
}

}  // namespace jtbe::cuda
