"""Offers the CUDA sources, compiled for the host, as a backend. See README.md."""

import ctypes
import functools

import jax

from emulator import build
from emulator.build import Edit, available
from jtbe._src.kernels import backend_registry
from jtbe._src.kernels.cuda_backend import CudaBackend

__all__ = ["Edit", "available", "load"]

# With these launch parameters, a test's few hundred ids take the paths of a GPU's millions: blocks
# with several tiles, trees of slices with several levels, and rows that fill stretches of chunks.
SCALED_DOWN = {
    "max_blocks": 3,
    "edge_blocks": 2,
    "merged_offsets": 1024,
    "slice_ids": 5,
    "fan_in": 2,
    "min_chunk": 4,
    "busy_threads": 128,
    "stretch": 3,
}


def _numbers_by_name(lines):
    return {name: int(number) for name, number in map(str.split, lines.decode().splitlines())}


class Emulator:
    """Has the functions of jtbe._cuda, and controls of its own."""

    def __init__(self, name, path):
        self.name = name
        self._library = library = ctypes.CDLL(path)
        texts = ["handler_name", "take_warnings", "take_log", "take_most_loads", "take_sites"]
        for function in (*texts, "tuning", "tune"):
            getattr(library, function).restype = ctypes.c_char_p
        sizes = ["workspace_bytes", "partial_bytes", "long_bag_bytes", "sorting_bytes"]
        for function in (*sizes, "index_bytes", "take_traffic"):
            getattr(library, function).restype = ctypes.c_int64
        library.handler.restype = ctypes.c_void_p
        library.handler.argtypes = library.handler_name.argtypes = [ctypes.c_size_t]
        self.take_traffic, self.set_device = library.take_traffic, library.set_device
        self.seed, self.plant = library.seed, library.plant
        self.gpu_tuning = self.tuning()
        for parameter, value in SCALED_DOWN.items():
            self.tune(parameter, value)
        self.backend = CudaBackend(name, self, "cpu")
        backend_registry.BACKENDS[name] = ("cpu", self.backend)

    def handlers(self):
        result = {}
        while name := self._library.handler_name(len(result)):
            function = ctypes.CFUNCTYPE(None)(self._library.handler(len(result)))
            result[name.decode()] = jax.ffi.pycapsule(function)
        return result

    def _bytes(self, function, counts, *numbers):
        """Calls one of the library's functions that size a workspace."""
        return function((ctypes.c_int64 * len(counts))(*counts), *map(ctypes.c_int64, numbers))

    def workspace_bytes(self, counts):
        return self._bytes(self._library.workspace_bytes, counts)

    def partial_bytes(self, counts, entries, dim):
        return self._bytes(self._library.partial_bytes, counts, entries, dim)

    def long_bag_bytes(self, counts, ids, longest, dim):
        return self._bytes(self._library.long_bag_bytes, counts, ids, longest, dim)

    def index_bytes(self, counts, claimed_ids):
        return self._bytes(self._library.index_bytes, counts, claimed_ids)

    def sorting_bytes(self, count):
        return self._library.sorting_bytes(ctypes.c_int64(count))

    def tuning(self):
        return _numbers_by_name(self._library.tuning())

    def tune(self, name, value):
        if error := self._library.tune(name.encode(), ctypes.c_int64(value)):
            raise ValueError(error.decode())

    def take_most_loads(self):
        """Returns the most loads of one thread in each kernel since this was last called."""
        return _numbers_by_name(self._library.take_most_loads())

    def take_sites(self):
        """Returns the instructions that have reached global memory since this was last called."""
        return set(self._library.take_sites().split())

    def take_warnings(self):
        return self._library.take_warnings().decode().splitlines()

    def take_log(self):
        """Returns the launches and waits since this was last called."""
        return self._library.take_log().decode().splitlines()


@functools.cache
def load(name="emulated", edits=(), also_recompiled=()):
    """Registers the emulator as a backend of this name. `build.library` describes the rest."""
    return Emulator(name, build.library(edits, also_recompiled))
