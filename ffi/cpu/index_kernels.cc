// The inner loops of dynamic tables. See kernels.h.
#include "common/initial_rows.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace jtbe::cpu::JTBE_ISA {
namespace {

// Returns a bit for each word of a set that equals `word`.
JTBE_INLINE uint32_t MatchSet(const uint32_t* set, uint32_t word) {
  uint32_t bits = 0;
#ifdef __AVX2__
  for (int first = 0; first < kSetRows; first += 8) {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(set + first));
    const __m256i equal = _mm256_cmpeq_epi32(words, _mm256_set1_epi32(static_cast<int>(word)));
    bits |= _mm256_movemask_ps(_mm256_castsi256_ps(equal)) << first;
  }
#else
  for (int way = 0; way < kSetRows; ++way) bits |= set[way] == word ? 1u << way : 0;
#endif
  return bits;
}

// Returns a bit for each of an id's candidates whose entry in an array equals `word`.
JTBE_INLINE uint32_t Match(const uint32_t* array, Home home, uint32_t word) {
  return MatchSet(array + home.first, word) | MatchSet(array + home.second, word) << kSetRows;
}

// Finds a run of ids. Each takes three cache lines: the low words of its two sets, and then the
// high word of the row whose low word matches. A pass for each step keeps many loads in flight.
constexpr int32_t kRunIds = 512;
JTBE_INLINE void FindRun(const TableIndex index, const RawBatch raw, int32_t count) {
  constexpr int32_t kAhead = 24;
  uint32_t a[kRunIds], b[kRunIds];
  for (int32_t i = 0; i < count; ++i) {
    const IdHash hash = IdHash::Of(raw.Id(i));
    a[i] = hash.a;
    b[i] = hash.b;
  }

  Home homes[kRunIds];
  int32_t places[kRunIds];
  for (int32_t i = -kAhead; i < count; ++i) {
    if (const int32_t later = i + kAhead; later < count) {
      const Home home = index.HomeOf({a[later], b[later]});
      // An id of another shard looks in the first set, which does not hold it.
      homes[later] = home.IsHere() ? home : Home{0, 0};
      Fetch(index.arrays.low + homes[later].first);
      Fetch(index.arrays.low + homes[later].second);
    }
    if (i < 0) continue;
    const uint32_t alike = Match(index.arrays.low, homes[i], raw.low[i]);
    const int32_t place = homes[i].Place(LowestBit(alike | 1u << 31));
    places[i] = alike != 0 ? place : -1;
    Fetch(index.arrays.high + place);
  }

  for (int32_t i = 0; i < count; ++i) {
    const RawId id = raw.Id(i);
    const bool is_alike = places[i] >= 0;
    const int32_t place = is_alike ? places[i] : 0;
    const int32_t row = index.RowAt(place);
    raw.rows[i] = id.IsNone() ? kPadding : is_alike ? row : kAbsent;
    // Another id has the same low word, and this one may lie behind it.
    if (is_alike & (index.arrays.high[place] != id.high) & !id.IsNone())
      raw.rows[i] = index.Find(id);
  }
}

void Find(const TableIndex& shared, const RawBatch& raw, Range positions) {
  const Policy policy = *shared.policy;  // A local copy stays in registers across the stores.
  for (int32_t first = positions.begin; first < positions.end; first += kRunIds) {
    FindRun({&policy, shared.arrays}, raw.From(first), Min(kRunIds, positions.end - first));
  }
}

// Returns the place of the row that a newcomer evicts, or -1.
JTBE_INLINE int32_t Victim(const TableIndex& index, Home home) {
  // In order of place, so that the first of the lowest rank is the one to go.
  home = {Min(home.first, home.second), Max(home.first, home.second)};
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
  constexpr int32_t kAhead = 8;
  const Policy policy = *shared.policy;
  const TableIndex index{&policy, shared.arrays};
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

void Initialize(const Operands& in, const Table& table, const Policy& policy,
                const Newcomer* newcomers, int32_t count) {
  constexpr int32_t kAhead = 4, kMostBytesAhead = 1024;
  for (int32_t i = 0; i < count; ++i) {
    const int32_t later = newcomers[Min(i + kAhead, count - 1)].place;
    const Storage weights = FreshRow(in, table, Max(later, 0)).weights();
    Prefetch(weights.data, Min(weights.row_bytes, kMostBytesAhead));
    if (newcomers[i].place < 0) continue;
    FreshRow(in, table, newcomers[i].place)
        .Write(policy, newcomers[i].id, {0, 1}, [](Extremes range) JTBE_LAMBDA { return range; });
  }
}

JTBE_INLINE bool HasAbsent(const Span& span, Range positions) {
  int32_t absent = 0;
  // With no early exit, the compiler vectorizes this loop.
  for (int32_t p = positions.begin; p < positions.end; ++p) absent |= span.ids[p] == kAbsent;
  return absent != 0;
}

JTBE_INLINE void AddValue(const InitialValue value, float factor, int32_t dim, float* output) {
  for (int32_t column = 0; column < dim; ++column) output[column] += factor * value.At(column);
}

JTBE_INLINE float Dot(const InitialValue value, const float* cotangent, int32_t dim, float limit) {
  float dot = 0.0f;
  for (int32_t column = 0; column < dim; ++column) {
    dot += value.At(column) * LoadClipped<float>(cotangent + column, limit);
  }
  return dot;
}

void ReadAbsent(const Span& shared, const RawBatch& raw, const Policy& policy, Range bags) {
  constexpr int32_t kBagsAhead = 8, kMostBytesAhead = 1024;
  const Span span = shared;
  if (!HasAbsent(span, {span.Start(bags.begin), span.Start(bags.end)})) return;
  for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
    const int32_t later = Min(bag + kBagsAhead, bags.end - 1);
    if (HasAbsent(span, span.Bag(later)))
      Prefetch(span.Data(later), Min(4 * span.dim, kMostBytesAhead));
    const Range positions = span.Bag(bag);
    if (!HasAbsent(span, positions)) continue;
    const float scale = BagScale(span, positions);
    for (int32_t p = positions.begin; p < positions.end; ++p) {
      if (span.ids[p] != kAbsent) continue;
      const InitialValue value(policy, raw.Id(p));
      if (raw.weight_grads) {
        raw.weight_grads[p] = scale * Dot(value, span.Floats(bag), span.dim, policy.max_gradient);
      } else {
        AddValue(value, span.weights ? scale * span.weights[p] : scale, span.dim, span.Floats(bag));
      }
    }
  }
}

}  // namespace

const IndexKernels kIndex = {Find, Admit, Initialize, ReadAbsent};

}  // namespace jtbe::cpu::JTBE_ISA
