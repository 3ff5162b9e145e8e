"""One device's share of a stack, and the kernels that serve what other devices ask of it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import group_by
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.formats.column_shards import Columns
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams, plain, primitives, xla_update
from jtbe._src.layout.stack_arrays import Role
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import spmd
from jtbe._src.mesh.members import Members
from jtbe._src.storage import residency


class ReceivedBags(NamedTuple):
    """How received rows are grouped in bags."""

    offsets: jax.Array  # `[senders, bags + 1]`
    weights: jax.Array | None  # `[senders, n]`
    run_lengths: tuple[int, ...]  # Of the runs of bags that read one table.
    run_tables: np.ndarray  # `[owners, runs]`: each run's table, by its place in the stack.


class Received(NamedTuple):
    """What the senders ask of this device."""

    rows: jax.Array  # `[senders, n]`, of its arrays. Spare room holds the row past the end.
    likely: int  # How many of those are expected to be real.
    bags: ReceivedBags | None = None  # Without these, each sender's rows rise, and are unpooled.
    cotangent: jax.Array | None = None  # `[senders, n or bags, local dim]`


class LocalShard:
    """Runs the kernels on this device's share of a stack, as if that were a collection.

    Args:
      layout: that of the whole collection.
      stack: the whole stack.
      hyper: the hyperparameters of all the collection's tables.
    """

    def __init__(self, layout: Layout, stack: Stack, hyper: Array) -> None:
        assert layout.mesh_config is not None
        self._mesh_config, self._whole = layout.mesh_config, stack
        self.members = Members(stack)
        tables = [dataclasses.replace(t, index=i) for i, t in enumerate(stack.local.tables)]
        self._stack = dataclasses.replace(stack.local, tables=tuple(tables))
        self._layout = dataclasses.replace(
            layout,
            tables={table.name: table for table in tables},
            stacks={stack.key: self._stack},
            features=plain.features(tables[0].name),
            bounds="ignore",
            # The local shards' sums are added up, and only then rounded.
            output_dtype=jnp.dtype(jnp.float32),
            mesh_config=None,
        )
        # The senders have clipped their cotangents.
        self._hyper = hyperparams.replace(
            hyper[np.array([table.index for table in stack.tables])],
            max_gradient=0,
            shard=spmd.index(stack.placement.row_axes),
            last_shard=stack.placement.row_shards - 1,
        )

    def _stacks(self, arrays: Arrays) -> Stacks:
        """Returns the kernels' operand. It has no remap, since the senders have applied that."""
        declared = self._stack.declared
        return {self._stack.key: {name: arrays[name] for name in arrays if name in declared}}

    def _id_batch(self, received: Received) -> IdBatch:
        """Returns an id batch with a shard for each sender, and a feature for each run or table."""
        rows, bags, members, end = received.rows, received.bags, self.members, self._stack.rows
        _, numbers = members.find(rows)
        ids = jnp.where(rows < end, numbers, -1)
        if bags is not None:
            return IdBatch(
                ids,
                bags.offsets,
                bags.weights,
                features=tuple(plain.POOLED for _ in bags.run_lengths),
                pooled=True,
                batch_sizes=tuple((length,) for length in bags.run_lengths),
                tables=members.of_this_owner(bags.run_tables),
            )
        edges = jnp.append(members.first_rows, jnp.int32(end))
        find_edges = jax.vmap(
            lambda rising: jnp.searchsorted(rising, edges, method="scan_unrolled")
        )
        features = tuple(plain.UNPOOLED for _ in range(len(members.places)))
        offsets = find_edges(rows).astype(jnp.int32)
        return IdBatch(ids, offsets, None, features, pooled=False, tables=members.places)

    def _gradient(self, received: Sequence[Received]) -> tuple[list[IdBatch], Cotangents]:
        """Returns the id batches and the cotangents that the kernels take."""
        id_batches, cotangents = [], []
        for message in received:
            assert message.cotangent is not None
            id_batch = self._id_batch(message)
            id_batches.append(id_batch)
            cotangents.append(message.cotangent.reshape(id_batch.output_shape(self._layout)))
        return id_batches, cotangents

    def lookup(self, arrays: Arrays, received: Received) -> tuple[Token, jax.Array]:
        """Returns a token, and the rows or the sums of the bags, `[senders, n or bags, dim]`."""
        stacks, id_batches = self._stacks(arrays), [self._id_batch(received)]
        token, (output,) = primitives.lookup(self._layout, stacks, self._hyper, id_batches)
        return token, output.reshape(len(output), -1, self._stack.dim)

    def weight_grad(self, arrays: Arrays, received: Received) -> tuple[Token, jax.Array]:
        """Returns a token, and this device's part of each id's weight gradient, `[senders, n]`."""
        id_batches, cotangents = self._gradient([received])
        token, (grads,) = primitives.weight_grad(
            self._layout, self._stacks(arrays), self._hyper, id_batches, cotangents
        )
        return token, grads

    def squared_norm(self, received: Sequence[Received]) -> jax.Array:
        """Returns the squared norm of the gradient of this device's rows and columns."""
        id_batches, cotangents = self._gradient(received)
        return primitives.norm(self._layout, self._stacks({}), self._hyper, id_batches, cotangents)

    def _needs_whole_rows(self) -> bool:
        """Returns whether a step on some of a row's columns needs to know of the others."""
        stack = self._stack
        # A scale spans a row, and random rounding counts columns from the row's start.
        has_scales = bool(stack.names(Role.SCALE))
        rounds_at_random = any(table.stochastic for table in stack.tables)
        return has_scales or rounds_at_random or not stack.rule.is_elementwise

    def update(self, arrays: Arrays, received: Sequence[Received], token: Token) -> Arrays:
        """Returns the arrays after a step on the rows that were received."""
        if self._whole.placement.column_axes and self._needs_whole_rows():
            return self._update_with_other_columns(arrays, received, token)
        id_batches, cotangents = self._gradient(received)
        _, stacks = primitives.update(
            self._layout, self._stacks(arrays), self._hyper, id_batches, cotangents, token
        )
        return stacks[self._stack.key]

    def _update_with_other_columns(
        self, arrays: Arrays, received: Sequence[Received], token: Token
    ) -> Arrays:
        """Takes a step in `jax.numpy`, so that the column shards can add up each row's statistics.

        It takes the distinct rows a chunk at a time.
        """
        stack, column_axes = self._stack, self._whole.placement.column_axes
        all_rows = jnp.concatenate([message.rows.ravel() for message in received])
        groups = group_by(all_rows, is_stable=False)
        # There can be this many distinct rows. A chunk has room for as many as are likely, so that
        # the usual step takes one, and no buffer is sized for the worst case.
        bound = min(len(all_rows), stack.rows)
        chunk = min(bound, sum(message.likely for message in received))
        distinct = groups.distinct(bound + chunk, fill=stack.rows)
        # Each received row's place in `distinct`.
        sizes = [message.rows.size for message in received]
        places = jax.lax.split(groups.group_of_entries(), sizes)
        columns = Columns(column_axes, spmd.index(column_axes) * stack.dim, self._whole.dim)
        sums = plain.PlainTable(chunk, stack.dim, self._layout.backend)

        def step_chunk(start: jax.Array | int, arrays: Arrays) -> Arrays:
            id_batches = [
                self._ids_in_chunk(message, place - start)
                for message, place in zip(received, places, strict=True)
            ]
            grads = sums.gradient(id_batches, [message.cotangent for message in received])
            rows = jax.lax.dynamic_slice_in_dim(distinct, start, chunk)
            old = residency.get(self._layout, stack, arrays, rows)
            tables, numbers = self.members.find(rows)
            new = xla_update.step(stack, old, self._hyper[tables], numbers, grads, columns)
            return residency.put(self._layout, stack, arrays, rows, new, token)

        count = (distinct < stack.rows).sum(dtype=jnp.int32)
        return spmd.in_chunks(self._mesh_config, count, chunk, bound, step_chunk, arrays)

    def _ids_in_chunk(self, received: Received, places: jax.Array) -> IdBatch:
        """Returns received rows as ids of a chunk, given their places from the chunk's start."""
        is_row = received.rows < self._stack.rows
        ids = jnp.where(is_row, places.reshape(is_row.shape), -1)
        if received.bags is None:
            return plain.id_batch(ids, None, None, pooled=False)
        return plain.id_batch(ids, received.bags.offsets, received.bags.weights, pooled=True)
