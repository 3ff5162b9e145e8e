"""A process that describes the device and measures how fast it copies."""

import os
import platform
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

from against_peers.process import Message, answer
from common.timing import measure

COPY_BYTES = 2**29  # Well beyond any cache.


def copy_bandwidth(device: str) -> float:
    """Returns the bytes that a large copy reads plus those that it writes, per second."""

    # The donated target is reused, so the time includes no allocation or page faults.
    @jax.jit(donate_argnums=1, keep_unused=True)
    def overwrite(source: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.copy(source)

    source, target = jnp.ones(COPY_BYTES // 4), jnp.zeros(COPY_BYTES // 4)

    def copy() -> jax.Array:
        nonlocal target
        target = overwrite(source, target)
        return target

    copy().block_until_ready()
    seconds = measure(copy, jax.block_until_ready, device, least_calls=5)
    return 2 * COPY_BYTES / statistics.median(seconds)


def describe(device: str) -> Message:
    """Returns the fields of a `report.Machine` that depend on the device."""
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


def serve(requests: Iterator[Message]) -> Iterator[Message]:
    for request in requests:
        yield describe(request["device"])


if __name__ == "__main__":
    answer(serve)
