#include <cub/device/device_radix_sort.cuh>

#include "cuda/sort.h"
#include "cuda/status.h"

namespace jtbe::cuda {
namespace {

// This is well above the most that CUB sorts in a single block, which is under 5,000.
constexpr int32_t kTrialCount = 1 << 14;

// The memory in which LoadSort runs its sorts.
struct alignas(256) Trial {
  uint32_t arrays[4][kTrialCount];
  char scratch[SortScratchBytes(kTrialCount)];
};
__device__ Trial trial;

}  // namespace

Pairs Sort(cudaStream_t stream, Pairs pairs, Pairs spare, int32_t count, int bits, void* scratch) {
  cub::DoubleBuffer<uint32_t> keys(pairs.keys, spare.keys), values(pairs.values, spare.values);
  size_t bytes = 0;
  Check(cub::DeviceRadixSort::SortPairs(nullptr, bytes, keys, values, count, 0, bits, stream),
        "the sort's query");
  if (bytes > static_cast<size_t>(SortScratchBytes(count))) {
    throw std::runtime_error("jtbe: CUB needs " + std::to_string(bytes) + " bytes to sort " +
                             std::to_string(count) + " ids, more than SortScratchBytes allows");
  }
  Check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, values, count, 0, bits, stream),
        "the sort");
  return {keys.Current(), values.Current()};
}

// CUB's kernels have no public names, so this runs each of its two methods once, on zeros.
void LoadSort(cudaStream_t stream) {
  void* address = nullptr;
  Check(cudaGetSymbolAddress(&address, trial), "loading the sort");
  Trial* memory = static_cast<Trial*>(address);
  for (int32_t count : {1, kTrialCount}) {
    Sort(stream, {memory->arrays[0], memory->arrays[1]}, {memory->arrays[2], memory->arrays[3]},
         count, 8, memory->scratch);
  }
}

}  // namespace jtbe::cuda
