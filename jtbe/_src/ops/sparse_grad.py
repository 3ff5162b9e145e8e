"""`SparseGrad`, a gradient that costs what its ids cost, and `global_norm`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike, DTypeLike

from jtbe._src.base.types import Array, Cotangents, Token
from jtbe._src.inputs import coo
from jtbe._src.inputs.csr import IdBatch, as_float32
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.ops import dispatch
from jtbe._src.tables.pytree import Tables

STALE_GRADIENT = (
    "this gradient was taken from other tables than these, so applying it would undo the changes "
    "between them. Apply each gradient before taking the next. To make one step of several "
    "batches, add their gradients from jtbe.vjp or jtbe.sparse_value_and_grad."
)


def _refuse_to_draw(*args: object) -> NoReturn:
    raise TypeError("this key only guards a SparseGrad, and draws no numbers.")


# A tree.map that adds or averages two gradients would add their ids, and train the wrong rows. Keys
# are the one kind of leaf that refuses arithmetic while tracing, and the error shows this tag.
_SEAL = define_prng_impl(
    key_shape=(1,),
    seed=_refuse_to_draw,
    split=_refuse_to_draw,
    random_bits=_refuse_to_draw,
    fold_in=_refuse_to_draw,
    name="jtbe_sparse_grad",
    tag="a SparseGrad holds ids, so do not tree.map over it: use + and * on the SparseGrad itself",
)


def _bitcast_weights(id_batches: Sequence[IdBatch], dtype: DTypeLike) -> tuple[IdBatch, ...]:
    """Returns the id batches with the bits of any per-id weights read as `dtype`."""
    results = []
    for id_batch in id_batches:
        if id_batch.weights is not None:
            weights = jax.lax.bitcast_convert_type(id_batch.weights, dtype)
            id_batch = dataclasses.replace(id_batch, weights=weights)
        results.append(id_batch)
    return tuple(results)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseGrad:
    """Holds the gradient of some lookups, as their ids and cotangents. `jtbe.update` applies it.

    It comes from the pullback of `jtbe.vjp`, or from `jtbe.sparse_value_and_grad`. `a + b` is the
    gradient of the sum of two losses, for one update on several lookups or microbatches. `a * 0.5`
    and `a / 2` scale it. It is a pytree, so `jit` and `scan` can return it, but it holds ids, so
    arithmetic under `tree.map` raises.

    Attributes:
      sealed_parts: the ids of each lookup. Per-id weights are held as their int32 bits, so that
        scaling every float leaf scales the gradient only once.
      cotangents: the float32 cotangent of each entry of `sealed_parts`, with one row of `dim` per
        bag. It is None for an output that trains nothing.
      token: a number from the lookups. The update waits for it, or XLA would copy the tables.
      seal: the leaf that refuses arithmetic.
      layout: the static description of the tables that were looked up.

    Raises:
      ValueError: if gradients of different tables are added.
      TypeError: if it is scaled by anything but one number.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> out, pullback = jtbe.vjp(tables, {"item": jnp.array([3, 7])})
      >>> (pullback(out) + pullback(out)) / 2
      SparseGrad(features=['item'])
    """

    sealed_parts: tuple[IdBatch, ...]
    cotangents: tuple[Array | None, ...]
    token: Token
    seal: jax.Array
    layout: Layout = dataclasses.field(metadata={"static": True})

    # Makes NumPy scalars defer to __rmul__.
    __array_ufunc__ = None

    # The id batches, with their float32 weights. A docstring would put this in the API reference.
    @property
    def parts(self) -> tuple[IdBatch, ...]:
        return _bitcast_weights(self.sealed_parts, jnp.float32)

    @property
    def _kernel_cotangents(self) -> tuple[Array | None, ...]:
        """Returns the cotangents in the types that they came in, which kernels read as they are.

        The leaves are always float32, so that a gradient keeps its type and its precision when it
        is scaled. Inside one `jit`, XLA drops those copies if nothing uses them. Whatever builds a
        `SparseGrad` from leaves may have changed them, and so gets only the leaves.
        """
        return self.__dict__.get("_originals", self.cotangents)

    def _remember_originals(self, originals: Cotangents) -> None:
        """Notes the arrays that this new gradient's float32 cotangents were made from."""
        # Outside a trace the copy has been made, and the caller may overwrite or donate its array.
        remembered = tuple(
            original if isinstance(original, jax.core.Tracer) else widened
            for original, widened in zip(originals, self.cotangents, strict=True)
        )
        object.__setattr__(self, "_originals", remembered)

    def merged(self, table: str) -> tuple[Any, jax.Array]:
        """Returns one table's gradient as distinct rows, with the duplicates of each summed.

        Nothing is clipped, and a frozen table has a gradient too.

        Args:
          table: the table's name.

        Returns:
          Ascending ids `[n]`, and their gradients `[n, dim]`. Shapes are static: `n` is the table's
          rows or the ids that might name one, whichever is less, and the rest is filled with id -1
          and zeros. A dynamic table gives `RawIds`, held or not, and `n` is not cut to its rows.

        Raises:
          ValueError: if the table is unknown, or inside a `shard_map` over the tables' mesh.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(9, 1)}, optimizer=jtbe.optim.frozen())
          >>> _, pullback = jtbe.vjp(tables, {"item": jnp.array([7, 3, 7])})
          >>> ids, values = pullback({"item": jnp.ones((3, 1))}).merged("item")
          >>> ids.tolist(), values.tolist()
          ([3, 7, -1], [[1.0], [2.0], [0.0]])
        """
        mesh_config = self.layout.mesh_config
        if spmd.is_manual(mesh_config):
            raise ValueError("merged needs every device's ids. Call it outside the shard_map.")
        id_batches, cotangents = spmd.typed(mesh_config, jax.P(), (self.parts, self.cotangents))
        return coo.merged(self.layout, self.layout.table(table), id_batches, cotangents)

    def __repr__(self) -> str:
        features = {feature for id_batch in self.sealed_parts for feature in id_batch.features}
        return f"SparseGrad(features={sorted(features)})"

    def __add__(self, other: "SparseGrad") -> "SparseGrad":
        if not isinstance(other, SparseGrad):
            return NotImplemented
        require_same_tables(self.layout, other.layout)
        total = dataclasses.replace(
            self,
            sealed_parts=self.sealed_parts + other.sealed_parts,
            cotangents=self.cotangents + other.cotangents,
            token=self.token.sum() + other.token.sum(),
        )
        total._remember_originals(self._kernel_cotangents + other._kernel_cotangents)
        return total

    def __radd__(self, other: object) -> "SparseGrad":
        # This is the zero that sum() starts from.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, factor: ArrayLike) -> "SparseGrad":
        if isinstance(factor, SparseGrad) or jnp.ndim(factor) != 0:
            raise TypeError(f"a SparseGrad can be scaled by one number, not by {factor!r}.")
        factor = jnp.asarray(factor, jnp.float32)
        scaled = jax.tree.map(lambda cotangent: cotangent * factor, self.cotangents)
        return dataclasses.replace(self, cotangents=scaled)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "SparseGrad":
        return self * (1 / jnp.asarray(divisor, jnp.float32))


