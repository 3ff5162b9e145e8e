"""The workloads, and random inputs for them."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

# Calls rotate through this many batches, so that no batch's rows simply stay in the cache.
BATCHES = 8
LEARNING_RATE = 1 / 64
EPS = 1e-8
B1 = 0.9
B2 = 0.999


def scaled(size: int, factor: float) -> int:
    """Returns `size * factor`, rounded and at least 1."""
    return max(1, round(size * factor))


@dataclass(frozen=True)
class Workload:
    """Float32 tables of one dim, each read by one feature.

    Attributes:
      name: what the command line and the reports call it.
      rows: the number of rows of each table.
      lengths: the number of ids per bag, for each table.
      dim: the width of every table.
      batch: the number of bags per table.
      skew: the exponent of the ids' power law. 0 is uniform.
      pooled: whether each bag's rows are summed.
      optimizer: the name of a function of `jtbe.optim`.
    """

    name: str
    rows: tuple[int, ...]
    lengths: tuple[int, ...]
    dim: int
    batch: int
    skew: float
    pooled: bool = True
    optimizer: Literal["rowwise_adagrad", "sgd", "adam"] = "rowwise_adagrad"

    def scaled(self, factor: float) -> "Workload":
        """Returns this workload with its rows and its batch size multiplied by `factor`."""
        rows = tuple(scaled(count, factor) for count in self.rows)
        if self.batch == 1:  # The batch cannot shrink, so its bags do.
            lengths = tuple(scaled(length, factor) for length in self.lengths)
            return replace(self, rows=rows, lengths=lengths)
        return replace(self, rows=rows, batch=scaled(self.batch, factor))

    @property
    def table_names(self) -> list[str]:
        """A name for each table. They sort in the tables' order."""
        return [f"t{index:03}" for index in range(len(self.rows))]

    @property
    def offsets(self) -> np.ndarray:
        """Where each bag starts among a batch's ids, which go by table and then by example."""
        return np.cumsum([0, *np.repeat(self.lengths, self.batch)], dtype=np.int32)

    @property
    def bounds(self) -> list[int]:
        """Where each table's ids start in a batch, and where the last table's end."""
        return self.offsets[:: self.batch].tolist()

    @property
    def output_shape(self) -> tuple[int, int]:
        """The shape of a lookup's output, and so of the cotangent."""
        if self.pooled:
            return self.batch, len(self.rows) * self.dim
        return self.bounds[-1], self.dim

    @property
    def row_bytes(self) -> int:
        """The size of a row with its optimizer slots."""
        slot_floats = {"sgd": 0, "rowwise_adagrad": 1, "adam": 2 * self.dim}[self.optimizer]
        return 4 * (self.dim + slot_floats)

    @property
    def table_bytes(self) -> int:
        """The size of all the tables with their optimizer slots."""
        return sum(self.rows) * self.row_bytes

    def balanced_owners(self, owners: int) -> list[int]:
        """Returns each table's owner, so that they have like shares of the ids and bags."""
        result, loads = [0] * len(self.rows), [0] * owners
        for table in np.argsort(self.lengths, kind="stable")[::-1]:
            result[table] = loads.index(min(loads))
            loads[result[table]] += self.lengths[table] + 1
        return result

    def split_by_table(self, ids: np.ndarray) -> list[np.ndarray]:
        """Splits one batch's ids, `[num_ids]`, into those of each table."""
        return np.split(ids, self.bounds[1:-1])


# fmt: off
MLPERF_ROWS = (
    40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10,
    2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
)
MLPERF_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# fmt: on


def _dlrm(name: str, max_rows: int, batch: int) -> Workload:
    """Returns MLPerf's DLRM-DCNv2, with its big tables cut down to `max_rows`."""
    rows = tuple(min(count, max_rows) for count in MLPERF_ROWS)
    return Workload(name, rows, MLPERF_LENGTHS, dim=128, batch=batch, skew=1.05)


