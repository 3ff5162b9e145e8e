"""Benchmarks dynamic tables, and prints Markdown tables.

steps     a step on tables at load 0.7, against fixed tables and TorchRec's managed collisions
sharded   the same against fixed tables, both by rows on two devices
from_raw  Batch.from_raw on 100 features from Arrow, against the step that it feeds

With "a tenth new", a tenth of each batch's ids have never been seen, so the tables fill and evict.
"""

import argparse
import os
import sys
from contextlib import ExitStack
from dataclasses import asdict

from against_itself import dynamic_tables
from against_itself.dynamic_tables import NEW_SHARES, Turn
from against_itself.placements import Placement, placements
from against_peers.process import Failure, Process, install_peers
from common import arguments
from common.markdown import print_table
from common.workloads import DEFAULT_NAMES, Workload, workload_named

BENCHMARKS = ("steps", "sharded", "from_raw")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = arguments.make_parser(__doc__, rounds=5)
    add = parser.add_argument
    add("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="default: all")
    add("--workloads", nargs="+", choices=DEFAULT_NAMES, default=DEFAULT_NAMES, help="default: all")
    add("--peers", metavar="PYTHON", help="a Python with TorchRec (default: made in build/peers)")
    add("--alone", action="store_true", help="leave TorchRec out")
    args = arguments.parse(parser, argv)
    if args.alone and args.peers:
        parser.error("--peers has no effect with --alone")
    return args


def peer_turns(
    python: str, workload: Workload, new_share: float, cleanup: ExitStack
) -> dict[str, Turn]:
    """Starts TorchRec's process, and returns its turns with and without admission."""
    process = Process(python, "managed_worker.py", "cpu", len(os.sched_getaffinity(0)), True)
    cleanup.callback(process.close)
    process.ask(workload=asdict(workload), new_share=new_share)
    return {
        # An admission sorts its whole table, so two steps are enough for a turn.
        "TorchRec": lambda _: process.ask(calls=2, admits=True)["seconds"],
        "TorchRec, only remapping": lambda n: process.ask(calls=n, admits=False)["seconds"],
    }


def benchmark_steps(
    workloads: list[Workload], placement: Placement, rounds: int, peers: str | None
) -> None:
    """Prints a dynamic step against a fixed one, and any of TorchRec's against the dynamic one."""
    rows = []
    for workload in workloads:
        fixed = dynamic_tables.fixed_turn(workload, placement)
        trainer = dynamic_tables.filled_trainer(workload, placement)
        for title, new_share in NEW_SHARES.items():
            with ExitStack() as cleanup:
                others = peer_turns(peers, workload, new_share, cleanup) if peers else {}
                dynamic = dynamic_tables.dynamic_turn(trainer, workload, new_share)
                turns = {"fixed": fixed, "dynamic": dynamic, **others}
                ms = dynamic_tables.milliseconds(turns, rounds)
            row = [workload.name, title, f"{dynamic_tables.share_evicting(trainer):.0%}"]
            row += [
                f"{ms['fixed']:.1f}",
                f"{ms['dynamic']:.1f} ({ms['dynamic'] / ms['fixed']:.2f}x)",
            ]
            rows.append(row + [f"{ms[n]:,.0f} ({ms[n] / ms['dynamic']:.1f}x)" for n in others])
        del fixed, trainer, dynamic, turns  # Frees the tables before the next are made.
    print_table(
        [f"Step on {placement.title}, ms", "Ids", "Evicting", "Fixed", "Dynamic", *others], rows
    )


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    workloads = [workload_named(name, args.scale) for name in args.workloads]
    if "steps" in args.only:
        peers = None if args.alone else args.peers or install_peers()
        try:
            benchmark_steps(workloads, Placement("one device"), args.rounds, peers)
        except Failure as failure:
            sys.exit(f"error: TorchRec: {failure}")
    if "sharded" in args.only:
        for placement in placements()[1:]:
            benchmark_steps(workloads, placement, args.rounds, peers=None)
    if "from_raw" in args.only:
        dynamic_tables.benchmark_from_raw(args.scale, args.rounds)


if __name__ == "__main__":
    main()
