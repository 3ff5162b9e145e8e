// Vectors from and to rows of any format. Compiled once per instruction set, like simd.h.
#pragma once

#include <type_traits>

#include "common/formats.h"
#include "cpu/simd.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace jtbe::cpu::JTBE_ISA {

template <int kBytes>
JTBE_INLINE auto LoadWord(const char* from) {
  std::conditional_t<(kBytes > 4), uint64_t, uint32_t> word = 0;
  __builtin_memcpy(&word, from, kBytes);
  return word;
}

// The codes of the columns from `column`, which starts a byte if V is a vector.
template <class V, int kBits>
JTBE_INLINE Uint<V> LoadCodes(const char* codes, int32_t column) {
  const char* from = codes + static_cast<uint32_t>(column) * kBits / 8;
  if constexpr (kBits < 8) {
    constexpr uint32_t kMask = (1 << kBits) - 1;
    const auto word = static_cast<uint32_t>(LoadWord<CeilDiv(kLanes<V> * kBits, 8)>(from));
    if constexpr (kLanes<V> == 1) return word >> column * kBits % 8 & kMask;
    return (Uint<V>{} + word) >> Columns<V>(0) * kBits & kMask;
  } else if constexpr (kLanes<V> == 1) {
    return LoadWord<kBits / 8>(from);
  } else {
    Codes<V, kBits> narrow;
    __builtin_memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, Uint<V>);
  }
}

#ifdef __AVX2__
template <int kBytes>
JTBE_INLINE __m128i LoadBytes(const char* from) {
  if constexpr (kBytes == 16) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  } else {
    return _mm_cvtsi64_si128(static_cast<int64_t>(LoadWord<kBytes>(from)));
  }
}

// g++ widens one lane at a time unless it is told the instruction.
template <class Codec>
JTBE_INLINE Vec8 DecodeEight(const Storage& storage, const char* codes, int32_t column) {
  if constexpr (Codec::kBits < 8) {
    return Codec::template Decode<Vec8>(LoadCodes<Vec8, Codec::kBits>(codes, column), storage);
  } else {
    const __m128i raw = LoadBytes<Codec::kBits>(codes + int64_t{column} * (Codec::kBits / 8));
    if constexpr (Codec::kFormat == Format::kFloat16) return _mm256_cvtph_ps(raw);
    if constexpr (Codec::kFormat == Format::kInt8)
      return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(raw));
    if constexpr (Codec::kFormat == Format::kFloat8) {
      // As a float16 whose exponent is 8 too small.
      const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(raw), 7);
      return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted)) * 256.0f;
    }
    const __m256i wide = Codec::kBits == 8 ? _mm256_cvtepu8_epi32(raw) : _mm256_cvtepu16_epi32(raw);
    return Codec::template Decode<Vec8>(BitCast<Uint<Vec8>>(wide), storage);
  }
}
#endif

// The codes of a row from `column`, as floats, before the row's Affine.
template <class Codec, class V>
JTBE_INLINE V Decode(const Storage& storage, const char* row, int32_t column) {
  const char* codes = row + Codec::kHeader;
  if constexpr (Codec::kFormat == Format::kFloat32) {
    return Load<V>(reinterpret_cast<const float*>(codes) + column);
#ifdef __AVX2__
  } else if constexpr (kLanes<V> == 16) {
    return __builtin_shufflevector(DecodeEight<Codec>(storage, codes, column),
                                   DecodeEight<Codec>(storage, codes, column + 8), 0, 1, 2, 3, 4, 5,
                                   6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  } else if constexpr (kLanes<V> == 8) {
    return DecodeEight<Codec>(storage, codes, column);
#endif
  } else {
    return Codec::template Decode<V>(LoadCodes<V, Codec::kBits>(codes, column), storage);
  }
}

template <class Codec>
JTBE_INLINE Affine AffineOf(const Storage& storage, int64_t row) {
#ifdef __AVX2__
  if constexpr (Codec::kHeader > 0) {
    const Vec4 header = _mm_cvtph_ps(LoadBytes<4>(storage.Row(row)));
    return {header[0], header[1]};
  }
#endif
  return Codec::AffineOf(storage, row);
}

template <class Codec, class V>
JTBE_INLINE V Apply(Affine affine, V x) {
  if constexpr (Codec::kBiased) return x * affine.scale + affine.bias;
  return Codec::kScaled ? x * affine.scale : x;
}

template <class V, int kBits>
JTBE_INLINE void StoreCodes(char* row, int32_t column, Uint<V> codes) {
  char* to = row + int64_t{column} * (kBits / 8);
  if constexpr (kLanes<V> == 1) {
    __builtin_memcpy(to, &codes, kBits / 8);
#ifdef __AVX2__
  } else if constexpr (kLanes<V> == 8 && kBits < 32) {
    const auto wide = BitCast<__m256i>(codes);
    __m128i packed =
        _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    if (kBits == 8) packed = _mm_packus_epi16(packed, packed);
    __builtin_memcpy(to, &packed, kBits);
#endif
  } else {
    const auto narrow = __builtin_convertvector(codes, Codes<V, kBits>);
    __builtin_memcpy(to, &narrow, sizeof narrow);
  }
}

template <class Codec>
JTBE_INLINE void DecodeRow(const Storage storage, int64_t row, int32_t dim, float* out) {
  const Affine affine = AffineOf<Codec>(storage, row);
  Tile(dim, [&]<class V>(V, int32_t column) {
    Store(out + column, Apply<Codec>(affine, Decode<Codec, V>(storage, storage.Row(row), column)));
  });
}

template <class Codec>
JTBE_INLINE Fitted FitRow(const float* values, int32_t dim) {
  if constexpr (!Codec::kScaled) return {};
  Vec low = Vec{} + kLargestScaled, high = -low;
  float least = kLargestScaled, greatest = -kLargestScaled;
  const float poison = TileSum(dim, [&]<class V>(V, int32_t column) {
    const V x = Load<V>(values + column);
    if constexpr (sizeof(V) == sizeof(Vec)) {
      low = Min(low, x), high = Max(high, x);
    } else {
      least = Min(least, Least(x)), greatest = Max(greatest, -Least(-x));
    }
    return x == x ? V{} : x;
  });
  return FitRange<Codec>(Min(least, Least(low)), Max(greatest, -Least(-high)), poison);
}

// `first_column` picks the random numbers.
template <class Codec>
JTBE_INLINE void EncodeRow(const Storage storage, int64_t row, int32_t dim, const float* values,
                           const Rounding rounding, int32_t first_column) {
  const Fitted fitted = FitRow<Codec>(values, dim);
  Codec::SetAffine(storage, row, fitted.affine);
  Tile(dim, [&]<class V>(V, int32_t column) {
    const V x = Load<V>(values + column);
    StoreCodes<V, Codec::kBits>(
        storage.Row(row), column,
        Codec::Encode(x, fitted, rounding, Columns<V>(first_column + column)));
  });
}

}  // namespace jtbe::cpu::JTBE_ISA
