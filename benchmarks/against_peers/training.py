"""Checks and times each baseline's lookup and training step, each in a process of its own."""

import math
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from against_peers import worker
from against_peers.baseline import BASELINES, PEERS
from against_peers.process import Failure, Process, progress
from against_peers.report import Comparison, Entry, Machine
from common import reference, workloads
from common.workloads import BATCHES, Workload


@dataclass(frozen=True)
class Settings:
    """The choices that hold for every workload of a run.

    Attributes:
      baselines: keys of `BASELINES`.
      device: "cpu" or "cuda".
      peers_python: the Python that has torch and FBGEMM, if either is among the baselines.
      rounds: how many turns each baseline gets.
    """

    baselines: list[str]
    device: str
    peers_python: str | None
    rounds: int


@dataclass(frozen=True)
class _Job:
    """A workload, the folder that holds its inputs, and the results that it must give."""

    workload: Workload
    folder: Path
    expected: reference.Results


class _Runner:
    """Takes one baseline through one job, and records whatever becomes of it in `entry`."""

    def __init__(self, name: str, job: _Job, cores: int, settings: Settings) -> None:
        self.name = name
        self.entry = Entry()
        self._job = job
        self._cores = cores
        self._settings = settings
        self._process: Process | None = None

    def start(self, first_batch: int = 0) -> None:
        """Starts the baseline's process and checks its results."""
        job, device = self._job, self._settings.device
        is_peer = self.name in PEERS
        python = self._settings.peers_python if is_peer else sys.executable
        try:
            self._process = Process(python, "worker.py", device, self._cores, is_peer)
            reply = self._process.ask(
                baseline=BASELINES[self.name],
                workload=asdict(job.workload),
                folder=str(job.folder),
                device=device,
                first_batch=first_batch,
            )
        except Failure as failure:
            self._retire("failed", str(failure))
            return
        if "unsupported" in reply:
            self._retire("n/a", reply["unsupported"])
            return
        self.entry.version = reply["version"]
        if reply["has_results"]:
            actual = worker.load(reference.Results, job.folder)
            if problem := reference.disagreement(job.workload, actual, job.expected):
                self._retire("wrong", problem)

    def take_turn(self, least_calls: int) -> None:
        """Adds one turn's samples to the entry, unless the baseline has retired."""
        if self._process is None:
            return
        try:
            for operation, samples in self._process.ask(least_calls=least_calls).items():
                self.entry.seconds[operation] += samples
        except Failure as failure:
            self._retire("failed", str(failure))

    def _retire(self, status: str, reason: str) -> None:
        self.entry.status = status
        self.entry.reason = reason
        self.stop()

    def stop(self) -> None:
        """Ends the baseline's process, which frees its tables."""
        if self._process:
            self._process.close()
            self._process = None


def _take_turns(job: _Job, machine: Machine, settings: Settings) -> dict[str, Entry]:
    """Times the baselines in turns, so that a noisy spell falls on all of them."""
    runners = [_Runner(name, job, machine.cores, settings) for name in settings.baselines]
    # Twice the tables leaves room for temporaries. If the baselines do not fit side by side, each
    # starts afresh for every turn, which is slower but keeps the turns.
    fit_together = 2 * job.workload.table_bytes * len(runners) <= machine.memory
    least_calls = math.ceil(BATCHES / settings.rounds)
    with ExitStack() as cleanup:
        for runner in runners:
            cleanup.callback(runner.stop)
            if fit_together:
                runner.start()
        for round_index in range(settings.rounds):
            first = round_index % len(runners)
            for runner in runners[first:] + runners[:first]:
                if not fit_together and runner.entry.status == "ok":
                    runner.start(first_batch=round_index * least_calls)
                runner.take_turn(least_calls)
                if not fit_together:
                    runner.stop()
    return {runner.name: runner.entry for runner in runners}


def run_workload(workload: Workload, machines: list[Machine], settings: Settings) -> None:
    """Compares the baselines on a workload, and adds the comparison to each machine."""
    label = workload.name if workload.pooled else f"{workload.name} {workload.optimizer}"
    inputs = workloads.make_inputs(workload)
    traffic = workloads.least_traffic(workload, inputs)
    with tempfile.TemporaryDirectory(prefix="jtbe-benchmark-") as folder:
        job = _Job(workload, Path(folder), reference.expected_results(workload, inputs))
        worker.save(inputs, job.folder)
        for machine in machines:
            progress(f"{label}, cores: {machine.cores}")
            entries = _take_turns(job, machine, settings)
            machine.comparisons.append(Comparison(label, traffic, entries))


def probe(device: str, cores: int) -> Machine:
    """Describes the device as a process that is confined to some cores sees it."""
    process = Process(sys.executable, "device.py", device, cores, is_peer=False)
    try:
        return Machine(cores, **process.ask(device=device))
    except Failure as failure:
        sys.exit(f"error: JAX cannot use the {device} device: {failure}")
    finally:
        process.close()
