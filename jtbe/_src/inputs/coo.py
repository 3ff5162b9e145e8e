"""A part as flat arrays with an entry for each position, in plain `jax.numpy`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import find_last
from jtbe._src.inputs.csr import IdBatch, blocks
from jtbe._src.layout.structure import Layout, Stack, Table


class CooIds:
    """What each position reads, and for which bag. An unpooled position is a bag of its own."""

    def __init__(self, layout: Layout, id_batch: IdBatch) -> None:
        self.layout, self.id_batch = layout, id_batch
        self.tables = [layout.table_of(feature) for feature in id_batch.features]
        self.ids = jnp.ravel(id_batch.ids)
        self.weights = None if id_batch.weights is None else jnp.ravel(id_batch.weights)
        self.shape = id_batch.output_shape(layout)
        position = jnp.arange(self.ids.size, dtype=jnp.int32)
        if id_batch.offsets is None:
            self.feature = jnp.zeros_like(position)
            self.bags = math.prod(self.shape[:-1])
            self.bag = jnp.repeat(
                jnp.arange(self.bags, dtype=jnp.int32),
                id_batch.ids.shape[-1] if id_batch.pooled else 1,
            )
        else:
            self._find_bags()
            if not id_batch.pooled:
                self.bags, self.bag = self.ids.size, position
        self.held = (self.ids >= 0) & (self.ids < self.by_table(lambda table: table.rows))
        self.bag_scale = self._pooling_scale(
            [layout.features[f].pooling for f in id_batch.features]
        )

    def _find_bags(self) -> None:
        id_batch = self.id_batch
        shards, capacity = math.prod(id_batch.ids.shape[:-1]), id_batch.ids.shape[-1]
        bags = id_batch.offsets.shape[-1] - 1
        self.offsets = jnp.reshape(id_batch.offsets, (shards, bags + 1))
        self.repaired = jax.lax.cummax(jnp.clip(self.offsets, 0, capacity), axis=1)
        shard = jnp.arange(shards, dtype=jnp.int32)[:, None]
        starts = jnp.zeros((shards, capacity + 1), jnp.int32).at[shard, self.repaired].add(1)
        local = jnp.cumsum(starts[:, :capacity], axis=1) - 1
        self.ids = jnp.where(
            (local >= 0) & (local < bags), self.ids.reshape(local.shape), -1
        ).ravel()
        local = jnp.clip(local, 0, jnp.maximum(bags - 1, 0))
        self.feature = self.feature_of_bag(local).ravel()
        self.bags, self.bag = shards * bags, (local + shard * bags).ravel()

    def feature_of_bag(self, bag: jax.Array) -> jax.Array:
        return find_last(self.id_batch.edges[:-1], bag)

    def by_feature(self, values: Sequence[Any], dtype: Any = np.int32) -> Any:
        """Each position's choice of these."""
        if len(set(values)) == 1:
            return jnp.full(self.ids.shape, values[0], dtype)
        return jnp.array(values, dtype)[self.feature]

    def by_table(self, value: Callable[[Table], Any], dtype: Any = np.int32) -> Any:
        """Each position's table's."""
        if self.id_batch.tables is None:
            return self.by_feature(list(map(value, self.tables)), dtype)
        values = jnp.array(list(map(value, self.layout.tables.values())), dtype)
        return values[self.id_batch.table_indices][self.feature]

    @functools.cached_property
    def bag_feature(self) -> jax.Array:
        if not self.id_batch.pooled:
            return self.feature
        if self.id_batch.offsets is None:
            return jnp.zeros(self.bags, jnp.int32)
        own = self.feature_of_bag(jnp.arange(self.offsets.shape[1] - 1, dtype=jnp.int32))
        return jnp.tile(own, self.offsets.shape[0])

    def _pooling_scale(self, poolings: Sequence[str | None]) -> Any:
        """What each bag's sum is multiplied by. None if that is always 1."""
        if not self.id_batch.pooled or set(poolings) == {"sum"} or self.is_empty:
            return None
        length = jnp.maximum(self.sum_bags((self.ids != -1).astype(jnp.int32)), 1)
        length = length.astype(jnp.float32)
        mean, sqrtn = (
            jnp.array([pooling == name for pooling in poolings])[self.bag_feature]
            for name in ("mean", "sqrtn")
        )
        return 1 / jnp.where(mean, length, jnp.where(sqrtn, jnp.sqrt(length), 1))

    @property
    def scale(self) -> jax.Array:
        if self.bag_scale is None:
            return jnp.ones(self.ids.shape, jnp.float32)
        return self.bag_scale[self.bag]

    @property
    def is_empty(self) -> bool:
        return self.ids.size == 0 or self.bags == 0

    @property
    def factor(self) -> jax.Array:
        """What each position's row is multiplied by."""
        return self.scale if self.weights is None else self.scale * self.weights

    @property
    def table_index(self) -> jax.Array:
        return self.by_table(lambda table: table.index)

    def in_stack(self, key: str) -> tuple[jax.Array, jax.Array]:
        """Whether each position names a row of this stack, and which."""
        reads = self.held & self.by_table(lambda table: table.stack == key, bool)
        return reads, self.ids + self.by_table(lambda table: table.first_row)

    def stored_rows(self, stack: Stack, arrays: Mapping[str, Any]) -> tuple[jax.Array, jax.Array]:
        """Likewise, after any remap. A position that reads none gets a row past the end."""
        reads, rows = self.in_stack(stack.key)
        if stack.kept_rows is not None:
            rows = jnp.asarray(arrays["remap"]).at[rows].get(mode="clip")
            reads &= (rows >= 0) & (rows < stack.rows)
        return reads, jnp.where(reads, rows, stack.rows)

    def sum_bags(self, values: jax.Array) -> jax.Array:
        if not self.id_batch.pooled:
            return values
        if self.id_batch.offsets is None:
            return values.reshape(self.bags, self.id_batch.ids.shape[-1], *values.shape[1:]).sum(
                axis=1
            )
        return jax.ops.segment_sum(values, self.bag, self.bags, indices_are_sorted=True)

    def _pieces(self) -> list[tuple[Table, slice, slice]]:
        """Each run of a shard's bags, and where it lies on the output's last axis."""
        dims, edges = [table.dim for table in self.tables], self.id_batch.edges
        if self.id_batch.batch_sizes is None:
            starts = np.cumsum([0, *dims]).tolist()
            return [
                (table, slice(edges[i], edges[i + 1]), slice(starts[i], starts[i + 1]))
                for i, table in enumerate(self.tables)
            ]
        return [
            (
                self.tables[b.feature],
                slice(b.first_bag, b.first_bag + b.bags),
                slice(b.start, b.start + b.bags * dims[b.feature]),
            )
            for b in blocks(self.id_batch.batch_sizes, dims)
        ]

    def to_output(self, by_stack: dict[str, jax.Array]) -> jax.Array:
        """From each stack's `[bags, dim]`, with zeros for the other stacks' bags."""
        if not self.id_batch.pooled or self.id_batch.offsets is None:
            return functools.reduce(jnp.add, by_stack.values()).reshape(self.shape)
        shards = self.offsets.shape[0]
        pieces = []
        for table, bags, columns in self._pieces():
            piece = by_stack[table.stack].reshape(shards, -1, table.dim)[:, bags]
            pieces.append(piece.reshape(*self.shape[:-1], columns.stop - columns.start))
        return jnp.concatenate(pieces, axis=-1)

    def cotangents(self, cotangent: jax.Array, dim: int) -> jax.Array:
        """Each position's `[dim]`. That of a feature of another dim is zero."""
        by_bag = self.bag_cotangents(cotangent, dim)
        return by_bag[self.bag] if self.id_batch.pooled else by_bag

    def bag_cotangents(self, cotangent: jax.Array, dim: int) -> jax.Array:
        """Likewise, each bag's."""
        cotangent = cotangent.astype(jnp.float32)
        if not self.id_batch.pooled or self.id_batch.offsets is None:
            return cotangent.reshape(-1, dim)
        pieces = []
        for table, bags, columns in sorted(self._pieces(), key=lambda piece: piece[1].start):
            shape = self.offsets.shape[0], bags.stop - bags.start, dim
            own = table.dim == dim
            pieces.append(cotangent[..., columns].reshape(shape) if own else jnp.zeros(shape, "f4"))
        return jnp.concatenate(pieces, axis=1).reshape(-1, dim)


