"""The command that draws runs as a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from tyro.conf import Positional

from halfstep.cli.common import require


@dataclass(frozen=True)
class Report:
    """Write one HTML page about a run, or one that compares several."""

    runs: Annotated[Positional[tuple[Path, ...]], tyro.conf.arg(metavar="RUN...")]
    """Folders of 'halfstep train', of a Stepper or of a study. They may still be training."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """By default report.html in the run's folder, or for several runs comparison.html here."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.report.html import page

        require(self.runs, "a run folder, or several to compare")
        runs = [run for given in self.runs for run in _runs_in(given)]
        print(page.write(runs, self.out))


def _runs_in(folder: Path) -> list[Path]:
    return sorted(log.parent for log in folder.glob("*-seed-*/metrics.jsonl")) or [folder]
