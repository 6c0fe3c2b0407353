"""Turns measurements into ranked advice, for the terminal, ``doctor`` and the report alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from halfstep.report.analysis import phrases, thresholds

_MAX_MODULES_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What is known about a model's training. A field that is left out draws no advice."""

    phase_shares: Mapping[str, float] = field(default_factory=dict)
    """The fraction of a step that each phase takes: data, transfer, update, saving or other."""
    padding_share: float | None = None
    """The fraction of the batches that is padding."""
    validation_share: float = 0.0
    """The fraction of the run's time that is spent validating."""
    slowdown: float = 1.0
    """How many times slower this is than the fastest earlier run of the model on this hardware."""
    changes_since: Sequence[str] = ()
    """What differs from that run, in phrases such as "torch was 2.6 and is 2.7"."""
    best_precision: str | None = None
    """The precision to recommend, from ``fastest_precision``."""
    speedup: float = 1.0
    """How many times as fast as fp32 ``best_precision`` is."""
    pins: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each precision, the modules that fail in it and have to run in fp32."""
    inaccurate_precisions: Sequence[str] = ()
    """The precisions whose gradient is further from fp32's than the tolerance."""
    headroom: Mapping[str, float] = field(default_factory=dict)
    """How many times each module's values could grow before they overflow fp16."""


class _Advice(NamedTuple):
    """A recommendation, with a guess at the fraction of the time that following it would save."""

    text: str
    gain: float = 0.0


class _PhaseRemedy(NamedTuple):
    """What to say about a slow phase, and how much of its time the remedy can remove."""

    template: str
    removable: float


_PHASE_REMEDIES = {
    "data": _PhaseRemedy(
        "Loading limits the speed: {share} of a step is spent waiting for data. Use more workers "
        "(--workers, or your loader's num_workers), raise --cache-size if the feature cache is "
        "full, or copy the audio to a local disk.",
        removable=1.0,
    ),
    "transfer": _PhaseRemedy(
        "Copying batches to the device takes {share} of a step. Send less data, or smaller dtypes.",
        removable=1.0,
    ),
    "saving": _PhaseRemedy(
        "Saving checkpoints takes {share} of a step. Save less often, or to a faster disk.",
        removable=1.0,
    ),
    "update": _PhaseRemedy(
        "The optimizer's update takes {share} of a step. Larger batches would spread its cost.",
        removable=0.5,
    ),
    "other": _PhaseRemedy(
        "Other work takes {share} of a step: replays of failed steps, checks, and waiting for "
        "other processes.",
        removable=0.5,
    ),
}


def advise(measurements: Measurements) -> list[str]:
    """Return what to do, in order of the time that it could save. Empty if all is well."""
    advice = [
        *_about_the_best_precision(measurements),
        *_about_wasted_time(measurements),
        *_about_a_slowdown(measurements),
        *_about_numerical_safety(measurements),
    ]
    advice.sort(key=lambda item: item.gain, reverse=True)
    return [item.text for item in advice]


def fastest_precision(seconds: Mapping[str, float]) -> str:
    """Choose among precisions that agree with fp32, given the seconds that a pass takes in each.

    They come in order of safety, fp32 first. A later one must beat the best before it by
    ``MIN_SPEEDUP``, so that the noise of a timing does not choose.

    >>> fastest_precision({"fp32": 1.0, "bf16": 0.99}), fastest_precision({"fp32": 1, "bf16": 0.9})
    ('fp32', 'bf16')
    >>> fastest_precision({"fp32": 2.0, "bf16": 1.0, "fp16": 0.99})
    'bf16'
    """
    best = next(iter(seconds), "fp32")
    for precision in seconds:
        if seconds[precision] * thresholds.MIN_SPEEDUP < seconds[best]:
            best = precision
    return best


def _about_the_best_precision(measurements: Measurements) -> Iterator[_Advice]:
    best = measurements.best_precision
    speedup = measurements.speedup
    if best == "fp32":
        yield _Advice("Stay in fp32 here: no other precision is both faster and accurate enough.")
    elif best is not None:
        text = f"Train in {best}: it runs {speedup:.2f} times as fast as fp32."
        yield _Advice(text, gain=1 - 1 / speedup)


def _about_wasted_time(measurements: Measurements) -> Iterator[_Advice]:
    for phase, remedy in _PHASE_REMEDIES.items():
        share = measurements.phase_shares.get(phase, 0.0)
        if share > thresholds.MAX_PHASE_SHARE[phase]:
            text = remedy.template.format(share=f"{share:.0%}")
            yield _Advice(text, gain=share * remedy.removable)

    padding = measurements.padding_share or 0.0
    if padding > thresholds.MAX_PADDING_SHARE:
        text = (
            f"{padding:.0%} of the batches is padding. Batch by duration, with clips of similar "
            "length together as in Stepper.batches, or lower --max-duration."
        )
        yield _Advice(text, gain=padding)

    validation = measurements.validation_share
    if validation > thresholds.MAX_VALIDATION_SHARE:
        text = f"Validation takes {validation:.0%} of the run. A smaller set would take less."
        yield _Advice(text, gain=validation)


def _about_a_slowdown(measurements: Measurements) -> Iterator[_Advice]:
    if measurements.changes_since:
        limit = thresholds.NOTABLE_SLOWDOWN
        changes = "; ".join(measurements.changes_since)
    else:
        limit = thresholds.NOTABLE_UNEXPLAINED_SLOWDOWN
        changes = "no version or setting has, so the machine may be busy"
    slowdown = measurements.slowdown
    if slowdown >= limit:
        text = (
            f"This run is {slowdown:.1f} times slower than an earlier one of the same model on "
            f"this hardware. What has changed: {changes}."
        )
        yield _Advice(text, gain=1 - 1 / slowdown)


def _about_numerical_safety(measurements: Measurements) -> Iterator[_Advice]:
    for precision, modules in measurements.pins.items():
        if modules:
            names = ", ".join(phrases.module(name) for name in modules)
            yield _Advice(f"In {precision}, keep {names} in fp32; halfstep does so by itself.")

    for precision in measurements.inaccurate_precisions:
        yield _Advice(f"Avoid {precision}: its gradient disagrees with fp32's.")

    headroom = measurements.headroom
    tight = [name for name in headroom if headroom[name] < thresholds.LOW_HEADROOM]
    if tight:
        tight.sort(key=headroom.__getitem__)
        names = ", ".join(phrases.module(name) for name in tight[:_MAX_MODULES_NAMED])
        yield _Advice(f"Prefer bf16 to fp16: there is little headroom before overflow in {names}.")
