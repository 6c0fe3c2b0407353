"""From a CTC path to timed words, and from those to subtitles."""

from halfstep.decoding import ctc
from halfstep.decoding.words import Word, render


def test_a_ctc_path_gives_words_with_their_times():
    spellings = ["", " ", "a", "b", " c"]
    words = ctc.words([0, 2, 2, 0, 2, 3, 1, 1, 0, 3, 0, 4, 2, 0], spellings, 0.5)
    assert words == [Word("aab", 0.5, 3), Word("b", 4.5, 5), Word("ca", 5.5, 6.5)]


def test_subtitles_break_at_pauses_and_keep_text_as_text():
    words = [Word("<b>&", 0.5, 1), Word("-->", 1, 1.25), Word("late", 3599.9996, 3661.5)]
    assert render("a", words, "srt") == (
        "1\n00:00:00,500 --> 00:00:01,250\n<b>& ->\n\n2\n01:00:00,000 --> 01:01:01,500\nlate\n\n"
    )
    assert "\n00:00:00.500 --> 00:00:01.250\n&lt;b&gt;&amp; --&gt;\n" in render("a", words, "vtt")


def test_subtitles_stay_readable_in_unbroken_speech():
    words = [Word("word", at / 4, (at + 1) / 4) for at in range(100)]
    cues = [cue.splitlines()[2:] for cue in render("a", words, "srt").split("\n\n")[:-1]]
    assert all(len(cue) <= 2 and max(map(len, cue)) <= 45 for cue in cues)
    assert sum(line.count("word") for cue in cues for line in cue) == 100


def test_ctc_needs_a_blank_between_repeated_labels():
    assert ctc.frames_needed([1, 1, 2, 2, 2]) == 8
