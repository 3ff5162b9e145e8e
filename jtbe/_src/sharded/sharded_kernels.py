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
from jtbe._src.inputs.coo import CooIds
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, hyperparams, primitives
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded.bag_exchange import BagExchange
from jtbe._src.sharded.local_shard import LocalShard
from jtbe._src.sharded.routing import Request, load_of, sends_rows
from jtbe._src.sharded.row_exchange import RowExchange, deliver
from jtbe._src.storage import stored_rows

Exchange = BagExchange | RowExchange


class _Device:
    """One device's parts of a call. `splits` has the axes over which each was divided."""

    def __init__(
        self, layout: Layout, hyper: Any, id_batches: Sequence[IdBatch], splits: Sequence[Axes]
    ) -> None:
        assert layout.mesh_config is not None
        self.layout, self.mesh_config, self.hyper = layout, layout.mesh_config, hyper
        self.id_batches, self._splits = list(id_batches), splits
        self.quiet = dataclasses.replace(layout, bounds="ignore")
        self.coo = functools.cache(lambda i: CooIds(layout, self.id_batches[i]))

    def check(self, counted: bool) -> jax.Array:
        """Reports bad input before anything else runs. May count it over the mesh, by table."""
        layout, total = (
            self.layout,
            jnp.zeros((len(self.layout.tables), len(bounds_check.KINDS)), "i4"),
        )
        if layout.bounds == "ignore" and not counted:
            return total
        for split in dict.fromkeys(self._splits):
            own = [
                p for p, axes in zip(self.id_batches, self._splits, strict=True) if axes == split
            ]
            own = [dataclasses.replace(id_batch, weights=None) for id_batch in own]
            if layout.bounds == "error" and split:
                # All must fail together: the others would wait for one that failed alone.
                own, split = jax.lax.all_gather(own, split), ()
            token = np.zeros(1, np.float32)
            bounds_errors, _ = primitives.update(
                layout, {}, self.hyper, own, [None] * len(own), token
            )
            total += collectives.reduce(jax.lax.psum, bounds_errors, split if counted else ())
        # Never true, but XLA cannot tell.
        failed = total.min() < 0
        self.id_batches = [
            dataclasses.replace(p, ids=jnp.where(failed, -1, p.ids)) for p in self.id_batches
        ]
        return total

    def is_local(self, i: int) -> bool:
        """Whether every device has all that a part reads."""
        keys = descriptors.stacks_read(self.layout, [self.id_batches[i]])
        return not any(self.layout.stacks[key].placement.axes for key in keys)

    def exchanges(
        self, stack: Stack, arrays: Any, indices: Iterable[int], replicas: bool
    ) -> tuple[LocalShard, list[Exchange]]:
        """Those that serve these parts' features of a stack."""
        groups: dict[tuple[Axes, Any], list[Request]] = {}
        for i in indices:
            if stack.key not in descriptors.stacks_read(self.layout, [self.id_batches[i]]):
                continue
            if (coo := self.coo(i)).is_empty:
                continue
            kinds = list(_kinds(stack, coo, replicas))
            for kind in filter(None, dict.fromkeys(kinds)):
                request = Request(i, coo, [own is kind for own in kinds])
                groups.setdefault((self._splits[i], kind), []).append(request)
        local_shard = LocalShard(self.layout, stack, self.hyper)
        return local_shard, [
            kind(
                stack,
                arrays,
                AllToAll(self.mesh_config, stack.placement, split, replicas),
                local_shard,
                requests,
            )
            for (split, kind), requests in groups.items()
        ]

    def cotangents(self, exchange: Exchange, dim: int, given: Sequence[Any]) -> list[jax.Array]:
        """Each request's `[bags, dim]`, clipped and then scaled for its pooling."""
        result = []
        for i, coo, _ in exchange.requests:
            y = coo.bag_cotangents(given[i], dim)
            if any("max_gradient" in dict(table.optimizer.settings) for table in coo.tables):
                limits = hyperparams.unpack(self.hyper).max_gradient
                limit = limits[np.array([t.index for t in coo.tables])][coo.bag_feature]
                y = jnp.where(limit > 0, jnp.clip(y, -limit, limit), y)
            result.append(_scaled(coo, y))
        return result

    def gradient(
        self, stack: Stack, cotangents: Sequence[Any], apply: Callable[..., Any], x: Any
    ) -> Any:
        """Calls `apply(holder, x, received)` until this device has had its share's gradient."""
        live = [i for i, y in enumerate(cotangents) if y is not None]
        local_shard, exchanges = self.exchanges(stack, {}, live, replicas=True)
        rows, bags = [], []
        for exchange in exchanges:
            own = self.cotangents(exchange, stack.dim, cotangents)
            if isinstance(exchange, RowExchange):
                rows.append((exchange, exchange.gradient(own)))
            else:
                bags.append(exchange.gradient(own))
        return deliver(rows, bags, functools.partial(apply, local_shard), x) if exchanges else x


def _kinds(stack: Stack, coo: CooIds, replicas: bool) -> Iterator[type[Exchange] | None]:
    """The exchange that moves less, for each feature that has work for the stack."""
    pooled, placement = coo.id_batch.pooled, stack.placement
    for table, (bags, ids) in zip(coo.tables, load_of(coo), strict=True):
        rows = stack.stored_rows(table)
        if table.stack != stack.key or not bags:
            yield None
        elif pooled and not (placement.axes or replicas):
            yield BagExchange
        else:
            by_row = sends_rows(pooled, bags, ids, rows, placement.row_shards)
            yield RowExchange if by_row else BagExchange


