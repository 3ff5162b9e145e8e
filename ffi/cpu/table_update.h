// The update of one table, which only update.cc includes.
//
// Each id becomes a key (row, source). A stable sort by row brings duplicates together in the order
// of the input, so a row's sum is the same however the work is divided.
//
// A small table is one task, which stays in one core's cache from keys to step. A large one goes in
// two rounds: its pieces partition their keys into buckets by row, then each bucket is a task. A
// row that has many of the keys gets a bucket to itself, which needs no sort.
#pragma once

#include <algorithm>
#include <mutex>
#include <numeric>
#include <vector>

#include "cpu/row_buckets.h"
#include "cpu/sort.h"
#include "cpu/update_scratch.h"
#include "cpu/work_list.h"

namespace jtbe::cpu {

// The result of a norm, which tasks add to.
struct Squares {
  std::mutex mutex;
  ExactSum sum;
};

class TableUpdate {
 public:
  // `squares` is null for an update. With it, the rows' gradients are measured and not applied.
  TableUpdate(const Call& call, const Kernels& kernels, const Threads& threads, int32_t index,
              Squares* squares)
      : kernels_(kernels.step),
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
    SortAndStep(arrays.keys, static_cast<int32_t>(end - arrays.keys), arrays.sources);
  }

  // Prepares the two rounds of a large table, whose tasks share `arrays`.
  void Split(int64_t min_classes, const Arrays& arrays) {
    buckets_ = RowBuckets(table_.rows, Max(size_.keys / kBucketKeys, min_classes));
    shared_ = arrays;
    edges_.resize(pieces_.size() * (num_buckets() + 1));
    if (size_.keys >= kBucketKeys) FindHotRows();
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
  void RunBucket(int32_t bucket) const {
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
      StepInChunks(count, shared_.sources, gather);
    } else {
      Key* keys = gather({0, count}, Worker().arrays.keys.Reserve(count));
      SortAndStep(keys, count, shared_.sources);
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
  void SortAndStep(Key* keys, int32_t count, const Source* sources) const {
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
      Step({keys, starts + first, run - first, sources}, hyper_);
      StepInChunks(terms, sources,
                   [&](Range range, Key*) { return keys + starts[run] + range.begin; });
      first = run + 1;
    }
    Step({keys, starts + first, runs - first, sources}, hyper_);
  }

  // Steps one row that has `count` terms. It sums them in chunks, whose sums become the row's
  // terms. keys_in(range, buffer) returns some of the row's keys, and may put them in the buffer.
  template <class F>
  void StepInChunks(int32_t count, const Source* sources, const F& keys_in) const {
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
    Step({sums.keys, starts, 1, sums.sources}, clipped_already);
  }

  // Steps the rows of these runs, or in a norm measures their gradients.
  void Step(const Runs& runs, const Hyper& hyper) const {
    float* scratch = Worker().rows.Reserve(kScratchRows * stack_.dim);
    if (stack_.tags) {
      StepThroughCache(runs, hyper, scratch);
    } else if (squares_) {
      Measure(runs, scratch);
    } else {
      kernels_.step(stack_, table_.first_row, hyper, runs, scratch);
    }
  }

  // Steps each row where it resides: in its cache line if it has one, or else in the table.
  void StepThroughCache(const Runs& runs, const Hyper& hyper, float* scratch) const {
    for (int32_t i = 0; i < runs.count; ++i) {
      const Runs one{runs.keys, runs.starts + i, 1, runs.sources};
      const int32_t row = RowOf(runs.keys[runs.starts[i]]);
      const int32_t line = FindLine(stack_.tags, stack_.sets, table_.first_row + row);
      if (line < 0) {
        kernels_.step(stack_, table_.first_row, hyper, one, scratch);
      } else {
        // The kernel adds the row to this first row, and so arrives at the line.
        kernels_.step(lines_, line - row, hyper, one, scratch);
      }
    }
  }

  void Measure(const Runs& runs, float* scratch) const {
    ExactSum sum;
    kernels_.measure(stack_.dim, runs, scratch, sum);
    const std::lock_guard lock(squares_->mutex);
    squares_->sum.Add(sum);
  }

  const StepKernels& kernels_;
  const decltype(ReadKernels::load) load_;
  const Threads& threads_;
  Squares* const squares_;
  const Table& table_;
  const Stack& stack_;
  const Stack& lines_;
  const Hyper& hyper_;
  std::vector<PlacedPiece> pieces_;
  Extent size_;
  int64_t cost_ = 0;
  // Split sets the rest.
  RowBuckets buckets_;
  Arrays shared_{};
  std::vector<int32_t>
      edges_;  // Where each bucket starts in the shared keys, [pieces, buckets + 1].
};

}  // namespace jtbe::cpu
