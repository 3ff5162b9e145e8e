"""Races jtbe against itself away from the five workloads, and prints Markdown tables.

shapes   ragged bags, one table or one id that takes most ids, and dict inputs
cores    a step on one core, against all of them
nnx      a whole NNX step through jtbe.value_and_grad, against vjp and update
fixed    what does not grow with the ids: a tiny lookup, and compiling a step on 1,000 tables
scaling  time and workspace at ten times the ids
hashing  hash_ids on a million raw ids
model    a whole DLRM-DCNv2 step, against the same model on nnx.Embed with optax
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx
from variants import Trainer, main, print_table, race, trainer_for, workload_named
from worker import measure
from workloads import BATCHES, DEFAULT_NAMES, LEARNING_RATE, Workload, make_inputs

import jtbe

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import dlrm_model

ADAGRAD = jtbe.optim.rowwise_adagrad(LEARNING_RATE)


def _by_table(workload: Workload, batch: jtbe.Batch) -> dict[str, np.ndarray]:
    pieces = np.split(batch.values, workload.bounds[1:-1])
    return {f"t{i:03}": ids.reshape(workload.batch, -1) for i, ids in enumerate(pieces)}


def _print_ratios(
    what: str,
    pairs: dict[str, tuple[float, float]],
    titles: tuple[str, str] = ("ms", "Against, ms"),
) -> None:
    rows = ([name, f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}"] for name, (a, b) in pairs.items())
    print_table([what, *titles, "Ratio"], rows)


def shapes_race(scale: float, rounds: int) -> None:
    """Each against the uniform workload, whose tables, bags and count of ids it keeps."""
    (workload, batches), rng = workload_named("uniform", scale), np.random.default_rng(0)
    trainer, total, offsets = trainer_for(workload), workload.bounds[-1], workload.offsets
    ragged = np.r_[0, np.sort(rng.integers(0, total, len(offsets) - 2)), total].astype(np.int32)
    lengths = [total // workload.batch - len(workload.rows) + 1] + [1] * (len(workload.rows) - 1)
    lopsided = dataclasses.replace(workload, lengths=tuple(lengths)).offsets
    variants = {
        "ragged bags": [jtbe.Batch(batch.values, ragged) for batch in batches],
        "one table takes 96% of the ids": [jtbe.Batch(batch.values, lopsided) for batch in batches],
        "one id is half the batch": [
            jtbe.Batch(batch.values * rng.integers(0, 2, total, np.int32), offsets)
            for batch in batches
        ],
        "a dict of arrays": [_by_table(workload, batch) for batch in batches],
    }
    steps = {name: trainer.stepper(own) for name, own in {"": batches, **variants}.items()}
    ms = race(steps, rounds)
    pairs = {name: (ms[name], ms[""]) for name in variants}
    del trainer, steps

    for name in ("onehot", "many"):
        workload, batches = workload_named(name, scale)
        trainer, dicts = trainer_for(workload), [_by_table(workload, batch) for batch in batches]
        ms = race({0: trainer.stepper(dicts), 1: trainer.stepper(batches)}, rounds)
        pairs[f"a dict of arrays, on {name}"] = ms[0], ms[1]
    _print_ratios("Step", pairs)


def _process(**options: Any) -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), **options
    )


@functools.lru_cache(maxsize=1)
def _workload_stepper(name: str, scale: float) -> Callable[[], Any]:
    workload, batches = workload_named(name, scale)
    return trainer_for(workload).stepper(batches)


def _turn(name: str, scale: float) -> list[float]:
    return measure(_workload_stepper(name, scale), jax.block_until_ready, "cpu", least_calls=2)


def cores_race(scale: float, rounds: int) -> None:
    """In two processes, since XLA sizes its thread pool once."""
    cores, pairs = sorted(os.sched_getaffinity(0)), {}
    with contextlib.ExitStack() as stack:
        pinned = (
            _process(initializer=os.sched_setaffinity, initargs=(0, c)) for c in (cores[:1], cores)
        )
        both = list(map(stack.enter_context, pinned))
        for name in (*DEFAULT_NAMES, "dim12", "dim100", "dim500"):
            samples: list[list[float]] = [[], []]
            for _, (process, own) in itertools.product(
                range(rounds), zip(both, samples, strict=True)
            ):
                own += process.submit(_turn, name, scale).result()
            pairs[name] = tuple(1e3 * statistics.median(own) for own in samples)
    _print_ratios("Step", pairs, ("One core, ms", f"All {len(cores)}, ms"))


def _repeating(step: Any, state: tuple[Any, ...], batches: Any) -> Callable[[], Any]:
    """For a step that updates NNX modules."""
    upcoming = itertools.cycle(jax.device_put(batches))

    def call() -> Any:
        return step(*state, next(upcoming)), jax.tree.leaves(state)

    jax.block_until_ready(call())
    return call


def _embedding_bag(workload: Workload) -> jtbe.EmbeddingBag:
    specs = {f"t{i:03}": jtbe.TableSpec(rows, workload.dim) for i, rows in enumerate(workload.rows)}
    return jtbe.EmbeddingBag(specs, optimizer=ADAGRAD, rngs=nnx.Rngs(0))


def nnx_race(scale: float, rounds: int) -> None:
    """Both take the same loss, and its gradient."""

    def loss(output: jax.Array) -> jax.Array:
        return jnp.square(output).mean()

    @nnx.jit(donate_argnums=(0, 1))
    def fused(model: Any, optimizer: Any, batch: Any) -> jax.Array:
        value, grads = jtbe.value_and_grad(lambda model: loss(model(batch)))(model)
        optimizer.update(model, grads)
        return value

    @jax.jit(donate_argnums=0)
    def explicit(tables: jtbe.Tables, batch: Any) -> tuple[jax.Array, jtbe.Tables]:
        output, pullback = jtbe.vjp(tables, batch)
        value, cotangent = jax.value_and_grad(loss)(output)
        return value, jtbe.update(tables, pullback(cotangent))

    def by_hand(model: Any, batch: Any) -> jax.Array:
        value, model.tables = explicit(model.tables, batch)
        return value

    pairs = {}
    for name in ("dlrm", "skewed", "many"):
        workload, batches = workload_named(name, scale)
        model = _embedding_bag(workload)
        state = model, nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param)
        steps = _repeating(fused, state, batches), _repeating(by_hand, (model,), batches)
        pairs[name] = tuple(race(dict(enumerate(steps)), rounds).values())
    _print_ratios("value_and_grad, against vjp and update", pairs)


def fixed_race(scale: float, rounds: int) -> None:
    tables = jtbe.init(0, {"t": jtbe.TableSpec(1000, 16)}, optimizer=ADAGRAD)
    lookup, ids = jax.jit(jtbe.lookup), {"t": jnp.arange(32).reshape(8, 4)}
    jax.block_until_ready(lookup(tables, ids))
    (ms,) = race({0: lambda: lookup(tables, ids)}, rounds).values()
    rows = [["a lookup of 32 ids", f"{1e3 * ms:.0f} µs"]]

    names = [f"t{i:04}" for i in range(max(1, round(1000 * scale)))]
    trainer = Trainer(dict.fromkeys(names, jtbe.TableSpec(100, 16)), ADAGRAD)
    arrays = dict.fromkeys(names, np.zeros((8, 2), np.int32))
    for form, inputs in {"Batch": jtbe.Batch.from_padded(arrays), "dict": arrays}.items():
        start = time.perf_counter()
        trainer.stepper([inputs])
        what = f"the first step on {len(names):,} tables, from a {form}"
        rows.append([what, f"{time.perf_counter() - start:.1f} s"])
    print_table(["Call", "Time"], rows)


def _stepper(scale: float, times: int) -> Callable[[], Any]:
    workload, _ = workload_named("skewed", scale)
    workload = dataclasses.replace(workload, batch=workload.batch * times)
    batches = [jtbe.Batch(ids, workload.offsets) for ids in make_inputs(workload).ids]
    return trainer_for(workload).stepper(batches)


def _workspace(scale: float, times: int) -> float:
    """Megabytes that a process keeps after its steps: the kernels' scratch, and its inputs."""

    def resident() -> int:
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    small = _stepper(scale / 1000, 1)
    jax.block_until_ready(small())
    workload, _ = workload_named("skewed", scale)
    before, step = resident(), _stepper(scale, times)
    for _ in range(BATCHES):
        jax.block_until_ready(step())
    return (1024 * (resident() - before) - sum(workload.rows) * workload.row_bytes) / 1e6


