"""Reads and extends a program that XLA has scheduled, in the form of its `HloModuleProto`.

Only a few fields of xla/service/hlo.proto are declared here, and protobuf carries the others along
untouched. A trip through HLO's text would not: it loses the sign of a constant's zeros.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.extend.xla
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message

# Their fields are those of `_MESSAGES`.
InstructionProto: TypeAlias = Message
_ShapeProto: TypeAlias = Message

# Each message's fields by name, with their numbers and types. A list marks a repeated one.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Module": {
        "name": (1, "string"),
        "computations": (3, ["Computation"]),
        "host_program_shape": (4, "ProgramShape"),
        "schedule": (7, "Schedule"),
        "input_output_alias": (8, "bytes"),
        "buffer_donor": (18, "bytes"),
    },
    "Computation": {"instructions": (2, ["Instruction"]), "id": (5, "int64")},
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "tuple_index": (13, "int64"),
        "channel_id": (26, "int64"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "called_computation_ids": (38, ["int64"]),
    },
    "Metadata": {"op_name": (2, "string")},
    "ProgramShape": {"parameters": (1, ["Shape"]), "result": (2, "Shape")},
    "Shape": {
        "element_type": (2, "int32"),
        "dimensions": (3, ["int64"]),
        "tuple_shapes": (4, ["Shape"]),
        "layout": (5, "Layout"),
    },
    "Layout": {"memory_space": (8, "int64")},
    "Schedule": {"sequences": (1, ["SequenceEntry"])},
    "SequenceEntry": {"computation_id": (1, "int64"), "sequence": (2, "Sequence")},
    "Sequence": {"instruction_ids": (1, ["int64"])},
}
# The element types of shapes that are no arrays.
_TUPLE, _TOKEN = 13, 17


@functools.cache
def _module_class() -> type[Message]:
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
            if isinstance(kind, list):
                field.label, (kind,) = field.LABEL_REPEATED, kind
            if kind in _MESSAGES:
                field.type_name = kind
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Module"))


def _is_on_host(shape: _ShapeProto) -> bool:
    return shape.layout.memory_space != 0 or any(map(_is_on_host, shape.tuple_shapes))


class Result(NamedTuple):
    """An array that an instruction gives."""

    place: int | None  # In the instruction's tuple, or None if it gives only this array.
    shape: _ShapeProto

    @property
    def size(self) -> int:
        return math.prod(self.shape.dimensions)


def array_results(instruction: InstructionProto) -> list[Result]:
    """Returns those of an instruction's results that are arrays with any elements."""
    shape = instruction.shape
    results = [Result(None, shape), *itertools.starmap(Result, enumerate(shape.tuple_shapes))]
    return [
        each for each in results if each.shape.element_type not in (_TUPLE, _TOKEN) and each.size
    ]


class ScheduledProgram:
    """A program whose instructions have their order.

    Attributes:
      name: as in "jit_step".
      computations: each computation's instructions in that order, by its id. A computation comes
        before those that call it.
    """

    def __init__(self, serialized: bytes) -> None:
        self._module = module = _module_class().FromString(serialized)
        self.name: str = module.name
        self._protos = {computation.id: computation for computation in module.computations}
        self._orders = {
            entry.computation_id: entry.sequence.instruction_ids
            for entry in module.schedule.sequences
        }
        self.computations: dict[int, list[InstructionProto]] = {}
        for key, computation in self._protos.items():
            by_id = {instruction.id: instruction for instruction in computation.instructions}
            self.computations[key] = [by_id[each] for each in self._orders.get(key, [])]

    @property
    def would_lose_donation(self) -> bool:
        """Tells whether XLA would forget which arguments it donates, if a pass changed it."""
        donates = bool(self._module.input_output_alias or self._module.buffer_donor)
        return donates and jax.__version_info__ < (0, 11)

    @property
    def would_lose_host_memory(self) -> bool:
        """Tells whether XLA would forget that arrays are in host memory, if a pass changed it."""
        signature = self._module.host_program_shape
        return any(map(_is_on_host, [*signature.parameters, signature.result]))

    def has_scope(self, prefix: str) -> bool:
        """Returns whether any instruction lies in a `jax.named_scope` whose name starts so."""
        # A transformation wraps a scope's name, as in "jit(step)/jvp(jtbe.lookup)/add".
        scope = re.compile(rf"(^|/|(?<!jit)\(){re.escape(prefix)}")
        instructions = itertools.chain.from_iterable(self.computations.values())
        return any(scope.search(each.metadata.op_name) for each in instructions)

    def read_by_condition(self, loop: InstructionProto) -> list[Result]:
        """Returns the `array_results` of a `while` that its condition may read."""
        _, condition = (self.computations[key] for key in loop.called_computation_ids)
        (state,) = [each.id for each in condition if each.opcode == "parameter"]
        readers = [each for each in condition if state in each.operand_ids]
        if any(each.opcode != "get-tuple-element" for each in readers):
            return array_results(loop)
        indices = {each.tuple_index for each in readers}
        return [result for result in array_results(loop) if result.place in indices]

    def insert_after(
        self, computation: int, operand: InstructionProto, **fields: object
    ) -> InstructionProto:
        """Adds an instruction that takes one operand and directly follows it, and returns it."""
        instructions, order = self._protos[computation].instructions, self._orders[computation]
        # An id holds its computation's, and then a number that is unique within that.
        new_id = max(order) + 1
        order.insert(list(order).index(operand.id) + 1, new_id)
        return instructions.add(id=new_id, operand_ids=[operand.id], **fields)

    def serialized(self) -> bytes:
        return self._module.SerializeToString()


def add_cpu_pass(name: str, transform: Callable[[bytes], bytes | None]) -> None:
    """Has XLA pass each scheduled CPU program to `transform`, which returns a new one or None."""
    stage = jax.extend.xla.PipelineStage.POST_SCHEDULER
    jax.extend.xla.register_hlo_module_transformation(
        transform, name=name, stage=stage, platforms="cpu"
    )
