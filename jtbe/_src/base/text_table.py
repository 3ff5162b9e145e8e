"""Lays out rows of values as a table of plain text."""

from collections.abc import Sequence


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return value if value.isprintable() else repr(value)
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.2g}" if 0 < abs(value) < 0.1 or abs(value) >= 1e9 else f"{value:,.2f}"
    return f"{value:,}"


def render(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Returns the rows under their header, with text aligned left and numbers aligned right.

    A cell is a string, a number or None. The first row decides which columns are text.
    """
    cells = [list(header)]
    for row in rows:
        cells.append([_format_cell(value) for value in row])
    columns = []
    for column, first_value in zip(zip(*cells, strict=True), rows[0], strict=True):
        width = max(len(cell) for cell in column)
        align = str.ljust if isinstance(first_value, str) else str.rjust
        columns.append([align(cell, width) for cell in column])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
