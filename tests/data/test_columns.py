"""One decision for a list about what its columns are: made, printed, overridden or refused."""

import csv
import datetime
import io
import json

import numpy as np
import openpyxl
import pytest
import soundfile
from corpus_files import json_lines, write

from halfstep import UsageError
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.lists.delimited import split_fields

KETTLE = "The kettle is on."
GATE = "Shut the gate."
KOREAN = (
    "a.wav|비가 옵니다.|비가 옵니다.|1.0|It is raining.\n"
    "b.wav|차 2잔 주세요.|차 두 잔 주세요.|1.2|Two teas."
)


@pytest.fixture
def folder(tmp_path):
    """Holds a.wav, b.wav and c.wav of 3 s, and call.wav with two channels."""
    soundfile.write(tmp_path / "call.wav", np.linspace([0.1, 0.2], [0.2, 0.4], 8000), 8000)
    return write(tmp_path, {"a.wav": 3, "b.wav": 3, "c.wav": 3})


@pytest.fixture
def read(folder):
    def read_list(content, name="list.txt", **options):
        return read_corpus(write(folder, {name: content}) / name, **options)

    return read_list


def texts(corpus):
    return [utterance.text for utterance in corpus.utterances]


def speakers(corpus):
    return [utterance.speaker for utterance in corpus.utterances]


@pytest.mark.parametrize(
    ("content", "choice", "unused"),
    [
        (f"a|{KETTLE}|mira\nb|Yes.|mira\nc|今天下雨了。|tovin", "path=1, text=2, speaker=3", ()),
        (f"a|mira|{GATE}\nb|mira|{GATE}\nc|odel|{GATE}", "path=1, text=3, speaker=2", ()),
        (f"a.wav|0|{GATE}\nb.wav|1|{KETTLE}", "path=1, text=3, speaker=2", ()),
        (f"a|{KETTLE}|1.0\nb|{GATE}|1.0", "path=1, text=2", ("3",)),
        (f"{KETTLE}|a.wav\n{GATE}|b.wav", "path=2, text=1", ()),
        (
            f"u1\ta.wav\t24000\t{GATE}\nu2\tb.wav\t24000\t{KETTLE}",
            "path=2, text=4",
            ("1", "3"),
        ),
        (f"a.wav {KETTLE}\nb.wav {GATE}", "path=1, text=2", ()),
        (f"a a.wav 100.03  {KETTLE}\nb b.wav 360.57  Yes, now.", "path=2, text=4", ("1", "3")),
        (f"a s1 {KETTLE}\nb s1 {GATE}\nc s2 12 gates", "path=1, text=3, speaker=2", ()),
        (f"a.wav|0|{KETTLE}|_\nb.wav|0|{GATE}|_", "path=1, text=3, speaker=2", ("4",)),
        (f'( a "{KETTLE}" )\n( b "{GATE}" )', "path=1, text=2", ()),
        ("a.wav,Well, it is on.\nb.wav,Yes, shut it.", "path=1, text=2", ()),
        ("a|Room 12 is free.|Room twelve is free.\nb|Yes.|Yes.", "path=1, text=3", ("2",)),
        (
            "a.wav|mira|ZH|今天下雨了。\nb.wav|mira|ZH|我买了3本书。\nc.wav|Mira Holt|JA|雨です。",
            "path=1, text=4, speaker=2, language=3",
            (),
        ),
        (f"Datei;Satz\na.wav;{GATE}", "path=Datei, text=Satz", ()),
        (f"path,label,utterance\na.wav,happy,{GATE}", "path=path, text=utterance", ("label",)),
        (f"path,text,text_normalized\na,{GATE},true", "path=path, text=text", ("text_normalized",)),
        (f"path,words,sentence\na,3,{GATE}", "path=path, text=sentence", ("words",)),
        (f"path,label\na.wav,{GATE}", "path=path, text=label", ()),
        (f"path,translation,text\na.wav,Tor zu.,{GATE}", "path=path, text=text", ("translation",)),
        (
            json_lines({"key": "u", "source": "a.wav", "target": GATE, "source_len": 300}),
            "path=source, text=target, id=key",
            ("source_len",),
        ),
        (
            json_lines({"audio_filepath": "a.wav", "text": "12", "normalized_text": "twelve"}),
            "path=audio_filepath, text=normalized_text",
            ("text",),
        ),
        (
            json_lines({"audio_filepath": "a.wav", "text": GATE, "label": "mira", "lang": "en"}),
            "path=audio_filepath, text=text, speaker=label, language=lang",
            (),
        ),
    ],
)
def test_columns_are_decided_for_the_whole_list(read, content, choice, unused):
    corpus = read(content)
    [reading] = corpus.readings
    assert (reading.choice, reading.unused) == (choice, unused)
    assert not corpus.problems


