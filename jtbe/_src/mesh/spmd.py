"""Runs a function on each device's share of some arrays: in a `shard_map`, or in the user's own.

Without a mesh, each function here does the obvious thing on one device. Wherever `specs` go with a
pytree of arrays, they are a pytree of `PartitionSpec` that is a prefix of it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jtbe._src.base import jax_compat, tracing
from jtbe._src.base.types import Arrays, Axes
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import loop_fences

_T = TypeVar("_T")


def is_manual(mesh_config: MeshConfig | None) -> bool:
    """Returns whether this is inside a `shard_map` over the mesh, where arrays are one device's."""
    current = jax.sharding.get_abstract_mesh()
    if mesh_config is None or not current.manual_axes:
        return False
    shape = dict(mesh_config.mesh.shape)
    if {axis: current.shape[axis] for axis in current.manual_axes} != shape:
        raise ValueError(
            f"these tables lie on the mesh {shape}, but the shard_map around them "
            f"is over the axes {current.manual_axes} of {dict(current.shape)}. Map over all of "
            "their mesh, or use them outside it."
        )
    return True


def index(axes: Axes) -> jax.Array:
    """Returns this device's index along some mesh axes, taken as one. With none, it is 0."""
    return jax.lax.axis_index(axes) if axes else jnp.int32(0)


def _varying(array: jax.Array) -> frozenset[str]:
    """Returns the mesh axes along which JAX takes an array to differ between devices."""
    return jax_compat.varying_axes(jax.typeof(array))


def _tracks_varying(mesh_config: MeshConfig) -> bool:
    """Returns whether the enclosing `shard_map` has `check_vma=True`."""
    return bool(_varying(jax.lax.axis_index(mesh_config.axes[0])))


# An identity that sets the axes along which an array varies. JAX cannot tell that replicas which
# take the same step stay equal, and has no cast that says so.
_declare_varying_p = Primitive("jtbe_declare_varying")


def _declare_varying(axes: frozenset[str], array: jax.Array) -> jax.Array:
    return array if _varying(array) == axes else _declare_varying_p.bind(array, axes=axes)


def _batch_declare_varying(
    arrays: Sequence[jax.Array], batch_axes: Sequence[int], *, axes: frozenset[str]
) -> tuple[jax.Array, int]:
    return _declare_varying(axes, arrays[0]), batch_axes[0]


_declare_varying_p.def_impl(lambda array, *, axes: array)
_declare_varying_p.def_abstract_eval(jax_compat.with_varying_axes)
mlir.register_lowering(_declare_varying_p, lambda context, array, *, axes: [array])
batching.primitive_batchers[_declare_varying_p] = _batch_declare_varying


def _axes_in(spec: jax.P) -> frozenset[str]:
    return frozenset(jax.tree.leaves(tuple(spec)))


def _map_with_specs(
    function: Callable[[jax.P, jax.Array], jax.Array], specs: object, tree: _T
) -> _T:
    """Returns the pytree with `function(spec, array)` in place of each array."""

    def map_subtree(spec: jax.P, subtree: object) -> object:
        return jax.tree.map(functools.partial(function, spec), subtree)

    return jax.tree.map(map_subtree, specs, tree)


def _resharded(mesh_config: MeshConfig, spec: jax.P, array: jax.Array) -> jax.Array:
    """Reshards an array along the explicit axes of a spec, which belong to an array's type."""
    entries = []
    for entry in spec:
        explicit = [a for a in jax.tree.leaves(entry) if a in mesh_config.mesh.explicit_axes]
        entries.append(tuple(explicit) or None)
    return jax.sharding.reshard(array, jax.NamedSharding(mesh_config.mesh, jax.P(*entries)))


