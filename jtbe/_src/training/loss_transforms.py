"""Finds what a loss does to its tables before it looks them up.

The loss is traced on stand-ins: `Tables` whose every leaf is one zero, `[1, 1]`. This module
follows those leaves through the traced program. A lookup can honour a `stop_gradient`, a cast and a
move between devices. Anything else would have to be done to the whole table, so it raises. Even a
factor is refused, since the loss may have computed it from the stand-in's shape.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Fact, Rewritten
from jtbe._src.layout.structure import Layout
from jtbe._src.ops import placeholder
from jtbe._src.ops.placeholder import Source
from jtbe._src.tables.pytree import STAND_IN_SHAPE, Tables

# The operations that change where an array lies, or how it is scheduled, and not what it holds.
MOVES = {
    *["copy", "device_put", "sharding_constraint", "layout_constraint", "reshard", "pvary"],
    *["all_gather", "all_gather_invariant", "optimization_barrier", "name", "CheckpointName"],
}
_BROADCASTING = frozenset(["add", "sub", "mul", "div", "max", "min", "broadcast_in_dim"])
_ROUNDED = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)
_EXACT = jnp.dtype(jnp.float32), jnp.dtype(jnp.float64)

_LEAVE_OUT = (
    "leave the tables out, with jtbe.dense_params, nnx.Param or "
    "is_leaf=lambda x: isinstance(x, jtbe.Tables)"
)


class _Gradient(enum.IntEnum):
    """What happens to a gradient on its way back to a parameter."""

    FLOWS = 0
    SOMETIMES_STOPPED = 1
    STOPPED = 2
    CUSTOM = 3


class _Parameter(NamedTuple):
    """The fact of a variable that still holds one of the loss's parameters."""

    layout: Layout | None  # Of its tables. None for a dense parameter.
    collection: int
    leaf: int
    gradient: _Gradient = _Gradient.FLOWS
    roundings: tuple[Any, ...] = ()  # The 16-bit types that it has been cast to.


class _Computed(NamedTuple):
    """The fact of a variable that was computed from a parameter."""

    layout: Layout | None
    cause: str  # What was done first, as a phrase that can follow "the loss".
    # A sum or a norm of stand-ins is zero, which leaves the tables out, as some losses intend.
    # Other results mean nothing.
    is_meaningless: bool = False


# The fact of a condition that is the same for every element of a stand-in, whatever its shape.
_UNIFORM = "uniform"


def _computed(facts: Sequence[Fact], cause: str) -> _Computed | None:
    """Returns the fact of a result that depends on these variables."""
    found = [
        _Computed(fact.layout, cause) if isinstance(fact, _Parameter) else fact
        for fact in facts
        if isinstance(fact, _Parameter | _Computed)
    ]
    return max(found, key=lambda fact: fact.is_meaningless, default=None)


class _Parameters(jax_compat.Dataflow):
    """Follows parameters through the operations that leave their values alone."""

    def __init__(self) -> None:
        self.warnings: dict[str, None] = {}

    def keeps_values(self, eqn: Any) -> bool:
        """Returns whether a broadcast or a transpose only arranges copies, as vmap's do."""
        return True

    def is_uniform(self, condition: Any, fact: Fact) -> bool:
        """Returns whether a condition chooses between whole parameters."""
        return True

    def join(self, a: Fact, b: Fact) -> Fact:
        are_parameters = isinstance(a, _Parameter) and isinstance(b, _Parameter)
        if are_parameters and a._replace(gradient=b.gradient) == b:
            is_custom = _Gradient.CUSTOM in (a.gradient, b.gradient)
            mixed = _Gradient.CUSTOM if is_custom else _Gradient.SOMETIMES_STOPPED
            return a if a == b else a._replace(gradient=mixed)
        # An earlier cause goes first, so that a loop's facts settle.
        ordered = sorted([a, b], key=lambda fact: not isinstance(fact, _Computed))
        return _computed(ordered, "chooses at run time what stands for")

    def of_result(self, eqn: Any, fact: Fact) -> Fact:
        if isinstance(fact, _Parameter) and eqn.primitive.name.startswith("custom_"):
            return fact._replace(gradient=_Gradient.CUSTOM)
        return fact

    def _kept(self, eqn: Any, facts: list[Fact]) -> Fact:
        """Returns the fact of the one output of an equation, if that is still a parameter."""
        name = jax_compat.operation(eqn)
        if name == "select_n" and self.is_uniform(eqn.invars[0], facts[0]):
            chosen = facts[1]
            for other in facts[2:]:
                chosen = self.join(chosen, other)
            return chosen if isinstance(chosen, _Parameter) else None
        if not isinstance(fact := facts[0], _Parameter):
            return None
        if name == "stop_gradient":
            return fact._replace(gradient=_Gradient.STOPPED)
        if name in ("broadcast_in_dim", "transpose") and self.keeps_values(eqn):
            return fact
        if name == "convert_element_type":
            dtype = eqn.params["new_dtype"]
            if dtype in _EXACT or dtype in fact.roundings:
                return fact
            if dtype in _ROUNDED:
                return fact._replace(roundings=(*fact.roundings, dtype))
        return None

    def outputs(self, eqn: Any, facts: list[Fact]) -> list[Fact]:
        """Returns the facts of the outputs of an equation that is no lookup."""
        name = jax_compat.operation(eqn)
        if not any(facts):
            return [None] * len(eqn.outvars)
        if name in MOVES:
            return facts
        if kept := self._kept(eqn, facts):
            return [kept]
        cause = f"applies {name!r} to"
        if name == "convert_element_type":
            cause = f"makes a {eqn.params['new_dtype']} copy of"
        return [_computed(facts, cause)] * len(eqn.outvars)


