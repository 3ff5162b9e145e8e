"""Dropping the masks from the norms of an optax rule, which must change none of its results."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from numpy.testing import assert_array_equal

import jtbe
from jtbe._src.optimizers.masked_norms import call_unmasked
from support.cases import step_with

# With whole numbers this small, a sum of squares is exact in any order.
ROWS = np.array([[0, 0, 0], [0, -1, 0], [3, 4, 12], [np.nan, 1, 2], [np.inf, 0, 1]], np.float32)
norm = jnp.linalg.norm


def sums_in(function, *args):
    """Counts the reductions that are left once XLA has merged the equal ones."""
    # The suite's own preset for quick compilation merges less than a user's does.
    options = {"xla_cpu_opt_preset": "CPU_OPT_PRESET_DEFAULT"}
    return jax.jit(function).lower(*args).compile(options).as_text().count(" reduce(")


def _also_returned(x):
    is_small = norm(x) <= 1.0
    masked = jnp.where(is_small, 7.0, x)
    return jnp.where(is_small, 0.0, norm(masked)), masked


def _with_one_predicate(outer):
    def function(x):
        is_small = norm(x) <= 1.0
        return outer(is_small, norm(jnp.where(is_small, 7.0, x)))

    return function


def _with_two_floors(x):
    size = norm(x)
    return jnp.where(size <= 0.0, 0.0, norm(jnp.where(size <= 1.0, 7.0, x)))


def _with_two_comparisons(x):
    size = norm(x)
    return jnp.where(size < 1.0, 0.0, norm(jnp.where(size <= 1.0, 7.0, x)))


def _with_two_powers(x):
    size = norm(x)
    return jnp.where(size**3 <= 200.0, 0.0, norm(jnp.where(size**2 <= 200.0, 7.0, x)))


def _by_elements(x):
    is_zero = x == 0
    return jnp.where(is_zero, 0.0, norm(jnp.where(is_zero, 7.0, x)))


def _in_two_calls(x):
    is_small = jax.jit(lambda x: norm(x) <= 1.0)
    return jnp.where(is_small(x + 5), 0.0, norm(jnp.where(is_small(x), 7.0, x)))


MASKED = {
    "norm": lambda x: optax.safe_norm(x, 0.0),
    "norm_with_a_floor": lambda x: optax.safe_norm(x, 1.0),
    "root_mean_square": lambda x: optax.safe_root_mean_squares(x, 1e-3),
}
# Each has a select that looks like a mask, and whose other case shows in some row's result.
NEEDED = {
    "also_returned": _also_returned,
    "in_the_other_case": _with_one_predicate(lambda small, size: jnp.where(small, size, 0.0)),
    "in_both_cases": _with_one_predicate(lambda small, size: jnp.where(small, -size, size)),
    "after_it_too": _with_one_predicate(lambda small, size: jnp.where(small, 0.0, size) + size),
    "two_floors": _with_two_floors,
    "two_comparisons": _with_two_comparisons,
    "two_powers": _with_two_powers,
    "by_elements": _by_elements,
    "two_calls_of_one_function": _in_two_calls,
}


@pytest.mark.parametrize("name", MASKED | NEEDED)
def test_the_results_are_the_same(name):
    function = (MASKED | NEEDED)[name]
    unmasked = functools.partial(call_unmasked, function)
    results, expected = (jax.jit(jax.vmap(f))(ROWS) for f in (unmasked, function))
    jax.tree.map(assert_array_equal, results, expected)


@pytest.mark.parametrize("name", MASKED)
def test_a_masked_norm_is_taken_once(name):
    assert sums_in(MASKED[name], ROWS[0]) == 2
    assert sums_in(functools.partial(call_unmasked, MASKED[name]), ROWS[0]) == 1


def test_a_callback_keeps_its_mask():
    seen = []

    def record(size):
        seen.append(float(size))
        return size

    def outer(is_small, size):
        return jnp.where(is_small, 0.0, jax.pure_callback(record, jax.typeof(size), size))

    call_unmasked(_with_one_predicate(outer), np.zeros(1, np.float32))
    assert seen == [7.0]


@pytest.mark.parametrize(
    ("risky", "bad"),
    [
        (lambda x: 1 / x, 0.0),
        (lambda x: 1 / norm(x), 0.0),
        (jnp.log, -1.0),
        (jnp.sqrt, -1.0),
        (lambda x: jnp.sqrt(x.sum()), -1.0),
    ],
)
def test_a_mask_that_prevents_a_nan_stays(risky, bad):
    def function(x):
        is_bad = x[0] <= 0
        return jnp.where(is_bad, 0.0, risky(jnp.where(is_bad, 1.0, x)))

    def error_of(f):
        error, _ = checkify.checkify(f, checkify.float_checks)(jnp.full(3, bad))
        return error.get()

    assert error_of(risky) is not None
    assert error_of(functools.partial(call_unmasked, function)) is None


def test_predicates_that_build_on_each_other_do_not_take_exponential_time():
    def function(x):
        a, b = x[0] > 0, x[1] > 0
        for _ in range(60):
            a, b = a | b, a & b
        return jnp.where(a, x, 0.0)

    assert_array_equal(call_unmasked(function, ROWS[2]), ROWS[2])


def _random_program(seed, a, b, c):
    """Nests selects on a few predicates, and shares values between them at random."""
    rng = np.random.default_rng(seed)
    predicates, values = [a > 0, b > 0, jnp.reshape(a, 1) > 0], [c, c + 1, c * 3]
    for _ in range(10):
        x, y = (values[i] for i in rng.integers(-3, 0, 2))
        if rng.random() < 0.6:
            values.append(jnp.where(predicates[rng.integers(len(predicates))], x, y))
        elif rng.random() < 0.7:
            values.append((x * x).sum() if rng.random() < 0.7 else x - y)
        else:
            predicates.append(x.sum() > y.max())
    return values[-1], values[rng.integers(len(values))]


def test_random_programs_give_the_same_results():
    signs = np.array(list(itertools.product([-1, 1], repeat=3)), np.int32)
    args = signs[:, 0], signs[:, 1], signs[:, 2:] * np.array([[2, 5]], np.int32)
    rewritten = 0
    for seed in range(60):
        function = functools.partial(_random_program, seed)
        unmasked = functools.partial(call_unmasked, function)
        jax.tree.map(assert_array_equal, jax.vmap(unmasked)(*args), jax.vmap(function)(*args))
        one_row = [arg[0] for arg in args]
        programs = {str(jax.make_jaxpr(f)(*one_row)) for f in (function, unmasked)}
        rewritten += len(programs) == 2
    assert 10 <= rewritten < 60


def test_a_trust_ratio_adds_two_norms_to_a_step():
    def sums_with(tx):
        optimizer = jtbe.optim.from_optax(tx, 0.1, name="rule")
        tables = jtbe.init(0, {"t": jtbe.TableSpec(40, 6)}, optimizer=optimizer)
        return sums_in(step_with, tables, {"t": np.arange(8, dtype=np.int32)})

    adam = optax.scale_by_adam()
    assert sums_with(optax.chain(adam, optax.scale_by_trust_ratio())) == sums_with(adam) + 2
