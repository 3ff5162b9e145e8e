"""Races variants of jtbe's step against each other, in one process, and prints Markdown tables.

rows        one batch shape on tables of 100,000 to 10,000,000 rows
"""

import argparse
import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from worker import measure
from workloads import BATCHES, LEARNING_RATE

import jtbe


@jax.jit(donate_argnums=0)
def _step(tables: jtbe.Tables, batch: Any, cotangent: Any) -> tuple[jtbe.Tables, Any]:
    output, pullback = jtbe.vjp(tables, batch)
    return jtbe.update(tables, pullback(cotangent)), output


class Trainer:
    """Tables, which several variants may share."""

    def __init__(self, specs: dict[str, jtbe.TableSpec], optimizer: jtbe.optim.Optimizer) -> None:
        self.tables = jtbe.init(0, specs, optimizer=optimizer)

    def stepper(self, batches: Sequence[Any]) -> Callable[[], Any]:
        """A function that takes a step on the next of these batches."""
        shape = jax.eval_shape(jtbe.lookup, self.tables, batches[0]).shape
        cotangent = jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)
        upcoming = cycle(jax.device_put(batches))

        def step() -> Any:
            self.tables, output = _step(self.tables, next(upcoming), cotangent)
            return output, self.tables

        jax.block_until_ready(step())
        return step


def race(steps: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, float]:
    """The median milliseconds of each. They take turns, so that a noisy spell falls on all."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    samples: dict[Any, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            samples[name] += measure(step, jax.block_until_ready, device, least_calls=2)
    return {name: 1e3 * statistics.median(seconds) for name, seconds in samples.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def rows_race(scale: float, rounds: int) -> None:
    rng = np.random.default_rng(0)
    sizes = [max(1, round(rows * scale)) for rows in (100_000, 1_000_000, 10_000_000)]
    offsets = np.arange(max(1, round(8192 * scale)) + 1, dtype=np.int32) * 20
    steps = {}
    for rows in sizes:
        trainer = Trainer(
            {"t": jtbe.TableSpec(rows, 64)}, jtbe.optim.rowwise_adagrad(LEARNING_RATE)
        )
        for used in {sizes[0], rows}:
            ids = rng.integers(0, used, (BATCHES, offsets[-1]), np.int32)
            steps[rows, used] = trainer.stepper([jtbe.Batch(values, offsets) for values in ids])
    ms = race(steps, rounds)
    print_table(
        ["Rows", f"Ids from the first {sizes[0]:,} rows, ms", "Ids from all rows, ms"],
        ([f"{rows:,}", f"{ms[rows, sizes[0]]:.2f}", f"{ms[rows, rows]:.2f}"] for rows in sizes),
    )


RACES = {"rows": rows_race}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--races", nargs="+", choices=RACES, default=RACES, help="default: all")
    add("--rounds", type=int, default=10, metavar="N", help="turns per variant (default: 10)")
    add("--scale", type=float, default=1.0, metavar="F", help="multiplies rows and batch sizes")
    args = parser.parse_args(argv)
    if args.rounds < 1 or not 0 < args.scale < float("inf"):
        parser.error("--rounds and --scale must be positive")
    for name in args.races:
        RACES[name](args.scale, args.rounds)


if __name__ == "__main__":
    main()
