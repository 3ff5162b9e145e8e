"""Sets up variants of a call, times them in turns in this process, and runs such benchmarks."""

import itertools
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np

import jtbe
from common import arguments
from common.timing import measure
from common.workloads import LEARNING_RATE, Workload, make_inputs

ADAGRAD = jtbe.optim.rowwise_adagrad(LEARNING_RATE)

# Starts some work, and returns the arrays to wait for.
Call = Callable[[], object]
# Takes `--scale` and `--rounds`, and prints its table.
Benchmark = Callable[[float, int], None]
Ids = jtbe.Batch | dict[str, np.ndarray]
Output = jax.Array | dict[str, jax.Array]
Key = TypeVar("Key", bound=Hashable)

_lookup = jax.jit(jtbe.lookup)


@jax.jit(donate_argnums=0)
def take_step(tables: jtbe.Tables, ids: Ids, cotangent: Output) -> tuple[jtbe.Tables, Output]:
    output, pullback = jtbe.vjp(tables, ids)
    return jtbe.update(tables, pullback(cotangent)), output


def warmed_up(call: Call, times: int = 1) -> Call:
    """Makes the first calls, which compile, and returns `call`."""
    for _ in range(times):
        jax.block_until_ready(call())
    return call


class Trainer:
    """Holds tables, which several variants may share. `options` are those of `jtbe.init`."""

    def __init__(
        self,
        specs: dict[str, jtbe.TableSpec],
        optimizer: jtbe.optim.Optimizer = ADAGRAD,
        **options: object,
    ) -> None:
        self.tables = jtbe.init(0, specs, optimizer=optimizer, **options)

    def stepper(self, batches: Sequence[Ids]) -> Call:
        """Returns a function that takes a step on the next of these batches."""
        rng = np.random.default_rng(0)
        shapes = jax.eval_shape(jtbe.lookup, self.tables, batches[0])
        cotangent = jax.tree.map(lambda out: rng.normal(size=out.shape).astype(out.dtype), shapes)
        cotangent = jax.device_put(cotangent)
        upcoming = itertools.cycle(jax.device_put(batches))

        def step() -> tuple[Output, jtbe.Tables]:
            self.tables, output = take_step(self.tables, next(upcoming), cotangent)
            return output, self.tables

        return warmed_up(step)

    def reader(self, batches: Sequence[Ids]) -> Call:
        """Returns a function that looks up the next of these batches."""
        upcoming = itertools.cycle(jax.device_put(batches))
        return warmed_up(lambda: _lookup(self.tables, next(upcoming)))


def specs_for(workload: Workload, **options: object) -> dict[str, jtbe.TableSpec]:
    """Returns a workload's tables. `options` are further fields of every `TableSpec`."""
    return {
        name: jtbe.TableSpec(rows, workload.dim, **options)
        for name, rows in zip(workload.table_names, workload.rows, strict=True)
    }


def batches_for(workload: Workload) -> list[jtbe.Batch]:
    """Returns the batches that a workload rotates through."""
    return [jtbe.Batch(ids, workload.offsets) for ids in make_inputs(workload).ids]


def as_dict(workload: Workload, batch: jtbe.Batch) -> dict[str, np.ndarray]:
    """Returns a workload's batch as one array per table, `[batch, length]`."""
    pairs = zip(workload.table_names, workload.split_by_table(batch.values), strict=True)
    return {name: ids.reshape(workload.batch, -1) for name, ids in pairs}


def time_in_turns(calls: Mapping[Key, Call], rounds: int) -> dict[Key, float]:
    """Returns each call's median milliseconds. Turns make a noisy spell fall on all of them."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            samples[key] += measure(call, jax.block_until_ready, device, least_calls=2)
    return {key: 1e3 * statistics.median(seconds) for key, seconds in samples.items()}


def main(benchmarks: dict[str, Benchmark], description: str, argv: list[str] | None = None) -> None:
    """Runs those of the benchmarks that the command line names."""
    parser = arguments.make_parser(description, rounds=10)
    parser.add_argument(
        "--only", "--races", nargs="+", choices=benchmarks, default=benchmarks, help="default: all"
    )
    args = arguments.parse(parser, argv)
    for name in args.only:
        benchmarks[name](args.scale, args.rounds)
