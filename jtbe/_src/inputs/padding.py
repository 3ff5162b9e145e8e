"""Arranges the rows of an unpooled lookup as a padded array, by example."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jtbe._src.base import checks
from jtbe._src.base.types import Array
from jtbe._src.inputs import host_arrays, ragged, raw
from jtbe._src.inputs.ragged import Keep
from jtbe._src.inputs.raw import RawIds


def _as_int32(array: npt.ArrayLike, noun: str) -> jax.Array:
    if not isinstance(array, jax.Array):
        return jnp.asarray(host_arrays.to_int32(np.asarray(array), "to_padded", noun))
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"to_padded: {noun}s must be integers, not {array.dtype}.")
    return jnp.asarray(array, jnp.int32)


def check_arrays(
    values: Array | RawIds, offsets: Array, rows: npt.ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Checks the arguments of `to_padded`, and returns them as JAX arrays, the first two int32."""
    if isinstance(values, RawIds):  # Only their padding matters.
        values = raw.narrowed(raw.checked(values, "to_padded"))
    values = _as_int32(values, "id")
    offsets = _as_int32(offsets, "offset")
    rows = jnp.asarray(rows)
    if (
        (values.ndim, offsets.ndim) not in ((1, 1), (2, 2))
        or values.shape[:-1] != offsets.shape[:-1]
        or offsets.shape[-1] == 0
    ):
        raise ValueError(
            "values and offsets must have shapes [capacity] and [B + 1], or [S, capacity] and "
            f"[S, b + 1], not {values.shape} and {offsets.shape}."
        )
    if rows.shape[:-1] != values.shape:
        raise ValueError(
            f"rows must have shape {values.shape} + (D,), not {rows.shape}. "
            "to_padded takes the output of a feature with pooling=None."
        )
    return values, offsets, rows


def to_padded(
    values: jax.Array, offsets: jax.Array, rows: jax.Array, max_length: int, keep: Keep
) -> tuple[jax.Array, jax.Array]:
    """Returns rows `[B, max_length, D]` and their mask `[B, max_length]`, as `Jagged` does."""
    ragged.check_keep(keep)
    max_length = checks.count(max_length, "max_length")
    pad = functools.partial(_pad_shard, max_length=max_length, keep=keep)
    with jax.named_scope("jtbe.to_padded"):
        if values.ndim == 1:
            return pad(values, offsets, rows)
        # The shards are mapped, not flattened, so that each one's gather stays on its own device.
        padded, mask = jax.vmap(pad)(values, offsets, rows)
        return jax.lax.collapse(padded, 0, 2), jax.lax.collapse(mask, 0, 2)


@functools.partial(jax.jit, static_argnames=("max_length", "keep"))
def _pad_shard(
    values: jax.Array, offsets: jax.Array, rows: jax.Array, max_length: int, keep: Keep
) -> tuple[jax.Array, jax.Array]:
    capacity, dim = rows.shape
    if capacity == 0:  # XLA cannot gather from an empty array.
        shape = (len(offsets) - 1, max_length)
        return jnp.zeros((*shape, dim), rows.dtype), jnp.zeros(shape, bool)
    starts = jnp.clip(offsets[:-1], 0, capacity)
    ends = jnp.clip(offsets[1:], starts, capacity)
    if keep == "last":
        starts = jnp.maximum(starts, ends - max_length)
    index_in_bag = jnp.arange(max_length, dtype=jnp.int32)[None]
    positions = starts[:, None] + index_in_bag
    mask = index_in_bag < (ends - starts)[:, None]
    mask &= jnp.take(values, positions, mode="clip") != ragged.PADDING
    # A position out of range reads zeros and drops its cotangent, so no NaN crosses the mask.
    positions = jnp.where(mask, positions, capacity)
    return jnp.take(rows, positions, axis=0, mode="fill", fill_value=0), mask
