"""Moves arrays between the devices that read a stack and those that hold it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtbe._src.base.types import Axes
from jtbe._src.layout.placements import MeshConfig, Placement


def all_to_all(x: jax.Array, axes: Axes) -> jax.Array:
    return jax.lax.all_to_all(x, axes, 0, 0, tiled=True) if axes else x


def all_gather(x: jax.Array, axes: Axes, axis: int = 0) -> jax.Array:
    return jax.lax.all_gather(x, axes, axis=axis, tiled=True) if axes else x


def reduce(collective: Callable[..., Any], x: Any, axes: Axes) -> Any:
    return collective(x, axes) if axes else x


def as_bits(move: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Moves an array as integers: XLA may widen narrow floats first."""
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"u{x.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(move(bits), x.dtype)


class AllToAll:
    """Between a stack and the inputs that are split over some axes.

    Along any other axis, the devices all have the same input. Each then takes its own share of
    that, and nothing is sent.

    Args:
      replicas: whether what is sent reaches every replica, as a gradient must.
    """

    def __init__(
        self, mesh_config: MeshConfig, placement: Placement, split: Axes, replicas: bool
    ) -> None:
        self.mesh_config, self.placement, self.split = mesh_config, placement, split
        spread = tuple(axis for axis in split if mesh_config.mesh.shape[axis] > 1)
        self._crossed = tuple(axis for axis in placement.axes if axis in spread)
        self._replicas = tuple(a for a in spread if replicas and a not in placement.axes)
        self.senders = mesh_config.size(self._crossed + self._replicas)

    def send(self, x: jax.Array) -> jax.Array:
        """From `[holders, column shards, ...]` to `[senders, ...]`."""
        axes, rest = self.placement.axes, x.shape[2:]
        x = x.reshape(*(self.mesh_config.mesh.shape[axis] for axis in axes), *rest)
        x = x[tuple(slice(None) if a in self._crossed else jax.lax.axis_index(a) for a in axes)]
        x = all_to_all(x.reshape(self.mesh_config.size(self._crossed), *rest), self._crossed)
        return all_gather(x, self._replicas)

    def send_to_local_shards(self, x: jax.Array) -> jax.Array:
        """From `[holders, n]`, the same for each column shard."""
        return self.send(jnp.repeat(x[:, None], self.placement.column_shards, axis=1))

    def reply(self, y: jax.Array, summed: Axes = ()) -> jax.Array:
        """The inverse of `send`. It leaves out the axes that `y` is already summed over."""
        axes = [axis for axis in self.placement.axes if axis not in summed]
        sizes = [self.mesh_config.mesh.shape[axis] if axis in self._crossed else 1 for axis in axes]
        rest, y = y.shape[1:], all_to_all(y, self._crossed).reshape(*sizes, *y.shape[1:])
        for i, axis in enumerate(axes):
            y = all_gather(y, (axis,) * (axis not in self._crossed), i)
        columns = self.placement.column_shards
        return y.reshape(self.mesh_config.size(axes) // columns, columns, *rest)

    def _narrowed(self, move: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        if self.mesh_config.exchange_dtype == jnp.float32:
            return move(x)
        return as_bits(move, x.astype(self.mesh_config.exchange_dtype)).astype(jnp.float32)

    def send_vectors(self, x: jax.Array, local_dim: int) -> jax.Array:
        """From `[holders, n, dim]` to `[senders, n, local_dim]`."""
        columns = self.placement.column_shards
        x = jnp.pad(x, [(0, 0), (0, 0), (0, columns * local_dim - x.shape[2])])
        return self._narrowed(self.send, x.reshape(*x.shape[:2], columns, local_dim).swapaxes(1, 2))

    def reply_vectors(self, y: jax.Array, dim: int, add_row_shards: bool = False) -> jax.Array:
        """The inverse of `send_vectors`, or else `[owners, n, dim]`."""
        summed = tuple(a for a in self.placement.row_axes if add_row_shards and a not in self.split)
        y = self._narrowed(lambda y: self.reply(y, summed), reduce(jax.lax.psum, y, summed))
        if add_row_shards:
            y = y.reshape(self.placement.owners, -1, *y.shape[1:]).sum(axis=1)
        return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)[..., :dim]
