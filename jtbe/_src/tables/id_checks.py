"""Checks the ids that users give to the methods of `Tables`."""

import jax
import numpy as np
from numpy.typing import ArrayLike

from jtbe._src.base import tracing
from jtbe._src.base.types import Array
from jtbe._src.inputs import raw
from jtbe._src.inputs.csr import as_int32
from jtbe._src.inputs.raw import RawIds
from jtbe._src.layout.structure import Table


def required_raw(table: Table, ids: object) -> RawIds:
    """Returns a dynamic table's ids, which must be `RawIds`."""
    return raw.required(ids, f"the dynamic table {table.name!r}")


def require_distinct(table: Table, ids: Array | RawIds) -> None:
    """Raises if an id repeats, unless the ids are traced. Padding may."""
    if not tracing.is_traced(ids):
        values = raw.signed(ids)
        if np.unique(values[values != -1]).size != (values != -1).sum():
            raise ValueError(f"table {table.name!r}: ids repeat. Give each row once.")


def row_numbers(table: Table, ids: ArrayLike | RawIds, lowest: int = 0) -> Array:
    """Returns the ids as int32. Unless they are traced, it raises for one outside the table."""
    if isinstance(ids, RawIds):
        words = raw.checked(ids, f"table {table.name!r}")
        ids = raw.narrowed(words) if tracing.is_traced(words) else raw.signed(words)
    array = as_int32(ids, f"table {table.name!r}")
    if isinstance(array, jax.core.Tracer):
        return array
    array = np.asarray(array)
    bad = array[(array < lowest) | (array >= table.rows)]
    if bad.size:
        raise ValueError(f"id {bad[0]} is outside {table}. Ids run from 0 to rows - 1.")
    return array
