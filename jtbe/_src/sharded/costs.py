"""What a placement costs each device: a model of the exchanges, for the planner."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jtbe._src.layout.placements import MeshConfig, Placement
from jtbe._src.layout.structure import Stack, total_bytes
from jtbe._src.sharded import column_update
from jtbe._src.sharded.routing import SLACK, ids_per_round, sends_rows

# Each table's placement, and its owner if the user chose that.
Choice = Mapping[str, tuple[Placement, int | None]]

# The size of an id, an offset or a float32.
_WORD_BYTES = 4
_BALANCING_SWEEPS = 3

# How long each of the other parts of a `Cost` takes, where a byte of its load takes 1.
# `benchmarks/sharded.py --only costs` fits them to steps on two processes. Routing is a small part
# of those, so its weight is the least certain.
WEIGHTS = {"traffic": 20, "visits": 400, "routed": 400}
# Two devices swap their messages, and more need an all-to-all, in which a byte of a large
# message takes about this many times as long. The same benchmark measures it.
ALL_TO_ALL_FACTOR = 3


class Use(NamedTuple):
    """What one feature asks of its table in a step of the whole mesh."""

    pooled: bool
    bags: float  # An unpooled id counts as a bag.
    ids: float


@dataclasses.dataclass(frozen=True)
class Cost:
    """What some stacks cost each device. The default is the cost of none.

    Attributes:
      memory: the bytes of its arrays, with the padding that makes every device's the same.
      host: the same, for the arrays that it keeps in host memory.
      load: the bytes of the rows that it reads and writes in a step, in the shape of the mesh.
      traffic: the bytes that it receives in a step.
      visits: the ids that its lookup and each pass of its update go through, in the shape of the
        mesh. Narrow rows do not make those cheaper.
      routed: the ids of its own that it partitions by row shard, or deduplicates.
    """

    memory: int = 0
    host: int = 0
    load: np.ndarray | float = 0
    traffic: float = 0
    visits: np.ndarray | float = 0
    routed: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.memory + other.memory,
            self.host + other.host,
            self.load + other.load,
            self.traffic + other.traffic,
            self.visits + other.visits,
            self.routed + other.routed,
        )

    def time(self, devices: int) -> float:
        """Returns how long a step takes the busiest of so many, where a byte of load takes 1."""
        traffic = self.traffic * (ALL_TO_ALL_FACTOR if devices > 2 else 1)
        total = self.load + WEIGHTS["traffic"] * traffic
        total = total + WEIGHTS["visits"] * self.visits + WEIGHTS["routed"] * self.routed
        return float(np.max(total))


class Budget(NamedTuple):
    """The bytes that each device may use, of its memory and of its host's."""

    device: float
    host: float

    def excess(self, device: float, host: float) -> float:
        """Returns the bytes by which this use is over the budget."""
        return max(device - self.device, 0) + max(host - self.host, 0)


def balanced_owners(shares: np.ndarray, chosen: Sequence[int | None], owners: int) -> list[int]:
    """Returns each table's owner, so that owners have like shares of several things at once.

    Args:
      shares: `[tables, things]`, how much each table has of each, such as rows or ids.
      chosen: each table's owner, or None to have it chosen.
    """
    shares = shares / np.maximum(shares.sum(axis=0), 1)
    result, held = [0] * len(shares), np.zeros((owners, shares.shape[1]))
    order = sorted(range(len(shares)), key=lambda i: (chosen[i] is None, -shares[i].sum()))
    # Each table goes where it adds least to the sum of the squared shares. Later sweeps move it.
    for sweep in range(_BALANCING_SWEEPS):
        for table in order:
            if sweep > 0:
                held[result[table]] -= shares[table]
            owner = chosen[table]
            result[table] = int(np.argmin(held @ shares[table])) if owner is None else owner
            held[result[table]] += shares[table]
    return result


def shares_to_balance(rows: int, uses: Sequence[Use], row_shards: int) -> tuple[float, ...]:
    """Returns what a table adds to its owner's memory, to its kernels' work and to its messages."""
    vectors = sum(min(use.bags * row_shards, SLACK * min(use.ids, rows)) for use in uses)
    return rows, sum(use.ids for use in uses), vectors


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


