"""The machine's limit, as a baseline: limit.cc, built for this processor, on reused buffers."""

import ctypes
import mmap
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from against_peers.baseline import Unsupported
from common.workloads import Inputs, Workload

AHEAD = 512  # The most cache lines ahead that it prefetches.


def _ones_on_huge_pages(shape: tuple[int, ...]) -> np.ndarray:
    memory = mmap.mmap(-1, 4 * int(np.prod(shape)), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.float32).reshape(shape)
    array.fill(1)
    return array


def _build(dim: int) -> ctypes.CDLL:
    """Compiles and loads limit.cc for rows of this width."""
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    flags += [f"-DDIM={dim}", f"-DAHEAD={AHEAD}"]
    source = Path(__file__).with_suffix(".cc")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limit.so"
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _call(function: Callable[..., int], *args: int | np.ndarray) -> None:
    """Calls a C function on integers and on the addresses of arrays."""
    words = [arg if isinstance(arg, int) else arg.ctypes.data for arg in args]
    function(*map(ctypes.c_int64, words))


class Limit:
    """Moves the rows that a lookup and a step must move. It has no results to check."""

    version = ""

    def __init__(self, workload: Workload, inputs: Inputs, device: str) -> None:
        if device != "cpu" or not workload.pooled or workload.dim % 16:
            raise Unsupported("it is measured for pooled rows of whole cache lines, on a CPU")
        self._library = _build(workload.dim)
        self._workload = workload
        self._offsets = workload.offsets
        self._weights = _ones_on_huge_pages((sum(workload.rows), workload.dim))
        self._slots = _ones_on_huge_pages((sum(workload.rows),))
        self._output = _ones_on_huge_pages(workload.output_shape)
        self._cotangent = _ones_on_huge_pages(workload.output_shape)
        first_rows = np.cumsum([0, *workload.rows[:-1]], dtype=np.int32)
        batches = inputs.ids + np.repeat(first_rows, np.diff(workload.bounds))
        # The padding is for the prefetches past the end.
        self._rows = [np.pad(rows, (0, AHEAD)) for rows in batches]
        self._distinct = [np.pad(np.unique(rows), (0, AHEAD)) for rows in batches]

    def lookup(self, batch: int) -> None:
        _call(
            self._library.lookup,
            self._weights,
            self._rows[batch],
            self._offsets,
            len(self._workload.rows),
            self._workload.batch,
            self._output,
        )

    def step(self, batch: int) -> None:
        self.lookup(batch)
        rows = self._distinct[batch]
        count = len(rows) - AHEAD
        bags = len(self._offsets) - 1
        _call(self._library.update, self._weights, self._slots, rows, count, self._cotangent, bags)

    def wait(self, output: None) -> None:
        """Returns at once, since the calls are synchronous."""
