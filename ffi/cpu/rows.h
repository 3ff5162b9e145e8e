// Loads and stores vectors in rows of any format. Like simd.h, it is compiled once per instruction
// set.
#pragma once

#include <type_traits>

#include "common/formats.h"
#include "cpu/simd.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef JTBE_NEON
#include <arm_neon.h>
#endif

namespace jtbe::cpu::JTBE_ISA {

template <int kBytes>
JTBE_INLINE auto LoadWord(const char* from) {
  std::conditional_t<(kBytes > 4), uint64_t, uint32_t> word = 0;
  __builtin_memcpy(&word, from, kBytes);
  return word;
}

// Returns the codes of the columns from `column` on. If V is a vector, that column must start a
// byte.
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
    Codes<V, kBits> packed;
    __builtin_memcpy(&packed, from, sizeof packed);
    return __builtin_convertvector(packed, Uint<V>);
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

// Decodes eight columns. It uses intrinsics because g++ would widen one lane at a time.
template <class Codec>
JTBE_INLINE Vec8 DecodeEight(const Storage& storage, const char* codes, int32_t column) {
  if constexpr (Codec::kBits < 8) {
    return Codec::template Decode<Vec8>(LoadCodes<Vec8, Codec::kBits>(codes, column), storage);
  } else {
    const __m128i raw = LoadBytes<Codec::kBits>(codes + int64_t{column} * (Codec::kBits / 8));
    if constexpr (Codec::kFormat == Format::kFloat16) return _mm256_cvtph_ps(raw);
    if constexpr (Codec::kFormat == Format::kInt8)
      return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(raw));
    if constexpr (Codec::kFormat == Format::kFloat8E4m3fn) {
      // The shifted code is a float16 whose exponent is 8 too small.
      const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(raw), 7);
      return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted)) * 256.0f;
    }
    const __m256i wide = Codec::kBits == 8 ? _mm256_cvtepu8_epi32(raw) : _mm256_cvtepu16_epi32(raw);
    return Codec::template Decode<Vec8>(BitCast<Uint<Vec8>>(wide), storage);
  }
}
#endif

#ifdef __AVX512F__
template <class Codec>
JTBE_INLINE Vec16 DecodeSixteen(const Storage& storage, const char* codes, int32_t column) {
  // Unlike the plain intrinsics, the masked ones leave no lane undefined, which g++ 12 would warn
  // of.
  constexpr __mmask16 kAll = 0xFFFF;
  const char* from = codes + static_cast<uint32_t>(column) * Codec::kBits / 8;
  Uint<Vec16> wide;
  if constexpr (Codec::kBits == 16) {
    const __m256i raw = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    if constexpr (Codec::kFormat == Format::kFloat16) return _mm512_maskz_cvtph_ps(kAll, raw);
    wide = BitCast<Uint<Vec16>>(_mm512_maskz_cvtepu16_epi32(kAll, raw));
  } else if constexpr (Codec::kFormat == Format::kFloat8E4m3fn) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(LoadBytes<16>(from)), 7);
    return _mm512_maskz_cvtph_ps(kAll, _mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted)) *
           256.0f;
  } else if constexpr (Codec::kFormat == Format::kInt8) {
    return _mm512_maskz_cvtepi32_ps(kAll, _mm512_maskz_cvtepi8_epi32(kAll, LoadBytes<16>(from)));
  } else if constexpr (Codec::kBits == 8) {
    wide = BitCast<Uint<Vec16>>(_mm512_maskz_cvtepu8_epi32(kAll, LoadBytes<16>(from)));
  } else {
    // A permutation reads the low four bits of each lane, so it both masks and converts.
    constexpr uint32_t kBits = Codec::kBits;
    const Uint<Vec16> lane = Columns<Vec16>(0);
    wide = Uint<Vec16>{} + LoadWord<4>(from);
    if (kBits == 4) wide = lane < 8 ? wide : Uint<Vec16>{} + LoadWord<4>(from + 4);
    const Vec16 values = Codec::template Decode<Vec16>(lane % (1 << kBits), storage);
    return _mm512_maskz_permutexvar_ps(kAll, BitCast<__m512i>(wide >> lane * kBits % 32), values);
  }
  return Codec::template Decode<Vec16>(wide, storage);
}
#endif

#ifdef JTBE_NEON
JTBE_INLINE Vec4 FromHalves(uint16x4_t codes) { return vcvt_f32_f16(vreinterpret_f16_u16(codes)); }

