// The inner loops of dynamic tables. See kernels.h.
#include "common/initial_rows.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace jtbe::cpu::JTBE_ISA {
namespace {

// Returns a bit for each of a set's kSetRows entries that equals `word`.
JTBE_INLINE uint32_t MatchSet(const uint32_t* set, uint32_t word) {
#if defined(__AVX512F__)
  return _mm512_cmpeq_epi32_mask(_mm512_loadu_si512(set),
                                 _mm512_set1_epi32(static_cast<int>(word)));
#elif defined(__AVX2__)
  const auto match_eight = [&](const uint32_t* eight) JTBE_LAMBDA {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(eight));
    const __m256i equal = _mm256_cmpeq_epi32(words, _mm256_set1_epi32(static_cast<int>(word)));
    return _mm256_movemask_ps(_mm256_castsi256_ps(equal));
  };
  return match_eight(set) | match_eight(set + 8) << 8;
#else
  uint32_t bits = 0;
  for (int way = 0; way < kSetRows; ++way) bits |= set[way] == word ? 1u << way : 0;
  return bits;
#endif
}

// Returns a bit for each of an id's candidates whose entry in an array equals `word`.
JTBE_INLINE uint32_t Match(const uint32_t* array, Home home, uint32_t word) {
  return MatchSet(array + home.first, word) | MatchSet(array + home.second, word) << kSetRows;
}

// Lists those of some positions whose id is absent, and returns their count.
JTBE_INLINE int32_t ListAbsent(const int32_t* rows, Range positions, int32_t* absent) {
  int32_t count = 0, p = positions.begin;
  // Each turn compares as many rows as its mask has bits.
  for (; positions.end - p >= 2 * kSetRows; p += 2 * kSetRows) {
    const auto* words = reinterpret_cast<const uint32_t*>(rows + p);
    uint32_t bits = MatchSet(words, kAbsent) | MatchSet(words + kSetRows, kAbsent) << kSetRows;
    for (; bits != 0; bits &= bits - 1) absent[count++] = p + LowestBit(bits);
  }
  for (; p < positions.end; ++p) {
    if (rows[p] == kAbsent) absent[count++] = p;
  }
  return count;
}

// A copy of an index and its policy, which stays in registers across the stores.
struct LocalIndex : TableIndex {
  Policy own_policy;

  JTBE_INLINE explicit LocalIndex(const TableIndex& shared)
      : TableIndex(shared), own_policy(*shared.policy) {
    policy = &own_policy;
  }
};

// Finds a run of ids. Each takes two or three cache lines: the low words of its first set, those of
// its second if none matched, and the high word of the row that did. A pass for each step keeps
// many loads in flight, and the compiler vectorizes those that only compute.
JTBE_INLINE void FindRun(const LocalIndex& index, const RawBatch raw, int32_t count) {
  // Most ids of a skewed batch are cached and take a few cycles, so a miss needs a long lead.
  constexpr int32_t kAhead = 128;
  const int32_t ahead = Min(kAhead, count);
  const uint32_t *const low = index.arrays.low, *const high = index.arrays.high;
  // An id of another shard looks in this shard's set 0, which does not hold it.
  int32_t firsts[kRunIds + kAhead], seconds[kRunIds];
  for (int32_t i = 0; i < count; ++i) {
    const Home home = index.HomeOf(IdHash::Of(raw.Id(i)));
    firsts[i] = Max(home.first, 0);
    seconds[i] = Max(home.second, 0);
  }
  for (int32_t i = 0; i < ahead; ++i) {
    firsts[count + i] = 0;
    Fetch(low + firsts[i]);
  }

  uint32_t alike[kRunIds], highs[kRunIds];
  int32_t places[kRunIds], unmatched[kRunIds], num_unmatched = 0;
  const auto search = [&](int32_t i, int32_t set) JTBE_LAMBDA {
    alike[i] = MatchSet(low + set, raw.low[i]);
    places[i] = set + LowestBit(alike[i] | 1u << (kSetRows - 1));
  };
  // Either set is about as likely to hold an id, so this loop does not branch on which does.
  for (int32_t i = 0; i < count; ++i) {
    Fetch(low + firsts[i + ahead]);
    search(i, firsts[i]);
    const int32_t is_unmatched = alike[i] == 0 ? 1 : 0;
    const uint32_t* const next_line[] = {high + places[i], low + seconds[i]};
    Fetch(next_line[is_unmatched]);
    unmatched[num_unmatched] = i;
    num_unmatched += is_unmatched;
  }
  for (int32_t at = 0; at < num_unmatched; ++at) {
    const int32_t i = unmatched[at];
    search(i, seconds[i]);
    Fetch(high + places[i]);
  }
  for (int32_t i = 0; i < count; ++i) highs[i] = high[places[i]];

  // The first row with an id's low word is nearly always its own. This loop chooses by masks,
  // since the compiler would make branches of conditions.
  int32_t rows[kRunIds];
  uint32_t unsure = 0;
  for (int32_t i = 0; i < count; ++i) {
    const int32_t is_alike = -int32_t{alike[i] != 0};
    const int32_t is_held = is_alike & -int32_t{highs[i] == raw.high[i]};
    const int32_t is_none = -int32_t{raw.Id(i).IsNone()};
    static_assert(kPadding == -1);
    rows[i] = (index.RowAt(places[i]) & is_held) | (kAbsent & ~is_held) | is_none;
    unsure |= is_alike & ~is_held & ~is_none;
  }
  for (int32_t i = 0; unsure != 0 && i < count; ++i) {
    if (alike[i] != 0 && rows[i] == kAbsent) rows[i] = index.Find(raw.Id(i));
  }
  __builtin_memcpy(raw.rows, rows, count * sizeof(int32_t));
}

