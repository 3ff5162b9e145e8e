"""Reads how long each kernel of a call takes from a `jax.profiler` trace."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from common.timing import Output


class KernelTime(NamedTuple):
    """How often one call launches a kernel, and how long those launches take in all."""

    launches: float
    seconds: float


def _short_name(event: str) -> str:
    """Turns a C++ signature into "lookup" or "sort, onesweep". XLA's own names stay."""
    if match := re.search(r"DeviceRadixSort([A-Za-z]+)Kernel", event):
        return f"sort, {match[1].lower()}"
    if match := re.search(r"jtbe.*?([A-Za-z]+)Kernel", event):
        return match[1].lower()
    return re.sub(r"[ .]\d+$", "", event).lower()


def durations(profile: jax.profiler.ProfileData, device: str) -> dict[str, list[float]]:
    """Returns the seconds of every launch, by kernel. A CPU's trace shows only whole calls."""
    seconds: dict[str, list[float]] = {}
    for plane in profile.planes:
        for line in plane.lines:
            # A GPU's other lines repeat its streams' events, grouped by XLA's operations.
            is_stream = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
            for event in line.events:
                is_kernel = is_stream if device == "cuda" else event.name.startswith("jtbe_")
                if is_kernel:
                    seconds.setdefault(_short_name(event.name), []).append(event.duration_ns / 1e9)
    return seconds


def kernel_times(
    call: Callable[[], Output], wait: Callable[[Output], object], device: str, calls: int
) -> dict[str, KernelTime]:
    """Traces some calls, after one that compiles, and returns the means in order of launch."""
    wait(call())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory(prefix="jtbe-trace-") as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(calls):
                output = call()
            wait(output)
        (path,) = Path(folder).rglob("*.xplane.pb")
        by_kernel = durations(jax.profiler.ProfileData.from_file(str(path)), device)
    if not by_kernel:
        raise RuntimeError("the trace shows no kernel. On a GPU, JAX's profiler needs CUPTI.")
    return {
        name: KernelTime(len(seconds) / calls, sum(seconds) / calls)
        for name, seconds in by_kernel.items()
    }
