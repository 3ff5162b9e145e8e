"""Gives a wheel the licence notices of the outside code that is compiled into it.

This is a metadata provider for scikit-build-core, so it runs in the build's own environment and
copies each text from the package that is being compiled. `JTBE_NOTICES` names the components. It is
set for the wheels that are distributed; another build may use a CUDA toolkit with no licence file.
"""

import importlib.metadata
import json
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

_FOLDER = pathlib.Path("third_party")


class Component(NamedTuple):
    """Outside code in a module: a function that reads its notice, and its SPDX licences."""

    read_notice: Callable[[], str]
    licenses: tuple[str, ...]


def _from_metadata(package: str) -> str:
    """Returns the licence file of an installed Python package."""
    text = importlib.metadata.distribution(package).read_text("licenses/LICENSE")
    if text is None:
        raise FileNotFoundError(f"{package} has no licenses/LICENSE in its metadata")
    return text


def _from_header(package: str, header: str) -> str:
    """Returns the comment that opens a header, for code that has no licence file of its own."""
    path = importlib.metadata.distribution(package).locate_file(f"{package}/{header}")
    comment, end, _ = path.read_text(encoding="utf-8").partition("*/")
    if not comment.startswith("/*") or "Copyright" not in comment:
        raise FileNotFoundError(f"{path} does not open with a copyright notice")
    return f"{comment}{end}\n"


def _toolchain() -> pathlib.Path:
    return pathlib.Path(os.environ["JTBE_TOOLCHAIN"])


def _from_conda(package: str) -> str:
    """Returns the licence file of a package of the toolchain, which conda keeps in its cache."""
    for path in _toolchain().glob(f"conda-meta/{package}-*.json"):
        record = json.loads(path.read_text(encoding="utf-8"))
        notice = pathlib.Path(record["extracted_package_dir"], "info/licenses/LICENSE")
        if record["name"] == package and notice.exists():
            return notice.read_text(encoding="utf-8")
    raise FileNotFoundError(
        f"conda's cache has no licence for the {package} of {_toolchain()}. If the cache was "
        "cleaned, delete that folder, and the next build will fetch it again"
    )


def _gcc_exception() -> str:
    path = _toolchain() / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION"
    return path.read_text(encoding="utf-8")


COMPONENTS = {
    "nanobind": Component(lambda: _from_metadata("nanobind"), ("BSD-3-Clause",)),
    "robin-map": Component(
        lambda: _from_header("nanobind", "ext/robin_map/include/tsl/robin_map.h"), ("MIT",)
    ),
    # jtbe's own LICENSE is the full text that this notice refers to.
    "xla-ffi": Component(
        lambda: _from_header("jaxlib", "include/xla/ffi/api/ffi.h"), ("Apache-2.0",)
    ),
    "cuda-runtime": Component(
        lambda: _from_conda("cuda-cudart-static"),
        ("LicenseRef-NVIDIA-End-User-License-Agreement",),
    ),
    # CUB, and the parts of Thrust and libcu++ that it includes. Thrust has code from Boost.
    "cccl": Component(
        lambda: _from_conda("cccl"),
        ("BSD-3-Clause", "Apache-2.0", "Apache-2.0 WITH LLVM-exception", "BSL-1.0"),
    ),
    # libstdc++ and libgcc. Their exception lets a program that links them keep its own terms.
    "gcc-runtime": Component(_gcc_exception, ()),
}


def dynamic_metadata(
    settings: Mapping[str, object], project: Mapping[str, object]
) -> dict[str, str | list[str]]:
    """Writes the notices into the source tree, and returns the licence fields of `[project]`."""
    licenses, files = ["Apache-2.0"], ["LICENSE"]
    for name in os.environ.get("JTBE_NOTICES", "").split():
        component = COMPONENTS[name]
        path = _FOLDER / f"{name}.txt"
        _FOLDER.mkdir(exist_ok=True)
        path.write_text(component.read_notice(), encoding="utf-8")
        licenses += component.licenses
        files.append(path.as_posix())
    return {"license": " AND ".join(dict.fromkeys(licenses)), "license-files": files}


def dynamic_wheel(settings: Mapping[str, object]) -> dict[str, bool]:
    """Returns the fields in which a wheel may differ from the sdist, which has no outside code."""
    return {"license": True, "license-files": True}
