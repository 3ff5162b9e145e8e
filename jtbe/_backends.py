"""Which backend serves which platform."""

import importlib

from jtbe import _checks
from jtbe._native import NativeBackend

try:
    _cpu = importlib.import_module("jtbe._cpu")
except ImportError as error:
    raise ImportError(
        f"jtbe's CPU kernels did not load ({error}). Build them by running `pip install .` in "
        "jtbe's folder, or `pip install -e .` to import it from there."
    ) from None

# By name: the platform that each is lowered for, and the backend.
BACKENDS = {"cpu": ("cpu", NativeBackend("cpu", _cpu.handlers(), "cpu"))}


def check(name: str) -> None:
    _checks.known("backend", name, ("auto", *BACKENDS))


def select(name: str, platform: str) -> NativeBackend:
    """The backend for a program that is being lowered for `platform`."""
    wanted = platform if name == "auto" else name
    if wanted not in BACKENDS:
        raise RuntimeError(f"jtbe has no kernels for platform {platform!r}. Set JAX_PLATFORMS=cpu.")
    served, backend = BACKENDS[wanted]
    if served != platform:
        raise RuntimeError(
            f"these tables have backend={name!r}, but the program is for platform {platform!r}. "
            f"Use backend='auto', or put the tables on a {served} device."
        )
    return backend
