"""Runs Python in a child process, under the settings of the suite."""

import os
import subprocess
import sys

from support import quick
from support.paths import TESTS

STRICT = {"JAX_NUMPY_DTYPE_PROMOTION": "strict", "JAX_NUMPY_RANK_PROMOTION": "raise"}


def environment(**env):
    """Returns the environment of a child process, with `env` overriding any variable."""
    defaults = {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": quick.XLA_FLAGS,
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)])),
    }
    return os.environ | STRICT | defaults | env


def python(*args, **env):
    """Runs this Python in a process of its own, on the CPU unless `env` says otherwise."""
    env = environment(**env)
    if not str(args[0]).startswith("-"):
        env.pop("PYTHONSAFEPATH", None)  # A script imports from its own folder.
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, env=env)
