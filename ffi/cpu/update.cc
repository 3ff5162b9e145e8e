// Each id becomes a key (row, source). A stable sort by row brings duplicates together in the order
// of the input, so a row's sum is the same however the work is divided.
//
// A small table is one task, which stays in one core's cache from keys to step. A large one goes in
// two rounds: its pieces deal their keys into buckets by row, then each bucket is a task. A row
// that has many of the keys gets a bucket to itself, which needs no sort.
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
// Of a table's rows. Each is two buckets: for its hot row, if it has one, and for the others.
constexpr int64_t kMaxClasses = 256;
constexpr int64_t kMaxBuckets = 2 * kMaxClasses;
// The most keys of a table that stays one task.
constexpr int64_t kMaxUnsplitKeys = 1 << 18;
// A row with more terms is summed in chunks of this many, which threads can share.
constexpr int32_t kChunkTerms = 1 << 12;
// The bags whose cotangents are copied in one call.
constexpr int32_t kPackedBags = 4;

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
  Scratch<int32_t> before;
  Scratch<float> rows;
  ArrayScratch chunks;
};

WorkerScratch& Worker() {
  thread_local WorkerScratch scratch;
  return scratch;
}

// Whether to copy the piece's cotangents side by side, as float32. In a wide output each lies on a
// page of its own and many share a cache set, so reading one for each id would miss the TLB and the
// cache. Those of 16 bits are always copied, so that each is widened only once.
bool Packs(const Piece& piece) {
  if (piece.span->data_format != Format::kFloat32) return true;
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
    size_ += {ids, piece.span->weights ? ids : bags, Packs(piece) ? bags * stack_.dim : 0};
    cost_ += piece.cost();
  }

  const Extent& size() const { return size_; }
  int64_t cost() const { return cost_; }
  int64_t cost_per_key() const { return cost_ / size_.keys; }
  int32_t num_pieces() const { return static_cast<int32_t>(pieces_.size()); }
  int32_t num_buckets() const { return 2 * classes_; }

  void RunWhole() const {
    const Arrays arrays = Worker().arrays.Reserve(size_);
    Key* end = arrays.keys;
    for (const auto& piece : pieces_) end = Expand(piece, arrays, end);
    SortAndStep(arrays.keys, static_cast<int32_t>(end - arrays.keys), arrays.sources);
  }

  void Split(int64_t min_classes, const Arrays& arrays) {
    const int64_t wanted = Min(Max(size_.keys / kBucketKeys, min_classes), kMaxClasses);
    classes_ = 1 << BitWidth(wanted - 1);
    shift_ = Clamp(BitWidth(table_.rows / classes_) - 1, 0, 4);
    shared_ = arrays;
    edges_.resize(pieces_.size() * (num_buckets() + 1));
    hot_rows_.assign(classes_, -1);
    if (size_.keys >= kBucketKeys) FindHotRows();
  }

  // The first round: leaves the piece's keys in the shared array, ordered by bucket.
  void Deal(int32_t index) {
    const PlacedPiece& placed = pieces_[index];
    Key* keys = Worker().spare_keys.Reserve(placed.piece.positions().size());
    const Key* end = Expand(placed, shared_, keys);
    int32_t next[kMaxBuckets + 1] = {};
    for (const Key* key = keys; key != end; ++key) ++next[BucketOf(*key)];
    const size_t edges = num_buckets() + 1;
    std::exclusive_scan(next, next + edges, next, static_cast<int32_t>(placed.start.keys));
    std::copy_n(next, edges, &edges_[index * edges]);
    for (const Key* key = keys; key != end; ++key) shared_.keys[next[BucketOf(*key)]++] = *key;
  }

  std::vector<int32_t> BucketSizes() const {
    std::vector<int32_t> sizes(num_buckets());
    for (size_t first = 0; first < edges_.size(); first += sizes.size() + 1) {
      for (size_t i = 0; i < sizes.size(); ++i)
        sizes[i] += edges_[first + i + 1] - edges_[first + i];
    }
    return sizes;
  }

  // The second round.
  void RunBucket(int32_t bucket) const {
    const auto edge = [&](size_t piece) { return &edges_[piece * (num_buckets() + 1) + bucket]; };
    // How many of the bucket's keys come before each piece's.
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
    if (bucket % 2 == 1 && count > kChunkTerms) return StepInChunks(count, shared_.sources, gather);
    SortAndStep(gather({0, count}, Worker().arrays.keys.Reserve(count)), count, shared_.sources);
  }

 private:
  struct PlacedPiece {
    Piece piece;
    Extent start;
  };

  // Low bits, so that ids sorted by frequency spread out, but not the lowest, so that two threads
  // share no cache line of a slot, unless the table has too few rows for that. The first rows of
  // such ids are so hot that neighbours must part all the same.
  int32_t ClassOf(int32_t row) const {
    return (row < kMaxClasses ? row : row >> shift_) & (classes_ - 1);
  }
  int32_t BucketOf(Key key) const {
    const int32_t row = RowOf(key), own = ClassOf(row);
    return 2 * own + (row == hot_rows_[own]);
  }

  // The rows that repeat most in a sample. A wrong guess costs only time.
  void FindHotRows() {
    constexpr int kSamples = 64;
    int32_t rows[kSamples], *end = rows;
    for (int64_t i = 0, at = 0; i < kSamples; ++i, at += num_pieces()) {
      const Piece& piece = pieces_[at / kSamples].piece;
      const Range range = piece.positions();
      *end = piece.span->ids[range.begin + at % kSamples * range.size() / kSamples];
      end += piece.span->Holds(*end);
    }
    std::sort(rows, end);
    int32_t repeats[kMaxClasses] = {};
    for (int32_t *row = rows, *first = rows; row != end; ++row) {
      if (*row != *first) first = row;
      const int32_t own = ClassOf(*row);
      if (row - first > repeats[own]) repeats[own] = row - first, hot_rows_[own] = *row;
    }
  }

  // Writes the piece's sources, and its keys from `out` on. Returns the end of the keys.
  Key* Expand(const PlacedPiece& placed, const Arrays& arrays, Key* out) const {
    const Span span = *placed.piece.span;
    const Range bags = placed.piece.bags;
    auto source = static_cast<uint32_t>(placed.start.sources);
    float* packed = Packs(placed.piece) ? arrays.floats + placed.start.floats : nullptr;
    for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
      const int64_t index = bag - bags.begin;
      float* cotangent = packed ? packed + index * span.dim : span.Floats(bag);
      // A few at a time, so that making their keys overlaps with fetching the next.
      if (packed && index % kPackedBags == 0) {
        load_(span, {bag, Min(bag + kPackedBags, bags.end)}, cotangent);
      }
      const Range range = span.Bag(bag);
      const float scale = placed.piece.scale * BagScale(span, range);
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
    if (count == 0) return;
    keys = SortByRow(keys, Worker().spare_keys.Reserve(count), count, table_.rows);
    int32_t* starts = Worker().starts.Reserve(int64_t{count} + 1);
    const int32_t runs = FindRuns(keys, count, starts);
    int32_t first = 0;
    // The other rows have a key each, at least.
    for (int32_t run = 0; run < runs && count - runs >= kChunkTerms; ++run) {
      const int32_t terms = starts[run + 1] - starts[run];
      if (terms <= kChunkTerms) continue;
      Step({keys, starts + first, run - first, sources}, hyper_);
      StepInChunks(terms, sources,
                   [&](Range range, Key*) { return keys + starts[run] + range.begin; });
      first = run + 1;
    }
    Step({keys, starts + first, runs - first, sources}, hyper_);
  }

  // For one row, whose keys `keys_in(range, buffer)` returns. Their chunks' sums become its terms.
  template <class F>
  void StepInChunks(int32_t count, const Source* sources, const F& keys_in) const {
    const int32_t chunks = CeilDiv(count, kChunkTerms), dim = stack_.dim;
    const Arrays sums = Worker().chunks.Reserve({chunks, chunks, int64_t{chunks} * dim});
    threads_.ForPart(count * cost_per_key()).For(chunks, [&](int64_t i) {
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
  const decltype(ReadKernels::load) load_;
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
  int32_t classes_ = 0;
  int shift_ = 0;
  std::vector<int32_t> hot_rows_;  // By class, or -1.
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
    const std::vector<int32_t> sizes = table->BucketSizes();
    for (int32_t i = 0; i < table->num_buckets(); ++i) {
      if (sizes[i] > 0) tasks.push_back({table, i, sizes[i] * table->cost_per_key()});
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
