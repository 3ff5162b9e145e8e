// The launch parameters that no GPU has confirmed. benchmarks/gpu_kernels.py --sweep tries others.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace jtbe::cuda {

// A parameter that decides the order of a sum may change its last bits. None changes any other
// result.
struct Tuning {
  // The most blocks of any grid. It is some twenty waves of the largest GPU, enough to even out
  // slow tiles.
  int32_t max_blocks = 8192;
  // The most blocks of EdgesKernel, whose tiles have so little to do that a block should take
  // several.
  int32_t edge_blocks = 2048;
  // The most offsets that the block which assigns tiles checks itself. That saves a launch.
  int32_t merged_offsets = 4096;
  // A lookup takes several bags at once if their mean length is under this.
  int32_t short_bag = 3;
  // The ids of a slice. A longer bag is cut into slices, which groups of threads share.
  int32_t slice_ids = 128;
  // How many sums of slices one group adds.
  int32_t fan_in = 16;
  // An update's chunk has `max_chunk` entries, and as few as `min_chunk` if it takes that to
  // occupy `busy_threads`.
  int32_t max_chunk = 32;
  int32_t min_chunk = 8;
  int32_t busy_threads = 1 << 16;
  // How many chunks of one row are added up before the edges kernel.
  int32_t stretch = 64;
  // How many entries ahead an update prefetches rows into L2. More would push each other out again.
  int32_t lookahead = 2;
};

// A parameter's name, and the values that it may take.
struct TuningField {
  using Member = int32_t Tuning::*;

  const char* name;
  Member value;
  int32_t least;
  int32_t most;
};
std::span<const TuningField> TuningFields();

Tuning CurrentTuning();

// Sets a parameter for the whole process. A program that was compiled earlier has a workspace and a
// CUDA graph for the old value, so it must be compiled again.
void Tune(std::string_view name, int64_t value);

}  // namespace jtbe::cuda
