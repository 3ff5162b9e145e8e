"""Reads and rewrites traced programs, in the forms that the supported versions of JAX give them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend import core

from jtbe._src.base.jax_compat.operations import Op, op_kind, op_params
from jtbe._src.base.types import Array

# A jaxpr, with or without its constants. Newer versions of JAX have one class for both.
Program = core.Jaxpr | core.ClosedJaxpr
Equation = core.JaxprEqn
# An operand or a result of an equation.
Atom = core.Var | core.Literal

_T = TypeVar("_T")

_CALLS = frozenset([Op.JIT, Op.REMAT, Op.PLAIN_CALL, Op.CUSTOM_DERIVATIVE, Op.SHARD_MAP])


class Scan(NamedTuple):
    """Describes a `lax.scan`. Its operands are the constants, the carry and the scanned arrays."""

    body: Program
    num_constants: int
    num_carried: int
    length: int
    reverse: bool
    unroll: int

    def split(self, operands: list[_T]) -> tuple[list[_T], list[_T], list[_T]]:
        """Splits one value per operand into those of the constants, the carry and the arrays."""
        return _split_in_three(operands, self.num_constants, self.num_carried)


class While(NamedTuple):
    """Describes a `lax.while_loop`. Its operands are each program's constants, then the carry."""

    condition: Program
    body: Program
    num_condition_constants: int
    num_body_constants: int

    def split(self, operands: list[_T]) -> tuple[list[_T], list[_T], list[_T]]:
        """Splits one value per operand into the condition's constants, the body's and the carry."""
        return _split_in_three(operands, self.num_condition_constants, self.num_body_constants)


def jaxpr_and_constants(program: Program) -> tuple[core.Jaxpr, Sequence[Array]]:
    """Returns a program's jaxpr and its constants, whether or not this JAX keeps them together."""
    if isinstance(program, core.ClosedJaxpr):
        return program.jaxpr, program.consts
    return program, ()


def with_equations(program: Program, equations: list[Equation]) -> Program:
    """Returns a program with these equations. If none is new, that is the same object."""
    jaxpr, _ = jaxpr_and_constants(program)
    # JAX caches compilations by the program's identity, so one that is unchanged must stay.
    if _are_same(equations, jaxpr.eqns):
        return program
    rewritten = jaxpr.replace(eqns=equations)
    return rewritten if program is jaxpr else program.replace(jaxpr=rewritten)


def shape_of(atom: Atom) -> tuple[int, ...]:
    """Returns the shape of an operand or a result, which is `()` if it is no array."""
    return getattr(atom.aval, "shape", ())


def dtype_of(atom: Atom) -> np.dtype:
    """Returns the dtype of an operand or a result that is an array."""
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval.dtype


def inner_programs(eqn: Equation) -> list[Program]:
    """Returns the programs that an equation runs, such as a loop's body or a cond's branches."""
    params = op_params(eqn)
    programs = []
    for name in sorted(params):
        values = params[name] if isinstance(params[name], tuple) else (params[name],)
        programs += [value for value in values if isinstance(value, Program)]
    return programs


def is_call(eqn: Equation) -> bool:
    """Returns whether an equation only runs one inner program, once, on its operands."""
    return op_kind(eqn) in _CALLS


def called_program(eqn: Equation) -> Program:
    """Returns the program that a call runs."""
    return op_params(eqn)[_program_param(eqn)]


def with_called_program(eqn: Equation, program: Program) -> Equation:
    """Returns a call that runs this program. If it already does, that is the same object."""
    if program is called_program(eqn):
        return eqn
    if op_kind(eqn) is Op.REMAT and eqn.primitive is not core.primitives.remat_p:
        # This is jax.checkpoint under jax_remat3, which has no public constructor.
        params = _remat_params(eqn, program, remat_policy(eqn))
        return eqn.replace(primitive=core.primitives.remat_p, params=params)
    return _with_params(eqn, {_program_param(eqn): program})


def cond_branches(eqn: Equation) -> Sequence[Program]:
    """Returns the branches of a cond. Its first operand chooses one, which takes the others."""
    return eqn.params["branches"]


def with_cond_branches(eqn: Equation, branches: Sequence[Program]) -> Equation:
    """Returns a cond with these branches. If none is new, that is the same object."""
    if _are_same(branches, cond_branches(eqn)):
        return eqn
    return _with_params(eqn, {"branches": tuple(branches)})


def as_scan(eqn: Equation) -> Scan:
    """Returns the description of a scan."""
    params = eqn.params
    body, _ = jaxpr_and_constants(params["jaxpr"])
    # The parameters that count the operands differ between versions of JAX, so ranks tell instead.
    num_carried = _count_unstacked(eqn.outvars, body.outvars)
    return Scan(
        body=params["jaxpr"],
        num_constants=_count_unstacked(eqn.invars, body.invars) - num_carried,
        num_carried=num_carried,
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )


