"""What jax_compat assumes of JAX's internals holds on the installed JAX.

A guard that stops matching does not fail by itself: it only stops guarding. So each name and
pattern is held against an example here.
"""

import fnmatch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core, linear_util
from jax.interpreters import mlir

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Op, hlo, operations
from support import meshes
from support.losses import remat3

X = jax.ShapeDtypeStruct((2, 2), jnp.float32)


def all_equations(program):
    for eqn in jax_compat.jaxpr_and_constants(program)[0].eqns:
        yield eqn
        for inner in jax_compat.inner_programs(eqn):
            yield from all_equations(inner)


def equations_of(kind, function, *args):
    program = jax.make_jaxpr(function)(*args or [X])
    return [eqn for eqn in all_equations(program) if jax_compat.op_kind(eqn) is kind]


def on_shards(function, in_specs, out_specs):
    return jax.shard_map(function, mesh=meshes.make(2), in_specs=in_specs, out_specs=out_specs)


def with_custom_derivatives(x):
    by_jvp, by_vjp = jax.custom_jvp(jnp.sin), jax.custom_vjp(jnp.sin)
    by_jvp.defjvps(lambda dot, y, x: dot)
    by_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    return by_jvp(x), by_vjp(x)


def remats(x):
    with remat3():
        next_remat = jax.checkpoint(lambda x: -x)(x)
    return next_remat, jax.checkpoint(lambda x: -x)(x)


def plain_calls(x):
    """Makes the call that JAX uses inside its own transformations."""
    if jax.__version_info__ >= (0, 11):
        return jax.jit(lax.sin).trace(x)(x)
    debug_info = jax.api_util.debug_info("test", lax.sin, (x,), {})
    function = linear_util.wrap_init(lambda x: [-x], debug_info=debug_info)
    return core.primitives.closed_call_p.bind(x, subfuns=(function,))


def moves(x):
    auto, explicit = meshes.make(2), meshes.make(2, explicit=True)
    gather = on_shards(lambda x: lax.all_gather(x, "x"), jax.P("x"), jax.P("x"))
    gather_once = on_shards(lambda x: lax.all_gather(x, "x", to="invarying"), jax.P("x"), jax.P())
    vary = on_shards(lambda x: lax.pcast(x, "x", to="varying"), jax.P(), jax.P("x"))
    with remat3():
        named = checkpoint_name(x, "x")
    return [
        named,
        checkpoint_name(x, "x"),
        jnp.copy(x),
        jax.device_put(x),
        lax.optimization_barrier(x),
        lax.with_sharding_constraint(x, jax.NamedSharding(auto, jax.P("x"))),
        with_layout_constraint(x, Layout((0, 1))),
        jax.sharding.reshard(x, jax.NamedSharding(explicit, jax.P("x"))),
        gather(x),
        gather_once(x),
        vary(x),
    ]


def elementwise(x):
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    unary = [lax.abs, lax.erf, lax.erf_inv, lax.exp, lax.log, lax.log1p, lax.neg, lax.sign]
    binary = [lax.eq, lax.ge, lax.gt, lax.le, lax.lt, lax.ne, lax.nextafter, lax.rem]
    return [
        [function(x) for function in [*unary, lax.sqrt, lax.tanh]],
        [function(x, x) for function in binary],
        [bits & bits, bits | bits, bits >> bits, lax.clamp(x, x, x), x**3],
    ]


def key():
    return random.key(0)


