"""Reductions over whole rows, of which a device may hold only some columns.

ffi/common/column_shard.h describes the passes by which column shards then take one step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class RowTotals(NamedTuple):
    """What column shards must combine about the rows of a step. A row's lie at its entry.

    Attributes:
      sums: `[sums, entries]`, the rule's sums over each row, in the order in which it takes them.
      range: `[3, entries]`, the maxima over each row's new weights of their negation, of
        themselves, and of whether they have changed. It is `[0, entries]` unless rows have scales.
    """

    sums: jax.Array
    range: jax.Array


class Columns:
    """Whole rows. Each method reduces `[..., dim]` to `[..., 1]`."""

    def dim(self, values: jax.Array) -> jax.Array | int:
        """Returns the width of the whole rows."""
        return values.shape[-1]

    def sum(self, values: jax.Array) -> jax.Array:
        """Returns the sum of each row."""
        # This adds by halves, as the kernels' SIMD lanes do. The order of XLA's own sum depends on
        # what it is fused with.
        while values.shape[-1] % 2 == 0:
            left, right = jnp.split(values, 2, axis=-1)
            values = left + right
        return values.sum(axis=-1, keepdims=True)

    def max(self, values: jax.Array) -> jax.Array:
        """Returns the maximum of each row."""
        return values.max(axis=-1, keepdims=True)

    def range(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the minimum and the maximum of each row."""
        # The minimum is taken as a negated maximum, so that one collective serves for both.
        return -self.max(-values), self.max(values)


# The columns of a table that is not split by columns.
ALL_COLUMNS = Columns()


class ColumnPass(Columns):
    """One pass over a column shard's `[n, local dim]`, whose rows have the first `n` entries.

    A reduction gives its total if that is known, and otherwise this device's part.

    Args:
      first: the index of this device's first column, `[n, 1]`.
      whole_dim: the width of the whole rows, `[n, 1]`. Any column from there on is padding.
      known: the totals of earlier passes.

    Attributes:
      sums, maxima: this device's part of each reduction so far, `[n, 1]`.
    """

    def __init__(self, first: jax.Array, whole_dim: jax.Array, known: RowTotals) -> None:
        self._first, self._whole_dim, self._known = first, whole_dim, known
        self.sums: list[jax.Array] = []
        self.maxima: list[jax.Array] = []

    def _without_padding(self, values: jax.Array, fill: float) -> jax.Array:
        columns = self._first + jnp.arange(values.shape[-1], dtype=jnp.int32)[None]
        return jnp.where(columns < self._whole_dim, values, fill)

    @staticmethod
    def _total(part: jax.Array, parts: list[jax.Array], totals: jax.Array) -> jax.Array:
        index = len(parts)
        parts.append(part)
        return totals[index, : len(part), None] if index < len(totals) else part

    def dim(self, values: jax.Array) -> jax.Array:
        return self._whole_dim.astype(jnp.float32)

    def sum(self, values: jax.Array) -> jax.Array:
        part = super().sum(self._without_padding(values, 0))
        return self._total(part, self.sums, self._known.sums)

    def max(self, values: jax.Array) -> jax.Array:
        part = super().max(self._without_padding(values, -jnp.inf))
        return self._total(part, self.maxima, self._known.range)