class _StandIns(_Parameters):
    """Follows the tables, and gives each lookup its `Source`.

    Where a gradient is stopped only at times, the lookup must learn at run time whether it was. So
    each `stop_gradient` is replaced by an operation that turns the stand-in's zero into a one.
    """

    def keeps_values(self, eqn: Any) -> bool:
        before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        axes = eqn.params.get("broadcast_dimensions", eqn.params.get("permutation"))
        return tuple(axes[-2:]) == (len(after) - 2, len(after) - 1) and before[-2:] == after[-2:]

    def is_uniform(self, condition: Any, fact: Fact) -> bool:
        return fact == _UNIFORM or (fact is None and condition.aval.ndim == 0)

    def outputs(self, eqn: Any, facts: list[Fact]) -> list[Fact]:
        name = eqn.primitive.name
        if name == "broadcast_in_dim" and facts[0] is None:
            rank = eqn.outvars[0].aval.ndim
            varies = any(axis >= rank - 2 for axis in eqn.params["broadcast_dimensions"])
            return [None if varies else _UNIFORM]
        if name in ("broadcast_in_dim", "transpose") and facts[0] == _UNIFORM:
            return [_UNIFORM if self.keeps_values(eqn) else None]
        if eqn.primitive is placeholder.derivative_p and eqn.params["of_tables"]:
            return [_Computed(eqn.params["layout"], "differentiates", is_meaningless=True)]
        results = super().outputs(eqn, facts)
        if name in _BROADCASTING and isinstance(results[0], _Computed):
            shape = eqn.outvars[0].aval.shape
            for operand, fact in zip(eqn.invars, facts, strict=True):
                is_stretched = operand.aval.shape == STAND_IN_SHAPE != shape[-2:]
                if is_stretched and isinstance(fact, _Parameter | _Computed):
                    cause = "combines arrays of a table's shape with"
                    return [_Computed(fact.layout, cause, is_meaningless=True)]
        return results

    def apply(self, eqn: Any, facts: list[Fact]) -> Rewritten:
        if eqn.primitive is placeholder.lookup_call_p:
            return [self._with_source(eqn, facts)], [None] * len(eqn.outvars)
        results = self.outputs(eqn, facts)
        if eqn.primitive.name == "stop_gradient" and isinstance(facts[0], _Parameter):
            return [eqn.replace(primitive=jax.lax.integer_pow_p, params={"y": 0})], results
        if any(isinstance(fact, _Computed) for fact in results):
            return self._on_zeros(eqn, facts), results
        return [eqn], results

    def _on_zeros(self, eqn: Any, facts: list[Fact]) -> list[Any]:
        """Returns equations in which this one reads a stopped stand-in as zero, like any other."""
        eqns, operands = [], list(eqn.invars)
        for i, (old, fact) in enumerate(zip(eqn.invars, facts, strict=True)):
            if isinstance(fact, _Parameter) and fact.gradient != _Gradient.FLOWS:
                operands[i] = core.Var(old.aval)
                zero = {"invars": [old, old], "outvars": [operands[i]], "effects": core.no_effects}
                eqns.append(eqn.replace(primitive=jax.lax.sub_p, params={}, **zero))
        return [*eqns, eqn.replace(invars=operands)] if eqns else [eqn]

    def _with_source(self, eqn: Any, facts: list[Fact]) -> Any:
        weights, _, id_batches = eqn.params["tree"].unflatten(range(len(facts)))
        for index in jax.tree.leaves(id_batches):
            self.use(facts[index])
        first, *others = (self._looked_up(facts[index], eqn) for index in weights)
        source = self._source(first)
        if any(self._source(other) != source for other in others):
            raise ValueError(
                f"the loss stops or casts only some of the tables that it looks up together, for "
                f"features {[f for id_batch in id_batches for f in id_batch.features]}. Treat the whole Tables "
                "alike, and apply that to the output of those features."
            )
        return eqn.replace(params={**eqn.params, "source": source})

    def _source(self, fact: _Parameter) -> Source:
        is_stopped = fact.gradient == _Gradient.STOPPED
        is_gated = fact.gradient == _Gradient.SOMETIMES_STOPPED
        return Source(fact.collection, is_stopped, is_gated, fact.roundings)

    def _looked_up(self, fact: Fact, eqn: Any) -> _Parameter:
        if isinstance(fact, _Parameter) and fact.gradient != _Gradient.CUSTOM:
            return fact
        cause = "replaces the leaves of"
        if isinstance(fact, _Parameter | _Computed):
            cause = getattr(fact, "cause", "applies a custom_vjp or custom_jvp to")
        raise ValueError(
            f"the loss {cause} tables {eqn.params['layout']} and then looks them up. Only "
            "stop_gradient and a cast to a float of 16 bits or more can be applied to whole "
            f"tables. Apply the rest to the lookup's output, and {_LEAVE_OUT}."
        )

    def use(self, fact: Fact) -> None:
        """Receives the fact of a variable that the loss's results depend on."""
        if not isinstance(fact, _Computed):
            return
        layout = fact.layout
        if fact.is_meaningless:
            raise ValueError(
                f"the loss {fact.cause} tables {layout}, whose rows only a lookup can read there. "
                f"Work on the lookup's output, and {_LEAVE_OUT}."
            )
        self.warnings[
            f"the loss computes with the leaves of tables {layout}, which read as zeros there, so "
            "a penalty or a norm over all parameters leaves the tables out. Penalize the lookup's "
            f"output, or give their optimizer a weight_decay, and {_LEAVE_OUT}."
        ] = None

    def branch_on(self, fact: Fact) -> None:
        self.use(fact)


