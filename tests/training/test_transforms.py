"""Lookups under vmap and shard_map, with 16-bit outputs, and exported."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim
from support import meshes, quick, sweeps
from support.cases import (
    KINDS,
    Case,
    assert_close,
    constant_tables,
    jit_step,
    make_optimizer,
    step_with,
)
from support.exporting import exported
from support.losses import read
from support.memory import DIM, ROWS, assert_costs_no_table


def test_vmap_over_ids_and_over_an_ensemble(backend):
    tables = constant_tables([[1, 2], [3, 4]], optim.sgd(1), backend)
    ids = np.array([[[0, 1], [1, -1], [-1, -1]]] * 2)
    out = jax.vmap(lambda x: jtbe.lookup(tables, {"t": x})["t"], in_axes=1, out_axes=1)(ids)
    assert out.tolist() == [[[4, 6], [3, 4], [0, 0]]] * 2
    ensemble = jax.tree.map(lambda *xs: jnp.stack(xs), tables, tables.with_weight("t", np.eye(2)))
    assert jax.vmap(read)(ensemble).tolist() == [3, 1]


@pytest.mark.parametrize("size", [3, [[1, 2], [0, 4]]], ids=["fixed", "variable"])
@pytest.mark.parametrize("axes", [(0, 0, 0), (None, None, 0), (0, None, None)])
@sweeps.each_value(on=sweeps.SECONDARY)
def test_vmap_over_batches(backend, size, axes):
    case = Case(0, {"t": (9, 5, "sgd")}, {"x": ("t", "mean"), "y": ("t", "sum")}, backend)
    stacked, _, _ = case.ragged(["x", "y"], size, 3, weighted=True, shards=4)

    def look_up(*arrays):
        return jtbe.lookup(case.tables, jtbe.Batch(*arrays, size if np.ndim(size) else None))

    def member(i):
        return [x[0 if axis is None else i] for x, axis in zip(stacked, axes, strict=True)]

    arrays = [x[0] if axis is None else x for x, axis in zip(stacked, axes, strict=True)]
    assert_close(
        jax.vmap(look_up, axes)(*arrays), np.stack([look_up(*member(i)) for i in range(4)])
    )


def test_an_update_for_each_example_raises():
    tables = constant_tables([1, 2], optim.sgd(1), "auto")
    with pytest.raises(ValueError, match="outside the vmap"):
        jax.vmap(lambda ids: step_with(tables, {"t": ids}))(np.zeros((2, 1), np.int32))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_output_is_rounded_once_and_trains(backend, dtype):
    tables = constant_tables([4096, 1], optim.sgd(1), backend, output_dtype=dtype)
    inputs = {"t": np.array([[0] + [1] * 64])}
    out = jtbe.lookup(tables, inputs)["t"]
    assert (out.dtype, out.tolist()) == (dtype, [[4160]])
    _, (_, grad) = jtbe.sparse_value_and_grad(lambda t: jtbe.lookup(t, inputs)["t"].sum())(tables)
    assert jtbe.update(tables, grad).weight("t").tolist() == [[4095], [-63]]


@quick.parametrize("key", KINDS, keep=1)
def test_an_exported_step_matches_the_kernels(key):
    case = Case(0, {"t": (9, 4, key)}, {"x": ("t", "mean"), "y": ("t", "sum")}, "auto")
    batch = jtbe.Batch(*case.ragged(["x", "y"], 3, 4, weighted=True)[0])
    tables = case.tables.with_backend("xla")
    got = exported(step_with, tables, batch).call(*jax.tree.leaves((tables, batch)))
    jax.tree.map(assert_close, got, jax.tree.leaves(jit_step(case.tables, batch)))


def test_an_exported_lookup_takes_any_batch_size():
    tables = constant_tables([1, 2, 4], optim.frozen(), "xla", "mean", bounds="ignore")
    b, n = jax.export.symbolic_shape("b, n")
    padded, values, offsets = (jax.ShapeDtypeStruct(s, jnp.int32) for s in [(b, n), (n,), (b + 1,)])

    def serve(ids):
        return jtbe.lookup(tables, {"t": ids})["t"][:, 0]

    assert exported(serve, padded).call(np.int32([[0, 1], [2, -1]]))[0].tolist() == [1.5, 4]
    program = exported(serve, jtbe.Jagged(values, offsets))
    assert program.call(np.int32([0, 1, 2]), np.int32([0, 2, 2, 3]))[0].tolist() == [1.5, 0, 4]


def test_an_exported_step_takes_any_batch_size():
    tables = constant_tables([1, 2, 4], optim.sgd(1), "xla", bounds="ignore")

    def train(ids):
        out, pullback = jtbe.vjp(tables, {"t": ids})
        return jtbe.update(tables, pullback(out)).weight("t")[:, 0]

    program = exported(train, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), jnp.int32))
    assert program.call(np.int32([2, 0, 2, 2]))[0].tolist() == [0, 2, -8]


def test_an_export_says_what_it_cannot_keep():
    def export(backend, bounds):
        exported(read, constant_tables([1], optim.frozen(), backend, bounds=bounds))

    with pytest.raises(ValueError, match=r"with_backend\('xla'\)"):
        export("auto", "ignore")
    with pytest.raises(ValueError, match="cannot report bad ids"):
        export("xla", "error")
    with pytest.warns(UserWarning, match="cannot report bad ids"):
        export("xla", "warn")


@quick.parametrize("key", KINDS, keep=2)
def test_the_xla_backend_is_sparse(key):
    def step(tables, ids):
        out, pullback = jtbe.vjp(tables, {"t": ids})
        return out, jtbe.update(tables, pullback(jax.tree.map(jnp.ones_like, out)))

    tables = jtbe.init(
        0, {"t": jtbe.TableSpec(ROWS, DIM)}, optimizer=make_optimizer(key), backend="xla"
    )
    assert_costs_no_table(jax.jit(step, donate_argnums=0), tables, np.zeros((4, 2), np.int32))


def test_initial_values_are_the_same_on_every_backend(backend):
    specs = {"a": jtbe.TableSpec(30, 5), "b": jtbe.TableSpec(7, 5)}
    ours, cpu = (jtbe.init(3, specs, optimizer=optim.sgd(1), backend=b) for b in (backend, "xla"))
    assert_array_equal(ours.weight("b"), cpu.weight("b"))


@pytest.mark.parametrize("check_vma", [True, False])
def test_in_a_shard_map_lookups_work_and_updates_raise(check_vma):
    def run(function):
        specs = {"in_specs": (jax.P(), jax.P("x")), "out_specs": jax.P("x")}
        mapped = jax.shard_map(function, mesh=meshes.make(2), **specs, check_vma=check_vma)
        return np.ravel(jax.jit(mapped)(tables, np.int32([3, 1]))).tolist()

    def step(tables, ids):
        out, pullback = jtbe.vjp(tables, {"t": ids})
        return jtbe.update(tables, pullback(out)).weight("t")

    def weight_grad(tables, ids):
        def loss(weights):
            out = jtbe.lookup(tables, {"t": jtbe.Jagged(ids, [0, 1], weights)})
            return (factor * out["t"][0]).sum()

        factor = ids.astype(jnp.float32)
        return jax.grad(loss)(factor)

    with jax.default_device(jax.devices("cpu")[0]):
        tables = constant_tables([1, 2, 3, 4], optim.sgd(1), "auto")
    assert run(lambda tables, ids: jtbe.lookup(tables, {"t": ids})["t"]) == [4, 2]
    assert run(weight_grad) == [12, 2]
    with pytest.raises(NotImplementedError, match="each device's copy"):
        run(step)
