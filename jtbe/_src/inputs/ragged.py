"""Cuts, splits and packs bags of ids into values and offsets, on the host."""

import difflib
import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from jtbe._src.base import checks
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.inputs.raw import RawIds

# The functions of ffi/host/bindings.cc.
native = importlib.import_module("jtbe._cpu")

# The id that stands for no id.
PADDING = -1

# The size of an array: fixed, the smallest of some that fits, a power of two, or an exact fit.
Capacity = int | Sequence[int] | Literal["pow2"] | None
# Which end of a bag stays when it is cut.
Keep = Literal["first", "last"]

_T = TypeVar("_T")


class Packed(NamedTuple):
    """The arrays of a `Jagged` or a `Batch`."""

    values: np.ndarray | RawIds
    offsets: np.ndarray
    weights: np.ndarray | None


class Bags(NamedTuple):
    """The checked bags of one feature, with no spare capacity.

    Attributes:
      what: the feature as error messages name it.
      values: ids `[lengths.sum()]`. They are int64 if raw, and otherwise fit an int32.
      lengths: the number of ids in each bag, int64 `[bags]`.
      weights: one float32 weight per id, or None.
      is_raw: whether they must be packed as `RawIds`.
    """

    what: str
    values: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray | None
    is_raw: bool = False


def check_keep(keep: str) -> None:
    """Raises unless `keep` is one of `Keep`."""
    if keep not in ("first", "last"):
        raise ValueError(f"keep must be 'first' or 'last', not {keep!r}.")


