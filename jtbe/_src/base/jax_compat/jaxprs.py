"""Reads and rewrites traced programs, in the forms that the supported versions of JAX give them."""

import abc
from collections.abc import Sequence
from typing import Any

from jax.extend import core


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """Returns a jaxpr and its constants, whether or not this JAX keeps them in one object."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def _settings(eqn: Any) -> dict[str, Any]:
    # JAX's newer operations share one primitive, and are an object in its parameters.
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


def operation(eqn: Any) -> str:
    """Returns the name of what an equation does."""
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name


def inner_programs(eqn: Any) -> list[Any]:
    """Returns the programs that an equation runs, such as a loop's body."""
    return list(core.jaxprs_in_params(_settings(eqn)))


def scan_counts(eqn: Any) -> tuple[int, int]:
    """Returns how many of a scan's inputs are constants, and how many are the carry."""
    body = opened(eqn.params["jaxpr"])[0]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ([getattr(v.aval, "ndim", 0) for v in variables] for variables in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    # Told apart by rank, since the parameters that count them differ between versions of JAX.
    carried = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carried, carried


def remat_params(program: Any, policy: Any, prevent_cse: Any) -> dict[str, Any]:
    """Returns the parameters of `remat_p`, whose first operands are the program's constants."""
    jaxpr = opened(program)[0]
    return {
        "jaxpr": jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]),
        "policy": policy,
        "prevent_cse": any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
        "differentiated": False,
    }


def _with_programs(eqn: Any, **programs: Any) -> Any:
    """Returns the equation with these inner programs. If none is new, it is the same object."""
    old = _settings(eqn)
    if all(new is old[name] for name, new in programs.items()):
        return eqn
    if operation(eqn) == "RematTraced":
        # This is jax.checkpoint under jax_remat3, which has no public constructor.
        params = remat_params(programs["jaxpr"], old["policy"], old.get("prevent_cse", True))
        return eqn.replace(primitive=core.primitives.remat_p, params=params)
    return eqn.replace(params={**eqn.params, **programs})


# The operations that run one program once, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(["jit", "remat2", "RematTraced", "shard_map"], "jaxpr"),
    **dict.fromkeys(
        ["closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"
    ),
}

# What a `Dataflow` knows of one variable. None is the fact of every other variable.
Fact = Any
Rewritten = tuple[list[Any], list[Fact]]


class Dataflow(abc.ABC):
    """Follows facts about variables forwards through a program, its calls, branches and loops.

    A subclass says what an ordinary equation does to facts, and may replace the equation.
    """

    @abc.abstractmethod
    def apply(self, eqn: Any, facts: list[Fact]) -> Rewritten:
        """Returns the equations to take this one's place, and the facts of its outputs."""

    @abc.abstractmethod
    def join(self, a: Fact, b: Fact) -> Fact:
        """Returns the fact of a variable that is one of two, as the program runs."""

    def of_constant(self, value: Any) -> Fact:
        """Returns the fact of an array that the program closes over."""
        return None

    def of_result(self, eqn: Any, fact: Fact) -> Fact:
        """Returns the fact of a call's output, from the fact that it has inside the call."""
        return fact

    def branch_on(self, fact: Fact) -> None:  # noqa: B027
        """Receives the fact of a variable that decides a branch or ends a loop."""

    def run(self, program: Any, inputs: Sequence[Fact]) -> tuple[Any, list[Fact]]:
        """Returns the rewritten program, and the facts of its outputs."""
        jaxpr, consts = opened(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known.update(zip(jaxpr.constvars, map(self.of_constant, consts), strict=True))

        def read(atoms: Sequence[Any]) -> list[Fact]:
            return [None if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

        eqns = []
        for eqn in jaxpr.eqns:
            replacement, facts = self._equation(eqn, read(eqn.invars))
            eqns += replacement
            known.update(zip(eqn.outvars, facts, strict=True))
        # JAX caches compilations by the program's identity, so one that is unchanged must stay.
        if list(map(id, eqns)) != list(map(id, jaxpr.eqns)):
            rewritten = jaxpr.replace(eqns=eqns)
            program = rewritten if program is jaxpr else program.replace(jaxpr=rewritten)
        return program, read(jaxpr.outvars)

    def _equation(self, eqn: Any, facts: list[Fact]) -> Rewritten:
        name = operation(eqn)
        if name in _CALLS:
            program, results = self.run(_settings(eqn)[_CALLS[name]], facts)
            results = [self.of_result(eqn, fact) for fact in results]
            return [_with_programs(eqn, **{_CALLS[name]: program})], results
        rules = {"cond": self._cond, "scan": self._scan, "while": self._while}
        return rules.get(name, self.apply)(eqn, facts)

    def _join_all(self, these: Sequence[Fact], those: Sequence[Fact]) -> list[Fact]:
        return [a if a == b else self.join(a, b) for a, b in zip(these, those, strict=True)]

    def _cond(self, eqn: Any, facts: list[Fact]) -> Rewritten:
        self.branch_on(facts[0])
        old = eqn.params["branches"]
        new, by_branch = zip(*(self.run(branch, facts[1:]) for branch in old), strict=True)
        results = by_branch[0]
        for others in by_branch[1:]:
            results = self._join_all(results, others)
        is_same = all(a is b for a, b in zip(new, old, strict=True))
        return [_with_programs(eqn, branches=old if is_same else new)], results

    def _loop(
        self, body: Any, consts: list[Fact], carry: list[Fact], slices: list[Fact]
    ) -> tuple[Any, list[Fact]]:
        """Returns the rewritten body, and the facts that hold of its outputs in every iteration."""
        while True:
            program, results = self.run(body, [*consts, *carry, *slices])
            joined = self._join_all(carry, results[: len(carry)])
            if joined == carry:
                return program, [*carry, *results[len(carry) :]]
            carry = joined

    def _scan(self, eqn: Any, facts: list[Fact]) -> Rewritten:
        constants, carried = scan_counts(eqn)
        consts, rest = facts[:constants], facts[constants:]
        body, results = self._loop(eqn.params["jaxpr"], consts, rest[:carried], rest[carried:])
        return [_with_programs(eqn, jaxpr=body)], results

    def _while(self, eqn: Any, facts: list[Fact]) -> Rewritten:
        params = eqn.params
        first = params["cond_nconsts"]
        last = first + params["body_nconsts"]
        body, results = self._loop(params["body_jaxpr"], facts[first:last], facts[last:], [])
        test, (goes_on,) = self.run(params["cond_jaxpr"], [*facts[:first], *results])
        self.branch_on(goes_on)
        return [_with_programs(eqn, cond_jaxpr=test, body_jaxpr=body)], results
