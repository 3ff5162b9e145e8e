"""Argument checks whose errors say what to do."""

import difflib
import math
import numbers
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

INT32_MAX = 2**31 - 1


def known(kind: str, name: Any, choices: Collection[Any]) -> None:
    """Raises unless `name` is one of `choices`."""
    if (name is None or isinstance(name, str)) and name in choices:
        return
    close = difflib.get_close_matches(str(name), [c for c in choices if isinstance(c, str)], n=1)
    if close:
        hint = f"Did you mean {close[0]!r}?"
    else:
        listed = [repr(choice) for choice in choices]
        hint = f"Choose from {', '.join(listed[:10])}{', ...' if listed[10:] else '.'}"
    raise ValueError(f"unknown {kind} {name!r}. {hint}")


def number(value: Any, name: str, *, positive: bool = False, below: float = math.inf) -> float:
    """Returns a static, finite, non-negative number as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python or NumPy number, not {value!r}.")
    result = float(value)
    if not 0 <= result < below or (positive and result == 0):
        low = "above 0" if positive else "0 or more"
        high = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be {low} and {high}, not {value!r}.")
    return result


def is_integer(kind: type) -> bool:
    return issubclass(kind, int | np.integer) and not issubclass(kind, bool | np.timedelta64)


def count(value: Any, name: str, minimum: int = 0) -> int:
    """Returns the argument called `name` as an int from `minimum` to the largest int32."""
    if not is_integer(type(value)):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if not minimum <= value <= INT32_MAX:
        raise ValueError(f"{name} must be from {minimum} to {INT32_MAX:,}, not {value:,}.")
    return int(value)


def steps(value: Any, name: str, minimum: int = 0) -> int:
    """Returns a static count of steps that an int32 holds."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if not minimum <= int(value) < 2**31:
        raise ValueError(f"{name} must be from {minimum} to 2**31 - 1, not {value}.")
    return int(value)


def flag(value: Any, name: str) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def dtype(value: Any, name: str, choices: Collection[str]) -> Any:
    try:
        found = jnp.dtype(value).name
    except TypeError:
        found = str(value)
    if found not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {found}.")
    return jnp.dtype(found)


def unused(condition: str, **given: tuple[Any, Any]) -> None:
    """Raises for an option, given as (value, default), that is set but would do nothing."""
    for name, (value, default) in given.items():
        if value != default:
            raise ValueError(f"{name}={value!r} does nothing {condition}. Leave it out.")
