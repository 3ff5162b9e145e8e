"""Checks the install on import. One error gives what was found, what is needed and the mend."""

import importlib
import importlib.metadata
import re
from typing import NoReturn

# As in pyproject.toml. JAX checks its own jaxlib.
NEEDED = {
    **{"jax": "0.10.2", "flax": "0.12.8", "optax": "0.2.9", "numpy": "2.0", "xxhash": "3.0"},
    **{"orbax-checkpoint": "0.12", "tensorstore": "0.1.80"},
}
# The newest tested. Flax can lag behind a new JAX, and then an upgrade of both mends nothing.
_TESTED = {"jax": ",<=0.12.1"}


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


def _refuse(problem: str, mend: str) -> NoReturn:
    found = ", ".join(f"{name} {_version(name) or 'none'}" for name in ("jaxlib", *NEEDED))
    needed = ", ".join(f"{name}>={least}" for name, least in NEEDED.items())
    raise ImportError(f"{problem}\n  Found: {found}\n  Needed: {needed}\n  Run: {mend}") from None


def _upgrade(*names: str) -> str:
    wanted = (f"'{name}>={NEEDED[name]}{_TESTED.get(name, '')}'" for name in names)
    return "pip install --upgrade " + " ".join(wanted)


def require(module: str, *packages: str) -> None:
    """Imports a module, which needs these packages."""
    for name in packages:
        # Some builds of Python's libraries come with no metadata, and the import will tell.
        if (found := _version(name)) and _numbers(found) < _numbers(NEEDED[name]):
            _refuse(f"{name} {found} is too old for jtbe.", _upgrade(*packages))
    try:
        importlib.import_module(module)
    except Exception as error:  # Libraries that do not match each other fail in any way.
        cause = f"{type(error).__name__}: {error}"
        if packages:
            _refuse(f"jtbe could not import {module} ({cause}).", _upgrade(*packages))
        _refuse(
            f"jtbe's CPU kernels did not load ({cause}).",
            "`pip install .` in jtbe's folder, or `pip install -e .` to import it from there",
        )


require("jax", "jax", "numpy")
require("flax.nnx", "jax", "flax", "optax")
require("xxhash", "xxhash")
require("jtbe._cpu")
