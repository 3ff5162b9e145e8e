"""Looks up and updates whole `Tables`, given id batches. Nothing here is differentiated.

It picks the arrays that an operation needs, and runs the primitive or its sharded counterpart.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtbe._src.base import exact_counter
from jtbe._src.base.types import Array, Cotangents, Stacks, Token
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, hyperparams, primitives
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.ops import resolving
from jtbe._src.sharded import sharded_kernels, unfused_update
from jtbe._src.storage import index_counters, whole_stacks
from jtbe._src.tables.pytree import Tables


def _current_hyper(tables: Tables) -> jax.Array:
    return hyperparams.current(
        tables.layout, tables.step, tables.rates, tables.seed, tables.max_counter
    )


def _read_operands(tables: Tables, id_batches: Sequence[IdBatch]) -> tuple[Stacks, Array]:
    """Returns the arrays and the hyperparameters that it takes to read these ids."""
    layout, stacks, decays = tables.layout, {}, False
    for key in descriptors.stacks_read(layout, id_batches):
        stack = layout.stacks[key]
        stacks[key] = {name: tables.stacks[key][name] for name in stack.read_by_lookup()}
        decays |= stack.decays
    return stacks, _current_hyper(tables) if decays else hyperparams.fixed(layout)


@jax.jit
@jax.named_scope("jtbe.lookup")
def read(tables: Tables, id_batches: Sequence[IdBatch]) -> tuple[Token, tuple[jax.Array, ...]]:
    """Returns a token, and each id batch's output."""
    layout = tables.layout
    lookup = sharded_kernels.lookup if layout.mesh_config else primitives.lookup
    stacks, hyper = _read_operands(tables, id_batches)
    by_row = resolving.find(tables, id_batches)
    if not resolving.reading_initial_values(layout, id_batches):
        return lookup(layout, stacks, hyper, by_row)
    # A bag is rounded only once its absent ids are in it.
    unrounded = dataclasses.replace(layout, output_dtype=jnp.dtype(jnp.float32))
    token, sums = lookup(unrounded, stacks, hyper, by_row)
    sums = resolving.add_initial_values(tables, id_batches, by_row, sums)
    return token, tuple(output.astype(layout.lookup_dtype) for output in sums)


@jax.jit
@jax.named_scope("jtbe.weight_grad")
def weight_grads(
    tables: Tables, id_batches: Sequence[IdBatch], cotangents: Cotangents
) -> tuple[Token, tuple[jax.Array, ...]]:
    """Returns a token, and the gradient of each id batch's per-id weights."""
    layout = tables.layout
    weight_grad = sharded_kernels.weight_grad if layout.mesh_config else primitives.weight_grad
    stacks, hyper = _read_operands(tables, id_batches)
    by_row = resolving.find(tables, id_batches)
    token, grads = weight_grad(layout, stacks, hyper, by_row, cotangents)
    return token, resolving.fill_weight_grads(tables, id_batches, by_row, grads, cotangents)


def _trained(
    layout: Layout, id_batches: Sequence[IdBatch], cotangents: Cotangents
) -> tuple[list[str], Cotangents]:
    """Returns the keys of the stacks that a gradient changes, and the cotangents that do so."""
    trained, needed = [], []
    for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
        # Dropping a frozen feature's cotangent also spares the model the work of computing it.
        is_frozen = all(layout.table_of(feature).frozen for feature in id_batch.features)
        needed.append(None if is_frozen else cotangent)
        if needed[-1] is not None:
            trained.append(id_batch)
    keys = descriptors.stacks_read(layout, trained)
    return [key for key in keys if layout.stacks[key].rule.trains], needed


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("jtbe.norm")
def squared_norm(
    layout: Layout, id_batches: Sequence[IdBatch], cotangents: Cotangents
) -> jax.Array:
    """Returns the squared norm of the gradient of the tables that are not frozen."""
    norm = sharded_kernels.norm if layout.mesh_config else primitives.norm
    layout, id_batches = resolving.numbered(layout, id_batches)
    keys, cotangents = _trained(layout, id_batches, cotangents)
    # With no settings, so that max_gradient clips nothing.
    hyper = 0 * hyperparams.fixed(layout)
    return norm(layout, {key: {} for key in keys}, hyper, id_batches, cotangents)


def _refreshed_max_counter(tables: Tables, is_taken: jax.Array | bool) -> jax.Array | None:
    """Returns the `max_counter` of the coming step, which is computed anew every so many steps."""
    layout = tables.layout
    if not layout.refresh_every:
        return tables.max_counter

    def refresh() -> jax.Array:
        largest = [
            whole_stacks.largest(layout, key, tables.stacks[key], stack.rule.max_counter_slot)
            for key, stack in layout.stacks.items()
            if stack.rule.max_counter_slot
        ]
        return 1 + jnp.stack(largest).max()

    phase = exact_counter.remainder(hyperparams.next_step(tables.step), layout.refresh_every)
    return jax.lax.cond((phase == 0) & is_taken, refresh, lambda: tables.max_counter)


