"""Declares the arrays of a stack.

Code that makes, shards, caches, resets or saves a stack asks these declarations what to do with
each array. So a new kind of per-row array needs only an entry in `_per_row_arrays`.

The names and shapes are a stored format, since Orbax saves the leaves of `Tables`.
"""

import dataclasses
import enum
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jtbe._src.base import abi
from jtbe._src.layout.index import NO_WORD
from jtbe._src.optimizers.record import DECAY_SLOT, Slot

if TYPE_CHECKING:
    from jtbe._src.layout.structure import Stack

# The lines in each set of a cache.
WAYS = abi.WAYS

REMAP = "remap"
USES = "uses"
TAGS = "cache_tags"
STAMPS = "cache_stamps"
CLOCK = "cache_clock"
ID_HIGH = "id_high"
ID_LOW = "id_low"
LAST = "last"
COUNT = "count"
CHANGED_AT = "changed_at"

# The names under which a state dict holds each of the formats' arrays of scales.
_SCALE_COLUMNS = {"scale": ("scale",), "scale_bias": ("scale", "bias")}


class Role(enum.Enum):
    """What an array is for."""

    # These have an entry for each stored row.
    WEIGHT = enum.auto()  # The rows' values, or their codes.
    SCALE = enum.auto()  # What turns a row's codes into values.
    SLOT = enum.auto()  # The optimizer's state.
    CHANGE_STAMP = enum.auto()  # When the row last changed. See change_stamps.py.
    ROW_STATE = enum.auto()  # Anything else that belongs to a row. The kernels never see it.
    CACHE_POLICY = enum.auto()  # The same, but `reset_cache` resets it, and `reset_rows` does not.
    INDEX = enum.auto()  # Which raw id a dynamic table's row holds. It is always on the device.
    # These do not.
    REMAP = enum.auto()  # The stored row of each id of a pruned table, or -1.
    CACHE = enum.auto()  # A cache's lines, and its record of what they hold.


@dataclasses.dataclass(frozen=True)
class StackArray:
    """One array of a stack.

    Attributes:
      name: its key among the stack's arrays, and in a state dict.
      role: what it is for.
      dtype: the type of its elements.
      row_shape: its shape after the first axis, in the whole stack and not in a column shard.
      length: the size of its first axis. None means an entry for each stored row. Such an array is
        sharded with the rows, and unless it is of an index, a cache line holds a row of it.
      initial: the value that a new or reset entry has.
      splits_columns: whether column shards divide it. If not, each of them has a copy.
      is_replicated: whether every device of a mesh has all of it.
      on_host: whether it lies in host memory. `declare` sets this from the stack's memory.
      is_saved: whether state dicts and checkpoints hold it. Checkpoints also hold change stamps.
      saved_columns: if any, they hold it as float32 columns `[rows, 1]` under these names, which
        broadcast over a row.
      is_read_by_lookup: whether the lookup's kernel takes it.
    """

    name: str
    role: Role
    dtype: DTypeLike
    row_shape: tuple[int, ...] = ()
    _: dataclasses.KW_ONLY
    length: int | None = None
    initial: float = 0
    splits_columns: bool = False
    is_replicated: bool = False
    on_host: bool = False
    is_saved: bool = True
    saved_columns: tuple[str, ...] = ()
    is_read_by_lookup: bool = False

    @property
    def is_per_row(self) -> bool:
        return self.length is None

    def full(self, rows: int) -> jax.Array:
        """Returns so many rows of it with their initial value."""
        return jnp.full((rows, *self.row_shape), self.initial, self.dtype)


def lines_name(name: str) -> str:
    """Returns the name of the array in which a cache keeps its rows of a per-row array."""
    return f"cache_{name}"


def _format_arrays(stack: "Stack") -> Iterator[StackArray]:
    """Yields the weight, and any array of scales that the stack's format has."""
    (_, weight), *scales = stack.format.arrays(1, stack.dim).items()
    yield StackArray(
        "weight",
        Role.WEIGHT,
        weight.dtype,
        weight.shape[1:],
        splits_columns=True,
        is_read_by_lookup=True,
    )
    for name, scale in scales:
        yield StackArray(
            name,
            Role.SCALE,
            scale.dtype,
            scale.shape[1:],
            saved_columns=_SCALE_COLUMNS[name],
            is_read_by_lookup=True,
        )


