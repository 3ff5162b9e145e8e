"""Packs cotangents into messages, and unpacks the sums of bags from messages into outputs.

A message has a vector for each slot. Taken as one array, it is
`[owners, row shards, column shards, slots, local dim]`. It may come in two parts: see `AllToAll`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jtbe._src.base import ordering
from jtbe._src.base.types import Array, Cotangents, Token
from jtbe._src.kernels import hyperparams, primitives
from jtbe._src.kernels.blocks import Block, Window
from jtbe._src.kernels.descriptors import Bags
from jtbe._src.kernels.routes import RoutePlan
from jtbe._src.layout.placements import WHOLE, Placement
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.sharded.routing import Request


class _Run(NamedTuple):
    """Bags that have consecutive slots."""

    batch_index: int
    bags: Bags
    table: Table
    owner: int
    first_slot: int


class Slots(NamedTuple):
    """Which bag each vector of a message belongs to.

    Attributes:
      requests, plan: what gave the bags their slots.
      scales: the pooling scale of each owner's slots, as `Routed` has them.
      placement: how many owners, row shards and column shards the message has.
      local_dim: the width of its vectors.
      own_part: None if the message is one array. Otherwise its first part is this device's own,
        and this is that part's index in the whole.
    """

    requests: Sequence[Request]
    plan: RoutePlan
    scales: jax.Array
    placement: Placement
    local_dim: int
    own_part: jax.Array | None = None

    def runs(self) -> Iterator[_Run]:
        for index, bags, first_slot in self.plan.runs:
            if first_slot is not None:
                request = self.requests[index]
                table = request.loads[bags.feature].table
                owner = table.owner if self.plan.by_local_shard else 0
                yield _Run(request.batch_index, bags, table, owner, first_slot)

    def windows(self, first_buffer: int, owner: int, column_shard: int, slot: int) -> list[Window]:
        """Returns a window for each row shard, from a slot on, given the message's first buffer."""
        placement, windows = self.placement, []
        for row_shard in range(placement.row_shards):
            local_shard = owner * placement.row_shards + row_shard
            device = local_shard * placement.column_shards + column_shard
            part, index = (0, device) if self.own_part is None else (device, 0)
            base = (index * self.plan.slots + slot) * self.local_dim
            windows.append(Window(first_buffer + part, base, self.local_dim))
        return windows

    def scale_window(self, buffer: int, run: _Run) -> Window | None:
        """Returns the window of a run's scales, given the buffer of `scales`."""
        if not self.scales.size:
            return None
        return Window(buffer, run.owner * self.plan.slots + run.first_slot, 1)

    def columns(self, table: Table, column_shard: int) -> range:
        """Returns those of a table's columns that a column shard holds."""
        first = column_shard * self.local_dim
        return range(first, min(first + self.local_dim, table.dim))


class Gradient(NamedTuple):
    """The cotangents of a call's id batches, the tables' `hyper`, and what to pack them after."""

    cotangents: Cotangents
    hyper: Array
    token: Token


class Message(NamedTuple):
    """The sums of some bags, as they have arrived."""

    slots: Slots
    parts: Sequence[jax.Array]


def unpack(
    layout: Layout, messages: Sequence[Message], shapes: Mapping[int, tuple[int, ...]]
) -> dict[int, jax.Array]:
    """Returns the outputs of these shapes, by the index of each one's id batch.

    A bag's output is the sum over its row shards, with the column shards side by side, times its
    pooling scale. The messages must have every bag of these id batches.
    """
    sources = [array for slots, parts in messages for array in (slots.scales, *parts)]
    target_buffers = {index: len(sources) + i for i, index in enumerate(shapes)}
    blocks, swaps, scale_buffer = [], {}, 0
    for slots, parts in messages:
        first_buffer = scale_buffer + 1
        if slots.own_part is not None:
            swaps[first_buffer] = slots.own_part
        for run in slots.runs():
            for shard in range(slots.placement.column_shards):
                if columns := slots.columns(run.table, shard):
                    base = run.bags.base + columns.start
                    target = Window(target_buffers[run.batch_index], base, run.bags.stride)
                    terms = tuple(slots.windows(first_buffer, run.owner, shard, run.first_slot))
                    scales = slots.scale_window(scale_buffer, run)
                    blocks.append(Block(target, run.bags.bags, len(columns), terms, scales))
        scale_buffer = first_buffer + len(parts)
    targets = tuple(jax.ShapeDtypeStruct(shape, layout.lookup_dtype) for shape in shapes.values())
    no_limits, token = jnp.zeros(0, jnp.float32), ordering.no_token()
    outputs = primitives.copy_blocks(
        layout, sources, no_limits, swaps, token, blocks=tuple(blocks), targets=targets
    )
    return dict(zip(shapes, outputs, strict=True))


def _spare_slots(slots: Slots, first_buffer: int) -> Iterator[Block]:
    """Yields blocks of zeros for the slots that an owner with fewer bags leaves."""
    used = {run.owner: run.first_slot + run.bags.bags for run in slots.runs()}
    for owner in range(slots.placement.owners):
        first = used.get(owner, 0)
        for shard in range(slots.placement.column_shards if first < slots.plan.slots else 0):
            for target in slots.windows(first_buffer, owner, shard, first):
                yield Block(target, slots.plan.slots - first, slots.local_dim)


def pack(layout: Layout, slots: Slots, gradient: Gradient, dtype: jnp.dtype) -> Sequence[jax.Array]:
    """Returns the parts of a message of cotangents, each `[devices, slots, local dim]`.

    A bag's cotangent is clipped, multiplied by its pooling scale, and given to every row shard.
    """
    if slots.own_part is not None and slots.placement.row_shards == 2:
        # Both row shards get the same, so one array serves as both parts.
        (part,) = pack(layout, slots._replace(placement=WHOLE, own_part=None), gradient, dtype)
        return [part, part]
    cotangents, hyper, token = gradient
    packed = {run.batch_index for run in slots.runs()}
    by_batch = {i: array for i, array in enumerate(cotangents) if array is not None and i in packed}
    sources = [slots.scales, *by_batch.values()]
    buffers = {index: 1 + i for i, index in enumerate(by_batch)}
    blocks = list(_spare_slots(slots, len(sources)))
    for run in slots.runs():
        limit = run.table.index if run.table.clips_gradient else None
        scales, rows = slots.scale_window(0, run), run.bags.bags
        for shard in range(slots.placement.column_shards):
            columns = slots.columns(run.table, shard)
            term = Window(buffers[run.batch_index], run.bags.base + columns.start, run.bags.stride)
            for target in slots.windows(len(sources), run.owner, shard, run.first_slot):
                if columns:
                    blocks.append(Block(target, rows, len(columns), (term,), scales, limit))
                if padding := slots.local_dim - len(columns):
                    after_columns = target._replace(base=target.base + len(columns))
                    blocks.append(Block(after_columns, rows, padding))

    devices = slots.placement.local_shards * slots.placement.column_shards
    swaps = {} if slots.own_part is None else {len(sources): slots.own_part}
    sizes = [1, 1] if swaps else [devices]
    shapes = [(size, slots.plan.slots, slots.local_dim) for size in sizes]
    return primitives.copy_blocks(
        layout,
        sources,
        hyperparams.unpack(hyper).max_gradient[:, 0],
        swaps,
        token,
        blocks=tuple(blocks),
        targets=tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes),
    )
