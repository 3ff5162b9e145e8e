"""Decides on which shapes a table's initializer is called.

A large table is made in blocks of rows, each from a key of its own, so that nothing as large as the
table is needed beside it. That means the same as one call on the whole table only if the
initializer treats all rows alike. `row_dependence.py` finds out whether it does.
"""

import dataclasses
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jtbe._src.layout.structure import Stack, Table
from jtbe._src.storage import blocking
from jtbe._src.tables import row_dependence
from jtbe._src.tables.row_dependence import Depends, Trace

# An initializer fills this many elements per call. Its temporaries are several times that.
BLOCK_ELEMENTS = 1 << 20
# The largest table that is made in one call: 1 GiB of float32, on every device.
_WHOLE_ELEMENTS = 1 << 28

# It takes a key, a shape and a dtype, as those of `jax.nn.initializers` do.
InitializerFunction = Callable[[jax.Array, tuple[int, int], DTypeLike], ArrayLike]


@dataclasses.dataclass(frozen=True)
class Initializer:
    """Wraps a user's function. Those of equal identity give equal values, and compile only once."""

    function: InitializerFunction = dataclasses.field(compare=False)
    identity: Hashable

    def __call__(self, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        """Returns the function's values as float32, after checking their shape."""
        values = jnp.asarray(self.function(key, shape, jnp.float32))
        if values.shape != shape:
            raise ValueError(
                f"the initializer returned shape {values.shape} when it was asked for {shape}. "
                "To load an array, use Tables.with_weight."
            )
        return values.astype(jnp.float32)


class Calls(NamedTuple):
    """Says how an initializer is called: on each of a table's full blocks, then on the rest."""

    initializer: Initializer
    block: int | None  # The rows of a full block. None if the table has none.
    last: int | None  # The rows of the call after those. Any past the table's end are dropped.


def choose_calls(
    function: InitializerFunction, key: jax.Array, stack: Stack, table: Table
) -> Calls | Trace:
    """Decides how an initializer fills a table. It warns if blocks may differ from the whole.

    Args:
      function: the table's initializer.
      key: any key of the type that it will be called with.
      stack: the stack that holds the table.
      table: the table to fill.

    Returns:
      The calls to make. If the initializer made the table's rows on the host while it was traced,
      it must not be called again, and the result is that trace.

    Raises:
      ValueError: if the initializer needs the whole table at once, and that is too large.
    """
    initializer = Initializer(function, identity=function)
    block = _block_rows(table)
    whole = None
    if table.rows * table.dim <= _WHOLE_ELEMENTS:
        # A generator on the host moves on with each call. So the first call is the table's own,
        # and if that gives rows from the host, there is no other.
        whole = _trace(initializer, key, table.rows, table.dim)
        # Rows that it only draws from can serve blocks too.
        if whole.has_distinct_rows(table.rows) and (table.rows <= block or not whole.gathers()):
            return whole
    if table.rows > block:
        depends = _dependence(initializer, key, table, whole)
        if Depends.POSITION in depends:
            _require_fits_one_call(table)
            return Calls(initializer, block=None, last=table.rows)
        if Depends.SIZE in depends:
            warnings.warn(
                f"the initializer of {table} is called on blocks of {block:,} rows, and may depend "
                "on the row count or on other rows, as glorot_uniform does. It then sees a "
                "block's, not the table's. State the scale, as in "
                "jax.nn.initializers.normal(stddev), or call it on the whole shape and pass the "
                "result to Tables.with_weight.",
                stacklevel=1,
            )
    return _calls_on_blocks(initializer, key, stack, table, whole)


def _block_rows(table: Table) -> int:
    return max(1, BLOCK_ELEMENTS // table.dim)


def _trace(initializer: Initializer, key: jax.Array, rows: int, dim: int) -> Trace:
    key_type = jax.ShapeDtypeStruct((), key.dtype)
    return Trace.of(jax.make_jaxpr(lambda key: initializer(key, (rows, dim)))(key_type))


def _require_fits_one_call(table: Table) -> None:
    """Raises if a table is too large to be made in one call."""
    if table.rows * table.dim > _WHOLE_ELEMENTS:
        raise ValueError(
            f"the initializer of {table} does not treat all rows alike, or fails on a block of "
            f"{_block_rows(table):,} of them, and a table of over {_WHOLE_ELEMENTS:,} elements is "
            "made only in blocks. Use one such as jax.nn.initializers.normal, then set the table "
            "or its special rows with Tables.with_weight."
        )


def _dependence(
    initializer: Initializer, key: jax.Array, table: Table, whole: Trace | None
) -> Depends:
    """Returns what the values of a table of several blocks depend on, given any trace of it."""
    rows = _block_rows(table)
    if rows == 1:
        # JAX traces an axis of size 1 differently from any other.
        rows = table.rows + 1
    try:
        block = _trace(initializer, key, rows, table.dim)
    except Exception:
        # It fits only the whole table, or its error comes again from the call on that.
        _require_fits_one_call(table)
        return Depends.POSITION
    if whole is None:
        # An initializer that computes in NumPy would allocate the table while it is traced.
        is_costly = block.has_constant_of(rows)
        whole = _trace(initializer, key, 2 * rows if is_costly else table.rows, table.dim)
    if row_dependence.are_comparable(whole, block):
        return row_dependence.find(whole, block)
    # It does other operations at the table's size. What it does with a block may still be seen.
    return row_dependence.find(_trace(initializer, key, rows + 1, table.dim), block) | Depends.SIZE


def _calls_on_blocks(
    initializer: Initializer, key: jax.Array, stack: Stack, table: Table, whole: Trace | None
) -> Calls:
    """Returns calls that fill a table block by block, and that other tables share if they can."""
    num_blocks, last = divmod(table.rows, _block_rows(table))
    block = _block_rows(table) if num_blocks else None
    if not last:
        return Calls(initializer, block, last=None)

    # With the last call padded to one of a few sizes, tables of any row count share a program.
    padded_rows = blocking.padded_size(stack, last, BLOCK_ELEMENTS)
    if whole is not None and block is None:
        exact = whole
    else:
        exact = _trace(initializer, key, last, table.dim)
    padded = _trace_if_padded_alike(initializer, key, exact, last, padded_rows, table.dim)
    if padded is None:
        return Calls(initializer, block, last)

    # So do the tables that each have a `normal(0.1)` of their own, once their traces identify them.
    traces = [padded] if block is None else [_trace(initializer, key, block, table.dim), padded]
    if block is None or row_dependence.is_elementwise(traces[0]):
        identity = tuple(trace.fingerprint() for trace in traces)
        initializer = Initializer(initializer.function, identity)
    return Calls(initializer, block, last=padded_rows)


def _trace_if_padded_alike(
    initializer: Initializer, key: jax.Array, exact: Trace, rows: int, padded_rows: int, dim: int
) -> Trace | None:
    """Returns the trace at `padded_rows`, if it starts with the `rows` that `exact` gives."""
    if not row_dependence.is_elementwise(exact) or not _draws_by_position(key):
        return None
    if padded_rows == rows:
        return exact
    try:
        padded = _trace(initializer, key, padded_rows, dim)
    except Exception:
        # It need not accept any shape but its table's.
        return None
    return padded if row_dependence.only_adds_rows(padded, exact) else None


def _draws_by_position(key: jax.Array) -> bool:
    """Returns whether an element's random bits depend on its index, and not on the array's size."""
    return jax.threefry_partitionable.value and jax.random.key_impl(key) == "threefry2x32"
