"""Large tables and thread counts, each in a process of its own."""

import json
import os
import sys
import textwrap

import pytest

from support import backends
from support.processes import python

ROWS = 2_000_000
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc")


def run(code, before="", platform="cpu"):
    imports = "import jax, jax.numpy as jnp, numpy as np, jtbe\n"
    code = before + imports + textwrap.dedent(code)
    result = python("-c", code, JAX_PLATFORMS=platform, XLA_FLAGS="")
    assert result.returncode == 0, result.stderr
    return result.stdout


PEAKS = f"""
import gc, json, re

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def make(rows, **options):
    specs = dict(t=jtbe.TableSpec(rows, 128, **options))
    return jax.block_until_ready(jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1)))

def peak(action, small, large):
    action(small)  # Loads the compiler.
    gc.collect()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets VmHWM.
    before = kilobytes("VmRSS")
    jax.block_until_ready(action(large))
    return (kilobytes("VmHWM") - before) * 1024 / {ROWS}

normal, peaks = jax.nn.initializers.normal(0.1), dict()
for name, options in dict(
    float32=dict(),
    normal=dict(initializer=normal),
    fp8=dict(dtype="float8_e4m3fn"),
    bfloat16=dict(dtype="bfloat16", initializer=normal),
).items():
    peaks[name] = peak(lambda rows: make(rows, **options), 10, {ROWS})
sources = [make(rows, dtype="float8_e4m3fn") for rows in (10, {ROWS})]
for name in ("int8", "fp16"):
    peaks[name] = peak(lambda tables: jtbe.quant.quantize(tables, name), *sources)
print(json.dumps(peaks))
"""


@linux
@pytest.mark.slow
def test_making_or_quantizing_a_table_needs_little_more_than_the_result():
    peak_per_row = json.loads(run(PEAKS))
    for name, row_bytes in {"float32": 512, "normal": 512, "fp8": 130, "bfloat16": 256}.items():
        assert 0.95 < peak_per_row[name] / row_bytes < 1.25, name
    for name, row_bytes in {"int8": 132, "fp16": 256}.items():
        assert 0.9 < peak_per_row[name] / row_bytes < 1.25, name


@linux
@pytest.mark.parametrize("platform", backends.default())
@pytest.mark.slow
def test_the_last_row_of_a_table_of_over_2_to_the_31_elements(platform):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20e9:
        pytest.skip("needs 20 GB of memory")
    code = """
        rows = 2**24 + 5
        specs = {
            "a": jtbe.TableSpec(rows, 128),
            "b": jtbe.TableSpec(2, 128, initializer=jax.nn.initializers.ones),
        }
        tables = jtbe.init(0, specs, optimizer=jtbe.optim.rowwise_adagrad(1))
        ids = np.array([rows - 1, 4, rows - 2])  # The last row would wrap round to row 4.
        before = np.array(tables.weight("a", ids))
        assert before.all() and (before[0] != before[1]).all()

        @jax.jit(donate_argnums=0)
        def step(tables):
            out, pullback = jtbe.vjp(tables, {"a": ids[:1], "b": np.array([1])})
            return out, jtbe.update(tables, pullback(jax.tree.map(jnp.ones_like, out)))

        out, tables = step(tables)
        assert (out["a"] == before[:1]).all() and (out["b"] == 1).all()
        np.testing.assert_allclose(tables.weight("a", ids), before - [[1], [0], [0]], atol=1e-6)
        np.testing.assert_allclose(tables.weight("b")[:, 0], [1, 0], atol=1e-6)
        set_last = lambda tables: tables.with_weight("a", np.full(128, 7), rows - 1)
        tables = jax.jit(set_last, donate_argnums=0)(tables)
        state = tables.state_dict()["tables"]["a"]
        assert (state["weight"][-1] == 7).all() and (state["weight"][4] == before[1]).all()
        assert state["sum"][-1] == 1
        del state
        served = jtbe.lookup(jtbe.quant.quantize(tables, "int8"), {"a": ids})["a"]
        np.testing.assert_allclose(served, tables.weight("a", ids), atol=1e-3)
    """
    run(code, platform=platform)


@linux
@pytest.mark.slow
def test_results_do_not_depend_on_the_thread_count():
    code = """
        import hashlib
        rng = np.random.default_rng(0)
        specs = {"big": jtbe.TableSpec(50_000, 20), "small": jtbe.TableSpec(100, 20)}
        specs["fp8"] = jtbe.TableSpec(50_000, 20, dtype="float8_e4m3fn")
        tables = jtbe.init(0, specs, optimizer=jtbe.optim.rowwise_adagrad(1))
        ids = rng.zipf(1.2, (4000, 20)) % 50_000
        inputs = {"big": ids, "fp8": ids, "small": ids[:, :2] % 100}
        out, pullback = jtbe.vjp(tables, inputs)
        state = jtbe.update(tables, pullback(out)).state_dict()["tables"]
        out["norm"] = jtbe.global_norm(pullback(out))
        out["long"] = jtbe.lookup(tables, {"big": ids.reshape(2, -1)})
        assert len(os.listdir("/proc/self/task")) > int(os.environ["PJRT_NPROC"])
        print(hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves((out, state)))).digest())
    """
    one, many = (run(code, f"import os; os.environ['PJRT_NPROC'] = '{n}'\n") for n in (1, 64))
    assert one == many
