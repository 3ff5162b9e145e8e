"""Lays out the calls on dynamic tables for the FFI handlers, as ffi/common/index_call.h says."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi
from jtbe._src.base.types import Array, Stacks, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors
from jtbe._src.layout.stack_arrays import COUNT, ID_HIGH, ID_LOW, LAST, Role
from jtbe._src.layout.structure import Layout


class IndexCall:
    """Collects one call's operands and results, in order.

    Args:
      id_batches: with raw ids.

    Attributes:
      results: the shapes of those after the token and the workspace.
      aliases: the index among those of each operand that changes in place.
    """

    def __init__(
        self, op: str, layout: Layout, stacks: Stacks, id_batches: Sequence[IdBatch]
    ) -> None:
        self.op, self.layout, self.stacks, self.id_batches = op, layout, stacks, id_batches
        self.segments, labels = descriptors.segments(layout, id_batches)
        self.operands: list[Array] = [self.segments, descriptors.tables(layout, stacks)]
        self.results: list[jax.ShapeDtypeStruct] = []
        self.aliases: dict[int, int] = {}
        self.attributes: dict[str, object] = {
            "stacks": descriptors.stack_specs([layout.stacks[key] for key in stacks]),
            "bounds": np.int32(abi.BOUNDS["ignore"]),
            "labels": labels,
        }

    def add_result(self, shape: Sequence[int], dtype: Any) -> int:
        """Adds a result, and returns its index."""
        self.results.append(jax.ShapeDtypeStruct(tuple(shape), dtype))
        return len(self.results) - 1

    def add_in_place(self, array: Array) -> int:
        """Adds an operand that is also a result, and returns that result's index."""
        self.operands.append(array)
        self.aliases[len(self.operands) - 1] = self.add_result(array.shape, array.dtype)
        return len(self.results) - 1

    def add_id_batches(
        self, rows: Sequence[Array], policies: Array, cotangents: Sequence[Array] | None = None
    ) -> None:
        """Adds the id batches with these rows as their ids, and then the policies."""
        flags = []
        for i, id_batch in enumerate(self.id_batches):
            by_row = dataclasses.replace(id_batch, ids=rows[i])
            cotangent = None if cotangents is None else cotangents[i]
            operands, bits = descriptors.id_batch_operands(by_row, cotangent)
            self.operands += operands
            flags.append(bits)
        self.operands.append(policies)
        self.attributes["flags"] = np.array(flags, np.int32)


def _by_position(id_batches: Sequence[IdBatch]) -> list[IdBatch]:
    return [dataclasses.replace(id_batch, weights=None, pooled=False) for id_batch in id_batches]


def find(
    layout: Layout, stacks: Stacks, policies: Array, id_batches: Sequence[IdBatch]
) -> IndexCall:
    """Returns a call whose results are the rows."""
    call = IndexCall("find", layout, stacks, _by_position(id_batches))
    call.add_id_batches([id_batch.ids.lo for id_batch in id_batches], policies)
    for arrays in stacks.values():
        call.operands += [arrays[ID_HIGH], arrays[ID_LOW]]
    for id_batch in id_batches:
        call.operands += [id_batch.ids.hi, id_batch.ids.lo]
        call.add_result(id_batch.ids.shape, jnp.int32)
    return call


def claim(
    layout: Layout,
    stacks: Stacks,
    policies: Array,
    id_batches: Sequence[IdBatch],
    rows: Sequence[Array],
    counts: Sequence[Array | None],
    token: Token,
) -> tuple[IndexCall, object]:
    """Returns a call, and what `primitives.claim` returns as indices among that call's results."""
    call = IndexCall("claim", layout, stacks, _by_position(id_batches))
    # A refusal is reported by table, and no segment is ever named.
    call.attributes["labels"] = "".join(f"\ttable {name!r}\n" for name in layout.tables)
    no_labels = np.zeros((len(call.segments), 1), np.int32)
    label = abi.SEGMENT.columns("label").start
    call.operands[0] = abi.with_columns(call.segments, {label: no_labels})
    call.operands.append(token)

    changed: dict[str, dict[str, int]] = {}
    for key, arrays in stacks.items():
        stack = layout.stacks[key]
        names = [name for name in stack.written_by_claim() if name not in stack.names(Role.INDEX)]
        changed[key] = {name: call.add_in_place(arrays[name]) for name in names}
    call.add_id_batches(rows, policies)
    counters = call.add_result([len(layout.tables), len(abi.INDEX_COUNTER.names)], jnp.int32)
    for key, arrays in stacks.items():
        for name in (ID_HIGH, ID_LOW, LAST, COUNT):
            if name in arrays:
                changed[key][name] = call.add_in_place(arrays[name])
            else:
                call.operands.append(np.zeros(0, np.uint32))
                call.add_result([0], jnp.uint32)
    new_rows = []
    for id_batch, its_counts in zip(id_batches, counts, strict=True):
        given = np.zeros(0, np.int32) if its_counts is None else its_counts
        call.operands += [id_batch.ids.hi, id_batch.ids.lo, given]
        new_rows.append(call.add_result(id_batch.ids.shape, jnp.int32))
    return call, (counters, new_rows, changed)


def read_absent(
    layout: Layout,
    stacks: Stacks,
    policies: Array,
    id_batches: Sequence[IdBatch],
    rows: Sequence[Array],
    targets: Sequence[Array],
    cotangents: Sequence[Array] | None = None,
) -> IndexCall:
    """Returns a call that adds to outputs, or with cotangents to the weights' gradients."""
    op = "add_initial" if cotangents is None else "initial_grad"
    call = IndexCall(op, layout, stacks, id_batches)
    call.add_id_batches(rows, policies, cotangents)
    for id_batch, target in zip(id_batches, targets, strict=True):
        call.operands += [id_batch.ids.hi, id_batch.ids.lo]
        call.add_in_place(target)
    return call
