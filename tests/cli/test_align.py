"""``halfstep align``, with a small model that has learnt the tones."""

import csv
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from checkpoints import save_whisper
from jobs import SAMPLE_RATE, WORDS, speak

from halfstep.cli.main import main
from halfstep.recipes.common.ctc import CtcRecogniser

pytestmark = pytest.mark.slow


class Said(NamedTuple):
    text: str
    start: float
    end: float


def train(recipe, tones, run, *flags):
    flags = ["--preset=tiny", "--steps=150", "--precision=fp32", "--no-augment", *flags]
    main(["train", recipe, str(tones), "--workers=0", "--out", str(run), *flags])
    return run


@pytest.fixture(scope="module")
def model(tones, tmp_path_factory):
    return train("conformer", tones, tmp_path_factory.mktemp("model") / "run")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))


def record(path, count=12, seed=0):
    """Write sentences of tones with a second between them."""
    rng = np.random.default_rng(seed)
    parts = []
    said = []
    for _ in range(count):
        words = rng.choice(list(WORDS), rng.integers(5, 9)).tolist()
        start = sum(map(len, parts)) / SAMPLE_RATE
        parts += [speak(words, rng), rng.normal(0, 0.003, SAMPLE_RATE)]
        text = f'"{words[0].capitalize()}, {" ".join(words[1:])}!"'
        said.append(Said(text, start + 0.1, start + len(parts[-2]) / SAMPLE_RATE - 0.1))
    Path(path).parent.mkdir(exist_ok=True)
    soundfile.write(path, np.concatenate(parts), SAMPLE_RATE)
    return said


def write_transcript(path, said):
    Path(path).write_text("\n".join(each.text for each in said))


def rows_of(path="list.tsv"):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def assert_cut_as_said(rows, said):
    assert [row["text"] for row in rows] == [each.text for each in said]
    for row, each in zip(rows, said, strict=True):
        assert each.start - 0.4 < float(row["start"]) <= each.start + 0.02
        assert each.end - 0.02 <= float(row["end"]) < each.end + 0.4


def test_a_loose_transcript_becomes_a_list_that_train_reads(cli, model):
    said = record("talk.wav")
    write_transcript("talk.txt", [Said("Chapter <script>One", 0, 0), *said[:4], *said[6:]])
    status, out, messages = cli(
        "align", "talk.wav", "--out=list.tsv", "--model", model, "--words=words.tsv"
    )

    assert status == 0 and "10 segments" in out
    rows = rows_of()
    assert list(rows[0]) == ["path", "start", "end", "text", "confidence", "origin"]
    assert {(row["path"], row["origin"]) for row in rows} == {("talk.wav", "transcript")}
    assert_cut_as_said(rows, said[:4] + said[6:])
    words = rows_of("words.tsv")
    assert " ".join(row["word"] for row in words) == " ".join(row["text"] for row in rows)

    log = Path("list.left_out.log").read_text()
    for report in (messages, log):
        assert "talk.txt line 1: text that is not spoken: Chapter" in report
        assert "speech that is not in the text" in report
    page = Path("list.html").read_text()
    assert page.count("<audio") == 10
    assert "Chapter &lt;script&gt;One" in page

    status, out, _ = cli("check", "list.tsv", "--list")
    assert [json.loads(line)["text"] for line in out.splitlines()] == [row["text"] for row in rows]
    flags = ("--preset=tiny", "--steps=1", "--precision=fp32", "--workers=0")
    status, _, messages = cli("train", "conformer", "list.tsv", "--out=run", *flags)
    assert status == 0 and "Left out" not in messages


def test_an_interviews_names_become_the_speakers(cli, model):
    said = record("talk.wav", count=4)
    turns = [f"[00:{each.start:05.2f}] {'QA'[n % 2]}: {each.text}" for n, each in enumerate(said)]
    Path("talk.txt").write_text("\n".join(turns))
    assert cli("align", "talk.wav", "--out=list.tsv", "--model", model)[0] == 0
    assert_cut_as_said(rows_of(), said)
    assert [row["speaker"] for row in rows_of()] == list("QAQA")


def test_what_is_taken_off_a_transcript_is_said_and_verbatim_keeps_it(cli, model):
    write_transcript("talk.txt", record("talk.wav"))
    text = Path("talk.txt")
    text.write_text(text.read_text().rstrip() + " [2]\n")
    command = ("align", "talk.wav", "--model", model, "--out", "list.tsv")
    status, _, said = cli(*command)
    assert status == 0
    assert "times in brackets are taken off in 1 line(s)" in " ".join(said.split())
    assert "[2]" not in Path("list.tsv").read_text() + Path("list.left_out.log").read_text()

    status, _, said = cli(*command, "--verbatim")
    assert status == 0
    assert "taken off" not in said
    assert "[2]" in Path("list.tsv").read_text() + Path("list.left_out.log").read_text()


def test_a_model_of_phones_aligns_too(cli, tones):
    run = train("conformer-mmi", tones, Path("run"), "--lexicon=letters")
    said = record("talk.wav")
    write_transcript("talk.txt", said[:4] + said[6:])
    assert cli("align", "talk.wav", "--out=list.tsv", "--model", run)[0] == 0
    assert_cut_as_said(rows_of(), said[:4] + said[6:])


