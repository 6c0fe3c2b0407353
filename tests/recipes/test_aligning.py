"""How ``align`` spells words, and which of a recogniser's own texts it distrusts."""

import os

import numpy as np
import pytest

from halfstep.data.audio import pauses
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.alignment.outcome import NoMatch
from halfstep.decoding.words import Word
from halfstep.recipes.aligning import recordings, store, without_text
from halfstep.recipes.aligning.listener import Heard
from halfstep.recipes.aligning.spelling import Speller
from halfstep.recipes.common.ctc import Spelling

ALPHABET = " abcdefghijklmnopqrstuvwxyz'"


class Letters:
    normaliser = Normaliser()
    silent_classes = (0,)

    def spell(self, word):
        is_known = set(word) <= set(ALPHABET)
        return Spelling(word, [list(map(ALPHABET.index, word))] if is_known else [])


@pytest.mark.parametrize(
    ("word", "readings"),
    [
        ('"Don\u2019t!"', {"don't"}),
        ("well-known,", {"wellknown"}),
        ("Café", {"cafe"}),
        ("Mr.", {"mr", "mister"}),
        ("42", {"fortytwo", "fourtwo"}),
        ("105", {"onehundredfive", "onehundredandfive", "oneohfive", "onezerofive"}),
        ("1400,", {"fourteenhundred", "onethousandfourhundred", "onefourzerozero"}),
        (
            "2019",
            {"twentynineteen", "twothousandnineteen", "twothousandandnineteen", "twozeroonenine"},
        ),
        ("слово", set()),
        ("a" * 1000, set()),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_word_is_spelled_in_each_way_that_it_may_be_read(word, readings):
    spellings = Speller(Letters(), "en")(word)
    assert {"".join(ALPHABET[unit] for unit in each) for each in spellings} == readings


def heard(text, seconds=3.0, confidence=0.9):
    return Heard(
        0.0, seconds, seconds, [Word(word, confidence=confidence) for word in text.split()]
    )


@pytest.mark.parametrize(
    ("stretch", "cause"),
    [
        (heard("So I said: " + "thank you, Thank you. " * 2), "repeats itself"),
        (heard("go " * 9), "repeats itself"),
        (heard("谢谢观看" * 3), "repeats itself"),
        (heard("BOBOBOBOBOB PRINTING IS AN ART"), "repeats itself"),
        (heard("[Music]"), "describes a sound"),
        (heard("(wind blowing through trees)"), "describes a sound"),
        (
            heard("Thanks for watching, and see you next time.", seconds=0.4),
            "more than can be said",
        ),
        (heard("you", seconds=8), "too little"),
        (heard("These words are a guess.", confidence=0.3), "unsure"),
    ],
)
def test_loops_and_invented_words_are_left_out(stretch, cause):
    good = heard("No, no, no, that is very, very far.")
    outcome = without_text.label([good, stretch], min_confidence=0.6)
    assert [segment.text for segment in outcome.segments] == ["No, no, no, that is very, very far."]
    assert outcome.segments[0].confidence == pytest.approx(0.9)
    [part] = outcome.left_out
    assert cause in part.cause


def test_a_recording_of_which_the_model_is_never_sure_is_refused():
    with pytest.raises(NoMatch, match="knows this language"):
        without_text.label([heard("These words are a guess.", confidence=0.3)], 0.6)


def test_a_recogniser_gets_no_silence_or_steady_noise():
    noise = np.random.default_rng(0).normal(0, 0.01, 80_000).astype(np.float32)
    assert not list(pauses.sounds(np.zeros_like(noise), 8000))
    assert not list(pauses.sounds(noise, 8000))
    for start, end in [(1.0, 2.0), (2.5, 3.0), (5.0, 5.05), (7.0, 8.0)]:
        noise[int(8000 * start) : int(8000 * end)] *= 30
    found = [(sound.start / 8000, sound.end / 8000) for sound in pauses.sounds(noise, 8000)]
    np.testing.assert_allclose(found, [(0.75, 3.25), (6.75, 8.25)], atol=0.03)


def test_the_store_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    paths = [store.path_for(".frames", age) for age in range(3)]
    for age, path in enumerate(paths):
        path.write_bytes(bytes(100))
        os.utime(path, (1000 - age, 1000 - age))
    receipt = store.path_for(".written")
    receipt.touch()
    os.utime(receipt, (1, 1))
    store.trim(250)
    assert receipt.exists()
    assert [path.exists() for path in paths] == [True, True, False]


@pytest.mark.parametrize(
    ("name", "is_named"),
    [
        ("talk1.en.txt", True),
        ("Talk1 - transcript.txt", True),
        ("talk1.docx", True),
        ("talk10.txt", False),
        ("talk1_2.txt", False),
        ("talk1.jpg", False),
        ("talk1 encore.txt", False),
    ],
)
def test_a_text_that_seems_meant_for_a_recording_is_named(tmp_path, capsys, name, is_named):
    for each in ("talk1.mp3", "talk1 encore.mp3", name):
        (tmp_path / each).touch()
    [recording] = recordings.find([tmp_path / "talk1.mp3"], text=None)
    assert recording.text_path is None
    assert (f"{name} is not read" in capsys.readouterr().err) == is_named


def test_subtitles_of_another_name_are_to_be_renamed(tmp_path, capsys):
    for name in ("Lecture 1.m4a", "Lecture 1_eng.srt"):
        (tmp_path / name).touch()
    recordings.find([tmp_path], text=None)
    assert "rename it to Lecture 1.srt, or give it as --text" in capsys.readouterr().err
