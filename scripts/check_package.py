"""Checks that the installed jtbe has its CUDA module, its licence notices and its type marker."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import pathlib
import sys
from collections.abc import Iterator

# Each file of dist-info/licenses, and words that show it to be the right text.
NOTICES = {
    "LICENSE": "Apache License",
    "third_party/nanobind.txt": "Wenzel Jakob",
    "third_party/robin-map.txt": "Thibaut Goetghebuer-Planchon",
    "third_party/xla-ffi.txt": "The OpenXLA Authors",
}
# Only the Linux wheels have the CUDA module, and only they link GCC's runtime.
LINUX_NOTICES = {
    "third_party/cuda-runtime.txt": "libcudart_static.a",
    "third_party/cccl.txt": "CUB's source code",
    "third_party/gcc-runtime.txt": "GCC RUNTIME LIBRARY EXCEPTION",
}


def _package_problems(with_cuda: bool) -> Iterator[str]:
    folder = pathlib.Path(importlib.import_module("jtbe").__file__).parent
    if "site-packages" not in folder.parts:
        yield f"jtbe is imported from {folder}, and not from an installed wheel"
    if not (folder / "py.typed").exists():
        yield "py.typed is missing"
    if with_cuda:
        # `import jtbe` goes on without this module, since the CPU does not need it.
        try:
            importlib.import_module("jtbe._cuda")
        except ImportError as error:
            yield f"the CUDA module does not load: {error}"
    elif importlib.util.find_spec("jtbe._cuda"):
        yield "--no-cuda was given, but there is a CUDA module"


def _notice_problems(notices: dict[str, str]) -> Iterator[str]:
    distribution = importlib.metadata.distribution("jtbe")
    listed = distribution.metadata.get_all("License-File", [])
    for name, words in notices.items():
        if words not in (distribution.read_text(f"licenses/{name}") or ""):
            yield f"licenses/{name} is missing, or does not contain {words!r}"
        if name not in listed:
            yield f"the metadata does not list {name}"


def main() -> str | None:
    """Returns the problems that were found, or None."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--no-cuda", action="store_true", help="the wheel has no CUDA module, as on macOS"
    )
    with_cuda = not parser.parse_args().no_cuda
    notices = NOTICES | LINUX_NOTICES if with_cuda else NOTICES
    problems = [*_package_problems(with_cuda), *_notice_problems(notices)]
    return "\n".join(f"error: {problem}" for problem in problems) or None


if __name__ == "__main__":
    sys.exit(main())
