// The work of the copy_blocks handler, which packs vectors into messages and unpacks them again.
// jtbe/_src/kernels/blocks.py describes it. Nothing in a descriptor is trusted.
#pragma once

#include "common/operands.h"

namespace jtbe {

// One row of the `windows` operand. Row i of a block starts at element base + i * stride of a
// buffer.
struct Window {
  int32_t buffer;
  int32_t stride;
  uint32_t base_low;
  uint32_t base_high;

  JTBE_FIELDS(buffer, stride, base_low, base_high)
};

// One row of the `blocks` operand: target = scale * clip(sum of terms). Its windows follow each
// other: the target, the scales if it has any, and then the terms.
struct BlockCopy {
  int32_t first_window;
  int32_t is_scaled;
  int32_t terms;  // With none, the target becomes zeros.
  int32_t rows;
  int32_t columns;
  float limit;  // On the size of each element, if it is positive.

  JTBE_FIELDS(first_window, is_scaled, terms, rows, columns, limit)
};

// An operand or a result of the call.
struct FloatBuffer {
  char* data;
  int64_t size;  // In elements.
  Format format;
  int32_t is_target;
};

// A window as pointers.
struct Rows {
  char* data;
  int64_t stride_bytes;
  Format format;

  JTBE_INLINE char* Row(int32_t row) const { return data + row * stride_bytes; }
};

struct BlockCopies {
  const BlockCopy* blocks;
  const Window* windows;
  const FloatBuffer* buffers;
  int32_t num_blocks;
  int32_t num_windows;
  int32_t num_buffers;

  JTBE_INLINE Rows Target(const BlockCopy& block) const { return At(block.first_window); }
  JTBE_INLINE Rows Scales(const BlockCopy& block) const { return At(block.first_window + 1); }
  JTBE_INLINE Rows Term(const BlockCopy& block, int32_t term) const {
    return At(block.first_window + 1 + block.is_scaled + term);
  }

  // Returns whether all of a block's windows lie within buffers of the right kinds.
  JTBE_INLINE bool IsValid(const BlockCopy& block) const {
    if (!Within(block.is_scaled, 1, 2) || block.terms < 0 || block.rows < 1 ||
        !Within(block.columns, 1, kMaxDim + 1) ||
        !Within(block.first_window, int64_t{1} + block.is_scaled + block.terms, num_windows) ||
        !Fits(block.first_window, block.rows, block.columns, /*is_target=*/true)) {
      return false;
    }
    if (block.is_scaled && (!Fits(block.first_window + 1, block.rows, 1, /*is_target=*/false) ||
                            Scales(block).format != Format::kFloat32)) {
      return false;
    }
    for (int32_t i = 0; i < block.terms; ++i) {
      const int32_t window = block.first_window + 1 + block.is_scaled + i;
      if (!Fits(window, block.rows, block.columns, /*is_target=*/false)) return false;
    }
    return true;
  }

 private:
  static JTBE_INLINE int64_t Base(const Window& window) {
    return int64_t{window.base_high} << 32 | window.base_low;
  }
  JTBE_INLINE Rows At(int32_t index) const {
    const Window window = windows[index];
    const FloatBuffer buffer = buffers[window.buffer];
    const int64_t bytes = ElementBytes(buffer.format);
    return {buffer.data + Base(window) * bytes, window.stride * bytes, buffer.format};
  }
  JTBE_INLINE bool Fits(int32_t index, int32_t rows, int32_t columns, bool is_target) const {
    const Window window = windows[index];
    // The limit on the base keeps the sum below from overflowing.
    if (!Within(window.buffer, 1, num_buffers) || window.stride < columns ||
        window.base_high >> 28 != 0) {
      return false;
    }
    const FloatBuffer buffer = buffers[window.buffer];
    return (buffer.is_target != 0) == is_target &&
           Within(Base(window), int64_t{rows - 1} * window.stride + columns, buffer.size);
  }
};

}  // namespace jtbe
