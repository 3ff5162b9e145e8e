"""The suite's own rules."""

import collections
import itertools
import re

import jax
import numpy as np
import pytest

from support import backends, sweeps
from support.paths import TESTS


def test_no_test_imports_another():
    """What two test modules share belongs in support/."""
    imports_a_test = re.compile(r"^\s*(?:from|import) .*\btest_\w+.*", re.MULTILINE)
    imports = {path.name: imports_a_test.findall(path.read_text()) for path in TESTS.rglob("*.py")}
    assert "test_suite.py" in imports
    assert {name: lines for name, lines in imports.items() if lines} == {}


def test_no_two_test_modules_have_one_name():
    """Pytest imports each by its bare name."""
    counts = collections.Counter(path.name for path in TESTS.rglob("test_*.py"))
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("build", ["neon", "asan", "tsan"])
def test_a_build_runs_the_tests_with_its_marker_or_those_named(build):
    marker = backends.REQUIRED_MARKERS[build]
    assert backends.chosen([build], {marker}, paths_given=False) == [build]
    assert backends.chosen([build], set(), paths_given=False) == []
    assert backends.chosen([build], set(), paths_given=True) == [build]


@pytest.mark.parametrize(("strength", "most"), [(1, 4), (2, 13)])
def test_a_thinned_sweep_keeps_every_value_or_pair(strength, most):
    factors = {"a": range(4), "b": "xyz", "c": [False, True]}
    cases = [dict(zip(factors, row, strict=True)) for row in itertools.product(*factors.values())]
    kept = [cases[index] for index in sweeps.covering(cases, strength)]
    assert len(kept) <= most
    for names in itertools.combinations(factors, strength):
        combinations = {tuple(case[name] for name in names) for case in kept}
        assert combinations == set(itertools.product(*(factors[name] for name in names)))


@pytest.mark.skipif(backends.has_gpu(), reason="programs are shared only on a CPU")
def test_equal_programs_are_compiled_once_unless_they_are_inspected():
    hits = []

    def listen(event, **_):
        if event == "/jax/compilation_cache/cache_hits":
            hits.append(event)

    def new_function():
        return jax.jit(lambda value: value * 12345)

    new_function()(np.float32(1))
    new_function().lower(np.float32(1)).compile()
    jax.monitoring.register_event_listener(listen)
    try:
        new_function().lower(np.float32(1)).compile()
        assert not hits
        new_function()(np.float32(1))
        assert len(hits) == 1
    finally:
        jax.monitoring.unregister_event_listener(listen)