def by_feature(
    option: Mapping[str, _T] | None, features: Sequence[str], name: str
) -> list[_T | None]:
    """Returns a dict's entries in the order of `features`, with None for those it lacks."""
    if option is None:
        return [None] * len(features)
    if not isinstance(option, Mapping):
        raise TypeError(f"{name} must be a dict by feature, not {type(option).__name__}.")
    for key in option:
        if key not in features:
            close = difflib.get_close_matches(str(key), features, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else f"The features are {list(features)}."
            raise ValueError(f"{name} names unknown feature {key!r}. {fix}")
    return [option.get(feature) for feature in features]


def _offsets(lengths: np.ndarray) -> np.ndarray:
    """Returns the running totals of lengths `[..., n]` from 0, as int64 `[..., n + 1]`."""
    offsets = np.zeros((*lengths.shape[:-1], lengths.shape[-1] + 1), np.int64)
    np.cumsum(lengths, axis=-1, out=offsets[..., 1:])
    return offsets


def split(bags: Bags, names: Sequence[str], counts: Sequence[int]) -> list[Bags]:
    """Splits bags into consecutive runs of `counts[i]` bags, which errors call `names[i]`."""
    first_bags = _offsets(np.array(counts, np.int64))
    lengths = bags.lengths.ravel()
    first_ids = _offsets(lengths)[first_bags]
    features = []
    for i, name in enumerate(names):
        ids = slice(first_ids[i], first_ids[i + 1])
        weights = None if bags.weights is None else bags.weights[ids]
        feature_lengths = lengths[first_bags[i] : first_bags[i + 1]]
        features.append(Bags(name, bags.values[ids], feature_lengths, weights, bags.is_raw))
    return features


def _runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the positions in the runs that have these starts and lengths."""
    offsets = _offsets(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def _gather(bags: Bags, positions: np.ndarray, lengths: np.ndarray) -> Bags:
    """Returns bags of these lengths, with the ids at these positions."""
    weights = None if bags.weights is None else bags.weights[positions]
    return Bags(bags.what, bags.values[positions], lengths, weights, bags.is_raw)


def take(bags: Bags, indices: np.ndarray) -> Bags:
    """Returns the bags at these indices, which may repeat."""
    lengths = bags.lengths[indices]
    return _gather(bags, _runs(_offsets(bags.lengths)[indices], lengths), lengths)


def checked_cuts(max_lengths: Sequence[int | None], keep: Keep) -> list[int | None]:
    """Checks how some features' bags are to be cut, and returns each one's `max_length`."""
    check_keep(keep)
    if keep == "last" and max_lengths and all(limit is None for limit in max_lengths):
        raise ValueError("keep='last' does nothing without max_length=. Pass both or neither.")
    return [None if limit is None else checks.count(limit, "max_length") for limit in max_lengths]


def kept_positions(lengths: np.ndarray, max_length: int | None, keep: Keep) -> np.ndarray:
    """Returns the positions of the ids that stay when bags of these lengths are cut."""
    offsets = _offsets(lengths)
    kept = lengths if max_length is None else np.minimum(lengths, max_length)
    return _runs(offsets[:-1] if keep == "first" else offsets[1:] - kept, kept)


def truncate(bags: Bags, max_length: int | None, keep: Keep) -> Bags:
    """Cuts each bag to `max_length` ids, if there is one."""
    if max_length is None:
        return bags
    kept = kept_positions(bags.lengths, max_length, keep)
    return _gather(bags, kept, np.minimum(bags.lengths, max_length))


def choose_capacity(capacity: Capacity, needed: int, name: str = "capacity") -> int:
    """Returns the smallest allowed capacity that holds `needed` items, or else the largest."""
    if capacity is None:
        return min(needed, INT32_MAX)
    if isinstance(capacity, str):
        if capacity != "pow2":
            raise ValueError(
                f"{name} must be None, an int, a sequence of ints or 'pow2', not {capacity!r}."
            )
        return min(1 << max(needed - 1, 0).bit_length(), INT32_MAX)
    allowed = capacity if isinstance(capacity, Iterable) else [capacity]
    buckets = [checks.count(bucket, name) for bucket in allowed]
    if not buckets:
        raise ValueError(f"{name} has no buckets. Give at least one, or None for an exact fit.")
    return min((bucket for bucket in buckets if bucket >= needed), default=max(buckets))


def _overflow_error(features: Sequence[Bags], id_counts: np.ndarray, capacity: int) -> ValueError:
    """Returns an error that describes the fullest shard, given id counts `[features, shards]`."""
    shard = id_counts.sum(axis=0).argmax()
    largest = int(id_counts[:, shard].argmax())
    if len(features) > 1:
        what = "the batch"
        detail = f"; {features[largest].what} has the most, {id_counts[largest, shard]:,}"
    else:
        what = features[largest].what
        detail = ""
    where = f" in shard {shard}" if id_counts.shape[1] > 1 else ""
    fix = "Raise capacity=" if capacity < INT32_MAX else "Use a smaller batch"
    return ValueError(
        f"{what} has {id_counts[:, shard].sum():,} ids{where} but its capacity is "
        f"{capacity:,}{detail}. {fix} or pass max_length=."
    )


def shard_count(features: Sequence[Bags], shards: int | None) -> int:
    """Returns the number of shards, 1 for None. Each feature's bags must divide among them."""
    num_shards = 1 if shards is None else checks.count(shards, "shards", minimum=1)
    for feature in features:
        examples = len(feature.lengths)
        if examples % num_shards:
            raise ValueError(
                f"{feature.what}: {examples:,} examples do not split evenly into {num_shards} "
                f"shards. Pad the batch to {examples + -examples % num_shards:,} with empty bags."
            )
    return num_shards


def _copy_into_shards(features: Sequence[Bags], num_shards: int, capacity: int) -> Packed:
    """Returns arrays that have a shard axis. The ids must fit."""
    shape, bags = (num_shards, capacity), sum(len(feature.lengths) for feature in features)
    offsets, low = (
        np.empty((num_shards, bags // num_shards + 1), np.int32),
        np.empty(shape, np.uint32),
    )
    high = np.empty_like(low) if any(feature.is_raw for feature in features) else None
    is_weighted = any(feature.weights is not None for feature in features)
    weights = np.empty(shape, np.float32) if is_weighted else None
    native.pack(
        [np.ascontiguousarray(feature.values, np.int64) for feature in features],
        [feature.lengths for feature in features],
        [feature.weights for feature in features],
        offsets,
        low,
        high,
        weights,
    )
    return Packed(low.view(np.int32) if high is None else RawIds(high, low), offsets, weights)


def pack(
    features: Sequence[Bags],
    capacity: Capacity,
    *,
    shards: int | None,
    max_lengths: Sequence[int | None] | None = None,
    keep: Keep = "first",
) -> Packed:
    """Lays features out by shard, then feature, then example, in new arrays.

    `max_lengths` has one entry per feature. The other options are those of `Jagged.from_lists`.
    """
    limits = checked_cuts([None] * len(features) if max_lengths is None else max_lengths, keep)
    features = [truncate(f, limit, keep) for f, limit in zip(features, limits, strict=True)]
    num_shards = shard_count(features, shards)

    id_counts = native.count_ids([feature.lengths for feature in features], num_shards)
    id_counts = id_counts.reshape(len(features), num_shards)
    needed = int(id_counts.sum(axis=0).max())
    size = choose_capacity(capacity, needed)
    if needed > size:
        raise _overflow_error(features, id_counts, size)

    values, offsets, weights = _copy_into_shards(features, num_shards, size)
    if shards is None:
        return Packed(values[0], offsets[0], None if weights is None else weights[0])
    return Packed(values, offsets, weights)
