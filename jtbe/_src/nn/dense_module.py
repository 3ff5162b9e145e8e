"""`DenseEmbeddingBag`: the same kernels, with ordinary gradients."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jtbe._src.base import transfers
from jtbe._src.base.types import Mesh, Stacks
from jtbe._src.inputs import csr, raw
from jtbe._src.inputs.csr import IdBatch, Inputs
from jtbe._src.inputs.raw import RawIds
from jtbe._src.kernels import hyperparams, primitives
from jtbe._src.layout import stacking
from jtbe._src.layout.placements import axes_of
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.structure import Layout, Table
from jtbe._src.mesh import spmd
from jtbe._src.optimizers.record import ASCENT
from jtbe._src.tables import initialization


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("jtbe.lookup")
def _read(
    layout: Layout, weights: Mapping[str, jax.Array], id_batches: Sequence[IdBatch]
) -> Sequence[jax.Array]:
    """Returns each id batch's output. `kernels/lookup_derivatives.py` differentiates it."""
    stacks = {layout.tables[name].stack: {"weight": weight} for name, weight in weights.items()}
    id_batches = tuple(
        dataclasses.replace(each, ids=raw.narrowed(each.ids))
        if isinstance(each.ids, RawIds)
        else each
        for each in id_batches
    )

    def on_each_device(stacks: Stacks, id_batches: Sequence[IdBatch]) -> Sequence[jax.Array]:
        _, outputs = primitives.lookup(layout, stacks, hyperparams.fixed(layout), id_batches)
        return outputs

    specs = spmd.id_batch_specs(layout.mesh_config, id_batches)
    return spmd.run(
        layout.mesh_config, on_each_device, (stacks, id_batches), (jax.P(), specs), specs
    )


def _require_plain(name: str, spec: TableSpec) -> None:
    """Raises unless a spec describes an ordinary float32 parameter."""
    if (
        spec.optimizer is not None
        or spec.dtype != jnp.float32
        or any(axes_of(spec.sharding))
        or spec.memory != "device"
        or spec.dynamic is not None
        or spec.track_changes
    ):
        raise ValueError(
            f"table {name!r} of a DenseEmbeddingBag must be float32 and have no optimizer, "
            "sharding or host memory, nor be dynamic or tracked, since optax trains it. For "
            "those, use jtbe.EmbeddingBag."
        )


class DenseEmbeddingBag(nnx.Module):
    """Does the lookup of `EmbeddingBag` over ordinary parameters, which any optax optimizer trains.

    Each table is an `nnx.Param` `[rows, dim]` in `.weights`, by name, with a dense gradient under
    `nnx.grad`, or beside an `EmbeddingBag` under `jtbe.value_and_grad`. There is no second
    derivative. A step costs what the tables cost, so it suits small ones.

    Calling it on some inputs returns what `jtbe.lookup` does: `[B, dim]` for each pooled feature of
    a dict, or `[B, sum of dims]` for a pooled `Batch`. `jtbe.init` says more of each argument.

    Args:
      tables: specs by name. They must be float32, with no optimizer, sharding or host memory.
      features: by name, each a `FeatureSpec` or a table's name. The default is one sum-pooled
        feature per table, of the same name.
      output_dtype: the type of a lookup's output.
      bounds: what a bad id or offset does: `"warn"`, `"ignore"` or `"error"`.
      backend: `"auto"`, `"cpu"`, `"cuda"` or `"xla"`.
      mesh: the devices that the tables are replicated on.
      batch_axes: the mesh axes over which a batch's examples are split. The default is all.
      rngs: its `params` stream gives the key of the initial values.

    Raises:
      ValueError: for any other spec, or when it is called with a weight of another shape.

    Example:
      >>> embed = jtbe.DenseEmbeddingBag({"genre": jtbe.TableSpec(20, 8)}, rngs=nnx.Rngs(0))
      >>> grads = nnx.grad(lambda m: m({"genre": jnp.array([[3, 7]])})["genre"].sum())(embed)
      >>> grads["weights"]["genre"].shape
      (20, 8)
    """

    @transfers.explicit()
    def __init__(
        self,
        tables: Mapping[str, TableSpec],
        features: Mapping[str, FeatureSpec | str] | None = None,
        *,
        output_dtype: DTypeLike = jnp.float32,
        bounds: str = "warn",
        backend: str = "auto",
        mesh: Mesh | None = None,
        batch_axes: str | Sequence[str] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        mesh_config = initialization.check_placement(backend, mesh, batch_axes, jnp.float32)
        # Each table is a stack of its own, so that it is one parameter. Its gradient is what a step
        # of ASCENT adds to zeros.
        entries = stacking.entries(tables, ASCENT)
        entries = {name: entry._replace(alone=True) for name, entry in entries.items()}
        for name, spec in tables.items():
            _require_plain(name, spec)
        layout = stacking.build_layout(
            entries, features, bounds, backend, output_dtype, mesh_config=mesh_config
        )
        self._layout = layout
        stacks = initialization.initial_stacks(rngs.params(), layout, tables)
        weights = {
            name: nnx.Param(stacks[table.stack]["weight"]) for name, table in layout.tables.items()
        }
        # This attribute's name is a stored format: Orbax saves it.
        self.weights = nnx.Dict(weights)

    def _float32_weight(self, table: Table) -> jax.Array:
        """Returns a table's parameter, `[rows, dim]`, which a user may have cast or replaced."""
        weight = self.weights[table.name][...]
        if weight.shape != (table.rows, table.dim):
            raise ValueError(
                f"table {table.name!r} must have shape {(table.rows, table.dim)}, not "
                f"{weight.shape}."
            )
        return weight.astype(jnp.float32)

    def __call__(self, inputs: Inputs) -> Any:
        """Returns what `jtbe.lookup` would, for tables with these weights."""
        layout = self._layout
        id_batches = csr.to_id_batches(layout, inputs)
        if not id_batches:
            return {}
        features = [feature for id_batch in id_batches for feature in id_batch.features]
        tables = dict.fromkeys(layout.table_of(feature) for feature in features)
        weights = {table.name: self._float32_weight(table) for table in tables}
        return csr.to_output(layout, inputs, id_batches, _read(layout, weights, id_batches))
