"""Training with plain `jax.grad`: a lookup whose backward pass takes the step, and `commit`.

`jax.grad` wants a gradient with the tables' shapes, and a dense one would cost what the tables
cost. So the backward pass returns the updated tables in its place. Whatever treats those as a
gradient corrupts them, and three guards stand against that:

- Each step leaves a receipt, by which `commit` knows that nothing has touched its result.
- A module's sentinel shows a gradient that reaches the module but not its tables.
- No lookup takes a step under `forbid_steps`, where no `commit` can follow.

`jtbe.value_and_grad` and `jtbe.vjp` need none of this for the tables that they train.
"""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jtbe._src.base.logs import logger
from jtbe._src.base.types import Array, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.ops import backward_pass, dispatch
from jtbe._src.ops.sparse_grad import STALE_GRADIENT
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables

_are_steps_forbidden = contextvars.ContextVar("are_steps_forbidden", default=False)


@contextlib.contextmanager
def forbid_steps() -> Iterator[None]:
    """Makes a backward pass raise where it would take a step, inside `jtbe.value_and_grad`."""
    previous = _are_steps_forbidden.set(True)
    try:
        yield
    finally:
        _are_steps_forbidden.reset(previous)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Differentiated:
    """Says which of a lookup's arguments JAX wants the gradient of."""

    tables: bool
    weights: tuple[bool, ...]  # For each id batch.
    sentinel: bool


class _Residuals(NamedTuple):
    """Holds what the backward pass needs of the forward pass."""

    differentiated: _Differentiated
    token: Token
    operands: tuple[Tables, Sequence[IdBatch]] | None


@jax.custom_vjp
def lookup(
    tables: Tables, id_batches: Sequence[IdBatch], sentinel: jax.Array | None
) -> tuple[jax.Array, ...]:
    """Returns each id batch's output. The "gradient" of `tables` is the tables after their step.

    Args:
      tables: the tables to read.
      id_batches: the ids to look up. Their per-id weights have a true gradient.
      sentinel: a dense parameter of the module that owns the tables, or None. A gradient that
        reaches it but not the tables raises.
    """
    _, outputs = dispatch.read(tables, id_batches)
    return outputs


def _forward(
    tables: Tables, id_batches: Sequence[IdBatch], sentinel: jax.Array | None
) -> tuple[tuple[jax.Array, ...], _Residuals]:
    differentiated = _Differentiated(
        tables=backward_pass.is_differentiated(tables),
        weights=backward_pass.learned_weights(id_batches),
        sentinel=backward_pass.is_differentiated(sentinel),
    )
    tables, id_batches = custom_vjp_primal_tree_values((tables, id_batches))
    token, outputs = dispatch.read(tables, id_batches)
    # A residual that leaves a cond or a scan can be copied, so keep the tables only if needed.
    is_needed = differentiated.tables or any(differentiated.weights)
    return outputs, _Residuals(differentiated, token, (tables, id_batches) if is_needed else None)


def _backward(
    residuals: _Residuals, output_cotangents: Sequence[jax.Array | SymbolicZero]
) -> tuple[Tables | None, tuple[IdBatch, ...] | None, None]:
    differentiated, token, operands = residuals
    cotangents = backward_pass.none_for_unused(output_cotangents)
    is_used = any(cotangent is not None for cotangent in cotangents)
    if is_used and differentiated.sentinel and not differentiated.tables:
        raise TypeError(
            "this gradient would leave the EmbeddingBag's tables untrained. Use "
            "jtbe.value_and_grad in place of nnx.grad or jax.grad, with Linen's 'tables' "
            "collection in its first argument. To train the rest of the model only, give the "
            "tables jtbe.optim.frozen() or stop_gradient their output."
        )
    if operands is None:
        return None, None, None
    tables, id_batches = operands
    if differentiated.tables and _are_steps_forbidden.get():
        raise ValueError(
            f"the loss builds tables {tables.layout} from its dense parameters, which would get "
            "no true gradient. Index those arrays directly, or use jtbe.DenseEmbeddingBag."
        )

    id_batch_grads, token = backward_pass.id_batch_grads(
        tables, id_batches, differentiated.weights, cotangents, token
    )
    if not differentiated.tables:
        return None, id_batch_grads, None
    updated = dispatch.step(tables, id_batches, cotangents, token)
    _issue_receipt(tables, updated)
    return (
        jax.tree.map(lambda leaf: leaf if _is_float(leaf) else None, updated),
        id_batch_grads,
        None,
    )


lookup.defvjp(_forward, _backward, symbolic_zeros=True)


