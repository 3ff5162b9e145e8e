// Turns the ids that users hold into those that a table takes. jtbe.hash_ids has the formulas.
#pragma once

#include <algorithm>

#include "host/xxh3.h"

namespace jtbe::host {

class IdMap {
 public:
  // What a null gives: padding, as a row and as a raw id.
  static constexpr int64_t kNull = -1;

  // It gives rows of a table of so many. With zero rows, it gives raw ids. Unless it keeps
  // padding, it hashes -1 as it does any integer.
  IdMap(uint32_t rows, uint64_t seed, bool keeps_padding = false)
      : rows_(rows),
        inverse_(rows == 0 ? 0 : UINT64_MAX / rows),
        seed_(seed),
        keeps_padding_(keeps_padding),
        xxh3_(seed) {}

  bool keeps_raw() const { return rows_ == 0; }

  int64_t Of(std::string_view text) const {
    const uint64_t hash = xxh3_(text);
    return keeps_raw() ? static_cast<int64_t>(hash) : RowOf(hash);
  }

  int64_t Of(uint64_t integer) const {
    if (keeps_raw()) return static_cast<int64_t>(integer);
    if (keeps_padding_ && integer == UINT64_MAX) return kNull;
    uint64_t z = integer + (seed_ + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return RowOf(z ^ z >> 31);
  }

 private:
  // Returns hash % rows. A 64-bit division would take longer than the hash did.
  int64_t RowOf(uint64_t hash) const {
    // The estimate of the quotient is at most 1 too small.
    const auto estimate =
        static_cast<uint64_t>(static_cast<unsigned __int128>(hash) * inverse_ >> 64);
    const uint64_t rest = hash - estimate * rows_;
    // If the estimate was right, the difference wraps around and is the larger.
    return static_cast<int64_t>(std::min(rest, rest - rows_));
  }

  uint64_t rows_;
  uint64_t inverse_;
  uint64_t seed_;
  bool keeps_padding_;
  Xxh3 xxh3_;
};

}  // namespace jtbe::host
