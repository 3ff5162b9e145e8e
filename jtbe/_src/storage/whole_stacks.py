"""Operations on all of a stack's rows, on every device that holds some."""

import functools

import jax
import jax.numpy as jnp

from jtbe._src.base.types import Arrays, Stacks
from jtbe._src.kernels import primitives
from jtbe._src.layout.stack_arrays import Role
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import residency


def new_local_array(layout: Layout, stack: Stack, name: str) -> jax.Array:
    """Returns one device's share of an array, in its memory and with its initial value."""
    array, shape = stack.declared[name], stack.local_shape(name)
    if array.on_host:
        return residency.full_on_host(layout, shape, array.initial)
    if array.initial == 0:
        return primitives.zeros(layout, like=shape)
    if array.role is Role.INDEX:
        return primitives.zeros(layout, like=shape, inverted=True)
    return jnp.full(shape.shape, array.initial, shape.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def allocate(layout: Layout, key: str) -> dict[str, jax.Array]:
    """Returns a stack's arrays with their initial values, each made on its own devices."""
    stack = layout.stacks[key]

    def on_device() -> dict[str, jax.Array]:
        return {name: new_local_array(layout, stack, name) for name in stack.declared}

    specs = {name: stack.spec(name) for name in stack.declared}
    return spmd.run(layout.mesh_config, on_device, (), (), specs)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="empty")
def flush_cache(layout: Layout, key: str, arrays: Arrays, *, empty: bool) -> Arrays:
    """Returns a stack's arrays with its cached rows written back, and its cache perhaps empty."""
    stack = layout.stacks[key].local

    def on_device(arrays: Arrays) -> Arrays:
        arrays = residency.flush(layout, stack, arrays)
        return residency.empty_cache(layout, stack, arrays) if empty else arrays

    return spmd.run_on_stack(layout, key, on_device, arrays)


def largest(layout: Layout, key: str, arrays: Arrays, slot: str) -> jax.Array:
    """Returns the maximum of a non-negative optimizer slot over the whole stack."""
    stack = layout.stacks[key]

    def on_device(arrays: Arrays) -> jax.Array:
        most = residency.largest(layout, stack.local, arrays, slot)
        return collectives.reduce(jax.lax.pmax, most, stack.placement.local_shard_axes)

    needed = {name: arrays[name] for name in stack.with_cache([slot])}
    return spmd.run_on_stack(layout, key, on_device, needed, out_specs=jax.P())


def merged(old: Stacks, changed: Stacks) -> Stacks:
    """Returns all the arrays of both, with the changed ones where both have one."""
    return {key: {**old.get(key, {}), **changed.get(key, {})} for key in {**old, **changed}}
