"""Finds what a loss does to its tables before it looks them up.

The loss is traced on stand-ins: `Tables` whose every leaf is one zero, `[1, 1]`. This module
follows those leaves through the traced program. A lookup can honour a `stop_gradient`, a cast and a
move between devices. Anything else would have to be done to the whole table, so it raises. Even a
factor is refused, since the loss may have computed it from the stand-in's shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Atom, Equation, Op, Program
from jtbe._src.layout.structure import Layout
from jtbe._src.ops import placeholder
from jtbe._src.ops.placeholder import Source
from jtbe._src.tables.pytree import STAND_IN_SHAPE, Tables
from jtbe._src.training.dataflow import Rewritten
from jtbe._src.training.parameter_flow import (
    Computed,
    Fact,
    Gradient,
    Parameter,
    ParameterFlow,
    Uniform,
)

_LEAVE_OUT = (
    "leave the tables out, with jtbe.dense_params, nnx.Param or "
    "is_leaf=lambda x: isinstance(x, jtbe.Tables)"
)


class _StandInFlow(ParameterFlow):
    """Follows the tables' stand-ins, and gives each lookup call its `Source`.

    A stand-in's own axes are its last two, and `vmap` adds others in front.

    Where a gradient is stopped only at times, the lookup must learn at run time whether it was. So
    each `stop_gradient` is replaced by an operation that turns the stand-in's zero into a one.
    """

    def keeps_values(self, eqn: Equation) -> bool:
        before, after = jax_compat.shape_of(eqn.invars[0]), jax_compat.shape_of(eqn.outvars[0])
        last_two_axes = len(after) - 2, len(after) - 1
        return jax_compat.op_axis_map(eqn)[-2:] == last_two_axes and before[-2:] == after[-2:]

    def is_uniform(self, condition: Atom, fact: Fact | None) -> bool:
        if fact is None:
            return jax_compat.shape_of(condition) == ()
        return isinstance(fact, Uniform)

    def results(self, eqn: Equation, facts: list[Fact | None]) -> list[Fact | None]:
        """Returns the facts of an equation's outputs, which `parameter_flow.py` defines.

        Beyond the general rules, it notes the conditions that are the same over a whole table, and
        the results that would need a table's real shape or derivative.
        """
        kind = jax_compat.op_kind(eqn)
        if kind is Op.BROADCAST and facts[0] is None:
            rank = len(jax_compat.shape_of(eqn.outvars[0]))
            varies_in_a_table = any(axis >= rank - 2 for axis in jax_compat.op_axis_map(eqn))
            return [None if varies_in_a_table else Uniform()]
        if kind in (Op.BROADCAST, Op.TRANSPOSE) and isinstance(facts[0], Uniform):
            return [Uniform() if self.keeps_values(eqn) else None]
        if eqn.primitive is placeholder.derivative_p and eqn.params["of_tables"]:
            return [Computed(eqn.params["layout"], "differentiates", is_meaningless=True)]
        results = super().results(eqn, facts)
        if kind in (Op.ARITHMETIC, Op.BROADCAST) and isinstance(results[0], Computed):
            return [_stretched(eqn, facts) or results[0]]
        return results

    def apply(self, eqn: Equation, facts: list[Fact | None]) -> Rewritten[Fact]:
        if eqn.primitive is placeholder.lookup_call_p:
            return [self._with_source(eqn, facts)], [None] * len(eqn.outvars)
        results = self.results(eqn, facts)
        if jax_compat.op_kind(eqn) is Op.STOP_GRADIENT and isinstance(facts[0], Parameter):
            return [jax_compat.ones_equation(eqn)], results
        if any(isinstance(fact, Computed) for fact in results):
            return _reading_zeros(eqn, facts), results
        return [eqn], results

    def branch_on(self, fact: Fact | None) -> None:
        self.check_use(fact)

    def check_use(self, fact: Fact | None) -> None:
        """Raises or warns if the loss's results depend on a computation with stand-ins."""
        if not isinstance(fact, Computed):
            return
        if fact.is_meaningless:
            raise ValueError(
                f"the loss {fact.cause} tables {fact.layout}, whose rows only a lookup can read "
                f"there. Work on the lookup's output, and {_LEAVE_OUT}."
            )
        self.warn(
            f"the loss computes with the leaves of tables {fact.layout}, which read as zeros "
            "there, so a penalty or a norm over all parameters leaves the tables out. Penalize the "
            f"lookup's output, or give their optimizer a weight_decay, and {_LEAVE_OUT}."
        )

    def _with_source(self, eqn: Equation, facts: list[Fact | None]) -> Equation:
        """Returns a lookup call that knows its `Source`. Raises if it can have none."""
        indices = placeholder.operands_of(eqn, range(len(facts)))
        for index in jax.tree.leaves(indices.id_batches):
            self.check_use(facts[index])
        sources = {_source_of(facts[index], eqn.params["layout"]) for index in indices.stand_ins}
        if len(sources) > 1:
            features = [name for id_batch in indices.id_batches for name in id_batch.features]
            raise ValueError(
                "the loss stops or casts only some of the tables that it looks up together, for "
                f"features {features}. Treat the whole Tables alike, and apply that to the output "
                "of those features."
            )
        return eqn.replace(params={**eqn.params, "source": sources.pop()})


