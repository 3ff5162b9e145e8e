"""Turns raw ids into rows, so that the rest of a lookup or an update is that of fixed tables.

An id that its dynamic table does not hold gets `abi.ABSENT`. The usual kernels skip that, but count
it in a mean's length. Id batches with no raw ids pass through every function here.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax

from jtbe._src.base.types import Array, Cotangents, Stacks, Token
from jtbe._src.inputs.csr import IdBatch, as_float32
from jtbe._src.inputs.raw import RawIds
from jtbe._src.kernels import descriptors, hyperparams, policies, primitives
from jtbe._src.layout import stacking
from jtbe._src.layout.specs import FeatureSpec
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW
from jtbe._src.layout.structure import Layout
from jtbe._src.sharded import sharded_index
from jtbe._src.tables.pytree import Tables

_T = TypeVar("_T")


def _raw(id_batches: Sequence[IdBatch]) -> dict[int, IdBatch]:
    """Returns the id batches that have raw ids by index, and without weights."""
    return {
        index: dataclasses.replace(id_batch, weights=None)
        for index, id_batch in enumerate(id_batches)
        if isinstance(id_batch.ids, RawIds)
    }


def _replaced(values: Sequence[_T], indices: Sequence[int], new: Sequence[_T]) -> tuple[_T, ...]:
    by_index = dict(zip(indices, new, strict=True))
    return tuple(by_index.get(index, value) for index, value in enumerate(values))


def _with_rows(
    id_batches: Sequence[IdBatch], indices: Sequence[int], rows: Sequence[jax.Array]
) -> tuple[IdBatch, ...]:
    pairs = zip(indices, rows, strict=True)
    by_row = [dataclasses.replace(id_batches[index], ids=its_rows) for index, its_rows in pairs]
    return _replaced(id_batches, indices, by_row)


def _dynamic_stacks(layout: Layout, id_batches: Sequence[IdBatch]) -> list[str]:
    return [key for key in descriptors.stacks_read(layout, id_batches) if layout.stacks[key].index]


def find(tables: Tables, id_batches: Sequence[IdBatch]) -> tuple[IdBatch, ...]:
    """Returns the id batches with rows for their ids. It changes nothing."""
    raw = _raw(id_batches)
    if not raw:
        return tuple(id_batches)
    stacks = {
        key: {name: tables.stacks[key][name] for name in (ID_HIGH, ID_LOW)}
        for key in _dynamic_stacks(tables.layout, id_batches)
    }
    rows = sharded_index.find(tables.layout, stacks, list(raw.values()))
    return _with_rows(id_batches, list(raw), rows)


def reading_initial_values(layout: Layout, id_batches: Sequence[IdBatch]) -> list[int]:
    """Returns the indices of the id batches in which an absent id would read its initial value."""
    if not layout.reads_initial_values:
        return []
    return [i for i, id_batch in enumerate(id_batches) if _dynamic_stacks(layout, [id_batch])]


@jax.named_scope("jtbe.absent")
def _complete(
    kernel: Callable[..., tuple[Token, Sequence[jax.Array]]],
    tables: Tables,
    id_batches: Sequence[IdBatch],
    by_row: Sequence[IdBatch],
    results: Sequence[jax.Array],
    *others: Cotangents,
) -> tuple[jax.Array, ...]:
    """Has a kernel put the absent ids' part into the results. `by_row` is what `find` gave."""
    layout = tables.layout
    indices = reading_initial_values(layout, id_batches)
    if not indices:
        return tuple(results)
    chosen = [id_batches[i] for i in indices]
    rows = [id_batch.ids for id_batch in by_row]
    operands = [[arrays[i] for i in indices] for arrays in (rows, results, *others)]
    keys, seeded = _dynamic_stacks(layout, chosen), policies.seeded(layout, tables.seed)
    completed = sharded_index.read_absent(kernel, layout, keys, seeded, chosen, *operands)
    return _replaced(results, indices, completed)


