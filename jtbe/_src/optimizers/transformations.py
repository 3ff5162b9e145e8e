"""Runs an optax transformation on each row, as if the row were a model's only parameter.

Each leaf of its state becomes a slot. Those depend on the rows' width, so an `Optimizer` from
`from_optax` has none until `for_rows_of` has fitted it to a table.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jtbe._src.base import transfers
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.logs import logger
from jtbe._src.optimizers import masked_norms, record, schedules
from jtbe._src.optimizers.record import LearningRate, NoSettings, Optimizer, Rule, Slot, Slots, Step

# How many steps each row has taken. While that is zero, its state comes from the transformation's
# `init`, which may depend on the row. So whatever resets this slot resets the row's whole state.
STEPS = Slot("steps", "count")

_TRIAL_STEPS = 8

# The other arrays that a table may have, in its stack, its state dict or a checkpoint.
_RESERVED_NAMES = re.compile(
    r"steps|weight|scale|bias|scale_bias|encoding|remap|uses|ids|id_high|id_low|last|count"
    r"|changed_at|row_hash|cache_.*"
)


@contextlib.contextmanager
def _as_optax_expects() -> Iterator[None]:
    """Allows the promotions that optax relies on, as of its integer counts to floats."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _numbers(leaf: jax.Array) -> jax.Array:
    """Returns a leaf of one row's state as a flat array of numbers."""
    return jnp.ravel(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _like(leaf: jax.Array, numbers: jax.Array) -> jax.Array:
    """Undoes `_numbers`, given a leaf of the same type."""
    if not _is_key(leaf):
        return numbers.reshape(leaf.shape).astype(leaf.dtype)
    data = numbers.reshape(jax.random.key_data(leaf).shape)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))


@dataclasses.dataclass(frozen=True, repr=False)
class Transformation:
    """The `update` of a rule. Two are equal if optax has made them from the same arguments."""

    tx: optax.GradientTransformation = dataclasses.field(compare=False)
    name: str
    settings: Hashable
    slot_names: tuple[str, ...] = ()  # Of the state's leaves that are not empty.

    def __repr__(self) -> str:
        return f"<{self.name!r} with settings {hash(self.settings) & 0xFFFFFFFF:08x}>"

    def initial_state(self, weight: jax.Array) -> optax.OptState:
        return jax.tree.map(jnp.asarray, self.tx.init(weight))

    def _step_row(
        self, weight: jax.Array, grad: jax.Array, slots: Slots
    ) -> tuple[jax.Array, Slots]:
        """Returns the direction `[dim]` and the new slots of one row."""
        steps = slots[STEPS.name]
        leaves, structure = jax.tree.flatten(self.initial_state(weight))
        stored = dict(
            zip(self.slot_names, (i for i, leaf in enumerate(leaves) if leaf.size), strict=True)
        )
        for name, i in stored.items():
            initial = _numbers(leaves[i]).astype(slots[name].dtype)
            leaves[i] = _like(leaves[i], jnp.where(steps == 0, initial, slots[name]))
        direction, state = self.tx.update(grad, jax.tree.unflatten(structure, leaves), weight)
        if len({structure, jax.tree.structure(state)}) > 1:
            raise ValueError(
                f"the transformation {self.name!r} returns a state of another structure than its "
                "init, so no fixed slots can hold it."
            )
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(state)]
        new = {name: _numbers(leaves[i]).astype(slots[name].dtype) for name, i in stored.items()}
        new[STEPS.name] = jnp.minimum(steps, INT32_MAX - 1) + 1
        return jnp.asarray(direction, jnp.float32), new

    def __call__(
        self, step: Step, settings: NoSettings, weights: jax.Array, grads: jax.Array, slots: Slots
    ) -> jax.Array:
        step_row = functools.partial(masked_norms.call_unmasked, self._step_row)
        with _as_optax_expects():
            directions, new_slots = jax.vmap(step_row)(weights, grads, slots)
        slots.update(new_slots)
        return weights - step.rate * directions


def _missing_transformation(
    step: Step, settings: NoSettings, weights: jax.Array, grads: jax.Array, slots: Slots
) -> jax.Array:
    raise ValueError(
        "these tables were loaded without their optax transformation, which no file can hold. To "
        "train them, give jtbe.checkpoint.load their optimizer=."
    )


_OPTAX = record.register(
    Rule(
        name="optax",
        slots=(STEPS,),
        settings=NoSettings,
        update=_missing_transformation,
        is_fused=False,
    )
)


def _slot_names(paths: list[tuple[object, ...]]) -> list[str]:
    """Names each leaf after the last field or key on its path. They become parts of paths."""
    names: list[str] = []
    for path in paths:
        words = re.findall(r"[A-Za-z]\w*", jax.tree_util.keystr(path), re.ASCII)
        word = words[-1].lower() if words else "state"
        name = first = f"optax_{word}" if _RESERVED_NAMES.fullmatch(word) else word
        repeats = 1
        while name in names:
            repeats += 1
            name = f"{first}_{repeats}"
        names.append(name)
    return names


