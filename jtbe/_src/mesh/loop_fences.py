"""Keeps the collectives of a loop apart from those that follow it, on a mesh of CPUs.

XLA's CPU runtime starts a collective once the one before it has started. A plain collective blocks,
so that is enough. A loop or a branch that holds collectives may go on in another thread, though.
A later collective that takes nothing from it can then overlap it, so that devices meet in different
orders. They then hang, or take one collective for another.

A fence is a collective that moves nothing. It comes directly after the loop and reads its result,
so every later collective waits for the loop's end. Only XLA's final schedule says what comes next,
which is why this is a compiler pass.
"""

import functools
from collections.abc import Iterator

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import InstructionProto, ScheduledProgram
from jtbe._src.base.logs import logger

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_CONTROL_FLOW = ("while", "conditional")
_WARNING = (
    "A program on a mesh of CPUs has a loop whose collectives XLA may overlap with later ones. It "
    "could then hang, or mix up their data. jtbe cannot prevent that in a program that %s. %s."
)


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


def _written_results(program: ScheduledProgram, instruction: InstructionProto) -> list[int]:
    """Returns the indices of some small results of a loop or a branch, of which it writes one."""
    if instruction.opcode == "while":
        # A loop could not end unless it wrote something that its condition reads.
        return program.condition_reads(instruction)
    # XLA has removed any result that no branch writes.
    sizes = jax_compat.result_sizes(instruction)
    not_empty = [index for index, size in enumerate(sizes) if size]
    return sorted(not_empty, key=sizes.__getitem__)[:1]


def _add_fence(program: ScheduledProgram, computation: int, instruction: InstructionProto) -> None:
    for index in _written_results(program, instruction):
        name, shape = f"{instruction.name}.{index}", instruction.shape.tuple_shapes[index]
        result = program.insert_after(
            computation,
            instruction,
            name=f"jtbe_fenced.{name}",
            opcode="get-tuple-element",
            shape=shape,
            tuple_index=index,
        )
        # It has no pairs of devices, so nothing moves.
        program.insert_after(
            computation,
            result,
            name=f"jtbe_fence.{name}",
            opcode="collective-permute",
            shape=shape,
            channel_id=1,
        )


def _with_fences(serialized: bytes) -> bytes | None:
    """Returns a program with fences, or None to leave it as it is."""
    # This rules most programs out without parsing them, including all that do not use jtbe.
    for words in (("jtbe",), _CONTROL_FLOW, _COLLECTIVES):
        if not any(word.encode() in serialized for word in words):
            return None
    program = ScheduledProgram(serialized)
    overlapped = list(_overlapped(program))
    if not overlapped:
        return None
    if program.would_lose_donation:
        logger.warning(_WARNING, "donates arguments on JAX 0.10", "Upgrade to JAX 0.11 or later")
        return None
    if program.would_lose_host_memory:
        logger.warning(_WARNING, "uses host memory", 'On CPUs, give tables memory="device"')
        return None
    for computation, instruction in overlapped:
        _add_fence(program, computation, instruction)
    return program.serialized()


@functools.cache
def install() -> None:
    """Has XLA add fences to the CPU programs that it compiles from now on."""
    jax_compat.add_cpu_pass("jtbe_loop_fences", _with_fences)
