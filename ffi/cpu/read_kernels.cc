// The kernels that only read tables, and the one that fills them. See kernels.h.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace jtbe::cpu::JTBE_ISA {
namespace {

// Returns how many ids ahead a lookup prefetches. Under skew most rows are cached already, so it
// takes this distance to keep enough of the others in flight. A Zen 4, with AVX-512, does best with
// 32 KiB of rows, and a Zen 3 with 8.
JTBE_INLINE constexpr int32_t IdsAhead(int32_t row_bytes) {
  return Clamp((kLanes<Vec> == 16 ? 32768 : 8192) / row_bytes, 4, 64);
}

// Returns the storage whose first row is the one that an id reads. Only with kMayBeCached can that
// be a cache's line.
template <class Codec, bool kMayBeCached>
JTBE_INLINE Storage StoredRow(const Span& span, int32_t id) {
  const bool is_line =
      kMayBeCached && Codec::kFormat < Format::kPackedFp8 && id >= span.stored_rows;
  const int64_t index = is_line ? id - span.stored_rows : id;
  Storage row = span.table;
  row.data = (is_line ? span.line_data : row.data) + index * row.row_bytes;
  if constexpr (Codec::kScaled && Codec::kHeader == 0) {
    row.scales = (is_line ? span.line_scales : row.scales) + index * ScaleBytes(Codec::kFormat);
  }
  return row;
}

template <class Codec>
JTBE_INLINE void PrefetchScale(const Storage& row) {
  if constexpr (Codec::kScaled && Codec::kHeader == 0) Fetch(row.scales);
}

// Writes the pooled rows of some bags. Without kGeneral, there are no per-id weights, no scales and
// no cache.
template <class Codec, class Shape, bool kGeneral>
void Pool(const Span& shared, Range bags) {
  const Span span = shared;  // A local copy stays in registers across the stores.
  const Storage& table = span.table;
  const int32_t ahead = IdsAhead(table.row_bytes), bags_ahead = IdsAhead(4 * span.dim) / 2;
  const int32_t last = span.live.end - 1;
  const auto stored = [&](int32_t id) JTBE_LAMBDA { return StoredRow<Codec, kGeneral>(span, id); };
  int32_t end = span.Start(bags.begin);
  for (int32_t p = end; p < Min(end + ahead, span.live.end); ++p) {
    if (span.Holds(span.ids[p])) Prefetch(stored(span.ids[p]).data, table.row_bytes);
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
          block.template Prefetch<Codec::kBits, Codec::kHeader>(stored(next).data, table.row_bytes);
          PrefetchScale<Codec>(stored(next));
        }
        const int32_t id = span.ids[p];
        if (!span.Holds(id)) continue;
        const Storage row = stored(id);
        float weight = kGeneral && span.weights ? span.weights[p] : 1.0f;
        if constexpr (Codec::kScaled) {
          const Affine affine = AffineOf<Codec>(row, 0);
          if (Codec::kBiased) bias += weight * affine.bias;
          weight *= affine.scale;
        }
        block.Add([&](int32_t column) JTBE_LAMBDA {
          const V x = Decode<Codec, V>(table, row.data, column);
          return kGeneral ? weight * x : x;
        });
      }
      if (Codec::kBiased) block.Add([&](int32_t) JTBE_LAMBDA { return V{} + bias; });
      block.Write(span.Floats(bag), scale);
    });
  }
}

// Does what Pool does for unweighted float32 rows of a common dim, in one pass over each bag. With
// constant offsets an id takes so few instructions that many more loads are in flight.
template <int kDim>
__attribute__((noinline)) void PoolCommonDim(const Span& shared, Range bags, bool is_large) {
  constexpr int32_t kBytes = 4 * kDim, kAhead = IdsAhead(kBytes), kVectors = kDim / kLanes<Vec>;
  const Span span = shared;
  const bool streams = is_large && CanStream(span.Floats(0), span.stride);
  const auto row_of = [&](int32_t id)
                          JTBE_LAMBDA { return span.table.data + int64_t{id} * kBytes; };
  const auto fetch = [&](int32_t p) JTBE_LAMBDA {
    if (span.Holds(span.ids[p])) Prefetch(row_of(span.ids[p]), kBytes);
  };
  int32_t end = span.Start(bags.begin);
  for (int32_t p = end; p < Min(end + kAhead, span.live.end); ++p) fetch(p);
  for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
    const int32_t begin = end;
    end = span.Start(bag + 1);
    const float scale = BagScale(span, {begin, end});
    const float* later = span.Floats(bag + Min(kAhead / 2, bags.end - 1 - bag));
    if (span.stride > kDim && !streams) Prefetch(reinterpret_cast<const char*>(later), kBytes);
    Vec sums[kVectors] = {};
    for (int32_t p = begin; p < end; ++p) {
      fetch(Min(p + kAhead, span.live.end - 1));
      if (!span.Holds(span.ids[p])) continue;
      const auto* row = reinterpret_cast<const float*>(row_of(span.ids[p]));
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) sums[i] += Load<Vec>(row + i * kLanes<Vec>);
    }
    float* output = span.Floats(bag);
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) Stream(output + i * kLanes<Vec>, scale * sums[i], streams);
  }
  if (streams) FinishStreams();
}

