// Divides the work on dynamic tables among threads. index_kernels.cc has the inner loops.
#include "cpu/index.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cpu/memory.h"
#include "cpu/sort.h"

namespace jtbe::cpu {
namespace {

// Returns all the positions whose rows a piece writes. Unlike its ids, they may be in no bag.
Range CoveredBy(const Piece& piece) {
  Require(piece.span->pooling == Pooling::kNone, "raw ids must come unpooled");
  return {piece.span->first + piece.bags.begin, piece.span->first + piece.bags.end};
}

// Groups never interact, so a task can take all the rules of an update in order for some of them.
struct ClaimTask {
  int32_t table;
  GroupShare groups;
  int64_t ids;  // Its share of the table's.
  std::array<int32_t, kIndexCounters> counters;
};

class GroupClaimer {
 public:
  GroupClaimer(const IndexCall& call, const IndexKernels& kernels, ClaimTask& task)
      : call_(call), kernels_(kernels), task_(task), index_(call.index.Of(call.in, task.table)) {
    (*scratch_).misses.clear();
  }

  // Records the use of the held ids at some positions, and lists the others.
  void Take(const int32_t* rows, const RawBatch& raw, Range positions) {
    for (int32_t first = positions.begin; first < positions.end; first += kRunIds) {
      TakeRun(rows, raw, {first, Min(first + kRunIds, positions.end)});
    }
  }

  // Admits the listed ids, and writes the rows that they get.
  void Admit() {
    ClaimScratch& scratch = *scratch_;
    const auto count = static_cast<int32_t>(scratch.misses.size());
    if (count == 0) return;
    const std::span<const Key> order(SortMisses(), count);

    Newcomer* newcomers = scratch.newcomers.Reserve(count);
    int32_t distinct = 0;
    for (const Key key : order) {
      const Newcomer& next = scratch.misses[SourceOf(key)].newcomer;
      if (distinct > 0 && newcomers[distinct - 1].id.Value() == next.id.Value()) {
        newcomers[distinct - 1].count = Min(newcomers[distinct - 1].count + next.count, kMaxUses);
      } else {
        newcomers[distinct++] = next;
      }
    }
    kernels_.admit(index_, newcomers, distinct, task_.counters.data());
    kernels_.initialize(call_.in, call_.in.tables[task_.table], *index_.policy, newcomers, distinct,
                        scratch.row.Reserve(index_.policy->whole_dim + 1));

    for (const Key key : order) {
      const Miss& miss = scratch.misses[SourceOf(key)];
      if (newcomers->id.Value() != miss.newcomer.id.Value()) ++newcomers;
      if (newcomers->place >= 0) *miss.row = index_.RowAt(newcomers->place);
    }
  }

 private:
  struct ClaimScratch {
    std::vector<Miss> misses;
    Scratch<Key> keys, spare;
    Scratch<Newcomer> newcomers;
    Scratch<float> row;
  };

  void TakeRun(const int32_t* rows, const RawBatch& raw, Range run) {
    task_.counters[static_cast<int>(IndexCounter::kHits)] +=
        kernels_.touch(index_, task_.groups, rows, raw, run);
    Miss listed[kRunIds];
    const int32_t count = kernels_.list_misses(index_, task_.groups, rows, raw, run, listed);
    std::vector<Miss>& misses = (*scratch_).misses;
    misses.insert(misses.end(), listed, listed + count);
  }

  // Returns a key for each miss, in order of group and then of id.
  const Key* SortMisses() const {
    ClaimScratch& scratch = *scratch_;
    const std::vector<Miss>& misses = scratch.misses;
    const auto count = static_cast<int32_t>(misses.size());
    const auto id_of = [&](int32_t i) { return misses[i].newcomer.id.Value(); };
    // A group has few misses, so one sort takes both the group and some of the id's leading bits.
    // They give about 16 buckets for each miss, which leaves few ties.
    const int64_t groups = index_.policy->groups;
    const int bucket_bits = Min(BitWidth(count) + 4, 31);  // A bucket must fit an int32.
    // With no bit left for the id, LeadingBits could shift by 64.
    const int id_bits = Max(bucket_bits - BitWidth(groups - 1), 1);
    const LeadingBits leading(count, id_of, id_bits);
    Key *keys = scratch.keys.Reserve(count), *spare = scratch.spare.Reserve(count);
    for (int32_t i = 0; i < count; ++i) {
      const int32_t group = misses[i].newcomer.home.first / kRowsPerGroup;
      keys[i] = MakeKey(group << id_bits | leading(id_of(i)), i);
    }
    if (SortByRow(keys, spare, count, groups << id_bits) != keys) std::swap(keys, spare);
    BreakTies(keys, spare, count, id_of);
    return keys;
  }