class _Sentinels(_Parameters):
    """Follows the one dense parameter of each embedding module, which shows what was done to all.

    The tables are no `nnx.Param`, and are outside Linen's "params". A loss that stops or changes
    all of those may well mean the tables too.
    """

    def apply(self, eqn: Any, facts: list[Fact]) -> Rewritten:
        if eqn.primitive is placeholder.derivative_p and not eqn.params["of_tables"]:
            self._warn("differentiates", eqn.params["layout"])
        if eqn.primitive is not placeholder.lookup_call_p:
            return [eqn], self.outputs(eqn, facts)
        _, index, _ = eqn.params["tree"].unflatten(range(len(facts)))
        fact, source = None if index is None else facts[index], eqn.params["source"]
        if isinstance(fact, _Parameter):
            allowed = _Gradient.SOMETIMES_STOPPED if source.is_gated else _Gradient.FLOWS
            if fact.gradient > allowed and not source.is_stopped:
                self._warn("stops or changes the gradient of", eqn.params["layout"])
        elif fact is not None:
            self._warn("changes", eqn.params["layout"])
        return [eqn], [None] * len(eqn.outvars)

    def _warn(self, cause: str, layout: Any) -> None:
        self.warnings[
            f"the loss {cause} the parameters of an EmbeddingBag, but not its tables {layout}, "
            "which are no nnx.Param and lie outside Linen's 'params'. If it means the tables too, "
            "it must do that to the whole model or to all its variables. If not, leave out the "
            "module's parameter 'sentinel' as well."
        ] = None


class Followed(NamedTuple):
    """A traced loss whose lookups know their tables."""

    program: Any
    warnings: list[str]
    # For each output that still is a leaf of a stand-in, its collection. Otherwise None.
    collections: list[int | None]


def follow(program: Any, dense: Sequence[Any], tables: Sequence[Tables]) -> Followed:
    """Raises unless every lookup of a traced loss can honour what the loss did to its tables.

    Args:
      program: it takes the dense parameters, and then the leaves of each collection's stand-in.
      dense: the dense parameters.
      tables: the collections.
    """
    leaves = [
        _Parameter(own.layout, collection, leaf)
        for collection, own in enumerate(tables)
        for leaf in range(len(jax.tree.leaves(own)))
    ]
    stand_ins = _StandIns()
    program, results = stand_ins.run(program, [*[None] * len(dense), *leaves])
    for fact in results:
        stand_ins.use(fact)

    sentinels = _Sentinels()
    scalars = [_Parameter(None, 0, i) if jnp.ndim(x) == 0 else None for i, x in enumerate(dense)]
    if any(scalars):
        sentinels.run(program, [*scalars, *[None] * len(leaves)])
    collections = [fact.collection if isinstance(fact, _Parameter) else None for fact in results]
    return Followed(program, [*stand_ins.warnings, *sentinels.warnings], collections)
