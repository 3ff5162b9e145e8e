"""Runs the kernels of dynamic tables on one device's share of a stack."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.types import Array, Arrays, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.inputs.raw import RawIds
from jtbe._src.kernels import plain, policies, primitives
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives, spmd


def id_batch(ids: RawIds, offsets: jax.Array | None, places: jax.Array) -> IdBatch:
    """Returns ids for an `IndexShard`, with a feature for each of these places in its stack."""
    features = tuple(plain.UNPOOLED for _ in range(len(places)))
    return IdBatch(ids, offsets, None, features, pooled=False, tables=places)


def own_policies(stack: Stack, all_policies: Array) -> jax.Array:
    """Returns this device's policies of a stack's tables, given those of the whole collection."""
    placement = stack.placement
    owners = np.array([[table.owner] for table in stack.tables], np.int32)
    is_owned = spmd.index(placement.owner_axes) == owners
    return abi.POLICY.replace(
        all_policies[np.array([table.index for table in stack.tables])],
        row_shards=placement.row_shards,
        # No group belongs to the shard past the last, so another owner's table has none here.
        shard=jnp.where(is_owned, spmd.index(placement.row_axes), placement.row_shards),
        first_column=spmd.index(placement.column_axes) * stack.local.dim,
    )


class IndexShard:
    """One device's groups of a stack's tables. To it, an id of any other group is absent.

    Args:
      layout: that of the whole collection.
      stack: the whole stack.
    """

    def __init__(self, layout: Layout, stack: Stack) -> None:
        self._whole_layout, self._stack = layout, stack
        self._layout = plain.local_layout(layout, stack)
        self._indices = np.array([table.index for table in stack.tables])

    def find(self, arrays: Arrays, id_batches: Sequence[IdBatch]) -> Sequence[jax.Array]:
        """Returns each id's row in its whole table, as `primitives.find` does."""
        stacks = {self._stack.key: {name: arrays[name] for name in (ID_HIGH, ID_LOW)}}
        own = own_policies(self._stack, policies.fixed(self._whole_layout))
        _, rows = primitives.find(self._layout, stacks, own, id_batches)
        return rows

    def claim(
        self,
        arrays: Arrays,
        all_policies: Array,
        id_batches: Sequence[IdBatch],
        counts: Sequence[jax.Array | None],
        token: Token,
    ) -> tuple[jax.Array, Sequence[jax.Array], Arrays]:
        """Returns all the tables' counters for the whole mesh, the ids' rows and the arrays."""
        stack = self._stack
        counters, rows, stacks = primitives.claim(
            self._layout,
            {stack.key: {name: arrays[name] for name in stack.written_by_claim()}},
            own_policies(stack, all_policies),
            id_batches,
            self.find(arrays, id_batches),
            counts,
            token,
            whole_dim=stack.dim,
        )
        counters = collectives.reduce(jax.lax.psum, counters, stack.placement.local_shard_axes)
        places = np.full(len(self._whole_layout.tables), len(stack.tables))
        places[self._indices] = np.arange(len(stack.tables))
        return jnp.pad(counters, [(0, 1), (0, 0)])[places], rows, stacks[stack.key]
