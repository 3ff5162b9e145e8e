// The radix sort of an update's entries, which is CUB's.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jtbe::cuda {

// Returns an upper bound on the sort's scratch, since CUB's own query needs a device. CUB takes 1
// KiB for each tile of over 4,000 keys, and a few KiB of histograms.
constexpr int64_t SortScratchBytes(int64_t count) { return count + (64 << 10); }

struct Pairs {
  uint32_t* keys;
  uint32_t* values;
};

// Sorts stably by the low `bits` of the keys. Returns `pairs` or `spare`, whichever has the result.
Pairs Sort(cudaStream_t stream, Pairs pairs, Pairs spare, int32_t count, int bits, void* scratch);

// Loads the sort's kernels on the current device.
void LoadSort(cudaStream_t stream);

}  // namespace jtbe::cuda
