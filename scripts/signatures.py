"""Prints every public name with its signature, as tests/project/signatures.txt pins them."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

MODULES = [
    "jtbe",
    "jtbe.optim",
    "jtbe.linen",
    "jtbe.quant",
    "jtbe.sharding",
    "jtbe.checkpoint",
    "jtbe.migrate",
]
# Users get these from a function, and never call their constructors.
OPAQUE = {"Changes", "Optimizer", "Plan", "SparseGrad", "Tables", "TrainState"}


class Entry(NamedTuple):
    """A public function, class, method or property. The signature is empty if it is not called."""

    name: str
    signature: str
    docstring: str


class _Unquoted(str):
    """A default that a signature shows without quotes."""

    __repr__ = str.__str__


def signature(function: Callable[..., object]) -> str:
    """Returns a signature without its annotations, and without the parameters that Flax adds."""
    hidden = {"self", "cls"}
    if inspect.isclass(function):
        hidden |= {"parent", "name"}
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if isinstance(default, type) and hasattr(default, "dtype"):
            default = _Unquoted(default.dtype.name)
        if parameter.name not in hidden:
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def _members(class_name: str, cls: type) -> Iterator[Entry]:
    """Yields a class's public methods and properties."""
    for key, member in vars(cls).items():
        # A member with no docstring is for jtbe's own use, and Flax adds `replace`.
        if key.startswith("_") or key == "replace" or not member.__doc__:
            continue
        name = f"{class_name}.{key}"
        if inspect.isfunction(member) or isinstance(member, classmethod):
            yield Entry(name, signature(getattr(cls, key)), inspect.cleandoc(member.__doc__))
        elif isinstance(member, property):
            yield Entry(name, "", inspect.cleandoc(member.__doc__))


def entries(module: ModuleType) -> Iterator[Entry]:
    """Yields a module's public functions and classes, each class followed by its members."""
    for key in module.__all__:
        value = getattr(module, key)
        if inspect.ismodule(value):
            continue
        if key in OPAQUE:
            call = ""
        elif type(value).__module__.startswith("flax"):
            call = signature(value.__init__)  # The signature of an NNX class is its metaclass's.
        else:
            call = signature(value)
        name = f"{module.__name__}.{key}"
        yield Entry(name, call, inspect.getdoc(value) or "")
        if inspect.isclass(value):
            yield from _members(name, value)


def signatures() -> str:
    """Returns each public name with its signature, one per line."""
    lines = []
    for module in map(importlib.import_module, MODULES):
        lines += [f"{entry.name}{entry.signature}\n" for entry in entries(module)]
    return "".join(lines)


if __name__ == "__main__":
    print(signatures(), end="")
