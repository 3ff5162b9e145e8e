"""Measures tables in host memory, and prints Markdown tables.

hits    the steady hit rate, against a fully associative cache of the same size and policy
growth  a prefetch, as the table grows
steps   a step on the device, in host memory, and in host memory behind a cache
"""

from against_itself import harness, host_memory

BENCHMARKS = {
    "hits": host_memory.benchmark_hits,
    "growth": host_memory.benchmark_growth,
    "steps": host_memory.benchmark_steps,
}

if __name__ == "__main__":
    harness.main(BENCHMARKS, __doc__)
