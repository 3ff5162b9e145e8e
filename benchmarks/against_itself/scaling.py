"""Benchmarks of how a step scales with the cores and with the ids, and of its fixed costs."""

import dataclasses
import functools
import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jtbe
from against_itself.harness import Call, Trainer, batches_for, specs_for, time_in_turns, warmed_up
from common.markdown import print_ratios, print_table
from common.timing import measure
from common.workloads import BATCHES, DEFAULT_NAMES, Workload, scaled, workload_named

CORES_WORKLOADS = (*DEFAULT_NAMES, "dim12", "dim100", "dim500")
_SPAWN = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.


def _stepper(workload: Workload) -> Call:
    return Trainer(specs_for(workload)).stepper(batches_for(workload))


_last_stepper = functools.lru_cache(maxsize=1)(_stepper)


def _take_turn(workload: Workload) -> list[float]:
    """Times a step, in a child process that keeps the tables from turn to turn."""
    return measure(_last_stepper(workload), jax.block_until_ready, "cpu", least_calls=2)


def _process_on(cores: list[int]) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, _SPAWN, initializer=os.sched_setaffinity, initargs=(0, cores))


def benchmark_cores(scale: float, rounds: int) -> None:
    """Times a step on one core and on all, in two processes, since XLA sizes its pool once."""
    cores = sorted(os.sched_getaffinity(0))
    pairs = {}
    with _process_on(cores[:1]) as one_core, _process_on(cores) as all_cores:
        for name in CORES_WORKLOADS:
            workload = workload_named(name, scale)
            on_one, on_all = [], []
            for _ in range(rounds):
                on_one += one_core.submit(_take_turn, workload).result()
                on_all += all_cores.submit(_take_turn, workload).result()
            pairs[name] = 1e3 * statistics.median(on_one), 1e3 * statistics.median(on_all)
    print_ratios("Step", pairs, ("One core, ms", f"All {len(cores)}, ms"))


def benchmark_fixed(scale: float, rounds: int) -> None:
    """Times what does not grow with the ids: a tiny lookup, and a first step on 1,000 tables."""
    tables = Trainer({"t": jtbe.TableSpec(1000, 16)}).tables
    lookup = jax.jit(jtbe.lookup)
    ids = {"t": jnp.arange(32).reshape(8, 4)}
    ms = time_in_turns({"lookup": warmed_up(lambda: lookup(tables, ids))}, rounds)
    rows = [["a lookup of 32 ids", f"{1e3 * ms['lookup']:.0f} µs"]]

    names = [f"t{index:04}" for index in range(scaled(1000, scale))]
    trainer = Trainer(dict.fromkeys(names, jtbe.TableSpec(100, 16)))
    arrays = dict.fromkeys(names, np.zeros((8, 2), np.int32))
    for form, inputs in {"Batch": jtbe.Batch.from_padded(arrays), "dict": arrays}.items():
        start = time.perf_counter()
        trainer.stepper([inputs])
        seconds = time.perf_counter() - start
        rows.append([f"the first step on {len(names):,} tables, from a {form}", f"{seconds:.1f} s"])
    print_table(["Call", "Time"], rows)


def _resident_bytes() -> int:
    kilobytes = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return 1024 * int(kilobytes)


def _workspace_megabytes(workload: Workload) -> float:
    """Returns what a fresh process keeps after its steps, beyond the tables: scratch and inputs."""
    # A tiny step comes first, so that what JAX allocates once is not counted.
    tiny_step = _stepper(workload.scaled(1 / 1000))
    jax.block_until_ready(tiny_step())
    before = _resident_bytes()
    step = _stepper(workload)
    for _ in range(BATCHES):
        jax.block_until_ready(step())
    return (_resident_bytes() - before - workload.table_bytes) / 1e6


def benchmark_scaling(scale: float, rounds: int) -> None:
    """Measures the time and the workspace of a step at ten times the ids."""
    small = workload_named("skewed", scale)
    large = dataclasses.replace(small, batch=10 * small.batch)
    ms = time_in_turns({small: _stepper(small), large: _stepper(large)}, rounds)
    with ProcessPoolExecutor(1, _SPAWN, max_tasks_per_child=1) as pool:
        megabytes = list(pool.map(_workspace_megabytes, [small, large]))
    figures = {"step, ms": [ms[small], ms[large]], "memory beyond the tables, MB": megabytes}
    rows = [
        [title, f"{once:.1f}", f"{tenfold:.1f}", f"{tenfold / once:.1f}"]
        for title, (once, tenfold) in figures.items()
    ]
    print_table(["On skewed", "Its batch", "Ten times that", "Ratio"], rows)
