"""A table in FBGEMM's inference bytes, on the host, and the encoding of floats into one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jtbe._src.base import checks, transfers
from jtbe._src.base.types import Array
from jtbe._src.formats import packing
from jtbe._src.formats.packing import KINDS
from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs import host_arrays
from jtbe._src.layout.specs import MAX_DIM
from jtbe._src.storage import blocking, value_checks

# The size of a block of rows. It is small enough that the encoders' temporaries stay in cache.
BLOCK_ELEMENTS = 1 << 18

# FBGEMM's default FP8.
EXPONENT_BITS = 4
EXPONENT_BIAS = 7


def stored_format(
    name: str, dim: int, exponent_bits: int = EXPONENT_BITS, exponent_bias: int = EXPONENT_BIAS
) -> Format:
    """Checks a public format's name and options, and returns the `Format` that stores it."""
    checks.known("format", name, KINDS)
    kind = KINDS[name]
    if dim * kind.bits % 8:
        raise ValueError(
            f"format {name!r} needs a dim that is a multiple of {8 // kind.bits}, not {dim}. "
            "Use 'int8'."
        )
    if name != "fp8":
        checks.unused(
            f"with format {name!r}",
            exponent_bits=(exponent_bits, EXPONENT_BITS),
            exponent_bias=(exponent_bias, EXPONENT_BIAS),
        )
        return Format(kind.stored_as)
    bits = checks.count(exponent_bits, "exponent_bits", minimum=1)
    bias = checks.count(exponent_bias, "exponent_bias")
    # Every code must be a normal float32, as PackedFloat8::Allows in ffi/common/formats.h checks.
    if bits > 7 or bias > 120:
        raise ValueError(
            f"exponent_bits must be at most 7 and exponent_bias at most 120, not {bits} and {bias}."
        )
    return Format(kind.stored_as, exponent_bits=bits, exponent_bias=bias)


def _as_array(value: npt.ArrayLike) -> Array:
    """Returns `value` as an array. A memory map stays on disk, and a JAX array on its device."""
    return value if isinstance(value, np.ndarray | jax.Array) else np.asarray(value)


def _check_remap(remap: npt.ArrayLike, num_rows: int) -> np.ndarray:
    """Returns a remap as int32 `[ids]`, after checking that each entry is -1 or a row."""
    rows = host_arrays.to_int32(np.asarray(remap), "remap", "row")
    if rows.ndim != 1:
        raise ValueError(f"remap must have one entry per id, not shape {rows.shape}.")
    is_bad = (rows < -1) | (rows >= num_rows)
    if is_bad.any():
        i = is_bad.argmax()
        raise ValueError(
            f"remap[{i}] is {rows[i]}, but data has {num_rows:,} rows. Use -1 for a pruned id."
        )
    return rows


@dataclasses.dataclass(frozen=True, eq=False)
class PackedTable:
    """A table in FBGEMM's bytes, on the host. `from_packed` serves it.

    Attributes:
      data: uint8 `[rows, bytes per row]`. Rows may end in any amount of padding.
      format: the name of one of this module's formats, such as `"int4"`.
      dim: the number of values in a row.
      remap: for a pruned table, each id's row of `data` or -1, `[ids]`. A pruned id reads as zeros,
        and counts in a mean's length.
      exponent_bits: the size of an `"fp8"` code's exponent, from 1 to 7.
      exponent_bias: the bias of that exponent, from 0 to 120.

    Raises:
      ValueError: if the rows are too short for the format and dim, or `remap` names a row that
        `data` lacks.
      TypeError: if `data` is not uint8.

    Example:
      >>> kept_rows = jtbe.quant.pack(jnp.ones((2, 8)), "int4").data
      >>> pruned = jtbe.quant.PackedTable(kept_rows, "int4", dim=8, remap=[0, -1, 1])
      >>> pruned.data.shape, pruned.remap.tolist()
      ((2, 8), [0, -1, 1])
    """

    data: Array
    format: str
    dim: int
    remap: npt.ArrayLike | None = None
    _: dataclasses.KW_ONLY
    exponent_bits: int = EXPONENT_BITS
    exponent_bias: int = EXPONENT_BIAS

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", checks.count(self.dim, "dim", minimum=1))
        object.__setattr__(self, "data", _as_array(self.data))
        if self.dim > MAX_DIM:
            raise ValueError(f"dim must be at most {MAX_DIM:,}, not {self.dim:,}.")
        format_of(self)  # This checks the format and its options.
        if self.data.dtype != np.uint8:
            raise TypeError(
                f"data must be uint8, not {self.data.dtype}. For floats, use quant.pack."
            )
        row_bytes = KINDS[self.format].row_bytes(self.dim)
        if self.data.ndim != 2 or self.data.shape[1] < row_bytes:
            raise ValueError(
                f"{self.format} rows of dim {self.dim} take {row_bytes:,} bytes, so data must have "
                f"shape [rows, {row_bytes} or more], not {self.data.shape}."
            )
        if self.remap is not None:
            object.__setattr__(self, "remap", _check_remap(self.remap, len(self.data)))


def format_of(table: PackedTable) -> Format:
    """Returns the `Format` in which a stack stores the table."""
    return stored_format(table.format, table.dim, table.exponent_bits, table.exponent_bias)


@transfers.explicit()
def pack(
    weight: npt.ArrayLike,
    format: str,
    row_alignment: int = 1,
    *,
    exponent_bits: int = EXPONENT_BITS,
    exponent_bias: int = EXPONENT_BIAS,
) -> PackedTable:
    """Encodes floats as FBGEMM does, on the host, a block of rows at a time.

    Args:
      weight: real numbers `[rows, dim]`. It may be a memory map, or an array on a device.
      format: the name of one of this module's formats, such as `"int4"`.
      row_alignment: rows are padded with zeros to a multiple of this many bytes.
      exponent_bits, exponent_bias: as in `PackedTable`, for `"fp8"`. That format clamps values to
        its largest, which is 240 by default.

    Returns:
      A `PackedTable` whose `data` is a NumPy uint8 array `[rows, bytes per row]`.

    Raises:
      ValueError: if a value is NaN, infinite or too large for the format, or a row's codes would
        not fill whole bytes.
      TypeError: if `weight` is not real numbers, or holds int8 or float8 codes.

    Example:
      >>> jtbe.quant.pack(jnp.ones((100, 8)), "int4", row_alignment=16).data.shape
      (100, 16)
    """
    weight = _as_array(weight)
    value_checks.refuse_codes(weight, "weight")
    if not (jnp.issubdtype(weight.dtype, jnp.floating) or weight.dtype.kind in "iu"):
        raise TypeError(f"weight must be real numbers, not {weight.dtype}.")
    if weight.ndim != 2 or not weight.shape[1]:
        raise ValueError(f"weight must have shape [rows, dim], not {weight.shape}.")
    rows, dim = weight.shape
    stored = stored_format(format, dim, exponent_bits, exponent_bias)
    width = KINDS[format].row_bytes(dim)
    padding = -width % checks.count(row_alignment, "row_alignment", minimum=1)
    data = np.zeros((rows, width + padding), np.uint8)
    for block in blocking.blocks(rows, dim, BLOCK_ELEMENTS):
        data[block, :width] = packing.encode_block(
            weight[block], block.start, format, stored, "the weight"
        )
    return PackedTable(data, format, dim, exponent_bits=exponent_bits, exponent_bias=exponent_bias)
