"""Streams whole tables between the hosts and the devices, in blocks of consecutive rows.

Each block passes through one device. An all-to-all turns the blocks of the devices that share a
table into each device's own rows and columns, or back. So a host handles only its share of a table.
Every host must make the same calls.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import tracing, transfers
from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.types import Arrays, Axes, Stacks
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import blocking, column_split, local_rows, residency, whole_stacks
from jtbe._src.storage.local_rows import NewRows, TableSpan

# Some rows on the host: float32 values `[n, dim]`, or the stored rows of some arrays by name.
HostRows = np.ndarray | Mapping[str, np.ndarray | None]


class TableSource(NamedTuple):
    """Where one table's new contents come from.

    Attributes:
      read_block: returns a block of rows. If it returns too few, or None for an array, the rest
        are zeros.
      names: the per-row arrays that it gives. None if it gives float32 values.
      read_whole: returns any other saved array by name, such as the remap. None leaves those be.
      is_collective: whether every host must read every block, since reading one takes all devices.
    """

    read_block: Callable[[slice], HostRows]
    names: Sequence[str] | None
    read_whole: Callable[[str], np.ndarray] | None = None
    is_collective: bool = False

    @classmethod
    def of_values(cls, values: np.ndarray) -> "TableSource":
        """Returns a source of weights `[rows, dim]`, which are cast to float32 block by block."""
        return cls(lambda block: values[block].astype(np.float32, copy=False), names=None)

    @classmethod
    def of_stored(cls, stack: Stack, arrays: Mapping[str, np.ndarray]) -> "TableSource":
        """Returns a source of some of a table's stored arrays."""
        names = [name for name in arrays if stack.declared[name].is_per_row]
        read_whole = arrays.__getitem__ if len(names) < len(arrays) else None
        return cls(lambda block: {name: arrays[name][block] for name in names}, names, read_whole)


def _all_axes(layout: Layout) -> Axes:
    return layout.mesh_config.axes if layout.mesh_config else ()


def _by_device(layout: Layout) -> jax.P:
    """Returns the spec of an array that has one block for each device."""
    return jax.P(_all_axes(layout)) if layout.mesh_config else jax.P()


def _rows_in_round(stack: Stack, span: TableSpan, first: jax.Array, size: int) -> jax.Array:
    """Returns this device's rows among those of a round's blocks, which follow each other."""
    placement = stack.placement
    positions = jnp.arange(size * placement.column_shards, dtype=jnp.int32)
    numbers = first + placement.ids_of(positions, spmd.index(placement.row_axes))
    return span.local_rows(stack, numbers)


