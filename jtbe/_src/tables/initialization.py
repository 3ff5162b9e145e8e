"""Makes tables, with no table-sized temporary."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import exact_counter, row_random, transfers
from jtbe._src.formats import row_formats
from jtbe._src.kernels import backend_registry, host_memory, primitives
from jtbe._src.layout import placements, stacking
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import spmd
from jtbe._src.mesh.members import Members
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.storage import device_rows, stored_rows
from jtbe._src.tables import initializers, summaries
from jtbe._src.tables.initializers import BLOCK_ELEMENTS, Calls
from jtbe._src.tables.pytree import Tables, counter_kinds
from jtbe._src.tables.row_dependence import Program


def _as_key(key: Any) -> jax.Array:
    dtype, shape = getattr(key, "dtype", np.dtype(object)), getattr(key, "shape", None)
    if isinstance(key, numbers.Integral) or (shape == () and jnp.issubdtype(dtype, jnp.integer)):
        return jax.random.key(key)
    if shape == () and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return key
    if dtype == np.uint32 and np.ndim(key) == 1:
        return jax.random.wrap_key_data(key)
    raise TypeError(f"key must be an int seed or one jax.random key, not {key!r}.")


def _table_key(key: jax.Array, words: Any) -> jax.Array:
    """By name, so that a table's values do not depend on the other tables."""
    return jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])


@jax.jit
def _seeds(key: jax.Array, words: Any) -> jax.Array:
    return jax.vmap(lambda w: jax.random.bits(_table_key(key, w), (2,), jnp.uint32))(words)


