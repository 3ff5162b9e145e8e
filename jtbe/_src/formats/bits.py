"""Views floats as their bits and bytes, for the codecs."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# The number of bits in the fraction of a float32.
FRACTION_BITS = 23

_ArrayT = TypeVar("_ArrayT", np.ndarray, jax.Array)


def float_bits(values: jax.Array) -> jax.Array:
    """Returns the bits of float32 values as int32."""
    return jax.lax.bitcast_convert_type(values, jnp.int32)


def float_from_bits(bits: jax.Array) -> jax.Array:
    """Returns the float32 values that have these int32 bits."""
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Returns `2**exponent` exactly, as float32, for int32 exponents from -126 to 127."""
    return float_from_bits((exponent + 127) << FRACTION_BITS)


def field_shifts(words: jax.Array, field_bits: int) -> jax.Array:
    """Returns the first bit of each field in a word, `[1, ..., 1, fields]` at `words`' rank."""
    shifts = np.arange(0, 8 * words.dtype.itemsize, field_bits, dtype=words.dtype)
    return jax.lax.broadcast_to_rank(shifts, words.ndim)


def _unsigned(size: int) -> np.dtype:
    return np.dtype(f"uint{8 * size}")


def from_bytes(data: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Reads little-endian bytes `[..., n * itemsize]` as values `[..., n]` of `dtype`.

    It shifts, because an export with a symbolic batch size cannot bitcast between widths.
    """
    size = jnp.dtype(dtype).itemsize
    words = data.reshape(*data.shape[:-1], data.shape[-1] // size, size).astype(_unsigned(size))
    words = (words << field_shifts(words, 8)).sum(-1, dtype=words.dtype)
    return jax.lax.bitcast_convert_type(words, dtype)


def to_bytes(values: _ArrayT) -> _ArrayT:
    """Returns values `[..., n]` as bytes `[..., n * itemsize]`. It undoes `from_bytes`."""
    if isinstance(values, np.ndarray):
        return values.view(np.uint8)
    size = values.dtype.itemsize
    words = jax.lax.bitcast_convert_type(values, _unsigned(size))[..., None]
    data = (words >> field_shifts(words, 8)).astype(jnp.uint8)
    return data.reshape(*values.shape[:-1], values.shape[-1] * size)
