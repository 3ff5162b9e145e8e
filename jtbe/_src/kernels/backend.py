"""What a backend must implement. `primitives.py` describes each operation."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import abi, exact_counter, ordering
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.formats.column_shards import RowTotals
from jtbe._src.formats.row_formats import Format
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import hyperparams
from jtbe._src.kernels.blocks import Block, Swaps
from jtbe._src.kernels.routes import Routed, RoutePlan
from jtbe._src.layout import stacking
from jtbe._src.layout.structure import Layout
from jtbe._src.optimizers.record import ASCENT_RATE, ASSIGN


class RowGradients(NamedTuple):
    """The distinct rows of a stack that have a gradient, in any order.

    The spare room after them holds anything, since a CPU would pay for each page that it touched.
    """

    size: jax.Array  # `[1]`, how many there are.
    rows: jax.Array  # `[room]`
    tables: jax.Array  # `[room]`, the index of each row's table.
    sums: jax.Array  # `[room, dim]`


class Backend(Protocol):
    """Computes each primitive's results from traced operands, while a program is lowered.

    The methods that have a body here are special cases of `update`, or plain arithmetic. A backend
    overrides one if it has a better way.
    """

    def lookup(
        self, layout: Layout, stacks: Stacks, hyper: Array, id_batches: Sequence[IdBatch]
    ) -> tuple[Token, Sequence[jax.Array]]: ...

    def weight_grad(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
    ) -> tuple[Token, Sequence[jax.Array]]: ...

    def update(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
        token: Token,
    ) -> tuple[jax.Array, Stacks]: ...

    def norm(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
    ) -> jax.Array: ...

    def column_update(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
        token: Token,
        known: RowTotals,
        *,
        sums: int,
        measures_range: bool,
    ) -> tuple[RowTotals, Stacks]: ...

    def row_squares(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
    ) -> jax.Array: ...

    def row_gradients(
        self,
        layout: Layout,
        stacks: Stacks,
        hyper: Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
        is_listed: Array,
        *,
        room: int,
    ) -> RowGradients: ...

    def route(
        self,
        layout: Layout,
        remap: Arrays,
        id_batches: Sequence[IdBatch],
        token: Token,
        *,
        plan: RoutePlan,
    ) -> Routed: ...

    def deduplicate(
        self,
        layout: Layout,
        words: Sequence[jax.Array],
        counts: jax.Array | None,
        *,
        largest: tuple[int, ...],
        room: int,
    ) -> tuple[jax.Array, jax.Array, list[jax.Array]]: ...

    def copy_blocks(
        self,
        layout: Layout,
        sources: Sequence[jax.Array],
        limits: Array,
        swaps: Swaps,
        token: Token,
        *,
        blocks: tuple[Block, ...],
        targets: tuple[jax.ShapeDtypeStruct, ...],
    ) -> Sequence[jax.Array]: ...

    def admit(
        self,
        layout: Layout,
        state: Arrays,
        rows: jax.Array,
        counts: jax.Array,
        first_rows: jax.Array,
        clock: jax.Array,
        ahead: jax.Array,
        *,
        stack_rows: int,
    ) -> tuple[jax.Array, jax.Array, jax.Array, Arrays]: ...

    def find(
        self, layout: Layout, stacks: Stacks, policies: Array, id_batches: Sequence[IdBatch]
    ) -> tuple[Token, Sequence[jax.Array]]: ...

    def claim(
        self,
        layout: Layout,
        stacks: Stacks,
        policies: Array,
        id_batches: Sequence[IdBatch],
        rows: Sequence[jax.Array],
        counts: Sequence[jax.Array | None],
        token: Token,
        *,
        whole_dim: int | None,
    ) -> tuple[jax.Array, Sequence[jax.Array], Stacks]: ...

    def add_initial(
        self,
        layout: Layout,
        stacks: Stacks,
        policies: Array,
        id_batches: Sequence[IdBatch],
        rows: Sequence[jax.Array],
        outputs: Sequence[jax.Array],
    ) -> tuple[Token, Sequence[jax.Array]]: ...

    def initial_grad(
        self,
        layout: Layout,
        stacks: Stacks,
        policies: Array,
        id_batches: Sequence[IdBatch],
        rows: Sequence[jax.Array],
        grads: Sequence[jax.Array],
        cotangents: Sequence[Array],
    ) -> tuple[Token, Sequence[jax.Array]]: ...

    def put(
        self, layout: Layout, arrays: Arrays, rows: jax.Array, new: Arrays, token: Token
    ) -> Arrays: ...

    def move(
        self,
        layout: Layout,
        arrays: Arrays,
        rows: jax.Array,
        sources: Arrays,
        source_rows: jax.Array,
    ) -> Arrays: ...

    def fill(
        self,
        layout: Layout,
        first_rows: jax.Array,
        seeds: jax.Array,
        *,
        bound: float,
        shape: tuple[int, int],
    ) -> jax.Array: ...

    def full(self, layout: Layout, *, like: jax.ShapeDtypeStruct, value: float) -> jax.Array:
        return self.new_array(like, np.asarray(value, like.dtype))

    def copy(self, layout: Layout, array: jax.Array) -> jax.Array:
        return self.new_array(jax.ShapeDtypeStruct(array.shape, array.dtype), array)

    def new_array(self, like: jax.ShapeDtypeStruct, values: Array) -> jax.Array:
        """Returns a new array that is set to `values`, which is a scalar or has its shape."""
        return jnp.full(like.shape, values, like.dtype)

    def check_bounds(self, layout: Layout, id_batches: Sequence[IdBatch]) -> jax.Array:
        """Runs an update that has no stacks and no cotangents."""
        hyper, cotangents = hyperparams.fixed(layout), [None for _ in id_batches]
        bounds_errors, _ = self.update(
            layout, {}, hyper, id_batches, cotangents, ordering.no_token()
        )
        return bounds_errors

    def scatter_add(
        self, layout: Layout, stacks: Stacks, id_batches: Sequence[IdBatch], cotangents: Cotangents
    ) -> Stacks:
        """Runs a step of SGD at a rate of -1."""
        hyper = abi.HYPER.replace(hyperparams.fixed(layout), rate=ASCENT_RATE)
        _, sums = self.update(layout, stacks, hyper, id_batches, cotangents, ordering.no_token())
        return sums

    def assign(
        self,
        layout: Layout,
        arrays: Arrays,
        rows: jax.Array,
        values: jax.Array,
        *,
        row_format: Format,
    ) -> Arrays:
        """Runs a step of the rule that sets each row to its gradient, on these arrays."""
        entry = stacking.Entry(len(arrays["weight"]), values.shape[1], row_format, ASSIGN)
        layout = stacking.build_layout({"rows": entry}, None, "ignore", layout.backend)
        (key,) = layout.stacks
        id_batch = IdBatch(rows, None, None, ("rows",), pooled=False)
        hyper, token = hyperparams.fixed(layout), ordering.no_token()
        _, stacks = self.update(layout, {key: arrays}, hyper, [id_batch], [values], token)
        return stacks[key]

    def count(
        self,
        layout: Layout,
        step: jax.Array,
        counters: Sequence[jax.Array],
        bounds_errors: jax.Array,
        taken: jax.Array,
    ) -> tuple[jax.Array, Sequence[jax.Array]]:
        return exact_counter.after_update(step, counters, bounds_errors, taken)
