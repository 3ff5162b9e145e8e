"""jtbe, and what one would write in JAX without it."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from itertools import groupby

import jax
import jax.numpy as jnp
import numpy as np

import jtbe
from against_peers.baseline import Baseline
from common.workloads import B1, B2, EPS, LEARNING_RATE, Inputs, Workload, split_like

State = dict[str, jax.Array]


class JaxBaseline(Baseline[jax.Array]):
    """A baseline whose tables lie one after another in one array."""

    tables: jtbe.Tables | State
    first_rows: np.ndarray

    @property
    @abstractmethod
    def weight(self) -> jax.Array:
        """The array that holds the tables, `[total_rows, dim]`."""

    def wait(self, output: jax.Array) -> None:
        jax.block_until_ready((output, self.tables))

    def to_numpy(self, output: jax.Array) -> np.ndarray:
        return np.asarray(output)

    def stacked(self, rows: list[np.ndarray]) -> np.ndarray:
        """Returns where these rows of each table lie in the array."""
        return np.concatenate(list(map(np.add, rows, self.first_rows)))

    def get_rows(self, rows: list[np.ndarray]) -> list[np.ndarray]:
        return split_like(np.asarray(self.weight[self.stacked(rows)]), rows)

    def _with_rows(self, rows: list[np.ndarray], values: list[np.ndarray]) -> jax.Array:
        """Donates the array, and returns it with these rows set."""
        write = jax.jit(lambda weight, rows, values: weight.at[rows].set(values), donate_argnums=0)
        return write(self.weight, self.stacked(rows), np.vstack(values))


class Jtbe(JaxBaseline):
    """jtbe's `lookup`, and a jitted step of `vjp` and `update`."""

    def __init__(self, workload: Workload, inputs: Inputs, device: str) -> None:
        self.version = f"jtbe {jtbe.__version__}"
        table_rows = dict(zip(workload.table_names, workload.rows, strict=True))
        pooling = "sum" if workload.pooled else None
        self.tables = jtbe.init(
            0,
            {name: jtbe.TableSpec(rows, workload.dim) for name, rows in table_rows.items()},
            {name: jtbe.FeatureSpec(name, pooling) for name in table_rows},
            optimizer=getattr(jtbe.optim, workload.optimizer)(LEARNING_RATE),
            backend=device,  # Not "auto": a missing kernel must fail, not be timed in its fallback.
        )
        offsets = jnp.asarray(workload.offsets)
        self.batches = [jtbe.Batch(jnp.asarray(ids), offsets) for ids in inputs.ids]
        self.cotangent = jnp.asarray(inputs.cotangent)
        # The public setters would compile a program for each of hundreds of tables.
        ((self._stack_key, stack),) = self.tables.layout.stacks.items()
        self.first_rows = np.array([table.first_row for table in stack.tables], np.int32)
        self._lookup = jax.jit(jtbe.lookup)
        self.compile_step()

    def compile_step(self, **options: int) -> None:
        """Makes later steps use these options of XLA's."""
        self._step = jax.jit(self._lookup_and_update, donate_argnums=0, compiler_options=options)

    @staticmethod
    def _lookup_and_update(
        tables: jtbe.Tables, batch: jtbe.Batch, cotangent: jax.Array
    ) -> tuple[jtbe.Tables, jax.Array]:
        output, pullback = jtbe.vjp(tables, batch)
        return jtbe.update(tables, pullback(cotangent)), output

    def lookup(self, batch: int) -> jax.Array:
        return self._lookup(self.tables, self.batches[batch])

    def step(self, batch: int) -> jax.Array:
        self.tables, output = self._step(self.tables, self.batches[batch], self.cotangent)
        return output

    @property
    def weight(self) -> jax.Array:
        return self.tables.stacks[self._stack_key]["weight"]

    def set_rows(self, rows: list[np.ndarray], values: list[np.ndarray]) -> None:
        arrays = {**self.tables.stacks[self._stack_key], "weight": self._with_rows(rows, values)}
        self.tables = dataclasses.replace(self.tables, stacks={self._stack_key: arrays})


class JtbeDict(Jtbe):
    """The same on a dict of arrays, whose output and cotangent have an array for each table."""

    def __init__(self, workload: Workload, inputs: Inputs, device: str) -> None:
        super().__init__(workload, inputs, device)
        self._axis = 1 if workload.pooled else 0

        def by_name(arrays: list[np.ndarray]) -> State:
            return jax.device_put(dict(zip(workload.table_names, arrays, strict=True)))

        shape = (workload.batch, -1) if workload.pooled else (-1,)
        self.batches = [
            by_name([of_table.reshape(shape) for of_table in workload.split_by_table(ids)])
            for ids in inputs.ids
        ]
        cuts = len(workload.rows) if workload.pooled else workload.bounds[1:-1]
        self.cotangent = by_name(np.split(inputs.cotangent, cuts, self._axis))

    def to_numpy(self, output: State) -> np.ndarray:
        return np.concatenate(list(output.values()), self._axis)


