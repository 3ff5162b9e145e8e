"""The primitive that stands for a lookup while `jtbe.value_and_grad` traces a loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, kernel_primitive
from jtbe._src.layout.structure import Layout
from jtbe._src.tables.pytree import Tables


class Source(NamedTuple):
    """The tables that a site reads, and what the loss has done to them."""

    collection: int
    is_stopped: bool
    # Whether they are stopped only at times: where the site's stand-in holds a one.
    is_gated: bool
    roundings: tuple[Any, ...]  # The 16-bit types that they were cast to.


# Its operands are the leaves of (the stand-in of each stack's weight, the sentinel, the parts).
lookup_call_p = core.Primitive("jtbe_site")
lookup_call_p.multiple_results = True

# An identity that marks a derivative by the tables or by a sentinel, which the loss itself takes.
derivative_p = core.Primitive("jtbe_derivative")


def mark(stand_in: Tables, id_batches: Sequence[IdBatch], sentinel: Any) -> Sequence[Any]:
    """Leaves a site in the traced loss, and returns each part's output."""
    layout = stand_in.layout
    weights = [
        stand_in.stacks[key]["weight"] for key in descriptors.stacks_read(layout, id_batches)
    ]
    leaves, tree = jax.tree.flatten((weights, sentinel, id_batches))
    return lookup_call_p.bind(*leaves, layout=layout, tree=tree, source=None)


@lookup_call_p.def_abstract_eval
def _outputs(*avals: Any, layout: Layout, tree: Any, source: Source | None) -> list[Any]:
    outputs = []
    _, _, id_batches = tree.unflatten(avals)
    for id_batch in id_batches:
        # It lies on a mesh as its ids do.
        shape, sharding = id_batch.output_shape(layout), id_batch.ids.sharding
        spec = [*sharding.spec[: id_batch.ids.ndim - id_batch.pooled], None, None][: len(shape)]
        sharding = sharding.update(spec=jax.P(*spec))
        like = {"dtype": layout.lookup_dtype, "weak_type": False, "sharding": sharding}
        outputs.append(id_batch.ids.update(shape=shape, **like))
    return outputs


def _batch(leaves: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
    size = kernel_primitive.batch_size(leaves, axes)
    outputs = lookup_call_p.bind(*kernel_primitive.batch_first(leaves, axes, size), **params)
    return outputs, [0] * len(outputs)


def _escaped(*args: Any, **params: Any) -> NoReturn:
    raise ValueError(
        "these tables came from inside jtbe.value_and_grad, and can be looked up only in its loss. "
        "Use the ones that you passed to it."
    )


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    """Gives zeros with a mark. The loss may go on as long as it never uses them."""
    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    of_tables, of_sentinel, of_id_batches = map(jax.tree.leaves, params["tree"].unflatten(given))
    if of_id_batches:
        raise ValueError(
            "the loss of jtbe.value_and_grad cannot itself differentiate a lookup's per-id "
            "weights. Do the lookup first, and differentiate what follows it."
        )
    outputs = lookup_call_p.bind(*primals, **params)
    if not (of_tables or of_sentinel):
        return outputs, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    first, *others = (tangent.sum(dtype=jnp.float32) for tangent in of_tables or of_sentinel)
    marked = derivative_p.bind(
        sum(others, first), layout=params["layout"], of_tables=bool(of_tables)
    )
    return outputs, [jnp.zeros_like(y) * marked.astype(y.dtype) for y in outputs]


batching.primitive_batchers[lookup_call_p] = _batch
ad.primitive_jvps[lookup_call_p] = _jvp
lookup_call_p.def_impl(_escaped)
mlir.register_lowering(lookup_call_p, _escaped)

derivative_p.def_impl(lambda x, **params: x)
derivative_p.def_abstract_eval(lambda x, **params: x)
mlir.register_lowering(derivative_p, lambda context, x, **params: [x])
batching.defvectorized(derivative_p)
ad.deflinear2(derivative_p, lambda y, x, **params: [derivative_p.bind(y, **params)])
