// Divides an update among threads. table_update.h has the work on each table.
#include "cpu/update.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/memory.h"
#include "cpu/table_update.h"

namespace jtbe::cpu {
namespace {

// The most keys of a table that stays one task.
constexpr int64_t kMaxUnsplitKeys = 1 << 18;

// A whole table, or one bucket of a table that is split.
struct Task {
  const TableUpdate* table;
  int32_t bucket;
  int32_t keys_before;  // Those of its table's earlier buckets.
  int64_t cost;

  void Run() const {
    if (table->num_buckets() > 0) {
      table->RunBucket(bucket, keys_before);
    } else {
      table->RunWhole();
    }
  }
};

// Returns an update for each table that has ids, with that table's pieces.
std::vector<TableUpdate> GroupByTable(const Call& call, const WorkList& work,
                                      const Kernels& kernels, const Threads& threads,
                                      Squares& squares) {
  std::vector<TableUpdate> tables;
  std::vector<int32_t> place(call.in.num_tables, -1);
  for (const Piece& piece : work.pieces()) {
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

// Gives each table its entries, in the order of the tables' indices, and zeroes what is to be
// written at them.
void AssignEntries(const Call& call, std::vector<TableUpdate>& tables) {
  std::vector<int64_t> keys(call.in.num_tables + 1);
  for (const TableUpdate& table : tables) keys[table.index() + 1] = table.size().keys;
  std::partial_sum(keys.begin(), keys.end(), keys.begin());
  Require(keys.back() <= call.num_entries, "segments overlap");
  for (TableUpdate& table : tables)
    table.set_first_entry(static_cast<int32_t>(keys[table.index()]));

  const ColumnPass& pass = call.columns;
  std::fill_n(call.squares, call.num_squares, 0.0f);
  std::fill_n(pass.new_sums, pass.measured * call.num_entries, 0.0f);
  if (pass.new_range) std::fill_n(pass.new_range, kRangeFields * call.num_entries, 0.0f);
}

// Splits these tables, and partitions the keys of all their pieces into buckets in `scratch`.
void PartitionKeys(const Call& call, const std::vector<TableUpdate*>& tables, ArrayScratch& scratch,
                   const Threads& threads) {
  Extent size;
  for (const TableUpdate* table : tables) size += table->size();
  Arrays shared = scratch.Reserve(size);
  std::vector<std::pair<TableUpdate*, int32_t>> pieces;
  for (TableUpdate* table : tables) {
    table->Split(HasEntries(call) ? 1 : CeilDiv(4 * table->cost(), threads.share()), shared);
    shared = shared + table->size();
    for (int32_t i = 0; i < table->num_pieces(); ++i) pieces.emplace_back(table, i);
  }
  threads.For(pieces.size(), [&](int64_t i) {
    const auto [table, piece] = pieces[i];
    table->Partition(piece);
  });
}

}  // namespace

void Update(const Call& call, const WorkList& work, const Kernels& kernels,
            const Threads& threads) {
  Require(!call.squares || call.num_squares == 1 || call.num_squares == call.num_entries,
          "squares must be one number, or one for each id");
  if (call.lists_gradients) {
    // XLA maps a large buffer anew for each call, and small pages would fault for every few rows.
    const RowGradients& list = call.gradients;
    AdviseHugePages(reinterpret_cast<char*>(list.sums),
                    int64_t{list.room} * call.stacks[0].dim * sizeof(float));
  }
  Squares squares;
  std::vector<TableUpdate> tables = GroupByTable(call, work, kernels, threads, squares);
  if (HasEntries(call)) AssignEntries(call, tables);
  std::vector<TableUpdate*> large;
  std::vector<Task> tasks;
  for (TableUpdate& table : tables) {
    // Entries follow from the buckets, which must then not depend on the threads.
    const bool is_large =
        HasEntries(call) ? table.size().keys > kMaxUnsplitKeys / 2
                         : threads.IsTooLarge(table.cost()) || table.size().keys > kMaxUnsplitKeys;
    if (is_large) {
      large.push_back(&table);
    } else {
      tasks.push_back({&table, 0, 0, table.cost()});
    }
  }

  const Borrowed<ArrayScratch> scratch;
  PartitionKeys(call, large, *scratch, threads);
  for (const TableUpdate* table : large) {
    const std::vector<int32_t> sizes = table->BucketSizes();
    for (int32_t i = 0, before = 0; i < table->num_buckets(); ++i) {
      if (sizes[i] > 0) tasks.push_back({table, i, before, sizes[i] * table->cost_per_key()});
      before += sizes[i];
    }
  }

  // The largest tasks go first, so that the threads end close together.
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const Task& a, const Task& b) { return a.cost > b.cost; });
  threads.For(tasks.size(), [&](int64_t i) { tasks[i].Run(); });
  if (call.squares && !HasEntries(call)) *call.squares = squares.sum.Total();
}

}  // namespace jtbe::cpu
