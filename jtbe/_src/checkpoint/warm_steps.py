"""Chooses the step count after a warm start, and moves the given tables to it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.checkpoint import descriptions
from jtbe._src.checkpoint.carried_tables import Carry
from jtbe._src.inputs import raw
from jtbe._src.inputs.raw import RawIds
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW, LAST
from jtbe._src.layout.structure import Table
from jtbe._src.optimizers import step_stamps
from jtbe._src.optimizers.record import DECAY_SLOT
from jtbe._src.storage import blocking, whole_stacks
from jtbe._src.storage.table_rows import TableRows
from jtbe._src.tables.pytree import Tables


def _has_step_stamps(table: Table) -> bool:
    return any(slot.name == DECAY_SLOT for slot in table.optimizer.rule.slots)


def keeps_step(saved: Tables, tables: Tables, carries: list[Carry]) -> bool:
    """Returns whether the saved step still counts the steps of some table's optimizer."""
    if saved.step_count < tables.step_count:
        # A slot cannot record a step before the first, so rows that stay cannot go back in time.
        replaced = {
            carry.new.name
            for carry in carries
            if carry.new.rows <= carry.old.rows and DECAY_SLOT in carry.names()
        }
        staying = [table for name, table in tables.layout.tables.items() if name not in replaced]
        if any(map(_has_step_stamps, staying)):
            return False
    trained = [carry for carry in carries if not carry.new.frozen]
    return any(carry.continues_optimizer for carry in trained) if trained else bool(carries)


def at_step(tables: Tables, step: int) -> Tables:
    """Returns a copy of the tables with another step count, in which no row is any older."""
    old_step = int(tables.step_count)
    moved, layout = tables.with_step(step), tables.layout
    # No array is shared with `tables`, so a step that donates the result leaves those whole.
    stacks = {key: whole_stacks.copy(layout, key, arrays) for key, arrays in moved.stacks.items()}
    result = jax.tree.map(jnp.copy, dataclasses.replace(moved, stacks={}))
    if step <= old_step:
        return dataclasses.replace(result, stacks=stacks)
    for arrays in stacks.values():
        if LAST in arrays:
            is_empty = raw.is_padding(RawIds(arrays[ID_HIGH], arrays[ID_LOW]))
            arrays[LAST] = jnp.where(
                is_empty, 0, arrays[LAST] + np.uint32((step - old_step) % 2**32)
            )
    for table in tables.layout.tables.values():
        if old_step == 0 or not _has_step_stamps(table):
            continue
        for block in blocking.blocks(table.rows, table.dim):
            rows, ids = TableRows(tables.layout, table, stacks), blocking.ids_of(block)
            stamps = rows.read_on_host([DECAY_SLOT], ids)[DECAY_SLOT]
            stored = {DECAY_SLOT: step_stamps.delayed(stamps, old_step, step - old_step)}
            stacks[table.stack] |= rows.write(ids, stored=stored, in_place=True)
    return dataclasses.replace(result, stacks=stacks)


def next_rate(tables: Tables, table: Table) -> float:
    """Returns the learning rate of a table's next step, if its rule has any use for it here."""
    if table.optimizer.rule.slots_for_weights is None:
        return 0.0
    is_set, override = np.asarray(tables.rates)[table.index]
    return float(override) if is_set else descriptions.rate_at(table, int(tables.step_count))
