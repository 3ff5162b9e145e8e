"""Splits the output of a pooled `Batch` by rank and feature."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.types import Array
from jtbe._src.inputs import csr
from jtbe._src.inputs.batch import Batch
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.layout.structure import Layout, layout_of
from jtbe._src.mesh import spmd

# The shape `[examples, dim]` of each piece of an output, by rank and then by feature.
_Shapes = tuple[tuple[tuple[int, int], ...], ...]
# The pieces themselves, in the same order.
_Pieces = list[list[jax.Array]]

# Plain slices suit XLA's simplifier best, so they stay unless sharing saves this many kernels.
_MIN_KERNELS_SAVED = 64


def split_batch(tables: object, batch: Batch, output: Array) -> list[dict[str, jax.Array]]:
    """Splits the pooled output of a `Batch` by rank and feature.

    Args:
      tables: the `Tables` or the module that looked the batch up.
      batch: that lookup's input.
      output: that lookup's output, or anything in its layout, such as a cotangent. It is
        `[B, sum of dims]`, or flat if the batch has `batch_sizes`.

    Returns:
      For each rank, a dict of `[batch size, dim]` by feature. A batch without `batch_sizes` has one
      rank. With a shard axis, each shard's ranks come in turn.

    Raises:
      TypeError: if `tables` holds no tables, or `batch` is no `Batch`.
      ValueError: if the batch is unpooled or names a feature twice, or `output` has another shape.

    Example:
      >>> specs = {"user": jtbe.TableSpec(10, 4), "item": jtbe.TableSpec(10, 8)}
      >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
      >>> batch = jtbe.Batch.from_lists({"user": [[1]], "item": [[2], [3]]}, batch_sizes="auto")
      >>> (rank,) = jtbe.split_batch(tables, batch, jtbe.lookup(tables, batch))
      >>> rank["user"].shape, rank["item"].shape
      ((1, 4), (2, 8))
    """
    layout = layout_of(tables)
    if not isinstance(batch, Batch):
        raise TypeError(f"split_batch takes a jtbe.Batch, not a {type(batch).__name__}.")
    (id_batch,) = csr.to_id_batches(layout, batch)
    _require_splittable(layout, id_batch, output)
    if not spmd.is_manual(layout.mesh_config):
        output = spmd.typed(layout.mesh_config, jax.P(), output)
    ranks = _split(jnp.asarray(output), _piece_shapes(layout, id_batch))
    return [dict(zip(id_batch.features, pieces, strict=True)) for pieces in ranks]


def _require_splittable(layout: Layout, id_batch: IdBatch, output: Array) -> None:
    """Raises unless `output` is the pooled output of an id batch with distinct features."""
    if not id_batch.pooled:
        raise ValueError(f"feature {id_batch.features[0]!r} is unpooled. Use Batch.to_padded.")
    if len(set(id_batch.features)) < len(id_batch.features):
        raise ValueError(f"the Batch names a feature twice: {list(id_batch.features)}. Rename one.")
    shape = id_batch.public_shape(layout)
    if jnp.shape(output) != shape:
        raise ValueError(f"this Batch's output has shape {shape}, not {jnp.shape(output)}.")


def _piece_shapes(layout: Layout, id_batch: IdBatch) -> _Shapes:
    blocks = id_batch.output_blocks(id_batch.widths(layout))
    shapes = tuple((block.bags, block.dim) for block in blocks)
    num_features = len(id_batch.features)
    ranks = tuple(shapes[i : i + num_features] for i in range(0, len(shapes), num_features))
    num_shards = math.prod(id_batch.ids.shape[:-1])
    return ranks * num_shards


def _split(output: jax.Array, shapes: _Shapes) -> _Pieces:
    """Returns the pieces of a flat output, or of one of shape `[ranks * examples, sum of dims]`."""
    pieces = [shape for rank in shapes for shape in rank]
    if len(pieces) - len(set(pieces)) < _MIN_KERNELS_SAVED:
        return _static_slices(output, shapes)
    if jax.export.is_symbolic_dim(output.size) or output.size > INT32_MAX:
        return _static_slices(output, shapes)
    return _many_slices(output, shapes)


def _static_slices(output: jax.Array, shapes: _Shapes) -> _Pieces:
    """Returns the pieces of an output, as slices at positions that XLA knows."""
    # A split's gradient is one concatenation. Those of slices would each be padded to full size.
    if output.ndim == 1:
        sizes = [math.prod(shape) for rank in shapes for shape in rank]
        pieces = iter(jax.lax.split(output, sizes))
        return [[next(pieces).reshape(shape) for shape in rank] for rank in shapes]
    if not shapes:
        return []
    blocks = jax.lax.split(output, [rank[0][0] for rank in shapes])
    dims = [dim for _, dim in shapes[0]]
    return [list(jax.lax.split(block, dims, axis=1)) for block in blocks]


def _dynamic_slices(output: jax.Array, shapes: _Shapes) -> _Pieces:
    """Returns the same pieces as `_static_slices`, with their positions hidden from XLA.

    XLA's CPU compiler builds a kernel for each slice, and shares only those that are identical.
    With its position as an operand, a slice needs no kernel but the one for its shape.
    """
    matrix = jnp.atleast_2d(output)
    ranks: _Pieces = []
    row = column = 0
    for rank in shapes:
        ranks.append([])
        for examples, dim in rank:
            window = (1, examples * dim) if output.ndim == 1 else (examples, dim)
            # Even through a barrier, JAX 0.10 folds a scalar into the kernel, or an array of evenly
            # spaced numbers. The -1 keeps this from being one.
            hidden = jax.lax.optimization_barrier(np.array([row, column, -1], np.int32))
            corner = hidden[0], hidden[1]
            piece = jax.lax.dynamic_slice(matrix, corner, window, allow_negative_indices=False)
            ranks[-1].append(piece.reshape(examples, dim))
            column += window[1]
        if output.ndim == 2:
            row, column = row + rank[0][0], 0
    return ranks


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1)
def _many_slices(output: jax.Array, shapes: _Shapes) -> _Pieces:
    """Returns the pieces of an output, in the way that compiles fastest when there are many."""
    return jax.lax.platform_dependent(
        output,
        cpu=functools.partial(_dynamic_slices, shapes=shapes),
        default=functools.partial(_static_slices, shapes=shapes),
    )


@_many_slices.defjvp
def _many_slices_jvp(
    shapes: _Shapes, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[_Pieces, _Pieces]:
    """Splits the tangent statically, so that the gradient is still one concatenation."""
    return _many_slices(primals[0], shapes), _static_slices(tangents[0], shapes)
