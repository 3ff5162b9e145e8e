"""Runs a traced loss again, with a real lookup in place of each lookup call.

The update needs each lookup's ids, which the loss may have computed itself. So they are carried out
through any jit, remat, cond or scan around the lookup, as further results of it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Atom, Equation, Op, Program
from jtbe._src.base.types import Array
from jtbe._src.inputs import raw
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import primitives
from jtbe._src.ops import placeholder
from jtbe._src.ops.placeholder import Source
from jtbe._src.tables.pytree import Tables
from jtbe._src.training import lookup_calls, perturbed_lookup
from jtbe._src.training.perturbed_lookup import Perturbation


class Binding(NamedTuple):
    """Holds what one lookup call is run with: the arguments of `perturbed_lookup.lookup`."""

    tables: Tables
    used: set[int]
    perturbation: Perturbation


class Replayed(NamedTuple):
    """Holds the results of a program or an equation, and what its lookup calls looked up."""

    outputs: list[Array]
    id_batches: list[tuple[IdBatch, ...]]  # Those of each lookup call, in order.


def replay(program: Program, args: Sequence[Array], bindings: Sequence[Binding]) -> Replayed:
    """Runs a traced program on `args`, with one binding for each of its lookup calls, in order."""
    jaxpr, constants = jax_compat.jaxpr_and_constants(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def values_of(atoms: Sequence[Atom]) -> list[Array]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    id_batches = []
    remaining = iter(bindings)
    for eqn in jaxpr.eqns:
        outputs: Sequence[Array]
        if calls := lookup_calls.in_equation(eqn):
            replayed = _replay_equation(eqn, values_of(eqn.invars), _take(remaining, len(calls)))
            outputs = replayed.outputs
            id_batches += replayed.id_batches
        else:
            outputs = jax_compat.evaluate_equation(jaxpr, eqn, values)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return Replayed(values_of(jaxpr.outvars), id_batches)


def _take(bindings: Iterator[Binding], count: int) -> list[Binding]:
    return list(itertools.islice(bindings, count))


def _replay_equation(eqn: Equation, args: list[Array], bindings: list[Binding]) -> Replayed:
    """Runs an equation that is a lookup call, or encloses some."""
    if eqn.primitive is placeholder.lookup_call_p:
        return _replay_lookup_call(eqn, args, bindings[0])
    return _RULES[jax_compat.op_kind(eqn)](eqn, args, bindings)


def _replay_lookup_call(eqn: Equation, args: list[Array], binding: Binding) -> Replayed:
    """Runs a real lookup, and does to it what the loss did to its tables."""
    source: Source = eqn.params["source"]
    stand_ins, _, id_batches = placeholder.operands_of(eqn, args)
    perturbation = None if source.is_stopped else binding.perturbation
    outputs = perturbed_lookup.lookup(binding.used, binding.tables, id_batches, perturbation)
    for dtype in source.roundings:
        outputs = tuple(output.astype(dtype).astype(output.dtype) for output in outputs)
    if source.is_gated:
        is_stopped = stand_ins[0][..., 0, 0] != 0
        id_batches = tuple(_padded_where(is_stopped, id_batch) for id_batch in id_batches)
    return Replayed(list(outputs), [id_batches])


def _padded_where(is_stopped: Array, id_batch: IdBatch) -> IdBatch:
    """Returns an id batch that trains nothing where `is_stopped`, which has one axis per vmap."""
    is_stopped = jnp.expand_dims(is_stopped, range(is_stopped.ndim, id_batch.ids.ndim))
    return dataclasses.replace(id_batch, ids=raw.padded_where(is_stopped, id_batch.ids))


def _replay_jit(eqn: Equation, args: list[Array], bindings: list[Binding]) -> Replayed:
    """Runs a jitted function inline."""
    return replay(jax_compat.called_program(eqn), args, bindings)


def _replay_remat(eqn: Equation, args: list[Array], bindings: list[Binding]) -> Replayed:
    """Runs a `jax.checkpoint`, and saves its lookups' outputs whatever its policy says."""
    policy = jax_compat.remat_policy(eqn) or jax.checkpoint_policies.nothing_saveable

    def is_saved(primitive: core.Primitive, *operand_types: object, **params: object) -> object:
        # To repeat a lookup JAX would save its table, and in a cond or scan that is a copy.
        if primitive is primitives.lookup.primitive:
            return True
        return policy(primitive, *operand_types, **params)

    def run(*args: Array) -> Replayed:
        return replay(jax_compat.called_program(eqn), args, bindings)

    program, shapes = jax.make_jaxpr(run, return_shape=True)(*args)
    results = jax_compat.call_in_remat(eqn, program, args, is_saved)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _replay_cond(eqn: Equation, args: list[Array], bindings: list[Binding]) -> Replayed:
    """Runs a cond. Each branch returns padding as the ids of the other branches' lookup calls."""
    programs = jax_compat.cond_branches(eqn)
    calls = [lookup_calls.find(program) for program in programs]
    remaining = iter(bindings)
    bindings_by_branch = [_take(remaining, len(branch_calls)) for branch_calls in calls]

    def run_branch(taken: int, *operands: Array) -> Replayed:
        replayed = replay(programs[taken], operands, bindings_by_branch[taken])
        id_batches = []
        for branch, branch_calls in enumerate(calls):
            if branch == taken:
                id_batches += replayed.id_batches
            else:
                id_batches += [call.padding() for call in branch_calls]
        return Replayed(replayed.outputs, id_batches)

    index, *operands = args
    branches = [functools.partial(run_branch, taken) for taken in range(len(programs))]
    return jax.lax.switch(index, branches, *operands)


def _replay_scan(eqn: Equation, args: list[Array], bindings: list[Binding]) -> Replayed:
    """Runs a scan. Each iteration takes one slice of the perturbations, and the ids are stacked."""
    scan = jax_compat.as_scan(eqn)
    constants, first_carry, scanned = scan.split(args)

    def iteration(
        carry: list[Array], sliced: tuple[list[Array], list[Perturbation]]
    ) -> tuple[list[Array], Replayed]:
        slices, perturbations = sliced
        sliced_bindings = [
            binding._replace(perturbation=perturbation)
            for binding, perturbation in zip(bindings, perturbations, strict=True)
        ]
        outputs, id_batches = replay(scan.body, [*constants, *carry, *slices], sliced_bindings)
        return outputs[: scan.num_carried], Replayed(outputs[scan.num_carried :], id_batches)

    last_carry, stacked = jax.lax.scan(
        iteration,
        first_carry,
        (scanned, [binding.perturbation for binding in bindings]),
        length=scan.length,
        reverse=scan.reverse,
        unroll=scan.unroll,
    )
    return Replayed([*last_carry, *stacked.outputs], stacked.id_batches)


_RULES = {
    Op.JIT: _replay_jit,
    Op.REMAT: _replay_remat,
    Op.COND: _replay_cond,
    Op.SCAN: _replay_scan,
}
