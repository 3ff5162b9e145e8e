"""Finds the parts of an optax optimizer that are meant for every gradient, and miss the tables'."""

import contextlib
import types
import warnings
import weakref
from typing import Any

import jax
import optax

_HOLD_BACK = {optax.MultiStepsState: "MultiSteps", optax.ApplyIfFiniteState: "apply_if_finite"}
# These keep no state that would show them, so they are found by name.
_GUARDS = frozenset(
    ["clip", "clip_by_global_norm", "adaptive_grad_clip", "zero_nans", "apply_every"]
)

_checked = weakref.WeakSet[types.FunctionType]()


def require_every_step(opt_state: Any) -> None:
    """Refuses wrappers that hold back a step, which the tables would take all the same."""
    for node in jax.tree.leaves(opt_state, is_leaf=lambda node: type(node) in _HOLD_BACK):
        if type(node) in _HOLD_BACK:
            raise ValueError(
                f"optax.{_HOLD_BACK[type(node)]} would hold back the dense parameters' step but "
                "not the tables'. Use jtbe.sparse_value_and_grad, and call jtbe.update when you "
                "choose."
            )


def _guards_in(update: types.FunctionType) -> set[str]:
    """Returns the guards among the functions that an optimizer's `update` closes over."""
    names, seen, pending = set(), {update}, [update]
    while pending:
        function = pending.pop()
        if (function.__module__ or "").startswith("optax."):
            names.add(function.__qualname__.partition(".")[0])
        else:
            # A factory for inject_hyperparams makes its optimizer on each call, so it holds none.
            # A "clip" in a function that makes no chain is more likely NumPy's, in a schedule.
            used = set(function.__code__.co_names)
            names |= used if used & {"chain", "named_chain"} else used - {"clip"}
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                held = jax.tree.leaves(cell.cell_contents)
                inner = {x for x in held if isinstance(x, types.FunctionType)} - seen
                seen |= inner
                pending += inner
    return names & _GUARDS


def warn_of_guards(tx: Any) -> None:
    """Warns, once for each optimizer, if it clips, holds back or clears gradients."""
    if not isinstance(tx.update, types.FunctionType) or tx.update in _checked:
        return
    _checked.add(tx.update)
    if guards := _guards_in(tx.update):
        warnings.warn(
            f"optax.{min(guards)} sees only the dense gradients, and the tables take their step in "
            "full. To clip or skip both, use jtbe.sparse_value_and_grad with jtbe.global_norm and "
            "jtbe.update(skip=), as in docs/sparse-gradients.md. If only the dense gradients are "
            "meant, ignore this warning.",
            stacklevel=3,
        )
