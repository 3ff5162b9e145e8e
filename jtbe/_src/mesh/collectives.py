"""Moves arrays between the devices that read a stack and those that hold it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jtbe._src.base.types import Axes
from jtbe._src.layout.placements import MeshConfig, Placement

# It takes this device's array, and returns what this device receives.
_Move = Callable[[jax.Array], jax.Array]


def all_to_all(array: jax.Array, axes: Axes) -> jax.Array:
    """Sends an equal piece of the first axis to each device along some mesh axes, if any."""
    return jax.lax.all_to_all(array, axes, 0, 0, tiled=True) if axes else array


def all_gather(array: jax.Array, axes: Axes, axis: int = 0) -> jax.Array:
    """Concatenates the arrays of the devices along some mesh axes, if any."""
    return jax.lax.all_gather(array, axes, axis=axis, tiled=True) if axes else array


def reduce(
    collective: Callable[[jax.Array, Axes], jax.Array], array: jax.Array, axes: Axes
) -> jax.Array:
    """Applies a collective such as `jax.lax.psum` over some mesh axes, if any."""
    return collective(array, axes) if axes else array


def as_bits(move: _Move, array: jax.Array) -> jax.Array:
    """Moves an array as unsigned integers, since XLA may widen low-precision floats first."""
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(move(bits), array.dtype)


class AllToAll:
    """Joins the devices that have a share of some inputs to those that hold a stack.

    Along a mesh axis that does not split the inputs, all devices have the same ones. Each then
    takes what is meant for it from its own copy, and nothing is sent.

    Args:
      mesh_config: the mesh that both lie on.
      placement: how the stack is spread over it.
      split_axes: the mesh axes over which the inputs are split.
      to_replicas: whether what is sent reaches every replica of the stack, as a gradient must.

    Attributes:
      senders: how many devices each one hears from.
    """

    def __init__(
        self, mesh_config: MeshConfig, placement: Placement, split_axes: Axes, *, to_replicas: bool
    ) -> None:
        self.mesh_config, self.placement, self.split_axes = mesh_config, placement, split_axes
        spread = [axis for axis in split_axes if mesh_config.mesh.shape[axis] > 1]
        # The stack's axes along which data travels.
        self._crossed = tuple(axis for axis in placement.axes if axis in spread)
        replica_axes = tuple(axis for axis in spread if axis not in placement.axes)
        self._replica_axes = replica_axes if to_replicas else ()
        self.senders = mesh_config.size(self._crossed + self._replica_axes)

    def send(self, array: jax.Array) -> jax.Array:
        """Sends `[local shards, column shards, ...]`. Returns what arrives, `[senders, ...]`."""
        axes, rest = self.placement.axes, array.shape[2:]
        by_device = array.reshape(*(self.mesh_config.mesh.shape[axis] for axis in axes), *rest)
        reachable = tuple(
            slice(None) if axis in self._crossed else jax.lax.axis_index(axis) for axis in axes
        )
        leaving = by_device[reachable].reshape(self.mesh_config.size(self._crossed), *rest)
        return all_gather(all_to_all(leaving, self._crossed), self._replica_axes)

    def send_to_local_shards(self, array: jax.Array) -> jax.Array:
        """Sends `[local shards, n]` to all their column shards. Returns `[senders, n]`."""
        return self.send(jnp.repeat(array[:, None], self.placement.column_shards, axis=1))

    def reply(self, array: jax.Array, summed_axes: Axes = ()) -> jax.Array:
        """Answers with `[senders, ...]`. Returns the answers, `[local shards, column shards, ...]`.

        The result has no local shards along `summed_axes`, over which `array` is already a sum.
        """
        axes = [axis for axis in self.placement.axes if axis not in summed_axes]
        sizes = [self.mesh_config.mesh.shape[axis] if axis in self._crossed else 1 for axis in axes]
        rest = array.shape[1:]
        answers = all_to_all(array, self._crossed).reshape(*sizes, *rest)
        for position, axis in enumerate(axes):
            if axis not in self._crossed:
                answers = all_gather(answers, (axis,), position)
        column_shards = self.placement.column_shards
        return answers.reshape(self.mesh_config.size(axes) // column_shards, column_shards, *rest)

    def _in_exchange_dtype(self, move: _Move, vectors: jax.Array) -> jax.Array:
        if self.mesh_config.exchange_dtype == jnp.float32:
            return move(vectors)
        return as_bits(move, vectors.astype(self.mesh_config.exchange_dtype)).astype(jnp.float32)

    def send_vectors(self, vectors: jax.Array, local_dim: int) -> jax.Array:
        """Sends `[local shards, n, dim]`, split by columns. Returns `[senders, n, local_dim]`."""
        local_shards, count, dim = vectors.shape
        column_shards = self.placement.column_shards
        padded = jnp.pad(vectors, [(0, 0), (0, 0), (0, column_shards * local_dim - dim)])
        by_column_shard = padded.reshape(local_shards, count, column_shards, local_dim)
        return self._in_exchange_dtype(self.send, by_column_shard.swapaxes(1, 2))

    def reply_vectors(
        self, vectors: jax.Array, dim: int, *, add_row_shards: bool = False
    ) -> jax.Array:
        """Answers with `[senders, n, local_dim]`. Returns whole vectors, `[local shards, n, dim]`.

        With `add_row_shards`, it returns their sum over each owner's shards, `[owners, n, dim]`.
        """
        summed_axes: Axes = ()
        if add_row_shards:
            # Along these the devices answer the same question, so they can add up first.
            summed_axes = tuple(a for a in self.placement.row_axes if a not in self.split_axes)
        vectors = reduce(jax.lax.psum, vectors, summed_axes)
        answers = self._in_exchange_dtype(lambda array: self.reply(array, summed_axes), vectors)
        if add_row_shards:
            answers = answers.reshape(self.placement.owners, -1, *answers.shape[1:]).sum(axis=1)
        return answers.swapaxes(1, 2).reshape(len(answers), answers.shape[2], -1)[..., :dim]
