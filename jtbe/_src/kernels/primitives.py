"""One JAX primitive for each operation on one device's arrays.

Each function's body gives only the shapes of the results. A `Backend` computes them. `hyper` is
from `hyperparams`, with one row per table of the layout.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import MAX_IDS, IdBatch
from jtbe._src.kernels.kernel_primitive import UnderVmap, kernel, result
from jtbe._src.layout.structure import Layout


def _check_size(id_batches: Sequence[IdBatch]) -> None:
    ids = sum(id_batch.ids.size for id_batch in id_batches)
    bags = sum(id_batch.offsets.size for id_batch in id_batches if id_batch.offsets is not None)
    # Sizes are symbolic in some exports.
    if isinstance(ids + bags, int) and max(ids, bags) > MAX_IDS:
        raise ValueError(
            f"one call takes at most {MAX_IDS:,} ids and as many bags, not {max(ids, bags):,}. "
            "Use a smaller batch."
        )


def _bounds_errors(layout: Layout) -> jax.Array:
    return result([len(layout.tables), len(bounds_check.KINDS)], jnp.int32)


@kernel(UnderVmap.ADDS_SHARD_AXIS)
def lookup(
    layout: Layout, stacks: Stacks, hyper: Array, id_batches: Sequence[IdBatch]
) -> tuple[Token, tuple[jax.Array, ...]]:
    """Returns a token for the update to wait on, and each id batch's output."""
    _check_size(id_batches)
    shapes = [id_batch.output_shape(layout) for id_batch in id_batches]
    return result([1]), tuple(result(shape, layout.lookup_dtype) for shape in shapes)


@kernel(UnderVmap.ADDS_SHARD_AXIS)
def weight_grad(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
) -> tuple[Token, tuple[jax.Array, ...]]:
    """Returns a token, and the gradient of each id batch's per-id weights, in its ids' shape."""
    return result([1]), tuple(result(id_batch.ids.shape) for id_batch in id_batches)


@kernel(UnderVmap.RAISES)
def update(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
) -> tuple[jax.Array, Stacks]:
    """Takes an optimizer step in place, after `token`. An id batch with no cotangent is checked.

    Returns:
      What `check_bounds` does, and the new stacks.
    """
    _check_size(id_batches)
    return _bounds_errors(layout), stacks


@kernel()
def check_bounds(layout: Layout, id_batches: Sequence[IdBatch]) -> jax.Array:
    """Reports bad ids and offsets as the layout says. Returns their counts, `[tables, kinds]`."""
    _check_size(id_batches)
    return _bounds_errors(layout)


@kernel()
def scatter_add(
    layout: Layout, stacks: Stacks, id_batches: Sequence[IdBatch], cotangents: Cotangents
) -> Stacks:
    """Adds a lookup's gradient to stacks with dense gradients, in place and in a fixed order."""
    _check_size(id_batches)
    return stacks


@kernel()
def norm(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
) -> jax.Array:
    """Returns the squared norm of the gradient of these stacks, which need hold no arrays."""
    _check_size(id_batches)
    return result([])


@kernel()
def count(
    layout: Layout,
    step: jax.Array,
    counters: Sequence[jax.Array],
    bounds_errors: jax.Array,
    taken: Array,
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """Returns the counters after an update, as `exact_counter.after_update` does."""
    return step, counters


@kernel()
def assign(
    layout: Layout, arrays: Arrays, rows: jax.Array, values: jax.Array, *, row_format: Format
) -> dict[str, jax.Array]:
    """Encodes float32 values `[n, dim]` into distinct rows `[n]` of a format's arrays, in place.

    It rounds to nearest, and skips any row past the end.
    """
    return dict(arrays)


@kernel()
def put(
    layout: Layout, arrays: Arrays, rows: jax.Array, new: Arrays, token: Token
) -> dict[str, jax.Array]:
    """Sets distinct rows `[n]` of some arrays in place, after `token`, but none past the end."""
    return dict(arrays)


@kernel()
def move(
    layout: Layout, arrays: Arrays, rows: jax.Array, sources: Arrays, source_rows: jax.Array
) -> dict[str, jax.Array]:
    """Copies `sources[source_rows]` to distinct `arrays[rows]` in place, where both rows exist.

    Either side may be in host memory.
    """
    return dict(arrays)


@kernel()
def fill(
    layout: Layout, first_rows: jax.Array, seeds: jax.Array, *, bound: float, shape: tuple[int, int]
) -> jax.Array:
    """Returns a float32 array `[rows, dim]` of several tables' values, uniform in ±`bound`.

    Args:
      first_rows: int32 `[tables]`, rising. One that is negative lies before the array's start.
      seeds: uint32 `[tables, 2]`.
    """
    return result(shape)


@kernel()
def zeros(layout: Layout, *, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Returns an array of zeros that is fit to hold a table."""
    return result(like.shape, like.dtype)
