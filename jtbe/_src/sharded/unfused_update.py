"""A step on one device's share of a stack whose rule has no kernel, as an optax one has none.

A kernel sums the gradient of each distinct row. Then a loop takes those rows a chunk at a time: it
reads them where they live, runs the rule in XLA, and writes them back in place.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtbe._src.base import abi, ordering
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import xla_update
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.sharded.gradient_lists import Chunk, GradientLists
from jtbe._src.storage import column_split, residency

# A stack's arrays, and the rows of the latest chunk.
_State = tuple[Arrays, Arrays]


def _whole_rows(stack: Stack, name: str, rows: jax.Array) -> jax.Array:
    """Returns all the columns of some rows, given this device's."""
    if not stack.declared[name].splits_columns:
        return rows

    def gather(bits: jax.Array) -> jax.Array:
        return collectives.all_gather(bits[:, None], stack.placement.column_axes, axis=1)

    return column_split.join(stack, name, collectives.as_bits(gather, rows))


def _step_rows(
    whole: Stack, old: Arrays, hyper: jax.Array, numbers: jax.Array, grads: jax.Array
) -> Arrays:
    """Does `xla_update.step`. A rule may mix a row's columns, so each column shard steps all."""
    if not whole.placement.column_axes:
        return xla_update.step(whole, old, hyper, numbers, grads)
    old = {name: _whole_rows(whole, name, rows) for name, rows in old.items()}
    new = xla_update.step(whole, old, hyper, numbers, _whole_rows(whole, "weight", grads))
    column_shard = spmd.index(whole.placement.column_axes)
    return {name: column_split.split(whole, name, new[name])[:, column_shard] for name in new}


def step(
    mesh_config: MeshConfig | None,
    whole: Stack,
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
) -> Arrays:
    """Returns this device's arrays of a stack after a step. It checks no bounds.

    Args:
      whole: the whole stack.
      layout, stacks, hyper, id_batches, cotangents, token: as for `primitives.update`.
    """
    stack = layout.stacks[whole.key]
    gradients = GradientLists(mesh_config, whole, layout, hyper, id_batches, cotangents)
    hyper = jnp.asarray(abi.HYPER.replace(hyper, first_column=0))
    first_rows = jnp.array([table.first_row for table in layout.tables.values()], jnp.int32)

    def step_chunk(chunk: Chunk, state: _State) -> _State:
        arrays, old = state
        old = residency.get_into(layout, stack, arrays, chunk.rows, old)
        # XLA leaves out the words that the rule does not read only if each is gathered by itself.
        rows_hyper = jnp.stack([word[chunk.tables] for word in hyper.T], axis=1)
        numbers = chunk.rows - first_rows[chunk.tables]
        new = _step_rows(whole, old, rows_hyper, numbers, chunk.gradients)
        # A rule need not use every old value, and yet each must be read before any is written.
        is_read = token + ordering.token_of_results(old)
        return residency.put(layout, stack, arrays, chunk.rows, new, is_read), old

    # Each chunk is read over the one before it, which spares filling new arrays with zeros.
    arrays = dict(stacks[whole.key])
    per_row = {name: arrays[name] for name in stack.per_row_names() if name in arrays}
    start: _State = arrays, residency.zero_rows(per_row, gradients.chunk_rows)
    stepped, _ = gradients.fold(step_chunk, start)
    return stepped
