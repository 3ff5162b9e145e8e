"""`DenseEmbeddingBag`: the same kernels, with ordinary gradients."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.interpreters import ad

from jtbe import _counter, _hyper, _init, _kernels, _parts, _stacking, _transfers
from jtbe._layout import Layout
from jtbe._mesh import spmd
from jtbe._optimizer import ASCENT
from jtbe._parts import Inputs, Part
from jtbe._placement import axes_of
from jtbe._specs import FeatureSpec, TableSpec


def _quiet(layout: Layout) -> Layout:
    """For calls after the lookup, which has reported any bad input."""
    return dataclasses.replace(layout, bounds="ignore")


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def _jvp(primals: Any, tangents: Any, *, layout: Layout, tree: Any) -> tuple[Any, Any]:
    """A lookup is linear in its tables, and in its per-id weights."""
    token, *outputs = _kernels.lookup.primitive.bind(*primals, layout=layout, tree=tree)
    stacks, hyper, parts = tree.unflatten(primals)
    stack_dots, _, part_dots = tree.unflatten(tangents)
    dots: list[Any] = [None] * len(parts)
    tables_move = not all(map(_is_zero, jax.tree.leaves(stack_dots, is_leaf=_is_zero)))
    weighted = [
        i
        for i, dot in enumerate(part_dots)
        if dot.weights is not None and not _is_zero(dot.weights)
    ]
    term_layout = _quiet(layout)
    if tables_move and weighted:
        # Two terms are added in float32, so that their sum is rounded only once.
        term_layout = dataclasses.replace(term_layout, output_dtype=jnp.dtype(jnp.float32))
    if tables_move:
        if not layout.is_plain_array:
            raise TypeError(
                "the output of jtbe.vjp cannot be differentiated with respect to the tables. Use "
                "its pullback, or jtbe.lookup under jtbe.value_and_grad."
            )
        stack_dots = {
            k: {"weight": ad.instantiate_zeros(a["weight"])} for k, a in stack_dots.items()
        }
        dots = list(_kernels.lookup(term_layout, stack_dots, hyper, parts)[1])
    for i in weighted:
        moved = dataclasses.replace(parts[i], weights=part_dots[i].weights)
        (term,) = _kernels.lookup(term_layout, stacks, hyper, [moved])[1]
        dots[i] = term if dots[i] is None else dots[i] + term
    results = [token, *outputs]
    return results, [
        ad.Zero(jax.typeof(y)) if dot is None else dot.astype(y.dtype)
        for y, dot in zip(results, [None, *dots], strict=True)
    ]


def _transpose(cotangents: Any, *operands: Any, layout: Layout, tree: Any) -> list[Any]:
    stacks, hyper, parts = tree.unflatten(operands)
    cotangents = [None if _is_zero(y) else y for y in cotangents[1:]]
    grads: dict[int, Any] = {}
    if ad.is_undefined_primal(parts[0].weights):
        (part,), (y,) = parts, cotangents
        if y is not None:
            bare = dataclasses.replace(part, weights=None)
            (grads[id(part.weights)],) = _kernels.weight_grad(layout, stacks, hyper, [bare], [y])[1]
    else:
        zeros = {key: _init.zeros(layout, layout.stacks[key].arrays) for key in stacks}
        unset = jnp.zeros((len(layout.tables), 2), jnp.float32)
        hyper = _hyper.current(layout, _counter.zeros(), unset, None, None)
        _, summed = _kernels.update(layout, zeros, hyper, parts, cotangents, jnp.zeros(1, "f4"))
        grads = {id(stacks[key]["weight"]): summed[key]["weight"] for key in stacks}
    return [grads.get(id(x)) if ad.is_undefined_primal(x) else None for x in operands]


# jtbe.lookup is under a custom_vjp, and never comes here.
ad.primitive_jvps[_kernels.lookup.primitive] = _jvp
ad.primitive_transposes[_kernels.lookup.primitive] = _transpose


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("jtbe.lookup")
def _read(layout: Layout, weights: Mapping[str, Any], parts: Sequence[Part]) -> Sequence[Any]:
    stacks = {layout.tables[name].stack: {"weight": weight} for name, weight in weights.items()}

    def local(stacks: Any, parts: Sequence[Part]) -> Sequence[Any]:
        return _kernels.lookup(layout, stacks, _hyper.fixed(layout), parts)[1]

    specs = spmd.part_specs(layout.grid, parts)
    return spmd.run(layout.grid, local, (stacks, parts), (jax.P(), specs), specs)


class DenseEmbeddingBag(nnx.Module):
    """The lookup of `EmbeddingBag` over ordinary parameters, which any optax optimizer trains.

    Each table is an `nnx.Param` `[rows, dim]` in `.weights`, by name, with a dense gradient under
    `nnx.grad`, or beside an `EmbeddingBag` under `jtbe.value_and_grad`. There is no second
    derivative. A step costs what the tables cost, so it suits small ones. The specs must be
    float32, with no optimizer. On a mesh, they are replicated.

    Example:
      >>> embed = jtbe.DenseEmbeddingBag({"genre": jtbe.TableSpec(20, 8)}, rngs=nnx.Rngs(0))
      >>> grads = nnx.grad(lambda m: m({"genre": jnp.array([[3, 7]])})["genre"].sum())(embed)
      >>> grads["weights"]["genre"].shape
      (20, 8)
    """

    @_transfers.explicit()
    def __init__(
        self,
        tables: Mapping[str, TableSpec],
        features: Mapping[str, FeatureSpec | str] | None = None,
        *,
        output_dtype: Any = jnp.float32,
        bounds: str = "warn",
        backend: str = "auto",
        mesh: Any = None,
        batch_axes: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        grid = _init.check_placement(backend, mesh, batch_axes, jnp.float32)
        entries = {n: e._replace(alone=True) for n, e in _stacking.entries(tables, ASCENT).items()}
        for name, spec in tables.items():
            if (
                spec.optimizer is not None
                or spec.dtype != jnp.float32
                or any(axes_of(spec.sharding))
                or spec.memory != "device"
            ):
                raise ValueError(
                    f"table {name!r} of a DenseEmbeddingBag must be float32 and have no "
                    "optimizer, sharding or host memory, since optax trains it. For those, use "
                    "jtbe.EmbeddingBag."
                )
        layout = _stacking.plan(entries, features, bounds, backend, output_dtype, grid=grid)
        self._layout = layout
        stacks = _init.initial_stacks(rngs.params(), layout, tables)
        # This attribute's name is a stored format: Orbax saves it.
        self.weights = nnx.Dict(
            {
                name: nnx.Param(stacks[table.stack]["weight"])
                for name, table in layout.tables.items()
            }
        )

    def __call__(self, inputs: Inputs) -> Any:
        layout = self._layout
        parts = _parts.to_parts(layout, inputs)
        if not parts:
            return {}
        weights = {}
        for table in {layout.table_of(feature) for part in parts for feature in part.features}:
            weight = self.weights[table.name][...]
            if weight.shape != (table.rows, table.dim):
                raise ValueError(
                    f"table {table.name!r} must have shape {(table.rows, table.dim)}, not "
                    f"{weight.shape}."
                )
            weights[table.name] = weight.astype(jnp.float32)
        return _parts.to_output(layout, inputs, parts, _read(layout, weights, parts))
