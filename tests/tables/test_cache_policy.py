"""What a cache admits and evicts, and its counters."""

import collections
import functools

import jax
import numpy as np
import pytest

import jtbe
from support import sweeps
from support.cache_model import CacheModel

prefetch = jax.jit(jtbe.prefetch, static_argnames=("ahead", "ids_per_pass"), donate_argnums=0)


def cached(cache, rows=1000, names="t", optimizer=None):
    specs = {name: jtbe.TableSpec(rows, 2, memory="host", cache=cache) for name in names}
    return jtbe.init(0, specs, optimizer=optimizer or jtbe.optim.sgd(1))


def one_set(policy="lru"):
    return cached(jtbe.Cache(0.032, policy))


def fetch(tables, ids, **options):
    ids = np.array(ids, np.int32)
    return prefetch(tables, {"t": np.pad(ids, (0, 64 - len(ids)), constant_values=-1)}, **options)


def resident(tables):
    (arrays,) = tables.stacks.values()
    return set(np.array(arrays["cache_tags"]).ravel() - 1) - {-1}


def test_lru_evicts_the_oldest():
    tables = one_set()
    for ids in (range(16), range(16, 32), range(8), range(100, 108)):
        tables = fetch(tables, ids)
    assert resident(tables) == {*range(8), *range(16, 32), *range(100, 108)}


def test_lfu_admits_only_rows_as_common_as_those_it_evicts():
    tables = fetch(one_set("lfu"), [*range(32), *range(32)])
    tables = fetch(fetch(tables, range(1, 32)), [50, 60], ahead=0)
    assert resident(tables) == set(range(32))
    # A row keeps its count while it is outside.
    for id in (50, 0):
        tables = fetch(tables, [id], ahead=0)
        assert resident(tables) == {*range(1, 32), id}
    # A reset forgets them.
    tables = fetch(tables.reset_cache(), [*range(100, 132)] * 2)
    assert resident(fetch(tables, [0], ahead=0)) == set(range(100, 132))


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_rows_of_batches_to_come_are_evicted_last(policy):
    tables = fetch(one_set(policy), [*range(16)] * 2, ahead=2)
    for ids in (range(100, 108), range(200, 208), [*range(300, 316)] * 3):
        tables = fetch(tables, ids, ahead=2)
    assert resident(tables) == {*range(100, 108), *range(200, 208), *range(300, 316)}
    # With nothing else left they go too, so no order of calls jams the cache.
    assert resident(fetch(tables, [*range(400, 408)] * 8, ahead=9)) >= set(range(400, 408))


