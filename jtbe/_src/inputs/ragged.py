"""Host-side NumPy: packing bags of ids into values and offsets."""

import dataclasses
import difflib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jtbe._src.base import checks
from jtbe._src.base.checks import INT32_MAX

PADDING = -1

Capacity = int | Sequence[int] | Literal["pow2"] | None
Keep = Literal["first", "last"]


class Packed(NamedTuple):
    values: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Bags:
    """The checked bags of one feature, with no spare capacity. `what` names it in errors."""

    what: str
    values: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray | None


def check_keep(keep: str) -> None:
    if keep not in ("first", "last"):
        raise ValueError(f"keep must be 'first' or 'last', not {keep!r}.")


def by_feature(option: Any, features: Sequence[str], name: str) -> list[Any]:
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


def split(bags: Bags, names: Sequence[str], counts: Sequence[int]) -> list[Bags]:
    """Splits bags ordered by feature into one `Bags` for each of `names`, with so many each."""
    firsts = _offsets(np.array(counts, np.int64))
    lengths = bags.lengths.ravel()
    edges = _offsets(lengths)[firsts]
    return [
        Bags(
            what,
            bags.values[edges[i] : edges[i + 1]],
            lengths[firsts[i] : firsts[i + 1]],
            None if bags.weights is None else bags.weights[edges[i] : edges[i + 1]],
        )
        for i, what in enumerate(names)
    ]


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros((*lengths.shape[:-1], lengths.shape[-1] + 1), np.int64)
    np.cumsum(lengths, axis=-1, out=offsets[..., 1:])
    return offsets


def _runs(bags: Bags, starts: np.ndarray, lengths: np.ndarray) -> Bags:
    """Returns bags whose ids are the runs of `bags.values` with these starts and lengths."""
    offsets = _offsets(lengths)
    kept = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    weights = None if bags.weights is None else bags.weights[kept]
    return Bags(bags.what, bags.values[kept], lengths, weights)


def take(bags: Bags, indices: np.ndarray) -> Bags:
    """Returns the bags at these indices, which may repeat."""
    return _runs(bags, _offsets(bags.lengths)[indices], bags.lengths[indices])


def _truncate(bags: Bags, max_length: int | None, keep: Keep) -> Bags:
    if max_length is None:
        return bags
    lengths = np.minimum(bags.lengths, checks.count(max_length, "max_length"))
    offsets = _offsets(bags.lengths)
    return _runs(bags, offsets[:-1] if keep == "first" else offsets[1:] - lengths, lengths)


def choose_capacity(capacity: Capacity, needed: int, name: str = "capacity") -> int:
    """Returns the smallest allowed capacity that holds `needed` ids, or else the largest."""
    if capacity is None:
        return min(needed, INT32_MAX)
    if isinstance(capacity, str):
        if capacity != "pow2":
            raise ValueError(
                f"{name} must be None, an int, a sequence of ints or 'pow2', not {capacity!r}."
            )
        return min(1 << max(needed - 1, 0).bit_length(), INT32_MAX)
    given = capacity if isinstance(capacity, Iterable) else [capacity]
    buckets = [checks.count(bucket, name) for bucket in given]
    if not buckets:
        raise ValueError(f"{name} has no buckets. Give at least one, or None for an exact fit.")
    return min((bucket for bucket in buckets if bucket >= needed), default=max(buckets))


def _overflow(features: Sequence[Bags], counts: np.ndarray, capacity: int) -> ValueError:
    """Describes the fullest shard, given id counts of shape [features, shards]."""
    shard = counts.sum(axis=0).argmax()
    most = int(counts[:, shard].argmax())
    what, detail = features[most].what, ""
    if len(features) > 1:
        what, detail = "the batch", f"; {what} has the most, {counts[most, shard]:,}"
    where = f" in shard {shard}" if counts.shape[1] > 1 else ""
    fix = "Raise capacity=" if capacity < INT32_MAX else "Use a smaller batch"
    return ValueError(
        f"{what} has {counts[:, shard].sum():,} ids{where} but its capacity is "
        f"{capacity:,}{detail}. {fix} or pass max_length=."
    )


def shard_count(features: Sequence[Bags], shards: int | None) -> int:
    pieces = 1 if shards is None else checks.count(shards, "shards", minimum=1)
    for feature in features:
        if (examples := len(feature.lengths)) % pieces:
            raise ValueError(
                f"{feature.what}: {examples:,} examples do not split evenly into {pieces} shards. "
                f"Pad the batch to {examples + -examples % pieces:,} with empty bags."
            )
    return pieces


def pack(
    features: Sequence[Bags],
    capacity: Capacity,
    max_lengths: Sequence[int | None],
    keep: Keep,
    shards: int | None,
) -> Packed:
    """Lays features out by shard, then feature, then example, in fresh arrays."""
    check_keep(keep)
    if keep == "last" and features and all(limit is None for limit in max_lengths):
        raise ValueError("keep='last' does nothing without max_length=. Pass both or neither.")
    features = [_truncate(f, limit, keep) for f, limit in zip(features, max_lengths, strict=True)]

    pieces = shard_count(features, shards)
    # [shard, that shard's bags]
    lengths = [f.lengths.reshape(pieces, len(f.lengths) // pieces) for f in features]
    counts = np.array([own.sum(axis=1) for own in lengths], np.int64).reshape(-1, pieces)
    needed = int(counts.sum(axis=0).max())
    size = choose_capacity(capacity, needed)
    if needed > size:
        raise _overflow(features, counts, size)

    values = np.full((pieces, size), PADDING, np.int32)
    weighted = any(feature.weights is not None for feature in features)
    weights = np.zeros((pieces, size), np.float32) if weighted else None
    sources, targets = _offsets(counts), _offsets(counts.T)
    for (f, feature), s in itertools.product(enumerate(features), range(pieces)):
        source, target = slice(*sources[f, s : s + 2]), slice(*targets[s, f : f + 2])
        values[s, target] = feature.values[source]
        if weights is not None:
            weights[s, target] = 1 if feature.weights is None else feature.weights[source]
    offsets = _offsets(np.hstack([np.zeros((pieces, 0), np.int64), *lengths])).astype(np.int32)
    if shards is None:
        return Packed(values[0], offsets[0], None if weights is None else weights[0])
    return Packed(values, offsets, weights)
