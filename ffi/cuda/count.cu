// Advances the counters after an update. XLA would need a kernel and a copy for each of them.
#include "cuda/device.cuh"

namespace jtbe::cuda {
namespace {

// Adds to a counter, which is float32 digits of 24 bits, lowest first. The last digit takes all
// that is left.
JTBE_DEVICE void AddToCounter(float* digits, uint32_t amount) {
  constexpr int kBits = 24;
  for (int i = 0; i < kCounterDigits; ++i) {
    amount += static_cast<int32_t>(digits[i]);
    const bool is_last = i == kCounterDigits - 1;
    digits[i] = static_cast<float>(is_last ? amount : amount % (1 << kBits));
    amount >>= kBits;
  }
}

// Grid: one thread per table. The first thread also advances the step counter.
__global__ void __launch_bounds__(kThreads) CountKernel(const __grid_constant__ Count count) {
  const int32_t table = blockIdx.x * kThreads + threadIdx.x, taken = *count.taken;
  if (table == 0) AddToCounter(count.step, taken);
  if (table >= count.tables) return;
  for (int kind = 0; kind < kBoundsErrorKinds; ++kind) {
    AddToCounter(count.counters[kind] + int64_t{table} * kCounterDigits,
                 count.error_counts[int64_t{table} * kBoundsErrorKinds + kind] * taken);
  }
}

}  // namespace

void LaunchCount(cudaStream_t stream, const Count& count) {
  Launch<CountKernel>("count", count.tables / kThreads + 1, kThreads, stream, count);
}

}  // namespace jtbe::cuda
