"""Limits, long runs and threads."""

import ast
import concurrent.futures
import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtbe
from support.cases import Case, assert_same_state, step_with
from support.processes import python

SGD = jtbe.optim.sgd(1)
ONE = jtbe.TableSpec(1, 1)


def trace_lookup(*shape):
    tables = jtbe.init(0, {"t": ONE}, optimizer=SGD)
    jax.eval_shape(jtbe.lookup, tables, {"t": jax.ShapeDtypeStruct(shape, jnp.int32)})


NAMES = [str(i) for i in range(100_001)]
BEYOND = {
    "rows must be from 1 to 2,147,483,647": lambda: jtbe.TableSpec(2**31, 1),
    "dim must be at most 1,048,576": lambda: jtbe.TableSpec(1, 2**20 + 1),
    "at most 100,000 tables": lambda: jtbe.init(0, dict.fromkeys(NAMES, ONE), optimizer=SGD),
    "at most 100,000 features": lambda: jtbe.init(
        0, {"t": ONE}, dict.fromkeys(NAMES, "t"), optimizer=SGD
    ),
    "at most 2,147,418,111 ids": lambda: trace_lookup(2**16, 2**15 - 1),
}


@pytest.mark.parametrize("message", BEYOND)
def test_each_limit_is_refused_with_its_value(message):
    with pytest.raises(ValueError, match=message):
        BEYOND[message]()


def test_the_limits_can_be_reached():
    trace_lookup(2**31 - 2**16 - 1)
    specs = {"tall": jtbe.TableSpec(2**31 - 1, 4), "wide": jtbe.TableSpec(1, 2**20)}
    jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=SGD))
    wide = jtbe.init(0, {"wide": specs["wide"]}, optimizer=SGD)
    after = step_with(wide, {"wide": np.array([0])})
    np.testing.assert_allclose(after.weight("wide"), wide.weight("wide") - 1, atol=1e-6)


LONG_RUN = """
import re, jax, numpy as np, jtbe
specs = {"a": jtbe.TableSpec(50, 8), "b": jtbe.TableSpec(50, 4, dtype="int8")}
tables = jtbe.init(0, specs, optimizer=jtbe.optim.adam(1e-3))
# A bad id and a bad offset in each step, for the paths that report and repair.
batch = jax.device_put(jtbe.Batch(np.array([1, 2, 99, 3]), np.array([0, 3, 2, 3, 4])))

@jax.jit(donate_argnums=0)
def step(tables, batch):
    out, pullback = jtbe.vjp(tables, batch)
    return jtbe.update(tables, pullback(out))

for steps in (3_000, 100_000):
    for _ in range(steps):
        tables = step(tables, batch)
    step_count = tables.state_dict()["step"]
    print(step_count, re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc")
@pytest.mark.slow
def test_100_000_steps_leak_no_memory():
    result = python("-c", LONG_RUN)
    assert result.returncode == 0, result.stderr
    _, before, steps, after = map(int, result.stdout.split())
    assert steps == 103_000
    assert after - before < 1000  # Kilobytes: under the smallest allocation per step.
    assert result.stderr.count("id 99 is outside") <= 2


@pytest.mark.native
def test_threads_train_their_own_tables_and_read_shared_ones(backend):
    case = Case(0, {"t": (3000, 16, "rowwise")}, {"t": ("t", "mean")}, backend)
    # Large enough for a CPU to split each call among its own threads.
    size = 50 if backend == "emulated" else 4000
    batches = [{"t": case.ids("t", (size, 4))} for _ in range(4)]
    device = next(iter(case.tables.step.devices()))

    @jax.jit
    def step(private, shared, batch):
        return step_with(private, batch, jtbe.lookup(shared, batch)["t"])

    def train(batch):
        tables = case.tables
        with jax.default_device(device):
            for _ in range(5):
                tables = jax.block_until_ready(step(tables, case.tables, batch))
        return tables

    with concurrent.futures.ThreadPoolExecutor(len(batches)) as pool:
        together = list(pool.map(train, batches))
    for batch, tables in zip(batches, together, strict=True):
        assert_same_state(tables, train(batch))


UNPICKLING = """
import pickle, sys, tempfile, jtbe, jtbe.checkpoint
found = []
sys.addaudithook(lambda event, args: event == "pickle.find_class" and found.append(args))
tables = jtbe.init(0, {"t": jtbe.TableSpec(4, 4)}, optimizer=jtbe.optim.adam(1))
with tempfile.TemporaryDirectory() as folder:
    jtbe.checkpoint.save(folder + "/c", tables)
    jtbe.checkpoint.restore(folder + "/c", tables)
pickle.loads(pickle.dumps(print))
print(found)
"""


def test_nothing_is_unpickled():
    assert python("-c", UNPICKLING).stdout == "[('builtins', 'print')]\n"
    for path in pathlib.Path(jtbe.__file__).parent.rglob("*.py"):
        module = ast.parse(path.read_text())
        code = ast.unparse(module.body[1:] if ast.get_docstring(module) else module)
        assert not re.search(r"pickle|marshal|torch\.load|\b(eval|exec)\(", code), path
