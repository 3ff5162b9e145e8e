"""Guards against the ways in which JAX loses track of host memory, or aborts the process."""

import os
import sys
from collections.abc import Sequence

import jax
from jax.extend.mlir import ir

from jtbe._src.base import jax_compat
from jtbe._src.base.arrays import ceil_div
from jtbe._src.base.logs import logger
from jtbe._src.layout.structure import Layout, total_bytes

_LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_DEFAULT_LIMIT_GIB = 64
NEEDS_KERNELS = (
    "tables in host memory need the cpu or cuda backend, not xla. Give them "
    "memory='device', and move their state with state_dict or a checkpoint."
)
_FIX = (
    "Leave out_shardings unset, or give a host table's arrays their own .sharding, which has "
    "memory_kind='pinned_host'."
)


def check_backend(name: str, platforms: Sequence[str]) -> None:
    """Raises unless this backend can reach host memory on these platforms."""
    if name == "xla" or not {"cpu", "cuda"} >= set(platforms):
        raise ValueError(NEEDS_KERNELS)
    if "cuda" in platforms and jax.__version_info__ < (0, 12, 1):
        python = " on Python 3.12 or later" if sys.version_info < (3, 12) else ""
        raise RuntimeError(
            f"on a GPU, tables in host memory need JAX 0.12.1, not {jax.__version__}. Run "
            f"`pip install 'jax[cuda13]==0.12.1'`{python}, or give them memory='device'."
        )


def over_gpu_limit(host_bytes: int) -> str | None:
    """Says what to do if XLA would not give one GPU so much host memory, or else returns None."""
    setting = os.environ.get(_LIMIT_VARIABLE, "").strip()
    # XLA, too, keeps its default unless it finds a whole number.
    limit = int(setting) if setting.isdecimal() else _DEFAULT_LIMIT_GIB
    if host_bytes <= limit * 2**30:
        return None
    # XLA stages its transfers in the same pool.
    advised = ceil_div(host_bytes * 11, 10 * 2**30)
    return (
        f"{host_bytes / 2**30:,.1f} GiB of host memory a device, and XLA gives a GPU at most "
        f"{limit:,}. Set {_LIMIT_VARIABLE}={advised} or more in the environment, before JAX starts."
    )


def check_limit(layout: Layout, is_traced: bool) -> None:
    """Raises if new tables on a GPU need more host memory than XLA will allocate.

    A traced program may never run, or run elsewhere, so that gets only a warning.
    """
    shapes = [layout.stacks[key].local_shape(name) for key, name in layout.hosted]
    problem = over_gpu_limit(total_bytes(shapes))
    if problem is None or not is_for_gpu(layout):
        return
    hosted = [table for key, _ in layout.hosted for table in layout.stacks[key].tables]
    largest = max(hosted, key=lambda table: table.rows * table.dim)
    message = f"the host tables, of which the largest is {largest}, need {problem}"
    if not is_traced:
        raise ValueError(message)
    logger.warning("%s", message)


def is_for_gpu(layout: Layout) -> bool:
    """Returns whether a program on these tables is likely to run on a GPU."""
    if layout.backend in ("cpu", "cuda"):
        return layout.backend == "cuda"
    if layout.mesh_config is not None and isinstance(layout.mesh_config.mesh, jax.sharding.Mesh):
        return layout.mesh_config.mesh.devices.flat[0].platform == "gpu"
    # `jax.default_device` takes a device or the name of a platform.
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) in ("gpu", "cuda")


def check_program(layout: Layout, module: ir.Module) -> None:
    """Raises if the program that a kernel is lowered into would move arrays out of host memory."""
    signature = jax_compat.signature_if_on_host(module)
    if signature is None:
        return
    # JAX pairs a donated argument with a result of its shape, in whatever memory.
    for argument in signature.arguments:
        if argument.donated_to is None:
            continue
        if argument.is_on_host != signature.results[argument.donated_to].is_on_host:
            raise ValueError(
                f"this function would hand a donated {argument.type} between host memory and the "
                f"device. {_FIX} Return tables in the order that they came, before any other "
                "array of that shape."
            )
    on_device = " ".join(result.path for result in signature.results if not result.is_on_host)
    for key, name in layout.hosted:
        if f"['{key}']['{name}']" in on_device:
            table = layout.stacks[key].tables[0].name
            raise ValueError(f"this function would move table {table!r} out of host memory. {_FIX}")


def retyped(array: object) -> object:
    """Returns a leaf with a type that shows its host memory, which Orbax's restore leaves out."""
    if (
        not isinstance(array, jax.Array)
        or isinstance(array, jax.core.Tracer)
        or jax.typeof(array).memory_space == jax.memory.Space.Host
        or array.sharding.memory_kind != "pinned_host"
        or len(array.devices()) > 1
    ):
        return array
    mesh = jax.sharding.Mesh(list(array.devices()), ["device"])
    sharding = jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host")
    return jax.make_array_from_single_device_arrays(array.shape, sharding, [array])
