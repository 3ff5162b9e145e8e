"""Turns FBGEMM's constructor arguments into those of `jtbe.init`."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from jtbe._src.base import checks
from jtbe._src.layout.specs import Cache, FeatureSpec, TableSpec
from jtbe._src.layout.stack_arrays import WAYS
from jtbe._src.migrate import optimizers
from jtbe._src.migrate.arguments import ALWAYS_MET, Arguments, choose
from jtbe._src.optimizers.record import Optimizer

DTYPES = {
    "FP32": jnp.float32,
    "FP16": jnp.float16,
    "BF16": jnp.bfloat16,
    "NFP8": jnp.float8_e4m3fn,
    "FP8": jnp.float8_e4m3fn,
    "INT8": jnp.int8,
}
_OUTPUT_DTYPES = {name: DTYPES[name] for name in ("FP32", "FP16", "BF16")}
# These four are in the order of FBGEMM's numbers, since an enum may be given as a number.
POOLINGS = {"SUM": "sum", "MEAN": "mean", "NONE": None}
_POLICIES = {"LRU": "lru", "LFU": "lfu"}
_LOCATIONS = {"DEVICE": "device", "MANAGED": "host", "MANAGED_CACHING": "cache", "HOST": "device"}
_BOUNDS = {
    "FATAL": "error",
    "WARNING": "warn",
    "IGNORE": "ignore",
    "NONE": "ignore",
    "V2_IGNORE": "ignore",
    "V2_WARNING": "warn",
    "V2_FATAL": "error",
}


class _EmbeddingSpec(NamedTuple):
    """One entry of FBGEMM's `embedding_specs`."""

    rows: int
    dim: int
    location: object = "DEVICE"
    compute_device: object = None  # It is not read, since JAX chooses the device.


def collection_options(arguments: Arguments) -> dict[str, object]:
    """Takes the options that apply to a whole collection, and returns them for `jtbe.init`."""
    for name in ALWAYS_MET:
        arguments.take(name)
    return {
        "output_dtype": arguments.choose("output_dtype", _OUTPUT_DTYPES),
        "bounds": arguments.choose("bounds_check_mode", _BOUNDS),
    }


def require_distinct(table_names: Sequence[str]) -> None:
    """Raises if two tables have one name."""
    counts = collections.Counter(table_names)
    if len(counts) < len(table_names):
        name, count = counts.most_common(1)[0]
        raise ValueError(f"{count} tables are named {name!r}. Give each a name of its own.")


def _read_embedding_specs(embedding_specs: Iterable[Sequence[object]]) -> list[_EmbeddingSpec]:
    specs = []
    for i, entry in enumerate(embedding_specs):
        if not isinstance(entry, Sequence) or not 2 <= len(entry) <= 4:
            raise ValueError(f"embedding_specs[{i}] must be (rows, dim, ...), not {entry!r}.")
        fields: dict[str, Any] = dict(zip(_EmbeddingSpec._fields, entry, strict=False))
        specs.append(_EmbeddingSpec(**fields))
    return specs


def _table_names(arguments: Arguments, num_tables: int) -> Sequence[str]:
    names = arguments.take("table_names") or [f"table_{i}" for i in range(num_tables)]
    if len(names) != num_tables:
        raise ValueError(f"there are {len(names)} table_names for {num_tables} tables.")
    require_distinct(names)
    return names


def _cache(arguments: Arguments, cached_rows: int, dtype: DTypeLike) -> Cache:
    """Returns a table's cache. FBGEMM has one for all cached tables, which have `cached_rows`."""
    precision = arguments.take("cache_precision")
    if precision is not None and choose("cache_precision", precision, DTYPES) != dtype:
        raise ValueError(
            f"cache_precision={precision!r} differs from the weights', and a cache line holds its "
            "table's own dtype. Leave it out."
        )
    policy = arguments.choose("cache_algorithm", _POLICIES)
    sets = checks.count(arguments.take("cache_sets"), "cache_sets")
    if sets:
        return Cache(min(sets * WAYS / cached_rows, 1), policy)
    return Cache(arguments.take("cache_load_factor"), policy)


