import gc
import os
import pathlib

import jax
import pytest

import backends
import quick

jax.config.update("jax_num_cpu_devices", 8)
# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
quick.use_flags()
# Tracing makes so many objects that collecting them at the usual rate takes a tenth of the time.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        help="run the backend suite on cpu and any GPU (the default); on cpu-avx2 and the like, "
        "cpu-all, cpu-others, xla, emulated or cuda; on all of those; or on neon, asan or tsan",
    )


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        every = backends.available()
        cpus = [name for name in every if name.startswith("cpu-")]
        groups = {"all": every, "cpu-all": cpus, "cpu-others": cpus[1:]}
        given = metafunc.config.getoption("backend") or ["cpu"] + ["cuda"] * backends.has_gpu()
        names = [name for one in given for name in groups.get(one, [one])]
        if metafunc.definition.get_closest_marker("native"):
            names = [name for name in names if name != "xla"]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    """The `backend=` argument to test with. Arrays are made on its device meanwhile."""
    with backends.using(request.param) as name:
        yield name


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    # Thousands of live executables would run into the limit on memory mappings.
    yield
    maps = pathlib.Path("/proc/self/maps")
    if not maps.exists() or maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "backend" in item.fixturenames:
            item.add_marker("backend")
