"""The results that every library must reproduce before it is timed."""

from typing import NamedTuple

import numpy as np

from common.workloads import EPS, LEARNING_RATE, Inputs, Workload, distinct_rows, split_like

CHECK_STEPS = 2  # The second step shows whether the optimizer's state was kept.


class Results(NamedTuple):
    """What comes of CHECK_STEPS steps on batch 0, and then a lookup.

    Attributes:
      step_output: the output of the first step.
      updated_rows: the distinct rows of batch 0 after the steps, table after table.
      lookup_output: the output of the lookup.
    """

    step_output: np.ndarray
    updated_rows: np.ndarray
    lookup_output: np.ndarray


def expected_results(workload: Workload, inputs: Inputs, column_shards: int = 1) -> Results:
    """Computes the results in NumPy, so that a disagreement shows which library is wrong.

    The optimizer takes each of the `column_shards` for a table of its own.
    """
    # Imported here because the peers' Python, which has no SciPy, needs the rest of this file.
    from scipy import sparse

    table_ids = workload.split_by_table(inputs.ids[0])
    weights = split_like(inputs.weights, distinct_rows(workload, inputs.ids[0]))
    if workload.pooled:
        cotangents = np.hsplit(inputs.cotangent, len(table_ids))
    else:
        cotangents = split_like(inputs.cotangent, table_ids)

    before, updated, after = [], [], []
    for ids, weight, cotangent in zip(table_ids, weights, cotangents, strict=True):
        # How often each bag holds each distinct row. It is float64, and so are all sums.
        columns = np.unique_inverse(ids).inverse_indices
        bag_starts = np.arange(0, len(ids) + 1, len(ids) // len(cotangent))
        pooling = sparse.csr_array((np.ones(len(ids)), columns, bag_starts))
        grads = np.hsplit(pooling.T @ cotangent, column_shards)
        direction = np.hstack([_total_direction(workload.optimizer, grad) for grad in grads])
        before.append((pooling @ weight).astype(np.float32))
        updated.append((weight - LEARNING_RATE * direction).astype(np.float32))
        after.append((pooling @ updated[-1]).astype(np.float32))
    axis = 1 if workload.pooled else 0
    return Results(np.concatenate(before, axis), np.vstack(updated), np.concatenate(after, axis))


def _total_direction(optimizer: str, grad: np.ndarray) -> np.ndarray:
    """Returns the sum of CHECK_STEPS updates at rate 1, all from the same gradient."""
    if optimizer == "sgd":
        return CHECK_STEPS * grad
    if optimizer == "adam":  # With a constant gradient, the corrected moments are g and g**2.
        return CHECK_STEPS * grad / (np.abs(grad) + EPS)
    square = np.mean(grad**2, axis=1, keepdims=True)
    return grad * sum(1 / (np.sqrt(step * square) + EPS) for step in range(1, CHECK_STEPS + 1))


def disagreement(workload: Workload, actual: Results, expected: Results) -> str | None:
    """Describes the first result that differs by more than float32 rounding, if any does."""
    for field, got, want in zip(Results._fields, actual, expected, strict=True):
        name = field.replace("_", " ")
        if got.shape != want.shape:
            return f"{name}: shape {got.shape}, expected {want.shape}"
        # A bag of 100 rows gathers 100 roundings, but one row must be held well within a step.
        tolerance = 1e-5 if field == "updated_rows" else 1e-3
        if field == "lookup_output":
            # Only the starting rows add exactly. A peer that adds a giant bag of updated ones in
            # turn may lose half a unit of the sum each time.
            tolerance = max(tolerance, max(workload.lengths) * 2.0**-24 * np.abs(want).max())
        error = np.abs(got - want).max()
        if not error <= tolerance:  # Also catches NaN.
            return f"{name}: off by up to {error:.3g}"
    return None
