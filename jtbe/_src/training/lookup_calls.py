"""Lists the lookup calls of a traced loss, with the shapes of their ids."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Equation, Op, Program
from jtbe._src.inputs import raw
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.ops import placeholder
from jtbe._src.training.perturbed_lookup import Perturbation

# The operations that may enclose a lookup call. `replaying.py` has a rule for each.
_ENCLOSING = frozenset([Op.JIT, Op.REMAT, Op.COND, Op.SCAN])


class LookupCall(NamedTuple):
    """Describes one lookup in a loss. A scan's iterations are one call, with a leading axis."""

    layout: Layout
    collection: int  # The index of its tables among those in the loss's first argument.
    id_batches: tuple[IdBatch, ...]  # Their leaves are `jax.ShapeDtypeStruct`s.
    token_shape: tuple[int, ...]

    def perturbation(self) -> Perturbation:
        """Returns the zeros whose gradient will be the cotangents of this call's outputs."""
        layout = self.layout
        token = jnp.zeros(self.token_shape, jnp.float32)
        outputs = [
            jnp.zeros(id_batch.output_shape(layout), layout.lookup_dtype)
            for id_batch in self.id_batches
        ]
        return Perturbation(
            outputs=spmd.like_id_batches(layout, self.id_batches, outputs),
            token=spmd.typed(layout.mesh_config, jax.P(), token),
        )

    def padding(self) -> tuple[IdBatch, ...]:
        """Returns id batches of this call's shapes that touch no row, for a branch not taken."""
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.id_batches)
        id_batches = [
            dataclasses.replace(id_batch, ids=raw.padded_where(True, id_batch.ids))
            for id_batch in zeros
        ]
        return spmd.like_id_batches(self.layout, id_batches, id_batches)

    def repeated(self, length: int) -> "LookupCall":
        """Returns this call as it appears from outside a scan of that length."""

        def stacked(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((length, *leaf.shape), leaf.dtype)

        return self._replace(
            id_batches=jax.tree.map(stacked, self.id_batches),
            token_shape=(length, *self.token_shape),
        )


def find(program: Program) -> list[LookupCall]:
    """Returns the lookup calls of a traced program, in order.

    Raises:
      ValueError: if one lies in an operation that its ids cannot be carried out of.
    """
    jaxpr, _ = jax_compat.jaxpr_and_constants(program)
    return [call for eqn in jaxpr.eqns for call in in_equation(eqn)]


def in_equation(eqn: Equation) -> list[LookupCall]:
    """Returns the lookup call that an equation is, or those that it encloses, in order."""
    if eqn.primitive is placeholder.lookup_call_p:
        return [_describe(eqn)]
    calls = [call for program in jax_compat.inner_programs(eqn) for call in find(program)]
    if not calls:
        return []
    kind = jax_compat.op_kind(eqn)
    if kind not in _ENCLOSING:
        feature = calls[0].id_batches[0].features[0]
        raise ValueError(
            f"feature {feature!r} is looked up inside {jax_compat.op_name(eqn)!r}, where "
            "jtbe.value_and_grad cannot collect its gradient. Do the lookup outside, and pass its "
            "output in. (jit, remat, cond, scan and vmap may enclose a lookup.)"
        )
    if kind is Op.SCAN:
        length = jax_compat.as_scan(eqn).length
        return [call.repeated(length) for call in calls]
    return calls


def _describe(eqn: Equation) -> LookupCall:
    shapes = [
        jax.ShapeDtypeStruct(jax_compat.shape_of(operand), jax_compat.dtype_of(operand))
        for operand in eqn.invars
    ]
    source = eqn.params["source"]
    return LookupCall(
        layout=eqn.params["layout"],
        # A call has no source if it lies in an operation that `in_equation` is about to refuse.
        collection=-1 if source is None else source.collection,
        id_batches=placeholder.operands_of(eqn, shapes).id_batches,
        token_shape=(1,),
    )
