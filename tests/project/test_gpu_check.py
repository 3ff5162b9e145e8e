"""The GPU check's verdicts. Its steps are rehearsed by hand, with `--rehearse`."""

import os
import pathlib
import sys
import time
import zipfile

import gpu_check
import gpu_steps
import pytest
from gpu_steps import Command, Skip

pytestmark = [
    pytest.mark.tools,
    pytest.mark.skipif(sys.platform != "linux", reason="the check needs Linux"),
]

TESTS = """
import time, pytest
def test_good(): pass
def test_absent(): pytest.skip("no such thing")
def test_bad(): assert 2 + 2 == 5
def test_slow(): time.sleep(600)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "STAGE", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(pathlib.Path(gpu_check.__file__).parent))
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    (tmp_path / "test_some.py").write_text(TESTS)
    record = gpu_check.Record(tmp_path / "out")
    return lambda *actions, seconds=120: gpu_check.run_step(list(actions), seconds, record)


def python(code, **options):
    return Command([sys.executable, "-c", code], **options)


def pytest_on(names, **options):
    words = [sys.executable, "-m", "pytest", "-p", "live_outcomes", "test_some.py", "-k", names]
    return Command(words, is_pytest=True, **options)


@pytest.mark.parametrize(
    ("actions", "verdict", "detail"),
    [
        ([pytest_on("good")], "passed", "tests passed: 1"),
        ([pytest_on("absent")], "skipped", "skipped (1): no such thing"),
        ([pytest_on("good or absent")], "passed with skips", "skipped (1): no such thing"),
        ([pytest_on("good or bad")], "FAILED", "failed: test_some.py::test_bad"),
        ([pytest_on("nothing")], "FAILED", "exit status 5"),
        ([pytest_on("good", is_stand_in=True), Skip("no GPU")], "skipped", "no GPU"),
        ([python("exit(3)"), python("")], "FAILED", "exit status 3"),
    ],
)
def test_verdicts(run, actions, verdict, detail):
    tally = run(*actions)
    assert tally.verdict == verdict
    assert detail in " ".join(tally.details())


def test_a_step_that_overruns_is_stopped_with_its_children_and_keeps_its_output(run, tmp_path):
    code = (
        "import subprocess as s; child = s.Popen(['sleep', '600']); print(child.pid); child.wait()"
    )
    tally = run(python(code, report="pid.txt"), python("open('ran', 'w')"), seconds=5)
    assert tally.verdict == "STOPPED"
    assert not (tmp_path / "ran").exists()
    status = pathlib.Path("/proc", (tmp_path / "out/pid.txt").read_text().strip(), "status")
    time.sleep(1)
    assert not status.exists() or "zombie" in status.read_text()


def test_a_failure_before_an_overrun_is_kept(run, tmp_path):
    assert run(pytest_on("bad or slow"), seconds=15).verdict == "FAILED"
    assert "assert (2 + 2) == 5" in (tmp_path / "out/log.txt").read_text()


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """Runs the script in `tmp_path`, and undoes what it does to this process."""
    monkeypatch.setattr(gpu_check, "STAGE", tmp_path / "stage")
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *args: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "MOVIE" not in k})
    return lambda *words: gpu_check.main([*words, "--rehearse", f"--out={tmp_path / 'out'}"])


def wheel_without_jtbe(folder, name="jtbe-1-py3-none-any.whl"):
    with zipfile.ZipFile(folder / name, "w") as archive:
        archive.writestr("from_the_wheel.py", "")
    return str(folder / name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("jtbe-1-py3-none-any.whl", "imports jtbe from .*, and not the package to be checked"),
        ("jtbe-1-cp39-cp39-linux_x86_64.whl", "is not for Python 3.* `make wheel PYTHON="),
        ("jtbe-new.whl", "is no wheel's name"),
    ],
)
def test_no_step_runs_on_the_wrong_package(rehearse, tmp_path, name, message):
    with pytest.raises(SystemExit, match=message):
        rehearse(wheel_without_jtbe(tmp_path, name), "--steps", "sort")
    assert not (tmp_path / "out/verdicts.txt").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["suite"], "Write --steps suite"),
        (["jtbe-absent.whl"], "does not exist"),
        (["--steps", "build"], "cmake, nvcc. Install"),
    ],
)
def test_a_refused_command_keeps_the_last_package(
    rehearse, tmp_path, monkeypatch, capsys, words, message
):
    monkeypatch.setattr(gpu_steps.shutil, "which", lambda program: None)
    (kept := tmp_path / "stage/jtbe/kernels").mkdir(parents=True)
    with pytest.raises(SystemExit):
        rehearse(*words)
    assert message in capsys.readouterr().err
    assert kept.exists()


def test_tests_that_need_an_absent_package_are_a_skip(monkeypatch):
    monkeypatch.setattr(gpu_steps, "find_spec", lambda module: module != "safetensors")
    tests, skip = gpu_steps.Steps(None).suite()
    assert f"--ignore={gpu_steps.ROOT}/tests/migrate/test_migrate.py" in tests.words
    assert skip == Skip("safetensors is not installed")


def test_each_verdict_is_written_before_the_next_step(rehearse, tmp_path, monkeypatch, capsys):
    verdicts = tmp_path / "out/verdicts.txt"
    steps = {
        "selfcheck": [python("import from_the_wheel")],
        "kernels": [python(f"assert 'movielens: skipped' in open({str(verdicts)!r}).read()")],
        "spread": [python("exit(1)")],
    }
    for name, actions in steps.items():
        monkeypatch.setattr(gpu_check.Steps, name, lambda self, actions=actions: actions)
    monkeypatch.setattr(gpu_check, "require_stage_is_imported", lambda: None)
    assert rehearse("--quick", wheel_without_jtbe(tmp_path)) == 1
    lines = [
        line.split(" in ")[0] for line in verdicts.read_text().splitlines()[1:] if line[0] != " "
    ]
    assert lines == ["selfcheck: passed", "movielens: skipped", "kernels: passed", "spread: FAILED"]
    assert "nothing runs on a GPU" in capsys.readouterr().out
