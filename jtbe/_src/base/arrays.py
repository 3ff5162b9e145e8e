"""Small array operations that several packages need."""

from typing import Any

import jax
import jax.numpy as jnp


def find_last(starts: Any, values: jax.Array) -> jax.Array:
    """The index of the last of these rising starts that each value has reached, or 0."""
    if len(starts) == 1:
        return jnp.zeros_like(values)
    # A few comparisons fuse with their neighbours, and a search is a loop.
    method = "compare_all" if len(starts) <= 32 else "scan"
    return jnp.searchsorted(jnp.asarray(starts, jnp.int32)[1:], values, "right", method=method)


def take(array: Any, rows: Any) -> jax.Array:
    """Zeros for a row past the end."""
    return jnp.asarray(array).at[rows].get(mode="fill", fill_value=0)
