"""What the two `custom_vjp`s of a lookup share: symbolic zeros, and the per-id weights' gradient.

One is in `committing.py`, for plain `jax.grad`. The other is in `training/perturbed_lookup.py`, for
`jtbe.value_and_grad`.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jax.custom_derivatives import SymbolicZero

from jtbe._src.base.types import Cotangents, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.ops import dispatch
from jtbe._src.tables.pytree import Tables


def is_differentiated(argument: object) -> bool:
    """Returns whether JAX wants the gradient of any leaf of a forward rule's argument."""
    return any(leaf.perturbed for leaf in jax.tree.leaves(argument))


def learned_weights(id_batches: Sequence[IdBatch]) -> tuple[bool, ...]:
    """Returns whether JAX wants the gradient of each id batch's weights, in a forward rule."""
    return tuple(is_differentiated(id_batch.weights) for id_batch in id_batches)


def none_for_unused(
    cotangents: Sequence[jax.Array | SymbolicZero],
) -> tuple[jax.Array | None, ...]:
    """Returns a backward rule's cotangents, with None for each output that the loss ignores."""
    return tuple(None if isinstance(each, SymbolicZero) else each for each in cotangents)


def id_batch_grads(
    tables: Tables,
    id_batches: Sequence[IdBatch],
    learned: Sequence[bool],
    cotangents: Cotangents,
    token: Token,
) -> tuple[tuple[IdBatch, ...] | None, Token]:
    """Returns the gradient of a lookup's id batches, of which only per-id weights have one.

    Args:
      tables: those that the lookup read.
      id_batches: its inputs.
      learned: from `learned_weights`.
      cotangents: from `none_for_unused`.
      token: the one that the lookup returned.

    Returns:
      The gradient, or None if it is all zeros, and a token that follows every read of the tables.
    """
    wanted = [i for i, cotangent in enumerate(cotangents) if learned[i] and cotangent is not None]
    if not wanted:
        return None, token
    second_read, weight_grads = dispatch.weight_grads(
        tables, [id_batches[i] for i in wanted], [cotangents[i] for i in wanted]
    )
    by_index = dict(zip(wanted, weight_grads, strict=True))
    grads = tuple(
        dataclasses.replace(id_batch, ids=None, offsets=None, weights=by_index.get(i))
        for i, id_batch in enumerate(id_batches)
    )
    return grads, token + second_read
