"""Races variants of jtbe's step against each other, in one process, and prints Markdown tables.

rows        one batch shape on tables of 100,000 to 10,000,000 rows
vbe         variable batch sizes against a fixed one, with the same bags and ids
optimizers  each optimizer's time per byte of weights and slots, on the uniform workload
dtypes      each training dtype's lookup and step, on the uniform workload
outputs     16-bit outputs and cotangents against float32, on one device and on two
long_bag    one bag with nearly all the ids against even bags, on one device and on two
"""

import argparse
import dataclasses
import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from worker import measure
from workloads import BATCHES, LEARNING_RATE, WORKLOADS, Workload, make_inputs

import jtbe


@jax.jit(donate_argnums=0)
def _step(tables: jtbe.Tables, batch: Any, cotangent: Any) -> tuple[jtbe.Tables, Any]:
    output, pullback = jtbe.vjp(tables, batch)
    return jtbe.update(tables, pullback(cotangent)), output


_lookup = jax.jit(jtbe.lookup)


class Trainer:
    """Tables, which several variants may share."""

    def __init__(
        self, specs: dict[str, jtbe.TableSpec], optimizer: jtbe.optim.Optimizer, **options: Any
    ) -> None:
        self.tables = jtbe.init(0, specs, optimizer=optimizer, **options)

    def stepper(self, batches: Sequence[Any]) -> Callable[[], Any]:
        """A function that takes a step on the next of these batches."""
        rng, output = np.random.default_rng(0), jax.eval_shape(jtbe.lookup, self.tables, batches[0])
        cotangent = jax.device_put(
            jax.tree.map(lambda y: rng.normal(size=y.shape).astype(y.dtype), output)
        )
        upcoming = cycle(jax.device_put(batches))

        def step() -> Any:
            self.tables, output = _step(self.tables, next(upcoming), cotangent)
            return output, self.tables

        jax.block_until_ready(step())
        return step

    def reader(self, batches: Sequence[Any]) -> Callable[[], Any]:
        """Likewise for a lookup."""
        upcoming = cycle(jax.device_put(batches))

        def read() -> Any:
            return _lookup(self.tables, next(upcoming))

        jax.block_until_ready(read())
        return read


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
    print(flush=True)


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


def workload_named(name: str, scale: float) -> tuple[Workload, list[jtbe.Batch]]:
    workload = next(w for w in WORKLOADS if w.name == name).scaled(scale)
    return workload, [jtbe.Batch(ids, workload.offsets) for ids in make_inputs(workload).ids]


def trainer_for(
    workload: Workload,
    optimizer: Any = None,
    dtype: str = "float32",
    sharding: Any = None,
    **options: Any,
) -> Trainer:
    """`sharding` is every table's, and `options` are further arguments of `jtbe.init`."""
    specs = {
        f"t{i:03}": jtbe.TableSpec(rows, workload.dim, dtype=dtype, sharding=sharding)
        for i, rows in enumerate(workload.rows)
    }
    return Trainer(specs, optimizer or jtbe.optim.rowwise_adagrad(LEARNING_RATE), **options)


def vbe_race(scale: float, rounds: int) -> None:
    rng, rows = np.random.default_rng(0), []
    for name in ("uniform", "onehot", "many"):
        workload, batches = workload_named(name, scale)
        trainer, features = trainer_for(workload), len(workload.rows)
        # The tables are alike, so any of them may take any of the bags.
        shares = rng.dirichlet(np.ones(features * 8))
        sizes = rng.multinomial(features * workload.batch, shares).reshape(features, 8)
        variable = [dataclasses.replace(batch, batch_sizes=sizes) for batch in batches]
        ms = race({"fixed": trainer.stepper(batches), "vbe": trainer.stepper(variable)}, rounds)
        rows.append([name, *(f"{x:.2f}" for x in (*ms.values(), ms["vbe"] / ms["fixed"]))])
    print_table(["Workload", "Fixed, ms", "Variable, ms", "Ratio"], rows)


