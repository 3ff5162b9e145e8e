// The update of one table, which only update.cc includes.
//
// Each id becomes a key (row, source). A stable sort by row brings duplicates together in the order
// of the input, so a row's sum is the same however the work is divided.
//
// A small table is one task, which stays in one core's cache from keys to step. A large one goes in
// two rounds: its pieces partition their keys into buckets by row, then each bucket is a task. A
// row that has many of the keys gets a bucket to itself, which needs no sort.
//
// On a column shard each row needs an entry (see common/column_shard.h). Every task has as many
// entries as keys, and its rows take the first of them in rising order.
#pragma once

#include <algorithm>
#include <mutex>
#include <numeric>
#include <vector>

#include "cpu/cache_lines.h"
#include "cpu/exact_sum.h"
#include "cpu/row_buckets.h"
#include "cpu/sort.h"
#include "cpu/update_scratch.h"
#include "cpu/work_list.h"

namespace jtbe::cpu {

// The result of a norm that is one number, which tasks add to.
struct Squares {
  std::mutex mutex;
  ExactSum sum;
};

// Returns whether the call gives or takes something for each row, at that row's entry.
inline bool HasEntries(const Call& call) {
  return call.is_column_shard || (call.squares && call.num_squares != 1);
}

class TableUpdate {
 public:
  // In a norm, the rows' gradients are measured and not applied.
  TableUpdate(const Call& call, const Kernels& kernels, const Threads& threads, int32_t index,
              Squares& squares)
      : call_(call),
        index_(index),
        kernels_(kernels.step),
        load_(kernels.read.load),
        threads_(threads),
        squares_(squares),
        table_(call.in.tables[index]),
        stack_(call.in.stacks[table_.stack]),
        lines_(call.in.stacks[stack_.lines]),
        hyper_(call.hyper[index]) {}

  void Add(const Piece& piece) {
    pieces_.push_back({piece, size_});
    const int64_t ids = piece.positions().size(), bags = piece.bags.size();
    size_ += {.keys = ids,
              .sources = piece.span->weights ? ids : bags,
              .floats = PacksCotangents(piece) ? bags * stack_.dim : 0};
    cost_ += piece.cost();
  }

  void set_first_entry(int32_t entry) { first_entry_ = entry; }

  int32_t index() const { return index_; }
  const Extent& size() const { return size_; }
  int64_t cost() const { return cost_; }
  int64_t cost_per_key() const { return cost_ / size_.keys; }
  int32_t num_pieces() const { return static_cast<int32_t>(pieces_.size()); }
  // Returns zero unless Split has been called.
  int32_t num_buckets() const { return buckets_.size(); }

  // Does all the work of a table that is not split.
  void RunWhole() const {
    const Arrays arrays = Worker().arrays.Reserve(size_);
    Key* end = arrays.keys;
    for (const auto& piece : pieces_) end = Expand(piece, arrays, end);
    SortAndStep(arrays.keys, static_cast<int32_t>(end - arrays.keys), arrays.sources, first_entry_);
  }

  // Prepares the two rounds of a large table, whose tasks share `arrays`.
  void Split(int64_t min_classes, const Arrays& arrays) {
    buckets_ = RowBuckets(table_.rows, Max(size_.keys / kBucketKeys, min_classes));
    shared_ = arrays;
    edges_.resize(pieces_.size() * (num_buckets() + 1));
    // A sample depends on the order of the ids, which entries must not.
    if (size_.keys >= kBucketKeys && !HasEntries(call_)) FindHotRows();
  }

  // The first round: leaves one piece's keys in the shared array, ordered by bucket.
  void Partition(int32_t index) {
    const PlacedPiece& placed = pieces_[index];
    Key* keys = Worker().spare_keys.Reserve(placed.piece.positions().size());
    const Key* end = Expand(placed, shared_, keys);
    int32_t next[RowBuckets::kMaxBuckets + 1] = {};
    for (const Key* key = keys; key != end; ++key) ++next[buckets_.Of(RowOf(*key))];
    const size_t edges = num_buckets() + 1;
    std::exclusive_scan(next, next + edges, next, static_cast<int32_t>(placed.start.keys));
    std::copy_n(next, edges, &edges_[index * edges]);
    for (const Key* key = keys; key != end; ++key) {
      const int32_t place = next[buckets_.Of(RowOf(*key))]++;
      shared_.keys[place] = *key;
    }
  }

  // Returns how many keys the first round has put in each bucket.
  std::vector<int32_t> BucketSizes() const {
    std::vector<int32_t> sizes(num_buckets());
    for (size_t first = 0; first < edges_.size(); first += sizes.size() + 1) {
      for (size_t i = 0; i < sizes.size(); ++i) {
        sizes[i] += edges_[first + i + 1] - edges_[first + i];
      }
    }
    return sizes;
  }

