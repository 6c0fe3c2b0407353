"""Printing a model's scores."""

import json
import math
from collections.abc import Mapping
from typing import Any

from halfstep.runtime.system.console import is_main_process, table

_PERCENTAGES = ("wer", "cer", "eer")
_ABOUT_WORDS = ("wer", "wer_interval", "words")
_KINDS_OF_ERROR = ("insertions", "deletions", "substitutions")
_SPEAKERS_SHOWN = 40
_SIGNIFICANCE = 0.05


def print_scores(scores: Mapping[str, Any], as_json: bool = False) -> None:
    """Print the scores on the first process: a line for each, or one JSON object."""
    from halfstep.logs.journal import json_safe
    from halfstep.report.analysis import forgetting

    if not is_main_process():
        return
    if as_json:
        print(json.dumps(json_safe(dict(scores))))
        return
    hidden = [*forgetting.MEASURES, forgetting.PENALTY]
    if _is_by_characters(scores):
        hidden += _ABOUT_WORDS
    for name, value in scores.items():
        if not name.endswith("_before") and name not in hidden:
            print(_described(name, value, before=scores.get(f"{name}_before")))

    before = {key: scores.get(f"{key}_before", math.nan) for key in forgetting.MEASURES}
    for row in forgetting.comparisons(before, scores):
        verdict = ": worse" if row.loss else ""
        print(f"{row.label} {row.after_text} ({row.before_text} before training){verdict}")


def _is_by_characters(scores: Mapping[str, Any]) -> bool:
    """Tell whether the CER is the score, as it is where words are not written apart."""
    return "cer" in scores and "characters" in scores


def _described(name: str, value: Any, before: float | None) -> str:
    if name in _PERCENTAGES:
        earlier = "" if before is None else f" ({before:.2f}% before training)"
        return f"{name.upper()} {value:.2f}%{earlier}"
    if name in ("wer_interval", "cer_interval"):
        low, high = value
        return f"95% interval of the {name[:3].upper()}: {low:.2f}% to {high:.2f}%"
    if name == "oracle_wer":
        return f"oracle WER {value:.2f}%"
    if name == "speakers" and isinstance(value, dict):
        return _speaker_table(value)
    if name == "against":
        return _comparison(value)
    if isinstance(value, float):
        return f"{name} {value:.4g}"
    return f"{name} {value}"


def _speaker_table(speakers: Mapping[str, Mapping[str, Any]]) -> str:
    by_characters = _is_by_characters(next(iter(speakers.values()), {}))
    rate = "cer" if by_characters else "wer"
    columns = ("utterances", "characters" if by_characters else "words", *_KINDS_OF_ERROR)
    worst_first = sorted(speakers, key=lambda speaker: -speakers[speaker][rate])
    rows = [["speaker", "errors", *columns]]
    for speaker in worst_first[:_SPEAKERS_SHOWN]:
        scores = speakers[speaker]
        one_line_name = " ".join(speaker.split())
        counts = [str(scores[name]) for name in columns]
        rows.append([one_line_name, f"{scores[rate]:.2f}%", *counts])
    text = f"\n{table(rows)}"
    if len(speakers) > _SPEAKERS_SHOWN:
        text += f"\n--json gives all {len(speakers)} speakers."
    return text


def _comparison(other: Mapping[str, Any]) -> str:
    low, high = other["difference_interval"]
    difference = other["difference"]
    name = "cer" if "cer" in other else "wer"
    return (
        f"\n{other['model']} has a {name.upper()} of {other[name]:.2f}%. The difference is "
        f"{difference:+.2f} points (95% interval {low:+.2f} to {high:+.2f}, "
        f"p = {other['p']:.2g}): {_verdict(other)}."
    )


def _verdict(other: Mapping[str, Any]) -> str:
    """Say what the interval says. The test only qualifies that, where it rests on little."""
    low, high = other["difference_interval"]
    if low <= 0 <= high:
        return "this data cannot tell them apart"
    verdict = f"the first model is {'better' if high < 0 else 'worse'}"
    if other["p"] < _SIGNIFICANCE:
        return verdict
    differing = other["utterances_differing"]
    return f"{verdict} here, but only {differing} utterance(s) differ, so confirm it on more data"
