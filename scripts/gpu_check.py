"""Checks jtbe on a real NVIDIA GPU. It needs no network, and with a wheel no build tools.

    python scripts/gpu_check.py --quick dist/jtbe-*.whl --movielens ml-latest-small
    python scripts/gpu_check.py dist/jtbe-*.whl --steps suite

--quick runs selfcheck, movielens, kernels and spread, and ends within eight minutes. Any other step
ends within ten. Each verdict is printed and added to verdicts.txt as it comes, and all output to
log.txt. The exit status is 1 if a step failed or was stopped. docs/gpu.md describes the steps.

This Python needs JAX for CUDA, flax, optax, orbax-checkpoint, xxhash and pytest. Wheels of those
that it lacks or has too old may be given after jtbe's. They are unpacked, and nothing is installed.
"""

import argparse
import collections
import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from gpu_steps import BUILD, PYTHON, ROOT, STAGE, Command, Parts, Skip, Steps, absent_build_tools

# The seconds that each may take, the most valuable first. The last gets all that is left.
QUICK = {"selfcheck": 60, "movielens": 90, "kernels": 240, "spread": math.inf}
QUICK_SECONDS = 465
STEP_SECONDS = 570
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
FURTHER = ["suite", *SANITIZERS, "large", "host", "sweep", "benchmark"]
# Parts of the suite, and a name for the three sanitizers.
OTHERS = ["build", "sort", "graphs", "sanitizer"]
# The emulator is slow, and is compiled first.
REHEARSAL_FACTOR = 4

_PROBE = """
import jax
gpu = jax.devices("cuda")[0]
print(gpu.compute_capability.replace(".", ""), gpu.device_kind)
"""
_FIND_JTBE = """
from importlib.util import find_spec
spec = find_spec("jtbe")
print(spec.origin if spec else "nowhere")
"""


class Record:
    """The folder of results. All is written at once, since the machine may go at any time."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder

    def add(self, text: str, also_to: str | None = None) -> None:
        print(text, end="", flush=True)
        for name in filter(None, ["log.txt", also_to]):
            with (self.folder / name).open("a", encoding="utf-8") as file:
                file.write(text)


def run_command(command: Command, deadline: float, record: Record) -> int | None:
    """Returns the exit status, or None if the deadline came first."""

    def copy(stream: IO[str], report: str | None) -> None:
        with stream:
            for line in stream:
                record.add(line, report)

    # In a group of its own, so that pytest's workers can be ended with it.
    process = subprocess.Popen(
        command.words,
        cwd=STAGE,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    streams = (process.stdout, command.report), (process.stderr, None)
    readers = [threading.Thread(target=copy, args=pair, daemon=True) for pair in streams]
    for reader in readers:
        reader.start()
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may never close its pipes.
        for reader in readers:
            reader.join(timeout=3)


class Tally:
    """What has come of a step's parts so far."""

    def __init__(self) -> None:
        self.commands_passed = self.tests_passed = 0
        self.failures: list[str] = []
        self.skips = collections.Counter[str]()
        self.stopped = False

    def add_tests(self, outcomes: str, is_stand_in: bool) -> None:
        for outcome, test, reason in map(json.loads, outcomes.splitlines()):
            if outcome == "failed":
                self.failures.append(test)
            elif outcome == "skipped":
                self.skips[reason] += 1
            elif not is_stand_in:
                self.tests_passed += 1

    @property
    def verdict(self) -> str:
        if self.failures:
            return "FAILED"
        if self.stopped:
            return "STOPPED"
        if not self.commands_passed and not self.tests_passed:
            return "skipped"
        return "passed with skips" if self.skips else "passed"

    def details(self) -> list[str]:
        lines = [f"tests passed: {self.tests_passed}"] if self.tests_passed else []
        lines += [f"failed: {failure}" for failure in self.failures]
        lines += [f"skipped ({count}): {reason}" for reason, count in self.skips.items()]
        if self.stopped:
            lines.append("stopped: it ran out of time")
        return lines


def run_step(parts: Parts, seconds: float, record: Record) -> Tally:
    tally, deadline = Tally(), time.monotonic() + seconds
    for part in parts:
        if isinstance(part, Skip):
            tally.skips[part.reason] += 1
            continue
        if tally.failures or tally.stopped:
            continue
        with tempfile.NamedTemporaryFile("r", prefix="jtbe-outcomes-") as outcomes:
            options = [f"--outcomes={outcomes.name}"] if part.is_pytest else []
            status = run_command(Command([*part.words, *options], part.report), deadline, record)
            tally.add_tests(outcomes.read(), part.is_stand_in)
        if status is None:
            tally.stopped = True
        elif status != 0 and not tally.failures:
            tally.failures.append(f"exit status {status}; log.txt has the output")
        elif status == 0 and not part.is_pytest:
            tally.commands_passed += 1
    return tally


