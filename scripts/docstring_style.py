"""A Griffe extension that fits jtbe's docstrings and classes to the site's API reference."""

import re
from typing import Any

import griffe
from signatures import OPAQUE

_NO_BREAK_SPACE = "\u00a0"
# The fields of these classes are described for jtbe's developers, and are not public.
_PRIVATE_FIELDS = OPAQUE - {"Plan", "TrainState"}


def _in_google_style(docstring: str) -> str:
    """Returns a docstring in which Griffe finds the examples and the items with several names."""
    docstring = re.sub(r"^Example:$", "Examples:", docstring, flags=re.MULTILINE)
    # Griffe would read the item "b1, b2: ..." as the name "b1," with the type "b2".
    return re.sub(
        r"^  \w+(, \w+)+:",
        lambda item: item[0].replace(", ", "," + _NO_BREAK_SPACE),
        docstring,
        flags=re.MULTILINE,
    )


class DocstringStyle(griffe.Extension):
    """Griffe calls these hooks as it reads the package."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _in_google_style(obj.docstring.value)

    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        # Flax makes a dataclass of a Linen module, which gives it its signature.
        if "flax.linen.Module" in map(str, cls.bases):
            decorator = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(decorator, lineno=None, endlineno=None))

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.name in OPAQUE:
            cls.members.pop("__init__", None)
        if cls.name in _PRIVATE_FIELDS and cls.docstring:
            cls.docstring.value = re.sub(r"Attributes:\n(  .*\n?)+", "", cls.docstring.value)
