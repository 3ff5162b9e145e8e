"""Finds out whether an initializer treats all rows alike, from its traces at two row counts.

Nothing is computed, so this works under `jit` and for a table of any size. An axis whose size
differs between the two traces runs over rows. Here it is called a row axis.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jtbe._src.base import jax_compat

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_DRAWS = {"random_bits", "random_gamma"}
_DECOMPOSITIONS = {"qr", "geqrf", "svd", "lu"}
# These give a row axis its size from a parameter, and do not tell its rows apart.
_RESHAPES = {"broadcast_in_dim", "reshape", "tile", "random_split", *_DRAWS}
# An element of their result depends on its index and on the same element of each operand.
_ELEMENTWISE = {
    *("abs", "add", "and", "bitcast_convert_type", "clamp", "convert_element_type", "div", "eq"),
    *("erf", "erf_inv", "exp", "ge", "gt", "integer_pow", "le", "log", "log1p", "lt", "max", "min"),
    *("mul", "ne", "neg", "nextafter", "or", "rem", "select_n", "shift_right_logical", "sign"),
    *("sqrt", "stop_gradient", "sub", "tanh", "broadcast_in_dim", "random_bits", "random_split"),
}


class Depends(enum.Flag):
    """What a value of the traced program depends on."""

    NOTHING = 0
    KEY = enum.auto()
    # The row count, or a sum over rows. Blocks may then differ from the whole table in scale.
    SIZE = enum.auto()
    # Which row it is, or a draw that rows share. Blocks then repeat what should happen once.
    POSITION = enum.auto()


class Program(NamedTuple):
    """A jaxpr and its constants."""

    jaxpr: Any
    consts: Sequence[Any]

    @classmethod
    def of(cls, traced: Any) -> "Program":
        return cls(*jax_compat.opened(traced))

    def equations(self) -> Iterator[Any]:
        """Yields every equation, and those of the programs that it calls."""
        for eqn in self.jaxpr.eqns:
            yield eqn
            for inner in _inner(eqn):
                yield from inner.equations()

    def constants(self) -> Iterator[Any]:
        """Yields every constant and literal, and those of the programs that it calls."""
        yield from self.consts
        operands = [var for eqn in self.jaxpr.eqns for var in eqn.invars] + [*self.jaxpr.outvars]
        yield from (var.val for var in operands if isinstance(var, core.Literal))
        for eqn in self.jaxpr.eqns:
            for inner in _inner(eqn):
                yield from inner.constants()

    def has_constant_of(self, rows: int) -> bool:
        """Returns whether any constant has an axis of that size."""
        return any(rows in np.shape(constant) for constant in self.constants())

    def has_distinct_rows(self, rows: int) -> bool:
        """Returns whether the program closes over a matrix of that many rows, not all equal."""
        known = (np.asarray(x) for x in self.constants() if not _is_opaque(x))
        matrices = (x for x in known if x.ndim == 2 and len(x) == rows)
        return any(rows == 1 or (x != x[:1]).any() for x in matrices)

    def fingerprint(self) -> tuple[Any, ...]:
        """Returns a value that only equal programs share. The constants must be concrete."""
        return str(self.jaxpr), *(np.asarray(x).tobytes() for x in self.constants())


def _inner(eqn: Any) -> list[Program]:
    params = jax.tree.leaves(dict(eqn.params))
    return [Program.of(x) for x in params if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def _outline(program: Program) -> list[Any]:
    """Returns what stays the same in a trace when only sizes and constants change."""

    def form(variables: Sequence[Any]) -> list[Any]:
        return [(isinstance(var, core.Literal), len(_shape(var))) for var in variables]

    steps = [
        (eqn.primitive, form(eqn.invars), form(eqn.outvars), list(map(_outline, _inner(eqn))))
        for eqn in program.jaxpr.eqns
    ]
    return [form(program.jaxpr.constvars), steps, form(program.jaxpr.outvars)]


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _row_axes(var: Any, twin: Any) -> dict[int, int]:
    """Returns the size of each of a variable's row axes."""
    sizes = zip(_shape(var), _shape(twin), strict=True)
    return {axis: size for axis, (size, other) in enumerate(sizes) if size != other}


def _is_opaque(value: Any) -> bool:
    """Returns whether NumPy cannot read a constant: it is traced, or a key."""
    if isinstance(value, jax.core.Tracer):
        return True
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _of_constant(value: Any, twin: Any) -> Depends:
    if value is twin:
        return Depends.NOTHING
    if _is_opaque(value) or _is_opaque(twin):
        return Depends.NOTHING if np.shape(value) == np.shape(twin) else Depends.POSITION
    value, twin = np.asarray(value), np.asarray(twin)
    for axis in np.flatnonzero(np.not_equal(value.shape, twin.shape)):
        first = value.take([0], axis)
        if (value != first).any():
            return Depends.POSITION
        value, twin = first, twin.take([0], axis)
    return Depends.NOTHING if value.tobytes() == twin.tobytes() else Depends.SIZE


