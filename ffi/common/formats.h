// How rows are stored, for host and device. jtbe/_src/formats/ holds the Python side.
//
// Each format has a codec. A row is kHeader bytes, then a code of kBits for each column. A value is
// Decode(code) * scale + bias, with the row's Affine. A format that trains also has Fit, which
// picks a row's Affine from its range, and Encode. V is float, or on a CPU a vector of floats.
#pragma once

#include "common/random.h"
#include "common/reflection.h"
#include "common/scalar.h"

namespace jtbe {

// The packed formats come last. They are FBGEMM's inference rows, and read-only.
JTBE_ENUM(Format, kFloat32, kBfloat16, kFloat16, kFloat8E4m3fn, kInt8, kPackedFp8, kPackedInt8,
          kPackedInt4, kPackedInt2)

JTBE_INLINE bool IsPacked(Format format) { return format >= Format::kPackedFp8; }

// Returns the size of a row's entry in Storage::scales, or zero if the format has no such array.
JTBE_INLINE int ScaleBytes(Format format) {
  if (format == Format::kFloat8E4m3fn) return 2;
  return format == Format::kInt8 ? 8 : 0;
}

// An array of rows in some format.
struct Storage {
  char* data;
  char* scales;  // One entry per row, or null. See ScaleBytes.
  int32_t row_bytes;
  Format format;
  int32_t exponent_bits;  // This field and the next describe Format::kPackedFp8.
  int32_t exponent_bias;

  JTBE_INLINE char* Row(int64_t row) const { return data + row * row_bytes; }
  // Returns the storage whose first row is this one's `row`.
  JTBE_INLINE Storage From(int64_t row) const {
    Storage rest = *this;
    rest.data = Row(row);
    if (scales) rest.scales += row * ScaleBytes(format);
    return rest;
  }
};

// What turns a row's decoded codes into its values.
struct alignas(8) Affine {
  float scale;
  float bias;
};

// What Encode needs of a row: a code is the rounded (x - origin) * inverse.
struct Fitted {
  Affine affine;
  float origin;
  float inverse;
};

// Scaled rows saturate here, so that their range is finite. It is FP8's largest times a scale.
inline constexpr float kLargestScaled = 448 * 0x1p112f;

// Fits a row whose values lie in [low, high]. A row with a NaN takes Codec::Fit(NAN, NAN) instead.
template <class Codec>
JTBE_INLINE Fitted FitRange(float low, float high) {
  return Codec::Fit(Clamp(low, -kLargestScaled, kLargestScaled),
                    Clamp(high, -kLargestScaled, kLargestScaled));
}

// A row's choice between the two nearest codes. Stochastic rounding adds random bits below the last
// one that is kept, as integers: adding them as floats would round once more.
struct Rounding {
  RowRandom random;
  bool stochastic;

