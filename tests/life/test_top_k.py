"""`top_k` against a float64 product of what lookups give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim, quant
from jtbe._src.formats import packing
from jtbe._src.ops import retrieval
from support import meshes, sweeps
from support.cases import assert_close, constant_tables, make_optimizer
from support.life_cases import DIM, DTYPES, MEMORIES, PLACEMENTS, looked_up, make, train

top_k = jax.jit(jtbe.top_k, static_argnums=(1, 3))


def check(tables, name, k, shape=(8,), excluded=3):
    rows, ids = looked_up(tables, name)
    rng, is_dynamic = np.random.default_rng(k), tables.specs[name].dynamic is not None
    queries = rng.integers(-99, 100, (*shape, rows.shape[1])).astype(np.float32) / 64
    scores = queries.astype(np.float64) @ rows.T
    order = np.argsort(-scores, axis=-1, kind="stable")
    # Every other of the best is excluded, beside some padding.
    exclude = ids[order[..., : 2 * excluded : 2]].astype(np.int64)
    exclude = np.concatenate([exclude, np.full((*shape, 1), -1)], axis=-1)
    order = np.delete(order, np.arange(0, min(2 * excluded, len(ids)), 2), axis=-1)[..., :k]
    given = jtbe.raw_ids(exclude) if is_dynamic else exclude
    found_scores, found = top_k(tables, name, queries, k, exclude=given if excluded else None)

    found = found.to_numpy().view(np.int64) if is_dynamic else np.asarray(found)
    count = order.shape[-1]
    assert_array_equal(found[..., :count], ids[order].astype(np.int64))
    assert_close(np.asarray(found_scores)[..., :count], np.take_along_axis(scores, order, -1))
    assert (found[..., count:] == -1).all()
    assert (np.asarray(found_scores)[..., count:] == -np.inf).all()


@sweeps.sample(5, on=None)
@sweeps.each_value()
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_every_placement_memory_and_dtype(placement, memory, dtype):
    tables = train(make(placement, memory, make_optimizer("global"), dtype=dtype), 0, 1)
    check(tables, "fixed", 10)
    check(tables, "dynamic", 5, shape=(3,))


def test_each_backend(backend):
    tables = train(make(backend=backend, dtype="bfloat16"), 0)
    check(tables, "small", 6, shape=(2, 3))
    check(tables, "dynamic", 20, shape=())


@sweeps.each_value()
@pytest.mark.parametrize("placement", ["none", "grid"])
@pytest.mark.parametrize("format", packing.KINDS)
def test_quantized_tables(format, placement):
    served = quant.quantize(train(make(placement), 0), format)
    check(served, "dynamic" if format in ("int4", "fp16") else "fixed", 7)


@pytest.mark.parametrize("placement", ["none", "rows", "rows_in_group"])
def test_a_pruned_id_scores_zero(placement):
    data = quant.pack(np.float32([[-1], [2], [-3]]), "fp32").data
    table = quant.PackedTable(data, "fp32", 1, remap=[2, -1, 1, 0, 1])
    mesh = None if placement == "none" else meshes.make(2, 2)
    served = quant.from_packed(
        {"t": table}, mesh=mesh, sharding=meshes.PLACEMENTS[2].get(placement)
    )
    scores, ids = jtbe.top_k(served, "t", [1.0], 5)
    assert (scores.tolist(), ids.tolist()) == ([2, 2, 0, -1, -3], [2, 4, 1, 3, 0])


@pytest.mark.parametrize(("k", "queries"), [(1, 1), (30, 11), (700, 2), (5003, 1)])
def test_many_blocks_merges_and_batches(k, queries, monkeypatch):
    monkeypatch.setattr(retrieval, "_BLOCK_ELEMENTS", 512)
    monkeypatch.setattr(retrieval, "_QUERIES_PER_PASS", 4)
    monkeypatch.setattr(retrieval, "_RUNS_PER_MERGE", 50)
    # These multiply and add exactly, so that rounding swaps no close scores.
    rows = np.random.default_rng(k).integers(-99, 100, (5003, 3))
    tables = constant_tables(rows, optim.sgd(1), "auto")
    check(tables, "t", k, shape=(queries,), excluded=k % 4)


@pytest.mark.parametrize("sharding", [None, P("x")])
def test_a_tie_goes_to_the_lower_id_and_a_nan_ranks_first(sharding):
    rows = np.random.default_rng(0).integers(-2, 3, (4000, 2)).astype(np.float32)
    rows[1234] = np.nan
    spec, mesh = {"sharding": sharding}, meshes.make(3) if sharding else None
    tables = constant_tables(rows, optim.sgd(1), "auto", spec=spec, mesh=mesh)
    queries = np.float32([[1, 1], [0, 0], [-1, 0]])
    scores, ids = jtbe.top_k(tables, "t", queries, 50, exclude=[0, 1])
    expected = np.nan_to_num(queries @ rows.T, nan=np.inf)
    assert_array_equal(ids, 2 + np.argsort(-expected[:, 2:], kind="stable")[:, :50])
    assert np.isnan(scores[:, 0]).all()


def test_the_values_are_rounded_as_a_lookups_are():
    specs = {"t": jtbe.TableSpec(100, DIM)}
    check(jtbe.init(0, specs, optimizer=optim.sgd(1), output_dtype=jnp.bfloat16), "t", 5)


@pytest.mark.parametrize("check_vma", [False, True])
def test_on_explicit_axes_and_in_a_shard_map(check_vma):
    mesh = meshes.make(4, explicit=check_vma)
    specs = {"t": jtbe.TableSpec(100, DIM, sharding=P("x"))}
    tables = jtbe.init(0, specs, optimizer=optim.sgd(1), mesh=mesh)
    check(tables, "t", 5)
    queries = np.random.default_rng(0).normal(size=(8, DIM)).astype(np.float32)
    mapped = jax.shard_map(
        lambda tables, queries: jtbe.top_k(tables, "t", queries, 5),
        mesh=mesh,
        in_specs=(jtbe.sharding.specs(tables), P("x")),
        out_specs=P("x"),
        check_vma=check_vma,
    )
    _, ids = jax.jit(mapped)(tables, jax.device_put(queries, jax.NamedSharding(mesh, P("x"))))
    assert_array_equal(ids, jtbe.top_k(tables, "t", queries, 5)[1])


@pytest.mark.parametrize(("queries", "k"), [(1, 10), (256, 100), (2048, 100)])
def test_it_needs_under_a_tenth_of_the_table(queries, k):
    specs = {"t": jtbe.TableSpec(2_000_000, 64, dtype=jnp.bfloat16)}
    tables = jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=optim.sgd(1)))
    compiled = top_k.lower(tables, "t", np.zeros((queries, 64), np.float32), k).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2_000_000 * 64 * 2 / 10


@pytest.mark.parametrize("sharding", [None, P("x")])
def test_queries_that_are_sharded_along_any_explicit_axis(sharding):
    mesh, rows = meshes.make(2, explicit=True), np.arange(40).reshape(20, 2)
    spec = {"sharding": sharding}
    tables = constant_tables(rows, optim.sgd(1), "auto", spec=spec, mesh=sharding and mesh)
    for spec in (P("x"), P(None, "x")):
        queries = jax.device_put(np.ones((2, 4, 2), np.float32), jax.NamedSharding(mesh, spec))
        assert_array_equal(
            jtbe.top_k(tables, "t", queries, 1, exclude=[19])[1], np.full((2, 4, 1), 18)
        )


def test_it_exports_and_transfers_nothing():
    tables = constant_tables([1, 3, 2], optim.sgd(1), "xla", bounds="ignore")
    queries, seen = jnp.ones((2, 1)), jnp.array([1])
    with jax.transfer_guard("disallow"):
        _, ids = jtbe.top_k(tables, "t", queries, 1, exclude=seen)
    assert ids.tolist() == [[2], [2]]
    export = jax.export.export(jax.jit(lambda queries: jtbe.top_k(tables, "t", queries, 1)[1]))
    assert export(queries).call(queries).tolist() == [[1], [1]]
    with pytest.raises(ValueError, match="fixed batch size"):
        export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 1"), jnp.float32))


def test_no_queries_and_errors():
    tables = make()
    assert jtbe.top_k(tables, "fixed", np.zeros((0, DIM)), 3)[1].shape == (0, 3)
    assert (jtbe.top_k(tables, "dynamic", np.ones(DIM), 3)[1].to_numpy() == 2**64 - 1).all()
    queries = np.ones((2, DIM))
    for arguments, options, error, message in [
        (("fixd", queries, 3), {}, ValueError, "Did you mean 'fixed'"),
        (("fixed", queries[:, :5], 3), {}, ValueError, r"table 'fixed' must have shape \(2, 12\)"),
        (("small", queries, 8), {}, ValueError, r"k=8 is more than table 'small' \(7 rows\)"),
        (("small", queries, 0), {}, ValueError, "k must be from 1"),
        (("small", queries, 1), {"exclude": [7]}, ValueError, "id 7 is outside table 'small'"),
        (("small", queries, 1), {"exclude": [[1]] * 3}, ValueError, r"exclude has shape \(3, 1\)"),
        (("dynamic", queries, 1), {"exclude": [1]}, TypeError, "raw_ids"),
    ]:
        with pytest.raises(error, match=message):
            jtbe.top_k(tables, *arguments, **options)
