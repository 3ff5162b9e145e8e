"""The counter-based generator of ffi/common/random.h, in `jax.numpy`, bit for bit.

A value depends only on the seed, the row and the column, so not on threads, devices or stacking.
"""

import hashlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The distance between the counters of neighbouring columns: 2**32 over the golden ratio.
_STRIDE = np.uint32(0x9E3779B9)
_MULTIPLIER_1 = np.uint32(0x85EBCA6B)
_MULTIPLIER_2 = np.uint32(0xC2B2AE35)


def name_words(name: str) -> np.ndarray:
    """Hashes a table's name to uint32 `[2]`, which gives each table its own random numbers."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
    return np.frombuffer(digest[:8], "<u4")


def mix(word: jax.Array) -> jax.Array:
    """Scrambles uint32 words with MurmurHash3's finalizer, which is a bijection."""
    word = (word ^ (word >> 16)) * _MULTIPLIER_1
    word = (word ^ (word >> 13)) * _MULTIPLIER_2
    return word ^ (word >> 16)


class RowRandom:
    """The random numbers of some rows.

    All arguments are uint32 and broadcast, so rows `[n, 1]` and columns `[dim]` give `[n, dim]`.
    """

    def __init__(self, seed0: jax.Array, seed1: jax.Array, row: jax.Array) -> None:
        # Two keys, because with one the rows would be shifted windows on a single sequence.
        self._inner = mix(mix(row ^ seed0) + seed1)
        self._outer = mix(self._inner ^ seed0) + row

    def _counters(self, columns: jax.Array) -> jax.Array:
        return self._inner + jax.lax.broadcast_to_rank(columns * _STRIDE, jnp.ndim(self._inner))

    def signed(self, columns: jax.Array) -> jax.Array:
        """Returns float32 values that are uniform in (-1, 1), for initial weights."""
        bits = mix(mix(self._counters(columns)) ^ self._outer)
        odd = (jax.lax.bitcast_convert_type(bits, jnp.int32) >> 7) | 1
        return odd.astype(jnp.float32) * 2.0**-24

    def bits(self, columns: jax.Array) -> jax.Array:
        """Returns cheaper uint32 values, for rounding. Only their high bits are well mixed."""
        counters = self._counters(columns)
        return (counters ^ (counters >> 16) ^ self._outer) * _MULTIPLIER_1


class Rounding(NamedTuple):
    """How an update rounds some rows when it stores them in low precision.

    Attributes:
      random: the rows' random numbers.
      stochastic: whether each row rounds at random, `[n, 1]`. The others round to nearest.
      first_column: the column of `random` that serves the first of the rows, or `[n, 1]`.
    """

    random: RowRandom
    stochastic: jax.Array
    first_column: jax.Array | int = 0

    def bits(self, dim: int) -> jax.Array:
        """Returns random bits for each element of the rows, uint32 `[n, dim]`."""
        first = jnp.uint32(self.first_column)
        columns = jax.lax.broadcast_to_rank(jnp.arange(dim, dtype=jnp.uint32), max(first.ndim, 1))
        return self.random.bits(first + columns)

    def to_whole(self, values: jax.Array) -> jax.Array:
        """Rounds non-negative float32 values `[n, dim]` to whole numbers."""
        threshold = 1 - (self.bits(values.shape[-1]) >> 8).astype(jnp.float32) * 2.0**-24
        whole = jnp.floor(values)
        at_random = jnp.where(values - whole >= threshold, whole + 1, whole)
        return jnp.where(self.stochastic, at_random, jnp.rint(values))
