"""A workload's tables in jtbe, in one of several placements, behind the baselines' interface."""

import dataclasses
from typing import Literal

import jax
import numpy as np

import jtbe
from against_peers.baseline import Baseline
from common.workloads import BATCHES, LEARNING_RATE, Inputs, Workload, split_like

Placement = Literal["one device", "cached", "table-wise", "rows", "columns", "replicated"]
Form = Literal["dict", "Batch"]
Output = jax.Array | dict[str, jax.Array]

FORMS: tuple[Form, ...] = ("dict", "Batch")
# These lie on a mesh of two devices.
ON_A_MESH: tuple[Placement, ...] = ("table-wise", "rows", "columns", "replicated")
_SHARDINGS = {
    "table-wise": jtbe.sharding.TableWise("x"),
    "rows": jax.P("x"),
    "columns": jax.P(None, "x"),
    "replicated": jax.P(),
}


def plan_for(
    workload: Workload, placement: Placement, mesh: jax.sharding.Mesh
) -> jtbe.sharding.Plan:
    """Returns the plan with every table in this placement. The planner chooses their owners."""
    names = workload.table_names
    specs = {
        name: jtbe.TableSpec(rows, workload.dim, sharding=_SHARDINGS[placement])
        for name, rows in zip(names, workload.rows, strict=True)
    }
    return jtbe.sharding.plan(
        specs,
        mesh=mesh,
        optimizer=jtbe.optim.rowwise_adagrad(LEARNING_RATE),
        batch_size=workload.batch,
        bag_lengths=dict(zip(names, workload.lengths, strict=True)),
        memory_budget=workload.table_bytes * 2,
    )


def make_tables(workload: Workload, placement: Placement) -> jtbe.Tables:
    """Returns a workload's tables, which train with row-wise Adagrad."""
    optimizer = jtbe.optim.rowwise_adagrad(LEARNING_RATE)
    if placement in _SHARDINGS:
        mesh = jax.sharding.Mesh(jax.devices()[:2], ["x"])
        return jtbe.init(
            0, plan_for(workload, placement, mesh).tables, optimizer=optimizer, mesh=mesh
        )
    options = {"memory": "host", "cache": jtbe.Cache(0.2)} if placement == "cached" else {}
    pairs = zip(workload.table_names, workload.rows, strict=True)
    specs = {name: jtbe.TableSpec(rows, workload.dim, **options) for name, rows in pairs}
    return jtbe.init(0, specs, optimizer=optimizer)


def own_examples(array: np.ndarray) -> np.ndarray:
    """Returns this process's share of an array that goes by example."""
    return np.split(array, jax.process_count())[jax.process_index()]


def make_ids(tables: jtbe.Tables, workload: Workload, ids: np.ndarray, form: Form) -> object:
    """Returns one batch's ids on the tables' devices."""
    by_table = [own_examples(x.reshape(workload.batch, -1)) for x in workload.split_by_table(ids)]
    batch: object = dict(zip(workload.table_names, by_table, strict=True))
    if form == "Batch":
        lengths = np.repeat(np.array(workload.lengths)[:, None], len(by_table[0]), axis=1)
        batch = jtbe.Batch.from_lengths(np.concatenate([x.ravel() for x in by_table]), lengths)
    return jax.tree.map(jax.numpy.asarray, jtbe.sharding.global_batch(tables, batch))


def make_cotangent(
    tables: jtbe.Tables, workload: Workload, values: np.ndarray, form: Form
) -> Output:
    """Returns a cotangent `[batch, tables * dim]` on the tables' devices, in the output's form."""
    own: object = own_examples(values)
    if form == "dict":
        own = dict(zip(workload.table_names, np.hsplit(own, len(workload.rows)), strict=True))
    return jax.tree.map(jax.numpy.asarray, jtbe.sharding.global_batch(tables, own))


def step(
    tables: jtbe.Tables, ids: object, cotangent: Output, upcoming: object
) -> tuple[jtbe.Tables, Output]:
    """Takes a step, and prefetches the next batch if the tables have a cache."""
    output, pullback = jtbe.vjp(tables, ids)
    return jtbe.prefetch(jtbe.update(tables, pullback(cotangent)), upcoming), output


class Placed(Baseline[Output]):
    """With several processes, each of them must make the same calls."""

    def __init__(
        self, workload: Workload, inputs: Inputs, placement: Placement, form: Form
    ) -> None:
        self.version = f"jtbe {jtbe.__version__}"
        self._names = workload.table_names
        self.tables = tables = make_tables(workload, placement)
        self._batches = [make_ids(tables, workload, ids, form) for ids in inputs.ids]
        self._cotangent = make_cotangent(tables, workload, inputs.cotangent, form)
        self._lookup, self._step = jax.jit(jtbe.lookup), jax.jit(step, donate_argnums=0)
        ((self._key, self._stack),) = tables.layout.stacks.items()
        mesh_config = tables.layout.mesh_config
        self._everywhere = mesh_config and jax.NamedSharding(mesh_config.mesh, jax.P())

    def lookup(self, batch: int) -> Output:
        return self._lookup(self.tables, self._batches[batch])

    def step(self, batch: int) -> Output:
        ids, upcoming = self._batches[batch], self._batches[(batch + 1) % BATCHES]
        self.tables, output = self._step(self.tables, ids, self._cotangent, upcoming)
        return output

    def wait(self, output: Output) -> None:
        jax.block_until_ready((output, self.tables))

    def to_numpy(self, output: Output) -> np.ndarray:
        whole = jax.jit(lambda x: x, out_shardings=self._everywhere)(output)
        return np.hstack([np.asarray(array) for array in jax.tree.leaves(whole)])

    def _stacked(self, rows: list[np.ndarray]) -> np.ndarray:
        """Returns where these rows of each table lie in the stack's global array."""
        stack, places = self._stack, []
        for table, ids in zip(stack.tables, rows, strict=True):
            local_shards, local_rows = stack.placement.locate(table.owner, table.first_row, ids)
            places.append(local_shards * stack.local.rows + local_rows)
        return np.concatenate(places)

    # The public methods compile a program for each table, so they serve only in host memory.

    def get_rows(self, rows: list[np.ndarray]) -> list[np.ndarray]:
        if self._stack.sets:
            return [
                np.asarray(self.tables.weight(*pair))
                for pair in zip(self._names, rows, strict=True)
            ]
        read = jax.jit(lambda weight, rows: weight[rows], out_shardings=self._everywhere)
        values = read(self.tables.stacks[self._key]["weight"], self._stacked(rows))
        return split_like(np.asarray(values), rows)

    def set_rows(self, rows: list[np.ndarray], values: list[np.ndarray]) -> None:
        if self._stack.sets:
            write = jax.jit(jtbe.Tables.with_weight, static_argnums=1, donate_argnums=0)
            for name, new, ids in zip(self._names, values, rows, strict=True):
                self.tables = write(self.tables, name, new, ids)
            return
        arrays = dict(self.tables.stacks[self._key])
        write = jax.jit(
            lambda weight, rows, values: weight.at[rows].set(values),
            out_shardings=arrays["weight"].sharding,
            donate_argnums=0,
        )
        arrays["weight"] = write(arrays["weight"], self._stacked(rows), np.vstack(values))
        self.tables = dataclasses.replace(self.tables, stacks={self._key: arrays})
