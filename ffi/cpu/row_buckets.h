// Divides a large table's rows among the tasks of an update.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "common/scalar.h"

namespace jtbe::cpu {

// Rows fall into classes by some of their bits. Each class is two buckets: one for its hot row, if
// it has one, and one for its other rows.
class RowBuckets {
 public:
  static constexpr int64_t kMaxClasses = 256;
  static constexpr int64_t kMaxBuckets = 2 * kMaxClasses;

  RowBuckets() = default;
  // The count of classes is rounded up to a power of two, within kMaxClasses.
  RowBuckets(int32_t rows, int64_t classes)
      : classes_(1 << BitWidth(Min(classes, kMaxClasses) - 1)),
        shift_(Clamp(BitWidth(rows / classes_) - 1, 0, 4)),
        hot_rows_(classes_, -1) {}

  int32_t size() const { return 2 * classes_; }
  // Returns a row's bucket.
  int32_t Of(int32_t row) const {
    const int32_t row_class = ClassOf(row);
    return 2 * row_class + (row == hot_rows_[row_class] ? 1 : 0);
  }
  // Returns whether the bucket is one that holds a single row.
  static bool IsHot(int32_t bucket) { return bucket % 2 == 1; }

  // Makes each class's hot row the one that repeats most in a sample. A wrong guess costs only
  // time.
  void ChooseHotRows(std::span<int32_t> sample) {
    std::sort(sample.begin(), sample.end());
    int32_t most_repeats[kMaxClasses] = {};
    int32_t repeats = 0;
    for (size_t i = 1; i < sample.size(); ++i) {
      repeats = sample[i] == sample[i - 1] ? repeats + 1 : 0;
      const int32_t row_class = ClassOf(sample[i]);
      if (repeats > most_repeats[row_class]) {
        most_repeats[row_class] = repeats;
        hot_rows_[row_class] = sample[i];
      }
    }
  }

 private:
  // A class comes from low bits, so that ids sorted by frequency spread out. It skips the lowest,
  // so that two threads share no cache line of a slot, unless the table has too few rows for that.
  // The first rows of such ids are so hot that neighbours must be separated all the same.
  int32_t ClassOf(int32_t row) const {
    return (row < kMaxClasses ? row : row >> shift_) & (classes_ - 1);
  }

  int32_t classes_ = 0;
  int shift_ = 0;
  std::vector<int32_t> hot_rows_;  // The hot row of each class, or -1.
};

}  // namespace jtbe::cpu
