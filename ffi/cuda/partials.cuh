// Sums that several blocks share, in a fixed order and with no float atomic.
#pragma once

#include "cuda/device.cuh"

namespace jtbe::cuda {

// Returns the sum of weigh(i, fetch(i)) for i from 0 to count - 1, in that order, with several
// loads in flight.
template <int W, class Fetch, class Weigh>
JTBE_DEVICE Vec<W> SumInOrder(int32_t count, Fetch fetch, Weigh weigh) {
  constexpr int kDepth = 4;
  using Fetched = decltype(fetch(0));
  Vec<W> sum{};
#pragma unroll 1
  for (int32_t first = 0; first < count; first += kDepth) {
    Fetched value[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) value[i] = first + i < count ? fetch(first + i) : Fetched{};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i < count) sum = sum + weigh(first + i, value[i]);
    }
  }
  return sum;
}

// Returns W columns of the total of some partial sums, where sum i starts at address(i).
template <int W, class Address>
JTBE_DEVICE Vec<W> SumPartials(int32_t count, int32_t column, Address address) {
  return SumInOrder<W>(
      count, [&](int32_t i) { return Load<W>(address(i) + column); },
      [](int32_t, Vec<W> v) { return v; });
}

// Each of `threads` threads calls this once, with the same zeroed ticket, after it has stored its
// partial sum. Only the last gets true, and may then read all their sums. Its `tally` becomes the
// total of theirs. No thread waits, so their blocks need not run at the same time.
JTBE_DEVICE bool ArrivesLast(Ticket* ticket, int32_t threads, int32_t& tally) {
  __threadfence();  // Publishes this thread's sum before its arrival.
  const Ticket before = atomicAdd(ticket, Ticket{1} << 32 | static_cast<uint32_t>(tally));
  if (static_cast<int32_t>(before >> 32) != threads - 1) return false;
  __threadfence();  // Keeps its loads of the others' sums after their arrivals.
  tally += static_cast<int32_t>(before);
  return true;
}

}  // namespace jtbe::cuda
