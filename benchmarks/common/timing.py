"""Times calls that may return before their work is done."""

import itertools
import time
from collections.abc import Callable
from typing import TypeVar

from common.workloads import BATCHES

# How long each operation is timed in one turn. A slow one overruns this to reach its least calls.
TURN_SECONDS = 0.15
# How much GPU work is queued per synchronisation: enough to hide the first dispatch.
QUEUE_SECONDS = 0.05

Output = TypeVar("Output")


def measure(
    call: Callable[[], Output], wait: Callable[[Output], object], device: str, least_calls: int
) -> list[float]:
    """Times `call` for one turn.

    Args:
      call: starts the work.
      wait: blocks until the work that gave this output is done.
      device: "cpu" or "cuda". On a GPU, one sample is the mean of several queued calls.
      least_calls: the turn goes on until it has made this many calls.

    Returns:
      Samples of the seconds that one call takes.
    """

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / calls

    calls = max(1, int(QUEUE_SECONDS / sample(1))) if device == "cuda" else 1
    samples: list[float] = []
    while len(samples) * calls < least_calls or sum(samples) * calls < TURN_SECONDS:
        samples.append(sample(calls))
    return samples


def rotating(operation: Callable[[int], Output], first: int = 0) -> Callable[[], Output]:
    """Returns a function that calls `operation` on each batch's index in turn, from `first`."""
    counter = itertools.count(first)
    return lambda: operation(next(counter) % BATCHES)


def measure_prepared(
    prepare: Callable[[], Output], call: Callable[[Output], object], calls: int
) -> list[float]:
    """Returns the seconds of each of so many calls, whose arguments are prepared off the clock.

    `call` must wait for its work. All the arguments are prepared first. Work on the host between
    two calls slows the second, which would count against the side that has more to prepare.
    """
    samples = []
    for argument in [prepare() for _ in range(calls)]:
        start = time.perf_counter()
        call(argument)
        samples.append(time.perf_counter() - start)
    return samples
