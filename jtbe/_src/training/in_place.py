"""Checks a compiled program for copies of tables."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jtbe._src.layout.structure import Stack
from jtbe._src.training.pytrees import is_tables

_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<op>[a-z][a-z-]*)\((?P<rest>.*)"
)
# These hand a buffer on without writing a new one.
_PASSES_ON = {"bitcast", "call", "conditional", "opt-barrier", "tuple", "while"}


class _Instruction(NamedTuple):
    name: str
    type: str
    op: str
    operands: list[str]
    rest: str
    in_entry: bool


def _instructions(text: str) -> Iterator[_Instruction]:
    """Those that own a buffer, which the ones inside a fusion do not."""
    fused = set(re.findall(r" fusion\(.*calls=%([^\s,]+)", text))
    in_entry = in_fusion = False
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            in_entry, in_fusion = bool(header[1]), header[2] in fused
        elif not in_fusion and (match := _INSTRUCTION.match(line)):
            operands = re.findall(r"%([^\s,)]+)", match["rest"].split("), ")[0])
            yield _Instruction(
                match["name"], match["type"], match["op"], operands, match["rest"], in_entry
            )


def _copies(text: str, stacks: Mapping[str, Stack]) -> Iterator[tuple[Stack, _Instruction]]:
    """Finds instructions that read a stack and write a new array of its shape."""
    instructions = list(_instructions(text))
    inputs = [i for i in instructions if i.op == "parameter" and i.in_entry]
    lookups = {i.name for i in instructions if re.search(r'target="jtbe_\w+_lookup', i.rest)}
    for key, stack in stacks.items():
        # Of any type, since XLA may make a wider copy of a narrow table.
        shape = "[{},{}]".format(*stack.local.arrays["weight"].shape)
        # Names tell a stack from another input of its shape, where the caller's jit keeps them.
        named = {i.name for i in inputs if key in i.rest}
        held: set[str] = set()
        for i in instructions:
            if shape not in i.type:
                continue
            reads = any(operand in held for operand in i.operands)
            if i.op == "parameter":
                if not (i.in_entry and named) or i.name in named:
                    held.add(i.name)
            elif not reads or i.name in lookups:
                continue
            elif i.op in _PASSES_ON or i.op == "get-tuple-element" or _aliases(i):
                held.add(i.name)
            else:
                yield stack, i


def _aliases(instruction: _Instruction) -> bool:
    """Whether XLA runs it in place. Where it cannot, it puts a copy in front."""
    return "output_to_operand_aliasing" in instruction.rest or bool(
        re.search(r"dynamic[-_]update[-_]slice|scatter", instruction.name)
    )


def _stacks_in(arguments: Any) -> dict[str, Stack]:
    found = jax.tree.leaves(arguments, is_leaf=is_tables)
    return {k: s for t in found if is_tables(t) for k, s in t.layout.stacks.items()}


def assert_in_place(step: Any, /, *args: Any, **kwargs: Any) -> None:
    """Compiles `step` for these arguments, and raises `AssertionError` if it copies a table.

    A copy is silent, and makes a step cost what the table costs, not what its ids cost. The step is
    not run, so nothing is donated.

    Args:
      step: a function from `jax.jit` or `nnx.jit`.
      *args, **kwargs: its arguments, among them the tables or a model that holds them.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> @jax.jit(donate_argnums=0)
      ... def step(tables, ids):
      ...     out, pullback = jtbe.vjp(tables, {"item": ids})
      ...     return jtbe.update(tables, pullback(out))
      >>> jtbe.assert_in_place(step, tables, jnp.array([3, 7]))
    """
    if not hasattr(step, "lower"):
        raise TypeError(f"step must come from jax.jit or nnx.jit, not be {step!r}.")
    stacks = _stacks_in((args, kwargs))
    if not stacks:
        raise ValueError(
            "the arguments hold no jtbe.Tables. Pass the tables to the step: if it closes over "
            "them, they are compiled into it as a constant."
        )
    check_compiled(step.lower(*args, **kwargs).compile().as_text(), stacks)


def check_compiled(text: str, stacks: Mapping[str, Stack]) -> None:
    if not any(_instructions(text)):
        raise RuntimeError("this platform does not show the compiled program, so it is unchecked.")
    for stack, instruction in _copies(text, stacks):
        names = ", ".join(repr(table.name) for table in stack.tables[:5])
        raise AssertionError(
            f"the step copies table {names} ({stack.rows:,} x {stack.dim}) on every call, "
            f"in XLA's {instruction.name}. Donate the tables or the model with donate_argnums, "
            "return the new tables and not the old, and read the old ones only through the lookup "
            "whose gradient updates them. For an nnx.jit function that only reads, pass "
            "graph_updates=False."
        )
