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

from gpu_steps import BUILD, PYTHON, ROOT, STAGE, Action, Command, Skip, Steps, absent_build_tools

# The steps of --quick, the most valuable first, and their seconds. The last gets all that is left.
QUICK = {"selfcheck": 60, "movielens": 90, "kernels": 240, "spread": math.inf}
QUICK_SECONDS = 465
STEP_SECONDS = 570
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
FURTHER = ["suite", *SANITIZERS, "large", "host", "sweep", "benchmark"]
# Steps that run only when named: the build, two subsets of the suite, and all three sanitizers.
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
        """Prints some text, and appends it to the log and perhaps to another file."""
        print(text, end="", flush=True)
        for name in filter(None, ["log.txt", also_to]):
            with (self.folder / name).open("a", encoding="utf-8") as file:
                file.write(text)


def run_command(command: Command, deadline: float, record: Record) -> int | None:
    """Runs a command, and returns its exit status, or None if the deadline came first."""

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
    readers = [
        threading.Thread(target=copy, args=(process.stdout, command.report), daemon=True),
        threading.Thread(target=copy, args=(process.stderr, None), daemon=True),
    ]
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
    """What has come of a step's actions so far."""

    def __init__(self) -> None:
        self.commands_passed = 0
        self.tests_passed = 0
        self.failures: list[str] = []
        self.skips = collections.Counter[str]()
        self.stopped = False

    def add_tests(self, outcomes: str, is_stand_in: bool) -> None:
        """Counts the outcomes that live_outcomes.py wrote."""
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
        """Returns the lines that follow the verdict."""
        lines = [f"tests passed: {self.tests_passed}"] if self.tests_passed else []
        lines += [f"failed: {failure}" for failure in self.failures]
        lines += [f"skipped ({count}): {reason}" for reason, count in self.skips.items()]
        if self.stopped:
            lines.append("stopped: it ran out of time")
        return lines


def run_step(actions: list[Action], seconds: float, record: Record) -> Tally:
    """Runs a step's commands until one fails or the time is up. Every skip is counted."""
    tally = Tally()
    deadline = time.monotonic() + seconds
    for action in actions:
        if isinstance(action, Skip):
            tally.skips[action.reason] += 1
            continue
        if tally.failures or tally.stopped:
            continue
        with tempfile.NamedTemporaryFile("r", prefix="jtbe-outcomes-") as outcomes:
            options = [f"--outcomes={outcomes.name}"] if action.is_pytest else []
            command = Command([*action.words, *options], action.report)
            status = run_command(command, deadline, record)
            tally.add_tests(outcomes.read(), action.is_stand_in)
        if status is None:
            tally.stopped = True
        elif status != 0 and not tally.failures:
            tally.failures.append(f"exit status {status}; log.txt has the output")
        elif status == 0 and not action.is_pytest:
            tally.commands_passed += 1
    return tally


def fill_stage(wheels: list[Path], builds: bool) -> None:
    """Puts the package to be checked in STAGE, unless an earlier run's is to be used again."""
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
    """Sets the variables that every step's commands inherit."""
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
            *_, wheel_tags = utils.parse_wheel_filename(wheel.name)
        except utils.InvalidWheelFilename:
            sys.exit(f"error: {wheel.name} is no wheel's name. Keep the name it was built with.")
        if wheel_tags.isdisjoint(tags.sys_tags()):
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            sys.exit(
                f"error: {wheel.name} is not for Python {version} on this machine. Give one that "
                f"is: `make wheel PYTHON=python{version}` builds jtbe's."
            )


