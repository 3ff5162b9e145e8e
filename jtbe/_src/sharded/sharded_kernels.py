"""The functions of `_kernels`, for tables on a mesh."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base.arrays import take
from jtbe._src.base.types import Axes, Stacks
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.coo import Terms
from jtbe._src.inputs.csr import Part
from jtbe._src.kernels import descriptors, hyperparams, primitives
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import Link
from jtbe._src.sharded.bag_exchange import BagExchange
from jtbe._src.sharded.local_shard import Holder
from jtbe._src.sharded.routing import Request, load_of, sends_rows
from jtbe._src.sharded.row_exchange import RowExchange, deliver
from jtbe._src.storage import stored_rows

Exchange = BagExchange | RowExchange


class _Device:
    """One device's parts of a call. `splits` has the axes over which each was divided."""

    def __init__(
        self, layout: Layout, hyper: Any, parts: Sequence[Part], splits: Sequence[Axes]
    ) -> None:
        assert layout.grid is not None
        self.layout, self.grid, self.hyper = layout, layout.grid, hyper
        self.parts, self._splits = list(parts), splits
        self.quiet = dataclasses.replace(layout, bounds="ignore")
        self.terms = functools.cache(lambda i: Terms(layout, self.parts[i]))

    def check(self, counted: bool) -> jax.Array:
        """Reports bad input before anything else runs. May count it over the mesh, by table."""
        layout, total = (
            self.layout,
            jnp.zeros((len(self.layout.tables), len(bounds_check.KINDS)), "i4"),
        )
        if layout.bounds == "ignore" and not counted:
            return total
        for split in dict.fromkeys(self._splits):
            own = [p for p, axes in zip(self.parts, self._splits, strict=True) if axes == split]
            own = [dataclasses.replace(part, weights=None) for part in own]
            if layout.bounds == "error" and split:
                # All must fail together: the others would wait for one that failed alone.
                own, split = jax.lax.all_gather(own, split), ()
            token = np.zeros(1, np.float32)
            faults, _ = primitives.update(layout, {}, self.hyper, own, [None] * len(own), token)
            total += collectives.reduce(jax.lax.psum, faults, split if counted else ())
        # Never true, but XLA cannot tell.
        failed = total.min() < 0
        self.parts = [dataclasses.replace(p, ids=jnp.where(failed, -1, p.ids)) for p in self.parts]
        return total

    def is_local(self, i: int) -> bool:
        """Whether every device has all that a part reads."""
        keys = descriptors.stacks_read(self.layout, [self.parts[i]])
        return not any(self.layout.stacks[key].placement.axes for key in keys)

    def exchanges(
        self, stack: Stack, arrays: Any, indices: Iterable[int], replicas: bool
    ) -> tuple[Holder, list[Exchange]]:
        """Those that serve these parts' features of a stack."""
        groups: dict[tuple[Axes, Any], list[Request]] = {}
        for i in indices:
            if stack.key not in descriptors.stacks_read(self.layout, [self.parts[i]]):
                continue
            if (terms := self.terms(i)).is_empty:
                continue
            kinds = list(_kinds(stack, terms, replicas))
            for kind in filter(None, dict.fromkeys(kinds)):
                request = Request(i, terms, [own is kind for own in kinds])
                groups.setdefault((self._splits[i], kind), []).append(request)
        holder = Holder(self.layout, stack, self.hyper)
        return holder, [
            kind(stack, arrays, Link(self.grid, stack.placement, split, replicas), holder, requests)
            for (split, kind), requests in groups.items()
        ]

    def cotangents(self, exchange: Exchange, dim: int, given: Sequence[Any]) -> list[jax.Array]:
        """Each request's `[bags, dim]`, clipped and then scaled for its pooling."""
        result = []
        for i, terms, _ in exchange.requests:
            y = terms.bag_cotangents(given[i], dim)
            if any("max_gradient" in dict(table.optimizer.settings) for table in terms.tables):
                limits = hyperparams.unpack(self.hyper).max_gradient
                limit = limits[np.array([t.index for t in terms.tables])][terms.bag_feature]
                y = jnp.where(limit > 0, jnp.clip(y, -limit, limit), y)
            result.append(_scaled(terms, y))
        return result

    def gradient(
        self, stack: Stack, cotangents: Sequence[Any], apply: Callable[..., Any], x: Any
    ) -> Any:
        """Calls `apply(holder, x, received)` until this device has had its share's gradient."""
        live = [i for i, y in enumerate(cotangents) if y is not None]
        holder, exchanges = self.exchanges(stack, {}, live, replicas=True)
        rows, bags = [], []
        for exchange in exchanges:
            own = self.cotangents(exchange, stack.dim, cotangents)
            if isinstance(exchange, RowExchange):
                rows.append((exchange, exchange.gradient(own)))
            else:
                bags.append(exchange.gradient(own))
        return deliver(rows, bags, functools.partial(apply, holder), x) if exchanges else x


