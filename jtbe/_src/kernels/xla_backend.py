"""The kernels in plain `jax.numpy`, for TPUs and `jax.export`. No work is table-sized."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtbe._src.base import exact_counter
from jtbe._src.base.arrays import find_last, take
from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.row_random import RowRandom
from jtbe._src.base.types import Stacks
from jtbe._src.inputs.coo import CooIds, sum_by_row
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams, xla_bounds_check, xla_update
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.optimizers import jnp_rules


def _read(
    stack: Stack, arrays: Mapping[str, Any], hyper: Any, coo: CooIds
) -> tuple[jax.Array, jax.Array]:
    """Whether each position reads a row of the stack, as a column, and that row or zeros."""
    reads, rows = coo.stored_rows(stack, arrays)
    found = {name: take(array, rows) for name, array in arrays.items() if name != "remap"}
    values = stack.format.decode(found, stack.dim)
    if stack.decays:
        h = hyperparams.unpack(hyper[coo.table_index])
        values *= jnp_rules.missed_decay(h, found["prev_iter"][:, None])
    return reads[:, None], values


def _clipped(hyper: Any, coo: CooIds, cotangent: Any, dim: int) -> jax.Array:
    limit = hyperparams.unpack(hyper).max_gradient
    limit = jnp.where(limit > 0, limit, jnp.inf)[coo.table_index]
    return jnp.clip(coo.cotangents(cotangent, dim), -limit, limit)


def _token(results: Sequence[jax.Array]) -> jax.Array:
    """A number that needs all of the results."""
    found = jnp.stack([jnp.isnan(x).any() for x in (*results, jnp.zeros(1))])
    return found.any(keepdims=True).astype(jnp.float32)


def _stacks_of(layout: Layout, coo: CooIds) -> list[Stack]:
    return [layout.stacks[key] for key in sorted({table.stack for table in coo.tables})]


def _gradient(
    stack: Stack, hyper: Any, id_batches: Sequence[CooIds], cotangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array] | None:
    """The distinct rows that have one, padded with rows past the end, and their gradients."""
    rows, values = [], []
    for coo, cotangent in zip(id_batches, cotangents, strict=True):
        if cotangent is None or coo.is_empty or all(t.stack != stack.key for t in coo.tables):
            continue
        reads, own = coo.stored_rows(stack, {})
        rows.append(own)
        clipped = _clipped(hyper, coo, cotangent, stack.dim)
        values.append(jnp.where(reads[:, None], coo.factor[:, None] * clipped, 0))
    if not rows:
        return None
    return sum_by_row(rows, values, stack.rows)


def _members(
    stack: Stack, id_batches: Sequence[IdBatch], rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The index of each row's table, and the row's number in that."""
    indices = jnp.array([table.index for table in stack.tables], jnp.int32)
    first_rows = jnp.array([table.first_row for table in stack.tables], jnp.int32)
    if id_batches[0].tables is not None:
        # Other devices' tables overlap this one's.
        chosen = jnp.concatenate([id_batch.table_indices for id_batch in id_batches])
        first_rows = jnp.where(jnp.isin(indices, chosen), first_rows, stack.rows)
        first_rows, indices = jax.lax.sort((first_rows, indices))
    member = find_last(first_rows, rows)
    return indices[member], rows - first_rows[member]


