"""Finds out whether an initializer treats all rows alike, from its traces at two row counts.

Nothing is computed, so this works under `jit` and for a table of any size. The two traces are
walked side by side, and each equation or variable of one is the twin of the other's. An axis whose
size differs between twins runs over rows, and is called a row axis.
"""

import enum
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from jtbe._src.base import jax_compat
from jtbe._src.base.jax_compat import Atom, Equation, Op
from jtbe._src.base.types import Array

_CALLS = frozenset([Op.JIT, Op.PLAIN_CALL, Op.CUSTOM_DERIVATIVE])
_LOOPS = frozenset([Op.SCAN, Op.WHILE])
_DRAWS = frozenset([Op.RANDOM_BITS, Op.RANDOM_GAMMA])
# These give a row axis its size from a parameter, and do not tell its rows apart.
_RESHAPES = frozenset([Op.BROADCAST, Op.RESHAPE, Op.SPLIT_KEY]) | _DRAWS
# An element of their result depends on its index and on the same element of each operand.
_ELEMENTWISE = frozenset(
    [
        Op.ARITHMETIC,
        Op.ELEMENTWISE,
        Op.CAST,
        Op.SELECT,
        Op.STOP_GRADIENT,
        Op.BROADCAST,
        Op.RANDOM_BITS,
        Op.SPLIT_KEY,
    ]
)


class Depends(enum.Flag):
    """Says what a value of the traced program depends on."""

    NOTHING = 0
    KEY = enum.auto()
    # The row count, or a sum over rows. Blocks may then differ from the whole table in scale.
    SIZE = enum.auto()
    # Which row it is, or a draw that rows share. Blocks then repeat what should happen once.
    POSITION = enum.auto()


class Trace(NamedTuple):
    """Holds a traced call of an initializer, or a program inside one."""

    jaxpr: core.Jaxpr
    consts: Sequence[Array]

    @classmethod
    def of(cls, program: jax_compat.Program) -> "Trace":
        """Returns the trace of a program from `jax.make_jaxpr`."""
        jaxpr, constants = jax_compat.jaxpr_and_constants(program)
        return cls(jaxpr, constants)

    def equations(self) -> Iterator[Equation]:
        """Yields every equation, and those of the programs that it calls."""
        for eqn in self.jaxpr.eqns:
            yield eqn
            for inner in _inner_traces(eqn):
                yield from inner.equations()

    def constants(self) -> Iterator[Array]:
        """Yields every constant and literal, and those of the programs that it calls."""
        yield from self.consts
        operands = [atom for eqn in self.jaxpr.eqns for atom in eqn.invars]
        for atom in [*operands, *self.jaxpr.outvars]:
            if isinstance(atom, core.Literal):
                yield atom.val
        for eqn in self.jaxpr.eqns:
            for inner in _inner_traces(eqn):
                yield from inner.constants()

    def gathers(self) -> bool:
        """Returns whether the program indexes any array with another."""
        return any(jax_compat.op_kind(eqn) is Op.GATHER for eqn in self.equations())

    def has_constant_of(self, rows: int) -> bool:
        """Returns whether any constant has an axis of that size."""
        return any(rows in np.shape(constant) for constant in self.constants())

    def has_distinct_rows(self, rows: int) -> bool:
        """Returns whether the program closes over a matrix of that many rows, not all equal."""
        for constant in self.constants():
            if _is_opaque(constant):
                continue
            array = np.asarray(constant)
            if array.ndim == 2 and len(array) == rows and (rows == 1 or (array != array[:1]).any()):
                return True
        return False

    def fingerprint(self) -> tuple[str | bytes, ...]:
        """Returns a value that only equal programs share. The constants must be concrete."""
        constants = [np.asarray(constant).tobytes() for constant in self.constants()]
        return str(self.jaxpr), *constants


def find(trace: Trace, twin: Trace) -> Depends:
    """Returns what an initializer's values depend on, from its traces at two row counts."""
    if not are_comparable(trace, twin):
        return Depends.POSITION
    (result,) = _of_outputs(trace, twin, [Depends.KEY], in_loop=False)
    return result


def are_comparable(trace: Trace, twin: Trace) -> bool:
    """Returns whether two traces differ only in their sizes and constants."""
    return _outline(trace) == _outline(twin)


def is_elementwise(trace: Trace) -> bool:
    """Returns whether a trace only draws numbers, and does arithmetic on each by itself."""
    if any(np.ndim(constant) >= 2 or _is_opaque(constant) for constant in trace.constants()):
        return False
    return {jax_compat.op_kind(eqn) for eqn in trace.equations()} <= _ELEMENTWISE | _CALLS


