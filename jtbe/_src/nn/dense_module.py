"""`DenseEmbeddingBag`: the same kernels, with ordinary gradients."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jtbe._src.base import transfers
from jtbe._src.inputs import csr
from jtbe._src.inputs.csr import IdBatch, Inputs
from jtbe._src.kernels import hyperparams, primitives
from jtbe._src.layout import stacking
from jtbe._src.layout.placements import axes_of
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.optimizers.record import ASCENT
from jtbe._src.tables import initialization


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("jtbe.lookup")
def _read(
    layout: Layout, weights: Mapping[str, Any], id_batches: Sequence[IdBatch]
) -> Sequence[Any]:
    stacks = {layout.tables[name].stack: {"weight": weight} for name, weight in weights.items()}

    def local(stacks: Any, id_batches: Sequence[IdBatch]) -> Sequence[Any]:
        return primitives.lookup(layout, stacks, hyperparams.fixed(layout), id_batches)[1]

    specs = spmd.id_batch_specs(layout.mesh_config, id_batches)
    return spmd.run(layout.mesh_config, local, (stacks, id_batches), (jax.P(), specs), specs)


class DenseEmbeddingBag(nnx.Module):
    """The lookup of `EmbeddingBag` over ordinary parameters, which any optax optimizer trains.

    Each table is an `nnx.Param` `[rows, dim]` in `.weights`, by name, with a dense gradient under
    `nnx.grad`, or beside an `EmbeddingBag` under `jtbe.value_and_grad`. There is no second
    derivative. A step costs what the tables cost, so it suits small ones. The specs must be
    float32, with no optimizer. On a mesh, they are replicated.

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
        output_dtype: Any = jnp.float32,
        bounds: str = "warn",
        backend: str = "auto",
        mesh: Any = None,
        batch_axes: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        mesh_config = initialization.check_placement(backend, mesh, batch_axes, jnp.float32)
        entries = {n: e._replace(alone=True) for n, e in stacking.entries(tables, ASCENT).items()}
        for name, spec in tables.items():
            if (
                spec.optimizer is not None
                or spec.dtype != jnp.float32
                or any(axes_of(spec.sharding))
                or spec.memory != "device"
            ):
                raise ValueError(
                    f"table {name!r} of a DenseEmbeddingBag must be float32 and have no "
                    "optimizer, sharding or host memory, since optax trains it. For those, use "
                    "jtbe.EmbeddingBag."
                )
        layout = stacking.build_layout(
            entries, features, bounds, backend, output_dtype, mesh_config=mesh_config
        )
        self._layout = layout
        stacks = initialization.initial_stacks(rngs.params(), layout, tables)
        # This attribute's name is a stored format: Orbax saves it.
        self.weights = nnx.Dict(
            {
                name: nnx.Param(stacks[table.stack]["weight"])
                for name, table in layout.tables.items()
            }
        )

    def __call__(self, inputs: Inputs) -> Any:
        layout = self._layout
        id_batches = csr.to_id_batches(layout, inputs)
        if not id_batches:
            return {}
        weights = {}
        for table in {
            layout.table_of(feature) for id_batch in id_batches for feature in id_batch.features
        }:
            weight = self.weights[table.name][...]
            if weight.shape != (table.rows, table.dim):
                raise ValueError(
                    f"table {table.name!r} must have shape {(table.rows, table.dim)}, not "
                    f"{weight.shape}."
                )
            weights[table.name] = weight.astype(jnp.float32)
        return csr.to_output(layout, inputs, id_batches, _read(layout, weights, id_batches))
