"""The suite's settings, its options, and the `backend` fixture."""

import gc
import os
import pathlib

import jax
import optax
import pytest

pytest.register_assert_rewrite("support")  # Before it is imported, so that its asserts show values.

import piped
from support import backends, quick, sweeps

jax.config.update("jax_num_cpu_devices", 8)
# A GPU would multiply matrices in ten bits, and the tests hold results to float32's.
jax.config.update("jax_default_matmul_precision", "highest")
# Some programs run with these settings, and code that passes under them passes under the defaults.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Optax's Adam raises a float to the power of its integer count, which strict promotion refuses.
optax.tree.bias_correction = jax.numpy_dtype_promotion("standard")(optax.tree.bias_correction)
# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
quick.configure()
# Tracing makes so many objects that collecting them at the usual rate takes a tenth of the time.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        help="run the backend suite on cpu and any GPU (the default); on cpu-avx2 and the like, "
        "cpu-all, cpu-others, xla, emulated or cuda; on all of those; or on neon, asan or tsan",
    )
    parser.addoption(
        "--exhaustive", action="store_true", help="also run the tests that are marked exhaustive"
    )
    parser.addoption(
        "--sample",
        type=int,
        help="run only so many cases of each backend test or sweep, if another run has them all",
    )


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        config = metafunc.config
        paths_given = config.args_source == config.ArgsSource.ARGS
        markers = {marker.name for marker in metafunc.definition.iter_markers()}
        names = backends.chosen(config.getoption("backend"), markers, paths_given)
        if "native" in markers:
            names = [name for name in names if name != "xla"]
        if "unpiped" in markers:
            names = [name for name in names if name not in piped.BUILDS]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    """The `backend=` argument to test with. Arrays are made on its device meanwhile."""
    with backends.using(request.param) as name:
        yield name


@pytest.fixture(autouse=True, scope="module")
def _tidy_between_modules():
    # Thousands of live executables would run into the limit on memory mappings.
    maps = pathlib.Path("/proc/self/maps")
    if not maps.exists() or maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.unfreeze()
    # What survives is mostly in JAX's caches: millions of objects that no collection need visit.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except RuntimeError as error:
        # jtbe refuses these by name, so there is nothing to test.
        if backends.has_gpu() and "tables in host memory need JAX" in str(error):
            pytest.skip(f"on a GPU, tables in host memory need a later JAX than {jax.__version__}")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    sweeps.mark_the_rest(items)
    for item in items:
        # With no backend left to run on, pytest still makes an item, whose value is a sentinel.
        if "backend" in item.fixturenames and isinstance(item.callspec.params["backend"], str):
            item.add_marker("backend")
    # An option, since any -m on the command line would replace a default one.
    is_exhaustive = config.getoption("exhaustive") or "exhaustive" in config.getoption("markexpr")
    if not is_exhaustive:
        _deselect(config, items, [item for item in items if item.get_closest_marker("exhaustive")])
    yield  # Pytest applies -m and -k here.
    if config.getoption("sample") and not is_exhaustive:
        _deselect(config, items, sweeps.beyond_a_sample(items, config.getoption("sample")))


def _deselect(config, items, unwanted):
    config.hook.pytest_deselected(items=unwanted)
    unwanted = set(unwanted)
    items[:] = [item for item in items if item not in unwanted]
