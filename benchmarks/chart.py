"""Draws the steps of one machine's races."""

from pathlib import Path

from report import Machine

LABELS = {"jtbe": "jtbe", "fbgemm": "FBGEMM", "torch": "PyTorch", "jax": "plain JAX"}
COLOURS = {"jtbe": "#0b6bcb", "fbgemm": "#e08a1e", "torch": "#8a8f98", "jax": "#c9ccd1"}


def draw(machine: Machine, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2), layout="constrained")
    panels = figure.subplots(1, len(machine.races), sharey=True, squeeze=False)[0]
    for panel, race in zip(panels, machine.races, strict=True):
        names = [name for name in race.entries if name in LABELS]
        rates = [
            1 / entry.median("step") if (entry := race.entries[name]).status == "ok" else 0
            for name in names
        ]
        bars = panel.barh([LABELS[n] for n in names], rates, color=[COLOURS[n] for n in names])
        panel.bar_label(bars, fmt=lambda x: f"{x:.{int(x < 10)}f}" if x else "-", padding=2)
        panel.set(title=race.workload, xticks=[], xlim=(0, 1.3 * max([*rates, 1e-9])))
        panel.yaxis.set_inverted(True)
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    cores = f"{machine.cores} core{'s' * (machine.cores > 1)}"
    figure.suptitle(f"Training steps a second, on {cores}: {machine.name}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
