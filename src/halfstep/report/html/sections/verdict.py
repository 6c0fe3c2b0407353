"""The top of a report: how the run stands, how good it is, what slowed it and what went wrong."""

from collections.abc import Iterator

from halfstep.report.analysis import phrases, quality, speed, trouble
from halfstep.report.analysis.record import Record
from halfstep.report.html.markup import Content, Html, card, facts, tag

_STATES = {
    "running": ("live", "Training"),
    "finished": ("good", "Finished"),
    "stopped early": ("good", "Finished early"),
    "interrupted": ("warn", "Interrupted"),
    "silent": ("warn", "Gone silent"),
    "failed": ("bad", "Failed"),
}


def badge(run: Record) -> Html | None:
    tone, label = _STATES.get(run.state, ("", ""))
    return tag(f"span.badge.{tone}", label) if label else None


def headline(run: Record) -> str:
    if run.state == "failed":
        return f"The run failed after {phrases.counted(run.metrics.step, 'step')}."
    return quality.headline(run)


def standing(run: Record) -> str:
    step, total = run.metrics.step, run.summary.total_steps
    at = f"step {step:,}" + (f" of {total:,}" if total else "")
    when = phrases.moment(run.written)
    if run.state == "running":
        left = (total - step) * speed.step_seconds(run) / max(1 - speed.validation_share(run), 0.1)
        wait = f", with about {phrases.duration(left)} to go" if left > 0 else ""
        return f"At {at} as of {when}{wait}."
    by = f" by {run.summary.cause}" if run.summary.cause else ""
    return {
        "finished": f"Finished at step {step:,}, on {when}.",
        "stopped early": f"Stopped at {at}, since validation had stopped improving.",
        "interrupted": f"Interrupted{by} at {at}. The same command goes on from its checkpoint.",
        "silent": f"Nothing has been logged since {at}, on {when}. If the run was killed, the "
        "same command goes on from its last checkpoint.",
        "failed": f"It ended on {when}. The cause is below.",
    }.get(run.state, f"Logged up to {at}, on {when}.")


def figures(run: Record) -> Html:
    return facts(_figures(run), "tiles")


def _figures(run: Record) -> Iterator[tuple[str, Content]]:
    if result := quality.result_of(run):
        for key in dict.fromkeys((result.key, "cer", "alignment")):
            if key in result.scores:
                name = phrases.capital(phrases.score_name(key))
                yield name, phrases.score(key, result.scores[key])
    elif change := quality.loss_change(run):
        yield "Training loss", phrases.number(change[1])
    yield "Steps", f"{run.metrics.step:,}"
    if seconds := run.metrics.total("step_seconds"):
        yield "Time in steps", phrases.duration(seconds)
    if rate := speed.audio_rate(run):
        yield "Speed", (phrases.factor(phrases.number(rate)), tag("small", " real time"))
    yield "Precision", run.precision


def answers(run: Record) -> Html:
    good = [quality.headline(run)] * (run.state == "failed") + quality.findings(run)
    wrong = trouble.findings(run) or [("good", "Nothing. No step had to be healed or skipped.")]
    return tag(
        "div.answers",
        card("How good it is", tag("ul", (tag("li", text) for text in good))),
        card("What limited its speed", tag("ul", (tag("li", t) for t in speed.findings(run)))),
        card(
            "What went wrong, and what was done",
            tag("ul.toned", (tag(f"li.{tone}", tag("span", text)) for tone, text in wrong)),
            style="grave" * (wrong[0][0] == "bad"),
        ),
    )
