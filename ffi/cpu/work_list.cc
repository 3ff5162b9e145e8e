#include "cpu/work_list.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "common/offset_repair.h"
#include "cpu/kernels.h"

namespace jtbe::cpu {
namespace {

// A piece takes some 100 microseconds: little enough to balance threads, and enough to hide its
// cold start.
constexpr int64_t kPieceCost = 1 << 19;
constexpr int64_t kLargestPieceCost = kPieceCost * 3 / 2;
// Each slice of a long bag has a partial sum. With this many ids per slice, those sums stay small
// beside what is read, however wide the rows are.
constexpr int32_t kLeastSliceIds = 64;

// Returns for each id batch whether its offsets fall or leave its ids.
std::vector<std::atomic<bool>> FindDisorder(const Call& call, xla::ffi::ThreadPool& pool) {
  constexpr int32_t kTaskBags = 1 << 14;
  struct Task {
    size_t id_batch;
    const int32_t* offsets;
    int32_t bags;
  };
  std::vector<Task> tasks;
  for (size_t i = 0; i < call.id_batches.size(); ++i) {
    const IdBatch& id_batch = call.id_batches[i];
    for (int64_t shard = 0; id_batch.offsets && shard < id_batch.shards; ++shard) {
      for (int32_t bag = 0; bag < Max(id_batch.bags, 1); bag += kTaskBags) {
        const int32_t* offsets = id_batch.offsets + shard * (id_batch.bags + 1) + bag;
        tasks.push_back({i, offsets, Min(kTaskBags, id_batch.bags - bag)});
      }
    }
  }
  std::vector<std::atomic<bool>> disordered(call.id_batches.size());
  Threads(pool, 4 * call.num_offsets).For(tasks.size(), [&](int64_t index) {
    const auto [id_batch, offsets, bags] = tasks[index];
    int32_t bad = offsets[0] < 0 || offsets[bags] > call.id_batches[id_batch].capacity;
    // With no early exit, the compiler vectorizes this loop.
    for (int32_t i = 0; i < bags; ++i) bad |= offsets[i] > offsets[i + 1];
    if (bad) disordered[id_batch] = true;
  });
  return disordered;
}

std::vector<int32_t> Repair(const IdBatch& id_batch) {
  std::vector<int32_t> repaired(int64_t{id_batch.shards} * (id_batch.bags + 1));
  for (size_t i = 0; i < repaired.size(); ++i) {
    const int32_t previous = i % (id_batch.bags + 1) == 0 ? 0 : repaired[i - 1];
    repaired[i] = RepairOffset(id_batch.offsets[i], previous, id_batch.capacity);
  }
  return repaired;
}

}  // namespace

WorkList::WorkList(Call& call, xla::ffi::ThreadPool& pool) : call_(call) {
  const Operands& in = call.in;
  if (call.error_counts)
    std::fill_n(call.error_counts, int64_t{in.num_tables} * kBoundsErrorKinds, 0);
  const std::vector<IdBatch> originals = call.id_batches;
  RepairOffsets(pool);
  spans_.resize(in.num_segments);
  int64_t ids = 0;
  for (int32_t i = 0; i < in.num_segments; ++i) {
    const Segment& segment = in.segments[i];
    Span& span = spans_[i];
    Require(IsValid(in, segment) && Resolve(in, segment, CoversPositions(call.op), span),
            "a segment leaves its buffers");
    Require(span.HasTable() || span.bags == 0 || !ReadsRows(call.op), "a segment has no table");
    ids += span.live.size();
    Require(ids <= call.num_ids, "segments overlap");
    NoteRepairs(segment, span, originals[segment.id_batch].offsets);
    Cut(span);
  }
  ScaleSlices(pool);
}

void WorkList::RepairOffsets(xla::ffi::ThreadPool& pool) {
  const auto disordered = FindDisorder(call_, pool);
  for (size_t i = 0; i < call_.id_batches.size(); ++i) {
    if (!disordered[i]) continue;
    repaired_.push_back(Repair(call_.id_batches[i]));
    call_.id_batches[i].offsets = repaired_.back().data();
  }
}

// Counts those of a segment's offsets that were repaired, and keeps the first for a report.
void WorkList::NoteRepairs(const Segment& segment, const Span& span,
                           const int32_t* original_offsets) {
  const IdBatch& id_batch = call_.id_batches[segment.id_batch];
  if (id_batch.offsets == original_offsets) return;
  const RepairedOffsets repairs = FindRepairs(original_offsets, id_batch, segment);
  if (repairs.count == 0) return;
  Count(span, BoundsErrorKind::kBadOffsets, repairs.count);
  offset_errors_.push_back({BoundsErrorKind::kBadOffsets, span.label, repairs.first});
}

void WorkList::Count(const Span& span, BoundsErrorKind kind, int32_t count) const {
  if (!call_.error_counts) return;
  call_.error_counts[span.table_index * kBoundsErrorKinds + static_cast<int>(kind)] += count;
}

// Adds pieces that cover all of a span's bags.
void WorkList::Cut(const Span& span) {
  for (int32_t begin = 0; begin < span.bags;) {
    const auto piece = [&](int32_t extra) { return Piece{&span, {begin, begin + 1 + extra}}; };
    if (span.HasTable() && piece(0).cost() > kLargestPieceCost &&
        span.Bag(begin).size() > kLeastSliceIds) {
      Slice(span, begin);
      ++begin;
      continue;
    }
    // A piece takes the most bags that stay within the cost, and at least one. A short rest comes
    // along.
    int32_t extra = span.bags - begin - 1;
    if (piece(extra).cost() > kLargestPieceCost) {
      extra = FindLast(extra + 1, kPieceCost, [&](int32_t i) { return piece(i).cost(); });
    }
    pieces_.push_back(piece(extra));
    cost_ += pieces_.back().cost();
    begin += 1 + extra;
  }
}

// Adds a piece for each slice of a long bag. The slices depend on the bag's length and dim alone,
// so its sum does not depend on the threads.
void WorkList::Slice(const Span& span, int32_t bag) {
  const Range whole = span.Bag(bag);
  const auto ids = Max(static_cast<int32_t>(kPieceCost / RowCost(span.dim)), kLeastSliceIds);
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

// Gives each slice the pooling scale of its whole bag.
void WorkList::ScaleSlices(xla::ffi::ThreadPool& pool) {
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

std::vector<BoundsError> WorkList::FindBoundsErrors(const Threads& threads) const {
  std::vector<int32_t> counts(pieces_.size());
  threads.For(pieces_.size(), [&](int64_t i) {
    const Span& span = *pieces_[i].span;
    if (call_.in.tables[span.table_index].is_dynamic) return;
    const Range positions = pieces_[i].positions();
    int32_t count = 0;
    for (int32_t p = positions.begin; p < positions.end; ++p) {
      count += span.IsBad(span.ids[p]) ? 1 : 0;
    }
    counts[i] = count;
  });
  // Offsets are reported first, because bad ones hand ids to the wrong table.
  std::vector<BoundsError> errors = offset_errors_;
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (counts[i] == 0) continue;
    const Span& span = *pieces_[i].span;
    Count(span, BoundsErrorKind::kBadIds, counts[i]);
    // One report serves a feature's neighbouring pieces.
    if (i > 0 && counts[i - 1] > 0 && pieces_[i - 1].span->label == span.label) continue;
    int32_t p = pieces_[i].positions().begin;
    while (!span.IsBad(span.ids[p])) ++p;
    errors.push_back({BoundsErrorKind::kBadIds, span.label, span.ids[p]});
  }
  return errors;
}

}  // namespace jtbe::cpu
