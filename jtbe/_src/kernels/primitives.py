"""One JAX primitive for each operation on one device's arrays.

Each function's body gives only the shapes of the results. A `Backend` computes them. `hyper` is
from `hyperparams`, and `policies` from its own module. Each has one row per table of the layout.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtbe._src.base import abi
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.formats.column_shards import RowTotals
from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import MAX_IDS, IdBatch
from jtbe._src.kernels import routes
from jtbe._src.kernels.backend import RowGradients
from jtbe._src.kernels.blocks import Block, Swaps
from jtbe._src.kernels.kernel_primitive import UnderVmap, kernel, result
from jtbe._src.kernels.routes import Routed, RoutePlan
from jtbe._src.layout.structure import Layout


def _check_size(id_batches: Sequence[IdBatch]) -> None:
    ids = sum(id_batch.ids.size for id_batch in id_batches)
    bags = sum(id_batch.offsets.size for id_batch in id_batches if id_batch.offsets is not None)
    # Sizes are symbolic in some exports.
    if isinstance(ids + bags, int) and max(ids, bags) > MAX_IDS:
        raise ValueError(
            f"one call takes at most {MAX_IDS:,} ids and as many bags, not {max(ids, bags):,}. "
            "Use a smaller batch."
        )


def _bounds_errors(layout: Layout) -> jax.Array:
    return result([len(layout.tables), len(bounds_check.KINDS)], jnp.int32)


@kernel(UnderVmap.ADDS_SHARD_AXIS)
def lookup(
    layout: Layout, stacks: Stacks, hyper: Array, id_batches: Sequence[IdBatch]
) -> tuple[Token, tuple[jax.Array, ...]]:
    """Returns a token for the update to wait on, and each id batch's output."""
    _check_size(id_batches)
    shapes = [id_batch.output_shape(layout) for id_batch in id_batches]
    return result([1]), tuple(result(shape, layout.lookup_dtype) for shape in shapes)


@kernel(UnderVmap.ADDS_SHARD_AXIS)
def weight_grad(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
) -> tuple[Token, tuple[jax.Array, ...]]:
    """Returns a token, and the gradient of each id batch's per-id weights, in its ids' shape."""
    return result([1]), tuple(result(id_batch.ids.shape) for id_batch in id_batches)


@kernel(UnderVmap.RAISES)
def update(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
) -> tuple[jax.Array, Stacks]:
    """Takes an optimizer step in place, after `token`. An id batch with no cotangent is checked.

    Returns:
      What `check_bounds` does, and the new stacks.
    """
    _check_size(id_batches)
    return _bounds_errors(layout), stacks


@kernel(UnderVmap.RAISES)
def column_update(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
    known: RowTotals,
    *,
    sums: int,
    measures_range: bool,
) -> tuple[RowTotals, Stacks]:
    """Makes one pass of a step on a column shard of one stack, as ffi/common/column_shard.h says.

    There is an entry for each position of the id batches. Only a pass that measures nothing writes.

    Args:
      known: the totals of the earlier passes.
      sums: how many more of the rule's sums to measure.
      measures_range: whether to measure the range of the new weights.

    Returns:
      This device's part of what was measured, and the stacks.
    """
    _check_size(id_batches)
    entries = known.sums.shape[1]
    range_fields = abi.RANGE_FIELDS if measures_range else 0
    return RowTotals(result([sums, entries]), result([range_fields, entries])), stacks


@kernel()
def check_bounds(layout: Layout, id_batches: Sequence[IdBatch]) -> jax.Array:
    """Reports bad ids and offsets as the layout says. Returns their counts, `[tables, kinds]`."""
    _check_size(id_batches)
    return _bounds_errors(layout)


@kernel()
def scatter_add(
    layout: Layout, stacks: Stacks, id_batches: Sequence[IdBatch], cotangents: Cotangents
) -> Stacks:
    """Adds a lookup's gradient to stacks with dense gradients, in place and in a fixed order."""
    _check_size(id_batches)
    return stacks


@kernel()
def norm(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
) -> jax.Array:
    """Returns the squared norm of the gradient of these stacks, which need hold no arrays."""
    _check_size(id_batches)
    return result([])


