"""The functional core: `lookup`, `vjp` and `update`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jtbe._src.inputs import csr
from jtbe._src.inputs.csr import IdBatch, Inputs
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.ops import committing, dispatch, int8_output, placeholder, sparse_grad
from jtbe._src.ops.sparse_grad import SparseGrad
from jtbe._src.tables.pytree import Tables, is_stand_in
from jtbe._src.tables.validation import require_tables

# One array for a `Batch`, and a dict of arrays by feature for a dict.
Output = jax.Array | dict[str, jax.Array]


def require_outside_loss(tables: object, function_name: str) -> None:
    """Raises unless `tables` are real `Tables`, and not the stand-in that a loss is traced on."""
    if is_stand_in(tables):
        raise TypeError(
            f"jtbe.{function_name} cannot be used inside jtbe.value_and_grad, which takes the step "
            "itself. Use only jtbe.lookup there."
        )
    require_tables(tables)


def _require_float_output(tables: Tables) -> None:
    if tables.layout.output_dtype == jnp.uint8:
        raise TypeError(
            f"tables {tables.layout} have uint8 output, which has no gradient. Use jtbe.lookup, "
            "with the tables outside the loss's first argument."
        )


def to_id_batches(layout: Layout, inputs: Inputs) -> tuple[IdBatch, ...]:
    """Checks a user's inputs, and returns them as id batches that lie on the tables' mesh."""
    id_batches = csr.to_id_batches(layout, inputs)
    return spmd.like_id_batches(layout, id_batches, id_batches)


def _to_output(
    layout: Layout, inputs: Inputs, id_batches: Sequence[IdBatch], outputs: Sequence[jax.Array]
) -> Output:
    """Returns the id batches' outputs in the form of the user's inputs."""
    outputs = [
        spmd.by_example(layout.mesh_config, id_batch, output)
        for id_batch, output in zip(id_batches, outputs, strict=True)
    ]
    return csr.to_output(layout, inputs, id_batches, outputs)


def guarded_lookup(tables: Tables, inputs: Inputs, sentinel: jax.Array | None) -> Output:
    """Does `lookup`, and refuses a gradient that reaches `sentinel` but not the tables."""
    is_in_loss = is_stand_in(tables)
    if not is_in_loss:
        require_tables(tables)
    id_batches = to_id_batches(tables.layout, inputs)
    if not id_batches:
        return {}
    if is_in_loss:
        _require_float_output(tables)
        outputs = placeholder.lookup(tables, id_batches, sentinel)
    elif tables.layout.output_dtype == jnp.uint8:
        outputs = int8_output.read(tables, id_batches)
    else:
        outputs = committing.lookup(tables, id_batches, sentinel)
    return _to_output(tables.layout, inputs, id_batches, outputs)


def lookup(tables: Tables, inputs: Inputs) -> Any:
    """Looks up and pools any of the features, in one kernel.

    Args:
      tables: from `jtbe.init`.
      inputs: a `Batch`, or a dict by feature. An entry of the dict is an int array `[B]` with one
        id per example, an int array `[..., L]` padded with -1, or a `Jagged`. `RawIds` may
        stand for any of the ids, and a dynamic table takes no others.

    Returns:
      One array for a `Batch`, and a dict of arrays by feature for a dict. They have the tables'
      `output_dtype`, and these shapes for `B` examples:

      | Input | Pooled | With `pooling=None` |
      |---|---|---|
      | Ids `[B]` | `[B, dim]` | `[B, dim]` |
      | Ids `[..., L]` | `[..., dim]` | `[..., L, dim]` |
      | `Jagged` | `[B, dim]` | `[*values.shape, dim]` |
      | `Batch` | `[B, sum of dims]` | `[*values.shape, dim]` |
      | `Batch` with `batch_sizes` | Flat, for `jtbe.split_batch` | `[*values.shape, dim]` |

    Raises:
      TypeError: if `tables` is no `Tables`, or the ids are no integers or must be `RawIds`.
      ValueError: if a feature is unknown, or its ids, offsets and weights do not fit each other.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> jtbe.lookup(tables, {"item": jnp.array([[3, 7], [5, -1]])})["item"].shape
      (2, 8)
    """
    return guarded_lookup(tables, inputs, sentinel=None)


def vjp(tables: Tables, inputs: Inputs) -> tuple[Any, Callable[[Any], SparseGrad]]:
    """Returns a lookup's output, and a function from its cotangent to a `SparseGrad`.

    Args:
      tables: from `jtbe.init`.
      inputs: as for `jtbe.lookup`.

    Returns:
      `(output, pullback)`. `output` is that of `jtbe.lookup`. `pullback` takes a cotangent of the
      same form and shapes, and returns the gradient for `jtbe.update`. In a dict, a cotangent of
      None leaves that feature out of the step.

    Raises:
      TypeError: inside the loss of `jtbe.value_and_grad`, or if the tables have uint8 output.
      ValueError: for the inputs that `jtbe.lookup` refuses. `pullback` raises it if the cotangent's
        keys or shapes are not the output's.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> out, pullback = jtbe.vjp(tables, {"item": jnp.array([3, 7])})
      >>> cotangent = jax.grad(lambda out: jnp.square(out["item"]).sum())(out)
      >>> tables = jtbe.update(tables, pullback(cotangent))
    """
    require_outside_loss(tables, "vjp")
    _require_float_output(tables)
    layout = tables.layout
    id_batches = csr.detached(to_id_batches(layout, inputs))
    token, outputs = dispatch.read(tables, id_batches)

    def pullback(cotangent: object) -> SparseGrad:
        cotangents = csr.from_cotangent(layout, inputs, id_batches, cotangent)
        return sparse_grad.make(layout, id_batches, cotangents, token)

    return _to_output(layout, inputs, id_batches, outputs), pullback


def _require_sparse_grad(grad: object) -> None:
    if isinstance(grad, dict) and any(isinstance(entry, SparseGrad) for entry in grad.values()):
        raise TypeError(f"update takes one collection's gradient. Choose from {list(grad)}.")
    if not isinstance(grad, SparseGrad):
        raise TypeError(
            f"update takes a SparseGrad from jtbe.vjp, not {type(grad).__name__}. For the result "
            "of jax.grad, use jtbe.commit."
        )


def update(tables: Tables, grad: SparseGrad, *, skip: ArrayLike | None = None) -> Tables:
    """Takes one optimizer step on the rows that `grad` names, with duplicates summed.

    It works in place in a jitted function that donates the tables, and copies them otherwise.

    Args:
      tables: the tables that were looked up.
      grad: from the pullback of `jtbe.vjp`, or from `jtbe.sparse_value_and_grad`.
      skip: a boolean, which may be traced. If it is true, nothing changes, not even the step count.

    Returns:
      The tables after the step, with the same shapes.

    Raises:
      TypeError: inside the loss of `jtbe.value_and_grad`, if `grad` is no `SparseGrad`, or if
        `skip` is not one boolean.
      ValueError: if `grad` is for other tables or features.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> out, pullback = jtbe.vjp(tables, {"item": jnp.array([3, 7])})
      >>> tables = jtbe.update(tables, pullback({"item": jnp.ones((2, 8))}))
      >>> tables.state_dict()["step"]
      1
    """
    require_outside_loss(tables, "update")
    _require_sparse_grad(grad)
    sparse_grad.require_same_tables(tables.layout, grad.layout)
    if skip is not None:
        skip = jnp.asarray(skip)
        if skip.shape != () or skip.dtype != bool:
            raise TypeError(f"skip must be one boolean, not {skip.dtype} of shape {skip.shape}.")
    return dispatch.step(tables, grad.parts, grad._kernel_cotangents, grad.token, skip)
