"""The Linen `EmbeddingBag` and `TrainState`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen
import jax
import jax.numpy as jnp
from flax import serialization
from flax.training import train_state

from jtbe._src.base import transfers
from jtbe._src.inputs.csr import Inputs
from jtbe._src.layout import placements, stacking
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.structure import Layout
from jtbe._src.ops import functional
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.tables import initialization
from jtbe._src.tables.pytree import Tables
from jtbe._src.training import pytrees

# Flax's own checkpoints hold the state dict, which says what does not fit on a restore.
serialization.register_serialization_state(Tables, Tables.state_dict, Tables.with_state_dict)


def _settings(layout: Layout, trains: bool) -> dict[str, Any]:
    found: dict[str, Any] = {
        "tables": list(layout.tables),
        "features": list(layout.features.items()),
    }
    for name, table in layout.tables.items():
        found[f"shape of table {name!r}"] = table.rows, table.dim
        if trains:
            stack = layout.stacks[table.stack]
            # A module may make its schedule anew on each call, and functions do not compare.
            options = {k: None if callable(v) else v for k, v in vars(table.optimizer).items()}
            found[f"optimizer of table {name!r}"] = options
            found[f"dtype or rounding of table {name!r}"] = stack.format, table.stochastic
            found[f"sharding of table {name!r}"] = stack.placement, table.owner
            found[f"memory or cache of table {name!r}"] = stack.memory, stack.policy, stack.sets
            found["mesh, batch_axes or exchange_dtype"] = layout.mesh_config
    return found | (
        {"output_dtype": layout.output_dtype, "bounds": layout.bounds} if trains else {}
    )


def _require_as_declared(declared: Layout, given: Layout) -> None:
    """`Tables` carry their settings, so a module's that differ would be ignored."""
    ours, theirs = (_settings(layout, not given.read_only) for layout in (declared, given))
    differences = [what for what in ours if ours[what] != theirs.get(what)]
    if declared.backend not in ("auto", given.backend):
        differences.append("backend")
    if differences:
        raise ValueError(
            f"these variables are for other tables than the module's: they differ in the "
            f"{differences[0]}. Make new ones with this module's init, and move the values over "
            "with Tables.with_state_dict or with_weight."
        )


class EmbeddingBag(flax.linen.Module):
    """A collection of tables that train themselves, under `jtbe.value_and_grad`.

    It takes the arguments of `jtbe.init`, and its key from the `"params"` RNG. Its `Tables` are the
    variable `"state"` in the collection `"tables"`, so pass that collection with `"params"` as the
    first argument of the loss. Calling it is `jtbe.lookup`.

    `Tables` keep the settings and the schedules that they were made with, and variables made with
    other settings raise. Quantized tables of the same shapes may take their place.
    """

    tables: Mapping[str, TableSpec]
    features: Mapping[str, FeatureSpec | str] | None = None
    _: dataclasses.KW_ONLY
    optimizer: Optimizer | None = None
    output_dtype: Any = jnp.float32
    bounds: str = "warn"
    backend: str = "auto"
    mesh: Any = None
    batch_axes: Any = None
    exchange_dtype: Any = jnp.float32

    @property
    def _layout(self) -> Layout:
        entries = stacking.entries(self.tables, self.optimizer)
        mesh_config = placements.make_mesh_config(self.mesh, self.batch_axes, self.exchange_dtype)
        options = self.bounds, self.backend, self.output_dtype
        return stacking.build_layout(entries, self.features, *options, mesh_config=mesh_config)

    @flax.linen.nowrap
    @transfers.explicit()
    def _make(self) -> Tables:
        names = "optimizer", "output_dtype", "bounds", "backend", "mesh", "batch_axes"
        options = {name: getattr(self, name) for name in (*names, "exchange_dtype")}
        return initialization.init(self.make_rng("params"), self.tables, self.features, **options)

    @flax.linen.compact
    def __call__(self, inputs: Inputs) -> Any:
        # These names are a stored format.
        tables: Any = self.variable("tables", "state", self._make).value
        # Always zero. A gradient that reaches it but not the tables would leave them untrained.
        with transfers.explicit():
            sentinel: Any = self.param("sentinel", lambda _: jnp.zeros((), jnp.float32))
        if isinstance(tables, Tables):
            _require_as_declared(self._layout, tables.layout)
            sentinel = sentinel if tables.layout.trainable else None
        return functional.guarded_lookup(tables, inputs, sentinel)


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, whose `params` may hold `Tables`, as a model's whole variables do.

    Optax sees only the other leaves. Keep collections that have no gradient, such as batch
    statistics, in a field of their own.
    """

    @classmethod
    def create(cls, *, apply_fn: Callable[..., Any], params: Any, tx: Any, **kwargs: Any) -> Self:
        """As Flax's, with no optax state for the tables."""
        opt_state = tx.init(pytrees.dense_params(params))
        step = jnp.zeros((), jnp.int32)
        return cls(
            step=step, apply_fn=apply_fn, params=params, tx=tx, opt_state=opt_state, **kwargs
        )

    def apply_gradients(
        self, *, grads: Any, sparse: Any = None, skip: Any = None, **kwargs: Any
    ) -> Self:
        """Takes the updated tables from the `grads` of `jtbe.value_and_grad`, and runs optax.

        Args:
          sparse: from `jtbe.sparse_value_and_grad`, with its `grads`. The tables then step here.
          skip: with `sparse`, a boolean. If it is true, nothing changes.
        """
        if sparse is not None:
            grads = pytrees.with_updates(self.params, grads, sparse, skip)
        elif skip is not None or pytrees.lacks_updates(self.params, grads):
            raise ValueError(
                "to accumulate, clip or skip, pass both results of jtbe.sparse_value_and_grad, as "
                "grads= and sparse=. Otherwise pass the grads of jtbe.value_and_grad alone."
            )
        params, opt_state = pytrees.apply_gradients(self.tx, self.params, self.opt_state, grads)
        step = self.step + 1
        if skip is not None:
            step, params, opt_state = jax.tree.map(
                lambda old, new: new if pytrees.is_tables(new) else jnp.where(skip, old, new),
                (self.step, self.params, self.opt_state),
                (step, params, opt_state),
                is_leaf=pytrees.is_tables,
            )
        return self.replace(step=step, params=params, opt_state=opt_state, **kwargs)
