"""Turns every form of input into id batches, and their outputs back into the form of the input.

For error messages, `what` names the input, such as "feature 'user'".
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, checks
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.types import Array, Cotangents
from jtbe._src.inputs import frames, host_arrays, output_layout, raw, variable_batch
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.frames import HostData
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.inputs.output_layout import OutputBlock
from jtbe._src.inputs.raw import RawIds
from jtbe._src.layout.structure import Layout

# What a lookup takes: a Batch, or a dict with each feature's ids.
Inputs = Batch | Mapping[str, Jagged | RawIds | HostData]

MAX_IDS = abi.MAX_IDS

# What int8 output adds to a row for its scale and bias: two float32 if pooled, else two float16.
POOLED_INT8_BYTES = 8
UNPOOLED_INT8_BYTES = 4

# The types of cotangent that the kernels read as they are.
_KERNEL_DTYPES = (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IdBatch:
    """Ids in CSR form that have one output: a Batch, or one entry of a dict.

    Any leading axes are shards, so an id batch stays valid when `vmap` or `scan` stacks it.

    Attributes:
      ids: int32 `[..., capacity]`. With no offsets, it has the shape that the user gave. They
        may be `RawIds`, which `ops/resolving.py` turns into rows before any other kernel runs.
      offsets: int32 `[..., bags + 1]`, by feature. None if each bag lies along the last axis of
        `ids`, or if the ids are not pooled and came with no offsets.
      weights: float32 of the shape of `ids`, or None.
      features: the features that it holds, in order.
      pooled: whether the output has one row per bag, and not one per id.
      batch_sizes: variable batch sizes, `[feature][rank]`, or None.
      example_axis: the axis of `ids` that a mesh may split, counted from the end. It is 0 if there
        is none.
      tables: which table of one stack each feature reads, int32 `[..., features]`, where that
        differs between devices. All the id batches of a call have this, or none has.
    """

    ids: Any  # It is None in the cotangent of an id batch.
    offsets: Array | None
    weights: Array | None
    features: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    pooled: bool = dataclasses.field(metadata={"static": True})
    batch_sizes: Sequence[Sequence[int]] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    example_axis: int = dataclasses.field(default=0, metadata={"static": True})
    tables: Any = None

    @property
    def table_indices(self) -> jax.Array:
        """`tables` without any axes that `vmap` has added, `[features]`."""
        return self.tables.reshape(-1, len(self.features))[0]

    @property
    def edges(self) -> list[int]:
        """Each feature's first bag in a shard, and then the number of bags. It needs offsets."""
        assert self.offsets is not None
        num_bags = self.offsets.shape[-1] - 1
        return variable_batch.edges(len(self.features), num_bags, self.batch_sizes)

    def dims(self, layout: Layout) -> list[int]:
        """Returns the dim of each feature's table."""
        return [layout.table_of(feature).dim for feature in self.features]

    def widths(self, layout: Layout) -> list[int]:
        """Returns each feature's width in the output that users see, with any scale and bias."""
        if layout.output_dtype != np.uint8:
            return self.dims(layout)
        extra = POOLED_INT8_BYTES if self.pooled else UNPOOLED_INT8_BYTES
        return [dim + extra for dim in self.dims(layout)]

    def output_shape(self, layout: Layout) -> tuple[int, ...]:
        """Returns the shape of the output that the kernels write, which keeps any shard axes."""
        return self._shape(self.dims(layout))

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
        """Returns the shape of the output that users see, with shards and bags on one axis."""
        shape = self._shape(self.widths(layout))
        if not self.pooled or self.offsets is None:
            return shape
        if self.batch_sizes:
            return (math.prod(shape),)
        return (math.prod(shape[:-1]), shape[-1])


def _as_array(value: object, what: str) -> Array:
    """Returns a JAX array as it is, and anything else as a NumPy array."""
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


