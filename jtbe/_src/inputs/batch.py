"""The ragged input of several features, and its builders on the host."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy.typing as npt

from jtbe._src.inputs import (
    frames,
    host_arrays,
    leaves,
    padding,
    ragged,
    raw_columns,
    variable_batch,
)
from jtbe._src.inputs.frames import ByFeature, HostData
from jtbe._src.inputs.ragged import Bags, Capacity, Keep
from jtbe._src.inputs.variable_batch import BatchSizes
from jtbe._src.layout.structure import layout_of


@leaves.register_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Bags of ids for several features, in FBGEMM's layout: by feature, then by example.

    It is a pytree. Values past the last offset are ignored, so batches of one capacity share one
    compilation. The constructor does not check the arrays; the `from_*` builders do, on the host.
    Below, `F` is the number of features, `B` the batch size, `S` the number of shards, and `b` is
    `B / S`.

    Attributes:
      values: integer ids or `RawIds`, `[capacity]`, or `[S, capacity]` with a shard axis.
      offsets: where each bag starts, and where the last ends: `[F * B + 1]`, or `[S, F * b + 1]`
        and local to each shard.
      weights: optional float weights, of the shape of `values`.
      batch_sizes: static variable batch sizes, `[feature][rank]`, for one shard. Bags then go by
        feature, rank and example, and pooled output is flat: see `jtbe.split_batch`.
      features: the features' static names, in order. None means all of them, in declared order.

    Example:
      >>> batch = jtbe.Batch.from_lists({"user": [[3], [4]], "history": [[7, 2], []]})
      >>> batch.features, batch.values.tolist(), batch.offsets.tolist()
      (('user', 'history'), [3, 4, 7, 2], [0, 1, 2, 4, 4])
    """

    # These three are arrays, but a tree.map may put anything in their place, such as shardings.
    values: Any
    offsets: Any
    weights: Any = None
    batch_sizes: Sequence[Sequence[int]] | None = None
    features: Sequence[str] | None = None

    def __post_init__(self) -> None:
        leaves.convert_lists(self)
        # The static fields become tuples, which jit can hash.
        if self.batch_sizes is not None:
            object.__setattr__(self, "batch_sizes", variable_batch.to_matrix(self.batch_sizes))
        if self.features is not None:
            object.__setattr__(self, "features", _feature_names(self.features))

    @classmethod
    def from_lists(
        cls,
        lists: ByFeature,
        capacity: Capacity = None,
        *,
        weights: ByFeature | None = None,
        max_length: int | Mapping[str, int] | None = None,
        keep: Keep = "first",
        shards: int | None = None,
        batch_sizes: BatchSizes = None,
        batch_capacity: Capacity = None,
    ) -> Self:
        """Packs each feature's lists of ids.

        Args:
          lists: a dict, data frame or Arrow table with each feature's ids, in any form that
            `Jagged.from_lists` takes. The features keep its order.
          capacity: as in `Jagged.from_lists`, with one capacity for all the features.
          weights: a dict or frame by feature. A feature that is left out has weights of 1.
          max_length: cuts each bag to this many ids. It may be a dict by feature, and a feature
            that is left out is not cut.
          keep: whether a cut bag keeps its `"first"` or `"last"` ids.
          shards: splits the examples evenly along a leading shard axis of this size.
          batch_sizes: lets features differ in their number of examples. `"auto"` counts them, as
            one rank. A matrix `[feature][rank]` says how they divide among ranks, in each shard.
          batch_capacity: rounds each of those sizes up with empty bags, so that fewer matrices are
            compiled. It takes the values that `capacity` does.

        Returns:
          A `Batch` of NumPy arrays: int32 `values` `[capacity]`, int32 `offsets` `[F * B + 1]`, and
          float32 `weights` `[capacity]` or None. With `shards`, they are `[S, capacity]` and
          `[S, F * b + 1]`. With `batch_sizes`, their sum takes the place of `F * B` or `F * b`.

        Raises:
          ValueError: if the ids exceed the capacity, an option names an unknown feature, or the
            features' numbers of examples differ from each other or from `batch_sizes`.
          TypeError: if `lists` is not by feature, or an id is not an integer.

        Example:
          >>> lists = {"tags": [[1, 2]], "history": [[7, 8, 9]]}
          >>> jtbe.Batch.from_lists(lists, max_length={"history": 1}).values.tolist()
          [1, 2, 7]
        """
        names, bags = _read_features(host_arrays.from_lists, lists, weights)
        max_lengths = _max_lengths(max_length, names)
        bags, sizes = variable_batch.apply_batch_sizes(bags, batch_sizes, batch_capacity, shards)
        packed = ragged.pack(bags, capacity, shards=shards, max_lengths=max_lengths, keep=keep)
        return cls(packed.values, packed.offsets, packed.weights, sizes, names)

    @classmethod
    def from_lengths(
        cls,
        values: HostData,
        lengths: HostData,
        capacity: Capacity = None,
        *,
        features: Sequence[str] | None = None,
        weights: HostData | None = None,
        max_length: int | Mapping[str, int] | None = None,
        keep: Keep = "first",
        shards: int | None = None,
        batch_sizes: BatchSizes = None,
        batch_capacity: Capacity = None,
    ) -> Self:
        """Packs flat ids, given the length of each bag.

        Args:
          values: the ids of all the bags, by feature and then by example, `[sum(lengths)]`.
          lengths: the number of ids in each bag, `[F, B]` or `[F * B]`. With a matrix of
            `batch_sizes`, flat lengths go by feature, then shard, rank and example.
          features: the features' names, in order. They are needed for a dict of `max_length`, and
            to shard flat lengths.
          weights: one weight per id, of the shape of `values`.
          capacity, max_length, keep, shards, batch_sizes, batch_capacity: as in `from_lists`.

        Returns:
          A `Batch` with the shapes that `from_lists` gives.

        Raises:
          ValueError: if the lengths do not add up to `len(values)` or do not fit the features, or
            the ids exceed the capacity.
          TypeError: if an id or a length is not an integer.

        Example:
          >>> jtbe.Batch.from_lengths([3, 4, 7, 2], [[1, 1], [2, 0]]).offsets.tolist()
          [0, 1, 2, 4, 4]
        """
        all_bags = host_arrays.from_lengths(values, lengths, weights, "the batch")
        if features is not None:
            features = _feature_names(features)
            if len(set(features)) != len(features):
                raise ValueError(f"features has a name twice: {list(features)}.")
        elif isinstance(max_length, Mapping):
            raise ValueError("max_length is a dict by feature, so pass features= too.")
        bags = variable_batch.split_features(all_bags, features, batch_sizes, shards)
        max_lengths = _max_lengths(max_length, features or [feature.what for feature in bags])
        bags, sizes = variable_batch.apply_batch_sizes(bags, batch_sizes, batch_capacity, shards)
        packed = ragged.pack(bags, capacity, shards=shards, max_lengths=max_lengths, keep=keep)
        return cls(packed.values, packed.offsets, packed.weights, sizes, features)

    @classmethod
    def from_padded(
        cls,
        padded: ByFeature,
        capacity: Capacity = None,
        *,
        weights: ByFeature | None = None,
        max_length: int | Mapping[str, int] | None = None,
        keep: Keep = "first",
        shards: int | None = None,
        batch_sizes: BatchSizes = None,
        batch_capacity: Capacity = None,
    ) -> Self:
        """Packs each feature's padded array of ids, dropping every -1.

        Args:
          padded: a dict, data frame or Arrow table with each feature's ids, `[B, L]` or `[B]`.
          weights: a dict or frame by feature, with the shapes of the ids. A feature that is left
            out has weights of 1.
          capacity, max_length, keep, shards, batch_sizes, batch_capacity: as in `from_lists`.

        Returns:
          A `Batch` with the shapes that `from_lists` gives.

        Raises:
          ValueError: if a feature's ids or weights have another shape, or the ids exceed the
            capacity.
          TypeError: if `padded` is not by feature, or an id is not an integer.

        Example:
          >>> batch = jtbe.Batch.from_padded({"user": [3, 4], "history": [[7, 2], [-1, -1]]})
          >>> batch.values.tolist(), batch.offsets.tolist()
          ([3, 4, 7, 2], [0, 1, 2, 4, 4])
        """
        names, bags = _read_features(host_arrays.from_padded, padded, weights)
        max_lengths = _max_lengths(max_length, names)
        bags, sizes = variable_batch.apply_batch_sizes(bags, batch_sizes, batch_capacity, shards)
        packed = ragged.pack(bags, capacity, shards=shards, max_lengths=max_lengths, keep=keep)
        return cls(packed.values, packed.offsets, packed.weights, sizes, names)

    @classmethod
    def from_raw(
        cls,
        tables: object,
        columns: ByFeature,
        capacity: Capacity = None,
        *,
        features: Sequence[str] | None = None,
        weights: ByFeature | None = None,
        max_length: int | Mapping[str, int] | None = None,
        keep: Keep = "first",
        shards: int | None = None,
        batch_sizes: BatchSizes = None,
        batch_capacity: Capacity = None,
    ) -> Self:
        """Cuts, hashes and packs raw ids, such as strings and 64-bit integers.

        A fixed table's feature gets `jtbe.hash_ids` to that table's rows, and a dynamic table's
        gets `jtbe.raw_ids`. It calls nothing in JAX, so it works in a loader's forked processes.

        Args:
          tables: `Tables` or an embedding module. Only their features and sizes are read, so the
            result of `jax.eval_shape` serves too.
          columns: a pandas, polars or Arrow frame, or a dict, with a column for each feature. A
            column has an id or a list of ids for each example. A null, None or -1 is an empty bag,
            or within a list, padding. An array `[examples, length]` loses its padding, as in
            `from_padded`. Other columns, such as labels, are passed over.
          features: those to read, in order. The default is all of the tables', in their declared
            order. If every column is a feature, it is just those.
          capacity, weights, max_length, keep, shards, batch_sizes, batch_capacity: as in
            `from_lists`.

        Returns:
          A `Batch` with the shapes that `from_lists` gives. If any of its tables is dynamic, its
          `values` are `RawIds`.

        Raises:
          ValueError: if a feature has no column, and for what `from_lists` or `jtbe.hash_ids`
            refuses.
          TypeError: if `columns` is not by feature, or an id is no integer, string or bytes.

        Example:
          >>> specs = {"user": jtbe.TableSpec(1000, 8), "tags": jtbe.TableSpec(50, 8)}
          >>> tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.1))
          >>> columns = {"user": ["u1", "u2"], "tags": [["new", "red"], []], "label": [1, 0]}
          >>> jtbe.lookup(tables, jtbe.Batch.from_raw(tables, columns)).shape
          (2, 16)
        """
        layout, by_name = layout_of(tables), _columns(columns)
        chosen = None if features is None else _feature_names(features)
        names = raw_columns.chosen_features(layout, by_name, chosen)
        all_weights = ragged.by_feature(frames.columns_of(frames.load(weights)), names, "weights")
        max_lengths = ragged.checked_cuts(_max_lengths(max_length, names), keep)
        bags = [
            raw_columns.read(layout, name, by_name[name], its_weights, limit, keep)
            for name, its_weights, limit in zip(names, all_weights, max_lengths, strict=True)
        ]
        bags, sizes = variable_batch.apply_batch_sizes(bags, batch_sizes, batch_capacity, shards)
        packed = ragged.pack(bags, capacity, shards=shards)
        return cls(packed.values, packed.offsets, packed.weights, sizes, names)

    def to_padded(
        self, rows: npt.ArrayLike, max_length: int | Mapping[str, int], *, keep: Keep = "first"
    ) -> dict[str, tuple[jax.Array, jax.Array]]:
        """Arranges an unpooled lookup's rows by feature and example, as `Jagged.to_padded` does.

        Args:
          rows: the lookup's output, of shape `values.shape + (D,)`.
          max_length: the static length that every bag is cut or padded to, or a dict with one for
            every feature.
          keep: whether a cut bag keeps its `"first"` or `"last"` rows.

        Returns:
          A dict by feature, with sorted keys, of rows `[B, max_length, D]` and their bool mask
          `[B, max_length]`.

        Raises:
          ValueError: if the Batch has no `features`, a feature has no `max_length`, or `rows` does
            not have one row per entry of `values`.

        Example:
          >>> batch = jtbe.Batch.from_lists({"query": [[3], [4]], "history": [[7, 2], []]})
          >>> padded, mask = batch.to_padded(jnp.ones((4, 8)), max_length=2)["history"]
          >>> padded.shape, mask.tolist()
          ((2, 2, 8), [[True, True], [False, False]])
        """
        if self.features is None:
            raise ValueError("to_padded needs the features' names. Build the Batch with features=.")
        values, offsets, rows = padding.check_arrays(self.values, self.offsets, rows)
        edges = variable_batch.edges(len(self.features), offsets.shape[-1] - 1, self.batch_sizes)
        max_lengths = _max_lengths(max_length, self.features)
        padded = {}
        for f, (name, length) in enumerate(zip(self.features, max_lengths, strict=True)):
            if length is None:
                raise ValueError(f"feature {name!r} has no max_length. Give one for each feature.")
            feature_offsets = offsets[..., edges[f] : edges[f + 1] + 1]
            padded[name] = padding.to_padded(values, feature_offsets, rows, length, keep)
        return dict(sorted(padded.items()))


