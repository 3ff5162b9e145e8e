// Deduplicates keys, as common/deduplicate.h describes. It sorts by each word in turn, from the
// least significant. A prefix sum then numbers the keys that differ from the one before.
#include "cuda/scan.cuh"
#include "cuda/sort_space.h"

namespace jtbe::cuda {
namespace {

// Gives the sort one word of each key, in the order so far. What is no key goes last.
// Grid: any size.
__global__ void __launch_bounds__(kThreads, 4)
    WordKernel(const __grid_constant__ Deduplication work, int word, Pairs pairs) {
  const bool is_first_sort = word == work.num_words - 1;
  ForItems(work.size, [&](int32_t at) {
    if (is_first_sort) pairs.values[at] = at;
    const int32_t i = pairs.values[at];
    const uint32_t no_key = word == 0 ? work.largest[0] + 1 : 0;
    pairs.keys[at] = work.IsKey(i) ? work.words[word][i] : no_key;
  });
}

// Returns this block's share of the sorted keys.
JTBE_DEVICE Range ShareOf(int32_t size) {
  const int64_t per_block = CeilDiv<int32_t>(size, gridDim.x), first = blockIdx.x * per_block;
  return {static_cast<int32_t>(Min<int64_t>(first, size)),
          static_cast<int32_t>(Min<int64_t>(first + per_block, size))};
}

// Returns whether a sorted key is the first of its equals.
JTBE_DEVICE bool IsFirst(const Deduplication& work, const uint32_t* order, int32_t at) {
  return work.IsKey(order[at]) && (at == 0 || !work.AreEqual(order[at], order[at - 1]));
}

// Counts the distinct keys that start in each block's share, and clears the results.
// Grid: up to kMaxScanBlocks.
__global__ void __launch_bounds__(kThreads, 4)
    CountKeysKernel(const __grid_constant__ Deduplication work, const uint32_t* order,
                    int32_t* block_counts) {
  ForItems(work.room, [&](int32_t place) {
    for (int word = 0; word < work.num_words; ++word)
      work.distinct[word][place] = work.largest[word] + 1;
    work.totals[place] = 0;
  });
  const Range share = ShareOf(work.size);
  int32_t count = 0;
  for (int64_t at = int64_t{share.begin} + threadIdx.x; at < share.end; at += kThreads) {
    count += IsFirst(work, order, static_cast<int32_t>(at)) ? 1 : 0;
  }
  Scanner<1> scanner;
  scanner.Before({count});
  if (threadIdx.x == 0) block_counts[blockIdx.x] = static_cast<int32_t>(scanner.total().x[0]);
}

// Numbers the distinct keys, and writes all the results.
// Grid: that of CountKeysKernel.
__global__ void __launch_bounds__(kThreads, 4)
    NumberKeysKernel(const __grid_constant__ Deduplication work, const uint32_t* order,
                     const int32_t* block_counts) {
  int32_t earlier = 0;
  for (uint32_t block = threadIdx.x; block < blockIdx.x; block += kThreads) {
    earlier += block_counts[block];
  }
  Scanner<1> scanner;
  scanner.Before({earlier});
  const Range share = ShareOf(work.size);
  for (int64_t first = share.begin; first < share.end; first += kThreads) {
    const bool exists = first + threadIdx.x < share.end;
    const auto at = static_cast<int32_t>(first + threadIdx.x);
    const bool is_first = exists && IsFirst(work, order, at);
    const auto place = static_cast<int32_t>(scanner.Before({is_first}).x[0]) - (is_first ? 0 : 1);
    if (!exists) continue;
    const int32_t i = order[at];
    const bool fits = work.IsKey(i) && place < work.room;
    work.entries[i] = fits ? place : -1;
    if (!fits) continue;
    if (is_first) work.Keep(place, i);
    atomicAdd(&work.totals[place], work.counts ? work.counts[i] : 1);
  }
}

}  // namespace

void LaunchDeduplicate(cudaStream_t stream, const Deduplication& work, char* workspace) {
  SortSpace space(workspace, work.size);
  const int blocks = Blocks(CeilDiv(work.size, kThreads), CurrentTuning());
  for (int word = work.num_words - 1; word >= 0 && work.size > 0; --word) {
    Launch<WordKernel>("word", blocks, kThreads, stream, work, word, space.pairs());
    space.Sort(stream, work.largest[word] + (word == 0 ? 1 : 0));
  }
  const uint32_t* order = space.pairs().values;
  const int scan_blocks = Min(blocks, kMaxScanBlocks);
  Launch<CountKeysKernel>("count keys", scan_blocks, kThreads, stream, work, order, space.extra());
  Launch<NumberKeysKernel>("number keys", scan_blocks, kThreads, stream, work, order,
                           space.extra());
}

}  // namespace jtbe::cuda
