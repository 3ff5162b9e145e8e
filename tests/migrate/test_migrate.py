"""Cases recorded from TorchRec, and FBGEMM's arguments."""

import dataclasses
import enum
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jtbe
from jtbe import migrate, optim
from support import quick, sweeps
from support.cases import assert_same_state, step_with
from support.paths import GOLDEN

FOLDER = GOLDEN / "torchrec"
CONFIGS = {k: v["tables"] for k, v in json.loads((FOLDER / "config.json").read_text()).items()}
ADAGRAD = {"optimizer": "exact_row_wise_adagrad", "learning_rate": 0.1, "eps": 1e-8}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def state_of(case):
    return load_file(FOLDER / f"{case}.safetensors")


def load(case, backend="cpu"):
    z = dict(np.load(FOLDER / f"{case}_io.npz"))
    tables = jtbe.init(0, **migrate.from_configs(CONFIGS[case], **ADAGRAD), backend=backend)
    weights = z["weights"] if case == "ebc_weighted" else None
    inputs = migrate.from_kjt(tables, z["keys"], z["values"], z["lengths"], weights)
    return migrate.import_weights(tables, state_of(case)), inputs, z


def check_gradients(tables, grad, z):
    for key, weight in migrate.export_weights(tables).items():
        ids, values = map(np.asarray, grad.merged(key.split(".")[1]))
        dense = np.zeros_like(weight)
        dense[ids[ids >= 0]] = values[ids >= 0]
        close(dense, z[f"grad/{key}"])


@quick.parametrize("case", ["ebc_weighted", "ebc"])
@sweeps.sample(1, on=sweeps.SECONDARY)
def test_bag_collections(backend, case):
    tables, batch, z = load(case, backend)
    assert list(batch.features) == z["out_keys"].tolist()
    out, pullback = jtbe.vjp(tables, batch)
    close(out, z["out_values"])
    check_gradients(tables, pullback(z["grad_out"]), z)
    if case == "ebc_weighted":
        # By position in the KeyedJaggedTensor, where a key that reads two tables has both terms.
        ordinals = np.arange(len(z["values"]), dtype=np.float32)
        places = migrate.from_kjt(tables, z["keys"], z["values"], z["lengths"], ordinals).weights

        def loss(weights):
            weighted = dataclasses.replace(batch, weights=weights[places.astype(int)])
            return jnp.vdot(jtbe.lookup(tables, weighted), z["grad_out"])

        close(jax.grad(loss)(jnp.array(z["weights"])), z["grad_weights"])


def test_a_sequence_collection(backend):
    tables, inputs, z = load("ec", backend)
    out, pullback = jtbe.vjp(tables, inputs)
    assert sorted(out) == sorted(z["out_keys"])
    for key, rows in out.items():
        close(rows, z[f"out/{key}/values"])
        close(np.diff(inputs[key].offsets), z[f"out/{key}/lengths"])
        close(inputs[key].to_padded(rows, 5)[0], z[f"out/{key}/padded5"])
    check_gradients(tables, pullback({key: z[f"grad_out/{key}"] for key in out}), z)
    with pytest.raises(ValueError, match="TorchRec ignores weights"):
        migrate.from_kjt(tables, z["keys"], z["values"], z["lengths"], z["weights"])


def test_fused_steps_match_and_resume_from_torchrecs_state(backend):
    tables, batch, z = load("ebc", backend)
    one, two = ({k[6:]: v for k, v in z.items() if k.startswith(f"step{n}/")} for n in (1, 2))
    resumed = migrate.import_optimizer(migrate.import_weights(tables, one), one)
    for start, expected in [(tables, one), (resumed, two)]:
        after = step_with(start, batch, z["grad_out"])
        exported = migrate.export_weights(after)
        for slots in migrate.export_optimizer(after)["state"].values():
            exported |= slots
        jax.tree.map(close, exported, expected)


