"""The calls that make, load and save tables: what they compile, and their transfers."""

import contextlib

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

import jtbe
from jtbe import migrate, quant
from support import meshes
from support.cases import assert_same_state, step_with

DECAY = jtbe.optim.rowwise_adagrad(0.5, weight_decay=0.1, decay_mode="global")
PLACES = {
    "device": {},
    "mesh": {"sharding": jax.P("x")},
    "hosts": {"sharding": jax.P("x"), "memory": "host", "cache": jtbe.Cache(0.5)},
}


def options_for(place):
    """Returns the arguments of each `TableSpec`, and those of `init`."""
    mesh = None if place == "device" else meshes.make(2)
    spec = {"initializer": jax.nn.initializers.normal(), **PLACES[place]}
    return spec, {"optimizer": DECAY, "mesh": mesh}


@contextlib.contextmanager
def counting(counts, name):
    """Counts XLA's compilations in `counts[name]`."""

    def listen(event, duration, **_):
        counts[name] += event == "/jax/core/compile/backend_compile_duration"

    counts[name] = 0
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("place", ["device", "mesh"])
def test_compilations_do_not_grow_with_the_distinct_row_counts(place):
    # Each table gets an initializer object of its own, as in a comprehension.
    specs = {f"t{n}": jtbe.TableSpec(n, 4, **options_for(place)[0]) for n in range(50, 80)}
    counts = {}
    with counting(counts, "init"):
        tables = jtbe.init(0, specs, **options_for(place)[1])
    with counting(counts, "state_dict"):
        state = tables.state_dict()
    with counting(counts, "with_state_dict"):
        assert_same_state(tables.with_state_dict(state), tables)
    with counting(counts, "quantize"):
        served = quant.quantize(tables, "fp32").state_dict()["tables"]
    with counting(counts, "with_weight"):
        for name, table_state in state["tables"].items():
            tables = tables.with_weight(name, -table_state["weight"])
    with counting(counts, "export_weights"):
        exported = migrate.export_weights(tables)
    for name, table_state in state["tables"].items():
        assert_array_equal(served[name]["weight"], table_state["weight"])
        assert_array_equal(exported[f"embedding_bags.{name}.weight"], -table_state["weight"])
    # Any compilation for each table would make 30. A new process also compiles some small programs.
    assert counts["init"] > 0
    assert max(counts.values()) < 25, counts


@pytest.mark.parametrize("place", ["device", "hosts"])
def test_they_work_under_a_transfer_guard(place):
    spec, options = options_for(place)
    specs = {"t": jtbe.TableSpec(64, 4, **spec)}
    everywhere = options["mesh"] and jax.NamedSharding(options["mesh"], jax.P())
    inputs = jax.device_put({"t": np.int32([[1, 2], [3, -1]])}, everywhere)
    step = jax.jit(step_with)

    def use():
        tables = jtbe.init(0, specs, **options).with_weight("t", np.ones((2, 4)), [1, 5])
        tables = tables.with_learning_rate(0.25).with_step(3).reset_rows("t", [2]).reset_stats()
        tables.check(inputs)
        tables = step(jtbe.prefetch(tables, inputs), inputs).flush_cache().reset_cache()
        tables = tables.with_state_dict(tables.state_dict())
        tables = migrate.import_weights(tables, migrate.export_weights(tables))
        tables = migrate.import_optimizer(tables, migrate.export_optimizer(tables))
        served = quant.quantize(tables, "int8", output_dtype="uint8")
        packed = quant.from_packed({"t": quant.pack(tables.weight("t"), "fp16")})
        decoded = quant.decode(jtbe.lookup(served, inputs)["t"], 4)
        described = tables.stats(), dict(jtbe.summary(tables, inputs))
        return tables.state_dict(), packed.weight("t", [1]), decoded, described

    with jax.transfer_guard("disallow"):
        guarded = use()
    jax.tree.map(assert_array_equal, guarded, use())


def test_modules_are_made_under_a_transfer_guard():
    specs, inputs = {"t": jtbe.TableSpec(9, 4)}, jax.device_put({"t": np.int32([1, 2])})

    def outputs(guard):
        rngs, key = nnx.Rngs(0), jax.random.key(0)
        linen = jtbe.linen.EmbeddingBag(specs, optimizer=DECAY)
        with jax.transfer_guard(guard):
            sparse = jtbe.EmbeddingBag(specs, optimizer=DECAY, rngs=rngs)
            dense = jtbe.DenseEmbeddingBag(specs, rngs=rngs)
            return sparse(inputs), dense(inputs), linen.init_with_output(key, inputs)[0]

    jax.tree.map(assert_array_equal, outputs("disallow"), outputs("allow"))


def test_a_guard_still_catches_what_it_should():
    tables = jtbe.init(0, {"t": jtbe.TableSpec(9, 4)}, optimizer=DECAY)
    state = tables.state_dict()
    with jax.transfer_guard("disallow"):
        tables = tables.with_state_dict(state)
        with pytest.raises(RuntimeError, match="Disallowed host-to-device"):
            jtbe.lookup(tables, {"t": np.int32([1])})
    with jax.transfer_guard("disallow_explicit"), pytest.raises(RuntimeError, match="Disallowed"):
        tables.with_state_dict(state)
