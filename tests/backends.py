"""The backends that the suite runs on."""

import contextlib

import jax

import emulator
import piped
from jtbe import _backends, _cpu

_ARITHMETIC = {"test_golden", "test_properties", "test_dtypes", "test_output_dtypes", "test_quant"}
# Unless paths are given, another build of the CPU kernels runs the modules where it could differ.
_MODULES = {
    "cpu-others": _ARITHMETIC,
    "neon": _ARITHMETIC,
    "asan": {*_ARITHMETIC, "test_bad_input", "test_long_bags"} - {"test_golden"},
    "tsan": {"test_properties", "test_bad_input", "test_long_bags"},
}


def has_gpu():
    return jax.default_backend() == "gpu"


def available():
    names = [f"cpu-{name}" for name in _cpu.instruction_sets()]
    return [*names, "xla"] + ["emulated"] * emulator.available() + ["cuda"] * has_gpu()


def chosen(options, module, asked_for):
    """The backends on which those `--backend` options run a module's tests."""
    every = available()
    cpus = [name for name in every if name.startswith("cpu-")]
    groups = {"all": every, "cpu-all": cpus, "cpu-others": cpus[1:]}
    options = options or ["cpu"] + ["cuda"] * has_gpu()
    options = [x for x in options if asked_for or module in _MODULES.get(x, [module])]
    return [name for option in options for name in groups.get(option, [option])]


@contextlib.contextmanager
def using(name):
    """Yields the `backend=` argument for one of those names, with its device as the default."""
    backend, _, instruction_set = name.partition("-")
    if backend == "emulated":
        emulator.load().seed(0)
    if backend in piped.BUILDS:
        piped.load(backend)
    _cpu.select_instruction_set(instruction_set or _cpu.instruction_sets()[0])
    try:
        with jax.default_device(jax.devices("cuda" if backend == "cuda" else "cpu")[0]):
            yield backend
    finally:
        _cpu.select_instruction_set(_cpu.instruction_sets()[0])


def flush_warnings():
    """A GPU's warnings are polled for, and a test cannot wait."""
    for _, backend in _backends.BACKENDS.values():
        if hasattr(backend, "log_warnings"):
            backend.log_warnings()
