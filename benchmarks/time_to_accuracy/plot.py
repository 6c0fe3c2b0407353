"""The README's plot of WER against minutes."""

from pathlib import Path

from matplotlib.figure import Figure

from time_to_accuracy.curves import Curve
from time_to_accuracy.jobs import JOBS

_OUR_COLOURS = ("#0b5cad", "#3fa7d6")
_PEER_COLOURS = ("#b3541e", "#e0a458", "#8c8c8c")
_TOP_OVER_TARGET = 3


def draw(results: dict[str, dict[str, Curve]], out: Path) -> None:
    """Draw a panel for each job, with a line for each of its runs."""
    figure = Figure(figsize=(4 * len(results), 3.4), layout="constrained")
    [panels] = figure.subplots(ncols=len(results), squeeze=False)
    for panel, (name, by_runner) in zip(panels, results.items(), strict=True):
        job = JOBS[name]
        colours = (*_OUR_COLOURS[: len(job.ours)], *_PEER_COLOURS)
        for (runner, curve), colour in zip(by_runner.items(), colours, strict=False):
            minutes, wers = zip(*curve, strict=True)
            panel.plot(minutes, wers, marker=".", color=colour, label=runner)
        panel.axhline(job.target_wer, color="grey", linestyle=":", linewidth=1)
        highest = max(point.wer for curve in by_runner.values() for point in curve)
        panel.set_ylim(0, min(1.1 * highest, _TOP_OVER_TARGET * job.target_wer))
        panel.set_xlim(left=0)
        panel.set_title(f"{name} on {job.corpus}")
        panel.set_xlabel("minutes from the command, on one core")
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(frameon=False, fontsize="small")
    panels[0].set_ylabel("development WER, %")
    figure.savefig(out, dpi=110)
