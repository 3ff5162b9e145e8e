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
from jtbe._src.inputs.csr import Part
from jtbe._src.kernels import primitives
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.ops import lookup_vjp
from jtbe._src.ops.lookup_vjp import Tap
from jtbe._src.ops.placeholder import site_p
from jtbe._src.tables.pytree import Tables

Parts = tuple[Part, ...]


class Site(NamedTuple):
    """One run of a lookup. A scan's runs are one site, with a leading axis."""

    layout: Layout
    collection: int
    parts: Parts  # Of shapes.
    token: tuple[int, ...]  # A shape.

    def tap(self) -> Tap:
        layout, token = self.layout, jnp.zeros(self.token, jnp.float32)
        shapes = [part.output_shape(layout) for part in self.parts]
        outputs = tuple(jnp.zeros(shape, layout.lookup_dtype) for shape in shapes)
        outputs = spmd.like_parts(layout, self.parts, outputs)
        return Tap(outputs, spmd.typed(layout.grid, jax.P(), token))

    def padding(self) -> Parts:
        """Inputs that touch nothing, for a branch that was not taken."""
        empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.parts)
        parts = [dataclasses.replace(part, ids=part.ids - 1) for part in empty]
        return spmd.like_parts(self.layout, parts, parts)

    def repeated(self, length: int) -> "Site":
        def stack(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((length, *x.shape), x.dtype)

        return self._replace(parts=jax.tree.map(stack, self.parts), token=(length, *self.token))


def _sites_of(eqn: Any) -> list[Site]:
    if eqn.primitive is site_p:
        shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
        _, _, parts = eqn.params["tree"].unflatten(shapes)
        # A site has no source if it lies in an operation that is refused below.
        collection = getattr(eqn.params["source"], "collection", -1)
        return [Site(eqn.params["layout"], collection, parts, (1,))]
    sites = [site for inner in jax_compat.inner_programs(eqn) for site in find(inner)]
    name = jax_compat.operation(eqn)
    if sites and name not in _RULES:
        raise ValueError(
            f"feature {sites[0].parts[0].features[0]!r} is looked up inside {name!r}, where "
            "jtbe.value_and_grad cannot collect its gradient. Do the lookup outside, and pass its "
            "output in. (jit, remat, cond, scan and vmap may enclose a lookup.)"
        )
    return [site.repeated(eqn.params["length"]) for site in sites] if name == "scan" else sites


def find(program: Any) -> list[Site]:
    """The sites of a traced program, in order. Raises for one that `replay` cannot reach."""
    return [site for eqn in jax_compat.opened(program)[0].eqns for site in _sites_of(eqn)]


class Probe(NamedTuple):
    """What a site needs to run."""

    tables: Tables
    used: set[int]
    tap: Tap


# Each returns its outputs, and the parts that each of its sites looked up.
Replayed = tuple[Sequence[Any], list[Parts]]


def _take(probes: Iterator[Probe], sites: Sequence[Site]) -> list[Probe]:
    return list(itertools.islice(probes, len(sites)))


def replay(program: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    """Runs a traced program, with a probe for each of its sites."""
    jaxpr, consts = jax_compat.opened(program)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else env[atom] for atom in atoms]

    found: list[Parts] = []
    remaining = iter(probes)
    for eqn in jaxpr.eqns:
        if sites := _sites_of(eqn):
            rule = _RULES[eqn.primitive.name]
            outputs, parts = rule(eqn, read(eqn.invars), _take(remaining, sites))
            found += parts
        else:
            # Through a jaxpr of one equation, which leaves the details of binding it to JAX.
            inputs = list(dict.fromkeys(v for v in eqn.invars if isinstance(v, core.Var)))
            single = jaxpr.replace(constvars=[], invars=inputs, outvars=eqn.outvars, eqns=[eqn])
            outputs = jax.core.eval_jaxpr(single, [], *read(inputs))
        env.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars), found


def _replay_site(eqn: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    ((tables, used, tap),) = probes
    source = eqn.params["source"]
    (gate, *_), _, parts = eqn.params["tree"].unflatten(args)
    outputs = lookup_vjp.read(used, tables, parts, None if source.is_stopped else tap, None)
    for dtype in source.roundings:
        outputs = tuple(y.astype(dtype).astype(y.dtype) for y in outputs)
    if source.is_gated:
        parts = tuple(_padded_where(gate[..., 0, 0] != 0, part) for part in parts)
    return outputs, [parts]


def _padded_where(is_stopped: jax.Array, part: Part) -> Part:
    """Returns a part that trains nothing where `is_stopped`, which has an axis for each vmap."""
    is_stopped = jnp.expand_dims(is_stopped, range(is_stopped.ndim, part.ids.ndim))
    return dataclasses.replace(part, ids=jnp.where(is_stopped, -1, part.ids))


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
    sites = [find(program) for program in programs]
    remaining = iter(probes)

    def branch(index: int, own: Sequence[Probe]) -> Callable[..., Replayed]:
        def run(*args: Any) -> Replayed:
            outputs, found = replay(programs[index], args, own)
            padded = [[site.padding() for site in others] for others in sites]
            padded[index] = found
            return outputs, list(itertools.chain(*padded))

        return run

    branches = [branch(i, _take(remaining, own)) for i, own in enumerate(sites)]
    return jax.lax.switch(args[0], branches, *args[1:])


def _replay_scan(eqn: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    params = eqn.params
    constants, carried = jax_compat.scan_counts(eqn)
    consts, first_x = args[:constants], constants + carried

    def run(carry: Sequence[Any], sliced: Any) -> tuple[Any, Any]:
        xs, taps = sliced
        own = [probe._replace(tap=tap) for probe, tap in zip(probes, taps, strict=True)]
        outputs, found = replay(params["jaxpr"], [*consts, *carry, *xs], own)
        return outputs[:carried], (outputs[carried:], found)

    carry, (ys, found) = jax.lax.scan(
        run,
        list(args[constants:first_x]),
        (args[first_x:], [probe.tap for probe in probes]),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*carry, *ys], found


_RULES = {
    site_p.name: _replay_site,
    "jit": _replay_jit,
    "remat2": _replay_remat,
    "cond": _replay_cond,
    "scan": _replay_scan,
}
