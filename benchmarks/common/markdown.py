"""Formats results as Markdown."""

from collections.abc import Iterable, Sequence


def table_row(cells: Sequence[str]) -> str:
    """Returns one line of a table."""
    return f"| {' | '.join(cells)} |"


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Returns the lines of a table."""
    return [table_row(cells) for cells in (header, ["---"] * len(header), *rows)]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table and a blank line at once, so that a run that is stopped later keeps them."""
    print("\n".join(table_lines(header, rows)), end="\n\n", flush=True)


def counted(count: int, noun: str) -> str:
    """Returns a phrase such as "1 core" or "2 cores"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def print_ratios(
    title: str,
    pairs: dict[str, tuple[float, float]],
    columns: tuple[str, str] = ("ms", "Against, ms"),
) -> None:
    """Prints a table with a row for each pair of figures: both, and the first over the second."""
    rows = [
        [name, f"{first:.1f}", f"{second:.1f}", f"{first / second:.2f}"]
        for name, (first, second) in pairs.items()
    ]
    print_table([title, *columns, "Ratio"], rows)


def microseconds(seconds: float) -> str:
    """Formats some seconds as microseconds, without the unit."""
    return f"{seconds * 1e6:,.1f}"
