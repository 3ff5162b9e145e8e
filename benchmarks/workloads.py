"""The workloads, their inputs, and the results that every contestant must reproduce."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

BATCHES = 8  # Calls rotate through this many, so that no batch's rows simply stay in cache.
CHECK_STEPS = 2  # The second step shows whether the optimizer's state was kept.
LEARNING_RATE, EPS, B1, B2 = 1 / 64, 1e-8, 0.9, 0.999


@dataclass(frozen=True)
class Workload:
    """Float32 tables of one dim, each read by one feature."""

    name: str
    rows: tuple[int, ...]  # Per table.
    lengths: tuple[int, ...]  # Ids per bag, per table.
    dim: int
    batch: int
    skew: float  # The exponent of the ids' power law; 0 is uniform.
    pooled: bool = True
    optimizer: Literal["rowwise_adagrad", "sgd", "adam"] = "rowwise_adagrad"

    def scaled(self, factor: float) -> "Workload":
        rows = tuple(max(1, round(n * factor)) for n in self.rows)
        if self.batch == 1:  # Only its bags can shrink.
            return replace(
                self, rows=rows, lengths=tuple(max(1, round(n * factor)) for n in self.lengths)
            )
        return replace(self, rows=rows, batch=max(1, round(self.batch * factor)))

    @property
    def offsets(self) -> np.ndarray:
        """Where each bag starts in a batch's ids, which go by table and then by example."""
        return np.cumsum([0, *np.repeat(self.lengths, self.batch)], dtype=np.int32)

    @property
    def bounds(self) -> list[int]:
        """Where each table's ids start in a batch, and where the last table's end."""
        return self.offsets[:: self.batch].tolist()

    @property
    def output_shape(self) -> tuple[int, int]:
        if self.pooled:
            return self.batch, len(self.rows) * self.dim
        return self.bounds[-1], self.dim

    @property
    def row_bytes(self) -> int:
        """The size of a row with its optimizer state."""
        return 4 * (
            self.dim + {"sgd": 0, "rowwise_adagrad": 1, "adam": 2 * self.dim}[self.optimizer]
        )


