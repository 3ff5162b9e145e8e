"""The operations of `kernels.primitives`, for tables on a mesh. They take and return global arrays.

Each runs in a `shard_map`. There, an id batch whose stacks are all replicated goes straight to the
kernel, and any other goes through exchanges with the devices that have its rows.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jtbe._src.base import ordering
from jtbe._src.base.arrays import take
from jtbe._src.base.types import Array, Arrays, Cotangents, Stacks, Token
from jtbe._src.inputs.csr import IdBatch
from jtbe._src.kernels import descriptors, hyperparams, primitives
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import collectives, spmd
from jtbe._src.sharded import messages
from jtbe._src.sharded.device_inputs import DeviceInputs
from jtbe._src.sharded.local_shard import LocalShard, Received
from jtbe._src.sharded.messages import Gradient, Message
from jtbe._src.sharded.row_exchange import RowExchange
from jtbe._src.storage import column_split

_Result = TypeVar("_Result")
# An update's token, and whether to skip it.
_Controls = tuple[Token | None, jax.Array | None]


def _on_each_device(
    function: Callable[[DeviceInputs, Stacks, Cotangents, _Controls], _Result],
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    *,
    cotangents: Cotangents | None = None,
    controls: _Controls = (None, None),
    out_specs: object,
) -> _Result:
    """Calls `function(inputs, stacks, cotangents, controls)` on each device, with its share."""
    assert layout.mesh_config is not None
    split_axes = [spmd.split_axes(layout.mesh_config, id_batch) for id_batch in id_batches]
    if cotangents is None:
        cotangents = [None for _ in id_batches]

    def on_device(
        stacks: Stacks,
        hyper: jax.Array,
        id_batches: Sequence[IdBatch],
        cotangents: Cotangents,
        controls: _Controls,
    ) -> _Result:
        id_batches = spmd.without_empty_operands(id_batches)
        inputs = DeviceInputs(layout, hyper, id_batches, split_axes)
        return function(inputs, stacks, cotangents, controls)

    by_id_batch = spmd.id_batch_specs(layout.mesh_config, id_batches)
    operands = stacks, hyper, tuple(id_batches), tuple(cotangents), controls
    in_specs = spmd.stack_specs(layout, stacks), jax.P(), by_id_batch, by_id_batch, jax.P()
    return spmd.run(layout.mesh_config, on_device, operands, in_specs, out_specs)


def _divide(inputs: DeviceInputs) -> tuple[list[int], list[int]]:
    """Returns the indices of the id batches that need no exchange, and those of the others."""
    indices = range(len(inputs.id_batches))
    direct = [index for index in indices if inputs.needs_no_exchange(index)]
    return direct, sorted(set(indices) - set(direct))


def _direct_operands(
    inputs: DeviceInputs, stacks: Stacks, indices: Sequence[int]
) -> tuple[Layout, Stacks, Array, list[IdBatch]]:
    """Returns the first four operands of a kernel on id batches that need no exchange."""
    # The kernel can warn by itself, but an error has been raised by all the devices together.
    bounds = "warn" if inputs.layout.bounds == "warn" else "ignore"
    layout = dataclasses.replace(inputs.layout, bounds=bounds)
    id_batches = [inputs.id_batches[index] for index in indices]
    stacks_read = {key: stacks[key] for key in descriptors.stacks_read(layout, id_batches)}
    return layout, stacks_read, inputs.hyper, id_batches


def _exchanged_outputs(
    inputs: DeviceInputs, stacks: Stacks, indices: Sequence[int]
) -> tuple[Token, dict[int, jax.Array]]:
    """Returns a token, and the output of each of these id batches by its index."""
    layout, token = inputs.layout, ordering.no_token()
    arrived: list[Message] = []
    outputs: dict[int, jax.Array] = {}
    for key, arrays in stacks.items():
        for exchange in inputs.exchanges(layout.stacks[key], arrays, indices):
            read, message, unpooled = exchange.lookup(arrays)
            token += read
            arrived += [] if message is None else [message]
            for index, rows in unpooled.items():
                outputs[index] = outputs[index] + rows if index in outputs else rows

    shapes = {index: inputs.id_batches[index].output_shape(layout) for index in indices}
    packed = {run.batch_index for message in arrived for run in message.slots.runs()}
    if packed:
        outputs |= messages.unpack(layout, arrived, {i: shapes[i] for i in sorted(packed)})
        # With this, the update's messages can take the memory of these.
        token += ordering.token_of_results(outputs[min(packed)])
    # What is left has no ids.
    outputs |= {index: jnp.zeros(shapes[index]) for index in indices if index not in outputs}
    return token, {index: output.astype(layout.lookup_dtype) for index, output in outputs.items()}


def _lookup_on_device(
    inputs: DeviceInputs, stacks: Stacks, *_: object
) -> tuple[Token, tuple[jax.Array, ...]]:
    inputs.check_bounds(over_mesh=False)
    direct, exchanged = _divide(inputs)
    token, outputs = _exchanged_outputs(inputs, stacks, exchanged)
    if direct:
        read, direct_outputs = primitives.lookup(*_direct_operands(inputs, stacks, direct))
        token += read
        outputs.update(zip(direct, direct_outputs, strict=True))
    return token, tuple(outputs[index] for index in sorted(outputs))


def lookup(
    layout: Layout, stacks: Stacks, hyper: Array, id_batches: Sequence[IdBatch]
) -> tuple[Token, tuple[jax.Array, ...]]:
    """Returns a token for the update to wait on, and each id batch's output."""
    out_specs = jax.P(), spmd.id_batch_specs(layout.mesh_config, id_batches)
    return _on_each_device(
        _lookup_on_device, layout, stacks, hyper, id_batches, out_specs=out_specs
    )


