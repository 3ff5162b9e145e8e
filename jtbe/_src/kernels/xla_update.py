"""Takes an optimizer step on stored rows in `jax.numpy`: decodes, applies the rule, encodes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jtbe._src.base import abi
from jtbe._src.base.row_random import Rounding, RowRandom
from jtbe._src.formats.column_shards import ALL_COLUMNS, Columns
from jtbe._src.formats.row_formats import Format
from jtbe._src.kernels import hyperparams
from jtbe._src.layout.structure import Stack
from jtbe._src.optimizers.record import Step


def step(
    stack: Stack,
    old: Mapping[str, Any],
    hyper: Any,
    rows: jax.Array,
    grads: jax.Array,
    columns: Columns = ALL_COLUMNS,
) -> dict[str, jax.Array]:
    """The new stored rows. Each has a row of `hyper`, and a number in its table's shard."""
    h = hyperparams.unpack(hyper)
    settings_in_use = frozenset(
        name for table in stack.tables for name, value in table.optimizer.settings if value
    )
    slots = {
        name: old[name].astype(jnp.float32) if like.ndim == 2 else old[name][:, None]
        for name, like in stack.slots().items()
    }
    decoded = stack.format.decode(old, stack.dim)
    if stack.format.drifts:
        # It is compared below, and XLA could round a second copy of it differently.
        decoded = jax.lax.optimization_barrier(decoded)
    assert stack.rule.update is not None
    this_step = Step(h.rate, h.clock, columns, settings_in_use)
    settings = hyperparams.unpack_settings(stack.rule, hyper)
    weights = stack.rule.update(this_step, settings, decoded, grads, slots)

    def rounding(first_column: int) -> Rounding | None:
        if not any(table.stochastic for table in stack.tables):
            return None
        ids = rows.astype(jnp.uint32)[:, None] * (h.last_shard + 1) + h.shard
        random = RowRandom(h.seed0, h.seed1, ids)
        return Rounding(random, h.stochastic != 0, first_column + columns.first)

    new = stack.format.encode(weights, rounding(0), columns)
    if stack.format.drifts:
        changes = columns.sum((weights != decoded).astype(jnp.float32))
        stays = (changes == 0) & (old["scale_bias"][:, :1] != 0)
        new = {name: jnp.where(stays, old[name], array) for name, array in new.items()}
    for i, (name, like) in enumerate(stack.slots().items()):
        if like.ndim == 1:
            new[name] = slots[name][:, 0]
        else:
            slot_rounding = rounding((i + 1) * abi.MAX_DIM)
            new[name] = Format(like.dtype.name).encode(slots[name], slot_rounding)["weight"]
    return new
