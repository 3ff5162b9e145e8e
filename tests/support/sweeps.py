"""Markers that thin out a parametrized test, since each case compiles programs of its own.

The cases that a marker leaves out are marked `exhaustive`, so `make test-all` still runs them.
Each marker takes `on=`, the backends that it applies to. Without that it applies to all of them,
and to a test that takes no backend. A test may have several markers, and the lowest acts first.
"""

import collections
import functools
import itertools

import pytest

# Other builds of the CPU kernels. Only C++ differs between them and "cpu".
CPU_BUILDS = ("cpu-others", "neon", "asan", "tsan")
# Every backend but the two that users train on.
SECONDARY = ("xla", "emulated", *CPU_BUILDS)


def pairwise(on=None):
    """Keeps enough cases that each two values of different parameters meet in one of them."""
    return pytest.mark.thinned(choose=functools.partial(covering, strength=2), on=on)


def each_value(on=None):
    """Keeps enough cases that each value of each parameter is in one of them."""
    return pytest.mark.thinned(choose=functools.partial(covering, strength=1), on=on)


def sample(count, on):
    """Keeps `count` evenly spaced cases, starting with the first.

    This drops values, so it is for backends to which the parameters make little difference.
    """
    return pytest.mark.thinned(choose=functools.partial(evenly_spaced, count=count), on=on)


def covering(cases, strength):
    """Returns the indices of cases that together have every combination of `strength` values.

    Args:
      cases: for each case, a dict from the names of its parameters to their values.
      strength: how many parameters a combination has.
    """
    combinations = []
    for case in cases:
        values = [(name, repr(value)) for name, value in case.items()]
        combinations.append(set(itertools.combinations(values, min(strength, len(values)))))
    missing = set().union(*combinations)
    uses = collections.Counter()
    chosen = []

    def merit(index):
        # A tie goes to the case whose values have been used least.
        repeats = sum(uses[combination] for combination in combinations[index])
        return len(combinations[index] & missing), -repeats

    while missing:
        best = max(range(len(cases)), key=merit)
        chosen.append(best)
        missing -= combinations[best]
        uses.update(combinations[best])
    return chosen


def evenly_spaced(cases, count):
    """Returns the indices of at most `count` cases."""
    count = min(count, len(cases))
    return [turn * len(cases) // count for turn in range(count)]


def mark_the_rest(items):
    """Marks as `exhaustive` each collected test that a marker of this module leaves out."""
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("thinned") and hasattr(item, "callspec"):
            sweeps[item.function, item.callspec.params.get("backend")].append(item)
    for (_, backend), sweep in sweeps.items():
        group = "cpu-others" if str(backend).startswith("cpu-") else backend
        kept = sweep
        for marker in sweep[0].iter_markers("thinned"):
            if marker.kwargs["on"] is None or group in marker.kwargs["on"]:
                cases = [_parameters(item) for item in kept]
                kept = [kept[index] for index in sorted(marker.kwargs["choose"](cases))]
        for item in sweep:
            if item not in kept:
                item.add_marker("exhaustive")


def beyond_a_sample(items, count):
    """Returns the cases of each backend test or sweep, but for `count` on each backend."""
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("backend") or item.get_closest_marker("thinned"):
            sweeps[item.function, item.callspec.params.get("backend")].append(item)
    rest = []
    for sweep in sweeps.values():
        kept = evenly_spaced(sweep, count)
        rest += [item for index, item in enumerate(sweep) if index not in kept]
    return rest


def _parameters(item):
    return {name: value for name, value in item.callspec.params.items() if name != "backend"}
