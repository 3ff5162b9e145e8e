"""Takes a pooled Batch's output apart."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.checks import INT32_MAX
from jtbe._src.inputs import csr
from jtbe._src.inputs.batch import Batch
from jtbe._src.layout.structure import layout_of
from jtbe._src.mesh import spmd

# The [examples, dim] of each piece of an output, by rank and then by feature.
_Shapes = tuple[tuple[tuple[int, int], ...], ...]

# Plain slices suit XLA's simplifier best, so they stay unless sharing saves this many kernels.
_MIN_KERNELS_SAVED = 64


def split_batch(tables: Any, batch: Batch, output: Any) -> list[dict[str, Any]]:
    """Splits the pooled output of a `Batch` by rank and feature.

    Args:
      tables: the `Tables` or the module that looked it up.
      output: that lookup's, or anything in its layout, such as a cotangent.

    Returns:
      For each rank, a dict of `[batch size, dim]` by feature. A batch without `batch_sizes` has one
      rank. With a shard axis, each shard's ranks come in turn.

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
    if not id_batch.pooled:
        raise ValueError(f"feature {id_batch.features[0]!r} is unpooled. Use Batch.to_padded.")
    if len(set(id_batch.features)) < len(id_batch.features):
        raise ValueError(f"the Batch names a feature twice: {list(id_batch.features)}. Rename one.")
    if jnp.shape(output) != id_batch.public_shape(layout):
        raise ValueError(
            f"this Batch's output has shape {id_batch.public_shape(layout)}, not {jnp.shape(output)}."
        )

    if not spmd.is_manual(layout.mesh_config):
        output = spmd.typed(layout.mesh_config, jax.P(), output)
    blocks = id_batch.output_blocks(id_batch.widths(layout))
    features, shards = len(id_batch.features), math.prod(id_batch.ids.shape[:-1])
    by_rank = [blocks[first : first + features] for first in range(0, len(blocks), features)]
    shapes = tuple(tuple((block.bags, block.dim) for block in rank) for rank in by_rank) * shards
    ranks = _split(jnp.asarray(output), shapes)
    return [dict(zip(id_batch.features, pieces, strict=True)) for pieces in ranks]


def _split(output: jax.Array, shapes: _Shapes) -> list[list[jax.Array]]:
    """Returns the pieces of a flat output, or of one of shape `[ranks * examples, ΣD]`."""
    pieces = [shape for rank in shapes for shape in rank]
    if len(pieces) - len(set(pieces)) < _MIN_KERNELS_SAVED:
        return _static_slices(output, shapes)
    if jax.export.is_symbolic_dim(output.size) or output.size > INT32_MAX:
        return _static_slices(output, shapes)
    return _many_slices(output, shapes)


def _static_slices(output: jax.Array, shapes: _Shapes) -> list[list[jax.Array]]:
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


def _dynamic_slices(output: jax.Array, shapes: _Shapes) -> list[list[jax.Array]]:
    """Returns the same pieces as `_static_slices`, with their positions hidden from XLA.

    XLA's CPU compiler builds a kernel for each slice, and shares only those that are identical.
    With its position as an operand, a slice needs no kernel but the one for its shape.
    """
    matrix = jnp.atleast_2d(output)
    ranks: list[list[jax.Array]] = []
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
def _many_slices(output: jax.Array, shapes: _Shapes) -> list[list[jax.Array]]:
    return jax.lax.platform_dependent(
        output,
        cpu=functools.partial(_dynamic_slices, shapes=shapes),
        default=functools.partial(_static_slices, shapes=shapes),
    )


@_many_slices.defjvp
def _many_slices_jvp(shapes: _Shapes, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    return _many_slices(primals[0], shapes), _static_slices(tangents[0], shapes)
