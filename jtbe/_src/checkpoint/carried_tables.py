"""Decides what a warm start takes of one saved table, and converts that block by block."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jtbe._src.checkpoint import descriptions
from jtbe._src.formats import packing, row_formats
from jtbe._src.layout import index
from jtbe._src.layout.stack_arrays import COUNT, ID_HIGH, ID_LOW, LAST, Role
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.optimizers import step_stamps
from jtbe._src.optimizers.record import DECAY_SLOT
from jtbe._src.storage import local_rows, owed_decay
from jtbe._src.tables.pytree import Tables

_encoded = jax.jit(local_rows.encoded, static_argnums=(0, 1))


def _format_name(layout: Layout, stack: Stack) -> str:
    return packing.describe(stack.format) if layout.read_only else str(stack.format)


@dataclasses.dataclass(frozen=True)
class Carry:
    """A saved table, and the table that is to take its values.

    Attributes:
      saved: the saved tables, with no stacks.
      old: the table among those.
      layout: that of the new tables.
      new: the table in that.
      step: the step count of the new tables.
      rate: the new table's learning rate for its next step.
    """

    saved: Tables
    old: Table
    layout: Layout
    new: Table
    step: int = 0
    rate: float = 0.0

    @property
    def old_stack(self) -> Stack:
        return self.saved.layout.stacks[self.old.stack]

    @property
    def new_stack(self) -> Stack:
        return self.layout.stacks[self.new.stack]

    def obstacle(self) -> str | None:
        """Returns why nothing can be taken, or None."""
        old, new = self.old, self.new
        if old.dim != new.dim:
            return f"the saved dim is {old.dim}"
        if (old.dynamic is None) != (new.dynamic is None):
            return f"the saved table is {'dynamic' if old.dynamic else 'fixed'}"
        kept_rows = self.old_stack.kept_rows, self.new_stack.kept_rows
        if any(kept_rows) and (kept_rows[0], old.rows) != (kept_rows[1], new.rows):
            return "the two are not pruned alike"
        return None

    def kept_slots(self) -> list[str]:
        """Returns the names of the saved slots that mean the same to the new optimizer."""
        old_stack, new_stack, kept = self.old_stack, self.new_stack, []
        old_slots = {slot.name: slot for slot in old_stack.rule.slots}
        for slot in new_stack.rule.slots:
            old = old_slots.get(slot.name)
            if old is None or (old.kind, old.size) != (slot.kind, slot.size):
                continue
            if old_stack.kind == new_stack.kind or (slot.meaning and slot.meaning == old.meaning):
                kept.append(slot.name)
        # A transformation's state is all of a piece.
        is_whole = len(kept) == len(old_slots) == len(new_stack.rule.slots)
        return kept if new_stack.rule.is_fused or is_whole else []

    @property
    def continues_optimizer(self) -> bool:
        """Whether the new table goes on with the saved optimizer, or with some of its slots."""
        if self.new_stack.rule.slots:
            return bool(self.kept_slots())
        return self.old_stack.kind == self.new_stack.kind

    @property
    def applies_decay(self) -> bool:
        """Whether rows must take the global decay that they owe, since its record is dropped."""
        return self.old_stack.decays and not self.new_stack.decays

    @property
    def solves_slots(self) -> bool:
        """Whether slots must be worked out, without which a step would forget the weights."""
        old, new = self.old.optimizer, self.new.optimizer
        has_same_rate = np.float32(descriptions.rate_at(self.old, 0)) == np.float32(self.rate)
        is_same = has_same_rate and (old.kind, old.settings) == (new.kind, new.settings)
        return new.rule.slots_for_weights is not None and self.rate > 0 and not is_same

    def names(self) -> list[str]:
        """Returns the names of the per-row arrays that `convert` gives."""
        stack = self.new_stack
        if self.new.dynamic is not None:  # The rows change hands, so none of their state can stay.
            return stack.saved_names(per_row=True)
        slots = stack.names(Role.SLOT) if self.solves_slots else self.kept_slots()
        return stack.names(Role.WEIGHT, Role.SCALE) + slots

    def _weights(self, stored: Mapping[str, np.ndarray], first_row: int) -> dict[str, np.ndarray]:
        old_format, stack = self.old_stack.format, self.new_stack
        weights = {name: stored[name] for name in self.old_stack.names(Role.WEIGHT, Role.SCALE)}
        if old_format == stack.format and not self.applies_decay:
            return weights
        values = np.asarray(row_formats.decode(old_format, weights, stack.dim))
        if self.applies_decay:
            values = values * owed_decay.factors(self.saved, self.old, stored[DECAY_SLOT])
        if self.layout.read_only:
            name, what = packing.name_of(stack.format), f"table {self.new.name!r}"
            rows = packing.encode_block(values, first_row, name, stack.format, what)
            return packing.to_arrays(rows, stack.format, stack.dim)
        on_one_device = dataclasses.replace(self.saved.layout, backend=self.layout.backend)
        return jax.device_get(dict(_encoded(on_one_device, stack.alone(self.new), values)))

    def _index(self, stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns some rows of the new index, whose ids are as idle as they were."""
        is_held = index.join(stored[ID_HIGH], stored[ID_LOW]) != index.NO_ID
        old_now, now = (
            np.uint32(count % 2**32) for count in (int(self.saved.step_count), self.step)
        )
        idle = old_now - stored[LAST] if LAST in stored else np.zeros_like(stored[ID_LOW])
        return {
            ID_HIGH: stored[ID_HIGH],
            ID_LOW: stored[ID_LOW],
            LAST: (now - idle) * is_held,
            COUNT: stored.get(COUNT, is_held.astype(np.uint32)),
        }

    def empty_rows(self, count: int, but: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Returns so many rows of each array of `names`, with their initial values."""
        arrays = [self.new_stack.declared[name] for name in self.names() if name not in but]
        return {a.name: np.full((count, *a.row_shape), a.initial, a.dtype) for a in arrays}

    def convert(self, stored: Mapping[str, np.ndarray], first_row: int) -> dict[str, np.ndarray]:
        """Returns a block of the saved table's stored rows as the new table's."""
        rows = self._weights(stored, first_row)
        for name in self.kept_slots():
            rows[name] = stored[name].astype(self.new_stack.declared[name].dtype, copy=False)
        if DECAY_SLOT in rows:
            saved_step = int(self.saved.step_count)
            rows[DECAY_SLOT] = step_stamps.delayed(
                rows[DECAY_SLOT], saved_step, self.step - saved_step
            )
        rows = rows | self.empty_rows(len(rows["weight"]), but=rows)
        stack = self.new_stack
        if self.solves_slots and stack.rule.slots_for_weights is not None:
            weights = {name: rows[name] for name in stack.weights()}
            values = np.asarray(row_formats.decode(stack.format, weights, stack.dim))
            rows |= stack.rule.slots_for_weights(
                dict(self.new.optimizer.settings), self.rate, values, rows
            )
        if self.new.dynamic is not None:
            rows |= self._index(stored)
        return {name: rows[name] for name in self.names()}

    def outcome(self) -> dict[str, Any]:
        """Returns the table's entry in the report, but for what the count of its rows brings."""
        old, new, kept = self.old_stack, self.new_stack, self.kept_slots()
        notes, slots = [], {}
        if old.format != new.format:
            notes.append(
                f"{_format_name(self.saved.layout, old)} to {_format_name(self.layout, new)}"
            )
        if old.kind != new.kind:
            notes.append(f"{old.kind} to {new.kind}")
        if self.applies_decay:
            is_known = bool(self.old.optimizer.settings)
            notes.append(
                "owed decay applied" if is_known else "owed decay unknown, and not applied"
            )
        for name in new.names(Role.SLOT):
            slots[name] = "fresh"
            if name in kept:
                is_same = old.declared[name].dtype == new.declared[name].dtype
                slots[name] = "kept" if is_same else "converted"
        if self.solves_slots:
            slots[new.names(Role.SLOT)[-1]] = "converted"
            notes.append("slots fitted to the weights")
        elif new.rule.slots_for_weights is not None and not kept:
            notes.append("at a rate of zero no slots fit, so a step will forget the weights")
        weights = "converted" if old.format != new.format or self.applies_decay else "kept"
        return {"source": self.old.name, "weights": weights, "slots": slots, "notes": notes}
