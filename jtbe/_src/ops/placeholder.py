"""The primitive that stands for a lookup while `jtbe.value_and_grad` traces a loss.

The loss is traced on stand-ins: `Tables` that hold no rows. A lookup of those leaves one equation
in the trace, a lookup call, which `training/replaying.py` later replaces with a real lookup.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, kernel_primitive
from jtbe._src.layout.structure import Layout
from jtbe._src.tables.pytree import Tables

_Leaf = TypeVar("_Leaf")


class Source(NamedTuple):
    """Says which tables a lookup call reads, and what the loss has done to them."""

    collection: int  # Their index among the `Tables` in the loss's first argument.
    is_stopped: bool  # Whether their gradient is always stopped.
    # Whether it is stopped only at times. The call's stand-in then holds a one, and not a zero.
    is_gated: bool
    roundings: tuple[np.dtype, ...]  # The 16-bit types that they were cast to, in order.


class Operands(NamedTuple, Generic[_Leaf]):
    """Holds a lookup call's operands, or one value in place of each."""

    stand_ins: list[_Leaf]  # Of the weight of each stack that it reads.
    sentinel: _Leaf | None  # Of the module that owns the tables, if any does.
    id_batches: tuple[IdBatch, ...]


# Its operands are the leaves of `Operands`, and its results are the id batches' outputs. Its
# parameters are the `layout`, the operands' `tree`, and a `source`, which is None until
# `training/loss_transforms.py` has found it.
lookup_call_p = core.Primitive("jtbe_lookup_call")
lookup_call_p.multiple_results = True

# An identity that marks a derivative which the loss itself takes through a lookup. Its parameters
# are the `layout`, and `of_tables`: whether that is by the tables, or else by their sentinel.
derivative_p = core.Primitive("jtbe_derivative")


def lookup(
    stand_in: Tables, id_batches: Sequence[IdBatch], sentinel: jax.Array | None
) -> Sequence[jax.Array]:
    """Leaves a lookup call in the traced loss, and returns each id batch's output."""
    layout = stand_in.layout
    keys = descriptors.stacks_read(layout, id_batches)
    weights = [stand_in.stacks[key]["weight"] for key in keys]
    leaves, tree = jax.tree.flatten(Operands(weights, sentinel, tuple(id_batches)))
    return lookup_call_p.bind(*leaves, layout=layout, tree=tree, source=None)


def operands_of(eqn: core.JaxprEqn, values: Sequence[_Leaf]) -> Operands[_Leaf]:
    """Arranges one value for each operand of a lookup call, as those operands are arranged."""
    return eqn.params["tree"].unflatten(values)


def _output_type(layout: Layout, id_batch: IdBatch) -> jax.core.ShapedArray:
    """Returns the type of an id batch's output, which lies on a mesh as the ids do."""
    ids: Any = jax.tree.leaves(id_batch.ids)[0]  # It is a type here, and no array.
    shape = id_batch.output_shape(layout)
    shared_axes = ids.ndim - 1 if id_batch.pooled else ids.ndim
    unsharded = [None] * (len(shape) - shared_axes)
    sharding = ids.sharding.update(spec=jax.P(*ids.sharding.spec[:shared_axes], *unsharded))
    return ids.update(shape=shape, dtype=layout.lookup_dtype, weak_type=False, sharding=sharding)


@lookup_call_p.def_abstract_eval
def _output_types(
    *operand_types: jax.core.ShapedArray, layout: Layout, tree: PyTreeDef, source: Source | None
) -> list[jax.core.ShapedArray]:
    operands = jax.tree.unflatten(tree, operand_types)
    return [_output_type(layout, id_batch) for id_batch in operands.id_batches]


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], **params: object
) -> tuple[Sequence[jax.Array], list[int]]:
    """Gives every operand vmap's axis in front, where an id batch takes it as an axis of shards."""
    size = kernel_primitive.batch_size(leaves, axes)
    outputs = lookup_call_p.bind(*kernel_primitive.batch_first(leaves, axes, size), **params)
    return outputs, [0] * len(outputs)


def _refuse_to_run(*args: object, **params: object) -> NoReturn:
    raise ValueError(
        "these tables came from inside jtbe.value_and_grad, and can be looked up only in its loss. "
        "Use the ones that you passed to it."
    )


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | ad.Zero],
    *,
    layout: Layout,
    tree: PyTreeDef,
    source: Source | None,
) -> tuple[Sequence[jax.Array], list[Any]]:
    """Returns the outputs, and tangents that are zeros with the mark of `derivative_p`.

    A loss may take a derivative by all its parameters, as long as it never uses the tables' part.
    The mark lets `training/loss_transforms.py` see whether it does.
    """
    nonzero = jax.tree.unflatten(
        tree, [None if isinstance(dot, ad.Zero) else dot for dot in tangents]
    )
    if jax.tree.leaves(nonzero.id_batches):
        raise ValueError(
            "the loss of jtbe.value_and_grad cannot itself differentiate a lookup's per-id "
            "weights. Do the lookup first, and differentiate what follows it."
        )
    outputs = lookup_call_p.bind(*primals, layout=layout, tree=tree, source=source)
    of_tables = jax.tree.leaves(nonzero.stand_ins)
    marked_tangents = of_tables or jax.tree.leaves(nonzero.sentinel)
    if not marked_tangents:
        return outputs, [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    sums = [tangent.sum(dtype=jnp.float32) for tangent in marked_tangents]
    mark = derivative_p.bind(sum(sums[1:], sums[0]), layout=layout, of_tables=bool(of_tables))
    return outputs, [jnp.zeros_like(output) * mark.astype(output.dtype) for output in outputs]


batching.primitive_batchers[lookup_call_p] = _batch
ad.primitive_jvps[lookup_call_p] = _jvp
lookup_call_p.def_impl(_refuse_to_run)
mlir.register_lowering(lookup_call_p, _refuse_to_run)

derivative_p.def_impl(lambda value, **params: value)
derivative_p.def_abstract_eval(lambda value, **params: value)
mlir.register_lowering(derivative_p, lambda context, value, **params: [value])
batching.defvectorized(derivative_p)
ad.deflinear2(derivative_p, lambda cotangent, _, **params: [derivative_p.bind(cotangent, **params)])
