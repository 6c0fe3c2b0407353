import json

import pytest
from corpus_files import write

from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.runtime.errors import UsageError

SRT = "1\n00:00:00,500 --> 00:00:01,000\nOne.\n\n2\n00:00:01,250 --> 00:00:02,000\nTwo.\n"
VTT = "WEBVTT\n\n00:00.000 --> 00:01.500\n<v Ann>Hi\n\n00:01.000 --> 00:02.000\n<v Speaker 2>Ho\n"
TEXTGRID = (
    '"ooTextFile" "TextGrid" 0 2 <exists> 2 "IntervalTier" "en" 0 2 1 0 2 "good day" '
    '"IntervalTier" "de" 0 2 1 0 2 "guten Tag"'
)


def segments(corpus):
    return [(u.audio.path.name, u.audio.start, u.audio.end, u.text) for u in corpus.utterances]


@pytest.mark.parametrize("given", ["", "talk [x1].wav", "talk [x1].en.srt"])
def test_a_folder_a_recording_or_its_subtitles_can_be_given(tmp_path, given):
    about = json.dumps({"id": "x1", "title": "A talk", "description": "On this", "channel": "Me"})
    write(tmp_path, {"talk [x1].wav": 2, "talk [x1].en.srt": SRT, "talk [x1].info.json": about})
    corpus = read_corpus(tmp_path / given)
    expected = [("talk [x1].wav", 0.5, 1, "One."), ("talk [x1].wav", 1.25, 2, "Two.")]
    assert segments(corpus) == expected
    assert [u.id for u in corpus.utterances] == ["talk [x1]-line2", "talk [x1]-line6"]
    assert [reading.layout for reading in corpus.readings] == ["recordings with subtitles"]


def test_speakers_come_from_cues_or_folders_and_overlaps_are_counted(tmp_path):
    write(tmp_path, {"eve/a.wav": 2, "eve/a.srt": SRT, "calls/b.mkv": b"", "calls/b.vtt": VTT})
    corpus = read_corpus(tmp_path)
    assert [u.speaker for u in corpus.utterances] == ["Ann", "b-Speaker 2", "eve", "eve"]
    assert "1 cue(s) overlap the next" in corpus.readings[0].line()


def test_subtitles_may_have_a_folder_of_their_own(tmp_path):
    write(tmp_path, {"audio/a.wav": 2, "subs/a.srt": SRT})
    assert len(read_corpus(tmp_path).utterances) == 2


def test_a_video_and_the_audio_made_from_it_count_once(tmp_path):
    write(tmp_path, {"a.mp4": b"", "a.wav": 2, "a.srt": SRT})
    assert [name for name, *_ in segments(read_corpus(tmp_path))] == ["a.wav", "a.wav"]


def test_a_clip_keeps_its_transcript_and_a_long_recording_takes_its_subtitles(tmp_path):
    both = {"a.txt": "whole", "a.srt": SRT, "b.txt": "whole", "b.srt": SRT}
    write(tmp_path, both | {"a.wav": 2, "b.wav": 40})
    corpus = read_corpus(tmp_path)
    assert [u.text for u in corpus.utterances] == ["whole", "One.", "Two."]
    assert len(corpus.readings) == 2


def test_what_cannot_be_read_is_named_and_the_rest_is_kept(tmp_path):
    subtitles = {"a.srt": SRT.replace("02,000", "0?,000"), "b.srt": "", "d.TextGrid": "?"}
    subtitles |= {"c.en.srt": SRT, "c.de.srt": SRT}
    write(tmp_path, subtitles | {f"{name}.wav": 2 for name in "abcde"})
    corpus = read_corpus(tmp_path)
    assert segments(corpus) == [("a.wav", 0.5, 1, "One.")]
    causes = {problem.id: problem.cause for problem in corpus.problems}
    assert "is not a time" in causes[f"{tmp_path / 'a.srt'} line 6"]
    assert "no cue with words" in causes["b"]
    assert "several languages" in causes["c"]
    assert "cut short" in causes["d"]
    assert "no transcript" in causes["e"]


def test_columns_chooses_a_tier(tmp_path):
    write(tmp_path, {"a.wav": 2, "a.TextGrid": TEXTGRID})
    assert read_corpus(tmp_path).utterances[0].text == "good day"
    chosen = read_corpus(tmp_path, columns="text=de")
    assert chosen.utterances[0].text == "guten Tag"
    assert "does not apply" not in chosen.readings[0].line()


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ({}, "", "no transcripts"),
        ({}, "a.wav", "without a transcript"),
        ({"a.txt": "words"}, "a.wav", "has no times"),
        ({"a.txt": "It was a fine day.\nWe went out."}, "a.txt", "is not a list"),
        ({"a.txt": "words " * 4000}, "", "over the limit"),
    ],
)
def test_a_recording_without_times_is_pointed_to_align(tmp_path, files, given, cause):
    write(tmp_path, {"a.wav": 2} | files)
    try:
        message = read_corpus(tmp_path / given).problems[0].cause
    except UsageError as error:
        message = str(error)
    assert cause in message
    assert "'halfstep align" in message


def test_subtitles_without_their_recording_are_refused(tmp_path):
    write(tmp_path, {"a.srt": SRT, "b.wav": 2})
    with pytest.raises(UsageError, match="no recording of the same name"):
        read_corpus(tmp_path / "a.srt")
