"""The ragged input of one feature, and its builders on the host."""

import dataclasses
from typing import Any, Self

import jax
import numpy.typing as npt

from jtbe._src.inputs import host_arrays, leaves, padding, ragged
from jtbe._src.inputs.frames import HostData
from jtbe._src.inputs.ragged import Capacity, Keep, Packed


@leaves.register_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Jagged:
    """Bags of ids for one feature: bag `i` is `values[offsets[i]:offsets[i + 1]]`.

    It is a pytree. Values past the last offset are ignored, so batches of one capacity share one
    compilation. The constructor checks nothing; the `from_*` builders check everything, on the
    host. Below, `B` is the batch size, `S` the number of shards, and `b` is `B / S`.

    Attributes:
      values: integer ids or `RawIds`, `[capacity]`, or `[S, capacity]` with a shard axis.
      offsets: where each bag starts, and where the last ends: `[B + 1]`, or `[S, b + 1]` and local
        to each shard.
      weights: optional float weights, of the shape of `values`.

    Example:
      >>> bags = jtbe.Jagged.from_lists([[7, 2], [], [5]], capacity=4)
      >>> bags.values.tolist(), bags.offsets.tolist()
      ([7, 2, 5, -1], [0, 2, 2, 3])
    """

    # These are arrays, but a tree.map may put anything in their place, such as shardings.
    values: Any
    offsets: Any
    weights: Any = None

    def __post_init__(self) -> None:
        leaves.convert_lists(self)

    @classmethod
    def from_lists(
        cls,
        lists: HostData,
        capacity: Capacity = None,
        *,
        weights: HostData | None = None,
        max_length: int | None = None,
        keep: Keep = "first",
        shards: int | None = None,
    ) -> Self:
        """Packs one list of ids per example.

        Args:
          lists: a list, tuple or 1-D array of ids for each example, or a pandas, polars or Arrow
            column of lists or of single ids. A null or None is an empty bag, or within a bag,
            padding. A SciPy sparse matrix gives one bag per row, with its entries as weights.
            Bags that are `RawIds` give `RawIds` as the `values`, in every builder.
          capacity: the length of `values`, for each shard. None fits exactly, an int is fixed,
            a sequence of ints picks the smallest that fits, and `"pow2"` the smallest power of
            two. Spare capacity holds id -1 and weight 0.
          weights: one weight per id, nested as the ids are.
          max_length: cuts each bag to this many ids.
          keep: whether a cut bag keeps its `"first"` or `"last"` ids.
          shards: splits the examples evenly along a leading shard axis of this size.

        Returns:
          A `Jagged` of NumPy arrays: int32 `values` `[capacity]`, int32 `offsets` `[B + 1]`, and
          float32 `weights` `[capacity]` or None. With `shards`, they are `[S, capacity]` and
          `[S, b + 1]`.

        Raises:
          ValueError: if the ids exceed the capacity, one does not fit in int32, the weights do not
            match the ids, or the examples do not divide among the shards.
          TypeError: if an id is not an integer, or `lists` is a table of columns.

        Example:
          >>> jtbe.Jagged.from_lists([[1, 2, 3], [4]], max_length=2, keep="last").values.tolist()
          [2, 3, 4]
        """
        bags = host_arrays.from_lists(lists, weights, "the batch")
        packed = ragged.pack([bags], capacity, shards=shards, max_lengths=[max_length], keep=keep)
        return cls._from_packed(packed)

    @classmethod
    def from_lengths(
        cls,
        values: HostData,
        lengths: HostData,
        capacity: Capacity = None,
        *,
        weights: HostData | None = None,
        max_length: int | None = None,
        keep: Keep = "first",
        shards: int | None = None,
    ) -> Self:
        """Packs flat ids, given the length of each bag.

        Args:
          values: the ids of all the bags in order, `[sum(lengths)]`.
          lengths: the number of ids in each bag, `[B]`.
          weights: one weight per id, of the shape of `values`.
          capacity, max_length, keep, shards: as in `from_lists`.

        Returns:
          A `Jagged` of `B` bags, with the shapes that `from_lists` gives.

        Raises:
          ValueError: if a length is negative, the lengths do not add up to `len(values)`, or the
            ids exceed the capacity.
          TypeError: if an id or a length is not an integer.

        Example:
          >>> jtbe.Jagged.from_lengths([7, 2, 5], [2, 0, 1]).offsets.tolist()
          [0, 2, 2, 3]
        """
        bags = host_arrays.from_lengths(values, lengths, weights, "the batch")
        if bags.lengths.ndim != 1:
            raise ValueError(
                f"lengths must have shape [B], not {bags.lengths.shape}. "
                "For several features, use Batch.from_lengths."
            )
        packed = ragged.pack([bags], capacity, shards=shards, max_lengths=[max_length], keep=keep)
        return cls._from_packed(packed)

    @classmethod
    def from_padded(
        cls,
        padded: HostData,
        capacity: Capacity = None,
        *,
        weights: HostData | None = None,
        max_length: int | None = None,
        keep: Keep = "first",
        shards: int | None = None,
    ) -> Self:
        """Packs a padded array of ids, dropping every -1.

        Args:
          padded: ids `[B, L]`, or `[B]` for at most one id per bag.
          weights: one weight per entry, of the shape of `padded`. Those of padding are dropped.
          capacity, max_length, keep, shards: as in `from_lists`.

        Returns:
          A `Jagged` of `B` bags, with the shapes that `from_lists` gives.

        Raises:
          ValueError: if `padded` or `weights` has another shape, or the ids exceed the capacity.
          TypeError: if an id is not an integer.

        Example:
          >>> jtbe.Jagged.from_padded([[7, -1, 2], [-1, -1, 5]]).values.tolist()
          [7, 2, 5]
        """
        bags = host_arrays.from_padded(padded, weights, "the batch")
        packed = ragged.pack([bags], capacity, shards=shards, max_lengths=[max_length], keep=keep)
        return cls._from_packed(packed)

    @classmethod
    def _from_packed(cls, packed: Packed) -> Self:
        return cls(packed.values, packed.offsets, packed.weights)

    def to_padded(
        self, rows: npt.ArrayLike, max_length: int, *, keep: Keep = "first"
    ) -> tuple[jax.Array, jax.Array]:
        """Arranges an unpooled lookup's rows by example. It works under `jit` and `grad`.

        Args:
          rows: the lookup's output, of shape `values.shape + (D,)`.
          max_length: the static length that every bag is cut or padded to.
          keep: whether a cut bag keeps its `"first"` or `"last"` rows. Padding is at the end
            either way.

        Returns:
          Rows `[B, max_length, D]` and a bool mask `[B, max_length]`; with a shard axis, `B` is
          `S * b`. Past a bag's end and at an id of -1, the mask is false and the row is zero.

        Raises:
          ValueError: if `rows` does not have one row per entry of `values`.

        Example:
          >>> bags = jtbe.Jagged.from_lists([[7, 2], [5]])
          >>> padded, mask = bags.to_padded(jnp.ones((3, 8)), max_length=2)
          >>> padded.shape, mask.tolist()
          ((2, 2, 8), [[True, True], [True, False]])
        """
        values, offsets, rows = padding.check_arrays(self.values, self.offsets, rows)
        return padding.to_padded(values, offsets, rows, max_length, keep)
