"""Compiles a step of MLPerf's DLRM-DCNv2 for H100s, and prints its memory and its traffic.

It runs nothing, and needs JAX's CUDA plugin but no GPU. Without a GPU, set JAX_PLATFORMS=cpu.
"""

import jax

from common.markdown import print_table
from compile_only.mlperf import compile_step
from compile_only.programs import collectives, device_bytes


def measure_step(hosts: int, exchange_dtype: str) -> list[str]:
    """Returns one row of the table."""
    step = compile_step(hosts, exchange_dtype=exchange_dtype)
    received = list(collectives(step.compiled))
    for_tables = sum(size for line, size in received if "/jtbe." in line)
    for_dense = sum(size for _, size in received) - for_tables
    sizes = step.plan.bytes.max(), device_bytes(step.compiled), for_tables, for_dense
    return [str(8 * hosts), exchange_dtype, *(f"{size / 1e6:,.0f}" for size in sizes)]


def main() -> None:
    print(f"JAX {jax.__version__}. Megabytes per device.\n")
    print_table(
        ["H100s", "Exchange", "Tables", "Whole step", "Received for tables", "For the dense model"],
        [measure_step(hosts, dtype) for hosts in (1, 8) for dtype in ("float32", "bfloat16")],
    )


if __name__ == "__main__":
    main()
