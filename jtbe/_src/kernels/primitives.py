"""The kernels as JAX primitives, so that the backend is chosen when a program is lowered."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jtbe._src.base import jax_compat
from jtbe._src.base.types import Stacks
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import MAX_IDS, IdBatch
from jtbe._src.kernels import backend_registry, host_memory
from jtbe._src.layout.structure import Layout


def float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def batch_first(arrays: Sequence[Any], axes: Sequence[int | None], size: int) -> list[Any]:
    """Gives every array a leading axis for vmap's."""
    return [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]


def batch_size(arrays: Sequence[Any], axes: Sequence[int | None]) -> int:
    return next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)


def _memory_of(result: Any) -> Any:
    """An array that is written in place stays where it is."""
    is_operand = isinstance(result, jax.core.ShapedArray)
    return result.memory_space if is_operand else jax.memory.Space.Device


class _Kernel:
    """A backend's method as a primitive on pytrees. `shapes` has its arguments, and its results."""

    def __init__(self, shapes: Callable[..., Any]) -> None:
        self._name = shapes.__name__
        self._shapes = shapes
        self.primitive = primitive = Primitive(f"jtbe_{self._name}")
        primitive.multiple_results = True
        primitive.def_abstract_eval(self._abstract_eval)
        primitive.def_impl(self._run_now)
        mlir.register_lowering(primitive, self._lower)
        batching.primitive_batchers[primitive] = self._batch

    def __call__(self, layout: Layout, *args: Any, **static: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        results = self.primitive.bind(*leaves, layout=layout, tree=tree, **static)
        return jax.tree.structure(self._shapes(layout, *args, **static)).unflatten(results)

    def _abstract_eval(self, *avals: Any, layout: Layout, tree: Any, **static: Any) -> list[Any]:
        results = jax.tree.leaves(self._shapes(layout, *tree.unflatten(avals), **static))
        # In a shard_map, results differ between the devices that any operand does.
        varying = frozenset().union(*map(jax_compat.varying_axes, avals))
        types = [
            jax.core.ShapedArray(x.shape, x.dtype, memory_space=_memory_of(x)) for x in results
        ]
        return [jax_compat.with_varying_axes(x, varying) for x in types] if varying else types

    def _run_now(self, *leaves: Any, **params: Any) -> Any:
        # Callers are jitted, so only jax.disable_jit leads here.
        with jax.disable_jit(False):
            return jax.jit(functools.partial(self.primitive.bind, **params))(*leaves)

    def _lower(self, ctx: Any, *operands: Any, layout: Layout, tree: Any, **static: Any) -> Any:
        platforms = jax_compat.lowering_platforms(ctx)
        if any(_memory_of(x) == jax.memory.Space.Host for x in ctx.avals_in):
            host_memory.check_backend(layout.backend, platforms)
        host_memory.check_program(layout, jax_compat.lowering_module(ctx))
        backend = backend_registry.select(
            layout.backend, platforms, jax_compat.is_lowering_for_export(ctx)
        )
        method = getattr(backend, self._name)

        def run(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(method(layout, *tree.unflatten(leaves), **static))

        results = mlir.lower_fun(run, multiple_results=True)(ctx, *operands)
        jax_compat.name_ffi_calls("jtbe_", self.primitive.name)
        return results

    def _batch(self, leaves: Any, axes: Any, *, tree: Any, **params: Any) -> tuple[Any, list[Any]]:
        bind = functools.partial(self.primitive.bind, tree=tree, **params)
        size = batch_size(leaves, axes)
        shared = sum(child.num_leaves for child in tree.children()[:2])
        is_update = self._name == "update"
        is_step = (
            is_update and tree.children()[0].num_leaves and not params["layout"].is_plain_array
        )
        apart = self._name in ("norm", "count", "put", "move") or (is_update and not is_step)
        if apart or any(axis is not None for axis in axes[:shared]):
            # Each member of an ensemble has tables of its own, and each gradient its own result.
            results = jax.lax.map(lambda xs: bind(*xs), batch_first(leaves, axes, size))
            return results, [0] * len(results)
        if is_step:
            raise ValueError(
                "an update under vmap would give each example its own copy of the tables. Use "
                "jtbe.value_and_grad outside the vmap, which takes one step for all of them."
            )
        # One call serves, with vmap's axis as one more axis of shards. The token has none.
        results = bind(*leaves[:shared], *batch_first(leaves[shared:], axes[shared:], size))
        return results, [None] + [0] * (len(results) - 1)


def _check_size(id_batches: Sequence[IdBatch]) -> None:
    ids = sum(id_batch.ids.size for id_batch in id_batches)
    bags = sum(id_batch.offsets.size for id_batch in id_batches if id_batch.offsets is not None)
    # Sizes are symbolic in some exports.
    if isinstance(ids + bags, int) and max(ids, bags) > MAX_IDS:
        raise ValueError(
            f"one call takes at most {MAX_IDS:,} ids and as many bags, not {max(ids, bags):,}. "
            "Use a smaller batch."
        )


@_Kernel
def lookup(layout: Layout, stacks: Stacks, hyper: Any, id_batches: Sequence[IdBatch]) -> Any:
    """A token, and each part's output. An update that takes the token runs after this read."""
    _check_size(id_batches)
    return float32(1), tuple(id_batch.output_type(layout) for id_batch in id_batches)


@_Kernel
def weight_grad(
    layout: Layout,
    stacks: Stacks,
    hyper: Any,
    id_batches: Sequence[IdBatch],
    cotangents: Sequence[Any],
) -> Any:
    """A token, and the gradient of each part's per-id weights."""
    return float32(1), tuple(float32(*id_batch.ids.shape) for id_batch in id_batches)


@_Kernel
def update(
    layout: Layout,
    stacks: Stacks,
    hyper: Any,
    id_batches: Sequence[IdBatch],
    cotangents: Sequence[Any],
    token: Any,
) -> Any:
    """Counts of faults by table, and the new stacks. A part with no cotangent is only checked."""
    _check_size(id_batches)
    return jax.ShapeDtypeStruct((len(layout.tables), len(bounds_check.KINDS)), jnp.int32), stacks


@_Kernel
def norm(
    layout: Layout,
    stacks: Stacks,
    hyper: Any,
    id_batches: Sequence[IdBatch],
    cotangents: Sequence[Any],
) -> Any:
    """The squared norm of the gradient of these stacks, which hold no arrays."""
    _check_size(id_batches)
    return float32()


@_Kernel
def count(
    layout: Layout, step: Any, counters: Sequence[Any], bounds_errors: Any, taken: Any
) -> Any:
    """The counters after an update, as `_counter.after_update` gives them."""
    return step, counters


@_Kernel
def put(layout: Layout, arrays: Any, rows: Any, new: Any, token: Any) -> Any:
    """Sets distinct rows of some arrays to stored values, in place. It skips any past the end."""
    return arrays


@_Kernel
def move(layout: Layout, arrays: Any, rows: Any, sources: Any, source_rows: Any) -> Any:
    """Likewise, from chosen rows of other arrays. Either side may be in host memory."""
    return arrays


@_Kernel
def fill(layout: Layout, fills: Any, *, shape: tuple[int, ...]) -> Any:
    """A new array, from rows of Fill in ffi/common/random.h."""
    return float32(*shape)


@_Kernel
def zeros(layout: Layout, *, like: jax.ShapeDtypeStruct) -> Any:
    return like