def _weight_grad_on_device(
    inputs: DeviceInputs, stacks: Stacks, cotangents: Cotangents, _: object
) -> tuple[Token, tuple[jax.Array, ...]]:
    direct, exchanged = _divide(inputs)
    token = ordering.no_token()
    gradient = Gradient(cotangents, inputs.hyper, token)
    grads = {
        index: jnp.zeros(inputs.id_batches[index].ids.shape, jnp.float32) for index in exchanged
    }
    if direct:
        operands = _direct_operands(inputs, stacks, direct)
        token, direct_grads = primitives.weight_grad(*operands, [cotangents[i] for i in direct])
        grads.update(zip(direct, direct_grads, strict=True))

    for key, arrays in stacks.items():
        for exchange in inputs.exchanges(inputs.layout.stacks[key], arrays, exchanged):
            read, by_request = exchange.weight_grad(arrays, gradient)
            token += read
            for request, grad in zip(exchange.requests, by_request, strict=True):
                grads[request.batch_index] += grad
    return token, tuple(grads[index] for index in sorted(grads))


def weight_grad(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
) -> tuple[Token, tuple[jax.Array, ...]]:
    """Returns a token, and the gradient of each id batch's per-id weights, in its ids' shape."""
    out_specs = jax.P(), spmd.id_batch_specs(layout.mesh_config, id_batches)
    return _on_each_device(
        _weight_grad_on_device,
        layout,
        stacks,
        hyper,
        id_batches,
        cotangents=cotangents,
        out_specs=out_specs,
    )


def _update_on_device(
    inputs: DeviceInputs, stacks: Stacks, cotangents: Cotangents, controls: _Controls
) -> tuple[jax.Array, Stacks]:
    token, skip = controls
    assert token is not None
    gradient = Gradient(cotangents, inputs.hyper, token)

    def take_step(local_shard: LocalShard, arrays: Arrays, received: list[Received]) -> Arrays:
        # A skipped step drops its ids only here, so that it shares its lookup's routing.
        if skip is not None:
            received = [part.only(~skip) for part in received]
        return local_shard.update(arrays, received, token)

    bounds_errors = inputs.check_bounds(over_mesh=True)
    return bounds_errors, {
        key: inputs.deliver_gradient(inputs.layout.stacks[key], gradient, take_step, arrays)
        for key, arrays in stacks.items()
    }


