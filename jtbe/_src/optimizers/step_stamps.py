"""How an int32 slot records a step, however many there have been.

The slot holds a stamp. Below 2**31 that is the step itself, and zero means never. From there on it
is the step's low 31 bits under a set sign bit. As a uint32, a stamp thus equals its step up to
2**32. After that the stamps repeat, and two of them are taken to be less than 2**30 steps apart.

ffi/common/optimizers.h holds the C++ side. `h` is a table's settings, from `_hyper.unpack`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter

_SIGN = np.uint32(1 << 31)
_LONG_AGO = np.uint32(2**32 - 1)


def fields(step: jax.Array) -> dict[str, jax.Array]:
    """Returns the fields of Hyper that tell the kernels which step this is, from a counter."""
    low, high = exact_counter.words(step)
    has_wrapped = high != 0
    stamp = jnp.where(has_wrapped, low | _SIGN, low)
    return {
        "step": jax.lax.bitcast_convert_type(stamp, jnp.int32),
        "wrapped_step": jnp.where(has_wrapped, exact_counter.as_float(step), 0),
    }


def has_started(h: Any) -> jax.Array:
    """Returns whether this step is beyond `h.start`."""
    return (h.step < 0) | (h.step > h.start)


def steps_since(h: Any, stamps: jax.Array) -> jax.Array:
    """Returns this step less each stamp's, as uint32. One that lies ahead gives zero."""
    now, then = (jax.lax.bitcast_convert_type(x, jnp.uint32) for x in (h.step, stamps))
    nearest = jax.lax.bitcast_convert_type((now - then) << 1, jnp.int32) >> 1
    wrapped = jnp.where(stamps >= 0, _LONG_AGO, jnp.maximum(nearest, 0).astype(jnp.uint32))
    return jnp.where(h.wrapped_step == 0, jnp.maximum(now, then) - then, wrapped)


def time_since(h: Any, stamps: jax.Array) -> jax.Array:
    """Returns the same as float32, which has room for any number of steps."""
    return jnp.where(
        (h.wrapped_step != 0) & (stamps >= 0),
        h.wrapped_step - stamps.astype(jnp.float32),
        steps_since(h, stamps).astype(jnp.float32),
    )


def recorded_steps(stamps: np.ndarray, step: int) -> np.ndarray:
    """Returns the steps that stamps stand for, as int64, in tables that have taken `step`."""
    unsigned = stamps.astype(np.int64) % 2**32
    if step < 2**32:
        return unsigned
    behind = (step - unsigned + 2**30) % 2**31 - 2**30
    return np.where(stamps >= 0, unsigned, step - behind)
