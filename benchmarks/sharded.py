"""Benchmarks sharded and cached steps on a CPU, and prints Markdown tables. Linux only.

processes  jtbe against TorchRec, each on two processes over gloo with one core each. "limit" is
           one device's kernels on a process's share of the work, plus the bare collectives
devices    two devices in one process, and a cache with its prefetch, against one plain device
compiling  the time to compile a step on 100 features, on two devices and on one

Every library and placement must match NumPy before it is timed.
"""

import os
import sys
from dataclasses import replace

import jax

from against_itself import two_devices
from against_peers import two_processes
from against_peers.process import Failure, install_peers
from common import arguments
from common.markdown import print_table
from common.workloads import DEFAULT_NAMES, Workload, workload_named

BENCHMARKS = ("processes", "devices", "compiling")


def benchmark_processes(workloads: list[Workload], peers_python: str | None, rounds: int) -> None:
    """Prints each step's milliseconds. For jtbe's, it adds how many times as fast as TorchRec's."""
    rows = []
    for workload in workloads:
        for placement, ms in two_processes.compare(workload, peers_python, rounds):
            cells = {name: f"{each:.1f}" for name, each in ms.items()}
            for form in two_devices.FORMS if peers_python else ():
                cells[form] += f" ({ms['TorchRec'] / ms[form]:.2f}x)"
            rows.append([workload.name, placement, *cells.values()])
    print_table(["Step, ms", "Placement", *cells], rows)


def main(argv: list[str] | None = None) -> None:
    parser = arguments.make_parser(__doc__, rounds=5)
    add = parser.add_argument
    add("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="default: all")
    add("--workloads", nargs="+", choices=DEFAULT_NAMES, help="default: the first three")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--peers", metavar="PYTHON", help="one with TorchRec (default: build/peers)")
    peers.add_argument("--alone", action="store_true", help="leave TorchRec out")
    args = arguments.parse(parser, argv)
    if "processes" not in args.only and (args.peers or args.alone):
        parser.error("--peers and --alone have no effect without the benchmark 'processes'")
    if args.workloads and set(args.only) == {"compiling"}:
        parser.error("--workloads has no effect on the benchmark 'compiling'")
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        parser.error("the benchmark needs Linux and two cores")

    scaled = [workload_named(name, args.scale) for name in args.workloads or DEFAULT_NAMES[:3]]
    workloads = [replace(each, batch=each.batch + each.batch % 2) for each in scaled]
    if "processes" in args.only:
        try:
            peers_python = None if args.alone else args.peers or install_peers()
            benchmark_processes(workloads, peers_python, args.rounds)
        except Failure as failure:
            sys.exit(f"error: a process failed: {failure}")
    if "devices" in args.only:
        two_devices.benchmark_steps(workloads, args.rounds)
    if "compiling" in args.only:
        two_devices.benchmark_compiling(args.scale, args.rounds)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    main()
