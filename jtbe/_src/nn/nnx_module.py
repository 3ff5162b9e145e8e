"""The Flax NNX module."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jtbe._src.base import transfers
from jtbe._src.inputs.csr import Inputs
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.structure import Layout
from jtbe._src.nn import plain_leaves
from jtbe._src.ops import functional
from jtbe._src.optimizers.record import Optimizer
from jtbe._src.tables import initialization
from jtbe._src.tables.pytree import Tables, require_tables


class TableState(nnx.Variable[Tables]):
    """Holds `Tables`. It is no `nnx.Param`, so an `nnx.Optimizer` never sees it."""

    def set_raw_value(self, value: Any, **options: Any) -> None:
        # nnx.update passes a dict if Orbax has restored the model with no target.
        if isinstance(value, dict) and isinstance(self.get_raw_value(), Tables):
            value = plain_leaves.into(self.get_raw_value(), value)
        super().set_raw_value(value, **options)


class EmbeddingBag(nnx.Module):
    """A collection of tables that train themselves, under `jtbe.value_and_grad`.

    It takes the arguments of `jtbe.init`, with `rngs` for the key. Calling it is `jtbe.lookup`.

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
        output_dtype: Any = jnp.float32,
        bounds: str = "warn",
        backend: str = "auto",
        mesh: Any = None,
        batch_axes: Any = None,
        exchange_dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        # These attributes' names are a stored format: Orbax saves them.
        self.state = TableState(
            initialization.init(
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
        )
        # Always zero. nnx.grad differentiates it but not the tables, which is how a lookup can tell
        # that they are about to be left untrained.
        self.sentinel = nnx.Param(jnp.zeros((), jnp.float32))

    @property
    def tables(self) -> Tables:
        """The `Tables`, to read or to assign."""
        return self.state.get_raw_value()

    @tables.setter
    def tables(self, tables: Tables) -> None:
        require_tables(tables)
        self.state.set_value(tables)

    @property
    def _layout(self) -> Layout:
        return self.tables.layout

    def __setattr__(self, name: str, value: Any) -> None:
        # NNX would otherwise register the property as a second attribute that holds arrays.
        if name == "tables":
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __call__(self, inputs: Inputs) -> Any:
        tables = self.tables
        sentinel = self.sentinel.get_value() if tables.layout.trainable else None
        return functional.guarded_lookup(tables, inputs, sentinel)
