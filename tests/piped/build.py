"""Builds the CPU kernels into programs of their own, in build/piped."""

import concurrent.futures
import fcntl
import hashlib
import os
import pathlib
import shutil
import subprocess

import jax

HERE = pathlib.Path(__file__).parent
FFI = HERE.parents[1] / "ffi"
FLAGS = ["-std=c++20", "-O1", "-fno-math-errno", "-Wall", "-Wextra", "-Werror", f"-I{FFI}"]
FLAGS += ["-isystem", jax.ffi.include_dir()]
KERNELS = FFI / "cpu/step_kernels.cc", FFI / "cpu/read_kernels.cc"
HANDLERS = [FFI / f"cpu/{name}.cc" for name in ("handlers", "plan", "read", "update")]
CLANG = os.environ.get("JTBE_CLANG") or shutil.which("clang++-16") or "clang++"
CHECKS = ["-gline-tables-only", "-fno-sanitize-recover=all"]
# With their inlining, the checked kernels would take twenty times as long to compile.
CHECKED_KERNELS = ["-DJTBE_ISA=baseline", "-march=native", "-O0", "-Dalways_inline=", "-Dflatten="]
# Each is a compiler, and further flags for each copy of the kernels. The handlers know only the
# baseline, so that copy gets this machine's widest instructions.
BUILDS = {
    "neon": (
        ["aarch64-linux-gnu-g++", "-static", "-DJTBE_HAS_NEON"],
        [
            ["-O3", "-DJTBE_ISA=neon", "-DJTBE_NEON"],
            ["-O0", "-Dalways_inline=", "-DJTBE_ISA=baseline"],
        ],
    ),
    "asan": (
        [CLANG, *CHECKS, "-fsanitize=address,undefined,fuzzer-no-link"],
        [CHECKED_KERNELS],
    ),
    "tsan": ([CLANG, *CHECKS, "-fsanitize=thread"], [CHECKED_KERNELS]),
}


def program(name, main="server"):
    """The path of `main`, as that build."""
    compiler, copies = BUILDS[name]
    units = [[source, *flags] for source in KERNELS for flags in copies]
    units += [[source] for source in (*HANDLERS, HERE / f"{main}.cc")]
    headers = sorted([*FFI.glob("common/*.h"), *FFI.glob("cpu/*.h")])
    folder = FFI.parent / "build" / "piped"
    folder.mkdir(parents=True, exist_ok=True)

    def make(command, sources=()):
        """Runs it unless its result is there, under a name that follows from its inputs."""
        texts = [path.read_text() for path in sources]
        result = folder / hashlib.sha256(repr((command, texts)).encode()).hexdigest()[:16]
        with open(f"{result}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Test processes share one build.
            if not result.exists():
                subprocess.run([*command, "-o", f"{result}.partial"], check=True)
                os.rename(f"{result}.partial", result)
        return result

    def compile_one(unit):
        own = [HERE / "request.h"] * (unit[0].parent == HERE)
        return make([*compiler, *FLAGS, "-c", *unit], [unit[0], *headers, *own])

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, units))
    return make([*compiler, *objects, *["-fsanitize=fuzzer"] * (main == "fuzzer")])
