// The workspace of the calls that sort but take no id batches: deduplicate and admit.
#pragma once

#include <span>

#include "cuda/workspace.h"

namespace jtbe::cuda {

// The most blocks whose counts one prefix sum adds up.
inline constexpr int kMaxScanBlocks = 1024;

class SortSpace {
 public:
  // Lays out the arrays for sorting `count` items, in a workspace that starts at `base`.
  SortSpace(char* base, int64_t count) : base_(base), count_(static_cast<int32_t>(count)) {
    for (int64_t& array : pairs_) array = arena_.Take<uint32_t>(count);
    extra_ = arena_.Take<int32_t>(Max<int64_t>(count, kMaxScanBlocks));
    scratch_ = arena_.Take<char>(SortScratchBytes(count));
  }

  int64_t bytes() const { return arena_.end; }
  Pairs pairs() const { return {At<uint32_t>(pairs_[0]), At<uint32_t>(pairs_[1])}; }
  // Returns room for a number for each item, or for each block of a prefix sum.
  int32_t* extra() const { return At<int32_t>(extra_); }

  // Sorts pairs() stably by their keys, of which none is over `largest`.
  void Sort(cudaStream_t stream, uint32_t largest) {
    if (largest == 0) return;
    const Pairs spare{At<uint32_t>(pairs_[2]), At<uint32_t>(pairs_[3])};
    const Pairs sorted =
        cuda::Sort(stream, pairs(), spare, count_, BitWidth(largest), At<char>(scratch_));
    if (sorted.keys != spare.keys) return;
    std::swap(pairs_[0], pairs_[2]);
    std::swap(pairs_[1], pairs_[3]);
  }

 private:
  template <class T>
  T* At(int64_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  char* const base_;
  const int32_t count_;
  Arena arena_;
  int64_t pairs_[4], extra_, scratch_;
};

}  // namespace jtbe::cuda
