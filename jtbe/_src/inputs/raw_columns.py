"""Reads the columns of `Batch.from_raw`: it cuts their bags, and then hashes what is left."""

import contextlib
import difflib
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jtbe._src.base import checks
from jtbe._src.inputs import frames, hashing, host_arrays, ragged, raw
from jtbe._src.inputs.hashing import IdMap, MappedBags
from jtbe._src.inputs.ragged import PADDING, Bags, Keep
from jtbe._src.inputs.raw import RawIds
from jtbe._src.layout.structure import Layout


def chosen_features(
    layout: Layout, columns: Collection[Any], features: Sequence[str] | None
) -> tuple[str, ...]:
    """Returns the features to read, in order. `Batch.from_raw` says which those are."""
    if features is None:
        # With no other column to have been misnamed, a feature that is missing was left out.
        is_subset = len(columns) > 0 and all(name in layout.features for name in columns)
        features = [name for name in layout.features if name in columns or not is_subset]
    for name in features:
        checks.known("feature", name, layout.features)
        if name not in columns:
            others = [str(column) for column in columns if column not in layout.features]
            near = [column for column in others if column.strip().lower() == name.lower()]
            near += difflib.get_close_matches(name, others, n=1)
            fix = f"Rename column {near[0]!r}" if near else "Add it"
            raise ValueError(
                f"feature {name!r} has no column. {fix}, or name those to read in features=."
            )
    return tuple(features)


def _flattened(examples: Sequence[Any]) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the flat items of one Python object per example, and the lengths of any lists."""
    kinds = set(map(type, examples))
    if not any(map(hashing.is_container, kinds)):
        return np.fromiter(examples, object, len(examples)), None
    bags = list(examples)
    if not all(map(hashing.is_container, kinds)):
        for i, bag in enumerate(bags):
            if hashing.is_container(type(bag)):
                continue
            if not hashing.is_missing(bag):
                raise TypeError(f"example {i} must be a list as the others are, not {bag!r}.")
            bags[i] = ()
    lengths = np.fromiter(map(len, bags), np.int64, len(bags))
    # Arrays of different dtypes would be promoted, which could round an id.
    if kinds == {np.ndarray} and len({(bag.dtype, bag.ndim) for bag in bags}) == 1:
        return np.concatenate(bags), lengths
    return np.fromiter(itertools.chain.from_iterable(bags), object, lengths.sum()), lengths


def _items(data: object) -> tuple[Any, np.ndarray | None, np.ndarray | None]:
    """Returns a column's flat items that are not null, where any nulls were, and any lengths."""
    column = frames.read_column(data)
    if column is not None and column.missing.ndim == 1:
        return column
    is_sequence = isinstance(data, Sequence) and hashing.is_container(type(data))
    array: Any = data if is_sequence or isinstance(data, RawIds) else np.asarray(data)
    if not is_sequence and array.ndim != 1:
        found = f"the shape {array.shape}" if array.ndim else type(data).__name__
        raise ValueError(f"there must be an id or a list for each example, not {found}.")
    if is_sequence or getattr(array, "dtype", None) == np.dtype(object):
        items, lengths = _flattened(array)
        return items, None, lengths
    return array, None, None


def _mapped_flat(items: object, id_map: IdMap) -> np.ndarray:
    """Maps a column's flat items, of which none may be a list."""
    with contextlib.suppress(hashing.RaggedError):
        ids = hashing.map_ids(items, id_map)
        if ids.ndim == 1:
            return ids
    raise ValueError("a bag must be a list of ids, and not of lists. Flatten it.")


def _mapped_bags(data: object, id_map: IdMap, max_length: int | None, keep: Keep) -> MappedBags:
    """Does what `hashing.map_arrow` does, for a column of any kind."""
    if bags := hashing.map_arrow(data, id_map, max_length, keep):
        return bags
    items, missing, lengths = _items(frames.load(data))
    if lengths is not None and max_length is not None:
        kept = ragged.kept_positions(lengths, max_length, keep)
        if missing is not None:
            among_present, missing = np.cumsum(~missing)[kept] - 1, missing[kept]
            kept = among_present[~missing]
        items = items[kept]
    ids = _mapped_flat(items, id_map)
    if missing is not None:
        ids = frames.Column(ids, missing).filled(ids, PADDING)
    if lengths is not None:
        return MappedBags(ids, lengths, has_lists=True)
    is_id = ids != PADDING
    return MappedBags(ids[is_id & (max_length != 0)], is_id.astype(np.int64), has_lists=False)


def _kept_weights(
    weights: object, bags: MappedBags, max_length: int | None, keep: Keep, what: str
) -> np.ndarray:
    """Checks the weights against the bags as they were given, and returns those of the kept ids."""
    if bags.has_lists:
        kept, size = ragged.kept_positions(bags.lengths, max_length, keep), bags.lengths.sum()
    else:
        kept, size = np.flatnonzero(bags.lengths)[: len(bags.ids)], len(bags.lengths)
    ids = np.full(size, PADDING, np.int64)
    ids[kept] = bags.ids
    if bags.has_lists:
        given = host_arrays.read_weight_lists(weights, ids, bags.lengths, what)
    else:
        given = host_arrays.read_weights(weights, ids, what)
    assert given is not None
    return given[kept]


def _read_padded(
    array: object, weights: object, id_map: IdMap, max_length: int | None, keep: Keep, what: str
) -> Bags:
    """Reads an array `[examples, length]`. Padding goes first, or a cut could keep only that."""
    with checks.errors_about(what):
        ids = hashing.map_ids(array, id_map)
    bags = host_arrays.from_padded(raw.from_integers(ids), weights, what)
    bags = bags._replace(is_raw=id_map == hashing.KEEP_RAW)
    return ragged.truncate(bags, max_length, keep)


def _read_column(
    column: object, weights: object, id_map: IdMap, max_length: int | None, keep: Keep, what: str
) -> Bags:
    with checks.errors_about(what):
        bags = _mapped_bags(column, id_map, max_length, keep)
    kept = None if weights is None else _kept_weights(weights, bags, max_length, keep, what)
    lengths = bags.lengths if max_length is None else np.minimum(bags.lengths, max_length)
    return Bags(what, bags.ids, lengths, kept, is_raw=id_map == hashing.KEEP_RAW)


def read(
    layout: Layout,
    feature: str,
    column: object,
    weights: object,
    max_length: int | None,
    keep: Keep,
) -> Bags:
    """Returns one feature's cut bags, with rows for a fixed table and raw ids for a dynamic one."""
    table, what = layout.table_of(feature), f"feature {feature!r}"
    id_map = hashing.KEEP_RAW if table.dynamic else IdMap(table.rows, keeps_padding=True)
    reader = _read_padded if getattr(column, "ndim", None) == 2 else _read_column
    return reader(column, weights, id_map, max_length, keep, what)
