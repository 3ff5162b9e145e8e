"""Each optimizer's record agrees with its C++ rule, and its traits with what its rule does."""

from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe._src.base import abi, exact_counter
from jtbe._src.formats.column_shards import ALL_COLUMNS
from jtbe._src.kernels import hyperparams
from jtbe._src.layout import stacking
from jtbe._src.optimizers import record
from jtbe._src.optimizers.record import RULES
from jtbe._src.optimizers.step_stamps import Clock
from support.cases import OPTIMIZERS, constant_tables, make_optimizer, step_with

TRAINING = [name for name, rule in RULES.items() if rule.trains and rule.is_fused]
ROWS, DIM = 3, 4


def cases_of(name):
    """Returns the optimizers of this rule that the suite holds against its reference."""
    optimizers = [record.ASSIGN, *(make_optimizer(key) for key in OPTIMIZERS)]
    return [optimizer for optimizer in optimizers if optimizer.rule.name == name]


def test_each_cpp_rule_has_a_record_and_each_record_a_cpp_rule():
    assert RULES.keys() == abi.RULES.keys()


@pytest.mark.parametrize("name", RULES)
def test_a_record_agrees_with_its_cpp_rule(name):
    rule, native = RULES[name], abi.RULES[name]
    assert tuple(slot.kind for slot in rule.slots) == native.slots
    layout = native.settings.dtype
    assert rule.setting_types == {field: layout[field] for field in native.settings.names}
    assert rule.decays_on_lookup == native.decays
    if rule.decays_on_lookup:
        assert rule.slots[1] == record.Slot("prev_iter", "count")  # The kernels' kPrevIter.


@pytest.mark.parametrize("name", RULES)
def test_the_suite_gives_every_setting_of_every_rule(name):
    """A setting that nothing gives would stay zero unnoticed. Add a case to OPTIMIZERS."""
    rule, optimizers = RULES[name], cases_of(name)
    assert optimizers
    constant = {setting for optimizer in optimizers for setting, _ in optimizer.settings}
    changing = {}
    if rule.step_settings is not None:
        constants = np.ones(1, rule.settings_struct.dtype)
        progress = record.Progress(np.zeros(3, np.float32), np.ones(1, np.float32), np.float32(1))
        changing = jax.eval_shape(lambda p: rule.step_settings(p, constants), progress)
    assert constant.isdisjoint(changing)
    assert (constant | changing.keys()) - {"max_gradient"} == rule.setting_types.keys()


@pytest.mark.parametrize("name", TRAINING)
def test_a_rule_keeps_its_types_and_has_the_traits_that_it_claims(name):
    rule = RULES[name]
    wide = jax.ShapeDtypeStruct((ROWS, DIM), jnp.float32)
    floats = jax.ShapeDtypeStruct((ROWS, 1), jnp.float32)
    counts = jax.ShapeDtypeStruct((ROWS, 1), jnp.int32)
    kinds = {"element": wide, "row": floats, "count": counts}
    slots = {slot.name: kinds[slot.kind] for slot in rule.slots}
    columns = mock.Mock(wraps=ALL_COLUMNS)
    clock_reads = []

    def update(hyper, weights, grads, slots):
        shared = hyperparams.unpack(hyper)
        clock = mock.Mock(Clock, wraps=shared.clock, stamp=shared.clock.stamp)
        step = record.Step(shared.rate, clock, columns, frozenset(rule.setting_types))
        weights = rule.update(step, hyperparams.unpack_settings(rule, hyper), weights, grads, slots)
        clock_reads.extend(clock.method_calls)
        return weights, slots

    hyper = jax.ShapeDtypeStruct((ROWS, abi.HYPER.words), jnp.uint32)
    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(update, hyper, wide, wide, slots) == (wide, slots)
    rounds = rule.sum_rounds(frozenset(rule.setting_types)) if rule.sum_rounds else []
    assert sum(sum_round.sums for sum_round in rounds) == columns.sum.call_count
    assert rule.uses_step_count == (bool(clock_reads) or rule.step_settings is not None)
    assert rule.max_counter_slot in (None, *slots)
    assert (rule.max_counter_slot is not None) == ("max_counter" in rule.setting_types)


def test_the_settings_of_a_step_take_as_many_operations_for_any_number_of_tables():
    def operations(copies):
        specs = {
            f"{key}{i}": jtbe.TableSpec(ROWS, DIM, optimizer=make_optimizer(key))
            for key in OPTIMIZERS
            for i in range(copies)
        }
        layout = stacking.build_layout(
            stacking.entries(specs, None), None, "warn", "auto", jnp.float32
        )
        step, overrides = exact_counter.zeros(), np.zeros((len(specs), 2), np.float32)
        trace = jax.make_jaxpr(lambda *state: hyperparams.current(layout, *state))
        return len(trace(step, overrides, step, np.float32(1)).eqns)

    assert operations(1) == operations(8)


def test_a_record_with_no_cpp_rule_trains_on_the_xla_backend_only(monkeypatch):
    class Settings(NamedTuple):
        gain: record.Float32

    def update(step, settings, weights, grads, slots):
        return weights - step.rate * settings.gain * grads

    rule = record.Rule(name="scaled_sgd", slots=(), settings=Settings, update=update)
    monkeypatch.setitem(RULES, rule.name, rule)
    tables = constant_tables([1, 2], record.make(rule, 0.5, None, {"gain": 8}), "xla")
    inputs = {"t": np.array([1])}
    assert_array_equal(step_with(tables, inputs).weight("t"), [[1], [-2]])
    with pytest.raises(NotImplementedError, match="only backend='xla'"):
        step_with(tables.with_backend("auto"), inputs)
