"""The record that describes a kind of optimizer, and the `Optimizer` that users hold.

Other packages never compare an optimizer's name. They ask its `Rule`.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtbe._src.base import abi, checks
from jtbe._src.formats.column_shards import Columns
from jtbe._src.optimizers import schedules
from jtbe._src.optimizers.step_stamps import Clock

LearningRate = float | schedules.Schedule

# The types of a rule's settings. A rule gets each setting as a column `[n, 1]` of that type.
Float32 = Annotated[jax.Array, np.float32]
Int32 = Annotated[jax.Array, np.int32]
Uint32 = Annotated[jax.Array, np.uint32]

# The slots of `n` rows, by name: float32 `[n, dim]`, or a column `[n, 1]` for one value per row.
Slots = dict[str, jax.Array]
# The `update` of a `Rule`.
Update = Callable[..., jax.Array]

Settings = TypeVar("Settings", bound=tuple)

# The slot from which `Rule.missed_decay` learns of the last step that changed each row.
DECAY_SLOT = "prev_iter"

# The root of the smallest normal float32. A gradient whose square underflows, or a zero one, would
# otherwise be divided by zero.
_MIN_EPS = 2.0**-63
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class NoSettings(NamedTuple):
    """The settings of a rule that has none."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array of an optimizer's state, which has an entry for each row of its table.

    Attributes:
      name: its name in a stack, a state dict and a checkpoint.
      kind: `"element"` is one float per element, `"row"` one float32 per row, and `"count"` one
        int32 per row. Only an optax transformation has `"other"`, which is `size` numbers per row.
      initial: its value in a new or reset row.
      meaning: if two rules give one to their slots of a name, a warm start keeps that slot.
      dtype: the name of its type, if that does not follow from its kind and its optimizer.
      size: see `kind`.
    """

    name: str
    kind: Literal["element", "row", "count", "other"] = "element"
    initial: float = 0
    meaning: str | None = None
    dtype: str | None = None
    size: int = 1

    def __post_init__(self) -> None:
        # The two zeros are equal, so JAX's caches could give a slot the sign of another's.
        if self.initial == 0:
            object.__setattr__(self, "initial", abs(self.initial))


class Step(NamedTuple):
    """What every rule is told about the step that it takes on `n` rows.

    Attributes:
      rate: each row's learning rate, `[n, 1]`.
      clock: the step's number.
      columns: the columns that this device holds. Any sum over a row must go through it.
      settings_in_use: the constant settings that are nonzero for some row's table. A rule can leave
        out of its program the work of an option that is not among them.
    """

    rate: jax.Array
    clock: Clock
    columns: Columns
    settings_in_use: frozenset[str]

    def norm(self, rows: jax.Array) -> jax.Array:
        """Returns the norm of each whole row, `[n, 1]`."""
        return jnp.sqrt(self.columns.sum(jnp.square(rows)))

    def mean_square(self, rows: jax.Array) -> jax.Array:
        """Returns the mean square of each whole row, `[n, 1]`."""
        return self.columns.sum(jnp.square(rows)) / self.columns.dim(rows)


class SumRound(NamedTuple):
    """Consecutive sums over a row in a rule's step, none of which needs another's total.

    Column shards add up each round between two passes over the rows.

    Attributes:
      sums: how many there are.
      is_gradient_norm: whether the one sum is the gradient's squared norm, which needs no row.
    """

    sums: int
    is_gradient_norm: bool = False


GRADIENT_NORM = SumRound(1, is_gradient_norm=True)


class Progress(NamedTuple):
    """The state of a collection from which a rule works out the settings of the coming step.

    Attributes:
      t: the step's number, from 1, as an exact counter.
      rate: each table's learning rate for the step, `[tables]`.
      max_counter: `Tables.max_counter`, or None if the call does not need it.
    """

    t: jax.Array
    rate: jax.Array
    max_counter: jax.Array | None


@dataclasses.dataclass(frozen=True, eq=False)
class Rule(Generic[Settings]):
    """All that the other packages know of one kind of optimizer.

    Attributes:
      name: its `Optimizer.kind`, which is stored in checkpoints. The kernels run the rule of this
        name in ffi/common/optimizers.h. With no such rule, only the xla backend can train it.
      slots: its state, in the order of the C++ rule's slots.
      settings: a NamedTuple with a `Float32`, `Int32` or `Uint32` for each field of the C++ rule's
        `Settings`. One that neither `Optimizer.settings` nor `step_settings` gives is zero.
      update: the rule in `jax.numpy`, or None if tables never change. It is called as
        `update(step, settings, weights, grads, slots)` on float32 `[n, dim]`, replaces entries of
        `slots`, and returns the new weights.
      step_settings: returns the settings that change from step to step, by name, each a scalar or
        `[tables]`. It is called as `step_settings(progress, constants)`, where `constants` is a
        structured array `[tables]` of the other settings, with zeros for other rules' tables.
      missed_decay: if lookups must apply a decay that rows have missed, this returns each row's
        factor. It is called as `missed_decay(clock, settings, prev_iter)`, on columns `[n, 1]`.
      sum_rounds: returns the sums over a row that both forms of the rule take, given
        `Step.settings_in_use`. It is None if the rule treats each column by itself.
      uses_step_count: whether its step depends on the count of updates.
      max_counter_slot: the slot of which `Tables.max_counter` tracks the largest value, if any.
      matches_torchrec: whether TorchRec's fused optimizer has the same slots, so that
        `jtbe.migrate` may move them.
      matches_dense_torch: whether torch.optim or torchrec.optim keeps its slots too, under the same
        names.
      slots_for_weights: if its step computes a row from its slots, this returns the slots under
        which some rows keep their weights. It is called as `slots_for_weights(settings, rate,
        weights, slots)` in NumPy, and gives a new last slot.
      is_fused: whether the update's kernel takes its steps. If not, XLA runs `update` on every
        backend, on whole rows, and the kernels know only the first slot.
    """

    name: str
    slots: tuple[Slot, ...]
    settings: type[Settings]
    update: Callable[[Step, Settings, jax.Array, jax.Array, Slots], jax.Array] | None
    step_settings: Callable[[Progress, np.ndarray], Mapping[str, jax.Array]] | None = None
    missed_decay: Callable[[Clock, Settings, jax.Array], jax.Array] | None = None
    sum_rounds: Callable[[frozenset[str]], list[SumRound]] | None = None
    uses_step_count: bool = False
    max_counter_slot: str | None = None
    matches_torchrec: bool = False
    matches_dense_torch: bool = False
    slots_for_weights: Callable[..., dict[str, np.ndarray]] | None = None
    is_fused: bool = True

    @property
    def trains(self) -> bool:
        return self.update is not None

    @property
    def decays_on_lookup(self) -> bool:
        return self.missed_decay is not None

    @property
    def native(self) -> abi.NativeRule | None:
        """Returns the description of its C++ rule, if it has one."""
        return abi.RULES.get(self.name)

    @property
    def setting_types(self) -> dict[str, np.dtype]:
        """Returns the type that `settings` declares for each setting."""
        hints = typing.get_type_hints(self.settings, include_extras=True)
        return {name: np.dtype(hint.__metadata__[0]) for name, hint in hints.items()}

    @functools.cached_property
    def settings_struct(self) -> abi.Struct:
        """Returns how its settings lie in a row of `hyper`."""
        if self.native is not None:
            return self.native.settings
        return abi.Struct(np.dtype(list(self.setting_types.items())))


# Every rule, by name. `register` adds to it.
RULES: dict[str, Rule] = {}


def register(rule: Rule[Settings]) -> Rule[Settings]:
    """Makes a rule known by its name, which is all that a stored `Optimizer` has of it."""
    if rule.name in RULES:
        raise ValueError(f"there is already an optimizer named {rule.name!r}.")
    RULES[rule.name] = rule
    return rule


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optimizer's kind and settings. It is opaque: the functions of `jtbe.optim` make them.

    Attributes:
      kind: the name of its rule. After that of `from_optax` come a colon and the user's name.
      learning_rate: a float or a schedule.
      settings: its constant settings as (name, value), in order of name.
      narrow_slots: whether its slots of shape `[rows, dim]` are bfloat16.
      refresh_every: `counter_adagrad`'s `max_counter_update_freq`, and otherwise 0.
      slots: its slots, if they are not its rule's.
      update: its step, if that is not its rule's.

    Example:
      >>> isinstance(jtbe.optim.sgd(0.1), jtbe.optim.Optimizer)
      True
    """

    kind: str
    learning_rate: LearningRate
    settings: tuple[tuple[str, float], ...]
    narrow_slots: bool = False
    refresh_every: int = 0
    slots: tuple[Slot, ...] = ()
    update: Update | None = None

    @property
    def rule(self) -> Rule:
        rule = RULES[self.kind.partition(":")[0]]
        return _adapted(rule, self.slots, self.update) if self.slots else rule


