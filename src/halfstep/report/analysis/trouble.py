"""What went wrong in a run and what was done about it: in words, and as marks on its curves."""

from dataclasses import dataclass

from halfstep.report.analysis import phrases
from halfstep.report.analysis.digests import Kind
from halfstep.report.analysis.phrases import counted, times
from halfstep.report.analysis.record import Record
from halfstep.report.html.chart import Mark

_MARKS_ACROSS = 30


@dataclass(frozen=True)
class Look:
    symbol: str
    tone: str
    label: str


# The gravest first. Each has its own symbol, so that nothing rests on telling colours apart.
_LOOKS = {
    "stop": Look("■", "bad", "stop"),
    "divergence": Look("✕", "bad", "divergence"),
    "alarm": Look("!", "bad", "alarm"),
    "data": Look("●", "warn", "bad data"),
    "memory": Look("▲", "warn", "out of memory"),
    "precision": Look("◆", "warn", "moved to fp32"),
    "checkpoint": Look("□", "warn", "checkpoint"),
    "headroom": Look("△", "calm", "little headroom"),
    "underflow": Look("▽", "calm", "underflow"),
    "overflow": Look("▼", "calm", "overflow"),
    "change": Look("◇", "calm", "changed setting"),
}
_ROUTINE = ("trial", "speed", "weights")


def look_of(kind: str) -> Look:
    return _LOOKS.get(kind) or Look("○", "calm" if kind in _ROUTINE else "warn", kind)


def _notable(run: Record) -> dict[str, Kind]:
    kinds = run.events.kinds
    return {name: kinds[name] for name in (*_LOOKS, *kinds) if name in kinds.keys() - _ROUTINE}


def marks(run: Record, *only: str) -> list[Mark]:
    """Events of a kind that would be drawn on top of one another share a mark."""
    found = []
    for name, kind in reversed(_notable(run).items()):  # the gravest are drawn last, on top
        if only and name not in only:
            continue
        look, messages = look_of(name), {event.step: event.message for event in kind.kept}
        near: dict[int, list[int]] = {}
        for step in kind.steps:
            near.setdefault(step * _MARKS_ACROSS // max(run.metrics.step, 1), []).append(step)
        for step, *others in near.values():
            more = f" (and {len(others):,} more by step {max(others):,})" if others else ""
            text = f"Step {step:,}: {messages.get(step, look.label)}{more}"
            found.append(Mark(step, look.symbol, look.tone, look.label, text))
    return found


def findings(run: Record) -> list[tuple[str, str]]:
    """Tones and sentences, the gravest first."""
    cause = (run.summary.cause or run.fatal_message) if run.state == "failed" else ""
    found = [("bad", cause)] if cause else []
    for name, kind in _notable(run).items():
        found += [(look_of(name).tone, text) for text in _told(run, name, kind) if text != cause]
    if (loss := run.metrics.per_step.get("loss")) is not None and loss.missing:
        found.append(("warn", f"The loss was not finite at {counted(loss.missing, 'step')}."))
    if count := run.left_out.count:
        left = f"Left out before training: {counted(count, 'utterance')} that could not be used."
        found.append(("warn", left))
    return found


def _told(run: Record, name: str, kind: Kind) -> list[str]:
    count, newest = len(kind.steps), kind.kept[-1].message
    if name == "overflow":
        return [
            f"The gradients overflowed {times(count)}, as is usual in fp16. Each time the batch "
            "was replayed at a lower loss scale, so none was lost."
        ]
    if name == "data" and kind.examples:
        names = phrases.listed(sorted(kind.examples), most=3)
        return [f"Bad data turned up {times(count)}, in {names}. Training went on without it."]
    if name == "precision":
        pins = phrases.listed([phrases.module(pin) for pin in run.events.pins], most=3)
        pinned = [f"Half precision failed in {pins}, now pinned to fp32."] if pins else []
        return pinned + [event.message for event in kind.kept if "module" not in event.details]
    if name == "divergence" and count > 1 and newest == run.fatal_message:
        return [f"Earlier, at step {kind.kept[-2].step:,}: {kind.kept[-2].message}", newest]
    if count == 1 or newest == run.fatal_message:
        return [newest]
    return [f"{phrases.capital(look_of(name).label)}, {times(count)}. The last: {newest}"]
