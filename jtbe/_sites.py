"""Lookups inside `jtbe.value_and_grad`.

The loss is traced once, on views that hold no arrays, so each lookup leaves only a marker: a site.
`replay` then runs that program with a real lookup at each site, tapped for its cotangent, and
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

from jtbe import _autodiff, _kernels
from jtbe._autodiff import Tap
from jtbe._layout import Layout
from jtbe._mesh import spmd
from jtbe._parts import Part
from jtbe._tables import Tables

Parts = tuple[Part, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class View:
    """Stands for `Tables` inside the loss. It has no leaves, so nothing can reach the weights."""

    layout: Layout
    index: int

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not (hasattr(Tables, name) or name in Tables.__annotations__):
            raise AttributeError(name)
        raise AttributeError(
            f"Tables.{name} is not available inside jtbe.value_and_grad, where gradients reach the "
            "tables only through lookups. Look the rows up, or use it outside the loss."
        )


_site_p = core.Primitive("jtbe_site")
_site_p.multiple_results = True


def mark(view: View, parts: Parts) -> Sequence[Any]:
    leaves, tree = jax.tree.flatten(parts)
    return _site_p.bind(*leaves, view=view, tree=tree)


@_site_p.def_abstract_eval
def _outputs(*avals: Any, view: View, tree: Any) -> list[Any]:
    outputs = []
    for part in tree.unflatten(avals):
        # It lies on a mesh as its ids do.
        shape, sharding = part.output_shape(view.layout), part.ids.sharding
        spec = [*sharding.spec[: part.ids.ndim - part.pooled], None, None][: len(shape)]
        sharding = sharding.update(spec=jax.P(*spec))
        like = {"dtype": view.layout.lookup_dtype, "weak_type": False, "sharding": sharding}
        outputs.append(part.ids.update(shape=shape, **like))
    return outputs


def _batch(leaves: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
    size = _kernels.batch_size(leaves, axes)
    outputs = _site_p.bind(*_kernels.batch_first(leaves, axes, size), **params)
    return outputs, [0] * len(outputs)


def _escaped(*args: Any, **params: Any) -> NoReturn:
    raise ValueError(
        "these tables came from inside jtbe.value_and_grad, and can be looked up only in its loss. "
        "Use the ones that you passed to it."
    )


def _differentiated(*args: Any, **params: Any) -> NoReturn:
    raise ValueError(
        "the loss of jtbe.value_and_grad cannot itself differentiate a lookup's per-id weights. "
        "Do the lookup first, and differentiate what follows it."
    )


batching.primitive_batchers[_site_p] = _batch
ad.primitive_jvps[_site_p] = _differentiated
_site_p.def_impl(_escaped)
mlir.register_lowering(_site_p, _escaped)


class Site(NamedTuple):
    """One run of a lookup. A scan's runs are one site, with a leading axis."""

    view: View
    parts: Parts  # Of shapes.
    token: tuple[int, ...]  # A shape.

    def tap(self) -> Tap:
        layout, token = self.view.layout, jnp.zeros(self.token, jnp.float32)
        shapes = [part.output_shape(layout) for part in self.parts]
        outputs = tuple(jnp.zeros(shape, layout.lookup_dtype) for shape in shapes)
        outputs = spmd.like_parts(layout, self.parts, outputs)
        return Tap(outputs, spmd.typed(layout.grid, jax.P(), token))

    def padding(self) -> Parts:
        """Inputs that touch nothing, for a branch that was not taken."""
        empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.parts)
        parts = [dataclasses.replace(part, ids=part.ids - 1) for part in empty]
        return spmd.like_parts(self.view.layout, parts, parts)

    def repeated(self, length: int) -> "Site":
        def stack(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((length, *x.shape), x.dtype)

        return Site(self.view, jax.tree.map(stack, self.parts), (length, *self.token))


def _open(program: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not this JAX keeps them in one object."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def _sites_of(eqn: Any) -> list[Site]:
    if eqn.primitive is _site_p:
        shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
        return [Site(eqn.params["view"], eqn.params["tree"].unflatten(shapes), (1,))]
    sites = [site for inner in core.jaxprs_in_params(eqn.params) for site in find(inner)]
    name = eqn.primitive.name
    if sites and name not in _RULES:
        raise ValueError(
            f"feature {sites[0].parts[0].features[0]!r} is looked up inside {name!r}, where "
            "jtbe.value_and_grad cannot collect its gradient. Do the lookup outside, and pass its "
            "output in. (jit, remat, cond, scan and vmap may enclose a lookup.)"
        )
    return [site.repeated(eqn.params["length"]) for site in sites] if name == "scan" else sites


def find(program: Any) -> list[Site]:
    """The sites of a traced program, in order. Raises for one that `replay` cannot reach."""
    return [site for eqn in _open(program)[0].eqns for site in _sites_of(eqn)]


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
    jaxpr, consts = _open(program)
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
    parts = eqn.params["tree"].unflatten(args)
    return _autodiff.read(used, tables, parts, tap, None), [parts]


def _replay_jit(eqn: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    return replay(eqn.params["jaxpr"], args, probes)


def _replay_remat(eqn: Any, args: Sequence[Any], probes: Sequence[Probe]) -> Replayed:
    params = eqn.params
    policy = params["policy"] or jax.checkpoint_policies.nothing_saveable
    prevent_cse = params["prevent_cse"]

    def saveable(primitive: Any, *avals: Any, **settings: Any) -> Any:
        # To repeat a lookup JAX would save its table, and in a cond or scan that is a copy.
        return primitive is _kernels.lookup.primitive or policy(primitive, *avals, **settings)

    return jax.checkpoint(
        lambda *args: replay(params["jaxpr"], args, probes),
        policy=saveable,
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
    )(*args)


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
    body = _open(params["jaxpr"])[0]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    # Told apart by rank, since the parameters that count them differ between versions of JAX.
    carried = unstacked(eqn.outvars, body.outvars)
    first_x = unstacked(eqn.invars, body.invars)
    consts = args[: first_x - carried]

    def run(carry: Sequence[Any], sliced: Any) -> tuple[Any, Any]:
        xs, taps = sliced
        own = [probe._replace(tap=tap) for probe, tap in zip(probes, taps, strict=True)]
        outputs, found = replay(params["jaxpr"], [*consts, *carry, *xs], own)
        return outputs[:carried], (outputs[carried:], found)

    carry, (ys, found) = jax.lax.scan(
        run,
        list(args[len(consts) : first_x]),
        (args[first_x:], [probe.tap for probe in probes]),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*carry, *ys], found


_RULES = {
    _site_p.name: _replay_site,
    "jit": _replay_jit,
    "remat2": _replay_remat,
    "cond": _replay_cond,
    "scan": _replay_scan,
}