@pytest.mark.parametrize(
    ("content", "cause", "columns", "first_text"),
    [
        (KOREAN, "could be the text", "text=3", "비가 옵니다."),
        ("a|今天下雨|It is raining.\nb|你好|Good day.", "could be the text", "text=2", "今天下雨"),
        ("a|7|mira\nb|3|mira\nc|4|odel", "could be the text", "text=2", "7"),
        ("a|mira holt|yes\nb|mira holt|no", "could be the text", "text=3", "yes"),
        ("a.wav\t24000\nb.wav\t16000", "no column of transcripts", "text=2", "24000"),
        ("a.wav,happy\nb.wav,sad\nc.wav,happy", "as classes or speakers do", "text=2", "happy"),
        ("path,label\na.wav,happy", "no column of transcripts", "text=label", "happy"),
        ("path,translation\na.wav,Tor zu.", "text=translation", "text=Translation", "Tor zu."),
        (f"wav,sentence,transcript\na,{GATE},{KETTLE}", "could be the text", "text=3", KETTLE),
        (f"a.wav|b.wav|{GATE}", "could be the path", "path=1", GATE),
        (f"a.wav|0.5|1.5|{GATE}", "start=2,end=3", "start=2,end=3", GATE),
        (f"a.wav|0.5|1.5|{GATE}", "start=none", "start=none", GATE),
        (f"path,from,to,text\na,0,1,{GATE}\na,1,2,x", "start=from", "start=from,end=to", GATE),
        (f"call.wav|A|{GATE}\ncall.wav|B|{KETTLE}", "may be the channel", "channel=2", GATE),
        ("a|привет|Hello there.\nb|спасибо|Thank you.", "could be the text", "text=2", "привет"),
        (f"path,start,text\na,1,{GATE}\na,2,x", "none is named as their end", "end=none", GATE),
        (f"path,time,text\na,0-1,{GATE}\na,1-2.5,x", "times of segments", "start=none", GATE),
        ("path,text\na.wav,t/a.json", "names files", "text=text", "t/a.json"),
        (f"wav,text,source_lang,target_lang\na,{GATE},de,en", "translations", "text=text", GATE),
        (f"path,sentence,prompt\na,17,{GATE}", "could be the text", "text=prompt", GATE),
        (f"a|Tor zu.|{GATE}\nb||{KETTLE}\nc||Yes.", "could be the text", "text=2", "Tor zu."),
        ("a|Det er kaldt i dag.|Det er koldt i dag.", "the text", "text=2", "Det er kaldt i dag."),
        (f"file,clip,text\nc.wav,a.wav,{GATE}\nc.wav,b.wav,x", "the path", "path=clip", GATE),
        (f"where,what\nx,{GATE}", "not a list", "path=where,text=what", GATE),
    ],
)
def test_doubt_is_refused_and_the_flag_settles_it(read, content, cause, columns, first_text):
    with pytest.raises(UsageError, match=cause):
        read(content)
    assert texts(read(content, columns=columns))[0] == first_text


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("text", "ROLE=COLUMN"),
        ("words=2", "no role 'words'"),
        ("text=2,text=3", "twice"),
        ("text=0", "no such column"),
        ("text=9", "no such column"),
        ("text=translation", "Its columns are: path, text"),
        ("path=none", "no such column"),
        ("path=1,text=1", "both the path and the text"),
    ],
)
def test_a_flag_that_does_not_fit_the_list_is_refused(read, columns, cause):
    with pytest.raises(UsageError, match=cause):
        read(f"path,text\na.wav,{GATE}", columns=columns)


@pytest.mark.parametrize(
    "rows",
    [
        ["one|A quiet room.", "one|A door slams.", "two|Spoken fast.", "two|By a child."],
        ["sol|The sun.", "sol|The sun.", "sol|Sunshine.", "mar|The sea."],
        ["gate|Shut the gate.", "gate|A gate creaks.", "tea|Tea is ready.", "tea|More tea?"],
    ],
    ids=["digits", "translated", "in a sentence"],
)
def test_repeated_words_that_may_be_what_is_said_are_not_taken_for_speakers(read, rows):
    content = "".join(f"{number}.wav|{row}\n" for number, row in enumerate(rows))
    with pytest.raises(UsageError, match="--columns text="):
        read(content)
    assert texts(read(content, columns="text=2")) == [row.partition("|")[0] for row in rows]


