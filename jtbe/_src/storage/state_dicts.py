"""Between the stacked leaves and a dict of host arrays by table."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks, exact_counter
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import access, stored_rows


def item(value: Any) -> Any:
    """A 0-d array as a Python number; anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def as_counter(value: Any, what: str) -> jax.Array:
    count = item(value)
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"the {what} must be an int, not {count!r}.")
    if not 0 <= int(count) < 1 << 63:
        raise ValueError(f"the {what} must be from 0 to 2**63 - 1, not {count}.")
    return exact_counter.encode(int(count))


def real(value: Any, shape: tuple[int, ...], what: str) -> Any:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise TypeError(f"{what} must be real numbers, not {array.dtype}.")
    if array.shape != shape:
        raise ValueError(f"{what} must have shape {shape}, not {array.shape}.")
    return array


def refuse_codes(value: Any, what: str) -> None:
    if getattr(value, "dtype", None) in (jnp.float8_e4m3fn, jnp.int8):
        raise TypeError(
            f"{what} is {value.dtype}, as are codes without their scales. Give the values as "
            "floats: those of Tables.weight, or a state dict's weight * scale + bias."
        )


def as_float32(value: Any, shape: tuple[int, ...], what: str) -> Any:
    refuse_codes(value, what)
    return real(value, shape, what).astype(np.float32, copy=False)


def as_stored(value: Any, shape: tuple[int, ...], dtype: Any, what: str) -> np.ndarray:
    """Refuses a value that a narrower type would change."""
    array = np.asarray(real(value, shape, what))
    with np.errstate(invalid="ignore", over="ignore"):
        stored = array.astype(dtype, copy=False)
    if dtype not in (np.float32, array.dtype) and not np.array_equal(
        stored.astype(np.float64), array.astype(np.float64), equal_nan=True
    ):
        raise ValueError(
            f"{what} is {array.dtype}, with values that {stored.dtype} cannot hold. To load "
            "weights of another type, use with_weight."
        )
    # The kernels would read these two codes as 480.
    if dtype == jnp.float8_e4m3fn and ((stored.view(np.uint8) | 0x80) == 0xFF).any():
        raise ValueError(f"{what} holds NaN, so it is not from state_dict. Use with_weight.")
    return stored


def _columns(name: str) -> list[str]:
    """A stack's scales are stored as columns `[rows, 1]` of float32, which broadcast over a row."""
    return {"scale": ["scale"], "scale_bias": ["scale", "bias"]}.get(name, [])


def encoding(stack: Stack) -> dict[str, np.ndarray]:
    """What packed bytes stand for, which their shape does not show."""
    kind = stack.format
    if not kind.packed:
        return {}
    return {
        "encoding": np.array(
            [stack.dim, kind.bits, kind.exponent_bits, kind.exponent_bias], np.int32
        )
    }


def _rounds_at_random(layout: Layout) -> bool:
    return any(table.stochastic for table in layout.tables.values())


