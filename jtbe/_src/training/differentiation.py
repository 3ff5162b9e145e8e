"""Differentiates a function of dense parameters and tables, whatever holds them."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Fact, Rewritten
from jtbe._src.inputs import csr
from jtbe._src.kernels import primitives
from jtbe._src.ops import lookup_vjp, sparse_grad
from jtbe._src.ops.sparse_grad import SparseGrad
from jtbe._src.tables import pytree
from jtbe._src.tables.pytree import Tables, require_tables
from jtbe._src.training import loss_transforms, replaying
from jtbe._src.training.pytrees import dense_params
from jtbe._src.training.replaying import Probe

# It takes the dense parameters and a stand-in for each collection. It returns the value, the aux,
# and the stand-ins as the loss has left them.
Loss = Callable[[Any, Sequence[Tables]], tuple[Any, Any, Sequence[Tables]]]

_is_tracing = contextvars.ContextVar("is_tracing", default=False)


@contextlib.contextmanager
def _set(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    reset = flag.set(True)
    try:
        yield
    finally:
        flag.reset(reset)


def _identity(array: Any) -> int:
    """Returns what tells an array from others. JAX holds a NumPy constant through a new view."""
    return array.ctypes.data if isinstance(array, np.ndarray) else id(array)


class _ClosedOver(jax_compat.Dataflow):
    """Raises if a program looks up any of these tables as constants, which it cannot train."""

    def __init__(self, collections: Sequence[Tables]) -> None:
        self._by_weight = {
            _identity(arrays["weight"]): tables
            for tables in collections
            for arrays in tables.stacks.values()
        }

    def of_constant(self, value: Any) -> Fact:
        return self._by_weight.get(_identity(value))

    def join(self, a: Fact, b: Fact) -> Fact:
        return a or b

    def apply(self, eqn: Any, facts: list[Fact]) -> Rewritten:
        tables = next(filter(None, facts), None)
        if tables and eqn.primitive is primitives.lookup.primitive:
            raise ValueError(
                f"the loss looks up {tables!r} from outside its first argument, so they would not "
                "be trained. Use the tables or the model that the loss is passed, not ones it "
                "closes over."
            )
        is_move = jax_compat.operation(eqn) in loss_transforms.MOVES
        return [eqn], facts if is_move else [None] * len(eqn.outvars)


def _trace(loss: Loss, params: Any, tables: Sequence[Tables]) -> tuple[Any, list[Any], Any]:
    """Returns the loss as a program whose sites know their tables, its inputs and output tree."""
    stand_ins = pytree.stand_ins(tables)
    with _set(_is_tracing):
        program, shapes = jax.make_jaxpr(loss, return_shape=True)(params, stand_ins)
    followed = loss_transforms.follow(program, jax.tree.leaves(params), tables)
    found = followed.collections[len(jax.tree.leaves(shapes[:2])) :]
    for i, (collection, after) in enumerate(zip(tables, shapes[2], strict=True)):
        count = len(jax.tree.leaves(after))
        own, found = found[:count], found[count:]
        if set(own) != {i}:
            raise ValueError(
                f"the loss replaces or changes tables {collection.layout} in the model that it is "
                "passed, and their step would undo that. Assign to them outside the loss."
            )
    for message in followed.warnings:
        warnings.warn(message, stacklevel=5)
    return followed.program, jax.tree.leaves(stand_ins), jax.tree.structure(shapes)


def differentiate(
    loss: Loss, params: Any, tables: Sequence[Tables]
) -> tuple[Any, Any, Any, list[SparseGrad]]:
    """Returns the value and aux of a loss, and the dense and sparse gradients."""
    if _is_tracing.get():
        raise ValueError(
            "jtbe.value_and_grad cannot be nested in another's loss. Call them one after the other."
        )
    if not tables:
        raise ValueError(
            "the first argument of the loss holds no jtbe.Tables or EmbeddingBag, so none would be "
            "trained. Pass them in it, as in {'tables': tables, 'dense': params}. To train no "
            "tables at all, use jax.value_and_grad."
        )
    for collection in tables:
        require_tables(collection)
    program, stand_ins, output_tree = _trace(loss, params, tables)
    lookup_calls = replaying.find(program)
    read = {lookup_call.collection for lookup_call in lookup_calls}
    if unread := [collection for i, collection in enumerate(tables) if i not in read]:
        _ClosedOver(unread).run(program, [None] * len(program.in_avals))
    used: list[set[int]] = [set() for _ in lookup_calls]

    def tapped(params: Any, perturbations: Any) -> tuple[Any, Any]:
        probes = [
            Probe(tables[lookup_call.collection], used[i], perturbations[i])
            for i, lookup_call in enumerate(lookup_calls)
        ]
        outputs, found = replaying.replay(program, [*jax.tree.leaves(params), *stand_ins], probes)
        value, aux, _ = output_tree.unflatten(outputs)
        return value, (aux, found)

    with _set(lookup_vjp.only_perturbations):
        gradient = jax.value_and_grad(tapped, (0, 1), has_aux=True)
        (value, (aux, found)), (grads, perturbations) = gradient(
            params, [lookup_call.perturbation() for lookup_call in lookup_calls]
        )

    # The update must wait for every read, or XLA would copy the tables to keep the old values.
    token = _after(
        dense_params((value, aux, grads)), [perturbation.token for perturbation in perturbations]
    )
    sparse = []
    for index, collection in enumerate(tables):
        own = [i for i, lookup_call in enumerate(lookup_calls) if lookup_call.collection == index]
        id_batches = csr.detached([id_batch for i in own for id_batch in found[i]])
        cotangents = [
            y if j in used[i] else None for i in own for j, y in enumerate(perturbations[i].outputs)
        ]
        sparse.append(sparse_grad.make(collection.layout, id_batches, cotangents, token))
    return value, aux, grads, sparse


@jax.jit
def _after(*trees: Any) -> jax.Array:
    """A number that cannot be computed before these arrays."""

    def touch(x: Any) -> jax.Array:
        # An array whose type is sharded cannot be sliced.
        if not any(jax.typeof(x).sharding.spec):
            x = x[(slice(1),) * x.ndim]
        return (x == 0).any()

    leaves = [x for x in jax.tree.leaves(trees) if not jnp.issubdtype(x.dtype, jax.dtypes.extended)]
    return jnp.stack(list(map(touch, leaves))).sum(dtype=jnp.float32)
