"""The tables in tests/checkpoint/checkpoints_format_2.zip. Their values follow from no arithmetic.

That file has `first()` as "full", `second()` as "link" on that base, their quantized copy as
"served", and the "changes" from the first to the second.
"""

import numpy as np
import optax

import jtbe

YOGI = jtbe.optim.from_optax(optax.scale_by_yogi(), 0.5, name="yogi")
FORMATS = {"dynamic": "int4", "ftrl": "fp8", "optax": "int8"}
_IDS = [3, 2**40, 2**63]


def first():
    adagrad = jtbe.optim.rowwise_adagrad(0.5, initial_accumulator=2)
    specs = {
        "dynamic": jtbe.TableSpec(1024, 2, optimizer=adagrad, dynamic=jtbe.Dynamic("lfu")),
        "ftrl": jtbe.TableSpec(6, 4, optimizer=jtbe.optim.ftrl(0.5, l1=1), track_changes=True),
        "optax": jtbe.TableSpec(5, 3, optimizer=YOGI, dtype="bfloat16", track_changes=True),
    }
    features = {
        "user": jtbe.FeatureSpec("dynamic", None),
        "history": jtbe.FeatureSpec("ftrl", "mean"),
    }
    tables = jtbe.init(0, specs, features)
    state = tables.state_dict()
    for name in ("ftrl", "optax"):
        for i, (key, array) in enumerate(sorted(state["tables"][name].items())):
            state["tables"][name][key] = (i + np.arange(array.size) % 7).reshape(array.shape)
    tables = tables.with_state_dict(state | {"step": 3})
    return tables.with_weight("dynamic", np.eye(3, 2), jtbe.raw_ids(_IDS)).with_step(4)


def second():
    tables = first().reset_rows("ftrl", [1, 5], np.ones((2, 4))).reset_rows("optax", [0])
    tables = tables.remove("dynamic", jtbe.raw_ids(_IDS[:1]))
    return tables.with_weight("dynamic", [[4, 5]], jtbe.raw_ids([9])).with_step(6)
