"""The lookup's differentiation rule, and the guard on the tables that it returns."""

import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jtbe._src.base.logs import logger
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.ops import dispatch
from jtbe._src.tables.pytree import Tables, require_tables

STALE = (
    "this gradient was taken from other tables than these, so applying it would undo the changes "
    "between them. Apply each gradient before taking the next. To make one step of several "
    "batches, add their gradients from jtbe.vjp or jtbe.sparse_value_and_grad."
)

# Set while jtbe.value_and_grad differentiates. No commit follows, so no lookup may take a step.
only_perturbations = contextvars.ContextVar("only_taps", default=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Perturbation:
    """Zeros that a lookup ignores, and whose cotangents carry its own out of differentiation."""

    outputs: tuple[Any, ...]
    token: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Perturbed:
    tables: bool
    weights: tuple[bool, ...]
    sentinel: bool
    perturbation: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def read(
    used: set[int] | None,
    tables: Tables,
    id_batches: Sequence[IdBatch],
    perturbation: Perturbation | None,
    sentinel: Any,
) -> tuple[Any, ...]:
    """Returns each part's output.

    Args:
      used: receives the index of each part that the loss depends on, if there is a tap.
      sentinel: a dense parameter of the module that owns the tables, or None.
    """
    return dispatch.read(tables, id_batches)[1]


def _any_perturbed(tree: Any) -> bool:
    return any(leaf.perturbed for leaf in jax.tree.leaves(tree))


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _forward(
    used: Any, tables: Any, id_batches: Any, perturbation: Any, sentinel: Any
) -> tuple[Any, Any]:
    perturbed = _Perturbed(
        tables=_any_perturbed(tables),
        weights=tuple(_any_perturbed(id_batch.weights) for id_batch in id_batches),
        sentinel=_any_perturbed(sentinel),
        perturbation=_any_perturbed(perturbation),
    )
    tables, id_batches = custom_vjp_primal_tree_values((tables, id_batches))
    token, outputs = dispatch.read(tables, id_batches)
    # A residual that leaves a cond or a scan can be copied, so keep the tables only if needed.
    needed = perturbed.tables or any(perturbed.weights)
    return outputs, (perturbed, token, (tables, id_batches) if needed else (None, None))


def _backward(used: Any, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    perturbed, token, (tables, id_batches) = residuals
    cotangents = tuple(None if isinstance(y, SymbolicZero) else y for y in cotangents)
    live = [i for i, y in enumerate(cotangents) if y is not None]
    if perturbed.sentinel and live and not perturbed.tables:
        raise TypeError(
            "this gradient would leave the EmbeddingBag's tables untrained. Use "
            "jtbe.value_and_grad in place of nnx.grad or jax.grad, with Linen's 'tables' "
            "collection in its first argument. To train the rest of the model only, give the "
            "tables jtbe.optim.frozen() or stop_gradient their output."
        )
    if perturbed.tables and only_perturbations.get():
        raise ValueError(
            f"the loss builds tables {tables.layout} from its dense parameters, which would get "
            "no true gradient. Index those arrays directly, or use jtbe.DenseEmbeddingBag."
        )

    id_batch_grads = None
    if weighted := [i for i in live if perturbed.weights[i]]:
        last_read, grads = dispatch.weight_grads(
            tables, [id_batches[i] for i in weighted], [cotangents[i] for i in weighted]
        )
        token = token + last_read
        by_index = dict(zip(weighted, grads, strict=True))
        id_batch_grads = tuple(
            dataclasses.replace(id_batch, ids=None, offsets=None, weights=by_index.get(i))
            for i, id_batch in enumerate(id_batches)
        )

    updated = None
    if perturbed.tables:
        updated = dispatch.step(tables, id_batches, cotangents, token)
        _issue(tables, updated)
        updated = jax.tree.map(lambda leaf: leaf if _is_float(leaf) else None, updated)
    perturbation = None
    if perturbed.perturbation:
        used.update(live)
        perturbation = Perturbation(cotangents, token)
    return updated, id_batch_grads, perturbation, None


read.defvjp(_forward, _backward, symbolic_zeros=True)


class _Receipt(NamedTuple):
    """What one backward pass took and returned, without keeping its floats alive."""

    given: list[weakref.ref[Any]]
    given_step: Any  # None if it was traced.
    returned: list[weakref.ref[Any]]
    integers: list[Any]  # Updated too, but JAX gives them no cotangent to travel in.
    unclaimed: weakref.finalize  # Reports it, if the gradient goes without being committed.


# By the id of the returned step counter, which every update makes anew.
_receipts: dict[int, _Receipt] = {}


def _floats(tables: Tables) -> list[Any]:
    return list(filter(_is_float, jax.tree.leaves(tables)))


def _report_unclaimed(names: list[str]) -> None:
    # Nothing shows where the gradient went, and a finalizer cannot raise.
    logger.error(
        "jax.grad took a step on tables %s, and the result never reached jtbe.commit. It is no "
        "gradient: if optax applies it, the tables are corrupted. Use jtbe.value_and_grad.",
        names,
    )


def _issue(given: Tables, returned: Tables) -> None:
    integers = [leaf for leaf in jax.tree.leaves(returned) if not _is_float(leaf)]
    before, after = (list(map(weakref.ref, _floats(tables))) for tables in (given, returned))
    unclaimed = weakref.finalize(returned.step, _report_unclaimed, list(given.layout.tables)[:5])
    unclaimed.atexit = False
    step = None if isinstance(given.step, jax.core.Tracer) else given.step
    _receipts[id(returned.step)] = _Receipt(before, step, after, integers, unclaimed)
    weakref.finalize(returned.step, _receipts.pop, id(returned.step), None)


def _same_arrays(refs: Sequence[weakref.ref[Any]], tables: Tables) -> bool:
    leaves = _floats(tables)
    return len(refs) == len(leaves) and all(
        ref() is leaf for ref, leaf in zip(refs, leaves, strict=True)
    )


def commit(tables: Tables, cotangent: Tables) -> Tables:
    """Returns the tables that `jax.grad` updated, after checking that nothing else touched them.

    A lookup's backward pass takes the optimizer step, and returns the new tables where a dense
    gradient would be. That is right only for a loss with exactly one lookup of them. Anything that
    sums, zeroes or scales that "gradient" would corrupt the tables, so this refuses it.

    Tables with integer leaves, which are int8 ones and those whose optimizer counts steps, need
    `jax.grad(..., allow_int=True)`.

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
    if receipt is None or not _same_arrays(receipt.returned, cotangent):
        raise ValueError(
            "this gradient is not what one lookup's backward pass returned, and would corrupt the "
            "tables. That happens if they are looked up twice or not at all; under stop_gradient, "
            "cond, scan, vmap, remat or an inner jit; if the loss uses their leaves; or if optax "
            "or a jit boundary comes between jax.grad and commit. Use jtbe.value_and_grad, which "
            "handles these, and keep the tables away from optax."
        )
    receipt.unclaimed.detach()
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tables)):
        is_same = _same_arrays(receipt.given, tables)
    else:
        # JAX replaces NumPy leaves, as a restore may leave them, so only their values can tell.
        is_same = receipt.given_step is None or np.array_equal(receipt.given_step, tables.step)
    if not is_same:
        raise ValueError(f"{STALE} If the loss changes their leaves, use jtbe.value_and_grad.")
    integers = iter(receipt.integers)
    return jax.tree.map(lambda leaf: leaf if _is_float(leaf) else next(integers), cotangent)