def _stretched(eqn: Equation, facts: list[Fact | None]) -> Computed | None:
    """Returns the fact of an equation's result, if it stretches a stand-in to another shape."""
    if jax_compat.shape_of(eqn.outvars[0])[-2:] == STAND_IN_SHAPE:
        return None
    for operand, fact in zip(eqn.invars, facts, strict=True):
        if jax_compat.shape_of(operand) == STAND_IN_SHAPE and isinstance(
            fact, Parameter | Computed
        ):
            cause = "combines arrays of a table's shape with"
            return Computed(fact.layout, cause, is_meaningless=True)
    return None


def _reading_zeros(eqn: Equation, facts: list[Fact | None]) -> list[Equation]:
    """Returns equations in which `eqn` reads a stopped stand-in as zero, like any other."""
    zeroing, operands = [], list(eqn.invars)
    for i, fact in enumerate(facts):
        if isinstance(fact, Parameter) and fact.gradient != Gradient.FLOWS:
            zeroing.append(jax_compat.zeros_equation(eqn, operands[i]))
            operands[i] = zeroing[-1].outvars[0]
    return [*zeroing, eqn.replace(invars=operands)] if zeroing else [eqn]


def _source_of(fact: Fact | None, layout: Layout) -> Source:
    """Returns the source of a stand-in that is looked up. Raises if no lookup can honour it."""
    if isinstance(fact, Parameter) and fact.gradient != Gradient.CUSTOM:
        return Source(
            collection=fact.collection,
            is_stopped=fact.gradient == Gradient.STOPPED,
            is_gated=fact.gradient == Gradient.SOMETIMES_STOPPED,
            roundings=fact.roundings,
        )
    if isinstance(fact, Parameter):
        cause = "applies a custom_vjp or custom_jvp to"
    elif isinstance(fact, Computed):
        cause = fact.cause
    else:
        cause = "replaces the leaves of"
    raise ValueError(
        f"the loss {cause} tables {layout} and then looks them up. Only stop_gradient and a cast "
        "to a float of 16 bits or more can be applied to whole tables. Apply the rest to the "
        f"lookup's output, and {_LEAVE_OUT}."
    )


class _SentinelFlow(ParameterFlow):
    """Follows the one dense parameter of each embedding module, which shows what was done to all.

    The tables are no `nnx.Param`, and are outside Linen's "params". A loss that stops or changes
    all of those may well mean the tables too, so it gets a warning.
    """

    def apply(self, eqn: Equation, facts: list[Fact | None]) -> Rewritten[Fact]:
        if eqn.primitive is placeholder.lookup_call_p:
            self._check_sentinel(eqn, facts)
            return [eqn], [None] * len(eqn.outvars)
        if eqn.primitive is placeholder.derivative_p and not eqn.params["of_tables"]:
            self._warn_that_loss("differentiates", eqn.params["layout"])
        return [eqn], self.results(eqn, facts)

    def _check_sentinel(self, eqn: Equation, facts: list[Fact | None]) -> None:
        """Warns if the loss has done more to a lookup call's sentinel than to its tables."""
        sentinel = placeholder.operands_of(eqn, facts).sentinel
        source: Source = eqn.params["source"]
        if isinstance(sentinel, Parameter):
            allowed = Gradient.SOMETIMES_STOPPED if source.is_gated else Gradient.FLOWS
            if sentinel.gradient > allowed and not source.is_stopped:
                self._warn_that_loss("stops or changes the gradient of", eqn.params["layout"])
        elif sentinel is not None:
            self._warn_that_loss("changes", eqn.params["layout"])

    def _warn_that_loss(self, cause: str, layout: Layout) -> None:
        self.warn(
            f"the loss {cause} the parameters of an EmbeddingBag, but not its tables {layout}, "
            "which are no nnx.Param and lie outside Linen's 'params'. If it means the tables too, "
            "it must do that to the whole model or to all its variables. If not, leave out the "
            "module's parameter 'sentinel' as well."
        )


class Followed(NamedTuple):
    """Holds a traced loss whose lookup calls know their sources."""

    program: Program
    warnings: list[str]
    # For each output that is still a leaf of a stand-in, its collection. Otherwise it has None.
    collections: list[int | None]


def follow(program: Program, dense: Sequence[ArrayLike], collections: Sequence[Tables]) -> Followed:
    """Finds the `Source` of each lookup call in a traced loss.

    Args:
      program: it takes the dense parameters, and then the leaves of each collection's stand-in.
      dense: the leaves of the dense parameters.
      collections: the tables in the loss's first argument.

    Raises:
      ValueError: if a lookup cannot honour what the loss did to its tables, or the loss's results
        depend on the tables' rows in any other way.
    """
    stand_ins = []
    for collection, tables in enumerate(collections):
        num_leaves = len(jax.tree.leaves(tables))
        stand_ins += [Parameter(tables.layout, collection, leaf) for leaf in range(num_leaves)]
    stand_in_flow = _StandInFlow()
    program, outputs = stand_in_flow.run(program, [None] * len(dense) + stand_ins)
    for fact in outputs:
        stand_in_flow.check_use(fact)

    # Any scalar may be a sentinel. A lookup call's operands show which are.
    scalars = [
        Parameter(layout=None, collection=0, leaf=leaf) if jnp.ndim(value) == 0 else None
        for leaf, value in enumerate(dense)
    ]
    sentinel_flow = _SentinelFlow()
    if any(scalars):
        sentinel_flow.run(program, scalars + [None] * len(stand_ins))
    return Followed(
        program,
        warnings=stand_in_flow.warnings + sentinel_flow.warnings,
        collections=[fact.collection if isinstance(fact, Parameter) else None for fact in outputs],
    )
