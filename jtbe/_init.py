"""Makes tables, with no table-sized temporary."""

import functools
import hashlib
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe import _backends, _counter, _faults, _kernels, _layout
from jtbe._layout import Layout
from jtbe._optimizer import Optimizer
from jtbe._specs import FeatureSpec, TableSpec, require_default
from jtbe._tables import Tables

# An initializer fills this many elements a call. Its temporaries are several times that.
_BLOCK_ELEMENTS = 1 << 20


def _as_key(key: Any) -> jax.Array:
    dtype, shape = getattr(key, "dtype", np.dtype(object)), getattr(key, "shape", None)
    if isinstance(key, numbers.Integral) or (shape == () and jnp.issubdtype(dtype, jnp.integer)):
        return jax.random.key(key)
    if shape == () and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return key
    if dtype == np.uint32 and np.ndim(key) == 1:
        return jax.random.wrap_key_data(key)
    raise TypeError(f"key must be an int seed or one jax.random key, not {key!r}.")


def _name_words(name: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8], "<u4")


def _table_key(key: jax.Array, words: Any) -> jax.Array:
    """By name, so that a table's values do not depend on the other tables."""
    return jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])


@jax.jit
def _seeds(key: jax.Array, words: Any) -> jax.Array:
    return jax.vmap(lambda w: jax.random.bits(_table_key(key, w), (2,), jnp.uint32))(words)


@functools.partial(jax.jit, static_argnums=0)
def _fill(layout: Layout, seeds: jax.Array) -> dict[str, Any]:
    stacks = {}
    for key, stack in layout.stacks.items():
        scale = np.float32(stack.dim**-0.5).view(np.uint32)
        places = np.array([(table.first_row, scale) for table in stack.tables], np.uint32)
        chosen = seeds[np.array([table.index for table in stack.tables])]
        uniform = jnp.concatenate([places, chosen], axis=1)
        # Slots take the same kernel, for its huge pages.
        stacks[key] = {
            name: _kernels.fill(
                layout, uniform if name == "weight" else uniform.at[:, 1].set(0), shape=shape
            )
            for name, shape in stack.shapes().items()
        }
    return stacks


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _initialize(
    initializer: Callable[..., Any], rows: int, stack: Any, first_row: Any, key: Any, words: Any
) -> jax.Array:
    dim = stack.shape[1]
    block = max(1, _BLOCK_ELEMENTS // dim)
    key = _table_key(key, words)

    def write(index: Any, stack: Any, count: int = block) -> Any:
        values = jnp.asarray(initializer(jax.random.fold_in(key, index), (count, dim), jnp.float32))
        if values.shape != (count, dim):
            raise ValueError(
                f"the initializer returned shape {values.shape} for a block of {(count, dim)}. "
                "To load an array, use Tables.with_weight."
            )
        start = first_row + index * block
        return jax.lax.dynamic_update_slice_in_dim(stack, values.astype(jnp.float32), start, axis=0)

    if rows >= block:
        stack = jax.lax.fori_loop(0, rows // block, write, stack)
    return write(rows // block, stack, rows % block) if rows % block else stack


def init(
    key: Any,
    tables: Mapping[str, TableSpec],
    features: Mapping[str, FeatureSpec | str] | None = None,
    *,
    optimizer: Optimizer | None = None,
    output_dtype: Any = jnp.float32,
    bounds: str = "warn",
    backend: str = "auto",
    mesh: Any = None,
    batch_axes: Any = None,
) -> Tables:
    """Makes a collection of tables.

    Args:
      key: a `jax.random` key or an int seed. A table's values depend on it and the table's name.
      tables: specs by name.
      features: by name, each a `FeatureSpec` or a table's name. The default is one sum-pooled
        feature a table, of the same name.
      optimizer: for the tables that have none of their own.
      output_dtype: the type of a lookup's output, which must be float32.
      bounds: what a bad id or offset does, besides being counted: `"warn"` logs it, `"ignore"`
        does not, and `"error"` fails the call. A failed step loses what was donated to it, so
        prefer `Tables.check` on the host. A bad id always reads as zeros and trains nothing.
      backend: `"auto"` for the kernels of the platform that a program runs on, `"cpu"` or `"cuda"`.
      mesh, batch_axes: must be None.

    Example:
      >>> specs = {"item": jtbe.TableSpec(rows=1000, dim=16)}
      >>> jtbe.init(0, specs, optimizer=jtbe.optim.rowwise_adagrad(0.05))
      Tables({'item': 1,000 x 16 rowwise_adagrad})
    """
    require_default("output_dtype", jnp.dtype(output_dtype).name, "float32")
    require_default("mesh", mesh, None)
    require_default("batch_axes", batch_axes, None)
    _backends.check(backend)
    key = _as_key(key)
    layout = _layout.plan(tables, features, optimizer, bounds, backend)
    words = np.stack([_name_words(name) for name in layout.tables])
    stacks = _fill(layout, _seeds(key, words))
    for name, table in layout.tables.items():
        if (initializer := tables[name].initializer) is None:
            continue
        arrays = stacks[table.stack]
        try:
            arrays["weight"] = _initialize(
                initializer, table.rows, arrays["weight"], table.first_row, key, words[table.index]
            )
        except Exception as error:
            error.add_note(f"While initializing table {name!r}.")
            raise
    count = len(layout.tables)
    counters = {kind: _counter.zeros(count) for kind in _faults.KINDS}
    return Tables(stacks, _counter.zeros(), jnp.zeros((count, 2), jnp.float32), counters, layout)
