import random
from pathlib import Path

import pytest

from halfstep.data.corpus.subtitles import files
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.runtime.errors import UsageError

SRT = """1
00:00:01,000 --> 00:00:02,500
Héllo there,
my friend.

2
01:00:03,000 --> 01:00:04,250
1984
"""
SRT_CUES = [(1.0, 2.5, "Héllo there, my friend."), (3603.0, 3604.25, "1984")]

YOUTUBE = """WEBVTT
Kind: captions
Language: en

00:00:00.160 --> 00:00:02.070 align:start position:0%
\x20
so<00:00:00.400><c> we</c><00:00:00.640><c> begin</c>

00:00:02.070 --> 00:00:02.080 align:start position:0%
so we begin
\x20

00:00:02.080 --> 00:00:03.990 align:start position:0%
so we begin
again

00:00:03.990 --> 00:00:04.000 align:start position:0%
again
\x20

00:00:04.000 --> 00:00:05.000 align:start position:0%
again
again
"""


@pytest.fixture
def read(tmp_path):
    def read_file(content, name="talk.srt", encoding="utf-8", tier=None):
        path = tmp_path / name
        path.write_bytes(content.encode(encoding))
        return files.read(path, tmp_path / "talk.wav", TranscriptFiles([path], tmp_path), tier)

    return read_file


def spans(subtitles):
    return [(cue.start, cue.end, cue.text) for cue in subtitles.cues]


def srt(*texts):
    return "".join(
        f"{n}\n00:00:{2 * n:02},000 --> 00:00:{2 * n + 1:02},000\n{text}\n\n"
        for n, text in enumerate(texts, 1)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n", " \n"])
def test_srt_in_any_encoding_and_with_any_line_ending(read, encoding, newline):
    subtitles = read(SRT.replace("\n", newline), encoding=encoding)
    assert spans(subtitles) == SRT_CUES
    assert not subtitles.problems


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n\n", "\n"),
        (",", "."),
        (" --> ", "-->"),
        (" --> ", " -> "),
        (" --> ", " \u2014> "),
        ("00:00:0", "00: 00: 0"),
        ("00:00:0", "0:0:"),
        ("00:00:0", "00:0"),
        (",500", ":500"),
        (",500", ",5"),
        (",500", ",500 X1:10 X2:20 Y1:5 Y2:9"),
        ("2\n01", "01"),
        ("2\n01", "2 01"),
    ],
)
def test_srt_as_other_programs_write_it(read, old, new):
    subtitles = read(SRT.replace(old, new).replace("there.", "there,"))
    assert spans(subtitles) == SRT_CUES


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ("00:00:04,000 --> 00:00:0x,000", "'00:00:0x,000' is not a time"),
        ("00:00:04,000 --> 00:00:75,000", "'00:00:75,000' is not a time"),
        ("00:00:04:12 --> 00:00:05:00", "'00:00:04:12' is not a time"),
        ("-00:00:04,000 --> 00:00:05,000", "is not a time"),
        ("00:00:04,000 -->", "is not like"),
        ("00:00:04,000 00:00:05,000", "is not like"),
        ("00:00:04,000 --> 00:00:03,000", "not after its start"),
        ("at four", "no line of times"),
    ],
)
def test_a_malformed_time_is_named_and_harms_no_other_cue(read, times, cause):
    content = srt("one", "two", "three").replace("00:00:04,000 --> 00:00:05,000", times)
    subtitles = read(content)
    assert spans(subtitles) == [(2, 3, "one"), (6, 7, "three")]
    (problem,) = subtitles.problems
    assert problem.id.endswith("talk.srt line 6")
    assert cause in problem.cause


@pytest.mark.parametrize(
    ("written", "said", "speaker"),
    [
        ('{\\an8}<font color="#fff"><i>Go</i></font> <B>on</B>', "Go on", None),
        ("Tom &amp; Jerry&#39;s&nbsp;R&D &amp;quot;lab", "Tom & Jerry's R&D \"lab", None),
        ("1 < 2 and 3 > 2", "1 < 2 and 3 > 2", None),
        ("one<br>two\\Nthree", "one two three", None),
        ("<v.loud Ann Lee>Hi</v>", "Hi", "Ann Lee"),
        ("<v Ann>Hi\n<v Bob>Bye", "Hi Bye", None),
        ("<ruby>漢<rt>かん</rt></ruby>字", "漢字", None),
        ("- Ready?\n- [nods] Yes.", "Ready? Yes.", None),
        ("-5 degrees", "-5 degrees", None),
        ("&gt;&gt; DR. LEE: Sit.", "Sit.", "DR. LEE"),
        ("[SPEAKER_00]: Sit.", "Sit.", "SPEAKER_00"),
        ("Remember: at 10:30 we go", "Remember: at 10:30 we go", None),
        ("(door\nslams) Who? (Laughter)", "Who?", None),
        ("so (laughs) we (all of us) left", "so we (all of us) left", None),
        ("♪ la la ♪", "la la", None),
        ("a --> b", "a --> b", None),
    ],
)
def test_only_what_is_said_is_kept(read, written, said, speaker):
    (cue,) = read(srt(written)).cues
    assert (cue.text, cue.speaker) == (said, speaker)