def test_int8(backend):
    _, _, z = load("ebc")
    state = state_of("ebc_int8")
    served = migrate.import_quantized(CONFIGS["ebc"], state, "int8", backend=backend)
    batch = migrate.from_kjt(served, z["keys"], z["values"], z["lengths"])
    close(jtbe.lookup(served, batch), z["int8_out_values"])
    split = {}
    for config in CONFIGS["ebc"]:
        key = f"embedding_bags.{config['name']}.weight"
        columns = np.hsplit(state[key], [2, 4, 4 + config["embedding_dim"]])
        split |= dict(zip([f"{key}_qscale", f"{key}_qbias", key], columns, strict=False))
        # Padding means nothing.
        state[key] = np.hstack([*columns[:3], 0 * columns[3]])
    typed = [config | {"data_type": "INT8"} for config in CONFIGS["ebc"]]
    assert_same_state(migrate.import_quantized(typed, split, backend=backend), served)
    for configs, name, message in [(typed, "int4", "is int8"), (CONFIGS["ebc"], None, "format=")]:
        with pytest.raises(ValueError, match=message):
            migrate.import_quantized(configs, state, name)
    jax.tree.map(np.testing.assert_array_equal, migrate.export_weights(served), state)


@quick.parametrize("case", CONFIGS)
def test_weights_go_back_as_they_came(case):
    jax.tree.map(
        np.testing.assert_array_equal, migrate.export_weights(load(case)[0]), state_of(case)
    )


PLACES = {
    "device": {},
    "cached": {"memory": "host", "cache": jtbe.Cache(1)},
    "sharded": {"sharding": jax.P("x")},
}


@quick.parametrize(
    ("optimizer", "dtype", "place", "keys"),
    [
        (optim.adam(0.1), "float16", "cached", ["momentum1", "exp_avg_sq"]),
        (optim.lars(0.1, moment_dtype="bfloat16"), "bfloat16", "sharded", ["momentum1"]),
        (
            optim.cowclip(0.1, 1, 1, 5),
            "float32",
            "device",
            ["momentum1", "prev_iter", "row_counter"],
        ),
    ],
)
def test_state_survives_a_round_trip(optimizer, dtype, place, keys):
    mesh = (
        jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2]) if place == "sharded" else None
    )
    specs = {"t": jtbe.TableSpec(9, 4, dtype=dtype, **PLACES[place])}
    fresh, ids = jtbe.init(0, specs, optimizer=optimizer, mesh=mesh), {"t": np.array([1, 8])}
    fresh = jtbe.prefetch(fresh, ids) if place == "cached" else fresh
    trained = step_with(fresh, ids)
    slots = migrate.export_optimizer(trained, "a.b")
    assert list(slots["state"]["a.b.embedding_bags.t.weight"]) == [f"t.{key}" for key in keys]
    back = migrate.import_weights(
        fresh, {"dense.weight": 0, **migrate.export_weights(trained, "a.b")}
    )
    back = migrate.import_optimizer(back, {**slots, "param_groups": []}, "a.b", step=1)
    assert_same_state(back, trained)
    assert fresh.state_dict()["step"] == 0


def test_variable_batch_sizes_and_unread_keys():
    specs = dict.fromkeys("ab", jtbe.TableSpec(9, 4))
    tables = jtbe.init(0, specs, optimizer=optim.sgd(1))
    fields = ["raw", "b", "a"], [2**40, 1, 2, 3, 4], [1, 2, 0, 1, 1]
    batch = migrate.from_kjt(tables, *fields, stride_per_key_per_rank=[[1], [1], [3]], capacity=5)
    assert (batch.values.tolist(), batch.offsets.tolist()) == ([3, 4, 1, 2, -1], [0, 0, 1, 2, 4])
    assert batch.batch_sizes == ((3,), (1,))


def without(state, key):
    return {k: v for k, v in state.items() if key not in k}


