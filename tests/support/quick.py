"""Settings that make compilation, which is most of the suite's time, cheaper and rarer."""

import atexit
import itertools
import os
import shutil
import tempfile
import threading

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

IS_OLDEST_JAX = jax.__version_info__ < (0, 11)

# These skip LLVM's passes, and none of XLA's own.
_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_opt_preset=FAST_COMPILE",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes",
]
if IS_OLDEST_JAX:
    # It still has a code generator that is three times as quick as its default one.
    _FLAGS.append("--xla_cpu_use_fusion_emitters=false")
XLA_FLAGS = os.environ.get("XLA_FLAGS") or " ".join(_FLAGS)


def configure():
    """Applies all of this module's settings. Call it before anything is compiled."""
    _apply_xla_flags()
    if jax.default_backend() == "cpu":
        _share_compiled_programs()
    _compile_inspected_programs_as_users_do()
    # Under pytest's deep stack, recording where each operation came from is a tenth of lowering.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if IS_OLDEST_JAX:
        _reuse_mlir_contexts()


def _share_compiled_programs():
    """Lets pytest's workers compile each program only once between them.

    Loading a program costs a tenth of compiling it. The folder lasts for one run of pytest or of
    CI, since a program is found by its operations alone, and keeps the names that it was first
    compiled with.
    """
    if "JTBE_TEST_PROGRAMS" not in os.environ:
        folder = tempfile.mkdtemp(prefix="jtbe-programs-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        os.environ["JTBE_TEST_PROGRAMS"] = folder
    jax.config.update("jax_compilation_cache_dir", os.environ["JTBE_TEST_PROGRAMS"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


def _enable_shared_programs(enabled):
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX would keep its first answer.


def _apply_xla_flags():
    """Makes XLA read the flags, which it does once. A child gets them only from `processes`."""
    if "XLA_FLAGS" not in os.environ:
        os.environ["XLA_FLAGS"] = XLA_FLAGS
        jax.jit(lambda: 0)()
        del os.environ["XLA_FLAGS"]


def _reuse_mlir_contexts():
    """Lowers many programs in one context, as later versions of JAX do.

    Making a context costs as much as lowering a small program.
    """
    from jax._src.interpreters import mlir

    make_context = mlir.make_ir_context
    calls, per_thread = itertools.count(), threading.local()

    def reused_context():
        # A context never frees a type or an attribute, so each is retired in time.
        if next(calls) % 50 == 0 or not hasattr(per_thread, "context"):
            per_thread.context = make_context()
        return per_thread.context

    mlir.make_ir_context = reused_context


def _compile_inspected_programs_as_users_do():
    """Exempts `Lowered.compile` from the shortcuts that show in a program's text or XLA's dumps.

    Tests call it to look at the result. A shared program leaves no dump, and the quick code
    generator fuses differently.
    """
    plain_compile = jax.stages.Lowered.compile
    defaults = {"xla_cpu_use_fusion_emitters": True} if IS_OLDEST_JAX else {}

    def compile_afresh(self, compiler_options=None, **kwargs):
        _enable_shared_programs(False)
        try:
            return plain_compile(self, defaults | (compiler_options or {}), **kwargs)
        finally:
            _enable_shared_programs(True)

    jax.stages.Lowered.compile = compile_afresh


def parametrize(names, values, keep=1, **options):
    """Parametrizes a test as pytest does, and marks all but the first `keep` values as slow."""
    params = []
    for index, value in enumerate(values):
        row = (value,) if isinstance(names, str) else value
        params.append(pytest.param(*row, marks=() if index < keep else pytest.mark.slow))
    return pytest.mark.parametrize(names, params, **options)
