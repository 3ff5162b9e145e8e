"""`SparseGrad`: a gradient that costs what its ids cost."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from jtbe._src.inputs import coo
from jtbe._src.inputs.csr import IdBatch, as_float32
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.ops import dispatch
from jtbe._src.tables.pytree import Tables


def _unused(*args: Any) -> NoReturn:
    raise TypeError("this key only guards a SparseGrad, and draws no numbers.")


# A tree.map that adds or averages two gradients would add their ids, and train the wrong rows. Keys
# are the one kind of leaf that refuses arithmetic while tracing, and the error shows this tag.
_SEAL = define_prng_impl(
    key_shape=(1,),
    seed=_unused,
    split=_unused,
    random_bits=_unused,
    fold_in=_unused,
    name="jtbe_sparse_grad",
    tag="a SparseGrad holds ids, so do not tree.map over it: use + and * on the SparseGrad itself",
)


def _recast_weights(id_batches: Sequence[IdBatch], dtype: Any) -> tuple[IdBatch, ...]:
    return tuple(
        id_batch
        if id_batch.weights is None
        else dataclasses.replace(
            id_batch, weights=jax.lax.bitcast_convert_type(id_batch.weights, dtype)
        )
        for id_batch in id_batches
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseGrad:
    """The gradient of some lookups, as their ids and cotangents. `jtbe.update` applies it.

    A pytree, but not one to `tree.map` over. `a + b` is the gradient of the sum of two losses, for
    one update on several lookups or microbatches; `a * 0.5` and `a / 2` scale it.
    """

    # Per-id weights are held as their bits, so that scaling every float leaf scales a term once.
    sealed_parts: tuple[IdBatch, ...]
    cotangents: tuple[Any, ...]
    token: Any  # From the lookups, which the update must wait for or XLA would copy the tables.
    seal: Any
    layout: Layout = dataclasses.field(metadata={"static": True})

    # Makes NumPy scalars defer to __rmul__.
    __array_ufunc__ = None

    @property
    def parts(self) -> tuple[IdBatch, ...]:
        return _recast_weights(self.sealed_parts, jnp.float32)

    @property
    def _given_cotangents(self) -> tuple[Any, ...]:
        """The cotangents in the types that they came in, which the kernels read as they are.

        The leaves are always float32, so that a gradient keeps its type and its precision when it
        is scaled. Inside one `jit`, XLA drops those copies if nothing uses them. Whatever builds a
        `SparseGrad` from leaves may have changed them, and so gets only the leaves.
        """
        return self.__dict__.get("_originals", self.cotangents)

    def _widened_from(self, cotangents: Sequence[Any]) -> "SparseGrad":
        """Notes the arrays that this new gradient's cotangents were made from."""
        # Outside a trace the copy has been made, and the caller may overwrite or donate its array.
        originals = tuple(
            given if isinstance(given, jax.core.Tracer) else widened
            for given, widened in zip(cotangents, self.cotangents, strict=True)
        )
        object.__setattr__(self, "_originals", originals)
        return self

    def merged(self, table: str) -> tuple[jax.Array, jax.Array]:
        """Returns a table's gradient as distinct rows `[n]`, ascending, and values `[n, dim]`.

        Shapes are static: `n` is the table's rows or the ids that might name one, whichever is
        less, and the rest is filled with id -1 and zeros. Nothing is clipped, and a frozen table
        has a gradient too.

        Example:
          >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(9, 1)}, optimizer=jtbe.optim.frozen())
          >>> _, pullback = jtbe.vjp(tables, {"item": jnp.array([7, 3, 7])})
          >>> ids, values = pullback({"item": jnp.ones((3, 1))}).merged("item")
          >>> ids.tolist(), values.tolist()
          ([3, 7, -1], [[1.0], [2.0], [0.0]])
        """
        terms = self.parts, self.cotangents
        if spmd.is_manual(self.layout.mesh_config):
            raise ValueError("merged needs every device's ids. Call it outside the shard_map.")
        terms = spmd.typed(self.layout.mesh_config, jax.P(), terms)
        return coo.merged(self.layout, self.layout.table(table), *terms)

    def __repr__(self) -> str:
        features = sorted(
            {feature for id_batch in self.sealed_parts for feature in id_batch.features}
        )
        return f"SparseGrad(features={features})"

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
        return total._widened_from(self._given_cotangents + other._given_cotangents)

    def __radd__(self, other: Any) -> "SparseGrad":
        # The zero that sum() starts from.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, factor: Any) -> "SparseGrad":
        if isinstance(factor, SparseGrad) or jnp.ndim(factor) != 0:
            raise TypeError(f"a SparseGrad can be scaled by one number, not by {factor!r}.")
        factor = jnp.asarray(factor, jnp.float32)
        return dataclasses.replace(
            self, cotangents=jax.tree.map(lambda y: y * factor, self.cotangents)
        )

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "SparseGrad":
        return self * (1 / jnp.asarray(divisor, jnp.float32))


def make(
    layout: Layout, id_batches: Sequence[IdBatch], cotangents: Sequence[Any], token: Any
) -> SparseGrad:
    seal = jax.random.wrap_key_data(jnp.zeros(1, jnp.uint32), impl=_SEAL)
    grad = SparseGrad(
        _recast_weights(id_batches, jnp.int32), as_float32(cotangents), token, seal, layout
    )
    return grad._widened_from(cotangents)


def global_norm(*grads: Any) -> jax.Array:
    """Returns the norm of dense and sparse gradients together, as if all were dense.

    Each `SparseGrad` has its duplicates summed first, so add those of one collection before
    passing them, and pass those of several in a dict. Frozen tables are left out. The norm is not
    finite if any gradient is not.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(9, 1)}, optimizer=jtbe.optim.sgd(0.1))
      >>> _, pullback = jtbe.vjp(tables, {"item": jnp.array([7, 7, 7])})
      >>> float(jtbe.global_norm({"w": jnp.array(4.0)}, pullback({"item": jnp.ones((3, 1))})))
      5.0
    """
    total = jnp.zeros((), jnp.float32)
    seen: set[Layout] = set()
    for path, leaf in jax.tree.leaves_with_path(
        grads, is_leaf=lambda x: isinstance(x, SparseGrad | Tables)
    ):
        if isinstance(leaf, SparseGrad):
            if leaf.layout in seen and not isinstance(path[-1], jax.tree_util.DictKey):
                raise ValueError(
                    f"global_norm was given two gradients of tables {leaf.layout}. Add them "
                    "first, or if they are of two collections, put them in a dict."
                )
            seen.add(leaf.layout)
            total += dispatch.squared_norm(leaf.layout, leaf.parts, leaf._given_cotangents)
        elif isinstance(leaf, Tables):
            raise TypeError(
                "global_norm was given Tables, which are no gradient. Use the results of "
                "jtbe.sparse_value_and_grad."
            )
        else:
            total += jnp.square(jnp.abs(leaf).astype(jnp.float32)).sum()
    return jnp.sqrt(total)


def require_same_tables(layout: Layout, other: Layout) -> None:
    if layout != other and (
        list(layout.stacks) != list(other.stacks) or layout.features != other.features
    ):
        raise ValueError(
            f"this gradient is for other tables or features: {other}, not {layout}. "
            "Use the tables that were looked up."
        )
