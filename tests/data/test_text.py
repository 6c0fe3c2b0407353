"""Normalising, units, CTC's rules and scoring."""

import pytest

from halfstep import UsageError
from halfstep.data.text.units import Units, normalise, usual_case
from halfstep.decoding import ctc, scoring
from halfstep.recipes.conformer.presets import make_units


def spelled(units, text):
    return "".join(units.spellings[n] for n in units.encode(text)).strip()


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ('  "Well," she said --\tno. ', "well she said no"),
        ("It\u2019s a well-known 3.5% rise", "it's a well-known 3.5% rise"),
        ("Cafe\u0301\u200b", "café"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("...", ""),
    ],
)
def test_normalise(text, wanted):
    assert normalise(text, "lower") == wanted


def test_case_follows_the_corpus():
    assert [usual_case(texts) for texts in (["A B", "7"], ["A B", "Ab"], ["你好"])] == [
        "upper",
        "lower",
        "lower",
    ]


@pytest.mark.parametrize("asked", ["chars", "15", None])
def test_units_spell_unseen_words_and_survive_json(asked):
    made = make_units(["one two", "two one ten"] * 100, "lower", asked)
    units = Units.from_json(made.to_json())
    for text in ("two ten", "note wet"):
        assert spelled(units, text) == text and 0 not in units.encode(text)
    assert units.missing("on ice") == {"i", "c"}
    grown = units.extended(["ice"])
    assert spelled(grown, "on ice") == "on ice"
    assert grown.encode("two ten") == units.encode("two ten")


def test_default_units_follow_the_text():
    assert len(make_units(["one two three"] * 99, "lower", None).encode("three one")) == 2
    assert not make_units(["few words seen once each"], "lower", None).model
    with pytest.raises(UsageError, match="too few"):
        make_units(["one two three"], "lower", "3")


def test_ctc_rules():
    assert ctc.frames_needed([1, 1, 2, 2, 2]) == 8


def test_error_rates_are_over_the_corpus():
    counts = scoring.count_errors([("a b c d", "a x c"), ("e", "e f"), ("g", ""), ("", "h")])
    rates = scoring.error_rates(counts)
    assert (rates["insertions"], rates["deletions"], rates["substitutions"]) == (2, 2, 1)
    assert (rates["wer"], rates["cer"]) == pytest.approx((500 / 6, 700 / 9))
