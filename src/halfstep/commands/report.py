"""``halfstep report``."""

from dataclasses import dataclass
from pathlib import Path

from halfstep.commands.shared.command import Command, Invocation, require
from halfstep.runtime.flags import argument, flag


@dataclass(frozen=True, kw_only=True)
class Report(Command):
    """Write one HTML page about a run, or one that compares several."""

    name = "report"

    runs: tuple[Path, ...] = argument(
        "RUN...",
        help="Folders of 'halfstep train', of a Stepper or of a study. They may still be training.",
    )
    out: Path | None = flag(
        None,
        help="By default report.html in the run's folder, or comparison.html for several runs.",
        metavar="FILE",
    )

    def run(self, invocation: Invocation) -> None:
        """Write the page, and print its path."""
        from halfstep.report.html import page

        require(self.runs, "a run folder, or several to compare")
        runs = [run for folder in self.runs for run in _runs_in(folder)]
        print(page.write(runs, self.out))


def _runs_in(folder: Path) -> list[Path]:
    """Give the runs of a study's folder, or else the folder itself."""
    return sorted(log.parent for log in folder.glob("*-seed-*/metrics.jsonl")) or [folder]