# For each kind, a function of X that does it under each of its names.
EXAMPLES = {
    Op.JIT: jax.jit(lax.sin),
    Op.REMAT: remats,
    Op.CUSTOM_DERIVATIVE: with_custom_derivatives,
    Op.SHARD_MAP: lambda x: on_shards(lax.sin, jax.P("x"), jax.P("x"))(x),
    Op.COND: lambda x: lax.cond(x[0, 0] > 0, lax.sin, lax.cos, x),
    Op.SCAN: lambda x: lax.map(lax.sin, x),
    Op.WHILE: lambda x: lax.while_loop(lambda x: x[0, 0] > 0, lax.sin, x),
    Op.CALLBACK: lambda x: jax.pure_callback(np.sin, X, x),
    Op.MOVE: moves,
    Op.STOP_GRADIENT: lax.stop_gradient,
    Op.CAST: lambda x: x.astype(jnp.bfloat16),
    Op.SELECT: lambda x: jnp.where(x > 0, x, x),
    Op.ARITHMETIC: lambda x: [x + x, x - x, x * x, x / x, lax.max(x, x), lax.min(x, x)],
    Op.ELEMENTWISE: elementwise,
    Op.BROADCAST: lambda x: jnp.broadcast_to(x, (3, 2, 2)),
    Op.TRANSPOSE: jnp.transpose,
    Op.RESHAPE: lambda x: [x.ravel(), jnp.tile(x, (2, 1))],
    Op.SQUEEZE: lambda x: jnp.squeeze(x[:1]),
    Op.IOTA: lambda x: lax.iota(jnp.int32, 2),
    Op.GATHER: lambda x: x[np.array([1, 0, 1])],
    Op.SCATTER: lambda x: x.at[np.array([1, 0, 1])].add(1.0),
    Op.UPDATE_SLICE: lambda x: lax.dynamic_update_slice(x, x[:1], (0, 0)),
    Op.CUMULATIVE: lax.cumsum,
    Op.SORT: lax.sort,
    Op.REDUCE: jnp.sum,
    Op.CONTRACT: lambda x: [x @ x, x.argmax()],
    Op.DECOMPOSE: lambda x: [
        jnp.linalg.qr(x),
        jnp.linalg.qr(x, "raw"),
        jnp.linalg.svd(x),
        lax.linalg.lu(x),
    ],
    Op.RANDOM_BITS: lambda x: random.bits(key()),
    Op.RANDOM_GAMMA: lambda x: random.gamma(key(), x),
    Op.SPLIT_KEY: lambda x: random.split(key()),
    Op.FOLD_IN: lambda x: random.fold_in(key(), 1),
}


@pytest.mark.parametrize("kind", EXAMPLES, ids=str)
def test_jax_still_uses_each_name(kind):
    traced = {jax_compat.op_name(eqn) for eqn in equations_of(kind, EXAMPLES[kind])}
    patterns = operations.NAMES[kind].split()
    assert [pattern for pattern in patterns if not fnmatch.filter(traced, pattern)] == []


def test_jax_still_uses_a_name_of_the_plain_call():
    (eqn,) = equations_of(Op.PLAIN_CALL, plain_calls)
    assert jax_compat.inner_programs(eqn) == [jax_compat.called_program(eqn)]


def test_every_kind_has_names_and_an_example():
    assert {*operations.NAMES, Op.OTHER} == {*EXAMPLES, Op.PLAIN_CALL, Op.OTHER} == set(Op)
    assert len(equations_of(Op.OTHER, lax.sin)) == 1


@pytest.mark.parametrize("kind", [Op.JIT, Op.REMAT, Op.CUSTOM_DERIVATIVE, Op.SHARD_MAP], ids=str)
def test_a_calls_program_can_be_read_and_replaced(kind):
    for eqn in equations_of(kind, EXAMPLES[kind]):
        program = jax_compat.called_program(eqn)
        assert jax_compat.is_call(eqn)
        assert jax_compat.inner_programs(eqn) == [program]
        assert jax_compat.with_called_program(eqn, program) is eqn
        equations = jax_compat.jaxpr_and_constants(program)[0].eqns
        assert jax_compat.with_equations(program, list(equations)) is program
        copy = jax_compat.with_equations(program, [inner.replace() for inner in equations])
        replaced = jax_compat.with_called_program(eqn, copy)
        assert jax_compat.op_kind(replaced) is kind
        assert jax_compat.called_program(replaced) is not program


