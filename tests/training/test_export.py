"""jtbe's pytrees as arguments and results of a serialized `jax.export` program."""

import jax
import numpy as np
import optax
import pytest

import jtbe
from jtbe import Batch, Jagged, optim
from support.cases import constant_tables


def reloaded(fn, *args):
    return jax.export.deserialize(jax.export.export(jax.jit(fn))(*args).serialize())


def make(optimizer=None):
    return constant_tables([1, 2, 4], optimizer or optim.sgd(1), "xla", bounds="ignore")


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"t": Jagged.from_lists([[0, 1], [2]])}, [3, 4]),
        ({"t": Jagged.from_lists([[0, 1], [2]], weights=[[1, 2], [3]], shards=2)}, [5, 12]),
        (Batch([0, 1, 2], [0, 2, 3]), [3, 4]),
        (Batch.from_lists({"t": [[0, 1], [2]]}, batch_sizes=[[1, 1]]), [3, 4]),
    ],
)
def test_inputs_go_in_and_come_out(inputs, expected):
    tables = make()
    out, echoed = reloaded(lambda x: (jtbe.lookup(tables, x), x), inputs).call(inputs)
    assert jax.tree.leaves(out)[0].ravel().tolist() == expected
    assert jax.tree.structure(echoed) == jax.tree.structure(inputs)


def test_a_loaded_program_refuses_a_batch_of_other_features():
    program = reloaded(lambda batch: batch.values, Batch.from_lists({"a": [[1]], "b": [[2]]}))
    with pytest.raises(ValueError, match="pytree structure"):
        program.call(Batch.from_lists({"b": [[1]], "a": [[2]]}))


def gradient(tables, inputs):
    out, pullback = jtbe.vjp(tables, inputs)
    return pullback(out)


def test_tables_go_in_and_come_out_trained():
    tables, inputs = make(), {"t": Jagged.from_lists([[0, 1], [2]])}
    step = reloaded(lambda t, x: jtbe.update(t, gradient(t, x)), tables, inputs)
    after = step.call(tables, inputs)
    assert after.weight("t").ravel().tolist() == [-2, -1, 0]
    assert step.call(after, inputs).weight("t").ravel().tolist() == [1, 2, 0]


@pytest.mark.parametrize("setter", ["whole", "rows", "changes"])
def test_a_setter_on_constant_tables_needs_no_kernel(setter):
    specs = {"t": jtbe.TableSpec(3, 1, track_changes=setter == "changes")}
    tables = jtbe.init(0, specs, optimizer=optim.sgd(1), bounds="ignore")
    ids, values = np.arange(3, dtype=np.int32), np.full((3, 1), 7, np.float32)
    changes = tables.with_weight("t", values).changes(since=0) if setter == "changes" else None
    setters = {
        "whole": lambda: tables.with_weight("t", values),
        "rows": lambda: tables.with_weight("t", values, ids),
        "changes": lambda: tables.with_changes(changes),
    }
    assert reloaded(lambda: setters[setter]().weight("t")).call().tolist() == values.tolist()


def test_every_setting_of_tables_survives():
    specs = {
        "z": jtbe.TableSpec(5, 4, dtype="int8", optimizer=optim.counter_adagrad(0.1, 9)),
        "a": jtbe.TableSpec(3, 8, optimizer=optim.adam(0.1, moment_dtype="bfloat16")),
    }
    features = {"y": jtbe.FeatureSpec("z", None), "x": jtbe.FeatureSpec("a", "mean")}
    trained = jtbe.init(0, specs, features, output_dtype="bfloat16", backend="xla")
    for tables in (trained, jtbe.quant.quantize(trained, {"z": "fp8", "a": "int4"})):
        back = reloaded(lambda tables: tables, tables).call(tables)
        assert back.layout.stacks == tables.layout.stacks
        assert jax.tree.structure(back) == jax.tree.structure(tables)
        np.testing.assert_array_equal(back.weight("a"), tables.weight("a"))


def test_what_cannot_be_serialized_is_named():
    with pytest.raises(TypeError, match=r"SparseGrad.*jtbe\.update in the same function"):
        reloaded(gradient, make(), {"t": np.int32([0])})
    with pytest.raises(ValueError, match=r"'t' has a learning-rate schedule.*as their leaves"):
        reloaded(lambda tables: 0, make(optim.sgd(optax.constant_schedule(1))))
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    sharded = jtbe.init(0, {"t": jtbe.TableSpec(4, 2)}, optimizer=optim.sgd(1), mesh=mesh)
    with pytest.raises(ValueError, match=r"on a mesh.*as their leaves"):
        reloaded(lambda tables: 0, sharded)


def test_tables_of_another_version_are_refused():
    data = jax.export.export(jax.jit(lambda tables: 0))(make()).serialize()
    with pytest.raises(ValueError, match="another version of jtbe"):
        jax.export.deserialize(data.replace(b'"first_row"', b'"first_ROW"'))


@pytest.mark.parametrize("shards", [(), (70,)])
def test_split_batch_takes_any_batch_size(shards):
    tables = make()
    b, n = jax.export.symbolic_shape("b, n")
    symbolic = Batch(*(jax.ShapeDtypeStruct((*shards, size), np.int32) for size in (n, b + 1)))
    program = reloaded(lambda x: jtbe.split_batch(tables, x, jtbe.lookup(tables, x))[-1], symbolic)
    batch = Batch(*(np.tile(np.int32(x), (*shards, 1)) for x in ([0, 1, 2], [0, 2, 3])))
    assert program.call(batch)["t"].tolist() == [[3], [4]]