  // Drops the low kDropped bits, and rounds up with the probability of their fraction.
  template <int kDropped, class U>
  JTBE_INLINE U AtRandom(U fixed, U column) const {
    return (fixed + (random.Bits(column) >> (32 - kDropped))) >> kDropped;
  }
};

// Rounds x to the nearest integer, with ties to even. It needs 0 <= x < 2^23.
template <class V>
JTBE_INLINE Uint<V> Nearest(V x) {
  return BitCast<Uint<V>>(x + 0x1p23f) - BitCast<uint32_t>(0x1p23f);
}

// Limits x to [0, largest]. It compares floats as integers, which takes one instruction and sends a
// NaN to one of the ends.
template <class V>
JTBE_INLINE V Saturate(V x, float largest) {
  return BitCast<V>(Clamp(BitCast<Int<V>>(x), Int<V>{}, Int<V>{} + BitCast<int32_t>(largest)));
}

template <class V>
JTBE_INLINE V Abs(V x) {
  return BitCast<V>(BitCast<Uint<V>>(x) & 0x7FFFFFFFu);
}

// Decodes a float that has a sign, `exponent` bits and `fraction` bits, with subnormals. Neither
// this function nor EncodeSmall uses a float32 subnormal, which XLA's threads flush to zero.
template <class V>
JTBE_INLINE V DecodeSmall(Uint<V> code, int exponent, int fraction, int bias) {
  const auto magnitude = BitCast<Int<V>>(code & ((1u << (exponent + fraction)) - 1));
  const V normal = BitCast<V>((magnitude << (23 - fraction)) + ((127 - bias) << 23));
  const V subnormal = Lanes<V>::ToFloat(magnitude) * PowerOfTwo(1 - bias - fraction);
  const V value = magnitude < (1 << fraction) ? subnormal : normal;
  return BitCast<V>(BitCast<Uint<V>>(value) | code >> (exponent + fraction) << 31);
}

// Encodes x as a float with kExponent and kFraction bits. Larger values and NaNs become `largest`.
template <int kExponent, int kFraction, class V>
JTBE_INLINE Uint<V> EncodeSmall(V x, float largest, const Rounding& rounding, Uint<V> column) {
  constexpr int kLeast = 129 - (1 << (kExponent - 1));  // The least normal's float32 exponent.
  const V size = Saturate(Abs(x), largest);
  const Int<V> normal = Max(BitCast<Int<V>>(size), Int<V>{} + (kLeast << 23));
  Uint<V> code;
  if (rounding.stochastic) {
    // For a subnormal, this sum lines up the bits as a code has them. For a normal it only adds 1
    // to the exponent.
    const auto fixed = BitCast<Uint<V>>(size + BitCast<V>(normal)) - (kLeast << 23);
    code = rounding.AtRandom<23 - kFraction>(fixed, column);
  } else {
    const Int<V> exponent = normal >> 23;
    const V steps = size * BitCast<V>((254 + kFraction - exponent) << 23);
    code = BitCast<Uint<V>>((exponent - kLeast) << kFraction) + Nearest(steps);
  }
  return code |
         (BitCast<Uint<V>>(x) >> (31 - kExponent - kFraction) & 1u << (kExponent + kFraction));
}

// The defaults of a codec: rows with no header, no scale and no bias.
template <Format kId, int kCodeBits>
struct Unscaled {
  static constexpr Format kFormat = kId;
  static constexpr int kBits = kCodeBits;
  static constexpr int kHeader = 0;
  static constexpr bool kScaled = false;
  static constexpr bool kBiased = false;
  static constexpr bool kDrifts = false;  // Whether encoding a decoded row could change it.

  static JTBE_INLINE Affine AffineOf(const Storage&, int64_t) { return {1.0f, 0.0f}; }
  static JTBE_INLINE Fitted Fit(float, float) { return {}; }
  static JTBE_INLINE void SetAffine(const Storage&, int64_t, Affine) {}
};

struct Float32 : Unscaled<Format::kFloat32, 32> {
  template <class V>
  static JTBE_INLINE V Decode(Uint<V> code, const Storage&) {
    return BitCast<V>(code);
  }
  template <class V>
  static JTBE_INLINE Uint<V> Encode(V x, const Fitted&, const Rounding&, Uint<V>) {
    return BitCast<Uint<V>>(x);
  }
};

struct Bfloat16 : Unscaled<Format::kBfloat16, 16> {
  template <class V>
  static JTBE_INLINE V Decode(Uint<V> code, const Storage&) {
    return BitCast<V>(code << 16);
  }
  // Encodes a lookup's output as a cast would: to nearest, and beyond the largest to infinity.
  template <class V>
  static JTBE_INLINE Uint<V> FromFloat(V x) {
    return x == x ? Even<V>(BitCast<Uint<V>>(x)) : Uint<V>{} + kNan;
  }
  template <class V>
  static JTBE_INLINE Uint<V> Encode(V x, const Fitted&, const Rounding& rounding, Uint<V> column) {
    const auto size = BitCast<Uint<V>>(Saturate(Abs(x), 0x1.FEp127f));
    const Uint<V> bits = size | (BitCast<Uint<V>>(x) & 0x80000000u);
    const Uint<V> code = rounding.stochastic ? rounding.AtRandom<16>(bits, column) : Even<V>(bits);
    return x == x ? code : Uint<V>{} + kNan;
  }

 private:
  static constexpr uint32_t kNan = 0x7FC0;

