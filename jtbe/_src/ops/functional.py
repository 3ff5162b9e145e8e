"""The functional core: `lookup`, `vjp` and `update`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jtbe._src.inputs import csr
from jtbe._src.inputs.csr import IdBatch, Inputs
from jtbe._src.layout.structure import Layout
from jtbe._src.mesh import spmd
from jtbe._src.ops import dispatch, int8_output, lookup_vjp, placeholder, sparse_grad
from jtbe._src.ops.sparse_grad import SparseGrad
from jtbe._src.tables.pytree import Tables, is_stand_in, require_tables


def _require_floats(tables: Tables) -> None:
    if tables.layout.output_dtype == jnp.uint8:
        raise TypeError(
            f"tables {tables.layout} have uint8 output, which has no gradient. Use jtbe.lookup, "
            "with the tables outside the loss's first argument."
        )


def to_id_batches(layout: Layout, inputs: Inputs) -> tuple[IdBatch, ...]:
    id_batches = csr.to_id_batches(layout, inputs)
    return spmd.like_id_batches(layout, id_batches, id_batches)


def _to_output(layout: Layout, inputs: Inputs, id_batches: Sequence[IdBatch], arrays: Any) -> Any:
    arrays = [
        spmd.by_example(layout.mesh_config, *pair) for pair in zip(id_batches, arrays, strict=True)
    ]
    return csr.to_output(layout, inputs, id_batches, arrays)


def guarded_lookup(tables: Tables, inputs: Inputs, sentinel: Any) -> Any:
    """A lookup that refuses a gradient which reaches `sentinel` but not the tables."""
    if not (is_in_loss := is_stand_in(tables)):
        require_tables(tables)
    id_batches = to_id_batches(tables.layout, inputs)
    if not id_batches:
        return {}
    if is_in_loss:
        _require_floats(tables)
        outputs = placeholder.mark(tables, id_batches, sentinel)
    elif tables.layout.output_dtype == jnp.uint8:
        outputs = int8_output.read(tables, id_batches)
    else:
        outputs = lookup_vjp.read(None, tables, id_batches, None, sentinel)
    return _to_output(tables.layout, inputs, id_batches, outputs)


def lookup(tables: Tables, inputs: Inputs) -> Any:
    """Looks up and pools any of the features, in one kernel. The output has the form of the input.

    Args:
      inputs: a `Batch`, which gives one array, or a dict by feature, which gives a dict. An entry
        is an int array `[B]` (one id an example), an int array `[..., L]` padded with -1, or a
        `Jagged`.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> jtbe.lookup(tables, {"item": jnp.array([[3, 7], [5, -1]])})["item"].shape
      (2, 8)
    """
    return guarded_lookup(tables, inputs, None)


def require_outside_loss(tables: Any, name: str) -> None:
    if is_stand_in(tables):
        raise TypeError(
            f"jtbe.{name} cannot be used inside jtbe.value_and_grad, which takes the step itself. "
            "Use only jtbe.lookup there."
        )
    require_tables(tables)


def vjp(tables: Tables, inputs: Inputs) -> tuple[Any, Callable[[Any], SparseGrad]]:
    """Returns a lookup's output, and a function from its cotangent to a `SparseGrad`.

    The cotangent has the output's form. In a dict, None leaves that feature out of the step.

    Example:
      >>> tables = jtbe.init(0, {"item": jtbe.TableSpec(100, 8)}, optimizer=jtbe.optim.sgd(0.1))
      >>> out, pullback = jtbe.vjp(tables, {"item": jnp.array([3, 7])})
      >>> cotangent = jax.grad(lambda out: jnp.square(out["item"]).sum())(out)
      >>> tables = jtbe.update(tables, pullback(cotangent))
    """
    require_outside_loss(tables, "vjp")
    _require_floats(tables)
    layout = tables.layout
    id_batches = csr.detached(to_id_batches(layout, inputs))
    token, outputs = dispatch.read(tables, id_batches)

    def pullback(cotangent: Any) -> SparseGrad:
        cotangents = csr.from_cotangent(layout, inputs, id_batches, cotangent)
        return sparse_grad.make(layout, id_batches, cotangents, token)

    return _to_output(layout, inputs, id_batches, outputs), pullback


def update(tables: Tables, grad: SparseGrad, *, skip: Any = None) -> Tables:
    """Takes one optimizer step on the rows that `grad` names, with duplicates summed.

    It works in place in a jitted function that donates the tables, and copies them otherwise.

    Args:
      skip: a boolean, which may be traced. If it is true, nothing changes, not even the step count.
    """
    require_outside_loss(tables, "update")
    if isinstance(grad, dict) and any(isinstance(own, SparseGrad) for own in grad.values()):
        raise TypeError(f"update takes one collection's gradient. Choose from {list(grad)}.")
    if not isinstance(grad, SparseGrad):
        raise TypeError(
            f"update takes a SparseGrad from jtbe.vjp, not {type(grad).__name__}. For the result "
            "of jax.grad, use jtbe.commit."
        )
    sparse_grad.require_same_tables(tables.layout, grad.layout)
    if skip is not None and ((skip := jnp.asarray(skip)).shape != () or skip.dtype != bool):
        raise TypeError(f"skip must be one boolean, not {skip.dtype} of shape {skip.shape}.")
    return dispatch.step(tables, grad.parts, grad._given_cotangents, grad.token, skip)
