"""Checks that a compiled step allocates nothing of a table's size."""

import jtbe

ROWS, DIM = 20_000, 16


def fresh_bytes(compiled):
    """Returns the bytes that a program allocates, besides those of its donated arguments."""
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def assert_costs_no_table(step, *args):
    """Asserts that a step is in place, and allocates under a tenth of a table of ROWS by DIM."""
    jtbe.assert_in_place(step, *args)
    assert fresh_bytes(step.lower(*args).compile()) < ROWS * DIM * 4 / 10