def make(
    layout: Layout, id_batches: Sequence[IdBatch], cotangents: Cotangents, token: Token
) -> SparseGrad:
    """Returns the gradient of some id batches, from their outputs' cotangents in any float type."""
    grad = SparseGrad(
        seal=jax.random.wrap_key_data(jnp.zeros(1, jnp.uint32), impl=_SEAL),
        sealed_parts=_bitcast_weights(id_batches, jnp.int32),
        cotangents=as_float32(cotangents),
        token=token,
        layout=layout,
    )
    grad._remember_originals(cotangents)
    return grad


def require_same_tables(layout: Layout, other: Layout) -> None:
    """Raises unless a gradient of the tables `other` has the stacks and features of `layout`."""
    if layout == other:
        return
    if list(layout.stacks) != list(other.stacks) or layout.features != other.features:
        raise ValueError(
            f"this gradient is for other tables or features: {other}, not {layout}. "
            "Use the tables that were looked up."
        )


def global_norm(*grads: object) -> jax.Array:
    """Returns the norm of dense and sparse gradients together, as if all were dense.

    Each `SparseGrad` has its duplicates summed first. Frozen tables are left out.

    Args:
      *grads: pytrees of arrays and `SparseGrad`s. Add the `SparseGrad`s of one collection before
        passing them, and pass those of several collections in a dict.

    Returns:
      The Euclidean norm, a float32 scalar. It is not finite if any gradient is not.

    Raises:
      TypeError: if `grads` holds `Tables`.
      ValueError: if it holds two gradients of the same tables, outside a dict.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(9, 1)}, optimizer=jtbe.optim.sgd(0.1))
      >>> _, pullback = jtbe.vjp(tables, {"item": jnp.array([7, 7, 7])})
      >>> float(jtbe.global_norm({"w": jnp.array(4.0)}, pullback({"item": jnp.ones((3, 1))})))
      5.0
    """
    total = jnp.zeros((), jnp.float32)
    seen: set[Layout] = set()
    leaves = jax.tree.leaves_with_path(
        grads, is_leaf=lambda node: isinstance(node, SparseGrad | Tables)
    )
    for path, leaf in leaves:
        if isinstance(leaf, Tables):
            raise TypeError(
                "global_norm was given Tables, which are no gradient. Use the results of "
                "jtbe.sparse_value_and_grad."
            )
        if not isinstance(leaf, SparseGrad):
            total += jnp.square(jnp.abs(leaf).astype(jnp.float32)).sum()
            continue
        if leaf.layout in seen and not isinstance(path[-1], jax.tree_util.DictKey):
            raise ValueError(
                f"global_norm was given two gradients of tables {leaf.layout}. Add them first, or "
                "if they are of two collections, put them in a dict."
            )
        seen.add(leaf.layout)
        total += dispatch.squared_norm(leaf.layout, leaf.parts, leaf._kernel_cotangents)
    return jnp.sqrt(total)