def _slot(name: str, leaf: jax.Array, dim: int) -> Slot:
    """Returns the slot for a leaf of the state with which some row starts."""
    numbers = np.asarray(_numbers(leaf))
    is_float = jnp.issubdtype(numbers.dtype, jnp.floating)
    if not is_float and numbers.dtype.kind not in "biu":
        raise TypeError(f"its state's {name} is {numbers.dtype}, and a slot holds real numbers.")
    # This only shows in a row that has taken no step, since `init` gives the true values.
    is_uniform = numbers[0] == numbers[0] and (numbers == numbers[0]).all()
    initial = (float if is_float else int)(numbers[0]) if is_uniform else 0
    if is_float and leaf.shape == (dim,):
        dtype = "bfloat16" if leaf.dtype == jnp.bfloat16 else None
        return Slot(name, "element", initial, dtype=dtype)
    if numbers.dtype.kind == "u":
        return Slot(name, "other", initial, dtype="uint32", size=numbers.size)
    if leaf.shape == ():
        return Slot(name, "row" if is_float else "count", initial)
    return Slot(name, "other", initial, dtype="float32" if is_float else "int32", size=numbers.size)


def _travel(transformation: Transformation, weight: jax.Array, grad: float) -> jax.Array:
    """Returns the sum of a row's directions over several steps, since a warm-up starts at zero."""
    state, total = transformation.initial_state(weight), jnp.zeros((), jnp.float32)
    for _ in range(_TRIAL_STEPS):
        direction, state = transformation.tx.update(jnp.full_like(weight, grad), state, weight)
        if jnp.shape(direction) != weight.shape:
            raise ValueError(
                f"its update of a row {weight.shape} has shape {jnp.shape(direction)}."
            )
        total += jnp.sum(direction)
    return total


def _warn_if_it_ascends(transformation: Transformation, weight: jax.Array) -> None:
    if _travel(transformation, weight, 0.01) < _travel(transformation, weight, -0.01):
        logger.warning(
            "The transformation %r points down the gradient, and from_optax subtracts it, so the "
            "loss will rise. Give it one with no learning rate, such as optax.scale_by_lion() in "
            "place of optax.lion(rate).",
            transformation.name,
        )


@functools.lru_cache(maxsize=256)
def _slots_for(transformation: Transformation, dim: int) -> tuple[Slot, ...]:
    """Tries the transformation on a row, and returns the slots of its state."""
    with jax.core.eval_context(), transfers.explicit(), _as_optax_expects():
        weight = jnp.asarray(np.linspace(0.5, 1, dim, dtype=np.float32))
        _warn_if_it_ascends(transformation, weight)
        leaves = jax.tree.leaves_with_path(transformation.initial_state(weight))
        leaves = [(path, leaf) for path, leaf in leaves if leaf.size]
        names = _slot_names([path for path, _ in leaves])
        return tuple(_slot(name, leaf, dim) for name, (_, leaf) in zip(names, leaves, strict=True))


def for_rows_of(optimizer: Optimizer, dim: int) -> Optimizer:
    """Returns an optimizer with the slots that it needs for rows of this width."""
    if not isinstance(optimizer.update, Transformation):
        return optimizer
    try:
        slots = _slots_for(optimizer.update, dim)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"the transformation {optimizer.update.name!r} must take one row [{dim}] as its "
            f"parameters, and need no further arguments, but: {error}"
        ) from error
    update = dataclasses.replace(optimizer.update, slot_names=tuple(slot.name for slot in slots))
    return dataclasses.replace(optimizer, slots=(STEPS, *slots), update=update)


def for_any_rows(optimizer: Optimizer) -> Optimizer:
    """Undoes `for_rows_of`."""
    if not isinstance(optimizer.update, Transformation):
        return optimizer
    update = dataclasses.replace(optimizer.update, slot_names=())
    return dataclasses.replace(optimizer, slots=(), update=update)


def from_optax(
    tx: optax.GradientTransformation,
    learning_rate: LearningRate,
    *,
    name: str,
    max_gradient: float | None = None,
) -> Optimizer:
    """Returns any optax transformation as a sparse optimizer.

    Each row is a parameter `[dim]` with a state of its own, so a norm is the row's, and a count
    is of the row's steps. Rows outside the batch do not step.

    `direction, state = tx.update(g, state, w); w -= learning_rate * direction`

    Each leaf of the state is a slot, named after its field, as `mu` is. A name that a table may
    already have gets a prefix, as in `optax_count`, and a repeat gets a number, as in `mu_2`. The
    int32 slot `steps` counts each row's steps. A row's first one starts from `tx.init(w)`.

    Args:
      tx: a transformation with no learning rate and no change of sign, such as
        `optax.scale_by_lion()`. One that has them, as `optax.lion(rate)` does, would ascend the
        loss, and gets a warning.
      learning_rate: a float or an optax schedule, which follows the collection's steps.
      name: what checkpoints call this optimizer. They restore only into one of the same name.
      max_gradient: if given, each element of the cotangent is first clamped to this size.

    Returns:
      An optimizer for `jtbe.init`, a `TableSpec` or an embedding module.

    Raises:
      TypeError: if `tx` is no transformation, or `name` is no string.

    Example:
      >>> lion = jtbe.optim.from_optax(optax.scale_by_lion(), 1e-3, name="lion")
      >>> jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=lion).slot("item", "mu").shape
      (100, 8)
    """
    if isinstance(tx, optax.MultiSteps):
        tx = tx.gradient_transformation()
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(
            "tx must be an optax.GradientTransformation, as in optax.scale_by_lion(), not a "
            f"{type(tx).__name__}."
        )
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, as in name='lion', not {name!r}.")
    if not name or not name.isprintable():
        raise ValueError(f"name must be printable and not empty, as in name='lion', not {name!r}.")
    optimizer = record.make(_OPTAX, learning_rate, max_gradient, settings={})
    update = Transformation(tx, name, schedules.settings_of(tx))
    return dataclasses.replace(optimizer, kind=f"{_OPTAX.name}:{name}", update=update)
