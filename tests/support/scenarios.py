"""Checked steps that reach particular paths of the kernels.

The backend suite runs each of them. The emulator's tests also run them with a planted bug.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jtbe
from jtbe._src.base import ordering
from jtbe._src.inputs import csr
from jtbe._src.kernels import primitives
from jtbe._src.layout.placements import Placement
from jtbe._src.sharded import routing
from support.cases import Case, step_with
from support.dynamic_cases import DynamicCase


def large_skewed_batch(backend, dim, hot):
    """Steps on enough ids to be split among threads, with one row in many of the pieces."""
    tables = {"big": (5000, dim, "rowwise"), "small": (3, 8, "adam")}
    features = {"a": ("big", "sum"), "b": ("small", "mean"), "c": ("big", "sqrtn")}
    case = Case(4, tables, features, backend)
    case.check_batch(list(features), 1500 if dim == 4 else 500, 12, hot > 0.8, hot=hot)


def unpooled_batch(backend, shards, weighted):
    """Steps on a Batch of unpooled features that read three stacks."""
    tables = {"a": (13, 12, "adagrad"), "b": (7, 12, "sgd_clipped"), "c": (5, 12, "frozen")}
    features = {"x": ("b", None), "y": ("a", None), "z": ("c", None), "w": ("b", None)}
    Case(3, tables, features, backend).check_batch(list(features), 5, 4, weighted, shards)


def row_that_ends_with_a_stretch_of_chunks(backend):
    """Steps on a row whose last chunk CUDA must add once, and the next row's not at all."""
    lengths = np.array([96, 1024, 2048, 2049, 2047])
    tables = {
        f"t{n}": jtbe.TableSpec(2, 32, initializer=jax.nn.initializers.zeros) for n in lengths
    }
    tables = jtbe.init(0, tables, optimizer=jtbe.optim.sgd(1), backend=backend)
    stepped = step_with(tables, {f"t{n}": np.repeat([0, 1], [n, 300]) for n in lengths})
    for n in lengths:
        assert stepped.weight(f"t{n}")[:, 0].tolist() == [-n, -300]


def mostly_short_bags(backend):
    """Reads bags that CUDA pools side by side, but for the groups that have a longer one."""
    rng = np.random.default_rng(0)
    rows = rng.integers(-9, 9, (50, 4))
    lengths = rng.permutation([*rng.integers(0, 3, 1100), 4, 5, 40, 300])
    bags = [rng.integers(0, 50, length) for length in lengths]
    specs, features = {"t": jtbe.TableSpec(50, 4)}, {"bags": "t", "pairs": "t"}
    tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), backend=backend)
    pairs = rng.integers(0, 50, (9, 2))
    inputs = {"bags": jtbe.Jagged.from_lists(bags), "pairs": pairs}
    out = jtbe.lookup(tables.with_weight("t", rows), inputs)
    np.testing.assert_array_equal(out["bags"], [rows[bag].sum(axis=0) for bag in bags])
    np.testing.assert_array_equal(out["pairs"], rows[pairs].sum(axis=1))


def dict_of_many_features(backend):
    """Steps on so many arrays that CUDA uploads their addresses in several kernels."""
    features = {f"f{i:03}": "t" for i in range(460)}
    specs = {"t": jtbe.TableSpec(460, 1, initializer=jax.nn.initializers.zeros)}
    tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), backend=backend)
    ids = {name: np.full(1 + i % 3, i, np.int32) for i, name in enumerate(features)}
    np.testing.assert_array_equal(step_with(tables, ids).weight("t")[:, 0], -1 - np.arange(460) % 3)


def padding_next_to_the_following_table(backend):
    """Steps on padding, which CUDA sorts by the key of the following table's first row."""
    specs = {name: jtbe.TableSpec(2, 1, initializer=jax.nn.initializers.zeros) for name in "ab"}
    features = {"w": "b", "x": "a", "y": "b", "z": "a"}
    tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), backend=backend)
    stepped = step_with(tables, {name: np.array([0, -1, 1, -1, 0]) for name in features})
    assert [stepped.weight(name)[:, 0].tolist() for name in "ab"] == [[-4, -2], [-4, -2]]


def every_exchange_kernel(backend):
    """Steps on a mesh of one device, and then runs the kernels that such a mesh has no use for."""
    mesh = jax.sharding.Mesh(list(jnp.zeros(()).devices()), ["x"])
    features = {"p": ("t", "mean"), "u": ("t", None)}
    case = Case(0, {"t": (20, 5, "sgd_clipped")}, features, backend, mesh=mesh)
    case.check_dict({"p": case.ragged(["p"], 3, 9, True), "u": case.ragged(["u"], 3, 4)})

    ((key, stack),) = case.tables.layout.stacks.items()
    stack = dataclasses.replace(stack, placement=Placement(row_axes=("x",), row_shards=3))
    layout = dataclasses.replace(case.tables.layout, stacks={key: stack})
    (ids,) = csr.to_id_batches(layout, {"p": np.arange(12).reshape(2, 6)})
    requests = [routing.Request(0, ids, dict(enumerate(routing.feature_loads(layout, ids))))]
    options = {"by_local_shard": True, "with_positions": True}
    plan = routing.plan(layout, stack, requests, lambda _: True, **options)
    positions = routing.route(layout, {}, requests, ordering.no_token(), plan).positions
    assert positions.tolist() == [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]

    if backend != "xla":
        state = {name: jnp.zeros((1, 32), jnp.int32) for name in ("cache_tags", "cache_stamps")}
        rows, one = jnp.arange(40, dtype=jnp.int32), jnp.ones(1, jnp.int32)
        lines, *_ = primitives.admit(layout, state, rows, rows, one - 1, one, one, stack_rows=40)
        assert lines.tolist() == [-1] * 8 + list(range(31, -1, -1))


def every_index_kernel(backend):
    """Steps on dynamic tables until they evict, and then sets some of their rows."""
    dynamic = jtbe.Dynamic("lfu", half_life=2)
    case = DynamicCase(0, dynamic, "adam", rows=(1024, 1024), backend=backend)
    for _ in range(2):
        case.step()
    case.set_weights("a")
    case.check()
    assert case.models["a"].stats["evicted"] > 0


def listed_and_stamped_rows(backend):
    """Steps tracked tables with a fused rule and with optax's, on a row that spans many chunks."""
    tables = {"a": (40, 5, "optax"), "b": (300, 132, "optax"), "c": (300, 8, "ftrl")}
    features = {name: (name, "mean") for name in tables}
    case = Case(0, tables, features, backend, spec={"track_changes": True})
    inputs = {name: case.dense(name, (300, 50 if name == "a" else 1)) for name in tables}
    case.check_dict(inputs)
    for name, rows in case.tables.changes(since=0).rows.items():
        assert rows.tolist() == sorted(case.models[name].slots)
