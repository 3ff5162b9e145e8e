"""On a mesh of CPUs, no collective may start while a loop that holds others is still running."""

import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jtbe
from jtbe._src.mesh import loop_fences
from support import meshes
from support.dynamic_cases import DynamicCase
from support.quick import IS_OLDEST_JAX

X = np.arange(8, dtype=np.float32)
# A constant with values that a trip through text might round or lose.
ODD = np.array([np.nan, -np.inf, -0.0, 1e-45, *np.random.default_rng(0).normal(size=60)], "f4")


def swap(x):
    return lax.ppermute(x, "x", [(0, 1), (1, 0)])


def loop(x, n):
    return lax.fori_loop(0, n, lambda _, x: swap(x) + 1, x)


def branch(x, n):
    return lax.cond(n > 0, lambda: swap(x) + 3, lambda: x)


def nested(x, n):
    return lax.fori_loop(2, n, lambda _, x: loop(x, n), x)


def compiled(function, **options):
    """Compiles `function(x, y, n)` for two devices."""
    loop_fences.install()
    specs = {"in_specs": (P("x"), P("x"), P()), "out_specs": P("x"), "check_vma": False}
    mapped = jax.shard_map(jax.named_scope("jtbe.test")(function), mesh=meshes.make(2), **specs)
    return jax.jit(mapped, **options).lower(X, X, np.int32(3)).compile()


def schedule(program):
    """Returns the loops, branches, fences and other collectives of the entry, in their order."""
    _, _, entry = program.as_text().partition("\nENTRY ")
    found = re.findall(r" (while|conditional|collective-permute)\((%jtbe_fence)?", entry)
    kinds = ["fence" if is_fence else opcode for opcode, is_fence in found]
    # A fence may take a collective for each of several results.
    return [kind for i, kind in enumerate(kinds) if kinds[i : i + 2] != ["fence", "fence"]]


@pytest.mark.parametrize(
    ("function", "opcode"), [(loop, "while"), (nested, "while"), (branch, "conditional")]
)
def test_a_fence_parts_two_that_are_independent(function, opcode):
    program = compiled(lambda x, y, n: (function(x, n), function(-y, n)))
    assert schedule(program) == [opcode, "fence", opcode]
    first, second = program(X, X, np.int32(3))
    assert first.tolist() == (np.roll(X, 4) + 3).tolist()
    assert second.tolist() == (3 - np.roll(X, 4)).tolist()


def test_a_fence_in_a_loop_of_the_users():
    def step(x, y, n):
        return lax.fori_loop(2, n, lambda _, xy: (loop(xy[0], n), loop(xy[1], n)), (x, y))

    program = compiled(step)
    assert schedule(program) == ["while"]
    assert "collective-permute(%jtbe_fence" in program.as_text()


def test_a_collective_that_waits_for_the_loop_needs_none():
    program = compiled(lambda x, y, n: swap(loop(x, n) * y))
    assert schedule(program) == ["while", "collective-permute"]


def test_a_loop_without_collectives_needs_none():
    def step(x, y, n):
        return [lax.fori_loop(0, n, lambda _, x: 2 * x, swap(each)) for each in (x, swap(swap(y)))]

    assert "fence" not in schedule(compiled(step))


def test_constants_keep_their_bits():
    program = compiled(lambda x, y, n: (loop(x, n), loop(y, n), jnp.roll(ODD, n)))
    assert "fence" in schedule(program)
    _, _, found = program(X, X, np.int32(0))
    assert np.asarray(found).tobytes() == np.tile(ODD, 2).tobytes()


def test_donation_survives_or_there_is_a_warning(caplog):
    with caplog.at_level(logging.WARNING, "jtbe"):
        program = compiled(lambda x, y, n: (loop(x, n), loop(y, n)), donate_argnums=(0, 1))
    assert program.memory_analysis().alias_size_in_bytes == X.nbytes
    assert ("fence" in schedule(program)) != IS_OLDEST_JAX
    assert ("Upgrade to JAX 0.11" in caplog.text) == IS_OLDEST_JAX


def test_host_memory_survives_with_a_warning(caplog):
    on_host = jax.NamedSharding(meshes.make(2), P("x"), memory_kind="pinned_host")
    with caplog.at_level(logging.WARNING, "jtbe"):
        program = compiled(lambda x, y, n: (loop(x, n), loop(y, n)), out_shardings=on_host)
    assert {each.sharding.memory_kind for each in program(X, X, np.int32(1))} == {"pinned_host"}
    assert "uses host memory" in caplog.text


@pytest.mark.slow
def test_steps_with_many_independent_exchanges_end():
    """Without fences, two lookups, their weights' gradient and a norm hang within a few steps."""
    options = {"spec": {"sharding": P("x")}, "mesh": meshes.make(6)}
    dynamic = jtbe.Dynamic("lfu", half_life=2, admit_one_in=2)
    case = DynamicCase(6, dynamic, "rowwise", rows=(4096, 1024), **options)
    for _ in range(15):
        case.step()
    case.check()
