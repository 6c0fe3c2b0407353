"""The README's plot of WER against minutes. ``recorded`` has the curves that it shows."""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from time_to_accuracy import curves
from time_to_accuracy.jobs import JOBS

_OUR_COLOURS = ("#0b5cad", "#3fa7d6", "#1b9e77")
_PEER_COLOURS = ("#e6c229", "#e0892b", "#b3321e", "#8c564b", "#c77cb5")
_HIGHEST_WER = 100


def draw(folder: Path, out: Path) -> None:
    """Draw a panel for each job that has curves in the folder, with a line for each run."""
    names = [name for name in JOBS if any(folder.glob(f"{name}-*.json"))]
    figure = Figure(figsize=(4 * len(names), 3.4), layout="constrained")
    [panels] = figure.subplots(ncols=len(names), squeeze=False)
    for panel, name in zip(panels, names, strict=True):
        _draw_job(panel, name, folder)
    panels[0].set_ylabel("development WER, %")
    figure.savefig(out, dpi=110)


def _draw_job(panel: Axes, name: str, folder: Path) -> None:
    job = JOBS[name]
    ours = zip(job.ours, _OUR_COLOURS, strict=False)
    peers = zip(job.peer_runners(), _PEER_COLOURS, strict=False)
    for runner, colour in (*ours, *peers):
        stored = curves.path_of(folder, name, runner)
        if stored.exists():
            minutes, wers = zip(*curves.read(stored), strict=True)
            panel.plot(minutes, wers, marker=".", color=colour, label=runner.name)
    panel.axhline(job.target_wer, color="grey", linestyle=":", linewidth=1)
    panel.set_ylim(0, min(panel.get_ylim()[1], _HIGHEST_WER))
    panel.set_xlim(left=0)
    panel.set_title(f"{name} on {job.corpus}")
    panel.set_xlabel("minutes from the command, on one core")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, fontsize="small")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Plot the curves that --curves has kept.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    draw(**vars(parser.parse_args()))
