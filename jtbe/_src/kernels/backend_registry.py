"""Loads the native modules, and chooses the backend for a program's platform."""

import importlib
from collections.abc import Sequence

from jtbe._src.base import checks
from jtbe._src.base.logs import logger
from jtbe._src.inputs import bounds_check
from jtbe._src.kernels.backend import Backend
from jtbe._src.kernels.cuda_backend import CudaBackend
from jtbe._src.kernels.ffi_backend import FfiBackend
from jtbe._src.kernels.xla_backend import XlaBackend

cpu_module = importlib.import_module("jtbe._cpu")
cpu_module.set_warning_callback(bounds_check.warn)

# By name: the platform that each is lowered for, and the backend.
BACKENDS = {"cpu": ("cpu", FfiBackend("cpu", cpu_module.handlers(), "cpu"))}

# One of these is empty: what the CUDA kernels were built with, or why there are none.
cuda_build = cuda_problem = ""
try:
    _cuda = importlib.import_module("jtbe._cuda")
except ImportError as error:
    _cause = f"jtbe's CUDA kernels did not load ({error})"
    if isinstance(error, ModuleNotFoundError):
        _cause = "this jtbe was built without its CUDA kernels"
    cuda_problem = (
        f"{_cause}. Install a Linux wheel from `make wheel`, or run `JTBE_CUDA=pip pip install "
        "--force-reinstall --no-deps .` in jtbe's folder, which fetches NVIDIA's compiler. To run "
        "on the CPU instead, set JAX_PLATFORMS=cpu."
    )
else:
    _major, _minor = divmod(_cuda.cuda_version // 10, 100)
    cuda_build = f"built with CUDA {_major}.{_minor}"
    # JAX accepts a lowercase "cuda" here too, and then never registers the handlers.
    BACKENDS["cuda"] = "cuda", CudaBackend("cuda", _cuda, "CUDA")


def check(name: str) -> None:
    """Raises unless `name` is a value of the `backend` argument."""
    checks.known("backend", name, dict.fromkeys(["auto", "cpu", "cuda", "xla", *BACKENDS]))


def select(name: str, platforms: Sequence[str], for_export: bool) -> Backend:
    """Returns the backend for a program that is being lowered for these platforms."""
    if name == "xla" or (name == "auto" and not {"cpu", "cuda"} & set(platforms)):
        logger.debug("Using the xla backend for %s.", ", ".join(platforms))
        return XlaBackend(for_export)
    if for_export:
        raise ValueError(
            "jtbe's kernels cannot be exported. Export tables.with_backend('xla'), which uses only "
            "XLA's own operations."
        )
    (platform,) = platforms
    wanted = platform if name == "auto" else name
    if wanted == "cuda" and cuda_problem:
        raise RuntimeError(cuda_problem)
    served, backend = BACKENDS[wanted]
    if served != platform:
        extra = ", which needs jtbe's `cuda13` extra" if served == "cuda" else ""
        raise RuntimeError(
            f"these tables have backend={name!r}, but the program is for platform {platform!r}. "
            f"Use backend='auto', or run on a {served} device{extra}."
        )
    return backend
