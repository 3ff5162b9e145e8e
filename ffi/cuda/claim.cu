// Records the use of a dynamic table's held ids, and admits the others. Those are deduplicated and
// sorted by group and id. Half a warp then takes each group's in turn, with a lane for each row of
// a set.
#include "common/initial_rows.h"
#include "cuda/index_space.h"
#include "cuda/raw_ids.cuh"

namespace jtbe::cuda {
namespace {

// The ids that their tables do not hold. Each position has an entry in `words` and `counts`.
struct Misses {
  Deduplication keys;
  uint32_t* words[kMaxKeyWords];
  int32_t* counts;
  // These two have an entry for each distinct id.
  int32_t* tables;
  int32_t* places;  // The place that it takes, or -1.

  JTBE_DEVICE uint32_t GroupOf(int32_t i) const { return keys.distinct[0][i]; }
  JTBE_DEVICE RawId IdOf(int32_t i) const { return {keys.distinct[1][i], keys.distinct[2][i]}; }
  JTBE_DEVICE bool Exists(int32_t i) const { return GroupOf(i) <= keys.largest[0]; }
};

JTBE_DEVICE void Add(const IndexOperands& index, int32_t table, IndexCounter counter,
                     int32_t count) {
  if (count != 0)
    atomicAdd(&index.counters[table * kIndexCounters + static_cast<int>(counter)], count);
}

// Returns whether the claim may change the index at a position.
JTBE_DEVICE bool IsClaimed(const Work& work, const IndexOperands& index, const RawPosition& at) {
  const int32_t table = at.span.table_index;
  return at.IsInBag() && index.Holds(work.in, table) && index.policies[table].is_taken != 0;
}

// Grid: any size.
__global__ void __launch_bounds__(kThreads)
    ClearClaimKernel(const __grid_constant__ IndexOperands index,
                     const __grid_constant__ Misses misses, int32_t tables) {
  ForItems(tables * kIndexCounters, [&](int32_t i) { index.counters[i] = 0; });
  ForItems(misses.keys.size, [&](int32_t i) {
    misses.words[0][i] = misses.keys.largest[0] + 1;
    misses.words[1][i] = misses.words[2][i] = 0;
    misses.counts[i] = misses.tables[i] = 0;
  });
}

// Stamps each held id and ages its count, and lists the misses. It also copies the rows.
// Grid: one block per tile of a span's positions, and one thread per position.
__global__ void __launch_bounds__(kThreads, 4)
    StampKernel(const __grid_constant__ Work work, const __grid_constant__ IndexOperands index,
                const __grid_constant__ Misses misses) {
  ForRawPositions(work, index, [&](const RawPosition& at) {
    const int32_t row = at.span.ids[at.p];
    at.raw.rows[at.p] = row;
    if (!IsClaimed(work, index, at)) return;
    const TableIndex table = index.Of(work.in, at.span.table_index);
    if (const int32_t place = table.PlaceOf(row); place >= 0) {
      // Of all the threads with this id, only one sees its earlier time.
      const uint32_t last = atomicExch(&table.arrays.last[place], table.policy->time);
      if (last == table.policy->time) return;
      if (table.arrays.uses) table.arrays.uses[place] = table.Aged(table.arrays.uses[place], last);
      Add(index, at.span.table_index, IndexCounter::kHits, 1);
      return;
    }
    const RawId id = at.raw.Id(at.p);
    const Home home = table.HomeOf(IdHash::Of(id));
    if (row != kAbsent || id.IsNone() || !home.IsHere()) return;
    misses.words[0][at.entry] =
        static_cast<uint32_t>(table.arrays.first_group + home.first / kRowsPerGroup);
    misses.words[1][at.entry] = id.high;
    misses.words[2][at.entry] = id.low;
    misses.counts[at.entry] = static_cast<int32_t>(at.raw.Count(at.p));
  });
}

// Adds to the held ids' aged counts, and tells each distinct miss its table.
// Grid: that of StampKernel.
__global__ void __launch_bounds__(kThreads, 4)
    CountUsesKernel(const __grid_constant__ Work work, const __grid_constant__ IndexOperands index,
                    const __grid_constant__ Misses misses) {
  ForRawPositions(work, index, [&](const RawPosition& at) {
    if (!IsClaimed(work, index, at)) return;
    if (const int32_t miss = misses.keys.entries[at.entry]; miss >= 0) {
      atomicExch(&misses.tables[miss], at.span.table_index);
      return;
    }
    const TableIndex table = index.Of(work.in, at.span.table_index);
    const int32_t place = table.PlaceOf(at.span.ids[at.p]);
    if (place < 0 || !table.arrays.uses) return;
    // A sum that passes the limit cannot wrap, and the last thread to see one brings it back.
    const uint32_t count = at.raw.Count(at.p);
    if (atomicAdd(&table.arrays.uses[place], count) + count > kMaxUses) {
      atomicMin(&table.arrays.uses[place], kMaxUses);
    }
  });
}

// Returns a bit for each of a new id's candidates that is empty. Every lane must call it.
JTBE_DEVICE uint32_t EmptyCandidates(const TableIndex& table, const Group& lanes, Home home) {
  const uint32_t in_first = table.IdAt(home.first + lanes.lane).IsNone() ? 1 : 0;
  const uint32_t in_second = table.IdAt(home.second + lanes.lane).IsNone() ? 1 : 0;
  return lanes.Sum((in_first | in_second << kSetRows) << lanes.lane);
}

// Returns the place of the row that a new id evicts, or -1. Every lane must call it.
JTBE_DEVICE int32_t Victim(const TableIndex& table, const Group& lanes, Home home) {
  int32_t place = home.first + lanes.lane;
  unsigned long long rank = table.Rank(place);
  const auto compare = [&](unsigned long long its_rank, int32_t its_place) {
    if (its_rank > rank || (its_rank == rank && its_place > place)) return;
    rank = its_rank;
    place = its_place;
  };
  compare(table.Rank(home.second + lanes.lane), home.second + lanes.lane);
  for (int flip = 1; flip < kSetRows; flip *= 2) {
    const unsigned long long its_rank = __shfl_xor_sync(lanes.mask, rank, flip);
    compare(its_rank, __shfl_xor_sync(lanes.mask, place, flip));
  }
  return rank == kInUse ? -1 : place;
}

// Admits the misses of one group, which start at `first`. Every lane must call it. Lane i alone
// reads and writes row i of each set, so the lanes need no fence between one id and the next.
JTBE_DEVICE void AdmitGroup(const Work& work, const IndexOperands& index, const Misses& misses,
                            const Group& lanes, int32_t first) {
  const int32_t table_index = misses.tables[first];
  const TableIndex table = index.Of(work.in, table_index);
  int32_t inserted = 0, evicted = 0, filtered = 0, refused = 0;
  for (int32_t i = first; i < misses.keys.room && misses.GroupOf(i) == misses.GroupOf(first); ++i) {
    const IdHash hash = IdHash::Of(misses.IdOf(i));
    const Home home = table.HomeOf(hash);
    int32_t place = -1;
    // Only in a malformed call do two tables share a group.
    if (misses.tables[i] != table_index || table.Filters(hash, misses.keys.totals[i])) {
      ++filtered;
    } else {
      const uint32_t empty = EmptyCandidates(table, lanes, home);
      place = empty != 0 ? home.Vacancy(empty) : Victim(table, lanes, home);
      inserted += place >= 0 ? 1 : 0;
      evicted += place >= 0 && empty == 0 ? 1 : 0;
      refused += place < 0 ? 1 : 0;
    }
    if (lanes.lane == 0) misses.places[i] = place;
    if (place >= 0 && place % kSetRows == lanes.lane) {
      table.Insert(place, misses.IdOf(i), misses.keys.totals[i]);
    }
  }
  if (lanes.lane != 0) return;
  Add(index, table_index, IndexCounter::kInserted, inserted);
  Add(index, table_index, IndexCounter::kEvicted, evicted);
  Add(index, table_index, IndexCounter::kFiltered, filtered);
  Add(index, table_index, IndexCounter::kRefused, refused);
}

// Calls f(i) for these lanes' share of the distinct misses.
template <class F>
JTBE_DEVICE void ForMisses(const Misses& misses, const Group& lanes, F f) {
  const int per_block = kThreads / lanes.lanes;
  for (int64_t i = blockIdx.x * per_block + lanes.index; i < misses.keys.room;
       i += gridDim.x * per_block) {
    if (!misses.Exists(static_cast<int32_t>(i))) return;
    f(static_cast<int32_t>(i));
  }
}

// Grid: any size. Half a warp looks at each miss, and takes the groups that start there.
__global__ void __launch_bounds__(kThreads, 3)
    AdmitGroupsKernel(const __grid_constant__ Work work,
                      const __grid_constant__ IndexOperands index,
                      const __grid_constant__ Misses misses) {
  const Group lanes(kSetRows);
  ForMisses(misses, lanes, [&](int32_t i) {
    if (i > 0 && misses.GroupOf(i - 1) == misses.GroupOf(i)) return;
    AdmitGroup(work, index, misses, lanes, i);
  });
}

// Gives a row an id's initial value, rounded to nearest. Every lane of a warp must call it.
template <class Codec>
JTBE_DEVICE void WriteWeights(const FreshRow& row, const Policy& policy, RawId id) {
  const Group warp(kWarp);
  const InitialValue value(policy, id);
  const Storage weights = row.weights();
  Fitted fitted{};
  if constexpr (Codec::kScaled) {
    // Each column shard measures the whole row, so that they agree on its scale.
    float low = INFINITY, high = -INFINITY;
    for (uint32_t column = warp.lane; column < policy.whole_dim; column += kWarp) {
      low = Min(low, value.At(column));
      high = Max(high, value.At(column));
    }
    fitted = FitRange<Codec>(warp.Least(low), -warp.Least(-high));
    if (warp.lane == 0) Codec::SetAffine(weights, 0, fitted.affine);
  }
  auto* codes = reinterpret_cast<Unsigned<Codec::kBits / 8>*>(weights.data);
  for (int32_t i = warp.lane; i < row.dim(); i += kWarp) {
    const uint32_t column = policy.first_column + i;
    const uint32_t code = Codec::Encode(value.At(column), fitted, FreshRow::Nearest(), column);
    codes[i] = static_cast<Unsigned<Codec::kBits / 8>>(i < row.Width(policy) ? code : 0);
  }
}

// Writes the rows of the admitted ids, and gives their positions those rows.
// Grid: that of StampKernel. A warp takes each row.
__global__ void __launch_bounds__(kThreads, 4)
    FreshRowsKernel(const __grid_constant__ Work work, const __grid_constant__ IndexOperands index,
                    const __grid_constant__ Misses misses) {
  const Group warp(kWarp);
  ForMisses(misses, warp, [&](int32_t i) {
    if (misses.places[i] < 0) return;
    const int32_t table = misses.tables[i];
    const Table& where = work.in.tables[table];
    const FreshRow row(work.in, where, SlotsOf(work.in, where), misses.places[i]);
    VisitTrainable(row.weights().format, [&]<class Codec>(Codec) {
      WriteWeights<Codec>(row, index.policies[table], misses.IdOf(i));
    });
    row.WriteSlots(index.policies[table], {warp.lane, kWarp});
  });
  ForRawPositions(work, index, [&](const RawPosition& at) {
    const int32_t miss = misses.keys.entries[at.entry];
    if (miss < 0 || misses.places[miss] < 0) return;
    at.raw.rows[at.p] = index.Of(work.in, misses.tables[miss]).RowAt(misses.places[miss]);
  });
  ForItems(work.in.num_tables, [&](int32_t table) {
    if (index.counters[table * kIndexCounters + static_cast<int>(IndexCounter::kRefused)] == 0)
      return;
    Post(work.mailbox, PackError(static_cast<int>(kRefusedIds), work.first_label + table, 0));
  });
}

Misses PlaceMisses(char* workspace, int64_t ids, int64_t groups) {
  const ClaimSpace space(ids);
  const auto integers = [&](int64_t offset) {
    return reinterpret_cast<int32_t*>(workspace + offset);
  };
  Misses misses{};
  for (int word = 0; word < kMaxKeyWords; ++word) {
    misses.keys.words[word] = misses.words[word] =
        reinterpret_cast<uint32_t*>(workspace + space.words[word]);
    misses.keys.distinct[word] = reinterpret_cast<uint32_t*>(workspace + space.distinct[word]);
    misses.keys.largest[word] = word == 0 ? static_cast<uint32_t>(groups) : UINT32_MAX;
  }
  misses.keys.counts = misses.counts = integers(space.counts);
  misses.keys.num_words = kMaxKeyWords;
  misses.keys.size = misses.keys.room = static_cast<int32_t>(ids);
  misses.keys.entries = integers(space.entries);
  misses.keys.totals = integers(space.totals);
  misses.tables = integers(space.tables);
  misses.places = integers(space.places);
  return misses;
}

}  // namespace

void LaunchClaim(cudaStream_t stream, const Work& work, const IndexOperands& index, int64_t tiles,
                 int64_t ids, int64_t groups, char* workspace) {
  const Misses misses = PlaceMisses(workspace, ids, groups);
  const int blocks = Blocks(tiles, work.tuning);
  Launch<ClearClaimKernel>("clear claim", blocks, kThreads, stream, index, misses,
                           work.in.num_tables);
  Launch<StampKernel>("stamp", blocks, kThreads, stream, work, index, misses);
  LaunchDeduplicate(stream, misses.keys, workspace + ClaimSpace(ids).sort);
  Launch<CountUsesKernel>("count uses", blocks, kThreads, stream, work, index, misses);
  Launch<AdmitGroupsKernel>("admit groups", blocks, kThreads, stream, work, index, misses);
  Launch<FreshRowsKernel>("fresh rows", blocks, kThreads, stream, work, index, misses);
}

}  // namespace jtbe::cuda
