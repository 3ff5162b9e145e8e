"""Seeded runs of everything that changes a dynamic table, beside the model of its rules."""

import math

import pytest

import jtbe
from jtbe._src.sharded import gathered_index
from support import meshes, sweeps
from support.cases import KINDS
from support.dynamic_cases import DynamicCase

POLICIES = {
    "lfu_ageing": jtbe.Dynamic("lfu", half_life=2, admit_one_in=2, init_scale=0.3),
    "lru": jtbe.Dynamic("lru"),
    "lru_idle": jtbe.Dynamic("lru", min_idle=3, admit_one_in=3),
    "lfu": jtbe.Dynamic("lfu", min_idle=2),
    "never": jtbe.Dynamic(None),
}
CACHED = {"memory": "host", "cache": jtbe.Cache(0.3)}


def run_at_random(case, actions):
    """Fills the tables, and then does these actions in a seeded order, with steps among them."""
    for _ in range(3):
        case.step()
    case.check()
    for index in case.rng.permutation(len(actions)):
        actions[index]()
        case.check()
        case.step(longest=case.rng.choice([20, 200]))
        case.check()


def changes_of_rows(case):
    return [
        lambda: case.remove("a"),
        lambda: case.expire("b", older_than=1),
        lambda: case.set_weights("b"),
        lambda: case.step(skip=True),
        lambda: case.check_reads("b"),
        case.restore,
    ]


@pytest.mark.arithmetic
@pytest.mark.asan
@pytest.mark.tsan
@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize("policy", POLICIES)
def test_one_device(backend, policy):
    case = DynamicCase(0, POLICIES[policy], "adagrad", backend=backend)
    run_at_random(case, changes_of_rows(case))
    assert min(case.models["b"].stats[kind] for kind in ("hits", "inserted")) > 0


class IdsOfEverySize(DynamicCase):
    """Most ids share their leading bits, which a sort takes first."""

    def new_ids(self, count):
        shifts = self.rng.integers(0, 56, count).tolist()
        return [each >> shift for each, shift in zip(super().new_ids(count), shifts, strict=True)]


class IdsWithFewLowWords(DynamicCase):
    """A set often has an id's low word, which a search compares first, in another id's row."""

    def new_ids(self, count):
        return [each | 0xFFFFFFF0 for each in super().new_ids(count)]


@pytest.mark.arithmetic
@pytest.mark.asan
@pytest.mark.parametrize("kind", [IdsOfEverySize, IdsWithFewLowWords])
def test_ids_that_are_alike(backend, kind):
    case = kind(0, POLICIES["lru"], "sgd", backend=backend)
    for _ in range(3):
        case.step()
    case.check()
    assert case.models["b"].stats["evicted"] > 0


def test_the_runs_reach_every_outcome():
    case = DynamicCase(0, POLICIES["lru_idle"], "sgd")
    for _ in range(9):
        case.step()
    case.check()
    assert min(case.models["b"].stats.values()) > 0


@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_resizes_and_checkpoints(backend, seed, tmp_path):
    case = DynamicCase(seed, POLICIES["lfu_ageing"], "rowwise", backend=backend)
    resizes = [lambda: case.resize("b", 3072), lambda: case.resize("a", 1000)]
    run_at_random(case, [*resizes, lambda: case.restore(tmp_path / "saved")])


@sweeps.sample(2, on=sweeps.SECONDARY)
@sweeps.sample(4, on=("cpu",))
@pytest.mark.parametrize("optimizer", KINDS)
def test_every_optimizer(backend, optimizer):
    case = DynamicCase(3, POLICIES["lru"], optimizer, rows=(1024, 1024), backend=backend)
    for _ in range(3):
        case.step()
    case.check()


@pytest.mark.native
@pytest.mark.asan
@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize("spec", [CACHED, {"memory": "host_slots"}], ids=["cached", "host_slots"])
def test_host_memory(backend, spec):
    case = DynamicCase(4, POLICIES["lru"], "adam", spec=spec, backend=backend)
    run_at_random(case, [*changes_of_rows(case), lambda: case.resize("b", 2048)])


def test_absent_ids_may_read_zeros(backend):
    case = DynamicCase(5, POLICIES["lru"], "sgd", backend=backend)
    case.tables = case.tables.with_missing("zeros")
    case.models["a"].reads_zeros = case.models["b"].reads_zeros = True
    case.step()
    case.step()
    case.check()
    case.check_reads("a")


# Up to four devices gather all the ids, and more send each to its shard.
ON_SMALL_MESHES = [
    pytest.param((3,), "rows"),
    pytest.param((2, 2), "grid"),
    pytest.param((2,), "tables"),
    pytest.param((2, 2), "replicas_of_rows"),
    pytest.param((1,), "replicated"),
    *(
        pytest.param(shape, placement, marks=pytest.mark.slow)
        for shape, placement in [
            ((2,), "rows"),
            ((2,), "columns"),
            ((3,), "replicated"),
            ((4,), "rows"),
            ((4,), "columns"),
            ((2, 2), "rows_in_group"),
            ((2, 2), "columns_in_group"),
            ((2, 2), "replicas_of_tables"),
        ]
    ),
]
ON_LARGE_MESHES = [
    pytest.param((6,), "rows"),
    pytest.param((2, 3), "replicas_of_tables"),
    *(
        pytest.param((2, 3), placement, marks=pytest.mark.slow)
        for placement in ["grid", "replicated", "replicas_of_rows", "rows_in_group"]
    ),
]


def on_mesh(shape, placement, backend, **spec):
    """Returns a case's `spec` and `options`."""
    mesh = meshes.for_backend(backend, *shape)
    sharding = meshes.PLACEMENTS[len(shape)][placement]
    return {"spec": {"sharding": sharding, **spec}, "mesh": mesh, "backend": backend}


def run_on_mesh(backend, shape, placement):
    options = on_mesh(shape, placement, backend)
    case = DynamicCase(6, POLICIES["lfu_ageing"], "rowwise", rows=(4096, 1024), **options)
    run_at_random(case, changes_of_rows(case))
    meshes.assert_replicas_are_equal(case.tables)


@pytest.mark.unpiped
@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize(("shape", "placement"), ON_SMALL_MESHES, ids=str)
def test_small_meshes(backend, shape, placement):
    assert math.prod(shape) <= gathered_index.MOST_DEVICES
    run_on_mesh(backend, shape, placement)


@pytest.mark.unpiped
@sweeps.sample(1, on=sweeps.SECONDARY)
@pytest.mark.parametrize(("shape", "placement"), ON_LARGE_MESHES, ids=str)
def test_large_meshes(backend, shape, placement):
    assert math.prod(shape) > gathered_index.MOST_DEVICES
    run_on_mesh(backend, shape, placement)


@pytest.mark.slow
def test_a_cache_on_a_mesh():
    case = DynamicCase(7, POLICIES["lru"], "adam", **on_mesh((2,), "rows", "cpu", **CACHED))
    run_at_random(case, [*changes_of_rows(case), lambda: case.resize("b", 3072)])


@pytest.mark.unpiped
def test_a_run_that_is_saved_on_four_devices_goes_on_with_two(backend, tmp_path):
    case = DynamicCase(8, POLICIES["lru"], "sgd", (3072, 1024), **on_mesh((4,), "rows", backend))
    for _ in range(3):
        case.step()
    case.resize("a", 2048)
    case.options["mesh"] = meshes.for_backend(backend, 2)
    case.restore(tmp_path / "saved")
    evicted = case.models["a"].stats["evicted"]
    for _ in range(3):
        case.step()
    case.check()
    assert case.models["a"].stats["evicted"] > evicted