def with_scan_body(eqn: Equation, body: Program) -> Equation:
    """Returns a scan with this body. If it is not new, that is the same object."""
    return _with_params(eqn, {"jaxpr": body})


def as_while(eqn: Equation) -> While:
    """Returns the description of a while loop."""
    params = eqn.params
    return While(
        condition=params["cond_jaxpr"],
        body=params["body_jaxpr"],
        num_condition_constants=params["cond_nconsts"],
        num_body_constants=params["body_nconsts"],
    )


def with_while_programs(eqn: Equation, condition: Program, body: Program) -> Equation:
    """Returns a while loop with these programs. If neither is new, that is the same object."""
    return _with_params(eqn, {"cond_jaxpr": condition, "body_jaxpr": body})


def remat_policy(eqn: Equation) -> Callable[..., object] | None:
    """Returns the `policy` that a `jax.checkpoint` was given."""
    return op_params(eqn)["policy"]


def call_in_remat(
    eqn: Equation, program: Program, args: Sequence[Array], policy: Callable[..., object]
) -> Sequence[jax.Array]:
    """Runs a program as the `jax.checkpoint` of `eqn` runs its own, but under another policy.

    `jax.checkpoint` itself does not serve. Under `jax_remat3` it takes no function as its policy,
    and it differentiates what the program closes over.
    """
    _, constants = jaxpr_and_constants(program)
    return core.primitives.remat_p.bind(*constants, *args, **_remat_params(eqn, program, policy))


def evaluate_equation(
    jaxpr: core.Jaxpr, eqn: Equation, values: Mapping[core.Var, Array]
) -> Sequence[jax.Array]:
    """Returns the results of one equation of a jaxpr, given the values of its variables."""
    # A jaxpr of that one equation leaves the details of binding it to JAX.
    inputs = list(dict.fromkeys(atom for atom in eqn.invars if isinstance(atom, core.Var)))
    single = jaxpr.replace(constvars=[], invars=inputs, outvars=eqn.outvars, eqns=[eqn])
    return jax.core.eval_jaxpr(single, [], *(values[var] for var in inputs))


def identity_equation(eqn: Equation, operand: Atom) -> Equation:
    """Returns an equation that copies `operand` to the one result of `eqn`, which has its type."""
    return eqn.replace(primitive=jax.lax.copy_p, params={}, invars=[operand])


def ones_equation(eqn: Equation) -> Equation:
    """Returns an equation that gives ones in place of a unary one's result of the same type."""
    return eqn.replace(primitive=jax.lax.integer_pow_p, params={"y": 0})


def zeros_equation(eqn: Equation, operand: Atom) -> Equation:
    """Returns an equation, to go before `eqn`, whose new variable is a finite `operand` zeroed."""
    return eqn.replace(
        primitive=jax.lax.sub_p,
        params={},
        invars=[operand, operand],
        outvars=[core.Var(operand.aval)],
        effects=core.no_effects,
    )


def _split_in_three(
    values: list[_T], num_first: int, num_second: int
) -> tuple[list[_T], list[_T], list[_T]]:
    end = num_first + num_second
    return values[:num_first], values[num_first:end], values[end:]


def _are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(a is b for a, b in zip(these, those, strict=True))


def _program_param(eqn: Equation) -> str:
    """Returns the name of the parameter that holds a call's program."""
    return "call_jaxpr" if "call_jaxpr" in op_params(eqn) else "jaxpr"


def _with_params(eqn: Equation, changes: Mapping[str, object]) -> Equation:
    """Returns an equation with some parameters replaced. If none is new, it is the same object."""
    if all(value is eqn.params[name] for name, value in changes.items()):
        return eqn
    return eqn.replace(params={**eqn.params, **changes})


def _count_unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
    """Returns how many of a scan's variables have the same rank outside its body as inside."""
    return sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(outer, inner, strict=True))


def _remat_params(
    eqn: Equation, program: Program, policy: Callable[..., object] | None
) -> dict[str, Any]:
    """Returns the parameters of a `remat_p` like `eqn`. Its first operands are the constants."""
    jaxpr, _ = jaxpr_and_constants(program)
    prevent_cse = op_params(eqn).get("prevent_cse", True)
    return {
        "jaxpr": jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]),
        "policy": policy,
        # A tuple has a flag for each operand of `eqn`, and those of the new program may differ.
        "prevent_cse": any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
        "differentiated": False,
    }