template <class Codec>
JTBE_INLINE Vec4 DecodeFour(const Storage& storage, const char* codes, int32_t column) {
  if constexpr (Codec::kBits < 8) {
    return Codec::template Decode<Vec4>(LoadCodes<Vec4, Codec::kBits>(codes, column), storage);
  } else {
    const uint64_t raw = LoadWord<Codec::kBits / 2>(codes + int64_t{column} * (Codec::kBits / 8));
    if constexpr (Codec::kFormat == Format::kFloat16) return FromHalves(vcreate_u16(raw));
    const int16x4_t with_sign = vget_low_s16(vmovl_s8(vcreate_s8(raw)));
    if constexpr (Codec::kFormat == Format::kInt8) return vcvtq_f32_s32(vmovl_s16(with_sign));
    if constexpr (Codec::kFormat == Format::kFloat8E4m3fn) {
      // The shifted code is a float16 whose exponent is 8 too small.
      const uint16x4_t shifted = vshl_n_u16(vreinterpret_u16_s16(with_sign), 7);
      return FromHalves(vbic_u16(shifted, vdup_n_u16(0x4000))) * 256.0f;
    }
    const uint16x4_t halves =
        Codec::kBits == 8 ? vget_low_u16(vmovl_u8(vcreate_u8(raw))) : vcreate_u16(raw);
    return Codec::template Decode<Vec4>(vmovl_u16(halves), storage);
  }
}
#endif

// Returns a row's codes from `column` on as floats, to which the row's Affine is yet to be applied.
template <class Codec, class V>
JTBE_INLINE V Decode(const Storage& storage, const char* row, int32_t column) {
  const char* codes = row + Codec::kHeader;
  if constexpr (Codec::kFormat == Format::kFloat32) {
    return Load<V>(reinterpret_cast<const float*>(codes) + column);
#ifdef __AVX512F__
  } else if constexpr (kLanes<V> == 16) {
    return DecodeSixteen<Codec>(storage, codes, column);
#endif
#ifdef __AVX2__
  } else if constexpr (kLanes<V> == 8) {
    return DecodeEight<Codec>(storage, codes, column);
#endif
#ifdef JTBE_NEON
  } else if constexpr (kLanes<V> == 4) {
    return DecodeFour<Codec>(storage, codes, column);
#endif
  } else {
    return Codec::template Decode<V>(LoadCodes<V, Codec::kBits>(codes, column), storage);
  }
}

// Returns Codec::AffineOf, with the processor's own conversion for a float16 header.
template <class Codec>
JTBE_INLINE Affine AffineOf(const Storage& storage, int64_t row) {
#ifdef __AVX2__
  if constexpr (Codec::kHeader > 0) {
    const Vec4 header = _mm_cvtph_ps(LoadBytes<4>(storage.Row(row)));
    return {header[0], header[1]};
  }
#endif
#ifdef JTBE_NEON
  if constexpr (Codec::kHeader > 0) {
    const Vec4 header = FromHalves(vcreate_u16(LoadWord<4>(storage.Row(row))));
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
#ifdef __AVX512F__
  } else if constexpr (kLanes<V> == 16 && kBits == 8) {
    const __m128i packed = _mm512_maskz_cvtepi32_epi8(0xFFFF, BitCast<__m512i>(codes));
    __builtin_memcpy(to, &packed, sizeof packed);
#endif
#ifdef __AVX2__
  } else if constexpr (kLanes<V> == 8 && kBits < 32) {
    const auto wide = BitCast<__m256i>(codes);
    __m128i packed =
        _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    if (kBits == 8) packed = _mm_packus_epi16(packed, packed);
    __builtin_memcpy(to, &packed, kBits);
#endif
#ifdef JTBE_NEON
  } else if constexpr (kBits < 32) {
    const uint16x4_t halves = vmovn_u32(codes);
    const uint8x8_t packed =
        kBits == 8 ? vmovn_u16(vcombine_u16(halves, halves)) : vreinterpret_u8_u16(halves);
    __builtin_memcpy(to, &packed, kBits / 2);
#endif
  } else {
    const auto packed = __builtin_convertvector(codes, Codes<V, kBits>);
    __builtin_memcpy(to, &packed, sizeof packed);
  }
}

// A streaming store goes around the caches, which saves reading the line that it overwrites. It is
// used with AVX2 alone, where it has been measured. Returns whether these rows can take it.
JTBE_INLINE bool CanStream(const float* first_row, int32_t stride) {
  const uintptr_t low_bits = reinterpret_cast<uintptr_t>(first_row) | stride * sizeof(float);
  return kLanes<Vec> == 8 && low_bits % kLineBytes == 0;
}

// Stores a vector, and if it `streams` does so around the caches. FinishStreams must follow that.
JTBE_INLINE void Stream(float* to, Vec x, [[maybe_unused]] bool streams) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (streams) return _mm256_stream_ps(to, x);
#endif
  Store(to, x);
}

