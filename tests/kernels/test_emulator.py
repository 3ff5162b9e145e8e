"""The emulator catches planted bugs, and shows that the CUDA handlers suit a CUDA graph."""

import contextlib
import math

import jax
import numpy as np
import pytest

import emulator
import jtbe
from emulator.bugs import BUGS, load_planted
from support import backends, scenarios
from support.cases import Case, constant_tables, step_with

pytestmark = [
    pytest.mark.tools,
    pytest.mark.skipif(not emulator.available(), reason="needs Linux and g++"),
]


@pytest.fixture(scope="module")
def planted():
    return load_planted()


def run_with(planted, bug_index, trigger):
    planted.seed(0)
    planted.plant(bug_index)
    with jax.default_device(jax.devices("cpu")[0]):
        trigger("planted")


def test_no_bug_no_report(planted):
    for trigger in dict.fromkeys(bug.trigger for bug in BUGS.values()):
        run_with(planted, -1, trigger)
    assert any(line.startswith("edges") for line in planted.take_log())


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(planted, name):
    with pytest.raises(Exception, match=BUGS[name].report):
        run_with(planted, list(BUGS).index(name), BUGS[name].trigger)


@contextlib.contextmanager
def as_on_a_gpu(**changes):
    """Yields the emulator with a GPU's launch parameters, in place of its own small ones."""
    module = emulator.load()
    with backends.using("emulated"), module.backend.tuned(**module.gpu_tuning | changes):
        yield module


@pytest.fixture
def launches():
    """A function that takes a step, and returns the launches and waits of its handlers."""

    def run(tables, inputs):
        jax.block_until_ready(tables)
        emulator.load().take_log()
        jax.block_until_ready(step_with(tables, inputs))
        return emulator.load().take_log()

    with as_on_a_gpu():
        yield run


def test_launches_do_not_grow_with_the_tables(launches):
    def kernels(count):
        specs = {f"t{i}": jtbe.TableSpec(4, 1 + i % 20) for i in range(count)}
        tables = jtbe.init(0, specs, optimizer=jtbe.optim.adam(1), backend="emulated")
        inputs = {name: jtbe.Jagged([1, 2], [0, 2]) for name in specs}
        return [line.split()[0] for line in launches(tables, inputs)]

    update = ["expand", "sort", "chunks", "edges", "count"]
    assert kernels(1) == ["prepare", "lookup", "prepare", *update]
    assert kernels(200) == ["prepare", "tiling", "lookup", "prepare", "tiling", *update]


def test_a_step_on_200_tables_is_at_most_20_graph_nodes(launches):
    """The `many` workload's batch. test_gpu_compiler.py shows that XLA adds one node."""
    specs = {f"t{i}": jtbe.TableSpec(2, 1) for i in range(200)}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.rowwise_adagrad(1), backend="emulated")
    batch = jtbe.Batch(np.zeros(409_600, np.int32), np.zeros(200 * 512 + 1, np.int32))
    ours = [line for line in launches(tables, batch) if not line.startswith("sort")]
    # CUB zeroes two arrays, counts and scans, and then has a memset and a kernel for each 8 bits.
    sort = 4 + 2 * math.ceil((200 * 50_000).bit_length() / 8)
    assert len(ours) + sort + 1 <= 20


def test_the_sort_takes_one_key_more_than_the_rows(launches):
    specs = {f"t{i}": jtbe.TableSpec(51, 1) for i in range(5)}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), backend="emulated")
    assert "sort 5 on 8 bits" in launches(tables, dict.fromkeys(specs, np.array([-1])))


def test_launches_depend_on_shapes_alone_and_only_errors_wait(launches):
    good = {"t": jtbe.Jagged(np.arange(300) % 200, np.arange(0, 301, 3))}
    bad = {"t": jtbe.Jagged(np.full(300, 999), np.arange(101)[::-1])}
    tables = constant_tables(range(200), jtbe.optim.sgd(1), "emulated")
    log = launches(tables, good)
    assert log == launches(tables, bad)
    assert "sort 300 on 8 bits" in log
    assert "wait" not in log
    strict = constant_tables(range(200), jtbe.optim.sgd(1), "emulated", bounds="error")
    assert launches(strict, good).count("wait") == 2


def test_the_order_of_threads_changes_no_bit():
    states = []
    with backends.using("emulated"):
        for seed in range(3):
            case = Case(0, {"t": (50, 8, "rowwise")}, {"t": ("t", "mean")}, "emulated")
            emulator.load().seed(seed)
            case.check_batch(["t"], 400, 10, weighted=True, hot=0.6)
            states.append(case.tables.state_dict()["tables"]["t"]["weight"].tobytes())
    assert len(set(states)) == 1


