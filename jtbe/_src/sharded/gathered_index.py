"""Finds and claims raw ids on a small mesh, by showing every device all of them.

A device answers for the ids of its own groups. It gives any other id a negative row, so the largest
answer is the right one. That needs no sort and no queue, but a device's work grows with the mesh,
which is why larger meshes use `id_exchange.py`. These functions run on each device.
"""

import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.types import Array, Axes, Stacks, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import policies, primitives
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import index_shard

# With devices that share two cores, gathering is faster than the exchange at 4, and level at 8.
MOST_DEVICES = 4


def serves(layout: Layout) -> bool:
    """Returns whether the tables lie on a mesh that is small enough."""
    return layout.mesh_config is not None and layout.mesh_config.mesh.size <= MOST_DEVICES


def _local_layout(layout: Layout, keys: Collection[str]) -> Layout:
    """Returns the collection with no mesh, and with one device's share of some of its stacks."""
    stacks = {key: layout.stacks[key].local for key in keys}
    tables = {table.name: table for stack in stacks.values() for table in stack.tables}
    return dataclasses.replace(
        layout,
        tables={**layout.tables, **tables},
        stacks={**layout.stacks, **stacks},
        mesh_config=None,
    )


def _gathered(id_batch: IdBatch, axes: Axes) -> IdBatch:
    """Returns an id batch with a new leading axis, which has each device's share as a shard."""
    return jax.tree.map(lambda array: collectives.all_gather(array[None], axes), id_batch)


class GatheredIds:
    """The raw ids of all the devices, and their rows.

    Args:
      stacks: this device's share of the dynamic stacks in which to look.
      id_batches: this device's share of each.
      split_axes: the mesh axes that split each of those.
    """

    def __init__(
        self,
        layout: Layout,
        stacks: Stacks,
        id_batches: Sequence[IdBatch],
        split_axes: Sequence[Axes],
    ) -> None:
        self._layout, self._stacks, self._split_axes = layout, stacks, split_axes
        self._local_layout = _local_layout(layout, stacks)
        self._id_batches = [_gathered(*pair) for pair in zip(id_batches, split_axes, strict=True)]
        index = {key: {name: stacks[key][name] for name in (ID_HIGH, ID_LOW)} for key in stacks}
        own = self._own(policies.fixed(layout))
        _, rows = primitives.find(self._local_layout, index, own, self._id_batches)
        self._rows = self._agreed(rows)

    def _own(self, all_policies: Array) -> jax.Array:
        """Returns the policies with this device's share of each table."""
        own = jnp.asarray(all_policies)
        for key in self._stacks:
            stack = self._layout.stacks[key]
            indices = np.array([table.index for table in stack.tables])
            own = own.at[indices].set(index_shard.own_policies(stack, all_policies))
        return own

    def _agreed(self, answers: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Returns the largest of the local shards' answers for each id."""
        placements = [self._layout.stacks[key].placement for key in self._stacks]
        axes = tuple(dict.fromkeys(axis for each in placements for axis in each.local_shard_axes))
        return [collectives.reduce(jax.lax.pmax, rows, axes) for rows in answers]

    def own_rows(self) -> tuple[jax.Array, ...]:
        """Returns the rows of this device's share of each id batch."""
        pairs = zip(self._rows, self._split_axes, strict=True)
        return tuple(rows[spmd.index(axes)] for rows, axes in pairs)

    def claim(self, all_policies: Array, token: Token) -> tuple[jax.Array, Stacks]:
        """Claims the ids, and notes their rows. Returns the mesh's counters and the stacks."""
        own, rows = self._own(all_policies), self._rows
        no_counts = [None for _ in rows]
        total = jnp.zeros((len(own), len(policies.COUNTERS)), jnp.int32)
        changed = dict(self._stacks)
        for key, arrays in self._stacks.items():
            stack = self._layout.stacks[key]
            counters, rows, written = primitives.claim(
                self._local_layout,
                {key: arrays},
                own,
                self._id_batches,
                rows,
                no_counts,
                token,
                whole_dim=stack.dim,
            )
            total += collectives.reduce(jax.lax.psum, counters, stack.placement.local_shard_axes)
            changed.update(written)
        self._rows = self._agreed(rows)
        return total, changed
