"""Keeps the collectives of a loop apart from those that follow it, on a mesh of CPUs.

XLA's CPU runtime starts a collective once the one before it has started. A plain collective blocks,
so that is enough. A loop or a branch that holds collectives may go on in another thread, though.
A later collective that takes nothing from it can then overlap it, so that devices meet in different
orders. They then hang, or may mix up two collectives' data.

A fence is a collective that moves nothing. It comes directly after the loop and reads its result,
so every later collective waits for the loop's end. Only XLA's final schedule says what comes next,
which is why this is a compiler pass.
"""

import functools
from collections.abc import Iterator

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import InstructionProto, Result, ScheduledProgram
from jtbe._src.base.logs import logger

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_CONTROL_FLOW = ("while", "conditional")
# A program with no `jax.named_scope` of jtbe's is left alone.
_SCOPE_PREFIX = "jtbe."


def _overlapped(program: ScheduledProgram) -> Iterator[tuple[int, InstructionProto]]:
    """Yields each loop or branch that holds collectives, if the next one takes nothing from it.

    Each comes with the id of its computation.
    """
    with_collectives: set[int] = set()
    for computation, schedule in program.computations.items():
        pending: InstructionProto | None = None
        after_pending: set[int] = set()
        for instruction in schedule:
            waits = not after_pending.isdisjoint(instruction.operand_ids)
            holds_any = not with_collectives.isdisjoint(instruction.called_computation_ids)
            if holds_any or instruction.opcode in _COLLECTIVES:
                if pending is not None and not waits:
                    yield computation, pending
                with_collectives.add(computation)
                pending = instruction if instruction.opcode in _CONTROL_FLOW else None
                after_pending = {instruction.id}
            elif waits:
                after_pending.add(instruction.id)


def _written_results(program: ScheduledProgram, instruction: InstructionProto) -> list[Result]:
    """Returns some results of a loop or a branch, of which it writes at least one."""
    if instruction.opcode == "while":
        # A loop could not end unless it wrote something that its condition reads.
        return program.read_by_condition(instruction)
    # XLA has removed any result that no branch writes, so the smallest serves.
    return sorted(jax_compat.array_results(instruction), key=lambda result: result.size)[:1]


def _add_fence(program: ScheduledProgram, computation: int, instruction: InstructionProto) -> None:
    for place, shape in _written_results(program, instruction):
        name, array = f"jtbe_fence.{instruction.name}.{place}", instruction
        if place is not None:
            array = program.insert_after(
                computation,
                instruction,
                name=f"{name}.operand",
                opcode="get-tuple-element",
                shape=shape,
                tuple_index=place,
            )
        # It has no pairs of devices, so nothing moves.
        program.insert_after(
            computation, array, name=name, opcode="collective-permute", shape=shape, channel_id=1
        )


def _warn(program: ScheduledProgram, cause: str, fix: str) -> None:
    logger.warning(
        "Program %r has a loop or a branch whose collectives XLA's CPU runtime may overlap with "
        "later ones. It could then hang, or mix up their data. jtbe cannot prevent that, since %s. "
        "%s.",
        program.name,
        cause,
        fix,
    )


def _with_fences(serialized: bytes) -> bytes | None:
    """Returns a program with fences, or None to leave it as it is."""
    # This rules most programs out without parsing them.
    for words in ((_SCOPE_PREFIX,), _CONTROL_FLOW, _COLLECTIVES):
        if not any(word.encode() in serialized for word in words):
            return None
    program = ScheduledProgram(serialized)
    overlapped = list(_overlapped(program))
    if not overlapped or not program.has_scope(_SCOPE_PREFIX):
        return None
    if not all(_written_results(program, instruction) for _, instruction in overlapped):
        _warn(program, "it gives no array to wait for", "Return an array from it, and use that")
    if program.would_lose_donation:
        fix = "Upgrade to JAX 0.11 or later, or do not donate"
        _warn(program, "the program donates arguments on JAX 0.10", fix)
    if program.would_lose_host_memory:
        _warn(program, "the program uses host memory", 'On CPUs, give tables memory="device"')
    if program.would_lose_donation or program.would_lose_host_memory:
        return None
    for computation, instruction in overlapped:
        _add_fence(program, computation, instruction)
    return program.serialized()


@functools.cache
def install() -> None:
    """Has XLA add fences to the CPU programs that it compiles from now on."""
    jax_compat.add_cpu_pass("jtbe_loop_fences", _with_fences)
