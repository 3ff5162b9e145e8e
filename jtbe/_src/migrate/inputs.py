"""A `KeyedJaggedTensor`'s fields, as inputs."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jtbe._src.base import checks
from jtbe._src.inputs import host_arrays, ragged, variable_batch
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.inputs.ragged import Bags, Capacity
from jtbe._src.layout.structure import layout_of
from jtbe._src.migrate.state import host_array


def _key_of(feature: str, keys: Sequence[str], field: str) -> int:
    key = feature if feature in keys else feature.rsplit("@", 1)[0]
    try:
        checks.known("key", key, keys)
    except ValueError as error:
        raise ValueError(f"feature {feature!r} has no {field}: {error}") from None
    return keys.index(key)


def _optional_field(kjt: Any, name: str) -> Any:
    getter = getattr(kjt, f"{name}_or_none", None)
    return None if getter is None else getter()


def _chosen(given: Any, kjt: Any, name: str) -> Any:
    """Returns an optional field. True takes that of the `KeyedJaggedTensor`, and False none."""
    if given is not True:
        return None if given is False else given
    if (field := _optional_field(kjt, name)) is None:
        raise ValueError(f"{name}=True needs a KeyedJaggedTensor that has {name}. Leave it out.")
    return field


def _warn_of_open_choices(kjt: Any, pooled: bool, weights: Any, inverse_indices: Any) -> None:
    """Warns of each field that is left out, though some TorchRec module would apply it."""
    held = _optional_field(kjt, "weights") if pooled and weights is None else None
    # Integers there are other data, which no module takes for weights.
    if held is not None and host_array(held, "weights").dtype.kind == "f":
        warnings.warn(
            "the KeyedJaggedTensor has weights, which are left out. TorchRec applies them if the "
            "collection has is_weighted=True, or is sharded. Pass weights=True to apply them, or "
            "weights=False to leave them out.",
            stacklevel=3,
        )
    if inverse_indices is None and _optional_field(kjt, "inverse_indices") is not None:
        warnings.warn(
            "the KeyedJaggedTensor has inverse_indices, which are left out, so the output has a "
            "row for each stored bag and not for each example. Pass inverse_indices=True for "
            "TorchRec's rows, or inverse_indices=False if you index the output yourself.",
            stacklevel=3,
        )


def _by_example(features: Sequence[str], bags: Sequence[Bags], inverse_indices: Any) -> list[Bags]:
    """Repeats each feature's deduplicated bags, to give one for each example."""
    if not isinstance(inverse_indices, tuple | list) or len(inverse_indices) != 2:
        raise TypeError("inverse_indices must be True, False or a pair (keys, indices).")
    keys = list(map(str, inverse_indices[0]))
    matrix = host_array(inverse_indices[1], "inverse_indices")
    matrix = host_arrays.to_int32(matrix, "inverse_indices", "position")
    if matrix.ndim != 2 or len(matrix) != len(keys):
        raise ValueError(
            f"inverse_indices must have shape [{len(keys)} keys, batch size], not {matrix.shape}."
        )
    result = []
    for feature, stored in zip(features, bags, strict=True):
        indices = matrix[_key_of(feature, keys, "inverse_indices")]
        outside = indices[(indices < 0) | (indices >= len(stored.lengths))]
        if outside.size:
            raise ValueError(
                f"feature {feature!r} has {len(stored.lengths):,} bags, but its inverse_indices "
                f"name bag {outside[0]}. They must count from 0 within each key."
            )
        result.append(ragged.take(stored, indices))
    return result


