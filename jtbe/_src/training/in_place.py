"""Checks a compiled program for copies of tables."""

import re
from collections.abc import Callable, Mapping, Sequence

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import HloInstruction
from jtbe._src.layout.structure import Stack
from jtbe._src.training import pytrees

# A lookup reads a stack, and its output may happen to have the stack's shape.
_LOOKUP_TARGET = re.compile(r"jtbe_\w+_lookup")


def _find_copy(instructions: Sequence[HloInstruction], stack: Stack) -> HloInstruction | None:
    """Returns the first instruction that reads a stack and writes a new array of its shape."""
    # Any dtype counts, since XLA may make a float32 copy of a 16-bit table.
    shape = stack.local.arrays["weight"].shape
    # Names tell a stack from another argument of its shape, where the caller's jit keeps them.
    has_names = any(instruction.is_argument_under(stack.key) for instruction in instructions)
    holds_stack: set[str] = set()
    for instruction in instructions:
        if not instruction.returns_shape(shape):
            continue
        if instruction.is_parameter:
            can_tell = has_names and instruction.is_in_entry
            if not can_tell or instruction.is_argument_under(stack.key):
                holds_stack.add(instruction.name)
            continue
        reads_stack = not holds_stack.isdisjoint(instruction.operands)
        if not reads_stack or _LOOKUP_TARGET.match(instruction.custom_call_target):
            continue
        if not instruction.reuses_buffer:
            return instruction
        holds_stack.add(instruction.name)
    return None


def check_compiled(text: str, stacks: Mapping[str, Stack]) -> None:
    """Raises `AssertionError` if the text of a compiled program copies any of these stacks."""
    instructions = jax_compat.hlo_instructions(text)
    if not instructions:
        raise RuntimeError("this platform does not show the compiled program, so it is unchecked.")
    for stack in stacks.values():
        copy = _find_copy(instructions, stack)
        if copy is not None:
            names = ", ".join(repr(table.name) for table in stack.tables[:5])
            raise AssertionError(
                f"the step copies table {names} ({stack.rows:,} x {stack.dim}) on every call, in "
                f"XLA's {copy.name}. Donate the tables or the model with donate_argnums, return "
                "the new tables and not the old, and read the old ones only through the lookup "
                "whose gradient updates them. For an nnx.jit function that only reads, pass "
                "graph_updates=False."
            )


def assert_in_place(step: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    """Compiles `step` for these arguments, and raises `AssertionError` if it copies a table.

    A copy is silent, and makes a step cost what the table costs, not what its ids cost. The step is
    not run, so nothing is donated.

    Args:
      step: a function from `jax.jit`, `nnx.jit` or `equinox.filter_jit`.
      *args: its positional arguments. These or `kwargs` hold the tables, or a model that has them.
      **kwargs: its keyword arguments.

    Raises:
      AssertionError: if the compiled step copies a table. The message names the usual fixes.
      TypeError: if `step` is not jitted.
      ValueError: if the arguments hold no `Tables`.
      RuntimeError: if the platform does not show its compiled programs.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> @jax.jit(donate_argnums=0)
      ... def step(tables, ids):
      ...     out, pullback = jtbe.vjp(tables, {"item": ids})
      ...     return jtbe.update(tables, pullback(out))
      >>> jtbe.assert_in_place(step, tables, jnp.array([3, 7]))
    """
    if not hasattr(step, "lower"):
        raise TypeError(f"step must come from jax.jit, nnx.jit or filter_jit, not be {step!r}.")
    stacks: dict[str, Stack] = {}
    for tables in pytrees.tables_in((args, kwargs)):
        stacks.update(tables.layout.stacks)
    if not stacks:
        raise ValueError(
            "the arguments hold no jtbe.Tables. Pass the tables to the step: if it closes over "
            "them, they are compiled into it as a constant."
        )
    compiled = step.lower(*args, **kwargs).compile()
    if not hasattr(compiled, "as_text"):
        compiled = compiled.compiled  # Equinox wraps JAX's object.
    check_compiled(compiled.as_text(), stacks)
