"""Benchmarks that vary the inputs: their form, their bags' lengths and their skew."""

import dataclasses
import functools

import numpy as np
import pandas as pd
import pyarrow

import jtbe
from against_itself.harness import Ids, Trainer, as_dict, batches_for, specs_for, time_in_turns
from against_itself.placements import lookups_and_steps, placements
from common.markdown import print_ratios, print_table
from common.workloads import Workload, scaled, workload_named


def benchmark_vbe(scale: float, rounds: int) -> None:
    """Times variable batch sizes against a fixed one, with the same bags and ids."""
    rng = np.random.default_rng(0)
    rows = []
    for name in ("uniform", "onehot", "many"):
        workload = workload_named(name, scale)
        batches = batches_for(workload)
        trainer = Trainer(specs_for(workload))
        # The tables are alike, so any of them may take any of the bags.
        features = len(workload.rows)
        shares = rng.dirichlet(np.ones(features * 8))
        sizes = rng.multinomial(features * workload.batch, shares).reshape(features, 8)
        variable = [dataclasses.replace(batch, batch_sizes=sizes) for batch in batches]
        steps = {"fixed": trainer.stepper(batches), "vbe": trainer.stepper(variable)}
        ms = time_in_turns(steps, rounds)
        ratio = ms["vbe"] / ms["fixed"]
        rows.append([name, f"{ms['fixed']:.2f}", f"{ms['vbe']:.2f}", f"{ratio:.2f}"])
    print_table(["Workload", "Fixed, ms", "Variable, ms", "Ratio"], rows)


def benchmark_long_bag(scale: float, rounds: int) -> None:
    """Times the uniform workload's ids in one table: in even bags, and nearly all in one bag."""
    workload = workload_named("uniform", scale)
    even = batches_for(workload)
    bags, total = len(workload.offsets) - 1, workload.bounds[-1]
    # Every bag but the first has one id.
    offsets = np.array([0, *range(total - bags + 1, total + 1)], np.int32)
    uneven = [jtbe.Batch(batch.values, offsets) for batch in even]
    one_table = dataclasses.replace(workload, rows=workload.rows[:1])
    rows = []
    for placement in placements():
        trainer = Trainer(specs_for(one_table, sharding=placement.sharding), mesh=placement.mesh)
        cells = lookups_and_steps([(trainer, even), (trainer, uneven)], rounds)
        rows.append([placement.title, *cells])
    print_table(["Lookup / step, ms", "Even bags", "One long bag"], rows)


def _other_shapes(workload: Workload, batches: list[jtbe.Batch]) -> dict[str, list[Ids]]:
    """Returns variants of some batches, by title. Each keeps the number of bags and of ids."""
    rng = np.random.default_rng(0)
    offsets, total = workload.offsets, workload.bounds[-1]
    cuts = np.sort(rng.integers(0, total, len(offsets) - 2))
    ragged = np.array([0, *cuts, total], np.int32)
    other_tables = len(workload.rows) - 1
    lengths = (total // workload.batch - other_tables,) + (1,) * other_tables
    lopsided = dataclasses.replace(workload, lengths=lengths).offsets
    return {
        "ragged bags": [jtbe.Batch(batch.values, ragged) for batch in batches],
        "one table takes 96% of the ids": [jtbe.Batch(batch.values, lopsided) for batch in batches],
        "one id is half the batch": [
            jtbe.Batch(batch.values * rng.integers(0, 2, total, np.int32), offsets)
            for batch in batches
        ],
        "a dict of arrays": [as_dict(workload, batch) for batch in batches],
    }


def _against_batches(
    workload: Workload, batches: list[jtbe.Batch], variants: dict[str, list[Ids]], rounds: int
) -> dict[str, tuple[float, float]]:
    """Returns the milliseconds of a step on each variant, paired with those on `batches`."""
    trainer = Trainer(specs_for(workload))
    steps = {"base": trainer.stepper(batches)}
    steps |= {title: trainer.stepper(variant) for title, variant in variants.items()}
    ms = time_in_turns(steps, rounds)
    return {title: (ms[title], ms["base"]) for title in variants}


def benchmark_shapes(scale: float, rounds: int) -> None:
    """Times ragged, lopsided and dict inputs against a workload's own batches."""
    workload = workload_named("uniform", scale)
    batches = batches_for(workload)
    pairs = _against_batches(workload, batches, _other_shapes(workload, batches), rounds)
    for name in ("onehot", "many"):
        workload = workload_named(name, scale)
        batches = batches_for(workload)
        variants = {f"a dict of arrays, on {name}": [as_dict(workload, batch) for batch in batches]}
        pairs |= _against_batches(workload, batches, variants, rounds)
    print_ratios("Step", pairs)


def benchmark_hashing(scale: float, rounds: int) -> None:
    """Times `hash_ids` on a million raw ids in each form."""
    ints = np.random.default_rng(0).integers(0, 2**63, scaled(1_000_000, scale))
    strings = [f"{value:032x}" for value in ints.tolist()]
    forms = {
        "an int64 array": ints,
        "a list of ints": ints.tolist(),
        "a list of strings": strings,
        "a pandas column of strings": pd.Series(strings),
        "an Arrow column of strings": pyarrow.array(strings),
    }
    calls = {title: functools.partial(jtbe.hash_ids, ids, 10**6) for title, ids in forms.items()}
    ms = time_in_turns(calls, rounds)
    rows = [[title, f"{len(ints) / ms[title] / 1e3:.1f}"] for title in forms]
    print_table(["hash_ids on", "Millions a second"], rows)