def _optimizers() -> dict[str, jtbe.optim.Optimizer]:
    optim, rate = jtbe.optim, LEARNING_RATE
    plain = ["sgd", "adagrad", "adam", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb"]
    return {
        "global decay": optim.rowwise_adagrad(rate, weight_decay=1e-3, decay_mode="global"),
        "counter_adagrad": optim.counter_adagrad(rate, 100, lr_mode="tail_increase"),
        "cowclip": optim.cowclip(rate, 1, 1e-5, halflife=100),
        **{
            name: getattr(optim, name)(rate)
            for name in (*plain, "lars", "ensemble_rowwise_adagrad")
        },
        "adam, bfloat16 moments": optim.adam(rate, moment_dtype=jnp.bfloat16),
    }


def _row_bytes(trainer: Trainer) -> float:
    table = next(iter(jtbe.summary(trainer.tables).values()))
    return (table["weight_bytes"] + table["slot_bytes"]) / table["rows"]


def optimizers_race(scale: float, rounds: int) -> None:
    workload, batches = workload_named("uniform", scale)
    base = trainer_for(workload)
    base_step = base.stepper(batches)

    # One at a time against row-wise Adagrad, since all would not fit in memory.
    def row(name: str, optimizer: jtbe.optim.Optimizer) -> list[str]:
        trainer = trainer_for(workload, optimizer)
        ms = race({"base": base_step, name: trainer.stepper(batches)}, rounds)
        ratio, size = ms[name] / ms["base"], _row_bytes(trainer)
        per_byte = ratio * _row_bytes(base) / size
        return [name, f"{size:.0f}", f"{ms[name]:.1f}", f"{ratio:.2f}", f"{per_byte:.2f}"]

    print_table(
        ["Optimizer", "Bytes a row", "Step, ms", "Ratio to rowwise_adagrad", "Ratio per byte"],
        [row(*pair) for pair in _optimizers().items()],
    )


def dtypes_race(scale: float, rounds: int) -> None:
    workload, batches = workload_named("uniform", scale)
    dtypes = "float32", "bfloat16", "float16", "float8_e4m3fn", "int8"
    calls = {}
    for dtype in dtypes:
        trainer = trainer_for(workload, dtype=dtype)
        calls |= {(dtype, 0): trainer.reader(batches), (dtype, 1): trainer.stepper(batches)}
    ms = race(calls, rounds)
    print_table(
        ["Tables", "Lookup, ms", "Step, ms"],
        (
            [d, *(f"{ms[d, i]:.1f} ({ms[d, i] / ms['float32', i]:.2f}x)" for i in (0, 1))]
            for d in dtypes
        ),
    )


def _placements() -> dict[str, dict[str, Any]]:
    """By title, the arguments of `trainer_for` that place the tables."""
    placements: dict[str, dict[str, Any]] = {"one device": {}}
    if jax.device_count() >= 2:
        mesh = jax.sharding.Mesh(jax.devices()[:2], ["x"])
        placements["two, by rows"] = {"sharding": jax.P("x"), "mesh": mesh}
    else:
        print("There is one device. On a CPU, JAX_NUM_CPU_DEVICES=2 adds the sharded race.\n")
    return placements


def _lookups_and_steps(calls: dict[str, tuple[Trainer, Any]], rounds: int) -> list[str]:
    """For each variant, "lookup / step" in milliseconds."""
    racers = {}
    for name, (trainer, batches) in calls.items():
        racers[name, "lookup"], racers[name, "step"] = (
            trainer.reader(batches),
            trainer.stepper(batches),
        )
    ms = race(racers, rounds)
    return [f"{ms[name, 'lookup']:.1f} / {ms[name, 'step']:.1f}" for name in calls]


def outputs_race(scale: float, rounds: int) -> None:
    dtypes, rows = ["float32", "bfloat16", "float16"], []
    for (title, placement), name in product(_placements().items(), ["dlrm", "onehot"]):
        workload, batches = workload_named(name, scale)
        calls = {d: (trainer_for(workload, output_dtype=d, **placement), batches) for d in dtypes}
        rows.append([name, title, *_lookups_and_steps(calls, rounds)])
    print_table(["Lookup / step, ms", "Devices", *dtypes], rows)


def long_bag_race(scale: float, rounds: int) -> None:
    """The uniform workload's ids and bags in one table. All bags but the long one have one id."""
    workload, batches = workload_named("uniform", scale)
    workload, even = dataclasses.replace(workload, rows=workload.rows[:1]), workload.offsets
    uneven = np.r_[0, even[-1] - np.arange(len(even) - 1)[::-1]].astype(np.int32)
    inputs = {
        name: [jtbe.Batch(batch.values, offsets) for batch in batches]
        for name, offsets in {"Even bags": even, "One long bag": uneven}.items()
    }
    rows = []
    for title, placement in _placements().items():
        trainer = trainer_for(workload, **placement)
        calls = {name: (trainer, own) for name, own in inputs.items()}
        rows.append([title, *_lookups_and_steps(calls, rounds)])
    print_table(["Lookup / step, ms", *inputs], rows)


RACES = {"rows": rows_race, "vbe": vbe_race, "optimizers": optimizers_race, "dtypes": dtypes_race}
RACES |= {"outputs": outputs_race, "long_bag": long_bag_race}


def main(races: dict[str, Callable[[float, int], None]], description: str) -> None:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--races", nargs="+", choices=races, default=races, help="default: all")
    add("--rounds", type=int, default=10, metavar="N", help="turns per variant (default: 10)")
    add("--scale", type=float, default=1.0, metavar="F", help="multiplies rows and batch sizes")
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.scale < float("inf"):
        parser.error("--rounds and --scale must be positive")
    for name in args.races:
        races[name](args.scale, args.rounds)


if __name__ == "__main__":
    main(RACES, __doc__)
