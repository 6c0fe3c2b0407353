"""Where a run's time went, and what limited its speed, in words."""

from halfstep.report.analysis import phrases
from halfstep.report.analysis.record import Record
from halfstep.report.analysis.trial import trial_of

PHASES = {
    "forward": "forward",
    "backward": "backward",
    "update": "update",
    "data": "waiting for data",
    "transfer": "transfer",
    "saving": "saving",
    "other": "other",
}

# For each phase: the share of a step above which it is a limit, what it is, and what helps.
_LIMITS = {
    "data": (0.1, "Waiting for data", "Use more workers, a larger cache, or a local disk."),
    "saving": (0.1, "Saving", "Save less often, or to a faster disk."),
    "transfer": (0.1, "Copying batches to the device", "Send it less, or smaller types."),
    "update": (0.25, "The update", "Larger batches would spread its cost."),
    "other": (0.25, "Work outside the passes", "That is replays, checks and waiting for others."),
}
_MUCH_PADDING = 0.4
_MUCH_VALIDATION = 0.25


def step_seconds(run: Record) -> float:
    """The mean."""
    seconds = run.metrics.per_step.get("step_seconds")
    return seconds.total / seconds.count if seconds else 0.0


def audio_rate(run: Record) -> float:
    """Seconds of audio in a second of training, or 0 if the batches do not say."""
    seconds = run.metrics.total("step_seconds")
    return run.metrics.total("audio_seconds") / seconds if seconds > 0 else 0.0


def phase_shares(run: Record) -> dict[str, float]:
    seconds = {phase: max(run.metrics.total(f"{phase}_seconds"), 0) for phase in PHASES}
    if not (timed := sum(seconds.values())):
        return {}
    whole = max(run.metrics.total("step_seconds"), timed)
    return {phase: part / whole for phase, part in (seconds | {"other": whole - timed}).items()}


def validation_share(run: Record) -> float:
    wall = run.summary.wall_seconds
    return run.summary.validation_seconds / wall if wall else 0.0


def findings(run: Record) -> list[str]:
    if not step_seconds(run):
        return ["No step has been timed yet."]
    shares, found = phase_shares(run), []
    for phase in sorted(shares, key=shares.__getitem__, reverse=True):
        if phase in _LIMITS and shares[phase] > _LIMITS[phase][0]:
            _, what, remedy = _LIMITS[phase]
            found.append(f"{what} took {phrases.share(shares[phase])} of a step. {remedy}")
    if (passes := shares.get("forward", 0) + shares.get("backward", 0)) > 0.5:
        found.insert(0, f"The model's own arithmetic: its two passes took {passes:.0%} of a step.")
    elif shares and not found:
        found.append(f"No one thing. The model's two passes took {passes:.0%} of a step.")
    if (share := validation_share(run)) > _MUCH_VALIDATION:
        found.append(f"Validation took {share:.0%} of the run. A smaller set would take less.")
    if (share := run.summary.padding_share) > _MUCH_PADDING:
        found.append(f"{share:.0%} of the batches was padding. A lower --max-duration cuts that.")
    found += [*_precision(run), *dict.fromkeys(event.message for event in run.events.of("speed"))]
    return found or [f"A step took {phrases.duration(step_seconds(run))}."]


def _precision(run: Record) -> list[str]:
    if (trial := trial_of(run)) is None or trial.chosen != run.precision:
        return []
    if trial.chosen == "fp32":
        return ["It ran in fp32: no other precision was both clearly faster and accurate here."]
    if speedup := trial.speedup(trial.chosen):
        return [f"It ran in {trial.chosen}, which measured {speedup:.2f} times as fast as fp32."]
    return [f"It ran in {trial.chosen}, which the trial chose."]
