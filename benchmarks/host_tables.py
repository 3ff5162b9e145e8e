"""Measures tables in host memory, and prints Markdown tables.

hits    the steady hit rate, against a fully associative cache of the same size and policy
growth  a prefetch, as the table grows
steps   a step on the device, in host memory, and in host memory behind a cache
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from variants import main, print_table, race
from workloads import LEARNING_RATE, power_law

import jtbe

ROWS, IDS, SKEW, LOAD_FACTOR = 1_000_000, 65_536, 1.15, 0.2
WARM_UP, MEASURED = 150, 50  # Batches.

_prefetch = jax.jit(lambda tables, ids: jtbe.prefetch(tables, {"t": ids}), donate_argnums=0)


@jax.jit(donate_argnums=0)
def _step(tables: jtbe.Tables, ids: Any, upcoming: Any) -> jtbe.Tables:
    out, pullback = jtbe.vjp(tables, {"t": ids.reshape(-1, 1)})
    return jtbe.prefetch(jtbe.update(tables, pullback(out)), {"t": upcoming})


def _tables(rows: int, dim: int, **spec: Any) -> jtbe.Tables:
    optimizer = jtbe.optim.rowwise_adagrad(LEARNING_RATE)
    return jtbe.init(0, {"t": jtbe.TableSpec(rows, dim, **spec)}, optimizer=optimizer)


def _cached(rows: int, dim: int, policy: str = "lru") -> jtbe.Tables:
    return _tables(rows, dim, memory="host", cache=jtbe.Cache(LOAD_FACTOR, policy))


def _batches(scale: float) -> tuple[int, np.ndarray]:
    rows, ids = (max(1, round(n * scale)) for n in (ROWS, IDS))
    return rows, power_law(np.random.default_rng(0), rows, SKEW, (WARM_UP + MEASURED, ids))


def _fully_associative(rows: int, batches: np.ndarray, policy: str) -> float:
    """After each batch it keeps the best of the rows that it held and those that were wanted."""
    held, worth = np.zeros(rows, bool), np.zeros(rows)
    hits = wanted = 0
    for time, ids in enumerate(batches):
        ids, counts = np.unique(ids, return_counts=True)
        if time >= WARM_UP:
            hits, wanted = hits + held[ids].sum(), wanted + len(ids)
        worth[ids] = (
            time if policy == "lru" else np.floor(worth[ids]) + counts + time / len(batches)
        )
        held[ids] = True
        candidates = np.flatnonzero(held)
        held[candidates[np.argsort(-worth[candidates])[int(LOAD_FACTOR * rows) :]]] = False
    return hits / wanted


def hits_race(scale: float, rounds: int) -> None:
    (rows, batches), found = _batches(scale), []
    for policy in ("lru", "lfu"):
        tables = _cached(rows, 4, policy)
        for time, ids in enumerate(batches):
            tables = _prefetch(tables.reset_stats() if time == WARM_UP else tables, ids)
        rates = tables.stats()["t"]["hit_rate"], _fully_associative(rows, batches, policy)
        found.append([policy, *(f"{rate:.1%}" for rate in rates)])
    print_table(["Policy", "Hit rate", "Fully associative"], found)


def _caller(function: Any, tables: jtbe.Tables, arguments: Any, warm_up: int) -> Callable[[], Any]:
    def call() -> jtbe.Tables:
        nonlocal tables
        tables = function(tables, *next(arguments))
        return tables

    for _ in range(warm_up):
        jax.block_until_ready(call())
    return call


def growth_race(scale: float, rounds: int) -> None:
    """New ids all miss, and all evict. The same ids run the same program, but move no row."""
    rng, size = np.random.default_rng(0), max(1, round(IDS * scale))
    sizes = [max(size, round(n * scale)) for n in (1_000_000, 10_000_000, 50_000_000)]

    def shuffled(rows: int) -> np.ndarray:
        return rng.permutation(np.arange(rows // size * size, dtype=np.int32)).reshape(-1, size)

    def caller(rows: int, batches: np.ndarray) -> Callable[[], Any]:
        arguments = zip(itertools.cycle(map(jax.device_put, batches)))
        return _caller(_prefetch, _cached(rows, 16), arguments, len(batches) // 4 + 1)

    kinds = {
        "Power law, ms": lambda rows: power_law(rng, rows, SKEW, (WARM_UP, size)),
        "New ids, ms": shuffled,
        "The same ids, ms": lambda rows: shuffled(rows)[:1],
    }
    ms = [race({n: caller(n, draw(n)) for n in sizes}, rounds) for draw in kinds.values()]
    found = ([f"{rows:,}", *(f"{own[rows]:.1f}" for own in ms)] for rows in sizes)
    print_table(["Rows", *kinds], found)


def steps_race(scale: float, rounds: int) -> None:
    rows, batches = _batches(scale)
    placed = {
        "device": _tables(rows, 128),
        "host": _tables(rows, 128, memory="host"),
        "host, with a cache": _cached(rows, 128),
    }
    batches = jax.device_put(list(batches))
    calls = {
        name: _caller(_step, tables, jtbe.lookahead(itertools.cycle(batches)), WARM_UP)
        for name, tables in placed.items()
    }
    ms = race(calls, rounds)
    found = ([name, f"{x:.2f}", f"{x / ms['device']:.2f}"] for name, x in ms.items())
    print_table(["Table", "Step, ms", "Ratio"], found)


if __name__ == "__main__":
    main({"hits": hits_race, "growth": growth_race, "steps": steps_race}, __doc__)
