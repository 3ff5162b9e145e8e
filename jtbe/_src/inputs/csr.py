"""Turns every form of input into parts: checked arrays, each with one output."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.inputs import frames, host_arrays, output_layout, variable_batch
from jtbe._src.inputs.jagged import Batch, Jagged
from jtbe._src.inputs.output_layout import OutputBlock
from jtbe._src.layout.structure import Layout

Inputs = Batch | Mapping[str, Any]

# kMaxIds in ffi/common/call.h.
MAX_IDS = INT32_MAX - (1 << 16)

# What int8 output adds to a row for its scale and bias: two float32 if pooled, else two float16.
POOLED_INT8_BYTES, UNPOOLED_INT8_BYTES = 8, 4

# The types of cotangent that the kernels read as they are.
_KERNEL_DTYPES = jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IdBatch:
    """A Batch, or one entry of a dict.

    Any leading axes are shards, so a part stays valid when `vmap` or `scan` stacks it.
    """

    ids: Any  # int32
    offsets: Any  # int32 [..., bags + 1]. None if the bags are the last axis of ids.
    weights: Any  # float32 like ids, or None
    features: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    pooled: bool = dataclasses.field(metadata={"static": True})
    batch_sizes: Any = dataclasses.field(default=None, metadata={"static": True})
    # The axis of ids that a mesh may split, counted from the end. Zero if there is none.
    example_axis: int = dataclasses.field(default=0, metadata={"static": True})
    # Which table of one stack each feature reads, where that differs between devices. All the
    # parts of a call have this, or none.
    tables: Any = None

    @property
    def table_indices(self) -> Any:
        """`tables`, without any axes from vmap."""
        return self.tables.reshape(-1, len(self.features))[0]

    @property
    def edges(self) -> list[int]:
        """Each feature's first bag in a shard, and the end, in a part with offsets."""
        return variable_batch.edges(
            len(self.features), self.offsets.shape[-1] - 1, self.batch_sizes
        )

    def dims(self, layout: Layout) -> list[int]:
        return [layout.table_of(feature).dim for feature in self.features]

    def widths(self, layout: Layout) -> list[int]:
        """Each feature's, in the output that users see."""
        extra = POOLED_INT8_BYTES if self.pooled else UNPOOLED_INT8_BYTES
        return [dim + extra * (layout.output_dtype == np.uint8) for dim in self.dims(layout)]

    def output_shape(self, layout: Layout) -> tuple[int, ...]:
        """That of the kernels' output."""
        return self._shape(self.dims(layout))

    def output_type(self, layout: Layout) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.output_shape(layout), layout.lookup_dtype)

    def output_blocks(self, dims: Sequence[int]) -> list[OutputBlock]:
        """Returns where the bags lie in a pooled output of these dims. It needs offsets."""
        if self.batch_sizes is None:
            return output_layout.of_one_batch_size(self.edges[1], dims)
        return output_layout.of_variable_batch_sizes(self.batch_sizes, self.edges, dims)

    def _shape(self, dims: list[int]) -> tuple[int, ...]:
        if not self.pooled:
            return (*self.ids.shape, dims[0])
        if self.offsets is None:
            return (*self.ids.shape[:-1], dims[0])
        last = self.output_blocks(dims)[-1]
        width = last.start + last.width
        if self.batch_sizes is None:
            return (*self.ids.shape[:-1], last.bags, width)
        return (*self.ids.shape[:-1], width)

    def public_shape(self, layout: Layout) -> tuple[int, ...]:
        """The output's shape as users see it, with shards and bags on one axis."""
        shape = self._shape(self.widths(layout))
        if not self.pooled or self.offsets is None:
            return shape
        return (math.prod(shape),) if self.batch_sizes else (math.prod(shape[:-1]), shape[-1])


def _array(value: Any, what: str) -> Any:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        raise TypeError(f"{what} is a list, which jit takes apart. Pass an array or a jtbe.Jagged.")
    try:
        return np.asarray(value)
    except ValueError:
        raise TypeError(
            f"{what} has rows of different lengths. Use jtbe.Jagged.from_lists."
        ) from None


def as_int32(value: Any, what: str, noun: str = "id") -> Any:
    """Narrows integers without letting a large one wrap round into a table."""
    if not isinstance(value, jax.Array) and frames.holds(value):
        return host_arrays.integers(value, what, noun)
    array = _array(value, what)
    if isinstance(array, jax.Array) and array.dtype == np.int32:
        return array
    if not isinstance(array, jax.core.Tracer):
        return host_arrays.to_int32(np.asarray(array), what, noun)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{what}: {noun}s must be integers, not {array.dtype}.")
    if not np.can_cast(array.dtype, np.int32):
        # Both ends lie outside every table, so such ids are reported as bad.
        low = max(np.iinfo(array.dtype).min, -INT32_MAX)
        array = jnp.clip(array, low, INT32_MAX)
    return array.astype(np.int32)


def _weights(value: Any, ids: Any, what: str) -> Any:
    if value is None:
        return None
    weights = _array(value, what)
    if not (jnp.issubdtype(weights.dtype, jnp.floating) or weights.dtype.kind in "iub"):
        raise TypeError(f"{what}: weights must be real numbers, not {weights.dtype}.")
    if weights.shape != ids.shape:
        raise ValueError(
            f"{what}: weights have shape {weights.shape} but values have shape {ids.shape}. "
            "Give one weight an id."
        )
    return weights.astype(np.float32)


