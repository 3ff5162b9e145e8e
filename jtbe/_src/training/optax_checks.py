"""Finds the parts of an optax optimizer that are meant for every gradient, and miss the tables'."""

import types
import warnings
import weakref

import jax
import optax

# The wrappers that hold back a step, by the type of their state.
_HOLD_BACK = {optax.MultiStepsState: "MultiSteps", optax.ApplyIfFiniteState: "apply_if_finite"}
# These keep no state that would show them, so they are found by name.
_GUARDS = frozenset(
    ["clip", "clip_by_global_norm", "adaptive_grad_clip", "zero_nans", "apply_every"]
)

# The `update` functions that `warn_of_guards` has seen.
_checked = weakref.WeakSet[types.FunctionType]()


def require_every_step(opt_state: object) -> None:
    """Refuses wrappers that hold back a step, which the tables would take all the same."""
    for node in jax.tree.leaves(opt_state, is_leaf=lambda node: type(node) in _HOLD_BACK):
        if type(node) in _HOLD_BACK:
            raise ValueError(
                f"optax.{_HOLD_BACK[type(node)]} would hold back the dense parameters' step but "
                "not the tables'. Use jtbe.sparse_value_and_grad, and call jtbe.update when you "
                "choose."
            )


def _closed_over(function: types.FunctionType) -> set[types.FunctionType]:
    """Returns the functions that a function closes over, alone or in a pytree."""
    functions: set[types.FunctionType] = set()
    for cell in function.__closure__ or ():
        try:
            leaves = jax.tree.leaves(cell.cell_contents)
        except ValueError:  # The cell is empty.
            continue
        functions.update(leaf for leaf in leaves if isinstance(leaf, types.FunctionType))
    return functions


def _transformation_names(function: types.FunctionType) -> set[str]:
    """Returns the name of the optax function that made a function, or those that it may call."""
    if (function.__module__ or "").startswith("optax."):
        return {function.__qualname__.partition(".")[0]}
    # A factory for inject_hyperparams makes its optimizer on each call, so it closes over none.
    names = set(function.__code__.co_names)
    if names.isdisjoint(["chain", "named_chain"]):
        # A "clip" in a function that makes no chain is more likely NumPy's, in a schedule.
        names.discard("clip")
    return names


def _guards_in(update: types.FunctionType) -> set[str]:
    """Returns the guards among the functions that an optimizer's `update` closes over."""
    names: set[str] = set()
    seen, pending = {update}, [update]
    while pending:
        function = pending.pop()
        names |= _transformation_names(function)
        unseen = _closed_over(function) - seen
        seen |= unseen
        pending += unseen
    return names & _GUARDS


def warn_of_guards(tx: optax.GradientTransformation) -> None:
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
