"""How a Batch's bags divide among its features and ranks."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jtbe._src.base import checks
from jtbe._src.inputs import ragged
from jtbe._src.inputs.ragged import Bags, Capacity

BatchSizes = Sequence[Sequence[int]] | Literal["auto"] | None
Matrix = tuple[tuple[int, ...], ...]


def _entries(value: Any, name: str) -> list[Any]:
    if (
        isinstance(value, str | Mapping)
        or not isinstance(value, Iterable)
        or not np.iterable(value)
    ):
        raise TypeError(
            f"{name} must be a list, not {value!r}. batch_sizes is static nested lists of ints, "
            "[feature][rank]."
        )
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    if not (entries := list(value)):
        raise ValueError(f"{name} is empty. batch_sizes needs at least one feature and one rank.")
    return entries


def checked(sizes: Any) -> Matrix:
    rows = [
        _entries(row, f"batch_sizes[{f}]") for f, row in enumerate(_entries(sizes, "batch_sizes"))
    ]
    for f, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"batch_sizes[{f}] has {len(row)} rank(s) but batch_sizes[0] has {len(rows[0])}. "
                "Give 0 for a rank with no examples."
            )
    return tuple(
        tuple(checks.count(size, f"batch_sizes[{f}][{r}]") for r, size in enumerate(row))
        for f, row in enumerate(rows)
    )


def _require_rows(sizes: Matrix, features: int) -> None:
    if len(sizes) != features:
        raise ValueError(
            f"batch_sizes has {len(sizes)} row(s) but the Batch has {features} feature(s). "
            "Index it [feature][rank]."
        )


def edges(features: int, bags: Any, sizes: Any) -> list[int]:
    """Each feature's first bag in a shard that has so many, and the end."""
    if sizes is None:
        if bags % max(features, 1):
            raise ValueError(f"{bags:,} bags do not divide among {features} features.")
        return [i * (bags // max(features, 1)) for i in range(features + 1)]
    _require_rows(sizes, features)
    result = [0, *itertools.accumulate(map(sum, sizes))]
    if result[-1] != bags:
        raise ValueError(
            f"batch_sizes adds up to {result[-1]:,} bags, so there must be {result[-1] + 1:,} "
            f"offsets, not {bags + 1:,}."
        )
    return result


def by_feature(
    bags: Bags, features: Sequence[str] | None, sizes: BatchSizes, shards: int | None
) -> list[Bags]:
    """Splits the bags of `Batch.from_lengths`."""
    shape, total = bags.lengths.shape, bags.lengths.size
    if len(shape) not in (1, 2):
        raise ValueError(f"lengths must have shape [F, B] or [F * B], not {shape}.")
    if sizes is not None and len(shape) == 1:
        if isinstance(sizes, str):
            raise ValueError("flat lengths do not show each feature's count. Give a matrix.")
        pieces = ragged.shard_count([], shards)
        counts = [pieces * sum(row) for row in checked(sizes)]
        _require_rows(checked(sizes), len(counts if features is None else features))
        if sum(counts) != total:
            raise ValueError(f"batch_sizes calls for {sum(counts):,} lengths, not {total:,}.")
    elif features is not None:
        counts = [total // max(len(features), 1)] * len(features)
        if sum(counts) != total or shape[:-1] not in ((), (len(features),)):
            raise ValueError(
                f"lengths must have shape [F, B] or [F * B] with F = {len(features)} features, "
                f"not {shape}."
            )
    elif len(shape) == 2:
        counts = [shape[1]] * shape[0]
    elif shards is None:
        return [bags]
    else:
        raise ValueError("shards= needs the batch size. Pass features=, or lengths as [F, B].")
    names = range(len(counts)) if features is None else map(repr, features)
    return ragged.split(bags, [f"feature {name}" for name in names], counts)


def _rounded_up(bags: Bags, row: Sequence[int], capacity: Capacity) -> tuple[Bags, tuple[int, ...]]:
    """With empty bags after each rank's, in each shard."""
    rounded = tuple(ragged.choose_capacity(capacity, size, "batch_capacity") for size in row)
    for rank, (size, room) in enumerate(zip(row, rounded, strict=True)):
        if size > room:
            raise ValueError(
                f"{bags.what} has {size:,} examples in rank {rank} but its batch_capacity is "
                f"{room:,}. Raise that."
            )
    ends = np.repeat(np.cumsum(row), np.subtract(rounded, row))
    return dataclasses.replace(bags, lengths=np.insert(bags.lengths, ends, 0, axis=1)), rounded


def arrange(
    features: list[Bags], sizes: BatchSizes, capacity: Capacity, shards: int | None
) -> tuple[list[Bags], Matrix | None]:
    """Checks the features' counts of bags, and rounds them up. Returns them and their matrix."""
    if sizes is None:
        if capacity is not None:
            raise ValueError("batch_capacity does nothing without batch_sizes. Pass 'auto' for it.")
        for feature in features:
            if len(feature.lengths) != len(features[0].lengths):
                raise ValueError(
                    f"{feature.what} has {len(feature.lengths):,} examples but {features[0].what} "
                    f"has {len(features[0].lengths):,}. If that is meant, pass batch_sizes='auto'."
                )
        return features, None

    pieces = ragged.shard_count(features, shards)
    counts = [len(feature.lengths) // pieces for feature in features]
    matrix = checked([[n] for n in counts] if isinstance(sizes, str) and sizes == "auto" else sizes)
    _require_rows(matrix, len(features))
    result, rows = [], []
    for f, (feature, count, row) in enumerate(zip(features, counts, matrix, strict=True)):
        if sum(row) != count:
            raise ValueError(
                f"batch_sizes[{f}] adds up to {sum(row):,}, but {feature.what} has {count:,} "
                f"examples{' a shard' * (pieces > 1)}."
            )
        by_shard = dataclasses.replace(feature, lengths=feature.lengths.reshape(pieces, count))
        padded, rounded = _rounded_up(by_shard, row, capacity)
        result.append(dataclasses.replace(padded, lengths=padded.lengths.ravel()))
        rows.append(rounded)
    return result, tuple(rows)