def test_cues_without_words_are_no_problem(read):
    subtitles = read(srt("[Music]", "♪♪", "", "(APPLAUSE)", "* sighs *", "Yes."))
    assert spans(subtitles) == [(12, 13, "Yes.")]
    assert not subtitles.problems


def test_names_before_most_cues_are_speakers(read):
    subtitles = read(srt("Ann Lee: Hi.", "bob (he/him): Note: hello.", "Bye."))
    said = [(cue.speaker, cue.text) for cue in subtitles.cues]
    assert said == [("Ann Lee", "Hi."), ("bob", "Note: hello."), (None, "Bye.")]
    assert "speaker" in subtitles.notes[0]


def test_vtt_with_comments_styles_and_named_cues(read):
    content = (
        "WEBVTT - a talk\n\nSTYLE\n::cue { color: red }\n\nintro\n00:01.000 --> 00:02.000 line:0\n"
        "One\n\nNOTE check\nthis\n\nab-12/3\n61:03.000 --> 61:04.000\nTwo\n"
    )
    assert spans(read(content, "talk.vtt")) == [(1, 2, "One"), (3663, 3664, "Two")]


def test_rolling_captions_give_each_line_once(read):
    expected = [(0.16, 2.07, "so we begin"), (2.08, 3.99, "again"), (4, 5, "again")]
    assert spans(read(YOUTUBE, "talk.en.vtt")) == expected


def test_a_word_that_is_said_in_every_cue_is_not_rolling(read):
    assert len(read(srt("Yes.", "Yes.", "Yes.", "Yes.")).cues) == 4


def test_cues_that_stay_on_screen_end_at_the_next(read):
    content = "".join(f"00:0{n}.000 --> 00:0{n + 2}.000\nline {n}\n\n" for n in range(3))
    assert spans(read(content)) == [(0, 1, "line 0"), (1, 2, "line 1"), (2, 4, "line 2")]


def test_cues_are_sorted_and_keep_a_rare_overlap_but_not_a_copy(read):
    extra = "00:00:02,500 --> 00:00:03,500\nmm\n\n"
    subtitles = read(srt("a", "b", "c", "d") + extra + extra)
    assert spans(subtitles)[:3] == [(2, 3, "a"), (2.5, 3.5, "mm"), (4, 5, "b")]


def textgrid(tiers, is_long=True):
    def value(name, written):
        return f"    {name} = {written} " if is_long else str(written)

    span = [value("xmin", 0), value("xmax", 9)]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *span]
    lines += ["tiers? <exists>" if is_long else "<exists>", value("size", len(tiers))]
    for number, (name, items) in enumerate(tiers.items(), 1):
        kind = "IntervalTier" if len(items[0]) == 3 else "TextTier"
        lines += [f"item [{number}]:"] if is_long else []
        lines += [value("class", f'"{kind}"'), value("name", f'"{name}"'), *span]
        lines.append(value("intervals: size", len(items)))
        for index, (*times, text) in enumerate(items, 1):
            lines += [f"intervals [{index}]:"] if is_long else []
            lines += [value("x", time) for time in times]
            lines.append(value("text", '"' + text.replace('"', '""') + '"'))
    return "\n".join(lines) + "\n"


WORDS = [(0, 0.4, "good"), (0.4, 0.9, "day"), (0.9, 2, "sil"), (2, 2.5, "sir")]
PHONES = [(0, 0.2, "G"), (0.2, 0.4, "UH")]


@pytest.mark.parametrize("is_long", [True, False])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_textgrid_with_a_tier_for_each_speaker(read, is_long, encoding):
    tiers = {
        "Ann": [(0, 1e-05, ""), (1e-05, 2, 'Say "é" [1]!\nitem 2'), (2, 9, "<noise>")],
        "bell": [(1.5, "ding")],
        "Bob": [(0, 1.5, ""), (1.5, 4, "I will."), (4, 9, "")],
    }
    subtitles = read(textgrid(tiers, is_long), "talk.TextGrid", encoding)
    assert spans(subtitles) == [(1e-05, 2, 'Say "é" [1]! item 2'), (1.5, 4, "I will.")]
    assert [cue.speaker for cue in subtitles.cues] == ["Ann", "Bob"]


