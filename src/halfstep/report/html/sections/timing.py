"""Time by phase, padding, and the length of a step over the run."""

from halfstep.report.analysis import phrases, speed
from halfstep.report.analysis.record import Record
from halfstep.report.html.chart import chart, swatch
from halfstep.report.html.markup import Html, card, facts, grid, table, tag
from halfstep.report.html.sections.curves import curve

_COLOURS = dict(zip(speed.PHASE_LABELS, (0, 5, 2, 1, 4, 3, 7), strict=True))


def phase_bar(run: Record) -> Html:
    parts = (
        tag(
            f"i.c{_COLOURS[phase]}",
            style=f"width:{share:.2%}",
            title=f"{speed.PHASE_LABELS[phase]}: {phrases.share(share)}",
        )
        for phase, share in speed.phase_shares(run).items()
    )
    return tag("div.bar", parts)


def phase_key(phase: str) -> Html:
    return tag("span", swatch(_COLOURS[phase]), speed.PHASE_LABELS[phase])


def section(run: Record) -> Html | None:
    if not (seconds := speed.step_seconds(run)):
        return None
    rows = [
        (phase_key(phase), phrases.duration(round(share * seconds, 4)), phrases.share(share))
        for phase, share in speed.phase_shares(run).items()
    ]
    phases = table(("Phase", "Time", "Share"), rows, "figures")
    summary, validating = run.summary, speed.validation_share(run)
    padding = f"{phrases.share(summary.padding_share)} of the batches"
    audio, wall = run.metrics.total("audio_seconds"), summary.wall_seconds
    totals = [
        ("Padding", padding if summary.padding_steps else "not recorded"),
        ("Audio trained on", phrases.duration(audio) if audio else ""),
        ("Time in the loop", phrases.duration(wall) if wall else ""),
        ("Validation", f"{phrases.share(validating)} of that" if validating else ""),
    ]
    title = f"A step of {phrases.duration(seconds)}"
    return grid(
        [
            card(title, phase_bar(run), phases) if rows else None,
            chart("Seconds a step", curve(run, "step_seconds"), last=run.metrics.step),
            card(None, facts(totals), style="wide"),
        ]
    )
