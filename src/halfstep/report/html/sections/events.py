"""The events one by one, and the utterances that were left out."""

from dataclasses import dataclass
from typing import NamedTuple

from halfstep.report.analysis.digests import LeftOut
from halfstep.report.analysis.event_kinds import EventStyle, style_of
from halfstep.report.analysis.record import Record

_SHOWN_ELSEWHERE = ("trial", "speed", "reading", "note", "left_out")


class EventRow(NamedTuple):
    """One event in the table."""

    style: EventStyle
    step: int
    message: str


@dataclass(frozen=True, kw_only=True)
class EventsView:
    """The section "Events"."""

    rows: list[EventRow]
    """The first and last few of each kind, by step."""
    count: int
    """How many there are in the log."""
    left_out: LeftOut


def view(run: Record) -> EventsView | None:
    """Return the section, unless the run has neither events nor unusable utterances."""
    rows = []
    count = 0
    for kind, events in run.events.by_kind.items():
        if kind not in _SHOWN_ELSEWHERE:
            rows += [EventRow(style_of(kind), event.step, event.message) for event in events.kept]
            count += len(events.steps)
    if not rows and not run.left_out.count:
        return None
    rows.sort(key=lambda row: row.step)
    return EventsView(rows=rows, count=count, left_out=run.left_out)
