"""Each table's settings for a step: rows of Hyper in ffi/common/optimizers.h, as uint32."""

import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter, row_random
from jtbe._src.layout.structure import Layout
from jtbe._src.optimizers import step_stamps

_CHANGING = {
    **dict.fromkeys(["rate", "correction1", "correction2", "log_keep", "max_counter"], "f4"),
    **{"step": "i4", "wrapped_step": "f4"},
    **dict.fromkeys(["average_phase", "swap_phase", "seed0", "seed1"], "u4"),
}
_FIXED = {
    **dict.fromkeys(["max_gradient", "eps", "decay", "l2", "max_norm", "mix1", "mix2"], "f4"),
    **dict.fromkeys(["halflife", "lower_bound", "coefficient", "tail_threshold"], "f4"),
    **dict.fromkeys(["tail_is_ratio", "rate_mode", "start", "average_every", "swap_every"], "i4"),
    **dict.fromkeys(["by_step", "restart", "stochastic"], "i4"),
    **dict.fromkeys(["shard", "last_shard"], "u4"),
}
_ROW = np.dtype([*_CHANGING.items(), *_FIXED.items()])


def settings(layout: Layout) -> np.ndarray:
    """A structured array, with zeros for what changes from step to step."""
    result = np.zeros(len(layout.tables), _ROW)
    for table in layout.tables.values():
        for name, value in (*table.optimizer.settings, ("stochastic", table.stochastic)):
            result[name][table.index] = value
    return result


def fixed(layout: Layout) -> np.ndarray:
    """For a call that does not depend on the step."""
    return settings(layout).view(np.uint32).reshape(len(layout.tables), -1)


def replace(hyper: Any, **values: Any) -> jax.Array:
    """With these fields the same for every table."""
    hyper, kinds = jnp.asarray(hyper), _CHANGING | _FIXED
    for name, value in values.items():
        bits = jax.lax.bitcast_convert_type(jnp.asarray(value, kinds[name]), jnp.uint32)
        hyper = hyper.at[:, list(kinds).index(name)].set(bits)
    return hyper


def unpack(hyper: Any) -> Any:
    """Its columns by name, each keeping its axis."""
    fields = enumerate({**_CHANGING, **_FIXED}.items())
    cast = jax.lax.bitcast_convert_type
    return types.SimpleNamespace(
        **{name: cast(hyper[..., i : i + 1], np.dtype(kind)) for i, (name, kind) in fields}
    )


def _rates(layout: Layout, step: jax.Array) -> Any:
    rates = [table.optimizer.learning_rate for table in layout.tables.values()]
    result: Any = np.array([0 if callable(rate) else rate for rate in rates], np.float32)
    for schedule in dict.fromkeys(rate for rate in rates if callable(rate)):
        users = np.array([rate == schedule for rate in rates])
        # Optax's schedules mix the integer step with floats, which strict promotion refuses.
        with jax.numpy_dtype_promotion("standard"):
            value = jnp.asarray(schedule(step), jnp.float32)
        if value.shape != ():
            raise ValueError(
                f"the schedule of table {list(layout.tables)[users.argmax()]!r} returned shape "
                f"{value.shape}. It must return one number."
            )
        result = jnp.where(users, value, result)
    return result


def _correction(mix: np.ndarray, t: jax.Array) -> jax.Array:
    # 1 - b**t by expm1, since float32 holds 0.999 to only four digits of its distance from 1.
    log_b = np.log(np.where(mix == 0, 1e-30, np.maximum(1 - mix.astype(np.float64), 1e-30)))
    return -1 / jnp.expm1(log_b.astype(np.float32) * t)


def next_step(step: Any) -> jax.Array:
    """Returns the coming update's number, from 1, as a counter."""
    return exact_counter.add(step, 1)


def current(layout: Layout, step: Any, overrides: Any, seed: Any, max_counter: Any) -> jax.Array:
    """For the update that follows `step` others. The arguments are fields of `Tables`."""
    known = settings(layout)
    t = next_step(step)
    scheduled = _rates(layout, exact_counter.saturated(step))
    rate = jnp.where(overrides[:, 0] != 0, overrides[:, 1], scheduled)
    values = {"rate": rate, **step_stamps.fields(t)}
    if known["mix2"].any():
        for i in (1, 2):
            values[f"correction{i}"] = _correction(known[f"mix{i}"], exact_counter.as_float(t))
    if known["by_step"].any():
        for event in ("average", "swap"):
            values[f"{event}_phase"] = exact_counter.remainder(
                t, np.maximum(known[f"{event}_every"], 1)
            )
    if any(stack.decays for stack in layout.stacks.values()):
        # A decay of 1 or more a step leaves nothing.
        lost = jnp.minimum(rate * known["decay"], 1)
        values["log_keep"] = jnp.maximum(jnp.log1p(-lost) / np.float32(np.log(2)), -200)
    if max_counter is not None:
        values["max_counter"] = max_counter
    if known["stochastic"].any():
        names = np.stack([row_random.name_words(name) for name in layout.tables])
        (low, high), (count, _) = exact_counter.words(seed), exact_counter.words(step)
        values |= {
            "seed0": names[:, 0] ^ low,
            "seed1": (names[:, 1] ^ high) + row_random.mix(count),
        }
    columns = [
        jax.lax.bitcast_convert_type(jnp.full(len(known), values.get(name, 0), kind), jnp.uint32)
        for name, kind in _CHANGING.items()
    ]
    return jnp.concatenate([jnp.stack(columns, axis=1), fixed(layout)[:, len(columns) :]], axis=1)
