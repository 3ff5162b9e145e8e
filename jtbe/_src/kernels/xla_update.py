"""Takes an optimizer step on stored rows in `jax.numpy`: decodes, applies the rule, encodes."""

import jax
import jax.numpy as jnp

from jtbe._src.base import abi
from jtbe._src.base.row_random import Rounding, RowRandom
from jtbe._src.base.types import Arrays
from jtbe._src.formats.column_shards import ALL_COLUMNS, Columns
from jtbe._src.formats.row_formats import Format
from jtbe._src.kernels import hyperparams
from jtbe._src.layout import change_stamps
from jtbe._src.layout.stack_arrays import CHANGED_AT
from jtbe._src.layout.structure import Stack
from jtbe._src.optimizers.record import Slots, Step


def _decoded_slots(stack: Stack, stored: Arrays) -> Slots:
    """Returns the slots as a rule takes them: float32 `[n, dim]`, or a column `[n, 1]`."""
    slots = {}
    for slot in stack.rule.slots:
        rows = stored[slot.name]
        if slot.kind == "element":
            rows = rows.astype(jnp.float32)
        slots[slot.name] = rows[:, None] if rows.ndim == 1 else rows
    return slots


def _rounding(
    stack: Stack, shared: hyperparams.Shared, numbers: jax.Array, first_column: int
) -> Rounding | None:
    """Returns how to round some columns of these rows, or None if every table rounds to nearest."""
    if not any(table.stochastic for table in stack.tables):
        return None
    # By id, so that the result does not depend on how the table is sharded.
    rows = numbers.astype(jnp.uint32)[:, None]
    ids = rows + (rows & ~shared.in_block) * shared.last_shard + shared.first_row
    random = RowRandom(shared.seed0, shared.seed1, ids)
    return Rounding(random, shared.stochastic != 0, first_column + shared.first_column)


def step(
    stack: Stack,
    old: Arrays,
    hyper: jax.Array,
    numbers: jax.Array,
    grads: jax.Array,
    columns: Columns = ALL_COLUMNS,
) -> dict[str, jax.Array]:
    """Returns `n` stored rows after one optimizer step.

    Args:
      stack: this device's share.
      old: the rows of its weights, scales and slots.
      hyper: `[n, words]`, the hyperparameters of each row's table.
      numbers: `[n]`, each row's number in its table's shard.
      grads: `[n, dim]`.
      columns: which of the rows' columns this device holds.
    """
    assert stack.rule.update is not None
    shared, slots = hyperparams.unpack(hyper), _decoded_slots(stack, old)
    decoded = stack.format.decode(old, stack.dim)
    if stack.format.drifts:
        # It is compared below, and XLA could round a second copy of it differently.
        decoded = jax.lax.optimization_barrier(decoded)

    this_step = Step(shared.rate, shared.clock, columns, stack.settings_in_use)
    settings = hyperparams.unpack_settings(stack.rule, hyper)
    weights = stack.rule.update(this_step, settings, decoded, grads, slots)

    new = stack.format.encode(weights, _rounding(stack, shared, numbers, 0), columns)
    if stack.format.drifts:
        new = stack.format.without_drift(
            old, new, columns.max((weights != decoded).astype(jnp.float32))
        )
    for position, slot in enumerate(stack.rule.slots, start=1):
        values, dtype = slots[slot.name], old[slot.name].dtype
        if slot.kind == "element":
            # Each slot draws its random numbers from past the columns of the one before it.
            rounding = _rounding(stack, shared, numbers, position * abi.MAX_DIM)
            values = Format(dtype.name).encode(values, rounding)["weight"]
        new[slot.name] = values.reshape(old[slot.name].shape)
    if stack.has_stamps:
        new[CHANGED_AT] = change_stamps.of_update(shared.clock.stamp[:, 0])
    return new
