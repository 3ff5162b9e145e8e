"""Lets jtbe's pytrees be arguments and results of a serialized `jax.export` program.

JAX stores the arrays' types itself. The static part of each pytree is written here, as JSON.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.inputs.raw import RawIds
from jtbe._src.layout.placements import Placement
from jtbe._src.layout.specs import Cache, Dynamic, FeatureSpec
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.ops import stored_names
from jtbe._src.ops.sparse_grad import SparseGrad
from jtbe._src.optimizers.record import Optimizer, Slot
from jtbe._src.tables.pytree import Tables

# The dataclasses that a static part may hold. Loading a program builds no others.
_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        Cache,
        Dynamic,
        FeatureSpec,
        Format,
        Layout,
        Optimizer,
        Placement,
        Slot,
        Stack,
        Table,
    )
}
_PASS_LEAVES = "Pass the tables as their leaves, from jax.tree.flatten, and unflatten them inside."


def _require_storable(layout: Layout) -> None:
    """Raises if the layout holds something that JSON cannot."""
    if layout.mesh_config is not None:
        raise ValueError(
            f"tables {layout} are on a mesh, whose devices cannot be serialized. {_PASS_LEAVES}"
        )
    for table in layout.tables.values():
        if callable(table.optimizer.learning_rate) or table.optimizer.update:
            what = (
                "an optax transformation" if table.optimizer.update else "a learning-rate schedule"
            )
            raise ValueError(
                f"table {table.name!r} has {what}, and a function cannot be serialized. "
                f"{_PASS_LEAVES}"
            )


def _encode(value: object) -> object:
    """Returns the JSON form of a pytree's static part. An object's one key tells its type."""
    if isinstance(value, Layout):
        _require_storable(value)
    if type(value) in _CLASSES.values():
        fields = stored_names.to_stored(value)
        return {type(value).__name__: {name: _encode(item) for name, item in fields.items()}}
    if isinstance(value, Mapping):
        return {"dict": {key: _encode(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    return value.item() if isinstance(value, np.generic) else value


def _decode(stored: object) -> object:
    """Returns the value that `_encode` was given."""
    if isinstance(stored, list):
        return tuple(_decode(item) for item in stored)
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "dtype":
        return jnp.dtype(content)
    items = {key: _decode(item) for key, item in content.items()}
    if kind == "dict":
        return items
    cls = _CLASSES.get(kind)
    if cls is not None and items.keys() <= set(stored_names.stored_names(cls).values()):
        with contextlib.suppress(KeyError):
            return cls(**stored_names.from_stored(cls, items))
    raise ValueError(
        "this program takes or returns tables as another version of jtbe describes them. Load it "
        "with that version, or export it again."
    )


def _refuse_gradient(static: object) -> NoReturn:
    # Its seal has a dtype of its own, on which JAX would fail with a KeyError.
    raise TypeError(
        "a SparseGrad cannot enter or leave a serialized program. Call jtbe.update in the same "
        "function, or return the arrays of grad.merged(table)."
    )


def register() -> None:
    """Tells JAX how to serialize each of the pytrees. Their names are a stored format."""
    for cls in (Jagged, Batch, RawIds, Tables):
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"jtbe.{cls.__name__}",
            serialize_auxdata=lambda static: json.dumps(_encode(static)).encode(),
            deserialize_auxdata=lambda data: _decode(json.loads(data)),
        )
    # JAX meets a gradient's id batches before the gradient itself.
    for refused in (SparseGrad, IdBatch):
        jax.export.register_pytree_node_serialization(
            refused,
            serialized_name=f"jtbe.{refused.__name__}",
            serialize_auxdata=_refuse_gradient,
            deserialize_auxdata=_refuse_gradient,
        )
