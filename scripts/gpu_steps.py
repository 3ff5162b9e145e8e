"""What each step of the GPU check runs. gpu_check.py runs them and gives their verdicts."""

import importlib.metadata
import os
import shutil
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "gpu-check"
# The package under test. Commands run here, so that they do not import the checkout's.
STAGE = BUILD / "stage"
PYTHON = sys.executable
# How many of each module's tests the spread step keeps.
_SPREAD = 6
_MOST_WORKERS = 12
# Test modules that need the test extra's packages. They test no backend, or have a step of theirs.
_NEED_EXTRAS = "benchmark", "columns", "example", "export", "hashing", "loss_differential", "savers"


@dataclass(frozen=True)
class Command:
    """A program that a step runs."""

    words: list[str | Path]
    report: str | None = None  # A file of the results' folder that gets its standard output.
    is_pytest: bool = False
    # It stands in for a command that cannot run, so it can fail but proves nothing.
    is_stand_in: bool = False


@dataclass(frozen=True)
class Skip:
    """Something of a step that cannot run here."""

    reason: str


Action = Command | Skip


def _absent(*modules: str) -> list[Skip]:
    """Returns a skip for each of these modules that is not installed."""
    return [Skip(f"{module} is not installed") for module in modules if not find_spec(module)]


def absent_build_tools() -> list[str]:
    """Returns what the build step needs and this machine lacks."""
    programs = [program for program in ("cmake", "nvcc") if not shutil.which(program)]
    return programs if find_spec("nanobind") else ["nanobind", *programs]


