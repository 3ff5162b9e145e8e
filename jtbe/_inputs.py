"""The ragged input types, their host builders, and the way back to padded arrays."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtbe import _ragged
from jtbe._ragged import Capacity, Keep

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


def _batch_sizes(sizes: Iterable[Iterable[int]]) -> tuple[tuple[int, ...], ...]:
    try:
        return tuple(tuple(map(operator.index, ranks)) for ranks in sizes)
    except TypeError:
        raise TypeError(
            f"batch_sizes must be nested lists of static ints, [feature][rank], not {sizes!r}."
        ) from None


def _max_lengths(max_length: Any, features: Sequence[str]) -> list[Any]:
    if isinstance(max_length, Mapping):
        return _ragged.by_feature(max_length, features, "max_length")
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
          lists: a list, tuple or 1-D array of ids for each example.
          capacity: the length of `values`, for each shard. None fits exactly, an int is fixed,
            a sequence of ints picks the smallest that fits, and "pow2" the smallest power of
            two. Spare capacity holds id -1 and weight 0.
          weights: a weight for each id, nested as the ids are.
          max_length: cuts each bag to this many ids.
          keep: whether a cut bag keeps its "first" or "last" ids.
          shards: splits the examples evenly along a leading shard axis of this size.

        Raises:
          ValueError: if the ids exceed the capacity, or one does not fit in int32.
          TypeError: if an id is not an integer.

        Example:
          >>> jtbe.Jagged.from_lists([[1, 2, 3], [4]], max_length=2, keep="last").values.tolist()
          [2, 3, 4]
        """
        bags = _ragged.from_lists(lists, weights, "the batch")
        return cls(*_ragged.pack([bags], capacity, [max_length], keep, shards))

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
        bags = _ragged.from_lengths(values, lengths, weights, "the batch")
        if bags.lengths.ndim != 1:
            raise ValueError(
                f"lengths must have shape [B], not {bags.lengths.shape}. "
                "For several features, use Batch.from_lengths."
            )
        return cls(*_ragged.pack([bags], capacity, [max_length], keep, shards))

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
        bags = _ragged.from_padded(padded, weights, "the batch")
        return cls(*_ragged.pack([bags], capacity, [max_length], keep, shards))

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
        return _to_padded(*_unpooled(self, rows), max_length, keep)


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
      batch_sizes: static. Variable batch sizes, indexed `[feature][rank]`.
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
            object.__setattr__(self, "batch_sizes", _batch_sizes(self.batch_sizes))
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
    ) -> Self:
        """Packs each feature's lists of ids, in the dict's order.

        Options are as in `Jagged.from_lists`, with one capacity for all features. `weights` is
        a dict by feature and `max_length` may be one; a feature left out has weights of 1, or
        is not cut.

        Example:
          >>> lists = {"tags": [[1, 2]], "history": [[7, 8, 9]]}
          >>> jtbe.Batch.from_lists(lists, max_length={"history": 1}).values.tolist()
          [1, 2, 7]
        """
        names, bags = _read_features(_ragged.from_lists, lists, weights)
        limits = _max_lengths(max_length, names)
        return cls(*_ragged.pack(bags, capacity, limits, keep, shards), features=names)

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
    ) -> Self:
        """Packs flat ids, given bag lengths `[F, B]` or `[F * B]`.

        Options are as in `from_lists`, but `weights` is flat like `values`. `features` is needed
        for a dict of `max_length`, and to shard flat lengths.

        Example:
          >>> jtbe.Batch.from_lengths([3, 4, 7, 2], [[1, 1], [2, 0]]).offsets.tolist()
          [0, 1, 2, 4, 4]
        """
        bags = _ragged.from_lengths(values, lengths, weights, "the batch")
        shape = bags.lengths.shape
        if len(shape) not in (1, 2):
            raise ValueError(f"lengths must have shape [F, B] or [F * B], not {shape}.")
        if features is not None:
            features = _feature_names(features)
            labels = [f"feature {name!r}" for name in features]
            if len(set(features)) != len(features):
                raise ValueError(f"features has a name twice: {list(features)}.")
            examples = shape[-1] if len(shape) == 2 else shape[0] // max(len(features), 1)
            if shape not in ((len(features), examples), (len(features) * examples,)):
                raise ValueError(
                    f"lengths must have shape [F, B] or [F * B] with F = {len(features)} "
                    f"features, not {shape}."
                )
        elif isinstance(max_length, Mapping):
            raise ValueError("max_length is a dict by feature, so pass features= too.")
        elif len(shape) == 2:
            labels = [f"feature {f}" for f in range(shape[0])]
        elif shards is None:
            labels = [bags.what]
        else:
            raise ValueError("shards= needs the batch size. Pass features=, or lengths as [F, B].")
        limits = _max_lengths(max_length, features or labels)
        packed = _ragged.pack(_ragged.split(bags, labels), capacity, limits, keep, shards)
        return cls(*packed, features=features)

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
    ) -> Self:
        """Packs each feature's ids `[B]` or `[B, L]`, dropping every -1.

        Options are as in `from_lists`.

        Example:
          >>> batch = jtbe.Batch.from_padded({"user": [3, 4], "history": [[7, 2], [-1, -1]]})
          >>> batch.values.tolist(), batch.offsets.tolist()
          ([3, 4, 7, 2], [0, 1, 2, 4, 4])
        """
        names, bags = _read_features(_ragged.from_padded, padded, weights)
        limits = _max_lengths(max_length, names)
        return cls(*_ragged.pack(bags, capacity, limits, keep, shards), features=names)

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
        if self.batch_sizes is not None:
            raise ValueError("to_padded needs one batch size, but this Batch has batch_sizes.")
        values, offsets, rows = _unpooled(self, rows)
        bags = offsets.shape[-1] - 1
        examples = bags // max(len(self.features), 1)
        if examples * len(self.features) != bags:
            raise ValueError(f"{bags:,} bags do not divide among {len(self.features)} features.")
        limits = _max_lengths(max_length, self.features)
        out = {}
        for f, (name, limit) in enumerate(zip(self.features, limits, strict=True)):
            if limit is None:
                raise ValueError(f"feature {name!r} has no max_length. Give one for each feature.")
            own = offsets[..., f * examples : (f + 1) * examples + 1]
            out[name] = _to_padded(values, own, rows, limit, keep)
        return dict(sorted(out.items()))


