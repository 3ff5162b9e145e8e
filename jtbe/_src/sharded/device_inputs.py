"""One device's share of a call's id batches, and the exchanges that serve them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base import ordering
from jtbe._src.base.types import Array, Arrays, Axes
from jtbe._src.inputs import bounds_check
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, primitives
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives
from jtbe._src.mesh.collectives import AllToAll
from jtbe._src.sharded import routing, row_exchange
from jtbe._src.sharded.bag_exchange import BagExchange
from jtbe._src.sharded.local_shard import LocalShard, Received
from jtbe._src.sharded.messages import Gradient
from jtbe._src.sharded.routing import FeatureLoad, Request
from jtbe._src.sharded.row_exchange import RowExchange

_State = TypeVar("_State")

Exchange = BagExchange | RowExchange


def _cheaper_exchange(
    stack: Stack, id_batch: IdBatch, load: FeatureLoad, *, to_replicas: bool
) -> type[Exchange] | None:
    """Returns the cheaper exchange for a feature, or None if it has no work here."""
    if load.table.stack != stack.key or not load.bags:
        return None
    if not id_batch.pooled and id_batch.offsets is not None:
        # Shapes do not show which positions are this feature's, so they cannot have slots.
        return RowExchange
    if not (stack.placement.axes or to_replicas):
        # Nothing travels, and this one has no need to find the distinct rows.
        return BagExchange
    rows, row_shards = stack.stored_rows(load.table), stack.placement.row_shards
    by_row = routing.sends_rows(id_batch.pooled, load.bags, load.ids, rows, row_shards)
    return RowExchange if by_row else BagExchange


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
        # Routing waits for this, so that XLA cannot drop a warning.
        self._checked = ordering.no_token()

    def check_bounds(self, *, over_mesh: bool) -> jax.Array:
        """Reports bad input, and makes the exchanges wait for that.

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
                continue
            counts = primitives.check_bounds(layout, id_batches)
            total += collectives.add(self._mesh_config, counts, axes if over_mesh else ())
            if layout.bounds == "warn":
                self._checked += ordering.token_of([counts])
        if layout.bounds == "error":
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
        self, stack: Stack, indices: Iterable[int], to_replicas: bool, only: type[Exchange] | None
    ) -> dict[tuple[Axes, type[Exchange]], list[Request]]:
        """Groups these id batches' features of a stack by their split and kind of exchange."""
        groups: dict[tuple[Axes, type[Exchange]], list[Request]] = {}
        for index in indices:
            id_batch = self.id_batches[index]
            if stack.key not in self._stack_keys(index) or not id_batch.ids.size:
                continue
            by_kind: dict[type[Exchange], dict[int, FeatureLoad]] = {}
            for feature, load in enumerate(routing.feature_loads(self.layout, id_batch)):
                if kind := _cheaper_exchange(stack, id_batch, load, to_replicas=to_replicas):
                    by_kind.setdefault(only or kind, {})[feature] = load
            for kind, loads in by_kind.items():
                request = Request(index, id_batch, loads)
                groups.setdefault((self._split_axes[index], kind), []).append(request)
        return groups

    def _exchanges(
        self,
        stack: Stack,
        arrays: Arrays,
        indices: Iterable[int],
        *,
        to_replicas: bool,
        only: type[Exchange] | None = None,
    ) -> tuple[LocalShard, list[Exchange]]:
        local_shard, exchanges = LocalShard(self.layout, stack, self.hyper), []
        for (axes, kind), requests in self._requests(stack, indices, to_replicas, only).items():
            all_to_all = AllToAll(self._mesh_config, stack.placement, axes, to_replicas=to_replicas)
            exchanges.append(
                kind(self.layout, arrays, all_to_all, local_shard, requests, self._checked)
            )
        return local_shard, exchanges

    def exchanges(
        self,
        stack: Stack,
        arrays: Arrays,
        indices: Iterable[int],
        only: type[Exchange] | None = None,
    ) -> list[Exchange]:
        """Returns the exchanges by which these id batches read a stack, from one replica of it.

        They are of the cheaper kind for each feature, unless `only` names one.
        """
        _, exchanges = self._exchanges(stack, arrays, indices, to_replicas=False, only=only)
        return exchanges

    def deliver_gradient(
        self,
        stack: Stack,
        gradient: Gradient,
        apply: Callable[[LocalShard, _State, list[Received]], _State],
        state: _State,
    ) -> _State:
        """Sends a stack's gradient to every replica, and folds what arrives here into `state`.

        `apply(local_shard, state, received)` is called once for each round, and returns the state.
        """
        trained = [
            index for index, cotangent in enumerate(gradient.cotangents) if cotangent is not None
        ]
        local_shard, exchanges = self._exchanges(stack, {}, trained, to_replicas=True)
        if not exchanges:
            return state
        rows = [each.gradient(gradient) for each in exchanges if isinstance(each, RowExchange)]
        if rows:
            # The bags' messages can then take the memory of the cotangents that made these.
            summed = ordering.token_of_results([each.sums for each in rows])
            gradient = gradient._replace(token=gradient.token + summed)
        bags = [
            received
            for exchange in exchanges
            if isinstance(exchange, BagExchange)
            for received in exchange.send_gradient(gradient)
        ]
        apply_here = functools.partial(apply, local_shard)
        return row_exchange.deliver(local_shard, rows, bags, apply_here, state)