def sum_rows(rows: jax.Array, values: jax.Array, end: int, size: int) -> tuple[Any, Any]:
    """The distinct rows, ascending and then filled with `end`, and each one's sum of values."""
    order = jnp.argsort(rows)
    rows = rows[order]
    run = jnp.cumsum(jnp.diff(rows, prepend=rows[:1]) != 0)
    sums = jax.ops.segment_sum(values[order], run, size, indices_are_sorted=True)
    return jnp.full(size, end, jnp.int32).at[run].set(rows, mode="drop"), sums


@functools.partial(jax.jit, static_argnums=(0, 1))
def merged(
    layout: Layout, table: Table, id_batches: Sequence[IdBatch], cotangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    rows, values = [jnp.zeros(0, jnp.int32)], [jnp.zeros((0, table.dim), jnp.float32)]
    for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
        if cotangent is None or table not in map(layout.table_of, id_batch.features):
            continue
        if not (coo := CooIds(layout, id_batch)).is_empty:
            own = coo.held & (coo.table_index == table.index)
            rows.append(jnp.where(own, coo.ids, table.rows))
            values.append(coo.factor[:, None] * coo.cotangents(cotangent, table.dim))
    if len(rows) == 1:
        return rows[0], values[0]
    size = min(table.rows, sum(map(len, rows)))
    ids, sums = sum_rows(jnp.concatenate(rows), jnp.concatenate(values), table.rows, size)
    real = ids < table.rows
    return jnp.where(real, ids, -1), jnp.where(real[:, None], sums, 0)
