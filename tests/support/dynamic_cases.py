"""A collection with dynamic tables, run through jtbe and the model side by side."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jtbe
from support import dynamic_model, reference
from support.cases import OPTIMIZERS, assert_close, make_optimizer, values_of
from support.reference import Bag

RATE = 0.1
# The table and the pooling of each feature of a case's Batch.
POOLED = {"sum": ("a", "sum"), "fixed": ("f", "sum"), "mean": ("b", "mean")}
# Ids that differ in one word only, and the ends of the range.
ODD_IDS = [0, 1, 2**32, 2**33, 2**32 + 1, 2**63, 2**64 - 2, 2**32 - 1, 2**64 - 2**32]


def raw(ids):
    """Returns nested lists of the model's ids as `RawIds`."""
    return jtbe.raw_ids(np.array(ids, object))


@jax.jit
def _train(tables, batches, cotangents, skip):
    """Returns the outputs, the per-id weights' gradients, the norm and the new tables."""
    outputs, pullbacks = zip(*(jtbe.vjp(tables, batch) for batch in batches), strict=True)
    grad = sum(pullback(y) for pullback, y in zip(pullbacks, cotangents, strict=True))

    def loss(weights):
        output = jtbe.lookup(tables, dataclasses.replace(batches[0], weights=weights))
        return (output * cotangents[0]).sum()

    weight_grads = jax.grad(loss)(batches[0].weights)
    return outputs, weight_grads, jtbe.global_norm(grad), jtbe.update(tables, grad, skip=skip)


