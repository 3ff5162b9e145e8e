"""The JVP and transpose rules of the lookup primitive, which give dense gradients."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jtbe._src.base import exact_counter
from jtbe._src.kernels import hyperparams, primitives
from jtbe._src.layout.structure import Layout


def _quiet(layout: Layout) -> Layout:
    """For calls after the lookup, which has reported any bad input."""
    return dataclasses.replace(layout, bounds="ignore")


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def _jvp(primals: Any, tangents: Any, *, layout: Layout, tree: Any) -> tuple[Any, Any]:
    """A lookup is linear in its tables, and in its per-id weights."""
    token, *outputs = primitives.lookup.primitive.bind(*primals, layout=layout, tree=tree)
    stacks, hyper, id_batches = tree.unflatten(primals)
    stack_dots, _, id_batch_dots = tree.unflatten(tangents)
    dots: list[Any] = [None] * len(id_batches)
    tables_move = not all(map(_is_zero, jax.tree.leaves(stack_dots, is_leaf=_is_zero)))
    weighted = [
        i
        for i, dot in enumerate(id_batch_dots)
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
        dots = list(primitives.lookup(term_layout, stack_dots, hyper, id_batches)[1])
    for i in weighted:
        moved = dataclasses.replace(id_batches[i], weights=id_batch_dots[i].weights)
        (term,) = primitives.lookup(term_layout, stacks, hyper, [moved])[1]
        dots[i] = term if dots[i] is None else dots[i] + term
    results = [token, *outputs]
    return results, [
        ad.Zero(jax.typeof(y)) if dot is None else dot.astype(y.dtype)
        for y, dot in zip(results, [None, *dots], strict=True)
    ]


def _transpose(cotangents: Any, *operands: Any, layout: Layout, tree: Any) -> list[Any]:
    stacks, hyper, id_batches = tree.unflatten(operands)
    cotangents = [None if _is_zero(y) else y for y in cotangents[1:]]
    grads: dict[int, Any] = {}
    if ad.is_undefined_primal(id_batches[0].weights):
        (id_batch,), (y,) = id_batches, cotangents
        if y is not None:
            bare = dataclasses.replace(id_batch, weights=None)
            (grads[id(id_batch.weights)],) = primitives.weight_grad(
                layout, stacks, hyper, [bare], [y]
            )[1]
    else:
        zeros = {
            key: {"weight": primitives.zeros(layout, like=layout.stacks[key].arrays["weight"])}
            for key in stacks
        }
        unset = jnp.zeros((len(layout.tables), 2), jnp.float32)
        hyper = hyperparams.current(layout, exact_counter.zeros(), unset, None, None)
        _, summed = primitives.update(
            layout, zeros, hyper, id_batches, cotangents, jnp.zeros(1, "f4")
        )
        grads = {id(stacks[key]["weight"]): summed[key]["weight"] for key in stacks}
    return [grads.get(id(x)) if ad.is_undefined_primal(x) else None for x in operands]


def register() -> None:
    """Registers the rules. `jtbe.lookup` is under a `custom_vjp`, and never reaches them."""
    ad.primitive_jvps[primitives.lookup.primitive] = _jvp
    ad.primitive_transposes[primitives.lookup.primitive] = _transpose
