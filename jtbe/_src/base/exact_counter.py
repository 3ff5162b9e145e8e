"""Exact 72-bit counters, as three float32 digits of 24 bits on the last axis, lowest first.

Floats, because `jax.grad` refuses integer leaves and drops their cotangents, and a cotangent is how
an update comes back from it. The digits also need no x64.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_BITS = 24
_MASK = (1 << _BITS) - 1

AVERAGE = (
    "For a moving average, keep one of Tables.weight, and put it in with Tables.with_weight to "
    "evaluate or save it: see 'A moving average' in docs/state.md."
)


def zeros(*shape: int) -> jax.Array:
    return jnp.zeros((*shape, 3), jnp.float32)


def encode(value: int) -> jax.Array:
    return jnp.array([value >> (_BITS * i) & _MASK for i in range(3)], jnp.float32)


def _require_exact(counter: Any) -> None:
    if counter.dtype not in (jnp.float32, jnp.float64):
        raise ValueError(
            f"these tables' counters have been cast to {counter.dtype}, which rounds their step. "
            "Keep Tables out of any tree.map that casts, and choose a TableSpec's dtype instead."
        )


def decode(counter: Any) -> Any:
    """Python ints, on the host."""
    digits = np.asarray(counter)
    _require_exact(digits)
    if not ((digits >= 0) & (digits == np.floor(digits))).all():
        raise ValueError(
            "these tables are corrupted: their counters are not whole numbers, so optax or a "
            "tree.map has done arithmetic on their leaves. Train them with jtbe.value_and_grad. "
            + AVERAGE
        )
    digits = digits.astype(np.int64).astype(object)
    return sum(digits[..., i] * (1 << (_BITS * i)) for i in range(3))


def add(counter: jax.Array, count: Any) -> jax.Array:
    """Adds a non-negative int32."""
    _require_exact(counter)
    digits = counter.astype(jnp.int32)
    low = digits[..., 0] + (count & _MASK)
    middle = digits[..., 1] + (count >> _BITS) + (low >> _BITS)
    high = digits[..., 2] + (middle >> _BITS)
    return jnp.stack([low & _MASK, middle & _MASK, high], axis=-1).astype(jnp.float32)


def after_update(
    step: jax.Array, counters: Sequence[jax.Array], bounds_errors: jax.Array, taken: Any
) -> tuple[jax.Array, list[jax.Array]]:
    """Counts a step, and its `faults` `[tables, kinds]` in each kind's counter, if `taken` is 1."""
    return add(step, taken), [
        add(old, bounds_errors[:, i] * taken) for i, old in enumerate(counters)
    ]


def words(counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The low and the next 32 bits, as uint32."""
    low, middle, high = counter.astype(jnp.uint32)
    return low | middle << _BITS, middle >> (32 - _BITS) | high << (2 * _BITS - 32)


def saturated(counter: jax.Array) -> jax.Array:
    """The value as an int32, which stops at its largest, as optax's counts do."""
    digits = counter.astype(jnp.int32)
    fits = (digits[..., 2] == 0) & (digits[..., 1] < 1 << (31 - _BITS))
    return jnp.where(fits, digits[..., 1] << _BITS | digits[..., 0], np.iinfo(np.int32).max)


def as_float(counter: jax.Array) -> jax.Array:
    """Returns the value, rounded to float32."""
    low, middle, high = counter.astype(jnp.float32)
    return low + middle * 2.0**_BITS + high * 2.0 ** (2 * _BITS)


def remainder(counter: jax.Array, divisors: Any) -> jax.Array:
    """Returns the value modulo each of some positive int32 constants, as uint32 of their shape."""
    divisors = np.asarray(divisors, np.uint32)[..., None]
    # A product would need 64 bits, so this adds up the remainders of the bits that are set.
    powers = (np.uint64(1) << np.arange(64, dtype=np.uint64)) % divisors
    bits = jnp.concatenate([word >> np.arange(32, dtype=np.uint32) & 1 for word in words(counter)])
    terms = jnp.broadcast_to(bits, powers.shape) * powers.astype(np.uint32)
    while terms.shape[-1] > 1:
        terms = jnp.add(*jnp.split(terms, 2, axis=-1)) % divisors
    return terms[..., 0]
