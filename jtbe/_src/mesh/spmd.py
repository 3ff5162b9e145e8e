"""Runs a function on each device's share: in a `shard_map`, or in the user's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jtbe._src.base import jax_compat
from jtbe._src.base.types import Axes
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.structure import Layout

_T = TypeVar("_T")


def is_manual(mesh_config: MeshConfig | None) -> bool:
    """Whether this is inside a `shard_map` over the grid, so that arrays are one device's."""
    current = jax.sharding.get_abstract_mesh()
    if mesh_config is None or not current.manual_axes:
        return False
    if {axis: current.shape[axis] for axis in current.manual_axes} != dict(mesh_config.mesh.shape):
        raise ValueError(
            f"these tables lie on the mesh {dict(mesh_config.mesh.shape)}, but the shard_map around them "
            f"is over the axes {current.manual_axes} of {dict(current.shape)}. Map over all of "
            "their mesh, or use them outside it."
        )
    return True


def _varying(x: Any) -> frozenset[str]:
    return jax_compat.varying_axes(jax.typeof(x))


def _checks_varying(mesh_config: MeshConfig) -> bool:
    return bool(_varying(jax.lax.axis_index(mesh_config.axes[0])))


# JAX cannot tell that replicas which take the same step stay equal, and has no cast that says so.
_declare_p = Primitive("jtbe_declare_varying")
_declare_p.def_impl(lambda x, *, axes: x)
_declare_p.def_abstract_eval(jax_compat.with_varying_axes)
mlir.register_lowering(_declare_p, lambda ctx, x, *, axes: [x])
batching.primitive_batchers[_declare_p] = lambda xs, dims, axes: (_declare(axes, *xs), dims[0])


def _declare(axes: frozenset[str], x: Any) -> Any:
    return x if _varying(x) == axes else _declare_p.bind(x, axes=axes)


def _named(spec: jax.P) -> frozenset[str]:
    return frozenset(jax.tree.leaves(tuple(spec)))


def _map(function: Callable[[jax.P, Any], Any], specs: Any, tree: _T) -> _T:
    """`specs` is a prefix of `tree`."""
    return jax.tree.map(
        lambda spec, node: jax.tree.map(functools.partial(function, spec), node), specs, tree
    )


def _explicit(mesh_config: MeshConfig, spec: jax.P) -> jax.NamedSharding:
    """The part of a sharding that belongs to an array's type."""
    entries = [jax.tree.leaves(entry) for entry in spec]
    kept = (
        tuple(a for a in entry if a in mesh_config.mesh.explicit_axes) or None for entry in entries
    )
    return jax.NamedSharding(mesh_config.mesh, jax.P(*kept))


def typed(mesh_config: MeshConfig | None, specs: Any, tree: _T) -> _T:
    """Gives arrays the types that these specs call for, on any kind of mesh."""

    def vary(spec: jax.P, x: Any) -> Any:
        if extra := _varying(x) - _named(spec):
            raise ValueError(
                f"an input differs along mesh axis {min(extra)!r}, but the tables have "
                f"batch_axes={mesh_config.batch_axes}. Add that axis, or do not split the batch over it."  # type: ignore[union-attr]
            )
        missing = tuple(sorted(_named(spec) - _varying(x)))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    if mesh_config is not None and is_manual(mesh_config):
        return _map(vary, specs, tree) if _checks_varying(mesh_config) else tree
    if mesh_config is None or not mesh_config.mesh.explicit_axes:
        return tree
    return _map(lambda spec, x: jax.sharding.reshard(x, _explicit(mesh_config, spec)), specs, tree)


def run(
    mesh_config: MeshConfig | None, function: Callable[..., _T], args: Any, specs: Any, out: Any
) -> _T:
    """Calls `function(*args)` on each device. Its results must be as equal as `out` says."""
    if mesh_config is None:
        return function(*args)
    if not is_manual(mesh_config):
        mapped = jax.shard_map(
            function, mesh=mesh_config.mesh, in_specs=specs, out_specs=out, check_vma=False
        )
        return mapped(*typed(mesh_config, specs, args))
    if not _checks_varying(mesh_config):
        return function(*args)
    results = function(*_per_device(mesh_config, args))
    return _map(lambda spec, x: _declare(_named(spec), x), out, results)


