#include <cub/device/device_radix_sort.cuh>

#include "cuda/sort.h"
#include "cuda/status.h"

namespace jtbe::cuda {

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

}  // namespace jtbe::cuda
