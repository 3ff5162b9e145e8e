"""Compiles the CUDA sources for the host, in build/emulator."""

import fcntl
import os
import pathlib
import shutil
import sys
from typing import NamedTuple

import jax

from support.compiling import digest, in_parallel, run_once

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parent.parent
COMPILER = os.environ.get("JTBE_EMULATOR_CXX", "g++")
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"]
FLAGS += ["-ffp-contract=off"]  # As nvcc is told.
FLAGS += ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
FLAGS += ["-I.", "-include", "emulator.h", "-isystem", jax.ffi.include_dir()]
# These make the compiler report every load and store, to memory.cc.
CHECKED = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]

_UNCHECKED_SOURCES = ["simt.cc", "memory.cc", "runtime.cc"]
_UNCHECKED_SOURCES += ["cuda/initialize.cc", "cuda/mailbox.cc", "cuda/tuning.cc"]
_KERNELS = sorted({path.name for path in ROOT.glob("ffi/cuda/*.cu")} - {"sort.cu"})
_CHECKED_SOURCES = [f"cuda/{name}" for name in (*_KERNELS, "handlers.cc")]


class Edit(NamedTuple):
    """Replaces the one occurrence of `old` in a file of ffi/."""

    file: str
    old: str
    new: str


def available():
    return sys.platform == "linux" and shutil.which(COMPILER) is not None


def _texts():
    """Returns every file's text by its path in a build folder, where stand-ins replace CUDA's."""
    texts = {}
    for folder in (ROOT / "ffi", HERE, HERE / "include"):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".h", ".cc", ".cu", ".cuh") and "cpu" not in path.parts[-2:]:
                texts[str(path.relative_to(folder))] = path.read_text()
    return texts


def _source_folder(edits):
    """Returns a folder that holds the sources with these edits, and writes it if need be."""
    texts = _texts()
    for file, old, new in edits:
        assert texts[file].count(old) == 1, f"{file} must hold {old!r} exactly once"
        texts[file] = texts[file].replace(old, new)
    folder = ROOT / "build" / "emulator" / digest(texts, COMPILER, FLAGS, jax.__version__)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "written").exists():
            for file, text in texts.items():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_text(text)
            (folder / "written").touch()
    return folder


def library(edits=(), also_recompiled=()):
    """Builds the emulator, and returns the path of its shared library.

    Args:
      edits: changes to the sources.
      also_recompiled: a change to a header reaches these sources and those that are edited
        themselves. The others keep the objects of the build with no edits.
    """
    plain_folder, edited_folder = _source_folder(()), _source_folder(edits)
    recompiled = {edit.file for edit in edits}.union(also_recompiled)

    def compile_source(source):
        folder = edited_folder if source in recompiled else plain_folder
        checks = CHECKED if source in _CHECKED_SOURCES else []
        command = [COMPILER, *FLAGS, *checks, "-xc++", "-c", source]
        return run_once(command, folder / f"{source}.o", cwd=folder)

    # The linker keeps the first copy of an inline function. That must be the unchecked one of the
    # C++ library's functions, and the edited one of jtbe's.
    edited_first = sorted(_CHECKED_SOURCES, key=lambda source: source not in recompiled)
    objects = in_parallel(compile_source, [*_UNCHECKED_SOURCES, *edited_first])
    link = [COMPILER, "-shared", "-Wl,-z,defs,-Bsymbolic", *objects]
    return run_once(link, edited_folder / f"{digest(link)}.so")
