"""`Tables`, and access to its state."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import checks, exact_counter, transfers
from jtbe._src.inputs import bounds_check, host_check
from jtbe._src.inputs.csr import Inputs, as_int32
from jtbe._src.kernels import backend_registry, host_memory
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.storage import cache_policy, state_dicts, stored_rows
from jtbe._src.storage.access import rows_of

# That of every leaf of a stand-in. A real `step` has another, so the shape tells the two apart.
STAND_IN_SHAPE = (1, 1)

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _outside_loss(method: _Method) -> _Method:
    """Makes a method of `Tables` refuse a stand-in."""

    @functools.wraps(method)
    def checked(self: "Tables", *args: Any, **kwargs: Any) -> Any:
        if is_stand_in(self):
            raise AttributeError(
                f"Tables.{method.__name__} is not available inside jtbe.value_and_grad, where "
                "gradients reach the tables only through lookups. Look the rows up, or use it "
                "outside the loss."
            )
        return method(self, *args, **kwargs)

    return cast(_Method, checked)


def _checked_ids(table: Table, ids: Any, lowest: int = 0) -> Any:
    ids = as_int32(ids, f"table {table.name!r}")
    if not isinstance(ids, jax.core.Tracer):
        ids = np.asarray(ids)
        bad = ids[(ids < lowest) | (ids >= table.rows)]
        if bad.size:
            raise ValueError(f"id {bad[0]} is outside {table}. Ids run from 0 to rows - 1.")
    return ids


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tables:
    """A collection of tables with their optimizer state: an immutable pytree, from `jtbe.init`.

    Use its methods, not its fields. The `with_*` methods return new `Tables` that share every array
    they did not change, so donating one of the two uses up both.
    """

    # The leaves' names and shapes are a stored format: Orbax saves them.
    stacks: Mapping[str, Mapping[str, Any]]  # Stack key -> name in Stack.arrays -> array
    step: Any  # A counter of updates.
    rates: Any  # [tables, 2]: whether with_learning_rate has set the rate, and to what.
    counters: Mapping[str, Any]  # Kind of fault -> a counter a table
    seed: Any  # Of stochastic rounding, in a counter's digits.
    max_counter: Any  # None unless a table has counter_adagrad.
    layout: Layout  # Static.

    def __post_init__(self) -> None:
        # JAX also builds these around things that are no arrays, such as specs.
        if self.layout.hosted and isinstance(self.stacks, dict):
            object.__setattr__(self, "stacks", jax.tree.map(host_memory.retyped, self.stacks))

    def __repr__(self) -> str:
        return f"Tables({self.layout})"

    def _refuse(self, other: Any) -> NoReturn:
        raise TypeError(
            "jtbe.Tables take no arithmetic, so keep them from optax. Use jtbe.apply_gradients, or "
            f"jtbe.linen.TrainState in place of Flax's. {exact_counter.AVERAGE}"
        )

    __add__ = __radd__ = __mul__ = __rmul__ = _refuse

    def __jax_array__(self) -> NoReturn:
        # Only so that this, and not JAX's own error, is what a function of arrays raises.
        raise TypeError(
            "jtbe.Tables are no array: Tables.weight returns one. Keep them out of nnx.EMA, with "
            f"only=nnx.Param. {exact_counter.AVERAGE}"
        )

    def _with_small(self, **fields: Any) -> "Tables":
        return dataclasses.replace(self, **spmd.replicated(self.layout.mesh_config, fields))

    def _with_arrays(self, table: Table, arrays: Mapping[str, Any]) -> "Tables":
        stacks = {**self.stacks, table.stack: {**self.stacks[table.stack], **arrays}}
        return dataclasses.replace(self, stacks=stacks)

    @_outside_loss
    @transfers.explicit()
    def weight(self, name: str, ids: Any = None) -> jax.Array:
        """Returns a float32 copy of a table, `[rows, dim]`, or of some rows, `[*ids.shape, dim]`.

        An id outside the table raises. Under `jit`, where it cannot, it gives a row of zeros.

        These are the rows as stored. Under `decay_mode="global"` a row owes the decay of every step
        since its last update, so it can be many times what `jtbe.lookup` gives, which applies that.
        """
        table = self.layout.table(name)
        ids = None if ids is None else _checked_ids(table, ids)
        return rows_of(self.layout, table, self.stacks).get(ids)

    @_outside_loss
    @transfers.explicit()
    def with_weight(self, name: str, array: Any, ids: Any = None) -> "Tables":
        """Returns these tables with one table, or some distinct rows of it, replaced.

        Values are rounded to nearest, and slots stay as they are. The array that holds the table is
        copied, unless the call is in a jitted function that donates the tables; there, an id
        outside the table is skipped, and the last of any repeats wins.
        """
        table = self.layout.table(name)
        self.layout.require_writable(name)
        if ids is not None:
            ids = _checked_ids(table, ids)
            if isinstance(ids, np.ndarray) and np.unique(ids).size != ids.size:
                raise ValueError(f"table {name!r}: ids repeat. Give each row once.")
        shape = (table.rows, table.dim) if ids is None else (*ids.shape, table.dim)
        values = state_dicts.as_float32(array, shape, f"the weight of table {name!r}")
        return self._with_arrays(table, rows_of(self.layout, table, self.stacks).set(ids, values))

    @_outside_loss
    @transfers.explicit()
    def reset_rows(self, name: str, ids: Any, weight: Any = None) -> "Tables":
        """Returns these tables with some rows as if new, to hand them to other ids.

        Their slots become zero, and their weights `weight` `[*ids.shape, dim]`, or zero. Id -1 is
        skipped, so a list of fixed length compiles once. It copies as `with_weight` does.
        """
        table = self.layout.table(name)
        self.layout.require_writable(name)
        ids = _checked_ids(table, ids, lowest=-1)
        shape = (*ids.shape, table.dim)
        weight = jnp.zeros(shape, jnp.float32) if weight is None else weight
        values = state_dicts.as_float32(weight, shape, f"the weight of table {name!r}")
        tables = self._with_arrays(table, rows_of(self.layout, table, self.stacks).set(ids, values))
        return tables._with_arrays(
            table, rows_of(self.layout, table, tables.stacks).zero_slots(ids)
        )

    def _flushed(self, empty: bool) -> "Tables":
        cached = [key for key, stack in self.layout.stacks.items() if stack.sets]
        stacks = {
            key: stored_rows.flush(self.layout, key, empty, self.stacks[key]) for key in cached
        }
        return dataclasses.replace(self, stacks={**self.stacks, **stacks})

    @_outside_loss
    def flush_cache(self) -> "Tables":
        """Returns these tables with every cached row also written to host memory.

        No method needs this: they all see current values. It copies as `with_weight` does.
        """
        return self._flushed(empty=False)

    @_outside_loss
    def reset_cache(self) -> "Tables":
        """Likewise, and with the caches empty. No value is lost."""
        return self._flushed(empty=True)

    @_outside_loss
    @transfers.explicit()
    def state_dict(self) -> dict[str, Any]:
        """Returns host copies of all that an exact resume needs, however the tables are stacked.

        The form is `{"step": int, "tables": {name: {"weight": array, slot: array}}}`. `weight` is
        in the stored dtype, and a value is `weight * scale + bias` where a table has those. Beside
        `step` may be `learning_rates`, `max_counter` and the `seed` of stochastic rounding.
        """
        return state_dicts.export(self.layout, vars(self))

    @_outside_loss
    @transfers.explicit()
    def with_state_dict(self, state: Mapping[str, Any]) -> "Tables":
        """Returns these tables with the state from `state_dict`, which must be whole."""
        return dataclasses.replace(self, **state_dicts.restore(self.layout, state))

    @_outside_loss
    def with_backend(self, backend: str) -> "Tables":
        """Returns these tables for another backend, such as `"xla"` for `jax.export`."""
        backend_registry.check(backend)
        return dataclasses.replace(self, layout=dataclasses.replace(self.layout, backend=backend))

    @_outside_loss
    @transfers.explicit()
    def with_learning_rate(self, rate: Any, table: str | None = None) -> "Tables":
        """Returns these tables with a constant rate for one table, or for all.

        It takes the place of the optimizer's rate or schedule, until `rate=None` brings that back.
        No step is recompiled.
        """
        if table is not None and self.layout.table(table).frozen:
            raise ValueError(f"table {table!r} is frozen, so it has no learning rate.")
        if rate is None:
            row = jnp.zeros(2, jnp.float32)
        else:
            if not isinstance(rate, jax.core.Tracer):
                rate = checks.number(state_dicts.item(rate), "rate")
            row = jnp.array([1, rate], jnp.float32)
        chosen = [table in (None, t.name) and not t.frozen for t in self.layout.tables.values()]
        rates = jnp.where(np.array(chosen)[:, None], row, self.rates)
        return self._with_small(rates=rates)

    @_outside_loss
    @transfers.explicit()
    def with_step(self, n: Any) -> "Tables":
        """Returns these tables as if `n` updates had been made. No step is recompiled."""
        if isinstance(n, jax.core.Tracer):
            step = exact_counter.add(
                exact_counter.zeros(), jnp.maximum(as_int32(n, "with_step", "step"), 0)
            )
        else:
            step = state_dicts.as_counter(n, "step")
        return self._with_small(step=step)

    @_outside_loss
    @transfers.explicit()
    def stats(self) -> dict[str, dict[str, Any]]:
        """Returns `{table: {"bad_ids": n, "bad_offsets": n}}`, as counted by updates.

        A table with a cache also has the counters of `jtbe.prefetch`, and its `hit_rate`.
        """
        counts = {kind: exact_counter.decode(counter) for kind, counter in self.counters.items()}
        result = {}
        for name, table in self.layout.tables.items():
            result[name] = own = {kind: counts[kind][table.index] for kind in bounds_check.KINDS}
            if self.layout.stacks[table.stack].sets:
                own |= {kind: counts[kind][table.index] for kind in cache_policy.COUNTERS}
                wanted = own["num_unique_indices"]
                own["hit_rate"] = 1 - own["num_unique_misses"] / wanted if wanted else 0.0
        return result

    @_outside_loss
    @transfers.explicit()
    def reset_stats(self) -> "Tables":
        """Returns these tables with their counters at zero."""
        return self._with_small(counters={kind: 0 * x for kind, x in self.counters.items()})

    @_outside_loss
    @transfers.explicit()
    def check(self, inputs: Inputs) -> None:
        """Raises for anything wrong with host inputs: names, shapes, ids, offsets or weights.

        Call it before a jitted step, which narrows int64 ids silently and uses up what is donated.
        It warns of ids that lie in no bag, as they do when the first or last offset is left out.
        """
        host_check.check(self.layout, inputs)


_CHILDREN = tuple(field.name for field in dataclasses.fields(Tables) if field.name != "layout")
_children_of = operator.attrgetter(*_CHILDREN)


def _flatten_with_keys(tables: Tables) -> tuple[Any, tuple[Layout]]:
    # A loss over nested dicts may read `path[-1].key` of every leaf, a stand-in's among them.
    is_in_loss = getattr(tables.step, "shape", None) == STAND_IN_SHAPE
    keys = map(jax.tree_util.DictKey if is_in_loss else jax.tree_util.GetAttrKey, _CHILDREN)
    return list(zip(keys, _children_of(tables), strict=True)), (tables.layout,)


def _unflatten(static: Any, children: Any) -> Tables:
    return Tables(*children, *static)


jax.tree_util.register_pytree_with_keys(
    Tables,
    _flatten_with_keys,
    unflatten_func=_unflatten,
    flatten_func=lambda tables: (_children_of(tables), (tables.layout,)),
)


def stand_ins(collections: Sequence[Tables]) -> list[Tables]:
    """Returns what a loss is traced on: `Tables` of the same structure, whose leaves are zeros."""
    zero = jnp.zeros(STAND_IN_SHAPE, jnp.float32)
    return jax.tree.map(lambda _: zero, list(collections))


def is_stand_in(tables: Any) -> bool:
    if not isinstance(tables, Tables):
        return False
    leaves = tables.step, *(arrays["weight"] for arrays in tables.stacks.values())
    # An all_gather of every parameter lengthens the first axis.
    return all(getattr(leaf, "shape", ())[1:] == STAND_IN_SHAPE[1:] for leaf in leaves)


def counter_kinds(layout: Layout) -> tuple[str, ...]:
    return (
        *bounds_check.KINDS,
        *cache_policy.COUNTERS * any(s.sets for s in layout.stacks.values()),
    )


def partition_specs(tables: Tables) -> Tables:
    """A pytree like the tables, of how each leaf lies on their mesh."""
    specs = jax.tree.map(lambda _: jax.P(), tables)
    return dataclasses.replace(specs, stacks=spmd.stack_specs(tables.layout, tables.stacks))


def _advice(array: Any, like: jax.ShapeDtypeStruct, is_share: bool) -> str:
    """Says how a leaf most likely came to differ from what its layout calls for, and the fix."""
    shape = getattr(array, "shape", ())
    if array is None:
        return (
            "A partition must keep all their leaves together: in Equinox, filter by eqx.is_array "
            "and not by eqx.is_inexact_array."
        )
    if is_share:
        return "In a shard_map, their in_specs must be jtbe.sharding.specs(tables)."
    if len(shape) > like.ndim and shape[-like.ndim :] == like.shape:
        return (
            "To train stacked tables, put the vmap or scan around the whole step, with "
            "jtbe.value_and_grad inside it, or hold the members in a list."
        )
    return "Keep Tables out of any tree.map that casts, stacks or reshapes."


def require_tables(tables: Any) -> None:
    """Raises unless `tables` is a `Tables` with the leaves that its layout calls for."""
    if isinstance(tables, Mapping) and "stacks" in tables:
        raise TypeError(
            "expected jtbe.Tables, not a dict of their leaves, which Orbax returns if it has no "
            "target. Give its restore a target that holds the tables, as from jax.eval_shape."
        )
    if not isinstance(tables, Tables):
        raise TypeError(
            f"expected jtbe.Tables, not {type(tables).__name__}. They come from jtbe.init, or from "
            "an EmbeddingBag's .tables."
        )
    if is_stand_in(tables):
        raise TypeError(
            f"these tables, {tables.layout}, stand in for the real ones in the loss of "
            "jtbe.value_and_grad, where they can only be looked up. Use the real ones, outside it."
        )
    is_share = spmd.is_manual(tables.layout.mesh_config)
    for key, stack in tables.layout.stacks.items():
        for name, like in (stack.local if is_share else stack).arrays.items():
            array = tables.stacks[key][name]
            found = getattr(array, "dtype", None), getattr(array, "shape", None)
            if found != (like.dtype, like.shape):
                raise ValueError(
                    f"the {name} of table {stack.tables[0].name!r} is {found[0]} {found[1]}, not "
                    f"{like.dtype} {like.shape}. {_advice(array, like, is_share)}"
                )
            # Some versions of eval_shape forget the memory.
            is_hosted = stack.on_host(name) and not isinstance(array, jax.ShapeDtypeStruct)
            if is_hosted and jax.typeof(array).memory_space != jax.memory.Space.Host:
                raise ValueError(
                    f"the {name} of table {stack.tables[0].name!r} has left host memory. A "
                    "sharding for it needs memory_kind='pinned_host', as its own .sharding has."
                )
