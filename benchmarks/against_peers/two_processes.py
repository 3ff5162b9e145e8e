"""Checks and times sharded steps, each library on two processes with one core each."""

import socket
import statistics
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from against_peers import worker
from against_peers.baseline import Rank
from against_peers.placed import FORMS
from against_peers.process import Message, Process, progress
from common import reference
from common.markdown import print_table
from common.workloads import Inputs, Workload, make_inputs

PLACEMENTS = ("table-wise", "rows", "columns")
BASELINES = {
    "dict": "against_peers.jtbe_ranks:JtbeDict",
    "Batch": "against_peers.jtbe_ranks:JtbeBatch",
    "limit": "against_peers.jtbe_ranks:Limit",
    "swap": "against_peers.jtbe_ranks:Swap",
    "all-to-all": "against_peers.jtbe_ranks:AllToAll",
    "TorchRec": "against_peers.torchrec_baseline:TorchRec",
}


def _free_address() -> str:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


def _ask_both(processes: list[Process], requests: list[Message]) -> Message:
    """Returns the first process's reply. If either fails, the other would wait, and so is ended."""
    with ThreadPoolExecutor(2) as pool:
        pairs = zip(processes, requests, strict=True)
        replies = [pool.submit(process.ask, **request) for process, request in pairs]
        for reply in as_completed(replies):
            if failure := reply.exception():
                for process in processes:
                    process.kill()
                raise failure
    return replies[0].result()


def _require_right(
    name: str, placement: str, workload: Workload, inputs: Inputs, folder: Path
) -> None:
    # TorchRec gives each column shard row statistics of its own, and is held to that.
    column_shards = 2 if (name, placement) == ("TorchRec", "columns") else 1
    expected = reference.expected_results(workload, inputs, column_shards)
    if problem := reference.disagreement(
        workload, worker.load(reference.Results, folder), expected
    ):
        sys.exit(f"error: {name} is wrong on {workload.name}, {placement}: {problem}")


def _start(cleanup: ExitStack, name: str, python: str) -> list[Process]:
    """Returns a baseline's two processes, each on a core of its own."""
    is_peer = name == "TorchRec"
    return [
        cleanup.enter_context(closing(Process(python, "rank_worker.py", "cpu", 1, is_peer, core)))
        for core in range(2)
    ]


def time_steps(
    workload: Workload, inputs: Inputs, placement: str, pythons: Mapping[str, str], rounds: int
) -> dict[str, float]:
    """Returns each baseline's median milliseconds a step, given the Python that runs each."""
    progress(f"{workload.name}, {placement}")
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="jtbe-benchmark-")))
        worker.save(inputs, folder)
        pairs = {}
        for name, python in pythons.items():
            pairs[name], address = _start(cleanup, name, python), _free_address()
            job = {"baseline": BASELINES[name], "workload": asdict(workload), "folder": str(folder)}
            jobs = [job | {"rank": Rank(index, address, placement)} for index in range(2)]
            if _ask_both(pairs[name], jobs)["has_results"]:
                _require_right(name, placement, workload, inputs, folder)

        seconds: dict[str, list[float]] = {name: [] for name in pairs}
        for _ in range(rounds):
            for name, pair in pairs.items():
                seconds[name] += _ask_both(pair, [{}, {}])["seconds"]
    return {name: 1e3 * statistics.median(each) for name, each in seconds.items()}


def benchmark_steps(workloads: list[Workload], peers_python: str | None, rounds: int) -> None:
    """Prints each step's milliseconds. For jtbe's, it adds how many times as fast as TorchRec's.

    TorchRec is left out if there is no `peers_python`.
    """
    pythons, rows = dict.fromkeys([*FORMS, "limit"], sys.executable), []
    if peers_python:
        pythons["TorchRec"] = peers_python
    for workload in workloads:
        inputs = make_inputs(workload)
        for placement in PLACEMENTS:
            ms = time_steps(workload, inputs, placement, pythons, rounds)
            cells = {name: f"{each:.1f}" for name, each in ms.items()}
            for form in FORMS if peers_python else ():
                cells[form] += f" ({ms['TorchRec'] / ms[form]:.2f}x)"
            rows.append([workload.name, placement, *cells.values()])
    print_table(["Step, ms", "Placement", *pythons], rows)
