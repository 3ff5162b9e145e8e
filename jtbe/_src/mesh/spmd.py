"""Runs a function on each device's share: in a `shard_map`, or in the user's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jtbe._src.base.types import Axes
from jtbe._src.inputs.csr import Part
from jtbe._src.layout.placements import Grid
from jtbe._src.layout.structure import Layout

_T = TypeVar("_T")


def is_manual(grid: Grid | None) -> bool:
    """Whether this is inside a `shard_map` over the grid, so that arrays are one device's."""
    current = jax.sharding.get_abstract_mesh()
    if grid is None or not current.manual_axes:
        return False
    if {axis: current.shape[axis] for axis in current.manual_axes} != dict(grid.mesh.shape):
        raise ValueError(
            f"these tables lie on the mesh {dict(grid.mesh.shape)}, but the shard_map around them "
            f"is over the axes {current.manual_axes} of {dict(current.shape)}. Map over all of "
            "their mesh, or use them outside it."
        )
    return True


def _varying(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def _checks_varying(grid: Grid) -> bool:
    return bool(_varying(jax.lax.axis_index(grid.axes[0])))


# JAX cannot tell that replicas which take the same step stay equal, and has no cast that says so.
_declare_p = Primitive("jtbe_declare_varying")
_declare_p.def_impl(lambda x, *, axes: x)
_declare_p.def_abstract_eval(
    lambda x, *, axes: x.update(
        sharding=jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P()),
        manual_axis_type=x.manual_axis_type.update(varying=axes),
    )
)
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


def _explicit(grid: Grid, spec: jax.P) -> jax.NamedSharding:
    """The part of a sharding that belongs to an array's type."""
    entries = [jax.tree.leaves(entry) for entry in spec]
    kept = (tuple(a for a in entry if a in grid.mesh.explicit_axes) or None for entry in entries)
    return jax.NamedSharding(grid.mesh, jax.P(*kept))


def typed(grid: Grid | None, specs: Any, tree: _T) -> _T:
    """Gives arrays the types that these specs call for, on any kind of mesh."""

    def vary(spec: jax.P, x: Any) -> Any:
        if extra := _varying(x) - _named(spec):
            raise ValueError(
                f"an input differs along mesh axis {min(extra)!r}, but the tables have "
                f"batch_axes={grid.batch_axes}. Add that axis, or do not split the batch over it."  # type: ignore[union-attr]
            )
        missing = tuple(sorted(_named(spec) - _varying(x)))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    if grid is not None and is_manual(grid):
        return _map(vary, specs, tree) if _checks_varying(grid) else tree
    if grid is None or not grid.mesh.explicit_axes:
        return tree
    return _map(lambda spec, x: jax.sharding.reshard(x, _explicit(grid, spec)), specs, tree)


def run(grid: Grid | None, function: Callable[..., _T], args: Any, specs: Any, out: Any) -> _T:
    """Calls `function(*args)` on each device. Its results must be as equal as `out` says."""
    if grid is None:
        return function(*args)
    if not is_manual(grid):
        mapped = jax.shard_map(
            function, mesh=grid.mesh, in_specs=specs, out_specs=out, check_vma=False
        )
        return mapped(*typed(grid, specs, args))
    if not _checks_varying(grid):
        return function(*args)
    results = function(*_per_device(grid, args))
    return _map(lambda spec, x: _declare(_named(spec), x), out, results)


def _per_device(grid: Grid, tree: _T) -> _T:
    if not _checks_varying(grid):
        return tree
    return jax.tree.map(functools.partial(_declare, frozenset(grid.axes)), tree)


def repeat_while(grid: Grid, condition: Callable[[_T], Any], body: Callable[[_T], _T], x: _T) -> _T:
    """A loop, which may hold collectives: every device must give the same condition."""
    return jax.lax.while_loop(condition, lambda x: _per_device(grid, body(x)), _per_device(grid, x))


def in_chunks(
    grid: Grid, count: Any, chunk: int, bound: int, body: Callable[[Any, _T], _T], x: _T
) -> _T:
    """Calls `body(start, x)` until every device has covered its `count`, of at most `bound`."""
    if chunk >= bound:
        return body(0, x)
    end = jax.lax.pmax(count, grid.axes)
    loop = repeat_while(
        grid, lambda s: s[0] < end, lambda s: (s[0] + chunk, body(*s)), (jnp.int32(0), x)
    )
    return loop[1]


def index(axes: Axes) -> Any:
    return jax.lax.axis_index(axes) if axes else jnp.int32(0)


def split_axes(grid: Grid, part: Part) -> Axes:
    """The mesh axes over which a part's examples are divided. None, if they do not divide."""
    if is_manual(grid):
        return grid.batch_axes
    count = part.ids.shape[part.example_axis] if part.example_axis else 0
    return grid.batch_axes if count and count % grid.size(grid.batch_axes) == 0 else ()


def part_specs(grid: Grid | None, parts: Sequence[Part]) -> tuple[jax.P, ...]:
    """One for each part, which serves for all its arrays and for its output."""

    def spec(part: Part) -> jax.P:
        if grid is None or not (axes := split_axes(grid, part)):
            return jax.P()
        return jax.P(*[None] * (part.ids.ndim + part.example_axis), axes)

    return tuple(map(spec, parts))


def like_parts(layout: Layout, parts: Sequence[Part], arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Gives something of each part's, such as its output, the types that a lookup would."""
    return typed(layout.grid, part_specs(layout.grid, parts), tuple(arrays))


def by_example(grid: Grid | None, part: Part, output: Any) -> Any:
    """Splits the pooled output of a flat part too, as a model's other arrays are."""
    if grid is None or is_manual(grid) or part.example_axis or output.ndim < 2 or not part.pooled:
        return output
    divides = len(output) % grid.size(grid.batch_axes) == 0
    return typed(grid, jax.P(grid.batch_axes), output) if divides else output


def stack_specs(layout: Layout, stacks: Any) -> dict[str, dict[str, jax.P]]:
    return {key: {name: layout.stacks[key].spec(name) for name in stacks[key]} for key in stacks}


def replicated(grid: Grid | None, tree: _T) -> _T:
    """Puts small arrays where a step leaves them, so that the next one is not compiled anew."""
    if grid is None or is_manual(grid):
        return tree
    everywhere = jax.NamedSharding(grid.mesh, jax.P())
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        return typed(grid, jax.P(), tree)
    return jax.device_put(tree, everywhere)