def _kinds(stack: Stack, terms: Terms, replicas: bool) -> Iterator[type[Exchange] | None]:
    """The exchange that moves less, for each feature that has work for the stack."""
    pooled, placement = terms.part.pooled, stack.placement
    for table, (bags, ids) in zip(terms.tables, load_of(terms), strict=True):
        rows = stack.stored_rows(table)
        if table.stack != stack.key or not bags:
            yield None
        elif pooled and not (placement.axes or replicas):
            yield BagExchange
        else:
            by_row = sends_rows(pooled, bags, ids, rows, placement.row_shards)
            yield RowExchange if by_row else BagExchange


def _scaled(terms: Terms, by_bag: jax.Array) -> jax.Array:
    return by_bag if terms.bag_scale is None else terms.bag_scale[:, None] * by_bag


def _on_each_device(
    function: Callable[..., Any],
    layout: Layout,
    operands: tuple[Stacks, Any, Sequence[Part], Sequence[Any], Any],
    out: Callable[[Any, Any], Any],
) -> Any:
    """Calls `function(device, stacks, cotangents, token)`. `out` picks from the operands' specs."""
    stacks, hyper, parts, cotangents, token = operands
    assert layout.grid is not None
    splits = [spmd.split_axes(layout.grid, part) for part in parts]
    by_stack, by_part = spmd.stack_specs(layout, stacks), spmd.part_specs(layout.grid, parts)

    def local(stacks: Stacks, hyper: Any, parts: Sequence[Part], *rest: Any) -> Any:
        # JAX 0.11.2's partitioner crashes on a shard_map that uses an empty operand.
        parts = jax.tree.map(lambda x: x if x.size else jnp.zeros_like(x), parts)
        return function(_Device(layout, hyper, parts, splits), stacks, *rest)

    args = stacks, hyper, tuple(parts), tuple(cotangents), token
    specs = by_stack, jax.P(), by_part, by_part, jax.P()
    return spmd.run(layout.grid, local, args, specs, out(by_stack, by_part))


def _read(device: _Device, stacks: Stacks, cotangents: Sequence[Any], _: Any) -> Any:
    """A lookup, or given cotangents, the gradient of per-id weights."""
    layout, is_lookup = device.layout, all(y is None for y in cotangents)
    if is_lookup:
        device.check(counted=False)
    token, results = jnp.zeros(1, jnp.float32), {}
    if local := [i for i in range(len(device.parts)) if device.is_local(i)]:
        parts = [device.parts[i] for i in local]
        own = {key: stacks[key] for key in descriptors.stacks_read(layout, parts)}
        operands = device.quiet, own, device.hyper, parts
        if is_lookup:
            token, found = primitives.lookup(*operands)
        else:
            token, found = primitives.weight_grad(*operands, [cotangents[i] for i in local])
        results = dict(zip(local, found, strict=True))

    pieces: dict[int, dict[str, Any]] = {i: {} for i in range(len(cotangents)) if i not in results}
    for key, arrays in stacks.items():
        stack = layout.stacks[key]
        for exchange in device.exchanges(stack, arrays, pieces, replicas=False)[1]:
            if is_lookup:
                done, found = exchange.lookup(arrays)
            else:
                by_bag = device.cotangents(exchange, stack.dim, cotangents)
                done, found = exchange.weight_grad(arrays, by_bag)
            token += done
            for (i, _, _), piece in zip(exchange.requests, found, strict=True):
                pieces[i][key] = pieces[i].get(key, 0) + piece
    for i, by_stack in pieces.items():
        terms = device.terms(i)
        if not is_lookup:
            total = sum(by_stack.values(), jnp.zeros(terms.ids.shape, jnp.float32))
            results[i] = total.reshape(terms.part.ids.shape)
        elif terms.is_empty:
            results[i] = jnp.zeros(terms.shape, layout.lookup_dtype)
        else:
            unread = {t.stack: t.dim for t in terms.tables if t.stack not in by_stack}
            by_stack |= {key: jnp.zeros((terms.bags, dim), "f4") for key, dim in unread.items()}
            output = terms.to_output({key: _scaled(terms, x) for key, x in by_stack.items()})
            results[i] = output.astype(layout.lookup_dtype)
    return token, tuple(results[i] for i in sorted(results))


