// Chooses the rows that enter a cache, as common/admission.h describes.
#include <algorithm>
#include <array>

#include "cpu/cache_lines.h"
#include "cpu/exchange.h"
#include "cpu/memory.h"
#include "cpu/sort.h"

namespace jtbe::cpu {
namespace {

constexpr int32_t kTaskRows = 4096, kTaskSets = 256;
// What a row costs, in floats moved: its set's tags and stamps.
constexpr int64_t kRowCost = 2 * kWays;
// Stands for the worth of a row that is no miss.
constexpr int32_t kNoMiss = -1;

struct AdmissionScratch {
  Scratch<int32_t> worths, starts;
  Scratch<Key> keys, spare;
};

// Records the use of some wanted rows, and writes the worth of those that miss.
void RecordUses(const Admission work, Range wanted, int32_t* worths) {
  constexpr int32_t kAhead = 16;
  std::fill(work.lines + wanted.begin, work.lines + wanted.end, -1);
  std::fill(work.evicted + wanted.begin, work.evicted + wanted.end, -1);
  std::fill(worths + wanted.begin, worths + wanted.end, kNoMiss);
  while (wanted.size() > 0 && !work.IsRow(wanted.end - 1)) --wanted.end;
  int32_t lines[kTaskRows];
  FindLines(reinterpret_cast<const FourTags*>(work.tags), work.sets, wanted.size(), lines,
            [&](int32_t i) { return work.rows[wanted.begin + i]; });
  for (int32_t at = 0; at < wanted.size(); ++at) {
    Fetch(work.stamps + Max(lines[Min(at + kAhead, wanted.size() - 1)], 0));
    const int32_t i = wanted.begin + at;
    if (!work.IsRow(i)) continue;
    const uint32_t worth = work.RecordUse(i, lines[at]);
    if (lines[at] < 0) worths[i] = static_cast<int32_t>(worth);
  }
}

// Admits the worthiest of one set's misses. Each key holds the set and a wanted row's index.
void FillSet(const Admission work, std::span<Key> misses, const int32_t* worths) {
  const int32_t first_line = RowOf(misses[0]) * kWays;
  const int32_t turns = Min(static_cast<int32_t>(misses.size()), kWays);
  for (Key& key : misses) key = MakeKey(kMaxWorth - worths[SourceOf(key)], SourceOf(key));
  if (!std::is_sorted(misses.begin(), misses.end())) {
    std::partial_sort(misses.begin(), misses.begin() + turns, misses.end());
  }
  // Each way's rank counts those that go before it. Comparing all pairs vectorizes, with no branch.
  std::array<int32_t, kWays> scores, ranks{}, way_of_rank;
  for (int way = 0; way < kWays; ++way)
    scores[way] = static_cast<int32_t>(work.Score(first_line + way));
  for (int other = 0; other < kWays; ++other) {
    for (int way = 0; way < kWays; ++way) {
      ranks[way] += scores[other] - (other < way ? 1 : 0) < scores[way] ? 1 : 0;
    }
  }
  for (int way = 0; way < kWays; ++way) way_of_rank[ranks[way]] = way;
  uint32_t price = 0;
  for (int32_t turn = 0; turn < turns; ++turn) {
    const int32_t i = SourceOf(misses[turn]), way = way_of_rank[turn];
    price = Max(price, work.Price(scores[way]));
    if (static_cast<uint32_t>(worths[i]) < price) return;
    work.Admit(i, first_line + way);
  }
}

void FillSets(const Admission work, const int32_t* worths, AdmissionScratch& scratch,
              const Threads& threads) {
  Key* keys = scratch.keys.Reserve(work.size);
  int32_t count = 0;
  for (int32_t i = 0; i < work.size; ++i) {
    if (worths[i] != kNoMiss) keys[count++] = MakeKey(SetOf(work.sets, work.rows[i]), i);
  }
  if (count == 0) return;
  keys = SortByRow(keys, scratch.spare.Reserve(count), count, work.sets);
  int32_t* starts = scratch.starts.Reserve(int64_t{count} + 1);
  const int32_t sets = FindRuns(keys, count, starts);
  threads.For(CeilDiv(sets, kTaskSets), [&](int64_t task) {
    for (int64_t set = task * kTaskSets; set < Min<int64_t>((task + 1) * kTaskSets, sets); ++set) {
      FillSet(work, {keys + starts[set], keys + starts[set + 1]}, worths);
    }
  });
}

// Counts the rows table by table. They rise, so each table's are one stretch.
void Count(const Admission work, const int32_t* worths) {
  auto* counters = reinterpret_cast<uint32_t*>(work.counters);
  std::fill_n(counters, int64_t{work.tables} * kCacheCounters, 0);
  for (int32_t i = 0; i < work.size;) {
    if (!work.IsRow(i)) {
      ++i;
      continue;
    }
    const int32_t table = work.TableOf(i);
    const int32_t end = table + 1 < work.tables ? work.first_rows[table + 1] : work.stack_rows;
    uint32_t sums[kCacheCounters] = {};
    do {
#pragma GCC unroll 5
      for (int counter = 0; counter < kCacheCounters; ++counter) {
        sums[counter] += work.Counted(i, worths[i] != kNoMiss, CacheCounter{counter});
      }
    } while (++i < work.size && work.IsRow(i) && work.rows[i] < end);
    for (int counter = 0; counter < kCacheCounters; ++counter) {
      counters[int64_t{table} * kCacheCounters + counter] += sums[counter];
    }
  }
}

}  // namespace

void Admit(ffi::ThreadPool pool, const AdmitCall& call) {
  const Admission& work = call.work;
  const Threads threads(pool, work.size * kRowCost);
  const Borrowed<AdmissionScratch> scratch;
  int32_t* worths = (*scratch).worths.Reserve(work.size);
  threads.For(CeilDiv(work.size, kTaskRows), [&](int64_t task) {
    const auto first = static_cast<int32_t>(task * kTaskRows);
    RecordUses(work, {first, first + Min(kTaskRows, work.size - first)}, worths);
  });
  FillSets(work, worths, *scratch, threads);
  Count(work, worths);
}

}  // namespace jtbe::cpu
