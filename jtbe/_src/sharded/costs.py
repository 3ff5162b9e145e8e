"""What a placement costs each device: a model of the exchanges, for the planner."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jtbe._src.layout.placements import MeshConfig, Placement, balance
from jtbe._src.layout.structure import Stack, total_bytes
from jtbe._src.sharded.routing import SLACK, sends_rows

# Each table's placement, and its owner if the user chose that.
Choice = Mapping[str, tuple[Placement, int | None]]

# The size of an id, an offset or a float32.
_WORD_BYTES = 4


class Use(NamedTuple):
    """What one feature asks of its table in a step of the whole mesh."""

    pooled: bool
    bags: float
    ids: float


@dataclasses.dataclass(frozen=True)
class Cost:
    """The bytes that some stacks cost each device. The default is the cost of none.

    Attributes:
      memory: of its arrays, with the padding that makes every device's the same.
      host: the same, for the arrays that it keeps in host memory.
      load: of the rows that it reads and writes in a step, in the shape of the mesh.
      traffic: that it receives in a step.
    """

    memory: int = 0
    host: int = 0
    load: np.ndarray | float = 0
    traffic: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.memory + other.memory,
            self.host + other.host,
            self.load + other.load,
            self.traffic + other.traffic,
        )


class Budget(NamedTuple):
    """The bytes that each device may use, of its memory and of its host's."""

    device: float
    host: float

    def excess(self, device: float, host: float) -> float:
        """Returns the bytes by which this use is over the budget."""
        return max(device - self.device, 0) + max(host - self.host, 0)


def balanced_owners(
    rows: Sequence[int], ids: Sequence[float], chosen: Sequence[int | None], owners: int
) -> list[int]:
    """Returns each table's owner, so that owners have like shares of a stack's rows and ids."""
    row_counts, id_counts = np.array(rows), np.array(ids)
    sizes = row_counts / row_counts.sum() + id_counts / max(id_counts.sum(), 1)
    return balance(sizes.tolist(), chosen, owners)


def bytes_held(stack: Stack) -> tuple[int, int]:
    """Returns a device's bytes of a stack: those in its memory, and those in its host's."""
    shapes = stack.local.arrays
    host = total_bytes(shape for name, shape in shapes.items() if stack.declared[name].on_host)
    return total_bytes(shapes.values()) - host, host


def _rows_stepped(stack: Stack, table_rows: int, uses: Sequence[Use]) -> float:
    """Returns how many of a table's rows a step changes in each row shard."""
    if not stack.rule.trains:
        return 0
    return min(sum(use.ids for use in uses), table_rows) / stack.placement.row_shards


def _load_by_owner(stack: Stack, uses: Sequence[Sequence[Use]], replicas: int) -> np.ndarray:
    """Returns the bytes that a device of each owner reads and writes in a step, `[owners]`."""
    local = stack.local
    weight_bytes = total_bytes(local.weights().values())
    read_per_id = weight_bytes / local.rows
    stepped_per_row = (weight_bytes + total_bytes(local.slots().values())) / local.rows
    cotangent_per_id = _WORD_BYTES * local.dim if stack.rule.trains else 0
    load = np.zeros(stack.placement.owners)
    for table, table_uses in zip(stack.tables, uses, strict=True):
        for use in table_uses:
            # Replicas divide the lookups, but each takes the whole step.
            ids = use.ids / stack.placement.row_shards
            load[table.owner] += ids / replicas * read_per_id + ids * cotangent_per_id
        load[table.owner] += _rows_stepped(stack, table.rows, table_uses) * 2 * stepped_per_row
    return load


def _message_bytes(mesh_config: MeshConfig, stack: Stack, uses: Sequence[Sequence[Use]]) -> float:
    """Returns the bytes that one device exchanges with another, in a lookup or in an update."""
    row_shards, batch_shards = stack.placement.row_shards, mesh_config.size(mesh_config.batch_axes)
    entry_bytes = _WORD_BYTES + stack.local.dim * mesh_config.exchange_dtype.itemsize
    slack = SLACK if row_shards > 1 else 1
    by_bag, by_row = np.zeros((2, stack.placement.owners))
    for table, table_uses in zip(stack.tables, uses, strict=True):
        for use in table_uses:
            bags, ids = use.bags / batch_shards, use.ids / batch_shards
            if sends_rows(use.pooled, bags, ids, table.rows, row_shards):
                by_row[table.owner] += min(slack * ids, table.rows) / row_shards * entry_bytes
            else:
                by_bag[table.owner] += bags * entry_bytes + _WORD_BYTES * ids / row_shards
    # Every owner's buffers are as large as the busiest one's.
    return by_bag.max() + by_row.max()


def _column_traffic(stack: Stack, uses: Sequence[Sequence[Use]]) -> float:
    """Returns the bytes by which column shards add up a number or two for each row they step."""
    if stack.rule.is_elementwise:
        return 0
    placement = stack.placement
    slack = SLACK if placement.row_shards > 1 else 1
    rows = np.zeros(placement.owners)
    for table, table_uses in zip(stack.tables, uses, strict=True):
        rows[table.owner] += slack * _rows_stepped(stack, table.rows, table_uses)
    return 2 * _WORD_BYTES * rows.max() * (1 - 1 / placement.column_shards)


def of_stack(mesh_config: MeshConfig, stack: Stack, uses: Sequence[Sequence[Use]]) -> Cost:
    """Returns a stack's cost, given the uses of each of its tables."""
    placement, batch_axes = stack.placement, mesh_config.batch_axes
    replicas = mesh_config.size(axis for axis in batch_axes if axis not in placement.axes)
    messages = mesh_config.size(placement.axes) - 1
    if stack.rule.trains:
        # A gradient comes from every other device that has a share of the batch.
        messages += mesh_config.size(batch_axes) - 1
    traffic = messages * _message_bytes(mesh_config, stack, uses) + _column_traffic(stack, uses)
    load = _load_by_owner(stack, uses, replicas)[mesh_config.indices(placement.owner_axes)]
    memory, host = bytes_held(stack)
    return Cost(memory, host, load, traffic)
