"""Benchmarks jtbe against FBGEMM, plain PyTorch and plain JAX, and prints Markdown. Linux only.

A lookup is sum-pooled, over float32 tables. A step is a lookup and then a row-wise Adagrad update
from a given cotangent. (The h100 workload is unpooled, and steps with SGD and with Adam.)

Each baseline has its own process. Its outputs and updated rows must match NumPy's before it is
timed. The baselines then take turns, so that a noisy spell falls on all of them. The exit status
is 1 if any of them failed or was wrong. "limit" only moves the same rows, and computes nothing.
"""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from against_peers import chart, report, training
from against_peers.baseline import BASELINES, PEERS
from against_peers.process import install_peers
from common import arguments
from common.workloads import DEFAULT_NAMES, WORKLOADS, Workload


def make_parser() -> argparse.ArgumentParser:
    names = list(dict.fromkeys(workload.name for workload in WORKLOADS))
    parser = arguments.make_parser(__doc__, rounds=4)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    add(
        "--peers",
        metavar="PYTHON",
        help="a Python with torch and FBGEMM (default: made in build/peers; for cuda, this one)",
    )
    add("--workloads", nargs="+", choices=names, help="default: the first five; for cuda, six")
    add("--baselines", "--contestants", nargs="+", choices=BASELINES, help="default: all")
    add("--cores", nargs="+", type=int, metavar="N", help="default: 2 and 1; for cuda, all")
    add("--json", type=Path, metavar="FILE", help="also write every sample there")
    add("--chart", type=Path, metavar="FILE", help="also draw the first table's steps there")
    return parser


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Parses and checks the command line, and fills in the defaults that depend on the device."""
    parser = make_parser()
    args = arguments.parse(parser, argv)
    if sys.platform != "linux":
        parser.error("the benchmark needs Linux, to confine each baseline to its cores")

    available = len(os.sched_getaffinity(0))
    if args.device == "cuda":
        default_workloads, default_cores = [*DEFAULT_NAMES, "h100"], [available]
    else:
        default_workloads, default_cores = DEFAULT_NAMES, [min(2, available), 1]
    args.workloads = args.workloads or default_workloads
    args.baselines = list(dict.fromkeys(args.baselines or BASELINES))
    args.cores = list(dict.fromkeys(args.cores or default_cores))

    if not all(1 <= cores <= available for cores in args.cores):
        parser.error(f"--cores must be from 1 to {available}, the number available")
    for path in filter(None, [args.json, args.chart]):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write {path}. Name a file in a folder that exists")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    if args.peers and PEERS.isdisjoint(args.baselines):
        parser.error("--peers has no effect unless fbgemm or torch is among the baselines")
    return args


def require_room(workloads: list[Workload], machine: report.Machine) -> None:
    """Exits unless one copy of the largest workload's tables fits the device."""
    largest = max(workloads, key=lambda workload: workload.table_bytes)
    if largest.table_bytes > 0.8 * machine.memory:
        sys.exit(
            f"error: the tables of {largest.name} take {largest.table_bytes / 1e9:.1f} GB, and "
            f"the device has {machine.memory / 1e9:.1f} GB in all. Shrink them with --scale."
        )


def main(argv: list[str] | None = None) -> int:
    args = parse_args(argv)
    workloads = [w.scaled(args.scale) for w in WORKLOADS if w.name in args.workloads]
    machines = [training.probe(args.device, cores) for cores in args.cores]
    require_room(workloads, machines[0])
    if not args.peers and PEERS.intersection(args.baselines):
        # What would be installed is FBGEMM's CPU build.
        args.peers = sys.executable if args.device == "cuda" else install_peers()

    settings = training.Settings(args.baselines, args.device, args.peers, args.rounds)
    for workload in workloads:
        training.run_workload(workload, machines, settings)

    print(report.to_markdown(machines, args.rounds, args.scale))
    if args.json:
        args.json.write_text(report.to_json(machines, args.device, args.rounds, args.scale))
    if args.chart:
        chart.draw(machines[0], args.chart)
    statuses = {entry.status for _, _, entry in report.all_entries(machines)}
    return 0 if statuses <= {"ok", "n/a"} else 1


if __name__ == "__main__":
    sys.exit(main())
