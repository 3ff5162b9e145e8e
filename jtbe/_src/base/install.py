"""Checks the install on import. Its one error says what was found, what is needed and the fix."""

import importlib
import importlib.metadata
import re
from typing import NoReturn

# The oldest supported version of each dependency, as in pyproject.toml. JAX checks its own jaxlib.
NEEDED = {
    "jax": "0.10.2",
    "flax": "0.12.8",
    "optax": "0.2.9",
    "numpy": "2.0",
    "xxhash": "3.0",
    "orbax-checkpoint": "0.12",
    "tensorstore": "0.1.80",
    "protobuf": "6.33",
}
# The advice stops at the newest JAX that is tested. Flax can lag behind a new JAX, and then an
# upgrade of both fixes nothing.
_NEWEST_TESTED = {"jax": "0.12.1"}


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _raise_import_error(problem: str, fix: str) -> NoReturn:
    packages = ("jaxlib", *NEEDED)
    installed = ", ".join(f"{name} {_installed_version(name) or 'none'}" for name in packages)
    needed = ", ".join(f"{name}>={oldest}" for name, oldest in NEEDED.items())
    message = f"{problem}\n  Found: {installed}\n  Needed: {needed}\n  Run: {fix}"
    raise ImportError(message) from None


def _upgrade_command(packages: tuple[str, ...]) -> str:
    command = "pip install --upgrade"
    for name in packages:
        requirement = f"{name}>={NEEDED[name]}"
        if name in _NEWEST_TESTED:
            requirement += f",<={_NEWEST_TESTED[name]}"
        command += f" '{requirement}'"
    return command


def require(module: str, *packages: str) -> None:
    """Imports `module`, or raises an ImportError that says how to fix the install.

    `packages` are the keys of `NEEDED` that the module depends on. jtbe's own kernels have none.
    """
    for name in packages:
        version = _installed_version(name)
        # Some builds of a library come with no metadata. Then the import decides.
        if version and _parse_version(version) < _parse_version(NEEDED[name]):
            problem = f"{name} {version} is too old for jtbe."
            _raise_import_error(problem, _upgrade_command(packages))
    try:
        importlib.import_module(module)
    except Exception as error:  # Libraries that do not match each other can raise anything.
        cause = f"{type(error).__name__}: {error}"
        if packages:
            problem = f"jtbe could not import {module} ({cause})."
            _raise_import_error(problem, _upgrade_command(packages))
        _raise_import_error(
            f"jtbe's CPU kernels did not load ({cause}).",
            "`pip install .` in jtbe's folder, or `pip install -e .` to import it from there",
        )


require("jax", "jax", "numpy")
require("flax.nnx", "jax", "flax", "optax")
require("xxhash", "xxhash")
require("jtbe._cpu")
