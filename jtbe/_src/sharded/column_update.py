"""A step on a column shard whose rule or format needs to know of each row's other columns.

The fused kernel makes several passes, and between two of them the devices combine a few numbers for
each row. ffi/common/column_shard.h describes that.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jtbe._src.base import abi
from jtbe._src.base.types import Array, Cotangents, Stacks, Token
from jtbe._src.formats.column_shards import RowTotals
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import primitives
from jtbe._src.layout.placements import MeshConfig
from jtbe._src.layout.stack_arrays import Role
from jtbe._src.layout.structure import Layout, Stack
from jtbe._src.mesh import collectives, spmd
from jtbe._src.optimizers.record import SumRound


def sum_rounds(stack: Stack) -> list[SumRound]:
    """Returns the sums that a stack's column shards must add up, if it has any."""
    if not stack.placement.column_axes or stack.rule.sum_rounds is None:
        return []
    return stack.rule.sum_rounds(stack.settings_in_use)


def needs_range(stack: Stack) -> bool:
    """Returns whether a stack has column shards that must agree on the scale of each new row."""
    return bool(stack.placement.column_axes and stack.rule.trains and stack.names(Role.SCALE))


def words_per_id(stack: Stack) -> int:
    """Returns how many numbers column shards combine for each id. With none, `update` serves."""
    if not stack.rule.is_fused:
        # They gather whole rows: the weights, the gradient and the slots.
        wide_slots = sum(slot.kind == "element" for slot in stack.rule.slots)
        return (2 + wide_slots) * stack.dim if stack.placement.column_axes else 0
    sums = sum(sum_round.sums for sum_round in sum_rounds(stack))
    return sums + (abi.RANGE_FIELDS if needs_range(stack) else 0)


def _combined(
    mesh_config: MeshConfig,
    combine: Callable[[jax.Array], jax.Array],
    parts: jax.Array,
    live: jax.Array,
    likely: int,
) -> jax.Array:
    """Combines the `live` entries of `[count, entries]` over the devices, `likely` at a time."""

    def take_chunk(start: jax.Array | int, totals: jax.Array) -> jax.Array:
        chunk = jax.lax.dynamic_slice_in_dim(parts, start, likely, axis=1)
        return jax.lax.dynamic_update_slice_in_dim(totals, combine(chunk), start, axis=1)

    return spmd.in_chunks(mesh_config, live, likely, parts.shape[1], take_chunk, parts)


def step(
    mesh_config: MeshConfig,
    whole: Stack,
    likely: int,
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
) -> Stacks:
    """Returns this device's share of a stack after a step.

    Args:
      whole: the whole stack.
      likely: how many of the id batches' positions are expected to be live.
      layout, stacks, hyper, id_batches, cotangents, token: as for `primitives.update`.
    """
    axes, gradient = whole.placement.column_axes, (hyper, id_batches, cotangents)
    ends = [id_batch.offsets[:, -1] for id_batch in id_batches if id_batch.offsets is not None]
    live = jnp.concatenate(ends).sum(dtype=jnp.int32)
    nothing = jnp.zeros((0, sum(id_batch.ids.size for id_batch in id_batches)), jnp.float32)
    known = RowTotals(nothing, nothing)

    def make_pass(sums: int = 0, measures_range: bool = False) -> tuple[RowTotals, Stacks]:
        return primitives.column_update(
            layout, stacks, *gradient, token, known, sums=sums, measures_range=measures_range
        )

    for sum_round in sum_rounds(whole):
        if sum_round.is_gradient_norm:
            parts = primitives.row_squares(layout, {whole.key: {}}, *gradient)[None]
        else:
            (parts, _), stacks = make_pass(sums=sum_round.sums)
        sums = _combined(
            mesh_config, lambda part: collectives.add(mesh_config, part, axes), parts, live, likely
        )
        known = known._replace(sums=jnp.concatenate([known.sums, sums]))
    if needs_range(whole):
        (_, parts), stacks = make_pass(measures_range=True)
        maxima = _combined(mesh_config, lambda part: jax.lax.pmax(part, axes), parts, live, likely)
        known = known._replace(range=maxima)
    _, stacks = make_pass()
    return stacks