def _ragged_id_batch(
    bags: Jagged | Batch, features: tuple[str, ...], pooled: bool, what: str
) -> IdBatch:
    ids = as_int32(bags.values, what)
    offsets = as_int32(bags.offsets, what, "offset")
    if ids.ndim not in (1, 2) or offsets.ndim != ids.ndim or offsets.shape[:-1] != ids.shape[:-1]:
        raise ValueError(
            f"{what}: values have shape {ids.shape} and offsets {offsets.shape}. They must be "
            "[capacity] and [bags + 1], or [shards, capacity] and [shards, bags + 1]."
        )
    count = offsets.shape[-1]
    sizes: Any = getattr(bags, "batch_sizes", None)
    if sizes is not None:
        variable_batch.edges(len(features), count - 1, sizes)
    elif count == 0 or (count - 1) % len(features):
        raise ValueError(
            f"{what}: {count:,} offsets do not fit {len(features)} feature(s). There must be "
            "features * batch size + 1, the first being 0."
        )
    weights = _weights(bags.weights, ids, what)
    return IdBatch(ids, offsets, weights, features, pooled, sizes, -2 if ids.ndim == 2 else 0)


def _batch_id_batch(layout: Layout, batch: Batch) -> IdBatch:
    features = tuple(layout.features if batch.features is None else batch.features)
    if not features:
        raise ValueError("the Batch names no features. Name some, or pass features=None for all.")
    for feature in features:
        checks.known("feature", feature, layout.features)
    unpooled = [f for f in features if layout.features[f].pooling is None]
    pooled = [f for f in features if layout.features[f].pooling is not None]
    if pooled and unpooled:
        raise ValueError(
            f"the Batch mixes pooled feature {pooled[0]!r} with unpooled feature {unpooled[0]!r}. "
            "Look them up in two Batches, with features=, or pass a dict."
        )
    for feature in unpooled:
        dim, first_dim = layout.table_of(feature).dim, layout.table_of(unpooled[0]).dim
        if dim != first_dim:
            raise ValueError(
                f"the Batch's unpooled features {unpooled[0]!r} (dim {first_dim}) and {feature!r} "
                f"(dim {dim}) cannot share an output. Use two Batches, or pass a dict."
            )
    what = f"feature {features[0]!r}" if len(features) == 1 else "the Batch"
    return _ragged_id_batch(batch, features, bool(pooled), what)


def _entry_id_batch(layout: Layout, feature: str, value: Any) -> IdBatch:
    what = f"feature {feature!r}"
    pooled = layout.features[feature].pooling is not None
    if frames.is_sparse(value):
        value = Jagged.from_lists(value)
    if isinstance(value, Jagged):
        return _ragged_id_batch(value, (feature,), pooled, what)
    if isinstance(value, Batch):
        raise TypeError(f"{what} holds a Batch. Use a jtbe.Jagged, or pass the Batch by itself.")
    ids = as_int32(value, what)
    return IdBatch(ids, None, None, (feature,), pooled and ids.ndim > 1, example_axis=-ids.ndim)


def to_id_batches(layout: Layout, inputs: Inputs) -> tuple[IdBatch, ...]:
    """Checks names, shapes and dtypes. A dict's parts come in order of name."""
    if isinstance(inputs, Batch):
        return (_batch_id_batch(layout, inputs),)
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs must be a jtbe.Batch or a dict by feature, such as "
            f"{{{next(iter(layout.features))!r}: ids}}, not a {type(inputs).__name__}."
        )
    for feature in inputs:
        checks.known("feature", feature, layout.features)
    return tuple(_entry_id_batch(layout, feature, inputs[feature]) for feature in sorted(inputs))


def detached(id_batches: Sequence[IdBatch]) -> tuple[IdBatch, ...]:
    """Returns the parts with copies of their host arrays, which a data loader may fill again."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.array(x), tuple(id_batches))


def to_output(
    layout: Layout, inputs: Inputs, id_batches: Sequence[IdBatch], arrays: Sequence[Any]
) -> Any:
    """Gives the parts' outputs the form of the input."""
    shaped = [
        array.reshape(id_batch.public_shape(layout))
        for id_batch, array in zip(id_batches, arrays, strict=True)
    ]
    if isinstance(inputs, Batch):
        return shaped[0]
    return {id_batch.features[0]: array for id_batch, array in zip(id_batches, shaped, strict=True)}


def from_cotangent(
    layout: Layout, inputs: Inputs, id_batches: Sequence[IdBatch], cotangent: Any
) -> tuple[Any, ...]:
    """The inverse of `to_output`, with checks. None stands for an output that was not used."""
    if isinstance(inputs, Batch):
        given = {"the Batch": cotangent}
    else:
        names = [id_batch.features[0] for id_batch in id_batches]
        if not isinstance(cotangent, Mapping) or set(cotangent) != set(names):
            found = list(cotangent) if isinstance(cotangent, Mapping) else type(cotangent).__name__
            raise ValueError(
                f"the cotangent must be a dict with the output's keys {names}, not {found}. "
                "Give None for a feature that should not be trained."
            )
        given = {f"feature {name!r}": cotangent[name] for name in names}
    result = []
    for id_batch, (what, value) in zip(id_batches, given.items(), strict=True):
        if value is not None:
            value = _array(value, f"the cotangent of {what}")
            if not jnp.issubdtype(value.dtype, jnp.floating):
                raise TypeError(f"the cotangent of {what} must be floats, not {value.dtype}.")
            if value.shape != id_batch.public_shape(layout):
                raise ValueError(
                    f"the cotangent of {what} has shape {value.shape}, but its output has shape "
                    f"{id_batch.public_shape(layout)}."
                )
            if value.dtype not in _KERNEL_DTYPES:
                value = value.astype(np.float32)
            value = value.reshape(id_batch.output_shape(layout))
        result.append(value)
    return tuple(result)


def as_float32(cotangents: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(None if y is None else y.astype(np.float32) for y in cotangents)
