"""Draws a bar chart of the training benchmark."""

from pathlib import Path

from against_peers.report import Entry, Machine
from common.markdown import counted

LABELS = {"jtbe": "jtbe", "fbgemm": "FBGEMM", "torch": "PyTorch", "jax": "plain JAX"}
COLOURS = {"jtbe": "#0b6bcb", "fbgemm": "#e08a1e", "torch": "#8a8f98", "jax": "#c9ccd1"}


def _steps_per_second(entry: Entry) -> float:
    return 1 / entry.median("step") if entry.status == "ok" else 0


def _bar_label(rate: float) -> str:
    if rate == 0:
        return "-"
    return f"{rate:.1f}" if rate < 10 else f"{rate:.0f}"


def draw(machine: Machine, path: Path) -> None:
    """Draws each baseline's steps per second, with a panel for each workload."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2), layout="constrained")
    panels = figure.subplots(1, len(machine.comparisons), sharey=True, squeeze=False)[0]
    for panel, comparison in zip(panels, machine.comparisons, strict=True):
        names = [name for name in comparison.entries if name in LABELS]
        rates = [_steps_per_second(comparison.entries[name]) for name in names]
        bars = panel.barh([LABELS[n] for n in names], rates, color=[COLOURS[n] for n in names])
        panel.bar_label(bars, fmt=_bar_label, padding=2)
        panel.set(title=comparison.workload, xticks=[], xlim=(0, 1.3 * max([*rates, 1e-9])))
        panel.yaxis.set_inverted(True)
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    cores = counted(machine.cores, "core")
    figure.suptitle(f"Training steps a second, on {cores}: {machine.name}")
    # With no date and a fixed salt, the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
