"""Benchmarks sharded and cached steps on a CPU, and prints Markdown tables. Linux only.

processes  jtbe against TorchRec, each on two processes over gloo with one core each. "limit" is
           one device's kernels on a process's share of the work, plus the bare collectives
devices    two devices in one process, and a cache with its prefetch, against one plain device
compiling  the time to compile a step on 100 features, on two devices and on one
costs      the planner's weights, fitted to jtbe's steps on two processes

Every library and placement must match NumPy before it is timed.
"""

import os
import sys
from dataclasses import replace

import jax

from against_itself import planner_fit, two_devices
from against_peers import two_processes
from against_peers.process import Failure, install_peers
from common import arguments
from common.workloads import DEFAULT_NAMES, workload_named

BENCHMARKS = ("processes", "devices", "compiling", "costs")


def main(argv: list[str] | None = None) -> None:
    parser = arguments.make_parser(__doc__, rounds=5)
    add = parser.add_argument
    add("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="default: all")
    add("--workloads", nargs="+", choices=DEFAULT_NAMES, help="default: 3, and 5 for costs")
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

    names = args.workloads or DEFAULT_NAMES
    scaled = [workload_named(name, args.scale) for name in names]
    chosen = [replace(each, batch=each.batch + each.batch % 2) for each in scaled]
    workloads = chosen if args.workloads else chosen[:3]
    try:
        if "processes" in args.only:
            peers_python = None if args.alone else args.peers or install_peers()
            two_processes.benchmark_steps(workloads, peers_python, args.rounds)
        if "devices" in args.only:
            two_devices.benchmark_steps(workloads, args.rounds)
        if "compiling" in args.only:
            two_devices.benchmark_compiling(args.scale, args.rounds)
        if "costs" in args.only:
            planner_fit.benchmark_weights(chosen, args.rounds)
            planner_fit.benchmark_collectives(chosen, args.rounds)
    except Failure as failure:
        sys.exit(f"error: a process failed: {failure}")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    main()
