"""The kinds of bounds error, which are bad ids and bad offsets, and the messages for them."""

from jtbe._src.base import abi
from jtbe._src.base.logs import logger
from jtbe._src.layout.structure import Layout

KINDS = abi.BOUNDS_ERROR_KIND.names


def warn(message: str) -> None:
    """Logs a bounds error. The backends call this at most once a minute."""
    logger.warning("%s (Logged once a minute; Tables.stats() has the counts.)", message)


def describe(layout: Layout, kind: str, feature: str, value: int) -> str:
    """Returns the message for the bad id or offset `value`, in the words of the C++ kernels.

    `kind` is one of `KINDS`.
    """
    table = layout.table_of(feature)
    if kind == "bad_ids":
        return (
            f"feature {feature!r}: id {value} is outside {table}. "
            "If these are raw ids, use jtbe.hash_ids. Padding is -1."
        )
    return (
        f"feature {feature!r} of {table}: offset {value} is out of order or out of range. "
        "Offsets must not fall, and must lie between 0 and len(values)."
    )


def describe_refusal(table: str) -> str:
    """Returns the message for new ids that a dynamic table has refused, in the kernels' words."""
    return (
        f"table {table!r} had no room for some new ids, which were not trained. Give it more rows "
        "with Tables.resized, or let it evict sooner."
    )
