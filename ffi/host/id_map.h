// Turns the ids that users hold into those that a table takes. jtbe.hash_ids has the formulas.
#pragma once

#include "host/xxh3.h"

namespace jtbe::host {

class IdMap {
 public:
  // What a null gives: padding, as a row and as a raw id.
  static constexpr int64_t kNull = -1;

  // It gives rows of a table of so many. With zero rows, it gives raw ids. Unless it keeps
  // padding, it hashes -1 as it does any integer.
  IdMap(uint32_t rows, uint64_t seed, bool keeps_padding = false)
      : rows_(rows), seed_(seed), keeps_padding_(keeps_padding), xxh3_(seed) {}

  bool keeps_raw() const { return rows_ == 0; }

  int64_t Of(std::string_view text) const {
    const uint64_t hash = xxh3_(text);
    return static_cast<int64_t>(keeps_raw() ? hash : hash % rows_);
  }

  int64_t Of(uint64_t integer) const {
    if (keeps_raw()) return static_cast<int64_t>(integer);
    if (keeps_padding_ && integer == UINT64_MAX) return kNull;
    uint64_t z = integer + (seed_ + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return static_cast<int64_t>((z ^ z >> 31) % rows_);
  }

 private:
  uint64_t rows_;
  uint64_t seed_;
  bool keeps_padding_;
  Xxh3 xxh3_;
};

}  // namespace jtbe::host