def _exchange(stack: Stack, array: jax.Array) -> jax.Array:
    """Sends an equal piece of the array to each of the devices that share a table."""
    axes = stack.placement.row_axes + stack.placement.column_axes
    if not axes:
        return array
    return collectives.as_bits(lambda bits: collectives.all_to_all(bits, axes), array)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _gather_blocks(
    layout: Layout, key: str, size: int, arrays: Arrays, span: TableSpan, firsts: np.ndarray
) -> Arrays:
    """Returns a block of `size` stored rows on each device. `firsts` is its round's first row."""
    stack = layout.stacks[key]
    row_shards, column_shards = stack.placement.row_shards, stack.placement.column_shards

    def on_device(arrays: Arrays, span: TableSpan, firsts: jax.Array) -> Arrays:
        rows = _rows_in_round(stack, span, firsts[spmd.index(_all_axes(layout))], size)
        block = {}
        for name, local in residency.get(layout, stack.local, arrays, rows).items():
            row_shape = local.shape[1:]
            by_sender = _exchange(stack, local).reshape(
                row_shards, column_shards, -1, stack.placement.block, *row_shape
            )
            shares = jnp.moveaxis(by_sender, (0, 1), (1, 3)).reshape(
                size, column_shards, *row_shape
            )
            block[name] = column_split.join(stack, name, shares)
        return block

    out_specs = _by_device(layout)
    return spmd.run_on_stack(layout, key, on_device, arrays, span, firsts, out_specs=out_specs)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _scatter_blocks(
    layout: Layout, key: str, arrays: Arrays, span: TableSpan, first: int, blocks: NewRows
) -> Arrays:
    """Returns the arrays with each device's block written. `first` is the round's first row."""
    stack = layout.stacks[key]

    def on_device(arrays: Arrays, span: TableSpan, first: jax.Array, block: NewRows) -> Arrays:
        new, placement = {}, stack.placement
        for name, whole in local_rows.encoded(layout, stack, block).items():
            shares = column_split.split(stack, name, whole)
            shares = shares.reshape(-1, placement.row_shards, placement.block, *shares.shape[1:])
            by_receiver = jnp.moveaxis(shares, (1, 3), (0, 1))
            new[name] = _exchange(stack, by_receiver.reshape(-1, *by_receiver.shape[4:]))
        rows = _rows_in_round(stack, span, first, len(jax.tree.leaves(block)[0]))
        return local_rows.write(layout, stack, arrays, rows, new)

    specs = spmd.stack_specs(layout, {key: arrays})[key]
    in_specs = specs, jax.P(), jax.P(), _by_device(layout)
    return spmd.run(layout.mesh_config, on_device, (arrays, span, first, blocks), in_specs, specs)


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _power_of_two_up_to(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def _full_block(shape: jax.ShapeDtypeStruct, rows: np.ndarray | None) -> np.ndarray:
    """Returns a block of this shape, with zeros after any rows that are given."""
    if rows is not None and (rows.shape, rows.dtype) == (shape.shape, shape.dtype):
        return rows
    block = np.zeros(shape.shape, shape.dtype)
    if rows is not None:
        block[: len(rows)] = rows
    return block


class TableStream:
    """Streams one table in rounds. In a round, each device that shares it moves `size` rows.

    Args:
      block_elements: the size of a block, if it is not to be the usual one.
      rows: how many of the table's first rows to stream, if not all.
    """

    def __init__(
        self,
        layout: Layout,
        table: Table,
        block_elements: int | None = None,
        rows: int | None = None,
    ) -> None:
        self._stack = layout.stacks[table.stack]
        self._layout, self._key = layout.for_storage(self._stack)
        self._rows = self._stack.stored_rows(table) if rows is None else rows
        self._span = TableSpan.of(self._stack, table)._replace(rows=self._rows)
        placement = self._stack.placement
        replica_axes = tuple(axis for axis in _all_axes(layout) if axis not in placement.axes)
        # These three have an entry for each device of the mesh.
        self._is_owner = self._indices(placement.owner_axes) == table.owner
        self._place_in_round = self._indices(placement.row_axes + placement.column_axes)
        self._replica = self._indices(replica_axes)
        self.size = self._block_size(block_elements or blocking.BLOCK_ELEMENTS)
        self._round_rows = self.size * placement.row_shards * placement.column_shards

    def _indices(self, axes: Axes) -> np.ndarray:
        mesh_config = self._layout.mesh_config
        return mesh_config.indices(axes).ravel() if mesh_config else np.zeros(1, int)

    def _block_size(self, elements: int) -> int:
        """Returns one of a few sizes, so that a stack's tables share their programs."""
        stack, row_shards = self._stack, self._stack.placement.row_shards
        devices = int(self._is_owner.sum())
        # These count the rows that a block takes from each row shard.
        full = _power_of_two_up_to(max(elements // (stack.dim * row_shards), 1))
        needed = min(ceil_div(self._rows, row_shards * devices), full)
        sizes = [full // divisor for divisor in blocking.SIZE_DIVISORS]
        smallest_fit = min(size for size in sizes if size >= needed)
        largest_table = max(stack.most_rows, self._rows)
        enough_for_all = _power_of_two_from(ceil_div(largest_table, row_shards * devices))
        return row_shards * max(min(smallest_fit, enough_for_all), stack.placement.block)

    def _block_of(self, device: int, first: int) -> slice | None:
        """Returns the rows that a device moves in the round from `first`, if it moves any."""
        start = first + int(self._place_in_round[device]) * self.size
        if start >= self._rows or not self._is_owner[device]:
            return None
        return slice(start, min(start + self.size, self._rows))

    def read(self, arrays: Arrays) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        """Yields this host's blocks of the stack's `moved_names`. Replicas divide the work."""
        stack, replicas = self._stack, int(self._replica.max()) + 1
        arrays = {name: arrays[name] for name in stack.with_cache(stack.moved_names())}
        for first in range(0, self._rows, self._round_rows * replicas):
            firsts = np.minimum(first + self._replica * self._round_rows, self._rows)
            firsts = firsts.astype(np.int32)
            blocks = _gather_blocks(self._layout, self._key, self.size, arrays, self._span, firsts)
            by_device: dict[int, dict[str, jax.Array]] = {}
            for name, array in blocks.items():
                for shard in array.addressable_shards:
                    by_device.setdefault(self._device_of(shard.index), {})[name] = shard.data
            for device, padded in by_device.items():
                block = self._block_of(device, int(firsts[device]))
                if block is not None:
                    count = block.stop - block.start
                    yield block, {name: np.asarray(rows)[:count] for name, rows in padded.items()}

    def _device_of(self, index: Sequence[slice] | None) -> int:
        """Returns the device whose block has this index in an array of all the devices' blocks."""
        return (index[0].start or 0) // self.size if index else 0

    @transfers.explicit()
    def write(self, arrays: Arrays, source: TableSource) -> dict[str, jax.Array]:
        """Returns the arrays with the table's rows from `source`. It uses up the arrays.

        Args:
          arrays: as in `local_rows.write`.
        """
        is_traced = tracing.is_traced(arrays)
        for first in range(0, self._rows, self._round_rows):
            blocks = self._round_from(source, first, is_traced)
            arrays = _scatter_blocks(self._layout, self._key, arrays, self._span, first, blocks)
            # Waiting keeps blocks from piling up behind the writes.
            jax.block_until_ready(arrays)
        return dict(arrays)

    def _block_shapes(self, source: TableSource) -> object:
        """Returns the shapes of a block from this source, in the structure that it gives."""
        if source.names is None:
            return jax.ShapeDtypeStruct((self.size, self._stack.dim), jnp.float32)
        arrays = [self._stack.declared[name] for name in source.names]
        return {
            array.name: jax.ShapeDtypeStruct((self.size, *array.row_shape), array.dtype)
            for array in arrays
        }

    def _round_from(self, source: TableSource, first: int, is_traced: bool) -> NewRows:
        """Returns a round's blocks, as global arrays that have one block on each device."""
        mesh_config, devices = self._layout.mesh_config, range(len(self._is_owner))
        shapes = self._block_shapes(source)
        if mesh_config is None or is_traced:
            blocks = self._read_round(source, first, devices)
            if len(blocks) == 1:
                return blocks[0]
            if spmd.is_manual(mesh_config):
                # In the user's shard_map, nothing will split a global array.
                device = spmd.index(_all_axes(self._layout))
                return jax.tree.map(lambda *rows: jnp.stack(rows)[device], *blocks)
            return jax.tree.map(lambda *rows: np.concatenate(rows), *blocks)

        sharding = jax.NamedSharding(mesh_config.mesh, _by_device(self._layout))
        global_rows = len(devices) * self.size
        indices = sharding.addressable_devices_indices_map((global_rows,))
        blocks = self._read_round(source, first, [self._device_of(i) for i in indices.values()])

        def assemble(shape: jax.ShapeDtypeStruct, *rows: np.ndarray) -> jax.Array:
            shards = jax.device_put(list(rows), list(indices))
            global_shape = global_rows, *shape.shape[1:]
            return jax.make_array_from_single_device_arrays(global_shape, sharding, shards)

        return jax.tree.map(assemble, shapes, *blocks)

    def _read_round(self, source: TableSource, first: int, devices: Sequence[int]) -> list[Any]:
        """Returns the padded block of each of these devices. Replicas share one read."""
        blocks = [self._block_of(device, first) for device in devices]
        starts = {block.start for block in blocks if block is not None}
        shapes = self._block_shapes(source)
        by_start = {}
        for start in range(first, min(first + self._round_rows, self._rows), self.size):
            if start in starts or source.is_collective:
                rows = source.read_block(slice(start, min(start + self.size, self._rows)))
                if start in starts:
                    by_start[start] = jax.tree.map(_full_block, shapes, rows)
        zeros = jax.tree.map(lambda shape: _full_block(shape, None), shapes)
        return [zeros if block is None else by_start[block.start] for block in blocks]


@transfers.explicit()
def write_tables(
    layout: Layout,
    source_of: Callable[[Table], TableSource | None],
    *,
    onto: Stacks | None = None,
    block_elements: int | None = None,
    keys: Collection[str] | None = None,
) -> dict[str, dict[str, jax.Array]]:
    """Returns all of a collection's stacks, with each table streamed from its source.

    Args:
      source_of: returns a table's source, or None to leave the table as it is.
      onto: stacks to copy, for all that the sources do not give. The default is new ones.
      block_elements: the size of a block, if it is not to be the usual one.
      keys: those of the stacks to return, if not all.
    """
    stacks = {}
    for key, stack in layout.stacks.items():
        if keys is not None and key not in keys:
            continue
        if onto is None:
            arrays = whole_stacks.allocate(layout, key)
            # A new cache is empty, so nothing has to be evicted.
            needed = stack.moved_names()
        else:
            arrays = whole_stacks.copy(layout, key, onto[key])
            needed = list(arrays)
        for table in stack.tables:
            source = source_of(table)
            if source is None:
                continue
            stream = TableStream(layout, table, block_elements)
            arrays |= stream.write({name: arrays[name] for name in needed}, source)
            if source.read_whole is not None:
                for name in stack.saved_names(per_row=False):
                    whole = jnp.array(source.read_whole(name))
                    arrays[name] = spmd.replicated(layout.mesh_config, whole)
        stacks[key] = arrays
    return stacks