  // Drops the low half of a float32's bits, to nearest with ties to even.
  template <class V>
  static JTBE_INLINE Uint<V> Even(Uint<V> bits) {
    return (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
  }
};

struct Float16 : Unscaled<Format::kFloat16, 16> {
  template <class V>
  static JTBE_INLINE V ToFloat(Uint<V> code) {
    const auto finite = BitCast<Uint<V>>(DecodeSmall<V>(code, 5, 10, 15));
    return BitCast<V>((code & 0x7C00u) == 0x7C00u ? finite | 0x7F800000u : finite);
  }
  template <class V>
  static JTBE_INLINE V Decode(Uint<V> code, const Storage&) {
    return ToFloat<V>(code);
  }
  template <class V>
  static JTBE_INLINE Uint<V> Encode(V x, const Fitted&, const Rounding& rounding, Uint<V> column) {
    return x == x ? EncodeSmall<5, 10>(x, 65504.0f, rounding, column) : Uint<V>{} + 0x7E00u;
  }
  // Encodes a lookup's output as a cast would: to nearest, and beyond the largest to infinity.
  template <class V>
  static JTBE_INLINE Uint<V> FromFloat(V x) {
    const uint32_t no_seed[2] = {};
    const Uint<V> code = Encode(x, {}, {RowRandom(no_seed, 0), false}, Uint<V>{});
    // Infinity's code follows the largest, 65504, and takes all from halfway to 2^16.
    return Abs(x) >= 65520.0f ? code + 1u : code;
  }
};

// FP8 E4M3, with one scale per row. The scale is a power of two, so a bfloat16 holds it and a zero
// update leaves the row as it is. A row with a NaN gets a NaN for its scale, so no code is ever a
// NaN.
struct Float8 : Unscaled<Format::kFloat8E4m3fn, 8> {
  static constexpr bool kScaled = true;

  template <class V>
  static JTBE_INLINE V Decode(Uint<V> code, const Storage&) {
    return DecodeSmall<V>(code, 4, 3, 7);
  }
  static JTBE_INLINE Affine AffineOf(const Storage& storage, int64_t row) {
    const uint32_t code = reinterpret_cast<const uint16_t*>(storage.scales)[row];
    return {Bfloat16::Decode<float>(code, storage), 0.0f};
  }
  // Picks the least scale that brings the row within 448, which is 1.75 * 2^8.
  static JTBE_INLINE Fitted Fit(float low, float high) {
    if (low != low) return {{NAN, 0.0f}, 0.0f, 0.0f};
    const int32_t largest = BitCast<int32_t>(Max(fabsf(low), fabsf(high)));
    const int32_t exponent = Max(((largest + 0x1FFFFF) >> 23) - 127 - 8, -110);
    return {{PowerOfTwo(exponent), 0.0f}, 0.0f, PowerOfTwo(-exponent)};
  }
  static JTBE_INLINE void SetAffine(const Storage& storage, int64_t row, Affine affine) {
    reinterpret_cast<uint16_t*>(storage.scales)[row] = BitCast<uint32_t>(affine.scale) >> 16;
  }
  template <class V>
  static JTBE_INLINE Uint<V> Encode(V x, const Fitted& fitted, const Rounding& rounding,
                                    Uint<V> column) {
    return EncodeSmall<4, 3>(x * fitted.inverse, 448.0f, rounding, column);
  }
};

// Trainable int8: signed codes, with -128 and 127 at the row's least and greatest values.
struct Int8 : Unscaled<Format::kInt8, 8> {
  static constexpr bool kScaled = true;
  static constexpr bool kBiased = true;
  // Decoding rounds to float32, and encoding would take that error for a change. So a backend
  // leaves a row alone if it still holds its values, unless it is constant, which is exact.
  static constexpr bool kDrifts = true;

