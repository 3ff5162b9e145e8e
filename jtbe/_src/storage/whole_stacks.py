"""Operations on all of a stack's rows, on every device that holds some."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base import tracing
from jtbe._src.base.types import Arrays, Stacks
from jtbe._src.kernels import primitives
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import residency

_T = TypeVar("_T")


def new_local_array(layout: Layout, stack: Stack, name: str) -> jax.Array:
    """Returns one device's share of an array, in its memory and with its initial value."""
    array, shape = stack.declared[name], stack.local_shape(name)
    if array.on_host:
        return residency.full_on_host(layout, shape, array.initial)
    return primitives.full(layout, like=shape, value=array.initial)


@functools.partial(jax.jit, static_argnums=(0, 1))
def allocate(layout: Layout, key: str) -> dict[str, jax.Array]:
    """Returns a stack's arrays with their initial values, each made on its own devices."""
    stack = layout.stacks[key]

    def on_device() -> dict[str, jax.Array]:
        return {name: new_local_array(layout, stack, name) for name in stack.declared}

    specs = {name: stack.spec(name) for name in stack.declared}
    return spmd.run(layout.mesh_config, on_device, (), (), specs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _copy_by_kernel(layout: Layout, key: str, arrays: Arrays) -> Arrays:
    def on_device(arrays: Arrays) -> Arrays:
        return {name: primitives.copy(layout, array) for name, array in arrays.items()}

    return spmd.run_on_stack(layout, key, on_device, arrays)


def copy(layout: Layout, key: str, arrays: Arrays) -> dict[str, jax.Array]:
    """Returns copies of some of a stack's arrays, on which steps are as fast as on new ones.

    On a CPU, `jnp.copy` gives small pages, which make every later step up to a third slower.
    """
    stack = layout.stacks[key]
    # In a program XLA may need no copy at all, and the kernel would keep it from being exported.
    is_eager = not tracing.is_building_program()
    # The kernel has no derivative either.
    by_kernel = {
        name: array
        for name, array in arrays.items()
        if is_eager and not stack.declared[name].on_host and not tracing.is_traced(array)
    }
    copies = {name: jnp.copy(array) for name, array in arrays.items() if name not in by_kernel}
    if by_kernel:
        copies |= _copy_by_kernel(*layout.for_storage(stack), by_kernel)
    return copies


def writing_to_copy(write: Callable[..., _T]) -> Callable[..., _T]:
    """Jits a function that returns new versions of all its arrays, so that it writes to a `copy`.

    Its arguments start with a layout, a table or its stack's key, and some arrays of that stack.
    """
    traced = jax.jit(write, static_argnums=(0, 1))
    in_place = jax.jit(write, static_argnums=(0, 1), donate_argnums=2)

    @functools.wraps(write)
    def write_to_copy(layout: Layout, place: Table | str, arrays: Arrays, *others: object) -> _T:
        if tracing.is_traced((arrays, others)) or tracing.is_building_program():
            return traced(layout, place, arrays, *others)
        key = place.stack if isinstance(place, Table) else place
        return in_place(layout, place, copy(layout, key, arrays), *others)

    return write_to_copy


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
