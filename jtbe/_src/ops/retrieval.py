"""`top_k`: the rows of a table that score highest against some queries.

Selecting from every score would cost more than computing them. So each device makes two passes:

1. It scores its rows block by block, and keeps only the best score of each run of consecutive rows.
   The `k` best rows must lie in the `k` best runs.
2. It scores the rows of those runs again, for each query by itself, and selects from them.

It excludes ids last, from a result that is longer by as many. The devices then merge their results.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jtbe._src.base import checks, transfers
from jtbe._src.base.arrays import ceil_div, take
from jtbe._src.base.types import Array, Arrays, Axes
from jtbe._src.inputs import raw
from jtbe._src.inputs.jagged import Jagged
from jtbe._src.inputs.raw import RawIds
from jtbe._src.layout.stack_arrays import ID_HIGH, ID_LOW, Role
from jtbe._src.layout.structure import Layout, Stack, Table
from jtbe._src.mesh import collectives, spmd
from jtbe._src.storage import table_index, table_scan, value_checks
from jtbe._src.storage.local_rows import TableSpan
from jtbe._src.storage.table_scan import TableScan
from jtbe._src.tables import id_checks
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables

# The most floats in a block of rows, or of their scores. Both then stay in a CPU's cache.
_BLOCK_ELEMENTS = 1 << 19
# The queries that share one pass over the table, unless `k` is large.
_QUERIES_PER_PASS = 256
# Up to so many queries each read the rows by themselves, which beats decoding them for a product.
_FEW_QUERIES = 3
# The fewest runs that are gathered before they are merged with the best so far.
_RUNS_PER_MERGE = 2048
# The cost of selecting from one more run, in elements of rows that are scored again.
_RUN_COST = 8
_LONGEST_RUN = 128

_T = TypeVar("_T")
_Ids = jax.Array | RawIds


class _Best(NamedTuple):
    """Some scores `[queries, n]`, and the id or run of each. That is -1 if there is none."""

    scores: jax.Array
    ids: jax.Array


def _select(best: _Best, k: int) -> _Best:
    """Returns each query's `k` best, best first. A NaN is +inf, and a tie goes to the earlier."""
    # `top_k` would tell zeros apart by their signs, and NaNs too.
    keys = jnp.where(best.scores == 0, 0, jnp.where(jnp.isnan(best.scores), jnp.inf, best.scores))
    keys = jnp.where(best.ids < 0, -jnp.inf, jnp.maximum(keys, jnp.finfo(jnp.float32).min))
    _, places = jax.lax.top_k(keys, k)
    return _Best(*(jnp.take_along_axis(array, places, axis=1) for array in best))


def _nothing(queries: int, count: int) -> _Best:
    shape = queries, count
    return _Best(jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32))


def _joined(first: _Best, second: _Best) -> _Best:
    return _Best(*(jnp.concatenate(pair, axis=1) for pair in zip(first, second, strict=True)))


def _in_batches(function: Callable[[jax.Array], _T], count: int, most: int) -> _T:
    """Calls `function(indices)` on batches of at most so many. Joins the `count` results."""
    batches = ceil_div(count, most)
    size = ceil_div(count, batches)
    indices = jnp.minimum(jnp.arange(batches * size, dtype=jnp.int32), count - 1)
    results = jax.lax.map(function, indices.reshape(batches, size))
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], results)


