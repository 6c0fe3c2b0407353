"""Normalising transcripts, and a recogniser's units."""

import pytest

from halfstep import UsageError
from halfstep.data.text.units import Units, normalise, usual_case
from halfstep.recipes.conformer.presets import make_units


def spelled(units, text):
    return "".join(units.spellings[n] for n in units.encode(text)).strip()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('  "Well," she said --\tno. ', "well she said no"),
        ("It\u2019s a well-known 3.5% rise", "it's a well-known 3.5% rise"),
        ("Cafe\u0301\u200b", "café"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("...", ""),
    ],
)
def test_normalising_keeps_only_punctuation_inside_words_and_numbers(text, expected):
    assert normalise(text, "lower") == expected


def test_case_follows_the_corpus():
    assert usual_case(["A B", "7"]) == "upper"
    assert usual_case(["A B", "Ab"]) == "lower"
    assert usual_case(["你好"]) == "lower"


@pytest.mark.parametrize("flag", ["chars", "15", None])
def test_units_spell_unseen_words_and_survive_json(flag):
    made = make_units(["one two", "two one ten"] * 100, "lower", flag)
    units = Units.from_json(made.to_json())
    for text in ("two ten", "note wet"):
        assert spelled(units, text) == text
        assert 0 not in units.encode(text)
    assert units.missing("on ice") == {"i", "c"}
    grown = units.extended(["ice"])
    assert spelled(grown, "on ice") == "on ice"
    assert grown.encode("two ten") == units.encode("two ten")


def test_default_units_follow_the_text():
    assert len(make_units(["one two three"] * 99, "lower", None).encode("three one")) == 2
    assert not make_units(["few words seen once each"], "lower", None).model
    with pytest.raises(UsageError, match="too few"):
        make_units(["one two three"], "lower", "3")
