"""Reductions over whole rows, of which a device may hold only some columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Columns(NamedTuple):
    """This device's: from `first` on, of rows of `dim`. Any past `dim` are padding."""

    axes: tuple[str, ...] = ()
    first: Any = 0
    dim: int = 0

    def _real(self, x: jax.Array, padding: float) -> jax.Array:
        if not self.axes:
            return x
        columns = self.first + jax.lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)
        return jnp.where(columns < self.dim, x, padding)

    def _fold(self, x: jax.Array, collective: Any) -> jax.Array:
        return collective(x, self.axes) if self.axes else x

    def sum(self, x: jax.Array) -> jax.Array:
        x = self._real(x, 0)
        # By halves, as the kernels' lanes add. XLA's own order depends on what it fuses this with.
        while x.shape[-1] % 2 == 0:
            x = jnp.add(*jnp.split(x, 2, axis=-1))
        return self._fold(x.sum(axis=-1, keepdims=True), jax.lax.psum)

    def mean(self, x: jax.Array) -> jax.Array:
        return self.sum(x) / (self.dim if self.axes else x.shape[-1])

    def range(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        ends = jnp.stack([self._real(y, -jnp.inf).max(axis=-1, keepdims=True) for y in (-x, x)])
        ends = self._fold(ends, jax.lax.pmax)
        return -ends[0], ends[1]


ALL_COLUMNS = Columns()
