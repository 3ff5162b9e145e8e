"""Lookups with `output_dtype=uint8`, in FBGEMM's two layouts."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.formats import packing
from jtbe._src.formats.bits import from_bytes
from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs import csr
from jtbe._src.inputs.coo import CooIds
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams, primitives
from jtbe._src.layout.structure import Layout
from jtbe._src.ops import dispatch
from jtbe._src.sharded import sharded_kernels
from jtbe._src.tables.pytree import Tables

_ROW = Format("packed_int8")


def _pooled(layout: Layout, id_batch: IdBatch, sums: jax.Array) -> jax.Array:
    blocks = id_batch.output_blocks(id_batch.dims(layout)) if id_batch.offsets is not None else None
    if blocks is None:
        runs = [(sums.shape[-1], 1)]
    else:
        by_dim = itertools.groupby(blocks, key=lambda block: block.dim)
        runs = [(dim, sum(block.width for block in same) // dim) for dim, same in by_dim]
    pieces = jax.lax.split(sums, [dim * count for dim, count in runs], axis=sums.ndim - 1)
    lead, encoded = sums.shape[:-1], []
    for (dim, count), piece in zip(runs, pieces, strict=True):
        rows = packing.int8_rows(piece.reshape(*lead, count, dim), pooled=True)
        encoded.append(rows.reshape(*lead, count * rows.shape[-1]))
    return jnp.concatenate(encoded, axis=-1)


def _copied_stacks(layout: Layout, id_batch: IdBatch) -> tuple[list[str], bool]:
    """Those whose stored rows are the part's output, and whether that is all of it."""
    keys = sorted({layout.table_of(feature).stack for feature in id_batch.features})
    copies = not id_batch.pooled and id_batch.weights is None
    copied = [key for key in keys if copies and layout.stacks[key].format == _ROW]
    return copied, copied == keys


def _with_copies(
    tables: Tables, id_batch: IdBatch, keys: list[str], rows: Any, bounds_errors: Any
) -> jax.Array:
    width = _ROW.packed_bytes(id_batch.dims(tables.layout)[0])
    if tables.layout.mesh_config is not None:
        reads, codes = sharded_kernels.codes(
            tables.layout, {key: tables.stacks[key] for key in keys}, id_batch
        )
        return jnp.where(reads, codes[..., :width], np.uint8(0) if rows is None else rows)
    coo = CooIds(tables.layout, id_batch)
    rows = jnp.zeros((), jnp.uint8) if rows is None else rows.reshape(-1, width)
    for key in keys:
        arrays = tables.stacks[key]
        reads, index = coo.stored_rows(tables.layout.stacks[key], arrays)
        # Always true, but it keeps the check of the ids in the program.
        reads &= bounds_errors.min() >= 0
        rows = jnp.where(reads[:, None], arrays["weight"].at[index, :width].get(mode="clip"), rows)
    return rows.reshape(*coo.output_shape[:-1], width)


@jax.jit
def read(tables: Tables, id_batches: Sequence[IdBatch]) -> list[jax.Array]:
    layout = tables.layout
    copied = [_copied_stacks(layout, id_batch) for id_batch in id_batches]
    computed = [
        id_batch for id_batch, (_, whole) in zip(id_batches, copied, strict=True) if not whole
    ]
    checked = [id_batch for id_batch, (_, whole) in zip(id_batches, copied, strict=True) if whole]
    floats = iter(jax.lax.stop_gradient(dispatch.read(tables, computed)[1]) if computed else ())
    bounds_errors = np.zeros(1, np.int32)
    if checked and layout.mesh_config is None:
        operands: Any = (
            {},
            hyperparams.fixed(layout),
            checked,
            [None] * len(checked),
            np.zeros(1, np.float32),
        )
        bounds_errors, _ = primitives.update(layout, *operands)

    outputs: list[Any] = []
    for id_batch, (keys, whole) in zip(id_batches, copied, strict=True):
        if id_batch.pooled:
            outputs.append(_pooled(layout, id_batch, next(floats)))
            continue
        rows = None
        if not whole:
            values = jnp.clip(next(floats), -packing.FLOAT16_MAX, packing.FLOAT16_MAX)
            rows = packing.int8_rows(values, pooled=False)
        outputs.append(_with_copies(tables, id_batch, keys, rows, bounds_errors) if keys else rows)
    return outputs


def decode(output: Any, dims: Sequence[int]) -> jax.Array:
    width = output.shape[-1]
    if len(dims) == 1 and width == _ROW.packed_bytes(dims[0]):
        return _ROW.decode({"weight": output}, dims[0])
    widths = [dim + csr.POOLED_INT8_BYTES for dim in dims]
    if width != sum(widths):
        raise ValueError(
            f"an int8 output of dims {list(dims)} is {sum(widths):,} bytes wide if pooled"
            + f" and {_ROW.packed_bytes(dims[0]):,} if not" * (len(dims) == 1)
            + f", but this is {width:,}. Split a flat output with jtbe.split_batch first."
        )
    values = []
    for dim, rows in zip(dims, jax.lax.split(output, widths, output.ndim - 1), strict=True):
        affine = from_bytes(rows[..., dim:], jnp.float32)
        values.append(rows[..., :dim].astype(jnp.float32) * affine[..., :1] + affine[..., 1:])
    return jnp.concatenate(values, axis=-1)
