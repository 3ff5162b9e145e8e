// The inner loops. kernels.cc is compiled once per instruction set, and one copy is chosen at run
// time.
#pragma once

#include "common/descriptors.h"
#include "common/optimizers.h"
#include "common/random.h"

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

struct Kernels {
  const char* name;
  void (*lookup)(const Span& span, Range bags);
  // Clamps the cotangent to the limit, if it is positive.
  void (*weight_grad)(const Span& span, Range bags, float limit);
  // `grad` is scratch for one row.
  void (*step)(const Stack& stack, int32_t first_row, const Hyper& hyper, const Runs& runs,
               float* grad);
  void (*fill)(const Fill* fills, int32_t num_fills, const Stack& target, Range rows);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}

// The pooling scale of a bag.
JTBE_INLINE float BagScale(const Span& span, Range bag) {
  if (!span.Averages()) return 1.0f;
  int32_t length = 0;
  for (int32_t p = bag.begin; p < bag.end; ++p) length += span.ids[p] != kPadding;
  return PoolingScale(span.pooling, length);
}

}  // namespace jtbe::cpu
