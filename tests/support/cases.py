"""Random collections and inputs, run through jtbe and the reference side by side."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

import jtbe
from support import reference
from support.reference import Bag

_GLOBAL = {"eps": 0.05, "weight_decay": 0.9, "decay_mode": "global"}
_COUNTER = {"eps": 0.05, "weight_decay": 0.3, "max_counter_update_freq": 2}
_COWCLIP = {"eps": 0.05, "weight_decay": 0.3, "weight_norm_coefficient": 0.9}
_MOMENTS = {"eps": 0.05, "b1": 0.5, "b2": 0.8, "weight_decay": 0.2}
_ENSEMBLE = {"eps": 0.05, "momentum": 0.3}
_CLIPPED_RSS = optax.chain(optax.clip_by_global_norm(2), optax.scale_by_rss(0.25, 0.05))

# Each option of each optimizer appears at a value that changes the result. A large eps keeps the
# step a smooth function of a gradient that cancels to nearly zero.
OPTIMIZERS = {
    "sgd": ("sgd", {}),
    "sgd_clipped": ("sgd", {"max_gradient": 0.4}),
    "adagrad": ("adagrad", {"eps": 0.05}),
    "rowwise": ("rowwise_adagrad", {"eps": 0.05}),
    "rowwise_l2": ("rowwise_adagrad", {"eps": 0.05, "weight_decay": 0.3, "decay_mode": "l2"}),
    "rowwise_decoupled": ("rowwise_adagrad", {"eps": 0.05, "weight_decay": 0.3}),
    "rowwise_max_norm": ("rowwise_adagrad", {"eps": 0.05, "max_norm": 0.6, "max_gradient": 1.5}),
    "adam": ("adam", {"eps": 0.05}),
    "adam_decay": ("adam", _MOMENTS),
    "frozen": ("frozen", {}),
    "global": ("rowwise_adagrad", _GLOBAL),
    "global_bounded": (
        "rowwise_adagrad",
        {**_GLOBAL, "start_iter": 2, "lower_bound": 0.85, "max_norm": 0.6},
    ),
    "counter_l2": ("counter_adagrad", {**_COUNTER, "halflife": 2, "decay_mode": "l2"}),
    "counter_no_memory": ("counter_adagrad", {**_COUNTER, "halflife": 0, "decay_mode": "l2"}),
    "counter_increase": (
        "counter_adagrad",
        {**_COUNTER, "halflife": -1, "lr_mode": "tail_increase", "adjustment_ub": 1.5},
    ),
    "counter_decrease": (
        "counter_adagrad",
        {
            **_COUNTER,
            "halflife": 3,
            "lr_mode": "tail_decrease",
            "tail_threshold": 0.3,
            "tail_is_ratio": True,
        },
    ),
    "counter_sgd": (
        "counter_adagrad",
        {
            **_COUNTER,
            "halflife": 3,
            "lr_mode": "counter_sgd",
            "tail_threshold": 1.5,
            "adjustment_ub": 0.5,
            "adjustment_iter": 2,
        },
    ),
    "cowclip": ("cowclip", {**_COWCLIP, "lower_bound": 0}),
    "cowclip_l2": ("cowclip", {**_COWCLIP, "lower_bound": 0.6, "halflife": 2, "decay_mode": "l2"}),
    "partial_adam": ("partial_rowwise_adam", _MOMENTS),
    "lamb": ("lamb", _MOMENTS),
    "partial_lamb": ("partial_rowwise_lamb", {**_MOMENTS, "max_gradient": 1.5}),
    "lars": ("lars", {"momentum": 0.7, "trust_coefficient": 0.8, "weight_decay": 0.2}),
    "ensemble": (
        "ensemble_rowwise_adagrad",
        {**_ENSEMBLE, "step_ema": 1, "step_swap": 2, "step_start": 1},
    ),
    "ensemble_iter": (
        "ensemble_rowwise_adagrad",
        {**_ENSEMBLE, "step_ema": 2, "step_swap": 3, "step_mode": "iter"},
    ),
    "ftrl": ("ftrl", {"l1": 0.2, "l2": 0.5, "beta": 0.3}),
    "optax": ("from_optax", {"tx": _CLIPPED_RSS, "name": "rss", "max_gradient": 1.5}),
}
POOLINGS = ("sum", "mean", "sqrtn", None)

# A bag, where its result lies in the output, and where its ids lie in the values.
Item = collections.namedtuple("Item", "feature bag output positions")


def _keys_by_rule():
    rules = collections.defaultdict(list)
    for key, (kind, options) in OPTIMIZERS.items():
        rules[kind, options.get("decay_mode") == "global"].append(key)
    return {keys[-1]: keys for keys in rules.values()}


# The keys of OPTIMIZERS that share a rule, and so a stack and its compiled code, under the last.
VARIANTS = _keys_by_rule()
# One key for each rule.
KINDS = list(VARIANTS)


def make_optimizer(key, rate=0.1, **more):
    """Returns the optimizer for a key of OPTIMIZERS, with any further options."""
    kind, options = OPTIMIZERS[key]
    if kind != "frozen":
        options = options | {"learning_rate": rate}
    return getattr(jtbe.optim, kind)(**options, **more)


def assert_close(actual, expected, what=""):
    """Asserts equal shapes, and values within float32's error at the largest one's scale."""
    assert np.shape(actual) == np.shape(expected), what
    scale = max(1.0, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-5 * scale, err_msg=what)


def values_of(state):
    """Returns the float64 rows of one table of a state dict."""
    return state["weight"].astype(np.float64) * state.get("scale", 1) + state.get("bias", 0)


def spacing(rows, dtype):
    """Returns the gap between the codes of `dtype` around each value of `[rows, dim]`."""
    if dtype == "int8":
        return np.ptp(rows, axis=-1, keepdims=True) / 255 + 0 * rows
    info = ml_dtypes.finfo(dtype)
    least = float(info.smallest_normal)
    if dtype == "float8_e4m3fn":
        largest = np.abs(rows).max(axis=-1, keepdims=True).clip(1e-30)
        least = least * 2 ** np.ceil(np.log2(largest / 448))
    return 2 ** np.floor(np.log2(np.maximum(np.abs(rows), least))) * float(info.eps)


def constant_tables(rows, optimizer, backend, pooling="sum", name="t", spec=None, **options):
    """Returns one table with these rows, which a feature of the same name reads.

    `spec` has further arguments for its `TableSpec`, and `options` are those of `init`.
    """
    rows = np.asarray(rows, np.float32).reshape(len(rows), -1)
    specs = {name: jtbe.TableSpec(*rows.shape, **spec or {})}
    features = {name: jtbe.FeatureSpec(name, pooling)}
    tables = jtbe.init(0, specs, features, optimizer=optimizer, backend=backend, **options)
    if spec or options.get("mesh"):
        return tables.with_weight(name, rows)
    # A plain table is stored as it is given, and `with_weight` would compile for each shape.
    ((key, arrays),) = tables.stacks.items()
    weight = jax.device_put(rows.copy())
    return dataclasses.replace(tables, stacks={key: arrays | {"weight": weight}})


def step_with(tables, inputs, value=1.0):
    """Returns the tables after one update whose cotangents are broadcast from `value`."""
    out, pullback = jtbe.vjp(tables, inputs)
    xp = jnp if isinstance(value, jax.Array) else np
    cotangent = jax.tree.map(lambda y: xp.broadcast_to(xp.asarray(value, np.float32), y.shape), out)
    return jtbe.update(tables, pullback(cotangent))


# One program, where `step_with` alone compiles several.
jit_step = jax.jit(step_with)


def assert_same_state(a, b):
    """Asserts that two collections have the same state dict, bit for bit."""
    jax.tree.map(np.testing.assert_array_equal, a.state_dict(), b.state_dict())


@jax.jit
def _train(tables, inputs, weights, cotangent):
    """Returns the output, the gradient of the per-id weights, and the tables after a step."""

    def with_weights(weights):
        if isinstance(inputs, jtbe.Batch):
            return dataclasses.replace(inputs, weights=weights)
        return {
            name: dataclasses.replace(value, weights=weights[name]) if name in weights else value
            for name, value in inputs.items()
        }

    out, pullback = jtbe.vjp(tables, inputs)

    def dot(weights):
        products = jax.tree.map(jnp.multiply, jtbe.lookup(tables, with_weights(weights)), cotangent)
        return sum(x.sum() for x in jax.tree.leaves(products))

    weight_grads = jax.grad(dot)(weights) if jax.tree.leaves(weights) else weights
    return out, weight_grads, jtbe.update(tables, pullback(cotangent))


class Case:
    """A collection and its float64 reference, which take the same random steps.

    `dense` and `ragged` draw inputs. `check_batch` and `check_dict` take a step with both, and
    compare the outputs, the weights' gradients, the state and the counts of bad ids.

    Args:
      seed: seeds the tables and the inputs.
      tables: (rows, dim, key of OPTIMIZERS) by name.
      features: (table, pooling) by name.
      backend: the backend under test.
      dtypes: the storage type of each table that is not float32.
      shardings: the sharding of each table that has one.
      spec: further arguments for every `TableSpec`.
      **options: further arguments for `init`.
    """

    def __init__(
        self, seed, tables, features, backend, dtypes=None, shardings=None, spec=None, **options
    ):
        self.rng = np.random.default_rng(seed)
        self.features = features
        specs, rates = {}, {}
        for name, (rows, dim, key) in tables.items():
            kind, settings = OPTIMIZERS[key]
            rates[name] = {} if kind == "frozen" else {"learning_rate": 0.1 + 0.05 * len(specs)}
            optimizer = getattr(jtbe.optim, kind)(**rates[name], **settings)
            dtype = (dtypes or {}).get(name, "float32")
            sharding = (shardings or {}).get(name)
            specs[name] = jtbe.TableSpec(
                rows, dim, dtype=dtype, optimizer=optimizer, sharding=sharding, **spec or {}
            )
        declared = {name: jtbe.FeatureSpec(*spec) for name, spec in features.items()}
        self.tables = jtbe.init(seed, specs, declared, bounds="ignore", backend=backend, **options)
        state = self.tables.state_dict()["tables"]
        self.models = {
            name: reference.Table(
                values_of(state[name]), OPTIMIZERS[key][0], **rates[name], **OPTIMIZERS[key][1]
            )
            for name, (_, _, key) in tables.items()
        }
        self.bad_ids = collections.Counter()

    def model(self, feature):
        """Returns the reference table that a feature reads."""
        return self.models[self.features[feature][0]]

    def ids(self, feature, shape, odd=0.1, hot=0.3):
        """Draws ids, of which a share `hot` is the last row and a share `odd` padding or bad."""
        rows = len(self.model(feature).weight)
        ids = self.rng.integers(0, rows, shape)
        ids = np.where(self.rng.random(shape) < hot, rows - 1, ids)
        strays = self.rng.choice([-1, -1, -1, -2, rows, 2**31 - 1, -(2**31)], shape)
        return np.where(self.rng.random(shape) < odd, strays, ids).astype(np.int32)

    def dense(self, feature, shape):
        """Draws an int array, and returns it with its items and the shape of its output."""
        ids = self.ids(feature, shape)
        pooled = self.features[feature][1] is not None and len(shape) > 1
        outer = shape[:-1] if pooled else shape
        bags = {index: np.atleast_1d(ids[index]) for index in np.ndindex(outer)}
        items = [Item(feature, Bag(b, np.ones(len(b))), index, None) for index, b in bags.items()]
        return ids, items, (*outer, self.model(feature).weight.shape[1])

    def ragged(self, features, batch, max_length, weighted=False, shards=None, **id_options):
        """Draws bags in CSR form, with inert ids before the first and after the last.

        Args:
          features: the names of the features, all pooled or all unpooled.
          batch: the number of bags of each feature, or a matrix of them by feature and rank.
          max_length: the most ids in a bag.
          weighted: whether there are per-id weights.
          shards: the length of a leading axis, if there is one.
          **id_options: further arguments for `ids`.

        Returns:
          (values, offsets, weights), the items, and the shape of the output.
        """
        rng, count = self.rng, shards or 1
        sizes = np.array(batch if np.ndim(batch) else [[batch]] * len(features))
        capacity = sizes.sum() * max_length + 3
        values = np.zeros((count, capacity), np.int32)
        weights = rng.normal(size=values.shape).astype(np.float32)
        used = weights if weighted else np.ones_like(weights)
        lengths = rng.integers(0, max_length + 1, (count, sizes.sum()))
        offsets = np.cumsum(np.c_[rng.integers(0, 3, count), lengths], axis=1, dtype=np.int32)
        dims = [self.model(f).weight.shape[1] for f in features]
        pooled = self.features[features[0]][1] is not None
        items, flat = [], 0
        for s, r, f in np.ndindex(count, *sizes.T.shape):
            lead = (s,) if shards else ()
            for b in range(sizes[f, r]):
                begin, end = offsets[s, sizes[:f].sum() + sizes[f, :r].sum() + b :][:2]
                values[s, begin:end] = self.ids(features[f], end - begin, **id_options)
                if not pooled:
                    spans = {(*lead, p): slice(p, p + 1) for p in range(begin, end)}.items()
                elif np.ndim(batch):
                    spans = [(slice(flat, flat + dims[f]), slice(begin, end))]
                    flat += dims[f]
                else:
                    columns = slice(sum(dims[:f]), sum(dims[: f + 1]))
                    spans = [((s * batch + b, columns), slice(begin, end))]
                for output, span in spans:
                    bag = Bag(values[s, span], used[s, span])
                    items.append(Item(features[f], bag, output, (*lead, span)))
        if not shards:
            values, offsets, weights = values[0], offsets[0], weights[0]
        shape = (flat,) if np.ndim(batch) else (count * batch, sum(dims))
        shape = shape if pooled else (*values.shape, dims[0])
        return (values, offsets, weights if weighted else None), items, shape

    def expect(self, items, shape, weights):
        """Draws a cotangent, and returns it with the reference's output and weights' gradient.

        The reference keeps the rows' gradients for its next step.
        """
        cotangent = self.rng.normal(size=shape).astype(np.float32)
        output, weight_grads = np.zeros(shape), np.zeros(np.shape(weights))
        for feature, bag, where, positions in items:
            table, pooling = self.features[feature]
            model = self.models[table]
            output[where] = model.lookup(bag, pooling)
            grads = model.backward(bag, pooling, cotangent[where])
            if weights is not None:
                weight_grads[positions] = grads
            self.bad_ids[table] += int(((bag.ids < -1) | (bag.ids >= len(model.weight))).sum())
        return cotangent, output, weight_grads

    def check_batch(self, features, size, *args, **kwargs):
        """Checks one step on a Batch that `ragged` draws from these arguments."""
        arrays, items, shape = self.ragged(features, size, *args, **kwargs)
        cotangent, output, weight_grads = self.expect(items, shape, arrays[2])
        batch = jtbe.Batch(*arrays, size if np.ndim(size) else None, features)
        out, grads, self.tables = _train(self.tables, batch, arrays[2], cotangent)
        assert_close(out, output, "output")
        if arrays[2] is not None:
            assert_close(grads, weight_grads, "weights' gradient")
        self._check_state()

    def check_dict(self, entries):
        """Checks one step on a dict. `entries` maps features to results of `dense` or `ragged`."""
        inputs, weights, expected = {}, {}, {}
        for name, (value, items, shape) in entries.items():
            inputs[name] = jtbe.Jagged(*value) if isinstance(value, tuple) else value
            if getattr(inputs[name], "weights", None) is not None:
                weights[name] = value[2]
            expected[name] = self.expect(items, shape, weights.get(name))
        cotangent = {name: e[0] for name, e in expected.items()}
        out, grads, self.tables = _train(self.tables, inputs, weights, cotangent)
        assert list(out) == sorted(entries)
        for name, (_, output, weight_grads) in expected.items():
            assert_close(out[name], output, f"output of {name}")
            if name in weights:
                assert_close(grads[name], weight_grads, f"weights' gradient of {name}")
        self._check_state()

    def _check_state(self):
        """Steps the reference, and compares every table's state and counts with it."""
        state, stats = self.tables.state_dict(), self.tables.stats()
        largest = reference.refresh_largest_count(self.models.values())
        assert state.get("max_counter") == pytest.approx(largest)
        for name, model in self.models.items():
            trained = list(model.grads)
            model.step()
            assert state["step"] == model.t
            assert (stats[name]["bad_ids"], stats[name]["bad_offsets"]) == (self.bad_ids[name], 0)
            table_state = state["tables"][name]
            for slot in table_state.keys() - {"weight", "scale", "bias"}:
                assert_close(
                    table_state[slot],
                    model.slot(slot, table_state[slot].shape),
                    f"{slot} of {name}",
                )
            stored = values_of(table_state)
            if table_state["weight"].dtype == np.float32:
                assert_close(stored, model.weight, f"weight of {name}")
                continue
            # A row that trained is rounded once, to either neighbour. The next step starts there.
            slack = np.zeros_like(stored)
            slack[trained] = spacing(model.weight[trained], table_state["weight"].dtype.name)
            assert_close(stored, stored.clip(model.weight - slack, model.weight + slack), name)
            model.weight = stored
