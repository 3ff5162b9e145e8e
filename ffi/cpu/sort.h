// Brings the keys of each row together, in the order of the input.
#pragma once

#include <algorithm>
#include <numeric>

#include "cpu/kernels.h"

namespace jtbe::cpu {

// The most bits that one pass of a radix sort takes.
inline constexpr int kMaxDigitBits = 11;

// Radix-sorts by row, stably, on only the bits that `rows` needs. Returns whichever buffer holds
// the result.
inline Key* SortByRow(Key* keys, Key* spare, int32_t count, int64_t rows) {
  if (count < 48) {
    for (Key* key = keys; key != keys + count; ++key) {
      const auto is_before = [](Key a, Key b) { return a >> 32 < b >> 32; };
      std::rotate(std::upper_bound(keys, key, *key, is_before), key, key + 1);
    }
    return keys;
  }
  const int row_bits = BitWidth(rows - 1);
  // A histogram longer than the keys would cost more than another pass.
  const int passes = CeilDiv(row_bits, Min(kMaxDigitBits, BitWidth(count)));
  const int bits = CeilDiv(row_bits, Max(passes, 1));
  const auto digit = [bits](Key key, int pass) {
    return static_cast<uint32_t>(RowOf(key)) >> pass * bits & ((1u << bits) - 1);
  };
  // Each pass counts the next one's digits as it goes.
  uint32_t histograms[2][1 << kMaxDigitBits];
  uint32_t *next = histograms[0], *later = histograms[1];
  std::fill_n(next, 1 << bits, 0);
  for (int32_t i = 0; i < count; ++i) ++next[digit(keys[i], 0)];
  for (int pass = 0; pass < passes; ++pass) {
    std::exclusive_scan(next, next + (1 << bits), next, 0u);
    const bool is_last = pass + 1 == passes;
    if (!is_last) std::fill_n(later, 1 << bits, 0);
    for (int32_t i = 0; i < count; ++i) {
      const Key key = keys[i];
      const uint32_t place = next[digit(key, pass)]++;
      spare[place] = key;
      // This fetches the digit's next cache line, as no hardware prefetcher follows so many
      // streams.
      __builtin_prefetch(spare + Min<uint32_t>(place + 8, count), 1);
      if (!is_last) ++later[digit(key, pass + 1)];
    }
    std::swap(keys, spare);
    std::swap(next, later);
  }
  return keys;
}

// Maps some 64-bit values to the leading bits of their distance from the lowest, which keeps their
// order. value_at(i) gives each value.
class LeadingBits {
 public:
  template <class F>
  LeadingBits(int32_t count, F value_at, int bits) {
    uint64_t highest = 0;
    for (int32_t i = 0; i < count; ++i) {
      lowest_ = Min(lowest_, value_at(i));
      highest = Max(highest, value_at(i));
    }
    shift_ = Max(BitWidth(highest - lowest_) - bits, 0);
  }

  int32_t operator()(uint64_t value) const {
    return static_cast<int32_t>((value - lowest_) >> shift_);
  }

 private:
  uint64_t lowest_ = UINT64_MAX;
  int shift_;
};

template <class F>
void SortByValue(Key* keys, Key* spare, int32_t count, F value_of);

// Takes keys that are sorted by row, and sorts those of each row by the uint64_t value_of(source).
// It is quick if most rows have one value. It overwrites the rows.
template <class F>
void BreakTies(Key* keys, Key* spare, int32_t count, F value_of) {
  for (int32_t i = 1; i < count; ++i) {
    const int32_t row = RowOf(keys[i]);
    const bool descends = value_of(SourceOf(keys[i])) < value_of(SourceOf(keys[i - 1]));
    if (!(descends & (RowOf(keys[i - 1]) == row))) continue;
    int32_t begin = i, end = i;
    while (begin > 0 && RowOf(keys[begin - 1]) == row) --begin;
    while (end < count && RowOf(keys[end]) == row) ++end;
    SortByValue(keys + begin, spare, end - begin, value_of);
    // That sort overwrote the rows. The last is put back, so that the next tie's start is found.
    keys[end - 1] = MakeKey(row, SourceOf(keys[end - 1]));
    i = end - 1;
  }
}

// Sorts by the uint64_t value_of(source), stably and in place. It overwrites the rows. Two passes
// over the values' leading bits tell most of them apart, where all their bits would take six.
// It recurses on ties, whose range is at least 4 bits narrower, so at most 16 levels deep.
template <class F>
void SortByValue(Key* keys, Key* spare, int32_t count, F value_of) {
  const int bits = 2 * Min(kMaxDigitBits, BitWidth(count));
  const auto value_at = [&](int32_t i) { return value_of(SourceOf(keys[i])); };
  const LeadingBits leading(count, value_at, bits);
  for (int32_t i = 0; i < count; ++i) keys[i] = MakeKey(leading(value_at(i)), SourceOf(keys[i]));
  if (SortByRow(keys, spare, count, int64_t{1} << bits) != keys) std::copy_n(spare, count, keys);
  BreakTies(keys, spare, count, value_of);
}

// Writes where each row's sorted keys start, and then `count`. Returns the number of rows.
inline int32_t FindRuns(const Key* keys, int32_t count, int32_t* starts) {
  int32_t runs = 1;
  starts[0] = 0;
  for (int32_t i = 1; i < count; ++i) {
    starts[runs] = i;
    runs += RowOf(keys[i]) != RowOf(keys[i - 1]) ? 1 : 0;
  }
  starts[runs] = count;
  return runs;
}

}  // namespace jtbe::cpu