def as_int32(value: object, what: str, noun: str = "id") -> Array:
    """Returns integers as int32, without letting a large one wrap round into a table.

    One that does not fit raises if its value is known, and is clipped if it is traced.
    """
    if not isinstance(value, jax.Array) and frames.holds(value):
        return host_arrays.integers(value, what, noun)
    array = _as_array(value, what)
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


def _as_ids(layout: Layout, features: Sequence[str], value: object, what: str) -> Array | RawIds:
    """Returns some features' ids as int32, or as the `RawIds` that a dynamic table needs."""
    for feature in features:
        if layout.table_of(feature).dynamic is not None:
            return raw.required(value, f"feature {feature!r} of a dynamic table")
    return raw.checked(value, what) if isinstance(value, RawIds) else as_int32(value, what)


def _as_weights(value: object, ids: Array | RawIds, what: str) -> Array | None:
    """Returns one float32 weight per id, or None for None."""
    if value is None:
        return None
    weights = _as_array(value, what)
    if not (jnp.issubdtype(weights.dtype, jnp.floating) or weights.dtype.kind in "iub"):
        raise TypeError(f"{what}: weights must be real numbers, not {weights.dtype}.")
    if weights.shape != ids.shape:
        raise ValueError(
            f"{what}: weights have shape {weights.shape} but values have shape {ids.shape}. "
            "Give one weight per id."
        )
    return weights.astype(np.float32)


def _from_ragged(
    layout: Layout, bags: Jagged | Batch, features: tuple[str, ...], pooled: bool, what: str
) -> IdBatch:
    """Checks the shapes and dtypes of a Jagged's or Batch's arrays, and returns its id batch."""
    ids = _as_ids(layout, features, bags.values, what)
    offsets = as_int32(bags.offsets, what, "offset")
    if ids.ndim not in (1, 2) or offsets.ndim != ids.ndim or offsets.shape[:-1] != ids.shape[:-1]:
        raise ValueError(
            f"{what}: values have shape {ids.shape} and offsets {offsets.shape}. They must be "
            "[capacity] and [bags + 1], or [shards, capacity] and [shards, bags + 1]."
        )
    num_offsets = offsets.shape[-1]
    batch_sizes = bags.batch_sizes if isinstance(bags, Batch) else None
    if batch_sizes is not None:
        variable_batch.edges(len(features), num_offsets - 1, batch_sizes)  # Raises on a mismatch.
    elif num_offsets == 0 or (num_offsets - 1) % len(features):
        raise ValueError(
            f"{what}: {num_offsets:,} offsets do not fit {len(features)} feature(s). There must be "
            "features * batch size + 1, the first being 0."
        )
    return IdBatch(
        ids,
        offsets,
        _as_weights(bags.weights, ids, what),
        features=features,
        pooled=pooled,
        batch_sizes=batch_sizes,
        example_axis=-2 if ids.ndim == 2 else 0,
    )


def _require_one_output(layout: Layout, features: Sequence[str]) -> None:
    """Raises unless a Batch's features are all pooled, or all unpooled and of one dim."""
    unpooled = [feature for feature in features if layout.features[feature].pooling is None]
    pooled = [feature for feature in features if layout.features[feature].pooling is not None]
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


def _from_batch(layout: Layout, batch: Batch) -> IdBatch:
    features = tuple(layout.features if batch.features is None else batch.features)
    if not features:
        raise ValueError("the Batch names no features. Name some, or pass features=None for all.")
    for feature in features:
        checks.known("feature", feature, layout.features)
    _require_one_output(layout, features)
    pooled = layout.features[features[0]].pooling is not None
    what = f"feature {features[0]!r}" if len(features) == 1 else "the Batch"
    return _from_ragged(layout, batch, features, pooled, what)


def _from_dict_entry(layout: Layout, feature: str, value: object) -> IdBatch:
    what = f"feature {feature!r}"
    pooled = layout.features[feature].pooling is not None
    if frames.is_sparse(value):
        value = Jagged.from_lists(value)
    if isinstance(value, Jagged):
        return _from_ragged(layout, value, (feature,), pooled, what)
    if isinstance(value, Batch):
        raise TypeError(f"{what} holds a Batch. Use a jtbe.Jagged, or pass the Batch by itself.")
    ids = _as_ids(layout, [feature], value, what)
    return IdBatch(
        ids,
        offsets=None,
        weights=None,
        features=(feature,),
        pooled=pooled and ids.ndim > 1,  # One id per example needs no pooling.
        example_axis=-ids.ndim,
    )


