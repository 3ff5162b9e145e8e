"""Lookups with `output_dtype=uint8`, in FBGEMM's two layouts."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import ordering
from jtbe._src.base.types import Array
from jtbe._src.formats import packing
from jtbe._src.formats.bits import from_bytes
from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs import csr
from jtbe._src.inputs.coo import CooIds
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, primitives
from jtbe._src.layout.structure import Layout
from jtbe._src.ops import dispatch, resolving
from jtbe._src.sharded import sharded_kernels
from jtbe._src.tables.pytree import Tables

_ROW = Format("packed_int8")


def _encode_pooled(layout: Layout, id_batch: IdBatch, sums: jax.Array) -> jax.Array:
    """Returns a pooled output with each bag's values encoded as a row of their own."""
    # Each run is of neighbouring bags of one dim, as (dim, width).
    runs = [(sums.shape[-1], sums.shape[-1])]
    if id_batch.offsets is not None:
        blocks = id_batch.output_blocks(id_batch.dims(layout))
        by_dim = itertools.groupby(blocks, key=lambda block: block.dim)
        runs = [(dim, sum(block.width for block in alike)) for dim, alike in by_dim]
    pieces = jax.lax.split(sums, [width for _, width in runs], axis=sums.ndim - 1)
    leading, encoded = sums.shape[:-1], []
    for (dim, width), piece in zip(runs, pieces, strict=True):
        bags = width // dim
        rows = packing.int8_rows(piece.reshape(*leading, bags, dim), pooled=True)
        encoded.append(rows.reshape(*leading, bags * rows.shape[-1]))
    return jnp.concatenate(encoded, axis=-1)


def _copied_stacks(layout: Layout, id_batch: IdBatch) -> list[str]:
    """Returns the keys of the stacks whose stored rows are an id batch's output as they are."""
    if id_batch.pooled or id_batch.weights is not None:
        return []
    keys = descriptors.stacks_read(layout, [id_batch])
    return [key for key in keys if layout.stacks[key].format == _ROW]


def _is_all_copied(layout: Layout, id_batch: IdBatch) -> bool:
    return _copied_stacks(layout, id_batch) == descriptors.stacks_read(layout, [id_batch])


def _with_copied_rows(
    tables: Tables, id_batch: IdBatch, rows: jax.Array | None, checked: Array
) -> jax.Array:
    """Returns an unpooled output, with the stored rows of `_copied_stacks` in their places.

    Args:
      rows: the output of the other stacks, if the id batch reads any.
      checked: a token for the check of its ids, which XLA would drop if nothing waited for it.
    """
    layout, keys = tables.layout, _copied_stacks(tables.layout, id_batch)
    width = _ROW.packed_bytes(id_batch.dims(layout)[0])
    output = jnp.zeros((*id_batch.ids.shape, width), jnp.uint8) if rows is None else rows
    if layout.mesh_config is not None:
        stacks = {key: tables.stacks[key] for key in keys}
        reads, stored = sharded_kernels.packed_rows(layout, stacks, id_batch)
        return jnp.where(reads, stored[..., :width], np.uint8(0) if rows is None else rows)
    coo, flat = CooIds(layout, id_batch), output.reshape(-1, width)
    for key in keys:
        reads, stored_rows = coo.stored_rows(layout.stacks[key], tables.stacks[key])
        stored = tables.stacks[key]["weight"].at[stored_rows, :width].get(mode="clip")
        flat = jnp.where(ordering.after(checked, reads)[:, None], stored, flat)
    return flat.reshape(output.shape)


@jax.jit
def read(tables: Tables, id_batches: Sequence[IdBatch]) -> list[jax.Array]:
    """Returns each id batch's uint8 output. Rows that are stored in its format are only copied."""
    layout = tables.layout
    looked_up = [id_batch for id_batch in id_batches if not _is_all_copied(layout, id_batch)]
    id_batches = resolving.find(tables, id_batches)
    only_copied = [id_batch for id_batch in id_batches if _is_all_copied(layout, id_batch)]
    floats: Iterator[jax.Array] = iter(())
    if looked_up:
        _, float_outputs = dispatch.read(tables, looked_up)
        floats = iter(jax.lax.stop_gradient(float_outputs))
    checked = ordering.no_token()
    if only_copied and layout.mesh_config is None:
        checked = primitives.check_bounds(layout, only_copied)

    outputs = []
    for id_batch in id_batches:
        if _is_all_copied(layout, id_batch):
            outputs.append(_with_copied_rows(tables, id_batch, None, checked))
        elif id_batch.pooled:
            outputs.append(_encode_pooled(layout, id_batch, next(floats)))
        else:
            values = jnp.clip(next(floats), -packing.FLOAT16_MAX, packing.FLOAT16_MAX)
            rows = packing.int8_rows(values, pooled=False)
            if _copied_stacks(layout, id_batch):
                rows = _with_copied_rows(tables, id_batch, rows, checked)
            outputs.append(rows)
    return outputs


def decode(output: jax.Array, dims: Sequence[int]) -> jax.Array:
    """Returns the float32 values `[..., ΣD]` of a uint8 output whose features have these dims."""
    width, unpooled_width = output.shape[-1], _ROW.packed_bytes(dims[0])
    if len(dims) == 1 and width == unpooled_width:
        return _ROW.decode({"weight": output}, dims[0])
    widths = [dim + csr.POOLED_INT8_BYTES for dim in dims]
    if width != sum(widths):
        if_unpooled = f" and {unpooled_width:,} if not" if len(dims) == 1 else ""
        raise ValueError(
            f"an int8 output of dims {list(dims)} is {sum(widths):,} bytes wide if pooled"
            f"{if_unpooled}, but this is {width:,}. Split a flat output with jtbe.split_batch "
            "first."
        )
    values = []
    for dim, rows in zip(dims, jax.lax.split(output, widths, output.ndim - 1), strict=True):
        scale_bias = from_bytes(rows[..., dim:], jnp.float32)
        codes = rows[..., :dim].astype(jnp.float32)
        values.append(codes * scale_bias[..., :1] + scale_bias[..., 1:])
    return jnp.concatenate(values, axis=-1)
