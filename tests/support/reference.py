"""The lookup and the optimizers in float64 NumPy, one id at a time. It shares no code with jtbe.

An optimizer is a function of one row: its weight `w`, its summed gradient `g`, a dict of its slots,
the number `t` of this step from 1, and the rate `lr`. It updates the slots and returns the new row.
"""

import collections

import numpy as np
from numpy.linalg import norm

Bag = collections.namedtuple("Bag", "ids weights")

# The value of each slot that does not start at zero, by (optimizer, slot).
INITIAL_SLOTS = {("ftrl", "sum"): 0.1, ("from_optax", "sum_of_squares"): 0.25}


def sgd(w, g, slots, t, lr):
    return w - lr * g


def adagrad(w, g, slots, t, lr, eps=1e-8):
    slots["sum"] = slots.get("sum", 0) + g**2
    return w - lr * g / (np.sqrt(slots["sum"]) + eps)


def missed_decay(slots, t, lr, weight_decay=0, decay_mode=None, start_iter=0, lower_bound=0, **_):
    """Returns the factor by which global decay shrinks a row for the steps since its last one."""
    if decay_mode != "global" or t < start_iter or not slots.get("prev_iter"):
        return 1
    return max(lower_bound, (1 - lr * weight_decay) ** (t - slots["prev_iter"] - 1))


def _accumulate(w, g, slots, lr, eps, weight_decay=0, decay_mode=None):
    """Adds to row-wise Adagrad's sum, and returns the decayed gradient and the row's rate."""
    u = g + weight_decay * w if decay_mode == "l2" else g
    slots["sum"] = slots.get("sum", 0) + np.mean(u**2)
    return u, lr / (np.sqrt(slots["sum"]) + eps)


def rowwise_adagrad(
    w, g, slots, t, lr, eps=1e-8, weight_decay=0, decay_mode="decoupled", max_norm=None, **lazy
):
    w = w * missed_decay(slots, t, lr, weight_decay, decay_mode, **lazy)
    if decay_mode == "global" and t >= lazy.get("start_iter", 0):
        slots["prev_iter"] = t
    u, a = _accumulate(w, g, slots, lr, eps, weight_decay, decay_mode)
    w = w - a * u - (0 if decay_mode == "l2" else lr * weight_decay * w)
    return w * max_norm / norm(w) if max_norm and norm(w) > max_norm else w


def _count(slots, t, halflife):
    """Fades the row's count of updates, adds this one, and returns the count."""
    c = slots.get("row_counter", 0)
    if halflife > 0:
        c *= 2 ** (-(t - slots.get("prev_iter", t - 1)) / halflife)
        slots["prev_iter"] = t
    slots["row_counter"] = 1 if halflife == 0 else c + 1
    return slots["row_counter"]


def counter_adagrad(w, g, slots, t, lr, halflife, largest, eps=1e-8, **options):
    decay, mode = options.get("weight_decay", 0), options.get("decay_mode")
    c = _count(slots, t, halflife)
    _, a = _accumulate(w, g, slots, lr, eps, decay, mode)
    if t <= options.get("adjustment_iter", -1):
        return w - a * g
    tail, ub = options.get("tail_threshold", 0), options.get("adjustment_ub", 1)
    rates = {
        "equal": a,
        "tail_increase": a * np.clip((largest / (c + 1)) ** ub, 1, 10),
        "tail_decrease": a * np.clip(((c + 1) / largest) ** ub, 0.1, 1),
        "counter_sgd": lr / (np.sqrt(ub * c) + eps),
    }
    tail = np.floor(tail * largest) if options.get("tail_is_ratio") else tail
    rate = rates[options.get("lr_mode", "equal")] if c > tail else a
    return (1 - halflife / c * decay * (a if mode == "l2" else lr)) * w - rate * g


def cowclip(w, g, slots, t, lr, weight_norm_coefficient, lower_bound, halflife=-1, **options):
    decay, mode = options.get("weight_decay", 0), options.get("decay_mode")
    c = _count(slots, t, halflife)
    u, a = _accumulate(w, g, slots, lr, options.get("eps", 1e-8), decay, mode)
    if norm(u) > 0:
        a *= min(1, c * max(weight_norm_coefficient * norm(w), lower_bound) / norm(u))
    return (1 - decay * (a if mode == "l2" else lr)) * w - a * g


def _adam_direction(w, g, square, slots, t, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0):
    m = slots["exp_avg"] = b1 * slots.get("exp_avg", 0) + (1 - b1) * g
    v = slots["exp_avg_sq"] = b2 * slots.get("exp_avg_sq", 0) + (1 - b2) * square
    return m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * w


def _scaled_to(w, r):
    return r * norm(w) / norm(r) if norm(w) and norm(r) else r


def adam(w, g, slots, t, lr, **options):
    return w - lr * _adam_direction(w, g, g**2, slots, t, **options)


def partial_rowwise_adam(w, g, slots, t, lr, **options):
    return w - lr * _adam_direction(w, g, np.mean(g**2), slots, t, **options)


def lamb(w, g, slots, t, lr, **options):
    return w - lr * _scaled_to(w, _adam_direction(w, g, g**2, slots, t, **options))


