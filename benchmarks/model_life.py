"""Benchmarks what follows a model's first run, on one device and on two. It prints Markdown tables.

optax     steps with optim.from_optax and with FTRL, against the fused Adam
tracking  steps with and without track_changes
saves     full and incremental saves, and a server's update, after 1% of the rows have changed
top_k     jtbe.top_k on a bfloat16 table, against a product and lax.top_k on a float32 copy
"""

from against_itself import harness, model_life

BENCHMARKS = {
    "optax": model_life.benchmark_optax,
    "tracking": model_life.benchmark_tracking,
    "saves": model_life.benchmark_saves,
    "top_k": model_life.benchmark_top_k,
}

if __name__ == "__main__":
    harness.main(BENCHMARKS, __doc__)
