// The work of the deduplicate handler, which sorts keys and merges those that are equal.
#pragma once

#include "common/scalar.h"

namespace jtbe {

// A key is up to so many unsigned words: enough for a local shard and an id of 64 bits.
inline constexpr int kMaxKeyWords = 3;

struct Deduplication {
  const uint32_t* words[kMaxKeyWords];  // Each is [size]. The first is the most significant.
  uint32_t largest[kMaxKeyWords];       // A key with any larger word stands for no key.
  const int32_t* counts;                // [size]: how many ids each key stands for. Null means 1.
  int32_t num_words;
  int32_t size;
  int32_t room;  // For distinct keys. Any more than that count as no key.
  // The results.
  int32_t* entries;                  // [size]: each key's place among the distinct ones, or -1.
  uint32_t* distinct[kMaxKeyWords];  // Each is [room], and ends in words of `largest` + 1.
  int32_t* totals;                   // [room]: the sum of each distinct key's counts.

  JTBE_INLINE bool IsKey(int32_t i) const {
    for (int word = 0; word < num_words; ++word) {
      if (words[word][i] > largest[word]) return false;
    }
    return true;
  }
  JTBE_INLINE bool AreEqual(int32_t i, int32_t j) const {
    for (int word = 0; word < num_words; ++word) {
      if (words[word][i] != words[word][j]) return false;
    }
    return true;
  }
  // Makes key i the distinct key at a place.
  JTBE_INLINE void Keep(int32_t place, int32_t i) const {
    for (int word = 0; word < num_words; ++word) distinct[word][place] = words[word][i];
  }
};

}  // namespace jtbe
