"""Builds the CPU kernels into programs of their own, in build/piped."""

import os
import pathlib
import shutil
from typing import NamedTuple

import jax

from support.compiling import digest, in_parallel, run_once

HERE = pathlib.Path(__file__).parent
FFI = HERE.parents[1] / "ffi"
FOLDER = FFI.parent / "build" / "piped"
FLAGS = ["-std=c++20", "-O1", "-fno-math-errno", "-Wall", "-Wextra", "-Werror", f"-I{FFI}"]
FLAGS += ["-isystem", jax.ffi.include_dir()]
KERNELS = sorted(FFI.glob("cpu/*_kernels.cc"))
HANDLERS = sorted(set(FFI.glob("cpu/*.cc")) - {*KERNELS, FFI / "cpu/module.cc"})
CLANG = os.environ.get("JTBE_CLANG") or shutil.which("clang++-16") or "clang++"
CHECKS = ["-gline-tables-only", "-fno-sanitize-recover=all"]
# With their inlining, the checked kernels would take twenty times as long to compile. The handlers
# know only the baseline, so that copy gets this machine's widest instructions.
CHECKED_KERNELS = ["-DJTBE_ISA=baseline", "-march=native", "-O0", "-Dalways_inline=", "-Dflatten="]


class Build(NamedTuple):
    """A compiler with its flags, and further flags for each copy of the kernels."""

    compiler: list[str]
    kernel_copies: list[list[str]]


BUILDS = {
    "neon": Build(
        ["aarch64-linux-gnu-g++", "-static", "-DJTBE_HAS_NEON"],
        [
            ["-O3", "-DJTBE_ISA=neon", "-DJTBE_NEON"],
            ["-O0", "-Dalways_inline=", "-DJTBE_ISA=baseline"],
        ],
    ),
    "asan": Build(
        [CLANG, *CHECKS, "-fsanitize=address,undefined,fuzzer-no-link"], [CHECKED_KERNELS]
    ),
    "tsan": Build([CLANG, *CHECKS, "-fsanitize=thread"], [CHECKED_KERNELS]),
}


def _compile(compiler, sources, flags=()):
    """Compiles some sources as one translation unit, and returns the object file."""
    *others, last = sources
    command = [*compiler, *FLAGS, *flags, "-c", last]
    for source in others:
        command += ["-include", source]
    headers = sorted([*FFI.glob("common/*.h"), *FFI.glob("cpu/*.h"), *HERE.glob("*.h")])
    texts = [path.read_text() for path in (*sources, *headers)]
    return run_once(command, FOLDER / digest(command, texts))


def program(name, main="server"):
    """Returns the path of `main`, "server" or "fuzzer", as one of BUILDS."""
    compiler, kernel_copies = BUILDS[name]
    units = [([source], flags) for source in KERNELS for flags in kernel_copies]
    # The handlers are one unit, since XLA's header is about half of the time that each takes.
    units += [(HANDLERS, []), ([HERE / f"{main}.cc"], [])]
    objects = in_parallel(lambda unit: _compile(compiler, sources=unit[0], flags=unit[1]), units)
    link = [*compiler, *objects]
    if main == "fuzzer":
        link.append("-fsanitize=fuzzer")
    return run_once(link, FOLDER / digest(link))
