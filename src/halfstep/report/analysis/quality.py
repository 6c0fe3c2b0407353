"""How good a run's model is, in words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from halfstep.logs.journal import VALIDATION_DATA
from halfstep.report.analysis import forgetting, phrases
from halfstep.report.analysis.phrases import ERROR_RATES, counted, number
from halfstep.report.analysis.record import Record

_FEW_WORDS = 2000
"""Below this many validation words, the report says how much a single error counts."""
_MIN_VALIDATIONS_FOR_A_TREND = 4
_CLEAR_CHANGE = 0.03
"""A score within this fraction of the best one is as good as it."""
_LATE_IN_THE_RUN = 0.8
"""The fraction of the run's steps after which a validation counts as one of the last."""
_FINAL_LOSS_DIVISOR = 50
"""The final training loss is the mean over the last fiftieth of the curve."""
_ALIGNED = 0.5
_PARTLY_ALIGNED = 0.1

_ERROR_KINDS = ("substitution", "deletion", "insertion")


@dataclass(frozen=True)
class Result:
    """The validation that a run is judged by."""

    scores: dict[str, float]
    steps: list[int]
    """The step of the checkpoint that has these scores, or the steps of those whose mean has."""
    key: str
    """The score that means most to a person."""

    @property
    def value(self) -> float:
        """The value of the score ``key``."""
        return self.scores[self.key]

    def __str__(self) -> str:
        return phrases.score(self.key, self.value)


class LossChange(NamedTuple):
    """The training loss at the start of a run and at its end, each a mean of some steps."""

    first: float
    last: float


class Regression(NamedTuple):
    """A score that training has made worse."""

    key: str
    before: float
    after: float

    def __str__(self) -> str:
        before = phrases.score(self.key, self.before)
        after = phrases.score(self.key, self.after)
        return f"its {phrases.score_name(self.key)} went from {before} to {after}"


def regression(
    objective: str | None, before: Mapping[str, float], after: Mapping[str, float]
) -> Regression | None:
    """Return the score in the headline if that has got worse, or else the objective if that has."""
    lower_is_better = (*ERROR_RATES, objective)
    for key in (_headline_key(after, objective), objective):
        if key is None or key not in lower_is_better or key not in after:
            continue
        start = before.get(key, math.nan)
        if math.isfinite(start) and (after[key] > start or math.isnan(after[key])):
            return Regression(key, start, after[key])
    return None


def regression_of(run: Record) -> Regression | None:
    """Return what is worse in the run's result than before training, if anything is."""
    result = result_of(run)
    if result is None or _has_other_validation_data(run):
        return None
    return regression(_objective(run), run.metrics.validations.get(0, {}), result.scores)


def forgetting_of(run: Record) -> list[forgetting.Comparison]:
    """Return the scores of the check for forgetting, in the run's result and before training."""
    result = result_of(run)
    if result is None or result.steps == [0]:
        return []
    return forgetting.comparisons(run.metrics.validations.get(0, {}), result.scores)


def score_before_training(run: Record, result: Result) -> float | None:
    """Return the starting model's value of the result's score, if the two can be compared."""
    if result.steps == [0] or _has_other_validation_data(run):
        return None
    before = run.metrics.validations.get(0, {}).get(result.key, math.nan)
    return before if math.isfinite(before) else None


def result_of(run: Record) -> Result | None:
    """Return the validation of ``best`` if it is known, or the best so far, or else the newest."""
    validations = run.metrics.validations
    objective = _objective(run)
    if run.summary.scores and run.best_steps:
        scores = run.summary.scores
        steps = run.best_steps
    elif validations:
        history = _objective_by_step(run)
        step = min(history, key=history.__getitem__, default=max(validations))
        scores = validations[step]
        steps = [step]
    else:
        return None
    return Result(scores=scores, steps=steps, key=str(_headline_key(scores, objective)))


