"""Judging a list's transcripts by what a made-up recogniser hears."""

import random
import string
from dataclasses import replace

import numpy as np
import pytest

from halfstep.decoding.mismatches.causes import Row
from halfstep.decoding.mismatches.fits import Decoys, ctc_fit
from halfstep.decoding.mismatches.judging import judge


def sentence(rng):
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(9)]
    return " ".join(words[: rng.randint(6, 9)])


def misheard(rng, text, error_rate):
    letters = [rng.choice(string.ascii_lowercase) if rng.random() < error_rate else c for c in text]
    return "".join(letters)


def listed(count, error_rate=0.05, speaker=None, seed=0):
    rng = random.Random(seed)
    texts = [sentence(rng) for _ in range(count)]
    return [
        Row(f"{speaker or 'u'}{number}", text, misheard(rng, text, error_rate), speaker)
        for number, text in enumerate(texts)
    ]


def with_texts(rows, texts):
    return [replace(row, text=texts.get(number, row.text)) for number, row in enumerate(rows)]


def judged(rows):
    return judge(rows, lambda numbers: {})


@pytest.mark.parametrize("error_rate", [0, 0.2, 0.5])
def test_only_wrong_transcripts_are_named_however_well_the_model_hears(error_rate):
    rows = listed(60, error_rate)
    wrong = {3: rows[4].text, 4: rows[3].text, 30: sentence(random.Random(9))}
    findings = judged(with_texts(rows, wrong))
    assert set(findings.causes) == {3, 4, 30}
    assert not findings.notes
    assert not judged(rows).causes


def test_a_swap_names_the_row_that_has_the_text():
    rows = listed(20)
    findings = judged(with_texts(rows, {2: rows[11].text, 11: rows[2].text}))
    assert findings.causes[2].endswith("like the text of u11")


@pytest.mark.parametrize(
    ("first", "offset", "said"),
    [(0, 1, "down by one row"), (0, -1, "up by one row"), (12, -2, "up by 2 rows")],
)
@pytest.mark.parametrize("error_rate", [0, 0.6])
def test_a_shift_is_said_to_be_one(first, offset, said, error_rate):
    rows = listed(30, error_rate)
    texts = {number: rows[(number - offset) % 30].text for number in range(first, 30)}
    findings = judged(with_texts(rows, texts))
    assert set(findings.causes) == set(texts)
    [note] = findings.notes
    assert f"the texts are shifted {said}" in note
    assert said in findings.causes[20]
    assert any(note.startswith(f"From u{first + lost} ") for lost in range(3))


def test_a_shuffled_list_is_named_row_by_row():
    rows = listed(20)
    findings = judged(with_texts(rows, {n: rows[7 * n % 20 - 5].text for n in range(20)}))
    assert len(findings.causes) == 20
    assert not findings.hardly_any_fits


@pytest.mark.parametrize("has_speakers", [True, False])
def test_an_accent_that_is_too_hard_is_left_unjudged(has_speakers):
    rows = listed(160, speaker="ann") + listed(40, error_rate=0.8, speaker="bo", seed=1)
    rows = with_texts(rows, {0: rows[9].text, 9: rows[0].text})
    if not has_speakers:
        rows = [replace(row, speaker=None) for row in rows]
    findings = judged(rows)
    assert set(findings.causes) == {0, 9}
    assert min(findings.unjudged) >= 160
    assert ("by bo" in findings.notes[0]) == has_speakers


def test_a_speaker_whose_texts_are_all_wrong_is_named():
    rows = listed(40, speaker="ann")
    others = {number: row.text for number, row in enumerate(listed(10, seed=1))}
    rows = with_texts(listed(10, speaker="bo", seed=2), others) + rows
    assert set(judged(rows).causes) == set(range(10))


def test_a_model_that_hears_nothing_names_no_row():
    findings = judged(listed(100, error_rate=1))
    assert findings.hardly_any_fits
    assert not findings.causes
    assert not findings.notes


@pytest.mark.parametrize(
    ("text", "heard", "cause"),
    [
        ("we went home", "we went home and had our tea", "lacks 'and had our tea'"),
        ("so they said that we went home", "we went home", "not hear 'so they said that'"),
        ("we went home", "", "hears no words"),
        ("it was in 1984", "it was in nineteen eighty four", None),
        ("we went home", "a we when to ho me a", None),
        ("one", "won", None),
    ],
)
def test_a_missing_passage_is_named_but_not_spelling(text, heard, cause):
    findings = judged([Row("a", text, heard, language="en"), *listed(10)])
    assert cause in findings.causes[0] if cause else not findings.causes


def test_a_likelihood_overrules_the_text_and_is_asked_for_only_in_doubt():
    rows = with_texts(listed(20), {5: "quite another text than that", 9: "and one more of those"})
    asked = []

    def likelihood_fits(numbers):
        asked.extend(numbers)
        return {5: 0.6, 9: 0.1}

    assert set(judge(rows, likelihood_fits).causes) == {9}
    assert asked == [5, 9]


def test_ctc_fits_a_text_that_is_only_the_second_guess():
    rng = np.random.default_rng(0)
    texts = rng.integers(1, 20, (40, 12)).tolist()
    logits = np.zeros((24, 20), np.float32)
    logits[1::2, 0] = 9
    logits[::2][np.arange(12), rng.integers(1, 20, 12)] = 9
    logits[::2][np.arange(12), texts[0]] = 8
    log_probs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    decoys = Decoys(texts)

    def fit(labels):
        return ctc_fit(labels, log_probs, 0, decoys.like(labels))

    assert fit(texts[0]) > 0.7
    assert abs(fit(texts[1])) < 0.22
    assert fit(texts[0] * 3) == 0


def test_decoys_are_near_in_length_and_never_the_text_itself():
    decoys = Decoys("a" * length for length in [*range(1, 200), 100, 100])
    assert sorted(map(len, decoys.like("a" * 100))) == [*range(84, 100), *range(101, 117)]
    assert {"".join(sorted(each)) for each in Decoys(["bac"]).like("bac")} == {"abc"}
