"""Bad ids and offsets: the check on the host, and the kernels' way into the log."""

import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jtbe._layout import Layout
from jtbe._parts import Inputs, Part, to_parts

# In the order of FaultKind in ffi/common/descriptors.h.
KINDS = ("bad_ids", "bad_offsets")

logger = logging.getLogger("jtbe")


def warn(message: str) -> None:
    """Called by the kernels, at a limited rate."""
    logger.warning("%s (Logged once a minute; Tables.stats() has the counts.)", message)


def _live_positions(part: Part) -> Iterator[tuple[str, Any]]:
    """Each feature with an index of its positions, after checking the offsets."""
    if part.offsets is None:
        yield part.features[0], ...
        return
    capacity = part.ids.shape[-1]
    offsets = np.asarray(part.offsets)
    for shard in np.ndindex(offsets.shape[:-1]):
        edges = offsets[shard]
        wrong = (edges < np.maximum.accumulate(edges).clip(0)) | (edges > capacity)
        if wrong.any():
            index = int(wrong.argmax())
            feature = part.features[max(index - 1, 0) // max(part.batch, 1)]
            raise ValueError(
                f"feature {feature!r}: offset {edges[index]} at index {index} is out of order or "
                f"out of range. Offsets must rise from 0 to at most len(values), {capacity:,}."
            )
        for i, feature in enumerate(part.features):
            yield feature, (*shard, slice(edges[i * part.batch], edges[(i + 1) * part.batch]))


def check(layout: Layout, inputs: Inputs) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs)):
        raise TypeError("check needs the values on the host. Call it before jax.jit, not inside.")
    for part in to_parts(layout, inputs):
        for feature, live in _live_positions(part):
            table = layout.table_of(feature)
            ids = np.asarray(part.ids)[live]
            bad = ids[(ids < -1) | (ids >= table.rows)]
            if bad.size:
                raise ValueError(
                    f"feature {feature!r}: id {bad[0]} is outside {table}. "
                    "If these are raw ids, use jtbe.hash_ids. Padding is -1."
                )
            weights = np.ones_like(ids) if part.weights is None else np.asarray(part.weights)[live]
            if not np.isfinite(weights[ids != -1]).all():
                raise ValueError(
                    f"the weights of {feature!r} hold NaN or infinity, which would spread to "
                    f"{table}. Replace them."
                )
