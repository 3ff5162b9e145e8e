"""The kernels on a plain array of float32 rows, such as those that a device has been sent."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtbe._src.base.types import Array, Cotangents, Stacks
from jtbe._src.formats import row_formats
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams, primitives
from jtbe._src.layout import stacking
from jtbe._src.layout.specs import FeatureSpec
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.optimizers.record import ASCENT

POOLED, UNPOOLED = "bags", "rows"


def features(table: str) -> dict[str, FeatureSpec]:
    """Returns the two features by which ids can read a table: summed in bags, or one by one."""
    return {POOLED: FeatureSpec(table), UNPOOLED: FeatureSpec(table, None)}


def local_layout(layout: Layout, stack: Stack) -> Layout:
    """Returns one device's share of a stack as a collection, with those features and no mesh."""
    tables = [dataclasses.replace(table, index=i) for i, table in enumerate(stack.local.tables)]
    return dataclasses.replace(
        layout,
        tables={table.name: table for table in tables},
        stacks={stack.key: dataclasses.replace(stack.local, tables=tuple(tables))},
        features=features(tables[0].name),
        bounds="ignore",
        mesh_config=None,
    )


def id_batch(
    ids: jax.Array, offsets: jax.Array | None, weights: Array | None, *, pooled: bool
) -> IdBatch:
    """Returns an id batch of one of those features."""
    return IdBatch(ids, offsets, weights, (POOLED if pooled else UNPOOLED,), pooled)


class PlainTable:
    """Runs the kernels on arrays `[rows, dim]`. Unlike XLA's scatter, they add in a fixed order."""

    def __init__(self, rows: int, dim: int, backend: str) -> None:
        entries = {"plain": stacking.Entry(rows, dim, row_formats.FLOAT32, ASCENT)}
        self._layout = stacking.build_layout(entries, features("plain"), "ignore", backend)
        self._hyper = hyperparams.fixed(self._layout)
        (self._key,) = self._layout.stacks
        self._shape = rows, dim

    def _stacks(self, array: jax.Array) -> Stacks:
        return {self._key: {"weight": array}}

    def lookup(self, array: jax.Array, id_batches: Sequence[IdBatch]) -> Sequence[jax.Array]:
        """Returns each id batch's output."""
        _, outputs = primitives.lookup(self._layout, self._stacks(array), self._hyper, id_batches)
        return outputs

    def weight_grad(
        self, array: jax.Array, id_batches: Sequence[IdBatch], cotangents: Cotangents
    ) -> Sequence[jax.Array]:
        """Returns the gradient of each id batch's per-id weights."""
        stacks = self._stacks(array)
        _, grads = primitives.weight_grad(self._layout, stacks, self._hyper, id_batches, cotangents)
        return grads

    def gradient(self, id_batches: Sequence[IdBatch], cotangents: Cotangents) -> jax.Array:
        """Returns the gradient of the array, `[rows, dim]`."""
        zeros = self._stacks(jnp.zeros(self._shape, jnp.float32))
        sums = primitives.scatter_add(self._layout, zeros, id_batches, cotangents)
        return sums[self._key]["weight"]
