"""How good a run's model is, in words."""

import math
from dataclasses import dataclass

from halfstep.report.analysis import phrases
from halfstep.report.analysis.phrases import counted, number
from halfstep.report.analysis.record import Record

_FEW_WORDS = 2000
_CLEAR_CHANGE = 0.03
_LATE = 0.8
_ALIGNED, _FLAT = 0.5, 0.1


@dataclass(frozen=True)
class Result:
    """The validation that a run is judged by."""

    scores: dict[str, float]
    steps: list[int]
    """Of the checkpoint that scored it, or of those whose mean did."""
    key: str
    """The score that means most to a person."""

    @property
    def value(self) -> float:
        return self.scores[self.key]

    def __str__(self) -> str:
        return phrases.score(self.key, self.value)


def _objective(run: Record) -> str | None:
    """The score that picks the best model, where it is known that lower is better."""
    scores = next(reversed(run.metrics.validations.values()), {})
    # A user's own "score" may be one to raise; beside an error rate it is a recipe's.
    usual = ("score",) if "wer" in scores or "eer" in scores else ()
    names = (run.summary.objective, *usual, *phrases.RATES, "loss")
    return next((name for name in names if name in scores), None)


def _history(run: Record, key: str | None) -> dict[int, float]:
    found = {step: s.get(key or "", math.nan) for step, s in run.metrics.validations.items()}
    return {step: value for step, value in found.items() if step and math.isfinite(value)}


def result_of(run: Record) -> Result | None:
    """That of ``best`` if it is known, or else the best validation so far, or else the newest."""
    validations, objective = run.metrics.validations, _objective(run)
    if run.summary.scores and run.best_steps:
        scores, steps = run.summary.scores, run.best_steps
    elif validations:
        history = _history(run, objective)
        step = min(history, key=history.__getitem__, default=max(validations))
        scores, steps = validations[step], [step]
    else:
        return None
    key = next(name for name in ("wer", "eer", objective, *scores) if name in scores)
    return Result(scores, steps, str(key))


def loss_change(run: Record) -> tuple[float, float] | None:
    """The training loss at the start and at the end, where it is the mean of some steps."""
    if not (loss := run.metrics.per_step.get("loss")):
        return None
    return float(loss.means[0]), float(loss.means[-max(len(loss) // 50, 1) :].mean())


def headline(run: Record) -> str:
    if (result := result_of(run)) is None:
        if (change := loss_change(run)) is None:
            return "No loss has been logged." if run.metrics.step else "No step has been taken yet."
        first, last = map(number, change)
        if first == last:
            return f"The training loss is {last}."
        verb = "fell" if change[1] < change[0] else "rose"
        return f"The training loss {verb} from {first} to {last}."
    model = "The model" if result.steps != [0] else "Before training, the model"
    if not math.isfinite(result.value):
        return f"The {phrases.score_name(result.key)} is not finite."
    if result.key == "wer" and result.value >= 100:
        return f"{model} is of no use yet: its word error rate is {result}."
    if result.key == "wer" and result.value == 0:
        return f"{model} gets every validation word right."
    if result.key == "wer":
        return f"{model} gets {result} of the validation words wrong."
    if result.key == "eer":
        return f"{model} tells speakers apart with an equal error rate of {result}."
    reached = f"{phrases.score_name(result.key)} is {result}"
    if math.isfinite(alignment := result.scores.get("alignment", math.nan)):
        how = "has" if alignment >= _ALIGNED else "has partly" if alignment >= _FLAT else "has not"
        return f"The attention {how} aligned, and the {reached}."
    return f"The {reached}."


def findings(run: Record) -> list[str]:
    if (result := result_of(run)) is None:
        return ["Nothing has been validated, so how the model does on new data is not known."]
    found = (_detail(result), _since_start(run, result), _trend(run), _source(run, result))
    return [text for text in found if text]


def _detail(result: Result) -> str:
    scores = {name: value for name, value in result.scores.items() if math.isfinite(value)}
    kinds = ("substitution", "deletion", "insertion")
    if (words := scores.get("words")) and all(f"{kind}s" in scores for kind in kinds):
        made = [counted(count, kind) for kind in kinds if (count := scores[f"{kind}s"])]
        errors = phrases.listed(made) or "no error"
        few = f" On a set this small, one error is worth {100 / words:.2g} points."
        return f"It made {errors} in {counted(words, 'word')}." + few * (words < _FEW_WORDS)
    if "eer" in scores and "trials" in scores:
        return f"That is over {counted(scores['trials'], 'pair')} of validation clips."
    if "alignment" in scores:
        return (
            f"The alignment scores {scores['alignment']:.2f} of 1. Neither that nor the loss says "
            "how the voice sounds, so listen to it."
        )
    return ""


def _since_start(run: Record, result: Result) -> str:
    before = run.metrics.validations.get(0, {}).get(result.key, math.nan)
    if not math.isfinite(before) or result.steps == [0]:
        return ""
    is_worse = result.value > before and result.key in (*phrases.RATES, _objective(run))
    advice = " Training has made it worse: try a lower --lr, or more data." * is_worse
    name = phrases.score_name(result.key)
    return f"Before training, the {name} was {phrases.score(result.key, before)}.{advice}"


def _trend(run: Record) -> str:
    history = _history(run, _objective(run))
    if len(history) < 4:
        return ""
    best, last = min(history, key=history.__getitem__), max(history)
    as_good = history[best] + _CLEAR_CHANGE * abs(history[best])
    steps = [step for step, value in history.items() if value <= as_good]
    # Much of the gain comes as the rate decays, so advice must wait for the end.
    has_ended = run.state in ("finished", "stopped early")
    if min(steps) > _LATE * last:
        advice = " More steps may help." * has_ended
        return f"Validation was still improving at step {min(steps):,}.{advice}"
    if max(steps) > _LATE * last:
        return f"Validation has hardly improved since step {min(steps):,}."
    advice = " Longer training is unlikely to help; more data may." * has_ended
    return f"Validation was best at step {best:,}, and worse by step {last:,}.{advice}"


def _source(run: Record, result: Result) -> str:
    def named(steps: list[int]) -> str:
        which = "the average of steps" if len(steps) > 1 else "step"
        return f"{which} {phrases.listed([f'{step:,}' for step in steps])}"

    if run.best_steps == result.steps:
        return f"The run stands for {named(result.steps)}."
    kept = f" The run stands for {named(run.best_steps)}." if run.best_steps else ""
    return f"These are the scores of {named(result.steps)}.{kept}"
