"""FBGEMM's constructor arguments, as those of `jtbe.init`."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jtbe._src.base import checks
from jtbe._src.layout.specs import Cache, FeatureSpec, TableSpec
from jtbe._src.layout.structure import WAYS
from jtbe._src.migrate import optimizers
from jtbe._src.migrate.arguments import ALWAYS, Arguments, choose
from jtbe._src.optimizers.record import Optimizer

DTYPES = {
    **{"FP32": jnp.float32, "FP16": jnp.float16, "BF16": jnp.bfloat16},
    **{"NFP8": jnp.float8_e4m3fn, "FP8": jnp.float8_e4m3fn, "INT8": jnp.int8},
}
_OUTPUT_DTYPES = {name: DTYPES[name] for name in ("FP32", "FP16", "BF16")}
# These four are in the order of FBGEMM's numbers.
POOLINGS = {"SUM": "sum", "MEAN": "mean", "NONE": None}
_POLICIES = {"LRU": "lru", "LFU": "lfu"}
_LOCATIONS = {"DEVICE": "device", "MANAGED": "host", "MANAGED_CACHING": "cache", "HOST": "device"}
_BOUNDS = {
    **{"FATAL": "error", "WARNING": "warn", "IGNORE": "ignore", "NONE": "ignore"},
    **{"V2_IGNORE": "ignore", "V2_WARNING": "warn", "V2_FATAL": "error"},
}


def collection_options(arguments: Arguments) -> dict[str, Any]:
    for name in ALWAYS:
        arguments.take(name)
    return {
        "output_dtype": arguments.choose("output_dtype", _OUTPUT_DTYPES),
        "bounds": arguments.choose("bounds_check_mode", _BOUNDS),
    }


def _cache(arguments: Arguments, cached_rows: int, dtype: Any) -> Cache:
    precision = arguments.take("cache_precision")
    if precision is not None and choose("cache_precision", precision, DTYPES) != dtype:
        raise ValueError(
            f"cache_precision={precision!r} differs from the weights', and a cache line holds its "
            "table's own dtype. Leave it out."
        )
    policy = arguments.choose("cache_algorithm", _POLICIES)
    if sets := checks.count(arguments.take("cache_sets"), "cache_sets"):
        return Cache(min(sets * WAYS / cached_rows, 1), policy)
    return Cache(arguments.take("cache_load_factor"), policy)


def _device_memory(arguments: Arguments, optimizer: Optimizer) -> str:
    has_large_slots = any(slot.kind == "element" for slot in optimizer.rule.slots)
    return (
        "host_slots" if has_large_slots and arguments.take("uvm_non_rowwise_momentum") else "device"
    )


def distinct(names: Sequence[str]) -> None:
    for name, count in collections.Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"{count} tables are named {name!r}. Give each a name of its own.")


def from_fbgemm(
    embedding_specs: Iterable[Sequence[Any]],
    feature_table_map: Sequence[int] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Turns the arguments of `SplitTableBatchedEmbeddingBagsCodegen` into those of `jtbe.init`.

    Tables are named `table_0` and so on, unless there are `table_names`. Features are `feature_0`
    and so on, in order, so FBGEMM's `indices` and `offsets` make a `jtbe.Batch` as they are.

    Args:
      embedding_specs: `(rows, dim, location, compute_device)` for each table. The last two may be
        left out. JAX chooses the device.
      options: FBGEMM's, with its defaults. An enum may be given by name, as in `"MEAN"`.

    Raises:
      ValueError: for an option that jtbe has no form of, or that FBGEMM would ignore.

    Example:
      >>> arguments = jtbe.migrate.from_fbgemm([(100, 8)], [0, 0], optimizer="EXACT_ADAGRAD")
      >>> jtbe.init(0, **arguments)
      Tables({'table_0': 100 x 8 adagrad})
    """
    arguments, shapes = Arguments(options), list(embedding_specs)
    for i, shape in enumerate(shapes):
        if not isinstance(shape, Sequence) or not 2 <= len(shape) <= 4:
            raise ValueError(f"embedding_specs[{i}] must be (rows, dim, ...), not {shape!r}.")
    names = arguments.take("table_names") or [f"table_{i}" for i in range(len(shapes))]
    if len(names) != len(shapes):
        raise ValueError(f"there are {len(names)} table_names for {len(shapes)} tables.")
    distinct(names)
    common = {"optimizer": optimizers.convert(arguments), **collection_options(arguments)}
    dtype = arguments.choose("weights_precision", DTYPES)
    rounding = arguments.take("stochastic_rounding")
    homes = [choose("location", (*shape, "DEVICE")[2], _LOCATIONS) for shape in shapes]
    cached_rows = sum(
        shape[0] for shape, home in zip(shapes, homes, strict=True) if home == "cache"
    )

    tables = {}
    for name, (rows, dim, *_), home in zip(names, shapes, homes, strict=True):
        tables[name] = TableSpec(
            rows,
            dim,
            dtype=dtype,
            stochastic_rounding=rounding,
            memory=_device_memory(arguments, common["optimizer"]) if home == "device" else "host",
            cache=_cache(arguments, cached_rows, dtype) if home == "cache" else None,
        )
    pooling, features = arguments.choose("pooling_mode", POOLINGS), {}
    for f, table in enumerate(
        range(len(names)) if feature_table_map is None else feature_table_map
    ):
        if checks.count(table, f"feature_table_map[{f}]") >= len(names):
            raise ValueError(
                f"feature_table_map[{f}] is {table}, but there are {len(names)} tables."
            )
        features[f"feature_{f}"] = FeatureSpec(names[table], pooling)
    arguments.finish()
    return {"tables": tables, "features": features, **common}
