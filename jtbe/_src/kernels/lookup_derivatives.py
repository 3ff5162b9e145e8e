"""The lookup primitive's JVP and transpose rules, which give `DenseEmbeddingBag` its gradients.

A lookup is linear in its tables, and in its per-id weights. `jtbe.lookup` is under a `custom_vjp`,
and never reaches these rules.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jax.tree_util import PyTreeDef

from jtbe._src.kernels import primitives
from jtbe._src.layout.structure import Layout

_Tangent = jax.Array | ad.Zero


def _is_zero(tangent: object) -> bool:
    return isinstance(tangent, ad.Zero)


def _output_tangents(
    layout: Layout, tree: PyTreeDef, primals: Sequence[jax.Array], tangents: Sequence[_Tangent]
) -> list[jax.Array | None]:
    """Returns the tangent of each id batch's output, or None where that is zero."""
    stacks, hyper, id_batches = jax.tree.unflatten(tree, primals)
    stack_tangents, _, id_batch_tangents = jax.tree.unflatten(tree, tangents)
    tables_vary = not all(map(_is_zero, jax.tree.leaves(stack_tangents, is_leaf=_is_zero)))
    weight_tangents = {
        i: tangent.weights
        for i, tangent in enumerate(id_batch_tangents)
        if tangent.weights is not None and not _is_zero(tangent.weights)
    }
    # The lookup itself has reported any bad input.
    layout = dataclasses.replace(layout, bounds="ignore")
    if tables_vary and weight_tangents:
        # Two terms are added in float32, so that their sum is rounded only once.
        layout = dataclasses.replace(layout, output_dtype=jnp.dtype(jnp.float32))

    results: list[jax.Array | None] = [None for _ in id_batches]
    if tables_vary:
        if not layout.has_dense_gradients:
            raise TypeError(
                "the output of jtbe.vjp cannot be differentiated with respect to the tables. Use "
                "its pullback, or jtbe.lookup under jtbe.value_and_grad."
            )
        stack_tangents = {
            key: {"weight": ad.instantiate_zeros(arrays["weight"])}
            for key, arrays in stack_tangents.items()
        }
        _, outputs = primitives.lookup(layout, stack_tangents, hyper, id_batches)
        results = list(outputs)
    for i, tangent in weight_tangents.items():
        reweighted = dataclasses.replace(id_batches[i], weights=tangent)
        _, (term,) = primitives.lookup(layout, stacks, hyper, [reweighted])
        earlier = results[i]
        results[i] = term if earlier is None else earlier + term
    return results


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[_Tangent], *, layout: Layout, tree: PyTreeDef
) -> tuple[Sequence[jax.Array], list[_Tangent]]:
    results = primitives.lookup.primitive.bind(*primals, layout=layout, tree=tree)
    # The first result is the token.
    result_tangents = [None, *_output_tangents(layout, tree, primals, tangents)]
    return results, [
        ad.Zero(jax.typeof(result)) if tangent is None else tangent.astype(result.dtype)
        for result, tangent in zip(results, result_tangents, strict=True)
    ]


def _transpose(
    result_cotangents: Sequence[_Tangent], *operands: object, layout: Layout, tree: PyTreeDef
) -> list[jax.Array | None]:
    """Transposes one of the lookups of `_output_tangents`, in its tables or in its weights."""
    stacks, hyper, id_batches = jax.tree.unflatten(tree, operands)
    cotangents = [None if isinstance(y, ad.Zero) else y for y in result_cotangents[1:]]
    # By the identity of the operand.
    grads: dict[int, jax.Array] = {}
    if ad.is_undefined_primal(id_batches[0].weights):
        (id_batch,), (cotangent,) = id_batches, cotangents
        if cotangent is not None:
            unweighted = dataclasses.replace(id_batch, weights=None)
            _, (grad,) = primitives.weight_grad(layout, stacks, hyper, [unweighted], [cotangent])
            grads[id(id_batch.weights)] = grad
    else:
        shapes = {key: layout.stacks[key].arrays["weight"] for key in stacks}
        zeros = {
            key: {"weight": primitives.full(layout, like=shape, value=0)}
            for key, shape in shapes.items()
        }
        for key, sums in primitives.scatter_add(layout, zeros, id_batches, cotangents).items():
            grads[id(stacks[key]["weight"])] = sums["weight"]
    return [
        grads.get(id(operand)) if ad.is_undefined_primal(operand) else None for operand in operands
    ]


def register() -> None:
    """Gives the lookup primitive these rules."""
    ad.primitive_jvps[primitives.lookup.primitive] = _jvp
    ad.primitive_transposes[primitives.lookup.primitive] = _transpose
