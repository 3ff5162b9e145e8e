"""A declaration is all that a per-row array needs, wherever its table lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe._src.layout import stack_arrays
from jtbe._src.layout.stack_arrays import Role, StackArray
from support import meshes

ROWS, DIM = 41, 6
EXTRA = [
    StackArray("mark", Role.ROW_STATE, jnp.int32, initial=-7),
    StackArray("scratch", Role.ROW_STATE, jnp.float32, (2,), is_saved=False),
]
PLACES = {
    "device": {},
    "cached_shards": {"sharding": jax.P("x"), "memory": "host", "cache": jtbe.Cache(0.5, "lfu")},
    "columns": {"sharding": jax.P(None, "x")},
}


@pytest.fixture(autouse=True)
def _declare_extra_arrays(monkeypatch):
    usual = stack_arrays._per_row_arrays
    monkeypatch.setattr(stack_arrays, "_per_row_arrays", lambda stack: [*usual(stack), *EXTRA])


def make(place):
    # No other test has a table of this name, so none shares a compiled program with these.
    specs = {"declared": jtbe.TableSpec(ROWS, DIM, **PLACES[place])}
    mesh = None if place == "device" else meshes.make(2)
    return jtbe.init(0, specs, optimizer=jtbe.optim.sgd(0.5), mesh=mesh)


def saved(tables):
    return tables.state_dict()["tables"]["declared"]


@pytest.mark.parametrize("place", PLACES)
def test_it_is_made_carried_saved_and_reset(place, tmp_path):
    tables = make(place)
    assert jtbe.summary(tables)["declared"]["slot_bytes"] == ROWS * (4 + 2 * 4)
    assert list(saved(tables)) == ["weight", "mark"]
    assert_array_equal(saved(tables)["mark"], np.full(ROWS, -7))

    state, marks = tables.state_dict(), np.arange(ROWS, dtype=np.int32)
    state["tables"]["declared"]["mark"] = marks.copy()

    @jax.jit
    def step(tables, inputs):
        tables = jtbe.prefetch(tables, inputs)
        out, pullback = jtbe.vjp(tables, inputs)
        return jtbe.update(tables, pullback(out)).reset_rows("declared", inputs["declared"][:1])

    tables = step(tables.with_state_dict(state), {"declared": np.array([3, 8, 40, 9], np.int32)})
    marks[3] = -7
    weights = state["tables"]["declared"]["weight"].copy()
    weights[3], weights[[8, 40, 9]] = 0, weights[[8, 40, 9]] / 2
    jtbe.checkpoint.save(tmp_path / "saved", tables)
    restored = jtbe.checkpoint.restore(tmp_path / "saved", jax.eval_shape(lambda: make("device")))
    for arrays in (saved(tables), saved(restored)):
        assert_array_equal(arrays["mark"], marks)
        assert_array_equal(arrays["weight"], weights)
