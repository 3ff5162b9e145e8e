"""Read-only tables and int8 output. test_golden.py holds their bytes against FBGEMM's."""

import re
import uuid

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

import jtbe
from jtbe import Batch, FeatureSpec, Jagged, optim, quant
from jtbe._src.formats import packing
from support import backends, quick, sweeps
from support.cases import Case, assert_close, assert_same_state, constant_tables, step_with
from support.exporting import exported

pytestmark = [pytest.mark.arithmetic, pytest.mark.asan]

BITS = {"int8": 8, "int4": 4, "int2": 2}
FORMATS = ["fp32", "fp16", "fp8", *BITS, "int8_training"]
RNG = np.random.default_rng(0)
jit_lookup = jax.jit(jtbe.lookup)


def unpack(table):
    """An independent reading of the bytes, by id."""
    data, dim = table.data, table.dim
    if table.format in ("fp32", "fp16"):
        size = int(table.format[2:]) // 8
        rows = data[:, : size * dim].copy().view(f"f{size}")
    elif table.format == "fp8":
        e, f = divmod(data[:, :dim].astype(int) % 128, unit := 2 ** (7 - table.exponent_bits))
        rows = np.where(e, (1 + f / unit) * 2.0**e, 2 * f / unit) / 2.0**table.exponent_bias
        rows *= np.where(data[:, :dim] < 128, 1, -1)
    elif table.format == "int8_training":
        scale, bias = np.hsplit(data[:, dim : dim + 8].copy().view("f4"), 2)
        rows = data[:, :dim] * scale + bias
    else:
        scale, bias = np.hsplit(data[:, :4].copy().view("f2").astype(float), 2)
        bits = np.unpackbits(data[:, 4:], axis=1, bitorder="little")[:, : dim * BITS[table.format]]
        powers = 2 ** np.arange(BITS[table.format])
        rows = bits.reshape(len(data), dim, -1) @ powers * scale + bias
    return rows if table.remap is None else np.vstack([rows, np.zeros(dim)])[table.remap]


def check_lookups(packed, backend):
    """Pooled, with weights and their gradient, then unpooled, against the reference."""
    shapes = {name: (*unpack(table).shape, "frozen") for name, table in packed.items()}
    poolings = ["mean", "sum", "sqrtn"] * len(packed)
    features = {name: (name, pooling) for name, pooling in zip(packed, poolings, strict=False)}
    case = Case(0, shapes, features | {"rows": (next(iter(packed)), None)}, "cpu")
    for name, table in packed.items():
        case.models[name].weight = unpack(table)
    specs = {name: FeatureSpec(*spec) for name, spec in case.features.items()}
    tables = quant.from_packed(packed, specs, backend=backend, bounds="ignore")

    @jax.jit
    def run(tables, batch, cotangent):
        def read(weights):
            return jtbe.lookup(tables, Batch(batch.values, batch.offsets, weights, None, names))

        out, pullback = jax.vjp(read, batch.weights)
        return out, *pullback(cotangent)

    for names in (list(packed), ["rows"]):
        arrays, items, shape = case.ragged(names, 4, 11, weighted=True)
        cotangent, *expected = case.expect(items, shape, arrays[2])
        jax.tree.map(assert_close, list(run(tables, Batch(*arrays), cotangent)), expected)
    for name in list(packed)[-2:]:
        assert_close(tables.weight(name), unpack(packed[name]))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow
