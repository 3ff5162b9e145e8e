"""The benchmarks run, on tiny workloads, and report a library that is wrong."""

import dataclasses
import json
import os
import re
import sys

import dynamic
import host_tables
import jax
import model_life
import off_table
import pytest
import run
import serving
import sharded
import variants

from against_itself import harness, planner_fit, two_devices
from against_peers import training, two_processes
from against_peers.baseline import BASELINES
from against_peers.report import Machine
from common import kernel_times, timing, workloads
from support import quick
from support.paths import ROOT
from support.processes import python

pytestmark = [
    pytest.mark.tools,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux"),
]

BENCHMARKS = ROOT / "benchmarks"
TINY = ["--scale=0.002", "--rounds=1"]
SKEWED = ["--workloads", "skewed"]

FAULTY = """
from against_peers.jax_baselines import PlainJax

class WrongOutput(PlainJax):
    def lookup(self, batch):
        return super().lookup(batch) * 1.01

class ForgetsState(PlainJax):
    def step(self, batch):
        self.tables["sum"] *= 0
        return super().step(batch)
"""


@pytest.fixture(autouse=True)
def _less_work(monkeypatch):
    """In this process, gives each workload two tables and each turn only its least calls."""
    shrunk = [
        dataclasses.replace(workload, rows=workload.rows[:2], lengths=workload.lengths[:2])
        for workload in workloads.WORKLOADS
    ]
    monkeypatch.setattr(workloads, "WORKLOADS", shrunk)
    monkeypatch.setattr(run, "WORKLOADS", shrunk)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setenv("XLA_FLAGS", quick.XLA_FLAGS)


@pytest.fixture
def machine(monkeypatch):
    """Stands in for the probe of the device, which takes a process."""
    machine = Machine(cores=1, name="stand-in", memory=10**10, copy_bandwidth=1e9, version="")
    monkeypatch.setattr(training, "probe", lambda device, cores: machine)
    return machine


