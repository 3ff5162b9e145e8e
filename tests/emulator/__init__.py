"""Builds the CUDA sources for the host, and offers them as a backend. See README.md."""

import concurrent.futures
import ctypes
import fcntl
import functools
import hashlib
import os
import pathlib
import shutil
import subprocess
import sys

import jax

from jtbe._src.kernels import backend_registry
from jtbe._src.kernels.cuda_backend import CudaBackend

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parent.parent
COMPILER = os.environ.get("JTBE_EMULATOR_CXX", "g++")
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-Wall", "-Wextra"]
FLAGS += [
    "-Werror",
    "-ffp-contract=off",  # As nvcc is told.
    "-Wno-unknown-pragmas",
    "-include",
    "emulator.h",
    "-isystem",
    jax.ffi.include_dir(),
]
CHECKED = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
# Unchecked files first, so that the linker keeps their copies of the library's inline functions.
_HOST = ["simt.cc", "memory.cc", "runtime.cc"]
_HOST += [f"cuda/{name}.cc" for name in ("initialize", "mailbox", "tuning")]
_KERNELS = sorted({path.name for path in ROOT.glob("ffi/cuda/*.cu")} - {"sort.cu"})
SOURCES = {
    **dict.fromkeys(_HOST, ()),
    **dict.fromkeys([f"cuda/{name}" for name in (*_KERNELS, "handlers.cc")], CHECKED),
}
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


def available():
    return sys.platform == "linux" and shutil.which(COMPILER) is not None


def _texts():
    """Every file by its path in the build folder, where the stand-ins replace CUDA's."""
    texts = {}
    for folder in (ROOT / "ffi", HERE, HERE / "include"):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".h", ".cc", ".cu", ".cuh") and "cpu" not in path.parts[-2:]:
                texts[str(path.relative_to(folder))] = path.read_text()
    return texts


def _build(edits):
    texts = _texts()
    for name, old, new in edits:
        assert texts[name].count(old) == 1, f"{name} must hold {old!r} exactly once"
        texts[name] = texts[name].replace(old, new)
    digest = hashlib.sha256(repr((texts, COMPILER, FLAGS, jax.__version__)).encode()).hexdigest()
    folder = ROOT / "build" / "emulator" / digest[:16]
    library = folder / "emulator.so"
    folder.mkdir(parents=True, exist_ok=True)

    def compile_one(name):
        command = [COMPILER, *FLAGS, *SOURCES[name], "-I.", "-xc++", "-c", name, "-o", f"{name}.o"]
        subprocess.run(command, cwd=folder, check=True)

    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test processes share one build.
        if not library.exists():
            for name, text in texts.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)
            with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(compile_one, SOURCES))
            objects = [f"{name}.o" for name in SOURCES]
            link = [COMPILER, "-shared", "-Wl,-z,defs,-Bsymbolic", *objects, "-o", "partial.so"]
            subprocess.run(link, cwd=folder, check=True)
            (folder / "partial.so").rename(library)
    return library


def _numbers_by_name(lines):
    return {name: int(number) for name, number in map(str.split, lines.decode().splitlines())}


class Emulator:
    """Has the functions of jtbe._cuda, and controls of its own."""

    def __init__(self, name, edits):
        self.name = name
        self._library = library = ctypes.CDLL(_build(edits))
        texts = ["handler_name", "take_warnings", "take_log", "take_most_loads", "take_sites"]
        for function in (*texts, "tuning", "tune"):
            getattr(library, function).restype = ctypes.c_char_p
        for function in ("workspace_bytes", "partial_bytes", "long_bag_bytes", "take_traffic"):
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
        return function((ctypes.c_int64 * len(counts))(*counts), *map(ctypes.c_int64, numbers))

    def workspace_bytes(self, counts):
        return self._bytes(self._library.workspace_bytes, counts)

    def partial_bytes(self, counts, entries, dim):
        return self._bytes(self._library.partial_bytes, counts, entries, dim)

    def long_bag_bytes(self, counts, ids, longest, dim):
        return self._bytes(self._library.long_bag_bytes, counts, ids, longest, dim)

    def tuning(self):
        return _numbers_by_name(self._library.tuning())

    def tune(self, name, value):
        if error := self._library.tune(name.encode(), ctypes.c_int64(value)):
            raise ValueError(error.decode())

    def take_most_loads(self):
        """By kernel, the most loads that one thread has made since this was last called."""
        return _numbers_by_name(self._library.take_most_loads())

    def take_sites(self):
        """The instructions that have reached global memory since this was last called."""
        return set(self._library.take_sites().split())

    def take_warnings(self):
        return self._library.take_warnings().decode().splitlines()

    def take_log(self):
        """The launches and waits since this was last called."""
        return self._library.take_log().decode().splitlines()


@functools.cache
def load(name="emulated", edits=()):
    """Registers a backend. Each edit is (file, old text, new text)."""
    return Emulator(name, edits)