@sweeps.sample(0, on=["xla"])
def test_any_dim_and_alignment(backend, name):
    unit = 8 // BITS.get(name, 8)
    dims = sorted({-(-dim // unit) * unit for dim in (1, 3, 6, 12, 17, 32, 60, 128, 132, 1280)})
    packed = {
        f"t{dim}": quant.pack(RNG.normal(size=(7, dim)), name, [1, 7, 16][i % 3])
        for i, dim in enumerate(dims)
    }
    check_lookups(packed, backend)


def test_pruned_tables_of_every_format(backend):
    remap = [2, -1, 0, 0, -1, 4, 1]
    packed = {}
    for name in FORMATS:
        packed[name] = quant.PackedTable(
            quant.pack(RNG.normal(size=(5, 8)), name).data, name, 8, remap
        )
    packed["whole"] = quant.pack(RNG.normal(size=(5, 8)), "int4")
    packed["gone"] = quant.PackedTable(np.zeros((0, 32), np.uint8), "fp32", 8, [-1, -1])
    check_lookups(packed, backend)


@pytest.mark.parametrize(("bits", "bias"), [(1, 0), (2, 1), (4, 15), (5, 15), (5, 31), (7, 63)])
@sweeps.sample(3, on=["xla"])
def test_fp8_of_any_exponent(backend, bits, bias):
    options = {"exponent_bits": bits, "exponent_bias": bias}
    table = quant.PackedTable(np.arange(256, dtype=np.uint8).reshape(8, 32), "fp8", 32, **options)
    tables = quant.from_packed({"t": table}, backend=backend)
    assert_array_equal(jtbe.lookup(tables, {"t": np.arange(8)})["t"], unpack(table))
    below_top = table.data % 128 < 128 - 2 ** (7 - bits)
    assert_array_equal(
        quant.pack(unpack(table), "fp8", **options).data[below_top], table.data[below_top]
    )


@pytest.mark.parametrize(
    ("dtype", "bits", "bias"), [(ml_dtypes.float8_e4m3, 4, 7), (ml_dtypes.float8_e5m2, 5, 15)]
)
def test_the_fp8_encoder_agrees_with_ml_dtypes(dtype, bits, bias):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = values[np.isfinite(values)]
    values = np.stack([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    mine = quant.pack(values, "fp8", exponent_bits=bits, exponent_bias=bias).data
    assert_array_equal(mine, values.clip(-largest, largest).astype(dtype).view(np.uint8))


@quick.parametrize("dtype", ["float32", "float8_e4m3fn", "int8"])
def test_quantize_is_pack_in_blocks(dtype):
    specs = {name: jtbe.TableSpec(300 + i, 1024, dtype=dtype) for i, name in enumerate(FORMATS)}
    specs["more"] = jtbe.TableSpec(3, 1024)
    formats = {name: name for name in FORMATS} | {"more": "int4"}
    features = {"z": FeatureSpec("int4", "mean"), "a": "fp8"}
    options = {"output_dtype": jnp.float16, "bounds": "ignore"}
    tables = jtbe.init(0, specs, features, optimizer=optim.adam(1), **options)
    served = quant.quantize(tables, formats)
    packed = {name: quant.pack(tables.weight(name), formats[name]) for name in specs}
    assert served.layout == quant.from_packed(packed, features, **options).layout
    for name, table in packed.items():
        assert_close(served.weight(name), unpack(table))
    assert_array_equal(served.state_dict()["tables"]["int4"]["weight"], packed["int4"].data)
    assert jtbe.summary(served)["int2"]["weight_bytes"] == 305 * (4 + 256)


def test_quantize_applies_the_decay_that_rows_owe():
    optimizer = optim.rowwise_adagrad(0.5, weight_decay=0.4, decay_mode="global")
    tables = constant_tables([1, 1, 1], optimizer, "auto")
    for ids in ([0, 1], [0], [0]):
        tables = step_with(tables, {"t": np.array(ids)}, 0)
    assert_close(quant.quantize(tables, "fp32").weight("t")[:, 0], [0.8**3, 0.8**3, 1])


def test_a_state_dict_restores_them():
    def make(seed):
        weight, remap = np.random.default_rng(seed).normal(size=(3, 6)), [seed, -1, 2, 0]
        packed = {name: quant.pack(weight, name) for name in ("int4", "int8_training", "fp16")}
        packed["pruned"] = quant.PackedTable(packed["int4"].data, "int4", 6, remap)
        return quant.from_packed(packed)

    assert_same_state(make(0).with_state_dict(make(1).state_dict()), make(1))


@pytest.mark.parametrize("other", [("fp8", 14), ("int4", 7)])
def test_bytes_of_another_format_are_refused(other):
    saved = quant.quantize(trained(np.ones((2, 8))), "fp8").state_dict()
    tables = quant.quantize(trained(np.ones((2, 8))), other[0], exponent_bias=other[1])
    with pytest.raises(ValueError, match=r"table 't' .* quantized the same way"):
        tables.with_state_dict(saved)


@pytest.mark.parametrize("shape", ["b", "b, 3"])
@pytest.mark.parametrize("output_dtype", ["float32", "uint8"])
@sweeps.each_value()
def test_an_export_takes_any_batch_size(shape, output_dtype):
    packed = {name: quant.pack(RNG.normal(size=(4, 8)), name) for name in FORMATS}
    tables = quant.from_packed(packed, output_dtype=output_dtype, bounds="ignore", backend="xla")

    def serve(ids):
        out = jtbe.lookup(tables, dict.fromkeys(packed, ids))
        return [quant.decode(x, 8) if x.dtype == np.uint8 else x for x in out.values()]

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.int32)
    ids = RNG.integers(0, 4, (5, *symbolic.shape[1:]), np.int32)
    jax.tree.map(assert_close, list(exported(serve, symbolic).call(ids)), jax.jit(serve)(ids))


def test_modules_serve_them():
    specs, ids = {"t": jtbe.TableSpec(9, 8)}, {"t": np.array([1])}
    embed = jtbe.EmbeddingBag(specs, optimizer=optim.sgd(1), rngs=nnx.Rngs(0))
    expected, embed.tables = embed(ids)["t"], quant.quantize(embed.tables, "int8")
    linen = jtbe.linen.EmbeddingBag(specs, optimizer=optim.sgd(1))
    variables = {**linen.init(jax.random.key(0), ids), "tables": {"state": embed.tables}}
    for out in (jax.jit(lambda m: m(ids))(embed), linen.apply(variables, ids)):
        np.testing.assert_allclose(out["t"], expected, atol=0.002)


@pytest.mark.parametrize("name", ["fp32", "int4", "int8_training"])
def test_updating_them_raises(name):
    tables, ids = quant.from_packed({"t": quant.pack(np.ones((2, 2)), name)}), {"t": np.array([1])}

    def loss(tables):
        return jtbe.lookup(tables, ids)["t"].sum()

    for update in (
        lambda: step_with(tables, ids),
        lambda: jtbe.value_and_grad(loss)(tables),
        lambda: jax.grad(loss, allow_int=True)(tables),
        lambda: tables.with_weight("t", np.ones((2, 2))),
        lambda: tables.reset_rows("t", [0]),
    ):
        with pytest.raises(TypeError, match="table 't' is quantized for serving"):
            update()
    around = jtbe.value_and_grad(lambda p: p["w"] * jax.lax.stop_gradient(loss(p["tables"])))
    assert around({"tables": tables, "w": 1.0})[1]["w"] == 2


@pytest.mark.parametrize("count", [1, 7])
@sweeps.sample(1, on=sweeps.CPU_BUILDS)
def test_unpooled_int8_output_is_the_stored_rows(backend, count):
    packed = {f"t{i}": quant.pack(RNG.normal(size=(4, 6)), "int8", 16) for i in range(count)}
    packed["t0"] = quant.PackedTable(packed["t0"].data, "int8", 6, [3, 1, -1, 0])
    features = {name: FeatureSpec(name, None) for name in packed}
    options = {"output_dtype": jnp.uint8, "backend": backend, "bounds": "ignore"}
    tables = quant.from_packed(packed, features, **options)
    batch = Batch.from_lists({name: [[0, 2], [-1, 4]] for name in packed}, 4 * count + 1)
    expected = np.zeros((4 * count + 1, 10), np.uint8)
    for i, table in enumerate(packed.values()):
        expected[4 * i : 4 * i + 2] = (
            table.data[[0, 2], :10] if i else [table.data[3, :10], [0] * 10]
        )
    out = jtbe.lookup(tables, batch)
    assert_array_equal(out, expected, strict=True)
    assert jax.eval_shape(jtbe.lookup, tables, batch).shape == out.shape
    assert_close(quant.decode(out, 6), unpack(quant.PackedTable(expected, "int8", 6)))


@pytest.mark.parametrize("weighted", [False, True])
@sweeps.sample(1, on=sweeps.SECONDARY)
def test_other_unpooled_rows_are_encoded_as_int8_rows(backend, weighted):
    packed = {name: quant.pack(RNG.normal(size=(40, 12)), name) for name in FORMATS}
    features = {name: FeatureSpec(name, None) for name in packed}
    floats = quant.from_packed(packed, features, backend="xla", bounds="ignore")
    tables = quant.from_packed(packed, features, output_dtype=jnp.uint8, backend=backend)
    weights = RNG.normal(size=280) if weighted else None
    batch = Batch(np.arange(280) % 40, np.arange(8) * 40, weights)
    values = np.asarray(jit_lookup(floats, batch))
    expected = quant.pack(values, "int8").data
    if not weighted:
        expected[120:160] = packed["int8"].data
    assert_array_equal(jit_lookup(tables, batch), expected)


def test_int8_output_does_not_depend_on_how_xla_divides(monkeypatch):
    """On a GPU its quotients can be two units off. Here all of them are."""
    rng = np.random.default_rng(0)
    sizes = np.exp2(rng.uniform(-100, 100, (50_000, 1)))
    rows = (rng.normal(size=(len(sizes), 3)) * sizes).astype(np.float32)
    rows[:4] = [[0, 0, 0], [7, 7, 7], [0, 255, 1], [0, 1, 255 / 256]]
    real = type(jnp.ones(1)).__truediv__
    monkeypatch.setattr(type(jnp.ones(1)), "__truediv__", lambda a, b: real(a, b) * (1 + 2**-22))
    assert (jnp.ones(1) / 1 > 1).all()
    expected = packing.int8_rows(rows, pooled=True)
    assert_array_equal(packing.int8_rows(jnp.asarray(rows), pooled=True), expected)


@sweeps.sample(0, on=sweeps.CPU_BUILDS)
def test_pooled_int8_output_with_mixed_dims(backend):
    dims = {"c": 8, "a": 8, "d": 3, "b": 20}
    packed = {name: quant.pack(RNG.normal(size=(9, dim)), "int8") for name, dim in dims.items()}
    floats = quant.from_packed(packed, backend=backend)
    tables = quant.from_packed(packed, output_dtype=jnp.uint8, backend=backend)
    lists = {name: [[1, 2], [], [3], [8, 8, 0]] for name in dims}

    def encoded(rows):
        return quant.pack(rows, "int8_training").data

    for options in ({}, {"shards": 2}, {"batch_sizes": [[4, 0], [1, 3], [2, 2], [0, 4]]}):
        batch = Batch.from_lists(lists, **options)
        out, exact = jit_lookup(tables, batch), jit_lookup(floats, batch)
        assert jax.eval_shape(jtbe.lookup, tables, batch).shape == out.shape
        expected = jax.tree.map(encoded, jtbe.split_batch(floats, batch, exact))
        jax.tree.map(assert_array_equal, jtbe.split_batch(tables, batch, out), expected)
        if "batch_sizes" not in options:
            assert (out.shape, out.dtype) == ((4, 39 + 8 * 4), np.uint8)
            np.testing.assert_allclose(quant.decode(out, list(dims.values())), exact, atol=0.03)
    inputs = {"a": np.ones((2, 5, 3), int), "b": np.ones(2, int), "d": Jagged([], [0])}
    shapes = jax.tree.map(np.shape, jtbe.lookup(tables, inputs))
    assert shapes == {"a": (2, 5, 16), "b": (2, 24), "d": (0, 11)}


def test_int8_output_reports_bad_ids(backend, caplog):
    name = uuid.uuid4().hex
    packed = {name: quant.pack(np.ones((2, 4)), "int8")}

    def read(bounds):
        tables = quant.from_packed(packed, output_dtype="uint8", backend=backend, bounds=bounds)
        return jax.block_until_ready(jax.jit(jtbe.lookup)(tables, {name: np.array([2])}))

    assert not read("warn")[name].any()
    backends.flush_warnings()
    assert f"id 2 is outside table '{name}'" in caplog.text
    with pytest.raises(Exception, match="id 2 is outside"):
        read("error")


def test_int8_output_under_vmap_and_export():
    table = quant.pack(RNG.normal(size=(4, 6)), "int8")
    tables = quant.from_packed({"t": table}, output_dtype="uint8", bounds="ignore")
    ids = np.int32([[3, 1], [0, 2]])
    assert_array_equal(jax.vmap(lambda x: jtbe.lookup(tables, {"t": x})["t"])(ids), table.data[ids])
    program = exported(lambda x: jtbe.lookup(tables.with_backend("xla"), {"t": x}), ids[0])
    assert_array_equal(program.call(ids[0])[0], table.data[ids[0]])


ONES, BYTES = np.ones((2, 6)), np.zeros((2, 10), np.uint8)


def trained(rows=ONES):
    return constant_tables(rows, optim.sgd(1), "auto")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: quant.pack(ONES, "int3"), ValueError, "unknown format 'int3'"),
        (lambda: quant.pack(ONES, "int2"), ValueError, "a multiple of 4, not 6"),
        (lambda: quant.pack(ONES[0], "int8"), ValueError, "shape [rows, dim]"),
        (lambda: quant.pack(ONES, "int8", 0), ValueError, "row_alignment must be from 1"),
        (lambda: quant.pack(ONES, "int8", exponent_bits=5), ValueError, "does nothing"),
        (lambda: quant.pack(ONES, "fp8", exponent_bits=8), ValueError, "at most 7"),
        (lambda: quant.pack([[1], [np.nan]], "fp8"), ValueError, "row 1 of the weight holds nan"),
        (lambda: quant.pack([[-7e4, 0]], "int4"), ValueError, "which format 'int4' cannot"),
        (lambda: quant.PackedTable(ONES, "int8", 6), TypeError, "use quant.pack"),
        (lambda: quant.PackedTable(BYTES, "int8", 7), ValueError, "[rows, 11 or more]"),
        (lambda: quant.PackedTable(BYTES, "int8", 6, [0, 2]), ValueError, "remap[1] is 2"),
        (lambda: quant.PackedTable(BYTES, "int8", 6, [2**32]), ValueError, "does not fit"),
        (lambda: quant.from_packed({"t": BYTES}), TypeError, "table 't' must be a PackedTable"),
        (lambda: quant.quantize(trained(), "int2"), ValueError, "table 't': format 'int2' needs"),
        (lambda: quant.quantize(trained(), {}), ValueError, "table 't' has no format"),
        (lambda: quant.quantize(trained(), {"u": "fp8"}), ValueError, "unknown table 'u'"),
        (lambda: quant.quantize(trained([0, np.inf]), "int8"), ValueError, "row 1 of table 't'"),
        (lambda: jax.jit(lambda t: quant.quantize(t, "fp8"))(trained()), TypeError, "outside jax"),
        (lambda: quant.decode(BYTES, 5), ValueError, "13 bytes wide if pooled and 9 if not"),
        (lambda: quant.decode(ONES, 2), TypeError, "uint8"),
        (
            lambda: constant_tables(ONES, optim.sgd(1), "auto", output_dtype="uint8"),
            ValueError,
            "table 't' would never train",
        ),
    ],
)
def test_mistakes_are_explained(make, error, message):
    with pytest.raises(error, match=re.escape(message)):
        make()