def _of_operation(eqn: Any, twin: Any, in_loop: bool) -> Depends:
    """Returns what an operation adds to the dependence of its operands."""
    name, params = eqn.primitive.name, eqn.params
    operands = list(map(_row_axes, eqn.invars, twin.invars))
    given = {size for axes in operands for size in axes.values()}
    results = map(_row_axes, eqn.outvars, twin.outvars)
    made = {size for axes in results for size in axes.values()}
    if name == "iota":
        numbers_rows = params["dimension"] in _row_axes(eqn.outvars[0], twin.outvars[0])
        return Depends.POSITION if numbers_rows else Depends.NOTHING
    if "callback" in name:
        # What it does cannot be seen.
        return Depends.SIZE if made else Depends.NOTHING
    if name.startswith("scatter") or name == "dynamic_update_slice":
        updates = operands[2 if name.startswith("scatter") else 1]
        writes_some_rows = not set(operands[0].values()) <= set(updates.values())
        return Depends.POSITION if writes_some_rows else Depends.NOTHING
    if name.startswith("cum") or name == "sort":
        axis = params["dimension" if name == "sort" else "axis"]
        return Depends.POSITION if axis in operands[0] else Depends.NOTHING
    if name in _DECOMPOSITIONS:
        spans_rows = any(axis >= len(_shape(eqn.invars[0])) - 2 for axis in operands[0])
        return Depends.POSITION if spans_rows else Depends.NOTHING
    if made - given and name not in _RESHAPES:
        # It pads, joins or slices along the rows.
        return Depends.POSITION
    if made or in_loop:
        # A loop may take one row at a time, or ask whether every row is done.
        return Depends.NOTHING
    if name.startswith(("reduce", "arg", "dot_general")):
        return Depends.SIZE if given else Depends.NOTHING
    return Depends.POSITION if given or name in _DRAWS else Depends.NOTHING


def _carries_numbers(scan: Any) -> bool:
    """Returns whether a scan passes anything but keys from one iteration to the next."""
    _, carried = jax_compat.scan_counts(scan)
    dtypes = (var.aval.dtype for var in scan.outvars[:carried])
    return not all(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in dtypes)


def _union(flags: Sequence[Depends]) -> Depends:
    result = Depends.NOTHING
    for flag in flags:
        result |= flag
    return result


def _of_equation(eqn: Any, twin: Any, operands: list[Depends], in_loop: bool) -> list[Depends]:
    """Returns what each result of an equation depends on."""
    name, inner = eqn.primitive.name, list(zip(_inner(eqn), _inner(twin), strict=True))
    if name in _CALLS and len(inner) == 1:
        return _follow(*inner[0], operands, in_loop)
    if name == "random_fold_in":
        # A key for each row is as good as any other, whatever number went into it.
        operands = [operands[0], operands[1] & Depends.KEY]
    has_numbers = name.startswith(("scatter", "gather")) and Depends.POSITION in operands[1]
    if has_numbers and _row_axes(eqn.invars[0], twin.invars[0]):
        # In `x[jnp.arange(rows), columns]`, the numbers may only pair each row with itself.
        operands[1] = operands[1] & ~Depends.POSITION | Depends.SIZE
    result = _union(operands)
    if name in _DRAWS and Depends.KEY not in result:
        # Every block would get the same numbers.
        result |= Depends.POSITION
    # The program of a scatter or a reduction only combines two numbers.
    if not inner or name.startswith(("scatter", "reduce")):
        result |= _of_operation(eqn, twin, in_loop)
    for program, other in inner:
        inputs = [result] * len(program.jaxpr.invars)
        result |= _union(_follow(program, other, inputs, in_loop or name in ("scan", "while")))
    if name == "scan" and eqn.params["length"] != twin.params["length"] and _carries_numbers(eqn):
        # Each row may depend on those before it, or the loop may only count to draw each row anew.
        result |= Depends.SIZE if Depends.KEY in result else Depends.POSITION
        if Depends.KEY in result and Depends.POSITION not in _union(operands):
            result &= ~Depends.POSITION
    return [result] * len(eqn.outvars)


def _follow(program: Program, twin: Program, inputs: list[Depends], in_loop: bool) -> list[Depends]:
    """Returns what each output of a program depends on, given that of its inputs."""
    jaxpr = program.jaxpr
    constants = map(_of_constant, program.consts, twin.consts)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(var: Any, other: Any) -> Depends:
        return _of_constant(var.val, other.val) if isinstance(var, core.Literal) else known[var]

    for eqn, other in zip(jaxpr.eqns, twin.jaxpr.eqns, strict=True):
        results = _of_equation(eqn, other, list(map(read, eqn.invars, other.invars)), in_loop)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars, twin.jaxpr.outvars))


def are_comparable(program: Program, twin: Program) -> bool:
    """Returns whether two traces differ only in their sizes and constants."""
    return _outline(program) == _outline(twin)


def find(program: Program, twin: Program) -> Depends:
    """Returns what an initializer's values depend on, from its traces at two row counts."""
    if not are_comparable(program, twin):
        return Depends.POSITION
    (result,) = _follow(program, twin, [Depends.KEY], in_loop=False)
    return result


def is_elementwise(program: Program) -> bool:
    """Returns whether a trace only draws numbers, and does arithmetic on each by itself."""
    names = {eqn.primitive.name for eqn in program.equations()}
    has_plain_constants = all(np.ndim(x) < 2 and not _is_opaque(x) for x in program.constants())
    return has_plain_constants and names <= _ELEMENTWISE | _CALLS


def only_adds_rows(longer: Program, program: Program) -> bool:
    """Returns whether the first rows of a longer trace are those of an elementwise one."""
    if find(longer, program) & ~Depends.KEY:
        return False
    # Random bits go by an element's place in the flattened array, so rows must come first.
    pairs = zip(longer.equations(), program.equations(), strict=True)
    results = (map(_row_axes, eqn.outvars, twin.outvars) for eqn, twin in pairs)
    return all(set(axes) <= {0} for result in results for axes in result)
