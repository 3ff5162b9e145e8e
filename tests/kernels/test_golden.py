"""Results recorded from FBGEMM, on every backend."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtbe
from jtbe import quant
from support import sweeps
from support.paths import GOLDEN

pytestmark = pytest.mark.arithmetic

DTYPES = {"FP32": jnp.float32, "FP16": jnp.float16, "BF16": jnp.bfloat16, "INT8": jnp.uint8}
PATHS, INFERENCE = (sorted(GOLDEN.glob(f"{kind}_*.npz")) for kind in ("train", "infer"))


def make_optimizer(meta):
    h = meta["hyper"]
    rates = h["learning_rates"]
    common = {
        "learning_rate": (lambda step: jnp.array(rates)[step]) if rates else h["learning_rate"],
        "max_gradient": h["max_gradient"] if h["gradient_clipping"] else None,
    }

    def decay(mode):
        strength = 0 if mode == "NONE" else h["weight_decay"]
        mode = "l2" if mode == "L2" else "decoupled"
        return {"eps": h["eps"], "weight_decay": strength, "decay_mode": mode, **common}

    counted = {"halflife": h["counter_halflife"], **decay(h["counter_weight_decay_mode"])}
    match meta["optimizer"], h["weight_decay_mode"]:
        case "NONE", _:
            return jtbe.optim.frozen()
        case "EXACT_SGD", _:
            return jtbe.optim.sgd(**common)
        case "EXACT_ADAGRAD", _:
            return jtbe.optim.adagrad(eps=h["eps"], **common)
        case "EXACT_ROWWISE_ADAGRAD", "COUNTER":
            return jtbe.optim.counter_adagrad(
                adjustment_iter=h["adjustment_iter"],
                adjustment_ub=h["adjustment_ub"],
                lr_mode=h["learning_rate_mode"].lower().replace("_id_lr", ""),
                tail_threshold=h["tail_id_threshold"],
                tail_is_ratio=h["tail_id_is_ratio"],
                max_counter_update_freq=h["max_counter_update_freq"],
                **counted,
            )
        case "EXACT_ROWWISE_ADAGRAD", "COWCLIP":
            return jtbe.optim.cowclip(
                weight_norm_coefficient=h["weight_norm_coefficient"],
                lower_bound=h["cowclip_lower_bound"],
                **counted,
            )
        case "EXACT_ROWWISE_ADAGRAD", mode:
            return jtbe.optim.rowwise_adagrad(**decay(mode))
        case "ADAM" | "PARTIAL_ROWWISE_ADAM" as name, _:
            return getattr(jtbe.optim, name.lower())(
                b1=h["beta1"], b2=h["beta2"], eps=h["eps"], weight_decay=h["weight_decay"], **common
            )
    raise AssertionError(meta["optimizer"])


def make_features(meta):
    pooling = {"SUM": "sum", "MEAN": "mean", "NONE": None}[meta["pooling"]]
    tables = enumerate(meta["feature_table_map"])
    return {f"f{f}": jtbe.FeatureSpec(str(t), pooling) for f, t in tables}


def repaired(meta, ids, offsets, sizes):
    """The input after FBGEMM's bounds check, and the feature of each position."""
    offsets = np.maximum.accumulate(np.r_[offsets[:-1], len(ids)].clip(0, len(ids)))
    features = len(meta["feature_table_map"])
    bags = [(len(offsets) - 1) // features] * features if sizes is None else sizes.sum(axis=1)
    edges = offsets[np.cumsum([0, *bags])]
    feature = (np.searchsorted(edges, np.arange(len(ids)), side="right") - 1).clip(0)
    rows = np.array([meta["tables"][t]["rows"] for t in meta["feature_table_map"]])[feature]
    return np.where((ids < -1) | (ids >= rows), 0, ids), offsets, feature


@jax.jit
def step(tables, batch, trained, cotangent):
    def loss(tables, weights):
        if weights is not None:
            weights = jnp.where(trained, weights, jax.lax.stop_gradient(weights))
        out = jtbe.lookup(tables, dataclasses.replace(batch, weights=weights))
        return jnp.vdot(out, cotangent), out

    grad = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)
    (updated, weight_grads), out = grad(tables, batch.weights)
    return jtbe.commit(tables, updated), out, weight_grads


def padded(array, length, value=0):
    """Returns the array, lengthened along its first axis."""
    widths = [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, widths, constant_values=value)