def add_initial_values(
    tables: Tables,
    id_batches: Sequence[IdBatch],
    by_row: Sequence[IdBatch],
    outputs: Sequence[jax.Array],
) -> tuple[jax.Array, ...]:
    """Adds the absent ids' initial values to a lookup's float32 outputs."""
    return _complete(primitives.add_initial, tables, id_batches, by_row, outputs)


def fill_weight_grads(
    tables: Tables,
    id_batches: Sequence[IdBatch],
    by_row: Sequence[IdBatch],
    grads: Sequence[jax.Array],
    cotangents: Cotangents,
) -> tuple[jax.Array, ...]:
    """Writes the gradients of the absent ids' weights among those of the others'."""
    kernel = primitives.initial_grad
    return _complete(kernel, tables, id_batches, by_row, grads, as_float32(cotangents))


class Claimed(NamedTuple):
    """What an update has done to its dynamic tables before it trains them."""

    id_batches: tuple[IdBatch, ...]  # With rows for their ids.
    stacks: Stacks  # The arrays that have changed.
    counters: jax.Array | None  # The `policies.COUNTERS` of each table, if any was claimed.


@jax.named_scope("jtbe.claim")
def claim(
    tables: Tables,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
    is_taken: Array | bool,
) -> Claimed:
    """Records the use of the ids that have a cotangent, and admits those of them that are new."""
    layout = tables.layout
    raw = {i: batch for i, batch in _raw(id_batches).items() if cotangents[i] is not None}
    indices, trained = list(raw), list(raw.values())
    stacks = {
        key: {name: tables.stacks[key][name] for name in layout.stacks[key].written_by_claim()}
        for key in _dynamic_stacks(layout, trained)
        if layout.stacks[key].rule.trains
    }
    if not stacks:
        return Claimed(find(tables, id_batches), {}, None)

    now = policies.at_time(layout, tables.seed, hyperparams.next_step(tables.step), is_taken)
    if layout.mesh_config is not None:
        counters, rows, changed = sharded_index.claim(layout, stacks, now, trained, token)
        return Claimed(find(tables, _with_rows(id_batches, indices, rows)), changed, counters)
    # This is the lookup's own find, which XLA does only once.
    by_row = find(tables, id_batches)
    found, counts = [by_row[i].ids for i in indices], [None for _ in indices]
    counters, rows, changed = primitives.claim(
        layout, stacks, now, trained, found, counts, token, whole_dim=None
    )
    return Claimed(_with_rows(by_row, indices, rows), changed, counters)


def numbered(layout: Layout, id_batches: Sequence[IdBatch]) -> tuple[Layout, tuple[IdBatch, ...]]:
    """Returns fixed tables and ids whose gradient has the same norm. It needs no index."""
    raw = _raw(id_batches)
    if not raw:
        return layout, tuple(id_batches)
    rows = max(sharded_index.count_ids(layout, list(raw.values())), 1)
    # The numbers run through all the dynamic tables, so those that lie together can be one table.
    entries: dict[str, stacking.Entry] = {}
    first_of: dict[tuple[str, int], str] = {}
    stand_for: dict[str, str] = {}
    for name, table in layout.tables.items():
        stand_for[name] = (
            first_of.setdefault((table.stack, table.owner), name) if table.dynamic else name
        )
        if stand_for[name] == name:
            entry = stacking.entry_of(layout, table)._replace(memory="device", cache=None)
            entries[name] = entry._replace(rows=rows, dynamic=None) if table.dynamic else entry
    features = {
        name: FeatureSpec(stand_for[spec.table], spec.pooling)
        for name, spec in layout.features.items()
    }
    fixed = stacking.build_layout(
        entries, features, "ignore", layout.backend, mesh_config=layout.mesh_config
    )
    numbers = sharded_index.number(layout, list(raw.values()))
    return fixed, _with_rows(id_batches, list(raw), numbers)
