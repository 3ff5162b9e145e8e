"""The Flax Linen `EmbeddingBag`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen
import jax.numpy as jnp
from flax import serialization
from jax.typing import DTypeLike

from jtbe._src.base import transfers
from jtbe._src.base.types import Mesh
from jtbe._src.inputs.csr import Inputs
from jtbe._src.layout import placements, stacking
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.nn import sentinels
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.tables import initialization
from jtbe._src.tables.pytree import Tables

# Flax's own checkpoints hold the state dict, which says what does not fit on a restore.
serialization.register_serialization_state(Tables, Tables.state_dict, Tables.with_state_dict)


def _training_settings(layout: Layout, table: Table) -> dict[str, object]:
    """Returns the settings of one table that quantizing it may change, by their descriptions."""
    stack = layout.stacks[table.stack]
    # A module may make its schedule anew on each call, and functions do not compare.
    optimizer = {
        name: None if callable(value) else value for name, value in vars(table.optimizer).items()
    }
    return {
        f"optimizer of table {table.name!r}": optimizer,
        f"dtype or rounding of table {table.name!r}": (stack.format, table.stochastic),
        f"sharding of table {table.name!r}": (stack.placement, table.owner),
        f"memory or cache of table {table.name!r}": (stack.memory, stack.policy, stack.sets),
        "mesh, batch_axes or exchange_dtype": layout.mesh_config,
    }


def _settings(layout: Layout, trains: bool) -> dict[str, object]:
    """Returns what a module and its variables must agree on, by its description in an error."""
    settings: dict[str, object] = {
        "tables": list(layout.tables),
        "features": list(layout.features.items()),
    }
    for name, table in layout.tables.items():
        settings[f"shape of table {name!r}"] = table.rows, table.dim
        settings[f"dynamic= of table {name!r}"] = table.dynamic
        if trains:
            settings |= _training_settings(layout, table)
    if trains:
        settings |= {"output_dtype": layout.output_dtype, "bounds": layout.bounds}
    return settings


def _require_as_declared(declared: Layout, actual: Layout) -> None:
    """Raises if a module's settings differ from those of its `Tables`, which would ignore them."""
    trains = not actual.read_only
    expected, settings = _settings(declared, trains), _settings(actual, trains)
    differences = [what for what in expected if expected[what] != settings.get(what)]
    if declared.backend not in ("auto", actual.backend):
        differences.append("backend")
    if differences:
        raise ValueError(
            "these variables are for other tables than the module's: they differ in the "
            f"{differences[0]}. Give the module the settings of the variables, as after "
            "Tables.resized. Or make new ones with its init, and move the values over with "
            "Tables.with_state_dict or with_weight."
        )


class EmbeddingBag(flax.linen.Module):
    """Holds a collection of tables that train themselves, under `jtbe.value_and_grad`.

    Its `Tables` are the variable `"state"` in the collection `"tables"`, so pass that collection
    with `"params"` as the first argument of the loss. Their initial values come from the `"params"`
    RNG. Calling it on some inputs returns what `jtbe.lookup` does: `[B, dim]` for each pooled
    feature of a dict, or `[B, sum of dims]` for a pooled `Batch`. `jtbe.init` says more of each
    attribute.

    `Tables` keep the settings and the schedules that they were made with. Quantized tables of the
    same shapes may take their place.

    Attributes:
      tables: specs by name.
      features: by name, each a `FeatureSpec` or a table's name. The default is one sum-pooled
        feature per table, of the same name.
      optimizer: for the tables that have none of their own.
      output_dtype: the type of a lookup's output.
      bounds: what a bad id or offset does: `"warn"`, `"ignore"` or `"error"`.
      backend: `"auto"`, `"cpu"`, `"cuda"` or `"xla"`.
      mesh: the devices that the tables lie on.
      batch_axes: the mesh axes over which a batch's examples are split. The default is all.
      exchange_dtype: the type of the rows and gradients that devices send each other.

    Raises:
      ValueError: if it is applied to variables that were made with other settings.
      TypeError: under a `jax.grad` of `"params"` alone, which would leave the tables untrained.

    Example:
      >>> specs, sgd = {"item": jtbe.TableSpec(100, 8)}, jtbe.optim.sgd(0.1)
      >>> embed, ids = jtbe.linen.EmbeddingBag(specs, optimizer=sgd), {"item": jnp.array([3, 7])}
      >>> variables = embed.init(jax.random.key(0), ids)
      >>> embed.apply(variables, ids)["item"].shape
      (2, 8)
    """

    tables: Mapping[str, TableSpec]
    features: Mapping[str, FeatureSpec | str] | None = None
    _: dataclasses.KW_ONLY
    optimizer: Optimizer | None = None
    output_dtype: DTypeLike = jnp.float32
    bounds: str = "warn"
    backend: str = "auto"
    mesh: Mesh | None = None
    batch_axes: str | Sequence[str] | None = None
    exchange_dtype: DTypeLike = jnp.float32

    @property
    def _layout(self) -> Layout:
        """Returns the layout that the module's attributes declare."""
        entries = stacking.entries(self.tables, self.optimizer)
        mesh_config = placements.make_mesh_config(self.mesh, self.batch_axes, self.exchange_dtype)
        return stacking.build_layout(
            entries,
            self.features,
            bounds=self.bounds,
            backend=self.backend,
            output_dtype=self.output_dtype,
            mesh_config=mesh_config,
        )

    @flax.linen.nowrap
    @transfers.explicit()
    def _initial_tables(self) -> Tables:
        return initialization.init(
            self.make_rng("params"),
            self.tables,
            self.features,
            optimizer=self.optimizer,
            output_dtype=self.output_dtype,
            bounds=self.bounds,
            backend=self.backend,
            mesh=self.mesh,
            batch_axes=self.batch_axes,
            exchange_dtype=self.exchange_dtype,
        )

    @flax.linen.compact
    def __call__(self, inputs: Inputs) -> Any:
        """Returns `jtbe.lookup` of the module's tables and `inputs`."""
        # These names are a stored format.
        tables = self.variable("tables", "state", self._initial_tables).value
        # Making a parameter may copy to the device, which a transfer guard would refuse.
        with transfers.explicit():
            sentinel = self.param("sentinel", lambda key: sentinels.new_sentinel())
        if isinstance(tables, Tables):
            _require_as_declared(self._layout, tables.layout)
        return sentinels.lookup(tables, inputs, sentinel)