def test_subtitles_that_are_late_and_drift_get_the_audios_times(cli, model):
    said = record("talk.wav", count=8)

    def late(seconds):
        return f"00:00:{3 + 1.04 * seconds:06.3f}"

    cues = [f"{late(each.start)} --> {late(each.end)}\n<v Ann>{each.text}\n" for each in said]
    Path("talk.en.vtt").write_text("\n".join(["WEBVTT\n", *cues]))
    assert cli("align", "talk.wav", "--out=list.tsv", "--model", model)[0] == 0
    assert_cut_as_said(rows_of(), said)
    assert {(row["origin"], row["speaker"]) for row in rows_of()} == {("subtitles", "Ann")}


def test_each_side_of_a_call_is_aligned_with_its_own_channel(cli, model):
    sides = [record(f"side{seed}.wav", count=3, seed=seed) for seed in (0, 1)]
    channels = [soundfile.read(f"side{seed}.wav")[0] for seed in (0, 1)]
    length = max(map(len, channels))
    padded = [np.pad(samples, (0, length - len(samples))) for samples in channels]
    soundfile.write("call.wav", np.stack(padded, axis=1), SAMPLE_RATE)
    lines = [
        f"call {channel} {channel}1 {each.start:.2f} {each.end:.2f} {each.text}\n"
        for channel, side in zip("AB", sides, strict=True)
        for each in side
    ]
    Path("call.stm").write_text("".join(lines))
    assert cli("align", "call.wav", "--out=list.tsv", "--model", model)[0] == 0
    for channel, side in zip("12", sides, strict=True):
        assert_cut_as_said([row for row in rows_of() if row["channel_from_1"] == channel], side)


def test_a_folder_goes_on_past_bad_files_and_marks_the_models_own_labels(cli, model):
    said = record("talks/a.wav", count=4)
    write_transcript("talks/a.txt", said)
    unwritten = record("talks/more/b.flac", count=3, seed=1)
    Path("talks/broken.wav").write_text("not audio")
    status, out, messages = cli("align", "talks", "--out=lists/list.tsv", "--model", model)

    assert status == 0 and "3 are model-labelled" in out
    assert "Cannot align talks/broken.wav" in messages
    assert "broken.wav" in Path("lists/list.left_out.log").read_text()
    rows = rows_of("lists/list.tsv")
    assert_cut_as_said(rows[:4], said)
    bare = [
        each._replace(text=each.text.lower().strip('"!').replace(",", "")) for each in unwritten
    ]
    assert_cut_as_said(rows[4:], bare)
    assert [row["origin"] for row in rows] == ["transcript"] * 4 + ["model-labelled"] * 3
    assert "Left out" not in cli("check", "lists/list.tsv")[2]


@pytest.mark.parametrize("has_text", [True, False])
def test_after_a_kill_only_the_rest_is_computed(cli, model, monkeypatch, has_text):
    said = record("talk.wav", count=20)
    if has_text:
        write_transcript("talk.txt", said)
    calls = []
    emissions = CtcRecogniser.emissions

    def counting(recogniser, clips):
        if len(calls) == last_call:
            raise SystemExit(137)
        calls.append(clips)
        return emissions(recogniser, clips)

    def calls_of_a_run(status):
        calls.clear()
        assert cli("align", "talk.wav", "--out=list.tsv", "--model", model)[0] == status
        return len(calls)

    monkeypatch.setattr(CtcRecogniser, "emissions", counting)
    last_call = None
    all_calls = calls_of_a_run(0)
    whole = Path("list.tsv").read_bytes()
    assert calls_of_a_run(0) <= 1
    shutil.rmtree("cache")
    for path in Path().glob("list.*"):
        path.unlink()

    last_call = 4
    calls_of_a_run(137)
    assert not Path("list.tsv").exists()
    [stored] = Path("cache/align").iterdir()
    stored.write_bytes(stored.read_bytes()[:-5])  # the kill came in the middle of a write
    last_call = None
    assert calls_of_a_run(0) <= all_calls - 2
    assert Path("list.tsv").read_bytes() == whole


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Совсем другой язык.", "cannot spell 100% of its words"),
        ("Room for a firm idea. Some dream of fame.\n" * 10, "does not match its text"),
        ("Dóm, mír, řád a sad.", "cannot spell 60% of its words"),
        ("[music]", "has no words"),
    ],
)
def test_a_text_that_cannot_be_aligned_gets_one_message_and_no_list(cli, model, text, cause):
    record("talk.wav")
    Path("talk.txt").write_text(text, encoding="utf-8")
    status, _, messages = cli("align", "talk.wav", "--out=list.tsv", "--model", model)
    assert status == 2 and cause in messages
    assert len(messages.splitlines()) == 1
    assert not list(Path().glob("list.*"))


def test_mistakes_in_the_command_are_refused(cli, model):
    write_transcript("talk.txt", record("talk.wav", count=2))
    Path("mine.tsv").write_text("path\ttext\n")
    Path("empty").mkdir()
    save_whisper(Path("whisper"))
    for arguments, cause in [
        ("talk.wav --out mine.tsv", "mine.tsv exists"),
        ("talk.wav --out list.json", "a .tsv or a .csv file"),
        ("talk.wav --out list.tsv --words list.tsv", "the same file"),
        ("talk.txt --out list.tsv", "is a text"),
        ("gone.wav --out list.tsv", "does not exist"),
        ("empty --out list.tsv", "no audio or video file"),
        (". --text talk.txt --out list.tsv", "--text is for one recording"),
        ("talk.wav --out list.tsv --model whisper", "Aligning talk.txt takes a model of conformer"),
    ]:
        status, _, messages = cli("align", "--model", model, *arguments.split())
        assert status == 2 and cause in messages, arguments