class DynamicCase:
    """Two dynamic tables that share a stack, and a fixed one.

    A step looks up a weighted `Batch` of all three, and then some unpooled ids of table "a".

    Args:
      spec: further arguments for the dynamic tables' specs.
      options: those of `jtbe.init`.
    """

    DIM, EXAMPLES = 5, 12

    def __init__(self, seed, dynamic, optimizer, rows=(2000, 1024), spec=None, **options):
        self.rng, self.dynamic, self.optimizer = np.random.default_rng(seed), dynamic, optimizer
        self.spec, self.options = spec or {}, options
        self.tables = self.fresh(seed, rows)
        kind, settings = OPTIMIZERS[optimizer]
        key = self.tables.state_dict()["seed"]
        self.models = {
            name: dynamic_model.Table(name, size, self.DIM, key, dynamic, kind, RATE, **settings)
            for name, size in zip("ab", rows, strict=True)
        }
        self.models["f"] = reference.Table(self.tables.weight("f"), "sgd", RATE)
        self.known = ODD_IDS + self.new_ids(200)

    def fresh(self, seed, rows):
        specs = {
            name: jtbe.TableSpec(size, self.DIM, dynamic=self.dynamic, **self.spec)
            for name, size in zip("ab", rows, strict=True)
        }
        specs["f"] = jtbe.TableSpec(30, self.DIM, optimizer=jtbe.optim.sgd(RATE))
        features = {name: jtbe.FeatureSpec(*spec) for name, spec in POOLED.items()}
        features["rows"] = jtbe.FeatureSpec("a", None)
        optimizer = make_optimizer(self.optimizer, RATE)
        return jtbe.init(seed, specs, features, optimizer=optimizer, **self.options)

    def new_ids(self, count):
        return self.rng.integers(0, 2**64 - 1, count, np.uint64).tolist()

    def ids(self, count):
        """Returns some ids, of which most are new, some are hot, and a few are padding."""
        self.known += self.new_ids(count)
        picks = self.rng.integers(0, len(self.known), count)
        kinds = self.rng.choice(4, count, p=[0.62, 0.2, 0.15, 0.03])
        choices = [self.known[-count:], [self.known[i] for i in picks]]
        choices += [[self.known[i % 30] for i in picks], [-1] * count]
        return [choices[kind][i] for i, kind in enumerate(kinds)]

    def _bags(self, table, longest):
        lengths = self.rng.integers(0, longest + 1, self.EXAMPLES)
        draw = (lambda n: self.rng.integers(-1, 30, n).tolist()) if table == "f" else self.ids
        return [Bag(draw(n) if n else [], self.rng.normal(size=n).astype("f4")) for n in lengths]

    def step(self, longest=200, skip=False):
        """Takes a step on both, and compares all that it gives."""
        mesh, dim = self.options.get("mesh"), self.DIM
        bags = {name: self._bags(table, longest) for name, (table, _) in POOLED.items()}
        shards = mesh.size if mesh else None
        batch = jtbe.Batch.from_lists(
            {name: [raw(bag.ids) for bag in its_bags] for name, its_bags in bags.items()},
            capacity=3 * 200 * self.EXAMPLES // (shards or 1),
            weights={name: [bag.weights for bag in its_bags] for name, its_bags in bags.items()},
            shards=shards,
        )
        rows = self.ids(48)
        pooled_y = self.rng.normal(size=(self.EXAMPLES, 3, dim)).astype("f4")
        rows_y = self.rng.normal(size=(48, dim)).astype("f4")
        inputs = batch, {"rows": raw(rows)}
        if "cache" in self.spec:
            self.tables = jtbe.prefetch(self.tables, batch)
        cotangents = pooled_y.reshape(self.EXAMPLES, -1), {"rows": rows_y}
        outputs, weight_grads, norm, self.tables = _train(self.tables, inputs, cotangents, skip)

        expected, by_shard = np.zeros(pooled_y.shape), [[] for _ in range(shards or 1)]
        for f, (name, (table, pooling)) in enumerate(POOLED.items()):
            for i, bag in enumerate(bags[name]):
                expected[i, f] = self.models[table].lookup(bag, pooling)
                grads = self.models[table].backward(bag, pooling, pooled_y[i, f])
                by_shard[i * len(by_shard) // self.EXAMPLES] += grads.tolist()
        assert_close(outputs[0], expected.reshape(self.EXAMPLES, -1), "the pooled output")
        for found, grads in zip(np.atleast_2d(weight_grads), by_shard, strict=True):
            assert_close(found, np.pad(grads, (0, len(found) - len(grads))), "weights' gradient")
        singles = [Bag([raw_id], [1]) for raw_id in rows]
        assert_close(outputs[1]["rows"], [self.models["a"].lookup(bag, None) for bag in singles])
        for bag, y in zip(singles, rows_y, strict=True):
            self.models["a"].backward(bag, None, y)

        trained = [model for model in self.models.values() if model.optimizer != "frozen"]
        if all(model.max_gradient == np.inf for model in trained):  # The norm clips nothing.
            squares = [np.square(g).sum() for model in trained for g in model.grads.values()]
            assert_close(norm, np.sqrt(sum(squares)), "the norm")
        if not skip:
            reference.refresh_largest_count(list(self.models.values()))
        for model in self.models.values():
            if skip:
                model.grads = {}
                getattr(model, "occurrences", {}).clear()
            else:
                model.step()

    def _some_ids(self, name, count):
        """Returns ids of which most are held."""
        pool = list(self.models[name].row_of) + self.known[:50]
        return [pool[i] for i in self.rng.integers(0, len(pool), count)]

    def remove(self, name):
        ids = [*self._some_ids(name, 150), -1]
        self.tables = self.tables.remove(name, raw(ids))
        self.models[name].remove(ids)

    def expire(self, name, older_than):
        self.tables = self.tables.expire(name, older_than)
        self.models[name].expire(older_than)

    def set_weights(self, name):
        ids = list(dict.fromkeys(self._some_ids(name, 40) + self.new_ids(40)))[-50:]
        values = self.rng.normal(size=(50, self.DIM)).astype("f4")
        # Under jit, an id that finds no room is skipped.
        self.tables = _with_weight(self.tables, name, values, raw(ids))
        self.models[name].set_weights(ids, values)

    def resize(self, name, rows):
        self.tables = self.tables.resized(name, rows, drop=True)
        self.models[name].resize(rows)

    def restore(self, folder=None):
        """Moves the state to new tables, with the present `spec` and `options`."""
        like = self.fresh(123, [len(self.models[name].ids) for name in "ab"])
        if folder is None:
            self.tables = like.with_state_dict(self.tables.state_dict())
            for name in "ab":
                self.models[name].stats = dict.fromkeys(dynamic_model.COUNTERS, 0)
        else:
            jtbe.checkpoint.save(folder, self.tables)
            self.tables = jtbe.checkpoint.restore(folder, like)

    def check(self):
        """Compares the whole state: the index bit for bit, and the rows within rounding."""
        state, stats = self.tables.state_dict()["tables"], self.tables.stats()
        assert_close(state["f"]["weight"], self.models["f"].weight, "the fixed table")
        for name in "ab":
            model, arrays = self.models[name], dict(state[name])
            assert arrays.pop("ids").tolist() == model.ids
            assert arrays.pop("last").tolist() == model.last
            if self.dynamic.eviction == "lfu":
                assert arrays.pop("count").tolist() == model.count
            assert_close(values_of(arrays), model.weight, f"the weight of {name}")
            for slot in set(arrays) - {"weight"}:
                assert_close(arrays[slot], model.slot(slot, arrays[slot].shape), slot)
            expected = {**model.stats, "size": len(model.row_of), "bad_ids": 0, "bad_offsets": 0}
            assert {kind: stats[name][kind] for kind in expected} == expected

    def check_reads(self, name):
        """Compares `find` and `weight`, for ids that are held and ids that are not."""
        model, ids = self.models[name], [*self._some_ids(name, 30), *self.new_ids(9), -1]
        rows = [model.row_of.get(raw_id, -1) for raw_id in ids]
        assert self.tables.find(name, raw(ids)).tolist() == rows
        expected = [
            model.weight[row] if row >= 0 else model.lookup(Bag([raw_id], [1]), None)
            for raw_id, row in zip(ids, rows, strict=True)
        ]
        assert_close(self.tables.weight(name, raw(ids)), expected)


_with_weight = jax.jit(jtbe.Tables.with_weight, static_argnums=1)


def one_table(backend="auto", rows=1024, dim=4, optimizer=None, spec=None, mesh=None, **dynamic):
    """Returns the dynamic table "t", which a sum-pooled feature of the same name reads."""
    specs = {"t": jtbe.TableSpec(rows, dim, dynamic=jtbe.Dynamic(**dynamic), **spec or {})}
    optimizer = optimizer or jtbe.optim.sgd(1)
    return jtbe.init(0, specs, optimizer=optimizer, backend=backend, mesh=mesh)


@jax.jit
def step_on(tables, inputs):
    """Takes a step in which every cotangent is 1."""
    output, pullback = jtbe.vjp(tables, inputs)
    return jtbe.update(tables, pullback(jax.tree.map(jnp.ones_like, output)))


def use(tables, ids):
    """Takes such a step on some ids of table "t"."""
    return step_on(tables, {"t": jtbe.raw_ids(ids)})
