"""Differentiates a traced loss, by its dense parameters and by its lookups' outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jtbe._src.base import ordering
from jtbe._src.base.types import Token
from jtbe._src.inputs import csr
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.ops import committing, sparse_grad
from jtbe._src.ops.sparse_grad import SparseGrad
from jtbe._src.tables.pytree import Tables
from jtbe._src.training import replaying
from jtbe._src.training.perturbed_lookup import Perturbation
from jtbe._src.training.pytrees import dense_params
from jtbe._src.training.tracing import TracedLoss


class Differentiated(NamedTuple):
    """Holds a loss's results and its gradients."""

    value: jax.Array
    aux: Any
    dense_grads: Any  # A pytree like the dense parameters.
    sparse_grads: list[SparseGrad]  # One for each collection.


class _CallGrad(NamedTuple):
    """Holds the gradient of one lookup call."""

    collection: int
    id_batches: tuple[IdBatch, ...]
    cotangents: list[jax.Array | None]  # None for an output that the loss ignores.


def differentiate(
    traced: TracedLoss, params: object, collections: Sequence[Tables]
) -> Differentiated:
    """Runs a traced loss on the real tables, forwards and backwards. It takes no step.

    Args:
      traced: from `tracing.trace`.
      params: the dense parameters that it was traced with.
      collections: the tables that it was traced with.
    """
    calls = traced.calls
    used: list[set[int]] = [set() for _ in calls]

    def perturbed_loss(params: object, perturbations: list[Perturbation]) -> tuple[jax.Array, Any]:
        bindings = [
            replaying.Binding(collections[call.collection], used[i], perturbations[i])
            for i, call in enumerate(calls)
        ]
        args = [*jax.tree.leaves(params), *traced.stand_in_leaves]
        replayed = replaying.replay(traced.program, args, bindings)
        result = jax.tree.unflatten(traced.result_tree, replayed.outputs)
        return result.value, (result.aux, replayed.id_batches)

    gradient = jax.value_and_grad(perturbed_loss, argnums=(0, 1), has_aux=True)
    zeros = [call.perturbation() for call in calls]
    with committing.forbid_steps():
        (value, (aux, id_batches)), (dense_grads, perturbation_grads) = gradient(params, zeros)

    # The update must wait for every read, or XLA would copy the tables to keep the old values.
    tokens = [grad.token for grad in perturbation_grads]
    token = ordering.token_of_results((dense_params((value, aux, dense_grads)), tokens))

    call_grads = []
    for i, call in enumerate(calls):
        outputs = perturbation_grads[i].outputs
        cotangents = [output if j in used[i] else None for j, output in enumerate(outputs)]
        call_grads.append(_CallGrad(call.collection, id_batches[i], cotangents))
    sparse_grads = [
        _sum_of([grad for grad in call_grads if grad.collection == collection], tables, token)
        for collection, tables in enumerate(collections)
    ]
    return Differentiated(value, aux, dense_grads, sparse_grads)


def _sum_of(call_grads: Sequence[_CallGrad], tables: Tables, token: Token) -> SparseGrad:
    """Returns the gradient of all the lookup calls of one collection."""
    id_batches: list[IdBatch] = []
    cotangents: list[jax.Array | None] = []
    for grad in call_grads:
        id_batches += grad.id_batches
        cotangents += grad.cotangents
    return sparse_grad.make(tables.layout, csr.detached(id_batches), cotangents, token)
