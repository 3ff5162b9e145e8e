"""Benchmarks lookups of quantized tables against FBGEMM's inference operator, on a CPU. Linux only.

Both read the same bytes, in processes of their own, and must match NumPy before they are timed.
"""

import argparse
import itertools
import os
import sys

from against_peers.process import Failure, install_peers
from against_peers.quantized import time_lookups
from common import arguments
from common.markdown import table_lines, table_row
from common.workloads import WORKLOADS, workload_named


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    pooled = [workload.name for workload in WORKLOADS if workload.pooled]
    parser = arguments.make_parser(__doc__, rounds=10)
    add = parser.add_argument
    add("--peers", metavar="PYTHON", help="a Python with FBGEMM (default: made in build/peers)")
    add("--alone", action="store_true", help="time jtbe only")
    add("--workloads", nargs="+", choices=pooled, default=["uniform"], help="default: uniform")
    args = arguments.parse(parser, argv)
    if args.alone and args.peers:
        parser.error("--peers has no effect with --alone")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    pythons = {"jtbe": sys.executable}
    if not args.alone:
        pythons["fbgemm"] = args.peers or install_peers()
    core_counts = [2, 1] if len(os.sched_getaffinity(0)) > 1 else [1]

    header = ["Workload", "Format", "Cores", *(f"{name}, ms" for name in pythons)]
    print("\n".join(table_lines(header, [])))
    for name, bits, cores in itertools.product(args.workloads, (8, 4), core_counts):
        try:
            ms = time_lookups(workload_named(name, args.scale), bits, cores, pythons, args.rounds)
        except Failure as failure:
            sys.exit(f"error: {name}, int{bits}: {failure}")
        row = [name, f"int{bits}", str(cores), f"{ms['jtbe']:.2f}"]
        if not args.alone:
            row.append(f"{ms['fbgemm']:.2f} ({ms['fbgemm'] / ms['jtbe']:.2f}x)")
        print(table_row(row), flush=True)


if __name__ == "__main__":
    main()