void Find(const TableIndex& shared, const RawBatch& raw, Range positions) {
  const LocalIndex index(shared);
  for (int32_t first = positions.begin; first < positions.end; first += kRunIds) {
    FindRun(index, raw.From(first), Min(kRunIds, positions.end - first));
  }
}

int32_t Touch(const TableIndex& shared, GroupShare share, const int32_t* rows, const RawBatch& raw,
              Range run) {
  constexpr int32_t kAhead = 256;
  const int32_t ahead = Min(kAhead, run.size());
  const LocalIndex index(shared);
  const uint32_t time = index.policy->time;
  uint32_t *const last = index.arrays.last, *const uses = index.arrays.uses;
  // Any other id uses `unused`, since a branch would often be mispredicted.
  uint32_t unused = time;
  uint32_t* stamps[kRunIds + kAhead];
  for (int32_t i = 0; i < run.size(); ++i) {
    const int32_t place = index.PlaceOf(rows[run.begin + i]);
    stamps[i] = share.Has(place) ? last + place : &unused;
  }
  for (int32_t i = 0; i < ahead; ++i) {
    stamps[run.size() + i] = &unused;
    Fetch(stamps[i]);
  }

  int32_t hits = 0;
  for (int32_t i = 0; i < run.size(); ++i) {
    Fetch(stamps[i + ahead]);
    if (uses && stamps[i + ahead] != &unused) Fetch(uses + (stamps[i + ahead] - last));
    if (uses && stamps[i] != &unused) {
      uint32_t& count = uses[stamps[i] - last];
      count = Min(index.Aged(count, *stamps[i]) + raw.Count(run.begin + i), kMaxUses);
    }
    hits += *stamps[i] != time ? 1 : 0;
    *stamps[i] = time;
  }
  return hits;
}

int32_t ListMisses(const TableIndex& shared, GroupShare share, const int32_t* rows,
                   const RawBatch& raw, Range run, Miss* misses) {
  const LocalIndex index(shared);
  int32_t absent[kRunIds];
  const int32_t count = ListAbsent(rows, run, absent);
  // The ids are gathered first, so that their loads overlap and the compiler vectorizes the hash.
  RawId ids[kRunIds];
  Home homes[kRunIds];
  for (int32_t i = 0; i < count; ++i) ids[i] = raw.Id(absent[i]);
  for (int32_t i = 0; i < count; ++i) homes[i] = index.HomeOf(IdHash::Of(ids[i]));

  int32_t listed = 0;
  for (int32_t i = 0; i < count; ++i) {
    misses[listed] = {{ids[i], raw.Count(absent[i]), homes[i], -1}, raw.rows + absent[i]};
    listed += !ids[i].IsNone() && share.Has(homes[i].first) ? 1 : 0;
  }
  return listed;
}

