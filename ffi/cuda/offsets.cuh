// Checks offsets, and repairs bad ones.
#pragma once

#include "common/offset_repair.h"
#include "cuda/scan.cuh"

namespace jtbe::cuda {

// Returns the Findings among an id batch's offsets first, first + stride, ...
JTBE_DEVICE int32_t CheckOffsets(const Work& work, const IdBatch& id_batch, uint32_t first,
                                 uint32_t stride) {
  const uint32_t per_shard = id_batch.bags + 1,
                 count = id_batch.offsets ? id_batch.shards * per_shard : 0;
  int32_t findings = 0;
#pragma unroll 4
  for (uint32_t i = first; i < count; i += stride) {
    // A shard's first offset is compared with itself, so that both loads are unconditional.
    const int32_t offset = id_batch.offsets[i],
                  previous = id_batch.offsets[i % per_shard == 0 ? i : i - 1];
    if (offset < Max(previous, 0) || offset > id_batch.capacity) findings |= kDisorder;
    if (int64_t{offset} - previous > work.tuning.slice_ids) findings |= kLongBag;
  }
  return findings;
}

// Returns the Findings of all the block's threads. Every thread must call it.
JTBE_DEVICE int32_t ShareFindings(int32_t findings) {
  const bool disorder = __syncthreads_or(findings & kDisorder);
  const bool long_bag = __syncthreads_or(findings & kLongBag);
  return (disorder ? kDisorder : 0) | (long_bag ? kLongBag : 0);
}

// Points each id batch whose offsets are in disorder at a repaired copy. It runs in one block,
// which is slow, but only bad input comes here.
JTBE_DEVICE void RepairOffsets(const Work& work) {
  for (int32_t p = 0; p < work.in.num_id_batches; ++p) {
    const IdBatch id_batch = work.id_batches[p];
    if (!__syncthreads_or(CheckOffsets(work, id_batch, threadIdx.x, kThreads) & kDisorder))
      continue;
    int32_t* repaired = work.repaired + work.id_batch_states[p].first_offset;
    const int32_t count = id_batch.shards * (id_batch.bags + 1);
    Scanner<1, Larger> scanner;
    for (int32_t base = 0; base < count; base += kThreads) {
      const int32_t i = base + threadIdx.x;
      const int32_t offset =
          i < count ? RepairOffset(id_batch.offsets[i], 0, id_batch.capacity) : 0;
      // The shard goes above the offset, so that the running maximum starts afresh with per_shard.
      const int64_t shard = i / (id_batch.bags + 1), tagged = shard << 32 | offset;
      const int64_t largest = Max(scanner.Before({tagged}).x[0], tagged);
      if (i < count) repaired[i] = static_cast<int32_t>(largest);
    }
    if (threadIdx.x == 0) {
      work.id_batches[p].offsets = repaired;
      work.id_batch_states[p].is_repaired = 1;
    }
  }
}

}  // namespace jtbe::cuda
