"""The operations on dynamic tables, for global arrays. Without a mesh, each is one kernel.

All the id batches here have raw ids.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base.types import Array, Axes, Stacks, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import policies, primitives
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded import gathered_index, id_exchange, routing
from jtbe._src.sharded.gathered_index import GatheredIds
from jtbe._src.sharded.id_exchange import ANY_WORD, IdExchange
from jtbe._src.storage.index_shard import IndexShard

_Result = TypeVar("_Result")


def _on_each_device(
    function: Callable[..., _Result],
    layout: Layout,
    stacks: Stacks,
    shared: object,
    id_batches: Sequence[IdBatch],
    out_specs: object,
    others: Sequence[Sequence[Array]] = (),
) -> _Result:
    """Calls `function(stacks, shared, id_batches, *others)`. Those have an array per id batch."""
    by_id_batch = [id_batches, *others]
    specs = spmd.id_batch_specs(layout.mesh_config, id_batches)

    def on_device(stacks: Stacks, shared: object, *by_id_batch: object) -> _Result:
        return function(stacks, shared, *spmd.without_empty_operands(by_id_batch))

    in_specs = spmd.stack_specs(layout, stacks), jax.P(), *(specs for _ in by_id_batch)
    operands = stacks, shared, *map(tuple, by_id_batch)
    return spmd.run(layout.mesh_config, on_device, operands, in_specs, out_specs)


class _Rows:
    """The rows of one device's share of some id batches, as its stacks' exchanges fill them in."""

    def __init__(
        self,
        layout: Layout,
        whole_stacks: Stacks,
        id_batches: Sequence[IdBatch],
        split_axes: Sequence[Axes],
    ) -> None:
        self._layout, self._id_batches, self._split_axes = layout, id_batches, split_axes
        _, self._found = primitives.find(layout, whole_stacks, policies.fixed(layout), id_batches)
        self.rows = list(self._found)

    def exchanges(self, stack: Stack, *, to_replicas: bool) -> Iterator[IdExchange]:
        """Yields an exchange for the stack's ids, for each way in which id batches are split."""
        layout = self._layout
        requests = list(routing.requests_for(layout, stack, self._id_batches))
        for axes in dict.fromkeys(self._split_axes[request.batch_index] for request in requests):
            assert layout.mesh_config is not None
            alike = [each for each in requests if self._split_axes[each.batch_index] == axes]
            all_to_all = AllToAll(
                layout.mesh_config, stack.placement, axes, to_replicas=to_replicas
            )
            found = [self._found[request.batch_index] for request in alike]
            yield IdExchange(layout, stack, all_to_all, alike, found)

    def answer(self, exchange: IdExchange, found: jax.Array) -> None:
        indices = [request.batch_index for request in exchange.requests]
        answers = exchange.answer(found, [self.rows[index] for index in indices])
        for index, rows in zip(indices, answers, strict=True):
            self.rows[index] = rows


def _split_axes(layout: Layout, id_batches: Sequence[IdBatch]) -> list[Axes]:
    return [spmd.split_axes(layout.mesh_config, id_batch) for id_batch in id_batches]


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("jtbe.find")
def find(layout: Layout, stacks: Stacks, id_batches: Sequence[IdBatch]) -> Sequence[jax.Array]:
    """Returns each id batch's rows, as `primitives.find` does."""
    split_axes = _split_axes(layout, id_batches)

    def on_device(stacks: Stacks, _: None, id_batches: Sequence[IdBatch]) -> tuple[jax.Array, ...]:
        spread = [key for key in stacks if layout.stacks[key].placement.local_shard_axes]
        if spread and gathered_index.serves(layout):
            return GatheredIds(layout, stacks, id_batches, split_axes).own_rows()
        whole = {key: arrays for key, arrays in stacks.items() if key not in spread}
        rows = _Rows(layout, whole, id_batches, split_axes)
        for key in spread:
            shard = IndexShard(layout, layout.stacks[key])
            for exchange in rows.exchanges(layout.stacks[key], to_replicas=False):
                rows.answer(exchange, *shard.find(stacks[key], [exchange.received]))
        return tuple(rows.rows)

    out_specs = spmd.id_batch_specs(layout.mesh_config, id_batches)
    return _on_each_device(on_device, layout, stacks, None, id_batches, out_specs)


