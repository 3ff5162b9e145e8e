"""Restores tables from a checkpoint's files. Every host makes the same calls."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter, transfers
from jtbe._src.checkpoint import all_hosts, chains, index_file, saving
from jtbe._src.checkpoint.all_hosts import Failures
from jtbe._src.checkpoint.chains import Chain, TableReader
from jtbe._src.checkpoint.folders import Folder
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import streaming
from jtbe._src.storage.streaming import TableSource
from jtbe._src.tables.pytree import Tables


def _source(chain: Chain, layout: Layout, table: Table, failures: Failures) -> TableSource:
    stack = layout.stacks[table.stack]
    reader = TableReader(chain, stack, table)
    names = [name for name in stack.moved_names() if name in reader.stored_names]

    def read_block(span: slice) -> Mapping[str, np.ndarray | None]:
        with failures.catching():
            stored = reader.read_stored(span)
            return {name: stored[name] for name in names}
        # This host has failed, and goes on with zeros for the sake of the collectives.
        return dict.fromkeys(names)

    def read_whole(name: str) -> np.ndarray:
        # An error is raised at once, since JAX requires that hosts replicate equal values.
        with all_hosts.together():
            return reader.read_whole(name)

    return TableSource(read_block, names, read_whole)


def from_chain(chain: Chain, layout: Layout, default_seed: jax.Array) -> Tables:
    """Returns a checkpoint's tables in a layout. If any host fails, all raise."""
    index, failures = chain[-1], Failures()
    index_file.require_same_tables(index, layout)
    fields: dict[str, Any] = {
        "max_counter": None,
        "seed": spmd.replicated(layout.mesh_config, default_seed),
    }
    fields |= index_file.fields_of(index, layout)
    stacks = streaming.write_tables(layout, lambda table: _source(chain, layout, table, failures))
    failures.finish()
    return Tables(stacks, layout=layout, **fields)


@transfers.explicit()
def read(folder: Folder, like: Tables) -> Tables:
    """Returns the checkpoint's tables in the layout of `like`."""
    saving.wait_for_background()
    has_seed = isinstance(like.seed, jax.Array) and not like.seed.is_deleted()
    seed = jnp.copy(like.seed) if has_seed else exact_counter.zeros()
    return from_chain(chains.read(folder, index_file.subject_of(like.layout)), like.layout, seed)
