"""Times the CUDA kernels on four shapes, and prints Markdown tables as it goes.

It checks jtbe against NumPy on each shape, and gives each kernel's time and its share of the copy
bandwidth. Then jtbe races torch and plain JAX in this process. The exit status is 1 if any of them
failed or was wrong. With --sweep, it tries other values of each launch parameter instead.
"""

import argparse
import dataclasses
import functools
import importlib.util
import math
import os
import statistics
import sys
import traceback
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import jax
import jax.numpy as jnp
import workloads
from contestant import Contestant
from device import copy_bandwidth
from jax_contestants import Jtbe
from kernel_times import KernelTime, kernel_times
from run import CONTESTANTS
from variants import print_table
from worker import measure, rotating, run_check
from workloads import BATCHES, WORKLOADS, Workload

from jtbe._src.kernels import backend_registry

SHAPES = ("h100", "dlrm8k", "many", "one_bag")
# The values to try beside each default in ffi/cuda/tuning.h.
SWEEP = {
    "max_blocks": (1024, 2048, 65536),
    "edge_blocks": (768, 8192),
    "merged_offsets": (0, 1 << 17),
    "short_bag": (1, 5),
    "slice_ids": (32, 64, 256, 512),
    "fan_in": (8, 64),
    "max_chunk": (8, 16),
    "min_chunk": (4, 32),
    "busy_threads": (1 << 15, 1 << 18),
    "stretch": (16, 256),
    "lookahead": (0, 1, 4, 8),
}
ROUNDS = 2


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}"


class Shape:
    """One workload's inputs, and jtbe's tables for it."""

    def __init__(self, workload: Workload, backend: str) -> None:
        self.workload, self.inputs = workload, workloads.make_inputs(workload)
        self.device = "cuda" if backend == "cuda" else "cpu"
        self.jtbe = Jtbe(workload, self.inputs, backend)

    @functools.cached_property
    def expected(self) -> workloads.Results:
        return workloads.expected_results(self.workload, self.inputs)

    def check(self, contestant: Contestant) -> None:
        actual = run_check(contestant, self.workload, self.inputs)
        if problem := workloads.disagreement(self.workload, actual, self.expected):
            raise AssertionError(
                f"{contestant.version} is wrong on {self.workload.name}: {problem}"
            )

    def step_kernels(self) -> dict[str, KernelTime]:
        calls = BATCHES if self.device == "cuda" else 1
        return kernel_times(rotating(self.jtbe.step), self.jtbe.wait, self.device, calls)

    def seconds(self, contestant: Contestant, operation: str) -> list[float]:
        return measure(rotating(getattr(contestant, operation)), contestant.wait, self.device, 2)


def print_kernels(shape: Shape, bandwidth: float) -> None:
    times = shape.step_kernels()
    traffic = workloads.least_traffic(shape.workload, shape.inputs)
    ids, offsets = shape.inputs.ids[0].size, shape.workload.offsets.size
    # The least bytes of one launch. An entry is a key and an index of 4 bytes and a source of 16.
    # The rows that edges finishes are counted with those of chunks.
    least = {
        "prepare": 4 * offsets,
        "lookup": traffic["lookup"],
        "jtbe_lookup": traffic["lookup"],
        "expand": (4 + 24) * ids,
        "sort, histogram": 4 * ids,
        "sort, onesweep": 2 * 8 * ids,
        "chunks": traffic["step"] - traffic["lookup"],
        "jtbe_update": traffic["step"] - traffic["lookup"],
    }

    def row(name: str, time: KernelTime, least_bytes: float | None) -> list[str]:
        share = "-" if least_bytes is None else f"{least_bytes / time.seconds / bandwidth:.0%}"
        return [name, f"{time.launches:g}", microseconds(time.seconds), share]

    rows = [
        row(name, time, least[name] * time.launches if name in least else None)
        for name, time in times.items()
    ]
    whole = KernelTime(*map(sum, zip(*times.values(), strict=True)))
    header = [f"A step on {shape.workload.name}", "Launches", "µs", "Share of copy"]
    print_table(header, [*rows, row("all", whole, traffic["step"])])


def print_race(shape: Shape, peers: list[str]) -> bool:
    """Returns whether all the peers ran and were right."""
    contestants: dict[str, Contestant] = {"jtbe": shape.jtbe}
    for name in peers:
        try:
            peer = resolve_name(CONTESTANTS[name])(shape.workload, shape.inputs, shape.device)
            shape.check(peer)
            contestants[name] = peer
        except Exception:  # The others' figures are still wanted.
            traceback.print_exc()
    operations = "lookup", "step"
    samples = {(name, operation): [] for name in contestants for operation in operations}
    for _ in range(ROUNDS):
        for (name, operation), own in samples.items():
            own += shape.seconds(contestants[name], operation)
    medians = {key: statistics.median(own) for key, own in samples.items()}

    def cell(name: str, operation: str) -> str:
        if name not in contestants:
            return "FAILED"
        seconds = medians[name, operation]
        return f"{microseconds(seconds)} ({seconds / medians['jtbe', operation]:.2f}x)"

    rows = [
        [name, *(cell(name, operation) for operation in operations)] for name in ["jtbe", *peers]
    ]
    if shape.device == "cuda":
        # By default XLA makes no graph of so few calls, as it would in a whole model's step.
        shape.jtbe.compile_step(xla_gpu_graph_min_graph_size=1)
        shape.jtbe.wait(shape.jtbe.step(0))
        in_graph = statistics.median(shape.seconds(shape.jtbe, "step"))
        rows.append(["jtbe, in a CUDA graph", "-", microseconds(in_graph)])
    print_table([shape.workload.name, "Lookup, µs", "Step, µs"], rows)
    return len(contestants) == 1 + len(peers)