def claim(
    layout: Layout, stacks: Stacks, all_policies: Array, id_batches: Sequence[IdBatch], token: Token
) -> tuple[jax.Array, Sequence[jax.Array], Stacks]:
    """Returns what `primitives.claim` does, on a mesh. Every replica hears of every id."""
    split_axes = _split_axes(layout, id_batches)

    def on_device(
        stacks: Stacks, shared: tuple[jax.Array, Token], id_batches: Sequence[IdBatch]
    ) -> tuple[jax.Array, tuple[jax.Array, ...], Stacks]:
        all_policies, token = shared
        if gathered_index.serves(layout):
            gathered = GatheredIds(layout, stacks, id_batches, split_axes)
            total, changed = gathered.claim(all_policies, token)
            return total, gathered.own_rows(), changed
        rows, changed = _Rows(layout, {}, id_batches, split_axes), dict(stacks)
        total = jnp.zeros((len(layout.tables), len(policies.COUNTERS)), jnp.int32)
        for key, arrays in stacks.items():
            exchanges = list(rows.exchanges(layout.stacks[key], to_replicas=True))
            if not exchanges:
                continue
            received = [exchange.received for exchange in exchanges]
            counts = [exchange.counts for exchange in exchanges]
            shard = IndexShard(layout, layout.stacks[key])
            counters, found, changed[key] = shard.claim(
                arrays, all_policies, received, counts, token
            )
            total += counters
            for exchange, its_rows in zip(exchanges, found, strict=True):
                rows.answer(exchange, its_rows)
        return total, tuple(rows.rows), changed

    by_id_batch = spmd.id_batch_specs(layout.mesh_config, id_batches)
    out_specs = jax.P(), by_id_batch, spmd.stack_specs(layout, stacks)
    shared = all_policies, token
    return _on_each_device(on_device, layout, stacks, shared, id_batches, out_specs)


def read_absent(
    kernel: Callable[..., tuple[Token, Sequence[jax.Array]]],
    layout: Layout,
    keys: Sequence[str],
    all_policies: Array,
    id_batches: Sequence[IdBatch],
    *by_id_batch: Sequence[Array],
) -> Sequence[jax.Array]:
    """Runs `primitives.add_initial` or `initial_grad`, where the examples are. Nothing travels."""

    def on_device(stacks: Stacks, *operands: object) -> tuple[jax.Array, ...]:
        _, results = kernel(layout, stacks, *operands)
        return tuple(results)

    out_specs = spmd.id_batch_specs(layout.mesh_config, id_batches)
    stacks: Stacks = {key: {} for key in keys}
    return _on_each_device(
        on_device, layout, stacks, all_policies, id_batches, out_specs, by_id_batch
    )


def count_ids(layout: Layout, id_batches: Sequence[IdBatch]) -> int:
    """Returns how many positions the id batches have on the whole mesh."""
    mesh_config, size = layout.mesh_config, sum(id_batch.ids.size for id_batch in id_batches)
    if mesh_config is not None and spmd.is_manual(mesh_config):
        return size * mesh_config.size(mesh_config.batch_axes)
    return size


def number(layout: Layout, id_batches: Sequence[IdBatch]) -> Sequence[jax.Array]:
    """Returns rows in which each distinct id of a dynamic table has a number below `count_ids`.

    An id has its number whether or not its table holds it. Every device gathers all the ids.
    """
    split_axes = _split_axes(layout, id_batches)

    def on_device(
        no_stacks: Stacks, nothing: None, id_batches: Sequence[IdBatch]
    ) -> tuple[jax.Array, ...]:
        _, found = primitives.find(layout, no_stacks, policies.fixed(layout), id_batches)
        gathered = []
        for id_batch, rows, axes in zip(id_batches, found, split_axes, strict=True):
            ids, tables = id_exchange.flat_ids(layout, [id_batch], [rows])
            words = jnp.stack([tables, ids.hi.astype(jnp.int32), ids.lo.astype(jnp.int32)])
            gathered.append(collectives.all_gather(words, axes, axis=1))
        keys = jnp.concatenate(gathered, axis=1)
        largest = len(layout.tables) - 1, ANY_WORD, ANY_WORD
        numbers, _, _ = primitives.deduplicate(
            layout, list(keys), None, largest=largest, room=keys.shape[1]
        )
        results = []
        pieces = jax.lax.split(numbers, [words.shape[1] for words in gathered])
        for piece, rows, axes in zip(pieces, found, split_axes, strict=True):
            size = math.prod(rows.shape)
            own = jax.lax.dynamic_slice_in_dim(piece, spmd.index(axes) * size, size)
            results.append(jnp.where(own >= 0, own, rows.ravel()).reshape(rows.shape))
        return tuple(results)

    out_specs = spmd.id_batch_specs(layout.mesh_config, id_batches)
    return _on_each_device(on_device, layout, {}, None, id_batches, out_specs)
