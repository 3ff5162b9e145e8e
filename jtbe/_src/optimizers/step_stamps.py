"""How an int32 slot records a step, however many there have been.

The slot holds a stamp. Below 2**31 that is the step itself, and zero means never. From there on it
is the step's low 31 bits under a set sign bit. As a uint32, a stamp thus equals its step up to
2**32. After that the stamps repeat, and two of them are taken to be less than 2**30 steps apart.

ffi/common/hyper.h holds the C++ side.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter

_SIGN = np.uint32(1 << 31)
# Stands for the 2**31 steps or more that lie between a stamp's step and a wrapped one.
_LONG_AGO = np.uint32(2**32 - 1)


class Clock(NamedTuple):
    """The number of the current step, in the form that the kernels get it.

    Attributes:
      stamp: the step's stamp, as int32.
      wrapped_step: the step as float32 if it is 2**32 or more, and otherwise zero.
    """

    stamp: jax.Array
    wrapped_step: jax.Array

    def is_past(self, start: jax.Array) -> jax.Array:
        """Returns whether this step is beyond the step `start`."""
        return (self.stamp < 0) | (self.stamp > start)

    def steps_since(self, stamps: jax.Array) -> jax.Array:
        """Returns this step less each stamp's, as uint32. A stamp that lies ahead gives zero."""
        now = jax.lax.bitcast_convert_type(self.stamp, jnp.uint32)
        then = jax.lax.bitcast_convert_type(stamps, jnp.uint32)
        # The shifts read the difference as a signed number of 31 bits.
        nearest = jax.lax.bitcast_convert_type((now - then) << 1, jnp.int32) >> 1
        wrapped = jnp.where(stamps >= 0, _LONG_AGO, jnp.maximum(nearest, 0).astype(jnp.uint32))
        return jnp.where(self.wrapped_step == 0, jnp.maximum(now, then) - then, wrapped)

    def time_since(self, stamps: jax.Array) -> jax.Array:
        """Returns the steps since each stamp as float32, which has room for any number of them."""
        return jnp.where(
            (self.wrapped_step != 0) & (stamps >= 0),
            self.wrapped_step - stamps.astype(jnp.float32),
            self.steps_since(stamps).astype(jnp.float32),
        )


def clock_at(step: jax.Array) -> Clock:
    """Returns the clock of the step that an exact counter holds."""
    low, high = exact_counter.words(step)
    has_wrapped = high != 0
    stamp = jnp.where(has_wrapped, low | _SIGN, low)
    return Clock(
        stamp=jax.lax.bitcast_convert_type(stamp, jnp.int32),
        wrapped_step=jnp.where(has_wrapped, exact_counter.as_float(step), 0),
    )


def recorded_steps(stamps: np.ndarray, step: int) -> np.ndarray:
    """Returns the steps that stamps stand for, as int64, in tables that have taken `step` steps."""
    unsigned = stamps.astype(np.int64) % 2**32
    if step < 2**32:
        return unsigned
    behind = (step - unsigned + 2**30) % 2**31 - 2**30
    return np.where(stamps >= 0, unsigned, step - behind)


def delayed(stamps: np.ndarray, step: int, delay: int) -> np.ndarray:
    """Returns the stamps of tables that have taken `step` steps, as if each were so much later."""
    steps = recorded_steps(stamps, step) + delay
    low_bits = steps % 2**31 + np.where(steps >= 2**31, 2**31, 0)
    return np.where(stamps == 0, 0, low_bits.astype(np.uint32).view(np.int32))
