"""The events one by one, and the utterances that were left out."""

from halfstep.logs.journal import EVENTS
from halfstep.report.analysis import phrases, trouble
from halfstep.report.analysis.record import Record
from halfstep.report.html.markup import Html, card, grid, note, table, tag

_UNFOLDED_ROWS = 12


def section(run: Record) -> Html | None:
    return grid([_events(run), _left_out(run)])


def _events(run: Record) -> Html | None:
    kinds = [kind for name, kind in run.events.kinds.items() if name not in ("trial", "speed")]
    rows = []
    for event in sorted((e for kind in kinds for e in kind.kept), key=lambda event: event.step):
        look = trouble.look_of(event.kind)
        label = tag("span.kind", tag(f"b.{look.tone}", look.symbol), look.label)
        rows.append((label, f"step {event.step:,}", event.message))
    if not rows:
        return None
    count = sum(len(kind.steps) for kind in kinds)
    cut = f"These are the first and last of each kind. {EVENTS} has all {count:,}."
    listing = table(("Kind", "When", "What happened"), rows, "prose")
    rest = note(cut) if count > len(rows) else None
    is_open = "" if len(rows) <= _UNFOLDED_ROWS else None
    summary = tag("summary", phrases.counted(count, "event"))
    return tag("details.card.wide", summary, listing, rest, open=is_open)


def _left_out(run: Record) -> Html | None:
    if not (count := run.left_out.count):
        return None
    rows = [(tag("code", name), cause) for name, cause in run.left_out.first]
    rest = note(f"left_out.jsonl has all {count:,}.") if count > len(rows) else None
    title = f"{phrases.counted(count, 'utterance')} left out"
    return card(title, table(("Utterance", "Cause"), rows, "prose"), rest, style="wide")