def _slot_array(stack: "Stack", slot: Slot) -> StackArray:
    if slot.kind == "other":
        dtype = jnp.dtype(slot.dtype)
        return StackArray(slot.name, Role.SLOT, dtype, (slot.size,), initial=slot.initial)
    if slot.kind == "element":
        dtype = jnp.dtype(slot.dtype or (jnp.bfloat16 if stack.has_bfloat16_slots else jnp.float32))
        return StackArray(
            slot.name, Role.SLOT, dtype, (stack.dim,), initial=slot.initial, splits_columns=True
        )
    return StackArray(
        slot.name,
        Role.SLOT,
        jnp.int32 if slot.kind == "count" else jnp.float32,
        initial=slot.initial,
        is_read_by_lookup=stack.decays and slot.name == DECAY_SLOT,
    )


def _per_row_arrays(stack: "Stack") -> Iterator[StackArray]:
    """Yields the arrays that have an entry for each stored row. The kernels' own come first."""
    yield from _format_arrays(stack)
    for slot in stack.rule.slots:
        yield _slot_array(stack, slot)
    if stack.has_stamps:
        yield StackArray(CHANGED_AT, Role.CHANGE_STAMP, jnp.uint32, is_saved=False)
    if stack.policy == "lfu":
        # How often each row has been prefetched.
        yield StackArray(USES, Role.CACHE_POLICY, jnp.int32, is_saved=False)


def _index_arrays(stack: "Stack") -> Iterator[StackArray]:
    """Yields the index of a dynamic stack. ffi/common/index.h describes it."""
    if stack.index is None:
        return
    for name in (ID_HIGH, ID_LOW):
        yield StackArray(name, Role.INDEX, jnp.uint32, initial=int(NO_WORD))
    if stack.index != "ids":
        yield StackArray(LAST, Role.INDEX, jnp.uint32)
    if stack.index == "counts":
        yield StackArray(COUNT, Role.INDEX, jnp.uint32)


def _cache_arrays(stack: "Stack", per_row: list[StackArray]) -> Iterator[StackArray]:
    """Yields the arrays of one device's cache, in the order that the kernels take them."""
    for array in per_row:
        yield StackArray(
            lines_name(array.name),
            Role.CACHE,
            array.dtype,
            array.row_shape,
            length=stack.lines,
            splits_columns=array.splits_columns,
            is_saved=False,
        )
    # One more than the row in each line, or zero if the line is empty.
    yield StackArray(TAGS, Role.CACHE, jnp.int32, (WAYS,), length=stack.sets, is_saved=False)
    # The clock at each line's last prefetch.
    yield StackArray(STAMPS, Role.CACHE, jnp.int32, (WAYS,), length=stack.sets, is_saved=False)
    # It counts prefetches.
    yield StackArray(CLOCK, Role.CACHE, jnp.int32, length=1, is_saved=False)


def _in_its_memory(stack: "Stack", array: StackArray) -> StackArray:
    is_large_slot = array.role is Role.SLOT and array.splits_columns
    if stack.memory == "host" or (stack.memory == "host_slots" and is_large_slot):
        return dataclasses.replace(array, on_host=True)
    return array


def declare(stack: "Stack") -> dict[str, StackArray]:
    """Returns all of a stack's arrays by name, in the order that the kernels take them."""
    per_row = [_in_its_memory(stack, array) for array in _per_row_arrays(stack)]
    arrays = [*per_row, *_index_arrays(stack)]
    if stack.kept_rows is not None:
        arrays.append(
            StackArray(
                REMAP,
                Role.REMAP,
                jnp.int32,
                length=stack.id_count,
                is_replicated=True,
                is_read_by_lookup=True,
            )
        )
    if stack.sets:
        arrays += _cache_arrays(stack, per_row)
    return {array.name: array for array in arrays}
