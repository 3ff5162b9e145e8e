// The inner loops of the CPU backend. The files *_kernels.cc are compiled once per
// instruction set, with JTBE_ISA naming the namespace, and one copy is chosen at run time. They
// must call no function of the C++ library that is not inlined, or the linker may share one copy of
// it among the instruction sets.
#pragma once

#include "common/blocks.h"
#include "common/column_shard.h"
#include "common/fill.h"
#include "common/index.h"
#include "common/optimizers.h"
#include "common/span.h"

namespace jtbe::cpu {

// One term of a row's gradient: scale * cotangent.
struct Source {
  const float* cotangent;
  float scale;
};

// A sort key, with a row in its high half and the index of a Source in its low half.
using Key = uint64_t;
JTBE_INLINE Key MakeKey(int32_t row, uint32_t source) { return Key(uint32_t(row)) << 32 | source; }
JTBE_INLINE int32_t RowOf(Key key) { return static_cast<int32_t>(key >> 32); }
JTBE_INLINE uint32_t SourceOf(Key key) { return static_cast<uint32_t>(key); }

// The gradient of some rows of one table, as sorted keys. A run is the keys of one row: run i is
// keys[starts[i]] up to keys[starts[i + 1]].
struct Runs {
  const Key* keys;
  const int32_t* starts;
  int32_t count;
  const Source* sources;
  // Under a cache, the index of each run's row in the arrays at hand, or -1 if it is in the others.
  const int32_t* places = nullptr;
  // On a column shard, the pass to make, and the entry of the first run. The others' follow it.
  const ColumnPass* pass = nullptr;
  int32_t first_entry = 0;
};

// The kernels that do not change a table. They ignore a span's remap, tags and decay, which
// Prepared in read.cc folds into its ids and weights: under a cache, each id is a place. `lookup`
// and `weight_grad` take float32 data only, and `store` and `load` convert a few bags at a time for
// them.
struct ReadKernels {
  // Writes the pooled rows of some bags to the span's data. `is_large` says that the call's outputs
  // would not stay in the caches anyway.
  void (*lookup)(const Span& span, Range bags, bool is_large);
  // Writes the dot product of each id's row with its bag's cotangent, times `scale` and the span's
  // weights. The cotangent is first clamped to the limit, if that is positive.
  void (*weight_grad)(const Span& span, Range bags, float limit, float scale);
  // These two copy some bags to and from the span's data, in any format. `floats` is [bags, dim].
  void (*store)(const Span& span, Range bags, const float* floats);
  void (*load)(const Span& span, Range bags, float* floats);
  // Gives some rows of a new table their random weights.
  void (*fill)(const Fill* fills, int32_t num_fills, const FillTarget& target, Range rows);
  // Writes some rows of a block. `sums` is room for one row.
  void (*copy_block)(const BlockCopies& work, const BlockCopy& block, Range rows, float* sums);
};

// An update fetches this many rows at a time, and may sum their gradients at once.
inline constexpr int kGroupRows = 8;
// The rows of scratch that StepKernels need, for the weights, the slots and the gradients.
inline constexpr int kScratchRows = 1 + kMaxSlots + kGroupRows;

// The kernels that sum each row's gradient.
struct StepKernels {
  // Takes one optimizer step on the row of each run. `first_row` is the table's first in the stack.
  void (*step)(const Stack& stack, int32_t first_row, const Hyper& hyper, const Runs& runs,
               float* scratch);
  // Writes the gradient of each run, with each cotangent clamped to a positive limit.
  void (*sum)(int32_t dim, const Runs& runs, float limit, float* grads);
  // Writes the squared norm of each run's gradient to `squares`.
  void (*measure)(int32_t dim, const Runs& runs, float* scratch, float* squares);
};

// A distinct id that its dynamic table does not hold.
struct Newcomer {
  RawId id;
  uint32_t count;
  Home home;
  int32_t place;  // The place that it takes, or -1.
};

// An occurrence of an id that its table does not hold.
struct Miss {
  Newcomer newcomer;
  int32_t* row;
};

// Some of a table's groups: those whose index in their shard is `part` modulo `parts`, a power
// of 2.
struct GroupShare {
  uint32_t part;
  uint32_t parts;

  JTBE_INLINE bool Has(int32_t place) const {
    return (place >= 0) & ((static_cast<uint32_t>(place) / kRowsPerGroup & (parts - 1)) == part);
  }
};

// The most positions that the kernels of dynamic tables take in one run.
inline constexpr int32_t kRunIds = 1024;

// The kernels of dynamic tables.
struct IndexKernels {
  // Writes the row of the id at each of some positions.
  void (*find)(const TableIndex& index, const RawBatch& raw, Range positions);
  // Records the use of a share's held ids in a run of positions. Returns the count of hits.
  int32_t (*touch)(const TableIndex& index, GroupShare share, const int32_t* rows,
                   const RawBatch& raw, Range run);
  // Lists a share's absent ids in a run of positions. Returns their count.
  int32_t (*list_misses)(const TableIndex& index, GroupShare share, const int32_t* rows,
                         const RawBatch& raw, Range run, Miss* misses);
  // Gives places to newcomers in turn, and adds to the table's IndexCounters.
  void (*admit)(const TableIndex& index, Newcomer* newcomers, int32_t count, int32_t* counters);
  // Writes the initial rows of the newcomers that have a place. `scratch` has room for a whole row.
  void (*initialize)(const Operands& in, const Table& table, const Policy& policy,
                     const Newcomer* newcomers, int32_t count, float* scratch);
  // Adds the initial values of some bags' absent ids to their outputs. If `raw` has weights'
  // gradients, it writes those of the absent ids instead.
  void (*read_absent)(const Span& span, const RawBatch& raw, const Policy& policy, Range bags);
};

// The kernels of one instruction set.
struct Kernels {
  const char* name;
  const ReadKernels& read;
  const StepKernels& step;
  const IndexKernels& index;
};

#define JTBE_DECLARE_KERNELS(isa)                                \
  namespace isa {                                                \
  extern const ReadKernels kRead;                                \
  extern const StepKernels kStep;                                \
  extern const IndexKernels kIndex;                              \
  inline constexpr Kernels kKernels{#isa, kRead, kStep, kIndex}; \
  }
JTBE_DECLARE_KERNELS(baseline)
JTBE_DECLARE_KERNELS(avx2)
JTBE_DECLARE_KERNELS(avx512)
JTBE_DECLARE_KERNELS(neon)
#undef JTBE_DECLARE_KERNELS

// The most bytes of one row that a loop fetches ahead, so that wide rows do not flood the cache.
inline constexpr int32_t kMostBytesAhead = 1024;

// Starts a load from memory into the L2 cache. A core can have more of those in flight than of
// loads into L1: on a Zen 4, that takes 40% off a step with uniform ids.
JTBE_INLINE void Fetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
  // Otherwise g++ takes a function that only prefetches to have no effect, and drops its calls.
  asm volatile("");
}

// Returns how many of these positions are not padding.
JTBE_INLINE int32_t CountIds(const Span& span, Range positions) {
  int32_t count = 0;
  for (int32_t p = positions.begin; p < positions.end; ++p) {
    count += span.ids[p] != kPadding ? 1 : 0;
  }
  return count;
}

// Returns the pooling scale of the bag with these positions.
JTBE_INLINE float BagScale(const Span& span, Range bag) {
  return span.Averages() ? PoolingScale(span.pooling, CountIds(span, bag)) : 1.0f;
}

}  // namespace jtbe::cpu
