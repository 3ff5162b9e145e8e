"""Builds and reads `hyper`, the operand with each table's hyperparameters for one step.

It is uint32 `[tables, words]`. A row is a `Hyper` of ffi/common/hyper.h: the fields that all
optimizers share, and then the settings of the table's own rule.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, exact_counter, row_random
from jtbe._src.base.types import Array
from jtbe._src.layout.structure import Layout
from jtbe._src.optimizers import step_stamps
from jtbe._src.optimizers.record import Progress, Rule, Settings
from jtbe._src.optimizers.schedules import Schedule

_SETTINGS = abi.HYPER.columns("settings")


class Shared(NamedTuple):
    """The fields of some rows of `hyper` that all optimizers share, each as a column `[..., 1]`."""

    rate: jax.Array
    clock: step_stamps.Clock
    seed0: jax.Array
    seed1: jax.Array
    max_gradient: jax.Array
    stochastic: jax.Array
    first_row: jax.Array
    last_shard: jax.Array
    in_block: jax.Array
    first_column: jax.Array
    whole_dim: jax.Array


class _Group(NamedTuple):
    """The tables whose rules lay out and compute their settings alike, such as Adam's and LAMB's.

    Attributes:
      rule: one of those rules.
      is_member: whether each table is in the group, `[tables]`.
      constants: a structured array `[tables]` of their constant settings, with zeros for the rest.
    """

    rule: Rule
    is_member: np.ndarray
    constants: np.ndarray


def _groups(layout: Layout) -> list[_Group]:
    """Groups the tables whose rules have settings."""
    count = len(layout.tables)
    groups: dict[Hashable, _Group] = {}
    for table in layout.tables.values():
        rule = table.optimizer.rule
        struct = rule.settings_struct
        if not struct.names:
            continue
        key = (struct, rule.step_settings)
        if key not in groups:
            groups[key] = _Group(rule, np.zeros(count, bool), np.zeros(count, struct.dtype))
        group = groups[key]
        group.is_member[table.index] = True
        for name, value in table.optimizer.settings:
            if name == "max_gradient":
                continue
            if name not in struct.names:
                raise ValueError(
                    f"optimizer {rule.name!r} has the setting {name!r}, but its rule has only "
                    f"{struct.names}. If the C++ rule has changed, build jtbe again."
                )
            group.constants[name][table.index] = value
    return list(groups.values())


def _constant_rows(layout: Layout, groups: list[_Group]) -> np.ndarray:
    count = len(layout.tables)
    max_gradient = np.zeros(count, np.float32)
    stochastic = np.zeros(count, bool)
    for table in layout.tables.values():
        max_gradient[table.index] = dict(table.optimizer.settings).get("max_gradient", 0)
        stochastic[table.index] = table.stochastic
    settings = np.zeros((count, _SETTINGS.stop - _SETTINGS.start), np.uint32)
    for group in groups:
        words = group.constants.view(np.uint32).reshape(count, -1)
        settings[group.is_member, : words.shape[1]] = words[group.is_member]
    return abi.HYPER.pack(
        count,
        rate=0,
        step=0,
        wrapped_step=0,
        seed=0,
        max_gradient=max_gradient,
        stochastic=stochastic,
        first_row=0,
        last_shard=0,
        in_block=0,
        first_column=0,
        whole_dim=0,
        settings=settings,
    )


def fixed(layout: Layout) -> np.ndarray:
    """Returns `hyper` for a call that does not depend on the step, with zeros for all that does."""
    return _constant_rows(layout, _groups(layout))


def next_step(step: jax.Array) -> jax.Array:
    """Returns the number of the update that follows `step` others. Both are exact counters."""
    return exact_counter.add(step, 1)


def scheduled_rate(schedule: Schedule, step: jax.Array) -> jax.Array:
    """Returns a schedule's value after so many steps, given as an int32."""
    # Optax's schedules mix the integer step with floats, which strict promotion refuses.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(schedule(step), jnp.float32)


def _scheduled_rates(layout: Layout, step: jax.Array) -> Array:
    """Returns each table's learning rate, `[tables]`. It calls each distinct schedule once."""
    rates = [table.optimizer.learning_rate for table in layout.tables.values()]
    result: Array = np.array([0 if callable(rate) else rate for rate in rates], np.float32)
    for schedule in dict.fromkeys(rate for rate in rates if callable(rate)):
        users = np.array([rate == schedule for rate in rates])
        value = scheduled_rate(schedule, step)
        if value.shape != ():
            raise ValueError(
                f"the schedule of table {list(layout.tables)[users.argmax()]!r} returned shape "
                f"{value.shape}. It must return one number."
            )
        result = jnp.where(users, value, result)
    return result


