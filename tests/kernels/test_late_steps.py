"""Optimizers that record steps in int32 slots, beyond the steps that an int32 holds."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe import optim
from jtbe._src.base import exact_counter
from support import reference
from support.cases import OPTIMIZERS, assert_close, constant_tables, jit_step


def beside_reference(kind, options, backend, rate=0.1):
    tables = constant_tables([1, 2, 3], getattr(optim, kind)(rate, **options), backend)
    return tables, reference.Table([[1], [2], [3]], kind, rate, **options)


def train(tables, expected, start, rows):
    """Moves both to a step and trains one row per step. Lookups must agree after each."""
    tables, expected.t = tables.with_step(start), start
    for row in rows:
        reference.refresh_largest_count([expected])
        expected.backward(reference.Bag([row], [1]), "sum", [1])
        expected.step()
        tables = jit_step(tables, {"t": np.array([row])})
        looked_up = [expected.lookup(reference.Bag([i], [1]), "sum") for i in range(3)]
        assert_close(jtbe.lookup(tables, {"t": np.arange(3)})["t"], looked_up, f"t={expected.t}")
    return tables


@pytest.mark.parametrize("start", [2**31 - 4, 2**32 - 4, 3 * 2**31 - 4, 2**62 - 4])
@pytest.mark.parametrize(
    "key", ["global", "global_bounded", "counter_decrease", "cowclip_l2", "ensemble_iter"]
)
def test_an_optimizer_goes_on_where_its_slot_wraps(backend, key, start):
    tables, expected = beside_reference(*OPTIMIZERS[key], backend)
    train(tables, expected, start, [0, 1, 1, 2, 0, 1, 0, 0, 2, 1])


@pytest.mark.parametrize(
    ("first", "second"),
    [(5, 3 * 2**30), (5, 2**32 + 6), (2**31, 2**32 - 9), (2**40, 2**40 + 10**9)],
)
def test_global_decay_counts_a_long_absence(backend, first, second):
    options = {"weight_decay": 1e-9, "decay_mode": "global"}
    tables, expected = beside_reference("rowwise_adagrad", options, backend, rate=0.25)
    tables = train(train(tables, expected, first, [0, 1]), expected, second, [0])
    served = jtbe.quant.quantize(tables, "fp32")
    assert_close(served.weight("t"), jtbe.lookup(tables, {"t": np.arange(3)})["t"])
    assert served.weight("t")[1, 0] < 0.8 * tables.weight("t")[1, 0]
    (slots,) = jtbe.migrate.export_optimizer(tables)["state"].values()
    assert_array_equal(slots["t.prev_iter"], np.float32([second + 1, first + 2, 0]))


def test_an_ensemble_goes_on_when_a_rows_own_count_is_full(backend):
    options = {"eps": 0.05, "momentum": 0.3, "step_ema": 2, "step_swap": 6, "step_start": 4}
    tables, expected = beside_reference("ensemble_rowwise_adagrad", options, backend)
    state = tables.state_dict()
    state["tables"]["t"]["row_counter"][0] = expected.slots[0]["row_counter"] = 2**31 - 3
    train(tables.with_state_dict(state), expected, 0, [0] * 15)


def test_a_counters_remainder_is_exact():
    divisors = [1, 2, 3, 1000, 2**24 + 1, 2**31 - 1]
    remainder = jax.jit(lambda counter: exact_counter.remainder(counter, divisors))
    for value in [0, 2**32 - 1, 2**63, *np.random.default_rng(0).integers(2**63, size=20).tolist()]:
        assert remainder(exact_counter.encode(value)).tolist() == [value % d for d in divisors]