def _made_varying(mesh_config: MeshConfig, spec: jax.P, array: jax.Array) -> jax.Array:
    """Casts an array in a user's `shard_map` to vary along the axes of a spec, and no others."""
    if extra := _varying(array) - _axes_in(spec):
        raise ValueError(
            f"an input differs along mesh axis {min(extra)!r}, but the tables have "
            f"batch_axes={mesh_config.batch_axes}. Add that axis, or do not split the batch over "
            "it."
        )
    missing = tuple(sorted(_axes_in(spec) - _varying(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def typed(mesh_config: MeshConfig | None, specs: object, tree: _T) -> _T:
    """Gives arrays the types that these specs call for, on any kind of mesh."""
    if mesh_config is None:
        return tree
    if is_manual(mesh_config):
        if not _tracks_varying(mesh_config):
            return tree
        return _map_with_specs(functools.partial(_made_varying, mesh_config), specs, tree)
    if not mesh_config.mesh.explicit_axes:
        return tree
    return _map_with_specs(functools.partial(_resharded, mesh_config), specs, tree)


def varying_everywhere(mesh_config: MeshConfig | None, tree: _T) -> _T:
    """Declares that arrays differ between all devices, so that any of them can be combined."""
    if mesh_config is None or not _tracks_varying(mesh_config):
        return tree
    return jax.tree.map(functools.partial(_declare_varying, frozenset(mesh_config.axes)), tree)


def run(
    mesh_config: MeshConfig | None,
    function: Callable[..., _T],
    args: Sequence[object],
    in_specs: object,
    out_specs: object,
) -> _T:
    """Calls `function(*args)` on each device. Its results must be as equal as `out_specs` say."""
    if mesh_config is None:
        return function(*args)
    loop_fences.install()
    if not is_manual(mesh_config):
        mapped = jax.shard_map(
            function, mesh=mesh_config.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return mapped(*typed(mesh_config, in_specs, args))
    if not _tracks_varying(mesh_config):
        return function(*args)
    results = function(*varying_everywhere(mesh_config, args))
    return _map_with_specs(
        lambda spec, array: _declare_varying(_axes_in(spec), array), out_specs, results
    )


def without_empty_operands(tree: _T) -> _T:
    """Makes a device's empty arrays anew. JAX 0.11.2's partitioner crashes if one is used."""
    return jax.tree.map(lambda array: array if array.size else jnp.zeros_like(array), tree)


def stack_specs(
    layout: Layout, stacks: Mapping[str, Mapping[str, object]]
) -> dict[str, dict[str, jax.P]]:
    """Returns the spec of each of these stacks' arrays."""
    return {key: {name: layout.stacks[key].spec(name) for name in stacks[key]} for key in stacks}


def run_on_stack(
    layout: Layout,
    key: str,
    function: Callable[..., _T],
    arrays: Arrays,
    *replicated_args: object,
    out_specs: object = None,
) -> _T:
    """Calls `function(arrays, *replicated_args)` on each device, with its share of a stack.

    Unless there are `out_specs`, the function returns new versions of the arrays.
    """
    specs = stack_specs(layout, {key: arrays})[key]
    in_specs = specs, *(jax.P() for _ in replicated_args)
    out_specs = specs if out_specs is None else out_specs
    return run(layout.mesh_config, function, (arrays, *replicated_args), in_specs, out_specs)


@jax.named_scope("jtbe.rounds")
def repeat_while(
    mesh_config: MeshConfig | None,
    condition: Callable[[_T], jax.Array],
    body: Callable[[_T], _T],
    state: _T,
) -> _T:
    """Runs a loop. If it holds collectives, every device must give the same condition."""

    def typed_body(state: _T) -> _T:
        return varying_everywhere(mesh_config, body(state))

    return jax.lax.while_loop(condition, typed_body, varying_everywhere(mesh_config, state))


def in_chunks(
    mesh_config: MeshConfig,
    count: jax.Array,
    chunk: int,
    bound: int,
    body: Callable[[jax.Array | int, _T], _T],
    state: _T,
) -> _T:
    """Calls `body(start, state)` for a new state, until every device has covered its items.

    Args:
      count: how many items this device has.
      chunk: how many a call covers.
      bound: the most that any device can have.
    """
    if chunk >= bound:
        return body(0, state)
    end = jax.lax.pmax(count, mesh_config.axes)

    def has_items_left(carry: tuple[jax.Array, _T]) -> jax.Array:
        start, _ = carry
        return start < end

    def take_chunk(carry: tuple[jax.Array, _T]) -> tuple[jax.Array, _T]:
        start, state = carry
        return start + chunk, body(start, state)

    _, state = repeat_while(mesh_config, has_items_left, take_chunk, (jnp.int32(0), state))
    return state


def replicated(mesh_config: MeshConfig | None, tree: _T) -> _T:
    """Puts small arrays where a step leaves them, so that the next step is not compiled anew."""
    if mesh_config is None or is_manual(mesh_config):
        return tree
    if tracing.is_traced(tree):
        return typed(mesh_config, jax.P(), tree)
    return jax.device_put(tree, jax.NamedSharding(mesh_config.mesh, jax.P()))


def split_axes(mesh_config: MeshConfig | None, id_batch: IdBatch) -> Axes:
    """Returns the mesh axes that split an id batch's examples: none, if they do not divide."""
    if mesh_config is None:
        return ()
    if is_manual(mesh_config):
        return mesh_config.batch_axes
    examples = id_batch.ids.shape[id_batch.example_axis] if id_batch.example_axis else 0
    divides = examples > 0 and examples % mesh_config.size(mesh_config.batch_axes) == 0
    return mesh_config.batch_axes if divides else ()


def id_batch_specs(
    mesh_config: MeshConfig | None, id_batches: Sequence[IdBatch]
) -> tuple[jax.P, ...]:
    """Returns a spec for each id batch, which serves for all its arrays and for its output."""

    def spec(id_batch: IdBatch) -> jax.P:
        axes = split_axes(mesh_config, id_batch)
        if not axes:
            return jax.P()
        leading_axes = [None] * (id_batch.ids.ndim + id_batch.example_axis)
        return jax.P(*leading_axes, axes)

    return tuple(spec(id_batch) for id_batch in id_batches)


def like_id_batches(
    layout: Layout, id_batches: Sequence[IdBatch], values: Sequence[_T]
) -> tuple[_T, ...]:
    """Gives something of each id batch's, such as its output, the types that a lookup would."""
    return typed(layout.mesh_config, id_batch_specs(layout.mesh_config, id_batches), tuple(values))


def by_example(mesh_config: MeshConfig | None, id_batch: IdBatch, output: jax.Array) -> jax.Array:
    """Splits the pooled output of an id batch with no shard axis, as a model's other arrays are."""
    if mesh_config is None or is_manual(mesh_config):
        return output
    if id_batch.example_axis or not id_batch.pooled or output.ndim < 2:
        return output
    divides = len(output) % mesh_config.size(mesh_config.batch_axes) == 0
    return typed(mesh_config, jax.P(mesh_config.batch_axes), output) if divides else output
