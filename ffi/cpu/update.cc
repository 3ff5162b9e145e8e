// Each id becomes a key (row, source). A stable sort by row brings duplicates together in the order
// of the input, so a row's sum is the same however the work is divided.
//
// A small table is one task, which stays in one core's cache from keys to step. A large one goes in
// two rounds: its pieces deal their keys into buckets by row, then each bucket is a task.
#include "cpu/update.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <vector>

#include "cpu/memory.h"
#include "cpu/sort.h"

namespace jtbe::cpu {
namespace {

// The keys that a task should sort: with their second buffer they fit a core's own cache.
constexpr int64_t kBucketKeys = 1 << 15;
constexpr int64_t kMaxBuckets = 256;
// The most keys of a table that stays one task.
constexpr int64_t kMaxUnsplitKeys = 1 << 18;
// A row with more terms is summed in chunks of this many, which threads can share.
constexpr int32_t kChunkTerms = 1 << 12;

// Where a piece's keys, sources and packed cotangents go. Also a count of each.
struct Extent {
  int64_t keys = 0;
  int64_t sources = 0;
  int64_t floats = 0;

  void operator+=(const Extent& e) { keys += e.keys, sources += e.sources, floats += e.floats; }
};

struct Arrays {
  Key* keys;
  Source* sources;
  float* floats;

  Arrays operator+(const Extent& e) const {
    return {keys + e.keys, sources + e.sources, floats + e.floats};
  }
};

struct ArrayScratch {
  Scratch<Key> keys;
  Scratch<Source> sources;
  Scratch<float> floats;

  Arrays Reserve(const Extent& e) {
    return {keys.Reserve(e.keys), sources.Reserve(e.sources), floats.Reserve(e.floats)};
  }
};

struct WorkerScratch {
  ArrayScratch arrays;
  Scratch<Key> spare_keys;
  Scratch<int32_t> starts;
  Scratch<float> rows;
  ArrayScratch chunks;
};

WorkerScratch& Worker() {
  thread_local WorkerScratch scratch;
  return scratch;
}

// Whether to copy the piece's cotangents side by side. In a wide output each lies on a page of its
// own and many share a cache set, so reading one for each id would miss the TLB and the cache.
bool Packs(const Piece& piece) {
  return piece.span->stride > piece.span->dim && piece.positions().size() / 2 >= piece.bags.size();
}

// The result of a norm, which tasks add to.
struct Squares {
  std::mutex mutex;
  ExactSum sum;
};

class TableUpdate {
 public:
  TableUpdate(const Call& call, const Kernels& kernels, const Threads& threads, int32_t index,
              Squares* squares)
      : kernels_(kernels.step),
        threads_(threads),
        squares_(squares),
        table_(call.in.tables[index]),
        stack_(call.in.stacks[table_.stack]),
        lines_(call.in.stacks[stack_.lines]),
        hyper_(call.hyper[index]) {}

  void Add(const Piece& piece) {
    pieces_.push_back({piece, size_});
    const int64_t ids = piece.positions().size(), bags = piece.bags.size();
    size_ += {ids, piece.span->weights ? ids : bags, Packs(piece) ? bags * stack_.dim : 0};
    cost_ += piece.cost();
  }

  const Extent& size() const { return size_; }
  int64_t cost() const { return cost_; }
  int64_t cost_per_key() const { return cost_ / size_.keys; }
  int32_t num_pieces() const { return static_cast<int32_t>(pieces_.size()); }
  int32_t num_buckets() const { return buckets_; }

  void RunWhole() const {
    const Arrays arrays = Worker().arrays.Reserve(size_);
    Key* end = arrays.keys;
    for (const auto& piece : pieces_) end = Expand(piece, arrays, end);
    SortAndStep(arrays.keys, static_cast<int32_t>(end - arrays.keys), arrays.sources);
  }

  void Split(int64_t min_buckets, const Arrays& arrays) {
    const int64_t wanted = Min(Max(size_.keys / kBucketKeys, min_buckets), kMaxBuckets);
    buckets_ = 1 << BitWidth(wanted - 1);
    shift_ = Clamp(BitWidth(table_.rows / buckets_) - 1, 0, 4);
    shared_ = arrays;
    edges_.resize(pieces_.size() * (buckets_ + 1));
  }

