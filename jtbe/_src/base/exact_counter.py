"""Exact 72-bit counters, as three float32 digits of 24 bits on the last axis, lowest first.

The digits are floats because `jax.grad` refuses integer leaves and drops their cotangents, and an
update comes back from it as a cotangent. They also work without `jax_enable_x64`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jtbe._src.base import abi
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.types import Array

_DIGITS = abi.COUNTER_DIGITS
_BITS = 24
_MASK = (1 << _BITS) - 1

# The advice for a user who has done arithmetic on the leaves of `Tables`, counters included.
AVERAGE = (
    "For a moving average, keep one of Tables.weight, and put it in with Tables.with_weight to "
    "evaluate or save it: see docs/recipes/moving-average.md."
)


def zeros(*shape: int) -> jax.Array:
    """Returns counters at zero, `[*shape, 3]`."""
    return jnp.zeros((*shape, _DIGITS), jnp.float32)


def on_host(value: int) -> np.ndarray:
    """Returns a counter `[3]` that holds a non-negative int, in NumPy."""
    return np.array([(value >> (_BITS * i)) & _MASK for i in range(_DIGITS)], np.float32)


def encode(value: int) -> jax.Array:
    """Returns a counter `[3]` that holds a non-negative int."""
    return jnp.array(on_host(value))


def _require_exact(counter: Array) -> None:
    """Raises if the digits have been cast to a type that cannot hold 24 bits."""
    if counter.dtype not in (jnp.float32, jnp.float64):
        raise ValueError(
            f"these tables' counters have been cast to {counter.dtype}, which rounds their step. "
            "Keep Tables out of any tree.map that casts, and choose a TableSpec's dtype instead."
        )


def decode(counter: Array) -> Any:
    """Returns a counter `[3]` as an int, or counters `[..., 3]` as a NumPy array of Python ints."""
    digits = np.asarray(counter)
    _require_exact(digits)
    if not ((digits >= 0) & (digits == np.floor(digits))).all():
        raise ValueError(
            "these tables are corrupted: their counters are not whole numbers, so optax or a "
            "tree.map has done arithmetic on their leaves. Train them with jtbe.value_and_grad. "
            + AVERAGE
        )
    digits = digits.astype(np.int64).astype(object)
    return sum(digits[..., i] * (1 << (_BITS * i)) for i in range(_DIGITS))


def add(counter: jax.Array, count: Array | int) -> jax.Array:
    """Adds non-negative int32 counts `[...]` to counters `[..., 3]`."""
    _require_exact(counter)
    digits = counter.astype(jnp.int32)
    low = digits[..., 0] + (count & _MASK)
    middle = digits[..., 1] + (count >> _BITS) + (low >> _BITS)
    high = digits[..., 2] + (middle >> _BITS)
    return jnp.stack([low & _MASK, middle & _MASK, high], axis=-1).astype(jnp.float32)


def after_update(
    step: jax.Array, counters: Sequence[jax.Array], bounds_errors: jax.Array, taken: Array | int
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns `step` and `counters` after they have counted an update and its bounds errors.

    Args:
      step: the counter of steps, `[3]`.
      counters: a counter `[tables, 3]` for each kind of bounds error.
      bounds_errors: the number that the update met, int32 `[tables, kinds]`.
      taken: 1 if the update was applied. If it is 0, nothing is counted.
    """
    new_step = add(step, taken)
    new_counters = [
        add(counter, bounds_errors[:, kind] * taken) for kind, counter in enumerate(counters)
    ]
    return new_step, new_counters


def words(counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns bits 0 to 31 and bits 32 to 63 of a counter `[3]`, as two uint32 scalars."""
    low, middle, high = counter.astype(jnp.uint32)
    low_word = low | (middle << _BITS)
    high_word = (middle >> (32 - _BITS)) | (high << (2 * _BITS - 32))
    return low_word, high_word


def saturated(counter: jax.Array) -> jax.Array:
    """Returns counters `[..., 3]` as int32 `[...]`. Like optax's counts, they stop at 2**31 - 1."""
    digits = counter.astype(jnp.int32)
    fits = (digits[..., 2] == 0) & (digits[..., 1] < (1 << (31 - _BITS)))
    return jnp.where(fits, (digits[..., 1] << _BITS) | digits[..., 0], INT32_MAX)


def as_float(counter: jax.Array) -> jax.Array:
    """Returns a counter `[3]` as a scalar, rounded to float32."""
    low, middle, high = counter.astype(jnp.float32)
    return low + middle * 2.0**_BITS + high * 2.0 ** (2 * _BITS)


def remainder(counter: jax.Array, divisors: npt.ArrayLike) -> jax.Array:
    """Returns a counter `[3]` modulo each of some positive int32 constants, as uint32."""
    moduli = np.asarray(divisors, np.uint32)[..., None]
    # A product would need 64 bits, so this adds up the remainders of the bits that are set.
    powers = (np.uint64(1) << np.arange(64, dtype=np.uint64)) % moduli
    shifts = np.arange(32, dtype=np.uint32)
    bits = jnp.concatenate([(word >> shifts) & 1 for word in words(counter)])
    summands = jnp.broadcast_to(bits, powers.shape) * powers.astype(np.uint32)
    # Two at a time, since a uint32 holds the sum of only two remainders.
    while summands.shape[-1] > 1:
        left, right = jnp.split(summands, 2, axis=-1)
        summands = (left + right) % moduli
    return summands[..., 0]


def is_less(first: Array, second: Array) -> jax.Array:
    """Returns whether counters `[..., 3]` are below others, `[...]`."""
    result = jnp.zeros((), bool)
    for digit in range(_DIGITS):
        a, b = jnp.asarray(first)[..., digit], jnp.asarray(second)[..., digit]
        result = (a < b) | ((a == b) & result)
    return result
