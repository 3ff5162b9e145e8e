"""What a placement costs each device: a model of the exchanges, for the planner."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jtbe._src.layout.placements import MeshConfig, Placement, balance
from jtbe._src.layout.structure import Stack, total_bytes
from jtbe._src.sharded.routing import SLACK, sends_rows

# Each table's placement, and its owner if the user chose that.
Choice = Mapping[str, tuple[Placement, int | None]]


class Use(NamedTuple):
    """One feature's, in a step of the whole mesh."""

    pooled: bool
    bags: float
    ids: float


class Cost(NamedTuple):
    """Bytes on each device."""

    memory: Any  # Tables and caches, with the padding that makes every device's the same.
    load: Any  # Rows read and written in a step, in the shape of the mesh.
    traffic: Any  # Received in a step.
    host: Any  # Like `memory`, for what it keeps in host memory.

    def __add__(self, other: Any) -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))


class Budget(NamedTuple):
    """The bytes that each device may use, of its memory and of its host's."""

    device: float
    host: float

    def excess(self, device: float, host: float) -> float:
        return max(device - self.device, 0) + max(host - self.host, 0)


def balanced_owners(
    rows: Sequence[int], ids: Sequence[float], given: Sequence[int | None], owners: int
) -> list[int]:
    """Returns each table's owner, so that owners have like shares of a stack's rows and ids."""
    row_counts, id_counts = np.array(rows), np.array(ids)
    sizes = row_counts / row_counts.sum() + id_counts / max(id_counts.sum(), 1)
    return balance(sizes.tolist(), given, owners)


def bytes_held(stack: Stack) -> tuple[int, int]:
    """Returns a device's bytes of a stack: those in its memory, and those in its host's."""
    arrays = stack.local.arrays
    host = total_bytes(like for name, like in arrays.items() if stack.declared[name].on_host)
    return total_bytes(arrays.values()) - host, host


def of_stack(mesh_config: MeshConfig, stack: Stack, uses: Sequence[Sequence[Use]]) -> Cost:
    """`uses` has those of each of its tables."""
    placement, local = stack.placement, stack.local
    batch, trains = mesh_config.size(mesh_config.batch_axes), stack.rule.trains
    replicas = mesh_config.size(
        axis for axis in mesh_config.batch_axes if axis not in placement.axes
    )
    memory, host = bytes_held(stack)
    read, written = (
        total_bytes(x.values()) / local.rows
        for x in (local.weights(), {**local.weights(), **local.slots()})
    )
    vector = local.dim * mesh_config.exchange_dtype.itemsize

    # By owner. Every device's buffers are as large as the busiest's.
    load, by_bag, by_row, stepped = np.zeros((4, placement.owners))
    slack = SLACK if placement.row_shards > 1 else 1
    for table, own in zip(stack.tables, uses, strict=True):
        for pooled, bags, ids in own:
            share = ids / placement.row_shards
            load[table.owner] += share / replicas * read + trains * share * 4 * local.dim
            bags, ids = bags / batch, ids / batch
            if sends_rows(pooled, bags, ids, table.rows, placement.row_shards):
                sent = min(slack * ids, table.rows) / placement.row_shards
                by_row[table.owner] += sent * (4 + vector)
            else:
                by_bag[table.owner] += bags * (4 + vector) + 4 * ids / placement.row_shards
        touched = min(sum(use.ids for use in own), table.rows) / placement.row_shards
        load[table.owner] += trains * touched * 2 * written
        stepped[table.owner] += trains * slack * touched
    group = mesh_config.size(placement.axes)
    senders = mesh_config.size(axis for axis in placement.axes if axis in mesh_config.batch_axes)
    messages = group - 1 + trains * (senders * replicas - 1)
    traffic = messages * (by_bag.max() + by_row.max())
    if not stack.rule.is_elementwise:
        # Column shards add up a number or two for each row.
        traffic += 2 * 4 * stepped.max() * (1 - 1 / placement.column_shards)
    return Cost(memory, load[mesh_config.indices(placement.owner_axes)], traffic, host)
