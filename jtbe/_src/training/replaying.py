"""Lookups inside `jtbe.value_and_grad`.

The loss is traced once, on stand-ins that hold no rows, so each lookup leaves only a marker: a
site. `replay` then runs that program with a real lookup at each site, tapped for its cotangent, and
carries the ids out through any jit, remat, cond or scan around it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jtbe._src.base import jax_compat
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import primitives
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.ops import lookup_vjp
from jtbe._src.ops.lookup_vjp import Perturbation
from jtbe._src.ops.placeholder import lookup_call_p
from jtbe._src.tables.pytree import Tables

IdBatches = tuple[IdBatch, ...]


class LookupCall(NamedTuple):
    """One run of a lookup. A scan's runs are one site, with a leading axis."""

    layout: Layout
    collection: int
    id_batches: IdBatches  # Of shapes.
    token: tuple[int, ...]  # A shape.

    def perturbation(self) -> Perturbation:
        layout, token = self.layout, jnp.zeros(self.token, jnp.float32)
        shapes = [id_batch.output_shape(layout) for id_batch in self.id_batches]
        outputs = tuple(jnp.zeros(shape, layout.lookup_dtype) for shape in shapes)
        outputs = spmd.like_id_batches(layout, self.id_batches, outputs)
        return Perturbation(outputs, spmd.typed(layout.mesh_config, jax.P(), token))

    def padding(self) -> IdBatches:
        """Inputs that touch nothing, for a branch that was not taken."""
        empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.id_batches)
        id_batches = [dataclasses.replace(id_batch, ids=id_batch.ids - 1) for id_batch in empty]
        return spmd.like_id_batches(self.layout, id_batches, id_batches)

    def repeated(self, length: int) -> "LookupCall":
        def stack(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((length, *x.shape), x.dtype)

        return self._replace(
            id_batches=jax.tree.map(stack, self.id_batches), token=(length, *self.token)
        )


def _lookup_calls_of(eqn: Any) -> list[LookupCall]:
    if eqn.primitive is lookup_call_p:
        shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
        _, _, id_batches = eqn.params["tree"].unflatten(shapes)
        # A site has no source if it lies in an operation that is refused below.
        collection = getattr(eqn.params["source"], "collection", -1)
        return [LookupCall(eqn.params["layout"], collection, id_batches, (1,))]
    lookup_calls = [
        lookup_call for inner in jax_compat.inner_programs(eqn) for lookup_call in find(inner)
    ]
    name = jax_compat.operation(eqn)
    if lookup_calls and name not in _RULES:
        raise ValueError(
            f"feature {lookup_calls[0].id_batches[0].features[0]!r} is looked up inside {name!r}, where "
            "jtbe.value_and_grad cannot collect its gradient. Do the lookup outside, and pass its "
            "output in. (jit, remat, cond, scan and vmap may enclose a lookup.)"
        )
    return (
        [lookup_call.repeated(eqn.params["length"]) for lookup_call in lookup_calls]
        if name == "scan"
        else lookup_calls
    )


def find(program: Any) -> list[LookupCall]:
    """The sites of a traced program, in order. Raises for one that `replay` cannot reach."""
    return [
        lookup_call
        for eqn in jax_compat.opened(program)[0].eqns
        for lookup_call in _lookup_calls_of(eqn)
    ]


class Probe(NamedTuple):
    """What a site needs to run."""

    tables: Tables
    used: set[int]
    perturbation: Perturbation


# Each returns its outputs, and the parts that each of its sites looked up.
Replayed = tuple[Sequence[Any], list[IdBatches]]


def _take(probes: Iterator[Probe], lookup_calls: Sequence[LookupCall]) -> list[Probe]:
    return list(itertools.islice(probes, len(lookup_calls)))


def replay(program: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    """Runs a traced program, with a probe for each of its sites."""
    jaxpr, consts = jax_compat.opened(program)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else env[atom] for atom in atoms]

    found: list[IdBatches] = []
    remaining = iter(probes)
    for eqn in jaxpr.eqns:
        if lookup_calls := _lookup_calls_of(eqn):
            rule = _RULES[eqn.primitive.name]
            outputs, id_batches = rule(eqn, read(eqn.invars), _take(remaining, lookup_calls))
            found += id_batches
        else:
            # Through a jaxpr of one equation, which leaves the details of binding it to JAX.
            inputs = list(dict.fromkeys(v for v in eqn.invars if isinstance(v, core.Var)))
            single = jaxpr.replace(constvars=[], invars=inputs, outvars=eqn.outvars, eqns=[eqn])
            outputs = jax.core.eval_jaxpr(single, [], *read(inputs))
        env.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars), found


