"""The marks that show a run's events on its charts."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from halfstep.report.analysis import event_kinds
from halfstep.report.analysis.digests import EventsOfKind
from halfstep.report.analysis.event_kinds import EventStyle
from halfstep.report.analysis.record import Record

_MARKS_ACROSS = 30
"""How many marks of one kind fit side by side on a chart."""


@dataclass(frozen=True)
class Mark:
    """An event, or several of one kind that are close together."""

    step: int
    style: EventStyle
    text: str
    """What the reader sees on pointing at it."""


def marks_of(run: Record, kinds: Collection[str] | None = None) -> list[Mark]:
    """Return marks for the run's notable events, of the given kinds or of all."""
    marks = []
    # The gravest are drawn last, so that they are on top.
    for kind, events in reversed(event_kinds.notable(run.events).items()):
        if kinds is None or kind in kinds:
            marks += _marks_of_kind(events, event_kinds.style_of(kind), run.metrics.step)
    return marks


def _marks_of_kind(events: EventsOfKind, style: EventStyle, last_step: int) -> list[Mark]:
    """Make the marks of one kind. Events that would be drawn on top of one another share one."""
    steps_by_slot: dict[int, list[int]] = defaultdict(list)
    for step in events.steps:
        slot = step * _MARKS_ACROSS // max(last_step, 1)
        steps_by_slot[slot].append(step)

    messages = {event.step: event.message for event in events.kept}
    marks = []
    for step, *other_steps in steps_by_slot.values():
        text = f"Step {step:,}: {messages.get(step, style.label)}"
        if other_steps:
            text += f" (and {len(other_steps):,} more by step {max(other_steps):,})"
        marks.append(Mark(step=step, style=style, text=text))
    return marks
