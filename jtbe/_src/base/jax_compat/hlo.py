"""Parses the text of a program that XLA has compiled."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# As in `ENTRY %main.3 (x: f32[8]) -> f32[8] {`.
_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(")
# As in `ROOT %add.1 = f32[8]{0} add(%x, %y), metadata={...}`.
_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][a-z-]*)\((?P<rest>.*)"
)
_FUSED_COMPUTATION = re.compile(r" fusion\(.*calls=%([^\s,]+)")
_OPERAND = re.compile(r"%([^\s,)]+)")
_TARGET = re.compile(r'custom_call_target="([^"]*)"')
# XLA names a fusion after the operations in it.
_PARTIAL_WRITE = re.compile(r"dynamic[-_]update[-_]slice|scatter")

# The opcodes that hand a buffer on without writing a new one.
PASSES_ON = frozenset(
    ["bitcast", "call", "conditional", "get-tuple-element", "opt-barrier", "tuple", "while"]
)


class HloInstruction(NamedTuple):
    """Describes one instruction of a compiled program."""

    name: str
    type: str  # As in `f32[100,8]{1,0}`, or a tuple of those.
    opcode: str
    operands: list[str]  # Their names.
    rest: str  # All that follows the opcode.
    is_in_entry: bool

    @property
    def is_parameter(self) -> bool:
        """Tells whether it is a parameter of the program, or of a branch or a loop's body."""
        return self.opcode == "parameter"

    @property
    def custom_call_target(self) -> str:
        """Returns the name of the handler that a custom call runs, or else an empty string."""
        match = _TARGET.search(self.rest)
        return match[1] if match else ""

    @property
    def reuses_buffer(self) -> bool:
        """Tells whether its result lies in an operand's buffer.

        Where XLA cannot run such an instruction in place, it puts a `copy` in front.
        """
        return (
            self.opcode in PASSES_ON
            or "output_to_operand_aliasing" in self.rest
            or _PARTIAL_WRITE.search(self.name) is not None
        )

    def returns_shape(self, shape: Sequence[int]) -> bool:
        """Returns whether any of its results has this shape, in any dtype."""
        return f"[{','.join(map(str, shape))}]" in self.type

    def is_argument_under(self, key: str) -> bool:
        """Returns whether it is an argument of the program that has `key` in its pytree path."""
        return self.is_parameter and self.is_in_entry and key in self.rest


def hlo_instructions(text: str) -> list[HloInstruction]:
    """Returns the instructions that have a buffer, which those inside a fusion do not.

    Args:
      text: from `jax.stages.Compiled.as_text`.
    """
    fused = set(_FUSED_COMPUTATION.findall(text))
    instructions = []
    is_in_entry = is_in_fusion = False
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            is_in_entry = header["entry"] is not None
            is_in_fusion = header["name"] in fused
        elif not is_in_fusion and (match := _INSTRUCTION.match(line)):
            operand_list = match["rest"].split("), ")[0]
            instruction = HloInstruction(
                name=match["name"],
                type=match["type"],
                opcode=match["opcode"],
                operands=_OPERAND.findall(operand_list),
                rest=match["rest"],
                is_in_entry=is_in_entry,
            )
            instructions.append(instruction)
    return instructions