def update(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
    token: Token,
    skip: jax.Array | None,
) -> tuple[jax.Array, Stacks]:
    """Takes an optimizer step, unless `skip`. Returns what `check_bounds` does, and new stacks."""
    return _on_each_device(
        _update_on_device,
        layout,
        stacks,
        hyper,
        id_batches,
        cotangents=cotangents,
        controls=(token, skip),
        out_specs=(jax.P(), spmd.stack_specs(layout, stacks)),
    )


def check_bounds(layout: Layout, id_batches: Sequence[IdBatch]) -> jax.Array:
    """Reports bad ids and offsets as the layout says. Returns their counts, `[tables, kinds]`."""

    def on_device(inputs: DeviceInputs, *_: object) -> jax.Array:
        return inputs.check_bounds(over_mesh=True)

    hyper = hyperparams.fixed(layout)
    return _on_each_device(on_device, layout, {}, hyper, id_batches, out_specs=jax.P())


def _norm_on_device(
    inputs: DeviceInputs, stacks: Stacks, cotangents: Cotangents, _: object
) -> jax.Array:
    def add_squares(
        local_shard: LocalShard, squares: jax.Array, received: list[Received]
    ) -> jax.Array:
        return squares + local_shard.squared_norm(received)

    gradient = Gradient(cotangents, inputs.hyper, ordering.no_token())
    total = zero = jnp.zeros((), jnp.float32)
    for key in stacks:
        stack = inputs.layout.stacks[key]
        squares = inputs.deliver_gradient(stack, gradient, add_squares, zero)
        total += collectives.reduce(jax.lax.psum, squares, stack.placement.axes)
    return total


def norm(
    layout: Layout,
    stacks: Stacks,
    hyper: Array,
    id_batches: Sequence[IdBatch],
    cotangents: Cotangents,
) -> jax.Array:
    """Returns the squared norm of the gradient of these stacks, which need hold no arrays."""
    return _on_each_device(
        _norm_on_device, layout, stacks, hyper, id_batches, cotangents=cotangents, out_specs=jax.P()
    )


def _packed_rows_on_device(
    inputs: DeviceInputs, stacks: Stacks, *_: object
) -> tuple[jax.Array, jax.Array]:
    inputs.check_bounds(over_mesh=False)
    layout, shape = inputs.layout, inputs.id_batches[0].ids.shape
    (width,) = layout.stacks[next(iter(stacks))].declared["weight"].row_shape
    reads, rows = jnp.zeros((*shape, 1), bool), jnp.zeros((*shape, width), jnp.uint8)
    for key, arrays in stacks.items():
        stack = layout.stacks[key]
        for exchange in inputs.exchanges(stack, arrays, [0], only=RowExchange):
            assert isinstance(exchange, RowExchange)
            fetched = column_split.join(stack, "weight", exchange.fetch_stored(arrays["weight"]))
            entries = exchange.unpooled_entries()[0]
            reads_stack = entries[..., None] >= 0
            reads |= reads_stack
            rows = jnp.where(reads_stack, take(fetched, entries), rows)
    return reads, rows


def packed_rows(layout: Layout, stacks: Stacks, id_batch: IdBatch) -> tuple[jax.Array, jax.Array]:
    """Fetches the stored bytes of an unpooled id batch's rows, from stacks of one packed format.

    Returns:
      Whether each id reads one of these stacks, `[*ids.shape, 1]`, and its row there,
      `[*ids.shape, width]`.
    """
    (spec,) = spmd.id_batch_specs(layout.mesh_config, [id_batch])
    hyper = hyperparams.fixed(layout)
    return _on_each_device(
        _packed_rows_on_device, layout, stacks, hyper, [id_batch], out_specs=spec
    )
