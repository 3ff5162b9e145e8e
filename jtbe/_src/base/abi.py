"""The enums, structs, constants and optimizer rules that Python shares with the C++ kernels.

C++ is their only source. `jtbe._cpu` describes them by name (see ffi/cpu/abi.h), so nothing in
Python depends on the order of an enum's values or of a struct's fields. A struct travels to a
kernel as one row of a matrix of 32-bit words.
"""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jtbe._src.base.types import Array

_WORD_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Enum:
    """A C++ enum, whose value `kTwoWords` is named `"two_words"` here.

    Attributes:
      names: the name of each value, at the index that is that value.
    """

    names: tuple[str, ...]

    def __getitem__(self, name: str) -> int:
        """Returns the value with this name."""
        return self.names.index(name)


@dataclasses.dataclass(frozen=True)
class Struct:
    """A C++ struct, with conversions between its fields and rows of words.

    Attributes:
      dtype: the structured dtype with the same layout.
    """

    dtype: np.dtype

    @property
    def names(self) -> tuple[str, ...]:
        return self.dtype.names or ()

    @property
    def words(self) -> int:
        return self.dtype.itemsize // _WORD_BYTES

    def columns(self, name: str) -> slice:
        """Returns the words of a row that hold a field."""
        assert self.dtype.fields is not None
        field, offset = self.dtype.fields[name][:2]
        return slice(offset // _WORD_BYTES, (offset + field.itemsize) // _WORD_BYTES)

    def pack(self, count: int, /, **fields: ArrayLike) -> np.ndarray:
        """Returns `count` structs as uint32 `[count, words]`.

        Every field must be given, as one value per struct or as one for them all.
        """
        if fields.keys() != set(self.names):
            raise TypeError(f"the struct has the fields {self.names}, not {tuple(fields)}.")
        structs = np.zeros(count, self.dtype)
        for name, value in fields.items():
            structs[name] = value
        return structs.view(np.uint32).reshape(count, self.words)

    def read(self, rows: Array, name: str) -> jax.Array:
        """Returns a field of `rows` `[..., words]` in its own type, as `[..., its words]`."""
        return jax.lax.bitcast_convert_type(rows[..., self.columns(name)], self.dtype[name].base)

    def to_words(self, name: str, value: Array | float) -> jax.Array:
        """Returns the uint32 bits of a value, after converting it to a field's type."""
        typed = jnp.asarray(value, self.dtype[name].base)
        return jax.lax.bitcast_convert_type(typed, jnp.uint32)

    def with_traced(self, rows: np.ndarray, /, **fields: Array) -> jax.Array:
        """Returns constant `rows` `[n, words]` with some fields replaced, each `[n, its words]`."""
        blocks = {
            self.columns(name).start: self.to_words(name, value) for name, value in fields.items()
        }
        return jnp.asarray(with_columns(rows, blocks))

    def replace(self, rows: Array, /, **values: Array | float) -> jax.Array:
        """Returns `rows` `[n, words]` with these fields replaced, each a scalar or `[n, 1]`."""
        blocks = {
            self.columns(name).start: jnp.full((len(rows), 1), self.to_words(name, value))
            for name, value in values.items()
        }
        return jnp.asarray(with_columns(rows, blocks))


def with_columns(rows: Array, blocks: Mapping[int, Array]) -> Array:
    """Returns a matrix with blocks of columns replaced, each given by its first column.

    It is one concatenation, which XLA fuses with the blocks' own computation.
    """
    if not blocks:
        return rows
    pieces: list[Array] = []
    end = 0
    for start in sorted(blocks):
        if start > end:
            pieces.append(rows[:, end:start])
        pieces.append(blocks[start])
        end = start + blocks[start].shape[1]
    if end < rows.shape[1]:
        pieces.append(rows[:, end:])
    return jnp.concatenate(pieces, axis=1)


class NativeRule(NamedTuple):
    """An optimizer's rule in ffi/common/optimizers.h.

    Attributes:
      id: the number by which a `StackSpec` selects it.
      slots: the kind of each of its slots.
      settings: the layout of its `Settings`.
      decays: whether the kernels' lookups apply the decay that its rows have missed.
    """

    id: int
    slots: tuple[str, ...]
    settings: Struct
    decays: bool


_DESCRIPTION = importlib.import_module("jtbe._cpu").describe_abi()


def _enum(name: str) -> Enum:
    return Enum(tuple(_DESCRIPTION["enums"][name]))


def _struct(name: str) -> Struct:
    return Struct(np.dtype(_DESCRIPTION["structs"][name]))


BOUNDS = _enum("Bounds")
BOUNDS_ERROR_KIND = _enum("BoundsErrorKind")
CACHE_COUNTER = _enum("CacheCounter")
FORMAT = _enum("Format")
ID_BATCH_FLAG = _enum("IdBatchFlag")
INDEX_COUNTER = _enum("IndexCounter")
POOLING = _enum("Pooling")
RATE_MODE = _enum("RateMode")

BLOCK_COPY = _struct("BlockCopy")
CALL_SIZES = _struct("CallSizes")
FILL = _struct("Fill")
HYPER = _struct("Hyper")
POLICY = _struct("Policy")
ROUTE_SPEC = _struct("RouteSpec")
SEGMENT = _struct("Segment")
STACK_SPEC = _struct("StackSpec")
TABLE = _struct("Table")
WINDOW = _struct("Window")

ABSENT: int = _DESCRIPTION["constants"]["kAbsent"]
BUFFER_BYTES: int = _DESCRIPTION["constants"]["kBufferBytes"]
COUNTER_DIGITS: int = _DESCRIPTION["constants"]["kCounterDigits"]
ELSEWHERE: int = _DESCRIPTION["constants"]["kElsewhere"]
LARGEST_SCALED: float = _DESCRIPTION["constants"]["kLargestScaled"]
MAX_DIM: int = _DESCRIPTION["constants"]["kMaxDim"]
MAX_IDS: int = _DESCRIPTION["constants"]["kMaxIds"]
MAX_USES: int = _DESCRIPTION["constants"]["kMaxUses"]
RANGE_FIELDS: int = _DESCRIPTION["constants"]["kRangeFields"]
SET_ROWS: int = _DESCRIPTION["constants"]["kSetRows"]
SETS_PER_GROUP: int = _DESCRIPTION["constants"]["kSetsPerGroup"]
WAYS: int = _DESCRIPTION["constants"]["kWays"]

RULES: Mapping[str, NativeRule] = {
    name: NativeRule(
        id=rule["id"],
        slots=tuple(rule["slots"]),
        settings=Struct(np.dtype(rule["settings"])),
        decays=rule["decays"],
    )
    for name, rule in _DESCRIPTION["rules"].items()
}