def test_the_main_command(tmp_path):
    record = tmp_path / "record.json"
    options = ["--scale=0.002", "--rounds=2", "--cores=1", "--json", record]
    options += ["--workloads", "dlrm", "h100", "--contestants", "jtbe", "jax"]
    done = python(BENCHMARKS / "run.py", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| Workload | jtbe | jax | jtbe's share of copy |" in done.stdout

    (machine,) = json.loads(record.read_text())["machines"]
    comparisons = machine["races"]
    assert [each["workload"] for each in comparisons] == ["dlrm", "h100 sgd", "h100 adam"]
    for comparison in comparisons:
        for entry in comparison["entries"].values():
            assert entry["status"] == "ok"
            assert all(len(samples) >= 8 for samples in entry["seconds"].values())


def test_the_limit_and_the_chart(machine, tmp_path, capsys):
    argv = [*TINY, "--cores=1", "--workloads", "many", "--baselines", "limit", "jax"]
    assert run.main([*argv, f"--chart={tmp_path}/chart.svg"]) == 0
    assert re.search(r"\| many \| [\d.]+ / [\d.]+ \|", capsys.readouterr().out)
    assert "plain JAX" in (tmp_path / "chart.svg").read_text()


def test_wrong_and_missing_baselines_are_reported(machine, tmp_path, monkeypatch, capsys):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setitem(BASELINES, "skewed", "faulty:WrongOutput")
    monkeypatch.setitem(BASELINES, "forgetful", "faulty:ForgetsState")
    argv = [*TINY, "--cores=1", "--workloads", "uniform", "--peers", str(tmp_path / "no-python")]
    assert run.main([*argv, "--baselines", "skewed", "forgetful", "torch"]) == 1
    out = capsys.readouterr().out
    assert "| uniform | wrong | wrong | failed |" in out
    assert "- skewed, uniform: wrong (step output: off by" in out
    assert "- forgetful, uniform: wrong (updated rows: off by" in out
    assert "- torch, uniform: failed (cannot run" in out


def test_baselines_that_do_not_fit_together_still_take_turns(machine):
    # Room for the tables once, but not with the margin that staying loaded asks for.
    machine.memory = 1.5 * workloads.workload_named("uniform", 0.002).table_bytes
    argv = ["--scale=0.002", "--rounds=2", "--cores=1", "--baselines", "jax"]
    assert run.main([*argv, "--workloads", "uniform"]) == 0
    assert len(machine.comparisons[0].entries["jax"].seconds["step"]) >= 8

    with pytest.raises(SystemExit, match=r"h100 take .* --scale"):
        run.main([*argv, "--workloads", "h100"])


def test_serving(capsys):
    serving.main([*TINY, "--alone"])
    assert "| uniform | int4 | 1 |" in capsys.readouterr().out


# The first cell of one row that each benchmark prints.
ROWS = {
    "rows": "20,000",
    "vbe": "onehot",
    "optimizers": "cowclip",
    "dtypes": "float8_e4m3fn",
    "outputs": "dlrm",
    "long_bag": "two, by rows",
    "shapes": "ragged bags",
    "cores": "dim12",
    "nnx": "skewed",
    "fixed": "a lookup of 32 ids",
    "scaling": "step, ms",
    "hashing": "a list of ints",
    "model": "nnx.Embed, against jtbe",
    "hits": "lfu",
    "growth": "100,000",
    "steps": "host, with a cache",
}
AGAINST_ITSELF = variants.BENCHMARKS | off_table.BENCHMARKS | host_tables.BENCHMARKS


@pytest.mark.parametrize("name", AGAINST_ITSELF)
def test_a_benchmark_of_jtbe_against_itself(name, monkeypatch, capsys):
    if name == "outputs":  # It would compile twelve sharded programs, and long_bag has a mesh too.
        monkeypatch.setattr(jax, "device_count", lambda: 1)
    harness.main(AGAINST_ITSELF, "", [*TINY, "--only", name])
    assert f"\n| {ROWS[name]} |" in capsys.readouterr().out


def test_dynamic_tables_are_timed(capsys):
    dynamic.main([*TINY, "--alone", "--only", "steps", "from_raw", *SKEWED])
    out = capsys.readouterr().out
    assert re.search(r"\| skewed \| a tenth new \| \d+% \| [\d.]+ \| [\d.]+ \([\d.]+x\) \|", out)
    assert "\n| strings | dynamic | 4 |" in out


@pytest.mark.parametrize("name", model_life.BENCHMARKS)
def test_a_models_later_life_is_timed(name, monkeypatch, capsys):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(model_life.model_life, "DEFAULT_NAMES", ["skewed"])
    harness.main(model_life.BENCHMARKS, "", [*TINY, "--only", name])
    assert re.search(r"\n(\| skewed )?\| one device \|.* [\d.]+[x%] \|", capsys.readouterr().out)


def test_the_cache_hits_as_often_as_a_fully_associative_one():
    done = python(BENCHMARKS / "host_tables.py", "--scale=0.01", "--races", "hits")
    assert done.returncode == 0, done.stderr
    rates = re.findall(r"\| l[rf]u \| (\S+)% \| (\S+)% \|", done.stdout)
    assert [abs(float(ours) - float(ideal)) < 2 for ours, ideal in rates] == [True, True]


@pytest.mark.exhaustive
@pytest.mark.parametrize("script", [variants, off_table], ids=lambda script: script.__name__)
def test_a_script_runs_on_workloads_with_all_their_tables(script):
    done = python(script.__file__, *TINY, JAX_NUM_CPU_DEVICES="2")
    assert done.returncode == 0, done.stderr
    for name in script.BENCHMARKS:
        assert f"\n| {ROWS[name]} |" in done.stdout


@pytest.fixture
def two_cores():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("each of the two processes needs a core")


@pytest.mark.usefixtures("two_cores")
def test_a_step_on_two_processes_is_checked_and_timed(monkeypatch, capsys):
    monkeypatch.setattr(two_processes, "PLACEMENTS", ["rows"])
    sharded.main(["--scale=0.004", "--rounds=1", "--only", "processes", "--alone", *SKEWED])
    assert re.search(r"\| skewed \| rows( \| [\d.]+){3} \|", capsys.readouterr().out)


@pytest.mark.usefixtures("two_cores")
def test_two_devices_are_timed_against_one(monkeypatch, capsys):
    monkeypatch.setattr(two_devices, "FORMS", ["Batch"])
    monkeypatch.setattr(two_devices, "ON_A_MESH", ["table-wise"])
    sharded.main([*TINY, "--only", "devices", "compiling", *SKEWED])
    out = capsys.readouterr().out
    assert re.search(r"\| skewed \| Batch( \| [\d.]+ \([\d.]+x\)){2} \|", out)
    assert re.search(r"\n\| Batch \| [\d.]+ \(1.0x\) \|", out)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("two_cores")
def test_a_swap_is_timed_against_an_all_to_all(capsys):
    planner_fit.benchmark_collectives([workloads.workload_named("skewed", 0.01)], rounds=1)
    assert re.search(r"\| skewed \| [\d.]+ \| [\d.]+ \([\d.]+x\) \|", capsys.readouterr().out)


def test_the_fit_finds_the_weights_that_made_the_times(monkeypatch, capsys):
    nanoseconds = {"load": 0.5, "traffic": 3, "visits": 20, "routed": 7}

    def time_steps(workload, inputs, placement, pythons, rounds):
        parts = zip(planner_fit.PARTS, planner_fit.cost_parts(workload, placement), strict=True)
        return {"dict": sum(nanoseconds[name] * size for name, size in parts) / 1e6}

    monkeypatch.setattr(two_processes, "time_steps", time_steps)
    planner_fit.benchmark_weights(
        [workloads.workload_named(n, 0.01) for n in ("dlrm", "many")], rounds=1
    )
    out = capsys.readouterr().out
    for name, expected in nanoseconds.items():
        assert re.search(rf"\| {name} \| \S+ \| {expected} \|", out)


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