@pytest.mark.parametrize(
    ("dim", "length", "dtype"),
    [(128, 20, "float32"), (128, 1, "float32"), (128, 20, "bfloat16"), (16, 1, "float32")],
)
def test_kernels_move_little_more_than_they_must(dim, length, dtype):
    """Distinct ids, so that no cache between blocks could help. `-s` prints the ratios."""
    ids = np.random.default_rng(0).permutation(20_000)[:5120].reshape(-1, length)
    rows, bags = ids.size * dim * jax.numpy.dtype(dtype).itemsize, len(ids) * dim * 4
    # Row-wise Adagrad's sum takes a 32-byte sector each way.
    least = np.array([rows, 2 * (rows + 32 * ids.size)]) + bags + 4 * ids.size
    with as_on_a_gpu():
        specs = {"t": jtbe.TableSpec(20_000, dim, dtype=dtype)}
        optimizer = jtbe.optim.rowwise_adagrad(1)
        tables = jax.block_until_ready(jtbe.init(0, specs, optimizer=optimizer, backend="emulated"))
        emulator.load().take_traffic()
        out, pullback = jax.block_until_ready(jtbe.vjp(tables, {"t": ids}))
        moved = [emulator.load().take_traffic()]
        jax.block_until_ready(jtbe.update(tables, pullback(out)))
        moved.append(emulator.load().take_traffic())
    lookup, update = moved / least
    print(f"{dtype}, dim {dim}, {length} per bag: lookup {lookup:.2f}, update {update:.2f}")
    assert 1 <= lookup < 1.05
    # Going by rows, an update reads a bag's cotangent again for each of its other ids.
    assert least[1] <= moved[1] < 1.2 * (least[1] + bags * (length - 1))


def most_loads(lengths, weighted=False):
    """Returns the most loads of one thread in each kernel, for a step on bags of these lengths."""
    rng = np.random.default_rng(0)
    tables = constant_tables(np.zeros((5000, 8)), jtbe.optim.sgd(1), "emulated", "mean")
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    ids = rng.integers(0, 5000, offsets[-1], dtype=np.int32)

    def total(weights):
        return jtbe.lookup(tables, {"t": jtbe.Jagged(ids, offsets, weights)})["t"].sum()

    emulator.load().take_most_loads()
    jax.block_until_ready(step_with(tables, {"t": jtbe.Jagged(ids, offsets)}))
    if weighted:
        jax.block_until_ready(jax.grad(total)(np.ones(len(ids), np.float32)))
    return emulator.load().take_most_loads()


def test_one_long_bag_holds_up_no_thread():
    """A thread has a few loads in flight, so its longest run of them bounds a kernel's time."""
    with as_on_a_gpu():
        even = most_loads([128] * 512, weighted=True)
        uneven = most_loads([1] * 15_000 + [50_000] + [1] * 15_000, weighted=True)
    print(f"Most loads of a thread. Bags of 128: {even}. One of 50,000: {uneven}")
    for kernel in ("lookup", "weight_grad"):
        assert uneven[kernel] < 3 * even[kernel]
    assert uneven["lengths"] < uneven["weight_grad"]
    assert uneven["expand"] < 3 * even["expand"]


def step_on_a_million_ids():
    """Checks a step on unpooled ids, short bags, bags of 100 and one giant bag, all skewed."""
    rng, rows, dim = np.random.default_rng(0), 20_000, 4
    lengths = {"short": rng.integers(0, 4, 100_000), "even": [100] * 3000, "giant": [1, 300_000, 2]}
    features = {name: jtbe.FeatureSpec("t") for name in lengths}
    features["rows"] = jtbe.FeatureSpec("u", None)
    specs = {name: jtbe.TableSpec(rows, dim, initializer=jax.nn.initializers.ones) for name in "tu"}
    tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), backend="emulated")
    inputs = {"rows": (rng.zipf(1.05, 250_000) % rows).astype(np.int32)}
    for name, bag_lengths in lengths.items():
        offsets = np.cumsum([0, *bag_lengths], dtype=np.int32)
        inputs[name] = jtbe.Jagged((rng.zipf(1.3, offsets[-1]) % rows).astype(np.int32), offsets)
    out, pullback = jtbe.vjp(tables, inputs)
    stepped = jtbe.update(tables, pullback(jax.tree.map(np.ones_like, out)))
    for name, bag_lengths in lengths.items():
        np.testing.assert_array_equal(out[name].T, [bag_lengths] * dim)
    pooled = np.concatenate([inputs[name].values for name in lengths])
    for name, ids in {"t": pooled, "u": inputs["rows"]}.items():
        counts = np.bincount(ids, minlength=rows)
        np.testing.assert_array_equal(stepped.weight(name).T, [1 - counts] * dim)