def require_stage_is_imported() -> None:
    """Exits if the steps would import another jtbe, as an editable install would make them."""
    origin = subprocess.check_output([PYTHON, "-c", _FIND_JTBE], cwd=STAGE, text=True).strip()
    if not Path(origin).resolve().is_relative_to(STAGE.resolve()):
        sys.exit(
            f"error: this Python imports jtbe from {origin}, and not the package to be checked. "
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


def make_parser() -> argparse.ArgumentParser:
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
    return parser


def check_words(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Refuses an unknown step, and a wheel that is none."""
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


def find_jtbe_wheel(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Path | None:
    """Returns the wheel of jtbe that was named. For --quick, the default is the newest in dist/."""
    named = [wheel for wheel in args.wheels if wheel.name.startswith("jtbe-")]
    if len(named) > 1:
        parser.error(f"give one wheel of jtbe, not {', '.join(wheel.name for wheel in named)}")
    if named:
        return named[0]
    if not args.quick:
        return None
    built = list(ROOT.glob("dist/jtbe-*.whl"))
    if not built:
        parser.error("--quick needs jtbe's wheel. Name it, or build it with `make wheel`")
    return max(built, key=lambda path: path.stat().st_mtime)


def choose_steps(
    parser: argparse.ArgumentParser, args: argparse.Namespace, has_jtbe_wheel: bool
) -> list[str]:
    """Returns the steps to run, in order, once it is clear that they have a package to check."""
    if args.quick:
        names = list(QUICK)
    elif args.steps:
        names = args.steps
    else:
        names = [*QUICK, *FURTHER] if has_jtbe_wheel else ["build", *QUICK, *FURTHER]

    if "build" in names:
        if has_jtbe_wheel:
            parser.error("the build step would replace the wheel. Give one or the other")
        if absent := ", ".join(absent_build_tools()):
            parser.error(f"a build needs {absent}. Install what is missing, or give a wheel")
    elif args.wheels and not has_jtbe_wheel:
        parser.error("none of these wheels is jtbe's. Give that too, or add build to --steps")

    steps = []
    for name in names:
        if name == "build":
            steps.insert(0, name)  # Nothing else can run before it.
        elif name == "sanitizer":
            steps += SANITIZERS
        else:
            steps.append(name)
    return steps


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Parses and checks the command line, and fills in its defaults."""
    parser = make_parser()
    args = parser.parse_args(argv)
    # argparse gives --steps every word after it, the wheels too.
    args.wheels += [Path(word) for word in args.steps or () if word.endswith(".whl")]
    args.steps = [word for word in args.steps or () if not word.endswith(".whl")]
    check_words(parser, args)

    jtbe_wheel = find_jtbe_wheel(parser, args)
    if jtbe_wheel and jtbe_wheel not in args.wheels:
        args.wheels.append(jtbe_wheel)
    if args.movielens and not (args.movielens / "ratings.csv").is_file():
        parser.error(f"{args.movielens} has no ratings.csv. Name the folder of ml-latest-small")
    if args.time_factor is None:
        args.time_factor = REHEARSAL_FACTOR if args.rehearse else 1
    if not 0 < args.time_factor < math.inf:
        parser.error("--time-factor must be positive")
    args.steps = choose_steps(parser, args, has_jtbe_wheel=jtbe_wheel is not None)
    return args


def prepare_stage(args: argparse.Namespace) -> None:
    """Unpacks the wheels, and exits unless the steps will find them and all else that they need."""
    fill_stage(args.wheels, builds="build" in args.steps)
    set_environment(args)
    sys.path.insert(0, str(STAGE))  # So that the steps find what other wheels bring.
    modules = "jax", "flax", "optax", "orbax", "xxhash", "pytest"
    if absent := ", ".join(module for module in modules if not find_spec(module)):
        sys.exit(f"error: this Python lacks {absent}. Install them, or give their wheels.")
    require_usable_wheels(args.wheels)
    require_stage_is_imported()


def time_limit(step: str, args: argparse.Namespace, elapsed: float) -> float:
    """Returns the seconds that a step may take, when the run has taken `elapsed` so far."""
    if args.quick:
        return min(QUICK[step] * args.time_factor, QUICK_SECONDS * args.time_factor - elapsed)
    return STEP_SECONDS * args.time_factor


def main(argv: list[str] | None = None) -> int:
    started = time.monotonic()
    args = parse_args(argv)
    # An exit also ends the current step's processes, which the signal would not reach.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: terminated."))
    try:
        record = Record(args.out)
    except OSError as error:
        sys.exit(f"error: cannot write to {args.out}: {error.strerror}. Name another with --out.")
    prepare_stage(args)
    if args.rehearse:
        architecture, title = None, "Rehearsal: nothing runs on a GPU."
    else:
        architecture, gpu = find_gpu(record)
        title = f"On {gpu}."

    wheels = ", ".join(wheel.name for wheel in args.wheels) or f"what is in {STAGE}"
    summary = [f"{title} Checking {wheels}.\n"]
    record.add(summary[0], "verdicts.txt")
    steps = Steps(architecture)
    all_well = True
    for name in args.steps:
        record.add(f"\n== {name}\n")
        start = time.monotonic()
        actions = getattr(steps, name)()
        tally = run_step(actions, time_limit(name, args, elapsed=start - started), record)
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