def _updated_stacks(
    tables: Tables,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
    skip: jax.Array | None,
) -> tuple[jax.Array, Stacks]:
    """Returns the counts of bounds errors `[tables, kinds]`, and the arrays that changed."""
    layout = tables.layout
    if skip is not None and not layout.mesh_config:
        # Padding touches nothing, and unlike a cond it keeps the step in one CUDA graph.
        id_batches = [
            dataclasses.replace(id_batch, ids=jnp.where(skip, -1, id_batch.ids))
            for id_batch in id_batches
        ]
    keys, cotangents = _trained(layout, id_batches, cotangents)
    if not keys:
        check = sharded_kernels.check_bounds if layout.mesh_config else primitives.check_bounds
        return check(layout, id_batches), {}
    stacks = {
        key: {name: tables.stacks[key][name] for name in layout.stacks[key].written_by_update()}
        for key in keys
    }
    operands = _current_hyper(tables), id_batches, cotangents, token
    if layout.mesh_config:
        return sharded_kernels.update(layout, stacks, *operands, skip)
    fused = {key: stacks[key] for key in keys if layout.stacks[key].rule.is_fused}
    if fused:
        bounds_errors, updated = primitives.update(layout, fused, *operands)
    else:
        bounds_errors, updated = primitives.check_bounds(layout, id_batches), {}
    unfused = {
        key: unfused_update.step(None, layout.stacks[key], layout, {key: arrays}, *operands)
        for key, arrays in stacks.items()
        if key not in fused
    }
    return bounds_errors, {**updated, **unfused}


def _counted(
    tables: Tables, bounds_errors: jax.Array, taken: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns the step counter and the counters of bounds errors, after `taken` updates."""
    # They are floats, but whole numbers, which have no derivative.
    step = jax.lax.stop_gradient(tables.step)
    counters = jax.lax.stop_gradient([tables.counters[kind] for kind in bounds_check.KINDS])
    new_counters: Sequence[jax.Array]
    if tables.layout.mesh_config:  # XLA cannot partition a kernel.
        step, new_counters = exact_counter.after_update(step, counters, bounds_errors, taken)
    else:
        step, new_counters = primitives.count(tables.layout, step, counters, bounds_errors, taken)
    return step, dict(zip(bounds_check.KINDS, new_counters, strict=True))


def _is_true_on_any_device(layout: Layout, flag: jax.Array) -> jax.Array:
    """Returns a boolean that all devices agree on, though each has its own in a `shard_map`."""
    if layout.mesh_config is None or not spmd.is_manual(layout.mesh_config):
        return flag
    return jax.lax.pmax(flag.astype(jnp.int32), layout.mesh_config.axes) != 0


@jax.jit
@jax.named_scope("jtbe.update")
def _step(
    tables: Tables,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
    skip: jax.Array | None,
) -> Tables:
    """Returns tables that hold only the arrays and counters that the step changed.

    A jitted function copies any array that it passes through, so `step` puts the others back.
    """
    is_taken: jax.Array | bool = True
    if skip is not None:
        skip = _is_true_on_any_device(tables.layout, skip)
        is_taken = ~skip
    tables = dataclasses.replace(tables, max_counter=_refreshed_max_counter(tables, is_taken))
    claimed = resolving.claim(tables, id_batches, cotangents, token, is_taken)
    tables = dataclasses.replace(tables, stacks=whole_stacks.merged(tables.stacks, claimed.stacks))
    bounds_errors, stacks = _updated_stacks(tables, claimed.id_batches, cotangents, token, skip)
    step, counters = _counted(tables, bounds_errors, jnp.int32(is_taken))
    if claimed.counters is not None:
        counters |= index_counters.after_claim(tables.counters, claimed.counters)
    stacks = whole_stacks.merged(claimed.stacks, stacks)
    return dataclasses.replace(tables, stacks=stacks, step=step, counters=counters)


def _require_one_copy(layout: Layout) -> None:
    """Raises inside a map over devices that the tables know nothing of."""
    mesh = jax.sharding.get_abstract_mesh()
    mapped = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    if mapped and layout.mesh_config is None:
        raise NotImplementedError(
            f"tables with no mesh cannot be updated inside shard_map or pmap (axis {mapped[0]!r}), "
            "where each device's copy would take a different step. Make them with mesh=."
        )


def step(
    tables: Tables,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
    skip: jax.Array | None = None,
) -> Tables:
    """Takes one optimizer step. An id batch whose cotangent is None is only checked."""
    layout = tables.layout
    for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
        if cotangent is not None:
            layout.require_writable(layout.table_of(id_batch.features[0]).name)
    _require_one_copy(layout)
    changed = _step(tables, id_batches, cotangents, token, skip)
    stacks = whole_stacks.merged(tables.stacks, changed.stacks)
    counters = {**tables.counters, **changed.counters}
    return dataclasses.replace(changed, stacks=stacks, counters=counters)