def test_axes_are_read():
    (iota,) = equations_of(Op.IOTA, lambda x: lax.broadcasted_iota(jnp.int32, (2, 3), 1))
    (cumsum,) = equations_of(Op.CUMULATIVE, lambda x: lax.cumsum(x, 1))
    (sort,) = equations_of(Op.SORT, lambda x: lax.sort(x, 1))
    assert [jax_compat.op_axis(eqn) for eqn in (iota, cumsum, sort)] == [1, 1, 1]
    (broadcast,) = equations_of(Op.BROADCAST, EXAMPLES[Op.BROADCAST])
    (transpose,) = equations_of(Op.TRANSPOSE, jnp.transpose)
    assert [jax_compat.op_axis_map(eqn) for eqn in (broadcast, transpose)] == [(1, 2), (1, 0)]


def test_a_loops_operands_are_told_apart():
    def loops(constant, other, carry, scanned):
        lax.scan(lambda c, x: (c * constant * x, c), carry, scanned, reverse=True, unroll=2)
        lax.while_loop(lambda c: c < constant, lambda c: c + other, carry)

    program = jax.make_jaxpr(loops)(*np.ones(3, np.float32), np.ones(4, np.float32))
    constant, other, carry, scanned = program.jaxpr.invars
    scan_eqn, while_eqn = program.jaxpr.eqns
    scan = jax_compat.as_scan(scan_eqn)
    assert (scan.length, scan.reverse, scan.unroll) == (4, True, 2)
    assert scan.split(list(scan_eqn.invars)) == ([constant], [carry], [scanned])
    loop = jax_compat.as_while(while_eqn)
    assert loop.split(list(while_eqn.invars)) == ([constant], [other], [carry])


def test_a_remat_runs_under_another_policy():
    def policy(primitive, *operand_types, **params):
        asked.append(primitive.name)
        return False

    def run(x):
        program = jax.make_jaxpr(lambda x: lax.sin(x) * np.float32([1, 2]))(x)
        return jax_compat.call_in_remat(eqn, program, [x], policy)[0].sum()

    given = jax.checkpoint_policies.dots_saveable
    (eqn,) = equations_of(Op.REMAT, jax.checkpoint(lax.sin, policy=given))
    assert jax_compat.remat_policy(eqn) is given
    asked = []
    jax.eval_shape(jax.grad(run), np.ones(2, np.float32))
    assert "cos" in asked


def test_varying_axes_are_read_and_set():
    def read(split, whole):
        types = jax.typeof(split), jax.typeof(whole)
        varying = jax_compat.with_varying_axes(types[1], frozenset("x"))
        seen.extend(map(jax_compat.varying_axes, [*types, varying]))

    seen = []
    jax.eval_shape(on_shards(read, (jax.P("x"), jax.P()), None), X, X)
    assert seen == [{"x"}, set(), {"x"}]


def probed(read):
    """Returns an identity function, and a list that gets `read(context)` when it is lowered."""

    def lower(context, operand):
        seen.append(read(context))
        return [operand]

    seen, primitive = [], core.Primitive("probe")
    primitive.def_abstract_eval(lambda operand: operand)
    mlir.register_lowering(primitive, lower)
    return primitive.bind, seen


def test_a_lowering_knows_its_platform_and_whether_it_is_for_export():
    probe, seen = probed(
        lambda context: (
            list(jax_compat.lowering_platforms(context)),
            jax_compat.is_lowering_for_export(context),
        )
    )
    jax.jit(probe).trace(X).lower(lowering_platforms=("cpu",))
    jax.export.export(jax.jit(probe), platforms=["cuda"])(X)
    assert seen == [(["cpu"], False), (["cuda"], True)]


