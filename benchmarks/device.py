"""A process, started by run.py, that describes the device and measures how fast it copies."""

import json
import os
import platform
import re
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from worker import measure

COPY_BYTES = 2**29  # Well beyond any cache.


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written, per second."""

    # The donated target is reused, so the time includes no allocation or page faults.
    @partial(jax.jit, donate_argnums=1, keep_unused=True)
    def overwrite(source: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.copy(source)

    source, target = jnp.ones(COPY_BYTES // 4), jnp.zeros(COPY_BYTES // 4)

    def copy() -> jax.Array:
        nonlocal target
        target = overwrite(source, target)
        return target

    copy().block_until_ready()
    return 2 * COPY_BYTES / statistics.median(measure(copy, jax.block_until_ready, device, 5))


def describe(device: str) -> dict[str, Any]:
    if device == "cuda":
        gpu = jax.devices("cuda")[0]  # Raises where JAX would quietly settle for the CPU.
        name, memory = gpu.device_kind, gpu.memory_stats()["bytes_limit"]
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = model[1] if model else platform.machine()
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "name": name,
        "memory": memory,
        "copy_bandwidth": copy_bandwidth(device),
        "version": f"JAX {jax.__version__}",
    }


if __name__ == "__main__":
    print(json.dumps(describe(json.loads(sys.stdin.readline())["device"])))