USER = "embedding_bags.t_user.weight"
SLOTS = {f"{c['name']}.momentum1": np.zeros(c["num_embeddings"]) for c in CONFIGS["ebc"]}
REFUSED = {
    r"lacks \['t_user.weight'\]": lambda t, s: migrate.import_weights(t, without(s, "t_user")),
    r"unknown \['x.weight'\]": lambda t, s: migrate.import_weights(
        t, s | {"embedding_bags.x.weight": 0}
    ),
    "prefix=": lambda t, s: migrate.import_weights(t, s | {f"other.{USER}": 0}),
    r"'t_user' must have shape \(30, 8\)": lambda t, s: migrate.import_weights(
        t, s | {USER: s[USER][1:]}
    ),
    "import_quantized": lambda t, s: migrate.import_weights(t, state_of("ebc_int8")),
    "t_user.*must be uint8": lambda t, s: migrate.import_quantized(CONFIGS["ebc"], s, "int8"),
    "t_item.*int4 rows": lambda t, s: migrate.import_quantized(
        CONFIGS["ebc"], state_of("ebc_int8"), "int4"
    ),
    "lacks.*t_rare.momentum1.*nothing for any": lambda t, s: migrate.import_optimizer(t, s),
    r"'t_user' must have shape \(30,\), not \(45,\)": lambda t, s: migrate.import_optimizer(
        t, SLOTS | {"t_user.momentum1": np.zeros(45)}
    ),
    "twice for table 't_user'": lambda t, s: migrate.import_optimizer(t, {"a": SLOTS, "b": SLOTS}),
    "Did you mean 't_user'": lambda t, s: migrate.export_optimizer(t, column_shards={"t_usr": 2}),
    "unknown.*exp_avg_sq": lambda t, s: migrate.import_optimizer(
        t, SLOTS | {"t_user.exp_avg_sq": 0}
    ),
    "'item' has no ids": lambda t, s: migrate.from_kjt(t, ["user"], [1], [1]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_state_that_does_not_fit_is_refused(message):
    tables, state = load("ebc")[0], state_of("ebc")
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message](tables, state)
    close(tables.weight("t_user"), state[USER])


def test_global_decay_carries_its_step():
    optimizer = optim.rowwise_adagrad(1, weight_decay=0.1, decay_mode="global")
    tables = jtbe.init(0, {"t": jtbe.TableSpec(2, 2)}, optimizer=optimizer)
    state = migrate.export_optimizer(tables.with_step(7))
    assert state["state"]["embedding_bags.t.weight"]["t.iter"].tolist() == [7]
    assert migrate.import_optimizer(tables, state).state_dict()["step"] == 7


def test_a_whole_keyed_jagged_tensor():
    fields = {"keys": ["t"], "values": [1, 0], "lengths": [2], "stride_per_key_per_rank": []}
    methods = fields | {"variable_stride_per_key": False}
    kjt = types.SimpleNamespace(**{name: lambda x=x: x for name, x in methods.items()})
    tables = jtbe.init(0, {"t": jtbe.TableSpec(2, 2)}, optimizer=optim.sgd(1))
    for batch in (migrate.from_kjt(tables, kjt), migrate.from_kjt(tables, **fields)):
        assert (batch.values.tolist(), batch.batch_sizes) == ([1, 0], None)


def test_fused_params_bring_only_what_they_name():
    arguments = migrate.from_configs(CONFIGS["ebc"], output_dtype="FP16")
    assert arguments.keys() == {"tables", "features", "output_dtype"}


def test_torchs_name_for_the_rate_is_corrected():
    with pytest.raises(ValueError, match=r"unknown option 'lr'\. Did you mean 'learning_rate'"):
        migrate.from_configs(CONFIGS["ebc"], lr=0.1)


def test_adam_needs_its_step():
    tables = jtbe.init(0, {"t": jtbe.TableSpec(2, 2)}, optimizer=optim.adam(1))
    with pytest.raises(ValueError, match=r"'t'.*Pass step="):
        migrate.import_optimizer(tables, migrate.export_optimizer(tables))


def test_tables_start_as_torchrecs_do():
    shape = {"num_embeddings": 400, "embedding_dim": 8}
    configs = [{"name": "a", **shape}, {"name": "b", **shape, "weight_init_min": -2}]
    tables = jtbe.init(0, **migrate.from_configs(configs), optimizer=optim.sgd(1))
    ends = [(tables.weight(name).min(), tables.weight(name).max()) for name in "ab"]
    np.testing.assert_allclose(ends, [(-0.05, 0.05), (-2, 0.05)], atol=0.005)
    with pytest.raises(ValueError, match="table 'a': jtbe has no form of need_pos=True"):
        migrate.from_configs([configs[0] | {"need_pos": True}])


ROWWISE = {"optimizer": "EXACT_ROWWISE_ADAGRAD", "weight_decay": 0.5, "eps": 0.1}
MOMENTS = {"beta1": 0.5, "beta2": 0.6, "eps": 0.1, "weight_decay": 0.2}
COUNTER = {
    **{"counter_halflife": 9, "counter_weight_decay_mode": 1, "learning_rate_mode": 1},
    **{"adjustment_iter": 3, "adjustment_ub": 2, "max_counter_update_freq": 7},
    "tail_id_threshold": {"val": 0.25, "is_ratio": True},
}
COWCLIP = {"counter_weight_decay_mode": "DECOUPLE", "weight_norm_coefficient": 2, "lower_bound": 3}
OPTIMIZERS = [
    ({}, optim.sgd(0.01)),
    ({"optimizer": "none"}, optim.frozen()),
    ({"learning_rate": 2, "gradient_clipping": True}, optim.sgd(2, max_gradient=1)),
    ({"optimizer": "exact_adagrad", "eps": 0.1}, optim.adagrad(0.01, 0.1)),
    (
        {**ROWWISE, "weight_decay_mode": "L2", "max_norm": 3},
        optim.rowwise_adagrad(0.01, 0.1, 0.5, "l2", 3),
    ),
    (
        {**ROWWISE, "weight_decay_mode": 5, "global_weight_decay": {"start_iter": 4}},
        optim.rowwise_adagrad(0.01, 0.1, 0.5, "global", start_iter=4),
    ),
    (
        {**ROWWISE, "weight_decay_mode": "COUNTER", "counter_based_regularization": COUNTER},
        optim.counter_adagrad(0.01, 9, 0.1, 0.5, "l2", 3, 2, "tail_decrease", 0.25, True, 7),
    ),
    (
        {**ROWWISE, "weight_decay_mode": "COWCLIP", "cowclip_regularization": COWCLIP},
        optim.cowclip(0.01, 2, 3, -1, 0.1, 0.5),
    ),
    *(
        ({"optimizer": name, **MOMENTS}, getattr(optim, name)(0.01, 0.5, 0.6, 0.1, 0.2))
        for name in ("adam", "lamb", "partial_rowwise_adam", "partial_rowwise_lamb")
    ),
    (
        {"optimizer": "LARS_SGD", "eta": 0.3, "optimizer_state_dtypes": {"momentum1": "bf16"}},
        optim.lars(0.01, 0.9, 0.3, moment_dtype="bfloat16"),
    ),
]


@pytest.mark.parametrize(("options", "expected"), OPTIMIZERS)
def test_fbgemms_optimizers(options, expected):
    assert migrate.from_fbgemm([(4, 4)], **options)["optimizer"] == expected


def test_fbgemms_tables():
    location = enum.IntEnum("Location", "DEVICE MANAGED MANAGED_CACHING", start=0)
    arguments = migrate.from_fbgemm(
        [(10, 4, location.DEVICE, 1), (20, 8, 1, 1), (640, 4, location.MANAGED_CACHING, 1)],
        [2, 0, 1, 0],
        table_names=["c", "b", "a"],
        optimizer="ADAM",
        weights_precision="fp16",
        output_dtype="BF16",
        stochastic_rounding=False,
        pooling_mode=1,
        bounds_check_mode="FATAL",
        cache_algorithm="LFU",
        cache_sets=2,
        uvm_non_rowwise_momentum=True,
        device=None,
    )
    common = {"dtype": "float16", "stochastic_rounding": False}
    assert arguments == {
        "tables": {
            "c": jtbe.TableSpec(10, 4, memory="host_slots", **common),
            "b": jtbe.TableSpec(20, 8, memory="host", **common),
            "a": jtbe.TableSpec(640, 4, memory="host", cache=jtbe.Cache(0.1, "lfu"), **common),
        },
        "features": {f"feature_{f}": jtbe.FeatureSpec(t, "mean") for f, t in enumerate("acbc")},
        "optimizer": optim.adam(0.01),
        "output_dtype": jnp.bfloat16,
        "bounds": "error",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 0.1}, "eps=0.1 does nothing"),
        (ROWWISE, "weight_decay=0.5 does nothing"),
        ({"max_gradient": 2}, "max_gradient=2 does nothing"),
        ({"cache_load_factor": 0.5}, "cache_load_factor=0.5 does nothing"),
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"betas": (0.9, 0.99)}, "Did you mean 'beta1' and 'beta2'"),
        ({"optimizer": "SHAMPOO"}, "unknown optimizer 'SHAMPOO'"),
        ({"device": "cuda"}, "jax.default_device"),
        ({"feature_table_map": [1]}, r"feature_table_map\[0\] is 1"),
    ],
)
def test_no_option_of_fbgemms_is_ignored(options, message):
    with pytest.raises(ValueError, match=message):
        migrate.from_fbgemm([(4, 4)], **options)