def measure_shapes(chosen: list[Workload], backend: str) -> bool:
    """All of jtbe's own figures come first, in case a peer fails or takes too long."""
    bandwidth = copy_bandwidth("cuda" if backend == "cuda" else "cpu")
    print(f"A copy moves {bandwidth / 1e9:,.0f} GB/s, read plus written.\n", flush=True)
    shapes = []
    for workload in chosen:
        shapes.append(shape := Shape(workload, backend))
        shape.check(shape.jtbe)
        print_kernels(shape, bandwidth)
    peers = ["torch", "jax"]
    if not importlib.util.find_spec("torch"):
        print("Skipped: torch is not installed, so it does not race.\n")
        peers.remove("torch")
    all_right = True
    while shapes:  # Each is dropped after its race, to make room for the next one's peers.
        all_right &= print_race(shapes.pop(0), peers)
    return all_right


class Replay:
    """Takes one step from the same rows again and again, and compares the results on the device.

    Its own programs are compiled ahead, so they outlast a change of launch parameters.
    """

    def __init__(self, shape: Shape) -> None:
        def reset(tables: Any, rows: jax.Array, values: jax.Array) -> Any:
            ((key, arrays),) = tables.stacks.items()
            fresh = {name: jnp.zeros_like(array) for name, array in arrays.items()}
            fresh["weight"] = arrays["weight"].at[rows].set(values)
            return dataclasses.replace(tables, stacks={key: fresh})

        def gap(actual: Any, expected: Any) -> jax.Array:
            return jnp.stack(
                [jnp.abs(a - b).max() for a, b in zip(actual, expected, strict=True)]
            ).max()

        self._jtbe = shape.jtbe
        rows = shape.jtbe.stacked(workloads.distinct_rows(shape.workload, shape.inputs.ids[0]))
        self._start = jnp.asarray(rows), jnp.asarray(shape.inputs.weights)
        self._reset = (
            jax.jit(reset, donate_argnums=0).lower(self._jtbe.tables, *self._start).compile()
        )
        self._read = (
            jax.jit(lambda weight, rows: weight[rows])
            .lower(self._jtbe.weight, self._start[0])
            .compile()
        )
        self._first = self._step()
        self._gap = jax.jit(gap).lower(self._first, self._first).compile()

    def _step(self) -> tuple[jax.Array, jax.Array]:
        self._jtbe.tables = self._reset(self._jtbe.tables, *self._start)
        output = self._jtbe.step(0)
        return output, self._read(self._jtbe.weight, self._start[0])

    def agrees(self) -> bool:
        """Whether the output and the rows are the first step's, to within float32 rounding."""
        return float(self._gap(self._step(), self._first)) <= 1e-5


def sweep(chosen: list[Workload], backend: str) -> None:
    """Changes one launch parameter at a time, and prints the time of a step's kernels."""
    # Only a batch that is too small to fill the GPU shows what the chunk's size does.
    many = next(workload for workload in chosen if workload.name == "many")
    small = dataclasses.replace(many, name="many, small batch", batch=max(1, many.batch // 16))
    shapes = [Shape(workload, backend) for workload in [*chosen, small]]
    replays = {shape: Replay(shape) for shape in shapes}
    _, kernels = backend_registry.BACKENDS[backend]

    def timed(**parameters: int) -> list[float]:
        with kernels.tuned(**parameters):
            for shape, replay in replays.items():
                if not replay.agrees():
                    raise AssertionError(f"{parameters} changes the step on {shape.workload.name}")
            return [sum(time.seconds for time in shape.step_kernels().values()) for shape in shapes]

    for name, default in kernels.tuning().items():
        # The default is timed anew for each, since clocks drift.
        base = timed()
        rows = [[f"{default:,} (default)", *(f"{microseconds(seconds)} µs" for seconds in base)]]
        for value in SWEEP[name]:
            pairs = zip(timed(**{name: value}), base, strict=True)
            rows.append([f"{value:,}", *(f"{own / usual:.2f}x" for own, usual in pairs)])
        print_table([name, *(shape.workload.name for shape in shapes)], rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--sweep", action="store_true", help="try other launch parameters")
    add("--emulated", action="store_true", help="use the tests' emulator, whose times mean nothing")
    add("--scale", type=float, default=1.0, metavar="F", help="multiplies rows and batch sizes")
    args = parser.parse_args()
    if not 0 < args.scale < math.inf:
        parser.error("--scale must be positive")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.

    backend = "emulated" if args.emulated else "cuda"
    if args.emulated:
        sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
        emulator = importlib.import_module("emulator").load()
        for name, value in emulator.gpu_tuning.items():
            emulator.tune(name, value)
        print("**On the emulator. These times say nothing about a GPU.**\n")
    elif jax.default_backend() != "gpu":
        parser.error("JAX finds no NVIDIA GPU. Without one, pass --emulated --scale=0.0005")
    scaled = f" Rows and batches are scaled by {args.scale:g}." if args.scale != 1 else ""
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}.{scaled}\n", flush=True)

    # h100 comes with SGD first.
    chosen = [next(w for w in WORKLOADS if w.name == name).scaled(args.scale) for name in SHAPES]
    if args.sweep:
        sweep(chosen, backend)
        return 0
    return 0 if measure_shapes(chosen, backend) else 1


if __name__ == "__main__":
    sys.exit(main())
