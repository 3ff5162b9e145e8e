"""Lookups inside `jtbe.value_and_grad`.

The loss is traced once, on stand-ins that hold no rows, so each lookup leaves only a marker: a
site. `replay` then runs that program with a real lookup at each site, tapped for its cotangent, and
carries the ids out through any jit, remat, cond or scan around it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jtbe import _autodiff, _descriptors, _jaxprs, _kernels
from jtbe._autodiff import Tap
from jtbe._layout import Layout
from jtbe._mesh import spmd
from jtbe._parts import Part
from jtbe._tables import Tables

Parts = tuple[Part, ...]


class Source(NamedTuple):
    """The tables that a site reads, and what the loss has done to them."""

    collection: int
    is_stopped: bool
    # Whether they are stopped only at times: where the site's stand-in holds a one.
    is_gated: bool
    roundings: tuple[Any, ...]  # The 16-bit types that they were cast to.


# Its operands are the leaves of (the stand-in of each stack's weight, the sentinel, the parts).
site_p = core.Primitive("jtbe_site")
site_p.multiple_results = True

# An identity that marks a derivative by the tables or by a sentinel, which the loss itself takes.
derivative_p = core.Primitive("jtbe_derivative")


def mark(stand_in: Tables, parts: Parts, sentinel: Any) -> Sequence[Any]:
    """Leaves a site in the traced loss, and returns each part's output."""
    layout = stand_in.layout
    weights = [stand_in.stacks[key]["weight"] for key in _descriptors.stacks_read(layout, parts)]
    leaves, tree = jax.tree.flatten((weights, sentinel, parts))
    return site_p.bind(*leaves, layout=layout, tree=tree, source=None)


@site_p.def_abstract_eval
def _outputs(*avals: Any, layout: Layout, tree: Any, source: Source | None) -> list[Any]:
    outputs = []
    _, _, parts = tree.unflatten(avals)
    for part in parts:
        # It lies on a mesh as its ids do.
        shape, sharding = part.output_shape(layout), part.ids.sharding
        spec = [*sharding.spec[: part.ids.ndim - part.pooled], None, None][: len(shape)]
        sharding = sharding.update(spec=jax.P(*spec))
        like = {"dtype": layout.lookup_dtype, "weak_type": False, "sharding": sharding}
        outputs.append(part.ids.update(shape=shape, **like))
    return outputs


def _batch(leaves: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
    size = _kernels.batch_size(leaves, axes)
    outputs = site_p.bind(*_kernels.batch_first(leaves, axes, size), **params)
    return outputs, [0] * len(outputs)


def _escaped(*args: Any, **params: Any) -> NoReturn:
    raise ValueError(
        "these tables came from inside jtbe.value_and_grad, and can be looked up only in its loss. "
        "Use the ones that you passed to it."
    )


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    """Gives zeros with a mark. The loss may go on as long as it never uses them."""
    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    of_tables, of_sentinel, of_parts = map(jax.tree.leaves, params["tree"].unflatten(given))
    if of_parts:
        raise ValueError(
            "the loss of jtbe.value_and_grad cannot itself differentiate a lookup's per-id "
            "weights. Do the lookup first, and differentiate what follows it."
        )
    outputs = site_p.bind(*primals, **params)
    if not (of_tables or of_sentinel):
        return outputs, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    first, *others = (tangent.sum(dtype=jnp.float32) for tangent in of_tables or of_sentinel)
    marked = derivative_p.bind(
        sum(others, first), layout=params["layout"], of_tables=bool(of_tables)
    )
    return outputs, [jnp.zeros_like(y) * marked.astype(y.dtype) for y in outputs]


batching.primitive_batchers[site_p] = _batch
ad.primitive_jvps[site_p] = _jvp
site_p.def_impl(_escaped)
mlir.register_lowering(site_p, _escaped)

derivative_p.def_impl(lambda x, **params: x)
derivative_p.def_abstract_eval(lambda x, **params: x)
mlir.register_lowering(derivative_p, lambda context, x, **params: [x])
batching.defvectorized(derivative_p)
ad.deflinear2(derivative_p, lambda y, x, **params: [derivative_p.bind(y, **params)])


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
    sites = [site for inner in _jaxprs.inner_programs(eqn) for site in find(inner)]
    name = _jaxprs.operation(eqn)
    if sites and name not in _RULES:
        raise ValueError(
            f"feature {sites[0].parts[0].features[0]!r} is looked up inside {name!r}, where "
            "jtbe.value_and_grad cannot collect its gradient. Do the lookup outside, and pass its "
            "output in. (jit, remat, cond, scan and vmap may enclose a lookup.)"
        )
    return [site.repeated(eqn.params["length"]) for site in sites] if name == "scan" else sites


def find(program: Any) -> list[Site]:
    """The sites of a traced program, in order. Raises for one that `replay` cannot reach."""
    return [site for eqn in _jaxprs.opened(program)[0].eqns for site in _sites_of(eqn)]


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
    jaxpr, consts = _jaxprs.opened(program)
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
    outputs = _autodiff.read(used, tables, parts, None if source.is_stopped else tap, None)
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
        return primitive is _kernels.lookup.primitive or policy(primitive, *avals, **settings)

    # Not jax.checkpoint: under jax_remat3 it takes no such policy, and differentiates the tables.
    body, shapes = jax.make_jaxpr(
        lambda *args: replay(params["jaxpr"], args, probes), return_shape=True
    )(*args)
    settings = _jaxprs.remat_params(body, saveable, params["prevent_cse"])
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
    constants, carried = _jaxprs.scan_counts(eqn)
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
