"""Bad ids and offsets: the check on the host, and the kernels' way into the log."""

import bisect
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jtbe._src.base.logs import logger
from jtbe._src.inputs.csr import IdBatch, Inputs, to_id_batches
from jtbe._src.layout.structure import Layout

# In the order of FaultKind in ffi/common/descriptors.h.
KINDS = ("bad_ids", "bad_offsets")


def warn(message: str) -> None:
    """Called by the kernels, at a limited rate."""
    logger.warning("%s (Logged once a minute; Tables.stats() has the counts.)", message)


def describe(layout: Layout, kind: str, feature: str, value: int) -> str:
    """As Describe in ffi/common/faults.h."""
    table = layout.table_of(feature)
    if kind == "bad_ids":
        return (
            f"feature {feature!r}: id {value} is outside {table}. "
            "If these are raw ids, use jtbe.hash_ids. Padding is -1."
        )
    return (
        f"feature {feature!r} of {table}: offset {value} is out of order or out of range. "
        "Offsets must not fall, and must lie between 0 and len(values)."
    )


def host_id_batches(layout: Layout, inputs: Inputs, caller: str) -> tuple[IdBatch, ...]:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs)):
        raise TypeError(
            f"{caller} needs the values on the host. Call it before jax.jit, not inside."
        )
    return to_id_batches(layout, inputs)


def live_positions(id_batch: IdBatch) -> Iterator[tuple[str, Any, int]]:
    """Each feature with an index of its positions and its count of bags. Checks the offsets."""
    if id_batch.offsets is None:
        yield (
            id_batch.features[0],
            ...,
            math.prod(id_batch.ids.shape[: -1 if id_batch.ids.ndim > 1 else None]),
        )
        return
    capacity = id_batch.ids.shape[-1]
    offsets, firsts = np.asarray(id_batch.offsets), id_batch.edges
    for shard in np.ndindex(offsets.shape[:-1]):
        edges = offsets[shard]
        wrong = (edges < np.maximum.accumulate(edges).clip(0)) | (edges > capacity)
        if wrong.any():
            index = int(wrong.argmax())
            feature = id_batch.features[max(bisect.bisect_left(firsts, index) - 1, 0)]
            raise ValueError(
                f"feature {feature!r}: offset {edges[index]} at index {index} is out of order or "
                f"out of range. Offsets must not fall, and must lie between 0 and {capacity:,}."
            )
        for i, feature in enumerate(id_batch.features):
            first, end = firsts[i : i + 2]
            yield feature, (*shard, slice(edges[first], edges[end])), end - first


def _warn_of_ids_in_no_bag(id_batch: IdBatch) -> None:
    """Spare capacity may hold anything, but real ids there usually mean that an offset is lost."""
    if id_batch.offsets is None:
        return
    is_real, offsets = np.asarray(id_batch.ids) != -1, np.asarray(id_batch.offsets)
    positions = np.arange(is_real.shape[-1])
    # With no counts in a message, Python shows it once and not for every batch.
    if (is_real & (positions < offsets[..., :1])).any():
        warnings.warn(
            f"feature {id_batch.features[0]!r} has ids before the first offset, which no bag reads. If "
            "the offsets are a cumulative sum of lengths, put 0 in front. If those ids are meant "
            "to be left out, set them to -1.",
            stacklevel=6,
        )
    if (is_real & (positions >= offsets[..., -1:])).any():
        warnings.warn(
            f"feature {id_batch.features[-1]!r} has ids past the last offset, which no bag reads. If "
            "the offsets are only the bags' starts, as torch.nn.EmbeddingBag takes them, append "
            "len(values). If those ids are spare capacity, set them to -1.",
            stacklevel=6,
        )


def check(layout: Layout, inputs: Inputs) -> None:
    for id_batch in host_id_batches(layout, inputs, "check"):
        for feature, live, _ in live_positions(id_batch):
            table = layout.table_of(feature)
            ids = np.asarray(id_batch.ids)[live]
            bad = ids[(ids < -1) | (ids >= table.rows)]
            if bad.size:
                raise ValueError(describe(layout, "bad_ids", feature, bad[0]))
            weights = (
                np.ones_like(ids)
                if id_batch.weights is None
                else np.asarray(id_batch.weights)[live]
            )
            if not np.isfinite(weights[ids != -1]).all():
                raise ValueError(
                    f"the weights of {feature!r} hold NaN or infinity, which would spread to "
                    f"{table}. Replace them."
                )
        _warn_of_ids_in_no_bag(id_batch)
