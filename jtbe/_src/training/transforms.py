"""The work of `jtbe.value_and_grad` and `jtbe.sparse_value_and_grad`, for any `Arguments`.

1. `tracing.py` traces the loss on stand-ins, so that each lookup leaves only a lookup call.
   `loss_transforms.py` finds which tables each one reads, and what the loss did to them.
2. `differentiation.py` replays that trace under `jax.value_and_grad`, with real lookups. Their ids
   and their outputs' cotangents make one `SparseGrad` per collection.
3. `jtbe.update` applies each of those.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jtbe._src.ops import functional
from jtbe._src.ops.sparse_grad import SparseGrad
from jtbe._src.tables.pytree import Tables
from jtbe._src.training import differentiation, tracing
from jtbe._src.training.arguments import Arguments, is_traceable
from jtbe._src.training.tracing import LossResult

# From `_differentiate`, past its caller here and the wrapper in `nn/transforms.py`.
_USERS_STACKLEVEL = 4


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Untraced:
    """Carries a leaf of the aux that is no array, such as a string, past the trace."""

    value: object


def _wrap_untraced(aux: object) -> object:
    return jax.tree.map(lambda leaf: leaf if is_traceable(leaf) else _Untraced(leaf), aux)


def _unwrap_untraced(aux: object) -> object:
    return jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, _Untraced) else leaf,
        aux,
        is_leaf=lambda node: isinstance(node, _Untraced),
    )


def _as_loss(loss_fn: Callable[..., object], has_aux: bool, arguments: Arguments) -> tracing.Loss:
    """Returns a user's loss as a pure function. Its aux is the user's, and the changes it made."""

    def loss(params: object, stand_ins: Sequence[Tables]) -> LossResult:
        result, changes, stand_ins = arguments.call(loss_fn, params, stand_ins)
        if not has_aux:
            return LossResult(result, (None, changes), stand_ins)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("with has_aux=True, the loss function must return (loss, aux).")
        value, aux = result
        return LossResult(value, (_wrap_untraced(aux), changes), stand_ins)

    return loss


def _differentiate(
    loss_fn: Callable[..., object], has_aux: bool, arguments: Arguments
) -> tuple[Any, Any, list[SparseGrad]]:
    """Returns what the loss does, its dense gradients, and a gradient for each collection."""
    loss = _as_loss(loss_fn, has_aux, arguments)
    traced = tracing.trace(loss, arguments.params, arguments.collections)
    for message in traced.warnings:
        warnings.warn(message, stacklevel=_USERS_STACKLEVEL)
    result = differentiation.differentiate(traced, arguments.params, arguments.collections)
    aux, changes = result.aux
    arguments.write_back(changes)
    value = (result.value, _unwrap_untraced(aux)) if has_aux else result.value
    return value, arguments.public_grads(result.dense_grads), result.sparse_grads


def value_and_grad(
    loss_fn: Callable[..., object], has_aux: bool, arguments: Arguments
) -> tuple[Any, Any]:
    """Returns `(value, grads)` of one call of `jtbe.value_and_grad`, after the tables' step."""
    value, grads, sparse_grads = _differentiate(loss_fn, has_aux, arguments)
    updated = [
        functional.update(tables, grad)
        for tables, grad in zip(arguments.collections, sparse_grads, strict=True)
    ]
    return value, arguments.deliver(updated, grads)


def sparse_value_and_grad(
    loss_fn: Callable[..., object], has_aux: bool, arguments: Arguments
) -> tuple[Any, Any]:
    """Returns `(value, (grads, sparse))` of one call of `jtbe.sparse_value_and_grad`."""
    value, grads, sparse_grads = _differentiate(loss_fn, has_aux, arguments)
    if len(sparse_grads) == 1:
        return value, (grads, sparse_grads[0])
    return value, (grads, dict(zip(arguments.names, sparse_grads, strict=True)))
