"""Times lookups of packed tables in jtbe and in FBGEMM, each in a process of its own."""

import statistics
from contextlib import ExitStack
from dataclasses import asdict

from against_peers.baseline import PEERS
from against_peers.process import Process
from common.workloads import BATCHES, Workload


def time_lookups(
    workload: Workload, bits: int, cores: int, pythons: dict[str, str], rounds: int
) -> dict[str, float]:
    """Returns the median milliseconds of each library. `pythons` gives each one's interpreter."""
    samples: dict[str, list[float]] = {name: [] for name in pythons}
    with ExitStack() as cleanup:
        processes = {}
        for name, python in pythons.items():
            process = Process(python, "quantized_worker.py", "cpu", cores, is_peer=name in PEERS)
            cleanup.callback(process.close)
            process.ask(baseline=name, workload=asdict(workload), bits=bits)
            processes[name] = process
        for _ in range(rounds):
            for name, process in processes.items():
                samples[name] += process.ask(least_calls=BATCHES)["seconds"]
    return {name: 1e3 * statistics.median(seconds) for name, seconds in samples.items()}
