"""The kernels on a plain array of rows. Unlike XLA's scatter, they add in a fixed order."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtbe._src.formats import row_formats
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams, primitives
from jtbe._src.layout import stacking
from jtbe._src.layout.specs import FeatureSpec
from jtbe._src.optimizers.record import ASCENT


def features(table: str) -> dict[str, FeatureSpec]:
    return {"bags": FeatureSpec(table), "rows": FeatureSpec(table, None)}


def id_batch(ids: Any, offsets: Any, weights: Any, pooled: bool) -> IdBatch:
    return IdBatch(ids, offsets, weights, ("bags" if pooled else "rows",), pooled)


class Plain:
    def __init__(self, rows: int, dim: int, backend: str) -> None:
        entries = {"plain": stacking.Entry(rows, dim, row_formats.FLOAT32, ASCENT)}
        self._layout = stacking.build_layout(entries, features("plain"), "ignore", backend)
        (self._key,) = self._layout.stacks
        self._shape = rows, dim

    def _operands(self, array: jax.Array) -> tuple[Any, ...]:
        hyper = hyperparams.replace(hyperparams.fixed(self._layout), rate=ASCENT.learning_rate)
        return self._layout, {self._key: {"weight": array}}, hyper

    def lookup(self, array: jax.Array, id_batches: Sequence[IdBatch]) -> Sequence[jax.Array]:
        return primitives.lookup(*self._operands(array), id_batches)[1]

    def weight_grad(
        self, array: jax.Array, id_batches: Sequence[IdBatch], cotangents: Sequence[Any]
    ) -> Sequence[jax.Array]:
        return primitives.weight_grad(*self._operands(array), id_batches, cotangents)[1]

    def gradient(self, id_batches: Sequence[IdBatch], cotangents: Sequence[Any]) -> jax.Array:
        zeros, token = jnp.zeros(self._shape, jnp.float32), jnp.zeros(1, jnp.float32)
        _, stacks = primitives.update(*self._operands(zeros), id_batches, cotangents, token)
        return stacks[self._key]["weight"]