def _rounding_seeds(layout: Layout, seed: jax.Array, step: jax.Array) -> jax.Array:
    """Returns the seed of each table's stochastic rounding in this step, uint32 `[tables, 2]`."""
    names = np.stack([row_random.name_words(name) for name in layout.tables])
    low, high = exact_counter.words(seed)
    count, _ = exact_counter.words(step)
    return jnp.stack([names[:, 0] ^ low, (names[:, 1] ^ high) + row_random.mix(count)], axis=1)


def _step_settings(constants: np.ndarray, groups: list[_Group], progress: Progress) -> Array:
    """Returns the words of the rules' settings, `[tables, words]`, with those of this step put in.

    The program grows with the count of settings that change, and not with that of the tables.
    """
    columns: dict[int, Array] = {}
    for rule, is_member, group_constants in groups:
        if rule.step_settings is None:
            continue
        struct = rule.settings_struct
        for name, value in rule.step_settings(progress, group_constants).items():
            index = struct.columns(name).start
            others = columns.get(index, constants[:, index])
            columns[index] = jnp.where(is_member, struct.to_words(name, value), others)
    return abi.with_columns(constants, {i: column[:, None] for i, column in columns.items()})


def current(
    layout: Layout,
    step: jax.Array,
    overrides: Array,
    seed: jax.Array | None,
    max_counter: jax.Array | None,
) -> jax.Array:
    """Returns `hyper` for the update that follows `step` others.

    Args:
      layout: the tables' layout.
      step: `Tables.step`.
      overrides: `Tables.rates`, `[tables, 2]`: whether a table's rate is overridden, and with what.
      seed: `Tables.seed`. It may be None if no table rounds stochastically.
      max_counter: `Tables.max_counter`. It may be None if the call updates nothing.
    """
    count = len(layout.tables)
    groups = _groups(layout)
    rows = _constant_rows(layout, groups)
    t = next_step(step)
    scheduled = _scheduled_rates(layout, exact_counter.saturated(step))
    rate = jnp.where(overrides[:, 0] != 0, overrides[:, 1], scheduled)
    clock = step_stamps.clock_at(t)
    fields = {
        "rate": rate[:, None],
        "step": jnp.broadcast_to(clock.stamp, (count, 1)),
        "wrapped_step": jnp.broadcast_to(clock.wrapped_step, (count, 1)),
        "settings": _step_settings(rows[:, _SETTINGS], groups, Progress(t, rate, max_counter)),
    }
    if any(table.stochastic for table in layout.tables.values()):
        assert seed is not None
        fields["seed"] = _rounding_seeds(layout, seed, step)
    return abi.HYPER.with_traced(rows, **fields)


def unpack(hyper: Array) -> Shared:
    """Returns the shared fields of rows `[..., words]` of `hyper`."""

    def field(name: str) -> jax.Array:
        return abi.HYPER.read(hyper, name)

    seed = field("seed")
    return Shared(
        rate=field("rate"),
        clock=step_stamps.Clock(stamp=field("step"), wrapped_step=field("wrapped_step")),
        seed0=seed[..., :1],
        seed1=seed[..., 1:],
        max_gradient=field("max_gradient"),
        stochastic=field("stochastic"),
        first_row=field("first_row"),
        last_shard=field("last_shard"),
        in_block=field("in_block"),
        first_column=field("first_column"),
        whole_dim=field("whole_dim"),
    )


def unpack_settings(rule: Rule[Settings], hyper: Array) -> Settings:
    """Returns a rule's settings, each `[..., 1]`, from rows `[..., words]` of `hyper`."""
    struct = rule.settings_struct
    words = hyper[..., _SETTINGS]
    return rule.settings(**{name: struct.read(words, name) for name in struct.names})


def missed_decay(rule: Rule, hyper: Array, prev_iter: jax.Array) -> jax.Array:
    """Returns the factor that each row owes, `[n, 1]`, under a rule that decays on lookup.

    Args:
      rule: the rule of the rows' tables.
      hyper: the row of `hyper` for each, `[n, words]`, or one for all of them.
      prev_iter: the stamp of each row's last update, `[n]`.
    """
    assert rule.missed_decay is not None
    return rule.missed_decay(unpack(hyper).clock, unpack_settings(rule, hyper), prev_iter[:, None])
