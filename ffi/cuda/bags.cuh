// Finds the bag of a position, and the slices of long bags.
//
// A bag of over `slice_ids` ids is long. It is cut into slices of that many from its start, so its
// sum does not depend on where it lies. To find the slices with no list of them, a span's positions
// are cut into windows of the same size, and a group of threads takes the slices that start in its
// window. There are at most two: one of the bag at the window's start, and the first of the bag at
// its end.
#pragma once

#include "cuda/device.cuh"

namespace jtbe::cuda {

// Returns the bag that holds a live position. It guesses as if the bags in question were equally
// long, which takes one round of loads if they are, and a few if their lengths are random.
JTBE_DEVICE int32_t BagAt(const Span& span, int32_t position) {
  if (!span.offsets) return (position - span.first) / span.bag_length;
  constexpr int kGuesses = 8;
  Range bags{0, span.bags}, positions = span.live;
  for (int round = 0; bags.size() > 1; ++round) {
    // After kGuesses it bisects, which bounds the rounds where lengths are too uneven to guess.
    const float share =
        round < kGuesses ? (position - positions.begin + 0.5f) / positions.size() : 0.5f;
    const int32_t guess =
        bags.begin + Min(static_cast<int32_t>(share * bags.size()), bags.size() - 1);
    const Range guessed{__ldg(span.offsets + guess), __ldg(span.offsets + guess + 1)};
    if (position < guessed.begin) {
      bags.end = guess;
      positions.end = guessed.begin;
    } else if (position >= guessed.end) {
      bags.begin = guess + 1;
      positions.begin = guessed.end;
    } else {
      return guess;
    }
  }
  return bags.begin;
}

// Returns how many of these positions are not padding. The group's lanes share the count.
JTBE_DEVICE int32_t CountIds(const Span& span, const Group& group, Range positions) {
  int32_t count = 0;
  for (int32_t p = positions.begin + group.lane; p < positions.end; p += group.lanes) {
    count += __ldg(span.ids + p) != kPadding ? 1 : 0;
  }
  return group.Sum(count);
}

// Counts position p, which has this entry, towards its bag's length. Returns the index of that
// length in Work::lengths, which is the bag's first entry. The first position adds the bag's size,
// and each padding id takes one off, so most ids need no atomic.
JTBE_DEVICE int32_t CountInBag(const Work& work, const Span& span, int32_t bag, int32_t p,
                               int32_t entry) {
  const Range range = span.Bag(bag);
  const int32_t first = entry - (p - range.begin);
  int32_t change = p == range.begin ? range.size() : 0;
  if (__ldg(span.ids + p) == kPadding) --change;
  if (change != 0) atomicAdd(&work.lengths[first], change);
  return first;
}

// The most slices that can start in one window.
inline constexpr int kWindowSlices = 2;

// Some positions of one bag, for one group of threads: all of a short bag, or a slice of a long
// one.
struct Slice {
  int32_t bag;  // Negative if there is nothing to do.
  Range positions;
};

// Returns a whole bag if it is short. For a long bag it returns nothing, since windows take that.
JTBE_DEVICE Slice ShortBag(const Work& work, const Span& span, int32_t bag) {
  if (bag >= span.bags) return {-1, {}};
  const Range positions = span.Bag(bag);
  return positions.size() > work.tuning.slice_ids ? Slice{-1, {}} : Slice{bag, positions};
}

// Returns the slice that starts in a window, if any, of the bag at the window's start (`which` is
// 0) or at its end (1).
JTBE_DEVICE Slice SliceInWindow(const Work& work, const Span& span, int32_t window, int which) {
  const int32_t ids = work.tuning.slice_ids;
  if (window >= CeilDiv(span.live.size(), ids)) return {-1, {}};
  const int32_t begin = span.live.begin + window * ids;
  const int32_t bag = BagAt(span, which == 0 ? begin : Min(begin + ids, span.live.end) - 1);
  const Range whole = span.Bag(bag);
  const int32_t start =
      which == 0 ? whole.begin + CeilDiv(begin - whole.begin, ids) * ids : whole.begin;
  const bool starts_here = which == 0 ? start < whole.end : start > begin;
  if (whole.size() <= ids || !starts_here) return {-1, {}};
  return {bag, {start, Min(start + ids, whole.end)}};
}

// The scratch in which the slices of one long bag are added up. Slice i starts in the i-th window
// from the bag's first.
class LongBag {
 public:
  JTBE_DEVICE LongBag(const Work& work, int32_t span_index, const Span& span, int32_t bag)
      : work_(work),
        dim_(span.dim),
        positions_(span.Bag(bag)),
        first_column_(work.span_shares[span_index].first_column +
                      int64_t{(positions_.begin - span.live.begin) / work.tuning.slice_ids} *
                          dim_) {}

  JTBE_DEVICE int32_t slices() const { return CeilDiv(positions_.size(), work_.tuning.slice_ids); }
  // Returns the index of the slice that holds a position.
  JTBE_DEVICE int32_t SliceAt(int32_t position) const {
    return (position - positions_.begin) / work_.tuning.slice_ids;
  }
  // Returns where a slice's sum goes. A window has room for two sums, of which the second is for a
  // bag's first slice.
  JTBE_DEVICE float* Sum(int32_t slice) const {
    return work_.partials + kWindowSlices * Column(slice) + (slice == 0 ? dim_ : 0);
  }
  // Returns a slice's ticket for these columns. A window has one ticket per vector, so a bag's
  // first slice has none.
  JTBE_DEVICE Ticket* TicketOf(int32_t slice, int32_t column) const {
    return work_.tickets + ((Column(slice) + column) >> work_.ticket_shift);
  }

 private:
  JTBE_DEVICE int64_t Column(int32_t slice) const { return first_column_ + int64_t{slice} * dim_; }

  const Work& work_;
  const int32_t dim_;
  const Range positions_;
  const int64_t first_column_;
};

}  // namespace jtbe::cuda
