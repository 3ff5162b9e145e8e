"""`prefetch`, and the iterator that feeds it."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtbe import _admission, _checks, _counter, _descriptors, _hyper, _ops, _ragged
from jtbe._layout import CLOCK, Layout, Stack
from jtbe._mesh import collectives, spmd
from jtbe._mesh.collectives import Link
from jtbe._mesh.holder import Holder
from jtbe._mesh.requests import Request
from jtbe._mesh.rows import RowExchange
from jtbe._parts import Inputs, Part
from jtbe._placement import Axes
from jtbe._tables import Tables
from jtbe._xla_terms import Terms, take

_T = TypeVar("_T")


def _requests(layout: Layout, stack: Stack, parts: Sequence[Part]) -> Iterator[Request]:
    for i, part in enumerate(parts):
        chosen = [layout.table_of(feature).stack == stack.key for feature in part.features]
        if any(chosen) and not (terms := Terms(layout, part)).is_empty:
            yield Request(i, terms, chosen)


def _own_passes(stack: Stack, requests: Sequence[Request], size: int, admit: Any, x: Any) -> Any:
    rows = jnp.concatenate([request.locate(stack, {})[1] for request in requests])
    passes = -(-len(rows) // size)
    rows = jnp.pad(rows, (0, -len(rows) % passes), constant_values=stack.rows).reshape(passes, -1)
    if passes == 1:
        return admit(x, rows[0], jnp.ones_like(rows[0]))
    return jax.lax.scan(lambda x, rows: (admit(x, rows, jnp.ones_like(rows)), None), x, rows)[0]


def _received_passes(exchange: RowExchange, size: int, admit: Any, x: Any) -> Any:
    """A round of the exchange is a pass."""
    queue, entries = exchange.queue, jnp.concatenate(exchange.entries)
    queue.chunk = min(queue.chunk, max(size // exchange.link.senders, 1))
    counts = jax.ops.segment_sum(jnp.ones_like(entries), entries, queue.size)

    def take_round(sent: Any, x: Any) -> Any:
        window = queue.window(sent)
        wanted = exchange.link.send_to_holders(take(counts, window))
        return admit(x, exchange.ask(window).rows.ravel(), wanted.ravel())

    return queue.in_rounds(take_round, x)


def _on_one_device(
    layout: Layout,
    stack: Stack,
    splits: Sequence[Axes],
    size: int,
    arrays: Any,
    parts: Sequence[Part],
    ahead: Any,
) -> tuple[Any, jax.Array]:
    """The new arrays, and the counters of each of the stack's tables."""

    def admit(state: Any, rows: jax.Array, counts: jax.Array) -> Any:
        arrays, found = _admission.admit(layout, stack, state[0], rows, counts, ahead)
        return arrays, state[1] + 1, state[2] + found

    arrays = {**arrays, CLOCK: arrays[CLOCK] + 1}
    state = arrays, jnp.int32(0), jnp.zeros((len(stack.tables), 5), jnp.int32)
    requests = list(_requests(layout, stack, parts))
    for split in dict.fromkeys(splits[request.part] for request in requests):
        own = [request for request in requests if splits[request.part] == split]
        if layout.grid is None:
            state = _own_passes(stack, own, size, admit, state)
            continue
        # Every replica gets every id, so that their caches stay equal too.
        link = Link(layout.grid, stack.placement, split, replicas=True)
        holder = Holder(layout, stack, _hyper.fixed(layout))
        state = _received_passes(RowExchange(stack, {}, link, holder, own), size, admit, state)
    arrays, passes, found = state
    found = collectives.reduce(jax.lax.psum, found, stack.placement.holder_axes)
    named = {table for request in requests for table, _, _ in request.features()}
    calls = passes * np.array([table in named for table in stack.tables], np.int32)
    return arrays, jnp.column_stack([calls, found, jnp.minimum(found[:, 2], 1)])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@jax.named_scope("jtbe.prefetch")
def _prefetch(
    layout: Layout, size: int, ahead: int, stacks: Any, counters: Any, parts: Sequence[Part]
) -> Any:
    grid, result = layout.grid, {}
    splits = [spmd.split_axes(grid, part) if grid else () for part in parts]
    total = jnp.zeros((len(layout.tables), len(_admission.COUNTERS)), jnp.int32)
    for key, specs in spmd.stack_specs(layout, stacks).items():
        local = functools.partial(_on_one_device, layout, layout.stacks[key], splits, size)
        every = specs, spmd.part_specs(grid, parts), jax.P()
        operands = (stacks[key], parts, jnp.int32(ahead)), every
        result[key], found = spmd.run(grid, local, *operands, (specs, jax.P()))
        total = total.at[np.array([table.index for table in layout.stacks[key].tables])].set(found)
    columns = zip(_admission.COUNTERS, total.T, strict=True)
    return result, {kind: _counter.add(counters[kind], column) for kind, column in columns}


def prefetch(
    tables: Tables, inputs: Inputs, *, ahead: int = 1, ids_per_pass: int = 1 << 20
) -> Tables:
    """Returns the tables with a batch's rows admitted to their caches. It affects speed only.

    Nothing else brings a row in. Tables with no cache, bad ids and padding are passed over. It
    works in place in a jitted function that donates the tables, before its lookups or after its
    update.

    Args:
      inputs: as for `lookup`.
      ahead: how many steps early this batch comes. The rows of so many earlier prefetches count as
        still to come, and are evicted last.
      ids_per_pass: bounds the workspace, which is some 600 bytes for each id of a pass.

    Example:
      >>> specs = {"item": jtbe.TableSpec(1000, 8, memory="host", cache=jtbe.Cache(0.2))}
      >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
      >>> jtbe.prefetch(tables, {"item": jnp.array([3, 7, 3])}).stats()["item"]["num_unique_misses"]
      2
    """
    _ops.require_outside_loss(tables, "prefetch")
    ahead = min(_checks.count(ahead, "ahead"), _ragged.INT32_MAX)
    size = _checks.count(ids_per_pass, "ids_per_pass", minimum=1)
    layout = tables.layout
    parts = tuple(dataclasses.replace(p, weights=None) for p in _ops.to_parts(layout, inputs))
    keys = [key for key in _descriptors.stacks_read(layout, parts) if layout.stacks[key].sets]
    if not keys:
        return tables
    operands = {key: tables.stacks[key] for key in keys}, tables.counters, parts
    stacks, counters = _prefetch(layout, size, ahead, *operands)
    return dataclasses.replace(
        tables, stacks={**tables.stacks, **stacks}, counters={**tables.counters, **counters}
    )


def lookahead(batches: Iterable[_T], ahead: int = 1) -> Iterator[tuple[_T, _T]]:
    """Pairs each batch with the one to prefetch in its step, which comes `ahead` steps later.

    Near the end that is the last batch, so that every step has arguments of one form.

    Example:
      >>> list(jtbe.lookahead("abcd", 2))
      [('a', 'c'), ('b', 'd'), ('c', 'd'), ('d', 'd')]
    """
    ahead, rest = _checks.count(ahead, "ahead"), iter(batches)

    def pairs() -> Iterator[tuple[_T, _T]]:
        waiting = collections.deque(itertools.islice(rest, ahead + 1))
        while waiting:
            yield waiting[0], waiting[-1]
            waiting.popleft()
            waiting.extend(itertools.islice(rest, 1))

    return pairs()
