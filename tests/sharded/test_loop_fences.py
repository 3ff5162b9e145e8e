"""On a mesh of CPUs, no collective may start while a loop that holds others is still running."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import io_callback

import jtbe
from jtbe._src.base import jax_compat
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


def one_array(x, n):
    """Its state is no tuple."""
    start = 0 * x[:1]
    return lax.while_loop(lambda count: count[0] < 3, lambda count: swap(count) + 1, start)


def one_scalar(x, n):
    return lax.while_loop(lambda y: y < 3, lambda y: lax.pmax(y, "x") + 1, 0 * x[0])[None]


def compiled(function, scope="jtbe.test", **options):
    """Compiles `function(x, y, n)` for two devices."""
    loop_fences.install()
    specs = {"in_specs": (P("x"), P("x"), P()), "out_specs": P("x"), "check_vma": False}
    mapped = jax.shard_map(jax.named_scope(scope)(function), mesh=meshes.make(2), **specs)
    return jax.jit(mapped, **options).lower(X, X, np.int32(3)).compile()


def schedule(program):
    """Returns the loops, branches, fences and other collectives of the entry, in their order."""
    kinds = [
        "fence" if each.name.startswith("jtbe_fence") else each.opcode
        for each in jax_compat.hlo_instructions(program.as_text())
        if each.is_in_entry and each.opcode in ("while", "conditional", "collective-permute")
    ]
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


@pytest.mark.parametrize("function", [one_array, one_scalar])
def test_a_loop_whose_state_is_one_array(function):
    program = compiled(lambda x, y, n: (function(x, n), function(y, n)))
    assert schedule(program) == ["while", "fence", "while"]
    assert np.ravel(program(X, X, np.int32(0))).tolist() == [3] * 4


COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "x"),
    "all_gather": lambda x: lax.all_gather(x, "x").max(axis=0),
    "all_to_all": lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True),
    "psum_scatter": lambda x: jnp.tile(lax.psum_scatter(x, "x", tiled=True), 2),
}


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_each_kind_of_collective(kind):
    def step(x, y, n):
        return [lax.fori_loop(0, n, lambda _, x: COLLECTIVES[kind](x), each) for each in (x, y)]

    assert schedule(compiled(step)) == ["while", "fence", "while"]


def test_a_fence_reads_what_the_loop_writes():
    """The loop's condition reads its count and its bound, and not its float32 arrays."""

    def counted(x, n):
        def add(state):
            total, count = state
            return total + swap(total) + jnp.sin(total[0] * ODD).sum(), count + np.uint8(1)

        return lax.while_loop(lambda s: s[1].astype(jnp.int32) < n, add, (x, np.uint8(0)))[0]

    text = compiled(lambda x, y, n: (counted(x, n), counted(y, n))).as_text()
    fences = [each for each in jax_compat.hlo_instructions(text) if "jtbe_fence" in each.name]
    assert {each.type for each in fences} == {"u8[]", "s32[]"}


def test_a_branch_that_also_gives_a_token():
    """An ordered callback makes it give one, and a collective cannot take that."""
    mesh, calls = meshes.make(2), []
    specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": False}
    swapped = jax.named_scope("jtbe.test")(jax.shard_map(swap, mesh=mesh, **specs))

    def logged(x, n):
        def taken():
            io_callback(lambda: calls.append(None), None, ordered=True)
            return swapped(x)

        return lax.cond(n > 0, taken, lambda: x)

    def step(x, y, n):
        return logged(x, n), lax.fori_loop(0, n, lambda _, y: swapped(swapped(y) + 1), swapped(y))

    loop_fences.install()
    x = jax.device_put(X, jax.NamedSharding(mesh, P("x")))
    program = jax.jit(step).lower(x, x, np.int32(1)).compile()
    assert "conditional fence" in " ".join(schedule(program))
    assert program(x, x, np.int32(1))[0].tolist() == np.roll(X, 4).tolist()
    jax.effects_barrier()
    assert len(calls) == 1


def test_a_branch_that_gives_no_array_is_reported(caplog):
    def step(x, y, n):
        lax.cond(n > 0, lambda: jax.debug.callback(lambda _: None, swap(x)), lambda: None)
        return loop(swap(swap(y)), n)

    with caplog.at_level(logging.WARNING, "jtbe"):
        compiled(step)
    assert "'jit_step'" in caplog.text
    assert "gives no array" in caplog.text


def test_a_program_that_does_not_use_jtbe_is_left_alone():
    program = compiled(lambda x, y, n: (loop(x, n), loop(y, n)), scope="my_jtbe.eval")
    assert schedule(program) == ["while", "while"]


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
        # The sorts keep XLA from running each loop as one small kernel.
        return [lax.fori_loop(0, n, lambda _, x: jnp.sort(-x), swap(each)) for each in (x, y)]

    assert schedule(compiled(step))[-2:] == ["while", "while"]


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
