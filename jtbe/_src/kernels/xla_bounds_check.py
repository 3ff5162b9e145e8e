"""Bad ids and offsets on the xla backend, and refused ids: counted, and reported by a callback."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import ordering
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.types import Array, Token
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.coo import CooIds
from jtbe._src.layout.structure import Layout

# Each kind of error in each feature is logged at most once in this time.
_QUIET_SECONDS = 60
_quiet_until: dict[tuple[str, ...], float] = {}


class _Errors(NamedTuple):
    """The bounds errors of one kind in an id batch."""

    kind: str
    counts: jax.Array  # `[features]`
    examples: jax.Array  # `[features]`: one bad value of each feature that has any.


def _find(coo: CooIds) -> Iterator[_Errors]:
    def by_feature(kind: str, is_bad: jax.Array, feature: jax.Array, values: jax.Array) -> _Errors:
        is_bad, feature, features = is_bad.ravel(), feature.ravel(), len(coo.tables)
        bad_values = jnp.where(is_bad, values.ravel(), INT32_MAX)
        counts = jax.ops.segment_sum(is_bad.astype(jnp.int32), feature, features)
        return _Errors(kind, counts, jax.ops.segment_min(bad_values, feature, features))

    # Offsets first: bad ones hand ids to the wrong table. One belongs to the bag that it ends.
    if coo.id_batch.offsets is not None:
        bag = jnp.maximum(jax.lax.broadcasted_iota(jnp.int32, coo.offsets.shape, 1) - 1, 0)
        is_repaired = coo.offsets != coo.repaired_offsets
        yield by_feature("bad_offsets", is_repaired, coo.feature_of_bag(bag), coo.offsets)
    is_fixed = coo.by_table(lambda table: table.dynamic is None, bool)
    yield by_feature("bad_ids", is_fixed & ~coo.is_valid & (coo.ids != -1), coo.feature, coo.ids)


def count(layout: Layout, coos: Sequence[CooIds]) -> jax.Array:
    """Returns the number of bounds errors of each kind in each table, `[tables, kinds]`."""
    total = jnp.zeros((len(layout.tables), len(bounds_check.KINDS)), jnp.int32)
    for coo in coos:
        tables = np.array([table.index for table in coo.tables])
        for errors in _find(coo):
            total = total.at[tables, bounds_check.KINDS.index(errors.kind)].add(errors.counts)
    return total


def _warn(key: tuple[str, ...], message: str) -> None:
    if time.monotonic() >= _quiet_until.get(key, -np.inf):
        _quiet_until[key] = time.monotonic() + _QUIET_SECONDS
        bounds_check.warn(message)


def _report_on_host(
    layout: Layout, labels: list[tuple[str, str]], counts: Array, examples: Array
) -> np.ndarray:
    """Logs or raises. `labels` has the kind and the feature of each count. Returns a token."""
    for index in np.flatnonzero(counts):
        kind, feature = labels[index]
        message = bounds_check.describe(layout, kind, feature, int(np.asarray(examples)[index]))
        if layout.bounds == "error":
            raise ValueError(message)
        _warn((kind, feature, str(layout.table_of(feature))), message)
    return np.zeros(1, np.float32)


def _if_any(callback: Callable[..., np.ndarray], counts: jax.Array, *others: jax.Array) -> Token:
    """Calls the host if any count is not zero."""

    def call_host() -> Token:
        token = jax.ShapeDtypeStruct((1,), jnp.float32)
        return jax.pure_callback(callback, token, counts, *others)

    return jax.lax.cond(counts.any(), call_host, ordering.no_token)


def report(layout: Layout, coos: Sequence[CooIds]) -> Token:
    """Logs or raises for any bounds errors. Returns a token, without which XLA would drop this."""
    labels, all_errors = [], []
    for coo in coos:
        for errors in _find(coo):
            labels += [(errors.kind, feature) for feature in coo.id_batch.features]
            all_errors.append(errors)
    counts = jnp.concatenate([errors.counts for errors in all_errors])
    examples = jnp.concatenate([errors.examples for errors in all_errors])

    return _if_any(functools.partial(_report_on_host, layout, labels), counts, examples)


def report_refusals(layout: Layout, refused: jax.Array) -> Token:
    """Logs each table that has refused some ids, given their counts. Returns a token."""

    def report_on_host(refused: Array) -> np.ndarray:
        for name in itertools.compress(layout.tables, np.asarray(refused)):
            _warn(("refused", name), bounds_check.describe_refusal(name))
        return np.zeros(1, np.float32)

    return _if_any(report_on_host, refused)
