"""The Flax NNX `EmbeddingBag`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jtbe._src.base import transfers
from jtbe._src.base.types import Mesh
from jtbe._src.inputs.csr import Inputs
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.structure import Layout
from jtbe._src.nn import plain_leaves, sentinels
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.tables import initialization
from jtbe._src.tables.pytree import Tables
from jtbe._src.tables.validation import require_tables


class TableState(nnx.Variable[Tables]):
    """Holds `Tables`. It is no `nnx.Param`, so an `nnx.Optimizer` never sees it."""

    def set_raw_value(self, value: Any, **options: bool) -> None:
        # nnx.update passes a dict if Orbax has restored the model with no target.
        if isinstance(value, dict) and isinstance(self.get_raw_value(), Tables):
            value = plain_leaves.into_tables(self.get_raw_value(), value)
        super().set_raw_value(value, **options)


class EmbeddingBag(nnx.Module):
    """Holds a collection of tables that train themselves, under `jtbe.value_and_grad`.

    Calling it on some inputs returns what `jtbe.lookup` does: `[B, dim]` for each pooled feature of
    a dict, or `[B, sum of dims]` for a pooled `Batch`. `jtbe.init` says more of each argument.

    Args:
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
      rngs: its `params` stream gives the key of the initial values.

    Raises:
      ValueError: for the arguments that `jtbe.init` refuses.
      TypeError: under `nnx.grad`, which would leave the tables untrained.

    Example:
      >>> embed = jtbe.EmbeddingBag(
      ...     tables={"item": jtbe.TableSpec(rows=1000, dim=16)},
      ...     features={"item": "item", "history": jtbe.FeatureSpec("item", pooling="mean")},
      ...     optimizer=jtbe.optim.rowwise_adagrad(0.05),
      ...     rngs=nnx.Rngs(0),
      ... )
      >>> embed({"history": jnp.array([[3, 7], [5, -1]])})["history"].shape
      (2, 16)
    """

    @transfers.explicit()
    def __init__(
        self,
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
        rngs: nnx.Rngs,
    ) -> None:
        initial_tables = initialization.init(
            rngs.params(),
            tables,
            features,
            optimizer=optimizer,
            output_dtype=output_dtype,
            bounds=bounds,
            backend=backend,
            mesh=mesh,
            batch_axes=batch_axes,
            exchange_dtype=exchange_dtype,
        )
        # These attributes' names are a stored format: Orbax saves them.
        self.state = TableState(initial_tables)
        self.sentinel = nnx.Param(sentinels.new_sentinel())

    @property
    def tables(self) -> Tables:
        """Gives the module's `Tables`, to read or to assign.

        Raises:
          TypeError: if anything but `Tables` is assigned.

        Example:
          >>> specs, sgd = {"item": jtbe.TableSpec(100, 8)}, jtbe.optim.sgd(0.1)
          >>> embed = jtbe.EmbeddingBag(specs, optimizer=sgd, rngs=nnx.Rngs(0))
          >>> embed.tables = embed.tables.with_learning_rate(0.01)
        """
        return self.state.get_raw_value()

    @tables.setter
    def tables(self, tables: Tables) -> None:
        require_tables(tables)
        self.state.set_value(tables)

    @property
    def _layout(self) -> Layout:
        """Gives the layout to `layout_of`, for the functions that take a module or its tables."""
        return self.tables.layout

    def __setattr__(self, name: str, value: object) -> None:
        # NNX would otherwise register the property as a second attribute that holds arrays.
        if name == "tables":
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __call__(self, inputs: Inputs) -> Any:
        """Returns `jtbe.lookup(self.tables, inputs)`."""
        return sentinels.lookup(self.tables, inputs, self.sentinel.get_value())
