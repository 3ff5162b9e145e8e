"""Builds the arrays that tell a kernel what to do. ffi/common/descriptors.h defines their rows."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.types import Array
from jtbe._src.inputs import output_layout
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.layout.structure import Layout, Stack


class Bags(NamedTuple):
    """Consecutive bags of one feature in one shard of an id batch, and their place in its output.

    Attributes:
      feature: the feature's index in the id batch.
      first_bag: the index of the first among the shard's bags.
      bags: how many there are.
      stride: the elements of the output from one bag to the next.
      base: the element of the flat output at which the first starts.
      shard: the shard's index.
      bag_length: the ids per bag if the id batch has no offsets, and otherwise zero.
    """

    feature: int
    first_bag: int
    bags: int
    stride: int
    base: int
    shard: int = 0
    bag_length: int = 0


def _bags_of_first_shard(layout: Layout, id_batch: IdBatch) -> list[Bags]:
    """Returns the bags of each feature in the first shard of an id batch that has offsets."""
    if id_batch.pooled:
        # They go in the order of the ids, so that a row's gradient adds up as at one batch size.
        blocks = output_layout.in_order_of_ids(id_batch.output_blocks(id_batch.dims(layout)))
        return [
            Bags(
                feature=block.feature,
                first_bag=block.first_bag,
                bags=block.bags,
                stride=block.stride,
                base=block.start,
            )
            for block in blocks
        ]
    width = id_batch.output_shape(layout)[-1]
    return [
        Bags(feature=feature, first_bag=first, bags=end - first, stride=width, base=0)
        for feature, (first, end) in enumerate(itertools.pairwise(id_batch.edges))
    ]


def bags_of(layout: Layout, id_batch: IdBatch) -> list[Bags]:
    """Returns the bags of each of an id batch's segments."""
    shape = id_batch.output_shape(layout)
    if id_batch.offsets is None:
        whole = Bags(
            feature=0,
            first_bag=0,
            bags=math.prod(shape[:-1]),
            stride=shape[-1],
            base=0,
            bag_length=id_batch.ids.shape[-1] if id_batch.pooled else 1,
        )
        return [whole]

    first_shard = _bags_of_first_shard(layout, id_batch)
    shard_size = math.prod(shape[id_batch.ids.ndim - 1 :])
    needed = [run for run in first_shard if run.bags > 0]
    if not needed:
        # One segment must stay: it checks the only offset, and zeroes an unpooled output.
        needed = first_shard[:1]
    result = []
    for shard in range(math.prod(id_batch.ids.shape[:-1])):
        for run in needed:
            result.append(run._replace(shard=shard, base=shard * shard_size + run.base))
    return result


def _pooling(layout: Layout, id_batch: IdBatch, feature: str) -> int:
    pooling = layout.features[feature].pooling if id_batch.pooled else None
    return abi.POOLING["none" if pooling is None else pooling]


def pack_segments(runs: Sequence[Bags], **other_fields: Sequence[int] | int) -> np.ndarray:
    """Returns a segment for each run of bags, int32 `[segments, words]`."""
    bases = np.array([run.base for run in runs], np.int64)
    return abi.SEGMENT.pack(
        len(runs),
        shard=[run.shard for run in runs],
        first_bag=[run.first_bag for run in runs],
        bags=[run.bags for run in runs],
        bag_length=[run.bag_length for run in runs],
        stride=[run.stride for run in runs],
        base_low=bases & 0xFFFFFFFF,
        base_high=bases >> 32,
        **other_fields,
    ).view(np.int32)


def segments(layout: Layout, id_batches: Sequence[IdBatch]) -> tuple[Array, str]:
    """Returns the `segments` operand, int32 `[segments, words]`, and the `labels` attribute.

    A label is a line that names a feature and its table in a report of bad input.
    """
    labels: dict[str, int] = {}
    runs: list[Bags] = []
    batch_indices, features, poolings, traced_tables = [], [], [], []
    for index, id_batch in enumerate(id_batches):
        batch_runs = bags_of(layout, id_batch)
        runs += batch_runs
        for run in batch_runs:
            feature = id_batch.features[run.feature]
            labels.setdefault(feature, len(labels))
            batch_indices.append(index)
            features.append(feature)
            poolings.append(_pooling(layout, id_batch, feature))
        if id_batch.tables is not None:
            feature_indices = np.array([run.feature for run in batch_runs], np.int32)
            traced_tables.append(id_batch.table_indices[feature_indices])

    rows: Array = pack_segments(
        runs,
        id_batch=batch_indices,
        table=[layout.table_of(feature).index for feature in features],
        label=[labels[feature] for feature in features],
        pooling=poolings,
    )
    if traced_tables:
        # On a mesh, which table a segment reads depends on the device.
        column = abi.SEGMENT.columns("table").start
        rows = abi.with_columns(rows, {column: jnp.concatenate(traced_tables)[:, None]})
    # repr escapes any tabs and newlines in users' names.
    return rows, "".join(f"feature {name!r}\t{layout.table_of(name)}\n" for name in labels)


