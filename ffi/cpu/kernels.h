// The inner loops. read_kernels.cc and step_kernels.cc are compiled once per instruction set, with
// JTBE_ISA naming the namespace, and one copy is chosen at run time. They must call no function of
// the C++ library that is not inlined, or the linker may share one copy of it with the others.
#pragma once

#include "common/descriptors.h"
#include "common/optimizers.h"
#include "common/random.h"
#include "cpu/exact_sum.h"

namespace jtbe::cpu {

// One term of a row's gradient.
struct Source {
  const float* cotangent;
  float scale;
};

// A row in the high half, and the index of a Source in the low half.
using Key = uint64_t;
JTBE_INLINE Key MakeKey(int32_t row, uint32_t source) { return Key(uint32_t(row)) << 32 | source; }
JTBE_INLINE int32_t RowOf(Key key) { return static_cast<int32_t>(key >> 32); }
JTBE_INLINE uint32_t SourceOf(Key key) { return static_cast<uint32_t>(key); }

// The gradient of some rows of one table: run i is keys[starts[i]] up to keys[starts[i + 1]].
struct Runs {
  const Key* keys;
  const int32_t* starts;
  int32_t count;
  const Source* sources;
};

// These ignore a span's remap, cache and decay: Prepared folds those into its ids and weights. The
// first two take float32 data only, and `store` and `load` convert a few bags at a time for them.
struct ReadKernels {
  void (*lookup)(const Span& span, Range bags);
  // Clamps the cotangent to the limit, if that is positive, and multiplies by `scale` and the
  // span's weights.
  void (*weight_grad)(const Span& span, Range bags, float limit, float scale);
  // Copy some bags to and from the span's data, in any format. `floats` is [bags, dim].
  void (*store)(const Span& span, Range bags, const float* floats);
  void (*load)(const Span& span, Range bags, float* floats);
  void (*fill)(const Fill* fills, int32_t num_fills, const FillTarget& target, Range rows);
};

// An update fetches this many rows at a time, and may sum their gradients at once.
inline constexpr int kGroupRows = 8;
// The rows of scratch that these need: the weights, the slots and the gradients.
inline constexpr int kScratchRows = 1 + kMaxSlots + kGroupRows;

struct StepKernels {
  void (*step)(const Stack& stack, int32_t first_row, const Hyper& hyper, const Runs& runs,
               float* scratch);
  // Writes the gradient of the first run, with each cotangent clamped to a positive limit.
  void (*sum)(int32_t dim, const Runs& runs, float limit, float* grad);
  // Adds the squared norm of each row's gradient.
  void (*measure)(int32_t dim, const Runs& runs, float* scratch, ExactSum& total);
};

struct Kernels {
  const char* name;
  const ReadKernels& read;
  const StepKernels& step;
};

#define JTBE_DECLARE_KERNELS(isa)                        \
  namespace isa {                                        \
  extern const ReadKernels kRead;                        \
  extern const StepKernels kStep;                        \
  inline constexpr Kernels kKernels{#isa, kRead, kStep}; \
  }
JTBE_DECLARE_KERNELS(baseline)
JTBE_DECLARE_KERNELS(avx2)
JTBE_DECLARE_KERNELS(avx512)
JTBE_DECLARE_KERNELS(neon)
#undef JTBE_DECLARE_KERNELS

// Starts a load from memory, as far as the second cache. A core has more of those in flight than of
// loads to its first: on a Zen 4, that takes 40% off a step with uniform ids.
JTBE_INLINE void Fetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
  // Otherwise g++ takes a function that only prefetches to have no effect, and drops its calls.
  asm volatile("");
}

// How many of these positions are not padding.
JTBE_INLINE int32_t CountIds(const Span& span, Range positions) {
  int32_t count = 0;
  for (int32_t p = positions.begin; p < positions.end; ++p) count += span.ids[p] != kPadding;
  return count;
}

// The pooling scale of a bag.
JTBE_INLINE float BagScale(const Span& span, Range bag) {
  return span.Averages() ? PoolingScale(span.pooling, CountIds(span, bag)) : 1.0f;
}

}  // namespace jtbe::cpu
