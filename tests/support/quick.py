"""Most of the suite's time is compilation. These are its ways to spend less."""

import os

import jax
import pytest

# LLVM's passes are spared, and none of XLA's own.
_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_opt_preset=FAST_COMPILE",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes",
]
# The oldest JAX still has a code generator that is three times as quick as its default.
_EMITTERS = ["xla_cpu_use_fusion_emitters"] * (jax.__version_info__ < (0, 11))
XLA_FLAGS = os.environ.get("XLA_FLAGS") or " ".join(_FLAGS + [f"--{x}=false" for x in _EMITTERS])


def use_flags():
    """XLA reads them once. A child gets them only from `processes.python`."""
    if "XLA_FLAGS" not in os.environ:
        os.environ["XLA_FLAGS"] = XLA_FLAGS
        jax.jit(lambda: 0)()
        del os.environ["XLA_FLAGS"]
    if not _EMITTERS:
        return
    # That generator fuses differently, so a program that is compiled to be inspected goes without.
    plain = jax.stages.Lowered.compile

    def as_users_do(self, compiler_options=None, **rest):
        return plain(self, dict.fromkeys(_EMITTERS, True) | (compiler_options or {}), **rest)

    jax.stages.Lowered.compile = as_users_do


def parametrize(names, values, keep=1, **options):
    """As pytest's, with all but the first few values marked slow."""
    rows = [(value,) if isinstance(names, str) else value for value in values]
    marks = [()] * keep + [pytest.mark.slow] * len(rows)
    params = [pytest.param(*row, marks=mark) for row, mark in zip(rows, marks, strict=False)]
    return pytest.mark.parametrize(names, params, **options)