def loss_change(run: Record) -> LossChange | None:
    """Return where the training loss began and ended, if a finite one has been logged."""
    loss = run.metrics.per_step.get("loss")
    if not loss:
        return None
    final_buckets = max(len(loss) // _FINAL_LOSS_DIVISOR, 1)
    return LossChange(first=float(loss.means[0]), last=float(loss.means[-final_buckets:].mean()))


def headline(run: Record) -> str:
    """Say in one sentence how good the model is."""
    result = result_of(run)
    if result is None:
        return _training_loss_headline(run)
    name = phrases.score_name(result.key)
    if not math.isfinite(result.value):
        return f"The {name} is not finite."
    worse = regression_of(run)
    if worse and worse.key == result.key:
        return f"Training has made the model worse: {worse}."
    if result.key in ERROR_RATES:
        headline = _error_rate_headline(result)
        if any(row.loss for row in forgetting_of(run)):
            return f"{headline.removesuffix('.')}, and has forgotten some of what it could do."
        return headline
    alignment = result.scores.get("alignment", math.nan)
    if math.isfinite(alignment):
        return f"The attention {_how_aligned(alignment)}, and the {name} is {result}."
    return f"The {name} is {result}."


def findings(run: Record) -> list[str]:
    """Say what lies behind the headline: the score's details, its history and its checkpoint."""
    result = result_of(run)
    if result is None:
        return ["Nothing has been validated, so how the model does on new data is not known."]
    sentences = [
        _about_the_score(result),
        _about_the_start(run, result),
        _about_the_trend(run),
        _about_the_checkpoint(run, result),
    ]
    return [sentence for sentence in sentences if sentence]


def _headline_key(scores: Mapping[str, float], objective: str | None) -> str | None:
    """Return the score that means most to a person."""
    # A recogniser counts characters where words are not written apart.
    error_rate = "cer" if "characters" in scores else "wer"
    candidates = (error_rate, "wer", "eer", objective, *scores)
    return next((name for name in candidates if name in scores), None)


def _has_other_validation_data(run: Record) -> bool:
    changes = run.events.of("change")
    return any(event.details.get("setting") == VALIDATION_DATA for event in changes)


def _objective(run: Record) -> str | None:
    """Return the score that picks the best model, where it is known that lower is better."""
    newest_scores = next(reversed(run.metrics.validations.values()), {})
    candidates = [run.summary.objective]
    # A user's own "score" may be one to raise; beside an error rate it is a built-in recipe's.
    if "wer" in newest_scores or "eer" in newest_scores:
        candidates.append("score")
    candidates += [*ERROR_RATES, "loss"]
    return next((name for name in candidates if name in newest_scores), None)


def _objective_by_step(run: Record) -> dict[int, float]:
    """Return the objective's finite values, at the steps that may give the best model."""
    objective = _objective(run)
    if objective is None:
        return {}
    history = {}
    for step, scores in run.metrics.validations.items():
        value = scores.get(objective, math.nan)
        if step > run.summary.unranked_steps and math.isfinite(value):
            history[step] = value
    return history


def _training_loss_headline(run: Record) -> str:
    change = loss_change(run)
    if change is None:
        return "No loss has been logged." if run.metrics.step else "No step has been taken yet."
    first = number(change.first)
    last = number(change.last)
    if first == last:
        return f"The training loss is {last}."
    verb = "fell" if change.last < change.first else "rose"
    return f"The training loss {verb} from {first} to {last}."


def _error_rate_headline(result: Result) -> str:
    model = "Before training, the model" if result.steps == [0] else "The model"
    if result.key == "eer":
        return f"{model} tells speakers apart with an equal error rate of {result}."
    unit = "character" if result.key == "cer" else "word"
    if result.value >= 100:
        return f"{model} is of no use yet: its {unit} error rate is {result}."
    if result.value == 0:
        return f"{model} gets every validation {unit} right."
    return f"{model} gets {result} of the validation {unit}s wrong."


def _how_aligned(alignment: float) -> str:
    if alignment >= _ALIGNED:
        return "has aligned"
    if alignment >= _PARTLY_ALIGNED:
        return "has partly aligned"
    return "has not aligned"


def _about_the_score(result: Result) -> str:
    scores = {name: value for name, value in result.scores.items() if math.isfinite(value)}
    if scores.get("words") and all(f"{kind}s" in scores for kind in _ERROR_KINDS):
        return _about_word_errors(scores)
    if "eer" in scores and "trials" in scores:
        return f"That is over {counted(scores['trials'], 'pair')} of validation clips."
    if "alignment" in scores:
        return (
            f"The alignment scores {scores['alignment']:.2f} of 1. Neither that nor the loss says "
            "how the voice sounds, so listen to it."
        )
    return ""


def _about_word_errors(scores: dict[str, float]) -> str:
    words = scores["words"]
    counts = {kind: scores[f"{kind}s"] for kind in _ERROR_KINDS}
    errors = [counted(count, kind) for kind, count in counts.items() if count]
    unit = "character" if "characters" in scores else "word"  # each of which counts as a word
    text = f"It made {phrases.listed(errors) or 'no error'} in {counted(words, unit)}."
    if words < _FEW_WORDS:
        text += f" On a set this small, one error is worth {number(round(100 / words, 2))} points."
    return text


def _about_the_start(run: Record, result: Result) -> str:
    before = score_before_training(run, result)
    if before is None:
        return ""
    name = phrases.score_name(result.key)
    text = f"Before training, the {name} was {phrases.score(result.key, before)}."
    worse = regression_of(run)
    if worse and worse.key == result.key:
        text += " Training has made it worse: try a lower --lr, or more data."
    return text


def _about_the_trend(run: Record) -> str:
    history = _objective_by_step(run)
    if len(history) < _MIN_VALIDATIONS_FOR_A_TREND:
        return ""
    best_step = min(history, key=history.__getitem__)
    last_step = max(history)
    good_enough = history[best_step] + _CLEAR_CHANGE * abs(history[best_step])
    good_steps = [step for step, value in history.items() if value <= good_enough]
    unranked = run.summary.unranked_steps
    late_step = unranked + _LATE_IN_THE_RUN * (last_step - unranked)

    if min(good_steps) > late_step:
        trend = f"Validation was still improving at step {min(good_steps):,}."
        advice = "More steps may help."
    elif max(good_steps) > late_step:
        return f"Validation has hardly improved since step {min(good_steps):,}."
    else:
        trend = f"Validation was best at step {best_step:,}, and worse by step {last_step:,}."
        advice = "Longer training is unlikely to help; more data may."
    # Much of the gain comes as the learning rate decays, so advice must wait for the end.
    has_ended = run.state in ("finished", "stopped early")
    return f"{trend} {advice}" if has_ended else trend


def _about_the_checkpoint(run: Record, result: Result) -> str:
    sentences = []
    if result.steps != run.best_steps:
        sentences.append(f"These are the scores of {_checkpoint_name(result.steps)}.")
    if run.best_steps:
        sentences.append(f"The best checkpoint is {_checkpoint_name(run.best_steps)}.")
    return " ".join(sentences)


def _checkpoint_name(steps: list[int]) -> str:
    numbers = phrases.listed([f"{step:,}" for step in steps])
    return f"the average of steps {numbers}" if len(steps) > 1 else f"step {numbers}"
