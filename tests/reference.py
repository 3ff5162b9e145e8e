"""The lookup and the optimizers in float64 NumPy, one id at a time. It shares no code with jtbe."""

import collections

import numpy as np

Bag = collections.namedtuple("Bag", "ids weights")


def sgd(w, g, slots, t, lr):
    return w - lr * g


def adagrad(w, g, slots, t, lr, eps=1e-8):
    slots["sum"] = slots.get("sum", 0) + g**2
    return w - lr * g / (np.sqrt(slots["sum"]) + eps)


def rowwise_adagrad(
    w, g, slots, t, lr, eps=1e-8, weight_decay=0, decay_mode="decoupled", max_norm=None
):
    u = g + weight_decay * w if decay_mode == "l2" else g
    slots["sum"] = slots.get("sum", 0) + np.mean(u**2)
    step = lr / (np.sqrt(slots["sum"]) + eps) * u
    w = w - step - (lr * weight_decay * w if decay_mode == "decoupled" else 0)
    norm = np.linalg.norm(w)
    return w * max_norm / norm if max_norm and norm > max_norm else w


def adam(w, g, slots, t, lr, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0):
    m = slots["exp_avg"] = b1 * slots.get("exp_avg", 0) + (1 - b1) * g
    v = slots["exp_avg_sq"] = b2 * slots.get("exp_avg_sq", 0) + (1 - b2) * g**2
    return w - lr * (m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * w)


class Table:
    """A table with its optimizer: a function above by name, or "frozen"."""

    def __init__(self, weight, optimizer="frozen", learning_rate=0, max_gradient=None, **options):
        self.weight = np.array(weight, np.float64)
        self.optimizer, self.learning_rate, self.options = optimizer, learning_rate, options
        self.max_gradient = max_gradient or np.inf
        self.slots = collections.defaultdict(dict)  # By row.
        self.grads = {}  # By row, until the next step.
        self.t = 0

    def _terms(self, bag, pooling):
        """The position, id and pooling scale of each id that names a row."""
        length = max(sum(i != -1 for i in bag.ids), 1)
        scale = {"mean": 1 / length, "sqrtn": length**-0.5}.get(pooling, 1)
        return [(p, i, scale) for p, i in enumerate(bag.ids) if 0 <= i < len(self.weight)]

    def lookup(self, bag, pooling):
        total = np.zeros(self.weight.shape[1])
        for p, i, scale in self._terms(bag, pooling):
            total += scale * bag.weights[p] * self.weight[i]
        return total

    def backward(self, bag, pooling, cotangent):
        """Adds to the rows' gradients, and returns that of the bag's weights."""
        y = np.clip(np.asarray(cotangent, np.float64), -self.max_gradient, self.max_gradient)
        weight_grads = np.zeros(len(bag.ids))
        for p, i, scale in self._terms(bag, pooling):
            self.grads[i] = self.grads.get(i, 0) + scale * bag.weights[p] * y
            weight_grads[p] = scale * y @ self.weight[i]
        return weight_grads

    def step(self):
        self.t += 1
        if self.optimizer != "frozen":
            rule = globals()[self.optimizer]
            for i, g in self.grads.items():
                self.weight[i] = rule(
                    self.weight[i], g, self.slots[i], self.t, self.learning_rate, **self.options
                )
        self.grads = {}

    def slot(self, name, shape):
        result = np.zeros(shape)
        for i, slots in self.slots.items():
            result[i] = slots[name]
        return result
