import importlib
import json
import re
import sys

import jax
import kernel_times
import pytest

from support import quick
from support.paths import ROOT
from support.processes import python

pytestmark = [
    pytest.mark.tools,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux"),
]

BENCHMARKS = ROOT / "benchmarks"
TINY = ["--scale", "0.002", "--cores", "1"]

FAULTY = """
from jax_contestants import PlainJax

class WrongOutput(PlainJax):
    def lookup(self, batch):
        return super().lookup(batch) * 1.01

class ForgetsState(PlainJax):
    def step(self, batch):
        self.tables["sum"] *= 0
        return super().step(batch)
"""


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("XLA_FLAGS", quick.XLA_FLAGS)
    return importlib.import_module("run")


def test_command(tmp_path):
    record = tmp_path / "record.json"
    command = [BENCHMARKS / "run.py", *TINY, "--rounds", "2", "--json", record]
    command += ["--workloads", "dlrm", "h100", "--contestants", "jtbe", "jax"]
    done = python(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| Workload | jtbe | jax | jtbe's share of copy |" in done.stdout

    (machine,) = json.loads(record.read_text())["machines"]
    assert [race["workload"] for race in machine["races"]] == ["dlrm", "h100 sgd", "h100 adam"]
    for race in machine["races"]:
        for entry in race["entries"].values():
            assert entry["status"] == "ok"
            assert all(len(samples) >= 8 for samples in entry["seconds"].values())


def test_variants():
    done = python(BENCHMARKS / "variants.py", "--scale", "0.002", "--rounds", "1")
    assert done.returncode == 0, done.stderr
    for row in ("20,000", "onehot", "cowclip", "float8_e4m3fn", "one device"):
        assert f"| {row} |" in done.stdout


GPU_TRACE = """
planes {
  name: "/device:GPU:0"
  lines { name: "XLA Ops" events { metadata_id: 1 duration_ps: 9000000 } }
  lines {
    name: "Stream #13(Compute,Memset)"
    events { metadata_id: 1 duration_ps: 4000000 }
    events { metadata_id: 2 duration_ps: 1000000 }
    events { metadata_id: 2 duration_ps: 2000000 }
    events { metadata_id: 3 duration_ps: 1000000 }
  }
  event_metadata { key: 1 value { id: 1 name: "void jtbe::cuda::LookupKernel<Float32>(Work)" } }
  event_metadata { key: 2 value { id: 2 name: "void cub::DeviceRadixSortOnesweepKernel<int>()" } }
  event_metadata { key: 3 value { id: 3 name: "Memset 0" } }
}
"""


def test_a_gpus_trace_gives_each_kernels_time():
    profile = jax.profiler.ProfileData.from_text_proto(GPU_TRACE)
    durations = kernel_times.durations(profile, "cuda")
    assert durations == {"lookup": [4e-6], "sort, onesweep": [1e-6, 2e-6], "memset": [1e-6]}


def test_host_tables():
    done = python(BENCHMARKS / "host_tables.py", "--scale=0.01", "--rounds=1")
    assert done.returncode == 0, done.stderr
    rates = re.findall(r"\| l[rf]u \| (\S+)% \| (\S+)% \|", done.stdout)
    assert [abs(float(ours) - float(ideal)) < 2 for ours, ideal in rates] == [True, True]
    for row in ("500,000", "host, with a cache"):
        assert f"| {row} |" in done.stdout


def test_off_the_table():
    done = python(BENCHMARKS / "off_table.py", "--scale=0.002", "--rounds=1")
    assert done.returncode == 0, done.stderr
    for row in (
        "ragged bags",
        "dim12",
        "skewed",
        "step, ms",
        "a list of ints",
        "nnx.Embed, against jtbe",
    ):
        assert f"| {row} |" in done.stdout


def test_the_limit_and_the_chart(run, tmp_path, capsys):
    argv = [*TINY, "--rounds=1", "--workloads", "many", "--contestants", "limit", "jax"]
    assert run.main([*argv, f"--chart={tmp_path}/chart.svg"]) == 0
    assert re.search(r"\| many \| [\d.]+ / [\d.]+ \|", capsys.readouterr().out)
    assert "plain JAX" in (tmp_path / "chart.svg").read_text()


def test_serving():
    done = python(BENCHMARKS / "serving.py", "--scale=0.002", "--rounds=1", "--alone")
    assert done.returncode == 0, done.stderr
    assert "| uniform | int4 | 1 |" in done.stdout


def test_wrong_and_missing_contestants_are_reported(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setitem(run.CONTESTANTS, "skewed", "faulty:WrongOutput")
    monkeypatch.setitem(run.CONTESTANTS, "forgetful", "faulty:ForgetsState")
    argv = [*TINY, "--workloads", "uniform", "--peers", str(tmp_path / "no-python")]
    assert run.main([*argv, "--contestants", "skewed", "forgetful", "torch"]) == 1
    out = capsys.readouterr().out
    assert "| uniform | wrong | wrong | failed |" in out
    assert "- skewed, uniform: wrong (step output: off by" in out
    assert "- forgetful, uniform: wrong (updated rows: off by" in out
    assert "- torch, uniform: failed (cannot run" in out


def test_contestants_that_do_not_fit_together_still_take_turns(run, monkeypatch):
    # Room for the tables once, but not with the margin that staying loaded asks for.
    machine = run.Machine(cores=1, name="small", memory=6_000_000, copy_bandwidth=1e9, version="")
    monkeypatch.setattr(run, "probe", lambda device, cores: machine)
    assert run.main([*TINY, "--workloads", "uniform", "--contestants", "jax", "--rounds", "2"]) == 0
    assert len(machine.races[0].entries["jax"].seconds["step"]) >= 8

    with pytest.raises(SystemExit, match=r"h100 take .* --scale"):
        run.main([*TINY, "--workloads", "h100", "--contestants", "jax"])
