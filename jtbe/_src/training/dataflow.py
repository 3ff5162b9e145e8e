"""Follows facts about variables forwards through a traced program."""

import abc
from collections.abc import Sequence
from typing import Generic, TypeVar

from jax.extend import core

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Atom, Equation, Op, Program
from jtbe._src.base.types import Array

# What a `Dataflow` knows of one variable. None is the fact of every variable that it ignores.
Fact = TypeVar("Fact")
# The equations that take an equation's place, and the facts of its results.
Rewritten = tuple[list[Equation], list[Fact | None]]


class Dataflow(abc.ABC, Generic[Fact]):
    """Follows facts through a program's equations, and into its calls, branches and loops.

    A subclass says what an ordinary equation does to facts, and may replace the equation.
    """

    @abc.abstractmethod
    def apply(self, eqn: Equation, facts: list[Fact | None]) -> Rewritten[Fact]:
        """Returns what replaces an ordinary equation, given the facts of its operands."""

    @abc.abstractmethod
    def join(self, a: Fact | None, b: Fact | None) -> Fact | None:
        """Returns the fact of a variable that may be either of two, as the program runs.

        Repeated joins must reach a fixed point, or a loop would be followed for ever.
        """

    def of_constant(self, value: Array) -> Fact | None:
        """Returns the fact of an array that the program closes over."""
        return None

    def of_call_result(self, eqn: Equation, fact: Fact | None) -> Fact | None:
        """Returns the fact of a call's result, from the fact that it has inside the call."""
        return fact

    def branch_on(self, fact: Fact | None) -> None:
        """Receives the fact of a variable that chooses a branch or ends a loop."""

    def run(
        self, program: Program, inputs: Sequence[Fact | None]
    ) -> tuple[Program, list[Fact | None]]:
        """Returns the rewritten program and the facts of its outputs, given those of its inputs."""
        jaxpr, constants = jax_compat.jaxpr_and_constants(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            known[var] = self.of_constant(constant)

        def facts_of(atoms: Sequence[Atom]) -> list[Fact | None]:
            return [None if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

        equations = []
        for eqn in jaxpr.eqns:
            replacement, results = self._equation(eqn, facts_of(eqn.invars))
            equations += replacement
            known.update(zip(eqn.outvars, results, strict=True))
        return jax_compat.with_equations(program, equations), facts_of(jaxpr.outvars)

    def _equation(self, eqn: Equation, facts: list[Fact | None]) -> Rewritten[Fact]:
        if jax_compat.is_call(eqn):
            return self._call(eqn, facts)
        match jax_compat.op_kind(eqn):
            case Op.COND:
                return self._cond(eqn, facts)
            case Op.SCAN:
                return self._scan(eqn, facts)
            case Op.WHILE:
                return self._while(eqn, facts)
            case _:
                return self.apply(eqn, facts)

    def _join_all(
        self, these: Sequence[Fact | None], those: Sequence[Fact | None]
    ) -> list[Fact | None]:
        return [a if a == b else self.join(a, b) for a, b in zip(these, those, strict=True)]

    def _call(self, eqn: Equation, facts: list[Fact | None]) -> Rewritten[Fact]:
        program, inside = self.run(jax_compat.called_program(eqn), facts)
        results = [self.of_call_result(eqn, fact) for fact in inside]
        return [jax_compat.with_called_program(eqn, program)], results

    def _cond(self, eqn: Equation, facts: list[Fact | None]) -> Rewritten[Fact]:
        index, *operands = facts
        self.branch_on(index)
        runs = [self.run(branch, operands) for branch in jax_compat.cond_branches(eqn)]
        _, results = runs[0]
        for _, other_results in runs[1:]:
            results = self._join_all(results, other_results)
        return [jax_compat.with_cond_branches(eqn, [branch for branch, _ in runs])], results

    def _loop(
        self,
        body: Program,
        constants: list[Fact | None],
        carry: list[Fact | None],
        slices: list[Fact | None],
    ) -> tuple[Program, list[Fact | None]]:
        """Returns the rewritten body, and the facts that hold of its outputs in every iteration."""
        while True:
            rewritten, results = self.run(body, [*constants, *carry, *slices])
            joined = self._join_all(carry, results[: len(carry)])
            if joined == carry:
                return rewritten, [*carry, *results[len(carry) :]]
            carry = joined

    def _scan(self, eqn: Equation, facts: list[Fact | None]) -> Rewritten[Fact]:
        scan = jax_compat.as_scan(eqn)
        constants, carry, slices = scan.split(facts)
        body, results = self._loop(scan.body, constants, carry, slices)
        return [jax_compat.with_scan_body(eqn, body)], results

    def _while(self, eqn: Equation, facts: list[Fact | None]) -> Rewritten[Fact]:
        loop = jax_compat.as_while(eqn)
        condition_constants, body_constants, carry = loop.split(facts)
        body, results = self._loop(loop.body, body_constants, carry, slices=[])
        condition, (goes_on,) = self.run(loop.condition, [*condition_constants, *results])
        self.branch_on(goes_on)
        return [jax_compat.with_while_programs(eqn, condition, body)], results
