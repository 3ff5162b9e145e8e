"""Backends whose CPU kernels run in another process, at the other end of a pipe.

neon  built for aarch64, under qemu-user. Needs Debian's qemu-user and g++-aarch64-linux-gnu
asan  under AddressSanitizer and UndefinedBehaviorSanitizer. Needs clang and its runtimes
tsan  under ThreadSanitizer. Likewise
"""

import functools
import struct
import subprocess
import threading

import jax
import numpy as np

from jtbe._src.inputs import bounds_check
from jtbe._src.kernels import backend_registry
from jtbe._src.kernels.ffi_backend import FfiBackend
from piped.build import BUILDS, program

__all__ = ["BUILDS", "load", "program", "select"]

# XLA_FFI_DataType.
DTYPES = {"int8": 2, "int32": 4, "uint8": 6, "uint32": 8, "float16": 10, "float32": 11}
DTYPES |= {"bfloat16": 16, "float8_e4m3fn": 20}
# These sanitizers' fixed addresses can collide with a newer Linux's random ones.
UNRANDOMIZED = ["setarch", "--addr-no-randomize"]


def _word(n):
    return struct.pack("<q", n)


def _bytes(value):
    data = value.encode() if isinstance(value, str) else np.asarray(value).tobytes()
    return _word(len(data)) + data


def _buffers(arrays, aliases):
    yield _word(len(arrays))
    for i, x in enumerate(arrays):
        yield _word(DTYPES[x.dtype.name]) + _word(aliases.get(i, -1))
        yield _bytes(np.array(x.shape, np.int64)) + _bytes(x)


class _Server:
    """The process that runs one build's kernels."""

    def __init__(self, build):
        command = [*UNRANDOMIZED, program(build), "baseline", "3"]
        if build == "neon":
            command = ["qemu-aarch64", program(build), "neon", "1"]
        self._build = build
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lock = threading.Lock()

    def _read(self):
        size = self._process.stdout.read(8)
        if len(size) < 8:
            raise RuntimeError(f"the {self._build} server ended with status {self._process.wait()}")
        return self._process.stdout.read(*struct.unpack("<q", size))

    def answer(self, request, count):
        """Returns the `count` byte strings that the server replies with."""
        with self._lock:
            self._process.stdin.write(_word(len(request)) + request)
            self._process.stdin.flush()
            return [self._read() for _ in range(count)]


_server = functools.cache(_Server)


class Piped(FfiBackend):
    """Sends each call of a handler to the server of `build`."""

    def __init__(self, name):
        super().__init__(name, {}, "cpu")
        self.build = name
        self.record = None  # Or a function to call with each request.

    def handler(self, op, bounds, results, input_output_aliases=None, has_side_effect=False):
        likes, tree = jax.tree.flatten(results)
        aliases = {result: operand for operand, result in (input_output_aliases or {}).items()}

        def run(attributes, *operands):
            # Garbage, so that a result that is left unwritten shows.
            garbage = [np.full(like.shape, 77, like.dtype) for like in likes]
            fields = [_bytes(op), *_buffers(operands, {}), *_buffers(garbage, aliases)]
            fields += [_word(len(attributes))]
            last = "settings" if "settings" in attributes else "stacks"
            fields += [_bytes(attributes.get(n, "")) for n in ("bounds", "flags", "labels", last)]
            request = b"".join(fields)
            if self.record:
                self.record(request)
            error, warnings, *found = _server(self.build).answer(request, 2 + len(likes))
            for message in warnings.decode().splitlines():
                bounds_check.warn(message)
            if error:
                raise ValueError(error.decode())
            pairs = zip(found, likes, strict=True)
            return tree.unflatten(np.frombuffer(x, y.dtype).reshape(y.shape) for x, y in pairs)

        return lambda *operands, **attributes: jax.pure_callback(
            functools.partial(run, attributes), results, *operands
        )


@functools.cache
def load(name):
    backend_registry.BACKENDS[name] = "cpu", Piped(name)
    return backend_registry.BACKENDS[name][1]


def select(build):
    """Points the backend "piped" at a build, and returns that name.

    The builds take turns under one name, so that they share the programs that JAX compiles.
    """
    _server(build)
    load("piped").build = build
    return "piped"
