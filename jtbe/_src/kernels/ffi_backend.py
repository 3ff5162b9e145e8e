"""A backend made of XLA FFI handlers. ffi/common/call.h describes the calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, ordering
from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import IdBatch, as_float32
from jtbe._src.kernels import descriptors
from jtbe._src.kernels.backend import Backend
from jtbe._src.layout.structure import Layout

_TOKEN = jax.ShapeDtypeStruct((1,), jnp.float32)
# The workspace has two axes, because one cannot pass 2**31 without x64.
_WORKSPACE_ROW_BYTES = 256


def shape_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


class KernelCall(NamedTuple):
    """What a call of the lookup, weight_grad, update or norm handler works on."""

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


def _of_one_type(cotangents: Cotangents) -> Cotangents:
    """Returns the cotangents as float32 if their types differ, since a call takes only one."""
    dtypes = {cotangent.dtype for cotangent in cotangents if cotangent is not None}
    return as_float32(cotangents) if len(dtypes) > 1 else cotangents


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

    def _run(
        self, call: KernelCall, results: Sequence[jax.ShapeDtypeStruct], token: Token | None = None
    ) -> list[jax.Array]:
        """Returns the results of a handler. Only the update takes a token, and writes in place."""
        layout = call.layout
        segments, labels = descriptors.segments(layout, call.id_batches)
        operands = [segments, descriptors.tables(layout, call.stacks), call.hyper]
        arrays = [call.stacks[key][name] for key, name in call.arrays_in_order()]
        aliases = {}
        if token is not None:
            operands.append(token)
            # The counts of bounds errors and the workspace come before the new arrays.
            aliases = {len(operands) + i: 2 + i for i in range(len(arrays))}
        operands += arrays
        flags = []
        for id_batch, cotangent in zip(call.id_batches, _of_one_type(call.cotangents), strict=True):
            batch_operands, batch_flags = descriptors.id_batch_operands(id_batch, cotangent)
            operands += batch_operands
            flags.append(batch_flags)

        workspace_rows = ceil_div(self.workspace_bytes(call, len(segments)), _WORKSPACE_ROW_BYTES)
        workspace = jax.ShapeDtypeStruct((workspace_rows, _WORKSPACE_ROW_BYTES), jnp.uint8)
        handler = self.handler(call.op, call.bounds, [results[0], workspace, *results[1:]], aliases)
        first, _, *others = handler(
            *operands,
            stacks=descriptors.stack_specs([layout.stacks[key] for key in call.stacks]),
            flags=np.array(flags, np.int32),
            bounds=np.int32(abi.BOUNDS[call.bounds]),
            labels=labels,
        )
        return [first, *others]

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
        names = call.arrays_in_order()
        counts = jax.ShapeDtypeStruct((len(layout.tables), len(bounds_check.KINDS)), jnp.int32)
        shapes = [shape_of(stacks[key][name]) for key, name in names]
        bounds_errors, *arrays = self._run(call, [counts, *shapes], token)
        updated: dict[str, dict[str, jax.Array]] = {key: {} for key in stacks}
        for (key, name), array in zip(names, arrays, strict=True):
            updated[key][name] = array
        return bounds_errors, updated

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

    def zeros(self, layout: Layout, *, like: jax.ShapeDtypeStruct) -> jax.Array:
        """Makes them with the fill handler, which asks the system for huge pages."""
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.size > 1 and not mesh.manual_axes:  # XLA cannot partition a side effect.
            return jnp.zeros(like.shape, like.dtype)
        # The side effect keeps XLA from merging two such calls into one array.
        handler = self.handler("fill", "ignore", [like], has_side_effect=True)
        (zeros,) = handler(np.zeros((0, abi.FILL.words), np.uint32))
        return zeros
