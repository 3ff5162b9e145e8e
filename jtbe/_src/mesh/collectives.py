"""Moves arrays between the devices that read a stack and those that hold it."""

from collections.abc import Callable, Sequence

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


def _swap(array: jax.Array, axes: Axes) -> jax.Array:
    """Returns the array of the one other device along some mesh axes."""
    return jax.lax.ppermute(array, axes, [(0, 1), (1, 0)])


def add(mesh_config: MeshConfig, array: jax.Array, axes: Axes) -> jax.Array:
    """Returns what `psum` does. Two devices swap their arrays, which takes one trip and not two."""
    spread = tuple(axis for axis in axes if mesh_config.mesh.shape[axis] > 1)
    if mesh_config.size(spread) == 2:
        return array + _swap(array, spread)
    return reduce(jax.lax.psum, array, spread)


def as_bits(move: _Move, array: jax.Array) -> jax.Array:
    """Moves an array as unsigned integers, since XLA may widen low-precision floats first."""
    if array.dtype.itemsize >= 4:
        return move(array)
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
    return jax.lax.bitcast_convert_type(move(bits), array.dtype)


class AllToAll:
    """Joins the devices that have a share of some inputs to those that hold a stack.

    Along a mesh axis that does not split the inputs, all devices have the same ones. Each then
    takes what is meant for it from its own copy, and nothing is sent.

    Some methods take or give an array in parts along its first axis. Usually there is one part.
    But if just two devices exchange, half of what each has stays with it. The parts are then its
    own half and the other's, and only the second moves. XLA's all-to-all would copy both three
    times on a CPU.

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
        self._is_pair = self._crossed == placement.axes and mesh_config.size(self._crossed) == 2
        # Along these the devices answer the same question, so they can add up their sums first.
        self._summed_axes = tuple(axis for axis in placement.row_axes if axis not in split_axes)

    def own_part(self) -> jax.Array | None:
        """Returns the index of this device's half in a whole array, or None with one part."""
        return jax.lax.axis_index(self._crossed) if self._is_pair else None

    def send(self, array: jax.Array) -> jax.Array:
        """Sends `[local shards, column shards, ...]`. Returns what arrives, `[senders, ...]`."""
        axes, rest = self.placement.axes, array.shape[2:]
        by_device = array.reshape(*(self.mesh_config.mesh.shape[axis] for axis in axes), *rest)
        reachable = tuple(
            slice(None) if axis in self._crossed else jax.lax.axis_index(axis) for axis in axes
        )
        leaving = by_device[reachable].reshape(self.mesh_config.size(self._crossed), *rest)
        return all_gather(all_to_all(leaving, self._crossed), self._replica_axes)

    def _for_each_column_shard(self, array: jax.Array) -> jax.Array:
        return jnp.repeat(array[:, None], self.placement.column_shards, axis=1)

    def send_to_local_shards(self, array: jax.Array) -> jax.Array:
        """Sends `[local shards, ...]` to all their column shards. Returns `[senders, ...]`."""
        return self.send(self._for_each_column_shard(array))

    def send_to_local_shards_in_parts(self, array: jax.Array) -> list[jax.Array]:
        """Does what `send_to_local_shards` does, and returns the result in parts."""
        own = self.own_part()
        if own is None:
            return [self.send_to_local_shards(array)]
        if self.placement.column_axes:
            return self.send_parts([array, array])
        return self.send_parts([jax.lax.dynamic_slice_in_dim(array, i, 1) for i in (own, 1 - own)])

    def send_parts(self, parts: Sequence[jax.Array]) -> list[jax.Array]:
        """Sends `[local shards * column shards, ...]` in parts. Returns what arrives, in parts."""
        if not self._is_pair:
            (whole,) = parts
            by_device = whole.reshape(self.placement.local_shards, -1, *whole.shape[1:])
            return [as_bits(self.send, by_device)]
        own, leaving = parts
        arrived = as_bits(lambda bits: _swap(bits, self._crossed), leaving)
        return [
            as_bits(lambda bits: all_gather(bits, self._replica_axes), part)
            for part in (own, arrived)
        ]

    def join_parts(self, parts: Sequence[jax.Array]) -> jax.Array:
        """Returns answers that are in parts as the array `[senders, ...]` that `reply` takes."""
        joined, own = jnp.concatenate(parts), self.own_part()
        return joined if own is None else jnp.where(own == 0, joined, joined[::-1])

    def of_this_replica(self, array: jax.Array) -> jax.Array:
        """Returns the part of `[senders, ...]` that is this replica's to answer."""
        if not self._replica_axes:
            return array
        by_replica = array.reshape(-1, self.mesh_config.size(self._crossed), *array.shape[1:])
        return by_replica[jax.lax.axis_index(self._replica_axes)]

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

    @property
    def sum_dtype(self) -> jnp.dtype:
        """The type in which `reply_with_sums` takes sums: float32 if it adds some up first."""
        return jnp.dtype(jnp.float32) if self._summed_axes else self.mesh_config.exchange_dtype

    def reply_with_sums(self, parts: Sequence[jax.Array]) -> tuple[list[jax.Array], int]:
        """Answers with the sums of bags, `[senders, n, local dim]` in parts.

        Returns:
          The answers in parts, which together are `[owners, row shards, column shards, n, local
          dim]`, and how many row shards those still have.
        """
        if self._is_pair:
            return self.send_parts(parts), self.placement.row_shards
        (sums,), summed_axes = parts, self._summed_axes
        sums = reduce(jax.lax.psum, sums, summed_axes).astype(self.mesh_config.exchange_dtype)
        answers = as_bits(lambda bits: self.reply(bits, summed_axes), sums)
        return [answers], len(answers) // self.placement.owners

    def send_rows(self, rows: jax.Array, local_dim: int) -> jax.Array:
        """Sends `[local shards, n, dim]`, split by columns. Returns `[senders, n, local_dim]`."""
        local_shards, count, dim = rows.shape
        column_shards = self.placement.column_shards
        padded = jnp.pad(rows, [(0, 0), (0, 0), (0, column_shards * local_dim - dim)])
        by_device = padded.reshape(local_shards, count, column_shards, local_dim).swapaxes(1, 2)
        return as_bits(self.send, by_device.astype(self.mesh_config.exchange_dtype))

    def reply_with_rows(self, rows: jax.Array, dim: int) -> jax.Array:
        """Answers with `[senders, n, local dim]`. Returns float32 `[local shards, n, dim]`."""
        answers = as_bits(self.reply, rows).astype(jnp.float32)
        return answers.swapaxes(1, 2).reshape(len(answers), answers.shape[2], -1)[..., :dim]
