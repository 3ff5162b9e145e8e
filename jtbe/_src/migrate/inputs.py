"""Turns a `KeyedJaggedTensor` into jtbe's inputs."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeGuard

import numpy as np
import numpy.typing as npt

from jtbe._src.base import checks
from jtbe._src.inputs import host_arrays, ragged, variable_batch
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.inputs.ragged import Bags, Capacity
from jtbe._src.inputs.variable_batch import Matrix
from jtbe._src.layout.specs import FeatureSpec
from jtbe._src.layout.structure import layout_of
from jtbe._src.migrate.tensors import host_array

# Each key's batch size in each rank.
Strides = Sequence[Sequence[int]] | np.ndarray


class KeyedJaggedTensor(Protocol):
    """What `from_kjt` needs of TorchRec's class.

    It also calls `weights_or_none` and `inverse_indices_or_none`, where they exist.
    """

    def keys(self) -> Sequence[str]: ...
    def values(self) -> npt.ArrayLike: ...
    def lengths(self) -> npt.ArrayLike: ...
    def variable_stride_per_key(self) -> bool: ...
    def stride_per_key_per_rank(self) -> Strides: ...


class _Fields(NamedTuple):
    """The fields that say which ids each key's bags hold."""

    keys: list[str]
    values: npt.ArrayLike
    lengths: npt.ArrayLike
    strides: Strides | None


def _is_kjt(value: object) -> TypeGuard[KeyedJaggedTensor]:
    return hasattr(value, "variable_stride_per_key")


def _read_fields(
    keys: Iterable[str] | KeyedJaggedTensor,
    values: npt.ArrayLike | None,
    lengths: npt.ArrayLike | None,
    strides: Strides | None,
) -> _Fields:
    """Returns the fields, whether they were passed one by one or as a `KeyedJaggedTensor`."""
    if _is_kjt(keys):
        kjt = keys
        if values is not None or lengths is not None or strides is not None:
            raise ValueError(
                "pass a KeyedJaggedTensor or its fields, not both. Give weights by name."
            )
        strides = kjt.stride_per_key_per_rank() if kjt.variable_stride_per_key() else None
        keys, values, lengths = kjt.keys(), kjt.values(), kjt.lengths()
    if values is None or lengths is None or not isinstance(keys, Iterable):
        raise TypeError("from_kjt needs a KeyedJaggedTensor, or its keys, values and lengths.")
    return _Fields([str(key) for key in keys], values, lengths, strides)


def _optional_field(kjt: KeyedJaggedTensor | None, name: str) -> object:
    """Returns the `weights` or `inverse_indices` of a `KeyedJaggedTensor`, or None."""
    getter = getattr(kjt, f"{name}_or_none", None)
    return None if getter is None else getter()


def _resolve_optional_field(argument: object, kjt: KeyedJaggedTensor | None, name: str) -> object:
    """Returns the value of an optional field. True takes the `KeyedJaggedTensor`'s, False none."""
    if argument is False:
        return None
    if argument is not True:
        return argument
    field = _optional_field(kjt, name)
    if field is None:
        raise ValueError(f"{name}=True needs a KeyedJaggedTensor that has {name}. Leave it out.")
    return field


def _warn_of_unused_weights(kjt: KeyedJaggedTensor | None) -> None:
    weights = _optional_field(kjt, "weights")
    # Integers there are other data, which no TorchRec module takes for weights.
    if weights is not None and host_array(weights, "weights").dtype.kind == "f":
        warnings.warn(
            "the KeyedJaggedTensor has weights, which are left out. TorchRec applies them if the "
            "collection has is_weighted=True, or is sharded. Pass weights=True to apply them, or "
            "weights=False to leave them out.",
            stacklevel=3,
        )


