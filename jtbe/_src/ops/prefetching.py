"""`prefetch`, and the iterator that feeds it."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from jtbe._src.base import checks
from jtbe._src.inputs import ragged
from jtbe._src.inputs.csr import Inputs
from jtbe._src.kernels import descriptors
from jtbe._src.ops import functional
from jtbe._src.sharded import cache_passes
from jtbe._src.tables.pytree import Tables

_T = TypeVar("_T")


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
    functional.require_outside_loss(tables, "prefetch")
    ahead = min(checks.count(ahead, "ahead"), ragged.INT32_MAX)
    size = checks.count(ids_per_pass, "ids_per_pass", minimum=1)
    layout = tables.layout
    id_batches = tuple(
        dataclasses.replace(p, weights=None) for p in functional.to_id_batches(layout, inputs)
    )
    keys = [key for key in descriptors.stacks_read(layout, id_batches) if layout.stacks[key].sets]
    if not keys:
        return tables
    operands = {key: tables.stacks[key] for key in keys}, tables.counters, id_batches
    stacks, counters = cache_passes.prefetch(layout, size, ahead, *operands)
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
    ahead, rest = checks.count(ahead, "ahead"), iter(batches)

    def pairs() -> Iterator[tuple[_T, _T]]:
        waiting = collections.deque(itertools.islice(rest, ahead + 1))
        while waiting:
            yield waiting[0], waiting[-1]
            waiting.popleft()
            waiting.extend(itertools.islice(rest, 1))

    return pairs()
