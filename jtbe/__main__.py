"""`python -m jtbe`: prints what is installed, and checks a training step on each backend."""

import importlib.metadata
import platform
import sys
from typing import Any

import jax
import numpy as np

import jtbe
from jtbe._src.kernels import backend_registry

_RATE, _EPS = 0.1, 0.01
# A vector path, a scalar one and a wide one.
_DIMS = {"a": 16, "b": 5, "c": 260}
_ROWS, _BATCH, _LENGTH = 100, 256, 4


def _reference(weight: np.ndarray, ids: np.ndarray, cotangent: np.ndarray) -> list[np.ndarray]:
    """The output of a mean-pooled lookup, and the table after a step of row-wise Adagrad."""
    counts = (ids[:, :, None] == np.arange(_ROWS)).sum(axis=1)
    pooling = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    grad = pooling.T @ cotangent
    step = _RATE * grad / (np.sqrt(np.mean(grad**2, axis=1, keepdims=True)) + _EPS)
    return [pooling @ weight, weight - step]


def _largest_error(backend: str) -> float:
    rng = np.random.default_rng(0)
    tables = jtbe.init(
        0,
        {name: jtbe.TableSpec(_ROWS, dim) for name, dim in _DIMS.items()},
        {name: jtbe.FeatureSpec(name, "mean") for name in _DIMS},
        optimizer=jtbe.optim.rowwise_adagrad(_RATE, _EPS),
        backend=backend,
    )
    # Skewed, with -1 among them as padding.
    ids = {name: rng.zipf(1.3, (_BATCH, _LENGTH)) % (_ROWS + 1) - 1 for name in _DIMS}
    cotangent = {name: rng.normal(size=(_BATCH, dim)) for name, dim in _DIMS.items()}
    expected = {n: _reference(np.array(tables.weight(n)), ids[n], cotangent[n]) for n in _DIMS}

    def step(tables: jtbe.Tables, inputs: Any, cotangent: Any) -> tuple[Any, jtbe.Tables]:
        out, pullback = jtbe.vjp(tables, inputs)
        return out, jtbe.update(tables, pullback(cotangent))

    inputs = {name: jtbe.Jagged.from_padded(ids[name]) for name in _DIMS}
    out, tables = jax.jit(step, donate_argnums=0)(tables, inputs, cotangent)
    actual = {name: [out[name], tables.weight(name)] for name in _DIMS}
    errors = jax.tree.map(lambda a, b: np.abs(np.asarray(a) - b).max(), actual, expected)
    return float(np.max(jax.tree.leaves(errors)))


def _devices(platform: str) -> list[Any]:
    try:
        return list(jax.local_devices(backend=platform))
    except RuntimeError:
        return []


def _check(name: str, device: Any) -> bool:
    try:
        with jax.default_device(device):
            error = _largest_error(name)
    except Exception as failure:
        print(f"backend {name}: FAILED: {failure}")
        return False
    matches = error < 1e-4  # Not true of NaN.
    print(f"backend {name}: {'ok' if matches else 'MISMATCH'} on {device} (error {error:.1e})")
    return matches


def main() -> int:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "flax")]
    print(f"jtbe {jtbe.__version__}, Python {platform.python_version()}, {', '.join(versions)}")
    print(
        f"CPU kernels: {', '.join(backend_registry.cpu_module.instruction_sets())} (the first is used)"
    )
    print(f"CUDA kernels: {backend_registry.cuda_build or 'none'}")
    try:
        print(f"devices: {', '.join(f'{d} ({d.device_kind})' for d in jax.local_devices())}")
    except RuntimeError as failure:
        print(f"JAX did not start: {failure}")
        return 1

    passed = []
    platforms = {name: served for name, (served, _) in backend_registry.BACKENDS.items()}
    for name, served in {**platforms, "xla": jax.default_backend()}.items():
        if devices := _devices(served):
            passed.append(_check(name, devices[0]))
        else:
            print(f"backend {name}: not run, since JAX has no {served} device")
    if backend_registry.cuda_problem and _devices("cuda"):
        print(f"backend cuda: FAILED: {backend_registry.cuda_problem}")
        passed.append(False)
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
