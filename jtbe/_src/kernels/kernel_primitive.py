"""Turns a method of `Backend` into a JAX primitive whose operands and results are pytrees.

The backend is chosen when a program is lowered, so one traced function serves any platform.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef

from jtbe._src.base import jax_compat
from jtbe._src.kernels import backend_registry, host_memory
from jtbe._src.layout.structure import Layout

_Operands = ParamSpec("_Operands")
_Results = TypeVar("_Results")


class UnderVmap(enum.Enum):
    """What a kernel does under `vmap`."""

    # It runs once for each member of the batch.
    LOOPS = enum.auto()
    # The other two are for kernels whose first two operands are stacks and hyperparameters. If
    # those are batched, as in an ensemble, they loop too. If all members share them:
    ADDS_SHARD_AXIS = enum.auto()  # One call serves, with vmap's axis as one more axis of shards.
    RAISES = enum.auto()


def batch_first(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], size: int
) -> list[jax.Array]:
    """Returns the arrays with vmap's axis in front. Those that lack it are broadcast."""
    return [
        jnp.broadcast_to(array, (size, *array.shape))
        if axis is None
        else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, axes, strict=True)
    ]


def batch_size(arrays: Sequence[jax.Array], axes: Sequence[int | None]) -> int:
    """Returns the size of vmap's axis, which at least one of the arrays has."""
    pairs = zip(arrays, axes, strict=True)
    return next(array.shape[axis] for array, axis in pairs if axis is not None)


def _is_on_host(value: object) -> bool:
    """Returns whether an operand lies in host memory. As a result, it is written there in place."""
    return isinstance(value, jax.core.ShapedArray) and value.memory_space == jax.memory.Space.Host


class Kernel(Generic[_Operands, _Results]):
    """A primitive that runs the `Backend` method of the same name.

    Args:
      signature: a function with that method's name and arguments, which returns the shapes of its
        results. The layout and any keyword arguments are static.
      under_vmap: what it does there.
    """

    def __init__(
        self, signature: Callable[Concatenate[Layout, _Operands], _Results], under_vmap: UnderVmap
    ) -> None:
        self._name, self._under_vmap = signature.__name__, under_vmap
        self._result_shapes: Callable[..., object] = signature
        self.primitive = Primitive(f"jtbe_{self._name}")
        self.primitive.multiple_results = True
        self.primitive.def_abstract_eval(self._abstract_eval)
        self.primitive.def_impl(self._run_now)
        mlir.register_lowering(self.primitive, self._lower)
        batching.primitive_batchers[self.primitive] = self._batch

    def __call__(
        self, layout: Layout, /, *operands: _Operands.args, **static: _Operands.kwargs
    ) -> _Results:
        leaves, tree = jax.tree.flatten(operands)
        results = self.primitive.bind(*leaves, layout=layout, tree=tree, **static)
        shapes = self._result_shapes(layout, *operands, **static)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _abstract_eval(
        self, *avals: jax.core.ShapedArray, layout: Layout, tree: PyTreeDef, **static: object
    ) -> list[jax.core.ShapedArray]:
        shapes = self._result_shapes(layout, *jax.tree.unflatten(tree, avals), **static)
        results = []
        for shape in jax.tree.leaves(shapes):
            memory = jax.memory.Space.Host if _is_on_host(shape) else jax.memory.Space.Device
            results.append(jax.core.ShapedArray(shape.shape, shape.dtype, memory_space=memory))
        # In a shard_map, results differ between the devices that any operand does.
        varying = frozenset().union(*map(jax_compat.varying_axes, avals))
        if not varying:
            return results
        return [jax_compat.with_varying_axes(result, varying) for result in results]

    def _run_now(self, *leaves: jax.Array, **params: object) -> Sequence[jax.Array]:
        # Callers are jitted, so only jax.disable_jit leads here.
        with jax.disable_jit(False):
            return jax.jit(functools.partial(self.primitive.bind, **params))(*leaves)

    def _lower(
        self,
        context: mlir.LoweringRuleContext,
        *operands: ir.Value,
        layout: Layout,
        tree: PyTreeDef,
        **static: object,
    ) -> Sequence[ir.Value]:
        platforms = jax_compat.lowering_platforms(context)
        if any(map(_is_on_host, context.avals_in)):
            host_memory.check_backend(layout.backend, platforms)
        host_memory.check_program(layout, jax_compat.lowering_module(context))
        for_export = jax_compat.is_lowering_for_export(context)
        method = getattr(backend_registry.select(layout.backend, platforms, for_export), self._name)

        def run(*leaves: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(method(layout, *jax.tree.unflatten(tree, leaves), **static))

        results = mlir.lower_fun(run, multiple_results=True)(context, *operands)
        jax_compat.name_ffi_calls("jtbe_", self.primitive.name)
        return results

    def _batch(
        self,
        leaves: Sequence[jax.Array],
        axes: Sequence[int | None],
        *,
        tree: PyTreeDef,
        **params: object,
    ) -> tuple[Sequence[jax.Array], list[int | None]]:
        bind = functools.partial(self.primitive.bind, tree=tree, **params)
        size = batch_size(leaves, axes)
        shared = len(jax.tree.leaves(jax.tree.unflatten(tree, leaves)[:2]))
        is_ensemble = any(axis is not None for axis in axes[:shared])
        if self._under_vmap is UnderVmap.LOOPS or is_ensemble:
            results = jax.lax.map(lambda member: bind(*member), batch_first(leaves, axes, size))
            return results, [0 for _ in results]
        if self._under_vmap is UnderVmap.RAISES:
            raise ValueError(
                "an update under vmap would give each example its own copy of the tables. Use "
                "jtbe.value_and_grad outside the vmap, which takes one step for all of them."
            )
        token, *outputs = bind(*leaves[:shared], *batch_first(leaves[shared:], axes[shared:], size))
        return [token, *outputs], [None, *(0 for _ in outputs)]


def kernel(
    under_vmap: UnderVmap = UnderVmap.LOOPS,
) -> Callable[[Callable[Concatenate[Layout, _Operands], _Results]], Kernel[_Operands, _Results]]:
    """Returns a decorator that makes a `Kernel` from its signature."""
    return lambda signature: Kernel(signature, under_vmap)


def result(shape: Sequence[int], dtype: jax.typing.DTypeLike = jnp.float32) -> Any:
    """Returns what stands for an array among the results of a kernel's signature."""
    return jax.ShapeDtypeStruct(tuple(shape), dtype)
