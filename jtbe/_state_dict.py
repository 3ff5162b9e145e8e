"""Between the stacked leaves and a dict of host arrays by table."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe import _checks, _counter
from jtbe._layout import Layout


def item(value: Any) -> Any:
    """A 0-d array as a Python number; anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def as_step(value: Any) -> jax.Array:
    step = item(value)
    if isinstance(step, bool) or not isinstance(step, numbers.Integral):
        raise TypeError(f"the step must be an int, not {step!r}.")
    if not 0 <= int(step) < 1 << 63:
        raise ValueError(f"the step must be from 0 to 2**63 - 1, not {step}.")
    return _counter.encode(int(step))


def as_float32(value: Any, shape: tuple[int, ...], what: str) -> Any:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise TypeError(f"{what} must be real numbers, not {array.dtype}.")
    if array.shape != shape:
        raise ValueError(f"{what} must have shape {shape}, not {array.shape}.")
    return array.astype(np.float32, copy=False)


def export(layout: Layout, stacks: Mapping[str, Any], step: Any, rates: Any) -> dict[str, Any]:
    tables: dict[str, dict[str, np.ndarray]] = {name: {} for name in layout.tables}
    for key, stack in layout.stacks.items():
        for name in stack.shapes():
            # On a CPU this is a view, and while one lives the array cannot be updated in place.
            host = np.asarray(stacks[key][name])
            for table in stack.tables:
                tables[table.name][name] = host[table.first_row :][: table.rows].copy()
    state = {"step": _counter.decode(step), "tables": tables}
    rows = zip(layout.tables, np.asarray(rates), strict=True)
    if overrides := {name: float(rate) for name, (is_set, rate) in rows if is_set}:
        state["learning_rates"] = overrides
    return state


def _require_keys(
    given: Any, what: str, required: Collection[str], optional: Collection[str] = ()
) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict, not a {type(given).__name__}.")
    missing = [key for key in required if key not in given]
    unknown = [key for key in given if key not in required and key not in optional]
    if missing or unknown:
        faults = [f"lacks {missing}"] * bool(missing) + [f"has unknown {unknown}"] * bool(unknown)
        raise ValueError(
            f"{what} {' and '.join(faults)}. It must come from the same tables and optimizers. "
            "To load weights alone, use with_weight."
        )


def restore(layout: Layout, state: Mapping[str, Any]) -> tuple[dict[str, Any], Any, Any]:
    """Returns the stacks, the step and the rates."""
    _require_keys(state, "the state dict", ("step", "tables"), ("learning_rates",))
    _require_keys(state["tables"], "the state dict's 'tables'", layout.tables)
    overrides = state.get("learning_rates", {})
    _require_keys(overrides, "the state dict's 'learning_rates'", (), layout.tables)
    rates = np.zeros((len(layout.tables), 2), np.float32)
    for name, rate in overrides.items():
        rates[layout.tables[name].index] = 1, _checks.number(item(rate), f"the rate of {name!r}")

    stacks = {}
    for key, stack in layout.stacks.items():
        pieces: dict[str, list[Any]] = {name: [] for name in stack.shapes()}
        for table in stack.tables:
            given = state["tables"][table.name]
            _require_keys(given, f"the state of table {table.name!r}", pieces)
            for name, shape in stack.shapes(table.rows).items():
                what = f"the {name} of table {table.name!r}"
                pieces[name].append(as_float32(given[name], shape, what))
        stacks[key] = {name: jnp.array(np.concatenate(arrays)) for name, arrays in pieces.items()}
    return stacks, as_step(state["step"]), jnp.array(rates)