def stacks_read(layout: Layout, id_batches: Iterable[IdBatch]) -> list[str]:
    """Returns the sorted keys of the stacks that these id batches read."""
    keys: set[str] = set()
    for id_batch in id_batches:
        keys.update(layout.table_of(feature).stack for feature in id_batch.features)
    return sorted(keys)


def tables(layout: Layout, stacks: Collection[str]) -> np.ndarray:
    """Returns the `tables` operand, int32 `[tables, words]`, for a call that holds these stacks."""
    index = {key: i for i, key in enumerate(stacks)}
    members = layout.tables.values()
    return abi.TABLE.pack(
        len(members),
        stack=[index.get(table.stack, -1) for table in members],
        first_row=[table.first_row for table in members],
        rows=[table.rows for table in members],
        owner=0,
        is_dynamic=[table.dynamic is not None for table in members],
    ).view(np.int32)


def holding_only(tables: Array, is_held: Array) -> Array:
    """Returns a `tables` operand in which the call holds no table but those of a traced mask."""
    column = abi.TABLE.columns("stack")
    stack_indices = jnp.where(is_held[:, None], tables[:, column], -1)
    return abi.with_columns(tables, {column.start: stack_indices})


def _rule_id(stack: Stack) -> int:
    if stack.rule.native is None:
        raise NotImplementedError(
            f"optimizer {stack.rule.name!r} has no rule in ffi/common/optimizers.h, so only "
            "backend='xla' can run its tables."
        )
    return stack.rule.native.id


def stack_specs(stacks: Sequence[Stack]) -> np.ndarray:
    """Returns the `stacks` attribute: the words of one `StackSpec` per stack, as flat int32."""
    specs = abi.STACK_SPEC.pack(
        len(stacks),
        rows=[stack.rows for stack in stacks],
        dim=[stack.dim for stack in stacks],
        format=[abi.FORMAT[stack.format.name] for stack in stacks],
        rule=[_rule_id(stack) for stack in stacks],
        bfloat16_slots=[stack.has_bfloat16_slots for stack in stacks],
        remap_length=[0 if stack.kept_rows is None else stack.id_count for stack in stacks],
        exponent_bits=[stack.format.exponent_bits for stack in stacks],
        exponent_bias=[stack.format.exponent_bias for stack in stacks],
        sets=[stack.sets for stack in stacks],
        has_stamps=[stack.has_stamps for stack in stacks],
    )
    return specs.view(np.int32).ravel()


def id_batch_operands(id_batch: IdBatch, cotangent: Array | None) -> tuple[list[Array], int]:
    """Returns an id batch's operands in the kernels' order, and its entry of `flags`."""
    optional = {"offsets": id_batch.offsets, "weights": id_batch.weights, "cotangent": cotangent}
    operands, flags = [id_batch.ids], 0
    for bit, name in enumerate(abi.ID_BATCH_FLAG.names):
        array = optional[name]
        if array is not None:
            operands.append(array)
            flags |= 1 << bit
    return operands, flags


def fills(first_rows: jax.Array, seeds: jax.Array, bound: float) -> jax.Array:
    """Returns the `fills` operand, uint32 `[tables, words]`, which makes tables uniform.

    Args:
      first_rows: each table's first row in the array to fill, int32 `[tables]`, rising.
      seeds: each table's seed, uint32 `[tables, 2]`.
      bound: the bound on the values' size.
    """
    rows = abi.FILL.pack(len(first_rows), first_row=0, scale=bound, seed=0)
    return abi.FILL.with_traced(rows, first_row=first_rows[:, None], seed=seeds)