def only_adds_rows(longer: Trace, trace: Trace) -> bool:
    """Returns whether the first rows of a longer trace are those of an elementwise one."""
    if find(longer, trace) & ~Depends.KEY:
        return False
    # Random bits go by an element's place in the flattened array, so rows must come first.
    for eqn, twin in zip(longer.equations(), trace.equations(), strict=True):
        for row_axes in map(_row_axes, eqn.outvars, twin.outvars):
            if any(axis != 0 for axis in row_axes):
                return False
    return True


def _inner_traces(eqn: Equation) -> list[Trace]:
    return [Trace.of(program) for program in jax_compat.inner_programs(eqn)]


def _outline(trace: Trace) -> list[object]:
    """Returns what stays the same in a trace when only sizes and constants change."""

    def forms(atoms: Sequence[Atom]) -> list[tuple[bool, int]]:
        return [(isinstance(atom, core.Literal), len(jax_compat.shape_of(atom))) for atom in atoms]

    equations = []
    for eqn in trace.jaxpr.eqns:
        inner = [_outline(inner) for inner in _inner_traces(eqn)]
        equations.append((eqn.primitive, forms(eqn.invars), forms(eqn.outvars), inner))
    return [forms(trace.jaxpr.constvars), equations, forms(trace.jaxpr.outvars)]


def _row_axes(atom: Atom, twin: Atom) -> dict[int, int]:
    """Returns the size of each of a variable's row axes, by the axis."""
    sizes = zip(jax_compat.shape_of(atom), jax_compat.shape_of(twin), strict=True)
    return {axis: size for axis, (size, twin_size) in enumerate(sizes) if size != twin_size}


def _row_counts(atoms: Sequence[Atom], twins: Sequence[Atom]) -> set[int]:
    """Returns the sizes of all the row axes of some variables."""
    return {size for row_axes in map(_row_axes, atoms, twins) for size in row_axes.values()}


