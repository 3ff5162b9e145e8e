import backends
import jax
import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        help="run the backend suite on these backends only (default: all that this machine has)",
    )


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backend") or backends.available()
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
    jax.clear_caches()
