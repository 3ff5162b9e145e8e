"""Works out how a Batch's bags divide among its features and, with variable batch sizes, ranks."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import jax
import numpy as np

from jtbe._src.base import checks
from jtbe._src.inputs import ragged
from jtbe._src.inputs.ragged import Bags, Capacity

# The `batch_sizes` that the builders of `Batch` take.
BatchSizes = Sequence[Sequence[int]] | Literal["auto"] | None
# Batch sizes that have been checked, `[feature][rank]`.
Matrix = tuple[tuple[int, ...], ...]


def _as_list(value: object, name: str) -> list[object]:
    """Returns the entries of `batch_sizes` or of one of its rows. There must be at least one."""
    if (
        isinstance(value, str | Mapping)
        or not isinstance(value, Iterable)
        or not np.iterable(value)  # A 0-d array claims to be iterable.
    ):
        raise TypeError(
            f"{name} must be a list, not {value!r}. batch_sizes is static nested lists of ints, "
            "[feature][rank]."
        )
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        entries = value.tolist()
    else:
        entries = list(value)
    if not entries:
        raise ValueError(f"{name} is empty. batch_sizes needs at least one feature and one rank.")
    return entries


def to_matrix(batch_sizes: object) -> Matrix:
    """Checks that `batch_sizes` is a rectangle of static counts, and returns it as tuples."""
    entries = _as_list(batch_sizes, "batch_sizes")
    rows = [_as_list(entry, f"batch_sizes[{f}]") for f, entry in enumerate(entries)]
    for f, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"batch_sizes[{f}] has {len(row)} rank(s) but batch_sizes[0] has {len(rows[0])}. "
                "Give 0 for a rank with no examples."
            )
    matrix = []
    for f, row in enumerate(rows):
        sizes = [checks.count(size, f"batch_sizes[{f}][{rank}]") for rank, size in enumerate(row)]
        matrix.append(tuple(sizes))
    return tuple(matrix)


def _require_row_per_feature(batch_sizes: Sequence[Sequence[int]], num_features: int) -> None:
    if len(batch_sizes) != num_features:
        raise ValueError(
            f"batch_sizes has {len(batch_sizes)} row(s) but the Batch has {num_features} "
            "feature(s). Index it [feature][rank]."
        )


def edges(
    num_features: int, num_bags: int, batch_sizes: Sequence[Sequence[int]] | None
) -> list[int]:
    """Returns each feature's first bag in a shard of `num_bags` bags, and then `num_bags`."""
    if batch_sizes is None:
        divisor = max(num_features, 1)
        if num_bags % divisor:
            raise ValueError(f"{num_bags:,} bags do not divide among {num_features} features.")
        return [i * (num_bags // divisor) for i in range(num_features + 1)]
    _require_row_per_feature(batch_sizes, num_features)
    first_bags = list(itertools.accumulate(map(sum, batch_sizes), initial=0))
    total = first_bags[-1]
    if total != num_bags:
        raise ValueError(
            f"batch_sizes adds up to {total:,} bags, so there must be {total + 1:,} offsets, not "
            f"{num_bags + 1:,}."
        )
    return first_bags


def _counts_from_batch_sizes(
    num_bags: int, features: Sequence[str] | None, batch_sizes: BatchSizes, shards: int | None
) -> list[int]:
    """Returns each feature's number of bags in all shards, which must add up to `num_bags`."""
    if isinstance(batch_sizes, str):
        raise ValueError("flat lengths do not show each feature's count. Give a matrix.")
    num_shards = ragged.shard_count([], shards)
    matrix = to_matrix(batch_sizes)
    if features is not None:
        _require_row_per_feature(matrix, len(features))
    counts = [num_shards * sum(row) for row in matrix]
    if sum(counts) != num_bags:
        raise ValueError(f"batch_sizes calls for {sum(counts):,} lengths, not {num_bags:,}.")
    return counts


def _equal_counts(lengths: np.ndarray, num_features: int) -> list[int]:
    """Returns each feature's number of bags, given lengths `[F, B]` or `[F * B]`."""
    counts = [lengths.size // max(num_features, 1)] * num_features
    if sum(counts) != lengths.size or lengths.shape[:-1] not in ((), (num_features,)):
        raise ValueError(
            f"lengths must have shape [F, B] or [F * B] with F = {num_features} features, "
            f"not {lengths.shape}."
        )
    return counts


def split_features(
    bags: Bags, features: Sequence[str] | None, batch_sizes: BatchSizes, shards: int | None
) -> list[Bags]:
    """Splits the bags of `Batch.from_lengths` into one `Bags` per feature.

    Flat lengths stay together if nothing says how many features there are.
    """
    lengths = bags.lengths
    if lengths.ndim not in (1, 2):
        raise ValueError(f"lengths must have shape [F, B] or [F * B], not {lengths.shape}.")
    if batch_sizes is not None and lengths.ndim == 1:
        counts = _counts_from_batch_sizes(lengths.size, features, batch_sizes, shards)
    elif features is not None:
        counts = _equal_counts(lengths, len(features))
    elif lengths.ndim == 2:
        counts = _equal_counts(lengths, len(lengths))
    elif shards is None:
        return [bags]
    else:
        raise ValueError("shards= needs the batch size. Pass features=, or lengths as [F, B].")
    if features is None:
        names = [f"feature {index}" for index in range(len(counts))]
    else:
        names = [f"feature {name!r}" for name in features]
    return ragged.split(bags, names, counts)


def _require_equal_batch_sizes(features: Sequence[Bags]) -> None:
    for feature in features:
        if len(feature.lengths) != len(features[0].lengths):
            raise ValueError(
                f"{feature.what} has {len(feature.lengths):,} examples but {features[0].what} "
                f"has {len(features[0].lengths):,}. If that is meant, pass batch_sizes='auto'."
            )


def _pad_ranks(
    bags: Bags, sizes: Sequence[int], batch_capacity: Capacity, num_shards: int
) -> tuple[Bags, tuple[int, ...]]:
    """Rounds up the batch size of each rank of one feature, with empty bags in every shard.

    Returns:
      The padded bags, and each rank's new size.
    """
    rounded = tuple(ragged.choose_capacity(batch_capacity, n, "batch_capacity") for n in sizes)
    for rank, (size, room) in enumerate(zip(sizes, rounded, strict=True)):
        if size > room:
            raise ValueError(
                f"{bags.what} has {size:,} examples in rank {rank} but its batch_capacity is "
                f"{room:,}. Raise that."
            )
    insert_at = np.repeat(np.cumsum(sizes), np.subtract(rounded, sizes))
    lengths = np.insert(bags.lengths.reshape(num_shards, sum(sizes)), insert_at, 0, axis=1)
    return bags._replace(lengths=lengths.ravel()), rounded


def apply_batch_sizes(
    features: list[Bags], batch_sizes: BatchSizes, batch_capacity: Capacity, shards: int | None
) -> tuple[list[Bags], Matrix | None]:
    """Checks each feature's number of bags against `batch_sizes`, and pads it to `batch_capacity`.

    Returns:
      The padded features, and the `batch_sizes` of the Batch that they make.
    """
    if batch_sizes is None:
        if batch_capacity is not None:
            raise ValueError("batch_capacity does nothing without batch_sizes. Pass 'auto' for it.")
        _require_equal_batch_sizes(features)
        return features, None

    num_shards = ragged.shard_count(features, shards)
    counts = [len(feature.lengths) // num_shards for feature in features]
    if isinstance(batch_sizes, str) and batch_sizes == "auto":
        batch_sizes = [[count] for count in counts]
    matrix = to_matrix(batch_sizes)
    _require_row_per_feature(matrix, len(features))
    padded_features, padded_matrix = [], []
    for f, (feature, count, sizes) in enumerate(zip(features, counts, matrix, strict=True)):
        if sum(sizes) != count:
            unit = "examples per shard" if num_shards > 1 else "examples"
            raise ValueError(
                f"batch_sizes[{f}] adds up to {sum(sizes):,}, but {feature.what} has {count:,} "
                f"{unit}."
            )
        padded, rounded = _pad_ranks(feature, sizes, batch_capacity, num_shards)
        padded_features.append(padded)
        padded_matrix.append(rounded)
    return padded_features, tuple(padded_matrix)
