"""`python -m jtbe`, and what a broken or partial install says."""

import tomllib

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement

import emulator
import jtbe
from jtbe import __main__ as cli
from jtbe._src.base import install
from jtbe._src.kernels import backend_registry
from support.paths import ROOT
from support.processes import python


def test_the_self_check_passes():
    result = python("-m", "jtbe")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"jax {jax.__version__}" in result.stdout
    assert "backend cpu: ok" in result.stdout


@pytest.mark.tools
def test_the_self_check_runs_each_backend_and_can_fail(monkeypatch, capsys):
    names = ["cpu", emulator.load().name] if emulator.available() else ["cpu"]
    monkeypatch.setattr(
        backend_registry, "BACKENDS", {name: backend_registry.BACKENDS[name] for name in names}
    )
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


BROKEN = {
    "old": (
        "m.version = lambda n, real=m.version: '0.9.2' if n == 'jax' else real(n)",
        "jax 0.9.2",
    ),
    "mismatched": ("sys.modules['flax.nnx'] = None", "could not import flax.nnx"),
}


@pytest.mark.parametrize(("breakage", "problem"), BROKEN.values(), ids=BROKEN)
def test_a_broken_install_says_so_once(breakage, problem):
    result = python("-c", f"import sys, importlib.metadata as m; {breakage}; import jtbe")
    assert result.stderr.count("Traceback") == 1
    message = result.stderr.partition("\nImportError: ")[2]
    assert problem in message
    assert f"numpy {np.__version__}" in message
    assert "Needed: jax>=0.10.2" in message
    assert "Run: pip install --upgrade 'jax>=0.10.2,<=0.12.1'" in message


def test_the_versions_checked_are_those_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    declared = [
        d.split(",")[0].split(">=") for d in project["project"]["dependencies"] if ">=" in d
    ]
    assert dict(declared) == install.NEEDED
    assert project["project"]["version"] == jtbe.__version__


def test_pip_skips_the_jax_that_flax_fails_on_and_accepts_the_advised_one():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (allowed,) = [r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "jax"]
    advised = install._NEWEST_TESTED["jax"]
    versions = [advised, "0.12.2", "0.12.2.1", "0.12.2.post1", "0.12.3"]
    assert list(allowed.filter(versions)) == [advised, "0.12.3"]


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
