"""Checks the numbers, arrays and dicts that users give as the state of their tables."""

import numbers
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtbe._src.base import exact_counter
from jtbe._src.base.types import Array


def item(value: object) -> object:
    """Returns a 0-d array as a Python number, and anything else as it is."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return value


def as_counter(value: object, what: str) -> jax.Array:
    """Returns a non-negative int64 as an exact counter."""
    count = item(value)
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"the {what} must be an int, not {count!r}.")
    if not 0 <= int(count) < 1 << 63:
        raise ValueError(f"the {what} must be from 0 to 2**63 - 1, not {count}.")
    return exact_counter.encode(int(count))


def real(value: object, shape: tuple[int, ...], what: str) -> Array:
    """Returns `value` as an array, which must hold real numbers and have this shape."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise TypeError(f"{what} must be real numbers, not {array.dtype}.")
    if array.shape != shape:
        raise ValueError(f"{what} must have shape {shape}, not {array.shape}.")
    return array


def refuse_codes(value: object, what: str) -> None:
    """Raises for an array of a type that jtbe stores only with a scale for each row."""
    dtype = getattr(value, "dtype", None)
    if dtype in (jnp.float8_e4m3fn, jnp.int8):
        raise TypeError(
            f"{what} is {dtype}, as are codes without their scales. Give the values as "
            "floats: those of Tables.weight, or a state dict's weight * scale + bias."
        )


def as_float32(value: object, shape: tuple[int, ...], what: str) -> Array:
    """Returns weights of this shape as float32."""
    refuse_codes(value, what)
    return real(value, shape, what).astype(np.float32, copy=False)


def as_stored(value: object, shape: tuple[int, ...], dtype: DTypeLike, what: str) -> np.ndarray:
    """Returns `value` in a stored type. Unless that is float32, the cast must change nothing."""
    array = np.asarray(real(value, shape, what))
    with np.errstate(invalid="ignore", over="ignore"):
        stored = array.astype(dtype, copy=False)
    if stored.dtype not in (np.float32, array.dtype) and not np.array_equal(
        stored.astype(np.float64), array.astype(np.float64), equal_nan=True
    ):
        raise ValueError(
            f"{what} is {array.dtype}, with values that {stored.dtype} cannot hold. To load "
            "weights of another type, use with_weight."
        )
    # The kernels would read the two NaN codes of FP8 as 480.
    if stored.dtype == jnp.float8_e4m3fn and ((stored.view(np.uint8) | 0x80) == 0xFF).any():
        raise ValueError(f"{what} holds NaN, so it is not from state_dict. Use with_weight.")
    return stored


def require_keys(
    given: object, what: str, required: Collection[str], optional: Collection[str] = ()
) -> None:
    """Raises unless `given` is a dict that has every required key, and no unknown one."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict, not a {type(given).__name__}.")
    problems = []
    if missing := [key for key in required if key not in given]:
        problems.append(f"lacks {missing}")
    if unknown := [key for key in given if key not in required and key not in optional]:
        problems.append(f"has unknown {unknown}")
    if problems:
        raise ValueError(
            f"{what} {' and '.join(problems)}. It must come from the same tables and optimizers. "
            "To load weights alone, use with_weight."
        )