def fill_stage(wheels: list[Path], builds: bool) -> None:
    """Puts the package to be checked there, unless an earlier run's is to be used again."""
    if not wheels and not builds:
        if not (STAGE / "jtbe").exists():
            sys.exit("error: there is nothing to check. Give a wheel, or add build to --steps.")
        return
    shutil.rmtree(STAGE, ignore_errors=True)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(STAGE)
    if builds:
        shutil.copytree(
            ROOT / "jtbe", STAGE / "jtbe", ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )


def set_environment(args: argparse.Namespace) -> None:
    paths = [str(STAGE), str(ROOT / "scripts"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["PYTHONUNBUFFERED"] = "1"
    os.environ.pop("PYTHONSAFEPATH", None)  # The benchmarks import from their own folder.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the GPU.
    os.environ["JAX_PLATFORMS"] = "cpu" if args.rehearse else "cuda,cpu"
    if args.movielens:
        os.environ["JTBE_MOVIELENS"] = str(args.movielens.resolve())


def require_usable_wheels(wheels: list[Path]) -> None:
    """Makes the check that pip would, since the wheels are only unpacked."""
    # pytest depends on this package, so it may have just come with the wheels.
    from packaging import tags, utils

    for wheel in wheels:
        try:
            *_, own_tags = utils.parse_wheel_filename(wheel.name)
        except utils.InvalidWheelFilename:
            sys.exit(f"error: {wheel.name} is no wheel's name. Keep the name it was built with.")
        if own_tags.isdisjoint(tags.sys_tags()):
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            sys.exit(
                f"error: {wheel.name} is not for Python {version} on this machine. Give one that "
                f"is: `make wheel PYTHON=python{version}` builds jtbe's."
            )


def require_stage_is_imported() -> None:
    """An editable install hooks into import, so the steps would check that and not the wheel."""
    found = subprocess.check_output([PYTHON, "-c", _FIND_JTBE], cwd=STAGE, text=True).strip()
    if not Path(found).resolve().is_relative_to(STAGE.resolve()):
        sys.exit(
            f"error: this Python imports jtbe from {found}, and not the package to be checked. "
            "Use a Python that has no editable install of jtbe."
        )


def find_gpu(record: Record) -> tuple[str, str]:
    """Returns the first GPU's architecture and name."""
    try:
        probe = subprocess.run([PYTHON, "-c", _PROBE], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        sys.exit("error: JAX did not start on the GPU within a minute. See what nvidia-smi says.")
    if probe.returncode != 0:
        record.add(probe.stderr)
        sys.exit("error: JAX finds no NVIDIA GPU. Without one, pass --rehearse.")
    architecture, name = probe.stdout.splitlines()[-1].split(maxsplit=1)
    return architecture, name


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "wheels",
        nargs="*",
        type=Path,
        metavar="WHEEL",
        help="jtbe's, and any others. Without jtbe's, --quick takes the newest in dist/, and a "
        "whole run builds the checkout",
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--quick", action="store_true", help="only the first four steps")
    choice.add_argument(
        "--steps",
        nargs="+",
        metavar="STEP",
        help=f"default: {', '.join([*QUICK, *FURTHER])}. Also: {', '.join(OTHERS)}",
    )
    add(
        "--movielens",
        type=Path,
        metavar="DIR",
        default=os.environ.get("JTBE_MOVIELENS") or None,
        help="GroupLens's ml-latest-small",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        default=BUILD / "results",
        help="default: build/gpu-check/results",
    )
    add("--rehearse", action="store_true", help="with no GPU: use the emulator and the CPU")
    add(
        "--time-factor",
        type=float,
        metavar="F",
        help=f"multiplies the time limits (default: 1, or {REHEARSAL_FACTOR} in a rehearsal)",
    )
    args = parser.parse_args(argv)

    # argparse gives --steps every word after it, the wheels too.
    args.wheels += [Path(word) for word in args.steps or () if word.endswith(".whl")]
    args.steps = [word for word in args.steps or () if not word.endswith(".whl")]
    known = [*QUICK, *FURTHER, *OTHERS]
    for name in args.steps:
        if name not in known:
            parser.error(f"unknown step {name!r}. Choose from {', '.join(known)}")
    for wheel in args.wheels:
        if str(wheel) in known:
            parser.error(f"{wheel} is a step. Write --steps {wheel}")
        if not wheel.exists():
            parser.error(f"{wheel} does not exist. `make wheel` builds jtbe's wheel into dist/")
        if not zipfile.is_zipfile(wheel):
            parser.error(f"{wheel} is not a wheel. `make wheel` builds jtbe's into dist/")
    own = [wheel for wheel in args.wheels if wheel.name.startswith("jtbe-")]
    if args.quick and not own:
        built = sorted(ROOT.glob("dist/jtbe-*.whl"), key=lambda path: path.stat().st_mtime)
        if not (own := built[-1:]):
            parser.error("--quick needs jtbe's wheel. Name it, or build it with `make wheel`")
        args.wheels += own
    if len(own) > 1:
        parser.error(f"give one wheel of jtbe, not {', '.join(wheel.name for wheel in own)}")
    if args.movielens and not (args.movielens / "ratings.csv").is_file():
        parser.error(f"{args.movielens} has no ratings.csv. Name the folder of ml-latest-small")
    if args.time_factor is None:
        args.time_factor = REHEARSAL_FACTOR if args.rehearse else 1
    if not 0 < args.time_factor < math.inf:
        parser.error("--time-factor must be positive")

    if args.quick:
        args.steps = list(QUICK)
    elif not args.steps:
        args.steps = [*QUICK, *FURTHER] if own else ["build", *QUICK, *FURTHER]
    if "build" in args.steps and own:
        parser.error("the build step would replace the wheel. Give one or the other")
    if "build" in args.steps and (absent := absent_build_tools()):
        parser.error(f"a build needs {', '.join(absent)}. Install what is missing, or give a wheel")
    if args.wheels and not own and "build" not in args.steps:
        parser.error("none of these wheels is jtbe's. Give that too, or add build to --steps")
    expanded = (SANITIZERS if name == "sanitizer" else [name] for name in args.steps)
    # Nothing else can run before the build.
    args.steps = sorted((name for names in expanded for name in names), key=lambda n: n != "build")
    return args


def main(argv: list[str] | None = None) -> int:
    started = time.monotonic()
    args = parse_args(argv)
    # An exit also ends the current step's processes, which the signal would not reach.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: terminated."))
    try:
        record = Record(args.out)
    except OSError as error:
        sys.exit(f"error: cannot write to {args.out}: {error.strerror}. Name another with --out.")
    fill_stage(args.wheels, builds="build" in args.steps)
    set_environment(args)
    sys.path.insert(0, str(STAGE))  # So that the steps find what other wheels bring.
    modules = "jax", "flax", "optax", "orbax", "xxhash", "pytest"
    if absent := [module for module in modules if not find_spec(module)]:
        sys.exit(
            f"error: this Python lacks {', '.join(absent)}. Install them, or give their wheels."
        )
    require_usable_wheels(args.wheels)
    require_stage_is_imported()
    architecture, gpu = (None, "") if args.rehearse else find_gpu(record)

    title = "Rehearsal: nothing runs on a GPU." if args.rehearse else f"On {gpu}."
    wheels = ", ".join(wheel.name for wheel in args.wheels) or f"what is in {STAGE}"
    summary = [f"{title} Checking {wheels}.\n"]
    record.add(summary[0], "verdicts.txt")
    steps, all_well = Steps(architecture), True
    for name in args.steps:
        record.add(f"\n== {name}\n")
        start, seconds = time.monotonic(), STEP_SECONDS * args.time_factor
        if args.quick:
            left = QUICK_SECONDS * args.time_factor - (start - started)
            seconds = min(QUICK[name] * args.time_factor, left)
        tally = run_step(getattr(steps, name)(), seconds, record)
        lines = [f"{name}: {tally.verdict} in {time.monotonic() - start:.0f} s", *tally.details()]
        summary.append("\n  ".join(lines) + "\n")
        record.add(summary[-1], "verdicts.txt")
        all_well &= tally.verdict not in ("FAILED", "STOPPED")
        if name == "build" and not all_well:
            break
    print(f"\n{''.join(summary)}The results are in {args.out}.")
    return 0 if all_well else 1


if __name__ == "__main__":
    sys.exit(main())