@kernel()
def row_squares(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
) -> jax.Array:
    """Returns the terms of one stack's `norm`, each row's at its entry in `column_update`."""
    _check_size(id_batches)
    return result([sum(id_batch.ids.size for id_batch in id_batches)])


@kernel()
def row_gradients(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    is_listed: Array,
    *,
    room: int,
) -> RowGradients:
    """Sums the gradient of each distinct row of some tables of one stack, which need no arrays.

    Args:
      is_listed: bool `[tables]`, whether each table of the layout is one of those.
      room: the length of the list. If they have more rows, only the result's `size` is of use.
    """
    _check_size(id_batches)
    (key,) = stacks
    by_row, sums = result([room], jnp.int32), result([room, layout.stacks[key].dim])
    return RowGradients(result([1], jnp.int32), by_row, by_row, sums)


@kernel()
def route(
    layout: Layout, remap: Arrays, id_batches: Sequence[IdBatch], token: Token, *, plan: RoutePlan
) -> Routed:
    """Queues up some ids of one stack, after `token`. `remap` has the stack's, if it is pruned."""
    _check_size(id_batches)
    return routes.result_shapes(layout, id_batches, plan)


@kernel()
def deduplicate(
    layout: Layout,
    words: Sequence[jax.Array],
    counts: jax.Array | None,
    *,
    largest: tuple[int, ...],
    room: int,
) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """Sorts some keys, and merges those that are equal.

    Args:
      words: up to three int32 `[n]`, read as unsigned. The first is each key's most significant.
      counts: int32 `[n]`, how many ids each key stands for. None means 1.
      largest: the largest value of each word, below 2**31 for the first. A key with any larger word
        stands for no key.
      room: how many distinct keys there can be.

    Returns:
      Each key's place among the distinct ones or -1, `[n]`. The sum of each distinct key's counts,
      `[room]`. And the words of the distinct keys, each `[room]` and filled up with `largest + 1`.
    """
    entries, totals = result(words[0].shape, jnp.int32), result([room], jnp.int32)
    return entries, totals, [totals for _ in words]


@kernel()
def copy_blocks(
    layout: Layout,
    sources: Sequence[Array],
    limits: Array,
    swaps: Swaps,
    token: Token,
    *,
    blocks: tuple[Block, ...],
    targets: tuple[jax.ShapeDtypeStruct, ...],
) -> list[jax.Array]:
    """Returns float arrays like `targets`, which these blocks must tile. See `blocks.py`.

    It waits for `token`, so that XLA can give the targets the memory of earlier messages.
    """
    return [result(target.shape, target.dtype) for target in targets]


@kernel()
def admit(
    layout: Layout,
    state: Arrays,
    rows: jax.Array,
    counts: jax.Array,
    first_rows: jax.Array,
    clock: jax.Array,
    ahead: jax.Array,
    *,
    stack_rows: int,
) -> tuple[jax.Array, jax.Array, jax.Array, dict[str, jax.Array]]:
    """Chooses the lines of a cache that some rows take, as ffi/common/admission.h describes.

    Args:
      state: the cache's tags and stamps, and under LFU the uses of rows and of lines.
      rows: `[n]`, distinct and rising. One outside the stack stands for none.
      counts: `[n]`, how many ids name each.
      first_rows: `[tables]`, rising.
      clock, ahead: the count of prefetches, and `ahead` as in `jtbe.prefetch`.

    Returns:
      The line that each row takes and the row that it evicts, each `[n]` with -1 for none. Each
      table's `abi.CACHE_COUNTER`s, `[tables, 5]`. And the state, changed in place.
    """
    by_row = result(rows.shape, jnp.int32)
    counters = result([first_rows.shape[0], len(abi.CACHE_COUNTER.names)], jnp.int32)
    return by_row, by_row, counters, dict(state)


@kernel(UnderVmap.ADDS_SHARD_AXIS)
def find(
    layout: Layout, stacks: Stacks, policies: Array, id_batches: Sequence[IdBatch]
) -> tuple[Token, Sequence[jax.Array]]:
    """Returns a token, and the int32 rows of some id batches' raw ids. It reports no bad input.

    An id of a dynamic table gets `abi.ABSENT` if that does not hold it, and `abi.ELSEWHERE` less
    the table's index if its stack is not given. Padding and unused positions get -1.
    """
    _check_size(id_batches)
    return result([1]), tuple(result(id_batch.ids.shape, jnp.int32) for id_batch in id_batches)


