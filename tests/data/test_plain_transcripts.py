"""What a plain transcript has beside the words that are said."""

import pytest

from halfstep.data.corpus.subtitles import transcript


def said(text):
    parsed = transcript.parse(text.split("\n"))
    assert len(parsed.lines) == len(text.split("\n"))
    lines = enumerate(parsed.lines, 1)
    return [(parsed.speakers.get(number), line) for number, line in lines if line]


@pytest.mark.parametrize(
    "turn",
    [
        "{name}: {text}",
        "[00:01:02] {name}: {text}",
        "{name} [01:02]: {text}",
        "{name} (01:02):\n{text}\n",
        "01:02.5 --> 01:04.0 {name}: {text}",
        "1:02\n>> {name}: {text}",
        "{name}  1:02\n{text}\n",
    ],
)
def test_names_and_times_are_not_part_of_what_is_said(turn):
    turns = [("Q", "Why?"), ("Dr. Lee", "Hm."), ("Q", "At 10:30?"), ("Dr. Lee", "Yes, Bob: no.")]
    assert said("\n".join(turn.format(name=name, text=text) for name, text in turns)) == turns


@pytest.mark.parametrize(
    "text",
    [
        "He said: go.\nHe said: stay.\nHe said: why?",
        "First: mix.\nSecond: bake.\nThird: eat.",
        "We met at\n10:30 and left.",
        "Note: one.\n" * 3 + "And so on.\n" * 80 + "The end.",
        "It is 3 m² -\nor so [laughs], in Anglo-\nSaxon.",
    ],
)
def test_what_may_be_spoken_stays(text):
    assert said(text) == [(None, line) for line in text.split("\n")]


def test_footnote_marks_go():
    assert said("Modern.[2] For this [13], he wrote.¹² So") == [
        (None, "Modern. For this, he wrote. So")
    ]


def test_a_word_that_a_lines_end_breaks_is_whole_again():
    text = "We are con-\ncerned, with picture-\nbooks and books, to-\nday as today, all day."
    assert [line for _, line in said(text)] == [
        "We are concerned,",
        "with picture-books",
        "and books, today",
        "as today, all day.",
    ]
