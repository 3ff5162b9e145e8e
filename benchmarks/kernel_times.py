"""How long each kernel of a call takes, from a `jax.profiler` trace."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax


class KernelTime(NamedTuple):
    """A kernel's part in one call."""

    launches: float
    seconds: float


def _short_name(event: str) -> str:
    """Turns a C++ signature into "lookup" or "sort, onesweep". XLA's own names stay."""
    if found := re.search(r"DeviceRadixSort([A-Za-z]+)Kernel", event):
        return f"sort, {found[1].lower()}"
    if found := re.search(r"jtbe.*?([A-Za-z]+)Kernel", event):
        return found[1].lower()
    return re.sub(r"[ .]\d+$", "", event).lower()


def durations(profile: Any, device: str) -> dict[str, list[float]]:
    """Returns the seconds of every launch, by kernel. A CPU's trace shows only whole calls."""
    found: dict[str, list[float]] = {}
    for plane in profile.planes:
        for line in plane.lines:
            # A GPU's other lines repeat its streams' events, grouped by XLA's operations.
            is_stream = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
            for event in line.events:
                if is_stream if device == "cuda" else event.name.startswith("jtbe_"):
                    found.setdefault(_short_name(event.name), []).append(event.duration_ns / 1e9)
    return found


def kernel_times(
    call: Callable[[], Any], wait: Callable[[Any], Any], device: str, calls: int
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
        found = durations(jax.profiler.ProfileData.from_file(str(path)), device)
    if not found:
        raise RuntimeError("the trace shows no kernel. On a GPU, JAX's profiler needs CUPTI.")
    return {name: KernelTime(len(own) / calls, sum(own) / calls) for name, own in found.items()}
