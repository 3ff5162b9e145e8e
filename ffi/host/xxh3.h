// XXH3-64, the hash of strings and bytes, written to its specification. Trained tables depend on
// it. tests/inputs/test_hashing.py checks it against the xxhash package at every length.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace jtbe::host {

static_assert(std::endian::native == std::endian::little);

class Xxh3 {
 public:
  explicit Xxh3(uint64_t seed) : seed_(seed) {
    for (size_t i = 0; i < seeded_secret_.size(); ++i) {
      seeded_secret_[i] = i % 2 == 0 ? kSecret[i] + seed : kSecret[i] - seed;
    }
  }

  uint64_t operator()(std::string_view text) const {
    const char* data = text.data();
    const size_t size = text.size();
    if (size == 0) return FinishSmall(seed_ ^ Key(56) ^ Key(64));
    if (size <= 3) return UpTo3(data, size);
    if (size <= 8) return UpTo8(data, size);
    if (size <= 16) return UpTo16(data, size);
    if (size <= 128) return UpTo128(data, size);
    return size <= 240 ? UpTo240(data, size) : Long(data, size);
  }

 private:
  // The specification's default secret, as little-endian words.
  static constexpr std::array<uint64_t, 24> kSecret = {
      0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
      0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
      0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
      0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
      0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
      0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF};
  static constexpr uint64_t kPrime32[] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};
  static constexpr uint64_t kPrime64[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F,
                                          0x165667B19E3779F9, 0x85EBCA77C2B2AE63,
                                          0x27D4EB2F165667C5};

  template <class T = uint64_t>
  static T Read(const void* data, size_t byte) {
    T word;
    std::memcpy(&word, static_cast<const char*>(data) + byte, sizeof word);
    return word;
  }

  static uint64_t Key(size_t byte) { return Read(kSecret.data(), byte); }
  uint64_t SeededKey(size_t byte) const { return Read(seeded_secret_.data(), byte); }

  // Returns the two halves of a 128-bit product, combined.
  static uint64_t Fold(uint64_t a, uint64_t b) {
    const auto product = static_cast<unsigned __int128>(a) * b;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }

  static uint64_t Finish(uint64_t x) {
    x = (x ^ x >> 37) * 0x165667919E3779F9;
    return x ^ x >> 32;
  }

  static uint64_t FinishSmall(uint64_t x) {
    x = (x ^ x >> 33) * kPrime64[1];
    x = (x ^ x >> 29) * kPrime64[2];
    return x ^ x >> 32;
  }

  uint64_t UpTo3(const char* data, size_t size) const {
    const auto byte = [&](size_t i) { return uint64_t{Read<uint8_t>(data, i)}; };
    const uint64_t joined = byte(size - 1) | size << 8 | byte(0) << 16 | byte(size / 2) << 24;
    return FinishSmall((((Key(0) ^ Key(4)) & UINT32_MAX) + seed_) ^ joined);
  }

  uint64_t UpTo8(const char* data, size_t size) const {
    constexpr uint64_t kMultiplier = 0x9FB21C651E98DF25;
    const uint64_t seed = seed_ ^ uint64_t{__builtin_bswap32(static_cast<uint32_t>(seed_))} << 32;
    const uint64_t joined =
        uint64_t{Read<uint32_t>(data, 0)} << 32 | Read<uint32_t>(data, size - 4);
    uint64_t x = ((Key(8) ^ Key(16)) - seed) ^ joined;
    x = (x ^ std::rotl(x, 49) ^ std::rotl(x, 24)) * kMultiplier;
    x = (x ^ ((x >> 35) + size)) * kMultiplier;
    return x ^ x >> 28;
  }

  uint64_t UpTo16(const char* data, size_t size) const {
    const uint64_t first = ((Key(24) ^ Key(32)) + seed_) ^ Read(data, 0);
    const uint64_t last = ((Key(40) ^ Key(48)) - seed_) ^ Read(data, size - 8);
    return Finish(size + __builtin_bswap64(first) + last + Fold(first, last));
  }

  // Mixes 16 bytes with 16 of the secret.
  uint64_t Mixed(const char* data, size_t key) const {
    return Fold(Read(data, 0) ^ (Key(key) + seed_), Read(data, 8) ^ (Key(key + 8) - seed_));
  }

  uint64_t UpTo128(const char* data, size_t size) const {
    uint64_t sum = size * kPrime64[0];
    for (size_t i = 0; 32 * i < size; ++i) {
      sum += Mixed(data + 16 * i, 32 * i) + Mixed(data + size - 16 * (i + 1), 32 * i + 16);
    }
    return Finish(sum);
  }

  uint64_t UpTo240(const char* data, size_t size) const {
    uint64_t sum = size * kPrime64[0];
    for (size_t i = 0; i < 8; ++i) sum += Mixed(data + 16 * i, 16 * i);
    sum = Finish(sum);
    for (size_t i = 8; i < size / 16; ++i) sum += Mixed(data + 16 * i, 16 * (i - 8) + 3);
    return Finish(sum + Mixed(data + size - 16, 119));
  }

  // Takes the input in stripes of 64 bytes, and scrambles its eight sums after every 16 of them.
  uint64_t Long(const char* data, size_t size) const {
    uint64_t sums[] = {kPrime32[2], kPrime64[0], kPrime64[1], kPrime64[2],
                       kPrime64[3], kPrime32[1], kPrime64[4], kPrime32[0]};
    const auto add_stripe = [&](const char* stripe, size_t key) {
      for (size_t lane = 0; lane < 8; ++lane) {
        const uint64_t word = Read(stripe, 8 * lane), keyed = word ^ SeededKey(key + 8 * lane);
        sums[lane ^ 1] += word;
        sums[lane] += (keyed & UINT32_MAX) * (keyed >> 32);
      }
    };
    for (size_t stripe = 0; stripe < (size - 1) / 64; ++stripe) {
      add_stripe(data + 64 * stripe, 8 * (stripe % 16));
      for (size_t lane = 0; stripe % 16 == 15 && lane < 8; ++lane) {
        sums[lane] = (sums[lane] ^ sums[lane] >> 47 ^ SeededKey(128 + 8 * lane)) * kPrime32[0];
      }
    }
    add_stripe(data + size - 64, 121);

    uint64_t total = size * kPrime64[0];
    for (size_t lane = 0; lane < 8; lane += 2) {
      total +=
          Fold(sums[lane] ^ SeededKey(11 + 8 * lane), sums[lane + 1] ^ SeededKey(19 + 8 * lane));
    }
    return Finish(total);
  }

  uint64_t seed_;
  std::array<uint64_t, kSecret.size()> seeded_secret_;
};

}  // namespace jtbe::host