class _Messages(NamedTuple):
    """What a device sends each local shard in a step. Every owner gets as much as the busiest."""

    ids: float  # The room for ids, in bags or as distinct rows.
    offsets: float
    vectors: float
    # How many of the device's own ids a kernel partitions by row shard, or deduplicates.
    routed: float
    raw_ids: float  # The room for those that ask for their rows first.


def _messages(mesh_config: MeshConfig, stack: Stack, uses: Sequence[Sequence[Use]]) -> _Messages:
    row_shards, batch_shards = stack.placement.row_shards, mesh_config.size(mesh_config.batch_axes)
    slack = SLACK if row_shards > 1 else 1
    routed = 0.0
    sent_bags, bag_ids, distinct_rows, all_ids = np.zeros((4, stack.placement.owners))
    for table, table_uses in zip(stack.tables, uses, strict=True):
        for use in table_uses:
            bags, ids = use.bags / batch_shards, use.ids / batch_shards
            all_ids[table.owner] += ids
            by_row = sends_rows(use.pooled, bags, ids, table.rows, row_shards)
            routed += ids if by_row or row_shards > 1 else 0
            if by_row:
                distinct_rows[table.owner] += min(slack * ids, table.rows) / row_shards
            else:
                sent_bags[table.owner] += bags
                bag_ids[table.owner] += ids
    ids = ids_per_round(slack * bag_ids.max() / row_shards, bag_ids.max())
    rows = distinct_rows.max()
    raw_ids = 0.0
    if stack.index is not None:
        routed += all_ids.sum()
        raw_ids = ids_per_round(slack * all_ids.max() / row_shards, all_ids.max())
    return _Messages(ids + rows, sent_bags.max(), sent_bags.max() + rows, routed, raw_ids)


def _traffic(mesh_config: MeshConfig, stack: Stack, messages: _Messages) -> float:
    """Returns the bytes that a device receives in a step."""
    placement = stack.placement
    # A lookup reaches the devices of one copy. A gradient comes from every share of the batch.
    in_copy = mesh_config.size(placement.axes) - 1
    senders = mesh_config.size(mesh_config.batch_axes) if stack.rule.trains else 1
    vector_bytes = stack.local.dim * mesh_config.exchange_dtype.itemsize
    # Ids travel once for both.
    words = max(in_copy, senders - 1) * (messages.ids + messages.offsets)
    # A raw id is two words and a count. Its row comes back for the lookup and for the update, and
    # the update's rows travel again, since some are new.
    if stack.index is not None:
        words += (3 * max(in_copy, senders - 1) + 2 * in_copy) * messages.raw_ids
        words += in_copy * (messages.ids + messages.offsets)
    # Column shards combine some numbers for each id, in a ring or by a swap.
    combined = senders * messages.ids * column_update.words_per_id(stack)
    words += 2 * combined * (1 - 1 / placement.column_shards)
    return (in_copy + senders - 1) * messages.vectors * vector_bytes + _WORD_BYTES * words


def _visits_by_owner(stack: Stack, uses: Sequence[Sequence[Use]], replicas: int) -> np.ndarray:
    """Returns how many ids the kernels of a device of each owner go through, `[owners]`."""
    updates = 1 + len(column_update.sum_rounds(stack)) + column_update.needs_range(stack)
    passes = 1 / replicas + (updates if stack.rule.trains else 0)
    visits = np.zeros(stack.placement.owners)
    for table, table_uses in zip(stack.tables, uses, strict=True):
        visits[table.owner] += passes * sum(use.ids for use in table_uses)
    return visits / stack.placement.row_shards


def of_stack(mesh_config: MeshConfig, stack: Stack, uses: Sequence[Sequence[Use]]) -> Cost:
    """Returns a stack's cost, given the uses of each of its tables."""
    placement, batch_axes = stack.placement, mesh_config.batch_axes
    replicas = mesh_config.size(axis for axis in batch_axes if axis not in placement.axes)
    owners = mesh_config.indices(placement.owner_axes)
    messages = _messages(mesh_config, stack, uses)
    return Cost(
        *bytes_held(stack),
        load=_load_by_owner(stack, uses, replicas)[owners],
        traffic=_traffic(mesh_config, stack, messages),
        visits=_visits_by_owner(stack, uses, replicas)[owners],
        routed=messages.routed,
    )
