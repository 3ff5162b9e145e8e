"""Benchmarks of tables in host memory, and of their cache."""

import itertools

import jax
import numpy as np

import jtbe
from against_itself.harness import ADAGRAD, Call, time_in_turns, warmed_up
from common.markdown import print_table
from common.workloads import power_law, scaled

ROWS = 1_000_000
IDS_PER_BATCH = 65_536
SKEW = 1.15
LOAD_FACTOR = 0.2
WARM_UP_BATCHES = 150
MEASURED_BATCHES = 50


@jax.jit(donate_argnums=0)
def _prefetch(tables: jtbe.Tables, ids: jax.Array) -> jtbe.Tables:
    return jtbe.prefetch(tables, {"t": ids})


@jax.jit(donate_argnums=0)
def _step(tables: jtbe.Tables, ids: jax.Array, upcoming: jax.Array) -> jtbe.Tables:
    output, pullback = jtbe.vjp(tables, {"t": ids.reshape(-1, 1)})
    return jtbe.prefetch(jtbe.update(tables, pullback(output)), {"t": upcoming})


def _tables(rows: int, dim: int, **options: object) -> jtbe.Tables:
    return jtbe.init(0, {"t": jtbe.TableSpec(rows, dim, **options)}, optimizer=ADAGRAD)


def _cached_tables(rows: int, dim: int, policy: str = "lru") -> jtbe.Tables:
    return _tables(rows, dim, memory="host", cache=jtbe.Cache(LOAD_FACTOR, policy))


def _draw_batches(scale: float) -> np.ndarray:
    """Returns the ids of the warm-up and of the measured batches, `[batches, ids]`."""
    shape = WARM_UP_BATCHES + MEASURED_BATCHES, scaled(IDS_PER_BATCH, scale)
    return power_law(np.random.default_rng(0), scaled(ROWS, scale), SKEW, shape)


def _fully_associative_hit_rate(rows: int, batches: np.ndarray, policy: str) -> float:
    """Simulates a cache that, after each batch, keeps the best of its rows and the batch's."""
    is_cached = np.zeros(rows, bool)
    worth = np.zeros(rows)
    hits = requests = 0
    for time, batch in enumerate(batches):
        ids, counts = np.unique(batch, return_counts=True)
        if time >= WARM_UP_BATCHES:
            hits += is_cached[ids].sum()
            requests += len(ids)
        if policy == "lru":
            worth[ids] = time
        else:  # The whole part counts uses, and the fraction breaks ties by the latest.
            worth[ids] = np.floor(worth[ids]) + counts + time / len(batches)
        is_cached[ids] = True
        candidates = np.flatnonzero(is_cached)
        best_first = candidates[np.argsort(-worth[candidates])]
        is_cached[best_first[int(LOAD_FACTOR * rows) :]] = False
    return hits / requests


def benchmark_hits(scale: float, rounds: int) -> None:
    """Measures each policy's steady hit rate. That is a count, so one round is enough."""
    rows, batches = scaled(ROWS, scale), _draw_batches(scale)
    lines = []
    for policy in ("lru", "lfu"):
        tables = _cached_tables(rows, 4, policy)
        for time, ids in enumerate(batches):
            if time == WARM_UP_BATCHES:
                tables = tables.reset_stats()
            tables = _prefetch(tables, ids)
        hit_rate = tables.stats()["t"]["hit_rate"]
        ideal = _fully_associative_hit_rate(rows, batches, policy)
        lines.append([policy, f"{hit_rate:.1%}", f"{ideal:.1%}"])
    print_table(["Policy", "Hit rate", "Fully associative"], lines)


def _prefetcher(rows: int, batches: np.ndarray) -> Call:
    """Returns a function that prefetches the next of these batches into a cache that is full."""
    tables = _cached_tables(rows, 16)
    upcoming = itertools.cycle(map(jax.device_put, batches))

    def call() -> jtbe.Tables:
        nonlocal tables
        tables = _prefetch(tables, next(upcoming))
        return tables

    return warmed_up(call, times=len(batches) // 4 + 1)


def benchmark_growth(scale: float, rounds: int) -> None:
    """Times a prefetch on ever larger tables.

    New ids all miss, and all evict. The same ids run the same program, but move no row.
    """
    rng = np.random.default_rng(0)
    batch = scaled(IDS_PER_BATCH, scale)
    sizes = [max(batch, scaled(rows, scale)) for rows in (1_000_000, 10_000_000, 50_000_000)]

    def shuffled(rows: int) -> np.ndarray:
        return rng.permutation(np.arange(rows // batch * batch, dtype=np.int32)).reshape(-1, batch)

    draws = {
        "Power law, ms": lambda rows: power_law(rng, rows, SKEW, (WARM_UP_BATCHES, batch)),
        "New ids, ms": shuffled,
        "The same ids, ms": lambda rows: shuffled(rows)[:1],
    }
    columns = [
        time_in_turns({rows: _prefetcher(rows, draw(rows)) for rows in sizes}, rounds)
        for draw in draws.values()
    ]
    lines = [[f"{rows:,}", *(f"{ms[rows]:.1f}" for ms in columns)] for rows in sizes]
    print_table(["Rows", *draws], lines)


def _stepper(tables: jtbe.Tables, batches: list[jax.Array]) -> Call:
    """Returns a function that steps on the next of these batches and prefetches the one after."""
    pairs = jtbe.lookahead(itertools.cycle(batches))

    def call() -> jtbe.Tables:
        nonlocal tables
        ids, upcoming = next(pairs)
        tables = _step(tables, ids, upcoming)
        return tables

    return warmed_up(call, times=WARM_UP_BATCHES)


def benchmark_steps(scale: float, rounds: int) -> None:
    """Times a step on the device, in host memory, and in host memory behind a cache."""
    rows = scaled(ROWS, scale)
    batches = jax.device_put(list(_draw_batches(scale)))
    steps = {
        "device": _stepper(_tables(rows, 128), batches),
        "host": _stepper(_tables(rows, 128, memory="host"), batches),
        "host, with a cache": _stepper(_cached_tables(rows, 128), batches),
    }
    ms = time_in_turns(steps, rounds)
    lines = [[title, f"{ms[title]:.2f}", f"{ms[title] / ms['device']:.2f}"] for title in steps]
    print_table(["Table", "Step, ms", "Ratio"], lines)
