// Chooses the rows that enter a cache, as common/admission.h describes. Two stable sorts queue the
// misses up, by worth and then by set. A warp then takes each set, with a lane for each way.
#include "cuda/device.cuh"
#include "cuda/sort_space.h"

namespace jtbe::cuda {
namespace {

static_assert(kWays == kWarp);
// Stands for the worth of a row that is no miss.
constexpr int32_t kNoMiss = -1;

// Records each wanted row's use, and gives the sort the worths of those that miss.
// Grid: any size.
__global__ void __launch_bounds__(kThreads)
    RecordUsesKernel(const __grid_constant__ Admission work, int32_t* worths, Pairs pairs) {
  ForItems(work.size, [&](int32_t i) {
    int32_t worth = kNoMiss;
    if (work.IsRow(i)) {
      const auto* tags = reinterpret_cast<const FourTags*>(work.tags);
      const int32_t line = FindLine(tags, work.sets, work.rows[i]);
      const uint32_t recorded = work.RecordUse(i, line);
      if (line < 0) worth = static_cast<int32_t>(recorded);
    }
    work.lines[i] = -1;
    work.evicted[i] = -1;
    worths[i] = worth;
    pairs.keys[i] = kMaxWorth - Max(worth, 0);
    pairs.values[i] = i;
  });
  ForItems(work.tables * kCacheCounters, [&](int32_t i) { work.counters[i] = 0; });
}

// Gives the sort each miss's set. Other rows go last.
// Grid: any size.
__global__ void __launch_bounds__(kThreads)
    SetsKernel(const __grid_constant__ Admission work, const int32_t* worths, Pairs pairs) {
  ForItems(work.size, [&](int32_t at) {
    const int32_t i = pairs.values[at];
    pairs.keys[at] = worths[i] == kNoMiss ? work.sets : SetOf(work.sets, work.rows[i]);
  });
}

// Offers each way of a set to the miss whose turn is the way's rank. The set's misses start at
// `first` in the queue. Every lane of a warp must call it.
JTBE_DEVICE void FillSet(const Admission& work, const int32_t* worths, Pairs queue, int32_t first) {
  const int way = threadIdx.x % kWarp;
  const uint32_t set = queue.keys[first];
  const int32_t line = set * kWays + way;
  const uint32_t score = work.Score(line);
  int32_t rank = 0;
  uint32_t price = work.Price(score);
  for (int other = 0; other < kWays; ++other) {
    const uint32_t its_score = __shfl_sync(kWholeWarp, score, other, kWarp);
    if (its_score > score || (its_score == score && other >= way)) continue;
    ++rank;
    price = Max(price, work.Price(its_score));
  }
  if (rank >= work.size - first || queue.keys[first + rank] != set) return;
  const int32_t i = queue.values[first + rank];
  if (static_cast<uint32_t>(worths[i]) >= price) work.Admit(i, line);
}

// Grid: any size. A warp looks at each place in the queue, and takes the sets that start there.
__global__ void __launch_bounds__(kThreads)
    FillSetsKernel(const __grid_constant__ Admission work, const int32_t* worths, Pairs queue) {
  constexpr int kWarps = kThreads / kWarp;
  for (int64_t at = blockIdx.x * kWarps + threadIdx.x / kWarp; at < work.size;
       at += gridDim.x * kWarps) {
    const uint32_t set = queue.keys[at];
    if (set == static_cast<uint32_t>(work.sets)) return;
    if (at == 0 || queue.keys[at - 1] != set)
      FillSet(work, worths, queue, static_cast<int32_t>(at));
  }
}

// Grid: any size. The rows rise, so a warp's are mostly of one table, and it adds them up first.
__global__ void __launch_bounds__(kThreads)
    CacheCountersKernel(const __grid_constant__ Admission work, const int32_t* worths) {
  const Group warp(kWarp);
  for (int64_t first = int64_t{blockIdx.x} * kThreads; first < work.size;
       first += int64_t{gridDim.x} * kThreads) {
    const auto i = static_cast<int32_t>(Min<int64_t>(first + threadIdx.x, work.size - 1));
    const bool is_row = first + threadIdx.x < work.size && work.IsRow(i);
    const int32_t table = work.TableOf(i), first_table = warp.FromFirst(table);
#pragma unroll
    for (int counter = 0; counter < kCacheCounters; ++counter) {
      const uint32_t count =
          is_row ? work.Counted(i, worths[i] != kNoMiss, CacheCounter{counter}) : 0;
      const uint32_t shared = warp.Sum(table == first_table ? count : 0);
      const uint32_t added = warp.lane == 0 ? shared : table == first_table ? 0 : count;
      auto* total = reinterpret_cast<uint32_t*>(work.counters) + table * kCacheCounters + counter;
      if (added != 0) atomicAdd(total, added);
    }
  }
}

}  // namespace

void LaunchAdmit(cudaStream_t stream, const Admission& work, char* workspace) {
  SortSpace space(workspace, work.size);
  int32_t* worths = space.extra();
  const int blocks = Blocks(CeilDiv(work.size, kThreads), CurrentTuning());
  Launch<RecordUsesKernel>("record uses", blocks, kThreads, stream, work, worths, space.pairs());
  if (work.size == 0) return;
  space.Sort(stream, kMaxWorth);
  Launch<SetsKernel>("sets", blocks, kThreads, stream, work, worths, space.pairs());
  space.Sort(stream, work.sets);
  Launch<FillSetsKernel>("fill sets", blocks, kThreads, stream, work, worths, space.pairs());
  Launch<CacheCountersKernel>("cache counters", blocks, kThreads, stream, work, worths);
}

}  // namespace jtbe::cuda
