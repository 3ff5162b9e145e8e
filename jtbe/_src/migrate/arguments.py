"""Reads FBGEMM's keyword arguments, and sees that each one takes effect."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from jtbe._src.base import checks

# jtbe does what each of these asks for, always.
ALWAYS = (
    *("prefetch_pipeline", "gather_uvm_cache_stats", "record_cache_metrics", "uvm_host_mapped"),
    *("embedding_table_index_type", "embedding_table_offset_type"),
)
# Those of FBGEMM 1.8.
_DEFAULTS = {
    **{"optimizer": "EXACT_SGD", "learning_rate": 0.01, "eps": 1e-8, "max_norm": 0},
    **{"weight_decay": 0, "weight_decay_mode": "NONE", "beta1": 0.9, "beta2": 0.999},
    **{"momentum": 0.9, "eta": 0.001, "gradient_clipping": False, "max_gradient": 1},
    **{"weights_precision": "FP32", "output_dtype": "FP32", "stochastic_rounding": True},
    **{"pooling_mode": "SUM", "bounds_check_mode": "WARNING"},
    **{"cache_algorithm": "LRU", "cache_load_factor": 0.2, "cache_sets": 0},
    **dict.fromkeys(["cache_precision", "table_names", "optimizer_state_dtypes"]),
    **dict.fromkeys(["counter_based_regularization", "cowclip_regularization"]),
    **dict.fromkeys(["global_weight_decay", "uvm_non_rowwise_momentum", *ALWAYS]),
}
# What to do in place of an option that has no form here.
_ADVICE = {
    "device": "Make the tables under jax.default_device, or on a mesh.",
    "cache_reserved_memory": "Size the cache with jtbe.Cache(bytes=...).",
    "multipass_prefetch_config": "Pass ids_per_pass to jtbe.prefetch.",
    "stats_reporter_config": "Read Tables.stats().",
    "ensemble_mode": "See jtbe.optim.ensemble_rowwise_adagrad, whose rule is an earlier one.",
    **dict.fromkeys(
        [
            *("enforce_hbm", "use_experimental_tbe", "emainplace_mode", "extra_optimizer_config"),
            *("tbe_input_multiplexer_config", "enable_raw_embedding_streaming", "res_params"),
            *("is_qr_tbe", "preallocated_host_buffers", "embedding_shard_info"),
        ],
        "Leave it out.",
    ),
}
# torch.optim's names, which are too unlike FBGEMM's for a search by spelling to find.
_TORCH_NAMES = {"lr": "'learning_rate'", "betas": "'beta1' and 'beta2'"}


def _name(value: Any) -> Any:
    """Of an enum's member, given that, its name or its value as text."""
    name = getattr(value, "name", value)
    return name.upper().replace("ROW_WISE", "ROWWISE") if isinstance(name, str) else name


def choose(what: str, value: Any, choices: Mapping[str, Any], first: int = 0) -> Any:
    """Looks an enum up. A bare number counts through the choices, from `first`."""
    name = _name(value)
    if isinstance(name, numbers.Integral) and 0 <= int(name) - first < len(choices):
        name = list(choices)[int(name) - first]
    checks.known(what, name, choices)
    return choices[name]


def fields_of(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if not dataclasses.is_dataclass(value):
        raise TypeError(f"{what} must be a dataclass or a dict of its fields, not {value!r}.")
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


class Arguments:
    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any] = _DEFAULTS) -> None:
        self._given, self._defaults, self._unread = given, defaults, set(given)
        for name, value in given.items():
            if name in _ADVICE and value:
                raise ValueError(f"jtbe has no form of {name}={value!r}. {_ADVICE[name]}")
            if name in _TORCH_NAMES and defaults is _DEFAULTS:
                raise ValueError(f"unknown option {name!r}. Did you mean {_TORCH_NAMES[name]}?")
            checks.known("option", name, {**defaults, **_ADVICE})

    def take(self, name: str) -> Any:
        self._unread.discard(name)
        return self._given.get(name, self._defaults[name])

    def choose(self, name: str, choices: Mapping[str, Any], first: int = 0) -> Any:
        return choose(name, self.take(name), choices, first)

    def nested(self, name: str, defaults: Mapping[str, Any]) -> "Arguments":
        return Arguments(fields_of(self.take(name) or {}, name), defaults)

    def finish(self) -> None:
        for name in sorted(self._unread):
            value, default = self._given[name], self._defaults.get(name)
            if _name(value) != default and (value or default):
                raise ValueError(f"{name}={value!r} does nothing with these options. Leave it out.")
