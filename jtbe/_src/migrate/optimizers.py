"""FBGEMM's optimizer arguments, as one of `jtbe.optim`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jtbe._src.migrate.arguments import Arguments, choose
from jtbe._src.optimizers import builtin as optim
from jtbe._src.optimizers.record import Optimizer

# These two are in the order of FBGEMM's numbers.
_DECAY_MODES = {
    **{"NONE": None, "L2": "l2", "DECOUPLE": "decoupled"},
    **{"COUNTER": "counter", "COWCLIP": "cowclip", "DECOUPLE_GLOBAL": "global"},
}
_RATE_MODES = {
    **{"EQUAL": "equal", "TAIL_ID_LR_INCREASE": "tail_increase"},
    **{"TAIL_ID_LR_DECREASE": "tail_decrease", "COUNTER_SGD": "counter_sgd"},
}
_COUNTED = {"counter_weight_decay_mode": "NONE", "counter_halflife": -1}
_COUNTER = {
    **{"adjustment_iter": -1, "adjustment_ub": 1, "learning_rate_mode": "EQUAL"},
    **{"grad_sum_decay": "NO_DECAY", "tail_id_threshold": None, "max_counter_update_freq": 1000},
}


def _decay(arguments: Arguments, mode: str | None) -> dict[str, Any]:
    return {"weight_decay": arguments.take("weight_decay"), "decay_mode": mode} if mode else {}


def _counted(arguments: Arguments, own: Arguments) -> dict[str, Any]:
    mode = own.choose("counter_weight_decay_mode", dict(list(_DECAY_MODES.items())[:3]))
    return {"halflife": own.take("counter_halflife"), **_decay(arguments, mode)}


def _counter(arguments: Arguments, own: Arguments) -> dict[str, Any]:
    tail = own.nested("tail_id_threshold", {"val": 0, "is_ratio": False})
    names = "adjustment_iter", "adjustment_ub", "max_counter_update_freq"
    return {
        "lr_mode": own.choose("learning_rate_mode", _RATE_MODES, first=-1),
        "tail_threshold": tail.take("val"),
        "tail_is_ratio": tail.take("is_ratio"),
        **{name: own.take(name) for name in names},
        **_counted(arguments, own),
    }


def _rowwise(arguments: Arguments, **common: Any) -> Optimizer:
    mode = arguments.choose("weight_decay_mode", _DECAY_MODES)
    common["eps"] = arguments.take("eps")
    if mode == "counter":
        own = arguments.nested("counter_based_regularization", _COUNTED | _COUNTER)
        optimizer = optim.counter_adagrad(**common, **_counter(arguments, own))
        own.finish()
        return optimizer
    if mode == "cowclip":
        bounds = {"weight_norm_coefficient": 0, "lower_bound": 0}
        own = arguments.nested("cowclip_regularization", _COUNTED | bounds)
        common |= {name: own.take(name) for name in bounds}
        return optim.cowclip(**common, **_counted(arguments, own))
    if mode == "global":
        bounds = {"start_iter": 0, "lower_bound": 0}
        own = arguments.nested("global_weight_decay", bounds)
        common |= {name: own.take(name) for name in bounds}
    common["max_norm"] = arguments.take("max_norm") or None
    return optim.rowwise_adagrad(**common, **_decay(arguments, mode))


def _moment_dtype(arguments: Arguments, slots: tuple[str, ...]) -> Any:
    """`slots` are those as large as the weights."""
    own = arguments.nested("optimizer_state_dtypes", {"momentum1": "FP32", "momentum2": "FP32"})
    found = {own.choose(slot, {"FP32": jnp.float32, "BF16": jnp.bfloat16}) for slot in slots}
    if len(found) > 1:
        raise ValueError("optimizer_state_dtypes must give both moments one dtype.")
    own.finish()
    return found.pop()


def _with_moments(function: Any, *slots: str) -> Callable[..., Optimizer]:
    names = {"b1": "beta1", "b2": "beta2", "eps": "eps", "weight_decay": "weight_decay"}
    if function is optim.lars:
        names = {"momentum": "momentum", "trust_coefficient": "eta", "weight_decay": "weight_decay"}

    def make(arguments: Arguments, **common: Any) -> Any:
        own = {ours: arguments.take(theirs) for ours, theirs in names.items()}
        return function(**common, **own, moment_dtype=_moment_dtype(arguments, slots))

    return make


_MAKERS: dict[str, Any] = {
    **dict.fromkeys(["EXACT_SGD", "SGD"], lambda _, **common: optim.sgd(**common)),
    "EXACT_ADAGRAD": lambda own, **common: optim.adagrad(eps=own.take("eps"), **common),
    **dict.fromkeys(["EXACT_ROWWISE_ADAGRAD", "ROWWISE_ADAGRAD"], _rowwise),
    "ADAM": _with_moments(optim.adam, "momentum1", "momentum2"),
    "LAMB": _with_moments(optim.lamb, "momentum1", "momentum2"),
    "PARTIAL_ROWWISE_ADAM": _with_moments(optim.partial_rowwise_adam, "momentum1"),
    "PARTIAL_ROWWISE_LAMB": _with_moments(optim.partial_rowwise_lamb, "momentum1"),
    "LARS_SGD": _with_moments(optim.lars, "momentum1"),
    "NONE": None,
}


def convert(arguments: Arguments) -> Optimizer:
    given = arguments.take("optimizer")
    if isinstance(given, Optimizer):
        raise TypeError("optimizer must be one of FBGEMM's. Pass one of jtbe.optim to jtbe.init.")
    if (make := choose("optimizer", given, _MAKERS)) is None:
        return optim.frozen()
    limit = arguments.take("max_gradient") if arguments.take("gradient_clipping") else None
    return make(arguments, learning_rate=arguments.take("learning_rate"), max_gradient=limit)
