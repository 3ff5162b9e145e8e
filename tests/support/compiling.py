"""Compiles C++ for the tests, at most once for each input however many processes ask."""

import concurrent.futures
import fcntl
import hashlib
import os
import subprocess


def digest(*inputs):
    """Returns a file name that follows from these values."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def run_once(command, output, cwd=None):
    """Runs a compiler or a linker to make the file `output`, unless that exists. Returns it."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{output}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            subprocess.run([*command, "-o", f"{output}.partial"], cwd=cwd, check=True)
            os.rename(f"{output}.partial", output)
    return output


def in_parallel(function, items):
    """Returns `function` of each item, computed on one thread for each core."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))
