"""One device's share of a call's id batches, and the exchanges that serve them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import ordering
from jtbe._src.base.types import Array, Arrays, Axes, Cotangents
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.coo import CooIds
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, hyperparams, primitives
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded import routing, row_exchange
from jtbe._src.sharded.bag_exchange import BagExchange
from jtbe._src.sharded.local_shard import LocalShard, Received
from jtbe._src.sharded.routing import FeatureLoad, Request
from jtbe._src.sharded.row_exchange import RowExchange

_State = TypeVar("_State")

Exchange = BagExchange | RowExchange


def _cheaper_exchange(
    stack: Stack, load: FeatureLoad, *, pooled: bool, to_replicas: bool
) -> type[Exchange] | None:
    """Returns the exchange that moves less for a feature, or None if it has no work here."""
    if load.table.stack != stack.key or not load.bags:
        return None
    if pooled and not (stack.placement.axes or to_replicas):
        # Nothing travels, and this one has no need to find the distinct rows.
        return BagExchange
    rows, row_shards = stack.stored_rows(load.table), stack.placement.row_shards
    by_row = routing.sends_rows(pooled, load.bags, load.ids, rows, row_shards)
    return RowExchange if by_row else BagExchange


def scaled_for_pooling(coo: CooIds, by_bag: jax.Array) -> jax.Array:
    """Returns an array `[bags, dim]` with each bag multiplied by its pooling scale."""
    return by_bag if coo.bag_scale is None else coo.bag_scale[:, None] * by_bag


class DeviceInputs:
    """The id batches of a call, as one device of the mesh has them.

    Args:
      layout: that of the whole collection.
      hyper: the hyperparameters of all its tables.
      id_batches: this device's share of each.
      split_axes: for each, the mesh axes over which its examples were divided.
    """

    def __init__(
        self,
        layout: Layout,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        split_axes: Sequence[Axes],
    ) -> None:
        assert layout.mesh_config is not None
        self.layout, self.hyper, self.id_batches = layout, hyper, list(id_batches)
        self._mesh_config, self._split_axes = layout.mesh_config, split_axes
        self._coos: dict[int, CooIds] = {}

    def coo(self, index: int) -> CooIds:
        """Returns one of the id batches in COO form."""
        if index not in self._coos:
            self._coos[index] = CooIds(self.layout, self.id_batches[index])
        return self._coos[index]

    def check_bounds(self, *, over_mesh: bool) -> jax.Array:
        """Reports bad input, and makes all later use of the ids wait for that.

        Args:
          over_mesh: whether the caller needs the counts.

        Returns:
          The counts `[tables, kinds]` of the whole mesh, if it needs them.
        """
        layout = self.layout
        total = jnp.zeros((len(layout.tables), len(bounds_check.KINDS)), jnp.int32)
        if layout.bounds == "ignore" and not over_mesh:
            return total
        for axes in dict.fromkeys(self._split_axes):
            id_batches = [
                dataclasses.replace(id_batch, weights=None)
                for id_batch, its_axes in zip(self.id_batches, self._split_axes, strict=True)
                if its_axes == axes
            ]
            if layout.bounds == "error" and axes:
                # All must fail together: the others would wait for one that failed alone.
                total += primitives.check_bounds(layout, jax.lax.all_gather(id_batches, axes))
            else:
                counts = primitives.check_bounds(layout, id_batches)
                total += collectives.reduce(jax.lax.psum, counts, axes if over_mesh else ())
        self.id_batches = [
            dataclasses.replace(id_batch, ids=ordering.after(total, id_batch.ids))
            for id_batch in self.id_batches
        ]
        return total

    def _stack_keys(self, index: int) -> list[str]:
        return descriptors.stacks_read(self.layout, [self.id_batches[index]])

    def needs_no_exchange(self, index: int) -> bool:
        """Returns whether every device has all the stacks that an id batch reads."""
        return not any(self.layout.stacks[key].placement.axes for key in self._stack_keys(index))

    def _requests(
        self, stack: Stack, indices: Iterable[int], to_replicas: bool
    ) -> dict[tuple[Axes, type[Exchange]], list[Request]]:
        """Groups these id batches' features of a stack by their split and kind of exchange."""
        groups: dict[tuple[Axes, type[Exchange]], list[Request]] = {}
        for index in indices:
            if stack.key not in self._stack_keys(index) or self.coo(index).is_empty:
                continue
            coo = self.coo(index)
            kinds = [
                _cheaper_exchange(stack, load, pooled=coo.id_batch.pooled, to_replicas=to_replicas)
                for load in routing.feature_loads(coo)
            ]
            for kind in dict.fromkeys(kinds):
                if kind is not None:
                    request = Request(index, coo, [chosen is kind for chosen in kinds])
                    groups.setdefault((self._split_axes[index], kind), []).append(request)
        return groups

    def _exchanges(
        self, stack: Stack, arrays: Arrays, indices: Iterable[int], *, to_replicas: bool
    ) -> tuple[LocalShard, list[Exchange]]:
        local_shard, exchanges = LocalShard(self.layout, stack, self.hyper), []
        for (axes, kind), requests in self._requests(stack, indices, to_replicas).items():
            all_to_all = AllToAll(self._mesh_config, stack.placement, axes, to_replicas=to_replicas)
            exchanges.append(kind(stack, arrays, all_to_all, local_shard, requests))
        return local_shard, exchanges

    def exchanges(self, stack: Stack, arrays: Arrays, indices: Iterable[int]) -> list[Exchange]:
        """Returns the exchanges by which these id batches read a stack, from one replica of it."""
        _, exchanges = self._exchanges(stack, arrays, indices, to_replicas=False)
        return exchanges

    def bag_cotangents(
        self, exchange: Exchange, dim: int, cotangents: Cotangents
    ) -> list[jax.Array]:
        """Returns each request's cotangent `[bags, dim]`, clipped and then scaled for pooling."""
        result = []
        for index, coo, _ in exchange.requests:
            cotangent = cotangents[index]
            assert cotangent is not None
            by_bag = coo.bag_cotangents(cotangent, dim)
            if any("max_gradient" in dict(table.optimizer.settings) for table in coo.tables):
                limits = hyperparams.unpack(self.hyper).max_gradient
                limit = limits[np.array([table.index for table in coo.tables])][coo.bag_feature]
                by_bag = jnp.where(limit > 0, jnp.clip(by_bag, -limit, limit), by_bag)
            result.append(scaled_for_pooling(coo, by_bag))
        return result

    def deliver_gradient(
        self,
        stack: Stack,
        cotangents: Cotangents,
        apply: Callable[[LocalShard, _State, list[Received]], _State],
        state: _State,
    ) -> _State:
        """Sends a stack's gradient to every replica, and folds what arrives here into `state`.

        `apply(local_shard, state, received)` is called once for each round, and returns the state.
        """
        trained = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]
        local_shard, exchanges = self._exchanges(stack, {}, trained, to_replicas=True)
        if not exchanges:
            return state
        rows, bags = [], []
        for exchange in exchanges:
            by_request = self.bag_cotangents(exchange, stack.dim, cotangents)
            if isinstance(exchange, RowExchange):
                rows.append(exchange.gradient(by_request))
            else:
                bags.append(exchange.send_gradient(by_request))
        return row_exchange.deliver(rows, bags, functools.partial(apply, local_shard), state)
