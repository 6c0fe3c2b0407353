"""``report.html``: one file that needs nothing else, about one run or several."""

from collections.abc import Sequence
from pathlib import Path

from halfstep.report.analysis.record import Reader, Record, require_run
from halfstep.report.html.rendering import Section, render
from halfstep.report.html.sections import (
    comparison,
    curves,
    events,
    forgetting,
    precision,
    samples,
    setup,
    timing,
    transcripts,
    verdict,
)
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files

FILE = "report.html"
COMPARISON_FILE = "comparison.html"

_SIGNATURE = b'<meta name="generator" content="halfstep">'
"""Every report has this near its start, which tells it from a file that must not be replaced."""
_SIGNATURE_WITHIN_BYTES = 1024


def of_run(run: Record, reloads: bool = False) -> bytes:
    """Return the page about one run. With ``reloads``, a browser picks up its next version."""
    header = Section(run.name, "run/header.html", verdict.header(run))
    sections = [
        Section("Gained and lost", "run/forgetting.html", forgetting.view(run)),
        Section("Curves", "charts.html", curves.view(run)),
        Section("Events", "run/events.html", events.view(run)),
        Section("Precision", "run/precision.html", precision.view(run)),
        Section("Time", "run/timing.html", timing.view(run)),
        Section("Transcripts", "run/transcripts.html", transcripts.view(run)),
        Section("Samples", "run/samples.html", samples.view(run)),
        Section("Setup", "run/setup.html", setup.view(run)),
    ]
    return render(header, sections, reloads=reloads)


def of_runs(runs: Sequence[Record]) -> bytes:
    """Return the page that compares several runs."""
    title = ", ".join(run.name for run in runs)
    header = Section(title, "comparison/header.html", comparison.header(runs))
    sections = [
        Section("Curves", "charts.html", curves.overlaid_view(runs)),
        Section("Time", "comparison/timing.html", comparison.timings(runs)),
        Section("Differences", "comparison/differences.html", comparison.differences(runs)),
        Section("Summaries", "comparison/verdicts.html", comparison.verdicts(runs)),
    ]
    return render(header, sections, reloads=False)


def write(folders: Sequence[Path], out: Path | None) -> Path:
    """Write the page about the runs in these folders, as ``halfstep report``. Return its path."""
    for folder in folders:
        require_run(folder)
    distinct_folders = list(dict.fromkeys(folder.resolve() for folder in folders))
    is_comparison = len(distinct_folders) > 1
    if out is None:
        out = Path(COMPARISON_FILE) if is_comparison else folders[0] / FILE

    names = _distinct_names(distinct_folders)
    try:
        _require_replaceable(out)
        runs = [Reader(folder, name).read() for folder, name in names.items()]
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    files.write_output(out, of_runs(runs) if is_comparison else of_run(runs[0]))
    return out


def _require_replaceable(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise UsageError(f"{out} is not a file. Give --out a name such as {FILE}.")
    with out.open("rb") as file:
        start = file.read(_SIGNATURE_WITHIN_BYTES)
    if start and _SIGNATURE not in start:
        raise UsageError(f"{out} exists, and is not a report. Give another --out.")


def _distinct_names(folders: Sequence[Path]) -> dict[Path, str]:
    """Name each folder by as few of its path's last parts as tell them all apart."""
    max_depth = max(len(folder.parts) for folder in folders)
    for depth in range(1, max_depth + 1):
        names = {folder: Path(*folder.parts[-depth:]).as_posix() for folder in folders}
        if len(set(names.values())) == len(folders):
            break
    return names
