"""Checks the values of ids, offsets and weights on the host, for `Tables.check` and `summary`."""

import bisect
import dataclasses
import math
import warnings
from collections.abc import Iterator
from types import EllipsisType

import numpy as np

from jtbe._src.base import tracing
from jtbe._src.inputs import bounds_check, raw
from jtbe._src.inputs.csr import IdBatch, Inputs, to_id_batches
from jtbe._src.inputs.ragged import PADDING
from jtbe._src.layout.structure import Layout

# A NumPy index of some positions in an id batch's ids or weights.
Positions = tuple[int | slice, ...] | EllipsisType


def host_id_batches(layout: Layout, inputs: Inputs, caller: str) -> tuple[IdBatch, ...]:
    """Returns the id batches of inputs that are not traced, with any raw ids as int64.

    `caller` is named in the error.
    """
    if tracing.is_traced(inputs):
        raise TypeError(
            f"{caller} needs the values on the host. Call it before jax.jit, not inside."
        )
    return tuple(
        dataclasses.replace(id_batch, ids=raw.signed(id_batch.ids))
        for id_batch in to_id_batches(layout, inputs)
    )


def _check_offsets(id_batch: IdBatch, offsets: np.ndarray) -> None:
    """Raises for the first of one shard's offsets `[bags + 1]` that falls or is out of range."""
    capacity = id_batch.ids.shape[-1]
    is_bad = (offsets < np.maximum.accumulate(offsets).clip(0)) | (offsets > capacity)
    if is_bad.any():
        index = int(is_bad.argmax())
        feature = id_batch.features[max(bisect.bisect_left(id_batch.edges, index) - 1, 0)]
        raise ValueError(
            f"feature {feature!r}: offset {offsets[index]} at index {index} is out of order or "
            f"out of range. Offsets must not fall, and must lie between 0 and {capacity:,}."
        )


def live_positions(id_batch: IdBatch) -> Iterator[tuple[str, Positions, int]]:
    """Checks the offsets, and yields where each feature's bags lie in each shard.

    Yields:
      The feature, the index of its ids in `id_batch.ids`, and its number of bags there.
    """
    if id_batch.offsets is None:
        shape = id_batch.ids.shape
        bag_shape = shape[:-1] if len(shape) > 1 else shape
        yield id_batch.features[0], ..., math.prod(bag_shape)
        return
    all_offsets = np.asarray(id_batch.offsets)
    edges = id_batch.edges
    for shard in np.ndindex(all_offsets.shape[:-1]):
        offsets = all_offsets[shard]
        _check_offsets(id_batch, offsets)
        for f, feature in enumerate(id_batch.features):
            first_bag, end_bag = edges[f], edges[f + 1]
            positions = (*shard, slice(offsets[first_bag], offsets[end_bag]))
            yield feature, positions, end_bag - first_bag


def _check_feature(layout: Layout, id_batch: IdBatch, feature: str, positions: Positions) -> None:
    """Raises if one of a feature's ids is outside its table, or has a weight that is not finite."""
    table = layout.table_of(feature)
    ids = np.asarray(id_batch.ids)[positions]
    bad_ids = ids[(ids < PADDING) | (ids >= table.rows)]
    if bad_ids.size and table.dynamic is None:
        raise ValueError(bounds_check.describe(layout, "bad_ids", feature, bad_ids[0]))
    if id_batch.weights is None:
        return
    weights = np.asarray(id_batch.weights)[positions]
    if not np.isfinite(weights[ids != PADDING]).all():
        raise ValueError(
            f"the weights of {feature!r} hold NaN or infinity, which would spread to {table}. "
            "Replace them."
        )


def _warn_of_ids_in_no_bag(id_batch: IdBatch) -> None:
    """Warns of ids before the first offset or past the last.

    Spare capacity may hold anything, but real ids there usually mean that an offset was left out.
    The messages have no counts, so that Python shows each once and not for every batch.
    """
    if id_batch.offsets is None:
        return
    is_id = np.asarray(id_batch.ids) != PADDING
    offsets = np.asarray(id_batch.offsets)
    positions = np.arange(is_id.shape[-1])
    if (is_id & (positions < offsets[..., :1])).any():
        warnings.warn(
            f"feature {id_batch.features[0]!r} has ids before the first offset, which no bag "
            "reads. If the offsets are a cumulative sum of lengths, put 0 in front. If those ids "
            "are meant to be left out, set them to -1.",
            stacklevel=6,  # The caller of `Tables.check`, past its two decorators.
        )
    if (is_id & (positions >= offsets[..., -1:])).any():
        warnings.warn(
            f"feature {id_batch.features[-1]!r} has ids past the last offset, which no bag reads. "
            "If the offsets are only the bags' starts, as torch.nn.EmbeddingBag takes them, append "
            "len(values). If those ids are spare capacity, set them to -1.",
            stacklevel=6,
        )


def check(layout: Layout, inputs: Inputs) -> None:
    """Raises for anything wrong with the inputs, and warns of ids that lie in no bag."""
    for id_batch in host_id_batches(layout, inputs, "check"):
        for feature, positions, _ in live_positions(id_batch):
            _check_feature(layout, id_batch, feature, positions)
        _warn_of_ids_in_no_bag(id_batch)