def _is_key(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _is_opaque(constant: Array) -> bool:
    """Returns whether NumPy cannot read a constant: it is traced, or a key."""
    if isinstance(constant, jax.core.Tracer):
        return True
    return isinstance(constant, jax.Array) and _is_key(constant.dtype)


def _union(flags: Iterable[Depends]) -> Depends:
    return functools.reduce(operator.or_, flags, Depends.NOTHING)


def _of_outputs(trace: Trace, twin: Trace, inputs: list[Depends], in_loop: bool) -> list[Depends]:
    """Returns what each output of a program depends on, given what its inputs do."""
    jaxpr = trace.jaxpr
    constants = map(_of_constant, trace.consts, twin.consts)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def of_atom(atom: Atom, twin_atom: Atom) -> Depends:
        if isinstance(atom, core.Literal):
            assert isinstance(twin_atom, core.Literal)
            return _of_constant(atom.val, twin_atom.val)
        return known[atom]

    for eqn, twin_eqn in zip(jaxpr.eqns, twin.jaxpr.eqns, strict=True):
        operands = list(map(of_atom, eqn.invars, twin_eqn.invars))
        known.update(zip(eqn.outvars, _of_results(eqn, twin_eqn, operands, in_loop), strict=True))
    return list(map(of_atom, jaxpr.outvars, twin.jaxpr.outvars))


def _of_constant(value: Array, twin: Array) -> Depends:
    """Returns what a constant depends on, which the initializer may have computed in NumPy."""
    if value is twin:
        return Depends.NOTHING
    if _is_opaque(value) or _is_opaque(twin):
        return Depends.NOTHING if np.shape(value) == np.shape(twin) else Depends.POSITION
    value, twin = np.asarray(value), np.asarray(twin)
    for axis in np.flatnonzero(np.not_equal(value.shape, twin.shape)):
        first_row = value.take([0], axis)
        if (value != first_row).any():
            return Depends.POSITION
        value, twin = first_row, twin.take([0], axis)
    return Depends.NOTHING if value.tobytes() == twin.tobytes() else Depends.SIZE


def _of_results(
    eqn: Equation, twin: Equation, operands: list[Depends], in_loop: bool
) -> list[Depends]:
    """Returns what each result of an equation depends on, given what its operands do."""
    kind = jax_compat.op_kind(eqn)
    inner = list(zip(_inner_traces(eqn), _inner_traces(twin), strict=True))
    if kind in _CALLS and len(inner) == 1:
        trace, twin_trace = inner[0]
        return _of_outputs(trace, twin_trace, operands, in_loop)

    inherited = _inherited(eqn, twin, operands)
    result = inherited
    if kind in _DRAWS and Depends.KEY not in result:
        # Every block would get the same numbers.
        result |= Depends.POSITION
    # The program of a scatter or a reduction only combines two numbers.
    if not inner or kind in (Op.SCATTER, Op.REDUCE):
        result |= _added_by_operation(eqn, twin, in_loop)
    for trace, twin_trace in inner:
        inputs = [result] * len(trace.jaxpr.invars)
        result |= _union(_of_outputs(trace, twin_trace, inputs, in_loop or kind in _LOOPS))
    if kind is Op.SCAN and _carries_numbers_along_rows(eqn, twin):
        # Each row may depend on those before it, or the loop may only count to draw each row anew.
        if Depends.KEY not in result:
            result |= Depends.POSITION
        else:
            result |= Depends.SIZE
            if Depends.POSITION not in inherited:
                result &= ~Depends.POSITION
    return [result] * len(eqn.outvars)


def _inherited(eqn: Equation, twin: Equation, operands: list[Depends]) -> Depends:
    """Returns what an equation's results depend on through its operands."""
    kind = jax_compat.op_kind(eqn)
    if kind is Op.FOLD_IN:
        # A key for each row is as good as any other, whatever number went into it.
        key, number = operands
        return key | (number & Depends.KEY)
    if kind in (Op.GATHER, Op.SCATTER):
        array, indices, *updates = operands
        if Depends.POSITION in indices and _row_axes(eqn.invars[0], twin.invars[0]):
            # In `x[jnp.arange(rows), columns]`, the numbers may only pair each row with itself.
            return _union([array, indices & ~Depends.POSITION, Depends.SIZE, *updates])
    return _union(operands)


def _carries_numbers_along_rows(eqn: Equation, twin: Equation) -> bool:
    """Returns whether a scan runs over rows, and passes anything but keys from one to the next."""
    scan = jax_compat.as_scan(eqn)
    if scan.length == jax_compat.as_scan(twin).length:
        return False
    carry = eqn.outvars[: scan.num_carried]
    return not all(_is_key(jax_compat.dtype_of(var)) for var in carry)


def _added_by_operation(eqn: Equation, twin: Equation, in_loop: bool) -> Depends:
    """Returns what an operation adds to the dependence of its operands."""
    kind = jax_compat.op_kind(eqn)
    tells_rows_apart = _tells_rows_apart(eqn, twin)
    if tells_rows_apart is not None:
        return Depends.POSITION if tells_rows_apart else Depends.NOTHING
    rows_in = _row_counts(eqn.invars, twin.invars)
    rows_out = _row_counts(eqn.outvars, twin.outvars)
    if kind is Op.CALLBACK:
        # What it does cannot be seen.
        return Depends.SIZE if rows_out else Depends.NOTHING
    if rows_out - rows_in and kind not in _RESHAPES:
        # It pads, joins or slices along the rows.
        return Depends.POSITION
    if rows_out or in_loop:
        # A loop may take one row at a time, or ask whether every row is done.
        return Depends.NOTHING
    if kind in (Op.REDUCE, Op.CONTRACT):
        return Depends.SIZE if rows_in else Depends.NOTHING
    # It picks some rows out, or draws numbers that all rows share.
    return Depends.POSITION if rows_in or kind in _DRAWS else Depends.NOTHING


def _tells_rows_apart(eqn: Equation, twin: Equation) -> bool | None:
    """Returns whether an operation that works along axes does so along rows. None for any other."""
    kind = jax_compat.op_kind(eqn)
    operands = list(map(_row_axes, eqn.invars, twin.invars))
    if kind is Op.IOTA:
        return jax_compat.op_axis(eqn) in _row_axes(eqn.outvars[0], twin.outvars[0])
    if kind in (Op.SCATTER, Op.UPDATE_SLICE):
        # It writes only some rows unless the updates have all the array's row axes.
        updates = operands[2] if kind is Op.SCATTER else operands[1]
        return not set(operands[0].values()) <= set(updates.values())
    if kind in (Op.CUMULATIVE, Op.SORT):
        return jax_compat.op_axis(eqn) in operands[0]
    if kind is Op.DECOMPOSE:
        rank = len(jax_compat.shape_of(eqn.invars[0]))
        return any(axis >= rank - 2 for axis in operands[0])
    return None
