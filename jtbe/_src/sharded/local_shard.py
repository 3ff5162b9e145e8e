"""One device's share of a stack, and the kernels that serve what other devices ask of it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.arrays import count_below, find_last
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import plain, primitives
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import spmd
from jtbe._src.mesh.members import Members
from jtbe._src.sharded import column_update, unfused_update


class Received(NamedTuple):
    """What some senders ask of this device."""

    id_batch: IdBatch  # It has a shard for each sender.
    likely: int  # How many of its positions are expected to be live.
    cotangent: jax.Array | None = None  # `[senders, n or bags, local dim]`

    def only(self, is_kept: jax.Array) -> "Received":
        """Returns this with padding for each id that is not kept."""
        ids = jnp.where(is_kept, self.id_batch.ids, -1)
        return self._replace(id_batch=dataclasses.replace(self.id_batch, ids=ids))


class LocalShard:
    """Runs the kernels on this device's share of a stack, as if that were a collection.

    Args:
      layout: that of the whole collection.
      stack: the whole stack.
      hyper: the hyperparameters of all the collection's tables.
    """

    def __init__(self, layout: Layout, stack: Stack, hyper: Array) -> None:
        assert layout.mesh_config is not None
        self._mesh_config, self.whole = layout.mesh_config, stack
        self.members = Members(stack)
        self._layout = plain.local_layout(layout, stack)
        self._stack = self._layout.stacks[stack.key]
        # The senders have clipped their cotangents.
        self._hyper = abi.HYPER.replace(
            hyper[np.array([table.index for table in stack.tables])],
            max_gradient=0,
            first_row=spmd.index(stack.placement.row_axes) * stack.placement.block,
            in_block=stack.placement.block - 1,
            last_shard=stack.placement.row_shards - 1,
            first_column=spmd.index(stack.placement.column_axes) * stack.local.dim,
            whole_dim=stack.dim,
        )

    def _stacks(self, arrays: Arrays) -> Stacks:
        """Returns the kernels' operand. It has no remap, since the senders have applied that."""
        declared = self._stack.declared
        return {self._stack.key: {name: arrays[name] for name in arrays if name in declared}}

    def bags(
        self,
        ids: jax.Array,
        offsets: jax.Array,
        weights: jax.Array | None,
        run_lengths: Sequence[int],
        run_tables: np.ndarray,
    ) -> IdBatch:
        """Returns the id batch of some senders' bags, with a feature for each run of them.

        Args:
          ids: `[senders, n]`, each a row of this device's share of its table.
          offsets: `[senders, bags + 1]`.
          weights: `[senders, n]`.
          run_lengths: those of the runs of bags that read one table.
          run_tables: `[owners, runs]`, each run's table by its place in the stack.
        """
        return IdBatch(
            ids,
            offsets,
            weights,
            features=tuple(plain.POOLED for _ in run_lengths),
            pooled=True,
            batch_sizes=tuple((length,) for length in run_lengths),
            tables=self.members.of_this_owner(run_tables),
        )

    def rows(self, rows: jax.Array) -> Received:
        """Returns an unpooled request, with a feature for each table.

        Args:
          rows: `[senders, n]`, of this device's arrays. Each sender's rise, and its spare room
            holds the row past the end.
        """
        members, end = self.members, self._stack.rows
        _, numbers = members.find(rows)
        edges = jnp.append(members.first_rows, jnp.int32(end))
        offsets = jax.vmap(count_below, (0, None))(rows, edges)
        features = tuple(plain.UNPOOLED for _ in range(len(members.places)))
        ids = jnp.where(rows < end, numbers, -1)
        id_batch = IdBatch(ids, offsets, None, features, pooled=False, tables=members.places)
        return Received(id_batch, likely=rows.size)

    def between(self, received: Received, first_row: jax.Array, end: jax.Array) -> Received:
        """Returns received bags with only the ids whose rows lie in a range of this device's."""
        id_batch = received.id_batch
        assert id_batch.offsets is not None
        run_starts = id_batch.offsets[:, np.array(id_batch.edges[:-1])]
        positions = jnp.arange(id_batch.ids.shape[1], dtype=jnp.int32)
        runs = jax.vmap(find_last, (0, None))(run_starts, positions)
        first_rows = jnp.array([table.first_row for table in self._stack.tables], jnp.int32)
        rows = id_batch.ids + first_rows[id_batch.tables][runs]
        return received.only((rows >= first_row) & (rows < end))

    def _gradient(self, received: Sequence[Received]) -> tuple[list[IdBatch], Cotangents]:
        """Returns the id batches and the cotangents that the kernels take."""
        cotangents = []
        for id_batch, _, cotangent in received:
            assert cotangent is not None
            cotangents.append(cotangent.reshape(id_batch.output_shape(self._layout)))
        return [part.id_batch for part in received], cotangents

    def lookup(
        self, arrays: Arrays, received: Sequence[Received], dtype: jnp.dtype
    ) -> tuple[Token, list[jax.Array]]:
        """Returns a token, and each part's rows or sums of bags, `[senders, n or bags, dim]`."""
        layout = dataclasses.replace(self._layout, output_dtype=dtype)
        id_batches = [part.id_batch for part in received]
        token, outputs = primitives.lookup(layout, self._stacks(arrays), self._hyper, id_batches)
        return token, [output.reshape(len(output), -1, self._stack.dim) for output in outputs]

    def weight_grad(
        self, arrays: Arrays, received: Sequence[Received]
    ) -> tuple[Token, Sequence[jax.Array]]:
        """Returns a token, and this device's part of each id's weight gradient, `[senders, n]`."""
        return primitives.weight_grad(
            self._layout, self._stacks(arrays), self._hyper, *self._gradient(received)
        )

    def squared_norm(self, received: Sequence[Received]) -> jax.Array:
        """Returns the squared norm of the gradient of this device's rows and columns."""
        id_batches, cotangents = self._gradient(received)
        return primitives.norm(self._layout, self._stacks({}), self._hyper, id_batches, cotangents)

    def update(self, arrays: Arrays, received: Sequence[Received], token: Token) -> Arrays:
        """Returns the arrays after a step on the rows that were received."""
        id_batches, cotangents = self._gradient(received)
        operands = self._layout, self._stacks(arrays), self._hyper, id_batches, cotangents, token
        if not self.whole.rule.is_fused:
            return unfused_update.step(self._mesh_config, self.whole, *operands)
        if column_update.words_per_id(self.whole):
            likely = sum(part.likely for part in received)
            stacks = column_update.step(self._mesh_config, self.whole, likely, *operands)
        else:
            _, stacks = primitives.update(*operands)
        return stacks[self._stack.key]