  // The first round: leaves the piece's keys in the shared array, ordered by bucket.
  void Deal(int32_t index) {
    const PlacedPiece& placed = pieces_[index];
    Key* keys = Worker().spare_keys.Reserve(placed.piece.positions().size());
    const Key* end = Expand(placed, shared_, keys);
    int32_t next[kMaxBuckets + 1] = {};
    for (const Key* key = keys; key != end; ++key) ++next[BucketOf(*key)];
    std::exclusive_scan(next, next + buckets_ + 1, next, static_cast<int32_t>(placed.start.keys));
    std::copy_n(next, buckets_ + 1, &edges_[size_t{1} * index * (buckets_ + 1)]);
    for (const Key* key = keys; key != end; ++key) shared_.keys[next[BucketOf(*key)]++] = *key;
  }

  int32_t BucketSize(int32_t bucket) const {
    int32_t count = 0;
    for (size_t i = bucket; i < edges_.size(); i += buckets_ + 1)
      count += edges_[i + 1] - edges_[i];
    return count;
  }

  // The second round.
  void RunBucket(int32_t bucket) const {
    const int32_t count = BucketSize(bucket);
    Key* keys = Worker().arrays.keys.Reserve(count);
    Key* end = keys;
    for (size_t i = bucket; i < edges_.size(); i += buckets_ + 1) {
      end = std::copy(shared_.keys + edges_[i], shared_.keys + edges_[i + 1], end);
    }
    SortAndStep(keys, count, shared_.sources);
  }

 private:
  struct PlacedPiece {
    Piece piece;
    Extent start;
  };

  // Low bits, so that ids sorted by frequency spread out, but not the lowest, so that two threads
  // share no cache line of a slot, unless the table has too few rows for that.
  int32_t BucketOf(Key key) const { return RowOf(key) >> shift_ & (buckets_ - 1); }

  // Writes the piece's sources, and its keys from `out` on. Returns the end of the keys.
  Key* Expand(const PlacedPiece& placed, const Arrays& arrays, Key* out) const {
    const Span span = *placed.piece.span;
    const Range bags = placed.piece.bags;
    auto source = static_cast<uint32_t>(placed.start.sources);
    float* packed = Packs(placed.piece) ? arrays.floats + placed.start.floats : nullptr;
    for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
      const float* cotangent = span.Data(bag);
      if (packed) {
        const float* later = span.Data(Min(bag + 16, bags.end - 1));
        for (int32_t i = 0; i < Min(span.dim, 256); i += 16) Fetch(later + i);
        cotangent = static_cast<float*>(memcpy(packed, cotangent, span.dim * sizeof(float)));
        packed += span.dim;
      }
      const Range range = span.Bag(bag);
      const float scale = BagScale(span, range);
      for (int32_t p = range.begin; p < range.end; ++p) {
        *out = MakeKey(span.ids[p], source);
        out += span.Holds(span.ids[p]);
        if (span.weights) arrays.sources[source++] = {cotangent, scale * span.weights[p]};
      }
      if (!span.weights) arrays.sources[source++] = {cotangent, scale};
    }
    return out;
  }

  void SortAndStep(Key* keys, int32_t count, const Source* sources) const {
    Key* spare = Worker().spare_keys.Reserve(count);
    if (const int32_t hot = TakeOutHotRow(keys, spare, count)) {
      StepInChunks(spare, hot, sources);
      count -= hot;
    }
    if (count == 0) return;
    keys = SortByRow(keys, spare, count, table_.rows);
    int32_t* starts = Worker().starts.Reserve(int64_t{count} + 1);
    const int32_t runs = FindRuns(keys, count, starts);
    int32_t first = 0;
    // The other rows have a key each, at least.
    for (int32_t run = 0; run < runs && count - runs >= kChunkTerms; ++run) {
      const int32_t terms = starts[run + 1] - starts[run];
      if (terms <= kChunkTerms) continue;
      Step({keys, starts + first, run - first, sources}, hyper_);
      StepInChunks(keys + starts[run], terms, sources);
      first = run + 1;
    }
    Step({keys, starts + first, runs - first, sources}, hyper_);
  }

  // For the keys of one row. The sums of their chunks become its terms.
  void StepInChunks(const Key* keys, int32_t count, const Source* sources) const {
    const int32_t chunks = CeilDiv(count, kChunkTerms), dim = stack_.dim;
    const Arrays sums = Worker().chunks.Reserve({chunks, chunks, int64_t{chunks} * dim});
    threads_.ForPart(count * cost_per_key()).For(chunks, [&](int64_t i) {
      const int32_t starts[] = {0, Min<int32_t>(kChunkTerms, count - i * kChunkTerms)};
      float* sum = sums.floats + i * dim;
      kernels_.sum(dim, {keys + i * kChunkTerms, starts, 1, sources}, hyper_.max_gradient, sum);
      sums.keys[i] = MakeKey(RowOf(keys[0]), i);
      sums.sources[i] = {sum, 1.0f};
    });
    Hyper clipped_already = hyper_;
    clipped_already.max_gradient = 0.0f;
    const int32_t starts[] = {0, chunks};
    Step({sums.keys, starts, 1, sums.sources}, clipped_already);
  }

