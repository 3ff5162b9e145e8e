// Decodes and checks the calls that take plain arrays and no ids. For the host only.
//
//   fill   fills, [values]                                -> array
//   move   target rows, source rows, (target, source)...  -> targets
#pragma once

#include <span>
#include <vector>

#include "common/buffers.h"
#include "common/fill.h"
#include "common/move.h"

namespace jtbe {

// A call of the fill handler. With no fills, the result may be any array. It becomes a copy of
// the values, which are one element or the whole array. With none, it becomes zeros.
struct FillCall {
  explicit FillCall(Buffers buffers) {
    fills = buffers.Rows<Fill>(ffi::U32, "fills must be uint32 rows", num_fills);
    if (num_fills == 0 && buffers.HasArgs()) {
      const ffi::AnyBuffer given = buffers.AnyArg();
      values = {Data<char>(given), given.size_bytes()};
    }
    const ffi::AnyBuffer array = buffers.AnyResult();
    buffers.Finish();
    data = Data<char>(array);
    bytes = static_cast<int64_t>(array.size_bytes());
    if (num_fills == 0) {
      const int64_t size = std::ssize(values);
      Require(size == bytes || ((size == 1 || size == 2 || size == 4) && bytes % size == 0),
              "a fill's values must be one element or the whole array");
      return;
    }
    const auto shape = array.dimensions();
    Require(array.element_type() == ffi::F32 && shape.size() == 2 && shape[0] <= INT32_MAX &&
                shape[1] >= 1 && shape[1] <= kMaxDim,
            "a fill's result must be float32 [rows, dim]");
    target = {Data<float>(array), static_cast<int32_t>(shape[0]), static_cast<int32_t>(shape[1])};
  }

  const Fill* fills;
  int32_t num_fills = 0;
  std::span<const char> values{"", 1};  // The default is one byte of zero.
  char* data;
  int64_t bytes;
  FillTarget target{};
};

// Returns one Move for each pair of arrays. The handler exists because XLA, to set a few rows,
// would convert a whole low-precision array to float32, or fetch a whole array from host memory.
inline std::vector<Move> ReadMoves(ffi::RemainingArgs args, ffi::RemainingRets results) {
  Buffers buffers(args, results);
  const ffi::AnyBuffer to = buffers.Arg(ffi::S32, "rows must be int32");
  const ffi::AnyBuffer from = buffers.Arg(ffi::S32, "rows must be int32");
  Require(Size(to) == Size(from), "each target row needs a source row");
  const auto height = [](const ffi::AnyBuffer& array) {
    Require(array.dimensions().size() > 0 && Size(array) > 0, "an array has no rows");
    return array.dimensions()[0];
  };
  std::vector<Move> moves;
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer target = buffers.AnyResult();
    const ffi::AnyBuffer old = buffers.Arg(target.element_type(), "an array changes its type");
    const ffi::AnyBuffer source = buffers.Arg(target.element_type(), "rows have the wrong type");
    Require(old.untyped_data() == target.untyped_data(), "a move's results must alias its targets");
    const int64_t row_bytes = target.size_bytes() / height(target);
    Require(static_cast<int64_t>(source.size_bytes()) == height(source) * row_bytes,
            "rows do not fit their array");
    moves.push_back({.target_rows = Data<int32_t>(to),
                     .source_rows = Data<int32_t>(from),
                     .target = Data<char>(target),
                     .source = Data<char>(source),
                     .count = Size(to),
                     .target_height = height(target),
                     .source_height = height(source),
                     .row_bytes = row_bytes});
    Require(height(target) == moves[0].target_height && height(source) == moves[0].source_height,
            "the arrays on each side of a move must have the same number of rows");
  }
  buffers.Finish();
  return moves;
}

}  // namespace jtbe
