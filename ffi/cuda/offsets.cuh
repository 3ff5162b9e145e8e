// Checks offsets, and repairs bad ones.
#pragma once

#include "cuda/scan.cuh"

namespace jtbe::cuda {

// The Findings among every `step`th of a part's offsets, from `first`.
JTBE_DEVICE int32_t CheckOffsets(const Work& work, const Part& part, uint32_t first,
                                 uint32_t step) {
  const uint32_t each = part.bags + 1, count = part.offsets ? part.shards * each : 0;
  int32_t findings = 0;
#pragma unroll 4
  for (uint32_t i = first; i < count; i += step) {
    // A shard's first offset is held against itself, so that both loads are unconditional.
    const int32_t offset = part.offsets[i], previous = part.offsets[i % each == 0 ? i : i - 1];
    if (offset < Max(previous, 0) || offset > part.capacity) findings |= kDisorder;
    if (int64_t{offset} - previous > work.tuning.slice_ids) findings |= kLongBag;
  }
  return findings;
}

// Gives every thread the Findings of them all.
JTBE_DEVICE int32_t ShareFindings(int32_t findings) {
  const bool disorder = __syncthreads_or(findings & kDisorder);
  const bool long_bag = __syncthreads_or(findings & kLongBag);
  return (disorder ? kDisorder : 0) | (long_bag ? kLongBag : 0);
}

// Slow, in one block, but only bad input comes here.
JTBE_DEVICE void RepairOffsets(const Work& work) {
  for (int32_t p = 0; p < work.in.num_parts; ++p) {
    const Part part = work.parts[p];
    if (!__syncthreads_or(CheckOffsets(work, part, threadIdx.x, kThreads) & kDisorder)) continue;
    int32_t* repaired = work.repaired + work.part_states[p].first_offset;
    const int32_t count = part.shards * (part.bags + 1);
    Scanner<1, Larger> scanner;
    for (int32_t base = 0; base < count; base += kThreads) {
      const int32_t i = base + threadIdx.x;
      const int32_t offset = i < count ? RepairOffset(part.offsets[i], 0, part.capacity) : 0;
      // The shard goes above the offset, so that the running maximum starts afresh with each.
      const int64_t shard = i / (part.bags + 1), own = shard << 32 | offset;
      const int64_t largest = Max(scanner.Before({own}).x[0], own);
      if (i < count) repaired[i] = static_cast<int32_t>(largest);
    }
    if (threadIdx.x == 0) {
      work.parts[p].offsets = repaired;
      work.part_states[p].disorder = 1;
    }
  }
}

}  // namespace jtbe::cuda
