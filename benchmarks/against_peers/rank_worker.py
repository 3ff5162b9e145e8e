"""One of the two processes of a sharded baseline. It answers as worker.py does, for steps only."""

import pkgutil
import time
from collections.abc import Iterator
from pathlib import Path

from against_peers import worker
from against_peers.baseline import Baseline, Rank, run_check
from against_peers.process import Message, answer
from common.workloads import BATCHES, Inputs, Workload


def serve(requests: Iterator[Message]) -> Iterator[Message]:
    job = next(requests)
    workload, folder, rank = Workload(**job["workload"]), Path(job["folder"]), Rank(*job["rank"])
    inputs = worker.load(Inputs, folder)
    baseline = pkgutil.resolve_name(job["baseline"])(workload, inputs, "cpu", rank)
    has_results = isinstance(baseline, Baseline)  # The limit computes nothing.
    if has_results:
        results = run_check(baseline, workload, inputs)
        if rank.index == 0:
            worker.save(results, folder)
    yield {"version": baseline.version, "has_results": has_results}

    for _ in requests:
        # A turn is a fixed number of steps, since both processes must take as many.
        seconds = []
        for batch in range(BATCHES):
            start = time.perf_counter()
            baseline.wait(baseline.step(batch))
            seconds.append(time.perf_counter() - start)
        yield {"seconds": seconds}


if __name__ == "__main__":
    answer(serve)