void Lookup(const Span& span, Range bags, bool is_large) {
  const bool is_plain = span.table.format == Format::kFloat32 && !span.weights && !span.tags;
  bool is_done = false;
  VisitCommonDim(span.dim, [&]<int kDim>(Dim<kDim>) {
    // The sums must fit the registers.
    if constexpr (kDim > 0 && kDim <= 16 * kLanes<Vec>) {
      is_done = is_plain;
      if (is_done) PoolCommonDim<kDim>(span, bags, is_large);
    }
  });
  if (is_done) return;
  VisitFormat(span.table.format, [&]<class Codec>(Codec) {
    VisitShape(span.dim, [&]<class Shape>(Shape) {
      if constexpr (Codec::kFormat == Format::kFloat32) {
        if (is_plain) return Pool<Codec, Shape, false>(span, bags);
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
        const Storage later = StoredRow<Codec, true>(span, next);
        Prefetch(later.data, table.row_bytes);
        PrefetchScale<Codec>(later);
      }
      const int32_t id = span.ids[p];
      if (!span.Holds(id)) continue;
      const Storage row = StoredRow<Codec, true>(span, id);
      const Affine affine = AffineOf<Codec>(row, 0);
      const float dot = TileSum(span.dim, [&]<class V>(V, int32_t column) {
        return Apply<Codec>(affine, Decode<Codec, V>(table, row.data, column)) *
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

// Calls f(codec) with the codec of an output, a cotangent or a message.
template <class F>
JTBE_INLINE void VisitFloats(Format format, F f) {
  if (format == Format::kBfloat16) return f(Bfloat16{});
  if (format == Format::kFloat16) return f(Float16{});
  f(Float32{});
}

// Calls f(codec, a bag's data, its offset among packed float32 rows) for each of these bags.
template <class F>
JTBE_INLINE void ForBagData(const Span& span, Range bags, F f) {
  VisitFloats(span.data_format, [&](auto codec) JTBE_LAMBDA {
    constexpr int32_t kBagsAhead = 16;
    const int32_t bytes = Min(span.dim * span.element_bytes, kMostBytesAhead);
    for (int32_t bag = bags.begin; bag < bags.end; ++bag) {
      // In a wide output each bag lies on a page of its own, so no hardware prefetcher follows
      // them.
      if (span.stride > span.dim) Prefetch(span.Data(Min(bag + kBagsAhead, span.bags - 1)), bytes);
      f(codec, span.Data(bag), int64_t{bag - bags.begin} * span.dim);
    }
  });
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

// Starts to load a later row of a window whose rows lie apart, where no hardware prefetcher
// follows.
JTBE_INLINE void PrefetchLaterRow(const Rows& window, int32_t row, Range rows, int32_t columns) {
  constexpr int32_t kRowsAhead = 8;
  const int32_t bytes = columns * ElementBytes(window.format);
  if (window.stride_bytes == bytes) return;
  Prefetch(window.Row(row + Min(kRowsAhead, rows.end - 1 - row)), Min(bytes, kMostBytesAhead));
}

__attribute__((flatten)) void CopyBlock(const BlockCopies& work, const BlockCopy& shared,
                                        Range rows, float* sums) {
  const BlockCopy block = shared;
  const Rows target = work.Target(block);
  if (block.terms == 0) __builtin_memset(sums, 0, block.columns * sizeof(float));
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    const float* values = sums;
    for (int32_t i = 0; i < block.terms; ++i) {
      const Rows term = work.Term(block, i);
      PrefetchLaterRow(term, row, rows, block.columns);
      if (i == 0 && term.format == Format::kFloat32) {
        values = reinterpret_cast<const float*>(term.Row(row));
        continue;
      }
      VisitFloats(term.format, [&]<class Codec>(Codec) {
        Tile(block.columns, [&]<class V>(V, int32_t column) {
          const V x = Decode<Codec, V>({}, term.Row(row), column);
          Store(sums + column, i == 0 ? x : Load<V>(values + column) + x);
        });
      });
      values = sums;
    }
    const float scale =
        block.is_scaled ? *reinterpret_cast<const float*>(work.Scales(block).Row(row)) : 1.0f;
    PrefetchLaterRow(target, row, rows, block.columns);
    VisitFloats(target.format, [&]<class Codec>(Codec) {
      Tile(block.columns, [&]<class V>(V, int32_t column) {
        const V x = scale * LoadClipped<V>(values + column, block.limit);
        StoreOutput<Codec>(target.Row(row), column, x);
      });
    });
  }
}

void FillRows(const Fill* fills, int32_t num_fills, const FillTarget& target, Range rows) {
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    FillRow(FindFill(fills, num_fills, row), row, target.dim, 0, 1,
            target.data + int64_t{row} * target.dim);
  }
}

}  // namespace

const ReadKernels kRead = {Lookup, WeightGrad, StoreBags, LoadBags, FillRows, CopyBlock};

}  // namespace jtbe::cpu::JTBE_ISA
