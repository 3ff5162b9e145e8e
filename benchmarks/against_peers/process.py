"""Runs each library in a process of its own, and installs the peers.

Requests and replies are lines of JSON, since the two ends may be different Pythons.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_BENCHMARKS = _HERE.parent

# It is installed without its dependencies, among which is the build of FBGEMM for GPUs.
_TORCHREC = "torchrec==1.8.0"

Message = dict[str, object]


class Failure(Exception):
    """A process could not start, or ended without replying."""


class Process:
    """A script of this folder, confined to some cores, that answers requests."""

    def __init__(
        self, python: str, script: str, device: str, cores: int, is_peer: bool, first_core: int = 0
    ) -> None:
        paths = [str(_BENCHMARKS), os.environ.get("PYTHONPATH")]
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "OMP_NUM_THREADS": str(cores),
            "JAX_PLATFORMS": "cuda,cpu" if device == "cuda" else "cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The libraries share one GPU.
        }
        if is_peer:
            env["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for PyTorch's tensors.
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # The child inherits its cores from the start: libraries size their pools as they load.
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(allowed)[first_core : first_core + cores])
        try:
            self._process = subprocess.Popen(
                [python, _HERE / script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
                env=env,
            )
        except OSError as error:
            self._log.close()
            raise Failure(f"cannot run {python}: {error.strerror}") from None
        finally:
            os.sched_setaffinity(0, allowed)

    def ask(self, **request: object) -> Message:
        """Sends a request and returns the reply, or raises `Failure` if the process ends."""
        with suppress(BrokenPipeError):  # The log says why.
            print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise Failure(self._cause_of_exit())
        return json.loads(reply)

    def _cause_of_exit(self) -> str:
        """Prints the log of the ended process, and returns the line that best says why it ended."""
        status = self._process.wait()
        self._log.seek(0)
        log = self._log.read().strip()
        progress(log)
        if status == -signal.SIGKILL:
            return f"ended with status {status}; out of memory?"
        if status < 0 or not log:
            return f"ended with status {status}"
        errors = [line for line in log.splitlines() if "Error" in line.partition(":")[0]]
        return (errors or log.splitlines())[-1]

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Ends the process, and closes its pipes and its log."""
        self.kill()
        with suppress(BrokenPipeError), self._log, self._process:
            pass


def answer(serve: Callable[[Iterator[Message]], Iterator[Message]]) -> None:
    """Runs the child's end of a `Process`. `serve` yields one reply for each request."""
    # Libraries print too, so replies get the real stdout to themselves.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        for reply in serve(map(json.loads, sys.stdin)):
            print(json.dumps(reply), file=replies, flush=True)


def install_peers() -> str:
    """Returns the Python of an environment that holds requirements.txt, making it if need be."""
    folder = _BENCHMARKS.parent / "build/peers"
    python = folder / "bin/python"
    wanted = _HERE / "requirements.txt"
    installed = folder / "requirements.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        progress(f"Installing the peers into {folder}")
        try:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True, stdout=sys.stderr)
            pip = [python, "-m", "pip", "install", "--quiet", "-r", wanted]
            subprocess.run(pip, check=True, stdout=sys.stderr)
            subprocess.run([*pip[:-2], "--no-deps", _TORCHREC], check=True, stdout=sys.stderr)
        except subprocess.CalledProcessError:
            sys.exit(
                f"error: could not install {wanted}. Pass --peers with a Python that has those "
                "packages, or go without them: see --help."
            )
        installed.write_text(wanted.read_text())
    return str(python)


def progress(message: str) -> None:
    """Prints to stderr, so that stdout holds only the results."""
    print(message, file=sys.stderr, flush=True)