// Returns the place of the first candidate that has been idle for longest.
JTBE_INLINE int32_t LeastRecentlyUsed(const TableIndex& index, Home home) {
  const uint32_t* last = index.arrays.last;
  int32_t longest = INT32_MIN;
  // The compiler vectorizes this loop only if it has not unrolled it.
#pragma GCC unroll 1
  for (int way = 0; way < kSetRows; ++way) {
    longest = Max(longest, index.Idle(last[home.first + way]));
    longest = Max(longest, index.Idle(last[home.second + way]));
  }
  return home.Place(LowestBit(Match(last, home, index.policy->time - longest)));
}

// Returns the place of the row that a newcomer evicts, or -1.
JTBE_INLINE int32_t Victim(const TableIndex& index, Home home) {
  // In order of place, so that the first of the lowest rank is the one to go.
  home = {Min(home.first, home.second), Max(home.first, home.second)};
  if (!index.arrays.uses) {
    const int32_t place = LeastRecentlyUsed(index, home);
    return index.Rank(place) == kInUse ? -1 : place;
  }
  uint64_t lowest = kInUse;
  int32_t victim = -1;
  for (int candidate = 0; candidate < 2 * kSetRows; ++candidate) {
    const uint64_t rank = index.Rank(home.Place(candidate));
    victim = rank < lowest ? home.Place(candidate) : victim;
    lowest = Min(lowest, rank);
  }
  return victim;
}

JTBE_INLINE void FetchSets(const uint32_t* array, Home home) {
  if (!array) return;
  Fetch(array + home.first);
  Fetch(array + home.second);
}

void Admit(const TableIndex& shared, Newcomer* newcomers, int32_t count, int32_t* counters) {
  constexpr int32_t kAhead = 16;
  const LocalIndex index(shared);
  const auto note = [&](IndexCounter counter)
                        JTBE_LAMBDA { ++counters[static_cast<int>(counter)]; };
  for (int32_t i = 0; i < count; ++i) {
    const Home later = newcomers[Min(i + kAhead, count - 1)].home;
    FetchSets(index.arrays.low, later);
    FetchSets(index.arrays.high, later);
    FetchSets(index.arrays.last, later);
    FetchSets(index.arrays.uses, later);

    Newcomer& newcomer = newcomers[i];
    if (index.Filters(IdHash::Of(newcomer.id), newcomer.count)) {
      note(IndexCounter::kFiltered);
      continue;
    }
    const uint32_t empty = Match(index.arrays.low, newcomer.home, UINT32_MAX) &
                           Match(index.arrays.high, newcomer.home, UINT32_MAX);
    newcomer.place = empty != 0 ? newcomer.home.Vacancy(empty) : Victim(index, newcomer.home);
    if (newcomer.place < 0) {
      note(IndexCounter::kRefused);
      continue;
    }
    index.Insert(newcomer.place, newcomer.id, newcomer.count);
    note(IndexCounter::kInserted);
    if (empty == 0) note(IndexCounter::kEvicted);
  }
}

// Gives a row an id's initial value, rounded to nearest. `values` is room for a whole row.
template <class Codec>
JTBE_INLINE void WriteWeights(const FreshRow& row, const Policy& policy, RawId id, float* values) {
  const InitialValue value(policy, id);
  const int32_t width = row.Width(policy);
  const Storage weights = row.weights();
  Fitted fitted{};
  if constexpr (Codec::kScaled) {
    // Each column shard measures the whole row, so that they agree on its scale.
    Tile(policy.whole_dim, [&]<class V>(V, int32_t column) JTBE_LAMBDA {
      Store(values + column, value.At<V>(Columns<V>(column)));
    });
    fitted = FitRow<Codec, 0>(values, policy.whole_dim);
    Codec::SetAffine(weights, 0, fitted.affine);
  }
  Tile(width, [&]<class V>(V, int32_t i) JTBE_LAMBDA {
    const Uint<V> columns = Columns<V>(policy.first_column + i);
    StoreCodes<V, Codec::kBits>(
        weights.data, i, Codec::Encode(value.At<V>(columns), fitted, FreshRow::Nearest(), columns));
  });
  for (int32_t i = width; i < row.dim(); ++i) StoreCodes<float, Codec::kBits>(weights.data, i, 0);
}

