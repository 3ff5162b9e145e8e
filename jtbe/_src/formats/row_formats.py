"""How rows are stored, and their codecs in `jax.numpy`. ffi/common/formats.h holds the C++ side."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtbe._src.base import abi
from jtbe._src.base.row_random import Rounding
from jtbe._src.base.types import Arrays
from jtbe._src.formats.bits import (
    FRACTION_BITS,
    field_shifts,
    float_bits,
    float_from_bits,
    from_bytes,
    power_of_two,
)
from jtbe._src.formats.column_shards import ALL_COLUMNS, Columns

TRAINABLE = ("float32", "bfloat16", "float16", "float8_e4m3fn", "int8")
_PACKED_BITS = {"packed_fp8": 8, "packed_int8": 8, "packed_int4": 4, "packed_int2": 2}

# A row of packed integers starts with a float16 scale and a float16 bias.
_HEADER_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Format:
    """The way in which a stack stores its rows.

    Attributes:
      name: one of `TRAINABLE`, or a read-only format of FBGEMM's, such as "packed_int4".
      exponent_bits: the size of a "packed_fp8" code's exponent. It is 0 for any other format.
      exponent_bias: the bias of that exponent.
    """

    name: str
    exponent_bits: int = 0
    exponent_bias: int = 0

    def __str__(self) -> str:
        if self.name == "packed_fp8":
            return f"{self.name}_e{self.exponent_bits}b{self.exponent_bias}"
        return self.name

    @property
    def packed(self) -> bool:
        """Whether this is one of FBGEMM's inference formats, which are stored as bytes."""
        return self.name in _PACKED_BITS

    @property
    def drifts(self) -> bool:
        """Whether encoding a decoded row could change it. See Int8 in ffi/common/formats.h."""
        return self.name == "int8"

    @property
    def bits(self) -> int:
        """The size of each code of a packed format."""
        return _PACKED_BITS[self.name]

    @property
    def header_bytes(self) -> int:
        """The number of bytes before a row's first code."""
        return _HEADER_BYTES if self.packed and self.name != "packed_fp8" else 0

    def packed_bytes(self, dim: int) -> int:
        """Returns the size of a packed row of `dim` values, without padding."""
        return self.header_bytes + dim * self.bits // 8

    def whole_bytes(self, dim: int) -> int:
        """Rounds `dim` up until a row's codes fill whole bytes."""
        if not self.packed:
            return dim
        codes_per_byte = 8 // self.bits
        return dim + -dim % codes_per_byte

    def arrays(self, rows: int, dim: int) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the type of each array that it takes to store `[rows, dim]` values, by name."""
        if self.packed:
            size = self.packed_bytes(dim)
            padding = -size % 4  # To whole 32-bit words.
            return {"weight": jax.ShapeDtypeStruct((rows, size + padding), jnp.uint8)}
        arrays = {"weight": jax.ShapeDtypeStruct((rows, dim), jnp.dtype(self.name))}
        if self.name == "float8_e4m3fn":
            arrays["scale"] = jax.ShapeDtypeStruct((rows,), jnp.bfloat16)
        if self.name == "int8":
            # They lie side by side, so that a lookup fetches one more cache line and not two.
            arrays["scale_bias"] = jax.ShapeDtypeStruct((rows, 2), jnp.float32)
        return arrays

    def decode(self, rows: Arrays, dim: int) -> jax.Array:
        """Returns the float32 values `[..., dim]` of some rows of each of `arrays`."""
        codes = rows["weight"]
        if self.name == "packed_fp8":
            code_values = _packed_fp8_values(self.exponent_bits, self.exponent_bias)
            return jnp.asarray(code_values)[codes[..., :dim]]
        if self.packed:
            return self._decode_packed_integers(codes, dim)
        values = codes.astype(jnp.float32)
        if self.name == "float8_e4m3fn":
            return values * rows["scale"][..., None].astype(jnp.float32)
        if self.name == "int8":
            return _apply_scale_bias(values, rows["scale_bias"])
        return values

    def _decode_packed_integers(self, rows: jax.Array, dim: int) -> jax.Array:
        scale_bias = from_bytes(rows[..., :_HEADER_BYTES], jnp.float16).astype(jnp.float32)
        data = rows[..., _HEADER_BYTES : self.packed_bytes(dim), None]
        codes = (data >> field_shifts(data, self.bits)) & ((1 << self.bits) - 1)
        codes = codes.astype(jnp.float32).reshape(*rows.shape[:-1], dim)
        return _apply_scale_bias(codes, scale_bias)

    def encode(
        self, values: jax.Array, rounding: Rounding | None, columns: Columns = ALL_COLUMNS
    ) -> dict[str, jax.Array]:
        """Returns the rows of each of `arrays` that store these values. The format must train.

        Args:
          values: float32 `[..., dim]`.
          rounding: how each row rounds. None rounds to nearest.
          columns: which columns of the rows `values` holds, since a scale spans a whole row.
        """
        if self.name == "float32":
            return {"weight": values}
        if self.name == "float8_e4m3fn":
            return _encode_float8(values, rounding, columns)
        if self.name == "int8":
            return _encode_int8(values, rounding, columns)
        return {"weight": _round_to(jnp.dtype(self.name), values, rounding)}

    def without_drift(self, old: Arrays, new: Arrays, changes: jax.Array) -> dict[str, jax.Array]:
        """Returns the new rows of a format that `drifts`, but the old where no value changes.

        Args:
          old, new: `n` stored rows, before and after a step.
          changes: `[n, 1]`, zero for each row whose decoded values the step has not changed.
        """
        stays = (changes == 0) & (old["scale_bias"][:, :1] != 0)
        return {name: jnp.where(stays, old[name], array) for name, array in new.items()}


FLOAT32 = Format("float32")
# `Format.decode` as a program of its own, which rounds as a read of a table's rows does.
decode = jax.jit(Format.decode, static_argnums=(0, 2))


def _apply_scale_bias(codes: jax.Array, scale_bias: jax.Array) -> jax.Array:
    return codes * scale_bias[..., :1] + scale_bias[..., 1:]


def _packed_fp8_values(exponent_bits: int, bias: int) -> np.ndarray:
    """Returns the value of each code of FBGEMM's inference FP8, float32 `[256]`."""
    codes_per_exponent = 128 >> exponent_bits
    exponent, fraction = np.divmod(np.arange(128), codes_per_exponent)
    significand = (exponent > 0) + fraction / codes_per_exponent
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


