"""Races jtbe against FBGEMM, plain PyTorch and plain JAX, and prints a Markdown table. Linux only.

A lookup is sum-pooled, over float32 tables. A step is a lookup and then a row-wise Adagrad update
from a given cotangent. (The h100 workload is unpooled, and steps with SGD and with Adam.)

Each contestant has its own process. Its outputs and updated rows must match NumPy's before it is
timed. The contestants then take turns, so that a noisy spell falls on all of them. The exit status
is 1 if any of them failed or was wrong. "limit" only moves the same rows, and computes nothing.
"""

import argparse
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import chart
import worker
import workloads
from report import Entry, Machine, Race, markdown
from workloads import BATCHES, WORKLOADS, Results, Workload

HERE = Path(__file__).resolve().parent
CONTESTANTS = {
    "jtbe": "jax_contestants:Jtbe",
    "fbgemm": "torch_contestants:Fbgemm",
    "torch": "torch_contestants:PlainTorch",
    "jax": "jax_contestants:PlainJax",
    "limit": "limit:Limit",
}
PEERS = {"fbgemm", "torch"}  # These run in the peers' Python.


class Failure(Exception):
    """A process could not start, or ended without replying."""


class Process:
    """A script of this folder, confined to some cores, that answers requests in JSON."""

    def __init__(self, python: str, script: str, device: str, cores: int, peer: bool) -> None:
        env = os.environ | {
            "OMP_NUM_THREADS": str(cores),
            "JAX_PLATFORMS": "cuda,cpu" if device == "cuda" else "cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The contestants share one GPU.
        }
        if peer:
            env["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for PyTorch's tensors.
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # The child inherits its cores from the start: libraries size their pools as they load.
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(allowed)[:cores])
        try:
            self.process = subprocess.Popen(
                [python, HERE / script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                text=True,
                env=env,
            )
        except OSError as error:
            self.log.close()
            raise Failure(f"cannot run {python}: {error.strerror}") from None
        finally:
            os.sched_setaffinity(0, allowed)

    def ask(self, **request: Any) -> dict[str, Any]:
        with suppress(BrokenPipeError):  # The log says why.
            print(json.dumps(request), file=self.process.stdin, flush=True)
        if reply := self.process.stdout.readline():
            return json.loads(reply)
        status = self.process.wait()
        self.log.seek(0)
        log = self.log.read().strip()
        progress(log)
        if status < 0 or not log:
            raise Failure(f"ended with status {status}" + "; out of memory?" * (status == -9))
        errors = [line for line in log.splitlines() if "Error" in line.partition(":")[0]]
        raise Failure((errors or log.splitlines())[-1])

    def close(self) -> None:
        self.process.kill()
        with suppress(BrokenPipeError), self.log, self.process:
            pass


class Runner:
    """Takes one contestant through one race, recording whatever becomes of it in `entry`."""

    def __init__(
        self, name: str, args: argparse.Namespace, cores: int, job: dict[str, Any]
    ) -> None:
        self.name, self.args, self.cores, self.job = name, args, cores, job
        self.entry = Entry()
        self.process: Process | None = None

    def start(self, expected: Results, first_batch: int = 0) -> None:
        peer = self.name in PEERS
        python = self.args.peers if peer else sys.executable
        try:
            self.process = Process(python, "worker.py", self.args.device, self.cores, peer)
            contestant = CONTESTANTS[self.name]
            reply = self.process.ask(contestant=contestant, first_batch=first_batch, **self.job)
        except Failure as failure:
            return self.retire("failed", str(failure))
        if "unsupported" in reply:
            return self.retire("n/a", reply["unsupported"])
        self.entry.version = reply["version"]
        if not reply["checked"]:
            return
        actual = worker.load(Results, Path(self.job["folder"]))
        if problem := workloads.disagreement(Workload(**self.job["workload"]), actual, expected):
            self.retire("wrong", problem)

    def take_turn(self, least_calls: int) -> None:
        if self.process is None:
            return
        try:
            for operation, samples in self.process.ask(least_calls=least_calls).items():
                self.entry.seconds[operation] += samples
        except Failure as failure:
            self.retire("failed", str(failure))

    def retire(self, status: str, reason: str) -> None:
        self.entry.status, self.entry.reason = status, reason
        self.stop()

    def stop(self) -> None:
        if self.process:
            self.process.close()
            self.process = None


def race(
    workload: Workload, folder: Path, expected: Results, machine: Machine, args: argparse.Namespace
) -> dict[str, Entry]:
    job = {"workload": asdict(workload), "folder": str(folder), "device": args.device}
    runners = [Runner(name, args, machine.cores, job) for name in args.contestants]
    # Twice the tables leaves room for temporaries. If the contestants do not fit side by side,
    # each starts afresh for every turn, which is slower but keeps the turns.
    fit_together = 2 * table_bytes(workload) * len(runners) <= machine.memory
    least_calls = math.ceil(BATCHES / args.rounds)
    with ExitStack() as cleanup:
        for runner in runners:
            cleanup.callback(runner.stop)
            if fit_together:
                runner.start(expected)
        for index in range(args.rounds):
            first = index % len(runners)
            for runner in runners[first:] + runners[:first]:
                if not fit_together and runner.entry.status == "ok":
                    runner.start(expected, first_batch=index * least_calls)
                runner.take_turn(least_calls)
                if not fit_together:
                    runner.stop()
    return {runner.name: runner.entry for runner in runners}


def run_workload(workload: Workload, machines: list[Machine], args: argparse.Namespace) -> None:
    label = workload.name if workload.pooled else f"{workload.name} {workload.optimizer}"
    inputs = workloads.make_inputs(workload)
    expected = workloads.expected_results(workload, inputs)
    traffic = workloads.least_traffic(workload, inputs)
    with tempfile.TemporaryDirectory(prefix="jtbe-benchmark-") as folder:
        worker.save(inputs, Path(folder))
        for machine in machines:
            progress(f"{label}, cores: {machine.cores}")
            entries = race(workload, Path(folder), expected, machine, args)
            machine.races.append(Race(label, traffic, entries))


def table_bytes(workload: Workload) -> int:
    return sum(workload.rows) * workload.row_bytes


def probe(device: str, cores: int) -> Machine:
    process = Process(sys.executable, "device.py", device, cores, peer=False)
    try:
        return Machine(cores, **process.ask(device=device))
    except Failure as failure:
        sys.exit(f"error: JAX cannot use the {device} device: {failure}")
    finally:
        process.close()


def install_peers(folder: Path) -> str:
    """Returns the Python of an environment that holds peers.txt, making it if need be."""
    python, wanted, installed = folder / "bin/python", HERE / "peers.txt", folder / "peers.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        progress(f"Installing the peers into {folder}")
        try:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True, stdout=sys.stderr)
            pip = [python, "-m", "pip", "install", "--quiet", "-r", wanted]
            subprocess.run(pip, check=True, stdout=sys.stderr)
        except subprocess.CalledProcessError:
            sys.exit(
                f"error: could not install {wanted}. Pass --peers with a Python that has those "
                "packages, or race without them: --contestants jtbe jax"
            )
        installed.write_text(wanted.read_text())
    return str(python)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    names = list(dict.fromkeys(workload.name for workload in WORKLOADS))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    add(
        "--peers",
        metavar="PYTHON",
        help="a Python with torch and FBGEMM (default: made in build/peers; for cuda, this one)",
    )
    add("--workloads", nargs="+", choices=names, help="default: the first five; for cuda, six")
    add("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS, help="default: all")
    add("--cores", nargs="+", type=int, metavar="N", help="default: 2 and 1; for cuda, all")
    add("--rounds", type=int, default=4, metavar="N", help="turns per contestant (default: 4)")
    add("--scale", type=float, default=1.0, metavar="F", help="multiplies rows and batch sizes")
    add("--json", type=Path, metavar="FILE", help="also write every sample there")
    add("--chart", type=Path, metavar="FILE", help="also draw the first table's steps there")
    args = parser.parse_args(argv)

    if sys.platform != "linux":
        parser.error("the benchmark needs Linux, to confine each contestant to its cores")
    on_gpu, available = args.device == "cuda", len(os.sched_getaffinity(0))
    args.workloads = args.workloads or [*workloads.DEFAULT_NAMES, *["h100"] * on_gpu]
    args.contestants = list(dict.fromkeys(args.contestants))
    args.cores = list(
        dict.fromkeys(args.cores or ([available] if on_gpu else [min(2, available), 1]))
    )
    if not all(1 <= cores <= available for cores in args.cores):
        parser.error(f"--cores must be from 1 to {available}, the number available")
    if args.rounds < 1 or not 0 < args.scale < math.inf:
        parser.error("--rounds and --scale must be positive")
    for path in filter(None, [args.json, args.chart]):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write {path}. Name a file in a folder that exists")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    if args.peers and PEERS.isdisjoint(args.contestants):
        parser.error("--peers has no effect unless fbgemm or torch is among the contestants")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_args(argv)
    chosen = [w.scaled(args.scale) for w in WORKLOADS if w.name in args.workloads]
    machines = [probe(args.device, cores) for cores in args.cores]
    largest = max(chosen, key=table_bytes)
    if table_bytes(largest) > 0.8 * machines[0].memory:
        sys.exit(
            f"error: the tables of {largest.name} take {table_bytes(largest) / 1e9:.1f} GB, and "
            f"the device has {machines[0].memory / 1e9:.1f} GB in all. Shrink them with --scale."
        )
    if not args.peers and PEERS.intersection(args.contestants):
        on_gpu = args.device == "cuda"  # peers.txt names FBGEMM's CPU build.
        args.peers = sys.executable if on_gpu else install_peers(HERE.parent / "build/peers")

    for workload in chosen:
        run_workload(workload, machines, args)

    print(markdown(machines, args.rounds, args.scale))
    if args.json:
        settings = {"device": args.device, "rounds": args.rounds, "scale": args.scale}
        args.json.write_text(json.dumps(settings | {"machines": list(map(asdict, machines))}))
    if args.chart:
        chart.draw(machines[0], args.chart)
    statuses = {e.status for m in machines for r in m.races for e in r.entries.values()}
    return 0 if statuses <= {"ok", "n/a"} else 1


if __name__ == "__main__":
    sys.exit(main())
