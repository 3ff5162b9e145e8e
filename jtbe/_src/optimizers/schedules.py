"""Compares optax's schedules by their settings.

A schedule is part of a `Tables`' static half, and functions are equal only to themselves. Tables
built twice would then be two types to JAX, and a step compiled for one would refuse the other.
"""

import dataclasses
import types
from collections.abc import Callable, Hashable
from typing import TypeGuard

import jax
from jax.typing import ArrayLike

Schedule = Callable[[jax.Array], ArrayLike]


def _is_from_optax(value: object) -> TypeGuard[types.FunctionType]:
    return isinstance(value, types.FunctionType) and str(value.__module__).startswith("optax.")


def settings_of(value: object) -> Hashable:
    """Returns something that is equal for two values only if optax has made them alike."""
    if _is_from_optax(value):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, settings_of(captured), settings_of(value.__defaults__)
    if isinstance(value, list | tuple):
        return tuple(map(settings_of, value))
    if isinstance(value, dict):
        return settings_of(list(value.items()))
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    # Anything else equals only itself: a user's function may read a global that changes. The
    # caller keeps the value alive, so its id is not reused.
    return id(value)


@dataclasses.dataclass(frozen=True, repr=False)
class _Schedule:
    """An optax schedule that compares by its settings."""

    function: Schedule = dataclasses.field(compare=False)
    settings: Hashable

    def __call__(self, step: jax.Array) -> ArrayLike:
        return self.function(step)

    def __repr__(self) -> str:
        name = self.function.__qualname__.partition(".")[0]
        return f"<optax.{name} with settings {hash(self.settings) & 0xFFFFFFFF:08x}>"


def comparable(schedule: Schedule) -> Schedule:
    """Returns the schedule, equal to any other that optax has made from the same arguments."""
    if not _is_from_optax(schedule):
        return schedule
    return _Schedule(schedule, settings_of(schedule))
