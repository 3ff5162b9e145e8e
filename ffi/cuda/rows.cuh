// Loads and stores vectors in rows of any format.
#pragma once

#include "cuda/device.cuh"

namespace jtbe::cuda {

// The codes of W columns, as they were loaded. They take few registers while they are in flight.
template <class Codec, int W>
struct Codes {
  static constexpr int kBits = Codec::kBits;
  static constexpr int kBytes = CeilDiv(W * kBits, 8);
  // The bytes of one load. Packed rows are aligned only to a word.
  static constexpr int kAccess = Codec::kFormat >= Format::kPackedFp8 ? Min(kBytes, 4) : kBytes;

  uint32_t word[CeilDiv(kBytes, 4)];

  static JTBE_DEVICE char* Address(const Storage& storage, int64_t row, int32_t column) {
    return storage.Row(row) + Codec::kHeader + column * kBits / 8;
  }

  // Loads the codes, or zeros if they are not `wanted`. That selects the address and not the value:
  // the assembler waits for each conditional load before it starts the next, but issues plain ones
  // together.
  static JTBE_DEVICE Codes Load(const Storage& storage, int64_t row, int32_t column,
                                bool wanted = true) {
    const char* from = wanted ? Address(storage, row, column) : kZeros;
    Codes codes;
#pragma unroll
    for (int i = 0; i < kBytes; i += kAccess) LoadWords<kAccess>(from + i, codes.word + i / 4);
    if constexpr (W * kBits < 8) codes.word[0] >>= column * kBits % 8;
    return codes;
  }

  // Returns the codes as floats, to which the row's Affine is yet to be applied.
  JTBE_DEVICE Vec<W> Decode(const Storage& storage) const {
    return Vec<W>::Of([&](int i) {
      const uint32_t code = word[i * kBits / 32] >> i * kBits % 32 & ~0u >> (32 - kBits);
      if constexpr (Codec::kFormat == Format::kFloat16) return HalfToFloat(code);
      if constexpr (Codec::kFormat == Format::kFloat8E4m3fn) {
        // The shifted code is a float16 whose exponent is 8 too small.
        return HalfToFloat((code + (code & 0x80)) << 7) * 256.0f;
      }
      return Codec::template Decode<float>(code, storage);
    });
  }

  // Encodes and stores a vector. Its random numbers are those of first_column + column on.
  static JTBE_DEVICE void Store(const Storage& storage, int64_t row, int32_t column, Vec<W> v,
                                const Fitted& fitted, const Rounding& rounding,
                                int32_t first_column) {
    Codes codes{};
#pragma unroll
    for (int i = 0; i < W; ++i) {
      const uint32_t code = Codec::Encode(v.x[i], fitted, rounding, first_column + column + i);
      codes.word[i * kBits / 32] |= code << i * kBits % 32;
    }
    StoreWords<kBytes>(Address(storage, row, column), codes.word);
  }
};

// Returns a row's Affine. If the format has one and it is not `wanted`, the result is zeros.
template <class Codec>
JTBE_DEVICE Affine AffineOrZero(Storage storage, int64_t row, bool wanted) {
  if (!Codec::kScaled) return {1.0f, 0.0f};
  char* zeros = const_cast<char*>(kZeros);
  storage = storage.From(row);
  storage.data = Global(wanted ? storage.data : zeros);
  if (Codec::kHeader == 0) storage.scales = Global(wanted ? storage.scales : zeros);
  return Codec::AffineOf(storage, 0);
}

}  // namespace jtbe::cuda