def _uniform(layout: Layout, stack: Stack, seeds: jax.Array) -> dict[str, Any]:
    scale = np.float32(stack.dim**-0.5).view(np.uint32)
    places = np.array([(table.first_row, scale) for table in stack.tables], np.uint32)
    chosen = seeds[np.array([table.index for table in stack.tables])]
    fills = jnp.concatenate([places, chosen], axis=1)
    if stack.format == row_formats.FLOAT32:
        return {"weight": primitives.fill(layout, fills, shape=(stack.rows, stack.dim))}

    block = min(stack.rows, max(1, BLOCK_ELEMENTS // stack.dim))

    def write(index: Any, arrays: Any) -> Any:
        start = jnp.minimum(index * block, stack.rows - block)
        shifted = fills.at[:, 0].subtract(start.astype(jnp.uint32))
        values = primitives.fill(layout, shifted, shape=(block, stack.dim))
        return device_rows.set_block(device_rows.Store.of(layout, stack), arrays, start, values)

    return jax.lax.fori_loop(0, -(-stack.rows // block), write, zeros(layout, stack.weights()))


def zeros(layout: Layout, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: primitives.zeros(layout, like=like) for name, like in arrays.items()}


def _uniform_share(layout: Layout, stack: Stack, arrays: Any, seeds: jax.Array) -> dict[str, Any]:
    """The same values, for one device. It makes whole rows, since a scale spans one."""
    placement, members, end = stack.placement, Members(stack), stack.local.rows
    block = min(end, max(1, BLOCK_ELEMENTS // stack.dim))
    seeds = seeds[np.array([table.index for table in stack.tables])]
    sizes, owners = jnp.array([(table.rows, table.owner) for table in stack.tables], "i4").T

    def write(index: Any, arrays: Any) -> Any:
        rows = jnp.minimum(index * block, end - block) + jnp.arange(block, dtype=jnp.int32)
        table, numbers = members.find(rows)
        ids = numbers * placement.row_shards + spmd.index(placement.row_axes)
        random = row_random.RowRandom(seeds[table, :1], seeds[table, 1:], ids.astype("u4")[:, None])
        values = np.float32(stack.dim**-0.5) * random.signed(jnp.arange(stack.dim, dtype="u4"))
        exists = (numbers < placement.local_rows(sizes[table])) & (ids < sizes[table])
        rows = jnp.where(exists & (owners[table] == members.owner), rows, end)
        return stored_rows.put_own(layout, stack, arrays, rows, values)

    return jax.lax.fori_loop(0, -(-end // block), write, arrays)


@functools.partial(jax.jit, static_argnums=0)
def _fill(layout: Layout, seeds: jax.Array) -> dict[str, Any]:
    def make(stack: Stack) -> dict[str, Any]:
        if layout.mesh_config is None and stack.memory == "device":
            return _uniform(layout, stack, seeds) | zeros(layout, stack.slots())
        local = functools.partial(_uniform_share, layout, stack)
        return stored_rows.run(
            layout, stack.key, local, stored_rows.zeros(layout, stack.key), seeds
        )

    return {key: make(stack) for key, stack in layout.stacks.items()}


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _initialize(
    calls: Calls, layout: Layout, stack_key: str, arrays: Any, where: stored_rows.Where, key: Any
) -> dict[str, Any]:
    local = functools.partial(_initialize_share, calls, layout, layout.stacks[stack_key])
    return stored_rows.run(layout, stack_key, local, arrays, where, key)


def _initialize_share(
    calls: Calls, layout: Layout, stack: Stack, arrays: Any, where: stored_rows.Where, key: Any
) -> dict[str, Any]:
    """Every device makes every block, and keeps its own rows and columns."""

    def write(count: int, index: Any, arrays: Any) -> Any:
        values = calls.initializer(jax.random.fold_in(key, index), (count, stack.dim))
        ids = index * (calls.block or 0) + jnp.arange(count, dtype=jnp.int32)
        return stored_rows.put_own(layout, stack, arrays, where.own_rows(stack, ids), values)

    full_blocks = jnp.int32(where.rows // calls.block if calls.block else 0)
    if calls.block:
        write_block = functools.partial(write, calls.block)
        arrays = jax.lax.fori_loop(jnp.int32(0), full_blocks, write_block, arrays)
    return write(calls.last, full_blocks, arrays) if calls.last else arrays


def _evaluate(program: Program, key: jax.Array) -> jax.Array:
    """Returns the values of a traced call on a whole table, which is that table's first block."""
    run = jax.jit(functools.partial(jax.core.eval_jaxpr, program.jaxpr))
    return run(program.consts, jax.random.fold_in(key, 0))[0]


def initial_stacks(key: Any, layout: Layout, specs: Mapping[str, TableSpec]) -> dict[str, Any]:
    words = np.stack([row_random.name_words(name) for name in layout.tables])
    seeds = _seeds(key, words)
    host_memory.check_limit(layout, is_traced=isinstance(seeds, jax.core.Tracer))
    stacks = _fill(layout, seeds)
    # Planning traces the initializer, so tables that are alike share a plan.
    plans: dict[Any, Calls] = {}
    for name, table in layout.tables.items():
        if (initializer := specs[name].initializer) is None:
            continue
        stack = layout.stacks[table.stack]
        where = stored_rows.Where.of(stack, table)
        operands = layout, table.stack, stacks[table.stack], where
        table_key = _table_key(key, words[table.index])
        try:
            kind = initializer, stack.key, table.rows
            plan = plans.get(kind) or initializers.plan(initializer, key, stack, table)
            if isinstance(plan, Program):
                ids, values = np.arange(table.rows, dtype=np.int32), _evaluate(plan, table_key)
                stacks[table.stack] = stored_rows.put_in_place(*operands, ids, values)
            else:
                plans[kind] = plan
                stacks[table.stack] = _initialize(plan, *operands, table_key)
        except Exception as error:
            error.add_note(f"While initializing table {name!r}.")
            raise
    return stacks


def assemble(layout: Layout, stacks: Mapping[str, Any], seed: Any) -> Tables:
    """Tables that have taken no step."""
    count = len(layout.tables)
    fields = {
        "step": exact_counter.zeros(),
        "rates": jnp.zeros((count, 2), jnp.float32),
        "counters": {kind: exact_counter.zeros(count) for kind in counter_kinds(layout)},
        "seed": seed,
        "max_counter": None if layout.refresh_every is None else jnp.ones((), jnp.float32),
    }
    summaries.log(layout)
    return Tables(stacks, layout=layout, **spmd.replicated(layout.mesh_config, fields))


def check_placement(
    backend: str, mesh: Any, batch_axes: Any, exchange_dtype: Any
) -> MeshConfig | None:
    backend_registry.check(backend)
    mesh_config = placements.make_mesh_config(mesh, batch_axes, exchange_dtype)
    if spmd.is_manual(mesh_config):
        raise ValueError("tables on a mesh cannot be made inside a shard_map. Make them outside.")
    return mesh_config


@transfers.explicit()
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
    exchange_dtype: Any = jnp.float32,
) -> Tables:
    """Makes a collection of tables.

    Args:
      key: a `jax.random` key or an int seed. A table's values depend on it and the table's name.
      tables: specs by name.
      features: by name, each a `FeatureSpec` or a table's name. The default is one sum-pooled
        feature a table, of the same name.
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
    # Two of a counter's digits, so that a state dict's seed is an int64.
    seed = jnp.append(jax.random.bits(key, (2,), jnp.uint32) >> 8, 0).astype(jnp.float32)
    return assemble(layout, initial_stacks(key, layout, tables), seed)
