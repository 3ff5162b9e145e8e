"""The kernels in plain `jax.numpy`, for TPUs and `jax.export`. No work is as large as a table."""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, ordering
from jtbe._src.base.arrays import find_last, take
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.row_random import RowRandom
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.formats.column_shards import ALL_COLUMNS, ColumnPass, Columns, RowTotals
from jtbe._src.inputs.coo import CooIds, sum_by_row
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import (
    host_memory,
    hyperparams,
    xla_bounds_check,
    xla_exchange,
    xla_index,
    xla_update,
)
from jtbe._src.kernels.backend import Backend, RowGradients
from jtbe._src.kernels.blocks import Block, Swaps
from jtbe._src.kernels.policies import COUNTERS
from jtbe._src.kernels.routes import Routed, RoutePlan
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.optimizers.record import DECAY_SLOT


def _read(stack: Stack, arrays: Arrays, hyper: Array, coo: CooIds) -> tuple[jax.Array, jax.Array]:
    """Returns whether each position reads a row of the stack, `[n, 1]`, and that row `[n, dim]`."""
    reads, rows = coo.stored_rows(stack, arrays)
    stored = {name: take(arrays[name], rows) for name in stack.per_row_names() if name in arrays}
    values = stack.format.decode(stored, stack.dim)
    if stack.decays:
        values *= hyperparams.missed_decay(stack.rule, hyper[coo.table_index], stored[DECAY_SLOT])
    return reads[:, None], values


def _clipped_cotangents(limits: Array, coo: CooIds, cotangent: Array, dim: int) -> jax.Array:
    """Returns each position's cotangent `[n, dim]`, within the `max_gradient`s `[tables, 1]`."""
    limit = jnp.where(limits > 0, limits, jnp.inf)[coo.table_index]
    return jnp.clip(coo.cotangents(cotangent, dim), -limit, limit)


def _stacks_read(layout: Layout, coo: CooIds) -> list[Stack]:
    if coo.is_empty:
        return []
    return [layout.stacks[key] for key in sorted({table.stack for table in coo.tables})]


def _gradient(
    stack: Stack, hyper: Array, coos: Sequence[CooIds], cotangents: Cotangents
) -> tuple[jax.Array, jax.Array] | None:
    """Returns a stack's gradient as `sum_by_row` gives it, or None if it can have none."""
    all_rows, all_values = [], []
    for coo, cotangent in zip(coos, cotangents, strict=True):
        if cotangent is None or coo.is_empty or all(t.stack != stack.key for t in coo.tables):
            continue
        reads, rows = coo.stored_rows(stack, {})
        limits = hyperparams.unpack(hyper).max_gradient
        values = coo.factor[:, None] * _clipped_cotangents(limits, coo, cotangent, stack.dim)
        all_rows.append(rows)
        all_values.append(jnp.where(reads[:, None], values, 0))
    return sum_by_row(all_rows, all_values, stack.rows) if all_rows else None


