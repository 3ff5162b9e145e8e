"""Turns TorchRec's table configs into the arguments of `jtbe.init`."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from jtbe._src.base import checks
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.migrate import optimizers
from jtbe._src.migrate.arguments import Arguments, choose, fields_of
from jtbe._src.migrate.fbgemm import DTYPES, POOLINGS, collection_options, require_distinct

# FBGEMM's name for each of the options that `collection_options` returns.
_FBGEMM_NAMES = {"output_dtype": "output_dtype", "bounds": "bounds_check_mode"}


class TableConfig(NamedTuple):
    """TorchRec's `EmbeddingBagConfig` or `EmbeddingConfig`, under its own names.

    `other_fields` holds the rest of its fields, which jtbe has no form of.
    """

    name: str
    num_embeddings: int
    embedding_dim: int
    feature_names: Sequence[str] | None
    pooling: object
    data_type: object
    weight_init_min: float | None
    weight_init_max: float | None
    init_fn: functools.partial[object] | None
    other_fields: Mapping[str, object]


@dataclasses.dataclass(frozen=True)
class _Uniform:
    """An initializer that compares by value, so that tables that are alike share a compilation."""

    low: float
    high: float

    def __call__(self, key: jax.Array, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, self.low, self.high)


def _read_config(config: object, what: str) -> TableConfig:
    fields = fields_of(config, what)
    for field in ("name", "num_embeddings", "embedding_dim"):
        if field not in fields:
            raise ValueError(f"{what} lacks {field!r}. Give each table one.")
    return TableConfig(
        name=fields.pop("name"),
        num_embeddings=fields.pop("num_embeddings"),
        embedding_dim=fields.pop("embedding_dim"),
        feature_names=fields.pop("feature_names", None),
        pooling=fields.pop("pooling", "NONE"),
        data_type=fields.pop("data_type", "FP32"),
        weight_init_min=fields.pop("weight_init_min", None),
        weight_init_max=fields.pop("weight_init_max", None),
        init_fn=fields.pop("init_fn", None),
        other_fields=fields,
    )


def read_configs(configs: Iterable[object]) -> list[TableConfig]:
    """Reads each table's config, which is a dataclass or a dict of its fields."""
    if isinstance(configs, Mapping):
        raise TypeError("configs must be a list with one for each table, not a dict.")
    tables = [_read_config(config, f"configs[{i}]") for i, config in enumerate(configs)]
    require_distinct([table.name for table in tables])
    return tables


def _initializer(config: TableConfig, rows: int) -> _Uniform:
    low, high = config.weight_init_min, config.weight_init_max
    if config.init_fn:
        # TorchRec fills this field in with a partial of torch.nn.init.uniform_.
        function = getattr(config.init_fn, "func", None)
        if getattr(function, "__name__", "") != "uniform_":
            raise ValueError("its init_fn needs torch. Remove it, and set the spec's initializer.")
        low, high = config.init_fn.keywords.get("a", 0), config.init_fn.keywords.get("b", 1)
    bound = rows**-0.5
    return _Uniform(-bound if low is None else low, bound if high is None else high)


def _table_spec(config: TableConfig, stochastic_rounding: bool) -> TableSpec:
    """Returns a table's spec. It raises if the config sets a field that the spec cannot hold."""
    rows = checks.count(config.num_embeddings, "num_embeddings", minimum=1)
    spec = TableSpec(
        rows,
        config.embedding_dim,
        dtype=choose("data_type", config.data_type, DTYPES),
        initializer=_initializer(config, rows),
        stochastic_rounding=stochastic_rounding,
    )
    for field, value in config.other_fields.items():
        if value:
            raise ValueError(f"jtbe has no form of {field}={value!r}. Leave it out.")
    return spec


def features_of(configs: Sequence[TableConfig]) -> dict[str, FeatureSpec]:
    """Returns the features under the names, and in the order, of TorchRec's unsharded output."""
    readers = []  # Each key, with a table that it reads.
    for config in configs:
        keys = config.feature_names
        if isinstance(keys, str):
            raise TypeError(f"feature_names must be a list. Did you mean [{keys!r}]?")
        readers += [(key, config) for key in keys or [config.name]]
    tables_per_key = collections.Counter(key for key, _ in readers)
    features = {}
    for key, config in readers:
        name = key if tables_per_key[key] == 1 else f"{key}@{config.name}"
        features[name] = FeatureSpec(config.name, choose("pooling", config.pooling, POOLINGS))
    return features


def from_configs(configs: Iterable[object], **fused_params: object) -> dict[str, Any]:
    """Turns the tables of a TorchRec collection into arguments of `jtbe.init` or `EmbeddingBag`.

    Features keep TorchRec's names and order: one that reads several tables becomes `key@table` for
    each. Tables start as TorchRec's do, uniform in ±1/√rows.

    Args:
      configs: each table's `EmbeddingBagConfig` or `EmbeddingConfig`, or a dict of its fields. A
        table with no `pooling` is unpooled.
      fused_params: the optimizer's options, `output_dtype`, `bounds_check_mode` and
        `stochastic_rounding`, as in `from_fbgemm`.

    Returns:
      The keyword arguments `tables` and `features`. It has `optimizer` too if `fused_params` has an
      `optimizer` or a `learning_rate`, and `output_dtype` and `bounds` if it sets those.

    Raises:
      ValueError: if two tables have one name, or for a field or option that jtbe has no form of, or
        that would do nothing.

    Example:
      >>> config = {"name": "t", "num_embeddings": 100, "embedding_dim": 8, "pooling": "MEAN"}
      >>> jtbe.init(0, **jtbe.migrate.from_configs([config], optimizer="ADAM"))
      Tables({'t': 100 x 8 adam})
    """
    table_configs = read_configs(configs)
    arguments = Arguments(fused_params)
    # Only the options that were given are returned, so that the caller may pass the others to init.
    options = {
        name: value
        for name, value in collection_options(arguments).items()
        if _FBGEMM_NAMES[name] in fused_params
    }
    options["features"] = features_of(table_configs)
    if "optimizer" in fused_params or "learning_rate" in fused_params:
        options["optimizer"] = optimizers.convert(arguments)
    stochastic_rounding = checks.flag(arguments.take("stochastic_rounding"), "stochastic_rounding")
    tables = {}
    for config in table_configs:
        with checks.errors_about(f"table {config.name!r}"):
            tables[config.name] = _table_spec(config, stochastic_rounding)
    arguments.finish()
    return {"tables": tables, **options}