def _round_to(dtype: DTypeLike, values: jax.Array, rounding: Rounding | None) -> jax.Array:
    """Rounds float32 rows to a smaller float type. It saturates, and keeps a NaN."""
    info = jnp.finfo(dtype)
    values = jnp.clip(values, -float(info.max), float(info.max))
    if rounding is None:
        return values.astype(dtype)
    if dtype == jnp.bfloat16:
        # This works on the bits, since bfloat16's smallest spacings are float32 subnormals, which
        # XLA flushes to zero.
        noise = (rounding.bits(values.shape[-1]) >> 16).astype(jnp.int32)
        at_random = float_from_bits((float_bits(values) + noise) & -(1 << 16))
        is_number = values == values
        return jnp.where(rounding.stochastic & is_number, at_random, values).astype(dtype)
    magnitudes = jnp.abs(values)
    exponent = jnp.clip((float_bits(magnitudes) >> FRACTION_BITS) - 127, info.minexp, 127)
    spacing_exponent = exponent - info.nmant
    spacings = rounding.to_whole(magnitudes * power_of_two(-spacing_exponent))
    return jnp.copysign(spacings * power_of_two(spacing_exponent), values).astype(dtype)


def _finite_rows(
    values: jax.Array, columns: Columns
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Prepares rows `[..., dim]` for a format with a scale.

    Returns:
      The saturated values, and for each row its minimum, its maximum and whether it has a NaN,
      `[..., 1]`. A row with a NaN is all zeros in the first three.
    """
    values = jnp.clip(values, -abi.LARGEST_SCALED, abi.LARGEST_SCALED)
    # A NaN counts as infinite, since not every reduction over devices keeps one.
    low, high = columns.range(jnp.where(jnp.isnan(values), jnp.inf, values))
    has_nan = high == jnp.inf
    values = jnp.where(has_nan, 0, values)
    low = jnp.where(has_nan, 0, low)
    high = jnp.where(has_nan, 0, high)
    return values, low, high, has_nan


def _encode_float8(
    values: jax.Array, rounding: Rounding | None, columns: Columns
) -> dict[str, jax.Array]:
    """Encodes rows as E4M3 codes times a power of two. A row with a NaN gets NaN as its scale."""
    values, low, high, has_nan = _finite_rows(values, columns)
    largest = jnp.maximum(jnp.abs(low), jnp.abs(high))
    # The least scale that brings the row within 448, which is 1.75 * 2**8. The addition carries
    # into the exponent if the significand is above 1.75.
    exponent = jnp.maximum(((float_bits(largest) + 0x1FFFFF) >> FRACTION_BITS) - 127 - 8, -110)
    scale = jnp.where(has_nan, jnp.nan, power_of_two(exponent))
    codes = _round_to(jnp.float8_e4m3fn, values * power_of_two(-exponent), rounding)
    return {"weight": codes, "scale": scale[..., 0].astype(jnp.bfloat16)}


def _encode_int8(
    values: jax.Array, rounding: Rounding | None, columns: Columns
) -> dict[str, jax.Array]:
    """Encodes rows with -128 and 127 at their extremes. A row with a NaN gets NaN as its bias."""
    values, low, high, has_nan = _finite_rows(values, columns)
    span = high - low
    varies = span > 2.0**-100
    scale = jnp.where(varies, span / 255, 0)
    levels = jnp.clip((values - low) * jnp.where(varies, 255 / span, 0), 0, 255)
    levels = jnp.rint(levels) if rounding is None else rounding.to_whole(levels)
    codes = levels - 128
    bias = jnp.where(has_nan, jnp.nan, low + 128 * scale)
    return {"weight": codes.astype(jnp.int8), "scale_bias": jnp.concat([scale, bias], axis=-1)}
