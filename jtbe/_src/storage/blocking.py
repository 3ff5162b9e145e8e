"""Cuts a table into blocks of rows, so that nothing as large as the table is needed beside it."""

from collections.abc import Iterator

import numpy as np

from jtbe._src.layout.structure import Stack

BLOCK_ELEMENTS = 1 << 22
# A short block is padded to a full one's size divided by one of these. Few sizes mean few programs.
SIZE_DIVISORS = 256, 16, 1


def blocks(rows: int, dim: int, elements: int = BLOCK_ELEMENTS) -> Iterator[slice]:
    """Yields consecutive blocks of about so many elements, which together cover `rows`."""
    size = max(1, elements // dim)
    for start in range(0, rows, size):
        yield slice(start, min(start + size, rows))


def padded_size(stack: Stack, rows: int, elements: int = BLOCK_ELEMENTS) -> int:
    """Rounds a block's row count up to one of three, so that a stack's tables share programs."""
    sizes = [max(1, elements // divisor // stack.dim) for divisor in SIZE_DIVISORS]
    smallest_fit = min((size for size in sizes if size >= rows), default=rows)
    return min(smallest_fit, max(rows, stack.most_rows))


def padded(stack: Stack, ids: np.ndarray) -> np.ndarray:
    """Returns up to a block of ids, followed by -1 up to their `padded_size`."""
    return np.pad(ids, (0, padded_size(stack, len(ids)) - len(ids)), constant_values=-1)


def ids_of(block: slice) -> np.ndarray:
    """Returns a block's ids, as int32."""
    return np.arange(block.start, block.stop, dtype=np.int32)


def padded_ids(stack: Stack, block: slice) -> np.ndarray:
    """Returns a block's ids, `padded`."""
    return padded(stack, ids_of(block))