  // The second round: gathers one bucket's keys from all the pieces, and steps its rows.
  // `keys_before` counts the keys of the buckets before it.
  void RunBucket(int32_t bucket, int32_t keys_before) const {
    const auto edge = [&](size_t piece) { return &edges_[piece * (num_buckets() + 1) + bucket]; };
    // before[i] counts the bucket's keys in the pieces that come before piece i.
    int32_t* before = Worker().before.Reserve(pieces_.size() + 1);
    before[0] = 0;
    for (size_t i = 0; i < pieces_.size(); ++i) before[i + 1] = before[i] + edge(i)[1] - edge(i)[0];
    const auto gather = [&](Range range, Key* out) {
      int32_t piece = FindLast(num_pieces(), range.begin, [&](int32_t i) { return before[i]; });
      for (int32_t at = range.begin; at < range.end; ++piece) {
        const int32_t count = Min(before[piece + 1], range.end) - at;
        std::copy_n(shared_.keys + edge(piece)[0] + (at - before[piece]), count,
                    out + (at - range.begin));
        at += count;
      }
      return out;
    };
    const int32_t count = before[pieces_.size()];
    if (RowBuckets::IsHot(bucket) && count > kChunkTerms) {
      StepInChunks(count, shared_.sources, first_entry_ + keys_before, gather);
    } else {
      Key* keys = gather({0, count}, Worker().arrays.keys.Reserve(count));
      SortAndStep(keys, count, shared_.sources, first_entry_ + keys_before);
    }
  }

 private:
  // The keys that a task should sort. With their second buffer they fit a core's own cache.
  static constexpr int64_t kBucketKeys = 1 << 15;
  // A row with more terms is summed in chunks of this many, which threads can share.
  static constexpr int32_t kChunkTerms = 1 << 12;
  // The bags whose cotangents are copied in one call.
  static constexpr int32_t kPackedBags = 4;

  struct PlacedPiece {
    Piece piece;
    Extent start;
  };

  // Returns whether to copy the piece's cotangents side by side, as float32. In a wide output each
  // lies on a page of its own and many share a cache set, so reading one for each id would miss the
  // TLB and the cache. Those of 16 bits are always copied, so that each is converted only once.
  static bool PacksCotangents(const Piece& piece) {
    const Span& span = *piece.span;
    if (span.data_format != Format::kFloat32) return true;
    return span.stride > span.dim && piece.positions().size() / 2 >= piece.bags.size();
  }

  // Samples ids evenly from the pieces, for the buckets to pick their hot rows from.
  void FindHotRows() {
    constexpr int kSamples = 64;
    int32_t rows[kSamples];
    size_t count = 0;
    for (int64_t i = 0; i < kSamples; ++i) {
      const int64_t at = i * num_pieces();
      const Piece& piece = pieces_[at / kSamples].piece;
      const Range range = piece.positions();
      const int32_t id = piece.span->ids[range.begin + at % kSamples * range.size() / kSamples];
      if (piece.span->Holds(id)) rows[count++] = id;
    }
    buckets_.ChooseHotRows({rows, count});
  }

  // Writes the piece's sources, and its keys from `out` on. Returns the end of the keys.
  Key* Expand(const PlacedPiece& placed, const Arrays& arrays, Key* out) const {
    const Span span = *placed.piece.span;
    const Range bags = placed.piece.bags;
    auto source = static_cast<uint32_t>(placed.start.sources);
    float* packed = PacksCotangents(placed.piece) ? arrays.floats + placed.start.floats : nullptr;
    for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
      const int64_t index = bag - bags.begin;
      float* cotangent = packed ? packed + index * span.dim : span.Floats(bag);
      // Cotangents are packed a few at a time, so that making their keys overlaps with fetching
      // the next.
      if (packed && index % kPackedBags == 0) {
        load_(span, {bag, Min(bag + kPackedBags, bags.end)}, cotangent);
      }
      const Range range = span.Bag(bag);
      const float scale = placed.piece.scale * BagScale(span, range);
      for (int32_t p = range.begin; p < range.end; ++p) {
        // Every key is written, but only a row's is kept, which needs no branch.
        *out = MakeKey(span.ids[p], source);
        out += span.Holds(span.ids[p]) ? 1 : 0;
        if (span.weights) arrays.sources[source++] = {cotangent, scale * span.weights[p]};
      }
      if (!span.weights) arrays.sources[source++] = {cotangent, scale};
    }
    return out;
  }

  // Sorts some keys, among which are all those of their rows, and steps those rows.
  void SortAndStep(Key* keys, int32_t count, const Source* sources, int32_t first_entry) const {
    if (count == 0) return;
    keys = SortByRow(keys, Worker().spare_keys.Reserve(count), count, table_.rows);
    int32_t* starts = Worker().starts.Reserve(int64_t{count} + 1);
    const int32_t runs = FindRuns(keys, count, starts);
    // Every run has at least one key, so with few duplicates none can be long.
    const bool may_have_long_runs = count - runs >= kChunkTerms;
    int32_t first = 0;
    for (int32_t run = 0; run < runs && may_have_long_runs; ++run) {
      const int32_t terms = starts[run + 1] - starts[run];
      if (terms <= kChunkTerms) continue;
      Step({keys, starts + first, run - first, sources}, first_entry + first, hyper_);
      StepInChunks(terms, sources, first_entry + run,
                   [&](Range range, Key*) { return keys + starts[run] + range.begin; });
      first = run + 1;
    }
    Step({keys, starts + first, runs - first, sources}, first_entry + first, hyper_);
  }