class _Search:
    """Finds the `k` best of one device's rows. Column shards add up their parts of each score."""

    def __init__(self, layout: Layout, stack: Stack, scan: TableScan, k: int) -> None:
        self._mesh_config, self._column_axes = layout.mesh_config, stack.placement.column_axes
        self._scan, self._dim = scan, stack.local.dim
        # Longer runs leave less to select from in the first pass, and more to score in the second.
        balance = math.sqrt(_RUN_COST * scan.size / (k * self._dim))
        self._run = min(1 << round(math.log2(max(balance, 1))), _LONGEST_RUN)
        self._runs = ceil_div(scan.size, self._run)
        self._k, self._kept_runs = min(k, scan.size), min(k, self._runs)
        # A merge sorts what it keeps, so many times as much must come between two merges.
        self._runs_per_merge = max(_RUNS_PER_MERGE, 16 * self._kept_runs)

    def _total(self, part: jax.Array) -> jax.Array:
        return collectives.reduce(jax.lax.psum, part, self._column_axes)

    def _are_few(self, queries: jax.Array) -> bool:
        return len(queries) <= _FEW_QUERIES and not self._scan.rounds

    def _all_scores(self, rows: jax.Array, queries: jax.Array) -> jax.Array:
        """Returns the score of each of some rows `[n]` for each query, `[queries, n]`."""
        if self._are_few(queries):
            each = jnp.broadcast_to(rows, (len(queries), len(rows)))
            return self._total(self._scan.products(each, queries))
        precision = jax.lax.Precision.HIGHEST
        return self._total(jnp.matmul(queries, self._scan.values(rows).T, precision=precision))

    def _best_runs(self, queries: jax.Array) -> jax.Array:
        """Returns the runs with the highest scores, `[queries, kept runs]`, or -1 for none."""
        count, run = len(queries), self._run
        # Each row of a block takes an id and a score for each of few queries, or else its values.
        width = 2 * count if self._are_few(queries) else max(count, self._dim)
        per_block = min(max(_BLOCK_ELEMENTS // (width * run), 1), self._runs)
        blocks = ceil_div(self._runs, per_block)
        merges = ceil_div(blocks, ceil_div(self._runs_per_merge, per_block))
        per_merge = ceil_div(blocks, merges)

        def score_block(block: jax.Array) -> tuple[jax.Array, jax.Array]:
            runs = block * per_block + jnp.arange(per_block, dtype=jnp.int32)
            located = self._scan.locate(
                runs[0] * run + jnp.arange(per_block * run, dtype=jnp.int32)
            )
            scores = self._all_scores(located.rows, queries)
            scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)  # A maximum may drop a NaN.
            is_row = (located.ids >= 0).reshape(per_block, run)
            scores = jnp.where(is_row[None], scores.reshape(count, per_block, run), -jnp.inf)
            return scores.max(axis=2), jnp.where(is_row.any(axis=1), runs, -1)

        def merge(best: _Best, its_blocks: jax.Array) -> tuple[_Best, None]:
            scores, runs = jax.lax.map(score_block, its_blocks)
            scores = scores.swapaxes(0, 1).reshape(count, -1)
            new = _Best(scores, jnp.broadcast_to(runs.ravel(), scores.shape))
            return _select(_joined(best, new), self._kept_runs), None

        all_blocks = jnp.arange(merges * per_merge, dtype=jnp.int32).reshape(merges, per_merge)
        start = spmd.varying_everywhere(self._mesh_config, _nothing(count, self._kept_runs))
        best, _ = jax.lax.scan(merge, start, all_blocks)
        return best.ids

    def _best_in_runs(self, queries: jax.Array, runs: jax.Array) -> _Best:
        """Returns the best rows of each query's runs."""
        count, offsets = len(queries), jnp.arange(self._run, dtype=jnp.int32)
        # The runs rise, so that a tie goes to the lower id.
        starts = jnp.sort(runs, axis=1) * self._run
        positions = (starts[..., None] + offsets[None, None]).reshape(count, -1)

        def score(columns: jax.Array) -> _Best:
            located = self._scan.locate(positions[:, columns].ravel())
            ids, rows = (array.reshape(count, -1) for array in located)
            return _Best(self._total(self._scan.products(rows, queries)).T, ids.T)

        most = max(_BLOCK_ELEMENTS // (count * self._dim), 1)
        scores, ids = _in_batches(score, positions.shape[1], most)
        return _select(_Best(scores.T, ids.T), self._k)

    def __call__(self, queries: jax.Array) -> _Best:
        """Returns the best rows for this device's columns of some queries `[n, local dim]`."""

        def search(indices: jax.Array) -> _Best:
            some = queries[indices]
            runs = self._best_runs(some)
            most = max(_BLOCK_ELEMENTS // (self._kept_runs * self._run * self._dim), 1)
            return _in_batches(lambda i: self._best_in_runs(some[i], runs[i]), len(some), most)

        most = max(_QUERIES_PER_PASS * _RUNS_PER_MERGE // self._runs_per_merge, 1)
        return _in_batches(search, len(queries), most)


def _without(best: _Best, excluded: jax.Array) -> _Best:
    """Returns the same, with -1 for each id that is among its query's `excluded`."""
    excluded = jnp.sort(excluded, axis=1)
    places = jax.vmap(jnp.searchsorted)(excluded, best.ids)
    is_excluded = jnp.take_along_axis(excluded, places, axis=1, mode="clip") == best.ids
    return best._replace(ids=jnp.where(is_excluded, -1, best.ids))


def _own_columns(stack: Stack, queries: jax.Array) -> jax.Array:
    """Returns this column shard's part of some queries, `[n, local dim]`."""
    placement, width = stack.placement, stack.local.dim
    padded = jnp.pad(queries, [(0, 0), (0, placement.column_shards * width - stack.dim)])
    return jax.lax.dynamic_slice_in_dim(padded, spmd.index(placement.column_axes) * width, width, 1)


def _best_of_shard(
    layout: Layout,
    table: Table,
    k: int,
    arrays: Arrays,
    hyper: Array,
    queries: jax.Array,
    excluded: _Ids | None,
) -> _Best:
    """Returns the `k` best of this local shard's ids, or of a dynamic table's rows."""
    stack, scan = (
        layout.stacks[table.stack],
        TableScan(layout, table, arrays, hyper, layout.lookup_dtype),
    )
    spare = 0 if excluded is None else excluded.shape[1]
    best = _Search(layout, stack, scan, k + spare)(_own_columns(stack, queries))
    if isinstance(excluded, RawIds):
        rows = table_index.find_on_device(layout, table, arrays, excluded.reshape(-1))
        excluded = rows.reshape(excluded.shape)
    if excluded is not None:
        best = _without(best, excluded)
    return _select(_joined(best, _nothing(len(queries), k)), k)


def _on_device(
    layout: Layout,
    table: Table,
    k: int,
    split_axes: Axes,
    arrays: Arrays,
    hyper: Array,
    queries: jax.Array,
    excluded: _Ids | None,
) -> tuple[jax.Array, _Ids]:
    """Returns the scores and the ids for this device's queries."""
    stack, count = layout.stacks[table.stack], len(queries)
    shard_axes = stack.placement.local_shard_axes
    # The devices that share one copy of the table all score each other's queries.
    shared_axes = tuple(axis for axis in split_axes if axis in stack.placement.axes)
    questions = jax.tree.map(lambda x: collectives.all_gather(x, shared_axes), (queries, excluded))
    best = _best_of_shard(layout, table, k, arrays, hyper, *questions)
    if shard_axes:
        scores, ids = (collectives.all_gather(array, shard_axes, axis=1) for array in best)
        ids, scores = jax.lax.sort((ids, scores), dimension=1, num_keys=1)
        best = _select(_Best(scores, ids), k)

    results: tuple[jax.Array, _Ids] = jnp.where(best.ids < 0, -jnp.inf, best.scores), best.ids
    if table.dynamic is not None:
        rows = TableSpan.of(stack, table).local_rows(stack, best.ids)
        # Only one local shard has each row, and the others give zeros.
        words = (take(arrays[name], rows) for name in (ID_HIGH, ID_LOW))
        raw_ids = RawIds(*(collectives.reduce(jax.lax.psum, word, shard_axes) for word in words))
        results = results[0], raw.padded_where(best.ids < 0, raw_ids)
    first = spmd.index(shared_axes) * count
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, first, count), results)


def _split_axes(layout: Layout, count: int) -> Axes:
    """Returns the mesh axes over which so many queries are split: none, if they do not divide."""
    mesh_config = layout.mesh_config
    if mesh_config is None:
        return ()
    divides = count % mesh_config.size(mesh_config.batch_axes) == 0
    return mesh_config.batch_axes if divides or spmd.is_manual(mesh_config) else ()


@functools.partial(jax.jit, static_argnums=(1, 2))
@jax.named_scope("jtbe.top_k")
def _top_k(
    tables: Tables, table: Table, k: int, queries: Array, excluded: _Ids | None
) -> tuple[jax.Array, _Ids]:
    """Does `top_k`, for arguments that have been checked."""
    tables, queries = jax.lax.stop_gradient((tables, queries))
    layout, leading_shape = tables.layout, queries.shape[:-1]
    stack, count = layout.stacks[table.stack], math.prod(leading_shape)
    if count == 0:
        scores, ids = (array.reshape(*leading_shape, k) for array in _nothing(0, k))
        padding = ids.astype(jnp.uint32)
        return scores, (RawIds(padding, padding) if table.dynamic else ids)

    def by_query(array: Array) -> jax.Array:
        sharding = jax.typeof(array).sharding
        # Explicit axes belong to an array's type, and only those on the first axis can stay.
        if any(sharding.spec[1:] if layout.mesh_config else sharding.spec):
            array = jax.sharding.reshard(array, jax.NamedSharding(sharding.mesh, jax.P()))
        return jnp.broadcast_to(array, (*leading_shape, array.shape[-1])).reshape(count, -1)

    names = stack.read_by_lookup() + stack.names(Role.INDEX)
    arrays = {name: tables.stacks[stack.key][name] for name in names}
    hyper, split_axes = table_scan.hyper_of(tables, table), _split_axes(layout, count)
    spec = jax.P(split_axes or None)
    results = spmd.run(
        layout.mesh_config,
        functools.partial(_on_device, layout, table, k, split_axes),
        (arrays, hyper, *jax.tree.map(by_query, (queries.astype(jnp.float32), excluded))),
        in_specs=(spmd.stack_specs(layout, {stack.key: arrays})[stack.key], jax.P(), spec, spec),
        out_specs=spec,
    )
    return jax.tree.map(lambda array: array.reshape(*leading_shape, k), results)


@transfers.explicit()
def _checked_exclusions(
    table: Table, exclude: ArrayLike | RawIds | None, leading_shape: tuple[int, ...]
) -> _Ids | None:
    """Returns the `exclude` of `top_k` as int32 or raw ids, or None if it has no ids."""
    if exclude is None:
        return None
    if isinstance(exclude, Jagged):
        raise TypeError("exclude takes no Jagged. Give an array [..., n], padded with -1.")
    ids: Array | RawIds
    if table.dynamic is not None:
        ids = id_checks.required_raw(table, exclude)
    else:
        ids = id_checks.row_numbers(table, exclude, lowest=-1)
    if ids.ndim == 0 or ids.shape[:-1] not in ((), leading_shape):
        raise ValueError(
            f"exclude has shape {ids.shape}. For these queries of table {table.name!r} it must be "
            f"{[*leading_shape, 'n']}, or ['n'] to exclude the same ids for all."
        )
    return jax.tree.map(jnp.asarray, ids) if ids.size else None


def top_k(
    tables: Tables,
    name: str,
    queries: ArrayLike,
    k: int,
    *,
    exclude: ArrayLike | RawIds | None = None,
) -> tuple[jax.Array, jax.Array | RawIds]:
    """Finds the ids of a table whose rows have the largest dot products with each query.

    The search is exact, in float32, on the values that `jtbe.lookup` gives. Each device scores its
    own rows a block at a time, so nothing is as large as the table. It works under `jit`, and gives
    no gradient. A tie goes to the lower id, or in a dynamic table the lower row. A NaN ranks as
    +inf does.

    Args:
      tables: trained or quantized tables.
      name: the name of a table.
      queries: `[..., dim]`.
      k: how many ids to return for each query.
      exclude: ids to leave out, such as those that a user has seen: `[..., n]` for each query, or
        `[n]` for all. Id -1 is padding. A dynamic table takes `RawIds`. The search then costs
        what one for `k + n` ids would.

    Returns:
      float32 scores and int32 ids, each `[..., k]` and best first. A dynamic table's are `RawIds`,
      of those that it holds. If fewer than `k` ids are left, the rest are -1 with a score of -inf.

    Raises:
      ValueError: if a shape does not fit, `k` is more than the table's rows, or an excluded id is
        outside the table. Under `jit`, such an id is skipped.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(4, 1)}, optimizer=jtbe.optim.sgd(0.1))
      >>> tables = tables.with_weight("item", [[1], [4], [2], [3]])
      >>> scores, ids = jtbe.top_k(tables, "item", jnp.ones((1, 1)), 2, exclude=[[3]])
      >>> scores.tolist(), ids.tolist()
      ([[4.0, 2.0]], [[1, 2]])
    """
    require_tables(tables)
    table, k = tables.layout.table(name), checks.count(k, "k", minimum=1)
    if k > table.rows:
        raise ValueError(f"k={k:,} is more than {table} has. Ask for at most its rows.")
    shape = (*np.shape(queries)[:-1], table.dim)
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise ValueError(
            f"top_k sizes its blocks by its queries, so their shape {shape} cannot be symbolic. "
            "Export it for a fixed batch size."
        )
    queries = value_checks.real(queries, shape, f"the queries of table {name!r}")
    return _top_k(tables, table, k, queries, _checked_exclusions(table, exclude, shape[:-1]))
