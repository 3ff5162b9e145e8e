"""`python -m jtbe`, and what a broken or partial install says."""

import jax
import numpy as np
import pytest

import emulator
import jtbe
from jtbe import __main__ as cli
from jtbe import _backends
from processes import python


def test_the_self_check_passes():
    result = python("-m", "jtbe")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"jax {jax.__version__}" in result.stdout
    assert "backend cpu: ok" in result.stdout


def test_the_self_check_runs_each_backend_and_can_fail(monkeypatch, capsys):
    names = ["cpu"] + [emulator.load().name for _ in range(emulator.available())]
    monkeypatch.setattr(_backends, "BACKENDS", {name: _backends.BACKENDS[name] for name in names})
    assert cli.main() == 0
    assert capsys.readouterr().out.count(": ok on") == len([*names, "xla"])
    real = jtbe.optim.rowwise_adagrad
    monkeypatch.setattr(jtbe.optim, "rowwise_adagrad", lambda rate, eps: real(rate * 1.01, eps))
    assert cli.main() == 1
    assert "backend cpu: MISMATCH" in capsys.readouterr().out


LOWER_FOR_CUDA = """
import jax, jtbe
tables = jtbe.init(0, {"t": jtbe.TableSpec(2, 2)}, optimizer=jtbe.optim.sgd(1))
traced = jax.jit(jtbe.lookup).trace(tables, {"t": jax.numpy.array([1])})
traced.lower(lowering_platforms=("cuda",))
"""


@pytest.mark.parametrize(
    ("module", "message"),
    [("_cpu", "pip install ."), ("_cuda", "JTBE_CUDA=pip pip install")],
)
def test_missing_kernels_say_what_to_install(module, message):
    result = python("-c", f"import sys; sys.modules['jtbe.{module}'] = None" + LOWER_FOR_CUDA)
    assert result.returncode != 0
    assert message in result.stderr.split("Error: ")[-1]


def test_a_backend_never_serves_another_platform():
    tables = jtbe.init(0, {"t": jtbe.TableSpec(2, 2)}, optimizer=jtbe.optim.sgd(1), bounds="ignore")
    traced = jax.jit(jtbe.lookup).trace(tables, {"t": np.array([1])})
    assert "jtbe_cpu_lookup" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "jtbe_cpu" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    traced = jax.jit(jtbe.lookup).trace(tables.with_backend("cpu"), {"t": np.array([1])})
    with pytest.raises(RuntimeError, match="the program is for platform 'tpu'"):
        traced.lower(lowering_platforms=("tpu",))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(RuntimeError, match=r"CUDA|cuda"):
        jtbe.init(0, {"t": jtbe.TableSpec(2, 2)}, optimizer=jtbe.optim.sgd(1), backend="cuda")
