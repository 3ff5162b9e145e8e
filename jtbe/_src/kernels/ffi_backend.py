"""A backend made of XLA FFI handlers. ffi/common/call.h describes the calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, ordering
from jtbe._src.base.types import Stacks
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import IdBatch, as_float32
from jtbe._src.kernels import descriptors
from jtbe._src.kernels.backend import Backend
from jtbe._src.layout.structure import Layout

_TOKEN = jax.ShapeDtypeStruct((1,), jnp.float32)


def like(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _in_order(layout: Layout, stacks: Stacks) -> list[tuple[str, str]]:
    return [(k, name) for k in stacks for name in layout.stacks[k].arrays if name in stacks[k]]


def _of_one_type(cotangents: Sequence[Any]) -> Any:
    """Widens the cotangents to float32 if their types differ, since a call takes only one."""
    if len({y.dtype for y in cotangents if y is not None}) <= 1:
        return cotangents
    return as_float32(cotangents)


class FfiBackend(Backend):
    """Registers a module's handlers for a platform, and builds calls to them."""

    def __init__(self, name: str, handlers: Mapping[str, Any], platform: str) -> None:
        self.name = name
        for op, handler in handlers.items():
            jax.ffi.register_ffi_target(f"jtbe_{name}_{op}", handler, platform=platform)

    def target(self, op: str, bounds: str) -> str:
        return f"jtbe_{self.name}_{op}"

    def handler(self, op: str, bounds: str, results: Any, **options: Any) -> Callable[..., Any]:
        return jax.ffi.ffi_call(self.target(op, bounds), results, **options)

    def workspace_bytes(
        self,
        op: str,
        layout: Layout,
        stacks: Stacks,
        id_batches: Sequence[IdBatch],
        cotangents: Sequence[Any],
        segments: int,
    ) -> int:
        """None on a CPU, where the handlers keep scratch memory of their own."""
        return 0

    def _call(
        self,
        op: str,
        layout: Layout,
        bounds: str,
        extras: Sequence[Any],
        stacks: Stacks,
        id_batches: Sequence[IdBatch],
        cotangents: Sequence[Any],
        results: Sequence[Any],
    ) -> Any:
        cotangents = _of_one_type(cotangents)
        segments, labels = descriptors.segments(layout, id_batches)
        operands = [segments, descriptors.tables(layout, stacks), *extras]
        state = [stacks[key][name] for key, name in _in_order(layout, stacks)]
        aliases = {len(operands) + i: 2 + i for i in range(len(state)) if op == "update"}
        operands += state
        flags = []
        for id_batch, cotangent in zip(id_batches, cotangents, strict=True):
            batch_operands, batch_flags = descriptors.id_batch_operands(id_batch, cotangent)
            operands += batch_operands
            flags.append(batch_flags)
        size = self.workspace_bytes(op, layout, stacks, id_batches, cotangents, len(segments))
        # Two axes, because one cannot pass 2**31 without x64.
        workspace = jax.ShapeDtypeStruct((-(-size // 256), 256), jnp.uint8)
        call = self.handler(
            op, bounds, [results[0], workspace, *results[1:]], input_output_aliases=aliases
        )
        first, _, *rest = call(
            *operands,
            stacks=descriptors.stack_specs([layout.stacks[key] for key in stacks]),
            flags=np.array(flags, np.int32),
            bounds=np.int32(abi.BOUNDS[bounds]),
            labels=labels,
        )
        return first, rest

    def lookup(
        self, layout: Layout, stacks: Stacks, hyper: Any, id_batches: Sequence[IdBatch]
    ) -> Any:
        outputs = [
            jax.ShapeDtypeStruct(id_batch.output_shape(layout), layout.lookup_dtype)
            for id_batch in id_batches
        ]
        none = [None] * len(id_batches)
        return self._call(
            "lookup", layout, layout.bounds, [hyper], stacks, id_batches, none, [_TOKEN, *outputs]
        )

    def weight_grad(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Any,
        id_batches: Sequence[IdBatch],
        cotangents: Sequence[Any],
    ) -> Any:
        results = [
            _TOKEN,
            *(jax.ShapeDtypeStruct(id_batch.ids.shape, jnp.float32) for id_batch in id_batches),
        ]
        # The lookup has reported any bad input.
        return self._call(
            "weight_grad", layout, "ignore", [hyper], stacks, id_batches, cotangents, results
        )

    def update(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Any,
        id_batches: Sequence[IdBatch],
        cotangents: Sequence[Any],
        token: Any,
    ) -> Any:
        names = _in_order(layout, stacks)
        results = [
            jax.ShapeDtypeStruct((len(layout.tables), len(bounds_check.KINDS)), jnp.int32),
            *(like(stacks[key][name]) for key, name in names),
        ]
        bounds_errors, arrays = self._call(
            "update", layout, layout.bounds, [hyper, token], stacks, id_batches, cotangents, results
        )
        updated: dict[str, dict[str, Any]] = {key: {} for key in stacks}
        for (key, name), array in zip(names, arrays, strict=True):
            updated[key][name] = array
        return bounds_errors, updated

    def norm_terms(self, id_batches: Sequence[IdBatch], cotangents: Sequence[Any]) -> int:
        """How many numbers the norm's handler returns."""
        return 1

    def norm(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Any,
        id_batches: Sequence[IdBatch],
        cotangents: Sequence[Any],
    ) -> Any:
        terms = jax.ShapeDtypeStruct((self.norm_terms(id_batches, cotangents),), jnp.float32)
        squares, _ = self._call(
            "norm", layout, "ignore", [hyper], stacks, id_batches, cotangents, [terms]
        )
        return squares.sum()

    def put(
        self, layout: Layout, arrays: Mapping[str, Any], rows: Any, new: Any, token: Any
    ) -> dict[str, Any]:
        rows = ordering.after(token, rows)
        return self.move(layout, arrays, rows, new, jnp.arange(len(rows), dtype=jnp.int32))

    def move(
        self, layout: Layout, arrays: Mapping[str, Any], rows: Any, sources: Any, source_rows: Any
    ) -> dict[str, Any]:
        if not len(rows):
            return dict(arrays)
        call = self.handler(
            "move",
            "ignore",
            list(map(like, arrays.values())),
            input_output_aliases={2 + 2 * i: i for i in range(len(arrays))},
        )
        pairs = [x for name in arrays for x in (arrays[name], sources[name])]
        return dict(zip(arrays, call(rows, source_rows, *pairs), strict=True))

    def fill(
        self,
        layout: Layout,
        first_rows: jax.Array,
        seeds: jax.Array,
        *,
        bound: float,
        shape: tuple[int, int],
    ) -> Any:
        fills = descriptors.fills(first_rows, seeds, bound)
        result = jax.ShapeDtypeStruct(shape, jnp.float32)
        return self.handler("fill", "ignore", result)(fills)

    def zeros(self, layout: Layout, *, like: jax.ShapeDtypeStruct) -> Any:
        """By the kernel, for its huge pages. The side effect keeps XLA from merging two calls."""
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.size > 1 and not mesh.manual_axes:  # XLA cannot partition a side effect.
            return jnp.zeros(like.shape, like.dtype)
        call = self.handler("fill", "ignore", like, has_side_effect=True)
        return call(np.zeros((0, abi.FILL.words), np.uint32))