def test_labels_are_speakers_for_a_recipe_without_text(read):
    content = "a.wav,mira\nb.wav,odel\nc.wav,mira"
    assert speakers(read(content, needs_text=False)) == ["mira", "odel", "mira"]
    assert speakers(read("a.wav,mira\nb.wav,odel", needs_text=False)) == ["mira", "odel"]
    manifest = json_lines({"audio_filepath": "a.wav", "duration": 3, "label": "mira"})
    assert speakers(read(manifest, needs_text=False)) == ["mira"]


def test_paths_may_start_at_a_folder_above_the_list(folder):
    write(folder, {"x/y/list.csv": f"path,text\nx/y/d.wav,{GATE}", "x/y/d.wav": 1})
    corpus = read_corpus(folder / "x/y/list.csv")
    assert corpus.utterances[0].audio.path == folder / "x/y/d.wav"
    assert f"start at {folder}." in corpus.readings[0].line()


def test_quotes_between_bars_are_text_unless_they_were_escaped(read):
    assert texts(read('a|"Shut it."\nb|"No," he said.')) == ['"Shut it."', '"No," he said.']
    assert texts(read('a|"He said ""no"" twice."\nb|Yes.')) == ['He said "no" twice.', "Yes."]


def test_a_column_of_text_files_gives_their_content(read, folder):
    write(folder, {"txt/a.txt": f"{GATE}\n"})
    corpus = read("a.wav,txt/a.txt\nb.wav,txt/b.txt")
    assert texts(corpus) == [GATE]
    assert "b.txt" in corpus.problems[0].cause


@pytest.mark.parametrize(
    "content",
    [
        "a|यह पहला वाक्य है | यह दूसरा है |\nb|यह घर है |",
        "path,text,translation\na,Hola,Hello, friend\nb,Adiós amigo,See you later.",
        "path,text,speaker\na,Hello,Holt, Mira\nb,Yes,mira",
    ],
)
def test_a_row_with_a_delimiter_that_may_be_anyones_is_named(read, content):
    corpus = read(content)
    assert [utterance.id for utterance in corpus.utterances] == ["b"]
    assert "may be text" in corpus.problems[0].cause


@pytest.mark.parametrize(
    ("value", "cause"),
    [(float("nan"), "NaN"), (["a", "b"], "a list"), ({"en": "a"}, "an object"), (7, "the number")],
)
def test_a_json_value_that_is_no_string_never_becomes_text(read, value, cause):
    corpus = read(json_lines({"path": "a.wav", "text": value}, {"path": "b.wav", "text": GATE}))
    assert texts(corpus) == [GATE]
    assert cause in corpus.problems[0].cause


def test_a_cell_is_read_as_it_was_seen_or_is_named(folder):
    book = openpyxl.Workbook()
    book.active.append(["path", "text", "start"])
    for text in ["#N/A", datetime.date(2026, 5, 5), 0.5, 12.5]:
        book.active.append(["a.wav", text, datetime.time(0, 0, 1)])
    book.active["B4"].number_format = "0%"
    book.save(folder / "list.xlsx")
    corpus = read_corpus(folder / "list.xlsx")
    assert [(u.text, u.audio.start) for u in corpus.utterances] == [("12.5", 1)]
    for problem, cause in zip(corpus.problems, ["#N/A", "a date", "the number"], strict=True):
        assert cause in problem.cause


def test_bad_times_are_named_and_never_mean_the_whole_file(read):
    corpus = read("path,text,start,end\na,x,soon,2\nb,y,1.5,0.5\nc,z,1,2")
    assert [(u.audio.start, u.audio.end) for u in corpus.utterances] == [(1, 2)]
    assert "'soon', is not a time" in corpus.problems[0].cause
    assert "not after its start" in corpus.problems[1].cause


@pytest.mark.parametrize("names", [("A", "B"), ("left", "Right"), ("0", "1"), ("1", "2")])
def test_a_column_selects_the_channel_however_it_counts(read, names):
    corpus = read("path,channel,text\ncall.wav,{},x\ncall.wav,{},y".format(*names))
    assert [utterance.audio.channel for utterance in corpus.utterances] == [0, 1]
    assert len({utterance.id for utterance in corpus.utterances}) == 2


