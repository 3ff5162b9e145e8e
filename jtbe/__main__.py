"""`python -m jtbe`: prints what is installed, and checks a training step on each backend."""

import importlib.metadata
import platform
import sys
from collections.abc import Mapping

import jax
import numpy as np

import jtbe
from jtbe._src.kernels import backend_registry

_LEARNING_RATE = 0.1
_EPS = 0.01
# The kernels take a different path for each: whole vectors, scalars, and wide rows.
_DIMS = {"a": 16, "b": 5, "c": 260}
_ROWS = 100
_BATCH_SIZE = 256
_BAG_LENGTH = 4
_TOLERANCE = 1e-4


def _reference(
    weight: np.ndarray, ids: np.ndarray, cotangent: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a mean-pooled lookup's output, and the weight after a step of row-wise Adagrad."""
    counts = (ids[:, :, None] == np.arange(_ROWS)).sum(axis=1)
    pooling = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    grad = pooling.T @ cotangent
    change = _LEARNING_RATE * grad / (np.sqrt(np.mean(grad**2, axis=1, keepdims=True)) + _EPS)
    return pooling @ weight, weight - change


def _step(
    tables: jtbe.Tables, inputs: Mapping[str, jtbe.Jagged], cotangent: Mapping[str, jax.Array]
) -> tuple[Mapping[str, jax.Array], jtbe.Tables]:
    out, pullback = jtbe.vjp(tables, inputs)
    return out, jtbe.update(tables, pullback(cotangent))


def _largest_error(backend: str) -> float:
    """Runs one training step on a backend, and returns its largest difference from NumPy's."""
    rng = np.random.default_rng(0)
    tables = jtbe.init(
        0,
        {name: jtbe.TableSpec(_ROWS, dim) for name, dim in _DIMS.items()},
        {name: jtbe.FeatureSpec(name, "mean") for name in _DIMS},
        optimizer=jtbe.optim.rowwise_adagrad(_LEARNING_RATE, _EPS),
        backend=backend,
    )
    # The ids are skewed, with -1 among them as padding.
    ids = {name: rng.zipf(1.3, (_BATCH_SIZE, _BAG_LENGTH)) % (_ROWS + 1) - 1 for name in _DIMS}
    cotangent = {name: rng.normal(size=(_BATCH_SIZE, dim)) for name, dim in _DIMS.items()}
    expected = {
        name: _reference(np.array(tables.weight(name)), ids[name], cotangent[name])
        for name in _DIMS
    }

    inputs = {name: jtbe.Jagged.from_padded(ids[name]) for name in _DIMS}
    out, tables = jax.jit(_step, donate_argnums=0)(tables, inputs, cotangent)
    actual = {name: (out[name], tables.weight(name)) for name in _DIMS}
    errors = jax.tree.map(lambda a, b: np.abs(np.asarray(a) - b).max(), actual, expected)
    return float(np.max(jax.tree.leaves(errors)))


def _local_devices(jax_platform: str) -> list[jax.Device]:
    """Returns this host's devices on a platform, or none if JAX lacks that platform."""
    try:
        return list(jax.local_devices(backend=jax_platform))
    except RuntimeError:
        return []


def _check_backend(backend: str, device: jax.Device) -> bool:
    """Prints and returns whether a training step gives the right result on `device`."""
    try:
        with jax.default_device(device):
            error = _largest_error(backend)
    except Exception as failure:
        print(f"backend {backend}: FAILED: {failure}")
        return False
    matches = error < _TOLERANCE  # This is false for a NaN.
    verdict = "ok" if matches else "MISMATCH"
    print(f"backend {backend}: {verdict} on {device} (error {error:.1e})")
    return matches


def _check_backends() -> bool:
    """Checks each backend that has a device. Returns whether there is one, and all passed."""
    platforms = {name: served for name, (served, _) in backend_registry.BACKENDS.items()}
    platforms["xla"] = jax.default_backend()
    passed = []
    for backend, jax_platform in platforms.items():
        devices = _local_devices(jax_platform)
        if devices:
            passed.append(_check_backend(backend, devices[0]))
        else:
            print(f"backend {backend}: not run, since JAX has no {jax_platform} device")
    if backend_registry.cuda_problem and _local_devices("cuda"):
        print(f"backend cuda: FAILED: {backend_registry.cuda_problem}")
        return False
    return bool(passed) and all(passed)


def _print_install() -> None:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "flax")]
    print(f"jtbe {jtbe.__version__}, Python {platform.python_version()}, {', '.join(versions)}")
    instruction_sets = backend_registry.cpu_module.instruction_sets()
    print(f"CPU kernels: {', '.join(instruction_sets)} (the first is used)")
    print(f"CUDA kernels: {backend_registry.cuda_build or 'none'}")


def main() -> int:
    """Prints the report, and returns the exit status."""
    _print_install()
    try:
        devices = [f"{device} ({device.device_kind})" for device in jax.local_devices()]
    except RuntimeError as failure:
        print(f"JAX did not start: {failure}")
        return 1
    print(f"devices: {', '.join(devices)}")
    return 0 if _check_backends() else 1


if __name__ == "__main__":
    sys.exit(main())