def to_id_batches(layout: Layout, inputs: Inputs) -> tuple[IdBatch, ...]:
    """Checks the inputs' names, shapes and dtypes, and returns their id batches.

    A Batch gives one, and a dict gives one per feature, in order of name.
    """
    if isinstance(inputs, Batch):
        return (_from_batch(layout, inputs),)
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs must be a jtbe.Batch or a dict by feature, such as "
            f"{{{next(iter(layout.features))!r}: ids}}, not a {type(inputs).__name__}."
        )
    for feature in inputs:
        checks.known("feature", feature, layout.features)
    return tuple(_from_dict_entry(layout, feature, inputs[feature]) for feature in sorted(inputs))


def detached(id_batches: Sequence[IdBatch]) -> tuple[IdBatch, ...]:
    """Returns the id batches with copies of their host arrays, which a data loader may refill."""

    def copy_if_on_host(array: Array) -> Array:
        return array if isinstance(array, jax.Array) else np.array(array)

    return jax.tree.map(copy_if_on_host, tuple(id_batches))


def to_output(
    layout: Layout, inputs: Inputs, id_batches: Sequence[IdBatch], arrays: Sequence[jax.Array]
) -> Any:
    """Returns the id batches' outputs in their public shapes: an array for a Batch, else a dict."""
    shaped = [
        array.reshape(id_batch.public_shape(layout))
        for id_batch, array in zip(id_batches, arrays, strict=True)
    ]
    if isinstance(inputs, Batch):
        return shaped[0]
    return {id_batch.features[0]: array for id_batch, array in zip(id_batches, shaped, strict=True)}


def _as_cotangent(layout: Layout, id_batch: IdBatch, value: object, what: str) -> Array | None:
    """Checks the cotangent of one output, and gives it a shape and dtype that the kernels read."""
    if value is None:
        return None
    cotangent = _as_array(value, f"the cotangent of {what}")
    if not jnp.issubdtype(cotangent.dtype, jnp.floating):
        raise TypeError(f"the cotangent of {what} must be floats, not {cotangent.dtype}.")
    if cotangent.shape != id_batch.public_shape(layout):
        raise ValueError(
            f"the cotangent of {what} has shape {cotangent.shape}, but its output has shape "
            f"{id_batch.public_shape(layout)}."
        )
    if cotangent.dtype not in _KERNEL_DTYPES:
        cotangent = cotangent.astype(np.float32)
    return cotangent.reshape(id_batch.output_shape(layout))


def from_cotangent(
    layout: Layout, inputs: Inputs, id_batches: Sequence[IdBatch], cotangent: object
) -> tuple[Array | None, ...]:
    """Checks the cotangent of what `to_output` returned, and splits it into one per id batch.

    None stands for an output that was not used.
    """
    if isinstance(inputs, Batch):
        return (_as_cotangent(layout, id_batches[0], cotangent, "the Batch"),)
    names = [id_batch.features[0] for id_batch in id_batches]
    if not isinstance(cotangent, Mapping) or set(cotangent) != set(names):
        actual = list(cotangent) if isinstance(cotangent, Mapping) else type(cotangent).__name__
        raise ValueError(
            f"the cotangent must be a dict with the output's keys {names}, not {actual}. "
            "Give None for a feature that should not be trained."
        )
    return tuple(
        _as_cotangent(layout, id_batch, cotangent[name], f"feature {name!r}")
        for id_batch, name in zip(id_batches, names, strict=True)
    )


def as_float32(cotangents: Cotangents) -> tuple[Array | None, ...]:
    """Casts each cotangent that is not None to float32."""
    return tuple(None if array is None else array.astype(np.float32) for array in cotangents)
