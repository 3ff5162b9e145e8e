"""Benchmarks that vary the tables: their size, optimizer, dtype and output dtype."""

import itertools

import jax.numpy as jnp
import numpy as np

import jtbe
from against_itself.harness import Trainer, batches_for, specs_for, time_in_turns
from against_itself.placements import lookups_and_steps, placements
from common.markdown import print_table
from common.workloads import BATCHES, LEARNING_RATE, scaled, workload_named

OPTIMIZERS = {
    "global decay": jtbe.optim.rowwise_adagrad(
        LEARNING_RATE, weight_decay=1e-3, decay_mode="global"
    ),
    "counter_adagrad": jtbe.optim.counter_adagrad(LEARNING_RATE, 100, lr_mode="tail_increase"),
    "cowclip": jtbe.optim.cowclip(LEARNING_RATE, 1, 1e-5, halflife=100),
    "sgd": jtbe.optim.sgd(LEARNING_RATE),
    "adagrad": jtbe.optim.adagrad(LEARNING_RATE),
    "adam": jtbe.optim.adam(LEARNING_RATE),
    "partial_rowwise_adam": jtbe.optim.partial_rowwise_adam(LEARNING_RATE),
    "lamb": jtbe.optim.lamb(LEARNING_RATE),
    "partial_rowwise_lamb": jtbe.optim.partial_rowwise_lamb(LEARNING_RATE),
    "lars": jtbe.optim.lars(LEARNING_RATE),
    "ensemble_rowwise_adagrad": jtbe.optim.ensemble_rowwise_adagrad(LEARNING_RATE),
    "adam, bfloat16 moments": jtbe.optim.adam(LEARNING_RATE, moment_dtype=jnp.bfloat16),
}
TABLE_DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "int8")
OUTPUT_DTYPES = ("float32", "bfloat16", "float16")


def benchmark_rows(scale: float, rounds: int) -> None:
    """Times one batch shape on ever larger tables, with ids from their first rows and from all."""
    rng = np.random.default_rng(0)
    sizes = [scaled(rows, scale) for rows in (100_000, 1_000_000, 10_000_000)]
    offsets = np.arange(scaled(8192, scale) + 1, dtype=np.int32) * 20
    steps = {}
    for rows in sizes:
        trainer = Trainer({"t": jtbe.TableSpec(rows, 64)})
        for used_rows in {sizes[0], rows}:
            ids = rng.integers(0, used_rows, (BATCHES, offsets[-1]), np.int32)
            steps[rows, used_rows] = trainer.stepper([jtbe.Batch(batch, offsets) for batch in ids])
    ms = time_in_turns(steps, rounds)
    print_table(
        ["Rows", f"Ids from the first {sizes[0]:,} rows, ms", "Ids from all rows, ms"],
        [[f"{rows:,}", f"{ms[rows, sizes[0]]:.2f}", f"{ms[rows, rows]:.2f}"] for rows in sizes],
    )


def _row_bytes(trainer: Trainer) -> float:
    """Returns the bytes of weights and slots per row of the first table."""
    table = next(iter(jtbe.summary(trainer.tables).values()))
    return (table["weight_bytes"] + table["slot_bytes"]) / table["rows"]


def benchmark_optimizers(scale: float, rounds: int) -> None:
    """Times each optimizer against row-wise Adagrad, one by one, since all would not fit."""
    workload = workload_named("uniform", scale)
    batches = batches_for(workload)
    base = Trainer(specs_for(workload))
    base_step = base.stepper(batches)

    def compare(name: str, optimizer: jtbe.optim.Optimizer) -> list[str]:
        trainer = Trainer(specs_for(workload), optimizer)
        ms = time_in_turns({"base": base_step, name: trainer.stepper(batches)}, rounds)
        ratio = ms[name] / ms["base"]
        size = _row_bytes(trainer)
        per_byte = ratio * _row_bytes(base) / size
        return [name, f"{size:.0f}", f"{ms[name]:.1f}", f"{ratio:.2f}", f"{per_byte:.2f}"]

    print_table(
        ["Optimizer", "Bytes per row", "Step, ms", "Ratio to rowwise_adagrad", "Ratio per byte"],
        [compare(name, optimizer) for name, optimizer in OPTIMIZERS.items()],
    )


def benchmark_dtypes(scale: float, rounds: int) -> None:
    """Times a lookup and a step on tables of each trainable dtype."""
    workload = workload_named("uniform", scale)
    batches = batches_for(workload)
    calls = {}
    for dtype in TABLE_DTYPES:
        trainer = Trainer(specs_for(workload, dtype=dtype))
        calls[dtype, "lookup"] = trainer.reader(batches)
        calls[dtype, "step"] = trainer.stepper(batches)
    ms = time_in_turns(calls, rounds)

    def cell(dtype: str, operation: str) -> str:
        ratio = ms[dtype, operation] / ms["float32", operation]
        return f"{ms[dtype, operation]:.1f} ({ratio:.2f}x)"

    rows = [[dtype, cell(dtype, "lookup"), cell(dtype, "step")] for dtype in TABLE_DTYPES]
    print_table(["Tables", "Lookup, ms", "Step, ms"], rows)


def benchmark_outputs(scale: float, rounds: int) -> None:
    """Times float32 tables whose outputs and cotangents have each dtype."""
    rows = []
    for placement, name in itertools.product(placements(), ["dlrm", "onehot"]):
        workload = workload_named(name, scale)
        batches = batches_for(workload)
        specs = specs_for(workload, sharding=placement.sharding)
        variants = [
            (Trainer(specs, output_dtype=dtype, mesh=placement.mesh), batches)
            for dtype in OUTPUT_DTYPES
        ]
        rows.append([name, placement.title, *lookups_and_steps(variants, rounds)])
    print_table(["Lookup / step, ms", "Devices", *OUTPUT_DTYPES], rows)