@kernel(UnderVmap.RAISES)
def claim(
    layout: Layout,
    stacks: Stacks,
    policies: Array,
    id_batches: Sequence[IdBatch],
    rows: Sequence[jax.Array],
    counts: Sequence[jax.Array | None],
    token: Token,
    *,
    whole_dim: int | None,
) -> tuple[jax.Array, Sequence[jax.Array], Stacks]:
    """Records the use of held ids and admits the others, in place and after `token`.

    Args:
      rows: what `find` gives for these id batches and stacks.
      counts: how many ids each of an id batch's stands for. None means 1.
      whole_dim: the dim of all the column shards together. None is each stack's own.

    Returns:
      The `policies.COUNTERS` of each table, `[tables, 5]`. The rows, with those of the ids that
      were admitted. And the stacks, in which those have their initial values and fresh slots.
    """
    counters = result([len(layout.tables), len(abi.INDEX_COUNTER.names)], jnp.int32)
    return counters, tuple(rows), stacks


@kernel(UnderVmap.ADDS_SHARD_AXIS)
def add_initial(
    layout: Layout,
    stacks: Stacks,
    policies: Array,
    id_batches: Sequence[IdBatch],
    rows: Sequence[jax.Array],
    outputs: Sequence[jax.Array],
) -> tuple[Token, Sequence[jax.Array]]:
    """Adds the initial values of absent ids to float32 outputs, in place. Stacks need no arrays."""
    return result([1]), tuple(outputs)


@kernel(UnderVmap.ADDS_SHARD_AXIS)
def initial_grad(
    layout: Layout,
    stacks: Stacks,
    policies: Array,
    id_batches: Sequence[IdBatch],
    rows: Sequence[jax.Array],
    grads: Sequence[jax.Array],
    cotangents: Sequence[Array],
) -> tuple[Token, Sequence[jax.Array]]:
    """Sets the gradients of absent ids' weights in place, given float32 cotangents."""
    return result([1]), tuple(grads)


@kernel()
def count(
    layout: Layout,
    step: jax.Array,
    counters: Sequence[jax.Array],
    bounds_errors: jax.Array,
    taken: Array,
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """Returns the counters after an update, as `exact_counter.after_update` does."""
    return step, counters


@kernel()
def assign(
    layout: Layout, arrays: Arrays, rows: jax.Array, values: jax.Array, *, row_format: Format
) -> dict[str, jax.Array]:
    """Encodes float32 values `[n, dim]` into distinct rows `[n]` of a format's arrays, in place.

    It rounds to nearest, and skips any row past the end.
    """
    return dict(arrays)


@kernel()
def put(
    layout: Layout, arrays: Arrays, rows: jax.Array, new: Arrays, token: Token
) -> dict[str, jax.Array]:
    """Sets distinct rows `[n]` of some arrays in place, after `token`, but none past the end."""
    return dict(arrays)


@kernel()
def move(
    layout: Layout, arrays: Arrays, rows: jax.Array, sources: Arrays, source_rows: jax.Array
) -> dict[str, jax.Array]:
    """Copies `sources[source_rows]` to distinct `arrays[rows]` in place, where both rows exist.

    Either side may be in host memory. The arrays of one side all have the same number of rows.
    """
    return dict(arrays)


@kernel()
def fill(
    layout: Layout, first_rows: jax.Array, seeds: jax.Array, *, bound: float, shape: tuple[int, int]
) -> jax.Array:
    """Returns a float32 array `[rows, dim]` of several tables' values, uniform in ±`bound`.

    Args:
      first_rows: int32 `[tables]`, rising. One that is negative lies before the array's start.
      seeds: uint32 `[tables, 2]`.
    """
    return result(shape)


@kernel()
def full(layout: Layout, *, like: jax.ShapeDtypeStruct, value: float) -> jax.Array:
    """Returns an array of one value that is fit to hold a table: on a CPU, it has huge pages."""
    return result(like.shape, like.dtype)


@kernel()
def copy(layout: Layout, array: jax.Array) -> jax.Array:
    """Returns a copy of an array on the device, in memory like that of `full`."""
    return result(array.shape, array.dtype)