def _tables_of_rows(
    stack: Stack, id_batches: Sequence[IdBatch], rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the index of each row's table, and the row's number in that table, both `[n]`."""
    indices = jnp.array([table.index for table in stack.tables], jnp.int32)
    first_rows = jnp.array([table.first_row for table in stack.tables], jnp.int32)
    if id_batches[0].tables is not None:
        # Other devices' tables overlap this one's, so they are moved past the end.
        used = jnp.concatenate([id_batch.table_indices for id_batch in id_batches])
        first_rows = jnp.where(jnp.isin(indices, used), first_rows, stack.rows)
        first_rows, indices = jax.lax.sort((first_rows, indices))
    member = find_last(first_rows, rows)
    return indices[member], rows - first_rows[member]


def _step(
    stack: Stack,
    arrays: Arrays,
    hyper: Array,
    coos: Sequence[CooIds],
    cotangents: Cotangents,
    known: RowTotals | None = None,
) -> tuple[jax.Array, Arrays, Columns] | None:
    """Returns a stack's distinct rows, their new arrays and their columns, if it has a gradient.

    With `known` totals, this is a pass over a column shard.
    """
    gradient = _gradient(stack, hyper, coos, cotangents)
    if gradient is None:
        return None
    rows, grads = gradient
    old = {name: take(array, rows) for name, array in arrays.items()}
    tables, numbers = _tables_of_rows(stack, [coo.id_batch for coo in coos], rows)
    by_row = jnp.asarray(hyper)[tables]
    shared = hyperparams.unpack(by_row)
    columns = ColumnPass(shared.first_column, shared.whole_dim, known) if known else ALL_COLUMNS
    return rows, xla_update.step(stack, old, by_row, numbers, grads, columns), columns


def _at_entries(columns: Sequence[jax.Array], count: int, entries: int) -> jax.Array:
    """Returns up to `count` columns `[n, 1]` as the start of zeros `[count, entries]`."""
    if not count:
        return jnp.zeros((0, entries), jnp.float32)
    joined = jnp.concatenate(columns[:count], axis=1).T
    return jnp.pad(joined, [(0, count - len(joined)), (0, entries - joined.shape[1])])


class XlaBackend(Backend):
    """The backend that needs no native code."""

    def __init__(self, for_export: bool) -> None:
        self._for_export = for_export

    def _checked(self, layout: Layout, id_batches: Sequence[IdBatch]) -> list[CooIds]:
        """Returns the ids in COO form, which wait for any report of their bounds errors."""
        coos = [CooIds(layout, id_batch) for id_batch in id_batches]
        if layout.bounds == "ignore" or not id_batches:
            return coos
        if self._for_export:
            problem = (
                f"an exported program cannot report bad ids, as bounds={layout.bounds!r} asks."
            )
            fix = "Make the tables with bounds='ignore', and use Tables.check on the host."
            if layout.bounds == "error":
                raise ValueError(f"{problem} {fix}")
            warnings.warn(f"{problem} They will read as zeros. {fix}", stacklevel=1)
            return coos
        reported = xla_bounds_check.report(layout, coos)
        for coo in coos:
            coo.is_valid = ordering.after(reported, coo.is_valid)
        return coos

    def lookup(
        self, layout: Layout, stacks: Stacks, hyper: Array, id_batches: Sequence[IdBatch]
    ) -> tuple[Token, Sequence[jax.Array]]:
        outputs = []
        for coo in self._checked(layout, id_batches):
            sums = {}
            for stack in _stacks_read(layout, coo):
                reads, rows = _read(stack, stacks[stack.key], hyper, coo)
                sums[stack.key] = coo.sum_bags(jnp.where(reads, coo.factor[:, None] * rows, 0))
            outputs.append(
                coo.to_output(sums) if sums else jnp.zeros(coo.output_shape, jnp.float32)
            )
        token = ordering.token_of(outputs)
        return token, [output.astype(layout.lookup_dtype) for output in outputs]

    def weight_grad(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
    ) -> tuple[Token, Sequence[jax.Array]]:
        grads, limits = [], hyperparams.unpack(hyper).max_gradient
        for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
            assert cotangent is not None
            coo = CooIds(layout, id_batch)
            total = jnp.zeros(coo.ids.shape, jnp.float32)
            for stack in _stacks_read(layout, coo):
                reads, rows = _read(stack, stacks[stack.key], hyper, coo)
                products = rows * _clipped_cotangents(limits, coo, cotangent, stack.dim)
                total += coo.scale * jnp.where(reads, products, 0).sum(axis=1)
            grads.append(total.reshape(id_batch.ids.shape))
        return ordering.token_of(grads), grads

    def update(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
        token: Token,
    ) -> tuple[jax.Array, Stacks]:
        coos = self._checked(layout, id_batches)
        updated = dict(stacks)
        for key, arrays in stacks.items():
            if step := _step(layout.stacks[key], arrays, hyper, coos, cotangents):
                rows, new, _ = step
                updated[key] = self.put(layout, arrays, rows, new, token)
        return xla_bounds_check.count(layout, coos), updated

    def norm(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
    ) -> jax.Array:
        coos = [CooIds(layout, id_batch) for id_batch in id_batches]
        total = jnp.zeros((), jnp.float32)
        for key in stacks:
            gradient = _gradient(layout.stacks[key], hyper, coos, cotangents)
            if gradient is not None:
                _, grads = gradient
                total += jnp.square(grads).sum()
        return total

    def column_update(
        self,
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
        ((key, arrays),) = stacks.items()
        coos = [CooIds(layout, id_batch) for id_batch in id_batches]
        step = _step(layout.stacks[key], arrays, hyper, coos, cotangents, known)
        assert step is not None
        rows, new, columns = step
        assert isinstance(columns, ColumnPass)
        known_sums, entries = known.sums.shape
        measured = RowTotals(
            _at_entries(columns.sums[known_sums:], sums, entries),
            _at_entries(columns.maxima, abi.RANGE_FIELDS if measures_range else 0, entries),
        )
        if sums or measures_range:
            return measured, stacks
        return measured, {key: self.put(layout, arrays, rows, new, token)}

    def row_squares(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
    ) -> jax.Array:
        (key,) = stacks
        coos = [CooIds(layout, id_batch) for id_batch in id_batches]
        gradient = _gradient(layout.stacks[key], hyper, coos, cotangents)
        assert gradient is not None
        squares = ALL_COLUMNS.sum(jnp.square(gradient[1]))
        return _at_entries([squares], 1, sum(coo.ids.size for coo in coos))[0]

    def row_gradients(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
        is_listed: Array,
        *,
        room: int,
    ) -> RowGradients:
        (stack,) = (layout.stacks[key] for key in stacks)
        coos = [CooIds(layout, id_batch) for id_batch in id_batches]
        nothing = jnp.zeros(0, jnp.int32), jnp.zeros((0, stack.dim), jnp.float32)
        rows, sums = _gradient(stack, hyper, coos, cotangents) or nothing
        # One more entry keeps the arrays from being empty.
        rows, sums = (
            jnp.pad(rows, (0, 1), constant_values=stack.rows),
            jnp.pad(sums, [(0, 1), (0, 0)]),
        )
        tables, _ = _tables_of_rows(stack, id_batches, rows)
        is_kept = (rows < stack.rows) & jnp.asarray(is_listed)[tables]
        places = jnp.where(is_kept, jnp.cumsum(is_kept, dtype=jnp.int32) - 1, room)
        entries = jnp.arange(rows.shape[0], dtype=jnp.int32)
        kept = jnp.zeros(room, jnp.int32).at[places].set(entries, mode="drop")
        size = is_kept.sum(dtype=jnp.int32, keepdims=True)
        return RowGradients(size, rows[kept], tables[kept], sums[kept])

    def route(
        self,
        layout: Layout,
        remap: Arrays,
        id_batches: Sequence[IdBatch],
        token: Token,
        *,
        plan: RoutePlan,
    ) -> Routed:
        return xla_exchange.route(layout, remap, id_batches, token, plan)

    def deduplicate(
        self,
        layout: Layout,
        words: Sequence[jax.Array],
        counts: jax.Array | None,
        *,
        largest: tuple[int, ...],
        room: int,
    ) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        return xla_exchange.deduplicate(words, counts, largest, room)

    def copy_blocks(
        self,
        layout: Layout,
        sources: Sequence[jax.Array],
        limits: Array,
        swaps: Swaps,
        token: Token,
        *,
        blocks: tuple[Block, ...],
        targets: tuple[jax.ShapeDtypeStruct, ...],
    ) -> Sequence[jax.Array]:
        return xla_exchange.copy_blocks(sources, limits, swaps, blocks, targets)

    def admit(
        self,
        layout: Layout,
        state: Arrays,
        rows: jax.Array,
        counts: jax.Array,
        first_rows: jax.Array,
        clock: jax.Array,
        ahead: jax.Array,
        *,
        stack_rows: int,
    ) -> tuple[jax.Array, jax.Array, jax.Array, Arrays]:
        raise ValueError(host_memory.NEEDS_KERNELS)

    def find(
        self, layout: Layout, stacks: Stacks, policies: Array, id_batches: Sequence[IdBatch]
    ) -> tuple[Token, Sequence[jax.Array]]:
        return xla_index.find(layout, stacks, policies, id_batches)

    def claim(
        self,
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
        total, changed = jnp.zeros((len(layout.tables), len(COUNTERS)), jnp.int32), dict(stacks)
        if all(id_batch.ids.size == 0 for id_batch in id_batches):
            return total, rows, changed
        for key, arrays in stacks.items():
            stack = layout.stacks[key]
            counters, rows, changed[key] = xla_index.claim_in_stack(
                layout,
                stack,
                arrays,
                policies,
                id_batches,
                rows,
                counts,
                token,
                whole_dim or stack.dim,
            )
            total += counters
        if self._for_export:
            warnings.warn(
                "an exported program cannot warn of the ids that a dynamic table refuses. "
                "Tables.stats counts them.",
                stacklevel=1,
            )
            return total, rows, changed
        reported = xla_bounds_check.report_refusals(layout, total[:, COUNTERS.index("refused")])
        return ordering.after(reported, total), rows, changed

    def add_initial(
        self,
        layout: Layout,
        stacks: Stacks,
        policies: Array,
        id_batches: Sequence[IdBatch],
        rows: Sequence[jax.Array],
        outputs: Sequence[jax.Array],
    ) -> tuple[Token, Sequence[jax.Array]]:
        results = []
        for id_batch, its_rows, output in zip(id_batches, rows, outputs, strict=True):
            coo, sums = xla_index.positions(layout, id_batch, its_rows), {}
            for stack in _stacks_read(layout, coo):
                is_absent, values = xla_index.absent_values(stack, policies, coo, id_batch.ids)
                sums[stack.key] = coo.sum_bags(
                    jnp.where(is_absent, coo.factor[:, None] * values, 0)
                )
            results.append(output + coo.to_output(sums) if sums else output)
        return ordering.no_token(), results

    def initial_grad(
        self,
        layout: Layout,
        stacks: Stacks,
        policies: Array,
        id_batches: Sequence[IdBatch],
        rows: Sequence[jax.Array],
        grads: Sequence[jax.Array],
        cotangents: Sequence[Array],
    ) -> tuple[Token, Sequence[jax.Array]]:
        results, limits = [], abi.POLICY.read(policies, "max_gradient")
        for id_batch, its_rows, grad, cotangent in zip(
            id_batches, rows, grads, cotangents, strict=True
        ):
            coo = xla_index.positions(layout, id_batch, its_rows)
            for stack in _stacks_read(layout, coo):
                is_absent, values = xla_index.absent_values(stack, policies, coo, id_batch.ids)
                products = values * _clipped_cotangents(limits, coo, cotangent, stack.dim)
                grad += (coo.scale * jnp.where(is_absent, products, 0).sum(axis=1)).reshape(
                    grad.shape
                )
            results.append(grad)
        return ordering.no_token(), results

    def put(
        self, layout: Layout, arrays: Arrays, rows: jax.Array, new: Arrays, token: Token
    ) -> Arrays:
        # Each array's new rows may have been computed from the old rows of all the arrays.
        reads = jnp.sum(token) + ordering.token_of(new.values())
        rows = ordering.after(reads, rows)
        return {name: array.at[rows].set(new[name], mode="drop") for name, array in arrays.items()}

    def move(
        self,
        layout: Layout,
        arrays: Arrays,
        rows: jax.Array,
        sources: Arrays,
        source_rows: jax.Array,
    ) -> Arrays:
        moved: dict[str, jax.Array] = {}
        for name, source in sources.items():
            exists = (rows >= 0) & (source_rows >= 0) & (source_rows < len(source))
            targets = jnp.where(exists, rows, INT32_MAX)
            moved[name] = arrays[name].at[targets].set(take(source, source_rows), mode="drop")
        return moved

    def fill(
        self,
        layout: Layout,
        first_rows: jax.Array,
        seeds: jax.Array,
        *,
        bound: float,
        shape: tuple[int, int],
    ) -> jax.Array:
        rows = jnp.arange(shape[0], dtype=jnp.int32)
        table = find_last(first_rows, rows)
        ids = (rows - first_rows[table]).astype(jnp.uint32)
        random = RowRandom(seeds[table, :1], seeds[table, 1:], ids[:, None])
        return np.float32(bound) * random.signed(jnp.arange(shape[1], dtype=jnp.uint32))
