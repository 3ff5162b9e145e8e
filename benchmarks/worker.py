"""One contestant's process, started by run.py.

It reads a job, saves its results for the check, and then takes a turn whenever it is asked.
Requests and replies are lines of JSON, since the two ends may be different Pythons.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from contestant import Contestant, Unsupported
from workloads import BATCHES, CHECK_STEPS, Inputs, Results, Workload, distinct_rows, split_like

TURN_SECONDS = 0.15  # For each operation. A slow contestant overruns it to reach its least calls.
QUEUE_SECONDS = 0.05  # GPU work queued per synchronisation: enough to hide the first dispatch.


def measure(
    call: Callable[[], Any], wait: Callable[[Any], Any], device: str, least_calls: int
) -> list[float]:
    """Returns samples of the seconds that one call takes."""

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / calls

    calls = max(1, int(QUEUE_SECONDS / sample(1))) if device == "cuda" else 1
    samples: list[float] = []
    while len(samples) * calls < least_calls or sum(samples) * calls < TURN_SECONDS:
        samples.append(sample(calls))
    return samples


def rotating(operation: Callable[[int], Any], first: int = 0) -> Callable[[], Any]:
    """Returns a function that calls `operation` on each batch in turn, from the `first`."""
    order = [(first + index) % BATCHES for index in range(BATCHES)]
    return partial(next, map(operation, cycle(order)))


def run_check(contestant: Contestant, workload: Workload, inputs: Inputs) -> Results:
    """Also compiles and warms up both operations."""
    rows = distinct_rows(workload, inputs.ids[0])
    contestant.set_rows(rows, split_like(inputs.weights, rows))
    # The steps come first, because FBGEMM's Adam counts a lookup as a step.
    step_output = contestant.to_numpy(contestant.step(0))
    for _ in range(CHECK_STEPS - 1):
        contestant.step(0)
    lookup_output = contestant.to_numpy(contestant.lookup(0))
    return Results(step_output, np.vstack(contestant.get_rows(rows)), lookup_output)


def save(arrays: Inputs | Results, folder: Path) -> None:
    for name, array in arrays._asdict().items():
        np.save(folder / f"{name}.npy", array)


def load(kind: type[Inputs] | type[Results], folder: Path) -> Any:
    return kind(*(np.load(folder / f"{name}.npy", mmap_mode="r") for name in kind._fields))


def serve(requests: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    job = next(requests)
    workload, folder, device = Workload(**job["workload"]), Path(job["folder"]), job["device"]
    inputs = load(Inputs, folder)
    try:
        contestant = resolve_name(job["contestant"])(workload, inputs, device)
    except Unsupported as reason:
        yield {"unsupported": str(reason)}
        return
    if checked := isinstance(contestant, Contestant):
        save(run_check(contestant, workload, inputs), folder)
    yield {"version": contestant.version, "checked": checked}

    # Each operation carries on from turn to turn, so even a slow contestant meets every batch.
    calls = {
        "lookup": rotating(contestant.lookup, job["first_batch"]),
        "step": rotating(contestant.step, job["first_batch"]),
    }
    for turn in requests:
        yield {
            operation: measure(call, contestant.wait, device, turn["least_calls"])
            for operation, call in calls.items()
        }


def answer(server: Callable[[Iterator[dict[str, Any]]], Iterator[dict[str, Any]]]) -> None:
    # Libraries print too, so replies get the real stdout to themselves.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        for reply in server(map(json.loads, sys.stdin)):
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    answer(serve)
