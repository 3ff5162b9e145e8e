"""Reads the main CUDA kernels' machine code for an H100, and prints a Markdown table.

It needs no GPU, but cuobjdump and nvdisasm on the PATH. "In flight" is the most loads of that
width, each with an address of its own, that a thread issues before it uses one of them.
"""

import importlib.util
import re
import sys
from typing import NamedTuple

from common.markdown import print_table
from compile_only import sass


class Kernel(NamedTuple):
    """A row of the table. `pattern` matches the mangled name of exactly one kernel."""

    title: str
    pattern: str
    block_threads: int
    load_bytes: int


KERNELS = [
    Kernel("lookup, float32", "LookupKernel.*7Float32ELb1E", 256, 16),
    Kernel("lookup, bfloat16", "LookupKernel.*8Bfloat16E", 256, 16),
    Kernel("lookup, FP8", "LookupKernel.*_6Float8E", 256, 8),
    Kernel("weights' gradient, float32", "WeightGradKernel.*7Float32ELb1E", 256, 16),
    Kernel("update, float32", "ChunksKernel.*JobE0E", 128, 16),
    Kernel("update, low precision or cached", "ChunksKernel.*JobE1E", 128, 16),
]


def main() -> None:
    module = importlib.util.find_spec("jtbe._cuda")
    if not module:
        sys.exit("error: this jtbe was built without its CUDA kernels.")
    usages = sass.dump("-res-usage", module.origin)
    code = sass.dump("-sass", module.origin)
    rows = []
    for kernel in KERNELS:
        (name,) = [name for name in usages if re.search(kernel.pattern, name)]
        used = sass.resources(usages[name])
        row = [
            kernel.title,
            str(used["REG"]),
            str(used["STACK"] + used["LOCAL"]),
            f"{sass.occupancy(used, kernel.block_threads):.0%}",
            str(kernel.load_bytes),
            str(sass.loads_in_flight(code[name], kernel.load_bytes)),
        ]
        rows.append(row)
    header = ["Kernel", "Registers", "Local bytes", "Occupancy", "Load, bytes", "In flight"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
