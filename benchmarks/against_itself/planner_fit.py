"""Fits the weights of the planner's costs to the times of steps on two processes."""

import sys

import jax
import numpy as np
from scipy import optimize

from against_peers import placed, two_processes
from against_peers.placed import ON_A_MESH, Placement
from common.markdown import print_table
from common.workloads import Workload, make_inputs
from jtbe._src.sharded import costs

PARTS = ("load", *costs.WEIGHTS)


def cost_parts(workload: Workload, placement: Placement) -> list[float]:
    """Returns each of the `PARTS` of a step's cost, on the device that has most of it."""
    layout = jax.eval_shape(lambda: placed.make_tables(workload, placement)).layout
    (stack,) = layout.stacks.values()
    batch = workload.batch
    uses = [[costs.Use(True, batch, batch * length)] for length in workload.lengths]
    cost = costs.of_stack(layout.mesh_config, stack, uses)
    return [float(np.max(getattr(cost, part))) for part in PARTS]


def fit(parts: np.ndarray, ms: np.ndarray) -> np.ndarray:
    """Returns the milliseconds for a unit of each part, given `[steps, parts]` and `[steps]`.

    The fit is by least squares on the relative errors, and gives no part a negative time.
    """
    ms_per_unit, _ = optimize.nnls(parts / ms[:, None], np.ones(len(ms)))
    return ms_per_unit


def benchmark(workloads: list[Workload], rounds: int) -> None:
    """Prints each step's time beside the model's, and then the weights that fit them best."""
    cases, parts, times = [], [], []
    for workload in workloads:
        inputs = make_inputs(workload)
        for placement in ON_A_MESH:
            ms = two_processes.time_steps(
                workload, inputs, placement, {"dict": sys.executable}, rounds
            )
            cases.append([workload.name, placement])
            parts.append(cost_parts(workload, placement))
            times.append(ms["dict"])

    weights = np.array([1, *costs.WEIGHTS.values()])
    modelled = np.array(parts) @ weights
    (ms_per_byte,) = fit(modelled[:, None], np.array(times))
    rows = [
        [*case, f"{ms:.1f}", f"{cost * ms_per_byte:.1f}"]
        for case, ms, cost in zip(cases, times, modelled, strict=True)
    ]
    print_table(["Step", "Placement", "Measured, ms", "The planner's model, ms"], rows)

    fitted = fit(np.array(parts), np.array(times))
    rows = [
        [part, f"{1e6 * weight * ms_per_byte:.3g}", f"{1e6 * best:.3g}"]
        for part, weight, best in zip(PARTS, weights, fitted, strict=True)
    ]
    print_table(["A unit of", "The planner's model, ns", "The best fit, ns"], rows)
