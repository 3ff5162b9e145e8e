"""The lookup that `jtbe.value_and_grad` differentiates, which hands out its outputs' cotangents.

It takes zeros of its outputs' shapes, a perturbation, and is differentiated as if it added them to
those outputs. The perturbation's gradient is then the outputs' cotangents, which with the ids are
the tables' sparse gradient. The tables themselves are not differentiated.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jtbe._src.base.types import Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.ops import backward_pass, dispatch
from jtbe._src.tables.pytree import Tables


class Perturbation(NamedTuple):
    """Holds the zeros that a lookup takes, or their gradient."""

    outputs: tuple[jax.Array | None, ...]  # One for each id batch, with its output's shape.
    token: Token  # Its gradient is the lookup's token, which the update must wait for.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Differentiated:
    """Says which of a lookup's arguments JAX wants the gradient of."""

    weights: tuple[bool, ...]  # For each id batch.
    perturbation: bool


class _Residuals(NamedTuple):
    """Holds what the backward pass needs of the forward pass."""

    differentiated: _Differentiated
    token: Token
    operands: tuple[Tables, Sequence[IdBatch]] | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def lookup(
    used: set[int],
    tables: Tables,
    id_batches: Sequence[IdBatch],
    perturbation: Perturbation | None,
) -> tuple[jax.Array, ...]:
    """Returns each id batch's output.

    Args:
      used: the backward pass adds the index of each id batch whose output the loss depends on. The
        gradient cannot show that, since JAX fills in zeros, and a gradient of zero decays a row.
      tables: the tables to read.
      id_batches: the ids to look up. Their per-id weights have a true gradient.
      perturbation: None if the tables' gradient is stopped.
    """
    _, outputs = dispatch.read(tables, id_batches)
    return outputs


def _forward(
    used: set[int],
    tables: Tables,
    id_batches: Sequence[IdBatch],
    perturbation: Perturbation | None,
) -> tuple[tuple[jax.Array, ...], _Residuals]:
    differentiated = _Differentiated(
        weights=backward_pass.learned_weights(id_batches),
        perturbation=backward_pass.is_differentiated(perturbation),
    )
    tables, id_batches = custom_vjp_primal_tree_values((tables, id_batches))
    token, outputs = dispatch.read(tables, id_batches)
    # A residual that leaves a cond or a scan can be copied, so keep the tables only if needed.
    operands = (tables, id_batches) if any(differentiated.weights) else None
    return outputs, _Residuals(differentiated, token, operands)


def _backward(
    used: set[int], residuals: _Residuals, output_cotangents: Sequence[jax.Array | SymbolicZero]
) -> tuple[None, tuple[IdBatch, ...] | None, Perturbation | None]:
    differentiated, token, operands = residuals
    cotangents = backward_pass.none_for_unused(output_cotangents)
    id_batch_grads = None
    if operands is not None:
        tables, id_batches = operands
        id_batch_grads, token = backward_pass.id_batch_grads(
            tables, id_batches, differentiated.weights, cotangents, token
        )
    if not differentiated.perturbation:
        return None, id_batch_grads, None
    used.update(i for i, cotangent in enumerate(cotangents) if cotangent is not None)
    return None, id_batch_grads, Perturbation(cotangents, token)


lookup.defvjp(_forward, _backward, symbolic_zeros=True)