// An initialization fetches this many rows at a time.
constexpr int32_t kFreshRows = 16;

// Starts to load the rows of up to kFreshRows newcomers. They are cold and far apart, so each needs
// a walk of the page table, and only prefetches that follow each other closely walk at once.
JTBE_INLINE void FetchFreshRows(const Operands& in, const Table& table, Slots slots,
                                const Newcomer* newcomers, int32_t count) {
  const char *weights[kFreshRows], *first_slots[kFreshRows];
  for (int32_t i = 0; i < count; ++i) {
    const FreshRow row(in, table, slots, Max(newcomers[i].place, 0));
    weights[i] = row.weights().data;
    first_slots[i] = row.FirstSlot();
  }
  const int32_t bytes = Min(in.stacks[table.stack].weights.row_bytes, kMostBytesAhead);
  for (int32_t i = 0; i < count; ++i) {
    Prefetch(weights[i], bytes);
    Fetch(first_slots[i]);
  }
}

void Initialize(const Operands& in, const Table& table, const Policy& shared,
                const Newcomer* newcomers, int32_t count, float* scratch) {
  const Policy policy = shared;
  const Slots slots = SlotsOf(in, table);
  VisitTrainable(in.stacks[table.stack].weights.format, [&]<class Codec>(Codec) {
    for (int32_t i = 0, fetched = 0; i < count; ++i) {
      while (fetched < Min(i + 1 + kFreshRows, count)) {
        const int32_t more = Min(kFreshRows, count - fetched);
        FetchFreshRows(in, table, slots, newcomers + fetched, more);
        fetched += more;
      }
      if (newcomers[i].place < 0) continue;
      const FreshRow row(in, table, slots, newcomers[i].place);
      WriteWeights<Codec>(row, policy, newcomers[i].id, scratch);
      row.WriteSlots(policy, {0, 1});
    }
  });
}

// Adds an absent id's initial value to its bag's output, or writes the gradient of its weight.
JTBE_INLINE void ReadAbsentId(const Span& span, const RawBatch& raw, const Policy& policy,
                              int32_t bag, int32_t p, float scale) {
  const InitialValue value(policy, raw.Id(p));
  float* data = span.Floats(bag);
  if (raw.weight_grads) {
    raw.weight_grads[p] = scale * TileSum(span.dim, [&]<class V>(V, int32_t column) JTBE_LAMBDA {
                            return value.At<V>(Columns<V>(column)) *
                                   LoadClipped<V>(data + column, policy.max_gradient);
                          });
    return;
  }
  const float factor = span.weights ? scale * span.weights[p] : scale;
  Tile(span.dim, [&]<class V>(V, int32_t column) JTBE_LAMBDA {
    Store(data + column, Load<V>(data + column) + factor * value.At<V>(Columns<V>(column)));
  });
}

void ReadAbsent(const Span& shared, const RawBatch& raw, const Policy& shared_policy, Range bags) {
  constexpr int32_t kAhead = 8;
  const Span span = shared;
  const Policy policy = shared_policy;
  const int32_t end = span.Start(bags.end);
  int32_t next_bag = bags.begin, scaled_bag = -1;
  float scale = 1.0f;
  for (int32_t first = span.Start(bags.begin); first < end; first += kRunIds) {
    int32_t absent[kRunIds], bag_of[kRunIds];
    const int32_t count = ListAbsent(span.ids, {first, Min(first + kRunIds, end)}, absent);
    for (int32_t i = -kAhead; i < count; ++i) {
      if (const int32_t later = i + kAhead; later < count) {
        while (span.Start(next_bag + 1) <= absent[later]) ++next_bag;
        bag_of[later] = next_bag;
        Prefetch(span.Data(next_bag), Min(4 * span.dim, kMostBytesAhead));
      }
      if (i < 0) continue;
      if (bag_of[i] != scaled_bag) scale = BagScale(span, span.Bag(bag_of[i]));
      scaled_bag = bag_of[i];
      ReadAbsentId(span, raw, policy, bag_of[i], absent[i], scale);
    }
  }
}

}  // namespace

const IndexKernels kIndex = {Find, Touch, ListMisses, Admit, Initialize, ReadAbsent};

}  // namespace jtbe::cpu::JTBE_ISA