def from_kjt(
    tables: Any,
    keys: Any,
    values: Any = None,
    lengths: Any = None,
    weights: Any = None,
    *,
    stride_per_key_per_rank: Any = None,
    inverse_indices: Any = None,
    capacity: Capacity = None,
    shards: int | None = None,
) -> Batch | dict[str, Jagged]:
    """Turns the fields of a `KeyedJaggedTensor` into inputs for all of the tables' features.

    As in TorchRec, keys may come in any order, and those that no feature reads are left out.

    Args:
      tables: `Tables`, or an embedding module.
      keys: the first field, or else the `KeyedJaggedTensor` itself. If that has float weights or
        inverse indices, say below whether they apply. Otherwise they are left out, with a warning.
      weights: one for each of `values`, True for the `KeyedJaggedTensor`'s, or False for none.
        TorchRec applies them to pooled features, if the collection is weighted or sharded.
      stride_per_key_per_rank: for variable batch sizes.
      inverse_indices: a pair of keys and `[keys, B]` indices, True for the `KeyedJaggedTensor`'s,
        or False for none. Each feature then has `B` bags, as in TorchRec's output.
      capacity, shards: as in `Jagged.from_lists`.

    Returns:
      If every feature is pooled, a `Batch`, whose output is an `EmbeddingBagCollection`'s
      `values()`. Otherwise a dict of `Jagged`, for a dict like an `EmbeddingCollection`'s.

    Example:
      >>> tables = jtbe.init(0, {"a": jtbe.TableSpec(9, 4)}, optimizer=jtbe.optim.sgd(0.1))
      >>> jtbe.migrate.from_kjt(tables, ["b", "a"], [5, 7, 2], [1, 0, 1, 1]).values.tolist()
      [7, 2]
    """
    sizes = stride_per_key_per_rank
    kjt = keys if hasattr(keys, "variable_stride_per_key") else None
    if kjt is not None:
        given = [field is not None for field in (values, lengths, sizes)]
        if any(given):
            raise ValueError(
                "pass a KeyedJaggedTensor or its fields, not both. Give weights by name."
            )
        sizes = kjt.stride_per_key_per_rank() if kjt.variable_stride_per_key() else None
        keys, values, lengths = kjt.keys(), kjt.values(), kjt.lengths()
    if values is None or lengths is None:
        raise TypeError("from_kjt needs a KeyedJaggedTensor, or its keys, values and lengths.")
    features, keys = layout_of(tables).features, list(map(str, keys))
    unpooled = [name for name, spec in features.items() if spec.pooling is None]
    any_pooled = len(unpooled) < len(features)
    _warn_of_open_choices(kjt, any_pooled, weights, inverse_indices)
    weights = _chosen(weights, kjt, "weights")
    inverse_indices = _chosen(inverse_indices, kjt, "inverse_indices")
    if weights is not None and not any_pooled:
        raise ValueError(
            f"feature {unpooled[0]!r} is unpooled, so TorchRec ignores weights. Leave them out."
        )
    if len(set(keys)) < len(keys):
        raise ValueError(f"keys has a name twice: {keys}.")
    fields = {"values": values, "lengths": lengths, "weights": weights}
    values, lengths, weights = (x if x is None else host_array(x, n) for n, x in fields.items())
    # TorchRec gives an empty list for one batch size.
    sizes = (
        None
        if sizes is None or not len(sizes)
        else variable_batch.to_matrix(host_array(sizes, "the strides"))
    )
    if sizes is not None and shards is not None and inverse_indices is None:
        raise ValueError(
            "shards= cannot split variable batch sizes. Convert each host's by itself."
        )

    # A key that no feature reads may hold ids beyond int32, so positions are split in their place.
    positions = np.arange(values.size).reshape(values.shape)
    whole = host_arrays.from_lengths(positions, lengths, weights, "the batch")
    by_key = variable_batch.split_features(whole, keys, sizes, None)
    chosen = [_key_of(feature, keys, "ids") for feature in features]
    bags = [
        dataclasses.replace(own, values=host_arrays.to_int32(values[own.values], own.what))
        for own in map(by_key.__getitem__, chosen)
    ]
    if inverse_indices is not None:
        bags, sizes = _by_example(list(features), bags, inverse_indices), None
    if unpooled:
        result = {}
        for feature, one in zip(features, bags, strict=True):
            if feature in unpooled:
                one = dataclasses.replace(one, weights=None)
            result[feature] = Jagged(*ragged.pack([one], capacity, shards=shards))
        return result
    packed = ragged.pack(bags, capacity, shards=shards)
    return Batch(*packed, sizes and [sizes[i] for i in chosen], list(features))
