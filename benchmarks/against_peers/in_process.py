"""Times jtbe's kernels one by one, and then jtbe against torch and plain JAX, in this process.

On a GPU that is much quicker than a process for each, which the GPU check has no time for.
"""

import functools
import importlib.util
import pkgutil
import statistics
import traceback

from against_peers.baseline import BASELINES, OPERATIONS, Baseline, run_check
from against_peers.device import copy_bandwidth
from against_peers.jax_baselines import Jtbe
from common import reference, workloads
from common.kernel_times import KernelTime, kernel_times
from common.markdown import microseconds, print_table
from common.timing import measure, rotating
from common.workloads import BATCHES, Workload

ROUNDS = 2


class Shape:
    """One workload's inputs, and jtbe's tables for it."""

    def __init__(self, workload: Workload, backend: str) -> None:
        self.workload = workload
        self.inputs = workloads.make_inputs(workload)
        self.device = "cuda" if backend == "cuda" else "cpu"
        self.jtbe = Jtbe(workload, self.inputs, backend)

    @functools.cached_property
    def expected(self) -> reference.Results:
        return reference.expected_results(self.workload, self.inputs)

    def check(self, baseline: Baseline) -> None:
        """Raises an `AssertionError` unless a baseline gives NumPy's results."""
        actual = run_check(baseline, self.workload, self.inputs)
        if problem := reference.disagreement(self.workload, actual, self.expected):
            raise AssertionError(f"{baseline.version} is wrong on {self.workload.name}: {problem}")

    def step_kernels(self) -> dict[str, KernelTime]:
        """Returns the time of each kernel in jtbe's step."""
        calls = BATCHES if self.device == "cuda" else 1
        return kernel_times(rotating(self.jtbe.step), self.jtbe.wait, self.device, calls)

    def seconds(self, baseline: Baseline, operation: str) -> list[float]:
        """Returns one turn's samples of a baseline's "lookup" or "step"."""
        call = rotating(getattr(baseline, operation))
        return measure(call, baseline.wait, self.device, least_calls=2)


def _print_kernels(shape: Shape, bandwidth: float) -> None:
    """Prints the time of each kernel of a step, and the share of `bandwidth` that it reaches."""
    traffic = workloads.least_traffic(shape.workload, shape.inputs)
    num_ids = shape.inputs.ids[0].size
    # An entry is a key and an index of 4 bytes and a source of 16. The rows that edges finishes are
    # counted with those of chunks.
    least_bytes_per_launch = {
        "prepare": 4 * shape.workload.offsets.size,
        "lookup": traffic["lookup"],
        "jtbe_lookup": traffic["lookup"],
        "expand": (4 + 24) * num_ids,
        "sort, histogram": 4 * num_ids,
        "sort, onesweep": 2 * 8 * num_ids,
        "chunks": traffic["step"] - traffic["lookup"],
        "jtbe_update": traffic["step"] - traffic["lookup"],
    }

    def row(name: str, time: KernelTime, least_bytes: float | None) -> list[str]:
        share = "-" if least_bytes is None else f"{least_bytes / time.seconds / bandwidth:.0%}"
        return [name, f"{time.launches:g}", microseconds(time.seconds), share]

    times = shape.step_kernels()
    rows = []
    for name, time in times.items():
        per_launch = least_bytes_per_launch.get(name)
        rows.append(row(name, time, None if per_launch is None else per_launch * time.launches))
    whole = KernelTime(
        launches=sum(time.launches for time in times.values()),
        seconds=sum(time.seconds for time in times.values()),
    )
    rows.append(row("all", whole, traffic["step"]))
    print_table([f"A step on {shape.workload.name}", "Launches", "µs", "Share of copy"], rows)


def _checked_baselines(shape: Shape, peers: list[str]) -> dict[str, Baseline]:
    """Returns jtbe, and those of the peers that run and give the right results."""
    baselines: dict[str, Baseline] = {"jtbe": shape.jtbe}
    for name in peers:
        try:
            peer = pkgutil.resolve_name(BASELINES[name])(shape.workload, shape.inputs, shape.device)
            shape.check(peer)
            baselines[name] = peer
        except Exception:  # The others' figures are still wanted.
            traceback.print_exc()
    return baselines


def _print_comparison(shape: Shape, peers: list[str]) -> bool:
    """Times jtbe against the peers. Returns whether all of them ran and were right."""
    baselines = _checked_baselines(shape, peers)
    samples = {(name, operation): [] for name in baselines for operation in OPERATIONS}
    for _ in range(ROUNDS):
        for name, operation in samples:
            samples[name, operation] += shape.seconds(baselines[name], operation)
    medians = {key: statistics.median(seconds) for key, seconds in samples.items()}

    def cell(name: str, operation: str) -> str:
        if name not in baselines:
            return "FAILED"
        seconds = medians[name, operation]
        return f"{microseconds(seconds)} ({seconds / medians['jtbe', operation]:.2f}x)"

    rows = [[name, cell(name, "lookup"), cell(name, "step")] for name in ["jtbe", *peers]]
    if shape.device == "cuda":
        # By default XLA makes no graph of so few calls, as it would in a whole model's step.
        shape.jtbe.compile_step(xla_gpu_graph_min_graph_size=1)
        shape.jtbe.wait(shape.jtbe.step(0))
        in_graph = statistics.median(shape.seconds(shape.jtbe, "step"))
        rows.append(["jtbe, in a CUDA graph", "-", microseconds(in_graph)])
    print_table([shape.workload.name, "Lookup, µs", "Step, µs"], rows)
    return len(baselines) == 1 + len(peers)


def measure_shapes(chosen: list[Workload], backend: str) -> bool:
    """Prints the tables of each workload. Returns whether all the peers ran and were right."""
    bandwidth = copy_bandwidth("cuda" if backend == "cuda" else "cpu")
    print(f"A copy moves {bandwidth / 1e9:,.0f} GB/s, read plus written.\n", flush=True)
    # All of jtbe's own figures come first, in case a peer fails or takes too long.
    shapes = []
    for workload in chosen:
        shape = Shape(workload, backend)
        shape.check(shape.jtbe)
        _print_kernels(shape, bandwidth)
        shapes.append(shape)
    peers = ["torch", "jax"]
    if not importlib.util.find_spec("torch"):
        print("Skipped: torch is not installed, so it is not timed.\n")
        peers.remove("torch")
    all_right = True
    while shapes:  # Each is dropped after its comparison, to make room for the next one's peers.
        all_right &= _print_comparison(shapes.pop(0), peers)
    return all_right
