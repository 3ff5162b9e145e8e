"""FBGEMM's inference rows, encoded. The arithmetic is float32 in FBGEMM's order, for its bytes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.formats.row_formats import Format, to_bytes

FLOAT16_MAX = 65504.0
_FRACTION = (1 << 23) - 1  # The bits of a float32's fraction.


class Kind(NamedTuple):
    stored_as: str  # A name of Format.
    bits: int
    extra_bytes: int = 0  # For the scale and the bias.

    def row_bytes(self, dim: int) -> int:
        return self.extra_bytes + dim * self.bits // 8


KINDS = {
    "fp32": Kind("float32", 32),
    "fp16": Kind("float16", 16),
    "fp8": Kind("packed_fp8", 8),
    "int8": Kind("packed_int8", 8, 4),
    "int4": Kind("packed_int4", 4, 4),
    "int2": Kind("packed_int2", 2, 4),
    "int8_training": Kind("int8", 8, 8),
}


def _divide(a: Any, b: Any) -> jax.Array:
    """Returns the nearest float32 to `a / b`, for operands that are not negative.

    XLA's own division is approximate on a GPU, and elsewhere may multiply by a reciprocal. So this
    divides the significands as integers.
    """
    rough = a / b
    a_bits, b_bits = (jax.lax.bitcast_convert_type(x, jnp.int32) for x in (a, b))
    remainder, divisor = (bits & _FRACTION | _FRACTION + 1 for bits in (a_bits, b_bits))
    is_smaller = (remainder < divisor).astype(jnp.int32)
    remainder <<= is_smaller  # The quotient is now from 1 to 2.
    quotient = jnp.zeros_like(remainder)
    # Long division to 24 bits after the point, in steps that fit an int32.
    for _ in range(4):
        remainder <<= 6
        quotient = (quotient << 6) + jax.lax.div(remainder, divisor)
        remainder = jax.lax.rem(remainder, divisor)
    # The last bit is for rounding. No quotient of two float32 lies exactly halfway.
    significand = (quotient + 1) >> 1
    exponent = (a_bits >> 23) - (b_bits >> 23) + 127 - is_smaller
    nearest = jax.lax.bitcast_convert_type(((exponent - 1) << 23) + significand, jnp.float32)
    is_normal = (rough > 0) & jnp.isfinite(rough) & (exponent > 0)
    return jnp.where(is_normal, nearest, rough)


def int8_rows(values: Any, pooled: bool) -> Any:
    """Codes and then a float32 scale and bias if `pooled`, or else those first, as float16.

    It takes NumPy or JAX arrays.
    """
    xp, divide = (jnp, _divide) if isinstance(values, jax.Array) else (np, np.divide)
    low = values.min(axis=-1, keepdims=True)
    span = values.max(axis=-1, keepdims=True) - low
    top = xp.full_like(span, 255)
    codes = xp.rint((values - low) * divide(top, span + np.float32(1e-8))).astype(np.uint8)
    affine = xp.concatenate([divide(span, top), low], axis=-1)
    if pooled:
        return xp.concatenate([codes, to_bytes(affine)], axis=-1)
    return xp.concatenate([to_bytes(affine.astype(np.float16)), codes], axis=-1)


def _few_bit_rows(values: np.ndarray, bits: int) -> np.ndarray:
    top = (1 << bits) - 1
    bias = values.min(axis=1, keepdims=True).astype(np.float16)
    scale = ((values.max(axis=1, keepdims=True) - bias) / np.float32(top)).astype(np.float16)
    scale[scale == 0] = 1
    codes = np.rint((values - bias) * (1 / scale.astype(np.float32))).clip(0, top).astype(np.uint8)
    packed = sum(codes[:, i :: 8 // bits] << i * bits for i in range(8 // bits))
    return np.hstack([np.hstack([scale, bias]).view(np.uint8), packed])


def _fp8_rows(values: np.ndarray, exponent_bits: int, bias: int) -> np.ndarray:
    fraction_bits = 7 - exponent_bits
    # FBGEMM's encoder leaves the top exponent unused.
    largest = (2 - 2.0**-fraction_bits) * 2.0 ** (2**exponent_bits - 2 - bias)
    sizes = np.minimum(np.abs(values), np.float32(largest))
    exponent = np.maximum((sizes.view(np.int32) >> 23) - 127, 1 - bias)
    steps = np.rint(np.ldexp(sizes, fraction_bits - exponent)).astype(np.int32)
    codes = (exponent + bias - 1 << fraction_bits) + steps
    return codes.astype(np.uint8) | np.signbit(values).astype(np.uint8) << 7


def largest_value(name: str) -> float:
    """What a format can hold, or clamps."""
    # The range of a row must be finite too.
    return (
        2.0**126 if name == "int8_training" else np.inf if name in ("fp32", "fp8") else FLOAT16_MAX
    )


def encode(values: np.ndarray, name: str, stored: Format) -> np.ndarray:
    """The bytes of some contiguous float32 rows."""
    if name in ("fp32", "fp16"):
        return values.astype(stored.name).view(np.uint8)
    if name == "fp8":
        return _fp8_rows(values, stored.exponent_bits, stored.exponent_bias)
    if KINDS[name].bits == 8:
        return int8_rows(values, pooled=name == "int8_training")
    return _few_bit_rows(values, KINDS[name].bits)


def to_arrays(rows: np.ndarray, stored: Format, dim: int) -> dict[str, np.ndarray]:
    """Rows with no padding, as the arrays of a stack."""
    rows = np.ascontiguousarray(rows)
    if stored.packed:
        return {"weight": np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)])}
    if stored.name != "int8":
        return {"weight": rows.view(stored.name)}
    affine = rows[:, dim:].copy().view(np.float32)
    affine[:, 1] += 128 * affine[:, 0]  # For signed codes.
    return {"weight": (rows[:, :dim] ^ 0x80).view(np.int8), "scale_bias": affine}
