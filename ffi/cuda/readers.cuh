// What the kernels that read tables share.
#pragma once

#include "cuda/rows.cuh"

namespace jtbe::cuda {

// A Reader as a type, for which a kernel is compiled.
template <class RowCodec, bool kIsPlain>
struct ReaderOf {
  using Codec = RowCodec;
  static constexpr bool kPlain = kIsPlain;
};

// Calls f(ReaderOf{}), on the host.
template <class F>
void VisitReader(Reader reader, F f) {
  if (reader.plain) return f(ReaderOf<Float32, true>{});
  VisitFormat(reader.format, [&]<class Codec>(Codec) { f(ReaderOf<Codec, false>{}); });
}

// Calls f(span, its index, tile within it) for this block's tiles of the spans that it can read.
// The span stays in memory, so that its fields take registers only while they are in use.
template <class R, class F>
JTBE_DEVICE void ForSpanTiles(const Work& work, F f) {
  ForTiles(work, [&](int32_t index, int32_t tile) {
    const Span& span = work.spans[index];
    const Reader reader(span.table.format, span.remap || span.prev_iter || span.tags);
    if (reader == Reader(R::Codec::kFormat, !R::kPlain)) f(span, index, tile);
  });
}

// Returns a copy of the span for the loop over ids, with what this kernel knows of it as constants.
template <class R>
JTBE_DEVICE Span Specialized(Span span) {
  span.table.format = R::Codec::kFormat;
  if (R::kPlain) {
    span.remap = nullptr;
    span.prev_iter = nullptr;
  }
  if (R::kPlain || IsPacked(R::Codec::kFormat)) span.tags = nullptr;
  return span;
}

// Returns the place of an id's row, as Span::At takes it. It is negative if the id reads zeros.
JTBE_DEVICE int32_t StoredRow(const Span& span, int32_t id) {
  if (span.remap) return span.Remapped(id);
  return span.Holds(id) ? span.PlaceOf(id) : kPadding;
}

// Returns the global decay that the row at a place has missed, or 1.
JTBE_DEVICE float DecayOf(const Work& work, const Span& span, int32_t row) {
  if (!span.prev_iter || row < 0) return 1.0f;
  return MissedDecay(work.hyper[span.table_index], __ldg(span.PrevIter(row)));
}

}  // namespace jtbe::cuda
