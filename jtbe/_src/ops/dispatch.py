"""Reading and updating whole `Tables`, on parts, with no differentiation."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtbe._src.base import exact_counter
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, hyperparams, primitives
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import collectives, spmd
from jtbe._src.sharded import sharded_kernels
from jtbe._src.storage import residency, stored_rows
from jtbe._src.tables.pytree import Tables


def _kernels_of(layout: Layout) -> Any:
    return primitives if layout.mesh_config is None else sharded_kernels


def _over_devices(layout: Layout, x: Any) -> Any:
    """The largest of the values that devices have, if this runs on each of them."""
    if layout.mesh_config is None or not spmd.is_manual(layout.mesh_config):
        return x
    return jax.lax.pmax(x, layout.mesh_config.axes)


def _current_hyper(tables: Tables) -> Any:
    return hyperparams.current(
        tables.layout, tables.step, tables.rates, tables.seed, tables.max_counter
    )


def _read_operands(tables: Tables, id_batches: Sequence[IdBatch]) -> tuple[dict[str, Any], Any]:
    layout = tables.layout
    stacks = [layout.stacks[key] for key in descriptors.stacks_read(layout, id_batches)]
    arrays = {s.key: {n: tables.stacks[s.key][n] for n in s.read_by_lookup()} for s in stacks}
    decays = any(stack.decays for stack in stacks)
    return arrays, _current_hyper(tables) if decays else hyperparams.fixed(layout)


@jax.jit
@jax.named_scope("jtbe.lookup")
def read(tables: Tables, id_batches: Sequence[IdBatch]) -> tuple[Any, tuple[Any, ...]]:
    """Returns a token, and each part's output."""
    return _kernels_of(tables.layout).lookup(
        tables.layout, *_read_operands(tables, id_batches), id_batches
    )


@jax.jit
@jax.named_scope("jtbe.weight_grad")
def weight_grads(
    tables: Tables, id_batches: Sequence[IdBatch], cotangents: Sequence[Any]
) -> tuple[Any, tuple[Any, ...]]:
    """Returns a token, and the gradient of each part's per-id weights."""
    operands = *_read_operands(tables, id_batches), id_batches, cotangents
    return _kernels_of(tables.layout).weight_grad(tables.layout, *operands)


def _trained(
    layout: Layout, id_batches: Sequence[IdBatch], cotangents: Sequence[Any]
) -> tuple[list[str], list[Any]]:
    """The stacks that a gradient changes, and its cotangents."""
    # Dropping a frozen feature's cotangent also spares the model the work of computing it.
    cotangents = [
        None if all(layout.table_of(feature).frozen for feature in id_batch.features) else cotangent
        for id_batch, cotangent in zip(id_batches, cotangents, strict=True)
    ]
    trained = [
        id_batch for id_batch, y in zip(id_batches, cotangents, strict=True) if y is not None
    ]
    keys = descriptors.stacks_read(layout, trained)
    return [key for key in keys if layout.stacks[key].rule.trains], cotangents


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("jtbe.norm")
def squared_norm(
    layout: Layout, id_batches: Sequence[IdBatch], cotangents: Sequence[Any]
) -> jax.Array:
    keys, cotangents = _trained(layout, id_batches, cotangents)
    stacks: dict[str, Any] = {key: {} for key in keys}
    # With no settings, so that max_gradient clips nothing.
    return _kernels_of(layout).norm(
        layout, stacks, 0 * hyperparams.fixed(layout), id_batches, cotangents
    )


def _largest_count(tables: Tables, key: str) -> jax.Array:
    layout, stack = tables.layout, tables.layout.stacks[key]
    slot = stack.rule.max_counter_slot
    assert slot is not None

    def local(arrays: Any) -> jax.Array:
        most = residency.largest(layout, stack.local, arrays, slot)
        return collectives.reduce(jax.lax.pmax, most, stack.placement.local_shard_axes)

    arrays = {name: tables.stacks[key][name] for name in stack.with_cache([slot])}
    return stored_rows.run(layout, key, local, arrays, out=jax.P())


def _refreshed_max_counter(tables: Tables, taken: Any) -> Any:
    if not (every := tables.layout.refresh_every):
        return tables.max_counter
    stacks = [key for key, s in tables.layout.stacks.items() if s.rule.max_counter_slot]
    return jax.lax.cond(
        (exact_counter.remainder(hyperparams.next_step(tables.step), every) == 0) & taken,
        lambda: 1 + jnp.stack([_largest_count(tables, key) for key in stacks]).max(),
        lambda: tables.max_counter,
    )


def _counted(
    tables: Tables, bounds_errors: jax.Array, taken: jax.Array
) -> tuple[Any, Sequence[Any]]:
    """Returns the step counter, and those of each kind of fault, after an update."""
    # They are floats, but whole numbers, which have no derivative.
    old = jax.lax.stop_gradient(
        (tables.step, [tables.counters[kind] for kind in bounds_check.KINDS])
    )
    if tables.layout.mesh_config is not None:  # XLA cannot partition a kernel.
        return exact_counter.after_update(*old, bounds_errors, taken)
    return primitives.count(tables.layout, *old, bounds_errors, taken)


@jax.jit
@jax.named_scope("jtbe.update")
def _step(
    tables: Tables, id_batches: Sequence[IdBatch], cotangents: Sequence[Any], token: Any, skip: Any
) -> Tables:
    layout = tables.layout
    taken: Any = True
    if skip is not None:
        skip = _over_devices(layout, skip.astype(jnp.int32)) != 0
        # Padding touches nothing, and unlike a cond it keeps the step in one CUDA graph.
        id_batches = [
            dataclasses.replace(id_batch, ids=jnp.where(skip, -1, id_batch.ids))
            for id_batch in id_batches
        ]
        taken = ~skip
    keys, cotangents = _trained(layout, id_batches, cotangents)
    tables = dataclasses.replace(tables, max_counter=_refreshed_max_counter(tables, taken))
    stepped = {s.key: s.with_cache(s.row_arrays()) for s in map(layout.stacks.__getitem__, keys)}
    stacks = {key: {name: tables.stacks[key][name] for name in stepped[key]} for key in keys}
    hyper = _current_hyper(tables)
    bounds_errors, stacks = _kernels_of(layout).update(
        layout, stacks, hyper, id_batches, cotangents, token
    )
    count, counters = _counted(tables, bounds_errors, jnp.int32(taken))
    by_kind = dict(zip(bounds_check.KINDS, counters, strict=True))
    return dataclasses.replace(tables, stacks=stacks, step=count, counters=by_kind)


def step(
    tables: Tables,
    id_batches: Sequence[IdBatch],
    cotangents: Sequence[Any],
    token: Any,
    skip: Any = None,
) -> Tables:
    """Takes one optimizer step. A part whose cotangent is None is only checked."""
    for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
        if cotangent is not None:
            tables.layout.require_writable(tables.layout.features[id_batch.features[0]].table)
    mesh = jax.sharding.get_abstract_mesh()
    shared = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    if shared and tables.layout.mesh_config is None:
        raise NotImplementedError(
            f"tables with no mesh cannot be updated inside shard_map or pmap (axis {shared[0]!r}), "
            "where each device's copy would take a different step. Make them with mesh=."
        )
    # The jitted half returns only the arrays that it changed: it would copy any others.
    changed = _step(tables, id_batches, cotangents, token, skip)
    stacks = {key: {**old, **changed.stacks.get(key, {})} for key, old in tables.stacks.items()}
    counters = {**tables.counters, **changed.counters}
    return dataclasses.replace(changed, stacks=stacks, counters=counters)