def padded_step(tables, batch, trained, cotangent, capacity, bags):
    """Takes `step` with inert ids and empty bags added, so that a file's steps share a program.

    Args:
      tables: the tables before the step.
      batch: the recorded input.
      trained: for each id, whether its weight has a gradient.
      cotangent: the recorded one.
      capacity: the number of ids after padding.
      bags: the number of bags of all features after padding. Variable batch sizes stay as they are.
    """
    count, outputs, offsets = len(batch.values), len(cotangent), batch.offsets
    features = tables.layout.features
    is_pooled = all(feature.pooling is not None for feature in features.values())
    if batch.batch_sizes is None:
        lengths = np.diff(offsets).reshape(len(features), -1)
        lengths = padded(lengths.T, bags // len(features)).T
        offsets = np.cumsum([offsets[0], *lengths.ravel()])
        cotangent = padded(cotangent, lengths.shape[1] if is_pooled else capacity)
    weights = None if batch.weights is None else padded(batch.weights, capacity)
    batch = jtbe.Batch(padded(batch.values, capacity, -1), offsets, weights, batch.batch_sizes)
    tables, out, weight_grads = step(tables, batch, padded(trained, capacity), cotangent)
    if weights is not None:
        weight_grads = np.asarray(weight_grads)[:count]
    return tables, np.asarray(out)[:outputs], weight_grads


def dense_gradient(tables, batch, cotangent, name):
    merge = jax.jit(lambda tables: jtbe.vjp(tables, batch)[1](cotangent).merged(name))
    ids, values = map(np.asarray, merge(tables))
    result = np.zeros(tables.weight(name).shape)
    result[ids[ids >= 0]] = values[ids >= 0]
    return result


def test_the_vectors_are_there():
    assert (len(PATHS), len(INFERENCE)) == (31, 11)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
@sweeps.sample(8, on=["xla", *sweeps.CPU_BUILDS])
def test_golden(backend, path):
    z = dict(np.load(path))
    meta = json.loads(str(z["meta"]))
    tables = jtbe.init(
        0,
        {
            str(t): jtbe.TableSpec(
                **spec, dtype=DTYPES[meta["weights_dtype"]], stochastic_rounding=False
            )
            for t, spec in enumerate(meta["tables"])
        },
        make_features(meta),
        optimizer=make_optimizer(meta),
        output_dtype=DTYPES[meta["output_dtype"]],
        backend=backend,
    ).with_step(meta["hyper"]["initial_step"])
    for t in range(len(meta["tables"])):
        tables = tables.with_weight(str(t), z[f"weights_{t}"])
    if meta["hyper"]["weight_decay_mode"] == "COUNTER":
        largest = meta["hyper"]["initial_max_counter"]
        tables = tables.with_state_dict(tables.state_dict() | {"max_counter": largest})

    capacity = max(len(z[f"step{k}_indices"]) for k in range(meta["steps"]))
    bags = max(len(z[f"step{k}_offsets"]) - 1 for k in range(meta["steps"]))
    mine = {}
    for k in range(meta["steps"]):
        sizes = z.get(f"step{k}_batch_size_per_feature_per_rank")
        ids, offsets, feature = repaired(meta, z[f"step{k}_indices"], z[f"step{k}_offsets"], sizes)
        flags = z.get(f"step{k}_feature_requires_grad", np.ones(len(meta["feature_table_map"])))
        batch = jtbe.Batch(ids, offsets, z.get(f"step{k}_per_sample_weights"), sizes)
        cotangent = z[f"step{k}_cotangent"]
        if meta["optimizer"] == "NONE":
            for t in range(len(meta["tables"])):
                mine[f"step{k}_weights_grad_{t}"] = dense_gradient(tables, batch, cotangent, str(t))
        tables, mine[f"step{k}_output"], mine[f"step{k}_per_sample_weights_grad"] = padded_step(
            tables, batch, flags[feature] != 0, cotangent, capacity, bags
        )
    for t, arrays in tables.state_dict()["tables"].items():
        for name, array in arrays.items():
            mine[f"final_{'weights' if name == 'weight' else name}_{t}"] = array

    for key, (rtol, atol) in meta["expected"].items():
        if not key.endswith("_warnings"):
            np.testing.assert_allclose(mine[key], z[key], rtol=rtol, atol=atol, err_msg=key)


@pytest.mark.parametrize("path", INFERENCE, ids=lambda path: path.stem)
@sweeps.sample(4, on=["xla"])
def test_inference(backend, path):
    z = dict(np.load(path))
    meta = json.loads(str(z["meta"]))
    packed = {}
    for t, spec in enumerate(meta["tables"]):
        name, remap = spec["format"].lower(), z.get(f"remap_{t}")
        packed[str(t)] = quant.PackedTable(z[f"packed_{t}"], name, spec["dim"], remap)
        if f"packed_{t}" in meta["expected"]:
            mine = quant.pack(z[f"source_{t}"], name, meta["row_alignment"])
            np.testing.assert_array_equal(mine.data, z[f"packed_{t}"], name)
        if remap is not None:
            spec["rows"] = len(remap)
    options = {"output_dtype": DTYPES[meta["output_dtype"]], "backend": backend}
    tables = quant.from_packed(packed, make_features(meta), **options)
    ids, offsets, _ = repaired(meta, z["indices"], z["offsets"], None)
    out = jax.jit(jtbe.lookup)(tables, jtbe.Batch(ids, offsets, z.get("per_sample_weights")))
    assert out.dtype == options["output_dtype"]
    np.testing.assert_allclose(
        np.asarray(out, np.float32), z["output"], *meta["expected"]["output"]
    )
