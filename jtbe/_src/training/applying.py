"""Applies the gradients of a plain pytree: its tables' step, and optax on the rest."""

import dataclasses
import warnings
from typing import Any, NoReturn, TypeVar

import jax
import optax
from jax.typing import ArrayLike

from jtbe._src.ops import functional
from jtbe._src.ops.sparse_grad import STALE_GRADIENT, SparseGrad
from jtbe._src.tables.pytree import Tables
from jtbe._src.training import optax_checks, pytrees
from jtbe._src.training.pytrees import dense_params, is_tables

_Params = TypeVar("_Params")
_OptState = TypeVar("_OptState")

_NOT_A_GRADIENT = (
    "an already updated table, not a gradient. Pass grads as they are to jtbe.apply_gradients, in "
    "the same jitted function. To clip, accumulate or skip, use jtbe.sparse_value_and_grad"
)


def _refuse_arithmetic(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(f"this part of grads is {_NOT_A_GRADIENT}.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class UpdatedTables:
    """Takes the place of the tables' gradient. It is no pytree, so nothing can sum or scale it."""

    before: Tables
    after: Tables

    def __repr__(self) -> str:
        # Errors from JAX and optax quote this.
        return f"<{_NOT_A_GRADIENT}>"

    __array__ = __neg__ = __abs__ = __pow__ = astype = _refuse_arithmetic
    __add__ = __radd__ = __sub__ = __rsub__ = _refuse_arithmetic
    __mul__ = __rmul__ = __truediv__ = _refuse_arithmetic
    dtype = shape = real = conj = property(_refuse_arithmetic)


# Where JAX's errors quote only a value's type, this still shows the fix.
UpdatedTables.__qualname__ += " (pass grads as they are to jtbe.apply_gradients)"


def _tables_with_grads(params: object, grads: object) -> list[tuple[Tables, object]]:
    """Returns each `Tables` of `params`, with whatever `grads` holds in its place."""
    pairs = []
    jax.tree.map(lambda node, grad: pairs.append((node, grad)), params, grads, is_leaf=is_tables)
    return [(node, grad) for node, grad in pairs if is_tables(node)]


def lacks_updates(params: object, grads: object) -> bool:
    """Returns whether `grads` would leave any trainable tables of `params` as they are."""
    pairs = _tables_with_grads(params, grads)
    return any(tables.layout.trainable and grad is None for tables, grad in pairs)


def with_updates(
    params: object,
    grads: object,
    sparse: SparseGrad | dict[str, SparseGrad],
    skip: ArrayLike | None,
) -> Any:
    """Takes the tables' step, to turn `sparse_value_and_grad`'s results into `value_and_grad`'s."""
    names = pytrees.names_of_tables(params)
    by_name = sparse if isinstance(sparse, dict) else dict.fromkeys(names[:1], sparse)
    if sorted(by_name) != sorted(names):
        raise ValueError(f"sparse must have a gradient for each of {names}, not {list(by_name)}.")
    updates = [
        UpdatedTables(tables, functional.update(tables, by_name[name], skip=skip))
        for name, tables in zip(names, pytrees.tables_in(params), strict=True)
    ]
    return pytrees.replace_tables(params, updates, dense=grads)


def _new_tables(tables: Tables, grad: object) -> Tables:
    """Returns the tables after the step that `grad` holds, which must have started from them."""
    if grad is None:
        return tables
    if not isinstance(grad, UpdatedTables):
        raise TypeError(
            "grads must come from jtbe.value_and_grad. For the tables' part of a result of "
            "jax.grad, use jtbe.commit."
        )
    pairs = zip(jax.tree.leaves(grad.before), jax.tree.leaves(tables), strict=False)
    if grad.before.layout != tables.layout or any(old is not leaf for old, leaf in pairs):
        raise ValueError(STALE_GRADIENT)
    return grad.after


def apply_gradients(
    tx: optax.GradientTransformation, params: _Params, opt_state: _OptState, grads: object
) -> tuple[_Params, _OptState]:
    """Takes the updated tables from `grads`, and runs optax on the other parameters.

    Args:
      tx: an optax optimizer. It sees only the dense gradients, so one that clips gets a warning.
      params: the pytree that `jtbe.value_and_grad` was called on.
      opt_state: from `tx.init(jtbe.dense_params(params))`.
      grads: from `jtbe.value_and_grad`, in the same jitted function. Those of
        `jtbe.sparse_value_and_grad` leave the tables as they are.

    Returns:
      The new `params` and `opt_state`, with the structure and shapes of the old.

    Raises:
      TypeError: if `grads` comes from `jax.grad`.
      ValueError: if `grads` was taken from other tables than those of `params`, or if `tx` holds
        back steps, as `optax.MultiSteps` and `optax.apply_if_finite` do.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> params, tx = {"tables": tables, "scale": jnp.ones(())}, optax.sgd(0.1)
      >>> opt_state = tx.init(jtbe.dense_params(params))
      >>> def loss(params):
      ...     rows = jtbe.lookup(params["tables"], {"item": jnp.array([3, 7])})["item"]
      ...     return params["scale"] * rows.sum()
      >>> _, grads = jtbe.value_and_grad(loss)(params)
      >>> params, opt_state = jtbe.apply_gradients(tx, params, opt_state, grads)
    """
    pairs = _tables_with_grads(params, grads)
    stepped = [grad.after for _, grad in pairs if isinstance(grad, UpdatedTables)]
    if stepped:
        optax_checks.require_every_step(opt_state)
    if any(tables.layout.trainable for tables in stepped):
        optax_checks.warn_of_guards(tx)
    new_tables = [_new_tables(tables, grad) for tables, grad in pairs]

    tables_in_state = pytrees.tables_in(opt_state)
    if tables_in_state:
        warnings.warn(
            "opt_state holds unused arrays the size of the tables. To free them, make it with "
            "tx.init(jtbe.dense_params(params)).",
            stacklevel=2,
        )
    dense = dense_params(params)
    dense_grads = pytrees.replace_tables(params, [None] * len(pairs), dense=grads)
    updates, new_state = tx.update(dense_grads, dense_params(opt_state), dense)
    return (
        pytrees.replace_tables(params, new_tables, dense=optax.apply_updates(dense, updates)),
        pytrees.replace_tables(opt_state, tables_in_state, dense=new_state),
    )
