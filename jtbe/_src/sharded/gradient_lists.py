"""Hands out a stack's distinct rows with their summed gradients, a chunk at a time.

Every shape must allow for a batch whose ids all differ. Loops make the work follow the rows that
there really are. On a CPU the tables also take turns in one list, in rounds. That keeps the list
short, unless one table alone needs a long one. XLA maps a long list anew in every step, and then
each page that is touched costs a fault.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import ceil_div, take
from jtbe._src.base.types import Array, Cotangents
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import host_memory, primitives
from jtbe._src.kernels.backend import RowGradients
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import spmd

# The elements of a chunk. On a CPU its arrays must stay in the cache from the read to the write.
_CPU_CHUNK_ELEMENTS = 1 << 16
# On a GPU each turn of a loop waits for the host, so there most steps take a single chunk.
_GPU_CHUNK_ELEMENTS = 1 << 26
# A round is planned for about this many ids times columns.
_ROUND_ELEMENTS = 1 << 21
# Every round reads all the offsets, so the number that is planned must not grow with the batch.
_MOST_ROUNDS = 8
# A list has room for this many times a round's even share of the ids.
_HEADROOM = 2

_T = TypeVar("_T")


class Chunk(NamedTuple):
    """Some distinct rows. Its spare entries have the row past the stack's end, and any gradient."""

    rows: jax.Array  # `[chunk]`
    tables: jax.Array  # `[chunk]`, the index of each row's table.
    gradients: jax.Array  # `[chunk, dim]`


class _Sizes(NamedTuple):
    chunk: int  # The rows of a chunk.
    room: int  # The rows of a list: whole chunks, and enough for any one table.
    tables_per_round: int


