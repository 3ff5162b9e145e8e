"""A process of test_savers.py. Each line of its input names a function here, with arguments."""

import concurrent.futures
import json
import resource
import sys
import threading

import numpy as np
import orbax.checkpoint as ocp

import jtbe
from jtbe import checkpoint
from jtbe._src.checkpoint import saving

SPECS = {"a": jtbe.TableSpec(50, 4), "b": jtbe.TableSpec(5000, 4)}
TABLES = jtbe.init(0, SPECS, optimizer=jtbe.optim.sgd(0.1))
threads = concurrent.futures.ThreadPoolExecutor(8)
thread_state = threading.local()
stopped_saves = {}


def save(path, number, by_manager=False):
    """Saves tables whose step and weights are all `number`."""
    tables = TABLES.with_step(number)
    for name, spec in SPECS.items():
        tables = tables.with_weight(name, np.full((spec.rows, spec.dim), number))
    if not by_manager:
        return checkpoint.save(path, tables)
    with ocp.CheckpointManager(path) as manager:
        manager.save(1, args=ocp.args.Composite(tables=checkpoint.Save(tables)))


def save_changes(path, base):
    """Saves the tables of `base` in the background, with a weight of 7 in one row."""
    tables = checkpoint.load(base).with_weight("b", np.full((1, 4), 7), [9])
    checkpoint.save(path, tables, base=base, background=True).result()


def restore(path):
    """Returns the distinct numbers among the step and the weights."""
    state = checkpoint.restore(path, TABLES).state_dict()
    weights = [table["weight"].ravel() for table in state["tables"].values()]
    return np.unique(np.concatenate([[state["step"]], *weights])).tolist()


def hold(after, path, *args):
    """Starts a save, and stops it after its first "table", or after its "check" of all files."""
    has_stopped, may_go = threading.Event(), threading.Event()

    def run():
        thread_state.stop = after, has_stopped, may_go
        try:
            save(path, *args)
        finally:
            has_stopped.set()

    stopped_saves[path] = may_go, threads.submit(run)
    has_stopped.wait()


def release(path):
    """Lets a save that `hold` stopped finish, and raises its error if it fails."""
    may_go, future = stopped_saves.pop(path)
    may_go.set()
    future.result()


def stopping(function, name):
    """Wraps a function so that a save that was told to stop after `name` waits when it returns."""

    def wrapper(*args):
        result = function(*args)
        after, has_stopped, may_go = getattr(thread_state, "stop", (None, None, None))
        if after == name:
            has_stopped.set()
            may_go.wait()
        return result

    return wrapper


def limit_files(size):
    """Makes the kernel refuse to grow any file beyond this size, or lifts that limit."""
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or most, most))


if __name__ == "__main__":
    saving._write_table = stopping(saving._write_table, "table")
    saving._require_every_file = stopping(saving._require_every_file, "check")
    for line in sys.stdin:
        name, *args = json.loads(line)
        try:
            answer = globals()[name](*args)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        print(json.dumps(answer), flush=True)
