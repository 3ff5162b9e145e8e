"""Dynamic tables against fixed ones, and `Batch.from_raw` against the step that it feeds."""

import functools
import itertools
import statistics
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
import pyarrow

import jtbe
from against_itself import harness
from against_itself.harness import Trainer, specs_for, time_in_turns
from against_itself.placements import Placement
from common.markdown import print_table
from common.raw_stream import RawStream, raw_id_of, rows_for
from common.timing import measure_prepared
from common.workloads import BATCHES, Workload, make_inputs, workload_named

# Takes so many steps, and returns the seconds of each.
Turn = Callable[[int], list[float]]

NEW_SHARES = {"all held": 0.0, "a tenth new": 0.1}


def _turn(trainer: Trainer, workload: Workload, next_ids: Callable[[], object]) -> Turn:
    """Returns a function that takes steps on the ids that `next_ids` gives, off the clock."""

    offsets = workload.offsets

    def prepare() -> jtbe.Batch:
        batch = jtbe.sharding.global_batch(trainer.tables, jtbe.Batch(next_ids(), offsets))
        return jax.block_until_ready(jax.device_put(batch))

    cotangent = jtbe.sharding.global_batch(trainer.tables, make_inputs(workload).cotangent)
    cotangent = jax.device_put(cotangent)

    def step(batch: jtbe.Batch) -> None:
        trainer.tables, output = harness.take_step(trainer.tables, batch, cotangent)
        jax.block_until_ready((trainer.tables, output))

    turn = functools.partial(measure_prepared, prepare, step)
    turn(2)
    return turn


def fixed_turn(workload: Workload, placement: Placement, **spec: object) -> Turn:
    """Returns the turn of fixed tables with a row for each id. `spec` has more of their fields."""
    trainer = Trainer(specs_for(workload, sharding=placement.sharding, **spec), mesh=placement.mesh)
    batches = itertools.cycle(make_inputs(workload).ids)
    return _turn(trainer, workload, functools.partial(next, batches))


def filled_trainer(workload: Workload, placement: Placement) -> Trainer:
    """Returns dynamic tables that hold all of the workload's ids."""
    sized = replace(workload, rows=tuple(map(rows_for, workload.rows)))
    specs = specs_for(sized, sharding=placement.sharding, dynamic=jtbe.Dynamic())
    trainer = Trainer(specs, mesh=placement.mesh)
    # One bag for each table, with the next of its ids.
    length = min(max(workload.rows), 2**20 // len(specs))
    for first in range(0, max(workload.rows), length):
        numbers = np.arange(first, first + length)
        ids = [np.where(numbers < rows, raw_id_of(numbers), -1) for rows in workload.rows]
        offsets = np.arange(len(specs) + 1, dtype=np.int32) * length
        batch = jtbe.Batch(jtbe.raw_ids(np.concatenate(ids)), offsets)
        cotangent = np.zeros((1, len(specs) * workload.dim), np.float32)
        trainer.tables, _ = harness.take_step(trainer.tables, batch, cotangent)
    sizes = tuple(figures["size"] for figures in trainer.tables.stats().values())
    if sizes != workload.rows:
        raise RuntimeError(f"the tables hold {sizes} ids, and not {workload.rows}")
    trainer.tables = trainer.tables.reset_stats()
    return trainer


def dynamic_turn(trainer: Trainer, workload: Workload, new_share: float) -> Turn:
    stream = RawStream(workload, new_share)
    return _turn(trainer, workload, lambda: jtbe.raw_ids(next(stream)))


def share_evicting(trainer: Trainer) -> float:
    """Returns the share of the ids that were inserted which evicted another."""
    stats = trainer.tables.stats().values()
    inserted = sum(figures["inserted"] for figures in stats)
    return sum(figures["evicted"] for figures in stats) / max(inserted, 1)


def milliseconds(turns: dict[str, Turn], rounds: int, calls: int = BATCHES) -> dict[str, float]:
    """Returns the median over the rounds of each side's mean, which counts its rare long steps."""
    means: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            means[name].append(statistics.mean(turn(calls)))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in means.items()}


def _arrow_column(rows: np.ndarray, length: int, as_strings: bool) -> pyarrow.Array:
    ids = raw_id_of(rows)
    values = pyarrow.array([f"{value:032x}" for value in ids.tolist()] if as_strings else ids)
    if length == 1:
        return values
    return pyarrow.ListArray.from_arrays(np.arange(0, len(ids) + 1, length, np.int32), values)


def benchmark_from_raw(scale: float, rounds: int) -> None:
    """Times `Batch.from_raw` on an Arrow table of 100 features, and a step on its results."""
    many, rows = workload_named("many", scale), []
    for length, dynamic, as_strings in itertools.product((4, 1), (None, jtbe.Dynamic()), (1, 0)):
        workload = replace(many, rows=many.rows[:100], lengths=(length,) * len(many.rows[:100]))
        trainer, frames = Trainer(specs_for(workload, dynamic=dynamic)), []
        for ids in make_inputs(workload).ids:
            columns = [_arrow_column(x, length, as_strings) for x in workload.split_by_table(ids)]
            frames.append(pyarrow.table(columns, names=workload.table_names))
        upcoming = itertools.cycle(frames)
        calls = {
            "from_raw": lambda t=trainer, u=upcoming: jtbe.Batch.from_raw(t.tables, next(u)),
            "step": trainer.stepper([jtbe.Batch.from_raw(trainer.tables, f) for f in frames]),
        }
        ms = time_in_turns(calls, rounds)
        kinds = "strings" if as_strings else "int64", "dynamic" if dynamic else "fixed"
        figures = ms["from_raw"], ms["step"], ms["from_raw"] / ms["step"]
        rows.append([*kinds, str(length), *(f"{figure:.2f}" for figure in figures)])
    print_table(["Ids", "Tables", "Ids per bag", "from_raw, ms", "Step, ms", "Ratio"], rows)
