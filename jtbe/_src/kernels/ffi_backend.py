"""A backend made of XLA FFI handlers. ffi/common/call.h describes the calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, ordering
from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.formats.column_shards import RowTotals
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import IdBatch, as_float32
from jtbe._src.kernels import blocks as block_descriptors
from jtbe._src.kernels import descriptors, index_calls, routes
from jtbe._src.kernels.backend import Backend, RowGradients
from jtbe._src.kernels.blocks import Block, Swaps
from jtbe._src.kernels.index_calls import IndexCall
from jtbe._src.kernels.routes import Routed, RoutePlan
from jtbe._src.layout import stack_arrays
from jtbe._src.layout.structure import Layout

_TOKEN = jax.ShapeDtypeStruct((1,), jnp.float32)
# The workspace has two axes, because one cannot pass 2**31 without x64.
_WORKSPACE_ROW_BYTES = 256
# It stands for an optional operand that is left out.
_NO_INTEGERS = np.zeros(0, np.int32)
# The arrays that the admit handler changes, in its order.
_CACHE_STATE = (
    stack_arrays.TAGS,
    stack_arrays.STAMPS,
    stack_arrays.USES,
    stack_arrays.lines_name(stack_arrays.USES),
)


def shape_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


class KernelCall(NamedTuple):
    """What a call of a handler that takes id batches works on."""

    op: str
    layout: Layout
    bounds: str
    stacks: Stacks
    hyper: Array
    id_batches: Sequence[IdBatch]
    cotangents: Cotangents

    def arrays_in_order(self) -> list[tuple[str, str]]:
        """Returns the stack's key and the name of each array, in the handler's order."""
        return [
            (key, name)
            for key, arrays in self.stacks.items()
            for name in self.layout.stacks[key].declared
            if name in arrays
        ]

    def with_arrays(self, arrays: Sequence[jax.Array]) -> Stacks:
        """Returns the stacks of these arrays, which are in the handler's order."""
        stacks: dict[str, dict[str, jax.Array]] = {key: {} for key in self.stacks}
        for (key, name), array in zip(self.arrays_in_order(), arrays, strict=True):
            stacks[key][name] = array
        return stacks

    def bounds_errors(self) -> jax.ShapeDtypeStruct:
        """Returns the type of an update's counts."""
        return jax.ShapeDtypeStruct((len(self.layout.tables), len(bounds_check.KINDS)), jnp.int32)


def _of_one_type(cotangents: Cotangents) -> Cotangents:
    """Returns the cotangents as float32 if their types differ, since a call takes only one."""
    dtypes = {cotangent.dtype for cotangent in cotangents if cotangent is not None}
    return as_float32(cotangents) if len(dtypes) > 1 else cotangents


def _id_batch_operands(call: KernelCall) -> tuple[list[Array], np.ndarray]:
    """Returns the operands of all of a call's id batches, and its `flags` attribute."""
    operands, flags = [], []
    for id_batch, cotangent in zip(call.id_batches, _of_one_type(call.cotangents), strict=True):
        batch_operands, batch_flags = descriptors.id_batch_operands(id_batch, cotangent)
        operands += batch_operands
        flags.append(batch_flags)
    return operands, np.array(flags, np.int32)


def _int32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _workspace(size: int) -> jax.ShapeDtypeStruct:
    rows = ceil_div(size, _WORKSPACE_ROW_BYTES)
    return jax.ShapeDtypeStruct((rows, _WORKSPACE_ROW_BYTES), jnp.uint8)


