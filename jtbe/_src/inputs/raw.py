"""`RawIds`, 64-bit ids that pass through `jit` as two words."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.checks import INT32_MAX
from jtbe._src.base.types import Array
from jtbe._src.layout import index


@dataclasses.dataclass(frozen=True, eq=False)
class RawIds:
    """64-bit ids as two arrays of 32-bit words, which pass through `jit` with x64 off.

    `jtbe.raw_ids` makes them. They are a pytree, and stand wherever ids do: in a dict of inputs, as
    the `values` of a `Jagged` or a `Batch`, and in those classes' builders. Like an array, they
    have a `shape`, and can be indexed. The id 2**64 - 1, which is -1, is padding. A fixed table
    takes them as the numbers of its rows.

    Attributes:
      hi: the high words, uint32. int32 is taken for its bits.
      lo: the low words, of the same shape.

    Example:
      >>> ids = jtbe.raw_ids([7, 2**32 + 5])
      >>> ids.hi.tolist(), ids.lo.tolist(), ids[1:].shape
      ([0, 1], [7, 5], (1,))
    """

    # These are arrays, but a tree.map may put anything in their place, such as shardings.
    hi: Any
    lo: Any

    # As an array has them. A docstring would put these three in the API reference.
    @property
    def shape(self) -> tuple[int, ...]:
        return self.lo.shape

    @property
    def ndim(self) -> int:
        return self.lo.ndim

    @property
    def size(self) -> int:
        return self.lo.size

    def __len__(self) -> int:
        return len(self.lo)

    def __getitem__(self, key: Any) -> "RawIds":
        return RawIds(self.hi[key], self.lo[key])

    def __iter__(self) -> Iterator["RawIds"]:
        return map(RawIds, self.hi, self.lo)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        # A conversion would let jnp.asarray narrow them to 32 bits.
        raise TypeError("RawIds are no array. Use their .to_numpy(), or jax.tree.map over them.")

    def reshape(self, *shape: Any) -> "RawIds":
        """Returns the same ids in another shape.

        Args:
          *shape: as for an array.

        Returns:
          `RawIds` of that shape.

        Example:
          >>> jtbe.raw_ids([1, 2, 3, 4]).reshape(2, 2).shape
          (2, 2)
        """
        return RawIds(self.hi.reshape(*shape), self.lo.reshape(*shape))

    def to_numpy(self) -> np.ndarray:
        """Joins the words, on the host.

        Returns:
          A uint64 array of the ids' shape, in which padding is 2**64 - 1.

        Example:
          >>> jtbe.raw_ids([7, 2**32 + 5]).to_numpy().tolist()
          [7, 4294967301]
        """
        words = checked(self, "to_numpy")
        return index.join(np.asarray(words.hi), np.asarray(words.lo))


jax.tree_util.register_pytree_with_keys(
    RawIds,
    lambda ids: (
        [(jax.tree_util.GetAttrKey("hi"), ids.hi), (jax.tree_util.GetAttrKey("lo"), ids.lo)],
        None,
    ),
    lambda _, words: RawIds(*words),
)

_Ids = TypeVar("_Ids")


def _as_words(words: object, what: str) -> Array:
    dtype = getattr(words, "dtype", None)
    if dtype not in (np.uint32, np.int32):
        found = type(words).__name__ if dtype is None else dtype
        raise TypeError(
            f"{what}: the words of RawIds must be uint32 arrays, not {found}. Use jtbe.raw_ids, or "
            "if they are 32-bit numbers, .astype(jnp.uint32)."
        )
    array = words if isinstance(words, jax.Array) else np.asarray(words)
    return array if dtype == np.uint32 else array.astype(np.uint32)


def checked(ids: RawIds, what: str) -> RawIds:
    """Returns a user's `RawIds` with uint32 words of one shape. Errors name them as `what`."""
    high, low = _as_words(ids.hi, what), _as_words(ids.lo, what)
    if high.shape != low.shape:
        raise ValueError(
            f"{what}: RawIds have hi of shape {high.shape} but lo of shape {low.shape}. Give them "
            "one shape."
        )
    return RawIds(high, low)


def required(ids: object, what: str) -> RawIds:
    """Returns the checked ids of a dynamic table, which must be `RawIds`."""
    if not isinstance(ids, RawIds):
        found = getattr(ids, "dtype", type(ids).__name__)
        raise TypeError(
            f"{what} takes RawIds, not {found}, since jit narrows plain integers to 32 bits. Make "
            "them on the host with jtbe.raw_ids, or use Batch.from_raw."
        )
    return checked(ids, what)


def from_integers(integers: np.ndarray) -> RawIds:
    """Returns the `RawIds` of 64-bit integers on the host."""
    return RawIds(*index.split(integers))


def signed(ids: RawIds | Array) -> np.ndarray:
    """Returns any ids on the host, with raw ones as int64. Padding is -1 in both."""
    return ids.to_numpy().view(np.int64) if isinstance(ids, RawIds) else np.asarray(ids)


def is_padding(ids: RawIds) -> Array:
    return (ids.hi & ids.lo) == index.NO_WORD


def narrowed(ids: RawIds) -> jax.Array:
    """Returns int32 ids for a fixed table. One that no int32 holds stays outside every table."""
    fits = (ids.hi == 0) & (ids.lo <= INT32_MAX)
    return jnp.where(is_padding(ids), -1, jnp.where(fits, ids.lo.astype(np.int32), INT32_MAX))


def padded_where(condition: Array | bool, ids: _Ids) -> _Ids:
    """Returns int32 or raw ids, with padding where the condition holds."""
    return jax.tree.map(lambda words: jnp.where(condition, ~jnp.zeros_like(words), words), ids)
