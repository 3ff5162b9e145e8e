"""Brings rows into one device's cache. ffi/common/admission.h has the policy that chooses them."""

import jax
import jax.numpy as jnp

from jtbe._src.base import abi
from jtbe._src.base.types import Arrays
from jtbe._src.kernels import primitives
from jtbe._src.layout.stack_arrays import CLOCK, STAMPS, TAGS, USES
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh.members import Members
from jtbe._src.storage import residency

# What a pass counts, under FBGEMM's names.
PASS_COUNTERS = abi.CACHE_COUNTER.names
# What `Tables.stats` reports of a cache.
COUNTERS = ("num_calls", *PASS_COUNTERS, "prefetches_with_miss")


def admit(
    layout: Layout,
    stack: Stack,
    arrays: Arrays,
    rows: jax.Array,
    counts: jax.Array | None,
    ahead: jax.Array,
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Makes one pass over this device's cache.

    Args:
      stack: the whole stack.
      arrays: all of this device's arrays of it.
      rows: `[n]`, of this device's. They may repeat, and one outside its share stands for none.
      counts: `[n]`, how many ids each of those stands for. None means 1.
      ahead: as in `jtbe.prefetch`.

    Returns:
      The new arrays, and the `PASS_COUNTERS` of each of the stack's tables, `[tables, 5]`.
    """
    local, members = stack.local, Members(stack)
    _, counts, (rows,) = primitives.deduplicate(
        layout, [rows], counts, largest=(local.rows - 1,), room=min(len(rows), local.rows)
    )
    names = [STAMPS, *(local.with_cache([USES]) if stack.policy == "lfu" else [TAGS])]
    state = {name: arrays[name] for name in names}
    lines, evicted, by_member, state = primitives.admit(
        layout, state, rows, counts, members.first_rows, arrays[CLOCK], ahead, stack_rows=local.rows
    )
    arrays = residency.write_back(layout, local, {**arrays, **state}, lines, evicted)
    is_table = members.places[None] == jnp.arange(len(stack.tables), dtype=jnp.int32)[:, None]
    by_table = jnp.where(is_table[:, :, None], by_member[None], 0).sum(axis=1, dtype=jnp.int32)
    return residency.load(layout, local, arrays, lines, rows), by_table
