"""Cuts, splits and packs bags of ids into values and offsets, in NumPy on the host."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from jtbe._src.base import checks
from jtbe._src.base.checks import INT32_MAX

# The id that stands for no id.
PADDING = -1

# The size of an array: fixed, the smallest of some that fits, a power of two, or an exact fit.
Capacity = int | Sequence[int] | Literal["pow2"] | None
# Which end of a bag stays when it is cut.
Keep = Literal["first", "last"]

_T = TypeVar("_T")


class Packed(NamedTuple):
    """The arrays of a `Jagged` or a `Batch`."""

    values: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Bags:
    """The checked bags of one feature, with no spare capacity.

    Attributes:
      what: the feature as error messages name it.
      values: int32 ids, `[lengths.sum()]`.
      lengths: the number of ids in each bag, int64 `[bags]`.
      weights: one float32 weight per id, or None.
    """

    what: str
    values: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray | None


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
        features.append(Bags(name, bags.values[ids], feature_lengths, weights))
    return features


def _gather_runs(bags: Bags, starts: np.ndarray, lengths: np.ndarray) -> Bags:
    """Returns bags whose ids are the runs of `bags.values` with these starts and lengths."""
    offsets = _offsets(lengths)
    kept = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    weights = None if bags.weights is None else bags.weights[kept]
    return Bags(bags.what, bags.values[kept], lengths, weights)


def take(bags: Bags, indices: np.ndarray) -> Bags:
    """Returns the bags at these indices, which may repeat."""
    return _gather_runs(bags, _offsets(bags.lengths)[indices], bags.lengths[indices])


def _truncate(bags: Bags, max_length: int | None, keep: Keep) -> Bags:
    if max_length is None:
        return bags
    lengths = np.minimum(bags.lengths, checks.count(max_length, "max_length"))
    offsets = _offsets(bags.lengths)
    starts = offsets[:-1] if keep == "first" else offsets[1:] - lengths
    return _gather_runs(bags, starts, lengths)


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


def _copy_into_shards(
    features: Sequence[Bags], id_counts: np.ndarray, capacity: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns values and weights `[shards, capacity]`, given id counts `[features, shards]`."""
    num_shards = id_counts.shape[1]
    values = np.full((num_shards, capacity), PADDING, np.int32)
    is_weighted = any(feature.weights is not None for feature in features)
    weights = np.zeros((num_shards, capacity), np.float32) if is_weighted else None
    sources = _offsets(id_counts)  # Where each shard starts in each feature.
    targets = _offsets(id_counts.T)  # Where each feature starts in each shard.
    for f, feature in enumerate(features):
        for shard in range(num_shards):
            source = slice(sources[f, shard], sources[f, shard + 1])
            target = slice(targets[shard, f], targets[shard, f + 1])
            values[shard, target] = feature.values[source]
            if weights is not None:
                weights[shard, target] = 1 if feature.weights is None else feature.weights[source]
    return values, weights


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
    check_keep(keep)
    if max_lengths is None:
        max_lengths = [None] * len(features)
    if keep == "last" and features and all(limit is None for limit in max_lengths):
        raise ValueError("keep='last' does nothing without max_length=. Pass both or neither.")
    features = [_truncate(f, limit, keep) for f, limit in zip(features, max_lengths, strict=True)]

    num_shards = shard_count(features, shards)
    lengths = [f.lengths.reshape(num_shards, len(f.lengths) // num_shards) for f in features]
    id_counts = np.array([by_shard.sum(axis=1) for by_shard in lengths], np.int64)
    id_counts = id_counts.reshape(len(features), num_shards)
    needed = int(id_counts.sum(axis=0).max())
    size = choose_capacity(capacity, needed)
    if needed > size:
        raise _overflow_error(features, id_counts, size)

    values, weights = _copy_into_shards(features, id_counts, size)
    all_lengths = np.hstack(lengths) if lengths else np.zeros((num_shards, 0), np.int64)
    offsets = _offsets(all_lengths).astype(np.int32)
    if shards is None:
        return Packed(values[0], offsets[0], None if weights is None else weights[0])
    return Packed(values, offsets, weights)