  template <class V>
  static JTBE_INLINE V Decode(Uint<V> code, const Storage&) {
    return Lanes<V>::ToFloat(BitCast<Int<V>>(code << 24) >> 24);
  }
  static JTBE_INLINE Affine AffineOf(const Storage& storage, int64_t row) {
    return reinterpret_cast<const Affine*>(storage.scales)[row];
  }
  static JTBE_INLINE Fitted Fit(float low, float high) {
    const float range = high - low;
    if (!(range > 0x1p-100f)) return {{0.0f, low}, low, 0.0f};
    const float scale = range / 255.0f;
    return {{scale, low + 128.0f * scale}, low, 255.0f / range};
  }
  static JTBE_INLINE void SetAffine(const Storage& storage, int64_t row, Affine affine) {
    reinterpret_cast<Affine*>(storage.scales)[row] = affine;
  }
  template <class V>
  static JTBE_INLINE Uint<V> Encode(V x, const Fitted& fitted, const Rounding& rounding,
                                    Uint<V> column) {
    const V steps = Saturate((x - fitted.origin) * fitted.inverse, 255.0f);
    if (!rounding.stochastic) return Nearest(steps) ^ 0x80u;
    const auto fixed = BitCast<Uint<V>>(Lanes<V>::Truncate(steps * 0x1p23f));
    return rounding.AtRandom<23>(fixed, column) ^ 0x80u;
  }
};

// FBGEMM's FP8, whose exponent the storage describes. It has no scale, infinity or NaN.
struct PackedFloat8 : Unscaled<Format::kPackedFp8, 8> {
  // Returns whether every code of such a format is a normal float32, or zero.
  static JTBE_INLINE bool Allows(int32_t exponent_bits, int32_t bias) {
    return exponent_bits >= 1 && exponent_bits <= 7 && bias >= 0 && bias <= 120;
  }
  template <class V>
  static JTBE_INLINE V Decode(Uint<V> code, const Storage& storage) {
    return DecodeSmall<V>(code, storage.exponent_bits, 7 - storage.exponent_bits,
                          storage.exponent_bias);
  }
};

// FBGEMM's packed integers: a float16 scale and bias, then unsigned codes from the low bits of each
// byte up.
template <Format kId, int kCodeBits>
struct PackedInt {
  static constexpr Format kFormat = kId;
  static constexpr int kBits = kCodeBits;
  static constexpr int kHeader = 4;
  static constexpr bool kScaled = true;
  static constexpr bool kBiased = true;

  template <class V>
  static JTBE_INLINE V Decode(Uint<V> code, const Storage&) {
    return Lanes<V>::ToFloat(BitCast<Int<V>>(code));
  }
  static JTBE_INLINE Affine AffineOf(const Storage& storage, int64_t row) {
    const uint32_t header = *reinterpret_cast<const uint32_t*>(storage.Row(row));
    return {Float16::ToFloat<float>(header & 0xFFFF), Float16::ToFloat<float>(header >> 16)};
  }
};

// Calls f(codec) if the format trains, and returns whether it does.
template <class F>
JTBE_INLINE bool VisitTrainable(Format format, F&& f) {
  switch (format) {
    case Format::kFloat32:
      f(Float32{});
      return true;
    case Format::kBfloat16:
      f(Bfloat16{});
      return true;
    case Format::kFloat16:
      f(Float16{});
      return true;
    case Format::kFloat8E4m3fn:
      f(Float8{});
      return true;
    case Format::kInt8:
      f(Int8{});
      return true;
    default:
      return false;
  }
}

// Calls f(codec) for any format, and returns false for an unknown one. It runs on the host only.
template <class F>
inline __attribute__((always_inline)) bool VisitFormat(Format format, F&& f) {
  switch (format) {
    case Format::kPackedFp8:
      f(PackedFloat8{});
      return true;
    case Format::kPackedInt8:
      f(PackedInt<Format::kPackedInt8, 8>{});
      return true;
    case Format::kPackedInt4:
      f(PackedInt<Format::kPackedInt4, 4>{});
      return true;
    case Format::kPackedInt2:
      f(PackedInt<Format::kPackedInt2, 2>{});
      return true;
    case Format::kFloat32:
      f(Float32{});
      return true;
    case Format::kBfloat16:
      f(Bfloat16{});
      return true;
    case Format::kFloat16:
      f(Float16{});
      return true;
    case Format::kFloat8E4m3fn:
      f(Float8{});
      return true;
    case Format::kInt8:
      f(Int8{});
      return true;
  }
  return false;
}

// Returns the size of a row, or zero if its codes do not fill whole bytes. Packed rows are padded
// to whole words.
inline int32_t RowBytes(Format format, int32_t dim) {
  int32_t bytes = 0;
  VisitFormat(format, [&]<class Codec>(Codec) {
    if (dim * Codec::kBits % 8 == 0) bytes = Codec::kHeader + dim * Codec::kBits / 8;
  });
  return IsPacked(format) ? CeilDiv(bytes, 4) * 4 : bytes;
}

}  // namespace jtbe
