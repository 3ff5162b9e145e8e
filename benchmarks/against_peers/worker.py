"""The process of one baseline in the training benchmark.

It reads a job, saves its results for the check, and then takes a turn whenever it is asked.
"""

import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from against_peers.baseline import OPERATIONS, Baseline, Unsupported, run_check
from against_peers.process import Message, answer
from common.reference import Results
from common.timing import measure, rotating
from common.workloads import Inputs, Workload

Arrays = TypeVar("Arrays", Inputs, Results)


def save(arrays: Inputs | Results, folder: Path) -> None:
    """Writes arrays for the other process to `load`."""
    for name, array in arrays._asdict().items():
        np.save(folder / f"{name}.npy", array)


def load(kind: type[Arrays], folder: Path) -> Arrays:
    """Maps the arrays that `save` wrote."""
    return kind._make(np.load(folder / f"{name}.npy", mmap_mode="r") for name in kind._fields)


def serve(requests: Iterator[Message]) -> Iterator[Message]:
    """Replies to the job with the library's version, and to each turn with samples of seconds."""
    job = next(requests)
    workload = Workload(**job["workload"])
    folder = Path(job["folder"])
    inputs = load(Inputs, folder)
    try:
        baseline = pkgutil.resolve_name(job["baseline"])(workload, inputs, job["device"])
    except Unsupported as reason:
        yield {"unsupported": str(reason)}
        return
    has_results = isinstance(baseline, Baseline)  # The machine's limit computes nothing.
    if has_results:
        save(run_check(baseline, workload, inputs), folder)
    yield {"version": baseline.version, "has_results": has_results}

    # Each operation carries on from turn to turn, so even a slow library meets every batch.
    calls = {name: rotating(getattr(baseline, name), job["first_batch"]) for name in OPERATIONS}
    for turn in requests:
        yield {
            operation: measure(call, baseline.wait, job["device"], turn["least_calls"])
            for operation, call in calls.items()
        }


if __name__ == "__main__":
    answer(serve)