class Steps:
    """Has a method for each step, which returns its actions. docs/gpu.md describes the steps.

    A rehearsal swaps the GPU for the emulator or the CPU.

    Args:
      architecture: the GPU's, such as "90". None is a rehearsal.
    """

    def __init__(self, architecture: str | None) -> None:
        self._architecture = architecture
        self._rehearse = architecture is None

    def _pytest(self, path: str, *options: str, under: tuple[str, ...] = ()) -> Command:
        """Returns a run of pytest. `under` is a command that wraps it."""
        backend = "emulated" if self._rehearse else "cuda"
        words = [*under, PYTHON, "-m", "pytest", "-v", "--tb=short", "-p", "live_outcomes"]
        return Command([*words, f"--backend={backend}", ROOT / path, *options], is_pytest=True)

    def _benchmark(self, script: str, report: str, *options: str) -> Command:
        return Command([PYTHON, ROOT / "benchmarks" / script, *options], report)

    def _backend_tests(self, *options: str) -> list[Action]:
        """Returns a run of every test module that this Python has the packages for."""
        workers = ["-n", "auto", f"--maxprocesses={_MOST_WORKERS}"] if find_spec("xdist") else []
        ignored = [f"--ignore-glob={ROOT}/tests/*/test_{name}.py" for name in _NEED_EXTRAS]
        skips = _absent("safetensors")
        if skips:
            ignored.append(f"--ignore={ROOT}/tests/migrate/test_migrate.py")
        # One module that cannot be imported must not keep the others from running.
        options = *options, "--continue-on-collection-errors"
        return [self._pytest("tests", *ignored, *workers, *options), *skips]

    def build(self) -> list[Action]:
        """Compiles the checkout's kernels for this GPU, with a wheel's settings."""
        nanobind = importlib.import_module("nanobind")
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": PYTHON,
            "nanobind_DIR": nanobind.cmake_dir(),
            "JTBE_CUDA": "ON",
            "JTBE_CUDA_ARCHITECTURES": f"{self._architecture or 90}-real",
        }
        generator = ["-GNinja"] if shutil.which("ninja") else []
        folder = BUILD / "cmake"
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        return [
            Command(["cmake", *generator, "-S", ROOT, "-B", folder, *definitions]),
            Command(["cmake", "--build", folder, "--parallel", str(os.cpu_count())]),
            Command(["cmake", "--install", folder, "--prefix", STAGE]),
        ]

    def selfcheck(self) -> list[Action]:
        return [Command([PYTHON, "-c", "import jtbe._cuda"]), Command([PYTHON, "-m", "jtbe"])]

    def movielens(self) -> list[Action]:
        if not os.environ.get("JTBE_MOVIELENS"):
            return [Skip("--movielens does not name a folder with GroupLens's ml-latest-small")]
        # The whole run uses the default device, which in a rehearsal is no CUDA kernel.
        tests = "ten_steps_match" if self._rehearse else "ten_steps_match or reference_figures"
        if skips := _absent("pandas", "tqdm"):
            return skips
        return [self._pytest("tests/project/test_example.py", "-k", tests)]

    def _gpu_kernels(self, report: str, *options: str) -> Command:
        emulated = ["--emulated", "--scale=0.0005"] if self._rehearse else []
        return self._benchmark("gpu_kernels.py", report, *emulated, *options)

    def kernels(self) -> list[Action]:
        return [self._gpu_kernels("kernels.md"), *_absent("torch")]

    def spread(self) -> list[Action]:
        return self._backend_tests("-m", "backend and not slow", f"--spread={_SPREAD}")

    def suite(self) -> list[Action]:
        return self._backend_tests("-m", "backend", "--exhaustive")

    def _sanitizer(self, tool: str) -> list[Action]:
        # Without XLA's pool, each buffer has bounds of its own.
        under = "env", "XLA_PYTHON_CLIENT_ALLOCATOR=platform"
        target = "tests/kernels/test_gpu.py", "-k", "every_kernel"
        if self._rehearse:
            alone = replace(self._pytest(*target, under=under), is_stand_in=True)
            return [alone, Skip("compute-sanitizer needs a GPU, so its target ran alone")]
        if not shutil.which("compute-sanitizer"):
            return [Skip("compute-sanitizer is not on the PATH")]
        options = [
            "--error-exitcode=1",
            "--kernel-name=kns=jtbe",
            "--target-processes=all",
            "--launch-timeout=0",  # Python takes a while to reach its first CUDA call.
            "--report-api-errors=no",  # JAX probes for features with calls that are meant to fail.
        ]
        under = *under, "compute-sanitizer", f"--tool={tool}", *options
        return [self._pytest(*target, under=under)]

    def memcheck(self) -> list[Action]:
        return self._sanitizer("memcheck")

    def racecheck(self) -> list[Action]:
        return self._sanitizer("racecheck")

    def synccheck(self) -> list[Action]:
        return self._sanitizer("synccheck")

    def sort(self) -> list[Action]:
        return [self._pytest("tests/kernels/test_gpu.py", "-k", "scratch_bound")]

    def graphs(self) -> list[Action]:
        return [self._pytest("tests/kernels/test_gpu.py", "-k", "replay")]

    def large(self) -> list[Action]:
        tests = f"2_to_the_31 and {'cpu' if self._rehearse else 'cuda'}"
        return [self._pytest("tests/kernels/test_scale.py", "-k", tests, "-m", "slow")]

    def host(self) -> list[Action]:
        tests = self._pytest("tests/kernels/test_gpu.py", "-k", "host_memory")
        version = importlib.metadata.version("jax")
        if not self._rehearse and version.startswith(("0.10.", "0.11.", "0.12.0")):
            return [tests, Skip(f"the benchmark of host tables needs JAX 0.12.1, not {version}")]
        options = ["--rounds=2", "--only", "steps", "growth"]
        if self._rehearse:
            options.append("--scale=0.01")
        return [tests, self._benchmark("host_tables.py", "host.md", *options)]

    def sweep(self) -> list[Action]:
        return [self._gpu_kernels("sweep.md", "--sweep")]

    def benchmark(self) -> list[Action]:
        """Adds what the kernels step leaves out: Adam on the published shape, and FBGEMM."""
        peers = {"torch": "torch", "fbgemm": "fbgemm_gpu"}
        installed = [name for name, module in peers.items() if find_spec(module)]
        options = ["--rounds=2", "--workloads", "h100", "--baselines", "jtbe", "jax", *installed]
        if installed:
            options.append(f"--peers={PYTHON}")
        options += ["--scale=0.01", "--cores=1"] if self._rehearse else ["--device=cuda"]
        return [self._benchmark("run.py", "benchmark.md", *options), *_absent(*peers.values())]