def _replay_lookup_call(eqn: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    ((tables, used, perturbation),) = probes
    source = eqn.params["source"]
    (gate, *_), _, id_batches = eqn.params["tree"].unflatten(args)
    outputs = lookup_vjp.read(
        used, tables, id_batches, None if source.is_stopped else perturbation, None
    )
    for dtype in source.roundings:
        outputs = tuple(y.astype(dtype).astype(y.dtype) for y in outputs)
    if source.is_gated:
        id_batches = tuple(_padded_where(gate[..., 0, 0] != 0, id_batch) for id_batch in id_batches)
    return outputs, [id_batches]


def _padded_where(is_stopped: jax.Array, id_batch: IdBatch) -> IdBatch:
    """Returns a part that trains nothing where `is_stopped`, which has an axis for each vmap."""
    is_stopped = jnp.expand_dims(is_stopped, range(is_stopped.ndim, id_batch.ids.ndim))
    return dataclasses.replace(id_batch, ids=jnp.where(is_stopped, -1, id_batch.ids))


def _replay_jit(eqn: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    return replay(eqn.params["jaxpr"], args, probes)


def _replay_remat(eqn: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    params = eqn.params
    policy = params["policy"] or jax.checkpoint_policies.nothing_saveable

    def saveable(primitive: Any, *avals: Any, **settings: Any) -> Any:
        # To repeat a lookup JAX would save its table, and in a cond or scan that is a copy.
        return primitive is primitives.lookup.primitive or policy(primitive, *avals, **settings)

    # Not jax.checkpoint: under jax_remat3 it takes no such policy, and differentiates the tables.
    body, shapes = jax.make_jaxpr(
        lambda *args: replay(params["jaxpr"], args, probes), return_shape=True
    )(*args)
    settings = jax_compat.remat_params(body, saveable, params["prevent_cse"])
    results = core.primitives.remat_p.bind(*body.consts, *args, **settings)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _replay_cond(eqn: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    programs = eqn.params["branches"]
    lookup_calls = [find(program) for program in programs]
    remaining = iter(probes)

    def branch(index: int, own: Sequence[Probe]) -> Callable[..., Replayed]:
        def run(*args: Any) -> Replayed:
            outputs, found = replay(programs[index], args, own)
            padded = [[lookup_call.padding() for lookup_call in others] for others in lookup_calls]
            padded[index] = found
            return outputs, list(itertools.chain(*padded))

        return run

    branches = [branch(i, _take(remaining, own)) for i, own in enumerate(lookup_calls)]
    return jax.lax.switch(args[0], branches, *args[1:])


def _replay_scan(eqn: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    params = eqn.params
    constants, carried = jax_compat.scan_counts(eqn)
    consts, first_x = args[:constants], constants + carried

    def run(carry: Sequence[Any], sliced: Any) -> tuple[Any, Any]:
        xs, perturbations = sliced
        own = [
            probe._replace(perturbation=perturbation)
            for probe, perturbation in zip(probes, perturbations, strict=True)
        ]
        outputs, found = replay(params["jaxpr"], [*consts, *carry, *xs], own)
        return outputs[:carried], (outputs[carried:], found)

    carry, (ys, found) = jax.lax.scan(
        run,
        list(args[constants:first_x]),
        (args[first_x:], [probe.perturbation for probe in probes]),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*carry, *ys], found


_RULES = {
    lookup_call_p.name: _replay_lookup_call,
    "jit": _replay_jit,
    "remat2": _replay_remat,
    "cond": _replay_cond,
    "scan": _replay_scan,
}
