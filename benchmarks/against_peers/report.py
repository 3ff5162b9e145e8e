"""The record of a training benchmark, and its Markdown and JSON forms."""

import json
import platform
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from against_peers.baseline import OPERATIONS
from common.markdown import counted, table_lines


@dataclass
class Entry:
    """What became of one baseline on one workload."""

    status: str = "ok"  # Or "n/a", "failed" or "wrong".
    reason: str = ""
    version: str = ""
    seconds: dict[str, list[float]] = field(default_factory=lambda: {op: [] for op in OPERATIONS})

    def median(self, operation: str) -> float:
        return statistics.median(self.seconds[operation])


@dataclass
class Comparison:
    """Every baseline's entry for one workload."""

    workload: str
    traffic: dict[str, float]  # The least bytes that each operation must move.
    entries: dict[str, Entry]


@dataclass
class Machine:
    """The device as seen from some number of CPU cores, and the comparisons made there."""

    cores: int
    name: str
    memory: int
    copy_bandwidth: float
    version: str
    comparisons: list[Comparison] = field(default_factory=list)


def all_entries(machines: list[Machine]) -> Iterator[tuple[str, str, Entry]]:
    """Yields each entry, after the names of its workload and its baseline."""
    for machine in machines:
        for comparison in machine.comparisons:
            for name, entry in comparison.entries.items():
                yield comparison.workload, name, entry


def to_json(machines: list[Machine], device: str, rounds: int, scale: float) -> str:
    """Returns the settings and every sample. A machine's comparisons are under the key "races"."""
    records = [asdict(machine) for machine in machines]
    for record in records:
        record["races"] = record.pop("comparisons")
    return json.dumps({"device": device, "rounds": rounds, "scale": scale, "machines": records})


def to_markdown(machines: list[Machine], rounds: int, scale: float) -> str:
    """Returns a preamble, a table for each machine, and the reason for each missing figure."""
    lines = _preamble(machines, rounds, scale)
    for machine in machines:
        lines += ["", *_table(machine), *_means(machine)]
    notes = [
        f"- {name}, {workload}: {entry.status} ({entry.reason})"
        for workload, name, entry in all_entries(machines)
        if entry.reason
    ]
    if notes:
        lines += ["", *dict.fromkeys(notes)]
    return "\n".join(lines)


def _preamble(machines: list[Machine], rounds: int, scale: float) -> list[str]:
    versions = [entry.version for _, _, entry in all_entries(machines) if entry.version]
    versions.append(machines[0].version)
    lines = [
        f"{machines[0].name}; {platform.system()} {platform.machine()}; "
        f"Python {platform.python_version()}; {', '.join(dict.fromkeys(versions))}.",
        "",
        f"Milliseconds for lookup / step: medians over {counted(rounds, 'round')}.",
    ]
    if any(name == "jtbe" for _, name, _ in all_entries(machines)):
        lines += [
            "In brackets, how many times as long as jtbe: for the limit, jtbe's share of it.",
            "The share of copy bandwidth counts each distinct row once.",
        ]
    if scale != 1:
        lines.append(f"**Rows and batches are scaled by {scale:g}.**")
    return lines


def _table(machine: Machine) -> list[str]:
    header = ["Workload", *machine.comparisons[0].entries]
    if "jtbe" in header:
        header.append("jtbe's share of copy")
    rows = []
    for comparison in machine.comparisons:
        ours = comparison.entries.get("jtbe")
        row = [comparison.workload]
        row += [_times(entry, ours) for entry in comparison.entries.values()]
        if ours:
            row.append(_share(ours, comparison.traffic, machine.copy_bandwidth))
        rows.append(row)
    title = (
        f"On {counted(machine.cores, 'CPU core')} "
        f"(copy: {machine.copy_bandwidth / 1e9:,.1f} GB/s, read plus written):"
    )
    return [title, "", *table_lines(header, rows)]


def _means(machine: Machine) -> list[str]:
    """Returns a line on jtbe's lead over the faster peer, if all three ran every workload."""
    for comparison in machine.comparisons:
        for name in ("jtbe", "fbgemm", "torch"):
            if name not in comparison.entries or comparison.entries[name].status != "ok":
                return []
    means = []
    for op in OPERATIONS:
        ratios = []
        for comparison in machine.comparisons:
            entries = comparison.entries
            faster_peer = min(entries["fbgemm"].median(op), entries["torch"].median(op))
            ratios.append(faster_peer / entries["jtbe"].median(op))
        means.append(f"{op} {statistics.geometric_mean(ratios):.2f}x (least {min(ratios):.2f}x)")
    return ["", f"Against the faster of fbgemm and torch, geometric mean: {', '.join(means)}."]


def _times(entry: Entry, ours: Entry | None) -> str:
    """Returns a baseline's milliseconds, and their ratios to jtbe's."""
    if entry.status != "ok":
        return entry.status
    text = " / ".join(_three_digits(1e3 * entry.median(op)) for op in OPERATIONS)
    if ours and ours is not entry and ours.status == "ok":
        ratios = " / ".join(f"{entry.median(op) / ours.median(op):.2f}x" for op in OPERATIONS)
        text += f" ({ratios})"
    return text


def _share(ours: Entry, traffic: dict[str, float], bandwidth: float) -> str:
    """Returns the share of the copy bandwidth that each of jtbe's operations reaches."""
    if ours.status != "ok":
        return ours.status
    return " / ".join(f"{traffic[op] / ours.median(op) / bandwidth:.0%}" for op in OPERATIONS)


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
