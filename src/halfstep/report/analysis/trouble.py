"""What went wrong in a run and what was done about it, in words."""

from typing import NamedTuple

from halfstep.report.analysis import event_kinds, phrases, quality
from halfstep.report.analysis.digests import EventsOfKind
from halfstep.report.analysis.event_kinds import Tone
from halfstep.report.analysis.phrases import counted, times
from halfstep.report.analysis.record import Record

_MAX_NAMES = 3
_GRAVEST_FIRST = ("bad", "warn", "calm")


class Problem(NamedTuple):
    """A sentence about something that went wrong, and how grave that is."""

    tone: Tone
    text: str


def problems(run: Record) -> list[Problem]:
    """Sum up all that went wrong in the run, the gravest first."""
    result = []
    cause = ""
    if run.state == "failed":
        cause = run.summary.cause or run.fatal_message
    if cause:
        result.append(Problem("bad", cause))

    for kind, events in event_kinds.notable(run.events).items():
        tone = event_kinds.style_of(kind).tone
        result += [Problem(tone, text) for text in _describe(run, kind, events) if text != cause]

    regression = quality.regression_of(run)
    if regression and "worse" not in run.events.by_kind:  # of an earlier release, or unfinished
        result.append(Problem("bad", f"The model is worse than before training: {regression}."))
    loss = run.metrics.per_step.get("loss")
    if loss is not None and loss.not_finite:
        steps = counted(loss.not_finite, "step")
        result.append(Problem("warn", f"The loss was not finite at {steps}."))
    if run.left_out.count:
        utterances = counted(run.left_out.count, "utterance")
        text = f"Left out of training: {utterances} that could not be used."
        result.append(Problem("warn", text))
    return sorted(result, key=lambda problem: _GRAVEST_FIRST.index(problem.tone))


def decisions(run: Record) -> list[str]:
    """Return how the data was read, and what else was decided for the user before training."""
    return [event.message for kind in ("reading", "note") for event in run.events.of(kind)]


def _describe(run: Record, kind: str, events: EventsOfKind) -> list[str]:
    """Sum up the events of one kind in a sentence or two."""
    count = len(events.steps)
    if kind == "overflow":
        return [
            f"The gradients overflowed {times(count)}, as is usual in fp16. Each time the batch "
            "was run again at a lower loss scale, so none was lost."
        ]
    if kind == "data" and events.examples:
        names = phrases.listed(sorted(events.examples), at_most=_MAX_NAMES)
        return [f"Bad data turned up {times(count)}, in {names}. Training went on without it."]
    if kind == "left_out" and run.left_out.count:
        return []  # that list has them all
    if kind in ("warning", "left_out", "alarm", "change"):  # each of which has a cause of its own
        return _each_message(events)
    if kind == "precision":
        return _describe_pins(run) + [event.message for event in run.events.precision_changes()]

    newest = events.kept[-1].message
    ended_the_run = newest == run.fatal_message
    if kind == "divergence" and count > 1 and ended_the_run:
        previous = events.kept[-2]
        return [f"Earlier, at step {previous.step:,}: {previous.message}", newest]
    if count == 1 or ended_the_run:
        return [newest]
    label = phrases.capital(event_kinds.style_of(kind).label)
    return [f"{label}, {times(count)}. The last: {newest}"]


def _each_message(events: EventsOfKind) -> list[str]:
    messages = list(dict.fromkeys(event.message for event in events.kept))
    unseen = len(events.steps) - len(events.kept)
    if unseen:
        messages.append(f"{counted(unseen, 'other')} can be read in events.jsonl.")
    return messages


def _describe_pins(run: Record) -> list[str]:
    if not run.events.pins:
        return []
    modules = phrases.listed([phrases.module(name) for name in run.events.pins], at_most=_MAX_NAMES)
    return [
        f"Half precision failed in {modules}, now pinned to fp32: that part runs in fp32, and the "
        "rest of the model stays in half precision."
    ]