  const IndexCall& call_;
  const IndexKernels& kernels_;
  ClaimTask& task_;
  const TableIndex index_;
  const Borrowed<ClaimScratch> scratch_;
};

// Returns the tasks of a claim, the largest first. `pieces` are those of each table.
std::vector<ClaimTask> PlanClaim(const IndexCall& call,
                                 const std::vector<std::vector<const Piece*>>& pieces,
                                 const Threads& threads) {
  std::vector<ClaimTask> tasks;
  for (int32_t table = 0; table < call.in.num_tables; ++table) {
    int64_t ids = 0, cost = 0;
    for (const Piece* piece : pieces[table]) {
      ids += piece->positions().size();
      cost += piece->cost();
    }
    if (ids == 0) continue;
    // Every part reads all the table's rows to pick its own, so there are no more than it takes.
    const auto parts =
        std::bit_ceil(static_cast<uint32_t>(Max<int64_t>(cost / threads.share(), 1)));
    for (uint32_t part = 0; part < parts; ++part)
      tasks.push_back({table, {part, parts}, ids / parts, {}});
  }
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const ClaimTask& a, const ClaimTask& b) { return a.ids > b.ids; });
  return tasks;
}

}  // namespace

void FindRows(const IndexCall& call, const WorkList& work, const IndexKernels& kernels,
              const Threads& threads) {
  threads.For(work.pieces().size(), [&](int64_t i) {
    const Piece& piece = work.pieces()[i];
    const RawBatch raw = call.index.Of(call.in, work.SegmentOf(piece.span));
    const Range covered = CoveredBy(piece), live = piece.positions();
    const int32_t table = piece.span->table_index;
    if (live.size() < covered.size()) {
      std::fill(raw.rows + covered.begin, raw.rows + covered.end, kPadding);
    }
    if (call.index.Holds(call.in, table)) {
      return kernels.find(call.index.Of(call.in, table), raw, live);
    }
    for (int32_t p = live.begin; p < live.end; ++p) {
      raw.rows[p] = call.index.Unindexed(table, raw.Id(p));
    }
  });
}

void ClaimRows(const IndexCall& call, const WorkList& work, const IndexKernels& kernels,
               const Threads& threads) {
  std::vector<std::vector<const Piece*>> by_table(call.in.num_tables);
  for (const Piece& piece : work.pieces()) {
    const int32_t table = piece.span->table_index;
    if (call.index.Holds(call.in, table) && call.index.policies[table].is_taken) {
      by_table[table].push_back(&piece);
    }
  }
  threads.For(work.pieces().size(), [&](int64_t i) {
    const Piece& piece = work.pieces()[i];
    const Range covered = CoveredBy(piece);
    int32_t* rows = call.index.Of(call.in, work.SegmentOf(piece.span)).rows;
    std::copy_n(piece.span->ids + covered.begin, covered.size(), rows + covered.begin);
  });

  std::vector<ClaimTask> tasks = PlanClaim(call, by_table, threads);
  threads.For(tasks.size(), [&](int64_t i) {
    GroupClaimer claimer(call, kernels, tasks[i]);
    for (const Piece* piece : by_table[tasks[i].table]) {
      const RawBatch raw = call.index.Of(call.in, work.SegmentOf(piece->span));
      claimer.Take(piece->span->ids, raw, piece->positions());
    }
    claimer.Admit();
  });

  std::fill_n(call.index.counters, int64_t{call.in.num_tables} * kIndexCounters, 0);
  for (const ClaimTask& task : tasks) {
    int32_t* totals = call.index.counters + int64_t{task.table} * kIndexCounters;
    for (int counter = 0; counter < kIndexCounters; ++counter) {
      totals[counter] += task.counters[counter];
    }
  }
}

void ReadAbsent(const IndexCall& call, const WorkList& work, const IndexKernels& kernels,
                const Threads& threads) {
  // A long bag is one task, since its slices would all add to one output.
  std::vector<Piece> tasks;
  for (const LongBag& bag : work.long_bags()) tasks.push_back({bag.span, {bag.bag, bag.bag + 1}});
  for (const Piece& piece : work.pieces()) {
    if (piece.slice < 0 && piece.span->HasTable()) tasks.push_back(piece);
  }
  threads.For(tasks.size(), [&](int64_t i) {
    const Span& span = *tasks[i].span;
    const RawBatch raw = call.index.Of(call.in, work.SegmentOf(&span));
    kernels.read_absent(span, raw, call.index.policies[span.table_index], tasks[i].bags);
  });
}

}  // namespace jtbe::cpu
