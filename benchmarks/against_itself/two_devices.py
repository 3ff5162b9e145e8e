"""Sharded and cached tables against plain ones on one device, in this process."""

import gc
import sys
import time
from dataclasses import replace

import jax
import numpy as np

from against_itself.harness import Call, time_in_turns, warmed_up
from against_peers import placed
from against_peers.baseline import run_check
from against_peers.placed import FORMS, ON_A_MESH, Form, Placed, Placement
from common import reference
from common.markdown import print_table
from common.timing import rotating
from common.workloads import BATCHES, Inputs, Workload, make_inputs, workload_named


def checked_stepper(workload: Workload, inputs: Inputs, placement: Placement, form: Form) -> Call:
    """Returns a function that takes the next step, once the tables have given NumPy's results."""
    baseline = Placed(workload, inputs, placement, form)
    results, expected = (
        run_check(baseline, workload, inputs),
        reference.expected_results(workload, inputs),
    )
    if problem := reference.disagreement(workload, results, expected):
        sys.exit(f"error: {workload.name}, {placement}, as a {form}, is wrong: {problem}")
    step = rotating(baseline.step)
    # Two passes over the batches bring a cache to its steady state.
    return warmed_up(lambda: (step(), baseline.tables), times=2 * BATCHES)


def benchmark_steps(workloads: list[Workload], rounds: int) -> None:
    """Prints how many times as long a step takes as on one device, which has the same cores."""
    placements, rows = (*ON_A_MESH, "cached"), []
    for workload in workloads:
        inputs = make_inputs(workload)
        for form in FORMS:
            one_device, cells = checked_stepper(workload, inputs, "one device", form), []
            for placement in placements:
                calls = {
                    "one": one_device,
                    "other": checked_stepper(workload, inputs, placement, form),
                }
                ms = time_in_turns(calls, rounds)
                cells.append(f"{ms['other']:.1f} ({ms['other'] / ms['one']:.2f}x)")
                del calls  # Frees the tables before the next are made.
            rows.append([workload.name, form, *cells])
    print_table(["Step, ms", "Ids", *placements], rows)


def _compile_seconds(workload: Workload, placement: Placement, form: Form) -> float:
    """Returns how long it takes to trace, lower and compile a step."""
    tables = placed.make_tables(workload, placement)
    ids = placed.make_ids(tables, workload, np.zeros(workload.bounds[-1], np.int32), form)
    cotangent = placed.make_cotangent(
        tables, workload, np.zeros(workload.output_shape, np.float32), form
    )
    # Filling the tables, and freeing earlier programs, must not go on while the clock runs.
    jax.block_until_ready(tables)
    jax.clear_caches()
    gc.collect()
    start = time.perf_counter()
    jax.jit(placed.step, donate_argnums=0).lower(tables, ids, cotangent, ids).compile()
    return time.perf_counter() - start


def benchmark_compiling(scale: float, rounds: int) -> None:
    """Prints the time to compile a step on 100 features: the first half of the `many` workload."""
    many = workload_named("many", scale)
    workload = replace(
        many, rows=many.rows[:100], lengths=many.lengths[:100], batch=many.batch + many.batch % 2
    )
    placements, rows = ("one device", *ON_A_MESH), []
    for form in FORMS:
        samples = [
            [_compile_seconds(workload, each, form) for each in placements] for _ in range(rounds)
        ]
        medians = np.median(samples, axis=0)
        rows.append(
            [form, *(f"{seconds:.2f} ({seconds / medians[0]:.1f}x)" for seconds in medians)]
        )
    print_table(["Compiling, s", *placements], rows)
