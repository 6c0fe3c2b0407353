"""How several runs compare, in words."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from halfstep.report.analysis import phrases, quality, speed
from halfstep.report.analysis.phrases import ERROR_RATES
from halfstep.report.analysis.record import Record

_CLEARLY_FASTER = 1.03


class ScoredRun(NamedTuple):
    """A run, with the validation that it is judged by."""

    run: Record
    result: quality.Result

    @property
    def measure(self) -> str:
        """What two runs must have in common for their scores to be comparable."""
        # An error rate means the same for every recipe. A loss does not.
        if self.result.key in ERROR_RATES:
            return self.result.key
        return f"{self.result.key} of {self.run.recipe}"


def ranked(runs: Sequence[Record]) -> list[ScoredRun]:
    """Rank the runs that have the commonest score, the best first. Empty unless two have it.

    Only scores of which less is known to be better count.
    """
    scored = []
    for run in runs:
        result = quality.result_of(run)
        if result is None or not math.isfinite(result.value):
            continue
        if result.key in (*ERROR_RATES, "loss", run.summary.objective):
            scored.append(ScoredRun(run, result))
    if not scored:
        return []
    [(commonest, count)] = Counter(entry.measure for entry in scored).most_common(1)
    if count < 2:
        return []
    comparable = [entry for entry in scored if entry.measure == commonest]
    return sorted(comparable, key=lambda entry: entry.result.value)


def headline(runs: Sequence[Record]) -> str:
    """Say in one sentence which run is best."""
    ranking = ranked(runs)
    if not ranking:
        return "These runs have no validation score in common to rank them by."
    best, second = ranking[:2]
    score_name = phrases.score_name(best.result.key)
    # Scores are compared as they are printed.
    winners = [entry.run.name for entry in ranking if str(entry.result) == str(best.result)]
    if len(winners) > 1:
        return f"{phrases.listed(winners)} share the lowest {score_name}, {best.result}."
    return (
        f"{best.run.name} has the lowest {score_name}: {best.result}, "
        f"against {second.result} for {second.run.name}."
    )


def findings(runs: Sequence[Record]) -> list[str]:
    """Say what limits the ranking, which run was fastest, and which ones failed."""
    sentences = _about_the_ranking(runs) + _about_speed(runs)
    failed = [run.name for run in runs if run.state == "failed"]
    if failed:
        sentences.append(f"{phrases.listed(failed)} failed.")
    return sentences


def _about_the_ranking(runs: Sequence[Record]) -> list[str]:
    ranked_runs = [entry.run for entry in ranked(runs)]
    if not ranked_runs:
        return []
    sentences = []
    data_sets = {repr(run.options.get("valid") or run.options.get("data")) for run in ranked_runs}
    if len(data_sets) > 1:
        sentences.append("They were not given the same data, so the scores may not be comparable.")
    ranked_names = {run.name for run in ranked_runs}
    unranked = [run.name for run in runs if run.name not in ranked_names]
    if unranked:
        sentences.append(f"Not ranked, for lack of a comparable score: {phrases.listed(unranked)}.")
    return sentences


def _about_speed(runs: Sequence[Record]) -> list[str]:
    timed_runs = sorted(filter(speed.audio_rate, runs), key=speed.audio_rate)
    if len(timed_runs) < 2:
        return []
    slowest = timed_runs[0]
    fastest = timed_runs[-1]
    ratio = speed.audio_rate(fastest) / speed.audio_rate(slowest)
    if ratio > _CLEARLY_FASTER:
        how_fast = f"{phrases.number(ratio)} times as fast as {slowest.name}"
        return [f"{fastest.name} trained fastest, {how_fast}."]
    return ["They trained at about the same speed."]
