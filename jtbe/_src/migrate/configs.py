"""TorchRec's configs, as the arguments of `jtbe.init`."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jtbe._src.base import checks
from jtbe._src.layout.specs import FeatureSpec, TableSpec
from jtbe._src.migrate import optimizers
from jtbe._src.migrate.arguments import Arguments, choose, fields_of
from jtbe._src.migrate.fbgemm import DTYPES, POOLINGS, collection_options, distinct


@dataclasses.dataclass(frozen=True)
class _Uniform:
    """An initializer that compares by value, so that like tables share a compilation."""

    low: float
    high: float

    def __call__(self, key: Any, shape: Any, dtype: Any) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, self.low, self.high)


def _initializer(config: dict[str, Any], rows: int) -> _Uniform:
    low, high = config.pop("weight_init_min", None), config.pop("weight_init_max", None)
    if function := config.pop("init_fn", None):
        # TorchRec fills this field in with a partial of torch.nn.init.uniform_.
        if getattr(getattr(function, "func", None), "__name__", "") != "uniform_":
            raise ValueError("its init_fn needs torch. Remove it, and set the spec's initializer.")
        low, high = function.keywords.get("a", 0), function.keywords.get("b", 1)
    bound = rows**-0.5
    return _Uniform(-bound if low is None else low, bound if high is None else high)


def _table(config: dict[str, Any], rounding: bool) -> TableSpec:
    """Takes its fields out of the config, and refuses any that are left."""
    rows = checks.count(config.pop("num_embeddings"), "num_embeddings", minimum=1)
    spec = TableSpec(
        rows,
        config.pop("embedding_dim"),
        dtype=choose("data_type", config.pop("data_type", "FP32"), DTYPES),
        initializer=_initializer(config, rows),
        stochastic_rounding=rounding,
    )
    for field, value in config.items():
        if value:
            raise ValueError(f"jtbe has no form of {field}={value!r}. Leave it out.")
    return spec


def features_of(configs: Sequence[Mapping[str, Any]]) -> dict[str, FeatureSpec]:
    """In the order of an unsharded collection's output, and under its names."""
    for config in configs:
        if isinstance(keys := config.get("feature_names"), str):
            raise TypeError(f"feature_names must be a list. Did you mean [{keys!r}]?")
    uses = [(key, c) for c in configs for key in c.get("feature_names") or [c["name"]]]
    counts = collections.Counter(key for key, _ in uses)
    return {
        key if counts[key] == 1 else f"{key}@{config['name']}": FeatureSpec(
            config["name"], choose("pooling", config.get("pooling", "NONE"), POOLINGS)
        )
        for key, config in uses
    }


def read_configs(configs: Iterable[Any]) -> list[dict[str, Any]]:
    if isinstance(configs, Mapping):
        raise TypeError("configs must be a list with one for each table, not a dict.")
    found = [fields_of(config, f"configs[{i}]") for i, config in enumerate(configs)]
    for i, config in enumerate(found):
        for field in ("name", "num_embeddings", "embedding_dim"):
            if field not in config:
                raise ValueError(f"configs[{i}] lacks {field!r}. Give each table one.")
    distinct([config["name"] for config in found])
    return found


def from_configs(configs: Iterable[Any], **fused_params: Any) -> dict[str, Any]:
    """Turns the tables of a TorchRec collection into arguments of `jtbe.init` or `EmbeddingBag`.

    Features keep TorchRec's names and order: one that reads several tables becomes `key@table` for
    each. Tables start as TorchRec's do, uniform in ±1/√rows.

    Args:
      configs: each table's `EmbeddingBagConfig` or `EmbeddingConfig`, or a dict of its fields. A
        table with no `pooling` is unpooled.
      fused_params: the optimizer, `output_dtype`, `bounds_check_mode` and `stochastic_rounding`,
        as in `from_fbgemm`. With no `optimizer` or `learning_rate`, the result has no optimizer.

    Example:
      >>> config = {"name": "t", "num_embeddings": 100, "embedding_dim": 8, "pooling": "MEAN"}
      >>> jtbe.init(0, **jtbe.migrate.from_configs([config], optimizer="ADAM"))
      Tables({'t': 100 x 8 adam})
    """
    found, arguments = read_configs(configs), Arguments(fused_params)
    # Only those given, so that the caller may pass the others to init.
    options = {"output_dtype": "output_dtype", "bounds": "bounds_check_mode"}
    result = {k: v for k, v in collection_options(arguments).items() if options[k] in fused_params}
    result["features"] = features_of(found)
    if fused_params.keys() & {"optimizer", "learning_rate"}:
        result["optimizer"] = optimizers.convert(arguments)
    rounding, tables = (
        checks.flag(arguments.take("stochastic_rounding"), "stochastic_rounding"),
        {},
    )
    for config in found:
        name, *_ = (config.pop(field, None) for field in ("name", "feature_names", "pooling"))
        try:
            tables[name] = _table(config, rounding)
        except (TypeError, ValueError) as error:
            raise type(error)(f"table {name!r}: {error}") from None
    arguments.finish()
    return {"tables": tables, **result}
