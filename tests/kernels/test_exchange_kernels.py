"""The kernels that route, deduplicate and pack what travels, against plain Python.

They run on one device here, for a mesh that is only described. So one GPU can check them.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_allclose, assert_array_equal

import jtbe
from jtbe._src.base import ordering
from jtbe._src.inputs import csr
from jtbe._src.kernels import primitives
from jtbe._src.kernels.blocks import Block, Window
from jtbe._src.layout import placements, stacking
from jtbe._src.sharded import routing
from jtbe.sharding import TableWise
from support import sweeps

pytestmark = [pytest.mark.asan, pytest.mark.tsan]

ROWS = {"a": 37, "b": 1000, "c": 5}
POOLINGS = {"a": "mean", "b": "sum", "c": "sqrtn"}
SHARDINGS = {
    "tables": TableWise("h"),
    "rows": P("x"),
    "many row shards": P("y"),
    "rows in a group": TableWise("h", within=P("x")),
}


def layout_on(backend, sharding=None):
    mesh = jax.sharding.AbstractMesh((2, 3, 64), ("h", "x", "y"))
    specs = {name: jtbe.TableSpec(rows, 2, sharding=sharding) for name, rows in ROWS.items()}
    features = {name: jtbe.FeatureSpec(name, pooling) for name, pooling in POOLINGS.items()}
    entries = stacking.entries(specs, jtbe.optim.sgd(1))
    mesh_config = placements.make_mesh_config(mesh, None)
    return stacking.build_layout(entries, features, "ignore", backend, mesh_config=mesh_config)


def random_bags(rng, examples):
    """Returns a dict of inputs, and each feature's bags as lists of (id, position, weight)."""
    inputs, bags, first_position = {}, {}, 0
    for name, rows in ROWS.items():
        # One feature is an array. The others have empty bags, a long one, and spare room.
        lengths = [3] * examples if name == "a" else [*rng.integers(0, 9, examples - 1), 700]
        offsets = np.cumsum([0 if name == "a" else 2, *lengths], dtype=np.int32)
        size = offsets[-1] if name == "a" else offsets[-1] + 5
        ids = rng.integers(-2, rows + 1, size, np.int32)
        weights = rng.normal(size=size).astype(np.float32) if name == "b" else np.ones(size)
        inputs[name] = jtbe.Jagged(ids, offsets, weights if name == "b" else None)
        bags[name] = [
            [(ids[p], first_position + p, weights[p]) for p in range(*offsets[bag : bag + 2])]
            for bag in range(examples)
        ]
        first_position += size
    return inputs | {"a": inputs["a"].values.reshape(examples, 3)}, bags


def expected_queue(layout, bags, by_local_shard):
    """Returns (row, local shard, position, weight) by partition and slot, and scales by group."""
    (stack,) = layout.stacks.values()
    row_shards, queue, scales = stack.placement.row_shards, {}, {}
    for table in stack.tables:
        group = scales.setdefault(table.owner if by_local_shard else 0, [])
        for bag in bags[table.name]:
            for id, position, weight in bag:
                reads = 0 <= id < table.rows
                shard = table.owner * row_shards + (id % row_shards if reads else 0)
                row = id // row_shards + (0 if by_local_shard else table.first_row)
                if reads or not by_local_shard or row_shards == 1:
                    entry = row if reads else -1, shard, position, weight
                    place = shard if by_local_shard else 0, len(group)
                    queue.setdefault(place, []).append(entry)
            length = max(sum(id != -1 for id, _, _ in bag), 1)
            divisors = {"sum": 1, "mean": length, "sqrtn": math.sqrt(length)}
            group.append(1 / divisors[POOLINGS[table.name]])
    return queue, scales


@pytest.mark.parametrize("examples", [3, 1500])
@pytest.mark.parametrize("by_local_shard", [True, False])
@pytest.mark.parametrize("placement", SHARDINGS)
@sweeps.pairwise()
def test_route(backend, placement, by_local_shard, examples):
    layout = layout_on(backend, SHARDINGS[placement])
    (stack,) = layout.stacks.values()
    inputs, bags = random_bags(np.random.default_rng(0), examples)

    @jax.jit
    def route(id_batches):
        requests = [
            routing.Request(i, id_batch, dict(enumerate(routing.feature_loads(layout, id_batch))))
            for i, id_batch in enumerate(id_batches)
        ]
        options = {"by_local_shard": by_local_shard, "with_positions": True}
        plan = routing.plan(layout, stack, requests, lambda _: True, **options)
        return routing.route(layout, {}, requests, ordering.no_token(), plan)

    routed = jax.device_get(route(csr.to_id_batches(layout, inputs)))
    queue, scales = expected_queue(layout, bags, by_local_shard)
    counts = np.zeros(routed.offsets.shape, int)
    for place, entries in queue.items():
        counts[place] = len(entries)
    assert_array_equal(routed.offsets.ravel(), np.cumsum(counts) - counts.ravel())
    entries = [entry for place in sorted(queue) for entry in queue[place]]
    entries += [(-1, -1, -1, 0)] * (len(routed.rows) - len(entries))
    rows, local_shards, positions, weights = zip(*entries, strict=True)
    assert_array_equal(routed.rows, rows)
    assert_array_equal(routed.local_shards, [] if by_local_shard else local_shards)
    assert_array_equal(routed.positions, positions)
    assert_array_equal(routed.weights, weights)
    by_group = routed.scales.reshape(-1, routed.offsets.shape[1] - 1)
    for group, its_scales in scales.items():
        assert_allclose(by_group[group, : len(its_scales)], its_scales, rtol=1e-6)


