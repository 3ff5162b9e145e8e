// Stores vectors to a lookup's output and loads them from a cotangent, in float32, bfloat16 or
// float16.
#pragma once

#include "cuda/device.cuh"

namespace jtbe::cuda {

// Returns whether a thread can move W columns of any bag at once. In a Batch of mixed dims, a
// feature's columns can start anywhere.
template <int W>
JTBE_DEVICE bool HasAlignedData(const Span& span) {
  const uint32_t low_bits = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(span.data)) |
                            static_cast<uint32_t>(span.stride) * span.element_bytes;
  return (low_bits & (Min(W * span.element_bytes, 16) - 1)) == 0;
}

// W elements of kElementBytes, as they lie in memory. Loads are decoded only once several of them
// are in flight.
template <int W, int kElementBytes>
struct Elements {
  static constexpr int kBytes = W * kElementBytes;

  uint32_t word[CeilDiv(kBytes, 4)];

  template <bool kAligned>
  static JTBE_DEVICE Elements Load(const char* row, int32_t column) {
    constexpr int kAccess = kAligned ? Min(kBytes, 16) : kElementBytes;
    Elements elements{};
#pragma unroll
    for (int i = 0; i < kBytes; i += kAccess) {
      const char* from = row + column * kElementBytes + i;
      if constexpr (kAccess < 4) {
        uint32_t half;
        LoadWords<kAccess>(from, &half);
        elements.word[i / 4] |= half << i % 4 * 8;
      } else {
        LoadWords<kAccess>(from, elements.word + i / 4);
      }
    }
    return elements;
  }

  template <bool kAligned>
  JTBE_DEVICE void Store(char* row, int32_t column) const {
    constexpr int kAccess = kAligned ? Min(kBytes, 16) : kElementBytes;
#pragma unroll
    for (int i = 0; i < kBytes; i += kAccess) {
      const uint32_t half = word[i / 4] >> i % 4 * 8;
      StoreWords<kAccess>(row + column * kElementBytes + i, kAccess < 4 ? &half : word + i / 4);
    }
  }

  JTBE_DEVICE Vec<W> Decode(Format format) const {
    if constexpr (kElementBytes == 4) {
      return Vec<W>::Of([&](int i) { return BitCast<float>(word[i]); });
    } else {
      return Vec<W>::Of([&](int i) {
        const uint32_t code = word[i / 2] >> i % 2 * 16 & 0xFFFF;
        return format == Format::kFloat16 ? HalfToFloat(code) : Bfloat16::Decode<float>(code, {});
      });
    }
  }

  static JTBE_DEVICE Elements Encode(Vec<W> v, Format format) {
    Elements elements{};
#pragma unroll
    for (int i = 0; i < W; ++i) {
      if constexpr (kElementBytes == 4) {
        elements.word[i] = BitCast<uint32_t>(v.x[i]);
      } else {
        const uint32_t code =
            format == Format::kFloat16 ? FloatToHalf(v.x[i]) : Bfloat16::FromFloat(v.x[i]);
        elements.word[i / 2] |= code << i % 2 * 16;
      }
    }
    return elements;
  }
};

// Calls f(Elements{}, std::bool_constant<aligned>{}) with the type for this data. The choice is
// made once around all of f's accesses, which can then be in flight together.
template <int W, class F>
JTBE_DEVICE auto VisitData(Format format, bool aligned, F f) {
  if constexpr (W > 1) {
    if (!aligned) {
      return format == Format::kFloat32 ? f(Elements<W, 4>{}, std::false_type{})
                                        : f(Elements<W, 2>{}, std::false_type{});
    }
  }
  return format == Format::kFloat32 ? f(Elements<W, 4>{}, std::true_type{})
                                    : f(Elements<W, 2>{}, std::true_type{});
}

template <int W>
JTBE_DEVICE void StoreOutput(const Span& span, int32_t bag, int32_t column, Vec<W> v) {
  VisitData<W>(
      span.data_format, HasAlignedData<W>(span),
      [&]<class E, class Aligned>(E, Aligned) JTBE_LAMBDA {
        E::Encode(v, span.data_format).template Store<Aligned::value>(span.Data(bag), column);
      });
}

template <int W>
JTBE_DEVICE Vec<W> LoadCotangent(const Span& span, int32_t bag, int32_t column) {
  return VisitData<W>(
      span.data_format, HasAlignedData<W>(span),
      [&]<class E, class Aligned>(E, Aligned) JTBE_LAMBDA {
        return E::template Load<Aligned::value>(span.Data(bag), column).Decode(span.data_format);
      });
}

}  // namespace jtbe::cuda
