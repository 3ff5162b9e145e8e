"""`init`, which checks a collection's specs and makes its `Tables`."""

import functools
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtbe._src.base import exact_counter, row_random, transfers
from jtbe._src.base.types import Array, Arrays, Mesh, Stacks
from jtbe._src.kernels import backend_registry, host_memory
from jtbe._src.layout import placements, stacking
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.storage import table_rows
from jtbe._src.storage.local_rows import TableSpan
from jtbe._src.tables import first_values, initializers, summaries
from jtbe._src.tables.initializers import Calls
from jtbe._src.tables.pytree import Tables, counter_kinds
from jtbe._src.tables.row_dependence import Trace


def _as_key(key: int | Array) -> jax.Array:
    """Returns a typed random key, given that, a seed or the data of an old-style key."""
    if isinstance(key, numbers.Integral):
        return jax.random.key(key)
    dtype, shape = getattr(key, "dtype", np.dtype(object)), getattr(key, "shape", None)
    if shape == () and jnp.issubdtype(dtype, jnp.integer):
        return jax.random.key(key)
    if isinstance(key, jax.Array) and shape == () and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return key
    if dtype == np.uint32 and np.ndim(key) == 1:
        return jax.random.wrap_key_data(jnp.asarray(key))
    raise TypeError(f"key must be an int seed or one jax.random key, not {key!r}.")


def _initialized(
    layout: Layout, table: Table, arrays: Arrays, calls: Calls | Trace, key: jax.Array
) -> dict[str, jax.Array]:
    """Returns a stack's arrays, with a table's weights from its initializer."""
    stack = layout.stacks[table.stack]
    weights, span = {name: arrays[name] for name in stack.weights()}, TableSpan.of(stack, table)
    if isinstance(calls, Calls):
        weights = first_values.run_initializer(calls, layout, stack.key, weights, span, key)
    else:
        # It has been traced on the whole table, which thus counts as its first block.
        evaluate = jax.jit(functools.partial(jax.core.eval_jaxpr, calls.jaxpr))
        (values,) = evaluate(calls.consts, jax.random.fold_in(key, 0))
        weights = table_rows.write_in_place(layout, stack.key, weights, span, 0, values)
    return {**arrays, **weights}


def initial_stacks(
    key: jax.Array, layout: Layout, specs: Mapping[str, TableSpec]
) -> dict[str, dict[str, jax.Array]]:
    """Returns the arrays of every stack, with the first values that the specs call for."""
    name_words = np.stack([row_random.name_words(name) for name in layout.tables])
    seeds = first_values.table_seeds(key, name_words)
    host_memory.check_limit(layout, is_traced=isinstance(seeds, jax.core.Tracer))
    stacks = first_values.default_stacks(layout, seeds)
    # Choosing the calls traces the initializer, so tables that are alike share the choice.
    known_calls: dict[Hashable, Calls] = {}
    for name, table in layout.tables.items():
        initializer, stack = specs[name].initializer, layout.stacks[table.stack]
        if initializer is None:
            continue
        table_key = first_values.table_key(key, name_words[table.index])
        try:
            kind = initializer, stack.key, table.rows
            calls = known_calls.get(kind) or initializers.choose_calls(
                initializer, key, stack, table
            )
            if isinstance(calls, Calls):
                known_calls[kind] = calls
            stacks[stack.key] = _initialized(layout, table, stacks[stack.key], calls, table_key)
        except Exception as error:
            error.add_note(f"While initializing table {name!r}.")
            raise
    return stacks


def assemble(layout: Layout, stacks: Stacks, seed: jax.Array) -> Tables:
    """Returns tables with these stacks, which have taken no step."""
    count = len(layout.tables)
    fields: dict[str, Any] = {
        "step": exact_counter.zeros(),
        "rates": jnp.zeros((count, 2), jnp.float32),
        "counters": {kind: exact_counter.zeros(count) for kind in counter_kinds(layout)},
        "seed": seed,
        "max_counter": None if layout.refresh_every is None else jnp.ones((), jnp.float32),
    }
    summaries.log(layout)
    return Tables(stacks, layout=layout, **spmd.replicated(layout.mesh_config, fields))


def check_placement(
    backend: str,
    mesh: Mesh | None,
    batch_axes: str | Sequence[str] | None,
    exchange_dtype: DTypeLike,
) -> MeshConfig | None:
    """Checks the arguments of `init` that say where tables lie. Returns None without a mesh."""
    backend_registry.check(backend)
    mesh_config = placements.make_mesh_config(mesh, batch_axes, exchange_dtype)
    if spmd.is_manual(mesh_config):
        raise ValueError("tables on a mesh cannot be made inside a shard_map. Make them outside.")
    return mesh_config


@transfers.explicit()
def init(
    key: int | Array,
    tables: Mapping[str, TableSpec],
    features: Mapping[str, FeatureSpec | str] | None = None,
    *,
    optimizer: Optimizer | None = None,
    output_dtype: DTypeLike = jnp.float32,
    bounds: str = "warn",
    backend: str = "auto",
    mesh: Mesh | None = None,
    batch_axes: str | Sequence[str] | None = None,
    exchange_dtype: DTypeLike = jnp.float32,
) -> Tables:
    """Makes a collection of tables.

    Args:
      key: a `jax.random` key or an int seed. A table's values depend on it and the table's name.
      tables: specs by name.
      features: by name, each a `FeatureSpec` or a table's name. The default is one sum-pooled
        feature per table, of the same name.
      optimizer: for the tables that have none of their own.
      output_dtype: the type of a lookup's output, float32, bfloat16 or float16. A bag is
        summed in float32, then rounded.
      bounds: what a bad id or offset does, besides being counted: `"warn"` logs it, `"ignore"`
        does not, and `"error"` fails the call. A failed step loses what was donated to it, so
        prefer `Tables.check` on the host. A bad id always reads as zeros and trains nothing.
      backend: `"auto"` for the kernels of the platform that a program runs on; `"cpu"` or
        `"cuda"`; or `"xla"` for plain `jax.numpy`, which `"auto"` uses on other platforms only.
      mesh: the devices that the tables lie on, each as its spec's `sharding` says.
      batch_axes: the mesh axes over which a batch's examples are split. The default is all.
      exchange_dtype: bfloat16 halves the rows and gradients that devices send, and rounds them.

    Returns:
      `Tables` that have taken no step. Each table has weights `[rows, dim]`, and its optimizer's
      slots.

    Raises:
      ValueError: if a table has no optimizer, a feature names no table, or a sharding does not fit
        the mesh.

    Example:
      >>> specs = {"item": jtbe.TableSpec(rows=1000, dim=16)}
      >>> jtbe.init(0, specs, optimizer=jtbe.optim.rowwise_adagrad(0.05))
      Tables({'item': 1,000 x 16 rowwise_adagrad})
    """
    mesh_config = check_placement(backend, mesh, batch_axes, exchange_dtype)
    key = _as_key(key)
    entries = stacking.entries(tables, optimizer)
    layout = stacking.build_layout(
        entries, features, bounds, backend, output_dtype, mesh_config=mesh_config
    )
    # It fills only two of a counter's digits, so that a state dict's seed is an int64.
    seed = jnp.append(jax.random.bits(key, (2,), jnp.uint32) >> 8, 0).astype(jnp.float32)
    return assemble(layout, initial_stacks(key, layout, tables), seed)
