"""A dynamic table in plain Python, one id at a time, as docs/formats.md describes it.

It shares no code with jtbe. Ids are unsigned Python ints, and -1 is padding.
"""

import collections
import hashlib

import numpy as np

from support import reference

EMPTY = 2**64 - 1
WORD = 2**32
COUNTERS = ("hits", "inserted", "evicted", "filtered", "refused")


def mix(x):
    x %= WORD
    x = (x ^ x >> 16) * 0x85EBCA6B % WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 % WORD
    return x ^ x >> 16


def hashes(raw_id):
    hi, lo = divmod(raw_id, WORD)
    a = mix(lo ^ mix(hi + 0x9E3779B9))
    return a, mix(hi ^ mix(a + 0x7F4A7C15))


def home(raw_id, rows):
    """Returns the rows of an id's two sets."""
    a, b = hashes(raw_id)
    sets = b & 63, (b & 63) ^ (1 + (b >> 6) % 63)
    starts = [a % (rows // 1024) * 1024 + 16 * its_set for its_set in sets]
    return [range(start, start + 16) for start in starts]


def initial_value(seed, name, raw_id, dim, scale=None):
    words = np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4").tolist()
    hi, lo = divmod(raw_id, WORD)
    first, second = words[1] ^ seed % WORD, (words[0] ^ seed // WORD) + mix(hi)
    inner = mix(mix(lo ^ first) + second)
    outer = (mix(inner ^ first) + lo) % WORD
    bits = np.array([mix(mix(inner + i * 0x9E3779B9) ^ outer) for i in range(dim)], np.uint32)
    uniform = ((bits.view(np.int32) >> 7) | 1).astype(np.float32) / np.float32(2**24)
    return np.float32(dim**-0.5 if scale is None else scale) * uniform


class Table(reference.Table):
    """Its `grads` go by raw id until the step. `dynamic` is a `jtbe.Dynamic`, for its fields."""

    def __init__(self, name, rows, dim, seed, dynamic, /, *args, **options):
        super().__init__(np.zeros((0, dim)), *args, **options)
        self.name, self.seed, self.dynamic = name, seed, dynamic
        self.reads_zeros = False
        self.stats = dict.fromkeys(COUNTERS, 0)
        self.occurrences = collections.Counter()  # Until the next step.
        self._empty(rows)

    def _empty(self, rows):
        rows = -(-rows // 1024) * 1024
        self.weight = np.zeros((rows, self.weight.shape[1]))
        self.ids, self.last, self.count = [EMPTY] * rows, [0] * rows, [0] * rows
        self.row_of, self.slots = {}, collections.defaultdict(dict)

    def initial(self, raw_id):
        dim = self.weight.shape[1]
        return initial_value(self.seed, self.name, raw_id, dim, self.dynamic.init_scale)

    def _row(self, i):
        if i in self.row_of:
            return super()._row(self.row_of[i])
        return self.initial(i) * (not self.reads_zeros)

    def _rows_read(self, bag, pooling):
        length = max(sum(i != -1 for i in bag.ids), 1)
        scale = {"mean": 1 / length, "sqrtn": length**-0.5}.get(pooling, 1)
        return [(p, i, scale) for p, i in enumerate(bag.ids) if i != -1]

    def backward(self, bag, pooling, cotangent):
        self.occurrences.update(i for i in bag.ids if i != -1)
        return super().backward(bag, pooling, cotangent)

    def _aged(self, row, t):
        life = self.dynamic.half_life
        return self.count[row] >> (min(31, t // life - self.last[row] // life) if life else 0)

    def _vacancy(self, raw_id):
        sets = home(raw_id, len(self.ids))
        first, second = ([row for row in rows if self.ids[row] == EMPTY] for rows in sets)
        return min(first if len(first) >= len(second) else second, default=None)

    def _victim(self, raw_id, t):
        if self.dynamic.eviction is None:
            return None
        rows = [row for rows in home(raw_id, len(self.ids)) for row in rows]
        idle = [row for row in rows if t - self.last[row] >= self.dynamic.min_idle]
        if self.dynamic.eviction == "lfu":
            return min(idle, key=lambda r: (self._aged(r, t), self.last[r], r), default=None)
        return min(idle, key=lambda row: (self.last[row], row), default=None)

    def _clear(self, row):
        del self.row_of[self.ids[row]]
        self.slots.pop(row, None)
        self.ids[row], self.last[row], self.count[row], self.weight[row] = EMPTY, 0, 0, 0

    def _put(self, row, raw_id, last, count, weight):
        self.ids[row], self.last[row], self.count[row] = raw_id, last, count
        self.row_of[raw_id], self.weight[row] = row, weight

    def claim(self, occurrences, t, admit_one_in):
        new = sorted(set(occurrences) - set(self.row_of))
        for raw_id in set(occurrences) & set(self.row_of):
            row = self.row_of[raw_id]
            self.count[row] = min(self._aged(row, t) + occurrences[raw_id], 2**31 - 1)
            self.last[row] = t
            self.stats["hits"] += 1
        for raw_id in new:
            a, b = hashes(raw_id)
            if mix(a ^ mix(b + t)) % admit_one_in >= occurrences[raw_id]:
                self.stats["filtered"] += 1
                continue
            row = self._vacancy(raw_id)
            if row is None and (row := self._victim(raw_id, t)) is not None:
                self._clear(row)
                self.stats["evicted"] += 1
            if row is None:
                self.stats["refused"] += 1
                continue
            self._put(row, raw_id, t, occurrences[raw_id], self.initial(raw_id))
            self.stats["inserted"] += 1

    def step(self):
        if self.optimizer != "frozen":
            self.claim(self.occurrences, self.t + 1, self.dynamic.admit_one_in)
        self.grads = {self.row_of[i]: g for i, g in self.grads.items() if i in self.row_of}
        self.occurrences.clear()
        super().step()

    def set_weights(self, ids, values):
        hits = self.stats["hits"]
        self.claim(collections.Counter(ids), self.t, admit_one_in=1)
        self.stats["hits"] = hits
        for raw_id, value in zip(ids, values, strict=True):
            if raw_id in self.row_of:
                self.weight[self.row_of[raw_id]] = value

    def remove(self, ids):
        for raw_id in set(ids) & set(self.row_of):
            self._clear(self.row_of[raw_id])

    def expire(self, older_than):
        self.remove([i for i, row in self.row_of.items() if self.t - self.last[row] > older_than])

    def resize(self, rows):
        """Drops the ids that find no room."""
        old_rows = len(self.ids)
        held = [
            (raw_id, row, self.last[row], self.count[row], self.weight[row], self.slots.get(row))
            for raw_id, row in self.row_of.items()
        ]
        self._empty(rows)
        for raw_id, old_row, last, count, weight, slots in sorted(
            held, key=lambda h: (-h[2], h[0])
        ):
            if len(self.ids) % old_rows == 0:
                row = home(raw_id, len(self.ids))[0].start // 1024 * 1024 + old_row % 1024
            else:
                row = self._vacancy(raw_id)
            if row is not None:
                self._put(row, raw_id, last, count, weight)
                self.slots[row] = slots or {}
