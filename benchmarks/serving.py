"""Races lookups of quantized tables against FBGEMM's inference operator, on a CPU. Linux only.

Both read the same bytes, in processes of their own, and must match NumPy before they are timed.
"""

import argparse
import os
import statistics
import sys
from contextlib import ExitStack
from dataclasses import asdict

from run import HERE, Failure, Process, install_peers
from workloads import BATCHES, WORKLOADS, Workload


def race(
    workload: Workload, bits: int, cores: int, pythons: dict[str, str], rounds: int
) -> dict[str, float]:
    """Each contestant's median milliseconds."""
    samples: dict[str, list[float]] = {name: [] for name in pythons}
    with ExitStack() as cleanup:
        processes = {}
        for name, python in pythons.items():
            processes[name] = Process(python, "serving_worker.py", "cpu", cores, name != "jtbe")
            cleanup.callback(processes[name].close)
            processes[name].ask(contestant=name, workload=asdict(workload), bits=bits)
        for _ in range(rounds):
            for name, process in processes.items():
                samples[name] += process.ask(least_calls=BATCHES)["seconds"]
    return {name: 1e3 * statistics.median(seconds) for name, seconds in samples.items()}


def main(argv: list[str] | None = None) -> None:
    pooled = {workload.name: workload for workload in WORKLOADS if workload.pooled}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peers", metavar="PYTHON", help="a Python with FBGEMM (default: made in build/peers)")
    add("--alone", action="store_true", help="time jtbe only")
    add("--workloads", nargs="+", choices=pooled, default=["uniform"], help="default: uniform")
    add("--rounds", type=int, default=10, metavar="N", help="turns per contestant (default: 10)")
    add("--scale", type=float, default=1.0, metavar="F", help="multiplies rows and batch sizes")
    args = parser.parse_args(argv)
    if args.rounds < 1 or not 0 < args.scale < float("inf"):
        parser.error("--rounds and --scale must be positive")
    if args.alone and args.peers:
        parser.error("--peers has no effect with --alone")
    pythons = {"jtbe": sys.executable}
    if not args.alone:
        pythons["fbgemm"] = args.peers or install_peers(HERE.parent / "build/peers")

    print(f"| Workload | Format | Cores | {' | '.join(f'{name}, ms' for name in pythons)} |")
    print("| --- " * (3 + len(pythons)) + "|")
    for name in args.workloads:
        for bits in (8, 4):
            for cores in sorted({min(2, len(os.sched_getaffinity(0))), 1}, reverse=True):
                try:
                    ms = race(pooled[name].scaled(args.scale), bits, cores, pythons, args.rounds)
                except Failure as failure:
                    sys.exit(f"error: {name}, int{bits}: {failure}")
                ours = ms.pop("jtbe")
                cells = [f"{ours:.2f}", *(f"{x:.2f} ({x / ours:.2f}x)" for x in ms.values())]
                print(f"| {name} | int{bits} | {cores} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
