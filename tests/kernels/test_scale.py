"""Large tables and thread counts, each in a process of its own."""

import os
import sys
import textwrap

import pytest

from support import backends, quick
from support.processes import python

ROWS = 2_000_000
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc")


def run(code, before="", platform="cpu"):
    imports = "import jax, jax.numpy as jnp, numpy as np, jtbe\n"
    code = before + imports + textwrap.dedent(code)
    result = python("-c", code, JAX_PLATFORMS=platform, XLA_FLAGS="")
    assert result.returncode == 0, result.stderr
    return result.stdout


def peak_bytes(setup, action):
    """How far `action(rows)` raises the peak of memory. A first small run loads the compiler."""
    return int(
        run(f"""
        import re
        def kilobytes(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        def setup(rows):
            return jax.block_until_ready({setup})
        def action(rows, given):
            return jax.block_until_ready({action})
        action(10, setup(10))
        given = setup({ROWS})
        before = kilobytes("VmRSS")
        action({ROWS}, given)
        print((kilobytes("VmHWM") - before) * 1024)
        """)
    )


def making(options):
    return (
        f"jtbe.init(0, dict(t=jtbe.TableSpec(rows, 128, {options})), optimizer=jtbe.optim.sgd(1))"
    )


@linux
@quick.parametrize(
    ("options", "row_bytes"),
    [
        ("", 512),
        ("initializer=jax.nn.initializers.normal(0.1)", 512),
        ("dtype='float8_e4m3fn'", 130),
        ("dtype='bfloat16', initializer=jax.nn.initializers.normal(0.1)", 256),
    ],
)
def test_making_a_table_needs_little_more_than_the_table(options, row_bytes):
    assert 0.95 < peak_bytes("None", making(options)) / (ROWS * row_bytes) < 1.25


@linux
@pytest.mark.parametrize(("name", "row_bytes"), [("int8", 132), ("fp16", 256)])
@pytest.mark.slow
def test_quantizing_needs_little_more_than_its_result(name, row_bytes):
    peak = peak_bytes(making("dtype='float8_e4m3fn'"), f"jtbe.quant.quantize(given, {name!r})")
    assert 0.9 < peak / (ROWS * row_bytes) < 1.25


@linux
@pytest.mark.parametrize("platform", ["cpu"] + ["cuda"] * backends.has_gpu())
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
