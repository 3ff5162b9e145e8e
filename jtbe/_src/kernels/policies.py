"""Builds and reads `policies`, the operand with each dynamic table's settings for one call.

It is uint32 `[tables, words]`, and a row is a `Policy` of ffi/common/index.h.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, exact_counter, row_random
from jtbe._src.base.types import Array
from jtbe._src.layout.index import GROUP_ROWS
from jtbe._src.layout.specs import Dynamic
from jtbe._src.layout.structure import Layout, Stack

# What a claim counts for each table.
COUNTERS = abi.INDEX_COUNTER.names

_SLOTS = abi.POLICY.columns("initial_slots")


class Policy(NamedTuple):
    """The fields of some rows of `policies` that are one number each, `[...]`."""

    groups: jax.Array
    row_shards: jax.Array
    shard: jax.Array
    first_column: jax.Array
    init_scale: jax.Array
    max_gradient: jax.Array
    is_taken: jax.Array
    time: jax.Array
    min_idle: jax.Array
    admit_one_in: jax.Array
    half_life: jax.Array
    phase: jax.Array


def unpack(policies: Array) -> Policy:
    """Returns the fields of rows `[..., words]` of `policies`."""
    return Policy._make(abi.POLICY.read(policies, name)[..., 0] for name in Policy._fields)


def _initial_slots(stack: Stack) -> list[int]:
    """Returns the bits of an element of each of a stack's fresh slots, and then zeros."""
    bits = [0] * (_SLOTS.stop - _SLOTS.start)
    for i, name in enumerate(stack.slots_reset_by_claim()):
        value = np.array(stack.declared[name].initial, stack.declared[name].dtype)
        bits[i] = int(value.view(f"u{value.itemsize}"))
    return bits


def fixed(layout: Layout) -> np.ndarray:
    """Returns `policies` with zeros for the seed and the time, which serves a find."""
    tables = layout.tables.values()
    specs = [table.dynamic or Dynamic() for table in tables]
    slots = {key: _initial_slots(stack) for key, stack in layout.stacks.items()}
    scales = [
        table.dim**-0.5 if spec.init_scale is None else spec.init_scale
        for table, spec in zip(tables, specs, strict=True)
    ]
    return abi.POLICY.pack(
        len(tables),
        groups=[table.rows // GROUP_ROWS if table.dynamic else 0 for table in tables],
        row_shards=1,
        shard=0,
        first_column=0,
        whole_dim=[table.dim for table in tables],
        seed=0,
        init_scale=scales,
        max_gradient=[dict(table.optimizer.settings).get("max_gradient", 0) for table in tables],
        initial_slots=[slots[table.stack] for table in tables],
        is_taken=1,
        time=0,
        min_idle=[spec.min_idle if spec.eviction else 0 for spec in specs],
        admit_one_in=[spec.admit_one_in for spec in specs],
        half_life=[spec.half_life or 0 for spec in specs],
        phase=0,
    )


def _seeds(layout: Layout, seed: jax.Array) -> jax.Array:
    """Returns the seed of each table's initial values, uint32 `[tables, 2]`."""
    names = np.stack([row_random.name_words(name) for name in layout.tables])
    low, high = exact_counter.words(jax.lax.stop_gradient(seed))
    # The name's words are swapped, so that these differ from the seeds of stochastic rounding.
    return jnp.stack([names[:, 1] ^ low, names[:, 0] ^ high], axis=1)


def seeded(layout: Layout, seed: jax.Array) -> jax.Array:
    """Returns the `policies` that give the initial values of tables with this `Tables.seed`."""
    return abi.POLICY.with_traced(fixed(layout), seed=_seeds(layout, seed))


def at_time(layout: Layout, seed: jax.Array, time: jax.Array, is_taken: Array | bool) -> jax.Array:
    """Returns the `policies` of a claim. `time` is an exact counter."""
    rows, column = fixed(layout), (len(layout.tables), 1)
    fields = {
        "seed": _seeds(layout, seed),
        "time": jnp.broadcast_to(exact_counter.words(time)[0], column),
        "is_taken": jnp.broadcast_to(is_taken, column),
    }
    half_lives = rows[:, abi.POLICY.columns("half_life").start]
    if half_lives.any():
        distinct, which = np.unique(np.maximum(half_lives, 1), return_inverse=True)
        fields["phase"] = exact_counter.remainder(time, distinct)[which, None]
    return abi.POLICY.with_traced(rows, **fields)