class PlainJax(JaxBaseline):
    """All tables in one donated array, and a gradient summed per distinct row by sorting.

    It makes use of the bags' fixed lengths, which the other baselines are not told about.
    """

    def __init__(self, workload: Workload, inputs: Inputs, device: str) -> None:
        self.version = f"JAX {jax.__version__}"
        self.workload = workload
        self.first_rows = np.cumsum([0, *workload.rows[:-1]], dtype=np.int32)
        shape = sum(workload.rows), workload.dim
        slots = {
            "sgd": {},
            "rowwise_adagrad": {"sum": shape[:1]},
            "adam": {"mean": shape, "square": shape, "step": ()},
        }[workload.optimizer]
        self.tables = {name: jnp.zeros(slot_shape) for name, slot_shape in slots.items()}
        self.tables["weight"] = jnp.ones(shape)
        self.batches = [jnp.asarray(ids) for ids in inputs.ids]
        self.cotangent = jnp.asarray(inputs.cotangent)
        self.bases = jnp.asarray(np.repeat(self.first_rows, np.diff(workload.bounds)))
        self._lookup = jax.jit(self._gather)
        self._update = jax.jit(self._scatter, donate_argnums=0)

    def _gather(self, weight: jax.Array, ids: jax.Array, bases: jax.Array) -> jax.Array:
        """Returns a lookup's output. `bases` is the first row of each id's table."""
        rows, batch = ids + bases, self.workload.batch
        if not self.workload.pooled:
            return weight[rows]
        pooled, start = [], 0
        for length, tables in groupby(self.workload.lengths):
            end = start + len(list(tables)) * batch * length
            bags = rows[start:end].reshape(-1, batch, length).swapaxes(0, 1)
            pooled.append(weight[bags].sum(axis=2).reshape(batch, -1))
            start = end
        return jnp.hstack(pooled)

    def _scatter(
        self, state: State, ids: jax.Array, bases: jax.Array, cotangent: jax.Array
    ) -> State:
        """Returns the state after one update from `cotangent`."""
        workload, count = self.workload, len(ids)
        sources = np.arange(count)  # The slice of the cotangent that each id fed.
        if workload.pooled:
            bags = np.arange(cotangent.size // workload.dim).reshape(workload.batch, -1).T
            sources = np.repeat(bags.ravel(), np.diff(workload.offsets))
        rows, slices = ids + bases, cotangent.reshape(-1, workload.dim)
        if workload.optimizer == "sgd":  # Linear, so repeated rows need not be summed first.
            slices = slices[sources] if workload.pooled else slices
            return {"weight": state["weight"].at[rows].add(-LEARNING_RATE * slices)}

        rows, sources = jax.lax.sort_key_val(rows, jnp.asarray(sources), is_stable=False)
        runs = jnp.cumsum(jnp.diff(rows, prepend=rows[0]) != 0)
        grad = jax.ops.segment_sum(slices[sources], runs, count, indices_are_sorted=True)
        # Shapes are static, so the distinct rows are padded with rows past the end, to be dropped.
        rows = (len(state["weight"]) + jnp.arange(count)).at[runs].set(rows)
        return self._step_rows(state, rows, grad)

    def _step_rows(self, state: State, rows: jax.Array, grad: jax.Array) -> State:
        """Returns the state after a step of row-wise Adagrad or Adam on sorted, distinct rows."""
        hints = {"indices_are_sorted": True, "unique_indices": True, "mode": "drop"}
        new = {}
        if self.workload.optimizer == "rowwise_adagrad":
            total = state["sum"][rows] + jnp.mean(grad**2, axis=1)
            new["sum"] = state["sum"].at[rows].set(total, **hints)
            grad /= jnp.sqrt(total)[:, None] + EPS
        else:
            step = new["step"] = state["step"] + 1
            mean = B1 * state["mean"][rows] + (1 - B1) * grad
            square = B2 * state["square"][rows] + (1 - B2) * grad**2
            new["mean"] = state["mean"].at[rows].set(mean, **hints)
            new["square"] = state["square"].at[rows].set(square, **hints)
            grad = mean / (1 - B1**step) / (jnp.sqrt(square / (1 - B2**step)) + EPS)
        new["weight"] = state["weight"].at[rows].add(-LEARNING_RATE * grad, **hints)
        return new

    def lookup(self, batch: int) -> jax.Array:
        return self._lookup(self.tables["weight"], self.batches[batch], self.bases)

    def step(self, batch: int) -> jax.Array:
        # Two programs: in one, nothing orders the read before the write, so XLA copies the table.
        output = self.lookup(batch)
        self.tables = self._update(self.tables, self.batches[batch], self.bases, self.cotangent)
        return output

    @property
    def weight(self) -> jax.Array:
        return self.tables["weight"]

    def set_rows(self, rows: list[np.ndarray], values: list[np.ndarray]) -> None:
        self.tables["weight"] = self._with_rows(rows, values)