def to_logical(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Some stored rows, under a state dict's names."""
    result = {name: rows for name, rows in stored.items() if not _columns(name)}
    for name, rows in stored.items():
        for i, column in enumerate(columns := _columns(name)):
            result[column] = rows.reshape(len(rows), len(columns))[:, [i]].astype(np.float32)
    return result


def logical_shapes(stack: Stack, table: Table) -> dict[str, jax.ShapeDtypeStruct]:
    result: dict[str, Any] = {}
    for name, like in stack.alone(table).arrays.items():
        column = jax.ShapeDtypeStruct((like.shape[0], 1), np.float32)
        result |= dict.fromkeys(_columns(name), column) or {name: like}
    return result


def export(layout: Layout, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the fields of `Tables`."""
    tables = {
        name: encoding(layout.stacks[table.stack])
        | to_logical(access.rows_of(layout, table, fields["stacks"]).to_host())
        for name, table in layout.tables.items()
    }
    return {**export_scalars(layout, fields), "tables": tables}


def export_scalars(layout: Layout, fields: Mapping[str, Any]) -> dict[str, Any]:
    state = {"step": exact_counter.decode(fields["step"])}
    rows = zip(layout.tables, np.asarray(fields["rates"]), strict=True)
    if overrides := {name: float(rate) for name, (is_set, rate) in rows if is_set}:
        state["learning_rates"] = overrides
    if fields["max_counter"] is not None:
        state["max_counter"] = float(fields["max_counter"])
    if _rounds_at_random(layout):
        state["seed"] = exact_counter.decode(fields["seed"])
    return state


def require_keys(
    given: Any, what: str, required: Collection[str], optional: Collection[str] = ()
) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict, not a {type(given).__name__}.")
    missing = [key for key in required if key not in given]
    unknown = [key for key in given if key not in required and key not in optional]
    if missing or unknown:
        problems = [f"lacks {missing}"] * bool(missing) + [f"has unknown {unknown}"] * bool(unknown)
        raise ValueError(
            f"{what} {' and '.join(problems)}. It must come from the same tables and optimizers. "
            "To load weights alone, use with_weight."
        )


def from_logical(
    stack: Stack, table: Table, given: Mapping[str, Any], rows: int | None = None
) -> dict[str, np.ndarray]:
    """The inverse of `to_logical`, with checks: of a table, or so many rows and no remap."""

    def read(key: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return as_stored(given[key], shape, dtype, f"the {key} of table {table.name!r}")

    result = {}
    for name, like in stack.alone(table).arrays.items():
        shape = like.shape if rows is None else (rows, *like.shape[1:])
        if columns := [read(key, (shape[0], 1), like.dtype) for key in _columns(name)]:
            result[name] = np.hstack(columns).reshape(shape)
        elif rows is None or name != "remap":
            result[name] = read(name, shape, like.dtype)
    return result


def restore_scalars(layout: Layout, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of `Tables` that the state sets, but for the stacks."""
    required = ["step", "tables"] + ["max_counter"] * (layout.refresh_every is not None)
    # A seed from a run that rounded otherwise does no harm.
    require_keys(state, "the state dict", required, ("learning_rates", "seed"))
    require_keys(state["tables"], "the state dict's 'tables'", layout.tables)
    overrides = state.get("learning_rates", {})
    require_keys(overrides, "the state dict's 'learning_rates'", (), layout.tables)
    rates = np.zeros((len(layout.tables), 2), np.float32)
    for name, rate in overrides.items():
        rates[layout.tables[name].index] = 1, checks.number(item(rate), f"the rate of {name!r}")
    fields = {"step": as_counter(state["step"], "step"), "rates": jnp.array(rates)}
    if "seed" in state:
        fields["seed"] = as_counter(state["seed"], "seed")
    if "max_counter" in state:
        largest = checks.number(item(state["max_counter"]), "max_counter", positive=True)
        fields["max_counter"] = jnp.float32(largest)
    return spmd.replicated(layout.mesh_config, fields)


def require_same_kind(stack: Stack, table: Table, given: Mapping[str, Any], what: str) -> None:
    require_keys(given, what, [*logical_shapes(stack, table), *encoding(stack)])
    for name, ours in encoding(stack).items():
        if not np.array_equal(given[name], ours):
            raise ValueError(
                f"{what} has the dim, bits, exponent bits and bias {given[name]}, not {ours}. "
                "Restore it into tables that were quantized the same way."
            )


def restore(layout: Layout, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of `Tables` that the state sets."""
    fields, stacks = restore_scalars(layout, state), {}
    for key, stack in layout.stacks.items():
        arrays = stored_rows.zeros(layout, key)
        for table in stack.tables:
            given = state["tables"][table.name]
            require_same_kind(stack, table, given, f"the state of table {table.name!r}")
            stored = from_logical(stack, table, given)
            remap = stored.pop("remap", None)
            arrays = stored_rows.fill(layout, table, arrays, stored_rows.slicer(stored), remap)
        stacks[key] = arrays
    return {**fields, "stacks": stacks}
