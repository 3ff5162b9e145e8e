"""The names under which the fields of jtbe's static dataclasses are stored.

Exported programs hold these dataclasses as JSON, and users' pickles hold them too.
A field that is renamed in the code keeps its old name there, and gets a line here.
"""

import dataclasses
from collections.abc import Mapping

from jtbe._src.layout.structure import Layout, Stack

# For each class, the stored name of each field that has another name in the code.
_STORED_NAMES: dict[type, dict[str, str]] = {
    Layout: {"mesh_config": "grid"},
    Stack: {"has_bfloat16_slots": "narrow_slots"},
}


def stored_names(cls: type) -> dict[str, str]:
    """Returns the stored name of each of a dataclass's fields, by its name in the code."""
    renamed = _STORED_NAMES.get(cls, {})
    return {field.name: renamed.get(field.name, field.name) for field in dataclasses.fields(cls)}


def to_stored(value: object) -> dict[str, object]:
    """Returns the fields of a dataclass by their stored names."""
    return {stored: getattr(value, name) for name, stored in stored_names(type(value)).items()}


def from_stored(cls: type, stored: Mapping[str, object]) -> dict[str, object]:
    """Returns the fields of a `cls` by their names in the code, and drops all else in `stored`."""
    return {name: stored[stored_name] for name, stored_name in stored_names(cls).items()}
