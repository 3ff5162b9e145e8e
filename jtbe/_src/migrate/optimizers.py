"""Turns FBGEMM's optimizer arguments into an optimizer of `jtbe.optim`."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jtbe._src.migrate.arguments import Arguments, choose
from jtbe._src.optimizers import adagrad, adam, counters, lars, sgd
from jtbe._src.optimizers.record import Optimizer

# These three are in the order of FBGEMM's numbers, since an enum may be given as a number.
_COUNTER_DECAY_MODES = {"NONE": None, "L2": "l2", "DECOUPLE": "decoupled"}
_DECAY_MODES = _COUNTER_DECAY_MODES | {
    "COUNTER": "counter",
    "COWCLIP": "cowclip",
    "DECOUPLE_GLOBAL": "global",
}
_LEARNING_RATE_MODES = {  # They count from -1.
    "EQUAL": "equal",
    "TAIL_ID_LR_INCREASE": "tail_increase",
    "TAIL_ID_LR_DECREASE": "tail_decrease",
    "COUNTER_SGD": "counter_sgd",
}
_MOMENT_DTYPES = {"FP32": jnp.float32, "BF16": jnp.bfloat16}

# The fields of FBGEMM's nested configs, with their defaults.
_COUNTER_FIELDS = {
    "counter_weight_decay_mode": "NONE",
    "counter_halflife": -1,
    "adjustment_iter": -1,
    "adjustment_ub": 1,
    "learning_rate_mode": "EQUAL",
    "grad_sum_decay": "NO_DECAY",
    "tail_id_threshold": None,
    "max_counter_update_freq": 1000,
}
_TAIL_FIELDS = {"val": 0, "is_ratio": False}
_COWCLIP_FIELDS = {
    "counter_weight_decay_mode": "NONE",
    "counter_halflife": -1,
    "weight_norm_coefficient": 0,
    "lower_bound": 0,
}
_GLOBAL_DECAY_FIELDS = {"start_iter": 0, "lower_bound": 0}
_STATE_DTYPE_FIELDS = {"momentum1": "FP32", "momentum2": "FP32"}


def _common_options(arguments: Arguments) -> dict[str, Any]:
    """Returns the options that every optimizer takes."""
    clips = arguments.take("gradient_clipping")
    return {
        "learning_rate": arguments.take("learning_rate"),
        "max_gradient": arguments.take("max_gradient") if clips else None,
    }


def _decay_options(arguments: Arguments, mode: str | None) -> dict[str, Any]:
    """Returns the options of weight decay. With no mode, FBGEMM would ignore `weight_decay`."""
    if mode is None:
        return {}
    return {"weight_decay": arguments.take("weight_decay"), "decay_mode": mode}


def _sgd(arguments: Arguments) -> Optimizer:
    return sgd.sgd(**_common_options(arguments))


def _adagrad(arguments: Arguments) -> Optimizer:
    return adagrad.adagrad(eps=arguments.take("eps"), **_common_options(arguments))


def _counter_adagrad(arguments: Arguments) -> Optimizer:
    config = arguments.nested("counter_based_regularization", _COUNTER_FIELDS)
    tail = config.nested("tail_id_threshold", _TAIL_FIELDS)
    lr_mode = config.choose("learning_rate_mode", _LEARNING_RATE_MODES, first=-1)
    decay_mode = config.choose("counter_weight_decay_mode", _COUNTER_DECAY_MODES)
    optimizer = counters.counter_adagrad(
        eps=arguments.take("eps"),
        halflife=config.take("counter_halflife"),
        lr_mode=lr_mode,
        tail_threshold=tail.take("val"),
        tail_is_ratio=tail.take("is_ratio"),
        adjustment_iter=config.take("adjustment_iter"),
        adjustment_ub=config.take("adjustment_ub"),
        max_counter_update_freq=config.take("max_counter_update_freq"),
        **_decay_options(arguments, decay_mode),
        **_common_options(arguments),
    )
    config.finish()
    return optimizer


def _cowclip(arguments: Arguments) -> Optimizer:
    config = arguments.nested("cowclip_regularization", _COWCLIP_FIELDS)
    decay_mode = config.choose("counter_weight_decay_mode", _COUNTER_DECAY_MODES)
    return counters.cowclip(
        eps=arguments.take("eps"),
        halflife=config.take("counter_halflife"),
        weight_norm_coefficient=config.take("weight_norm_coefficient"),
        lower_bound=config.take("lower_bound"),
        **_decay_options(arguments, decay_mode),
        **_common_options(arguments),
    )


def _rowwise_adagrad(arguments: Arguments) -> Optimizer:
    """Returns one of the three optimizers that FBGEMM tells apart by `weight_decay_mode`."""
    mode = arguments.choose("weight_decay_mode", _DECAY_MODES)
    if mode == "counter":
        return _counter_adagrad(arguments)
    if mode == "cowclip":
        return _cowclip(arguments)
    decay_options = _decay_options(arguments, mode)
    if mode == "global":
        config = arguments.nested("global_weight_decay", _GLOBAL_DECAY_FIELDS)
        decay_options["start_iter"] = config.take("start_iter")
        decay_options["lower_bound"] = config.take("lower_bound")
    return adagrad.rowwise_adagrad(
        eps=arguments.take("eps"),
        max_norm=arguments.take("max_norm") or None,
        **decay_options,
        **_common_options(arguments),
    )


def _moment_dtype(arguments: Arguments, slots: tuple[str, ...]) -> DTypeLike:
    """Returns the dtype of the moments that are as large as the weights, which `slots` names."""
    config = arguments.nested("optimizer_state_dtypes", _STATE_DTYPE_FIELDS)
    dtypes = {config.choose(slot, _MOMENT_DTYPES) for slot in slots}
    if len(dtypes) > 1:
        raise ValueError("optimizer_state_dtypes must give both moments one dtype.")
    config.finish()
    return dtypes.pop()


def _adam_like(
    make: Callable[..., Optimizer], arguments: Arguments, *, partial_rowwise: bool = False
) -> Optimizer:
    """Calls `make`, which is one of the Adam and LAMB optimizers."""
    large_slots = ("momentum1",) if partial_rowwise else ("momentum1", "momentum2")
    return make(
        b1=arguments.take("beta1"),
        b2=arguments.take("beta2"),
        eps=arguments.take("eps"),
        weight_decay=arguments.take("weight_decay"),
        moment_dtype=_moment_dtype(arguments, large_slots),
        **_common_options(arguments),
    )


def _lars(arguments: Arguments) -> Optimizer:
    return lars.lars(
        momentum=arguments.take("momentum"),
        trust_coefficient=arguments.take("eta"),
        weight_decay=arguments.take("weight_decay"),
        moment_dtype=_moment_dtype(arguments, ("momentum1",)),
        **_common_options(arguments),
    )


def _frozen(arguments: Arguments) -> Optimizer:
    return sgd.frozen()


# By the name of FBGEMM's `OptimType`.
_CONVERTERS: dict[str, Callable[[Arguments], Optimizer]] = {
    "EXACT_SGD": _sgd,
    "SGD": _sgd,
    "EXACT_ADAGRAD": _adagrad,
    "EXACT_ROWWISE_ADAGRAD": _rowwise_adagrad,
    "ROWWISE_ADAGRAD": _rowwise_adagrad,
    "ADAM": functools.partial(_adam_like, adam.adam),
    "LAMB": functools.partial(_adam_like, adam.lamb),
    "PARTIAL_ROWWISE_ADAM": functools.partial(
        _adam_like, adam.partial_rowwise_adam, partial_rowwise=True
    ),
    "PARTIAL_ROWWISE_LAMB": functools.partial(
        _adam_like, adam.partial_rowwise_lamb, partial_rowwise=True
    ),
    "LARS_SGD": _lars,
    "NONE": _frozen,
}


def convert(arguments: Arguments) -> Optimizer:
    """Returns the optimizer that the arguments describe, and takes those that it uses."""
    name = arguments.take("optimizer")
    if isinstance(name, Optimizer):
        raise TypeError("optimizer must be one of FBGEMM's. Pass one of jtbe.optim to jtbe.init.")
    return choose("optimizer", name, _CONVERTERS)(arguments)
