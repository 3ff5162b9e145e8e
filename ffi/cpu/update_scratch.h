// The memory that an update keeps between calls. It grows with the largest batch.
#pragma once

#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace jtbe::cpu {

// Counts of keys, sources and floats of packed cotangents, or an offset into each of their arrays.
struct Extent {
  int64_t keys = 0;
  int64_t sources = 0;
  int64_t floats = 0;

  void operator+=(const Extent& other) {
    keys += other.keys;
    sources += other.sources;
    floats += other.floats;
  }
};

struct Arrays {
  Key* keys;
  Source* sources;
  float* floats;

  Arrays operator+(const Extent& offset) const {
    return {keys + offset.keys, sources + offset.sources, floats + offset.floats};
  }
};

struct ArrayScratch {
  Scratch<Key> keys;
  Scratch<Source> sources;
  Scratch<float> floats;

  Arrays Reserve(const Extent& size) {
    return {keys.Reserve(size.keys), sources.Reserve(size.sources), floats.Reserve(size.floats)};
  }
};

struct WorkerScratch {
  ArrayScratch arrays;      // The keys to sort, and the sources and cotangents of a small table.
  Scratch<Key> spare_keys;  // The sort's second buffer, or the keys to partition.
  Scratch<int32_t> starts;  // Where each run starts.
  Scratch<int32_t> before;  // The keys of a bucket that come before each piece.
  Scratch<int32_t> places;  // Where each run's row resides, under a cache.
  Scratch<float> squares;   // The squared norm of each run's gradient.
  Scratch<float> rows;      // The kernels' kScratchRows.
  ArrayScratch chunks;      // The partial sums of a row with many terms.
};

// Returns this thread's scratch.
inline WorkerScratch& Worker() {
  thread_local WorkerScratch scratch;
  return scratch;
}

}  // namespace jtbe::cpu
