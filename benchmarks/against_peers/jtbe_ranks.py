"""jtbe in one of two processes that gloo joins, and the limit of what such a step can cost."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

import jtbe
from against_peers import placed
from against_peers.baseline import Rank
from common.workloads import LEARNING_RATE, Inputs, Workload

_T = TypeVar("_T")


def _join(rank: Rank) -> None:
    jax.distributed.initialize(rank.coordinator, num_processes=2, process_id=rank.index)


def _mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(jax.devices(), ["x"])


def _message(words: int) -> jax.Array:
    """Returns an array of which each process has so many words."""
    return jax.device_put(np.ones(2 * words, np.float32), jax.NamedSharding(_mesh(), jax.P("x")))


def _on_each_device(function: Callable[[_T], _T]) -> Callable[[_T], _T]:
    return jax.jit(jax.shard_map(function, mesh=_mesh(), in_specs=jax.P("x"), out_specs=jax.P("x")))


class JtbeBatch(placed.Placed):
    form: placed.Form = "Batch"

    def __init__(self, workload: Workload, inputs: Inputs, device: str, rank: Rank) -> None:
        _join(rank)
        super().__init__(workload, inputs, rank.placement, self.form)


class JtbeDict(JtbeBatch):
    form = "dict"


def _own_bags(workload: Workload, ids: np.ndarray, rank: Rank) -> dict[str, jtbe.Jagged]:
    """Returns all the examples' ids for the rows that this process holds, by table."""
    bags, owners = {}, workload.balanced_owners(2)
    for name, owner, of_table in zip(
        workload.table_names, owners, workload.split_by_table(ids), strict=True
    ):
        dense = of_table.reshape(workload.batch, -1)
        if rank.placement == "rows":
            is_own = dense % 2 == rank.index
            bags[name] = jtbe.Jagged.from_lengths(
                dense[is_own] // 2, is_own.sum(axis=1), dense.size
            )
        elif rank.placement == "columns" or owner == rank.index:
            bags[name] = jtbe.Jagged(of_table, np.arange(workload.batch + 1) * dense.shape[1])
    return bags


class Swap:
    """The bare exchange of a table-wise step's sums, as two devices make it."""

    version = ""
    # How many times as large as the message that arrives each device's array is.
    size_factor = 1

    def __init__(self, workload: Workload, inputs: Inputs, device: str, rank: Rank) -> None:
        _join(rank)
        self._message = _message(inputs.cotangent.size // 4 * self.size_factor)
        self._exchange = _on_each_device(self.exchange)
        self.wait(self.step(0))

    @staticmethod
    def exchange(messages: _T) -> _T:
        return jax.lax.ppermute(messages, "x", [(0, 1), (1, 0)])

    def step(self, batch: int) -> jax.Array:
        return self._exchange(self._message)

    def wait(self, output: jax.Array) -> None:
        output.block_until_ready()


class AllToAll(Swap):
    """The same exchange, as more than two devices would make it."""

    size_factor = 2

    @staticmethod
    def exchange(messages: _T) -> _T:
        return jax.lax.all_to_all(messages, "x", 0, 0, tiled=True)


class Limit:
    """One device's kernels on this process's share of a step, and then the bare collectives.

    Those swap the ids, the sums and the cotangents that the other process needs. Nothing is routed
    or packed, column shards add up no row statistics, and nothing uses what arrives.
    """

    version = ""

    def __init__(self, workload: Workload, inputs: Inputs, device: str, rank: Rank) -> None:
        _join(rank)
        self._batches = jax.device_put([_own_bags(workload, ids, rank) for ids in inputs.ids])
        row_shards = 2 if rank.placement == "rows" else 1
        dim = workload.dim // 2 if rank.placement == "columns" else workload.dim
        specs = {
            name: jtbe.TableSpec(-(-rows // row_shards), dim)
            for name, rows in zip(workload.table_names, workload.rows, strict=True)
            if name in self._batches[0]
        }
        self._tables = jtbe.init(0, specs, optimizer=jtbe.optim.rowwise_adagrad(LEARNING_RATE))
        self._cotangent = jax.device_put(dict.fromkeys(specs, inputs.cotangent[:, :dim]))
        self._step = jax.jit(placed.step, donate_argnums=0)

        floats = inputs.cotangent.size // 4 * row_shards
        ids = inputs.ids.shape[1] // (2 if rank.placement == "columns" else 4)
        self._messages = [_message(size) for size in (ids, floats, floats)]
        self._swap = _on_each_device(Swap.exchange)
        self.wait(self.step(0))

    def step(self, batch: int) -> object:
        self._tables, output = self._step(self._tables, self._batches[batch], self._cotangent, {})
        return jax.block_until_ready(output), self._swap(self._messages)

    def wait(self, output: object) -> None:
        jax.block_until_ready((output, self._tables))
