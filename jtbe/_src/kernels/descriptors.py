"""The arrays that tell a kernel what to do. ffi/common/descriptors.h holds the C++ side."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.formats import row_formats
from jtbe._src.inputs import output_layout
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.layout.specs import POOLINGS
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.optimizers.record import RULES

_SEGMENT = np.dtype(
    [
        *((name, "i4") for name in ("part", "table", "label", "pooling", "shard")),
        *((name, "i4") for name in ("first_bag", "bags", "bag_length", "stride")),
        ("base", "<i8"),
    ]
)


def _placements(layout: Layout, id_batch: IdBatch) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The index of each segment's feature, and its fields from `shard` on."""
    shape = id_batch.output_shape(layout)
    width = shape[-1]
    if id_batch.offsets is None:
        bag_length = id_batch.ids.shape[-1] if id_batch.pooled else 1
        yield 0, (0, 0, math.prod(shape[:-1]), bag_length, width, 0)
        return
    if id_batch.pooled:
        # In the order of the ids, so that a row's gradient adds up as it would at one batch size.
        blocks = output_layout.in_order_of_ids(id_batch.output_blocks(id_batch.dims(layout)))
        places = [(b.feature, b.first_bag, b.bags, b.stride, b.start) for b in blocks]
    else:
        spans = enumerate(itertools.pairwise(id_batch.edges))
        places = [(feature, first, end - first, width, 0) for feature, (first, end) in spans]
    size = math.prod(shape[id_batch.ids.ndim - 1 :])
    # One segment must stay: it checks the only offset, and zeroes an unpooled output.
    places = [place for place in places if place[2] > 0] or places[:1]
    for shard in range(math.prod(id_batch.ids.shape[:-1])):
        for i, first_bag, bags, stride, start in places:
            yield i, (shard, first_bag, bags, 0, stride, shard * size + start)


def segments(layout: Layout, id_batches: Sequence[IdBatch]) -> tuple[Any, str]:
    """The segments, and the labels by which reports name them."""
    labels: dict[str, int] = {}
    rows, chosen = [], []
    for index, id_batch in enumerate(id_batches):
        placements = list(_placements(layout, id_batch))
        for i, placement in placements:
            feature = id_batch.features[i]
            pooling = POOLINGS.index(layout.features[feature].pooling if id_batch.pooled else None)
            label = labels.setdefault(feature, len(labels))
            rows.append((index, layout.table_of(feature).index, label, pooling, *placement))
        if id_batch.tables is not None:
            chosen.append(id_batch.table_indices[np.array([i for i, _ in placements], np.int32)])
    # repr escapes the tabs and newlines of users' names.
    text = "".join(f"feature {name!r}\t{layout.table_of(name)}\n" for name in labels)
    array = np.array(rows, _SEGMENT).view(np.int32).reshape(-1, _SEGMENT.itemsize // 4)
    return jnp.asarray(array).at[:, 1].set(jnp.concatenate(chosen)) if chosen else array, text


def stacks_read(layout: Layout, id_batches: Iterable[IdBatch]) -> list[str]:
    return sorted(
        {layout.table_of(feature).stack for id_batch in id_batches for feature in id_batch.features}
    )


def tables(layout: Layout, stacks: Collection[str]) -> np.ndarray:
    """Where each table lies, in a call that holds these stacks."""
    index = {key: i for i, key in enumerate(stacks)}
    rows = [(index.get(t.stack, -1), t.first_row, t.rows) for t in layout.tables.values()]
    return np.array(rows, np.int32)


def stack_spec(stack: Stack) -> list[int]:
    """A row of StackSpec in ffi/common/call.h."""
    return [
        stack.rows,
        stack.dim,
        row_formats.NAMES.index(stack.format.name),
        list(RULES).index(stack.kind),
        stack.has_bfloat16_slots,
        0 if stack.kept_rows is None else stack.id_count,
        stack.format.exponent_bits,
        stack.format.exponent_bias,
        stack.sets,
    ]


def fills(first_rows: jax.Array, seeds: jax.Array, bound: float) -> jax.Array:
    """Returns the rows of Fill in ffi/common/random.h, as uint32."""
    first_rows = jax.lax.bitcast_convert_type(first_rows, jnp.uint32)
    bounds = jnp.full_like(first_rows, np.float32(bound).view(np.uint32))
    return jnp.column_stack([first_rows, bounds, seeds])
