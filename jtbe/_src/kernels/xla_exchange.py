"""The kernels that serve exchanges, in `jax.numpy`. `primitives.py` describes each."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import ordering
from jtbe._src.base.arrays import find_last, group_by
from jtbe._src.base.types import Array, Arrays, Token
from jtbe._src.inputs.coo import CooIds
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import routes
from jtbe._src.kernels.blocks import Block, Swaps, Window
from jtbe._src.kernels.routes import Routed, RoutePlan
from jtbe._src.layout.structure import Layout


def _runs_of_positions(coo: CooIds, index: int, plan: RoutePlan) -> tuple[jax.Array, jax.Array]:
    """Returns each position's run, or the one past the last, and its bag there. Both are `[n]`."""
    offsets = coo.id_batch.offsets
    per_shard = 0 if offsets is None else offsets.shape[-1] - 1
    # The first bag, the end and the index of each run, after one that stands for none.
    bounds = [(-1, -1, len(plan.runs))]
    for number, (id_batch, bags, _) in enumerate(plan.runs):
        if id_batch == index:
            first = bags.shard * per_shard + bags.first_bag
            bounds.append((first, first + bags.bags, number))
    firsts, ends, numbers = jnp.array(sorted(bounds), jnp.int32).T
    found = find_last(firsts, coo.given_bag)
    runs = jnp.where(coo.given_bag < ends[found], numbers[found], len(plan.runs))
    return runs, coo.given_bag - firsts[found]


def _scales(layout: Layout, coos: Sequence[CooIds], plan: RoutePlan, size: int) -> jax.Array:
    scales, id_batches = jnp.ones(size, jnp.float32), [coo.id_batch for coo in coos]
    for run in plan.runs:
        coo, bags = coos[run.id_batch], run.bags
        if size and run.first_slot is not None and coo.bag_scale is not None:
            group = run.table(layout, id_batches).owner if plan.by_local_shard else 0
            by_shard = coo.bag_scale.reshape(1 if bags.bag_length else len(coo.offsets), -1)
            of_run = by_shard[bags.shard, bags.first_bag : bags.first_bag + bags.bags]
            scales = jax.lax.dynamic_update_slice(
                scales, of_run, [group * plan.slots + run.first_slot]
            )
    return scales


def route(
    layout: Layout, remap: Arrays, id_batches: Sequence[IdBatch], token: Token, plan: RoutePlan
) -> Routed:
    stack, shapes = layout.stacks[plan.stack], routes.result_shapes(layout, id_batches, plan)
    coos = [CooIds(layout, id_batch) for id_batch in id_batches]
    by_id_batch = [_runs_of_positions(coo, index, plan) for index, coo in enumerate(coos)]
    runs, bags = (jnp.concatenate(arrays) for arrays in zip(*by_id_batch, strict=True))
    tables = [run.table(layout, id_batches) for run in plan.runs]

    def by_run(values: Sequence[int]) -> jax.Array:
        return jnp.array([*values, 0], jnp.int32)[runs]

    ids = ordering.after(token, jnp.concatenate([coo.ids for coo in coos]))
    reads = (ids >= 0) & (ids < by_run([table.rows for table in tables]))
    reads, numbers = stack.remapped(remap, reads, ids)
    first_rows = 0 if plan.by_local_shard else by_run([table.first_row for table in tables])
    owners = by_run([table.owner for table in tables])
    local_shards, rows = stack.placement.locate(owners, first_rows, jnp.where(reads, numbers, 0))

    partitions, width = shapes.offsets.shape
    is_queued = runs < len(plan.runs)
    if plan.by_local_shard and stack.placement.row_shards > 1:
        is_queued &= reads
    first_slots = by_run([plan.slots if slot is None else slot for _, _, slot in plan.runs])
    # Slots are numbered through all the partitions.
    slots = jnp.minimum(first_slots + bags, plan.slots)
    slots += local_shards * width if plan.by_local_shard else 0
    slots = jnp.where(is_queued, slots, partitions * width)
    slots, _, order = jax.lax.sort((slots, runs, jnp.arange(len(ids), dtype=jnp.int32)), num_keys=3)
    offsets = jnp.searchsorted(slots, jnp.arange(partitions * width, dtype=jnp.int32))

    def queued(values: jax.Array, spare: int, like: jax.Array) -> jax.Array:
        return jnp.where(is_queued, values, spare)[order[: like.size]]

    weights = [jnp.ones_like(c.ids, jnp.float32) if c.weights is None else c.weights for c in coos]
    return Routed(
        rows=queued(jnp.where(reads, rows, -1), -1, shapes.rows),
        local_shards=queued(local_shards, -1, shapes.local_shards),
        positions=queued(jnp.arange(len(ids), dtype=jnp.int32), -1, shapes.positions),
        weights=queued(jnp.concatenate(weights), 0, shapes.weights),
        offsets=offsets.astype(jnp.int32).reshape(partitions, width),
        scales=_scales(layout, coos, plan, shapes.scales.size),
    )