def scaling_race(scale: float, rounds: int) -> None:
    ms = race({times: _stepper(scale, times) for times in (1, 10)}, rounds)
    with _process(max_tasks_per_child=1) as pool:
        megabytes = list(pool.map(_workspace, [scale] * 2, ms))
    figures = {"step, ms": list(ms.values()), "memory beyond the tables, MB": megabytes}
    rows = ([name, f"{a:.1f}", f"{b:.1f}", f"{b / a:.1f}"] for name, (a, b) in figures.items())
    print_table(["On skewed", "Its batch", "Ten times that", "Ratio"], rows)


def hashing_race(scale: float, rounds: int) -> None:
    ints = np.random.default_rng(0).integers(0, 2**63, max(1, round(1_000_000 * scale)))
    strings = [f"{x:032x}" for x in ints.tolist()]
    forms = {"an int64 array": ints, "a list of ints": ints.tolist(), "a list of strings": strings}
    forms["a pandas column of strings"] = pd.Series(strings)
    ms = race({n: functools.partial(jtbe.hash_ids, x, 10**6) for n, x in forms.items()}, rounds)
    rows = ([name, f"{len(ints) / x / 1e3:.1f}"] for name, x in ms.items())
    print_table(["hash_ids on", "Millions a second"], rows)


class _PlainEmbedding(nnx.Module):
    def __init__(self, workload: Workload) -> None:
        rngs = nnx.Rngs(0)
        self.tables = nnx.List(nnx.Embed(rows, workload.dim, rngs=rngs) for rows in workload.rows)

    def __call__(self, ids: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {n: table(ids[n]).sum(axis=1) for n, table in zip(ids, self.tables, strict=True)}


def model_race(scale: float, rounds: int) -> None:
    @nnx.jit(donate_argnums=(0, 1))
    def plain_step(model: Any, optimizer: Any, batch: Any) -> jax.Array:
        loss, grads = nnx.value_and_grad(dlrm_model.loss_fn)(model, batch)
        optimizer.update(model, grads)
        return loss

    (workload, batches), rng = workload_named("dlrm", scale), np.random.default_rng(0)
    dense = {
        "numbers": rng.normal(size=(workload.batch, dlrm_model.NUMBERS)).astype(np.float32),
        "label": rng.integers(0, 2, workload.batch).astype(np.float32),
    }
    batches = [{"ids": _by_table(workload, batch), **dense} for batch in batches]
    steps = {}
    for embed, step in [
        (_PlainEmbedding(workload), plain_step),
        (_embedding_bag(workload), dlrm_model.train_step),
    ]:
        model = dlrm_model.DLRM(embed, len(workload.rows), workload.dim, nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adagrad(1e-3), wrt=nnx.Param)
        steps[step] = _repeating(step, (model, optimizer), batches)
    _print_ratios("DLRM-DCNv2", {"nnx.Embed, against jtbe": tuple(race(steps, rounds).values())})


if __name__ == "__main__":
    races = [shapes_race, cores_race, nnx_race, fixed_race, scaling_race, hashing_race, model_race]
    main({race.__name__.removesuffix("_race"): race for race in races}, __doc__)