LARGEST = {
    "a few rows": (40,),
    "many rows": (2**31 - 2,),
    "a shard and a row": (6, 3000),
    "a shard and 64 bits": (6, 2**32 - 1, 2**32 - 1),
}


@pytest.mark.parametrize("has_counts", [False, True])
@pytest.mark.parametrize("size", [1, 70, 40_000])
@pytest.mark.parametrize("kind", LARGEST)
@sweeps.pairwise()
@sweeps.each_value(on=sweeps.SECONDARY)
def test_deduplicate(backend, kind, size, has_counts):
    rng, largest = np.random.default_rng(0), LARGEST[kind]
    # Keys repeat, and often differ in one word only. Some have a word that is too large.
    pools = [np.uint32([0, top, (top + 1) % 2**32, *rng.integers(0, top, 20)]) for top in largest]
    keys = np.stack([rng.choice(pool, size) for pool in pools], axis=1)
    counts = rng.integers(0, 9, size, np.int32) if has_counts else None
    room = min(size, math.prod(top + 1 for top in largest))
    deduplicate = functools.partial(primitives.deduplicate, layout_on(backend))
    entries, totals, words = jax.jit(deduplicate, static_argnames=("largest", "room"))(
        list(keys.T.view(np.int32)), counts, largest=largest, room=room
    )

    is_key = (keys <= largest).all(axis=1)
    distinct, inverse = np.unique(keys[is_key], axis=0, return_inverse=True)
    assert_array_equal(np.asarray(entries)[is_key], inverse.ravel())
    assert (np.asarray(entries)[~is_key] == -1).all()
    weights = counts[is_key] if has_counts else None
    assert_array_equal(totals, np.bincount(inverse.ravel(), weights, room))
    spare = np.tile(np.uint32(largest) + np.uint32(1), (room - len(distinct), 1))
    assert_array_equal(np.stack(words, axis=1).view(np.uint32), np.vstack([distinct, spare]))


@pytest.mark.parametrize("room", [100, 5000])
def test_deduplicate_keys_of_every_size(backend, room):
    """Most keys share their leading bits. Those past the room count as no key."""
    rng, largest, size = np.random.default_rng(0), LARGEST["a shard and 64 bits"], 5000
    ids = rng.integers(0, 2**64, size, np.uint64) >> rng.integers(0, 64, size, np.uint64)
    keys = np.stack([rng.integers(0, 3, size, np.uint64), ids >> 32, ids]).astype(np.uint32)
    entries, _, words = primitives.deduplicate(
        layout_on(backend), list(keys.view(np.int32)), None, largest=largest, room=room
    )

    distinct, inverse = np.unique(keys, axis=1, return_inverse=True)
    assert_array_equal(entries, np.where(inverse < room, inverse, -1).ravel())
    assert_array_equal(np.stack(words).view(np.uint32)[:, : distinct.shape[1]], distinct[:, :room])


@pytest.mark.arithmetic
@pytest.mark.parametrize("is_swapped", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 13), (300, 128)])
@sweeps.each_value()
def test_copy_blocks(backend, rows, columns, dtype, is_swapped):
    """The values are small whole numbers, which every type holds."""
    rng = np.random.default_rng(0)
    first, second = rng.integers(-9, 9, (2, rows, 2 * columns)).astype(jnp.dtype(dtype))
    scales = rng.integers(-3, 4, rows).astype(np.float32)
    left, right = Window(0, 0, 2 * columns), Window(1, columns, 2 * columns)
    blocks = (
        Block(Window(3, 0, 2 * columns), rows, columns, (left, right), Window(2, 0, 1), limit=1),
        Block(Window(3, columns, 2 * columns), rows, columns),
        Block(Window(4, 0, columns), rows, columns, (right,)),
        Block(Window(4, rows * columns, columns), rows, columns, (left,), limit=0),
    )
    targets = (
        jax.ShapeDtypeStruct((rows, 2 * columns), jnp.float32),
        jax.ShapeDtypeStruct((2, rows, columns), dtype),
    )

    @jax.jit
    def copy(sources, limits, is_swapped):
        operands = layout_on(backend), sources, limits, {0: is_swapped}, ordering.no_token()
        return primitives.copy_blocks(*operands, blocks=blocks, targets=targets)

    summed, copied = copy([first, second, scales], np.float32([0, 5]), np.int32(is_swapped))
    first, second = np.float32([second, first] if is_swapped else [first, second])
    lefts, rights = first[:, :columns], second[:, columns:]
    assert_array_equal(
        summed, np.hstack([scales[:, None] * (lefts + rights).clip(-5, 5), 0 * lefts])
    )
    assert_array_equal(np.float32(copied), [rights, lefts])
