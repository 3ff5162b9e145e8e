"""Reads CUDA kernels' resources and machine code for an H100, with cuobjdump."""

import math
import re
import subprocess

# What one multiprocessor has.
REGISTERS = 65536
SHARED_BYTES = 228 * 1024
THREADS = 2048


def dump(option: str, library: str) -> dict[str, str]:
    """Returns what this option of cuobjdump prints for each function, by its mangled name."""
    command = ["cuobjdump", option, "-arch", "sm_90", library]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    pieces = re.split(r"Function[ :]+(\w+)", text)[1:]
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def resources(usage: str) -> dict[str, int]:
    """Parses a function's `-res-usage` into counts such as "REG" and "SHARED"."""
    return {key: int(count) for key, count in re.findall(r"(\w+):(\d+)", usage)}


def occupancy(used: dict[str, int], block_threads: int) -> float:
    """Returns the share of a multiprocessor's threads that a kernel can keep resident."""
    # Registers come in eights, and each block has a kilobyte of shared memory added.
    block_registers = math.ceil(used["REG"] / 8) * 8 * block_threads
    blocks = min(REGISTERS // block_registers, SHARED_BYTES // (used["SHARED"] + 1024))
    return min(blocks * block_threads / THREADS, 1)


def loads_in_flight(code: str, width: int) -> int:
    """Returns the most loads of `width` bytes that a thread issues before it uses one of them."""
    pending: dict[int, set[int]] = {}  # The registers being loaded, by that of their address.
    most = 0
    for opcode, operands in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*) ?([^;]*);", code):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        uses_a_load = any(loaded.intersection(registers) for loaded in pending.values())
        if opcode.startswith("BRA") or uses_a_load:
            pending = {}
        bits = re.search(r"\.[US]?(8|16|64|128)\b", opcode)
        size = int(bits[1]) // 8 if bits else 4
        if opcode.startswith("LDG") and size == width:
            pending[registers[-1]] = set(range(registers[0], registers[0] + width // 4))
            most = max(most, len(pending))
    return most
