"""DenseEmbeddingBag against plain indexing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jtbe
from support.cases import assert_close

SPECS = {"a": jtbe.TableSpec(7, 4), "b": jtbe.TableSpec(7, 4), "unread": jtbe.TableSpec(3, 2)}
FEATURES = {"x": jtbe.FeatureSpec("a", "mean"), "y": "b", "z": jtbe.FeatureSpec("a", None)}
IDS = np.array([[0, 1, 1], [6, -1, 7], [-1, -1, -1]], np.int32)


class Model(nnx.Module):
    def __init__(self, backend):
        options = {"backend": backend, "bounds": "ignore", "rngs": nnx.Rngs(0)}
        self.embed = jtbe.DenseEmbeddingBag(SPECS, FEATURES, **options)
        self.alpha = nnx.Param(jnp.linspace(0.5, 2, 9))

    def loss(self):
        bags = jtbe.Jagged(IDS.ravel(), np.arange(0, 10, 3), self.alpha[...])
        out = self.embed({"x": bags, "z": IDS})
        ids = IDS[:2].ravel()
        y = self.embed(jtbe.Batch(ids, [0, 3, 6, 6], features=["y"], batch_sizes=[[1, 2]]))
        return jnp.sin(out["x"] * y.reshape(3, 4) + out["z"][:, 0]).sum()

    def plain_loss(self):
        real = np.float32((IDS >= 0) & (IDS < 7))[..., None]
        a, b = (self.embed.weights[t][...][IDS] * real for t in "ab")
        x = (a * self.alpha[...].reshape(3, 3, 1)).sum(1) / np.float32([[3], [2], [1]])
        return jnp.sin(x * b.sum(1) + a[:, 0]).sum()


def test_any_optax_optimizer_trains_it(backend):
    @nnx.jit(static_argnums=2)
    def step(model, optimizer, loss):
        optimizer.update(model, nnx.grad(loss)(model))

    models = Model(backend), Model(backend)
    for model, loss in zip(models, (Model.loss, Model.plain_loss), strict=True):
        tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1, eps=0.1, weight_decay=0.1))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(3):
            step(model, optimizer, loss)
    jax.tree.map(assert_close, *map(nnx.state, models))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda m: jax.grad(jax.checkpoint(f))(m),
        lambda f: lambda m: jax.jvp(f, (m,), (jax.tree.map(jnp.ones_like, m),)),
        lambda f: lambda m: jax.vmap(jax.grad(f))(jax.tree.map(lambda x: jnp.stack([x, 2 * x]), m)),
        lambda f: (
            lambda m: jax.grad(lambda m: jax.lax.map(lambda x: x * f(m), jnp.ones(2)).sum())(m)
        ),
    ],
    ids=["remat", "jvp", "ensemble", "scan"],
)
def test_transforms(transform):
    model = Model("auto")
    jax.tree.map(
        assert_close, *(jax.jit(transform(f))(model) for f in (Model.loss, Model.plain_loss))
    )


def test_a_gradient_for_each_example(backend):
    embed = Model(backend).embed
    grads = jax.vmap(jax.grad(lambda m, ids: m({"y": ids})["y"].sum()), (None, 0))(embed, IDS)
    counts = (IDS[:, :, None] == np.arange(7)).sum(axis=1)
    assert_close(grads.weights["b"][...][..., 0], counts)


def test_beside_sparse_tables():
    class Both(nnx.Module):
        def __init__(self):
            self.small = Model("auto")
            self.large = jtbe.EmbeddingBag(SPECS, optimizer=jtbe.optim.sgd(1), rngs=nnx.Rngs(1))

    model = Both()
    _, grads = jtbe.value_and_grad(lambda m: m.small.loss() + m.large({"a": IDS[0]})["a"].sum())(
        model
    )
    jax.tree.map(assert_close, grads["small"], nnx.jit(nnx.grad(Model.plain_loss))(model.small))


def test_it_starts_as_sparse_tables_do():
    sparse = jtbe.EmbeddingBag(SPECS, optimizer=jtbe.optim.sgd(1), rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(Model("auto").embed.weights["b"][...], sparse.tables.weight("b"))


@pytest.mark.parametrize("option", [{"optimizer": jtbe.optim.sgd(1)}, {"dtype": jnp.bfloat16}])
def test_options_that_it_would_ignore_raise(option):
    with pytest.raises(ValueError, match="table 't' of a DenseEmbeddingBag must be float32"):
        jtbe.DenseEmbeddingBag({"t": jtbe.TableSpec(2, 2, **option)}, rngs=nnx.Rngs(0))
