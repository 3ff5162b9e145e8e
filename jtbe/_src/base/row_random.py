"""The counter-based generator of ffi/common/random.h, in `jax.numpy`, bit for bit."""

import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_GOLDEN = np.uint32(0x9E3779B9)


def name_words(name: str) -> np.ndarray:
    """Two uint32 by which a table's random numbers differ from another's."""
    return np.frombuffer(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8], "<u4")


def mix(x: Any) -> Any:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


class RowRandom:
    """All arguments are uint32, and broadcast."""

    def __init__(self, seed0: Any, seed1: Any, row: Any) -> None:
        self._inner = mix(mix(row ^ seed0) + seed1)
        self._outer = mix(self._inner ^ seed0) + row

    def _counters(self, columns: Any) -> jax.Array:
        return self._inner + jax.lax.broadcast_to_rank(columns * _GOLDEN, jnp.ndim(self._inner))

    def signed(self, columns: Any) -> jax.Array:
        bits = mix(mix(self._counters(columns)) ^ self._outer)
        odd = jax.lax.bitcast_convert_type(bits, jnp.int32) >> 7 | 1
        return odd.astype(jnp.float32) * 2.0**-24

    def bits(self, columns: Any) -> jax.Array:
        x = self._counters(columns)
        return (x ^ x >> 16 ^ self._outer) * np.uint32(0x85EBCA6B)


class Rounding(NamedTuple):
    random: RowRandom
    stochastic: Any
    first_column: Any = 0

    def bits(self, columns: int) -> jax.Array:
        return self.random.bits(jnp.uint32(self.first_column) + jnp.arange(columns, dtype="u4"))

    def to_whole(self, x: jax.Array) -> jax.Array:
        """Rounds rows of non-negative numbers."""
        threshold = 1 - (self.bits(x.shape[-1]) >> 8).astype(jnp.float32) * 2.0**-24
        whole = jnp.floor(x)
        at_random = jnp.where(x - whole >= threshold, whole + 1, whole)
        return jnp.where(self.stochastic, at_random, jnp.rint(x))