def test_a_channel_that_may_be_either_is_refused(read):
    content = "path,channel,text\ncall.wav,1,x"
    with pytest.raises(UsageError, match="channel_from_1=channel"):
        read(content)
    assert read(content, columns="channel_from_1=channel").utterances[0].audio.channel == 0


@pytest.mark.parametrize("row", ["call.wav,Cooking with Mira,x", "a.wav,B,x"])
def test_a_column_that_selects_no_channel_is_named_as_unused(read, row):
    corpus = read(f"path,channel,text\n{row}")
    assert corpus.utterances[0].audio.channel is None
    assert corpus.readings[0].unused == ("channel",)


def test_check_and_lm_print_the_reading_and_obey_the_flag(cli, folder):
    listing = write(folder, {"list.txt": KOREAN}) / "list.txt"
    line = cli("check", listing, "--columns", "path=1,text=3")[1].splitlines()[0]
    assert "path=1, text=3" in line
    assert "audio 'a.wav', text '비가 옵니다.'" in line
    assert "Not used: columns 2, 4, 5." in line
    [reading] = json.loads(cli("check", listing, "--columns", "text=5", "--json")[1])["readings"]
    assert reading["columns"] == {"path": "1", "text": "5"}
    assert reading["sample"]["text"] == "It is raining."
    _, model, notices = cli("lm", listing, "--columns", "text=3")
    assert "text=3" in notices
    assert "옵니다" in model or "주세요" in model
    assert "raining" not in model


def test_control_characters_in_names_are_spelled_out(cli, folder):
    name = "\x1b[2Jx\ty\nz.wav"
    write(folder, {"list.jsonl": json_lines({"path": name, "text": "\x1b]0;title\x07"})})
    for flags in ([], ["--list"]):
        printed = "".join(cli("check", folder / "list.jsonl", *flags)[1:])
        assert r"\x1b[2Jx\ty\nz.wav" in printed
        assert not {"\x1b", "\t", "\x07"} & set(printed)
    assert cli("check", folder / name)[2].count("\n") == 1


@pytest.mark.parametrize("piece", ['"a,', '" ,', 'a"",', '"a"b,'])
def test_a_line_of_stray_quotes_keeps_them_all(piece):
    line = piece * 100_000  # minutes of work if each field is compared with the rest of the line
    assert ",".join(split_fields(line, ",")).count("a") == line.count("a")
    assert len(split_fields(line, ",")) > 50_000


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("order", [("path", "text"), ("text", "path"), ("path", "text", "speaker")])
@pytest.mark.parametrize("has_header", [False, True])
def test_a_quoted_cell_may_have_line_breaks(read, delimiter, order, has_header):
    said = [GATE, "The kettle\nis on.", "Bring a torch."]
    content = io.StringIO()
    writer = csv.DictWriter(content, order, extrasaction="ignore", delimiter=delimiter)
    if has_header:
        writer.writeheader()
    for name, text in zip("abc", said, strict=True):
        writer.writerow({"path": f"{name}.wav", "text": text, "speaker": "mira"})
    corpus = read(content.getvalue())
    assert texts(corpus) == said
    assert not corpus.problems


@pytest.mark.parametrize("delimiter", "\t|")
def test_a_quotation_over_two_rows_does_not_join_them(read, delimiter):
    said = ['"Shut the gate,', 'and bring a torch."']
    assert texts(read(f"a{delimiter}{said[0]}\nb{delimiter}{said[1]}")) == said


@pytest.mark.parametrize(
    ("names", "first", "second", "columns"),
    [
        ("startTime,stopTime", "0.5,1", "1.5,2.5", None),
        ("start,dur", "0.5,0.5", "1.5,1", None),
        ("offset_ms,duration_ms", "500,500", "1500,1000", None),
        ("onset,offset", "0.5,1", "1.5,2.5", "end=offset"),
        ("start,length", "0.5,0.5", "1.5,1", "duration=length"),
        ("start,end", "4000,8000", "12000,20000", "start_sample=start,end_sample=end"),
    ],
)
def test_a_segment_never_loses_its_end(read, names, first, second, columns):
    content = f"path,{names},text\na.wav,{first},{GATE}\na.wav,{second},{KETTLE}"
    if columns:
        with pytest.raises(UsageError, match=f"--columns {columns}"):
            read(content)
    sources = [utterance.audio for utterance in read(content, columns=columns).utterances]
    assert [(source.start, source.end) for source in sources] == [(0.5, 1), (1.5, 2.5)]


