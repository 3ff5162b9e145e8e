"""Times the CUDA kernels with other values of each launch parameter."""

import dataclasses

import jax
import jax.numpy as jnp

import jtbe
from against_peers.in_process import Shape
from common import workloads
from common.markdown import microseconds, print_table
from common.workloads import Workload
from jtbe._src.kernels import backend_registry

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

# A step's output, and the rows that it updated.
StepResults = tuple[jax.Array, jax.Array]


def _reset(tables: jtbe.Tables, rows: jax.Array, values: jax.Array) -> jtbe.Tables:
    """Returns the tables with these rows set, and with every slot zeroed."""
    ((key, arrays),) = tables.stacks.items()
    fresh = {name: jnp.zeros_like(array) for name, array in arrays.items()}
    fresh["weight"] = arrays["weight"].at[rows].set(values)
    return dataclasses.replace(tables, stacks={key: fresh})


def _read(weight: jax.Array, rows: jax.Array) -> jax.Array:
    return weight[rows]


def _largest_gap(actual: StepResults, expected: StepResults) -> jax.Array:
    gaps = [jnp.abs(got - want).max() for got, want in zip(actual, expected, strict=True)]
    return jnp.stack(gaps).max()


class Replay:
    """Takes one step from the same rows again and again, and compares the results on the device.

    Its own programs are compiled ahead, so they outlast a change of launch parameters.
    """

    def __init__(self, shape: Shape) -> None:
        self._jtbe = shape.jtbe
        rows = workloads.distinct_rows(shape.workload, shape.inputs.ids[0])
        self._rows = jnp.asarray(shape.jtbe.stacked(rows))
        self._values = jnp.asarray(shape.inputs.weights)
        reset = jax.jit(_reset, donate_argnums=0)
        self._reset = reset.lower(self._jtbe.tables, self._rows, self._values).compile()
        self._read = jax.jit(_read).lower(self._jtbe.weight, self._rows).compile()
        self._first = self._step()
        self._gap = jax.jit(_largest_gap).lower(self._first, self._first).compile()

    def _step(self) -> StepResults:
        self._jtbe.tables = self._reset(self._jtbe.tables, self._rows, self._values)
        output = self._jtbe.step(0)
        return output, self._read(self._jtbe.weight, self._rows)

    def agrees(self) -> bool:
        """Returns whether a step gives the first one's results, to within float32 rounding."""
        return float(self._gap(self._step(), self._first)) <= 1e-5


def sweep(chosen: list[Workload], backend: str) -> None:
    """Changes one launch parameter at a time, and prints the time of a step's kernels."""
    # Only a batch that is too small to fill the GPU shows what the chunk's size does.
    many = next(workload for workload in chosen if workload.name == "many")
    small = dataclasses.replace(many, name="many, small batch", batch=max(1, many.batch // 16))
    shapes = [Shape(workload, backend) for workload in [*chosen, small]]
    replays = {shape: Replay(shape) for shape in shapes}
    _, kernels = backend_registry.BACKENDS[backend]

    def seconds_with(parameters: dict[str, int]) -> list[float]:
        with kernels.tuned(**parameters):
            for shape, replay in replays.items():
                if not replay.agrees():
                    raise AssertionError(f"{parameters} changes the step on {shape.workload.name}")
            return [sum(time.seconds for time in shape.step_kernels().values()) for shape in shapes]

    for name, default in kernels.tuning().items():
        # The default is timed anew for each, since clocks drift.
        base = seconds_with({})
        rows = [[f"{default:,} (default)", *(f"{microseconds(seconds)} µs" for seconds in base)]]
        for value in SWEEP[name]:
            pairs = zip(seconds_with({name: value}), base, strict=True)
            rows.append([f"{value:,}", *(f"{changed / usual:.2f}x" for changed, usual in pairs)])
        print_table([name, *(shape.workload.name for shape in shapes)], rows)
