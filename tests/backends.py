"""The backends that the suite runs on."""

import contextlib

import jax

from jtbe import _cpu


def available():
    return [f"cpu-{name}" for name in _cpu.instruction_sets()]


@contextlib.contextmanager
def using(name):
    _cpu.select_instruction_set(name.removeprefix("cpu-"))
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            yield "cpu"
    finally:
        _cpu.select_instruction_set(_cpu.instruction_sets()[0])
