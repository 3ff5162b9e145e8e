// A sum of non-negative floats that does not depend on their order, so not on the thread count.
#pragma once

#include "common/scalar.h"

namespace jtbe::cpu {

// It keeps one integer sum of significands per exponent. Subnormals count as zero.
class ExactSum {
 public:
  JTBE_INLINE void Add(float x) {
    const uint32_t bits = BitCast<uint32_t>(x), exponent = bits >> 23 & 0xFF;
    if (exponent == 0xFF) {
      not_finite_ += x;
    } else if (exponent > 0) {
      significands_[exponent] += (bits & 0x7FFFFF) | 0x800000;
    }
  }
  void Add(const ExactSum& other) {
    for (int i = 0; i < kExponents; ++i) significands_[i] += other.significands_[i];
    not_finite_ += other.not_finite_;
  }
  float Total() const {
    double total = not_finite_;
    for (int i = 0; i < kExponents; ++i) total += ldexp(significands_[i], i - 150);
    return static_cast<float>(total);
  }

 private:
  static constexpr int kExponents = 255;
  uint64_t significands_[kExponents] = {};
  float not_finite_ = 0.0f;
};

}  // namespace jtbe::cpu
