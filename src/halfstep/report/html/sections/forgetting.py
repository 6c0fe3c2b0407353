"""What fine-tuning has gained, beside what the starting model could do."""

from typing import NamedTuple

from halfstep.report.analysis import forgetting, phrases, quality
from halfstep.report.analysis.record import Record
from halfstep.report.html.sections.verdict import Badge


class Row(NamedTuple):
    """A score before training and after it."""

    label: str
    before: str
    after: str
    badge: Badge


def view(run: Record) -> list[Row]:
    """Return the validation score and those of the check for forgetting, if the run has that."""
    result = quality.result_of(run)
    comparisons = quality.forgetting_of(run)
    if result is None or not comparisons:
        return []
    rows = []
    before = quality.score_before_training(run, result)
    if before is not None:
        label = f"{phrases.capital(phrases.score_name(result.key))} on the validation data"
        badge = Badge("good", "Better") if result.value < before else Badge("warn", "No better")
        rows.append(Row(label, phrases.score(result.key, before), str(result), badge))
    for row in comparisons:
        rows.append(Row(phrases.capital(row.label), row.before_text, row.after_text, _badge(row)))
    return rows


def _badge(row: forgetting.Comparison) -> Badge:
    if row.had_nothing_to_lose:
        return Badge("calm", "Not known before")
    return Badge("bad", "Worse") if row.loss else Badge("good", "Kept")
