"""Reads the memory and the traffic of a compiled program."""

import math
import re
from collections.abc import Iterator

import jax

_COLLECTIVE = re.compile(
    r"(?P<name>%\S+) = (?P<type>.*?) "
    r"(?P<kind>all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute)"
    r"(?P<start>-start)?\("
)


def device_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the bytes that one device holds while the program runs."""
    memory = compiled.memory_analysis()
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return total - memory.alias_size_in_bytes


def _type_bytes(hlo_type: str) -> int:
    """Returns the size of an HLO type, such as `(f32[8,2], pred[])`."""
    total = 0
    for bits, shape in re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", hlo_type):
        elements = math.prod(int(size) for size in shape.split(",") if size)
        total += int(bits or 8) // 8 * elements
    return total


def _group_size(line: str) -> int:
    """Returns how many devices take part in a collective. HLO has three ways to say it."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return len(listed[1].split(","))
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(counted[1])
    mesh, axes = re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line).groups()
    sizes = re.findall(r"('\w+')=(\d+)", mesh)
    return math.prod(int(size) for axis, size in sizes if axis in axes)


def collectives(compiled: jax.stages.Compiled) -> Iterator[tuple[str, float]]:
    """Yields each collective's line, and the bytes that it brings a device from the others.

    A loop counts once. An all-reduce counts as a ring's: a reduce-scatter and an all-gather.
    """
    text = compiled.as_text()
    # The type of an asynchronous collective's start holds its operands too, so its end's is used.
    ends = re.findall(r" = (.*?) [\w-]+-done\((%\S+)\)", text)
    result_types = {name: hlo_type for hlo_type, name in ends}
    for line in text.splitlines():
        match = _COLLECTIVE.search(line)
        if not match:
            continue
        size = _type_bytes(result_types[match["name"]] if match["start"] else match["type"])
        if match["kind"] != "collective-permute":
            devices = _group_size(line)
            copies = {"all-reduce": 2, "reduce-scatter": devices}.get(match["kind"], 1)
            size *= (devices - 1) / devices * copies
        yield line, size
