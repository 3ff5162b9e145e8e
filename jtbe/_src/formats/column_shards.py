"""Reductions over whole rows, of which a device may hold only some columns."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jtbe._src.base.types import Axes


class Columns(NamedTuple):
    """The columns of a table that this device holds.

    Each method reduces this device's columns `[..., local dim]` and all other devices' to
    `[..., 1]`. It is a collective if there are `axes`.

    Attributes:
      axes: the mesh axes that split the columns. With none, the device holds whole rows.
      first: the index of this device's first column.
      dim: the width of a whole row. Any column from there on is padding.
    """

    axes: Axes = ()
    first: jax.Array | int = 0
    dim: int = 0

    def _mask_padding(self, values: jax.Array, fill: float) -> jax.Array:
        if not self.axes:
            return values
        columns = self.first + jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
        return jnp.where(columns < self.dim, values, fill)

    def _across_devices(
        self, values: jax.Array, collective: Callable[[jax.Array, Axes], jax.Array]
    ) -> jax.Array:
        return collective(values, self.axes) if self.axes else values

    def sum(self, values: jax.Array) -> jax.Array:
        """Returns the sum of each row."""
        values = self._mask_padding(values, 0)
        # This adds by halves, as the kernels' SIMD lanes do. The order of XLA's own sum depends on
        # what it is fused with.
        while values.shape[-1] % 2 == 0:
            left, right = jnp.split(values, 2, axis=-1)
            values = left + right
        return self._across_devices(values.sum(axis=-1, keepdims=True), jax.lax.psum)

    def mean(self, values: jax.Array) -> jax.Array:
        """Returns the mean of each row."""
        return self.sum(values) / (self.dim if self.axes else values.shape[-1])

    def range(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the minimum and the maximum of each row."""
        # The minimum is taken as a negated maximum, so that one collective serves for both.
        local = [
            self._mask_padding(signed, -jnp.inf).max(axis=-1, keepdims=True)
            for signed in (-values, values)
        ]
        maxima = self._across_devices(jnp.stack(local), jax.lax.pmax)
        return -maxima[0], maxima[1]


# The columns of a table that is not split by columns.
ALL_COLUMNS = Columns()
