"""How rows are stored, and their codes in `jax.numpy`. ffi/common/formats.h holds the C++ side."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.row_random import Rounding
from jtbe._src.formats.column_shards import ALL_COLUMNS, Columns

TRAINABLE = ("float32", "bfloat16", "float16", "float8_e4m3fn", "int8")
_PACKED_BITS = {"packed_fp8": 8, "packed_int8": 8, "packed_int4": 4, "packed_int2": 2}
# In the order of the Format enum.
NAMES = (*TRAINABLE, *_PACKED_BITS)
_LARGEST_SCALED = 448 * 2.0**112

Arrays = Mapping[str, Any]


def _bits(x: Any) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, jnp.int32)


def _power_of_two(exponent: Any) -> jax.Array:
    return jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def _round_to(dtype: Any, x: jax.Array, rounding: Rounding | None) -> jax.Array:
    """Saturates. A NaN stays."""
    info = jnp.finfo(dtype)
    x = jnp.clip(x, -float(info.max), float(info.max))
    if rounding is None:
        return x.astype(dtype)
    if dtype == jnp.bfloat16:
        # On the bits, since its smallest steps are float32 subnormals, which XLA flushes.
        noise = (rounding.bits(x.shape[-1]) >> 16).astype(jnp.int32)
        cut = jax.lax.bitcast_convert_type(_bits(x) + noise & -(1 << 16), jnp.float32)
        return jnp.where(rounding.stochastic & (x == x), cut, x).astype(dtype)
    exponent = jnp.clip((_bits(jnp.abs(x)) >> 23) - 127, info.minexp, 127)
    step = exponent - info.nmant
    size = rounding.to_whole(jnp.abs(x) * _power_of_two(-step)) * _power_of_two(step)
    return jnp.copysign(size, x).astype(dtype)


def _shifts(words: jax.Array, step: int) -> jax.Array:
    """The first bit of each field of `step` bits in these words, along their last axis."""
    shifts = np.arange(0, 8 * words.dtype.itemsize, step, dtype=words.dtype)
    return jax.lax.broadcast_to_rank(shifts, words.ndim)


# These two shift, because an export with a symbolic batch cannot bitcast between widths.
def from_bytes(data: jax.Array, dtype: Any) -> jax.Array:
    size = jnp.dtype(dtype).itemsize
    words = data.reshape(*data.shape[:-1], data.shape[-1] // size, size).astype(f"u{size}")
    words = (words << _shifts(words, 8)).sum(-1, dtype=words.dtype)
    return jax.lax.bitcast_convert_type(words, dtype)


def to_bytes(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return values.view(np.uint8)
    size = values.dtype.itemsize
    words = jax.lax.bitcast_convert_type(values, jnp.dtype(f"u{size}"))[..., None]
    data = (words >> _shifts(words, 8)).astype(jnp.uint8)
    return data.reshape(*values.shape[:-1], values.shape[-1] * size)


def small_float_values(exponent_bits: int, bias: int) -> np.ndarray:
    """What each of the 256 codes of FBGEMM's inference FP8 stands for."""
    exponent, fraction = np.divmod(np.arange(128), 128 >> exponent_bits)
    significand = (exponent > 0) + fraction / (128 >> exponent_bits)
    sizes = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    return np.r_[sizes, -sizes].astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    exponent_bits: int = 0  # Of packed_fp8.
    exponent_bias: int = 0

    def __str__(self) -> str:
        fp8 = f"_e{self.exponent_bits}b{self.exponent_bias}"
        return self.name + fp8 * (self.name == "packed_fp8")

    @property
    def packed(self) -> bool:
        return self.name in _PACKED_BITS

    @property
    def drifts(self) -> bool:
        """Whether encoding a decoded row could change it. See Int8 in ffi/common/formats.h."""
        return self.name == "int8"

    @property
    def bits(self) -> int:
        """Of a packed code."""
        return _PACKED_BITS[self.name]

    @property
    def header_bytes(self) -> int:
        return 4 * (self.packed and self.name != "packed_fp8")

    def packed_bytes(self, dim: int) -> int:
        """Of a packed row, before any padding."""
        return self.header_bytes + dim * self.bits // 8

    def whole_bytes(self, dim: int) -> int:
        """Rounds a dim up until its codes fill whole bytes."""
        return dim + (-dim % (8 // self.bits) if self.packed else 0)

    def arrays(self, rows: int, dim: int) -> dict[str, jax.ShapeDtypeStruct]:
        if self.packed:
            words = -(-self.packed_bytes(dim) // 4)
            return {"weight": jax.ShapeDtypeStruct((rows, 4 * words), jnp.uint8)}
        arrays = {"weight": jax.ShapeDtypeStruct((rows, dim), jnp.dtype(self.name))}
        if self.name == "float8_e4m3fn":
            arrays["scale"] = jax.ShapeDtypeStruct((rows,), jnp.bfloat16)
        if self.name == "int8":
            # Side by side, so that a lookup fetches one more cache line and not two.
            arrays["scale_bias"] = jax.ShapeDtypeStruct((rows, 2), jnp.float32)
        return arrays

    def decode(self, rows: Arrays, dim: int) -> jax.Array:
        """Some rows of those arrays, as float32."""
        codes = rows["weight"]
        if self.name == "packed_fp8":
            values = small_float_values(self.exponent_bits, self.exponent_bias)
            return jnp.asarray(values)[codes[..., :dim]]
        if self.packed:
            affine = from_bytes(codes[..., :4], jnp.float16).astype(jnp.float32)
            bits = self.bits
            data = codes[..., 4 : self.packed_bytes(dim), None]
            codes = (data >> _shifts(data, bits) & (1 << bits) - 1).astype(jnp.float32)
            return codes.reshape(*affine.shape[:-1], dim) * affine[..., :1] + affine[..., 1:]
        values = codes.astype(jnp.float32)
        if self.name == "float8_e4m3fn":
            return values * rows["scale"][..., None].astype(jnp.float32)
        if self.name == "int8":
            return values * rows["scale_bias"][..., :1] + rows["scale_bias"][..., 1:]
        return values

    def encode(
        self, values: jax.Array, rounding: Rounding | None, columns: Columns = ALL_COLUMNS
    ) -> dict[str, jax.Array]:
        """The inverse of `decode`, for a format that trains. None rounds to nearest."""
        if self.name == "float32":
            return {"weight": values}
        if self.name in ("bfloat16", "float16"):
            return {"weight": _round_to(jnp.dtype(self.name), values, rounding)}
        values = jnp.clip(values, -_LARGEST_SCALED, _LARGEST_SCALED)
        # A NaN counts as infinite, since not every reduction over devices keeps one.
        low, high = columns.range(jnp.where(jnp.isnan(values), jnp.inf, values))
        poisoned = high == jnp.inf
        values, low, high = (jnp.where(poisoned, 0, x) for x in (values, low, high))
        if self.name == "float8_e4m3fn":
            largest = jnp.maximum(jnp.abs(low), jnp.abs(high))
            exponent = jnp.maximum(((_bits(largest) + 0x1FFFFF) >> 23) - 127 - 8, -110)
            scale = jnp.where(poisoned, jnp.nan, _power_of_two(exponent))
            codes = _round_to(jnp.float8_e4m3fn, values * _power_of_two(-exponent), rounding)
            return {"weight": codes, "scale": scale[..., 0].astype(jnp.bfloat16)}
        span = high - low
        varies = span > 2.0**-100
        scale = jnp.where(varies, span / 255, 0)
        steps = jnp.clip((values - low) * jnp.where(varies, 255 / span, 0), 0, 255)
        codes = (jnp.rint(steps) if rounding is None else rounding.to_whole(steps)) - 128
        bias = jnp.where(poisoned, jnp.nan, low + 128 * scale)
        return {"weight": codes.astype(jnp.int8), "scale_bias": jnp.concat([scale, bias], axis=-1)}


FLOAT32 = Format("float32")