def _sizes(layout: Layout, whole: Stack, ids: int) -> _Sizes:
    """Plans the lists for a batch with this many ids."""
    stack = layout.stacks[whole.key]
    room = jax.core.max_dim(jax.core.min_dim(stack.rows, ids), 1)
    if not isinstance(ids, int):  # It is symbolic in some exports.
        return _Sizes(room, room, len(stack.tables))

    is_for_gpu = host_memory.is_for_gpu(layout)
    rounds = min(ceil_div(ids * stack.dim, _ROUND_ELEMENTS), _MOST_ROUNDS, len(stack.tables))
    # Only the CPU's kernels gain by rounds. Column shards would have collectives in nested loops.
    if rounds <= 1 or is_for_gpu or layout.backend == "xla" or whole.placement.column_axes:
        rounds = 1
    else:
        largest_table = max(layout.tables[table.name].rows for table in stack.tables)
        room = min(room, max(largest_table, _HEADROOM * ceil_div(ids, rounds)))
    chunk_elements = _GPU_CHUNK_ELEMENTS if is_for_gpu else _CPU_CHUNK_ELEMENTS
    chunk = min(room, max(chunk_elements // whole.dim, 1))
    return _Sizes(chunk, ceil_div(room, chunk) * chunk, ceil_div(len(stack.tables), rounds))


@dataclasses.dataclass
class GradientLists:
    """The gradients of this device's share of a stack.

    Attributes:
      whole: the whole stack.
      layout, hyper, id_batches, cotangents: as for `primitives.update`.
    """

    mesh_config: MeshConfig | None
    whole: Stack
    layout: Layout
    hyper: Array
    id_batches: Sequence[IdBatch]
    cotangents: Cotangents

    def __post_init__(self) -> None:
        self._stack = self.layout.stacks[self.whole.key]
        ids = sum(id_batch.ids.size for id_batch in self.id_batches)
        self.chunk_rows, self._room, self._tables_per_round = _sizes(self.layout, self.whole, ids)

    def fold(self, body: Callable[[Chunk, _T], _T], state: _T) -> _T:
        """Calls `body(chunk, state)` for a new state, until each row has been in one chunk.

        Column shards get the same chunks, so there `body` may have collectives.
        """
        count = len(self._stack.tables)
        if self.whole.placement.column_axes:
            return self._fold_in_order(self._list(0, count), body, state)
        if self._tables_per_round == count:
            return self._fold_list(self._list(0, count), body, state)

        def has_tables_left(carry: tuple[jax.Array, jax.Array, _T]) -> jax.Array:
            first, _, _ = carry
            return first < count

        def take_round(carry: tuple[jax.Array, jax.Array, _T]) -> tuple[jax.Array, jax.Array, _T]:
            # A round whose rows do not fit takes none of them. The next ones each try half of what
            # is left of its tables, up to `crowded_end`. That ends, since any one table fits.
            first, crowded_end, state = carry
            half = ceil_div(crowded_end - first, 2)
            end = jnp.minimum(first + jnp.where(half > 0, half, self._tables_per_round), count)
            listed = self._list(first, end)
            fits = listed.size[0] <= self._room
            listed = listed._replace(size=jnp.where(fits, listed.size, 0))
            return (
                jnp.where(fits, end, first),
                jnp.where(fits, crowded_end, end),
                self._fold_list(listed, body, state),
            )

        start = jnp.int32(0), jnp.int32(0), state
        _, _, state = spmd.repeat_while(self.mesh_config, has_tables_left, take_round, start)
        return state

    def _list(self, first: jax.Array | int, end: jax.Array | int) -> RowGradients:
        """Lists the rows of the stack's tables from the `first` up to the `end`."""
        places = np.full(len(self.layout.tables), -1, np.int32)
        for place, table in enumerate(self._stack.tables):
            places[self.layout.tables[table.name].index] = place
        return primitives.row_gradients(
            self.layout,
            {self.whole.key: {}},
            self.hyper,
            self.id_batches,
            self.cotangents,
            (first <= places) & (places < end),
            room=self._room,
        )

    def _part(self, array: jax.Array, start: jax.Array | int) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array, start, self.chunk_rows)

    def _chunk(self, listed: RowGradients, start: jax.Array | int) -> Chunk:
        is_row = start + jnp.arange(self.chunk_rows, dtype=jnp.int32) < listed.size[0]
        return Chunk(
            rows=jnp.where(is_row, self._part(listed.rows, start), self._stack.rows),
            tables=jnp.where(is_row, self._part(listed.tables, start), self._stack.tables[0].index),
            gradients=self._part(listed.sums, start),
        )

    def _fold_list(self, listed: RowGradients, body: Callable[[Chunk, _T], _T], state: _T) -> _T:
        """Does `fold` for one list. Each device may take its own number of chunks."""
        if self.chunk_rows == self._room:
            return body(self._chunk(listed, 0), state)

        def has_rows_left(carry: tuple[jax.Array, _T]) -> jax.Array:
            start, _ = carry
            return start < listed.size[0]

        def take_chunk(carry: tuple[jax.Array, _T]) -> tuple[jax.Array, _T]:
            start, state = carry
            return start + self.chunk_rows, body(self._chunk(listed, start), state)

        start = jnp.int32(0), state
        _, state = spmd.repeat_while(self.mesh_config, has_rows_left, take_chunk, start)
        return state

    def _fold_in_order(
        self, listed: RowGradients, body: Callable[[Chunk, _T], _T], state: _T
    ) -> _T:
        """Does `fold` by rising row, since the kernel's order varies between column shards."""
        assert self.mesh_config is not None
        room, end = self._room, self._stack.rows
        entries = jnp.arange(room, dtype=jnp.int32)
        rows = jnp.where(entries < listed.size[0], listed.rows, end)
        places, _, (rising,) = primitives.deduplicate(
            self.layout, [rows], None, largest=(end - 1,), room=room
        )
        places = jnp.where(places >= 0, places, room)
        sources = jnp.full(room, room, jnp.int32).at[places].set(entries, mode="drop")
        in_order = listed._replace(rows=rising, tables=take(listed.tables, sources))

        def take_chunk(start: jax.Array | int, state: _T) -> _T:
            # The sums are too large to put in order all at once.
            gradients = take(listed.sums, self._part(sources, start))
            return body(self._chunk(in_order, start)._replace(gradients=gradients), state)

        size = listed.size[0]
        return spmd.in_chunks(self.mesh_config, size, self.chunk_rows, room, take_chunk, state)