@pytest.mark.parametrize("ids_per_pass", [64, 16])
def test_a_batch_never_evicts_its_own_rows(ids_per_pass):
    tables = fetch(
        fetch(one_set(), range(20)).reset_stats(), range(10, 60), ids_per_pass=ids_per_pass
    )
    assert set(range(10, 20)) < resident(tables) < set(range(10, 60))
    stats = tables.stats()["t"]
    assert (stats["num_calls"], stats["num_conflict_unique_misses"]) == (64 // ids_per_pass, 18)


def test_counters_by_table():
    tables = cached(jtbe.Cache(0.016), names="ab")  # One set between them.
    first = {"a": np.array([*range(30), 0, 0, -1, 1000]), "b": np.array([5, 5, 5, 7, 7, 8])}
    tables = prefetch(prefetch(tables, first), {"b": np.array([5, 7])})
    stats = tables.stats()
    columns = {key: [stats[name][key] for name in "ab"] for key in stats["a"]}
    assert columns == {
        "bad_ids": [0, 0],
        "bad_offsets": [0, 0],
        "num_calls": [1, 2],
        "num_requested_indices": [32, 8],
        "num_unique_indices": [30, 5],
        "num_unique_misses": [30, 3],
        "num_conflict_unique_misses": [0, 1],
        "num_conflict_misses": [0, 1],
        "prefetches_with_miss": [1, 1],
        "hit_rate": [0, 0.4],
    }
    assert not any(tables.reset_stats().stats()["b"].values())


def test_lru_misses_as_a_plain_model_does():
    """Batches are of one id, so that no two rows are equally old."""
    tables, model, misses = one_set(), collections.OrderedDict(), 0
    for id in np.random.default_rng(0).zipf(1.2, 400) % 1000:
        tables, misses = fetch(tables, [id]), misses + (id not in model)
        model[id] = model.pop(id, None)
        if len(model) > 32:
            model.popitem(last=False)
    assert resident(tables) == set(model)
    assert tables.stats()["t"]["num_unique_misses"] == misses


@pytest.mark.native
@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.parametrize(("rows", "ids"), [(300, 90), (20_000, 6000)])
@pytest.mark.parametrize("policy", ["lru", "lfu"])
@sweeps.each_value()
def test_every_line_holds_what_a_plain_model_does(backend, policy, rows, ids):
    """The ids are more than some sets have room for."""
    specs = {"t": jtbe.TableSpec(rows, 2, memory="host", cache=jtbe.Cache(0.2, policy))}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), backend=backend)
    ((key, stack),), rng = tables.layout.stacks.items(), np.random.default_rng(0)
    model, weight = CacheModel(stack.sets, policy), np.array(tables.weight("t"))
    for step in range(6):
        batch = rng.integers(-1, rows // (1 + step % 3), ids, np.int32)
        tables = prefetch(tables, {"t": batch}, ahead=1)
        model.prefetch(batch[batch >= 0], ahead=1)
        assert (np.ravel(tables.stacks[key]["cache_tags"]) - 1).tolist() == model.rows
    assert model.counters.items() <= tables.stats()["t"].items()
    assert model.counters["num_conflict_misses"] > 0
    np.testing.assert_array_equal(jtbe.lookup(tables, {"t": np.arange(rows)})["t"], weight)


def test_prefetches_with_no_update_jam_nothing():
    tables, rng = cached(jtbe.Cache(0.2), optimizer=jtbe.optim.frozen()), np.random.default_rng(0)
    weight, read = np.array(tables.weight("t")), jax.jit(jtbe.lookup)
    before = len(jax.live_arrays())
    for _ in range(1000):
        tables = fetch(tables, ids := rng.integers(0, 1000, 64))
        np.testing.assert_array_equal(read(tables, {"t": ids})["t"], weight[ids])
    assert len(jax.live_arrays()) <= before + 10
    assert tables.stats()["t"]["num_conflict_misses"] == 0


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_sizes(policy):
    def size(cache):
        tables = jax.eval_shape(lambda: cached(cache, 100_000, optimizer=jtbe.optim.adam(1)))
        (arrays,) = tables.stacks.values()
        sizes = [
            x.size * x.dtype.itemsize for name, x in arrays.items() if name.startswith("cache_")
        ]
        assert jtbe.summary(tables)["t"]["cache_bytes"] == pytest.approx(sum(sizes), abs=4)
        return len(arrays["cache_exp_avg"]), sum(sizes)

    assert size(jtbe.Cache(policy=policy))[0] == 20_000
    assert 998_000 < size(jtbe.Cache(policy=policy, bytes=1e6))[1] <= 1e6


@pytest.mark.slow
def test_passes_bound_the_workspace():
    def workspace(ids_per_pass):
        lowered = prefetch.lower(
            tables, {"t": np.zeros(1 << 18, np.int32)}, ids_per_pass=ids_per_pass
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    tables = cached(jtbe.Cache(0.2, "lfu"), rows=1 << 20)
    # Routing comes first, and takes eight bytes for each id of the batch. A pass adds its own.
    one_pass, many_passes = (workspace(size) - 8 * (1 << 18) for size in (1 << 18, 1 << 12))
    assert many_passes < one_pass / 20 < 45 * (1 << 18) / 20


def test_lookahead():
    pairs = functools.partial(jtbe.lookahead, ahead=3)
    assert list(pairs([])) == []
    assert list(pairs("ab")) == [("a", "b"), ("b", "b")]
    source = iter(range(100))
    assert next(pairs(source)) == (0, 3)
    assert next(source) == 4
    with pytest.raises(ValueError, match="ahead"):
        jtbe.lookahead([], -1)
