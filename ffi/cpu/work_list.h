// Checks the segments of one call, and cuts them into pieces for threads.
#pragma once

#include <deque>
#include <vector>

#include "common/call.h"
#include "cpu/parallel.h"

namespace jtbe::cpu {

// Returns the cost of one row, in floats moved. Fetching a row costs a cache line or two, however
// short it is.
inline int64_t RowCost(int64_t floats) { return floats + 32; }

// Consecutive bags of one span, or a slice of one long bag. A slice has a span of its own, in which
// it is the only bag and is sum-pooled.
struct Piece {
  const Span* span;
  Range bags;
  int32_t slice = -1;  // Its index among all the call's slices, if it is one.
  float scale = 1.0f;  // The pooling scale of a slice's whole bag.

  Range positions() const { return {span->Start(bags.begin), span->Start(bags.end)}; }
  int64_t cost() const { return (int64_t{positions().size()} + bags.size()) * RowCost(span->dim); }
};

// A bag that is cut into slices, so that threads can share it.
struct LongBag {
  const Span* span;
  int32_t bag;
  Range pieces;  // The indices of its slices among the pieces, in order.
};

class WorkList {
 public:
  // Throws if a descriptor is malformed. Points the call at a repaired copy of any bad offsets.
  WorkList(Call& call, xla::ffi::ThreadPool& pool);

  // Returns the bad ids and offsets to report, and counts all of them if the call is an update. It
  // must run before any table is written.
  std::vector<BoundsError> FindBoundsErrors(const Threads& threads) const;

  const std::vector<Piece>& pieces() const { return pieces_; }
  const std::vector<LongBag>& long_bags() const { return long_bags_; }
  int64_t cost() const { return cost_; }
  // Returns the segment of a span that is no slice's.
  const Segment& SegmentOf(const Span* span) const {
    return call_.in.segments[span - spans_.data()];
  }

 private:
  void RepairOffsets(xla::ffi::ThreadPool& pool);
  void NoteRepairs(const Segment& segment, const Span& span, const int32_t* original_offsets);
  void Count(const Span& span, BoundsErrorKind kind, int32_t count) const;
  void Cut(const Span& span);
  void Slice(const Span& span, int32_t bag);
  void ScaleSlices(xla::ffi::ThreadPool& pool);

  Call& call_;
  std::vector<std::vector<int32_t>> repaired_;
  std::vector<Span> spans_;
  std::deque<Span> slices_;  // This is a deque, since pieces point into it while it grows.
  std::vector<Piece> pieces_;
  std::vector<LongBag> long_bags_;
  std::vector<BoundsError> offset_errors_;
  int64_t cost_ = 0;
};

}  // namespace jtbe::cpu
