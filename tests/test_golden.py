"""Results recorded from FBGEMM, on every backend."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtbe

PATHS = sorted((pathlib.Path(__file__).parent / "golden").glob("train_*.npz"))


def make_optimizer(meta):
    h = meta["hyper"]
    rates = h["learning_rates"]
    common = {
        "learning_rate": (lambda step: jnp.array(rates)[step]) if rates else h["learning_rate"],
        "max_gradient": h["max_gradient"] if h["gradient_clipping"] else None,
    }
    match meta["optimizer"]:
        case "EXACT_SGD":
            return jtbe.optim.sgd(**common)
        case "EXACT_ADAGRAD":
            return jtbe.optim.adagrad(eps=h["eps"], **common)
        case "EXACT_ROWWISE_ADAGRAD":
            mode = h["weight_decay_mode"]
            return jtbe.optim.rowwise_adagrad(
                eps=h["eps"],
                weight_decay=0 if mode == "NONE" else h["weight_decay"],
                decay_mode="l2" if mode == "L2" else "decoupled",
                **common,
            )
        case "ADAM":
            return jtbe.optim.adam(
                b1=h["beta1"], b2=h["beta2"], eps=h["eps"], weight_decay=h["weight_decay"], **common
            )
    raise AssertionError(meta["optimizer"])


def repaired(meta, ids, offsets):
    """The input after FBGEMM's bounds check, and the feature of each position."""
    offsets = np.maximum.accumulate(np.r_[offsets[:-1], len(ids)].clip(0, len(ids)))
    features = len(meta["feature_table_map"])
    edges = offsets[:: (len(offsets) - 1) // features]
    feature = (np.searchsorted(edges, np.arange(len(ids)), side="right") - 1).clip(0)
    rows = np.array([meta["tables"][t]["rows"] for t in meta["feature_table_map"]])[feature]
    return np.where((ids < -1) | (ids >= rows), 0, ids), offsets, feature


@jax.jit
def step(tables, ids, offsets, weights, trained, cotangent):
    def loss(tables, weights):
        if weights is not None:
            weights = jnp.where(trained, weights, jax.lax.stop_gradient(weights))
        out = jtbe.lookup(tables, jtbe.Batch(ids, offsets, weights))
        return jnp.vdot(out, cotangent), out

    (updated, weight_grads), out = jax.grad(loss, (0, 1), has_aux=True)(tables, weights)
    return jtbe.commit(tables, updated), out, weight_grads


def test_the_vectors_are_there():
    assert len(PATHS) == 17


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_golden(backend, path):
    z = dict(np.load(path))
    meta = json.loads(str(z["meta"]))
    pooling = {"SUM": "sum", "MEAN": "mean", "NONE": None}[meta["pooling"]]
    tables = jtbe.init(
        0,
        {str(t): jtbe.TableSpec(**spec) for t, spec in enumerate(meta["tables"])},
        {
            f"f{f}": jtbe.FeatureSpec(str(t), pooling)
            for f, t in enumerate(meta["feature_table_map"])
        },
        optimizer=make_optimizer(meta),
        backend=backend,
    ).with_step(meta["hyper"]["initial_step"])
    for t in range(len(meta["tables"])):
        tables = tables.with_weight(str(t), z[f"weights_{t}"])

    mine = {}
    for k in range(meta["steps"]):
        ids, offsets, feature = repaired(meta, z[f"step{k}_indices"], z[f"step{k}_offsets"])
        flags = z.get(f"step{k}_feature_requires_grad", np.ones(len(meta["feature_table_map"])))
        weights = z.get(f"step{k}_per_sample_weights")
        tables, mine[f"step{k}_output"], mine[f"step{k}_per_sample_weights_grad"] = step(
            tables, ids, offsets, weights, flags[feature] != 0, z[f"step{k}_cotangent"]
        )
    for t, arrays in tables.state_dict()["tables"].items():
        for name, array in arrays.items():
            mine[f"final_{'weights' if name == 'weight' else name}_{t}"] = array

    for key, (rtol, atol) in meta["expected"].items():
        if not key.endswith("_warnings"):
            np.testing.assert_allclose(mine[key], z[key], rtol=rtol, atol=atol, err_msg=key)
