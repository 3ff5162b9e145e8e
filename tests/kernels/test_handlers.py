"""The handlers check their operands, whatever Python sends."""

import jax
import numpy as np
import pytest

import jtbe
from jtbe._src.base import exact_counter
from jtbe._src.kernels import descriptors, ffi_backend, primitives
from support.cases import constant_tables, step_with

pytestmark = pytest.mark.native

BAGS = {"t": jtbe.Jagged([0, 1, 1], [0, 1, 3], [1.0, 2.0, 3.0])}
# Columns of a segment.
PART, TABLE, LABEL, POOLING, SHARD, FIRST_BAG, BAGS_, _, STRIDE, BASE, BASE_HIGH = range(11)


@pytest.fixture
def tables(backend, request):
    # A name of its own, so that no other test's compiled programs are reused, nor this one's.
    specs = {"t": jtbe.TableSpec(2, 4), request.node.name: jtbe.TableSpec(1, 1)}
    return jtbe.init(0, specs, optimizer=jtbe.optim.adam(1), backend=backend, bounds="error")


def assert_refused(tables):
    with pytest.raises(Exception, match="jtbe: malformed call"):
        jax.block_until_ready(step_with(tables, BAGS))


def edited(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *[(column, -1) for column in (PART, TABLE, LABEL, POOLING, FIRST_BAG, BAGS_, BASE_HIGH)],
        *[(PART, 1), (TABLE, 2), (LABEL, 1), (POOLING, 4), (SHARD, 1), (FIRST_BAG, 1), (BAGS_, 3)],
        *[(STRIDE, 3), (STRIDE, 5), (BASE, 1), (BASE_HIGH, 1)],
    ],
)
def test_a_segment_cannot_leave_its_buffers(tables, monkeypatch, column, value):
    def segments(*args, real=descriptors.segments):
        rows, labels = real(*args)
        return edited(rows, (0, column), value), labels

    monkeypatch.setattr(descriptors, "segments", segments)
    assert_refused(tables)


@pytest.mark.parametrize(("column", "value"), [(0, 1), (1, 1), (1, -1), (2, 3), (2, -1)])
def test_a_table_cannot_leave_its_stack(tables, monkeypatch, column, value):
    real = descriptors.tables
    monkeypatch.setattr(descriptors, "tables", lambda *a: edited(real(*a), (0, column), value))
    assert_refused(tables)


@pytest.mark.parametrize(
    "edit",
    [
        lambda args, attrs: args.append(args[0]),
        lambda args, attrs: args.__setitem__(-1, args[-1][:1]),
        lambda args, attrs: args.__setitem__(0, args[0][:, 1:]),
        lambda args, attrs: args.__setitem__(-1, args[-1].astype(np.float16)),
        lambda args, attrs: attrs.update(stacks=attrs["stacks"][:-1]),
        *[
            lambda args, attrs, e=e: attrs.update(stacks=edited(attrs["stacks"], *e))
            # Rows, dim, format, optimizer, bfloat16 slots and the remap's length.
            for e in [
                (0, 3),
                (0, -1),
                (1, 0),
                (1, 5),
                (2, 1),
                (2, 50),
                (3, 50),
                (3, 3),
                (4, 1),
                (5, 2),
            ]
        ],
        lambda args, attrs: attrs.update(bounds=np.int32(3)),
    ],
)
def test_operands_must_agree(tables, monkeypatch, edit):
    def ffi_call(*spec, real=jax.ffi.ffi_call, **options):
        def call(*args, **attrs):
            args = list(args)
            if attrs:  # The call that counts the step has none, and its own test.
                edit(args, attrs)
            return real(*spec, **options)(*args, **attrs)

        return call

    monkeypatch.setattr(ffi_backend.jax.ffi, "ffi_call", ffi_call)
    assert_refused(tables)


@pytest.mark.parametrize(
    "digits", [[0, 0, 0], [2**24 - 1, 0, 5], [2**24 - 1, 2**24 - 1, 2**24 - 2]]
)
def test_counters_carry(backend, digits):
    layout = constant_tables([1], jtbe.optim.sgd(1), backend).layout
    counter = np.float32(digits)
    bounds_errors = np.int32([[0, 2**31 - 1], [1, 2**24]] * 150)
    counters = [np.tile(counter, (len(bounds_errors), 1))] * 2
    start = exact_counter.decode(counter)
    for taken in (0, 1):
        step, kinds = primitives.count(layout, counter, counters, bounds_errors, np.int32(taken))
        assert exact_counter.decode(step) == start + taken
        added = [list(exact_counter.decode(kind) - start) for kind in kinds]
        assert added == (bounds_errors.T * taken).tolist()
        assert np.max(kinds) < 2**24


def test_an_update_must_be_in_place(backend, monkeypatch):
    tables = constant_tables([1, 2], jtbe.optim.sgd(0.123), backend)
    real = jax.ffi.ffi_call
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda *spec, **options: real(*spec))
    assert_refused(tables)