def deduplicate(
    words: Sequence[jax.Array], counts: jax.Array | None, largest: Sequence[int], room: int
) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    unsigned = [jax.lax.bitcast_convert_type(word, jnp.uint32) for word in words]
    limits = np.array(largest, np.uint32)
    is_key = jnp.stack([word <= limit for word, limit in zip(unsigned, limits, strict=True)]).all(0)
    fills = limits + np.uint32(1)
    keys = [jnp.where(is_key, word, fill) for word, fill in zip(unsigned, fills, strict=True)]
    entries = group_by(*keys, is_stable=False).group_of_entries()
    entries = jnp.where(is_key & (entries < room), entries, room)
    totals = jax.ops.segment_sum(
        jnp.ones_like(entries) if counts is None else counts, entries, room
    )
    distinct = [
        jnp.full(room, fill).at[entries].set(word, mode="drop")
        for word, fill in zip(words, fills.view(np.int32), strict=True)
    ]
    return jnp.where(entries < room, entries, -1), totals, distinct


def _swapped(buffers: Sequence[jax.Array], swaps: Swaps, first_buffer: int) -> list[jax.Array]:
    result = list(buffers)
    for index in range(len(buffers)):
        if (is_swapped := swaps.get(first_buffer + index)) is not None:
            first, second = buffers[index : index + 2]
            result[index] = jnp.where(is_swapped == 1, second, first)
            result[index + 1] = jnp.where(is_swapped == 1, first, second)
    return result


def _block_values(block: Block, sources: Sequence[jax.Array], limits: Array) -> jax.Array:
    """Returns what a block's target becomes, float32 `[rows, columns]`."""

    def read(window: Window, columns: int) -> jax.Array:
        size = block.rows * window.stride
        flat = sources[window.buffer].ravel()[window.base : window.base + size]
        by_row = jnp.pad(flat, (0, size - len(flat))).reshape(block.rows, window.stride)
        return by_row[:, :columns].astype(jnp.float32)

    values = jnp.zeros((block.rows, block.columns), jnp.float32)
    for term in block.terms:
        values += read(term, block.columns)
    if block.limit is not None:
        limit = limits[block.limit]
        values = jnp.where(limit > 0, jnp.clip(values, -limit, limit), values)
    return values if block.scales is None else read(block.scales, 1) * values


def copy_blocks(
    sources: Sequence[jax.Array],
    limits: Array,
    swaps: Swaps,
    blocks: Sequence[Block],
    targets: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    sources = _swapped(sources, swaps, 0)
    # Blocks that lie side by side make a band as wide as their stride, and bands make a target.
    bands: list[list[jax.Array]] = [[] for _ in targets]
    band: list[jax.Array] = []
    for block in sorted(blocks, key=lambda block: block.target):
        band.append(_block_values(block, sources, limits))
        if sum(values.shape[1] for values in band) == block.target.stride:
            bands[block.target.buffer - len(sources)].append(jnp.concatenate(band, axis=1).ravel())
            band = []
    filled = [
        jnp.concatenate(its_bands).reshape(target.shape).astype(target.dtype)
        for its_bands, target in zip(bands, targets, strict=True)
    ]
    return _swapped(filled, swaps, len(sources))