def _memory(arguments: Arguments, location: str, optimizer: Optimizer) -> str:
    """Returns a `TableSpec`'s `memory`, given one of the values of `_LOCATIONS`."""
    if location != "device":
        return "host"
    has_large_slots = any(slot.kind == "element" for slot in optimizer.rule.slots)
    if has_large_slots and arguments.take("uvm_non_rowwise_momentum"):
        return "host_slots"
    return "device"


def _table_specs(
    arguments: Arguments, specs: Sequence[_EmbeddingSpec], optimizer: Optimizer
) -> list[TableSpec]:
    dtype = arguments.choose("weights_precision", DTYPES)
    stochastic_rounding = arguments.take("stochastic_rounding")
    located = [(spec, choose("location", spec.location, _LOCATIONS)) for spec in specs]
    cached_rows = sum(spec.rows for spec, location in located if location == "cache")
    return [
        TableSpec(
            spec.rows,
            spec.dim,
            dtype=dtype,
            stochastic_rounding=stochastic_rounding,
            memory=_memory(arguments, location, optimizer),
            cache=_cache(arguments, cached_rows, dtype) if location == "cache" else None,
        )
        for spec, location in located
    ]


def _feature_specs(
    arguments: Arguments, table_names: Sequence[str], feature_table_map: Sequence[int] | None
) -> dict[str, FeatureSpec]:
    pooling = arguments.choose("pooling_mode", POOLINGS)
    num_tables = len(table_names)
    if feature_table_map is None:
        feature_table_map = range(num_tables)
    features = {}
    for f, table in enumerate(feature_table_map):
        what = f"feature_table_map[{f}]"
        if checks.count(table, what) >= num_tables:
            raise ValueError(f"{what} is {table}, but there are {num_tables} tables.")
        features[f"feature_{f}"] = FeatureSpec(table_names[table], pooling)
    return features


def from_fbgemm(
    embedding_specs: Iterable[Sequence[object]],
    feature_table_map: Sequence[int] | None = None,
    **options: object,
) -> dict[str, Any]:
    """Turns the arguments of `SplitTableBatchedEmbeddingBagsCodegen` into those of `jtbe.init`.

    Tables are named `table_0` and so on, unless there are `table_names`. Features are `feature_0`
    and so on, in order, so FBGEMM's `indices` and `offsets` make a `jtbe.Batch` as they are.

    Args:
      embedding_specs: `(rows, dim, location, compute_device)` for each table. The last two may be
        left out. JAX chooses the device.
      feature_table_map: the index of the table that each feature reads. The default is one feature
        per table.
      options: FBGEMM's keyword arguments, with its defaults. An enum may be given by name, as in
        `"MEAN"`.

    Returns:
      Keyword arguments for `jtbe.init` or `EmbeddingBag`: `tables`, `features`, `optimizer`,
      `output_dtype` and `bounds`.

    Raises:
      ValueError: for an option that is unknown, that jtbe has no form of, or that FBGEMM would
        ignore.

    Example:
      >>> arguments = jtbe.migrate.from_fbgemm([(100, 8)], [0, 0], optimizer="EXACT_ADAGRAD")
      >>> jtbe.init(0, **arguments)
      Tables({'table_0': 100 x 8 adagrad})
    """
    arguments = Arguments(options)
    specs = _read_embedding_specs(embedding_specs)
    names = _table_names(arguments, len(specs))
    optimizer = optimizers.convert(arguments)
    collection = collection_options(arguments)
    tables = dict(zip(names, _table_specs(arguments, specs, optimizer), strict=True))
    features = _feature_specs(arguments, names, feature_table_map)
    arguments.finish()
    return {"tables": tables, "features": features, "optimizer": optimizer, **collection}
