"""What the `copy_blocks` kernel is asked. ffi/common/blocks.h has the C++ side.

The kernel fills some flat arrays, its targets, with blocks of rows from others, its sources. Its
buffers are the sources and then the targets.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.types import Array


class Window(NamedTuple):
    """Rows within a buffer. Row `i` starts at element `base + i * stride`."""

    buffer: int
    base: int
    stride: int


class Block(NamedTuple):
    """Asks for `target = scales * clip(sum(terms))`, on `[rows, columns]`.

    Attributes:
      terms: with none, the target becomes zeros.
      scales: one float32 for each row, or None.
      limit: the index of the limit to clip at among the call's `limits`, or None. A limit of zero
        clips nothing.
    """

    target: Window
    rows: int
    columns: int
    terms: tuple[Window, ...] = ()
    scales: Window | None = None
    limit: int | None = None


# Buffers `b` and `b + 1` change places where `swaps[b]` is 1. So two devices can run one program,
# though each keeps its own part of a message in the first buffer and the other's in the second.
Swaps = Mapping[int, jax.Array]


def block_operand(blocks: tuple[Block, ...], limits: Array) -> Array:
    """Returns the `blocks` operand, uint32 `[blocks, words]`."""
    windows = [1 + (block.scales is not None) + len(block.terms) for block in blocks]
    rows = abi.BLOCK_COPY.pack(
        len(blocks),
        first_window=np.cumsum([0, *windows[:-1]]),
        is_scaled=[block.scales is not None for block in blocks],
        terms=[len(block.terms) for block in blocks],
        rows=[block.rows for block in blocks],
        columns=[block.columns for block in blocks],
        limit=0,
    )
    if all(block.limit is None for block in blocks):
        return rows
    chosen = np.array([len(limits) if block.limit is None else block.limit for block in blocks])
    return abi.BLOCK_COPY.with_traced(rows, limit=jnp.pad(limits, (0, 1))[chosen, None])


def window_operand(blocks: tuple[Block, ...], swaps: Swaps) -> Array:
    """Returns the `windows` operand, uint32 `[windows, words]`."""
    windows = [
        window
        for block in blocks
        for window in (block.target, block.scales, *block.terms)
        if window is not None
    ]
    buffers, bases, strides = np.array(windows, np.int64).T
    rows = abi.WINDOW.pack(
        len(windows),
        buffer=buffers,
        stride=strides,
        base_low=bases & 0xFFFFFFFF,
        base_high=bases >> 32,
    )
    if not swaps:
        return rows
    swapped: Array = buffers.astype(np.int32)
    for first, is_swapped in swaps.items():
        direction = (buffers == first).astype(np.int32) - (buffers == first + 1)
        swapped = swapped + is_swapped * direction
    return abi.WINDOW.with_traced(rows, buffer=swapped[:, None])
