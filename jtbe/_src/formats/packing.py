"""Encodes FBGEMM's inference rows.

The arithmetic is float32 and in FBGEMM's order, so that the bytes are the same as FBGEMM's.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.types import Array
from jtbe._src.formats.bits import FRACTION_BITS, float_bits, float_from_bits, to_bytes
from jtbe._src.formats.row_formats import Format

FLOAT16_MAX = 65504.0

_ArrayT = TypeVar("_ArrayT", np.ndarray, jax.Array)


class Kind(NamedTuple):
    """One of the formats that `jtbe.quant` offers.

    Attributes:
      stored_as: the name of the `Format` in which a stack holds it.
      bits: the size of each value's code.
      extra_bytes: the size of each row's scale and bias.
    """

    stored_as: str
    bits: int
    extra_bytes: int = 0

    def row_bytes(self, dim: int) -> int:
        """Returns the size of a row of `dim` values, without padding."""
        return self.extra_bytes + dim * self.bits // 8


# By public name. Here "int8" is packed int8, and "int8_training" is the trainable format.
KINDS = {
    "fp32": Kind("float32", bits=32),
    "fp16": Kind("float16", bits=16),
    "fp8": Kind("packed_fp8", bits=8),
    "int8": Kind("packed_int8", bits=8, extra_bytes=4),
    "int4": Kind("packed_int4", bits=4, extra_bytes=4),
    "int2": Kind("packed_int2", bits=2, extra_bytes=4),
    "int8_training": Kind("int8", bits=8, extra_bytes=8),
}


def name_of(stored: Format) -> str:
    """Returns the public name of the format in which a quantized stack is stored."""
    return next(name for name, kind in KINDS.items() if kind.stored_as == stored.name)


def describe(stored: Format) -> str:
    """Returns that name, and for FP8 its exponent's bits and bias."""
    return name_of(stored) + str(stored).removeprefix(stored.name)


def _significand(bits: jax.Array) -> jax.Array:
    """Returns the fraction of a normal float32 with its leading 1, as an int32."""
    leading_one = 1 << FRACTION_BITS
    return (bits & (leading_one - 1)) | leading_one


