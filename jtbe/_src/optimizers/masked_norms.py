"""Spares a function the second norm that `optax.safe_norm` takes.

That keeps its derivative finite at zero by the double-`where` trick:

    is_small = norm(x) <= floor
    where(is_small, floor, norm(where(is_small, 1, x)))

The inner `where` is a mask. Its result is used only while `is_small` is false, and then it is `x`.
Nothing differentiates an optimizer's step, yet XLA makes one pass over the rows for the mask and
one for its norm. Without the mask every result is the same, and XLA merges the two norms.

A mask stays if it reaches anything but a norm. It may keep a division, a loop or a callback from
seeing a bad value, which JAX's checks for NaNs would report even if no result used it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Atom, Equation, Op, Program

# A value number for a scalar or a broadcast of one, and None for any other array. Variables with
# the same label have the same value.
_Label = Hashable | None
# A variable affects the function's results only while all of these hold. Each is a predicate's
# label, and the case of a select that the predicate picks.
_Conditions = frozenset[tuple[Hashable, int]]
_ALWAYS: _Conditions = frozenset()

_RESHAPES = frozenset([Op.BROADCAST, Op.RESHAPE, Op.SQUEEZE])


class _Labels:
    """The labels of a program's variables, in one call of it."""

    def __init__(
        self, program: Program, inputs: Sequence[_Label], expressions: dict[Hashable, _Label]
    ) -> None:
        """`expressions` has the label of each operation on labels. All calls share it."""
        jaxpr, _ = jax_compat.jaxpr_and_constants(program)
        self._known = dict(zip(jaxpr.invars, inputs, strict=True))
        self.of_calls: dict[int, _Labels] = {}  # By the place of the call's equation.
        for place, eqn in enumerate(jaxpr.eqns):
            operands, kind = [self.of(atom) for atom in eqn.invars], jax_compat.op_kind(eqn)
            if kind is Op.JIT:
                called = _Labels(jax_compat.called_program(eqn), operands, expressions)
                self.of_calls[place] = called
                self._known.update(zip(eqn.outvars, called.outputs, strict=True))
            elif kind in _RESHAPES:
                self._known[eqn.outvars[0]] = operands[0]
            elif kind is Op.ELEMENTWISE and not eqn.params and None not in operands:
                # Optax makes the same comparison once for each `where`.
                expression = (eqn.primitive, *operands)
                self._known[eqn.outvars[0]] = expressions.setdefault(expression, object())
        self.outputs: list[_Label] = [self.of(atom) for atom in jaxpr.outvars]

    def of(self, atom: Atom) -> _Label:
        if any(size != 1 for size in jax_compat.shape_of(atom)):
            return None if isinstance(atom, core.Literal) else self._known.get(atom)
        if isinstance(atom, core.Literal):
            return jax_compat.dtype_of(atom).name, np.asarray(atom.val).tobytes()
        if self._known.get(atom) is None:
            self._known[atom] = object()
        return self._known[atom]


def _continues_a_norm(eqn: Equation) -> bool:
    """Returns whether an equation may follow the squares in a norm or a root mean square."""
    if eqn.primitive is jax.lax.div_p:
        divisor = eqn.invars[1]
        return isinstance(divisor, core.Literal) and bool(np.all(divisor.val > 0))
    is_reshape = jax_compat.op_kind(eqn) in _RESHAPES
    return is_reshape or eqn.primitive in (jax.lax.reduce_sum_p, jax.lax.sqrt_p)


def _parts_of_norms(jaxpr: core.Jaxpr) -> set[core.Var]:
    """Returns the squares in a jaxpr, and their sums, means and roots. None is ever negative."""
    parts: set[core.Var] = set()
    for eqn in jaxpr.eqns:
        if not eqn.invars or isinstance(eqn.invars[0], core.Literal):
            continue
        is_square = eqn.primitive is jax.lax.mul_p and eqn.invars[0] is eqn.invars[1]
        if is_square or (eqn.invars[0] in parts and _continues_a_norm(eqn)):
            parts.update(eqn.outvars)
    return parts


def _unmasked(eqn: Equation, predicate: _Label, conditions: _Conditions) -> Equation:
    """Returns what replaces a select: one of its cases, if no other can affect the results."""
    for index, case in enumerate(eqn.invars[1:]):
        if (predicate, index) in conditions:
            return jax_compat.identity_equation(eqn, case)
    return eqn


def _rewrite(
    program: Program, labels: _Labels, outputs: Sequence[_Conditions]
) -> tuple[Program, list[_Conditions]]:
    """Returns a program without masks and its inputs' conditions, given those of its outputs.

    It goes backwards, as a liveness analysis does. A variable's conditions are those that all of
    its uses share.
    """
    jaxpr, _ = jax_compat.jaxpr_and_constants(program)
    parts_of_norms = _parts_of_norms(jaxpr)
    known: dict[core.Var, _Conditions] = {}

    def use(atoms: Sequence[Atom], uses: Sequence[_Conditions]) -> None:
        for atom, conditions in zip(atoms, uses, strict=True):
            if isinstance(atom, core.Var):
                known[atom] = known.get(atom, conditions) & conditions

    use(jaxpr.outvars, outputs)
    equations = list(jaxpr.eqns)
    for place, eqn in reversed(list(enumerate(equations))):
        kind = jax_compat.op_kind(eqn)
        results = [known.get(var, _ALWAYS) for var in eqn.outvars]
        operands = [_ALWAYS] * len(eqn.invars)
        if kind is Op.JIT:
            called = jax_compat.called_program(eqn)
            called, operands = _rewrite(called, labels.of_calls[place], results)
            equations[place] = jax_compat.with_called_program(eqn, called)
        elif kind is Op.SELECT or not parts_of_norms.isdisjoint(eqn.outvars):
            operands = [results[0]] * len(eqn.invars)
        if kind is Op.SELECT and (predicate := labels.of(eqn.invars[0])) is not None:
            equations[place] = _unmasked(eqn, predicate, results[0])
            for index in range(len(eqn.invars) - 1):
                operands[1 + index] |= {(predicate, index)}
        use(eqn.invars, operands)
    inputs = [known.get(var, _ALWAYS) for var in jaxpr.invars]
    return jax_compat.with_equations(program, equations), inputs


def call_unmasked(function: Callable[..., Any], *args: Any) -> Any:
    """Returns `function(*args)` for pytrees of arrays. Its derivative may not be finite."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    leaves, structure = jax.tree.leaves(args), jax.tree.structure(shapes)
    labels = _Labels(program, [None] * len(leaves), expressions={})
    rewritten, _ = _rewrite(program, labels, [_ALWAYS] * len(program.out_avals))
    jaxpr, constants = jax_compat.jaxpr_and_constants(rewritten)
    return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, constants, *leaves))
