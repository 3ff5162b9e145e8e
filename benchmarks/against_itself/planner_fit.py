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


def fit(parts: np.ndarray, ms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the milliseconds for a unit of each part, and the times that follow from those.

    The planner only compares placements of one workload. So each workload also gets a constant, for
    what no placement changes. The fit is by least squares on the relative errors, and has no
    negative terms.

    Args:
      parts: `[steps, parts]`, by workload and then by placement.
      ms: `[steps]`.
    """
    constants = np.repeat(np.eye(len(ms) // len(ON_A_MESH)), len(ON_A_MESH), axis=0)
    terms = np.hstack([parts, constants])
    factors, _ = optimize.nnls(terms / ms[:, None], np.ones(len(ms)))
    return factors[: parts.shape[1]], terms @ factors


def benchmark_weights(workloads: list[Workload], rounds: int) -> None:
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
    (ms_per_byte,), modelled = fit(np.array(parts) @ weights[:, None], np.array(times))
    rows = [
        [*case, f"{ms:.1f}", f"{model_ms:.1f}"]
        for case, ms, model_ms in zip(cases, times, modelled, strict=True)
    ]
    print_table(["Step", "Placement", "Measured, ms", "The planner's model, ms"], rows)

    fitted, _ = fit(np.array(parts), np.array(times))
    rows = [
        [part, f"{1e6 * weight * ms_per_byte:.3g}", f"{1e6 * best:.3g}"]
        for part, weight, best in zip(PARTS, weights, fitted, strict=True)
    ]
    print_table(["A unit of", "The planner's model, ns", "The best fit, ns"], rows)


def benchmark_collectives(workloads: list[Workload], rounds: int) -> None:
    """Prints how much longer the same bytes take to arrive by an all-to-all than by a swap."""
    pythons, rows = dict.fromkeys(["swap", "all-to-all"], sys.executable), []
    for workload in workloads:
        inputs = make_inputs(workload)
        swap, all_to_all = two_processes.time_steps(
            workload, inputs, "table-wise", pythons, rounds
        ).values()
        rows.append([workload.name, f"{swap:.1f}", f"{all_to_all:.1f} ({all_to_all / swap:.1f}x)"])
    print_table(["One message, ms", *pythons], rows)