# fmt: off
MLPERF_ROWS = (
    40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10,
    2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
)
MLPERF_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# fmt: on
# The shape for which NVIDIA's recsys-examples publishes FBGEMM's times on an H100.
_H100 = Workload("h100", (2**24 // 10,) * 10, (1,) * 10, 128, 2**20 // 10, 1.05, pooled=False)

WORKLOADS = (
    # MLPerf's DLRM-DCNv2, with the big tables cut down to fit a workstation.
    Workload("dlrm", tuple(min(n, 500_000) for n in MLPERF_ROWS), MLPERF_LENGTHS, 128, 2048, 1.05),
    Workload("uniform", (500_000,) * 8, (20,) * 8, dim=128, batch=2048, skew=0),
    Workload("skewed", (1_000_000,) * 8, (32,) * 8, dim=64, batch=2048, skew=1.15),
    Workload("onehot", (1_000_000,) * 26, (1,) * 26, dim=16, batch=8192, skew=1.05),
    Workload("many", (50_000,) * 200, (4,) * 200, dim=32, batch=512, skew=1.05),
    replace(_H100, optimizer="sgd"),
    replace(_H100, optimizer="adam"),
    # DLRM-DCNv2 at a GPU's batch size, with tables far beyond its caches.
    Workload(
        "dlrm8k", tuple(min(n, 2_000_000) for n in MLPERF_ROWS), MLPERF_LENGTHS, 128, 8192, 1.05
    ),
    Workload("one_bag", (2**22,), (2**20,), dim=128, batch=1, skew=0, optimizer="sgd"),
    *(Workload(f"dim{dim}", (250_000,) * 4, (20,) * 4, dim, 2048, 0) for dim in (12, 100, 500)),
)
DEFAULT_NAMES = ("dlrm", "uniform", "skewed", "onehot", "many")


class Inputs(NamedTuple):
    ids: np.ndarray  # [BATCHES, ids in a batch]
    cotangent: np.ndarray  # Shaped like the output.
    # Starting values for the distinct rows of batch 0, table after table. No other row affects
    # the check, so nobody has to hold a second copy of the tables.
    weights: np.ndarray


class Results(NamedTuple):
    """What comes of CHECK_STEPS steps on batch 0, and then a lookup."""

    step_output: np.ndarray  # The first step's.
    updated_rows: np.ndarray
    lookup_output: np.ndarray


def distinct_rows(workload: Workload, ids: np.ndarray) -> list[np.ndarray]:
    """The sorted rows of each table that one batch reads."""
    return [np.unique(part) for part in np.split(ids, workload.bounds[1:-1])]


def split_like(array: np.ndarray, parts: list[np.ndarray]) -> list[np.ndarray]:
    return np.split(array, np.cumsum([len(part) for part in parts[:-1]], dtype=int))


def power_law(
    rng: np.random.Generator, rows: int, skew: float, shape: tuple[int, int]
) -> np.ndarray:
    cumulative = np.cumsum(np.arange(1.0, rows + 1) ** -skew)
    draws = rng.random(shape) * cumulative[-1]
    # The permutation scatters the hot rows over the table.
    return rng.permutation(rows)[np.searchsorted(cumulative, draws)].astype(np.int32)


def make_inputs(workload: Workload) -> Inputs:
    rng = np.random.default_rng(0)

    def draw_ids(rows: int, length: int) -> np.ndarray:
        return power_law(rng, rows, workload.skew, (BATCHES, workload.batch * length))

    def draw_values(shape: tuple[int, int]) -> np.ndarray:
        # Multiples of 1/64 add exactly in any order, so a hot row needs no looser a tolerance.
        return rng.integers(-64, 65, shape, dtype=np.int8) / np.float32(64)

    ids = np.hstack(list(map(draw_ids, workload.rows, workload.lengths)))
    touched = sum(map(len, distinct_rows(workload, ids[0])))
    return Inputs(ids, draw_values(workload.output_shape), draw_values((touched, workload.dim)))


def expected_results(workload: Workload, inputs: Inputs) -> Results:
    """Works out the check in NumPy, so that a disagreement shows who is wrong."""
    # Imported here because the peers' Python, which has no SciPy, needs the rest of this file.
    from scipy import sparse

    axis = 1 if workload.pooled else 0
    table_ids = np.split(inputs.ids[0], workload.bounds[1:-1])
    weights = split_like(inputs.weights, distinct_rows(workload, inputs.ids[0]))
    if workload.pooled:
        cotangents = np.hsplit(inputs.cotangent, len(table_ids))
    else:
        cotangents = split_like(inputs.cotangent, table_ids)

    before, updated, after = [], [], []
    for ids, weight, cotangent in zip(table_ids, weights, cotangents, strict=True):
        # How often each bag holds each distinct row. It is float64, and so are all sums.
        places = np.unique_inverse(ids).inverse_indices
        starts = np.arange(0, len(ids) + 1, len(ids) // len(cotangent))
        pooling = sparse.csr_array((np.ones(len(ids)), places, starts))
        direction = _total_direction(workload.optimizer, pooling.T @ cotangent)
        before.append((pooling @ weight).astype(np.float32))
        updated.append((weight - LEARNING_RATE * direction).astype(np.float32))
        after.append((pooling @ updated[-1]).astype(np.float32))
    return Results(np.concatenate(before, axis), np.vstack(updated), np.concatenate(after, axis))


def _total_direction(optimizer: str, grad: np.ndarray) -> np.ndarray:
    """The sum of CHECK_STEPS updates at rate 1, all from the same gradient."""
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


def least_traffic(workload: Workload, inputs: Inputs) -> dict[str, float]:
    """The bytes that a lookup and a step must move, counting each distinct row once in each."""
    rows = sum(len(part) for ids in inputs.ids for part in distinct_rows(workload, ids)) / BATCHES
    streamed = inputs.ids[0].nbytes + inputs.cotangent.nbytes  # An output is as big as a cotangent.
    lookup = streamed + rows * 4 * workload.dim
    return {"lookup": lookup, "step": lookup + streamed + 2 * rows * workload.row_bytes}
