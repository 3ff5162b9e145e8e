"""Tells what an equation of a jaxpr does. No other file knows JAX's primitives by name."""

import enum
import fnmatch
import functools
from collections.abc import Mapping
from typing import Any

from jax.extend.core import JaxprEqn


class Op(enum.Enum):
    """Lists the kinds of operation that jtbe tells apart. An equation is of exactly one."""

    # These run one inner program, once.
    JIT = enum.auto()
    REMAT = enum.auto()
    PLAIN_CALL = enum.auto()
    CUSTOM_DERIVATIVE = enum.auto()  # A function with a `custom_jvp` or a `custom_vjp`.
    SHARD_MAP = enum.auto()

    COND = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    CALLBACK = enum.auto()  # It calls Python as the program runs.

    # It changes where its operands lie, or when they are computed, and returns the same values.
    MOVE = enum.auto()
    STOP_GRADIENT = enum.auto()
    CAST = enum.auto()
    SELECT = enum.auto()
    ARITHMETIC = enum.auto()  # It takes two arrays, and stretches their axes of size 1.
    ELEMENTWISE = enum.auto()  # The other elementwise functions that initializers commonly use.

    BROADCAST = enum.auto()
    TRANSPOSE = enum.auto()
    RESHAPE = enum.auto()
    SQUEEZE = enum.auto()
    IOTA = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    UPDATE_SLICE = enum.auto()

    CUMULATIVE = enum.auto()
    SORT = enum.auto()
    REDUCE = enum.auto()
    CONTRACT = enum.auto()  # Any other operation that removes an axis: a dot product or an argmax.
    DECOMPOSE = enum.auto()  # It factorizes the matrices in the last two axes.

    RANDOM_BITS = enum.auto()
    RANDOM_GAMMA = enum.auto()
    SPLIT_KEY = enum.auto()
    FOLD_IN = enum.auto()

    OTHER = enum.auto()


# The names of each kind in any supported JAX, as shell patterns. The capitalized ones appear under
# `jax_remat3`. The tests trace an example of each, so they fail if JAX renames one.
NAMES: Mapping[Op, str] = {
    Op.JIT: "jit",
    Op.REMAT: "remat2 RematTraced",
    Op.PLAIN_CALL: "closed_call eval_jaxpr",
    Op.CUSTOM_DERIVATIVE: "custom_jvp_call custom_vjp_call",
    Op.SHARD_MAP: "shard_map",
    Op.COND: "cond",
    Op.SCAN: "scan",
    Op.WHILE: "while",
    Op.CALLBACK: "*callback*",
    Op.MOVE: (
        "copy device_put sharding_constraint layout_constraint reshard pvary all_gather "
        "all_gather_invariant optimization_barrier name CheckpointName"
    ),
    Op.STOP_GRADIENT: "stop_gradient",
    Op.CAST: "convert_element_type",
    Op.SELECT: "select_n",
    Op.ARITHMETIC: "add sub mul div max min",
    Op.ELEMENTWISE: (
        "abs and bitcast_convert_type clamp eq erf erf_inv exp ge gt integer_pow le log log1p lt "
        "ne neg nextafter or rem shift_right_logical sign sqrt tanh"
    ),
    Op.BROADCAST: "broadcast_in_dim",
    Op.TRANSPOSE: "transpose",
    Op.RESHAPE: "reshape tile",
    Op.SQUEEZE: "squeeze",
    Op.IOTA: "iota",
    Op.GATHER: "gather",
    Op.SCATTER: "scatter*",
    Op.UPDATE_SLICE: "dynamic_update_slice",
    Op.CUMULATIVE: "cum*",
    Op.SORT: "sort",
    Op.REDUCE: "reduce*",
    Op.CONTRACT: "dot_general arg*",
    Op.DECOMPOSE: "qr geqrf svd lu",
    Op.RANDOM_BITS: "random_bits",
    Op.RANDOM_GAMMA: "random_gamma",
    Op.SPLIT_KEY: "random_split",
    Op.FOLD_IN: "random_fold_in",
}


def op_name(eqn: JaxprEqn) -> str:
    """Returns JAX's name for what an equation does. It is for messages: compare `op_kind`s."""
    # JAX's newer operations share one primitive, and each is an object in its parameters.
    if "_prim" in eqn.params:
        return type(eqn.params["_prim"]).__name__
    return eqn.primitive.name


def op_params(eqn: JaxprEqn) -> Mapping[str, Any]:
    """Returns the parameters of an equation's operation, wherever this JAX keeps them."""
    if "_prim" in eqn.params:
        return eqn.params["_prim"].params
    return eqn.params


def op_kind(eqn: JaxprEqn) -> Op:
    """Returns the kind of an equation's operation, which is `Op.OTHER` for most."""
    return _kind_of_name(op_name(eqn))


@functools.cache
def _kind_of_name(name: str) -> Op:
    for kind, patterns in NAMES.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return kind
    return Op.OTHER


def op_axis(eqn: JaxprEqn) -> int:
    """Returns the axis along which an iota, a sort or a cumulative operation runs."""
    return eqn.params["axis" if op_kind(eqn) is Op.CUMULATIVE else "dimension"]


def op_axis_map(eqn: JaxprEqn) -> tuple[int, ...]:
    """Returns where a broadcast puts each axis of its operand, or a transpose's permutation."""
    name = "permutation" if op_kind(eqn) is Op.TRANSPOSE else "broadcast_dimensions"
    return tuple(eqn.params[name])