def _divide_exactly(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the nearest float32 to `a / b`, for operands that are not negative.

    XLA's own division is approximate on a GPU, and elsewhere may multiply by a reciprocal. So this
    divides the significands as integers.
    """
    rough = a / b
    a_bits, b_bits = float_bits(a), float_bits(b)
    remainder, divisor = _significand(a_bits), _significand(b_bits)
    is_smaller = (remainder < divisor).astype(jnp.int32)
    remainder <<= is_smaller  # The quotient is now from 1 to 2.
    quotient = jnp.zeros_like(remainder)
    # Long division to 24 bits after the point, six at a time so that the remainder fits an int32.
    for _ in range(4):
        remainder <<= 6
        quotient = (quotient << 6) + jax.lax.div(remainder, divisor)
        remainder = jax.lax.rem(remainder, divisor)
    # The last bit is for rounding. No quotient of two float32 lies exactly halfway.
    significand = (quotient + 1) >> 1
    exponent = (a_bits >> FRACTION_BITS) - (b_bits >> FRACTION_BITS) + 127 - is_smaller
    nearest = float_from_bits(((exponent - 1) << FRACTION_BITS) + significand)
    is_normal = (rough > 0) & jnp.isfinite(rough) & (exponent > 0)
    return jnp.where(is_normal, nearest, rough)


def _divide(a: _ArrayT, b: _ArrayT) -> _ArrayT:
    """Returns the nearest float32 to `a / b`, on the host or on a device."""
    if isinstance(a, np.ndarray):
        return a / b
    return _divide_exactly(a, b)


def int8_rows(values: _ArrayT, pooled: bool) -> _ArrayT:
    """Encodes float32 rows `[..., dim]` with one byte per value, in NumPy or in JAX.

    Returns:
      If `pooled`, uint8 `[..., dim + 8]`: the codes, then a float32 scale and bias. Otherwise
      packed int8 rows, `[..., 4 + dim]`: a float16 scale and bias, then the codes.
    """
    xp = values.__array_namespace__()
    low = values.min(axis=-1, keepdims=True)
    span = values.max(axis=-1, keepdims=True) - low
    largest_code = xp.full_like(span, 255)
    codes = xp.rint((values - low) * _divide(largest_code, span + np.float32(1e-8)))
    codes = codes.astype(np.uint8)
    scale_bias = xp.concatenate([_divide(span, largest_code), low], axis=-1)
    if pooled:
        return xp.concatenate([codes, to_bytes(scale_bias)], axis=-1)
    return xp.concatenate([to_bytes(scale_bias.astype(np.float16)), codes], axis=-1)


def _sub_byte_rows(values: np.ndarray, bits: int) -> np.ndarray:
    """Encodes rows `[n, dim]` as a float16 scale and bias, then codes of 4 or 2 bits."""
    largest_code = (1 << bits) - 1
    bias = values.min(axis=1, keepdims=True).astype(np.float16)
    span = values.max(axis=1, keepdims=True) - bias
    scale = (span / np.float32(largest_code)).astype(np.float16)
    scale[scale == 0] = 1
    codes = np.rint((values - bias) * (1 / scale.astype(np.float32)))
    codes = codes.clip(0, largest_code).astype(np.uint8)
    # Codes fill each byte from its low bits up.
    per_byte = 8 // bits
    packed = sum(codes[:, i::per_byte] << (i * bits) for i in range(per_byte))
    return np.hstack([np.hstack([scale, bias]).view(np.uint8), packed])


def _fp8_rows(values: np.ndarray, exponent_bits: int, bias: int) -> np.ndarray:
    """Encodes rows `[n, dim]` as 8-bit floats with no scale, clamping values that are too large."""
    fraction_bits = 7 - exponent_bits
    # FBGEMM's encoder leaves the top exponent unused.
    largest = (2 - 2.0**-fraction_bits) * 2.0 ** (2**exponent_bits - 2 - bias)
    magnitudes = np.minimum(np.abs(values), np.float32(largest))
    exponent = np.maximum((magnitudes.view(np.int32) >> FRACTION_BITS) - 127, 1 - bias)
    significand = np.rint(np.ldexp(magnitudes, fraction_bits - exponent)).astype(np.int32)
    codes = ((exponent + bias - 1) << fraction_bits) + significand
    return codes.astype(np.uint8) | (np.signbit(values).astype(np.uint8) << 7)


def largest_value(name: str) -> float:
    """Returns the largest magnitude that the format `KINDS[name]` accepts."""
    if name in ("fp32", "fp8"):  # FP8 clamps what it cannot hold.
        return float(np.finfo(np.float32).max)
    if name == "int8_training":
        return 2.0**126  # The range of a row must be finite too.
    return FLOAT16_MAX


def encode(values: np.ndarray, name: str, stored: Format) -> np.ndarray:
    """Encodes contiguous float32 rows `[n, dim]` in the format `KINDS[name]`.

    `stored` is that format as a stack holds it. The result is uint8 `[n, row_bytes]`.
    """
    if name in ("fp32", "fp16"):
        return values.astype(stored.name).view(np.uint8)
    if name == "fp8":
        return _fp8_rows(values, stored.exponent_bits, stored.exponent_bias)
    if KINDS[name].bits == 8:
        return int8_rows(values, pooled=name == "int8_training")
    return _sub_byte_rows(values, KINDS[name].bits)


def encode_block(values: Array, first_row: int, name: str, stored: Format, what: str) -> np.ndarray:
    """Returns rows `[n, dim]` as uint8 `[n, row_bytes]`, or raises if one does not fit the format.

    Args:
      values: a block of a table's rows.
      first_row: the block's place in the table, for the error.
      name: the format's public name.
      stored: the same format, as a stack holds it.
      what: the table, as the error names it.
    """
    with np.errstate(over="ignore"):  # A value that overflows is reported below.
        rows = np.ascontiguousarray(values, np.float32)
    fits = np.isfinite(rows) & (np.abs(rows) <= largest_value(name))
    if not fits.all():
        row, column = np.argwhere(~fits)[0]
        raise ValueError(
            f"row {first_row + row} of {what} holds {rows[row, column]}, which format {name!r} "
            "cannot. Reset or clip that row first."
        )
    return encode(rows, name, stored)


def encode_to_arrays(values: np.ndarray, stored: Format) -> dict[str, np.ndarray]:
    """Encodes float32 rows `[n, dim]` that a quantized format can hold, as a stack's arrays."""
    rows = encode(np.ascontiguousarray(values), name_of(stored), stored)
    return to_arrays(rows, stored, values.shape[1])


def to_arrays(rows: np.ndarray, stored: Format, dim: int) -> dict[str, np.ndarray]:
    """Converts FBGEMM's rows, uint8 `[n, row_bytes]`, to the arrays of `stored.arrays(n, dim)`."""
    rows = np.ascontiguousarray(rows)
    if stored.packed:
        return {"weight": np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)])}
    if stored.name != "int8":
        return {"weight": rows.view(stored.name)}
    # FBGEMM's codes are unsigned and the trainable format's are signed, so the bias moves too.
    scale_bias = rows[:, dim:].copy().view(np.float32)
    scale_bias[:, 1] += 128 * scale_bias[:, 0]
    return {"weight": (rows[:, :dim] ^ 0x80).view(np.int8), "scale_bias": scale_bias}
