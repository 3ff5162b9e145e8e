"""The ragged input types, and their host builders."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np

from jtbe._src.inputs import frames, host_arrays, padding, ragged, variable_batch
from jtbe._src.inputs.ragged import Capacity, Keep
from jtbe._src.inputs.variable_batch import BatchSizes

_T = TypeVar("_T")
_LEAVES = ("values", "offsets", "weights")


def _pytree(cls: type[_T]) -> type[_T]:
    """Registers a dataclass whose fields after `_LEAVES` are static."""
    names = tuple(field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]

    def flatten(node: _T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in _LEAVES]
        return leaves, tuple(getattr(node, name) for name in names[len(_LEAVES) :])

    def unflatten(static: tuple[Any, ...], leaves: Iterable[Any]) -> _T:
        # Skips __init__, which would turn a list that tree.map put here into an array.
        node = object.__new__(cls)
        vars(node).update(zip(names, (*leaves, *static), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def _lists_to_arrays(node: "Jagged | Batch") -> None:
    for name in _LEAVES:
        if isinstance(leaf := getattr(node, name), list):
            # NumPy would make an empty list float64.
            array = np.asarray(leaf, np.float32 if name == "weights" else None)
            if array.size == 0 and name != "weights":
                array = array.astype(np.int32)
            object.__setattr__(node, name, array)


def _feature_names(features: Iterable[str]) -> tuple[str, ...]:
    if isinstance(features, str):
        raise TypeError(f"features must be a sequence of names. Did you mean [{features!r}]?")
    names = tuple(features)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be a string, not {name!r}.")
    return tuple(map(str, names))


def _max_lengths(max_length: Any, features: Sequence[str]) -> list[Any]:
    if isinstance(max_length, Mapping):
        return ragged.by_feature(max_length, features, "max_length")
    return [max_length] * len(features)


@_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Jagged:
    """Bags of ids for one feature: bag `i` is `values[offsets[i]:offsets[i + 1]]`.

    A pytree. Values past the last offset are inert, so a fixed capacity compiles once. The
    constructor checks nothing; the `from_*` builders check everything, on the host.

    Attributes:
      values: int ids, `[capacity]`, or `[S, capacity]` with a shard axis.
      offsets: `[B + 1]`, or `[S, b + 1]` and local to each shard.
      weights: optional float weights, one for each of `values`.

    Example:
      >>> bags = jtbe.Jagged.from_lists([[7, 2], [], [5]], capacity=4)
      >>> bags.values.tolist(), bags.offsets.tolist()
      ([7, 2, 5, -1], [0, 2, 2, 3])
    """

    values: Any
    offsets: Any
    weights: Any = None

    def __post_init__(self) -> None:
        _lists_to_arrays(self)

    @classmethod
    def from_lists(
        cls,
        lists: Iterable[Any],
        capacity: Capacity = None,
        *,
        weights: Iterable[Any] | None = None,
        max_length: int | None = None,
        keep: Keep = "first",
        shards: int | None = None,
    ) -> Self:
        """Packs a list of ids for each example into NumPy int32 arrays.

        Args:
          lists: a list, tuple or 1-D array of ids for each example, or a pandas, polars or Arrow
            column of lists or of single ids. A null or None is an empty bag, or within a bag,
            padding. A SciPy sparse matrix gives a bag for each row, with its entries as weights.
          capacity: the length of `values`, for each shard. None fits exactly, an int is fixed,
            a sequence of ints picks the smallest that fits, and "pow2" the smallest power of
            two. Spare capacity holds id -1 and weight 0.
          weights: a weight for each id, nested as the ids are.
          max_length: cuts each bag to this many ids.
          keep: whether a cut bag keeps its "first" or "last" ids.
          shards: splits the examples evenly along a leading shard axis of this size.

        Raises:
          ValueError: if the ids exceed the capacity, or one does not fit in int32.
          TypeError: if an id is not an integer, or `lists` is a table of columns.

        Example:
          >>> jtbe.Jagged.from_lists([[1, 2, 3], [4]], max_length=2, keep="last").values.tolist()
          [2, 3, 4]
        """
        bags = host_arrays.from_lists(lists, weights, "the batch")
        return cls(*ragged.pack([bags], capacity, [max_length], keep, shards))

    @classmethod
    def from_lengths(
        cls,
        values: Any,
        lengths: Any,
        capacity: Capacity = None,
        *,
        weights: Any = None,
        max_length: int | None = None,
        keep: Keep = "first",
        shards: int | None = None,
    ) -> Self:
        """Packs flat ids, given the length `[B]` of each bag. Options are as in `from_lists`.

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
        return cls(*ragged.pack([bags], capacity, [max_length], keep, shards))

    @classmethod
    def from_padded(
        cls,
        padded: Any,
        capacity: Capacity = None,
        *,
        weights: Any = None,
        max_length: int | None = None,
        keep: Keep = "first",
        shards: int | None = None,
    ) -> Self:
        """Packs ids `[B]` or `[B, L]`, dropping every -1. Options are as in `from_lists`.

        Example:
          >>> jtbe.Jagged.from_padded([[7, -1, 2], [-1, -1, 5]]).values.tolist()
          [7, 2, 5]
        """
        bags = host_arrays.from_padded(padded, weights, "the batch")
        return cls(*ragged.pack([bags], capacity, [max_length], keep, shards))

    def to_padded(
        self, rows: Any, max_length: int, *, keep: Keep = "first"
    ) -> tuple[jax.Array, jax.Array]:
        """Arranges an unpooled lookup's rows by example. Works under `jit` and `grad`.

        Args:
          rows: the lookup's output, of shape `values.shape + (D,)`.
          max_length: the static length that every bag is cut or padded to.
          keep: whether a cut bag keeps its "first" or "last" rows. Padding is at the end
            either way.

        Returns:
          Rows `[B, max_length, D]` and a bool mask `[B, max_length]`; with a shard axis, `B` is
          `S * b`. Past a bag's end and at an id of -1, the mask is false and the row is zero.

        Example:
          >>> bags = jtbe.Jagged.from_lists([[7, 2], [5]])
          >>> padded, mask = bags.to_padded(jnp.ones((3, 8)), max_length=2)
          >>> padded.shape, mask.tolist()
          ((2, 2, 8), [[True, True], [True, False]])
        """
        return padding.to_padded(*padding.checked(self, rows), max_length, keep)