def test_small_tests_reach_all_that_a_million_ids_do():
    """Every load and store of global memory in the kernels that the large step runs."""
    with as_on_a_gpu() as module:
        module.take_sites()
        step_on_a_million_ids()
        large = module.take_sites()
    with backends.using("emulated"):
        scenarios.large_skewed_batch("emulated", 4, 0.6)
        scenarios.unpooled_batch("emulated", None, False)
        scenarios.row_that_ends_with_a_stretch_of_chunks("emulated")
        scenarios.mostly_short_bags("emulated")
        small = module.take_sites()
    assert large
    assert not large - small


@pytest.mark.parametrize("seed", range(8))
def test_any_launch_parameters_give_the_same_step(seed):
    """The values are small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    choices = {
        "max_blocks": [1, 2, 7, 8192],
        "edge_blocks": [1, 3, 2048],
        "merged_offsets": [0, 2**20],
        "short_bag": [1, 3, 100],
        "slice_ids": [1, 2, 7, 16, 128],
        "fan_in": [2, 3, 16],
        "max_chunk": [1, 3, 8, 32],
        "min_chunk": [1, 8],
        "busy_threads": [0, 2**16],
        "stretch": [2, 3, 8],
        "lookahead": [0, 2, 32],
    }
    dims = dict(zip("abc", rng.choice([1, 3, 4, 8, 33, 128, 132], 3).tolist(), strict=True))
    weights = {name: rng.integers(-3, 4, (rng.integers(1, 5), dim)) for name, dim in dims.items()}
    features = {f"f{i}": str(rng.choice(list(dims))) for i in range(4)}
    padding, bags, cotangents = rng.integers(2), {}, {}
    for feature, table in features.items():
        lengths = rng.choice(
            [0, 1, 1, 2, 3, rng.integers(40), rng.integers(300)], rng.integers(1, 9)
        )
        bags[feature] = [rng.integers(-padding, len(weights[table]), n) for n in lengths]
        cotangents[feature] = rng.integers(-3, 4, (len(lengths), dims[table])).astype(np.float32)

    with as_on_a_gpu(**{name: int(rng.choice(values)) for name, values in choices.items()}):
        specs = {name: jtbe.TableSpec(*weight.shape) for name, weight in weights.items()}
        tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), backend="emulated")
        state = tables.state_dict()
        for name, weight in weights.items():
            state["tables"][name]["weight"] = weight.astype(np.float32)
        tables = tables.with_state_dict(state)
        inputs = {
            name: jtbe.Jagged(np.concatenate(ids), np.cumsum([0, *map(len, ids)]))
            for name, ids in bags.items()
        }
        out, pullback = jtbe.vjp(tables, inputs)
        stepped = jtbe.update(tables, pullback(cotangents)).state_dict()["tables"]

    expected = {name: weight.astype(np.float32) for name, weight in weights.items()}
    for feature, table in features.items():
        for bag, pooled, cotangent in zip(
            bags[feature], np.asarray(out[feature]), cotangents[feature], strict=True
        ):
            np.testing.assert_array_equal(pooled, weights[table][bag[bag >= 0]].sum(axis=0))
            np.subtract.at(expected[table], bag[bag >= 0], cotangent)
    for name, weight in expected.items():
        np.testing.assert_array_equal(stepped[name]["weight"], weight)


def test_a_device_is_initialized_once_and_an_old_driver_is_refused():
    tables = constant_tables([1], jtbe.optim.sgd(1), "emulated")
    module = emulator.load()
    try:
        module.set_device(1, 12000)
        with pytest.raises(Exception, match=r"driver is for CUDA 12\.0.*driver 530"):
            jax.block_until_ready(jtbe.lookup(tables, {"t": np.array([0])}))
        # The emulator fails a launch of any kernel that was not loaded on this device.
        module.set_device(1, 12010)
        assert step_with(tables, {"t": np.array([0])}).weight("t").item() == 0
    finally:
        module.set_device(0, 12090)


def test_a_wrong_launch_parameter_is_refused():
    backend = emulator.load().backend
    before = backend.tuning()
    for parameters, message in [
        ({"stretch": 9, "fan_in": 1}, "fan_in must be from 2 to 1024, not 1"),
        ({"blocks": 1}, "unknown launch parameter 'blocks'. Choose from max_blocks"),
    ]:
        with pytest.raises(ValueError, match=message), backend.tuned(**parameters):
            pass
    assert backend.tuning() == before
