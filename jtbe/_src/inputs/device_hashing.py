"""The hash of `jtbe.hash_ids` for integers, in `jax.numpy` with no 64-bit type."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.inputs import raw
from jtbe._src.inputs.raw import RawIds

_HALF_BITS = 16
_LOW_HALF = np.uint32(0xFFFF)


def _constant(value: int) -> RawIds:
    return RawIds(np.uint32(value >> 32 & 0xFFFFFFFF), np.uint32(value & 0xFFFFFFFF))


def _carry(total: jax.Array, summand: jax.Array) -> jax.Array:
    """Returns 1 where a sum of two words has wrapped, given one of them."""
    return (total < summand).astype(jnp.uint32)


def _add(a: RawIds, b: RawIds) -> RawIds:
    low = a.lo + b.lo
    return RawIds(a.hi + b.hi + _carry(low, a.lo), low)


def _whole_product(a: jax.Array, b: np.uint32) -> RawIds:
    """Returns all 64 bits of a product of words."""
    a_high, a_low, b_high, b_low = a >> _HALF_BITS, a & _LOW_HALF, b >> _HALF_BITS, b & _LOW_HALF
    middle = a_high * b_low + (a_low * b_low >> _HALF_BITS)
    other_middle = a_low * b_high + (middle & _LOW_HALF)
    return RawIds(a_high * b_high + (middle >> _HALF_BITS) + (other_middle >> _HALF_BITS), a * b)


def _multiply(a: RawIds, b: RawIds) -> RawIds:
    """Returns a product modulo 2**64."""
    product = _whole_product(a.lo, b.lo)
    return RawIds(product.hi + a.lo * b.hi + a.hi * b.lo, product.lo)


def _xor_shifted(z: RawIds, bits: int) -> RawIds:
    """Returns `z ^ (z >> bits)`, for fewer than 32 bits."""
    return RawIds(z.hi ^ (z.hi >> bits), z.lo ^ (z.lo >> bits | z.hi << (32 - bits)))


def _remainder(h: RawIds, rows: int) -> jax.Array:
    """Returns `h % rows`, by Barrett's reduction.

    The quotient's estimate, `h * inverse >> 64`, is at most 1 too small. That leaves less than
    `2 * rows`, which a word holds, so only the estimate's low word is needed.
    """
    inverse = _constant((2**64 - 1) // rows)
    lowest = _whole_product(h.lo, inverse.lo)
    middle = _add(_whole_product(h.hi, inverse.lo), RawIds(np.uint32(0), lowest.hi))
    quotient = _add(middle, _whole_product(h.lo, inverse.hi)).hi + h.hi * inverse.hi
    rest = h.lo - quotient * np.uint32(rows)
    return jnp.where(rest >= rows, rest - np.uint32(rows), rest)


@functools.partial(jax.jit, static_argnums=(1, 2))
@jax.named_scope("jtbe.hash_ids")
def rows_of(ids: RawIds, rows: int, seed: int) -> jax.Array:
    """Returns each id's row as int32, or -1 for padding."""
    z = _add(ids, _constant((seed + 1) * 0x9E3779B97F4A7C15))
    z = _multiply(_xor_shifted(z, 30), _constant(0xBF58476D1CE4E5B9))
    z = _multiply(_xor_shifted(z, 27), _constant(0x94D049BB133111EB))
    hashed = _remainder(_xor_shifted(z, 31), rows).astype(jnp.int32)
    return jnp.where(raw.is_padding(ids), -1, hashed)
