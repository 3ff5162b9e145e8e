#include "cpu/plan.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "cpu/kernels.h"

namespace jtbe::cpu {
namespace {

// Some 100 microseconds: small enough to balance threads, large enough to hide a piece's cold
// start.
constexpr int64_t kPieceCost = 1 << 19;
constexpr int64_t kLargestPieceCost = kPieceCost * 3 / 2;
// Each slice of a long bag has a partial sum. However wide the rows are, those stay a small part of
// what is read.
constexpr int32_t kLeastSliceIds = 64;

// For each part, whether its offsets fall or leave its ids.
std::vector<std::atomic<bool>> FindDisorder(const Call& call, xla::ffi::ThreadPool& pool) {
  constexpr int32_t kTaskBags = 1 << 14;
  struct Task {
    size_t part;
    const int32_t* offsets;
    int32_t bags;
  };
  std::vector<Task> tasks;
  for (size_t i = 0; i < call.parts.size(); ++i) {
    const Part& part = call.parts[i];
    for (int64_t shard = 0; part.offsets && shard < part.shards; ++shard) {
      for (int32_t bag = 0; bag < Max(part.bags, 1); bag += kTaskBags) {
        const int32_t* offsets = part.offsets + shard * (part.bags + 1) + bag;
        tasks.push_back({i, offsets, Min(kTaskBags, part.bags - bag)});
      }
    }
  }
  std::vector<std::atomic<bool>> found(call.parts.size());
  Threads(pool, 4 * call.num_offsets).For(tasks.size(), [&](int64_t index) {
    const auto [part, offsets, bags] = tasks[index];
    int32_t bad = offsets[0] < 0 || offsets[bags] > call.parts[part].capacity;
    for (int32_t i = 0; i < bags; ++i) bad |= offsets[i] > offsets[i + 1];
    if (bad) found[part] = true;
  });
  return found;
}

std::vector<int32_t> Repair(const Part& part) {
  std::vector<int32_t> repaired(int64_t{part.shards} * (part.bags + 1));
  for (size_t i = 0; i < repaired.size(); ++i) {
    const int32_t previous = i % (part.bags + 1) == 0 ? 0 : repaired[i - 1];
    repaired[i] = RepairOffset(part.offsets[i], previous, part.capacity);
  }
  return repaired;
}

}  // namespace

Plan::Plan(Call& call, xla::ffi::ThreadPool& pool) : call_(call) {
  const Operands& in = call.in;
  if (call.faults) std::fill_n(call.faults, int64_t{in.num_tables} * kFaultKinds, 0);
  const std::vector<Part> given = call.parts;
  const auto disordered = FindDisorder(call, pool);
  for (size_t i = 0; i < given.size(); ++i) {
    if (disordered[i]) call.parts[i].offsets = repaired_.emplace_back(Repair(given[i])).data();
  }
  spans_.resize(in.num_segments);
  int64_t ids = 0;
  for (int32_t i = 0; i < in.num_segments; ++i) {
    const Segment& segment = in.segments[i];
    Span& span = spans_[i];
    Require(IsValid(in, segment) && Resolve(in, segment, call.op == Op::kLookup, span),
            "a segment leaves its buffers");
    Require(span.HasTable() || span.bags == 0 || SumsRows(call.op), "a segment has no table");
    ids += span.live.size();
    Require(ids <= call.num_ids, "segments overlap");
    const Part& part = in.parts[segment.part];
    if (part.offsets != given[segment.part].offsets) {
      const RepairedOffsets repairs = FindRepairs(given[segment.part].offsets, part, segment);
      if (repairs.count > 0) {
        Count(span, FaultKind::kOffset, repairs.count);
        offset_faults_.push_back({FaultKind::kOffset, span.label, repairs.first});
      }
    }
    Cut(span);
  }
  ScaleSlices(pool);
}

void Plan::Count(const Span& span, FaultKind kind, int32_t count) const {
  if (call_.faults) call_.faults[span.table_index * kFaultKinds + static_cast<int>(kind)] += count;
}

void Plan::Cut(const Span& span) {
  for (int32_t begin = 0; begin < span.bags;) {
    const auto piece = [&](int32_t extra) { return Piece{&span, {begin, begin + 1 + extra}}; };
    if (span.HasTable() && piece(0).cost() > kLargestPieceCost &&
        span.Bag(begin).size() > kLeastSliceIds) {
      Slice(span, begin++);
      continue;
    }
    // The most bags that stay within the cost, and at least one. A short rest comes along.
    int32_t extra = span.bags - begin - 1;
    if (piece(extra).cost() > kLargestPieceCost) {
      extra = FindLast(extra + 1, kPieceCost, [&](int32_t i) { return piece(i).cost(); });
    }
    cost_ += pieces_.emplace_back(piece(extra)).cost();
    begin += 1 + extra;
  }
}

// The slices depend on the bag's length and dim alone, so its sum does not depend on the threads.
void Plan::Slice(const Span& span, int32_t bag) {
  const Range whole = span.Bag(bag);
  const auto ids = Max(static_cast<int32_t>(kPieceCost / RowCost(span)), kLeastSliceIds);
  const auto first_piece = static_cast<int32_t>(pieces_.size());
  for (int32_t begin = whole.begin; begin < whole.end; begin += ids) {
    Span& slice = slices_.emplace_back(span);
    slice.offsets = nullptr;
    slice.live = {begin, Min(begin + ids, whole.end)};
    slice.first = begin;
    slice.bag_length = slice.live.size();
    slice.bags = 1;
    slice.pooling = Pooling::kSum;
    slice.data = span.Data(bag);
    pieces_.push_back({&slice, {0, 1}, static_cast<int32_t>(slices_.size() - 1)});
    cost_ += pieces_.back().cost();
  }
  long_bags_.push_back({&span, bag, {first_piece, static_cast<int32_t>(pieces_.size())}});
}

void Plan::ScaleSlices(xla::ffi::ThreadPool& pool) {
  const auto averages = [](const LongBag& bag) { return bag.span->Averages(); };
  if (std::none_of(long_bags_.begin(), long_bags_.end(), averages)) return;
  std::vector<int32_t> counts(slices_.size());
  Threads(pool, call_.num_ids).For(slices_.size(), [&](int64_t i) {
    counts[i] = CountIds(slices_[i], slices_[i].live);
  });
  for (const LongBag& bag : long_bags_) {
    const auto first = counts.begin() + pieces_[bag.pieces.begin].slice;
    const float scale =
        PoolingScale(bag.span->pooling, std::reduce(first, first + bag.pieces.size()));
    for (int32_t i = bag.pieces.begin; i < bag.pieces.end; ++i) pieces_[i].scale = scale;
  }
}

std::vector<Fault> Plan::FindFaults(const Threads& threads) const {
  std::vector<int32_t> counts(pieces_.size());
  threads.For(pieces_.size(), [&](int64_t i) {
    const Span& span = *pieces_[i].span;
    const Range positions = pieces_[i].positions();
    int32_t count = 0;
    for (int32_t p = positions.begin; p < positions.end; ++p) count += span.IsBad(span.ids[p]);
    counts[i] = count;
  });
  // Offsets first: bad ones hand ids to the wrong table.
  std::vector<Fault> faults = offset_faults_;
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (counts[i] == 0) continue;
    const Span& span = *pieces_[i].span;
    Count(span, FaultKind::kId, counts[i]);
    if (i > 0 && counts[i - 1] > 0 && pieces_[i - 1].span->label == span.label) continue;
    int32_t p = pieces_[i].positions().begin;
    while (!span.IsBad(span.ids[p])) ++p;
    faults.push_back({FaultKind::kId, span.label, span.ids[p]});
  }
  return faults;
}

}  // namespace jtbe::cpu