# The shape for which NVIDIA's recsys-examples publishes FBGEMM's times on an H100.
_H100 = Workload(
    "h100", (2**24 // 10,) * 10, (1,) * 10, dim=128, batch=2**20 // 10, skew=1.05, pooled=False
)

WORKLOADS = (
    _dlrm("dlrm", max_rows=500_000, batch=2048),  # Fits a workstation.
    Workload("uniform", (500_000,) * 8, (20,) * 8, dim=128, batch=2048, skew=0),
    Workload("skewed", (1_000_000,) * 8, (32,) * 8, dim=64, batch=2048, skew=1.15),
    Workload("onehot", (1_000_000,) * 26, (1,) * 26, dim=16, batch=8192, skew=1.05),
    Workload("many", (50_000,) * 200, (4,) * 200, dim=32, batch=512, skew=1.05),
    replace(_H100, optimizer="sgd"),
    replace(_H100, optimizer="adam"),
    _dlrm("dlrm8k", max_rows=2_000_000, batch=8192),  # A GPU's batch, and far beyond its caches.
    Workload("one_bag", (2**22,), (2**20,), dim=128, batch=1, skew=0, optimizer="sgd"),
    Workload("dim12", (250_000,) * 4, (20,) * 4, dim=12, batch=2048, skew=0),
    Workload("dim100", (250_000,) * 4, (20,) * 4, dim=100, batch=2048, skew=0),
    Workload("dim500", (250_000,) * 4, (20,) * 4, dim=500, batch=2048, skew=0),
)
DEFAULT_NAMES = ("dlrm", "uniform", "skewed", "onehot", "many")


def workload_named(name: str, scale: float) -> Workload:
    """Returns the first workload of this name, scaled. For "h100" that is the one with SGD."""
    return next(workload for workload in WORKLOADS if workload.name == name).scaled(scale)


class Inputs(NamedTuple):
    """The data that every library is given for a workload.

    Attributes:
      ids: `[BATCHES, num_ids]`.
      cotangent: shaped like the output.
      weights: the starting values of the distinct rows of batch 0, table after table. No other row
        affects the check of the results, so nobody has to hold a second copy of the tables.
    """

    ids: np.ndarray
    cotangent: np.ndarray
    weights: np.ndarray


def distinct_rows(workload: Workload, ids: np.ndarray) -> list[np.ndarray]:
    """Returns the sorted rows of each table that one batch reads."""
    return [np.unique(table_ids) for table_ids in workload.split_by_table(ids)]


def split_like(array: np.ndarray, pieces: list[np.ndarray]) -> list[np.ndarray]:
    """Splits `array` along its first axis into pieces as long as `pieces`."""
    return np.split(array, np.cumsum([len(piece) for piece in pieces[:-1]], dtype=int))


def power_law(
    rng: np.random.Generator, rows: int, skew: float, shape: tuple[int, int]
) -> np.ndarray:
    """Draws ids below `rows`, of which the k-th most common has a chance of `k ** -skew` parts."""
    cumulative = np.cumsum(np.arange(1.0, rows + 1) ** -skew)
    draws = rng.random(shape) * cumulative[-1]
    # The permutation scatters the hot rows over the table.
    return rng.permutation(rows)[np.searchsorted(cumulative, draws)].astype(np.int32)


def make_inputs(workload: Workload) -> Inputs:
    """Draws a workload's inputs, the same ones on every call."""
    rng = np.random.default_rng(0)

    def draw_ids(rows: int, length: int) -> np.ndarray:
        return power_law(rng, rows, workload.skew, (BATCHES, workload.batch * length))

    def draw_values(shape: tuple[int, int]) -> np.ndarray:
        # Multiples of 1/64 add exactly in any order, so a hot row needs no looser a tolerance.
        return rng.integers(-64, 65, shape, dtype=np.int8) / np.float32(64)

    ids = np.hstack(list(map(draw_ids, workload.rows, workload.lengths)))
    touched = sum(map(len, distinct_rows(workload, ids[0])))
    return Inputs(ids, draw_values(workload.output_shape), draw_values((touched, workload.dim)))


def least_traffic(workload: Workload, inputs: Inputs) -> dict[str, float]:
    """Returns the bytes that a "lookup" and a "step" must move, with each distinct row once."""
    total_rows = sum(len(rows) for ids in inputs.ids for rows in distinct_rows(workload, ids))
    mean_rows = total_rows / BATCHES
    streamed = inputs.ids[0].nbytes + inputs.cotangent.nbytes  # An output is as big as a cotangent.
    lookup = streamed + mean_rows * 4 * workload.dim
    return {"lookup": lookup, "step": lookup + streamed + 2 * mean_rows * workload.row_bytes}