def partial_rowwise_lamb(w, g, slots, t, lr, **options):
    return w - lr * _scaled_to(w, _adam_direction(w, g, np.mean(g**2), slots, t, **options))


def lars(w, g, slots, t, lr, momentum=0.9, trust_coefficient=0.001, weight_decay=0):
    below = norm(g) + weight_decay * norm(w)
    q = lr * (trust_coefficient * norm(w) / below if below and norm(w) else 1)
    slots["momentum"] = momentum * slots.get("momentum", 0) + q * (g + weight_decay * w)
    return w - slots["momentum"]


def ensemble_rowwise_adagrad(w, g, slots, t, lr, eps, momentum, step_ema, step_swap, **options):
    w = w - _accumulate(w, g, slots, lr, eps)[1] * g
    start, c = options.get("step_start", 0), slots.get("row_counter", 0)
    if options.get("step_mode") == "iter":
        averages, swaps = (t > start and t // p > c // p for p in (step_ema, step_swap))
        slots["row_counter"] = t
    else:
        averages, swaps = (c + 1 > start and (c + 1) % p == 0 for p in (step_ema, step_swap))
        slots["row_counter"] = c + 1
    e = slots.get("exp_avg", 0 * w)
    slots["exp_avg"] = momentum * e + (1 - momentum) * w if averages else e
    return slots["exp_avg"] if swaps else w


def ftrl(w, g, slots, t, lr, l1=0, l2=0, beta=0):
    old = slots.get("sum", 0.1)
    n = slots["sum"] = old + g**2
    z = slots["linear"] = slots.get("linear", 0) + g - (np.sqrt(n) - np.sqrt(old)) / lr * w
    return np.where(np.abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + np.sqrt(n)) / lr + l2))


def from_optax(w, g, slots, t, lr, tx, name):
    """The one transformation of `cases.OPTIMIZERS`: a limit on the row's norm, and then Adagrad."""
    g = g * 2 / max(norm(g), 2)
    slots["steps"] = slots.get("steps", 0) + 1
    slots["sum_of_squares"] = slots.get("sum_of_squares", 0.25) + g**2
    return w - lr * g / np.sqrt(slots["sum_of_squares"] + 0.05)


class Table:
    """A table with its optimizer: a function above by name, or "frozen"."""

    def __init__(self, weight, optimizer="frozen", learning_rate=0, max_gradient=None, **options):
        self.weight = np.array(weight, np.float64)
        self.optimizer, self.learning_rate, self.options = optimizer, learning_rate, options
        self.max_gradient = max_gradient or np.inf
        self.slots = collections.defaultdict(dict)  # By row.
        self.grads = {}  # By row, until the next step.
        self.t = 0

    def _row(self, i):
        """Returns a row as a lookup sees it, with the decay that it owes."""
        lazy = self.slots.get(i, {}), self.t + 1, self.learning_rate
        return self.weight[i] * missed_decay(*lazy, **self.options)

    def _rows_read(self, bag, pooling):
        """Returns the position, id and pooling scale of each id that names a row."""
        length = max(sum(i != -1 for i in bag.ids), 1)
        scale = {"mean": 1 / length, "sqrtn": length**-0.5}.get(pooling, 1)
        return [(p, i, scale) for p, i in enumerate(bag.ids) if 0 <= i < len(self.weight)]

    def lookup(self, bag, pooling):
        """Returns a bag's pooled rows, `[dim]`."""
        total = np.zeros(self.weight.shape[1])
        for p, i, scale in self._rows_read(bag, pooling):
            total += scale * bag.weights[p] * self._row(i)
        return total

    def backward(self, bag, pooling, cotangent):
        """Adds to the rows' gradients, and returns that of the bag's weights."""
        y = np.clip(np.asarray(cotangent, np.float64), -self.max_gradient, self.max_gradient)
        weight_grads = np.zeros(len(bag.ids))
        for p, i, scale in self._rows_read(bag, pooling):
            self.grads[i] = self.grads.get(i, 0) + scale * bag.weights[p] * y
            weight_grads[p] = scale * y @ self._row(i)
        return weight_grads

    def step(self):
        """Applies the gradients that `backward` has summed."""
        self.t += 1
        if self.optimizer != "frozen":
            rule = globals()[self.optimizer]
            for i, g in self.grads.items():
                self.weight[i] = rule(
                    self.weight[i], g, self.slots[i], self.t, self.learning_rate, **self.options
                )
        self.grads = {}

    def slot(self, name, shape):
        """Returns one optimizer slot of all rows, with its initial value where none is set."""
        initial = INITIAL_SLOTS.get((self.optimizer, name), 0)
        result = np.full(shape, initial, np.float64)
        for i, slots in self.slots.items():
            result[i] = slots.get(name, initial)
        return result


def refresh_largest_count(tables):
    """Call before each step of a collection. Returns counter_adagrad's M, if it has one."""
    counted = [table for table in tables if table.optimizer == "counter_adagrad"]
    counts = [slots["row_counter"] for table in counted for slots in table.slots.values()]
    for table in counted:
        table.options.setdefault("largest", 1)
        if (table.t + 1) % table.options["max_counter_update_freq"] == 0:
            table.options["largest"] = 1 + max(counts, default=0)
    return counted[0].options["largest"] if counted else None
