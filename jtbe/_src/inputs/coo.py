"""An id batch in COO form: flat arrays that give each position's id, bag and feature.

The native kernels walk the offsets themselves. Code in `jax.numpy` works on this form instead.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jtbe._src.base.arrays import find_last, group_by
from jtbe._src.base.types import Array, Arrays, Cotangents
from jtbe._src.inputs import output_layout, raw
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.inputs.output_layout import OutputBlock
from jtbe._src.inputs.raw import RawIds
from jtbe._src.layout.structure import Layout, Stack, Table


class CooIds:
    """The positions of an id batch, with all its shards in one axis of size `n`.

    An unpooled position is a bag of its own.

    Attributes:
      tables: the table of each feature.
      output_shape: the shape of the id batch's output.
      bags: how many bags there are.
      ids: `[n]`, with -1 at a position that is in no bag.
      weights: `[n]`, or None.
      bag: `[n]`, each position's bag.
      given_bag: `[n]`, the same by the offsets, even if unpooled. It is -1 outside every bag.
      feature: `[n]`, the index of each position's feature.
      is_valid: `[n]`, whether each id names a row of its table.
      bag_scale: `[bags]`, what each bag's sum is multiplied by. None if that is always 1.
      offsets: `[shards, bags per shard + 1]`, as they were given, if the id batch has any.
      repaired_offsets: the same, made to rise within the capacity as the kernels make them.
    """

    def __init__(self, layout: Layout, id_batch: IdBatch) -> None:
        self.layout, self.id_batch = layout, id_batch
        self.tables = [layout.table_of(feature) for feature in id_batch.features]
        self.output_shape = id_batch.output_shape(layout)
        self.ids = jnp.ravel(id_batch.ids)
        self.weights = None if id_batch.weights is None else jnp.ravel(id_batch.weights)
        positions = jnp.arange(self.ids.size, dtype=jnp.int32)
        if id_batch.offsets is None:
            bag_length = id_batch.ids.shape[-1] if id_batch.pooled else 1
            self.feature = jnp.zeros_like(positions)
            self.bags = math.prod(self.output_shape[:-1])
            self.bag = jnp.repeat(jnp.arange(self.bags, dtype=jnp.int32), bag_length)
            self.given_bag = self.bag
        else:
            self._expand_offsets(id_batch.offsets)
            if not id_batch.pooled:
                self.bags, self.bag = self.ids.size, positions
        self.is_valid = (self.ids >= 0) & (self.ids < self.by_table(lambda table: table.rows))
        self.bag_scale = self._pooling_scale()

    def _expand_offsets(self, offsets: Array) -> None:
        """Finds each position's bag and feature, and pads the positions that are in no bag."""
        *shard_axes, capacity = self.id_batch.ids.shape
        shards, bags = math.prod(shard_axes), offsets.shape[-1] - 1
        self.offsets = jnp.reshape(offsets, (shards, bags + 1))
        self.repaired_offsets = jax.lax.cummax(jnp.clip(self.offsets, 0, capacity), axis=1)
        shard = jnp.arange(shards, dtype=jnp.int32)[:, None]
        bags_starting = jnp.zeros((shards, capacity + 1), jnp.int32)
        bags_starting = bags_starting.at[shard, self.repaired_offsets].add(1)
        bag_in_shard = jnp.cumsum(bags_starting[:, :capacity], axis=1) - 1
        is_in_bag = (bag_in_shard >= 0) & (bag_in_shard < bags)
        self.ids = jnp.where(is_in_bag, self.ids.reshape(shards, capacity), -1).ravel()
        bag_in_shard = jnp.clip(bag_in_shard, 0, jnp.maximum(bags - 1, 0))
        self.feature = self.feature_of_bag(bag_in_shard).ravel()
        self.bags, self.bag = shards * bags, (bag_in_shard + shard * bags).ravel()
        self.given_bag = jnp.where(is_in_bag.ravel(), self.bag, -1)

    def _pooling_scale(self) -> jax.Array | None:
        poolings = [self.layout.features[name].pooling for name in self.id_batch.features]
        if not self.id_batch.pooled or set(poolings) == {"sum"} or self.is_empty:
            return None
        length = jnp.maximum(self.sum_bags((self.ids != -1).astype(jnp.int32)), 1)
        length = length.astype(jnp.float32)
        is_mean = jnp.array([pooling == "mean" for pooling in poolings])[self.bag_feature]
        is_sqrtn = jnp.array([pooling == "sqrtn" for pooling in poolings])[self.bag_feature]
        return 1 / jnp.where(is_mean, length, jnp.where(is_sqrtn, jnp.sqrt(length), 1))

    @property
    def is_empty(self) -> bool:
        return self.ids.size == 0 or self.bags == 0

    def feature_of_bag(self, bag_in_shard: jax.Array) -> jax.Array:
        """Returns the index of the feature of each of a shard's bags. It needs offsets."""
        return find_last(self.id_batch.edges[:-1], bag_in_shard)

    @functools.cached_property
    def bag_feature(self) -> jax.Array:
        """The index of each bag's feature, `[bags]`."""
        if not self.id_batch.pooled:
            return self.feature
        if self.id_batch.offsets is None:
            return jnp.zeros(self.bags, jnp.int32)
        shards, offsets = self.offsets.shape
        return jnp.tile(self.feature_of_bag(jnp.arange(offsets - 1, dtype=jnp.int32)), shards)

    def by_feature(self, values: Sequence[int], dtype: DTypeLike = jnp.int32) -> jax.Array:
        """Returns `values[feature]` for the feature of each position, `[n]`."""
        if len(set(values)) == 1:
            return jnp.full(self.ids.shape, values[0], dtype)
        return jnp.array(values, dtype)[self.feature]

    def by_table(self, value: Callable[[Table], int], dtype: DTypeLike = jnp.int32) -> jax.Array:
        """Returns `value(table)` for the table that each position reads, `[n]`."""
        if self.id_batch.tables is None:
            return self.by_feature([value(table) for table in self.tables], dtype)
        values = jnp.array([value(table) for table in self.layout.tables.values()], dtype)
        return values[self.id_batch.table_indices][self.feature]

    @property
    def table_index(self) -> jax.Array:
        """The index of each position's table, `[n]`."""
        return self.by_table(lambda table: table.index)

    @property
    def scale(self) -> jax.Array:
        """The pooling scale of each position's bag, `[n]`."""
        if self.bag_scale is None:
            return jnp.ones(self.ids.shape, jnp.float32)
        return self.bag_scale[self.bag]

    @property
    def factor(self) -> jax.Array:
        """What each position's row is multiplied by, `[n]`: its scale and its weight."""
        return self.scale if self.weights is None else self.scale * self.weights

    def stored_rows(self, stack: Stack, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """Returns whether each position reads a row of the stack, and which, both `[n]`.

        A position that reads none gets the row past the end.
        """
        reads = self.is_valid & self.by_table(lambda table: table.stack == stack.key, bool)
        reads, rows = stack.remapped(arrays, reads, self.ids)
        rows += self.by_table(lambda table: table.first_row)
        return reads, jnp.where(reads, rows, stack.rows)

    def sum_bags(self, values: jax.Array) -> jax.Array:
        """Returns the sum of `values` `[n, ...]` over each bag, `[bags, ...]`."""
        if not self.id_batch.pooled:
            return values
        if self.id_batch.offsets is None:
            bag_length = self.id_batch.ids.shape[-1]
            return values.reshape(self.bags, bag_length, *values.shape[1:]).sum(axis=1)
        return jax.ops.segment_sum(values, self.bag, self.bags, indices_are_sorted=True)

    def _output_blocks(self) -> list[OutputBlock]:
        return self.id_batch.output_blocks([table.dim for table in self.tables])

    def to_output(self, by_stack: Mapping[str, jax.Array]) -> jax.Array:
        """Returns the output, from each stack's `[bags, dim]`, which is zero in others' bags."""
        if not self.id_batch.pooled or self.id_batch.offsets is None:
            return functools.reduce(jnp.add, by_stack.values()).reshape(self.output_shape)
        shards = self.offsets.shape[0]
        pieces = []
        for block in self._output_blocks():
            sums = by_stack[self.tables[block.feature].stack].reshape(shards, -1, block.dim)
            pieces.append(sums[:, block.bag_slice].reshape(*self.output_shape[:-1], block.width))
        return jnp.concatenate(pieces, axis=-1)

    def bag_cotangents(self, cotangent: Array, dim: int) -> jax.Array:
        """Returns each bag's cotangent, `[bags, dim]`. A feature of another dim gets zeros."""
        cotangent = jnp.asarray(cotangent, jnp.float32)
        if not self.id_batch.pooled or self.id_batch.offsets is None:
            return cotangent.reshape(-1, dim)
        pieces = []
        for block in output_layout.in_order_of_ids(self._output_blocks()):
            shape = self.offsets.shape[0], block.bags, dim
            if block.dim == dim:
                pieces.append(cotangent[..., block.output_slice].reshape(shape))
            else:
                pieces.append(jnp.zeros(shape, jnp.float32))
        return jnp.concatenate(pieces, axis=1).reshape(-1, dim)

    def cotangents(self, cotangent: Array, dim: int) -> jax.Array:
        """Returns the cotangent of each position's bag, `[n, dim]`."""
        by_bag = self.bag_cotangents(cotangent, dim)
        return by_bag[self.bag] if self.id_batch.pooled else by_bag


def sum_by_row(
    rows: Sequence[jax.Array], values: Sequence[jax.Array], end: int
) -> tuple[jax.Array, jax.Array]:
    """Adds up the values of equal rows.

    Args:
      rows: several arrays `[n]`, of rows up to `end`, which stands for no row.
      values: an array `[n, dim]` for each of those.
      end: the number of rows.

    Returns:
      The distinct rows `[m]`, rising and then filled with `end`, and their sums `[m, dim]`. `m` is
      the total of `n`, or `end` if that is less.
    """
    size = jax.core.min_dim(end, sum(piece.size for piece in rows))
    groups = group_by(jnp.concatenate(rows), is_stable=True)
    return groups.distinct(size, fill=end), groups.sum(jnp.concatenate(values), size)


def _sum_by_raw_id(ids: Sequence[RawIds], values: Sequence[jax.Array]) -> tuple[RawIds, jax.Array]:
    """Returns the distinct ids `[n]`, rising and then filled with padding, and their sums."""
    joined = jax.tree.map(lambda *words: jnp.concatenate(words), *ids)
    groups = group_by(joined.hi, joined.lo, is_stable=True)
    no_ids = raw.padded_where(True, joined)
    distinct = jax.tree.map(
        lambda words, keys: words.at[groups.group].set(keys), no_ids, RawIds(*groups.keys)
    )
    sums = groups.sum(jnp.concatenate(values), joined.size)
    return distinct, jnp.where(raw.is_padding(distinct)[:, None], 0, sums)


@functools.partial(jax.jit, static_argnums=(0, 1))
def merged(
    layout: Layout, table: Table, id_batches: Sequence[IdBatch], cotangents: Cotangents
) -> tuple[jax.Array | RawIds, jax.Array]:
    """Returns one table's gradient, as `SparseGrad.merged` describes it."""
    keys, raw_keys, values = [], [], []
    for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
        if cotangent is None or table not in map(layout.table_of, id_batch.features):
            continue
        given = id_batch.ids
        if isinstance(given, RawIds):
            id_batch = dataclasses.replace(id_batch, ids=raw.narrowed(given))
        coo = CooIds(layout, id_batch)
        if coo.is_empty:
            continue
        is_its = (coo.ids != -1) & (coo.table_index == table.index)
        if table.dynamic is None:
            keys.append(jnp.where(is_its & coo.is_valid, coo.ids, table.rows))
        else:
            raw_keys.append(raw.padded_where(~is_its, given.reshape(-1)))
        values.append(coo.factor[:, None] * coo.cotangents(cotangent, table.dim))
    if not values:
        no_words = jnp.zeros(0, jnp.uint32)
        no_ids = RawIds(no_words, no_words) if table.dynamic else jnp.zeros(0, jnp.int32)
        return no_ids, jnp.zeros((0, table.dim), jnp.float32)
    if table.dynamic is not None:
        return _sum_by_raw_id(raw_keys, values)
    ids, sums = sum_by_row(keys, values, table.rows)
    is_row = ids < table.rows
    return jnp.where(is_row, ids, -1), jnp.where(is_row[:, None], sums, 0)
