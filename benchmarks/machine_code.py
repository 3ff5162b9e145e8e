"""Reads the main CUDA kernels' machine code for an H100, and prints a Markdown table.

It needs no GPU, but cuobjdump and nvdisasm on the PATH. "In flight" is the most loads of that
width, each with an address of its own, that a thread issues before it uses one of them.
"""

import importlib.util
import re
import subprocess
import sys
from collections.abc import Iterator

# By a piece of the mangled name: a title, the threads of a block, and the bytes of a row's loads.
KERNELS = {
    "LookupKernel.*7Float32ELb1E": ("lookup, float32", 256, 16),
    "LookupKernel.*8Bfloat16E": ("lookup, bfloat16", 256, 16),
    "LookupKernel.*_6Float8E": ("lookup, FP8", 256, 8),
    "WeightGradKernel.*7Float32ELb1E": ("weights' gradient, float32", 256, 16),
    "ChunksKernel.*JobE0E": ("update, float32", 128, 16),
    "ChunksKernel.*JobE1E": ("update, narrow or cached", 128, 16),
}
REGISTERS, SHARED_BYTES, THREADS = 65536, 228 * 1024, 2048  # Of one multiprocessor.


def dump(option: str, library: str) -> Iterator[tuple[str, str]]:
    """Each function's name and text."""
    command = ["cuobjdump", option, "-arch", "sm_90", library]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    pieces = re.split(r"Function[ :]+(\w+)", text)[1:]
    return zip(pieces[::2], pieces[1::2], strict=True)


def in_flight(code: str, width: int) -> int:
    pending: dict[int, set[int]] = {}  # The registers being loaded, by that of their address.
    most = 0
    for name, operands in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*) ?([^;]*);", code):
        registers = [int(n) for n in re.findall(r"\bR(\d+)", operands)]
        if name.startswith("BRA") or any(own.intersection(registers) for own in pending.values()):
            pending = {}
        bits = re.search(r"\.[US]?(8|16|64|128)\b", name)
        if name.startswith("LDG") and (int(bits[1]) // 8 if bits else 4) == width:
            pending[registers[-1]] = set(range(registers[0], registers[0] + width // 4))
            most = max(most, len(pending))
    return most


def main() -> None:
    if not (module := importlib.util.find_spec("jtbe._cuda")):
        sys.exit("error: this jtbe was built without its CUDA kernels.")
    usage, code = (dict(dump(option, module.origin)) for option in ("-res-usage", "-sass"))
    print(
        "| Kernel | Registers | Local bytes | Occupancy | Load, bytes | In flight |\n"
        + "|---" * 6
        + "|"
    )
    for pattern, (title, threads, width) in KERNELS.items():
        (name,) = (name for name in usage if re.search(pattern, name))
        used = {key: int(n) for key, n in re.findall(r"(\w+):(\d+)", usage[name])}
        # Registers come in eights, and each block has a kilobyte of shared memory added.
        blocks = (
            REGISTERS // (-(-used["REG"] // 8) * 8 * threads),
            SHARED_BYTES // (used["SHARED"] + 1024),
        )
        occupancy = min(min(blocks) * threads / THREADS, 1)
        row = title, used["REG"], used["STACK"] + used["LOCAL"], f"{occupancy:.0%}", width
        print(f"| {' | '.join(map(str, row))} | {in_flight(code[name], width)} |")


if __name__ == "__main__":
    main()
