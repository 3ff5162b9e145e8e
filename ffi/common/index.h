// The index of a dynamic table, which says what raw id each row holds. docs/formats.md has
// the rules, and jtbe/_src/layout/index.py has the same hash. Both are a stored format.
#pragma once

#include "common/cache.h"
#include "common/operands.h"

namespace jtbe {

// Rows form groups of sets. An id may lie in two sets of one group, so groups never interact.
inline constexpr int kSetRows = 16;
inline constexpr int kSetsPerGroup = 64;
inline constexpr int kRowsPerGroup = kSetRows * kSetsPerGroup;

// What stands for the row of an id that its table does not hold. It counts in a mean's length.
inline constexpr int32_t kAbsent = -2;
// For an id of table i, whose index the call does not hold, a find gives kElsewhere - i.
inline constexpr int32_t kElsewhere = -3;
// An id's count of uses stops here, which leaves a uint32 room for one more call's.
inline constexpr uint32_t kMaxUses = INT32_MAX;

// What a claim counts for each table. Each counts distinct ids.
JTBE_ENUM(IndexCounter, kHits, kInserted, kEvicted, kFiltered, kRefused)
inline constexpr int kIndexCounters = 5;

struct RawId {
  uint32_t high;
  uint32_t low;

  // All ones is both padding and the id of an empty row.
  JTBE_INLINE bool IsNone() const { return (high & low) == UINT32_MAX; }
  JTBE_INLINE uint64_t Value() const { return uint64_t{high} << 32 | low; }

  // Returns it as an id of a fixed table. One that no int32 holds stays outside every table.
  JTBE_INLINE int32_t Narrowed() const {
    if (IsNone()) return kPadding;
    return high == 0 && low <= INT32_MAX ? static_cast<int32_t>(low) : INT32_MAX;
  }
};

// The two hashes of an id from which its place follows.
struct IdHash {
  uint32_t a;
  uint32_t b;

  static JTBE_INLINE IdHash Of(RawId id) {
    const uint32_t a = Mix(id.low ^ Mix(id.high + 0x9E3779B9u));
    return {a, Mix(id.high ^ Mix(a + 0x7F4A7C15u))};
  }

  JTBE_INLINE uint32_t FirstSet() const { return b % kSetsPerGroup; }
  JTBE_INLINE uint32_t SecondSet() const {
    return FirstSet() ^ (1 + b / kSetsPerGroup % (kSetsPerGroup - 1));
  }
};

// One row of the `policies` operand: a table's settings for this call.
// jtbe/_src/kernels/policies.py fills it.
struct Policy {
  uint32_t groups;  // Those of the whole table, or zero if it is fixed.
  // Group g belongs to shard g % row_shards, and the call holds `shard`.
  uint32_t row_shards;
  uint32_t shard;
  // A column shard holds the columns from this one on, of rows that have `whole_dim` in all.
  uint32_t first_column;
  uint32_t whole_dim;

  uint32_t seed[2];  // This field and the next decide each id's initial value.
  float init_scale;
  float max_gradient;                 // As in Hyper.
  uint32_t initial_slots[kMaxSlots];  // The bits of an element of each fresh slot.

  int32_t is_taken;  // Zero if the update is skipped, and a claim is to change nothing.
  uint32_t time;     // That of this update, modulo 2^32.
  int32_t min_idle;  // Zero if the table never evicts.
  uint32_t admit_one_in;
  uint32_t half_life;  // Zero if counts do not age.
  uint32_t phase;      // The whole time modulo half_life.

  JTBE_FIELDS(groups, row_shards, shard, first_column, whole_dim, seed, init_scale, max_gradient,
              initial_slots, is_taken, time, min_idle, admit_one_in, half_life, phase)
};

// A stack's index, with an entry for each row. A find has only the ids.
struct Index {
  uint32_t* high;
  uint32_t* low;
  uint32_t* last;       // The time of each id's last use.
  uint32_t* uses;       // Null unless the tables evict by LFU.
  int64_t first_group;  // The groups of the call's stacks before this one.
};

// What an id batch has beyond its rows. Each array is [shards, capacity], or null.
struct RawBatch {
  const uint32_t* high;
  const uint32_t* low;
  const int32_t* counts;  // How many ids each stands for. Null means 1.
  int32_t* rows;          // The result of a find or a claim.
  float* weight_grads;

  JTBE_INLINE RawId Id(int32_t p) const { return {high[p], low[p]}; }
  JTBE_INLINE uint32_t Count(int32_t p) const { return counts ? Max(counts[p], 0) : 1; }

