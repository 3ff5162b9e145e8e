"""How a tracked table records when its rows were written. It is a stored format.

The time of a write is one more than the step count before it, whether a step or a setter makes it.
So the rows that have changed since the count was `n` are those with a time beyond `n`.

A fixed table has a stamp for each row: a uint32 with the low 31 bits of its time. Its top bit says
that a step wrote it, and not a setter. A row that has never been written has zero.
ffi/common/hyper.h has the C++ side.

A dynamic table needs no stamps, since its index has the time `last` of each row's latest update. A
row that is emptied keeps the time of that there. But a row that is set counts as used in the
latest update, which is one too early, so the table's counter `SET_AT` has its latest setter's time.

A write of a whole table touches neither, and sets the table's counter `REWRITTEN_AT`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter

REWRITTEN_AT = "rewritten_at"
SET_AT = "set_at"
COUNTERS = REWRITTEN_AT, SET_AT

TRAINED = np.uint32(1 << 31)
_PERIOD = 1 << 31


def of_update(step_stamp: jax.Array) -> jax.Array:
    """Returns the stamps of trained rows, given the int32 `Clock.stamp` of their step."""
    return jax.lax.bitcast_convert_type(step_stamp, jnp.uint32) | TRAINED


def time_of_setter(step: jax.Array) -> jax.Array:
    """Returns the time of a write after so many steps. Both are exact counters."""
    return exact_counter.add(step, 1)


def of_setter(step: jax.Array) -> jax.Array:
    """Returns the stamp of a row that is set after so many steps, given as an exact counter."""
    low, _ = exact_counter.words(time_of_setter(step))
    return low & ~TRAINED


def are_after(stamps: np.ndarray, since: int, step: int) -> np.ndarray:
    """Returns whether each stamp, or each `last` of an index, may be of a time beyond `since`.

    A time that lies a multiple of 2**31 steps before such a one passes too, which is harmless.
    """
    ages = (np.uint32((step + 1) % _PERIOD) - stamps) & ~TRAINED
    return ages < min(step + 1 - since, _PERIOD)