def _warn_of_unused_inverse_indices(kjt: KeyedJaggedTensor | None) -> None:
    if _optional_field(kjt, "inverse_indices") is not None:
        warnings.warn(
            "the KeyedJaggedTensor has inverse_indices, which are left out, so the output has a "
            "row for each stored bag and not for each example. Pass inverse_indices=True for "
            "TorchRec's rows, or inverse_indices=False if you index the output yourself.",
            stacklevel=3,
        )


def _key_index(feature: str, keys: Sequence[str], field: str) -> int:
    """Returns the index of a feature's key. The feature `key@table` reads `key`."""
    key = feature if feature in keys else feature.rsplit("@", 1)[0]
    with checks.errors_about(f"feature {feature!r} has no {field}"):
        checks.known("key", key, keys)
    return keys.index(key)


def _batch_sizes(strides: Strides | None) -> Matrix | None:
    if strides is None or len(strides) == 0:  # TorchRec gives an empty list for one batch size.
        return None
    return variable_batch.to_matrix(host_array(strides, "the strides"))


def _select_bags(
    fields: _Fields, weights: object, batch_sizes: Matrix | None, features: Iterable[str]
) -> tuple[list[Bags], Matrix | None]:
    """Returns the bags of each feature's key, and the row of `batch_sizes` of each."""
    values = host_array(fields.values, "values")
    lengths = host_array(fields.lengths, "lengths")
    if weights is not None:
        weights = host_array(weights, "weights")
    # A key that no feature reads may hold ids beyond int32, so positions are split in their place.
    positions = np.arange(values.size).reshape(values.shape)
    all_bags = host_arrays.from_lengths(positions, lengths, weights, "the batch")
    by_key = variable_batch.split_features(all_bags, fields.keys, batch_sizes, shards=None)
    key_indices = [_key_index(feature, fields.keys, "ids") for feature in features]
    selected = []
    for index in key_indices:
        bags = by_key[index]
        ids = host_arrays.to_int32(values[bags.values], bags.what)
        selected.append(bags._replace(values=ids))
    if batch_sizes is None:
        return selected, None
    return selected, tuple(batch_sizes[index] for index in key_indices)


def _expand_to_examples(
    features: Iterable[str], bags: Sequence[Bags], inverse_indices: object
) -> list[Bags]:
    """Repeats each feature's deduplicated bags, to give one per example."""
    if not isinstance(inverse_indices, tuple | list) or len(inverse_indices) != 2:
        raise TypeError("inverse_indices must be True, False or a pair (keys, indices).")
    keys = [str(key) for key in inverse_indices[0]]
    matrix = host_array(inverse_indices[1], "inverse_indices")
    matrix = host_arrays.to_int32(matrix, "inverse_indices", "position")
    if matrix.ndim != 2 or len(matrix) != len(keys):
        raise ValueError(
            f"inverse_indices must have shape [{len(keys)} keys, batch size], not {matrix.shape}."
        )
    expanded = []
    for feature, stored in zip(features, bags, strict=True):
        indices = matrix[_key_index(feature, keys, "inverse_indices")]
        outside = indices[(indices < 0) | (indices >= len(stored.lengths))]
        if outside.size:
            raise ValueError(
                f"feature {feature!r} has {len(stored.lengths):,} bags, but its inverse_indices "
                f"name bag {outside[0]}. They must count from 0 within each key."
            )
        expanded.append(ragged.take(stored, indices))
    return expanded


def _to_jagged_dict(
    features: Mapping[str, FeatureSpec],
    all_bags: Sequence[Bags],
    capacity: Capacity,
    shards: int | None,
) -> dict[str, Jagged]:
    """Packs each feature's bags by themselves. As in TorchRec, unpooled ones lose their weights."""
    inputs = {}
    for (name, spec), bags in zip(features.items(), all_bags, strict=True):
        packed = ragged.pack([bags], capacity, shards=shards)
        weights = None if spec.pooling is None else packed.weights
        inputs[name] = Jagged(packed.values, packed.offsets, weights)
    return inputs