@pytest.mark.parametrize(
    "document",
    [
        {"a.wav": GATE, "b.wav": KETTLE},
        {"path": ["a.wav", "b.wav"], "text": [GATE, KETTLE]},
        {"path": {"0": "a.wav", "7": "b.wav"}, "text": {"7": KETTLE, "0": GATE}},
    ],
    ids=["by audio", "columns", "pandas"],
)
def test_one_json_object_may_hold_the_whole_list(read, document):
    corpus = read(json.dumps(document), "list.json")
    assert [(u.id, u.text) for u in corpus.utterances] == [("a", GATE), ("b", KETTLE)]


def test_concatenated_manifests_may_differ_in_their_keys(read):
    entries = [{"wav": "a.wav", "sentence": GATE}, {"audio_filepath": "b.wav", "text": KETTLE}]
    corpus = read(json_lines(*entries))
    assert [(u.id, u.text) for u in corpus.utterances] == [("a", GATE), ("b", KETTLE)]


@pytest.mark.parametrize("value", ["nan", "['shut', 'it']", "{'en': 'shut it'}", "b'shut it'"])
def test_pythons_spelling_of_a_value_is_not_text(read, value):
    corpus = read(f"path\ttext\na\t{value}\nb\t[noise] nan [noise]")
    assert texts(corpus) == ["[noise] nan [noise]"]
    assert "Python's spelling" in corpus.problems[0].cause


def test_a_manifest_of_one_line_is_one_utterance(read):
    entry = {"source": {"path": "a.wav", "text": GATE}, "target": {"text": "Tor zu."}}
    assert texts(read(json_lines(entry), "list.json", columns="text=source.text")) == [GATE]


def test_many_different_labels_are_words_and_no_classes(read):
    words = [f"{first}{second}t" for first in "bchms" for second in "aeiou"]
    assert texts(read("path,label\n" + "".join(f"a.wav,{word}\n" for word in words))) == words


def test_emotions_are_not_speakers(read):
    corpus = read(f"a|{GATE}|sad|mira\nb|{KETTLE}|happy|mira\nc|Bring a torch.|sad|mira")
    assert corpus.readings[0].choice == "path=1, text=2, speaker=4"


def test_the_times_in_a_transcript_file_are_never_its_text(tmp_path):
    files = {
        "timit.txt": f"0 8000 {GATE}",
        "digits.txt": "0 4 7\n1 2 3",
        "audacity.txt": f"0.000000\t0.500000\t{GATE}\n0.500000\t1.000000\t{KETTLE}",
        "htk.lab": "0 2500000 sil\n2500000 5000000 a",
    }
    clips = {f"{name[:-4]}.wav": 1 for name in files}
    corpus = read_corpus(write(tmp_path, files | clips))
    assert texts(corpus) == ["0 4 7 1 2 3", GATE]
    assert [problem.id for problem in corpus.problems] == ["audacity", "htk"]


def test_fairseq_transcripts_that_lack_one_line_are_refused(read, folder):
    write(folder, {"list.wrd": f"{KETTLE}\n"})
    with pytest.raises(UsageError, match="1 lines for the 2 audio files"):
        read(".\na.wav\t24000\nb.wav\t24000\n", "list.tsv")


def test_a_word_between_spaces_that_may_be_the_speaker_is_asked_about(folder, read):
    clips = {"ann/1.wav": KETTLE, "ann/2.wav": GATE, "bo/1.wav": "Yes, right now."}
    write(folder, dict.fromkeys(clips, 3))
    content = "\n".join(f"{path} {path.split('/')[0]} {text}" for path, text in clips.items())
    with pytest.raises(UsageError, match="If it is a speaker, give --columns text=3"):
        read(content)
    assert texts(read(content, columns="text=2"))[0] == f"ann {KETTLE}"
    corpus = read(content, columns="text=3")
    assert texts(corpus) == list(clips.values())
    assert speakers(corpus) == ["ann", "ann", "bo"]


def test_a_path_that_is_named_by_its_text_takes_no_word_of_it(folder, read):
    clips = {f"turn_{what}.wav": f"turn {what} now" for what in ("left", "right", "back")}
    write(folder, dict.fromkeys(clips, 3))
    corpus = read("\n".join(f"{path} {text}" for path, text in clips.items()))
    assert texts(corpus) == list(clips.values())
