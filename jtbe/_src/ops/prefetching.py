"""`prefetch`, and the iterator that feeds it."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from jtbe._src.base import checks
from jtbe._src.inputs.csr import Inputs
from jtbe._src.kernels import descriptors
from jtbe._src.layout.stack_arrays import Role
from jtbe._src.ops import functional, resolving
from jtbe._src.sharded import cache_passes
from jtbe._src.storage import whole_stacks
from jtbe._src.tables.pytree import Tables

_T = TypeVar("_T")


def prefetch(
    tables: Tables, inputs: Inputs, *, ahead: int = 1, ids_per_pass: int = 1 << 20
) -> Tables:
    """Returns the tables with a batch's rows admitted to their caches. It affects speed only.

    Nothing else brings a row in. Tables with no cache, bad ids, padding and the ids that a dynamic
    table does not hold are passed over. It works in place in a jitted function that donates the
    tables, before its lookups or after its update.

    Args:
      tables: from `jtbe.init`.
      inputs: a coming batch, as for `jtbe.lookup`.
      ahead: how many steps early this batch comes. The rows of so many earlier prefetches count as
        still to come, and are evicted last.
      ids_per_pass: bounds the workspace for choosing rows, some 45 bytes per id of a pass.

    Returns:
      The tables with the same values and shapes. Only their caches and the caches' counters in
      `Tables.stats` have changed.

    Raises:
      TypeError: inside the loss of `jtbe.value_and_grad`.
      ValueError: if `ahead` is negative, `ids_per_pass` is less than 1, or `jtbe.lookup` would
        refuse the inputs.

    Example:
      >>> specs = {"item": jtbe.TableSpec(1000, 8, memory="host", cache=jtbe.Cache(0.2))}
      >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
      >>> jtbe.prefetch(tables, {"item": jnp.array([3, 7, 3])}).stats()["item"]["num_unique_misses"]
      2
    """
    functional.require_outside_loss(tables, "prefetch")
    ahead = checks.count(ahead, "ahead")
    ids_per_pass = checks.count(ids_per_pass, "ids_per_pass", minimum=1)
    layout = tables.layout
    id_batches = tuple(
        dataclasses.replace(id_batch, weights=None)
        for id_batch in functional.to_id_batches(layout, inputs)
    )
    keys = descriptors.stacks_read(layout, id_batches)
    cached = {}
    for stack in (layout.stacks[key] for key in keys if layout.stacks[key].sets):
        arrays, index = tables.stacks[stack.key], stack.names(Role.INDEX)
        cached[stack.key] = {name: arrays[name] for name in arrays if name not in index}
    if not cached:
        return tables
    changed, counters = cache_passes.prefetch(
        layout, ids_per_pass, ahead, cached, tables.counters, resolving.find(tables, id_batches)
    )
    stacks = whole_stacks.merged(tables.stacks, changed)
    return dataclasses.replace(tables, stacks=stacks, counters={**tables.counters, **counters})


def lookahead(batches: Iterable[_T], ahead: int = 1) -> Iterator[tuple[_T, _T]]:
    """Pairs each batch with the one to prefetch in its step, which comes `ahead` steps later.

    Args:
      batches: any iterable. It is read `ahead` batches early.
      ahead: as for `jtbe.prefetch`.

    Returns:
      An iterator of `(batch, coming_batch)`, one for each batch. Near the end `coming_batch` is the
      last batch, so that every step has arguments of one form.

    Raises:
      ValueError: if `ahead` is negative.

    Example:
      >>> list(jtbe.lookahead("abcd", 2))
      [('a', 'c'), ('b', 'd'), ('c', 'd'), ('d', 'd')]
    """
    # The generator is a function of its own, so that bad arguments raise here and not at `next`.
    return _pairs(ahead=checks.count(ahead, "ahead"), batches=iter(batches))


def _pairs(batches: Iterator[_T], ahead: int) -> Iterator[tuple[_T, _T]]:
    waiting = collections.deque(itertools.islice(batches, ahead + 1))
    while waiting:
        yield waiting[0], waiting[-1]
        waiting.popleft()
        waiting.extend(itertools.islice(batches, 1))