def weight_grad(
    layout: Layout, stacks: Stacks, hyper: Any, parts: Sequence[Part], cotangents: Sequence[Any]
) -> Any:
    operands = stacks, hyper, parts, cotangents, None
    return _on_each_device(_read, layout, operands, lambda _, parts: (jax.P(), parts))


def lookup(layout: Layout, stacks: Stacks, hyper: Any, parts: Sequence[Part]) -> Any:
    return weight_grad(layout, stacks, hyper, parts, [None] * len(parts))


def update(
    layout: Layout,
    stacks: Stacks,
    hyper: Any,
    parts: Sequence[Part],
    cotangents: Sequence[Any],
    token: Any,
) -> Any:
    def local(device: _Device, stacks: Stacks, cotangents: Sequence[Any], token: Any) -> Any:
        faults = device.check(counted=True)
        step = functools.partial(Holder.update, token=token)
        return faults, {
            key: device.gradient(layout.stacks[key], cotangents, step, arrays)
            for key, arrays in stacks.items()
        }

    operands = stacks, hyper, parts, cotangents, token
    return _on_each_device(local, layout, operands, lambda stacks, _: (jax.P(), stacks))


def norm(
    layout: Layout, stacks: Stacks, hyper: Any, parts: Sequence[Part], cotangents: Sequence[Any]
) -> Any:
    def local(device: _Device, stacks: Stacks, cotangents: Sequence[Any], _: Any) -> Any:
        total = zero = jnp.zeros((), jnp.float32)
        for stack in map(layout.stacks.__getitem__, stacks):
            own = device.gradient(stack, cotangents, lambda h, x, r: x + h.squared_norm(r), zero)
            total += collectives.reduce(jax.lax.psum, own, stack.placement.axes)
        return total

    operands = stacks, hyper, parts, cotangents, None
    return _on_each_device(local, layout, operands, lambda *_: jax.P())


def codes(layout: Layout, stacks: Stacks, part: Part) -> tuple[jax.Array, jax.Array]:
    """Whether each position of an unpooled part reads one of these stacks, and its stored row."""

    def local(device: _Device, stacks: Stacks, *_: Any) -> Any:
        device.check(counted=False)
        shape, first = device.parts[0].ids.shape, layout.stacks[next(iter(stacks))]
        width = first.weights()["weight"].shape[1]
        reads, rows = jnp.zeros((*shape, 1), bool), jnp.zeros((*shape, width), jnp.uint8)
        for key, arrays in stacks.items():
            stack = layout.stacks[key]
            for exchange in device.exchanges(stack, arrays, [0], replicas=False)[1]:
                assert isinstance(exchange, RowExchange)
                found = stored_rows.join_columns(
                    stack, "weight", exchange.fetch_codes(arrays["weight"])
                )
                entries = exchange.entries[0].reshape(shape)
                reads |= (own := entries[..., None] >= 0)
                rows = jnp.where(own, take(found, entries), rows)
        return reads, rows

    operands = stacks, hyperparams.fixed(layout), [part], [None], None
    return _on_each_device(local, layout, operands, lambda _, parts: parts[0])
