"""The kinds of events: what each is called in a report, its symbol, and how grave it is."""

from dataclasses import dataclass
from typing import Literal

from halfstep.report.analysis.digests import Events, EventsOfKind

Tone = Literal["good", "live", "calm", "warn", "bad"]
"""How good or bad some news is. The style sheet has a colour for each."""


@dataclass(frozen=True)
class EventStyle:
    """How the events of one kind are shown."""

    symbol: str
    tone: Tone
    label: str


# The gravest first. Each has its own symbol, so that nothing rests on telling colours apart.
_STYLES = {
    "stop": EventStyle(symbol="■", tone="bad", label="stop"),
    "divergence": EventStyle(symbol="✕", tone="bad", label="divergence"),
    "alarm": EventStyle(symbol="!", tone="bad", label="alarm"),
    "worse": EventStyle(symbol="▾", tone="bad", label="worse than before"),
    "forgetting": EventStyle(symbol="↘", tone="bad", label="forgetting"),
    "warning": EventStyle(symbol="⚠", tone="warn", label="warning"),
    "left_out": EventStyle(symbol="◌", tone="warn", label="left out"),
    "data": EventStyle(symbol="●", tone="warn", label="bad data"),
    "memory": EventStyle(symbol="▲", tone="warn", label="out of memory"),
    "precision": EventStyle(symbol="◆", tone="warn", label="moved to fp32"),
    "checkpoint": EventStyle(symbol="□", tone="warn", label="checkpoint"),
    "spelling": EventStyle(symbol="≈", tone="warn", label="spelling"),
    "headroom": EventStyle(symbol="△", tone="calm", label="close to overflow"),
    "underflow": EventStyle(symbol="▽", tone="calm", label="underflow"),
    "overflow": EventStyle(symbol="▼", tone="calm", label="overflow"),
    "change": EventStyle(symbol="◇", tone="calm", label="changed setting"),
}
_ROUTINE_KINDS = ("trial", "speed", "weights", "reading", "note")


def style_of(kind: str) -> EventStyle:
    """Return how a kind is shown. One that is not known, such as a user's own, is a warning."""
    if kind in _STYLES:
        return _STYLES[kind]
    return EventStyle(symbol="○", tone="calm" if kind in _ROUTINE_KINDS else "warn", label=kind)


def notable(events: Events) -> dict[str, EventsOfKind]:
    """Return the events that are not routine, by kind: the gravest first, unknown kinds last."""
    known = [kind for kind in _STYLES if kind in events.by_kind]
    unknown = [kind for kind in events.by_kind if kind not in (*_STYLES, *_ROUTINE_KINDS)]
    return {kind: events.by_kind[kind] for kind in known + unknown}
