"""The names under which the fields of jtbe's static dataclasses are stored.

Exported programs hold these dataclasses as JSON, and users' pickles hold them too.
A field that is renamed in the code keeps its old name there, and gets a line here. A new field
needs a default, which it takes in whatever was stored without it.
"""

import dataclasses
from collections.abc import Mapping

from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.optimizers.record import Optimizer

# For each class, the stored name of each field that has another name in the code.
_STORED_NAMES: dict[type, dict[str, str]] = {
    Layout: {"mesh_config": "grid"},
    Stack: {"has_bfloat16_slots": "narrow_slots"},
}
# For each kind of optimizer, the stored name of each setting that has another name in the code.
_STORED_SETTINGS = {
    "counter_adagrad": {"adjustment_ub": "coefficient"},
    "cowclip": {"weight_norm_coefficient": "coefficient"},
    "lars": {"trust_coefficient": "coefficient"},
}


def _with_settings_renamed(fields: dict, *, to_stored: bool) -> dict[str, object]:
    """Returns an optimizer's fields with its settings under their stored names, or back."""
    names = _STORED_SETTINGS.get(fields["kind"], {})
    if not to_stored:
        names = {stored: name for name, stored in names.items()}
    settings = sorted((names.get(name, name), value) for name, value in fields["settings"])
    return fields | {"settings": tuple(settings)}


def stored_names(cls: type) -> dict[str, str]:
    """Returns the stored name of each of a dataclass's fields, by its name in the code."""
    renamed = _STORED_NAMES.get(cls, {})
    return {field.name: renamed.get(field.name, field.name) for field in dataclasses.fields(cls)}


def to_stored(value: object) -> dict[str, object]:
    """Returns the fields of a dataclass by their stored names."""
    fields = {stored: getattr(value, name) for name, stored in stored_names(type(value)).items()}
    if isinstance(value, Optimizer):
        return _with_settings_renamed(fields, to_stored=True)
    return fields


def from_stored(cls: type, stored: Mapping[str, object]) -> dict[str, object]:
    """Returns the fields of a `cls` by their names in the code, and drops all else in `stored`.

    Raises:
      KeyError: if `stored` lacks a field that has no default.
    """
    names, fields = stored_names(cls), {}
    for field in dataclasses.fields(cls):
        if names[field.name] not in stored and field.default is not dataclasses.MISSING:
            fields[field.name] = field.default
        else:
            fields[field.name] = stored[names[field.name]]
    if cls is Optimizer:
        return _with_settings_renamed(fields, to_stored=False)
    return fields
