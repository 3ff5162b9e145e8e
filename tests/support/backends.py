"""The backends that the suite runs on."""

import contextlib

import jax

import emulator
import piped
from jtbe import _cpu
from jtbe._src.kernels import backend_registry

# Unless paths are given, these builds of the CPU kernels run only the tests that have this marker.
REQUIRED_MARKERS = {
    "cpu-others": "arithmetic",
    "neon": "arithmetic",
    "asan": "asan",
    "tsan": "tsan",
}


def has_gpu():
    return jax.default_backend() == "gpu"


def default():
    """Returns the backends that run when no `--backend` is given."""
    return ["cpu", "cuda"] if has_gpu() else ["cpu"]


def available():
    """Returns the backends that `--backend=all` runs, with the widest instruction set first."""
    names = [f"cpu-{name}" for name in _cpu.instruction_sets()] + ["xla"]
    if emulator.available():
        names.append("emulated")
    if has_gpu():
        names.append("cuda")
    return names


def chosen(options, markers, paths_given):
    """Returns the backends on which these `--backend` options run a test with these markers."""
    every = available()
    cpus = [name for name in every if name.startswith("cpu-")]
    groups = {"all": every, "cpu-all": cpus, "cpu-others": cpus[1:]}
    options = options or default()
    if not paths_given:
        left_out = [name for name, marker in REQUIRED_MARKERS.items() if marker not in markers]
        options = [option for option in options if option not in left_out]
    return [name for option in options for name in groups.get(option, [option])]


@contextlib.contextmanager
def using(name):
    """Yields the `backend=` argument for one of those names, with its device as the default."""
    backend, _, instruction_set = name.partition("-")
    if backend == "emulated":
        emulator.load().seed(0)
    if backend in piped.BUILDS:
        backend = piped.select(backend)
    _cpu.select_instruction_set(instruction_set or _cpu.instruction_sets()[0])
    try:
        with jax.default_device(jax.devices("cuda" if backend == "cuda" else "cpu")[0]):
            yield backend
    finally:
        _cpu.select_instruction_set(_cpu.instruction_sets()[0])


def flush_warnings():
    """Logs a GPU's pending warnings now. They are otherwise polled for, and a test cannot wait."""
    for _, backend in backend_registry.BACKENDS.values():
        if hasattr(backend, "log_warnings"):
            backend.log_warnings()