def _scaled(coo: CooIds, by_bag: jax.Array) -> jax.Array:
    return by_bag if coo.bag_scale is None else coo.bag_scale[:, None] * by_bag


def _on_each_device(
    function: Callable[..., Any],
    layout: Layout,
    operands: tuple[Stacks, Any, Sequence[IdBatch], Sequence[Any], Any],
    out: Callable[[Any, Any], Any],
) -> Any:
    """Calls `function(device, stacks, cotangents, token)`. `out` picks from the operands' specs."""
    stacks, hyper, id_batches, cotangents, token = operands
    assert layout.mesh_config is not None
    splits = [spmd.split_axes(layout.mesh_config, id_batch) for id_batch in id_batches]
    by_stack, by_id_batch = (
        spmd.stack_specs(layout, stacks),
        spmd.id_batch_specs(layout.mesh_config, id_batches),
    )

    def local(stacks: Stacks, hyper: Any, id_batches: Sequence[IdBatch], *rest: Any) -> Any:
        # JAX 0.11.2's partitioner crashes on a shard_map that uses an empty operand.
        id_batches = jax.tree.map(lambda x: x if x.size else jnp.zeros_like(x), id_batches)
        return function(_Device(layout, hyper, id_batches, splits), stacks, *rest)

    args = stacks, hyper, tuple(id_batches), tuple(cotangents), token
    specs = by_stack, jax.P(), by_id_batch, by_id_batch, jax.P()
    return spmd.run(layout.mesh_config, local, args, specs, out(by_stack, by_id_batch))


def _read(device: _Device, stacks: Stacks, cotangents: Sequence[Any], _: Any) -> Any:
    """A lookup, or given cotangents, the gradient of per-id weights."""
    layout, is_lookup = device.layout, all(y is None for y in cotangents)
    if is_lookup:
        device.check(counted=False)
    token, results = jnp.zeros(1, jnp.float32), {}
    if local := [i for i in range(len(device.id_batches)) if device.is_local(i)]:
        id_batches = [device.id_batches[i] for i in local]
        own = {key: stacks[key] for key in descriptors.stacks_read(layout, id_batches)}
        operands = device.quiet, own, device.hyper, id_batches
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
        coo = device.coo(i)
        if not is_lookup:
            total = sum(by_stack.values(), jnp.zeros(coo.ids.shape, jnp.float32))
            results[i] = total.reshape(coo.id_batch.ids.shape)
        elif coo.is_empty:
            results[i] = jnp.zeros(coo.output_shape, layout.lookup_dtype)
        else:
            unread = {t.stack: t.dim for t in coo.tables if t.stack not in by_stack}
            by_stack |= {key: jnp.zeros((coo.bags, dim), "f4") for key, dim in unread.items()}
            output = coo.to_output({key: _scaled(coo, x) for key, x in by_stack.items()})
            results[i] = output.astype(layout.lookup_dtype)
    return token, tuple(results[i] for i in sorted(results))


def weight_grad(
    layout: Layout,
    stacks: Stacks,
    hyper: Any,
    id_batches: Sequence[IdBatch],
    cotangents: Sequence[Any],
) -> Any:
    operands = stacks, hyper, id_batches, cotangents, None
    return _on_each_device(_read, layout, operands, lambda _, id_batches: (jax.P(), id_batches))


def lookup(layout: Layout, stacks: Stacks, hyper: Any, id_batches: Sequence[IdBatch]) -> Any:
    return weight_grad(layout, stacks, hyper, id_batches, [None] * len(id_batches))


def update(
    layout: Layout,
    stacks: Stacks,
    hyper: Any,
    id_batches: Sequence[IdBatch],
    cotangents: Sequence[Any],
    token: Any,
) -> Any:
    def local(device: _Device, stacks: Stacks, cotangents: Sequence[Any], token: Any) -> Any:
        bounds_errors = device.check(counted=True)
        step = functools.partial(LocalShard.update, token=token)
        return bounds_errors, {
            key: device.gradient(layout.stacks[key], cotangents, step, arrays)
            for key, arrays in stacks.items()
        }

    operands = stacks, hyper, id_batches, cotangents, token
    return _on_each_device(local, layout, operands, lambda stacks, _: (jax.P(), stacks))


def norm(
    layout: Layout,
    stacks: Stacks,
    hyper: Any,
    id_batches: Sequence[IdBatch],
    cotangents: Sequence[Any],
) -> Any:
    def local(device: _Device, stacks: Stacks, cotangents: Sequence[Any], _: Any) -> Any:
        total = zero = jnp.zeros((), jnp.float32)
        for stack in map(layout.stacks.__getitem__, stacks):
            own = device.gradient(stack, cotangents, lambda h, x, r: x + h.squared_norm(r), zero)
            total += collectives.reduce(jax.lax.psum, own, stack.placement.axes)
        return total

    operands = stacks, hyper, id_batches, cotangents, None
    return _on_each_device(local, layout, operands, lambda *_: jax.P())


def codes(layout: Layout, stacks: Stacks, id_batch: IdBatch) -> tuple[jax.Array, jax.Array]:
    """Whether each position of an unpooled part reads one of these stacks, and its stored row."""

    def local(device: _Device, stacks: Stacks, *_: Any) -> Any:
        device.check(counted=False)
        shape, first = device.id_batches[0].ids.shape, layout.stacks[next(iter(stacks))]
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

    operands = stacks, hyperparams.fixed(layout), [id_batch], [None], None
    return _on_each_device(local, layout, operands, lambda _, id_batches: id_batches[0])
