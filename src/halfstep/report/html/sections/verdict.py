"""The top of a report: how far the run is, how good it is, what slowed it and what went wrong."""

from dataclasses import dataclass
from typing import NamedTuple

from halfstep.report.analysis import phrases, quality, speed, trouble
from halfstep.report.analysis.event_kinds import Tone
from halfstep.report.analysis.record import Record
from halfstep.report.analysis.trouble import Problem

_MIN_TRAINING_SHARE = 0.1
"""Early on, a run may have done little but validate. That must not inflate the time left."""


class Badge(NamedTuple):
    """A word or two on a coloured patch."""

    tone: Tone
    label: str


class Tile(NamedTuple):
    """A key figure, in large type."""

    name: str
    value: str
    unit: str = ""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What there is to say about a run, on its own page or in a comparison."""

    badge: Badge | None
    headline: str
    status: str
    quality: list[str]
    speed: list[str]
    problems: list[Problem]
    decisions: list[str]


@dataclass(frozen=True, kw_only=True)
class Header:
    """The top of the page about one run."""

    name: str
    recipe_and_preset: list[str]
    """Those of the two that are known."""
    verdict: Verdict
    tiles: list[Tile]


_BADGES = {
    "running": Badge("live", "Training"),
    "finished": Badge("good", "Finished"),
    "stopped early": Badge("good", "Finished early"),
    "interrupted": Badge("warn", "Interrupted"),
    "silent": Badge("warn", "Gone silent"),
    "failed": Badge("bad", "Failed"),
}


def header(run: Record) -> Header:
    """Return the top of the page about one run."""
    preset = str(run.options.get("preset") or "")
    return Header(
        name=run.name,
        recipe_and_preset=[name for name in (run.recipe, preset) if name],
        verdict=verdict_of(run),
        tiles=_score_tiles(run) + _progress_tiles(run),
    )


def badge_of(run: Record) -> Badge | None:
    """Return the badge of the run's state, if that is known."""
    return _BADGES.get(run.state)


def verdict_of(run: Record) -> Verdict:
    """Return what there is to say about a run."""
    headline = quality.headline(run)
    about_quality = quality.findings(run)
    if run.state == "failed":  # which matters more than any score
        about_quality.insert(0, headline)
        headline = f"The run failed after {phrases.counted(run.metrics.step, 'step')}."
    return Verdict(
        badge=badge_of(run),
        headline=headline,
        status=_status(run),
        quality=about_quality,
        speed=speed.findings(run),
        problems=trouble.problems(run),
        decisions=trouble.decisions(run),
    )


def _status(run: Record) -> str:
    """Say how far the run has come, and when."""
    when = phrases.moment(run.modified_at)
    position = f"step {run.metrics.step:,}"
    if run.summary.total_steps:
        position += f" of {run.summary.total_steps:,}"

    match run.state:
        case "running":
            return f"At {position} as of {when}{_time_to_go(run)}."
        case "finished":
            return f"Finished at step {run.metrics.step:,}, on {when}."
        case "stopped early":
            return f"Stopped at {position}, since validation had stopped improving."
        case "interrupted":
            by = f" by {run.summary.cause}" if run.summary.cause else ""
            return f"Interrupted{by} at {position}. The same command resumes from its checkpoint."
        case "silent":
            return (
                f"Nothing has been logged since {position}, on {when}. If the run was killed, the "
                "same command resumes from its last checkpoint."
            )
        case "failed":
            return f"It ended on {when}. The cause is below."
        case _:
            return f"Logged up to {position}, on {when}."


def _time_to_go(run: Record) -> str:
    steps_left = run.summary.total_steps - run.metrics.step
    training_share = max(1 - speed.validation_share(run), _MIN_TRAINING_SHARE)
    seconds_left = steps_left * speed.step_seconds(run) / training_share
    return f", with about {phrases.duration(seconds_left)} to go" if seconds_left > 0 else ""


def _score_tiles(run: Record) -> list[Tile]:
    result = quality.result_of(run)
    if result is None:
        loss = quality.loss_change(run)
        return [] if loss is None else [Tile("Training loss", phrases.number(loss.last))]
    tiles = []
    for key in dict.fromkeys([result.key, "cer", "alignment"]):
        if key in result.scores:
            name = phrases.capital(phrases.score_name(key))
            tiles.append(Tile(name, phrases.score(key, result.scores[key])))
    return tiles


def _progress_tiles(run: Record) -> list[Tile]:
    tiles = [Tile("Steps", f"{run.metrics.step:,}")]
    seconds = run.metrics.total("step_seconds")
    if seconds:
        tiles.append(Tile("Time in steps", phrases.duration(seconds)))
    audio_rate = speed.audio_rate(run)
    if audio_rate:
        factor = f"{phrases.number(audio_rate)}\N{MULTIPLICATION SIGN}"
        tiles.append(Tile("Speed", factor, unit="real time"))
    if run.precision:
        tiles.append(Tile("Precision", run.precision))
    return tiles