def _read_features(
    read: Callable[[Any, Any, str], _ragged.Bags], ids: Mapping[str, Any], weights: Any
) -> tuple[tuple[str, ...], list[_ragged.Bags]]:
    if not isinstance(ids, Mapping):
        raise TypeError(
            f"a Batch is built from a dict by feature, not {type(ids).__name__}. "
            "For one feature, use Jagged."
        )
    names = _feature_names(ids)
    pairs = zip(names, _ragged.by_feature(weights, names, "weights"), strict=True)
    return names, [read(ids[name], own, f"feature {name!r}") for name, own in pairs]


def _unpooled(ids: Jagged | Batch, rows: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns int32 values and offsets with the rows looked up for them, shapes checked."""

    def int32(array: Any, noun: str) -> jax.Array:
        if not isinstance(array, jax.Array):
            array = _ragged.narrow(np.asarray(array), "to_padded", noun)
        elif not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"to_padded: {noun}s must be integers, not {array.dtype}.")
        return jnp.asarray(array, jnp.int32)

    values, offsets, rows = int32(ids.values, "id"), int32(ids.offsets, "offset"), jnp.asarray(rows)
    if (
        (values.ndim, offsets.ndim) not in ((1, 1), (2, 2))
        or values.shape[:-1] != offsets.shape[:-1]
        or offsets.shape[-1] == 0
    ):
        raise ValueError(
            "values and offsets must have shapes [capacity] and [B + 1], or [S, capacity] and "
            f"[S, b + 1], not {values.shape} and {offsets.shape}."
        )
    if rows.shape[:-1] != values.shape:
        raise ValueError(
            f"rows must have shape {values.shape} + (D,), not {rows.shape}. "
            "to_padded takes the output of a feature with pooling=None."
        )
    return values, offsets, rows


def _to_padded(
    values: jax.Array, offsets: jax.Array, rows: jax.Array, max_length: int, keep: Keep
) -> tuple[jax.Array, jax.Array]:
    _ragged.check_keep(keep)
    pad = functools.partial(_pad, max_length=_ragged.count(max_length, "max_length"), keep=keep)
    with jax.named_scope("jtbe.to_padded"):
        if values.ndim == 1:
            return pad(values, offsets, rows)
        # Mapped, not flattened, so that each shard's gather stays on its own device.
        padded, mask = jax.vmap(pad)(values, offsets, rows)
        return jax.lax.collapse(padded, 0, 2), jax.lax.collapse(mask, 0, 2)


@functools.partial(jax.jit, static_argnames=("max_length", "keep"))
def _pad(
    values: jax.Array, offsets: jax.Array, rows: jax.Array, max_length: int, keep: Keep
) -> tuple[jax.Array, jax.Array]:
    capacity, dim = rows.shape
    if capacity == 0:  # XLA cannot gather from an empty array
        shape = (len(offsets) - 1, max_length)
        return jnp.zeros((*shape, dim), rows.dtype), jnp.zeros(shape, bool)
    starts = jnp.clip(offsets[:-1], 0, capacity)
    ends = jnp.clip(offsets[1:], starts, capacity)
    if keep == "last":
        starts = jnp.maximum(starts, ends - max_length)
    steps = jnp.arange(max_length, dtype=jnp.int32)
    positions = starts[:, None] + steps
    mask = steps < (ends - starts)[:, None]
    mask &= jnp.take(values, positions, mode="clip") != _ragged.PADDING
    # A position out of range reads zeros and drops its cotangent, so no NaN crosses the mask.
    positions = jnp.where(mask, positions, capacity)
    return jnp.take(rows, positions, axis=0, mode="fill", fill_value=0), mask
