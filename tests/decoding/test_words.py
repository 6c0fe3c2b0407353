"""From a CTC path to timed words, and from those to subtitles."""

import json
import random

import numpy as np
import pytest

from halfstep.data.text.scripts import display_width
from halfstep.decoding import ctc
from halfstep.decoding.rendering import render
from halfstep.decoding.words import Word, from_tokens, text_of


def test_a_ctc_path_gives_words_with_their_times():
    spellings = ["", " ", "a", "b", " c"]
    is_on_path = np.eye(5)[[0, 2, 2, 0, 2, 3, 1, 1, 0, 3, 0, 4, 2, 0]]
    words = ctc.words(np.where(is_on_path, 0, -np.inf), spellings, 0.5)
    assert words == [Word("aab", 0.5, 3), Word("b", 4.5, 5), Word("ca", 5.5, 6.5)]
    assert ctc.words(np.zeros((0, 5)), spellings, 0.5) == []


def test_a_words_confidence_is_the_peak_of_its_least_certain_token():
    frames = [[0.3, 0.1, 0.6], [0.1, 0.1, 0.8], [0.4, 0.3, 0.3], [0.05, 0.05, 0.9], [0.2, 0.5, 0.3]]
    [word] = ctc.words(np.log(frames), ["", " ", "a"], 0.5)
    assert (word.text, word.confidence) == ("aa", pytest.approx(0.8))


def test_json_has_segments_and_confidences():
    words = [Word("a", 0, 1, confidence=0.5), Word("b", 1, 2), Word("c", 4, 5, confidence=0.3)]
    transcript = json.loads(render("talk", words, "json"))
    assert transcript["words"][0] == {"word": "a", "start": 0, "end": 1, "confidence": 0.5}
    assert transcript["segments"] == [
        {"text": "a b", "start": 0, "end": 2, "confidence": 0.75},
        {"text": "c", "start": 4, "end": 5, "confidence": 0.3},
    ]
    assert transcript["confidence"] == 0.6
    assert json.loads(render("silence", [], "json"))["segments"] == []


def test_subtitles_break_at_pauses_and_keep_text_as_text():
    words = [Word("<b>&", 0.5, 1), Word("-->", 1, 1.25), Word("late", 3599.9996, 3601.5)]
    assert render("a", words, "srt") == (
        "1\n00:00:00,500 --> 00:00:01,250\n<b>& ->\n\n2\n01:00:00,000 --> 01:00:01,500\nlate\n\n"
    )
    assert "\n00:00:00.500 --> 00:00:01.250\n&lt;b&gt;&amp; --&gt;\n" in render("a", words, "vtt")


def test_subtitles_stay_readable_in_unbroken_speech():
    words = [Word("word", at / 4, (at + 1) / 4) for at in range(100)]
    cues = [cue.splitlines()[2:] for cue in render("a", words, "srt").split("\n\n")[:-1]]
    assert all(len(cue) <= 2 and max(map(len, cue)) <= 45 for cue in cues)
    assert sum(line.count("word") for cue in cues for line in cue) == 100


def test_ctc_needs_a_blank_between_repeated_labels():
    assert ctc.frames_needed([1, 1, 2, 2, 2]) == 8


def test_a_script_without_spaces_gives_words_and_keeps_its_text():
    text = "他说「我们今天去学校」。Wi-Fi很好 วันนี้อากาศดี"
    words = from_tokens(Word(character, at, at + 1) for at, character in enumerate(text))
    assert text_of(words) == text
    assert {"「我们", "学校」。", "Wi-Fi", "อากาศ"} <= {word.text for word in words}
    assert all(text[word.start : word.end] == word.text for word in words)


@pytest.mark.parametrize("seed", range(20))
def test_subtitles_keep_their_limits_and_their_text_in_any_script(seed):
    rng = random.Random(seed)
    pieces = rng.choice(
        [["我们", "今天", "学校", "。"], ["วันนี้", "อากาศ", "ดี"], ["ab", "c"], ["ab ", "学"]]
    )
    seconds = rng.choice([0.05, 0.3, 2])
    texts = rng.choices(pieces, k=200)
    tokens = [Word(text, at * seconds, (at + 1) * seconds) for at, text in enumerate(texts)]
    # A search over a language model of whole sentences gives one long word.
    whole = [Word("".join(texts).replace(" ", ""), 0, tokens[-1].end)]
    for words in (from_tokens(tokens), whole):
        cues = [cue.splitlines()[1:] for cue in render("a", words, "srt").split("\n\n")[:-1]]
        for times, *lines in cues:
            start, end = (
                60 * int(time[3:5]) + float(time[6:].replace(",", "."))
                for time in times.split(" --> ")
            )
            assert 0 < end - start <= 7.001
            assert len(lines) <= 2
            assert sum(map(display_width, lines)) <= 84
        written = "".join(line for _, *lines in cues for line in lines)
        assert written.replace(" ", "") == "".join(texts).replace(" ", "")