  // Steps one row that has `count` terms. It sums them in chunks, whose sums become the row's
  // terms. keys_in(range, buffer) returns some of the row's keys, and may put them in the buffer.
  template <class F>
  void StepInChunks(int32_t count, const Source* sources, int32_t entry, const F& keys_in) const {
    const int32_t chunks = CeilDiv(count, kChunkTerms), dim = stack_.dim;
    const Arrays sums = Worker().chunks.Reserve({chunks, chunks, int64_t{chunks} * dim});
    threads_.ForNestedLoop(count * cost_per_key()).For(chunks, [&](int64_t i) {
      const auto first = static_cast<int32_t>(i * kChunkTerms);
      const int32_t starts[] = {0, Min(kChunkTerms, count - first)};
      Key buffer[kChunkTerms];
      const Key* keys = keys_in({first, first + starts[1]}, buffer);
      float* sum = sums.floats + i * dim;
      kernels_.sum(dim, {keys, starts, 1, sources}, hyper_.max_gradient, sum);
      sums.keys[i] = MakeKey(RowOf(keys[0]), i);
      sums.sources[i] = {sum, 1.0f};
    });
    Hyper clipped_already = hyper_;
    clipped_already.max_gradient = 0.0f;
    const int32_t starts[] = {0, chunks};
    Step({sums.keys, starts, 1, sums.sources}, entry, clipped_already);
  }

  // Steps the rows of these runs, or in a norm measures or lists their gradients.
  void Step(Runs runs, int32_t first_entry, const Hyper& hyper) const {
    float* scratch = Worker().rows.Reserve(kScratchRows * stack_.dim);
    runs.pass = call_.is_column_shard ? &call_.columns : nullptr;
    runs.first_entry = first_entry;
    if (call_.lists_gradients) {
      List(runs, hyper.max_gradient);
    } else if (call_.op == Op::kNorm) {
      Measure(runs, scratch);
    } else if (stack_.tags) {
      StepThroughCache(runs, hyper, scratch);
    } else {
      kernels_.step(stack_, table_.first_row, hyper, runs, scratch);
    }
  }

  // Steps the rows that are cached in their lines, and then the others in the table.
  void StepThroughCache(Runs runs, const Hyper& hyper, float* scratch) const {
    const auto row_of = [&](int32_t run) {
      return table_.first_row + RowOf(runs.keys[runs.starts[run]]);
    };
    int32_t* places = Worker().places.Reserve(runs.count);
    runs.places = places;
    FindLines(stack_.tags, stack_.sets, runs.count, places, row_of);
    const auto misses = std::count(places, places + runs.count, -1);
    if (misses < runs.count) kernels_.step(lines_, 0, hyper, runs, scratch);
    if (misses == 0) return;
    for (int32_t run = 0; run < runs.count; ++run) places[run] = places[run] < 0 ? row_of(run) : -1;
    kernels_.step(stack_, 0, hyper, runs, scratch);
  }

  void List(const Runs& runs, float limit) const {
    const RowGradients& list = call_.gradients;
    const int32_t first = __atomic_fetch_add(list.count, runs.count, __ATOMIC_RELAXED);
    if (!Within(first, runs.count, list.room)) return;  // The count tells the caller.
    for (int32_t run = 0; run < runs.count; ++run) {
      list.rows[first + run] = table_.first_row + RowOf(runs.keys[runs.starts[run]]);
      list.tables[first + run] = index_;
    }
    kernels_.sum(stack_.dim, runs, limit, list.sums + int64_t{first} * stack_.dim);
  }

  void Measure(const Runs& runs, float* scratch) const {
    if (HasEntries(call_)) {
      return kernels_.measure(stack_.dim, runs, scratch, call_.squares + runs.first_entry);
    }
    float* squares = Worker().squares.Reserve(runs.count);
    kernels_.measure(stack_.dim, runs, scratch, squares);
    ExactSum sum;
    for (int32_t run = 0; run < runs.count; ++run) sum.Add(squares[run]);
    const std::lock_guard lock(squares_.mutex);
    squares_.sum.Add(sum);
  }

  const Call& call_;
  const int32_t index_;
  const StepKernels& kernels_;
  const decltype(ReadKernels::load) load_;
  const Threads& threads_;
  Squares& squares_;
  const Table& table_;
  const Stack& stack_;
  const Stack& lines_;
  const Hyper& hyper_;
  std::vector<PlacedPiece> pieces_;
  Extent size_;
  int64_t cost_ = 0;
  int32_t first_entry_ = 0;
  // Split sets the rest.
  RowBuckets buckets_;
  Arrays shared_{};
  std::vector<int32_t>
      edges_;  // Where each bucket starts in the shared keys, [pieces, buckets + 1].
};

}  // namespace jtbe::cpu