@functools.lru_cache(maxsize=256)
def _adapted(rule: Rule, slots: tuple[Slot, ...], update: Update | None) -> Rule:
    return dataclasses.replace(rule, slots=slots, update=update or rule.update)


# For plain arrays, ASCENT leaves the gradient in a table of zeros, and ASSIGN sets rows.
ASCENT_RATE = -1.0
ASCENT = Optimizer("sgd", ASCENT_RATE, ())
ASSIGN = Optimizer("assign", 0.0, ())


def make(
    rule: Rule,
    learning_rate: LearningRate,
    max_gradient: float | None,
    settings: Mapping[str, float],
    moment_dtype: DTypeLike = jnp.float32,
    *,
    initial_accumulator: float = 0.0,
) -> Optimizer:
    """Returns an optimizer, after checking the arguments that many share and any setting `eps`.

    `initial_accumulator` is the initial value of the rule's first slot.
    """
    slots: tuple[Slot, ...] = ()
    if initial := checks.number(initial_accumulator, "initial_accumulator", below=_FLOAT32_MAX):
        slots = dataclasses.replace(rule.slots[0], initial=initial), *rule.slots[1:]
    settings = dict(settings)
    if callable(learning_rate):
        learning_rate = schedules.comparable(learning_rate)
    else:
        learning_rate = checks.number(learning_rate, "learning_rate")
    if max_gradient is not None:
        settings["max_gradient"] = checks.number(max_gradient, "max_gradient", positive=True)
    if "eps" in settings:
        settings["eps"] = max(checks.number(settings["eps"], "eps"), _MIN_EPS)
    slot_dtype = checks.dtype(moment_dtype, "moment_dtype", ("float32", "bfloat16"))
    return Optimizer(
        kind=rule.name,
        learning_rate=learning_rate,
        settings=tuple(sorted(settings.items())),
        narrow_slots=slot_dtype != jnp.float32,
        slots=slots,
    )


def check(optimizer: object) -> None:
    """Raises unless a user's `optimizer` argument is an `Optimizer` or None."""
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must come from jtbe.optim, as in jtbe.optim.rowwise_adagrad(0.05), not be "
            f"a {type(optimizer).__name__}. To train tables with optax, use "
            "jtbe.optim.from_optax."
        )