  // Returns the arrays from a position on.
  JTBE_INLINE RawBatch From(int64_t p) const {
    return {high + p, low + p, counts ? counts + p : nullptr, rows ? rows + p : nullptr,
            weight_grads ? weight_grads + p : nullptr};
  }
};

// Where an id may lie: the first place of each of its sets. A place counts this shard's rows of the
// table, and a row counts those of all its shards.
struct Home {
  int32_t first;
  int32_t second;

  // Returns whether this shard has the id's group.
  JTBE_INLINE bool IsHere() const { return first >= 0; }

  // Returns the place of one of the id's 2 * kSetRows candidates, the first set's first. Either set
  // is as likely, so this and Vacancy choose by arithmetic: g++ makes a branch of a condition,
  // which is mispredicted half the time, and only once the set has come from memory.
  JTBE_INLINE int32_t Place(uint32_t candidate) const {
    const auto set = static_cast<int32_t>(candidate / kSetRows);
    return first + set * (second - first) + static_cast<int32_t>(candidate % kSetRows);
  }

  // Returns the place that an id takes, given a bit for each empty candidate. One must be set.
  JTBE_INLINE int32_t Vacancy(uint32_t empty) const {
    constexpr uint32_t kFirstSet = (1u << kSetRows) - 1;
    const int32_t set = CountBits(empty & kFirstSet) < CountBits(empty & ~kFirstSet) ? 1 : 0;
    return Place(LowestBit(empty & (kFirstSet << (set * kSetRows))));
  }
};

// Divides by a number that is known only at run time, with a product in place of a division. That
// has no branch, so a loop over ids can be vectorized.
class Divisor {
 public:
  struct Result {
    uint32_t quotient;
    uint32_t remainder;
  };

  JTBE_INLINE explicit Divisor(uint32_t divisor)
      : divisor_(divisor), inverse_(UINT32_MAX / divisor) {}

  JTBE_INLINE Result operator()(uint32_t x) const {
    // The estimate is at most 1 too small.
    const auto estimate = static_cast<uint32_t>(uint64_t{x} * inverse_ >> 32);
    const uint32_t rest = x - estimate * divisor_;
    return {estimate + (rest >= divisor_ ? 1 : 0), rest - (rest >= divisor_ ? divisor_ : 0)};
  }

 private:
  uint32_t divisor_;
  uint32_t inverse_;
};

// The rank of a row that may not be evicted.
inline constexpr uint64_t kInUse = UINT64_MAX;

// One table's share of an index.
struct TableIndex {
  const Policy* policy;
  Index arrays;  // From the table's first row on.
  Divisor by_groups;
  Divisor by_shards;

  JTBE_INLINE Home HomeOf(IdHash hash) const {
    const uint32_t group = by_groups(hash.a).remainder;
    return {PlaceIn(group, hash.FirstSet() * kSetRows),
            PlaceIn(group, hash.SecondSet() * kSetRows)};
  }

  JTBE_INLINE int32_t RowAt(int32_t place) const {
    const uint32_t index = place,
                   group = index / kRowsPerGroup * policy->row_shards + policy->shard;
    return static_cast<int32_t>(group * kRowsPerGroup + index % kRowsPerGroup);
  }

  // Returns the place of a row, or -1 if this shard has no such row.
  JTBE_INLINE int32_t PlaceOf(int32_t row) const {
    const uint32_t index = row, group = index / kRowsPerGroup;
    const int32_t place = PlaceIn(group, index % kRowsPerGroup);
    return group < policy->groups ? place : -1;
  }

  JTBE_INLINE RawId IdAt(int32_t place) const { return {arrays.high[place], arrays.low[place]}; }

  // Returns the row that holds an id, or kAbsent.
  JTBE_INLINE int32_t Find(RawId id) const {
    const Home home = HomeOf(IdHash::Of(id));
    if (!home.IsHere()) return kAbsent;
    uint32_t alike = 0;
    for (int candidate = 0; candidate < 2 * kSetRows; candidate += 4) {
      const FourTags four = *reinterpret_cast<const FourTags*>(arrays.low + home.Place(candidate));
      const uint32_t bits = (four.a == id.low ? 1 : 0) | (four.b == id.low ? 2 : 0) |
                            (four.c == id.low ? 4 : 0) | (four.d == id.low ? 8 : 0);
      alike |= bits << candidate;
    }
    for (; alike != 0; alike &= alike - 1) {
      const int32_t place = home.Place(LowestBit(alike));
      if (arrays.high[place] == id.high) return RowAt(place);
    }
    return kAbsent;
  }

