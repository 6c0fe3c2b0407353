"""A recogniser's units."""

import pytest

from halfstep import UsageError
from halfstep.data.text.units import Units
from halfstep.recipes.conformer.presets import make_units


def spelled(units, text):
    return "".join(units.spellings[n] for n in units.encode(text)).strip()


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
