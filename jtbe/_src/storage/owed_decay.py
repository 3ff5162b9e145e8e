"""The global weight decay that rows have yet to take, for copies of what lookups give."""

import functools

import jax
import numpy as np

from jtbe._src.kernels import hyperparams
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.storage.state_dicts import TablesState


@functools.partial(jax.jit, static_argnums=(0, 1))
def _factors(
    layout: Layout,
    key: str,
    table_index: int,
    state: tuple[jax.Array, jax.Array, jax.Array],
    prev_iter: jax.Array,
) -> jax.Array:
    hyper = hyperparams.current(layout, *state, max_counter=None)
    return hyperparams.missed_decay(layout.stacks[key].rule, hyper[None, table_index], prev_iter)


def factors(tables: TablesState, table: Table, prev_iter: np.ndarray) -> np.ndarray:
    """Returns what a lookup multiplies each row by, `[n, 1]`, given the rows' `DECAY_SLOT`."""
    state = tables.step, tables.rates, tables.seed
    return np.asarray(_factors(tables.layout, table.stack, table.index, state, prev_iter))
