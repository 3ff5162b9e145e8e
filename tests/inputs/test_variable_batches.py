"""Variable batch sizes. test_optimizers.py runs them with every optimizer."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jtbe
from jtbe import Batch
from support import sweeps
from support.cases import Case, assert_same_state, step_with

SIZES = [[1, 2, 8, 3], [6, 10, 3, 5]]


def numbered(backend="auto"):
    """Tables whose rows hold their own ids."""
    specs = {"a": jtbe.TableSpec(50, 4), "b": jtbe.TableSpec(50, 8)}
    tables = jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1), backend=backend)
    for name, spec in specs.items():
        tables = tables.with_weight(name, np.arange(50)[:, None] * np.ones(spec.dim))
    return tables


def test_the_layout_is_fbgemms(backend):
    tables, batch = numbered(backend), Batch(np.arange(38), np.arange(39), batch_sizes=SIZES)
    out = np.asarray(jax.jit(jtbe.lookup)(tables, batch))
    assert out.shape == (248,)
    assert out[67:77].tolist() == [20, *[21] * 8, 22]
    assert out[[0, 4, 52, 60, 140, 172, 196, 208]].tolist() == [0, 14, 1, 20, 3, 30, 11, 33]
    ranks = jtbe.split_batch(tables, batch, out)
    assert [[len(rank[name]) for rank in ranks] for name in "ab"] == SIZES
    assert_array_equal(ranks[2]["b"], tables.weight("b", np.arange(30, 33)))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize(
    "sizes", [[[2], [0], [3]], [[0, 0]] * 3, [[0, 0], [0, 0], [0, 1]], [[300, 1], [1, 0], [2, 40]]]
)
@sweeps.each_value(on=sweeps.SECONDARY)
@sweeps.pairwise()
def test_zeros_and_shards(backend, sizes, shards, weighted):
    tables = {"a": (23, 8, "rowwise"), "b": (9, 5, "adam")}
    features = {"z": ("a", "mean"), "x": ("b", "sum"), "y": ("a", "sqrtn")}
    case = Case(0, tables, features, backend)
    for _ in range(2):
        case.check_batch(list(features), sizes, 3, weighted, shards)


def test_unpooled_features(backend):
    case = Case(0, {"a": (23, 8, "adagrad")}, {"x": ("a", None), "y": ("a", None)}, backend)
    case.check_batch(["x", "y"], [[1, 0], [2, 3]], 3, weighted=True)
    batch = Batch.from_lists({"x": [[1, 2]], "y": [[3], []]}, batch_sizes="auto")
    padded = batch.to_padded(jtbe.lookup(case.tables, batch), 2)
    assert [mask.tolist() for _, mask in padded.values()] == [[[1, 1]], [[1, 0], [0, 0]]]
    assert_array_equal(padded["y"][0][0, 0], case.tables.weight("a", 3))


def test_features_and_bags_need_not_share_32_bits(backend):
    """FBGEMM would need 13 bits for the features and 20 for the largest batch."""
    features = {f"f{i}": "t" for i in range(2**12 + 1)}
    sizes = [[0]] * (2**12 - 1) + [[2**19 + 1], [1]]
    specs = {"t": jtbe.TableSpec(2, 1)}
    tables = jtbe.init(0, specs, features, optimizer=jtbe.optim.sgd(1), backend=backend)
    tables = tables.with_weight("t", [[3], [5]])
    batch = Batch([0, 1], np.r_[np.zeros(2**19 + 1, int), 1, 2], batch_sizes=sizes)
    out = jtbe.lookup(tables, batch)
    assert (out.shape, out[-3:].tolist(), out.sum()) == ((2**19 + 2,), [0, 3, 5], 8)
    assert step_with(tables, batch).weight("t").tolist() == [[2], [4]]


@sweeps.sample(0, on=sweeps.SECONDARY)
def test_a_user_looked_up_once_trains_as_if_repeated(backend):
    counts, users, items = np.array([3, 1, 2]), [[1, 2], [3], [2]], [[i] for i in range(6)]

    def once(tables):
        batch = Batch.from_lists({"a": users, "b": items}, batch_sizes="auto")
        (out,) = jtbe.split_batch(tables, batch, jtbe.lookup(tables, batch))
        return (jnp.repeat(out["a"], counts, axis=0) * out["b"][:, :4]).sum()

    def repeated(tables):
        lists = {"a": [users[u] for u in np.repeat(range(3), counts)], "b": items}
        out = jtbe.lookup(tables, Batch.from_lists(lists))
        return (out[:, :4] * out[:, 4:8]).sum()

    tables = numbered(backend)
    grads = [jax.jit(jtbe.sparse_value_and_grad(loss))(tables)[1][1] for loss in (once, repeated)]
    assert_same_state(*(jtbe.update(tables, grad) for grad in grads))


def test_the_builders_agree():
    lists = {"a": [[1], [2, 3], []], "b": [[4]]}
    sizes = [[1, 2], [0, 1]]
    for batch in (
        Batch.from_lists(lists, batch_sizes=sizes),
        Batch.from_padded({"a": [[1, -1], [2, 3], [-1, -1]], "b": [4]}, batch_sizes=sizes),
        Batch.from_lengths([1, 2, 3, 4], [1, 2, 0, 1], batch_sizes=np.array(sizes)),
    ):
        assert (batch.values.tolist(), batch.offsets.tolist()) == ([1, 2, 3, 4], [0, 1, 3, 3, 4])
        assert batch.batch_sizes == ((1, 2), (0, 1))


def test_rounding_up_adds_empty_bags_and_saves_compilations():
    tables, traces = numbered(), []

    @jax.jit
    def read(tables, batch):
        traces.append(batch.batch_sizes)
        return jtbe.split_batch(tables, batch, jtbe.lookup(tables, batch))

    for n in (3, 4):
        lists = {"a": [[i + 1] for i in range(n + 1)], "b": [[9], [8]]}
        batch = Batch.from_lists(lists, 8, batch_sizes=[[n, 1], [0, 2]], batch_capacity=[1, 4])
        first, second = read(tables, batch)
        assert first["a"][:, 0].tolist() == [1, 2, 3, 4 * (n == 4)]
        assert second["a"][:, 0].tolist() == [n + 1]
        assert (first["b"].any(), second["b"][:, 0].tolist()) == (False, [9, 8, 0, 0])
    assert traces == [((4, 1), (1, 4))]


@pytest.mark.parametrize("batch_sizes", [None, "auto"])
def test_splitting_shards(batch_sizes):
    tables = numbered()
    lists = {"b": [[1], [2], [3], [4]], "a": [[5], [6], [7], [8]]}
    batch = Batch.from_lists(lists, shards=2, batch_sizes=batch_sizes)
    ranks = jtbe.split_batch(tables, batch, jtbe.lookup(tables, batch))
    actual = [{name: rows[:, -1].tolist() for name, rows in rank.items()} for rank in ranks]
    assert actual == [{"a": [5, 6], "b": [1, 2]}, {"a": [7, 8], "b": [3, 4]}]
    with pytest.raises(ValueError, match="this Batch's output has shape"):
        jtbe.split_batch(tables, batch, np.zeros(7))


def many_pieces(variable):
    """Returns `split_batch` for a batch of 9 features and 12 ranks, an output and its pieces."""
    dims = [2, 3, 2] * 3
    specs = {f"f{i}": jtbe.TableSpec(1, dim) for i, dim in enumerate(dims)}
    tables = jax.eval_shape(lambda: jtbe.init(0, specs, optimizer=jtbe.optim.sgd(1)))
    if variable:
        sizes = np.arange(9 * 12).reshape(9, 12) % 5 % 3
        batch = Batch.from_lengths([], np.zeros(sizes.sum(), int), batch_sizes=sizes)
        output = np.arange(sizes.sum(axis=1) @ dims, dtype=np.float32)
        flat = np.split(output, np.cumsum(sizes.T * dims)[:-1])
        pieces = [piece.reshape(-1, dim) for piece, dim in zip(flat, dims * 12, strict=True)]
    else:
        batch = Batch.from_lengths([], np.zeros((9, 24), int), shards=12)
        output = np.arange(24 * sum(dims), dtype=np.float32).reshape(24, -1)
        pieces = [x for rows in np.split(output, 12) for x in np.hsplit(rows, np.cumsum(dims)[:-1])]
    return functools.partial(jtbe.split_batch, tables, batch), output, pieces


@pytest.mark.parametrize("variable", [True, False])
def test_pieces_of_one_shape_share_a_kernel(variable):
    split, output, expected = many_pieces(variable)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(split).lower(output).compile()
        for actual, piece in zip(jax.tree.leaves(compiled(output)), expected, strict=True):
            assert_array_equal(actual, piece, strict=True)
    # XLA compiles each distinct fusion once, whatever its instructions are called.
    fusions = re.findall(r"^%\S+ \(.*?\n}", compiled.as_text(), re.DOTALL | re.MULTILINE)
    kernels = {re.sub(r"[%\w.-]+(?=:)|%[\w.-]+|, metadata={.*}", "", text) for text in fusions}
    assert 0 < len(kernels) <= len({piece.shape for piece in expected}) + 2


@pytest.mark.parametrize("variable", [True, False])
def test_many_pieces_under_vmap_and_grad(variable):
    split, output, expected = many_pieces(variable)

    def loss(output):
        return jnp.square(split(output)[10]["f1"]).sum() / 2

    gradient = jax.jit(jax.vmap(jax.grad(loss)))(np.stack([output, -output]))
    assert expected[10 * 9 + 1].size
    wanted = np.where(np.isin(output, expected[10 * 9 + 1]), output, 0)
    assert_array_equal(gradient, [wanted, -wanted])
    # No piece's gradient is padded to the size of the output.
    assert "dynamic_update_slice" not in str(jax.make_jaxpr(jax.grad(loss))(output))


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ([[1, 1], [2]], ValueError, "batch_sizes[1] has 1 rank(s) but batch_sizes[0] has 2"),
        ([[1, 1], [3, -1]], ValueError, "batch_sizes[1][1] must be from 0"),
        ([[1, 1.5], [1, 1]], TypeError, "batch_sizes[0][1] must be an int"),
        ([2, 2], TypeError, "batch_sizes[0] must be a list"),
        ([[2], []], ValueError, "batch_sizes[1] is empty"),
        ([[4]], ValueError, "1 row(s) but the Batch has 2 feature(s)"),
        ([[2], [3]], ValueError, "there must be 6 offsets, not 5"),
    ],
)
def test_a_malformed_matrix_is_named(sizes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jtbe.lookup(numbered(), Batch(np.arange(4), np.arange(5), batch_sizes=sizes))


def test_a_traced_matrix_is_refused():
    with pytest.raises(TypeError, match="batch_sizes"):
        jax.jit(lambda n: Batch(np.arange(4), np.arange(5), batch_sizes=n))(jnp.array([[2], [2]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "If that is meant, pass batch_sizes='auto'"),
        ({"batch_sizes": [[2], [2]]}, "batch_sizes[1] adds up to 2, but feature 'b' has 1"),
        ({"batch_sizes": "auto", "batch_capacity": 1}, "feature 'a' has 2 examples in rank 0"),
        ({"batch_capacity": 4}, "does nothing without batch_sizes"),
    ],
)
def test_the_builders_refuse_sizes_that_do_not_fit(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Batch.from_lists({"a": [[1], [2]], "b": [[3]]}, **options)
