"""Setting rows outside a step, under each of JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jtbe
from support import meshes

VALUES = np.arange(40, dtype=np.float32).reshape(10, 4)


def make(names="ab", rate=0.1, mesh=None, **spec):
    specs = {name: jtbe.TableSpec(10, 4, **spec) for name in names}
    return jtbe.init(0, specs, optimizer=jtbe.optim.sgd(rate), mesh=mesh)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_numpy_values_are_set_with_jit_disabled(dtype):
    tables = make(dtype=dtype)
    with jax.disable_jit():
        tables = tables.with_weight("b", VALUES).with_weight("b", -VALUES[:1], ids=[3])
    assert_array_equal(tables.weight("b"), np.vstack([VALUES[:3], -VALUES[:1], VALUES[4:]]))


@pytest.mark.filterwarnings("error")
def test_a_whole_table_is_set_under_vmap_and_transposition():
    tables = make()

    def roundtrip(values):
        return tables.with_weight("b", values).weight("b")

    assert_array_equal(jax.vmap(roundtrip)(jnp.stack([VALUES, -VALUES])), [VALUES, -VALUES])
    assert_array_equal(jax.linear_transpose(roundtrip, VALUES)(VALUES)[0], VALUES)


def test_a_state_dict_is_restored_inside_a_shard_map():
    mesh = meshes.make(2)
    tables = make(mesh=mesh, sharding=jtbe.sharding.TableWise("x"))
    state = {"step": 0, "tables": {"a": {"weight": VALUES}, "b": {"weight": -VALUES}}}
    specs = jtbe.sharding.specs(tables)
    restore = jax.shard_map(
        lambda tables: tables.with_state_dict(state), mesh=mesh, in_specs=(specs,), out_specs=specs
    )
    restored = jax.jit(restore)(tables)
    assert_array_equal([restored.weight("a"), restored.weight("b")], [VALUES, -VALUES])


def test_collections_that_differ_in_names_and_settings_share_programs():
    first, second, compiled = make("ab", 0.1), make("cd", 0.2), []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(event)

    first.reset_rows("a", [3]).weight("a")
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        weight = second.reset_rows("d", [3]).weight("d")
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled
    assert_array_equal(np.flatnonzero(~np.asarray(weight).any(axis=1)), [3])
