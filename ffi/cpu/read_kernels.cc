// The kernels that only read tables, and the one that fills them. See kernels.h.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace jtbe::cpu::JTBE_ISA {
namespace {

// Returns how many ids ahead a lookup prefetches: up to 32 KiB of rows. Under skew most rows are
// cached already, so it takes this distance to keep enough of the others in flight.
JTBE_INLINE int32_t IdsAhead(int32_t row_bytes) { return Clamp(32768 / row_bytes, 4, 64); }

template <class Codec>
JTBE_INLINE void PrefetchScale(const Storage& table, int32_t id) {
  if constexpr (Codec::kScaled && Codec::kHeader == 0) {
    Fetch(table.scales + int64_t{id} * ScaleBytes(Codec::kFormat));
  }
}

// Writes the pooled rows of some bags. Without kWeighted, there are no per-id weights and no
// scales.
template <class Codec, class Shape, bool kWeighted>
void Pool(const Span& shared, Range bags) {
  const Span span = shared;  // A local copy stays in registers across the stores.
  const Storage& table = span.table;
  const int32_t ahead = IdsAhead(table.row_bytes), bags_ahead = IdsAhead(4 * span.dim) / 2;
  const int32_t last = span.live.end - 1;
  int32_t end = span.Start(bags.begin);
  for (int32_t p = end; p < Min(end + ahead, span.live.end); ++p) {
    if (span.Holds(span.ids[p])) Prefetch(table.Row(span.ids[p]), table.row_bytes);
  }
  for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
    const int32_t begin = end;
    end = span.Start(bag + 1);
    const float scale = BagScale(span, {begin, end});
    // In a wide output each bag lies on a page of its own, so no hardware prefetcher follows them.
    const float* later = span.Floats(bag + Min(bags_ahead, bags.end - 1 - bag));
    if (span.stride > span.dim) Prefetch(reinterpret_cast<const char*>(later), 4 * span.dim);
    Shape::ForBlocks(span.dim, [&]<class V, int N>(Block<V, N> block) JTBE_LAMBDA {
      float bias = 0.0f;
      for (int32_t p = begin; p < end; ++p) {
        const int32_t next = span.ids[Min(p + ahead, last)];
        if (span.Holds(next)) {
          block.template Prefetch<Codec::kBits, Codec::kHeader>(table.Row(next), table.row_bytes);
          PrefetchScale<Codec>(table, next);
        }
        const int32_t id = span.ids[p];
        if (!span.Holds(id)) continue;
        const char* row = table.Row(id);
        float weight = kWeighted && span.weights ? span.weights[p] : 1.0f;
        if constexpr (Codec::kScaled) {
          const Affine affine = AffineOf<Codec>(table, id);
          if (Codec::kBiased) bias += weight * affine.bias;
          weight *= affine.scale;
        }
        block.Add([&](int32_t column) JTBE_LAMBDA {
          const V x = Decode<Codec, V>(table, row, column);
          return kWeighted ? weight * x : x;
        });
      }
      if (Codec::kBiased) block.Add([&](int32_t) JTBE_LAMBDA { return V{} + bias; });
      block.Write(span.Floats(bag), scale);
    });
  }
}

void Lookup(const Span& span, Range bags) {
  VisitFormat(span.table.format, [&]<class Codec>(Codec) {
    VisitShape(span.dim, [&]<class Shape>(Shape) {
      if constexpr (Codec::kFormat == Format::kFloat32) {
        if (!span.weights) return Pool<Codec, Shape, false>(span, bags);
      }
      Pool<Codec, Shape, true>(span, bags);
    });
  });
}

// Writes the scaled dot product of each id's row with its bag's cotangent.
template <class Codec>
void Dots(const Span& span, Range bags, float limit, float piece_scale) {
  const Storage& table = span.table;
  const int32_t ahead = IdsAhead(table.row_bytes);
  for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
    const Range range = span.Bag(bag);
    const float scale = piece_scale * BagScale(span, range);
    const float* cotangent = span.Floats(bag);
    for (int32_t p = range.begin; p < range.end; ++p) {
      const int32_t next = span.ids[Min(p + ahead, span.live.end - 1)];
      if (span.Holds(next)) {
        Prefetch(table.Row(next), table.row_bytes);
        PrefetchScale<Codec>(table, next);
      }
      const int32_t id = span.ids[p];
      if (!span.Holds(id)) continue;
      const Affine affine = AffineOf<Codec>(table, id);
      const float dot = TileSum(span.dim, [&]<class V>(V, int32_t column) {
        return Apply<Codec>(affine, Decode<Codec, V>(table, table.Row(id), column)) *
               LoadClipped<V>(cotangent + column, limit);
      });
      span.weight_grads[p] = (span.weights ? scale * span.weights[p] : scale) * dot;
    }
  }
}

void WeightGrad(const Span& span, Range bags, float limit, float scale) {
  VisitFormat(span.table.format,
              [&]<class Codec>(Codec) { Dots<Codec>(span, bags, limit, scale); });
}

// Calls f(codec, a bag's data, its offset among packed float32 rows) for each of these bags.
template <class F>
JTBE_INLINE void ForBagData(const Span& span, Range bags, F f) {
  const auto each = [&](auto codec) JTBE_LAMBDA {
    constexpr int32_t kBagsAhead = 16, kMostBytesAhead = 1024;
    const int32_t bytes = Min(span.dim * span.element_bytes, kMostBytesAhead);
    for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
      // In a wide output each bag lies on a page of its own, so no hardware prefetcher follows
      // them.
      if (span.stride > span.dim) Prefetch(span.Data(Min(bag + kBagsAhead, span.bags - 1)), bytes);
      f(codec, span.Data(bag), int64_t{bag - bags.begin} * span.dim);
    }
  };
  if (span.data_format == Format::kBfloat16) return each(Bfloat16{});
  if (span.data_format == Format::kFloat16) return each(Float16{});
  each(Float32{});
}

__attribute__((flatten)) void StoreBags(const Span& shared, Range bags, const float* floats) {
  const Span span = shared;
  ForBagData(span, bags, [&]<class Codec>(Codec, char* data, int64_t first) {
    Tile(span.dim, [&]<class V>(V, int32_t column) {
      StoreOutput<Codec>(data, column, Load<V>(floats + first + column));
    });
  });
}

__attribute__((flatten)) void LoadBags(const Span& shared, Range bags, float* floats) {
  const Span span = shared;
  ForBagData(span, bags, [&]<class Codec>(Codec, const char* data, int64_t first) {
    Tile(span.dim, [&]<class V>(V, int32_t column) {
      Store(floats + first + column, Decode<Codec, V>({}, data, column));
    });
  });
}

void FillRows(const Fill* fills, int32_t num_fills, const FillTarget& target, Range rows) {
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    FillRow(FindFill(fills, num_fills, row), row, target.dim, 0, 1,
            target.data + int64_t{row} * target.dim);
  }
}

}  // namespace

const ReadKernels kRead = {Lookup, WeightGrad, StoreBags, LoadBags, FillRows};

}  // namespace jtbe::cpu::JTBE_ISA