def from_kjt(
    tables: object,
    keys: Iterable[str] | KeyedJaggedTensor,
    values: npt.ArrayLike | None = None,
    lengths: npt.ArrayLike | None = None,
    weights: npt.ArrayLike | bool | None = None,
    *,
    stride_per_key_per_rank: Strides | None = None,
    inverse_indices: tuple[Sequence[str], npt.ArrayLike] | bool | None = None,
    capacity: Capacity = None,
    shards: int | None = None,
) -> Batch | dict[str, Jagged]:
    """Turns the fields of a `KeyedJaggedTensor` into inputs for all of the tables' features.

    As in TorchRec, keys may come in any order, and those that no feature reads are left out.

    Args:
      tables: `Tables`, or an embedding module.
      keys: the `K` keys, or else the `KeyedJaggedTensor` itself. If that has float weights or
        inverse indices, say below whether they apply. Otherwise they are left out, with a warning.
      values: the ids of all the bags, by key and then by example, `[sum(lengths)]`.
      lengths: the number of ids in each bag, `[K * B]`.
      weights: one for each of `values`, True for the `KeyedJaggedTensor`'s, or False for none.
        TorchRec applies them to pooled features, if the collection is weighted or sharded.
      stride_per_key_per_rank: variable batch sizes, `[key][rank]`.
      inverse_indices: a pair of keys and `[keys, B]` indices, True for the `KeyedJaggedTensor`'s,
        or False for none. Each feature then has `B` bags, as in TorchRec's output.
      capacity, shards: as in `Jagged.from_lists`.

    Returns:
      If every feature is pooled, a `Batch` with `values` `[capacity]` and `offsets` `[F * B + 1]`,
      whose output is an `EmbeddingBagCollection`'s `values()`. Otherwise a dict of `Jagged` by
      feature, whose output is a dict like an `EmbeddingCollection`'s.

    Raises:
      ValueError: if a feature has no key, the fields do not fit each other, the ids exceed the
        capacity, or there are weights but no pooled feature.
      TypeError: if `values` or `lengths` is missing, or a tensor is sharded.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> jtbe.migrate.from_kjt(tables, ["user", "item"], [5, 7, 2], [1, 0, 1, 1]).values.tolist()
      [7, 2]
    """
    kjt = keys if _is_kjt(keys) else None
    fields = _read_fields(keys, values, lengths, stride_per_key_per_rank)
    features = layout_of(tables).features
    unpooled = [name for name, spec in features.items() if spec.pooling is None]
    has_pooled = len(unpooled) < len(features)

    # Some TorchRec module would apply each of these, so the user must choose.
    if weights is None and has_pooled:
        _warn_of_unused_weights(kjt)
    if inverse_indices is None:
        _warn_of_unused_inverse_indices(kjt)
    id_weights = _resolve_optional_field(weights, kjt, "weights")
    example_bags = _resolve_optional_field(inverse_indices, kjt, "inverse_indices")

    if id_weights is not None and not has_pooled:
        raise ValueError(
            f"feature {unpooled[0]!r} is unpooled, so TorchRec ignores weights. Leave them out."
        )
    if len(set(fields.keys)) < len(fields.keys):
        raise ValueError(f"keys has a name twice: {fields.keys}.")
    batch_sizes = _batch_sizes(fields.strides)
    if batch_sizes is not None and shards is not None and example_bags is None:
        raise ValueError(
            "shards= cannot split variable batch sizes. Convert each host's by itself."
        )

    bags, batch_sizes = _select_bags(fields, id_weights, batch_sizes, features)
    if example_bags is not None:
        bags = _expand_to_examples(features, bags, example_bags)
        batch_sizes = None
    if unpooled:
        return _to_jagged_dict(features, bags, capacity, shards)
    packed = ragged.pack(bags, capacity, shards=shards)
    return Batch(packed.values, packed.offsets, packed.weights, batch_sizes, list(features))