class XlaBackend:
    """Has the methods of `NativeBackend`."""

    def __init__(self, for_export: bool) -> None:
        self._for_export = for_export

    def _checked(self, layout: Layout, id_batches: Sequence[IdBatch]) -> list[CooIds]:
        """The parts' terms, which wait for any report of their faults."""
        found = [CooIds(layout, id_batch) for id_batch in id_batches]
        if layout.bounds == "ignore" or not id_batches:
            return found
        if self._for_export:
            problem = (
                f"an exported program cannot report bad ids, as bounds={layout.bounds!r} asks."
            )
            fix = "Make the tables with bounds='ignore', and use Tables.check on the host."
            if layout.bounds == "error":
                raise ValueError(f"{problem} {fix}")
            warnings.warn(f"{problem} They will read as zeros. {fix}", stacklevel=1)
            return found
        failed = xla_bounds_check.report(layout, found)
        for coo in found:
            coo.is_valid &= ~failed
        return found

    def lookup(
        self, layout: Layout, stacks: Stacks, hyper: Any, id_batches: Sequence[IdBatch]
    ) -> Any:
        outputs = []
        for coo in self._checked(layout, id_batches):
            if coo.is_empty:
                outputs.append(jnp.zeros(coo.output_shape, jnp.float32))
                continue
            sums = {}
            for stack in _stacks_of(layout, coo):
                reads, rows = _read(stack, stacks[stack.key], hyper, coo)
                sums[stack.key] = coo.sum_bags(jnp.where(reads, coo.factor[:, None] * rows, 0))
            outputs.append(coo.to_output(sums))
        return _token(outputs), [output.astype(layout.lookup_dtype) for output in outputs]

    def weight_grad(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Any,
        id_batches: Sequence[IdBatch],
        cotangents: Sequence[Any],
    ) -> Any:
        grads = []
        for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
            coo = CooIds(layout, id_batch)
            total = jnp.zeros(coo.ids.shape, jnp.float32)
            for stack in [] if coo.is_empty else _stacks_of(layout, coo):
                reads, rows = _read(stack, stacks[stack.key], hyper, coo)
                products = rows * _clipped(hyper, coo, cotangent, stack.dim)
                total += coo.scale * jnp.where(reads, products, 0).sum(axis=1)
            grads.append(total.reshape(id_batch.ids.shape))
        return _token(grads), grads

    def update(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Any,
        id_batches: Sequence[IdBatch],
        cotangents: Sequence[Any],
        token: Any,
    ) -> Any:
        found = self._checked(layout, id_batches)
        updated = dict(stacks)
        for key, arrays in stacks.items():
            stack = layout.stacks[key]
            if (gradient := _gradient(stack, hyper, found, cotangents)) is None:
                continue
            rows, grads = gradient
            old = {name: take(array, rows) for name, array in arrays.items()}
            table, own_rows = _members(stack, id_batches, rows)
            new = xla_update.step(stack, old, hyper[table], own_rows, grads)
            updated[key] = self.put(layout, arrays, rows, new, token)
        return xla_bounds_check.count(layout, found), updated

    def count(
        self, layout: Layout, step: Any, counters: Sequence[Any], bounds_errors: Any, taken: Any
    ) -> tuple[Any, Sequence[Any]]:
        return exact_counter.after_update(step, counters, bounds_errors, taken)

    def put(
        self, layout: Layout, arrays: Mapping[str, Any], rows: Any, new: Any, token: Any
    ) -> dict[str, Any]:
        # Never true, but XLA cannot tell: every write then waits for every read, with no copy.
        waits = jnp.sum(token) + _token([x.astype(jnp.float32) for x in new.values()])[0]
        rows = jnp.where(waits < 0, INT32_MAX, rows)
        return {name: x.at[rows].set(new[name], mode="drop") for name, x in arrays.items()}

    def norm(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Any,
        id_batches: Sequence[IdBatch],
        cotangents: Sequence[Any],
    ) -> Any:
        found = [CooIds(layout, id_batch) for id_batch in id_batches]
        total = jnp.zeros((), jnp.float32)
        for key in stacks:
            if gradient := _gradient(layout.stacks[key], hyper, found, cotangents):
                total += jnp.square(gradient[1]).sum()
        return total

    def fill(self, layout: Layout, fills: Any, *, shape: tuple[int, ...]) -> Any:
        rows = jnp.arange(shape[0], dtype=jnp.int32)
        first_rows = jax.lax.bitcast_convert_type(fills[:, 0], jnp.int32)
        own = fills[find_last(first_rows, rows)]
        random = RowRandom(own[:, 2:3], own[:, 3:4], rows.astype(jnp.uint32)[:, None] - own[:, :1])
        scale = jax.lax.bitcast_convert_type(own[:, 1:2], jnp.float32)
        return scale * random.signed(jnp.arange(shape[1], dtype=jnp.uint32))

    def zeros(self, layout: Layout, *, like: jax.ShapeDtypeStruct) -> Any:
        return jnp.zeros(like.shape, like.dtype)
