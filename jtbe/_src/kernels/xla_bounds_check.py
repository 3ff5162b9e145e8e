"""Bad ids and offsets on the xla backend: counted in the program, reported by a callback."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.coo import CooIds
from jtbe._src.layout.structure import Layout

_QUIET_SECONDS = 60
_quiet_until: dict[tuple[str, str, str], float] = {}


def _find(coo: CooIds) -> Iterator[tuple[str, jax.Array, jax.Array]]:
    """For each kind of fault, each feature's count and one of its values."""

    def by_feature(bad: Any, feature: Any, values: Any) -> tuple[jax.Array, jax.Array]:
        bad, feature, values = bad.ravel(), feature.ravel(), values.ravel()
        count = len(coo.tables)
        examples = jnp.where(bad, values, np.iinfo(np.int32).max)
        return (
            jax.ops.segment_sum(bad.astype(jnp.int32), feature, count),
            jax.ops.segment_min(examples, feature, count),
        )

    # Offsets first: bad ones hand ids to the wrong table. One belongs to the bag that it ends.
    if coo.id_batch.offsets is not None:
        bag = jnp.maximum(jax.lax.broadcasted_iota(jnp.int32, coo.offsets.shape, 1) - 1, 0)
        bad = coo.offsets != coo.repaired_offsets
        yield "bad_offsets", *by_feature(bad, coo.feature_of_bag(bag), coo.offsets)
    yield "bad_ids", *by_feature(~coo.is_valid & (coo.ids != -1), coo.feature, coo.ids)


def count(layout: Layout, id_batches: Sequence[CooIds]) -> jax.Array:
    """A row a table, and a column for each kind."""
    total = jnp.zeros((len(layout.tables), len(bounds_check.KINDS)), jnp.int32)
    for coo in id_batches:
        tables = np.array([table.index for table in coo.tables])
        for kind, counts, _ in _find(coo):
            total = total.at[tables, bounds_check.KINDS.index(kind)].add(counts)
    return total


def _on_host(layout: Layout, labels: list[tuple[str, str]], counts: Any, values: Any) -> Any:
    for index in np.flatnonzero(counts):
        kind, feature = labels[index]
        message = bounds_check.describe(layout, kind, feature, int(np.asarray(values)[index]))
        if layout.bounds == "error":
            raise ValueError(message)
        key = kind, feature, str(layout.table_of(feature))
        if time.monotonic() >= _quiet_until.get(key, -np.inf):
            _quiet_until[key] = time.monotonic() + _QUIET_SECONDS
            bounds_check.warn(message)
    return np.False_


def report(layout: Layout, id_batches: Sequence[CooIds]) -> jax.Array:
    """Logs or raises. Returns false, which whatever must wait for this should depend on."""
    found: list[Any] = [(coo, *bounds_error) for coo in id_batches for bounds_error in _find(coo)]
    labels = [(kind, feature) for coo, kind, *_ in found for feature in coo.id_batch.features]
    counts, values = (jnp.concatenate([bounds_error[i] for bounds_error in found]) for i in (2, 3))
    callback = functools.partial(_on_host, layout, labels)
    return jax.lax.cond(
        counts.any(),
        lambda: jax.pure_callback(callback, jax.ShapeDtypeStruct((), bool), counts, values),
        lambda: jnp.array(False),
    )
