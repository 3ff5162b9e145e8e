"""What the `route` kernel is asked, and what it answers. ffi/common/route.h has the C++ side."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jtbe._src.base import abi
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors
from jtbe._src.kernels.descriptors import Bags
from jtbe._src.layout.structure import Layout, Stack, Table


class RoutedBags(NamedTuple):
    """Consecutive bags whose ids are to be routed.

    Attributes:
      id_batch: the index of their id batch in the call.
      bags: which they are.
      first_slot: the slot of the first, among those of its group. With None they have no slots, and
        their ids follow all the slots' in the queue.
    """

    id_batch: int
    bags: Bags
    first_slot: int | None

    def table(self, layout: Layout, id_batches: Sequence[IdBatch]) -> Table:
        return layout.table_of(id_batches[self.id_batch].features[self.bags.feature])

    def pooling(self, layout: Layout, id_batches: Sequence[IdBatch]) -> str:
        """Returns the name of their pooling. An unpooled id with a slot is a sum of one."""
        id_batch = id_batches[self.id_batch]
        if self.first_slot is None:
            return "none"
        pooling = layout.features[id_batch.features[self.bags.feature]].pooling
        return pooling if id_batch.pooled and pooling else "sum"


class RoutePlan(NamedTuple):
    """How to queue up some ids of one stack.

    Attributes:
      stack: its key.
      runs: the bags, in order of group and then of slot.
      slots: how many each group has.
      by_local_shard: if True, the slots of each owner are a group, the queue has a partition for
        each local shard, and rows count from the start of their table. If False, there is one group
        and one partition, and rows count from the start of their local shard.
      with_positions: whether the result must have `positions`.
    """

    stack: str
    runs: tuple[RoutedBags, ...]
    slots: int
    by_local_shard: bool
    with_positions: bool


class Routed(NamedTuple):
    """A queue of ids, in order of partition, then of slot, then of position.

    The first four fields are `[n]`, for all `n` positions of the id batches, or `[0]` if they are
    not needed. Spare room holds -1, and a weight of zero.

    Attributes:
      rows: each id's row in its local shard. An id that reads none is left out if the ids are
        partitioned among several row shards, and otherwise has -1.
      local_shards: each id's local shard, unless the partitions tell it.
      positions: each id's position, counted through all the id batches.
      weights: each id's weight, if any id batch has weights.
      offsets: `[partitions, slots + 1]`, where each slot starts in the queue.
      scales: `[groups * slots]`, the pooling scale of each slot's bag, or `[0]` if all are 1.
    """

    rows: jax.Array
    local_shards: jax.Array
    positions: jax.Array
    weights: jax.Array
    offsets: jax.Array
    scales: jax.Array


def result_shapes(layout: Layout, id_batches: Sequence[IdBatch], plan: RoutePlan) -> Routed:
    """Returns a `jax.ShapeDtypeStruct` for each of the results."""
    placement = layout.stacks[plan.stack].placement
    size = sum(id_batch.ids.size for id_batch in id_batches)
    partitions = placement.local_shards if plan.by_local_shard else 1
    groups = placement.owners if plan.by_local_shard else 1
    has_weights = any(id_batch.weights is not None for id_batch in id_batches)
    averages = any(run.pooling(layout, id_batches) in ("mean", "sqrtn") for run in plan.runs)
    types = {
        "rows": ((size,), np.int32),
        "local_shards": ((0 if plan.by_local_shard else size,), np.int32),
        "positions": ((size if plan.with_positions else 0,), np.int32),
        "weights": ((size if has_weights else 0,), np.float32),
        "offsets": ((partitions, plan.slots + 1), np.int32),
        "scales": ((groups * plan.slots if averages else 0,), np.float32),
    }
    return Routed._make(jax.ShapeDtypeStruct(*types[name]) for name in Routed._fields)


def segments(layout: Layout, id_batches: Sequence[IdBatch], plan: RoutePlan) -> np.ndarray:
    """Returns the `segments` operand, whose tables are those of `tables`."""
    place_in_stack = {table: i for i, table in enumerate(layout.stacks[plan.stack].tables)}
    return descriptors.pack_segments(
        [run.bags._replace(base=run.first_slot or 0) for run in plan.runs],
        id_batch=[run.id_batch for run in plan.runs],
        table=[place_in_stack[run.table(layout, id_batches)] for run in plan.runs],
        label=0,
        pooling=[abi.POOLING[run.pooling(layout, id_batches)] for run in plan.runs],
    )


def tables(stack: Stack, plan: RoutePlan) -> np.ndarray:
    """Returns the `tables` operand, which lists the stack's tables."""
    return abi.TABLE.pack(
        len(stack.tables),
        stack=-1,
        first_row=[0 if plan.by_local_shard else table.first_row for table in stack.tables],
        rows=[table.rows for table in stack.tables],
        owner=[table.owner for table in stack.tables],
        is_dynamic=stack.index is not None,
    ).view(np.int32)


def spec(stack: Stack) -> np.ndarray:
    """Returns the `stacks` attribute: the words of one `RouteSpec`."""
    words = abi.ROUTE_SPEC.pack(
        1,
        owners=stack.placement.owners,
        row_shards=stack.placement.row_shards,
        block_bits=stack.placement.block.bit_length() - 1,
        kept_rows=-1 if stack.kept_rows is None else stack.kept_rows,
    )
    return words.view(np.int32).ravel()