class FfiBackend(Backend):
    """Registers a module's handlers for a platform, and builds calls to them.

    As it is, this serves the CPU. `CudaBackend` overrides what differs on a GPU.
    """

    def __init__(self, name: str, handlers: Mapping[str, object], platform: str) -> None:
        self.name = name
        for op, handler in handlers.items():
            jax.ffi.register_ffi_target(f"jtbe_{name}_{op}", handler, platform=platform)

    def target(self, op: str, bounds: str) -> str:
        """Returns the name under which XLA knows the handler of an operation."""
        return f"jtbe_{self.name}_{op}"

    def handler(
        self,
        op: str,
        bounds: str,
        results: Sequence[jax.ShapeDtypeStruct],
        input_output_aliases: dict[int, int] | None = None,
        has_side_effect: bool = False,
    ) -> Callable[..., Sequence[jax.Array]]:
        """Returns a function that calls a handler on its operands, with attributes as keywords."""
        return jax.ffi.ffi_call(
            self.target(op, bounds),
            results,
            input_output_aliases=input_output_aliases,
            has_side_effect=has_side_effect,
        )

    def workspace_bytes(self, call: KernelCall, segments: int) -> int:
        """Returns the scratch memory that XLA must give a call. The CPU's handlers keep theirs."""
        return 0

    def norm_terms(self, call: KernelCall) -> int:
        """Returns how many numbers the norm's handler gives, whose sum is the squared norm."""
        return 1

    def sorting_bytes(self, count: int) -> int:
        """Returns the scratch memory for deduplicating or admitting so many keys."""
        return 0

    def index_bytes(self, call: IndexCall) -> int:
        """Returns the scratch memory of a call on dynamic tables."""
        return 0

    def _run_on_index(self, call: IndexCall) -> tuple[Token, list[jax.Array]]:
        """Returns a call's token and its other results."""
        shapes = [_TOKEN, _workspace(self.index_bytes(call)), *call.results]
        aliases = {operand: 2 + result for operand, result in call.aliases.items()}
        handler = self.handler(call.op, "ignore", shapes, aliases)
        token, _, *results = handler(*call.operands, **call.attributes)
        return token, results

    def _call(
        self,
        op: str,
        operands: Sequence[Array],
        results: Sequence[jax.ShapeDtypeStruct],
        workspace_bytes: int,
        *,
        in_place: range = range(0),
        bounds: str = "ignore",
        attributes: Mapping[str, object],
    ) -> list[jax.Array]:
        """Returns the results of a handler whose second result is its workspace, without that.

        Args:
          in_place: the indices of the operands that it changes. They are returned last.
        """
        shapes = [results[0], _workspace(workspace_bytes), *results[1:]]
        aliases = {operand: len(shapes) + i for i, operand in enumerate(in_place)}
        shapes += [shape_of(operands[operand]) for operand in in_place]
        first, _, *others = self.handler(op, bounds, shapes, aliases)(*operands, **attributes)
        return [first, *others]

    def _run(
        self,
        call: KernelCall,
        results: Sequence[jax.ShapeDtypeStruct],
        *update_operands: Array,
        in_place: Sequence[Array] = (),
        is_held: Array | None = None,
    ) -> list[jax.Array]:
        """Returns the results of a handler. An update has more operands, and returns its arrays.

        Args:
          in_place: the operands that any other call changes. They are returned last.
          is_held: bool `[tables]`, for a call that takes only some of its stacks' tables.
        """
        layout = call.layout
        segments, labels = descriptors.segments(layout, call.id_batches)
        tables: Array = descriptors.tables(layout, call.stacks)
        if is_held is not None:
            tables = descriptors.holding_only(tables, is_held)
        operands = [segments, tables, call.hyper, *update_operands]
        arrays = [call.stacks[key][name] for key, name in call.arrays_in_order()]
        changing = len(arrays) if update_operands else len(in_place)
        batch_operands, flags = _id_batch_operands(call)
        attributes = {
            "stacks": descriptors.stack_specs([layout.stacks[key] for key in call.stacks]),
            "flags": flags,
            "bounds": np.int32(abi.BOUNDS[call.bounds]),
            "labels": labels,
        }
        return self._call(
            call.op,
            [*operands, *in_place, *arrays, *batch_operands],
            results,
            self.workspace_bytes(call, len(segments)),
            in_place=range(len(operands), len(operands) + changing),
            bounds=call.bounds,
            attributes=attributes,
        )

    def lookup(
        self, layout: Layout, stacks: Stacks, hyper: Array, id_batches: Sequence[IdBatch]
    ) -> tuple[Token, Sequence[jax.Array]]:
        no_cotangents = [None for _ in id_batches]
        call = KernelCall("lookup", layout, layout.bounds, stacks, hyper, id_batches, no_cotangents)
        shapes = [
            jax.ShapeDtypeStruct(id_batch.output_shape(layout), layout.lookup_dtype)
            for id_batch in id_batches
        ]
        token, *outputs = self._run(call, [_TOKEN, *shapes])
        return token, outputs

    def weight_grad(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
    ) -> tuple[Token, Sequence[jax.Array]]:
        # The lookup has reported any bad input.
        call = KernelCall("weight_grad", layout, "ignore", stacks, hyper, id_batches, cotangents)
        shapes = [jax.ShapeDtypeStruct(id_batch.ids.shape, jnp.float32) for id_batch in id_batches]
        token, *grads = self._run(call, [_TOKEN, *shapes])
        return token, grads

    def update(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
        token: Token,
    ) -> tuple[jax.Array, Stacks]:
        call = KernelCall("update", layout, layout.bounds, stacks, hyper, id_batches, cotangents)
        bounds_errors, *arrays = self._run(call, [call.bounds_errors()], token)
        return bounds_errors, call.with_arrays(arrays)

    def norm(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
    ) -> jax.Array:
        call = KernelCall("norm", layout, "ignore", stacks, hyper, id_batches, cotangents)
        (squares,) = self._run(call, [jax.ShapeDtypeStruct((self.norm_terms(call),), jnp.float32)])
        return squares.sum()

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
        call = KernelCall("column_update", layout, "ignore", stacks, hyper, id_batches, cotangents)
        counts = sums, abi.RANGE_FIELDS if measures_range else 0
        shapes = [jax.ShapeDtypeStruct((n, known.sums.shape[1]), jnp.float32) for n in counts]
        _, new_sums, new_range, *arrays = self._run(
            call, [call.bounds_errors(), *shapes], token, *known
        )
        return RowTotals(new_sums, new_range), call.with_arrays(arrays)

    def row_squares(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
    ) -> jax.Array:
        call = KernelCall("norm", layout, "ignore", stacks, hyper, id_batches, cotangents)
        entries = sum(id_batch.ids.size for id_batch in id_batches)
        (squares,) = self._run(call, [jax.ShapeDtypeStruct((entries,), jnp.float32)])
        return squares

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
        call = KernelCall("row_gradients", layout, "ignore", stacks, hyper, id_batches, cotangents)
        by_row = jax.ShapeDtypeStruct((room,), jnp.int32)
        shapes = [jax.ShapeDtypeStruct((room, stack.dim), jnp.float32), by_row, by_row]
        sums, rows, tables, size = self._run(
            call, shapes, in_place=[jnp.zeros(1, jnp.int32)], is_held=is_listed
        )
        return RowGradients(size, rows, tables, sums)

    def route(
        self,
        layout: Layout,
        remap: Arrays,
        id_batches: Sequence[IdBatch],
        token: Token,
        *,
        plan: RoutePlan,
    ) -> Routed:
        stack, no_cotangents = layout.stacks[plan.stack], [None for _ in id_batches]
        call = KernelCall("route", layout, "ignore", {}, _NO_INTEGERS, id_batches, no_cotangents)
        batch_operands, flags = _id_batch_operands(call)
        operands = [
            routes.segments(layout, id_batches, plan),
            ordering.after(token, routes.tables(stack, plan)),
            remap.get(stack_arrays.REMAP, _NO_INTEGERS),
            *batch_operands,
        ]
        attributes = {
            "stacks": routes.spec(stack),
            "flags": flags,
            "bounds": np.int32(abi.BOUNDS["ignore"]),
            "labels": "a route\ta stack\n",  # It reports nothing, but a segment must have a label.
        }
        shapes = [shape_of(array) for array in routes.result_shapes(layout, id_batches, plan)]
        workspace = self.workspace_bytes(call, len(plan.runs))
        return Routed(*self._call("route", operands, shapes, workspace, attributes=attributes))

    def deduplicate(
        self,
        layout: Layout,
        words: Sequence[jax.Array],
        counts: jax.Array | None,
        *,
        largest: tuple[int, ...],
        room: int,
    ) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        entries, totals, *distinct = self._call(
            "deduplicate",
            [*words, _NO_INTEGERS if counts is None else counts],
            [shape_of(words[0]), _int32(room), *(_int32(room) for _ in words)],
            self.sorting_bytes(len(words[0])),
            attributes={"settings": np.array(largest, np.uint32).view(np.int32)},
        )
        return entries, totals, distinct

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
        operands = [
            ordering.after(token, block_descriptors.block_operand(blocks, limits)),
            block_descriptors.window_operand(blocks, swaps),
            *sources,
        ]
        workspace = (len(sources) + len(targets)) * abi.BUFFER_BYTES
        attributes = {"settings": _NO_INTEGERS}
        return self._call("copy_blocks", operands, targets, workspace, attributes=attributes)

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
        operands = [rows, counts, first_rows, clock, ahead]
        names = [name for name in _CACHE_STATE if name in state]
        counters = _int32(len(first_rows), len(abi.CACHE_COUNTER.names))
        lines, evicted, counted, *changed = self._call(
            "admit",
            [*operands, *(state[name] for name in names)],
            [shape_of(rows), shape_of(rows), counters],
            self.sorting_bytes(len(rows)),
            in_place=range(len(operands), len(operands) + len(names)),
            attributes={"settings": np.array([stack_rows], np.int32)},
        )
        return lines, evicted, counted, {name: changed[names.index(name)] for name in state}

    def find(
        self, layout: Layout, stacks: Stacks, policies: Array, id_batches: Sequence[IdBatch]
    ) -> tuple[Token, Sequence[jax.Array]]:
        return self._run_on_index(index_calls.find(layout, stacks, policies, id_batches))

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
        call, places = index_calls.claim(layout, stacks, policies, id_batches, rows, counts, token)
        _, results = self._run_on_index(call)
        return jax.tree.map(results.__getitem__, places)

    def add_initial(
        self,
        layout: Layout,
        stacks: Stacks,
        policies: Array,
        id_batches: Sequence[IdBatch],
        rows: Sequence[jax.Array],
        outputs: Sequence[jax.Array],
    ) -> tuple[Token, Sequence[jax.Array]]:
        call = index_calls.read_absent(layout, stacks, policies, id_batches, rows, outputs)
        return self._run_on_index(call)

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
        call = index_calls.read_absent(
            layout, stacks, policies, id_batches, rows, grads, cotangents
        )
        return self._run_on_index(call)

    def put(
        self, layout: Layout, arrays: Arrays, rows: jax.Array, new: Arrays, token: Token
    ) -> Arrays:
        source_rows = jnp.arange(len(rows), dtype=jnp.int32)
        return self.move(layout, arrays, ordering.after(token, rows), new, source_rows)

    def move(
        self,
        layout: Layout,
        arrays: Arrays,
        rows: jax.Array,
        sources: Arrays,
        source_rows: jax.Array,
    ) -> Arrays:
        if len(rows) == 0:
            return arrays
        operands, aliases = [rows, source_rows], {}
        for position, (name, target) in enumerate(arrays.items()):
            aliases[len(operands)] = position
            operands += [target, sources[name]]
        shapes = [shape_of(target) for target in arrays.values()]
        moved = self.handler("move", "ignore", shapes, aliases)(*operands)
        return dict(zip(arrays, moved, strict=True))

    def fill(
        self,
        layout: Layout,
        first_rows: jax.Array,
        seeds: jax.Array,
        *,
        bound: float,
        shape: tuple[int, int],
    ) -> jax.Array:
        handler = self.handler("fill", "ignore", [jax.ShapeDtypeStruct(shape, jnp.float32)])
        (values,) = handler(descriptors.fills(first_rows, seeds, bound))
        return values

    def new_array(self, like: jax.ShapeDtypeStruct, values: Array) -> jax.Array:
        """Makes it with the fill handler, which asks the system for huge pages."""
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.size > 1 and not mesh.manual_axes:  # XLA cannot partition a side effect.
            return super().new_array(like, values)
        # The side effect keeps XLA from merging two such calls into one array.
        handler = self.handler("fill", "ignore", [like], has_side_effect=True)
        (array,) = handler(np.zeros((0, abi.FILL.words), np.uint32), values)
        return array