def test_a_signature_shows_memories_donations_and_paths():
    def read(context):
        signature = jax_compat.signature_if_on_host(jax_compat.lowering_module(context))
        # MLIR's objects do not outlive the lowering.
        return signature and (
            [(str(a.type), a.is_on_host, a.donated_to) for a in signature.arguments],
            [(result.is_on_host, "['table']" in result.path) for result in signature.results],
        )

    probe, seen = probed(read)
    device = jax.NamedSharding(meshes.make(1), jax.P())
    host = device.with_memory_kind("pinned_host")
    step = jax.jit(
        lambda table, x: {"other": probe(x), "table": table},
        donate_argnums=0,
        out_shardings={"other": device, "table": host},
    )
    step.lower(jax.ShapeDtypeStruct((3,), jnp.float32, sharding=host), X)
    jax.jit(probe).lower(X)
    arguments = [("tensor<3xf32>", True, 1), ("tensor<2x2xf32>", False, None)]
    assert seen == [(arguments, [(False, False), (True, True)]), None]


def test_only_the_chosen_ffi_calls_are_named():
    def lower(context, operand):
        results = mlir.lower_fun(calls, multiple_results=False)(context, operand)
        jax_compat.name_ffi_calls("ours_", "new_name")
        return results

    def calls(x):
        return jax.ffi.ffi_call("theirs_call", X)(jax.ffi.ffi_call("ours_call", X)(x))

    primitive = core.Primitive("probe")
    primitive.def_abstract_eval(lambda operand: operand)
    mlir.register_lowering(primitive, lower)
    text = jax.jit(primitive.bind).lower(X).as_text("hlo", debug_info=True)
    lines = [line for line in text.splitlines() if "custom_call_target" in line]
    assert ["new_name" in line.partition("=")[0] for line in lines] == [True, False]


@pytest.fixture(scope="module")
def lowered():
    """A program with every opcode that jax_compat knows, and three partial writes of a table."""

    def program(arrays, index):
        table, matrix = arrays["table"], lax.optimization_barrier(arrays["matrix"])
        table = lax.dynamic_update_slice(table, jnp.ones((1, 8)), (index, index))
        table = lax.cond(index > 0, lambda t: t.at[index[None]].add(1.0), lambda t: t, table)
        table = lax.fori_loop(0, index, lambda i, t: t.at[i].set(2.0), table)
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return table, jnp.sin(matrix) + 1, factor, jnp.sort(matrix.ravel())

    shapes = {"table": (100, 8), "matrix": (3, 3)}
    arrays = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(program, donate_argnums=0).lower(arrays, np.int32(0))


@pytest.fixture(scope="module")
def instructions(lowered):
    return jax_compat.hlo_instructions(lowered.compile().as_text())


def test_hlo_arguments_are_found_by_their_path(instructions):
    (table,) = [each for each in instructions if each.is_argument_under("table")]
    assert table.returns_shape((100, 8))
    assert not table.returns_shape((3, 3))
    assert any(table.name in each.operands for each in instructions)
    assert any(each.is_parameter and not each.is_in_entry for each in instructions)


def test_hlo_inside_a_fusion_is_left_out(instructions):
    opcodes = {each.opcode for each in instructions}
    assert "fusion" in opcodes
    assert "sine" not in opcodes


def test_hlo_that_writes_in_place_is_told_from_hlo_that_does_not(instructions):
    writers = [each for each in instructions if each.opcode in ("fusion", "custom-call")]
    of_table = [each for each in writers if each.returns_shape((100, 8))]
    assert len(of_table) == 3
    assert all(each.reuses_buffer for each in of_table)
    (cholesky,) = [each for each in writers if "potrf" in each.custom_call_target]
    assert cholesky.reuses_buffer
    assert not any(each.reuses_buffer for each in writers if each not in [*of_table, cholesky])


def test_xla_still_uses_each_opcode(lowered):
    # The CPU's compiler adds some of them, and takes others out.
    text = lowered.as_text("hlo") + lowered.compile().as_text()
    assert [opcode for opcode in hlo.PASSES_ON if f" {opcode}(" not in text] == []