@pytest.mark.parametrize(("prefix", "speaker"), [("", None), ("Ann - ", "Ann")])
def test_an_aligners_words_are_joined_between_pauses(read, prefix, speaker):
    content = textgrid({f"{prefix}phones": PHONES, f"{prefix}words": WORDS})
    subtitles = read(content, "talk.TextGrid")
    assert spans(subtitles) == [(0, 0.9, "good day"), (2, 2.5, "sir")]
    assert subtitles.cues[0].speaker == speaker


def test_one_of_several_tiers_on_the_same_speech_is_read_and_another_can_be_chosen(read):
    tiers = {"mots": WORDS, "en": [(0, 2.5, "Good day, sir.")], "fr": [(0, 2.5, "Bonjour à vous")]}
    subtitles = read(textgrid(tiers), "talk.TextGrid")
    assert spans(subtitles) == [(0, 2.5, "Good day, sir.")]
    assert "the text is that of 'en'" in subtitles.notes[0]
    assert read(textgrid(tiers), "talk.TextGrid", tier="fr").cues[0].text == "Bonjour à vous"
    with pytest.raises(UsageError, match=r"no tier with the name 'de'.*'mots', 'en', 'fr'"):
        read(textgrid(tiers), "talk.TextGrid", tier="de")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (textgrid({"words": WORDS})[:-30], "cut short"),
        (
            textgrid({"words": WORDS}).replace("x = 0.9", "x = O.9", 1),
            "lacks a number in or just before line",
        ),
        (textgrid({"words": WORDS}).replace("size = 4", "size = 3"), "beyond its own sizes"),
        (textgrid({"phones": PHONES}), "no tier with words"),
        ('"Praat chronological TextGrid text file"\n0 9', "long or short form"),
        ("ooBinaryFile\bTextGrid" + "\0" * 20, "binary TextGrid"),
    ],
)
def test_a_textgrid_that_cannot_be_read_is_refused(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content, "talk.TextGrid")


def test_stm_gives_the_cues_of_its_recording(read):
    content = ";; x\ntalk B ann 3 4 <o,f0,female> it 's\nother 1 bob 0 1 no\ntalk 1 bob 1 2 yes\n"
    subtitles = read(content + "talk 1 bob one 2 bad\n", "talk.stm")
    assert spans(subtitles) == [(1, 2, "yes"), (3, 4, "it's")]
    assert [(cue.speaker, cue.channel) for cue in subtitles.cues] == [("bob", 0), ("ann", 1)]
    assert subtitles.problems[0].id.endswith("line 5")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.b.SRT", "a.srt"], "a.b.SRT"),
        (["a.b.en.vtt", "a.b.en-orig.vtt"], "a.b.en.vtt"),
        (["a.b.mp4.srt"], "a.b.mp4.srt"),
        (["a.b.eng.sdh.srt"], "a.b.eng.sdh.srt"),
        (["a.b.de.srt", "a.b.fr.srt", "a.b.vtt"], "a.b.vtt"),
        (["a.b.vtt", "a.b.srt"], "a.b.srt"),
        (["a.b.2.srt", "a.bc.srt", "other/a.b.srt"], None),
    ],
)
def test_subtitles_are_found_by_their_recordings_name(names, expected):
    found = files.SubtitleFinder(map(Path, names)).find(Path("a.b.mp4"))
    assert found == (expected and Path(expected))


def test_subtitles_in_several_languages_are_refused():
    finder = files.SubtitleFinder([Path("a.en.vtt"), Path("a.de.vtt")])
    with pytest.raises(UsageError, match=r"several languages \(a.de.vtt, a.en.vtt\)"):
        finder.find(Path("a.mp4"))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.srt", SRT), ("a.vtt", YOUTUBE), ("a.TextGrid", textgrid({"a": WORDS, "b": PHONES}))],
)
def test_a_damaged_file_gives_valid_cues_or_a_message(read, name, content):
    rng = random.Random(0)
    for _ in range(150):
        at = rng.randrange(len(content))
        damage = rng.choice(["", "\n", '"', "-", "9", ":", "<", "-->", "e99"])
        try:
            subtitles = read(content[:at] + damage + content[at + rng.randrange(9) :], name)
        except UsageError as error:
            assert name in str(error)
        else:
            assert all(0 <= cue.start < cue.end and cue.text for cue in subtitles.cues)
