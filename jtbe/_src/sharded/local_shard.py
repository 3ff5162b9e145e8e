"""One device's share of a stack, and the kernels on it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.formats.column_shards import Columns
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams, plain, primitives, xla_update
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import spmd
from jtbe._src.mesh.members import Members
from jtbe._src.sharded import routing
from jtbe._src.storage import residency

Arrays = Mapping[str, Any]


class Received(NamedTuple):
    """What the senders ask of this device."""

    rows: jax.Array  # [senders, n], of its array. Spare room holds the row past the end.
    likely: int  # How many of them are expected.
    # The rest is for bags. Without it, each sender's rows are in order, and unpooled.
    offsets: Any = None
    weights: Any = None
    runs: tuple[int, ...] = ()  # The lengths of runs of bags that read one table.
    tables: Any = None  # [owners, runs]: which, by its place in the stack.
    cotangent: Any = None  # [senders, n or bags, dim]


class LocalShard:
    def __init__(self, layout: Layout, stack: Stack, hyper: Any) -> None:
        self.placement, self._dim, self._mesh_config = (
            stack.placement,
            stack.dim,
            layout.mesh_config,
        )
        tables = [dataclasses.replace(t, index=i) for i, t in enumerate(stack.local.tables)]
        self.stack = dataclasses.replace(stack.local, tables=tuple(tables))
        self.members = Members(stack)
        self._layout = dataclasses.replace(
            layout,
            tables={table.name: table for table in tables},
            stacks={stack.key: self.stack},
            features=plain.features(tables[0].name),
            bounds="ignore",
            # The holders' sums are added up, and only then rounded.
            output_dtype=jnp.dtype(jnp.float32),
            mesh_config=None,
        )
        # The senders have clipped their cotangents.
        self._hyper = hyperparams.replace(
            hyper[np.array([table.index for table in stack.tables])],
            max_gradient=0,
            shard=spmd.index(self.placement.row_axes),
            last_shard=self.placement.row_shards - 1,
        )

    def _id_batch(self, received: Received) -> IdBatch:
        rows, end = received.rows, self.stack.rows
        ids = jnp.where(rows < end, self.members.find(rows)[1], -1)
        if received.offsets is not None:
            sizes, tables = tuple((n,) for n in received.runs), self.members.own(received.tables)
            features = ("bags",) * len(sizes)
            return IdBatch(
                ids, received.offsets, received.weights, features, True, sizes, 0, tables
            )
        edges = jnp.append(self.members.first_rows, jnp.int32(end))
        offsets = jax.vmap(lambda own: jnp.searchsorted(own, edges, method="scan_unrolled"))(rows)
        features = ("rows",) * len(self.members.places)
        return IdBatch(
            ids, offsets.astype(jnp.int32), None, features, False, tables=self.members.places
        )

    def _operands(self, arrays: Mapping[str, Any], received: Sequence[Received]) -> tuple[Any, ...]:
        own = {name: array for name, array in arrays.items() if name != "remap"}
        id_batches = list(map(self._id_batch, received))
        operands = self._layout, {self.stack.key: own}, self._hyper, id_batches
        if received[0].cotangent is None:
            return operands
        pairs = zip(received, id_batches, strict=True)
        return *operands, [r.cotangent.reshape(p.output_shape(self._layout)) for r, p in pairs]

    def lookup(self, arrays: Arrays, received: Received) -> tuple[Any, jax.Array]:
        """A token, and `[senders, n or bags, dim]`."""
        token, (output,) = primitives.lookup(*self._operands(arrays, [received]))
        return token, output.reshape(len(output), -1, self.stack.dim)

    def weight_grad(self, arrays: Arrays, received: Received) -> tuple[Any, jax.Array]:
        token, (grads,) = primitives.weight_grad(*self._operands(arrays, [received]))
        return token, grads

    def squared_norm(self, received: Sequence[Received]) -> jax.Array:
        return primitives.norm(*self._operands({}, received))

    def update(self, arrays: Arrays, received: Sequence[Received], token: Any) -> Arrays:
        stack = self.stack
        # Scales span a row, and random rounding counts columns from its start.
        by_column = stack.rule.is_elementwise and list(stack.weights()) == ["weight"]
        if self.placement.column_axes and not (
            by_column and not any(table.stochastic for table in stack.tables)
        ):
            return self._update_together(arrays, received, token)
        return primitives.update(*self._operands(arrays, received), token)[1][stack.key]

    def _update_together(self, arrays: Arrays, received: Sequence[Received], token: Any) -> Arrays:
        """A step in which the column shards add up each row's statistics, so not in one kernel."""
        stack, axes = self.stack, self.placement.column_axes
        assert self._mesh_config is not None
        (ordered,), rank, ranks = routing.distinct(jnp.concat([r.rows.ravel() for r in received]))
        bound = min(len(ordered), stack.rows)
        chunk = min(bound, sum(r.likely for r in received))
        rows = jnp.full(bound + chunk, stack.rows, jnp.int32).at[rank].set(ordered, mode="drop")
        pieces = jax.lax.split(ranks, [r.rows.size for r in received])
        columns = Columns(axes, spmd.index(axes) * stack.dim, self._dim)
        sums = plain.Plain(chunk, stack.dim, self._layout.backend)

        def step(start: Any, arrays: Arrays) -> Arrays:
            id_batches = []
            for r, piece in zip(received, pieces, strict=True):
                ids = jnp.where(r.rows < stack.rows, piece.reshape(r.rows.shape) - start, -1)
                id_batches.append(plain.id_batch(ids, r.offsets, r.weights, r.offsets is not None))
            grads = sums.gradient(id_batches, [r.cotangent for r in received])
            own = jax.lax.dynamic_slice_in_dim(rows, start, chunk)
            old = residency.get(self._layout, stack, arrays, own)
            table, numbers = self.members.find(own)
            new = xla_update.step(stack, old, self._hyper[table], numbers, grads, columns)
            return residency.put(self._layout, stack, arrays, own, new, token)

        count = (rows < stack.rows).sum(dtype=jnp.int32)
        return spmd.in_chunks(self._mesh_config, count, chunk, bound, step, arrays)
