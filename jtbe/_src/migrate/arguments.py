"""Reads FBGEMM's keyword arguments, and checks that each one takes effect."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

from jtbe._src.base import checks

_T = TypeVar("_T")

# Options with any value are accepted here, since jtbe always does what they ask for.
ALWAYS_MET = (
    "prefetch_pipeline",
    "gather_uvm_cache_stats",
    "record_cache_metrics",
    "uvm_host_mapped",
    "embedding_table_index_type",
    "embedding_table_offset_type",
)
# The options that jtbe takes, with their defaults in FBGEMM 1.8.
_DEFAULTS: dict[str, object] = {
    "optimizer": "EXACT_SGD",
    "learning_rate": 0.01,
    "eps": 1e-8,
    "max_norm": 0,
    "weight_decay": 0,
    "weight_decay_mode": "NONE",
    "beta1": 0.9,
    "beta2": 0.999,
    "momentum": 0.9,
    "eta": 0.001,
    "gradient_clipping": False,
    "max_gradient": 1,
    "weights_precision": "FP32",
    "output_dtype": "FP32",
    "stochastic_rounding": True,
    "pooling_mode": "SUM",
    "bounds_check_mode": "WARNING",
    "cache_algorithm": "LRU",
    "cache_load_factor": 0.2,
    "cache_sets": 0,
    "cache_precision": None,
    "table_names": None,
    "optimizer_state_dtypes": None,
    "counter_based_regularization": None,
    "cowclip_regularization": None,
    "global_weight_decay": None,
    "uvm_non_rowwise_momentum": None,
    **dict.fromkeys(ALWAYS_MET),
}
_LEAVE_OUT = "Leave it out."
# The options that jtbe has no form of, with what to do instead.
_UNSUPPORTED = {
    "device": "Make the tables under jax.default_device, or on a mesh.",
    "cache_reserved_memory": "Size the cache with jtbe.Cache(bytes=...).",
    "multipass_prefetch_config": "Pass ids_per_pass to jtbe.prefetch.",
    "stats_reporter_config": "Read Tables.stats().",
    "ensemble_mode": "See jtbe.optim.ensemble_rowwise_adagrad, whose rule is an earlier one.",
    "enforce_hbm": _LEAVE_OUT,
    "use_experimental_tbe": _LEAVE_OUT,
    "emainplace_mode": _LEAVE_OUT,
    "extra_optimizer_config": _LEAVE_OUT,
    "tbe_input_multiplexer_config": _LEAVE_OUT,
    "enable_raw_embedding_streaming": _LEAVE_OUT,
    "res_params": _LEAVE_OUT,
    "is_qr_tbe": _LEAVE_OUT,
    "preallocated_host_buffers": _LEAVE_OUT,
    "embedding_shard_info": _LEAVE_OUT,
}
# torch.optim's names, which are too unlike FBGEMM's for a search by spelling to find.
_TORCH_NAMES = {"lr": "'learning_rate'", "betas": "'beta1' and 'beta2'"}


def _enum_name(value: object) -> Any:
    """Returns the name of an enum's member, given the member, its name or its value as text.

    Anything else, such as a number, is returned as it is.
    """
    name = getattr(value, "name", value)
    return name.upper().replace("ROW_WISE", "ROWWISE") if isinstance(name, str) else name


def choose(what: str, value: object, choices: Mapping[str, _T], first: int = 0) -> _T:
    """Returns the entry of `choices` that an enum's member stands for.

    A bare number counts through the choices in order, the first of them being number `first`.
    """
    name = _enum_name(value)
    if isinstance(name, numbers.Integral) and 0 <= int(name) - first < len(choices):
        name = list(choices)[int(name) - first]
    checks.known(what, name, choices)
    return choices[name]


def fields_of(value: object, what: str) -> dict[str, Any]:
    """Returns a new dict of the fields of a config, which is a dataclass or a dict."""
    if isinstance(value, Mapping):
        return dict(value)
    if not dataclasses.is_dataclass(value):
        raise TypeError(f"{what} must be a dataclass or a dict of its fields, not {value!r}.")
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


class Arguments:
    """A user's options, and a record of which have been read, so that none is silently ignored."""

    def __init__(
        self, options: Mapping[str, object], defaults: Mapping[str, object] = _DEFAULTS
    ) -> None:
        self._options = options
        self._defaults = defaults
        self._unread = set(options)
        for name, value in options.items():
            if name in _UNSUPPORTED and value:
                raise ValueError(f"jtbe has no form of {name}={value!r}. {_UNSUPPORTED[name]}")
            if name in _TORCH_NAMES and defaults is _DEFAULTS:
                raise ValueError(f"unknown option {name!r}. Did you mean {_TORCH_NAMES[name]}?")
            checks.known("option", name, [*defaults, *_UNSUPPORTED])

    def take(self, name: str) -> Any:
        """Returns an option or its default, and marks it as read."""
        self._unread.discard(name)
        return self._options.get(name, self._defaults[name])

    def choose(self, name: str, choices: Mapping[str, _T], first: int = 0) -> _T:
        """Takes an option that is an enum, and returns its entry of `choices`."""
        return choose(name, self.take(name), choices, first)

    def nested(self, name: str, defaults: Mapping[str, object]) -> "Arguments":
        """Takes an option that is a config of its own, and returns that config's fields."""
        return Arguments(fields_of(self.take(name) or {}, name), defaults)

    def finish(self) -> None:
        """Raises for an option that was never read, unless it has its default value."""
        for name in sorted(self._unread):
            value, default = self._options[name], self._defaults.get(name)
            # None, 0 and False all switch an option off, so they count as equal.
            if _enum_name(value) != default and (value or default):
                raise ValueError(f"{name}={value!r} does nothing with these options. Leave it out.")