  // Returns the updates since a time. It is signed, so a time in the future counts as in use.
  JTBE_INLINE int32_t Idle(uint32_t last) const {
    return static_cast<int32_t>(policy->time - last);
  }

  // Returns a count, halved for each multiple of half_life that has passed since `last`.
  JTBE_INLINE uint32_t Aged(uint32_t uses, uint32_t last) const {
    const int64_t before_epoch = int64_t{Idle(last)} - policy->phase;
    uses = Min(uses, kMaxUses);
    if (policy->half_life == 0 || before_epoch <= 0) return uses;
    return uses >> Min(CeilDiv(static_cast<uint32_t>(before_epoch), policy->half_life), 31u);
  }

  // Returns whether a new id that occurs `count` times must wait for another update.
  JTBE_INLINE bool Filters(IdHash hash, uint32_t count) const {
    return policy->admit_one_in > 1 &&
           Mix(hash.a ^ Mix(hash.b + policy->time)) % policy->admit_one_in >= count;
  }

  // Returns a full row's turn to be evicted, the lowest first. On a tie the lower place goes.
  JTBE_INLINE uint64_t Rank(int32_t place) const {
    const uint32_t last = arrays.last[place];
    if (policy->min_idle <= 0 || Idle(last) < policy->min_idle) return kInUse;
    const uint64_t uses = arrays.uses ? Aged(arrays.uses[place], last) : 0;
    return uses << 32 | (INT32_MAX - Idle(last));
  }

  JTBE_INLINE void Insert(int32_t place, RawId id, uint32_t count) const {
    arrays.high[place] = id.high;
    arrays.low[place] = id.low;
    arrays.last[place] = policy->time;
    if (arrays.uses) arrays.uses[place] = Min(count, kMaxUses);
  }

 private:
  // Returns the place of one of a group's rows, or -1 if the group is another shard's.
  JTBE_INLINE int32_t PlaceIn(uint32_t group, uint32_t row) const {
    const Divisor::Result by_shard = by_shards(group);
    const auto place = static_cast<int32_t>(by_shard.quotient * kRowsPerGroup + row);
    return by_shard.remainder == policy->shard ? place : -1;
  }
};

// What the calls on dynamic tables have beyond Operands.
struct IndexOperands {
  const Policy* policies;  // [tables]
  const Index* indexes;    // [stacks], or null if the call reads none.
  const RawBatch* raw;     // [id batches]
  int32_t* counters;       // A claim's result, [tables, kIndexCounters].
  int32_t num_indexes;

  // Returns whether the call holds the index of a valid table, and its policy fits that.
  JTBE_INLINE bool Holds(const Operands& in, int32_t index) const {
    const Table& table = in.tables[index];
    const Policy& policy = policies[index];
    return Within(table.stack, 1, num_indexes) && table.first_row % kRowsPerGroup == 0 &&
           Within(policy.groups - int64_t{1}, 1, INT32_MAX / kRowsPerGroup) &&
           policy.shard < policy.row_shards && policy.whole_dim <= kMaxDim &&
           CeilDiv(policy.groups, policy.row_shards) <=
               static_cast<uint32_t>(table.rows / kRowsPerGroup);
  }

  // Returns the index of a table that it holds.
  JTBE_INLINE TableIndex Of(const Operands& in, int32_t index) const {
    const Table& table = in.tables[index];
    const Index& all = indexes[table.stack];
    const auto from_first = [&](uint32_t* array) {
      return array ? array + table.first_row : array;
    };
    return {policies + index,
            {from_first(all.high), from_first(all.low), from_first(all.last), from_first(all.uses),
             all.first_group + table.first_row / kRowsPerGroup},
            Divisor(policies[index].groups),
            Divisor(policies[index].row_shards)};
  }

  // Returns a segment's share of its raw batch, whose positions are then those of its span.
  JTBE_INLINE RawBatch Of(const Operands& in, const Segment& segment) const {
    const int64_t first = int64_t{segment.shard} * in.id_batches[segment.id_batch].capacity;
    return raw[segment.id_batch].From(first);
  }

  // Returns what a find gives for an id of a table whose index it does not hold.
  JTBE_INLINE int32_t Unindexed(int32_t table, RawId id) const {
    if (policies[table].groups == 0) return id.Narrowed();
    return id.IsNone() ? kPadding : kElsewhere - table;
  }
};

}  // namespace jtbe
