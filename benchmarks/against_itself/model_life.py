"""What follows a model's first run: optax's rules, changed rows, and retrieval."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jtbe
from against_itself import harness
from against_itself.dynamic_tables import fixed_turn, milliseconds
from against_itself.harness import Trainer, time_in_turns, warmed_up
from against_itself.placements import Placement, placements
from common.markdown import print_table
from common.workloads import DEFAULT_NAMES, LEARNING_RATE, Workload, scaled, workload_named

TRANSFORMATIONS = {
    "Lion": optax.scale_by_lion(),
    "RMSprop": optax.scale_by_rms(),
    "Yogi": optax.scale_by_yogi(),
    "LAMB": optax.chain(optax.scale_by_adam(), optax.scale_by_trust_ratio()),
}


def _cases(scale: float) -> Iterator[tuple[Placement, Workload]]:
    for placement, name in itertools.product(placements(), DEFAULT_NAMES):
        yield placement, workload_named(name, scale)


def benchmark_optax(scale: float, rounds: int) -> None:
    """Times steps with `from_optax` and with FTRL against those of the fused Adam."""
    optimizers = {
        name: jtbe.optim.from_optax(tx, LEARNING_RATE, name=name)
        for name, tx in TRANSFORMATIONS.items()
    }
    optimizers["FTRL"] = jtbe.optim.ftrl(LEARNING_RATE, l1=1e-3)
    rows = []
    # Tables with two wide slots are three times as large, and two sets of them must fit in memory.
    for placement, workload in _cases(scale):
        workload = replace(workload, rows=tuple(scaled(count, 0.5) for count in workload.rows))
        adam = fixed_turn(workload, placement, optimizer=jtbe.optim.adam(LEARNING_RATE))
        adam_ms, ratios = [], []
        for optimizer in optimizers.values():
            turns = {"adam": adam, "other": fixed_turn(workload, placement, optimizer=optimizer)}
            ms = milliseconds(turns, rounds)
            adam_ms.append(ms["adam"])
            ratios.append(f"{ms['other'] / ms['adam']:.2f}x")
            del turns
        rows.append([workload.name, placement.title, f"{statistics.median(adam_ms):.1f}", *ratios])
        del adam
    print_table(["Workload", "Placement", "Fused Adam, ms", *optimizers], rows)


def benchmark_tracking(scale: float, rounds: int) -> None:
    """Times steps with and without `track_changes`."""
    rows = []
    for placement, workload in _cases(scale):
        ms = milliseconds(
            {
                "plain": fixed_turn(workload, placement),
                "tracked": fixed_turn(workload, placement, track_changes=True),
            },
            rounds,
        )
        figures = (
            f"{ms['plain']:.1f}",
            f"{ms['tracked']:.1f}",
            f"{ms['tracked'] / ms['plain']:.2f}x",
        )
        rows.append([workload.name, placement.title, *figures])
    print_table(["Workload", "Placement", "Step, ms", "Tracked, ms", "Ratio"], rows)


def _timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _publish(trainer: Trainer, ids: np.ndarray, folder: Path) -> dict[str, float]:
    """Takes a step on these ids. Returns the seconds and the bytes of each way to pass it on."""
    save, server = jtbe.checkpoint.save, jtbe.quant.quantize(trainer.tables, "int8")
    save(folder / "base", trainer.tables)
    cotangent = np.ones((len(ids), 64), np.float32)
    trainer.tables, _ = harness.take_step(trainer.tables, {"t": ids}, {"t": cotangent})
    tables, sent = jax.block_until_ready(trainer.tables), []

    def send() -> jtbe.Tables:
        sent.append(tables.changes(server.step_count, slots=False).to_bytes())
        return server.with_changes(jtbe.Changes.from_bytes(sent[0]), donate=True)

    figures = {
        "full": _timed(lambda: save(folder / "full", tables)),
        "link": _timed(lambda: save(folder / "link", tables, base=folder / "base")),
        "quantize": _timed(lambda: jtbe.quant.quantize(tables, "int8")),
        "changes": _timed(send),
        "background": _timed(lambda: sent.append(save(folder / "late", tables, background=True))),
    }
    sent[-1].result()
    return figures | {"share": _size(folder / "link") / _size(folder / "full")}


def benchmark_saves(scale: float, rounds: int) -> None:
    """Times the ways to pass on a step that changed 1% of a table's rows."""
    count, rng, rows = scaled(2_000_000, scale), np.random.default_rng(0), []
    for placement in placements():
        specs = {"t": jtbe.TableSpec(count, 64, sharding=placement.sharding, track_changes=True)}
        trainer, runs = Trainer(specs, mesh=placement.mesh), []
        for _ in range(1 + rounds):  # The first compiles.
            with tempfile.TemporaryDirectory() as folder:
                ids = rng.choice(count, count // 100, replace=False).astype(np.int32)
                runs.append(_publish(trainer, ids, Path(folder)))
        median = {name: statistics.median(run[name] for run in runs[1:]) for name in runs[0]}
        seconds = [median[name] for name in ("full", "background", "link", "quantize", "changes")]
        rows.append([placement.title, f"{median['share']:.1%}", *(f"{s:.2f}" for s in seconds)])
    titles = ["Full save", "Until a background one returns", "Save with a base", "quantize"]
    titles.append("changes and with_changes")
    print_table(["Placement", "Bytes with a base", *(f"{title}, s" for title in titles)], rows)


@jax.jit(static_argnums=2)
def _dense_top_k(weight: jax.Array, queries: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    return jax.lax.top_k(jnp.matmul(queries, weight.T, precision="highest"), k)


def benchmark_top_k(scale: float, rounds: int) -> None:
    """Times `top_k` on a bfloat16 table against a product and `lax.top_k` on a float32 copy."""
    count, rows = scaled(2_000_000, scale), []
    top_k = jax.jit(jtbe.top_k, static_argnums=(1, 3))
    for placement in placements():
        specs = {"t": jtbe.TableSpec(count, 64, dtype=jnp.bfloat16, sharding=placement.sharding)}
        tables = Trainer(specs, mesh=placement.mesh).tables
        copy = jax.device_put(np.asarray(tables.weight("t")))
        for batch, k in [(1, 10), (16, 100), (256, 10), (256, 100), (256, 1000)]:
            k = min(k, count)
            queries = np.random.default_rng(0).normal(size=(batch, 64)).astype(np.float32)
            ours = top_k.lower(tables, "t", queries, k).compile()
            calls = {
                "top_k": warmed_up(lambda f=ours, t=tables, q=queries: f(t, q)),
                "dense": warmed_up(lambda w=copy, q=queries, k=k: _dense_top_k(w, q, k)),
            }
            np.testing.assert_allclose(calls["top_k"]()[0], calls["dense"]()[0], atol=1e-5)
            ms = time_in_turns(calls, rounds)
            megabytes = ours.memory_analysis().temp_size_in_bytes / 1e6
            figures = (
                f"{ms['top_k']:,.0f}",
                f"{ms['dense']:,.0f}",
                f"{ms['top_k'] / ms['dense']:.2f}x",
            )
            rows.append([placement.title, str(batch), f"{k:,}", *figures, f"{megabytes:.1f}"])
    titles = ["Placement", "Queries", "k", "top_k, ms", "On a float32 copy, ms", "Ratio"]
    print_table([*titles, "Extra memory per device, MB"], rows)