JTBE_INLINE void FinishStreams() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Stores a vector of a lookup's output in the codec's format.
template <class Codec, class V>
JTBE_INLINE void StoreOutput(char* row, int32_t column, V x) {
  if constexpr (Codec::kFormat == Format::kFloat32) {
    Store(reinterpret_cast<float*>(row) + column, x);
#ifdef __AVX512F__
  } else if constexpr (Codec::kFormat == Format::kFloat16 && kLanes<V> == 16) {
    const __m256i halves = _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT);
    __builtin_memcpy(row + 2 * column, &halves, sizeof halves);
#endif
#ifdef __AVX2__
  } else if constexpr (Codec::kFormat == Format::kFloat16 && kLanes<V> == 8) {
    const __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
    __builtin_memcpy(row + 2 * column, &halves, sizeof halves);
#endif
  } else {
    StoreCodes<V, Codec::kBits>(row, column, Codec::FromFloat(x));
  }
}

// Writes a stored row's values to `out`, as float32.
template <class Codec, int kDim>
JTBE_INLINE void DecodeRow(const Storage storage, int64_t row, int32_t dim, float* out) {
  const Affine affine = AffineOf<Codec>(storage, row);
  Tile<kDim>(dim, [&]<class V>(V, int32_t column) {
    Store(out + column, Apply<Codec>(affine, Decode<Codec, V>(storage, storage.Row(row), column)));
  });
}

// Chooses the scale and bias with which to store these values.
template <class Codec, int kDim>
JTBE_INLINE Fitted FitRow(const float* values, int32_t dim) {
  if constexpr (!Codec::kScaled) return {};
  // Magnitudes are compared as integers, among which a NaN's is the largest of all.
  Vec low = Vec{} + kLargestScaled, high = -low;
  Int<Vec> size{};
  const auto take = [&](Vec x) {
    if (Codec::kBiased) {
      low = Min(x, low);
      high = Max(x, high);
    }
    size = Max(size, BitCast<Int<Vec>>(Abs(x)));
  };
  const int32_t whole = kDim ? kDim : dim - dim % kLanes<Vec>;
  for (int32_t column = 0; column < whole; column += kLanes<Vec>) take(Load<Vec>(values + column));
  // The last vector overlaps the one before. A row that is shorter than a vector goes column by
  // column.
  if (!kDim && whole > 0 && whole < dim) take(Load<Vec>(values + dim - kLanes<Vec>));
  for (int32_t column = 0; whole == 0 && column < dim; ++column) take(values[column] - Vec{});

  const auto largest = BitCast<float>(Greatest(size));
  if (largest != largest) return Codec::Fit(NAN, NAN);
  if (!Codec::kBiased) return FitRange<Codec>(0.0f, largest);
  return FitRange<Codec>(Least(low), Greatest(high));
}

// Returns whether a stored row is not constant and decodes to these values. The first column
// usually settles it.
template <class Codec>
JTBE_INLINE bool Holds(const Storage& storage, int64_t row, int32_t dim, const float* values) {
  const Affine affine = AffineOf<Codec>(storage, row);
  for (int32_t column = 0; column < dim; ++column) {
    const float code = Decode<Codec, float>(storage, storage.Row(row), column);
    if (Apply<Codec>(affine, code) != values[column]) return false;
  }
  return affine.scale != 0.0f;
}

// Stores float32 values as a row, with the scale and bias that were fitted to them.
template <class Codec, int kDim>
JTBE_INLINE void EncodeFitted(const Storage storage, int64_t row, int32_t dim, const float* values,
                              const Fitted fitted, const Rounding rounding) {
  Codec::SetAffine(storage, row, fitted.affine);
  Tile<kDim>(dim, [&]<class V>(V, int32_t column) {
    const V x = Load<V>(values + column);
    StoreCodes<V, Codec::kBits>(storage.Row(row), column,
                                Codec::Encode(x, fitted, rounding, Columns<V>(column)));
  });
}

// Stores float32 values as a row, with its scale and bias if the format has them.
template <class Codec, int kDim>
JTBE_INLINE void EncodeRow(const Storage storage, int64_t row, int32_t dim, const float* values,
                           const Rounding rounding) {
  if constexpr (Codec::kDrifts) {
    if (Holds<Codec>(storage, row, dim, values)) return;
  }
  EncodeFitted<Codec, kDim>(storage, row, dim, values, FitRow<Codec, kDim>(values, dim), rounding);
}

}  // namespace jtbe::cpu::JTBE_ISA