def _per_device(mesh_config: MeshConfig, tree: _T) -> _T:
    if not _checks_varying(mesh_config):
        return tree
    return jax.tree.map(functools.partial(_declare, frozenset(mesh_config.axes)), tree)


def repeat_while(
    mesh_config: MeshConfig, condition: Callable[[_T], Any], body: Callable[[_T], _T], x: _T
) -> _T:
    """A loop, which may hold collectives: every device must give the same condition."""
    return jax.lax.while_loop(
        condition, lambda x: _per_device(mesh_config, body(x)), _per_device(mesh_config, x)
    )


def in_chunks(
    mesh_config: MeshConfig,
    count: Any,
    chunk: int,
    bound: int,
    body: Callable[[Any, _T], _T],
    x: _T,
) -> _T:
    """Calls `body(start, x)` until every device has covered its `count`, of at most `bound`."""
    if chunk >= bound:
        return body(0, x)
    end = jax.lax.pmax(count, mesh_config.axes)
    loop = repeat_while(
        mesh_config, lambda s: s[0] < end, lambda s: (s[0] + chunk, body(*s)), (jnp.int32(0), x)
    )
    return loop[1]


def index(axes: Axes) -> Any:
    return jax.lax.axis_index(axes) if axes else jnp.int32(0)


def split_axes(mesh_config: MeshConfig, id_batch: IdBatch) -> Axes:
    """The mesh axes over which a part's examples are divided. None, if they do not divide."""
    if is_manual(mesh_config):
        return mesh_config.batch_axes
    count = id_batch.ids.shape[id_batch.example_axis] if id_batch.example_axis else 0
    return (
        mesh_config.batch_axes
        if count and count % mesh_config.size(mesh_config.batch_axes) == 0
        else ()
    )


def id_batch_specs(
    mesh_config: MeshConfig | None, id_batches: Sequence[IdBatch]
) -> tuple[jax.P, ...]:
    """One for each part, which serves for all its arrays and for its output."""

    def spec(id_batch: IdBatch) -> jax.P:
        if mesh_config is None or not (axes := split_axes(mesh_config, id_batch)):
            return jax.P()
        return jax.P(*[None] * (id_batch.ids.ndim + id_batch.example_axis), axes)

    return tuple(map(spec, id_batches))


def like_id_batches(
    layout: Layout, id_batches: Sequence[IdBatch], arrays: Sequence[Any]
) -> tuple[Any, ...]:
    """Gives something of each part's, such as its output, the types that a lookup would."""
    return typed(layout.mesh_config, id_batch_specs(layout.mesh_config, id_batches), tuple(arrays))


def by_example(mesh_config: MeshConfig | None, id_batch: IdBatch, output: Any) -> Any:
    """Splits the pooled output of a flat part too, as a model's other arrays are."""
    if (
        mesh_config is None
        or is_manual(mesh_config)
        or id_batch.example_axis
        or output.ndim < 2
        or not id_batch.pooled
    ):
        return output
    divides = len(output) % mesh_config.size(mesh_config.batch_axes) == 0
    return typed(mesh_config, jax.P(mesh_config.batch_axes), output) if divides else output


def stack_specs(layout: Layout, stacks: Any) -> dict[str, dict[str, jax.P]]:
    return {key: {name: layout.stacks[key].spec(name) for name in stacks[key]} for key in stacks}


def replicated(mesh_config: MeshConfig | None, tree: _T) -> _T:
    """Puts small arrays where a step leaves them, so that the next one is not compiled anew."""
    if mesh_config is None or is_manual(mesh_config):
        return tree
    everywhere = jax.NamedSharding(mesh_config.mesh, jax.P())
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        return typed(mesh_config, jax.P(), tree)
    return jax.device_put(tree, everywhere)
