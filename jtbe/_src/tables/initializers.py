"""Decides on which shapes a table's initializer is called.

A large table is made in blocks of rows, each from a key of its own, so that nothing as large as the
table is needed beside it. That means the same as one call on the whole table only if the
initializer treats all rows alike. `_row_dependence.py` finds out whether it does.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtbe._src.layout.structure import Stack, Table
from jtbe._src.storage import (
    blocking,
)
from jtbe._src.tables import row_dependence
from jtbe._src.tables.row_dependence import Depends, Program

# An initializer fills this many elements a call. Its temporaries are several times that.
BLOCK_ELEMENTS = 1 << 20
# The largest table that is made in one call: 1 GiB of float32, on every device.
_WHOLE_ELEMENTS = 1 << 28


@dataclasses.dataclass(frozen=True)
class Initializer:
    """A user's function. Those with equal identities give equal values, and share a compilation."""

    function: Callable[..., Any] = dataclasses.field(compare=False)
    identity: Any

    def __call__(self, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        values = jnp.asarray(self.function(key, shape, jnp.float32))
        if values.shape != shape:
            raise ValueError(
                f"the initializer returned shape {values.shape} when it was asked for {shape}. "
                "To load an array, use Tables.with_weight."
            )
        return values.astype(jnp.float32)


class Calls(NamedTuple):
    """How an initializer is called: on all the table's full blocks, then on one that is shorter."""

    initializer: Initializer
    block: int | None  # The rows of a full block. None if the table has none.
    last: int | None  # The rows of the call after those. Any past the table's end are dropped.


def _trace(initializer: Initializer, key: jax.Array, rows: int, dim: int) -> Program:
    key_type = jax.ShapeDtypeStruct((), key.dtype)
    return Program.of(jax.make_jaxpr(lambda key: initializer(key, (rows, dim)))(key_type))


def _require_one_call(table: Table, block: int) -> None:
    """Raises if a table is too large to be made in one call."""
    if table.rows * table.dim > _WHOLE_ELEMENTS:
        raise ValueError(
            f"the initializer of {table} does not treat all rows alike, or fails on a block of "
            f"{block:,} of them, and a table of over {_WHOLE_ELEMENTS:,} elements is made only in "
            "blocks. Use one such as jax.nn.initializers.normal, then set the table or its special "
            "rows with Tables.with_weight."
        )


def _dependence(
    initializer: Initializer, key: jax.Array, table: Table, block: int, whole: Program | None
) -> Depends:
    """Returns what the values of a table of several blocks depend on, given any trace of it."""
    # JAX traces an axis of size 1 differently from any other.
    rows = block if block > 1 else table.rows + 1
    try:
        part = _trace(initializer, key, rows, table.dim)
    except Exception:
        # It fits only the whole table, or its error comes again from the call on that.
        _require_one_call(table, block)
        return Depends.POSITION
    if whole is None:
        # An initializer that computes in NumPy would allocate the table while it is traced.
        is_costly = part.has_constant_of(rows)
        whole = _trace(initializer, key, 2 * rows if is_costly else table.rows, table.dim)
    if row_dependence.are_comparable(whole, part):
        return row_dependence.find(whole, part)
    # It takes other steps at the table's size. What it does with a block may still be seen.
    return row_dependence.find(_trace(initializer, key, rows + 1, table.dim), part) | Depends.SIZE


def _trace_if_padded_alike(
    initializer: Initializer, key: jax.Array, exact: Program, rows: int, size: int, dim: int
) -> Program | None:
    """Returns the trace at `size` rows, if its first `rows` are those of `exact`, on that many."""
    if not row_dependence.is_elementwise(exact) or not _draws_by_position(key):
        return None
    if size == rows:
        return exact
    try:
        padded = _trace(initializer, key, size, dim)
    except Exception:
        # It need not accept any shape but its table's.
        return None
    return padded if row_dependence.only_adds_rows(padded, exact) else None


def _draws_by_position(key: jax.Array) -> bool:
    """Whether an element's random bits depend on its index alone, and not on the array's size."""
    return jax.threefry_partitionable.value and jax.random.key_impl(key) == "threefry2x32"


def plan(
    function: Callable[..., Any], key: jax.Array, stack: Stack, table: Table
) -> Calls | Program:
    """Returns the calls that fill a table, or the trace of the one call that has been made for it.

    Raises:
      ValueError: if the initializer needs the whole table at once, and that is too large.
    """
    initializer = Initializer(function, function)
    block = max(1, BLOCK_ELEMENTS // table.dim)
    whole = None
    if table.rows * table.dim <= _WHOLE_ELEMENTS:
        # A generator on the host moves on with each call. So the first call is the table's own,
        # and if that gives rows from the host, there is no other.
        whole = _trace(initializer, key, table.rows, table.dim)
        # Rows that it only draws from can serve blocks too.
        gathers = any(eqn.primitive.name == "gather" for eqn in whole.equations())
        if whole.has_distinct_rows(table.rows) and (table.rows <= block or not gathers):
            return whole
    depends = Depends.NOTHING
    if table.rows > block:
        depends = _dependence(initializer, key, table, block, whole)
    if Depends.POSITION in depends:
        _require_one_call(table, block)
        return Calls(initializer, None, table.rows)
    if Depends.SIZE in depends:
        warnings.warn(
            f"the initializer of {table} is called on blocks of {block:,} rows, and may depend on "
            "the row count or on other rows, as glorot_uniform does. It then sees a block's, not "
            "the table's. State the scale, as in jax.nn.initializers.normal(stddev), or call it "
            "on the whole shape and pass the result to Tables.with_weight.",
            stacklevel=1,
        )
    full, last = (block if table.rows >= block else None), table.rows % block
    if not last:
        return Calls(initializer, full, None)
    # With the last call padded to one of a few sizes, tables of any row count share a program.
    size = blocking.padded_size(stack, last, BLOCK_ELEMENTS)
    exact = whole if whole and not full else _trace(initializer, key, last, table.dim)
    padded = _trace_if_padded_alike(initializer, key, exact, last, size, table.dim)
    if padded is None:
        return Calls(initializer, full, last)
    # So do the tables that each have a `normal(0.1)` of their own.
    traces = [_trace(initializer, key, full, table.dim)] if full else []
    if all(map(row_dependence.is_elementwise, traces)):
        identity = tuple(program.fingerprint() for program in [*traces, padded])
        initializer = Initializer(function, identity)
    return Calls(initializer, full, size)
