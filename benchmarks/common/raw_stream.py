"""A workload as a stream of raw 64-bit ids, for tables that give each id a row."""

import math

import numpy as np

from common.workloads import BATCHES, Workload, make_inputs

# The share of its rows that a table's ids fill at the start.
LOAD = 0.7


def rows_for(ids: int) -> int:
    """Returns the size of a table that so many ids fill to `LOAD`."""
    return math.ceil(ids / LOAD)


def raw_id_of(numbers: np.ndarray) -> np.ndarray:
    """Returns a distinct int64 below 2**62 for each number. They look random."""
    mask = np.uint64(2**62 - 1)
    mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) & mask
    return ((mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9) & mask).view(np.int64)


class RawStream:
    """Gives a workload's batches in rotation, with a share of their ids replaced by unseen ones."""

    def __init__(self, workload: Workload, new_share: float) -> None:
        self._batches = raw_id_of(make_inputs(workload).ids)
        draws = np.random.default_rng(1).random(self._batches.shape)
        self._new_positions = [np.flatnonzero(of_batch < new_share) for of_batch in draws]
        self._turn, self._next_unseen = 0, max(workload.rows)

    def __next__(self) -> np.ndarray:
        """Returns the next batch's ids, int64 `[num_ids]`."""
        ids = self._batches[self._turn % BATCHES].copy()
        positions = self._new_positions[self._turn % BATCHES]
        ids[positions] = raw_id_of(self._next_unseen + np.arange(len(positions)))
        self._turn += 1
        self._next_unseen += len(positions)
        return ids
