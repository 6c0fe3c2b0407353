"""Where a run's time went, and what limited its speed, in words."""

from halfstep.report.analysis import adviser, phrases
from halfstep.report.analysis.record import Record
from halfstep.report.analysis.trial import trial_of

PHASE_LABELS = {
    "forward": "forward",
    "backward": "backward",
    "graph": "forward and backward in a CUDA graph",
    "update": "update",
    "data": "waiting for data",
    "transfer": "transfer",
    "saving": "saving",
    "other": "other",
}
"""The phases of a step, in the order in which they are shown."""

_COMPUTE_BOUND_SHARE = 0.5


def step_seconds(run: Record) -> float:
    """Return the mean length of a step, or 0 if none has been timed."""
    seconds = run.metrics.per_step.get("step_seconds")
    return seconds.total / seconds.count if seconds else 0.0


def audio_rate(run: Record) -> float:
    """Return the seconds of audio in a second of training, or 0 if the batches do not say."""
    seconds = run.metrics.total("step_seconds")
    return run.metrics.total("audio_seconds") / seconds if seconds > 0 else 0.0


def phase_shares(run: Record) -> dict[str, float]:
    """Return each phase's fraction of the time in steps. Empty if no phase has been timed."""
    seconds = {phase: max(run.metrics.total(f"{phase}_seconds"), 0) for phase in PHASE_LABELS}
    if not seconds["graph"]:
        del seconds["graph"]
    timed_seconds = sum(seconds.values())
    if not timed_seconds:
        return {}
    total_seconds = max(run.metrics.total("step_seconds"), timed_seconds)
    seconds["other"] = total_seconds - timed_seconds
    return {phase: part / total_seconds for phase, part in seconds.items()}


def validation_share(run: Record) -> float:
    """Return the fraction of the training loop's time that was spent validating."""
    wall_seconds = run.summary.wall_seconds
    return run.summary.validation_seconds / wall_seconds if wall_seconds else 0.0


def speed_messages(run: Record) -> list[str]:
    """Return what the run itself said about its speed, without repeats."""
    return list(dict.fromkeys(event.message for event in run.events.of("speed")))


def findings(run: Record) -> list[str]:
    """Say what limited the run's speed, and what would help."""
    if not step_seconds(run):
        return ["No step has been timed yet."]
    shares = phase_shares(run)
    measurements = adviser.Measurements(
        phase_shares=shares,
        padding_share=run.summary.padding_share,
        validation_share=validation_share(run),
    )
    advice = adviser.advise(measurements)

    sentences = []
    compute_share = sum(shares.get(phase, 0) for phase in ("forward", "backward", "graph"))
    passes = f"forward and backward took {compute_share:.0%} of a step"
    if compute_share > _COMPUTE_BOUND_SHARE:
        sentences.append(f"The model's own arithmetic: {passes}.")
    elif shares and not advice:
        sentences.append(f"No single cause: {passes}.")
    sentences += advice
    warnings = [text for text in run.summary.speed_warnings if text not in advice]
    sentences += [f"After the first steps: {text}" for text in warnings]
    sentences += _about_the_precision(run)
    sentences += speed_messages(run)
    return sentences or [f"A step took {phrases.duration(step_seconds(run))}."]


def _about_the_precision(run: Record) -> list[str]:
    trial = trial_of(run)
    if trial is None or trial.chosen != run.precision:
        return []
    if trial.chosen == "fp32":
        return ["It ran in fp32: no other precision was both clearly faster and accurate here."]
    speedup = trial.speedup(trial.chosen)
    if speedup:
        return [f"It ran in {trial.chosen}, which measured {speedup:.2f} times as fast as fp32."]
    return [f"It ran in {trial.chosen}, which halfstep chose by trying the precisions."]
