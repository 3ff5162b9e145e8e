// Divides an update among threads. table_update.h has the work on each table.
#include "cpu/update.h"

#include <algorithm>
#include <vector>

#include "cpu/table_update.h"

namespace jtbe::cpu {
namespace {

// The most keys of a table that stays one task.
constexpr int64_t kMaxUnsplitKeys = 1 << 18;

// A whole table, or one bucket of a table that is split.
struct Task {
  const TableUpdate* table;
  int32_t bucket;
  int64_t cost;

  void Run() const {
    if (table->num_buckets() > 0) {
      table->RunBucket(bucket);
    } else {
      table->RunWhole();
    }
  }
};

// Returns an update for each table that has ids, with that table's pieces.
std::vector<TableUpdate> GroupByTable(const Call& call, const WorkList& work,
                                      const Kernels& kernels, const Threads& threads,
                                      Squares* squares) {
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

// Splits these tables, and partitions the keys of all their pieces into buckets in `scratch`.
void PartitionKeys(const std::vector<TableUpdate*>& tables, ArrayScratch& scratch,
                   const Threads& threads) {
  Extent size;
  for (const TableUpdate* table : tables) size += table->size();
  Arrays shared = scratch.Reserve(size);
  std::vector<std::pair<TableUpdate*, int32_t>> pieces;
  for (TableUpdate* table : tables) {
    table->Split(CeilDiv(4 * table->cost(), threads.share()), shared);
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
  Squares squares;
  std::vector<TableUpdate> tables =
      GroupByTable(call, work, kernels, threads, call.op == Op::kNorm ? &squares : nullptr);
  std::vector<TableUpdate*> large;
  std::vector<Task> tasks;
  for (TableUpdate& table : tables) {
    if (threads.IsTooLarge(table.cost()) || table.size().keys > kMaxUnsplitKeys) {
      large.push_back(&table);
    } else {
      tasks.push_back({&table, 0, table.cost()});
    }
  }

  const Borrowed<ArrayScratch> scratch;
  PartitionKeys(large, *scratch, threads);
  for (const TableUpdate* table : large) {
    const std::vector<int32_t> sizes = table->BucketSizes();
    for (int32_t i = 0; i < table->num_buckets(); ++i) {
      if (sizes[i] > 0) tasks.push_back({table, i, sizes[i] * table->cost_per_key()});
    }
  }

  // The largest tasks go first, so that the threads end close together.
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const Task& a, const Task& b) { return a.cost > b.cost; });
  threads.For(tasks.size(), [&](int64_t i) { tasks[i].Run(); });
  if (call.op == Op::kNorm) {
    Require(call.num_squares == 1, "squares must be one number");
    *call.squares = squares.sum.Total();
  }
}

}  // namespace jtbe::cpu
