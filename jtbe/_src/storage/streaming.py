"""Moves a table to or from the hosts in blocks of consecutive rows, each through one device."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.kernels import primitives
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import residency, stored_rows
from jtbe._src.storage.stored_rows import Arrays, Where

_BLOCK_ELEMENTS = 1 << 22


def _own_rows(stack: Stack, where: Where, first_id: Any, size: int) -> jax.Array:
    """This device's rows of the blocks of its whole group, which follow each other."""
    shards = stack.placement.row_shards
    steps = jnp.arange(size * stack.placement.column_shards, dtype=jnp.int32)
    return where.own_rows(stack, first_id + steps * shards + spmd.index(stack.placement.row_axes))


def _transpose(stack: Stack, x: jax.Array) -> jax.Array:
    axes = stack.placement.row_axes + stack.placement.column_axes
    return collectives.as_bits(lambda bits: collectives.all_to_all(bits, axes), x)


def _each_device(layout: Layout) -> jax.P:
    return jax.P(layout.mesh_config.axes) if layout.mesh_config else jax.P()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _collect(layout: Layout, key: str, size: int, arrays: Arrays, where: Where, firsts: Any) -> Any:
    stack = layout.stacks[key]
    shards = stack.placement.row_shards, stack.placement.column_shards

    def local(arrays: Arrays, where: Where, firsts: Any) -> Arrays:
        device = spmd.index(layout.mesh_config.axes if layout.mesh_config else ())
        rows, block = _own_rows(stack, where, firsts[device], size), {}
        for name, array in residency.get(layout, stack.local, arrays, rows).items():
            rest = array.shape[1:]
            x = _transpose(stack, array).reshape(*shards, -1, *rest)
            x = jnp.moveaxis(x, 2, 0).reshape(size, shards[1], *rest)
            block[name] = stored_rows.join_columns(stack, name, x)
        return block

    return stored_rows.run(layout, key, local, arrays, where, firsts, out=_each_device(layout))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _deal(
    layout: Layout, key: str, arrays: Arrays, where: Where, first: Any, blocks: Arrays
) -> Any:
    stack = layout.stacks[key]

    def local(arrays: Arrays, where: Where, first: Any, block: Arrays) -> Arrays:
        own = {}
        for name, x in block.items():
            x = stored_rows.split_columns(stack, name, x)
            x = jnp.moveaxis(x.reshape(-1, stack.placement.row_shards, *x.shape[1:]), 0, 2)
            own[name] = _transpose(stack, x.reshape(-1, *x.shape[3:]))
        rows = _own_rows(stack, where, first, len(block["weight"]))
        return primitives.put(layout, arrays, rows, own, jnp.zeros(1, jnp.float32))

    specs = spmd.stack_specs(layout, {key: arrays})[key]
    every = specs, jax.P(), jax.P(), _each_device(layout)
    return spmd.run(layout.mesh_config, local, (arrays, where, first, blocks), every, specs)


class Blocks:
    """A table's, of `size` rows. Every host must make the same calls."""

    def __init__(self, layout: Layout, table: Table) -> None:
        self._layout, self._stack = layout, layout.stacks[table.stack]
        self._where, placement = Where.of(self._stack, table), self._stack.placement
        self._names = list(self._stack.local.row_arrays())
        every = layout.mesh_config.axes if layout.mesh_config else ()

        def index(axes: Any) -> np.ndarray:
            return (
                layout.mesh_config.indices(axes).ravel() if layout.mesh_config else np.zeros(1, int)
            )

        self._holds = index(placement.owner_axes) == table.owner
        self._member = index(placement.row_axes + placement.column_axes)
        self._replica = index(axis for axis in every if axis not in placement.axes)
        # A power of two, so that tables share their programs.
        share = -(-placement.local_rows(self._where.rows) // int(self._holds.sum()))
        most = max(_BLOCK_ELEMENTS // (table.dim * placement.row_shards), 1)
        self.size = placement.row_shards << (min(share, most) - 1).bit_length()
        self._group = self.size * placement.row_shards * placement.column_shards

    def _span(self, first: int, device: int) -> slice:
        start = first + int(self._member[device]) * self.size
        return slice(
            start, max(start, min(start + self.size, self._where.rows) * self._holds[device])
        )

    def read(self, arrays: Mapping[str, Any]) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        """Yields this host's share of the stored rows. Replicas divide the work."""
        arrays = {name: arrays[name] for name in self._stack.with_cache(self._names)}
        rows = self._where.rows
        for first in range(0, rows, self._group * (int(self._replica.max()) + 1)):
            firsts = np.minimum(first + self._replica * self._group, rows).astype(np.int32)
            found = _collect(self._layout, self._stack.key, self.size, arrays, self._where, firsts)
            by_device: dict[int, Arrays] = {}
            for name, array in found.items():
                for shard in array.addressable_shards:
                    device = (shard.index[0].start or 0) // self.size
                    by_device.setdefault(device, {})[name] = shard.data
            for device, block in by_device.items():
                span = self._span(int(firsts[device]), device)
                if count := span.stop - span.start:
                    yield span, {name: np.asarray(x)[:count] for name, x in block.items()}

    def write(self, arrays: Arrays, source: Callable[[slice], Arrays]) -> Arrays:
        """Sets the table from `source`, which gives stored rows. It uses up the arrays.

        Any cache must be empty.
        """
        layout, own = self._layout, {name: arrays[name] for name in self._names}
        for first in range(0, self._where.rows, self._group):
            blocks = self._blocks(first, functools.cache(lambda *ends: source(slice(*ends))))
            own = jax.block_until_ready(
                _deal(layout, self._stack.key, own, self._where, first, blocks)
            )
        return arrays | own

    def _blocks(self, first: int, source: Callable[[int, int], Arrays]) -> Arrays:
        likes = self._stack.row_arrays()

        def block(name: str, index: tuple[slice, ...]) -> np.ndarray:
            span = self._span(first, (index[0].start or 0) // self.size)
            rows = np.zeros((self.size, *likes[name].shape[1:]), likes[name].dtype)
            if count := span.stop - span.start:
                rows[:count] = source(span.start, span.stop)[name]
            return rows

        if (mesh_config := self._layout.mesh_config) is None:
            return {name: block(name, (slice(0),)) for name in self._names}
        sharding = jax.NamedSharding(mesh_config.mesh, _each_device(self._layout))
        return {
            name: jax.make_array_from_callback(
                (len(self._holds) * self.size, *likes[name].shape[1:]),
                sharding,
                functools.partial(block, name),
            )
            for name in self._names
        }
