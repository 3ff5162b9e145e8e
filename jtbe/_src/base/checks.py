"""Argument checks whose errors say what to do.

Each takes the `name` by which the user knows the argument, for its message.
"""

import contextlib
import difflib
import math
import numbers
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

INT32_MAX = 2**31 - 1

_MAX_CHOICES_SHOWN = 10


def known(kind: str, name: object, choices: Collection[str | None]) -> None:
    """Raises unless `name` is one of `choices`, and suggests the nearest.

    `kind` says what the choices are, such as "table".
    """
    if (name is None or isinstance(name, str)) and name in choices:
        return
    names = [choice for choice in choices if isinstance(choice, str)]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    if nearest:
        hint = f"Did you mean {nearest[0]!r}?"
    else:
        shown = ", ".join(repr(choice) for choice in list(choices)[:_MAX_CHOICES_SHOWN])
        ending = ", ..." if len(choices) > _MAX_CHOICES_SHOWN else "."
        hint = f"Choose from {shown}{ending}"
    raise ValueError(f"unknown {kind} {name!r}. {hint}")


def number(value: object, name: str, *, positive: bool = False, below: float = math.inf) -> float:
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
    """Returns whether `kind` is a Python or NumPy integer type. Bools and durations are not."""
    return issubclass(kind, int | np.integer) and not issubclass(kind, bool | np.timedelta64)


def count(value: object, name: str, minimum: int = 0) -> int:
    """Returns a static integer from `minimum` to the largest int32 as an int."""
    if not isinstance(value, numbers.Integral) or not is_integer(type(value)):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if not minimum <= int(value) <= INT32_MAX:
        raise ValueError(f"{name} must be from {minimum} to {INT32_MAX:,}, not {value:,}.")
    return int(value)


def steps(value: object, name: str, minimum: int = 0) -> int:
    """Returns a static number of steps that fits an int32. It may be a whole float, like 1e6."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if not minimum <= int(value) <= INT32_MAX:
        raise ValueError(f"{name} must be from {minimum} to 2**31 - 1, not {value}.")
    return int(value)


def flag(value: object, name: str) -> bool:
    """Returns a value that equals True or False as a bool."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def dtype(value: DTypeLike, name: str, choices: Collection[str]) -> np.dtype:
    """Returns the dtype that `value` stands for, whose name must be one of `choices`."""
    try:
        dtype_name = jnp.dtype(value).name
    except TypeError:
        dtype_name = str(value)
    if dtype_name not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {dtype_name}.")
    return jnp.dtype(dtype_name)


def unused(condition: str, **options: tuple[object, object]) -> None:
    """Raises for an option that is set but would do nothing.

    Args:
      condition: when the options do nothing, such as "with bytes".
      **options: each option's value and its default.
    """
    for name, (value, default) in options.items():
        if value != default:
            raise ValueError(f"{name}={value!r} does nothing {condition}. Leave it out.")


class _ErrorsAbout:
    # It is a class, since a generator would take as long as hashing a hundred ids.
    def __init__(self, subject: str) -> None:
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TypeError | ValueError):
            raise type(error)(f"{self._subject}: {error}") from None


def errors_about(subject: str) -> contextlib.AbstractContextManager[None]:
    """Puts `subject`, such as "table 'user'", before the message of a TypeError or ValueError."""
    return _ErrorsAbout(subject)
