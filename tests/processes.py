import os
import subprocess
import sys

import quick

STRICT = {"JAX_NUMPY_DTYPE_PROMOTION": "strict", "JAX_NUMPY_RANK_PROMOTION": "raise"}


def environment(**env):
    return {**os.environ, **STRICT, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": quick.XLA_FLAGS, **env}


def python(*args, **env):
    """Runs this Python in a process of its own, on the CPU unless `env` says otherwise."""
    env = environment(**env)
    if not str(args[0]).startswith("-"):
        env.pop("PYTHONSAFEPATH", None)  # A script imports from its own folder.
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, env=env)
