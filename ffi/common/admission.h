// The work of the admit handler, which decides what a cache holds. It moves no row.
//
// The rows that miss queue up by set, the worthiest first, and in their own order on a tie. In each
// set, the first of them meets the way with the lowest score, the second meets the next lowest, and
// so on. A newcomer enters if it can pay the price of its own way and of all the lower ones. Of two
// ways with one score, the first counts as lower.
#pragma once

#include "common/cache.h"
#include "common/reflection.h"

namespace jtbe {

// What a pass counts for each table, under FBGEMM's names.
JTBE_ENUM(CacheCounter, kNumRequestedIndices, kNumUniqueIndices, kNumUniqueMisses,
          kNumConflictUniqueMisses, kNumConflictMisses)
inline constexpr int kCacheCounters = 5;

// A way's score has its class in the high bits, and its worth in the low ones: a count under LFU,
// or how recent it is under LRU.
inline constexpr int kWorthBits = 29;
inline constexpr uint32_t kMaxWorth = (1u << kWorthBits) - 1;

struct Admission {
  const int32_t* rows;        // [size], rising. One outside the stack stands for none.
  const int32_t* counts;      // [size]: how many ids name each.
  const int32_t* first_rows;  // [tables], rising.
  const int32_t* clock;       // It counts prefetches, and may wrap.
  const int32_t* ahead;       // How many earlier prefetches are for batches still to come.
  int32_t size;
  int32_t tables;
  int32_t stack_rows;
  int32_t sets;
  // These change in place. The last two count each row's uses, and are null unless it is LFU.
  uint32_t* tags;
  int32_t* stamps;
  int32_t* uses;
  int32_t* line_uses;
  // The results.
  int32_t* lines;     // [size]: the line that each row takes, or -1.
  int32_t* evicted;   // [size]: the row that was in that line, or -1.
  int32_t* counters;  // [tables, kCacheCounters]

  JTBE_INLINE bool IsRow(int32_t i) const { return Within(rows[i], 1, stack_rows); }
  JTBE_INLINE int32_t TableOf(int32_t i) const {
    return FindLast(tables, rows[i], [&](int32_t table) { return first_rows[table]; });
  }

  // Notes that wanted row i is used, given its line or -1. Returns its worth.
  JTBE_INLINE uint32_t RecordUse(int32_t i, int32_t line) const {
    if (line >= 0) stamps[line] = *clock;
    const uint32_t count = Min<uint32_t>(counts[i], kMaxWorth);
    if (!uses) return count;
    int32_t& total = line >= 0 ? line_uses[line] : uses[rows[i]];
    total = static_cast<int32_t>(Min(Min<uint32_t>(total, kMaxWorth) + count, kMaxWorth));
    return total;
  }

  JTBE_INLINE uint32_t Score(int32_t line) const {
    if (tags[line] == 0) return kEmpty;
    const uint32_t age = Min(static_cast<uint32_t>(*clock) - stamps[line], kMaxWorth);
    const uint32_t worth = uses ? Min<uint32_t>(line_uses[line], kMaxWorth) : kMaxWorth - age;
    if (age == 0) return kThisBatch + worth;
    return (age <= static_cast<uint32_t>(*ahead) ? kToCome : kDone) + worth;
  }
  // Returns the least worth that may replace a way with this score.
  JTBE_INLINE uint32_t Price(uint32_t score) const {
    if (score >= kThisBatch) return UINT32_MAX;
    return uses ? score & kMaxWorth : 0;
  }

  // Gives a line to wanted row i.
  JTBE_INLINE void Admit(int32_t i, int32_t line) const {
    lines[i] = line;
    evicted[i] = static_cast<int32_t>(tags[line] - 1);
    tags[line] = static_cast<uint32_t>(rows[i]) + 1;
    stamps[line] = *clock;
  }

  // Returns what wanted row i adds to a counter, once it has been admitted or refused.
  JTBE_INLINE uint32_t Counted(int32_t i, bool is_miss, CacheCounter counter) const {
    const bool is_refused = is_miss && lines[i] < 0;
    if (counter == CacheCounter::kNumRequestedIndices) return counts[i];
    if (counter == CacheCounter::kNumUniqueIndices) return 1;
    if (counter == CacheCounter::kNumUniqueMisses) return is_miss;
    if (counter == CacheCounter::kNumConflictUniqueMisses) return is_refused;
    return is_refused ? counts[i] : 0;
  }

 private:
  static constexpr uint32_t kEmpty = 0;
  static constexpr uint32_t kDone = 1u << kWorthBits;    // Its batch has been trained on.
  static constexpr uint32_t kToCome = 2u << kWorthBits;  // Its batch is still ahead.
  static constexpr uint32_t kThisBatch = 3u << kWorthBits;
};

}  // namespace jtbe
