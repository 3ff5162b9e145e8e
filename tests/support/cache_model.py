"""A set-associative cache in plain Python, as docs/host-tables.md describes it."""

import collections

WAYS = 32


def _mix(word):
    """MurmurHash3's finalizer. Stored caches depend on it."""
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
        word = (word ^ word >> shift) * factor % 2**32
    return word ^ word >> 16


class CacheModel:
    """`rows` has the row in each line or -1, and `counters` some of what `Tables.stats` does."""

    def __init__(self, sets, policy):
        self.sets, self.is_lfu, self.clock = sets, policy == "lfu", 0
        self.rows = [-1] * (sets * WAYS)
        self.last_use, self.uses, self.counters = {}, collections.Counter(), collections.Counter()

    def _evictable(self, first_line, ahead):
        """Returns the lines of a set that may be taken, the first to go first."""

        def claim(line):
            row = self.rows[line]
            if row < 0:
                return 0, 0
            is_to_come = self.clock - self.last_use[row] <= ahead
            return 1 + is_to_come, self.uses[row] if self.is_lfu else self.last_use[row]

        lines = range(first_line, first_line + WAYS)
        return sorted(
            (i for i in lines if self.last_use.get(self.rows[i]) != self.clock), key=claim
        )

    def prefetch(self, ids, ahead):
        self.clock += 1
        counts = collections.Counter(ids.tolist())
        self.uses.update(counts)
        self.last_use |= dict.fromkeys(counts, self.clock)
        worth = self.uses if self.is_lfu else counts
        misses, queues = counts.keys() - set(self.rows), collections.defaultdict(list)
        for row in sorted(misses, key=lambda row: (-worth[row], row)):
            queues[_mix(row + 1) % self.sets].append(row)
        for index, queue in queues.items():
            most_evicted = 0
            for row, line in zip(queue, self._evictable(index * WAYS, ahead), strict=False):
                most_evicted = max(most_evicted, self.uses[self.rows[line]])
                if self.is_lfu and self.uses[row] < most_evicted:
                    break
                self.rows[line] = row
        refused = misses - set(self.rows)
        self.counters.update(
            num_requested_indices=len(ids),
            num_unique_indices=len(counts),
            num_unique_misses=len(misses),
            num_conflict_unique_misses=len(refused),
            num_conflict_misses=sum(counts[row] for row in refused),
        )