@_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Bags of ids for several features, in FBGEMM's layout: by feature, then by example.

    A pytree. Values past the last offset are inert, so a fixed capacity compiles once. The
    constructor does not check the arrays; the `from_*` builders do, on the host.

    Attributes:
      values: int ids, `[capacity]`, or `[S, capacity]` with a shard axis.
      offsets: `[F * B + 1]`, or `[S, F * b + 1]` and local to each shard.
      weights: optional float weights, one for each of `values`.
      batch_sizes: static. Variable batch sizes, `[feature][rank]`, for one shard. Bags then go by
        feature, rank and example, and pooled output is flat: see `jtbe.split_batch`.
      features: static. The features' names in order; None means all, in declared order.

    Example:
      >>> batch = jtbe.Batch.from_lists({"user": [[3], [4]], "history": [[7, 2], []]})
      >>> batch.features, batch.values.tolist(), batch.offsets.tolist()
      (('user', 'history'), [3, 4, 7, 2], [0, 1, 2, 4, 4])
    """

    values: Any
    offsets: Any
    weights: Any = None
    batch_sizes: Sequence[Sequence[int]] | None = None
    features: Sequence[str] | None = None

    def __post_init__(self) -> None:
        _lists_to_arrays(self)
        if self.batch_sizes is not None:
            object.__setattr__(self, "batch_sizes", variable_batch.checked(self.batch_sizes))
        if self.features is not None:
            object.__setattr__(self, "features", _feature_names(self.features))

    @classmethod
    def from_lists(
        cls,
        lists: Mapping[str, Iterable[Any]],
        capacity: Capacity = None,
        *,
        weights: Mapping[str, Iterable[Any]] | None = None,
        max_length: int | Mapping[str, int] | None = None,
        keep: Keep = "first",
        shards: int | None = None,
        batch_sizes: BatchSizes = None,
        batch_capacity: Capacity = None,
    ) -> Self:
        """Packs each feature's lists of ids, in the order of a dict, data frame or Arrow table.

        Options are as in `Jagged.from_lists`, with one capacity for all features. `weights` is
        a dict by feature and `max_length` may be one; a feature left out has weights of 1, or
        is not cut.

        Args:
          batch_sizes: lets features differ in their number of examples. `"auto"` counts them, as
            one rank. A matrix `[feature][rank]` says how they divide among ranks, in each shard.
          batch_capacity: rounds each of those sizes up with empty bags, so that fewer matrices are
            compiled. It takes the values that `capacity` does.

        Example:
          >>> lists = {"tags": [[1, 2]], "history": [[7, 8, 9]]}
          >>> jtbe.Batch.from_lists(lists, max_length={"history": 1}).values.tolist()
          [1, 2, 7]
        """
        names, bags = _read_features(host_arrays.from_lists, lists, weights)
        limits = _max_lengths(max_length, names)
        bags, sizes = variable_batch.arrange(bags, batch_sizes, batch_capacity, shards)
        return cls(*ragged.pack(bags, capacity, limits, keep, shards), sizes, names)

    @classmethod
    def from_lengths(
        cls,
        values: Any,
        lengths: Any,
        capacity: Capacity = None,
        *,
        features: Sequence[str] | None = None,
        weights: Any = None,
        max_length: int | Mapping[str, int] | None = None,
        keep: Keep = "first",
        shards: int | None = None,
        batch_sizes: BatchSizes = None,
        batch_capacity: Capacity = None,
    ) -> Self:
        """Packs flat ids, given bag lengths `[F, B]` or `[F * B]`.

        Options are as in `from_lists`, but `weights` is flat like `values`. `features` is needed
        for a dict of `max_length`, and to shard flat lengths. With a matrix of `batch_sizes`, flat
        lengths go by feature, then shard, rank and example.

        Example:
          >>> jtbe.Batch.from_lengths([3, 4, 7, 2], [[1, 1], [2, 0]]).offsets.tolist()
          [0, 1, 2, 4, 4]
        """
        bags = host_arrays.from_lengths(values, lengths, weights, "the batch")
        if features is not None:
            features = _feature_names(features)
            if len(set(features)) != len(features):
                raise ValueError(f"features has a name twice: {list(features)}.")
        elif isinstance(max_length, Mapping):
            raise ValueError("max_length is a dict by feature, so pass features= too.")
        split = variable_batch.by_feature(bags, features, batch_sizes, shards)
        limits = _max_lengths(max_length, features or [one.what for one in split])
        split, sizes = variable_batch.arrange(split, batch_sizes, batch_capacity, shards)
        return cls(*ragged.pack(split, capacity, limits, keep, shards), sizes, features)

    @classmethod
    def from_padded(
        cls,
        padded: Mapping[str, Any],
        capacity: Capacity = None,
        *,
        weights: Mapping[str, Any] | None = None,
        max_length: int | Mapping[str, int] | None = None,
        keep: Keep = "first",
        shards: int | None = None,
        batch_sizes: BatchSizes = None,
        batch_capacity: Capacity = None,
    ) -> Self:
        """Packs each feature's ids `[B]` or `[B, L]`, dropping every -1.

        Options are as in `from_lists`.

        Example:
          >>> batch = jtbe.Batch.from_padded({"user": [3, 4], "history": [[7, 2], [-1, -1]]})
          >>> batch.values.tolist(), batch.offsets.tolist()
          ([3, 4, 7, 2], [0, 1, 2, 4, 4])
        """
        names, bags = _read_features(host_arrays.from_padded, padded, weights)
        limits = _max_lengths(max_length, names)
        bags, sizes = variable_batch.arrange(bags, batch_sizes, batch_capacity, shards)
        return cls(*ragged.pack(bags, capacity, limits, keep, shards), sizes, names)

    def to_padded(
        self, rows: Any, max_length: int | Mapping[str, int], *, keep: Keep = "first"
    ) -> dict[str, tuple[jax.Array, jax.Array]]:
        """Returns `{feature: (padded, mask)}` with sorted keys; see `Jagged.to_padded`.

        Needs `features`. `max_length` is one int, or a dict with an int for every feature.

        Example:
          >>> batch = jtbe.Batch.from_lists({"query": [[3], [4]], "history": [[7, 2], []]})
          >>> padded, mask = batch.to_padded(jnp.ones((4, 8)), max_length=2)["history"]
          >>> padded.shape, mask.tolist()
          ((2, 2, 8), [[True, True], [False, False]])
        """
        if self.features is None:
            raise ValueError("to_padded needs the features' names. Build the Batch with features=.")
        values, offsets, rows = padding.checked(self, rows)
        edges = variable_batch.edges(len(self.features), offsets.shape[-1] - 1, self.batch_sizes)
        limits = _max_lengths(max_length, self.features)
        out = {}
        for f, (name, limit) in enumerate(zip(self.features, limits, strict=True)):
            if limit is None:
                raise ValueError(f"feature {name!r} has no max_length. Give one for each feature.")
            own = offsets[..., edges[f] : edges[f + 1] + 1]
            out[name] = padding.to_padded(values, own, rows, limit, keep)
        return dict(sorted(out.items()))


def _read_features(
    read: Callable[[Any, Any, str], ragged.Bags], ids: Mapping[str, Any], weights: Any
) -> tuple[tuple[str, ...], list[ragged.Bags]]:
    ids, weights = (frames.columns_of(frames.loaded(given)) for given in (ids, weights))
    if not isinstance(ids, Mapping):
        raise TypeError(
            f"a Batch is built from a frame or a dict by feature, not {type(ids).__name__}. "
            "For one feature, use Jagged."
        )
    names = _feature_names(ids)
    pairs = zip(names, ragged.by_feature(weights, names, "weights"), strict=True)
    return names, [read(ids[name], own, f"feature {name!r}") for name, own in pairs]
