"""``report.html``: one file that needs nothing else, about one run or several."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from halfstep.report.analysis.record import Reader, Record, require_run
from halfstep.report.html.markup import Content, Html, tag
from halfstep.report.html.script import SCRIPT
from halfstep.report.html.sections import (
    comparison,
    curves,
    events,
    precision,
    samples,
    setup,
    timing,
    transcripts,
    verdict,
)
from halfstep.report.html.style import STYLE
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.version import VERSION

FILE = "report.html"
COMPARISON = "comparison.html"

_SIGNATURE = tag("meta", name="generator", content="halfstep")
# A second line of defence: the browser fetches nothing, and runs no script but this one.
_POLICY = (
    "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'; "
    f"script-src 'sha256-{base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()}'"
)


def of_run(run: Record, reloads: bool = False) -> bytes:
    """With ``reloads``, a browser that shows the page picks up its next version by itself."""
    about = " · ".join(filter(None, (run.recipe, str(run.options.get("preset") or ""))))
    top = [
        tag("p.about", tag("b", run.name), about and tag("span", about), verdict.badge(run)),
        tag("h1", verdict.headline(run)),
        tag("p.standing", verdict.standing(run)),
        verdict.figures(run),
        verdict.answers(run),
    ]
    sections: dict[str, Content] = {
        "Curves": curves.section(run),
        "Events": events.section(run),
        "Precision": precision.section(run),
        "Time": timing.section(run),
        "Transcripts": transcripts.section(run),
        "Samples": samples.section(run),
        "Setup": setup.section(run),
    }
    return _document(run.name, top, sections, reloads)


def of_runs(runs: Sequence[Record]) -> bytes:
    top = [
        tag("p.about", tag("b", f"{len(runs)} runs compared")),
        tag("h1", comparison.headline(runs)),
        tag("p.standing", comparison.standing(runs)),
        comparison.overview(runs),
    ]
    sections: dict[str, Content] = {
        "Curves": comparison.all_curves(runs),
        "Time": comparison.times(runs),
        "Differences": comparison.differences(runs),
        "Verdicts": comparison.verdicts(runs),
    }
    return _document(", ".join(run.name for run in runs), top, sections, reloads=False)


def _document(title: str, top: Content, sections: Mapping[str, Content], reloads: bool) -> bytes:
    shown = {name: content for name, content in sections.items() if content}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        _SIGNATURE,
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · halfstep"),
        tag("style", Html(STYLE)),
    )
    links = (tag("a", name, href=f"#{name.lower()}") for name in shown)
    parts = (tag("section", tag("h2", name), part, id=name.lower()) for name, part in shown.items())
    body = tag(
        "body",
        tag("nav", tag("div", tag("a.brand", "halfstep", href="#"), links)),
        tag("main", tag("header", top), parts, tag("footer", f"Drawn by halfstep {VERSION}.")),
        tag("script", Html(SCRIPT)),
        data_reloads="" if reloads else None,
    )
    # A path that is not valid Unicode holds lone surrogates.
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode(errors="replace")


def write(folders: Sequence[Path], out: Path | None) -> Path:
    """``halfstep report``. Gives the file that it wrote."""
    for folder in folders:
        require_run(folder)
    distinct = list(dict.fromkeys(folder.resolve() for folder in folders))
    out = out or (folders[0] / FILE if len(distinct) == 1 else Path(COMPARISON))
    try:
        _require_replaceable(out)
        runs = [Reader(*pair).read() for pair in zip(distinct, _names(distinct), strict=True)]
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    files.write_output(out, of_run(runs[0]) if len(runs) == 1 else of_runs(runs))
    return out


def _require_replaceable(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            if (start := file.read(1024)) and _SIGNATURE.encode() not in start:
                raise UsageError(f"{out} exists, and is not a report. Give another --out.")
    elif out.exists():
        raise UsageError(f"{out} is not a file. Give --out a name such as {FILE}.")


def _names(folders: Sequence[Path]) -> list[str]:
    """As few of the paths' last parts as tell them all apart."""
    for depth in range(1, max(len(folder.parts) for folder in folders) + 1):
        names = [Path(*folder.parts[-depth:]).as_posix() for folder in folders]
        if len(set(names)) == len(names):
            break
    return names
