"""Benchmarks of whole NNX training steps."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jtbe
from against_itself.harness import (
    ADAGRAD,
    Call,
    as_dict,
    batches_for,
    specs_for,
    time_in_turns,
    warmed_up,
)
from common import dlrm
from common.markdown import print_ratios
from common.workloads import Workload, workload_named

# Takes a model, its optimizer and a batch. It updates the first two, and returns the loss.
TrainStep = Callable[[nnx.Module, nnx.Optimizer, object], jax.Array]


def _stepper(
    step: TrainStep, model: nnx.Module, optimizer: nnx.Optimizer | None, batches: Sequence[object]
) -> Call:
    """Returns a function that takes a step on the next of these batches."""
    upcoming = itertools.cycle(jax.device_put(batches))

    def call() -> tuple[jax.Array, list[jax.Array]]:
        loss = step(model, optimizer, next(upcoming))
        return loss, jax.tree.leaves((model, optimizer))

    return warmed_up(call)


def _embedding_bag(workload: Workload) -> jtbe.EmbeddingBag:
    return jtbe.EmbeddingBag(specs_for(workload), optimizer=ADAGRAD, rngs=nnx.Rngs(0))


def _mean_square(output: jax.Array) -> jax.Array:
    return jnp.square(output).mean()


@nnx.jit(donate_argnums=(0, 1))
def _value_and_grad_step(
    model: jtbe.EmbeddingBag, optimizer: nnx.Optimizer, batch: jtbe.Batch
) -> jax.Array:
    loss, grads = jtbe.value_and_grad(lambda model: _mean_square(model(batch)))(model)
    optimizer.update(model, grads)
    return loss


@jax.jit(donate_argnums=0)
def _vjp_and_update(tables: jtbe.Tables, batch: jtbe.Batch) -> tuple[jax.Array, jtbe.Tables]:
    output, pullback = jtbe.vjp(tables, batch)
    loss, cotangent = jax.value_and_grad(_mean_square)(output)
    return loss, jtbe.update(tables, pullback(cotangent))


def _explicit_step(model: jtbe.EmbeddingBag, optimizer: None, batch: jtbe.Batch) -> jax.Array:
    loss, model.tables = _vjp_and_update(model.tables, batch)
    return loss


def benchmark_nnx(scale: float, rounds: int) -> None:
    """Times `value_and_grad` against `vjp` and `update`, on the same loss."""
    pairs = {}
    for name in ("dlrm", "skewed", "many"):
        workload = workload_named(name, scale)
        batches = batches_for(workload)
        model = _embedding_bag(workload)
        optimizer = nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param)
        steps = {
            "value_and_grad": _stepper(_value_and_grad_step, model, optimizer, batches),
            "explicit": _stepper(_explicit_step, model, None, batches),
        }
        ms = time_in_turns(steps, rounds)
        pairs[name] = ms["value_and_grad"], ms["explicit"]
    print_ratios("value_and_grad, against vjp and update", pairs)


class _PlainEmbedding(nnx.Module):
    """Sum-pooled tables as one would write them without jtbe."""

    def __init__(self, workload: Workload) -> None:
        rngs = nnx.Rngs(0)
        self.tables = nnx.List(nnx.Embed(rows, workload.dim, rngs=rngs) for rows in workload.rows)

    def __call__(self, ids: dict[str, jax.Array]) -> dict[str, jax.Array]:
        pairs = zip(ids, self.tables, strict=True)
        return {name: table(ids[name]).sum(axis=1) for name, table in pairs}


@nnx.jit(donate_argnums=(0, 1))
def _plain_step(model: dlrm.DLRM, optimizer: nnx.Optimizer, batch: dict[str, object]) -> jax.Array:
    loss, grads = nnx.value_and_grad(dlrm.loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss


def benchmark_model(scale: float, rounds: int) -> None:
    """Times a step of DLRM-DCNv2 on `nnx.Embed` with optax, against the same model on jtbe."""
    workload = workload_named("dlrm", scale)
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(workload.batch, dlrm.NUMBERS)).astype(np.float32)
    labels = rng.integers(0, 2, workload.batch).astype(np.float32)
    batches = [
        {"ids": as_dict(workload, batch), "numbers": numbers, "label": labels}
        for batch in batches_for(workload)
    ]

    def stepper(embed: nnx.Module, step: TrainStep) -> Call:
        model = dlrm.DLRM(embed, len(workload.rows), workload.dim, nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adagrad(1e-3), wrt=nnx.Param)
        return _stepper(step, model, optimizer, batches)

    steps = {
        "plain": stepper(_PlainEmbedding(workload), _plain_step),
        "jtbe": stepper(_embedding_bag(workload), dlrm.train_step),
    }
    ms = time_in_turns(steps, rounds)
    print_ratios("DLRM-DCNv2", {"nnx.Embed, against jtbe": (ms["plain"], ms["jtbe"])})