def _feature_names(features: Iterable[str]) -> tuple[str, ...]:
    """Checks the names of features, and returns them as plain strings."""
    if isinstance(features, str):
        raise TypeError(f"features must be a sequence of names. Did you mean [{features!r}]?")
    names = tuple(features)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be a string, not {name!r}.")
    return tuple(str(name) for name in names)


def _max_lengths(
    max_length: int | Mapping[str, int] | None, features: Sequence[str]
) -> list[int | None]:
    """Returns each feature's `max_length`, or None for a feature that has none."""
    if isinstance(max_length, Mapping):
        return ragged.by_feature(max_length, features, "max_length")
    return [max_length] * len(features)


def _columns(ids: ByFeature) -> Mapping[Any, object]:
    """Returns a frame or a dict as a dict of its columns."""
    columns = frames.columns_of(frames.load(ids))
    if not isinstance(columns, Mapping):
        raise TypeError(
            "a Batch is built from a frame or a dict by feature, not "
            f"{type(columns).__name__}. For one feature, use Jagged."
        )
    return columns


def _read_features(
    read: Callable[[object, object, str], Bags], ids: ByFeature, weights: ByFeature | None
) -> tuple[tuple[str, ...], list[Bags]]:
    """Returns the features' names, and the bags that `read` makes of each one's ids and weights."""
    id_columns = _columns(ids)
    weight_columns = frames.columns_of(frames.load(weights))
    names = _feature_names(id_columns)
    all_weights = ragged.by_feature(weight_columns, names, "weights")
    bags = [
        read(id_columns[name], feature_weights, f"feature {name!r}")
        for name, feature_weights in zip(names, all_weights, strict=True)
    ]
    return names, bags