  void Step(const Runs& runs, const Hyper& hyper) const {
    float* scratch = Worker().rows.Reserve(kScratchRows * stack_.dim);
    if (stack_.tags) return StepWhereTheyLive(runs, hyper, scratch);
    if (!squares_) return kernels_.step(stack_, table_.first_row, hyper, runs, scratch);
    ExactSum sum;
    kernels_.measure(stack_.dim, runs, scratch, sum);
    const std::lock_guard lock(squares_->mutex);
    squares_->sum.Add(sum);
  }

  void StepWhereTheyLive(const Runs& runs, const Hyper& hyper, float* scratch) const {
    for (int32_t i = 0; i < runs.count; ++i) {
      const Runs one{runs.keys, runs.starts + i, 1, runs.sources};
      const int32_t row = RowOf(runs.keys[runs.starts[i]]);
      const int32_t line = FindLine(stack_.tags, stack_.sets, table_.first_row + row);
      line < 0 ? kernels_.step(stack_, table_.first_row, hyper, one, scratch)
               : kernels_.step(lines_, line - row, hyper, one, scratch);
    }
  }

  const StepKernels& kernels_;
  const Threads& threads_;
  Squares* const squares_;  // Null for an update.
  const Table& table_;
  const Stack& stack_;
  const Stack& lines_;
  const Hyper& hyper_;
  std::vector<PlacedPiece> pieces_;
  Extent size_;
  int64_t cost_ = 0;
  // For a split table.
  int32_t buckets_ = 0;
  int shift_ = 0;
  Arrays shared_{};
  std::vector<int32_t> edges_;  // [piece, bucket + 1] into the shared keys.
};

struct Task {
  TableUpdate* table;
  int32_t index;  // A piece or a bucket.
  int64_t cost;
};

std::vector<TableUpdate> GroupByTable(const Call& call, const Plan& plan, const Kernels& kernels,
                                      const Threads& threads, Squares* squares) {
  std::vector<TableUpdate> tables;
  std::vector<int32_t> place(call.in.num_tables, -1);
  for (const Piece& piece : plan.pieces()) {
    if (!piece.span->HasTable() || piece.positions().size() == 0) continue;
    int32_t& index = place[piece.span->table_index];
    if (index < 0) {
      index = static_cast<int32_t>(tables.size());
      tables.emplace_back(call, kernels, threads, piece.span->table_index, squares);
    }
    tables[index].Add(piece);
    Require(tables[index].size().sources <= UINT32_MAX, "too many bags");
  }
  return tables;
}

}  // namespace

void Update(const Call& call, const Plan& plan, const Kernels& kernels, const Threads& threads) {
  Squares squares;
  std::vector<TableUpdate> tables =
      GroupByTable(call, plan, kernels, threads, call.op == Op::kNorm ? &squares : nullptr);
  std::vector<TableUpdate*> large;
  std::vector<Task> tasks;
  Extent shared_size;
  for (TableUpdate& table : tables) {
    if (threads.IsTooLarge(table.cost()) || table.size().keys > kMaxUnsplitKeys) {
      large.push_back(&table);
      shared_size += table.size();
    } else {
      tasks.push_back({&table, 0, table.cost()});
    }
  }

  const Borrowed<ArrayScratch> scratch;
  Arrays shared = (*scratch).Reserve(shared_size);
  std::vector<Task> deals;
  for (TableUpdate* table : large) {
    table->Split(CeilDiv(4 * table->cost(), threads.share()), shared);
    shared = shared + table->size();
    for (int32_t i = 0; i < table->num_pieces(); ++i) deals.push_back({table, i, 0});
  }
  threads.For(deals.size(), [&](int64_t i) { deals[i].table->Deal(deals[i].index); });

  for (TableUpdate* table : large) {
    for (int32_t i = 0; i < table->num_buckets(); ++i) {
      tasks.push_back({table, i, table->BucketSize(i) * table->cost_per_key()});
    }
  }
  // Largest first, so that the threads end close together.
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const Task& a, const Task& b) { return a.cost > b.cost; });
  threads.For(tasks.size(), [&](int64_t i) {
    const TableUpdate& table = *tasks[i].table;
    table.num_buckets() > 0 ? table.RunBucket(tasks[i].index) : table.RunWhole();
  });
  if (call.op == Op::kNorm) {
    Require(call.num_squares == 1, "squares must be one number");
    *call.squares = squares.sum.Total();
  }
}

}  // namespace jtbe::cpu