class _Receipt(NamedTuple):
    """Records what one backward pass took and returned, without keeping its floats alive."""

    old_floats: list[weakref.ref[jax.Array]]
    old_step: Array | None  # None if it was traced.
    new_floats: list[weakref.ref[jax.Array]]
    # These are updated too, but JAX gives an integer no cotangent to travel in.
    new_integers: list[jax.Array]
    # Logs an error if the gradient is dropped before it is committed.
    uncommitted: weakref.finalize


# The key is the `id` of the returned step counter, which every update makes anew.
_receipts: dict[int, _Receipt] = {}


def _is_float(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _float_leaves(tables: Tables) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tables) if _is_float(leaf)]


def _report_uncommitted(names: list[str]) -> None:
    # Nothing shows where the gradient went, and a finalizer cannot raise.
    logger.error(
        "jax.grad took a step on tables %s, and the result never reached jtbe.commit. It is no "
        "gradient: if optax applies it, the tables are corrupted. Use jtbe.value_and_grad.",
        names,
    )


def _issue_receipt(old: Tables, new: Tables) -> None:
    """Records a step for `commit`. The receipt lives as long as the new tables' step counter."""
    uncommitted = weakref.finalize(new.step, _report_uncommitted, list(old.layout.tables)[:5])
    uncommitted.atexit = False
    _receipts[id(new.step)] = _Receipt(
        old_floats=[weakref.ref(leaf) for leaf in _float_leaves(old)],
        old_step=None if isinstance(old.step, jax.core.Tracer) else old.step,
        new_floats=[weakref.ref(leaf) for leaf in _float_leaves(new)],
        new_integers=[leaf for leaf in jax.tree.leaves(new) if not _is_float(leaf)],
        uncommitted=uncommitted,
    )
    weakref.finalize(new.step, _receipts.pop, id(new.step), None)


def _are_floats_of(refs: Sequence[weakref.ref[jax.Array]], tables: Tables) -> bool:
    """Returns whether `refs` refer to the very arrays that are the tables' float leaves."""
    leaves = _float_leaves(tables)
    if len(refs) != len(leaves):
        return False
    return all(ref() is leaf for ref, leaf in zip(refs, leaves, strict=True))


def _started_from(receipt: _Receipt, tables: Tables) -> bool:
    """Returns whether a receipt's step was taken from these tables."""
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tables)):
        return _are_floats_of(receipt.old_floats, tables)
    # JAX replaces NumPy leaves, as a restore may leave them, so only their values can tell.
    return receipt.old_step is None or np.array_equal(receipt.old_step, tables.step)


def commit(tables: Tables, cotangent: Tables) -> Tables:
    """Returns the tables that `jax.grad` updated, after checking that nothing else touched them.

    A lookup's backward pass takes the optimizer step, and returns the new tables where a dense
    gradient would be. That is right only for a loss with exactly one lookup of them. Anything that
    sums, zeroes or scales that "gradient" would corrupt the tables, so this refuses it.

    Tables with integer leaves need `jax.grad(..., allow_int=True)`. Those are int8, dynamic, cached
    and tracked tables, and any whose optimizer counts steps.

    Args:
      tables: the tables that `jax.grad` was called on.
      cotangent: their part of its result, unchanged. Both calls must be in the same jitted
        function, or in none.

    Returns:
      The tables after one optimizer step, with the same shapes.

    Raises:
      TypeError: if either argument is no `Tables`.
      ValueError: if `cotangent` is not what one lookup's backward pass returned, or if that lookup
        read other tables than `tables`.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> def loss(tables):
      ...     return jtbe.lookup(tables, {"item": jnp.array([3, 7])})["item"].sum()
      >>> tables = jtbe.commit(tables, jax.grad(loss)(tables))
    """
    require_tables(tables)
    if not isinstance(cotangent, Tables):
        raise TypeError(
            f"commit takes the gradient with respect to the tables, not {type(cotangent).__name__}."
        )
    receipt = _receipts.get(id(cotangent.step))
    if receipt is None or not _are_floats_of(receipt.new_floats, cotangent):
        raise ValueError(
            "this gradient is not what one lookup's backward pass returned, and would corrupt the "
            "tables. That happens if they are looked up twice or not at all; under stop_gradient, "
            "cond, scan, vmap, remat or an inner jit; if the loss uses their leaves; or if optax "
            "or a jit boundary comes between jax.grad and commit. Use jtbe.value_and_grad, which "
            "handles these, and keep the tables away from optax."
        )
    receipt.uncommitted.detach()
    if not _started_from(receipt, tables):
        raise ValueError(
            f"{STALE_GRADIENT} If the loss changes their leaves, use jtbe.value_and_grad."
        )
    integers = iter(receipt.new_integers)
    return jax.tree.map(lambda leaf: leaf if _is_float(leaf) else next(integers), cotangent)
