"""Measuring what fine-tuning makes a model forget, and choosing the best checkpoint by it."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from checkpoints import save_ctc, save_whisper
from expect import refusal, succeed
from jobs import make_corpus, speak

from halfstep import Examples, Options, Recipe
from halfstep.data.audio import piper
from halfstep.engine.fit import fit
from halfstep.engine.options import RunOptions
from halfstep.engine.run.notices import NoticeLog
from halfstep.recipes import building
from halfstep.recipes.common.forgetting import check, punctuation, sources
from halfstep.recipes.common.forgetting.speech import LooseClip, Span, Speech
from halfstep.recipes.whisper import forgetting_scores, long_form
from halfstep.recipes.whisper.forgetting_scores import TimedText
from halfstep.report.analysis import forgetting
from halfstep.runtime.errors import UsageError

RATE = 16000
QUICK = ("--steps", 2, "--precision", "fp32", "--workers", 0)
FIRST_TIMESTAMP = 1000


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {
        "wav2vec2": save_ctc(folder / "ctc"),
        "whisper": save_whisper(folder / "whisper", seconds=3, max_target_positions=48),
    }


class HummingVoice:
    sample_rate = 22050

    def __init__(self, _file):
        pass

    def speak(self, phonemes):
        return np.sin(np.arange(40 * len(phonemes), dtype=np.float32) / 10)


def validations(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line for line in lines if "valid_score" in line}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["wav2vec2", "whisper"])
def test_the_users_general_speech_is_scored_before_and_after(
    cli, tmp_path, tones, pretrained, recipe
):
    (tmp_path / "general").mkdir()
    general = make_corpus(tmp_path / "general", 4)
    run = tmp_path / "run"
    command = ("train", recipe, tones, "--from", pretrained[recipe], "--out", run, *QUICK)

    out, err = succeed(cli, *command, "--general", general)

    assert "General speech is scored on 4 of the 4 utterances" in err
    assert "WER on general speech" in out
    assert ("words written for silence and noise" in out) == (recipe == "whisper")
    assert "WER on general speech" in (run / "report.html").read_text()
    assert [step for step, line in validations(run).items() if "valid_general_wer" in line] == [
        0,
        2,
    ]

    shutil.rmtree(tmp_path / "general")
    out, _ = succeed(cli, *command, "--steps", 3)
    assert "valid_general_wer" in validations(run)[3]
    assert "WER on general speech" in out


def test_general_speech_that_is_unusable_is_refused_before_training(
    cli, tmp_path, tones, pretrained
):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "general.csv").write_text("path,text\nempty.wav,hello\n")
    run = tmp_path / "run"
    command = ("train", "wav2vec2", tones, "--from", pretrained["wav2vec2"], "--out", run)
    message = refusal(cli, *command, "--general", tmp_path / "general.csv")
    assert "No utterance of --general is usable" in message
    assert not run.exists()


def build_with_general(source, tones, folder, task, **flags):
    soundfile.write(folder / "general.wav", speak(["do"], np.random.default_rng(0)), RATE)
    row = {"audio_filepath": "general.wav", "text": "do", "task": task}
    general = folder / "general.jsonl"
    general.write_text(json.dumps(row))
    options = Options(data=(tones,), start_from=source, general=(general,), **flags)
    return building.build("wav2vec2", options)


def test_general_speechs_task_may_be_spelled_in_any_way(tmp_path, tones, pretrained, capsys):
    build_with_general(pretrained["wav2vec2"], tones, tmp_path, "Transcribe")
    assert "General speech is scored on 1 of the 1 utterances" in capsys.readouterr().err


def test_the_language_that_general_speech_is_taken_for_is_said(tmp_path, tones, pretrained, capsys):
    build_with_general(pretrained["wav2vec2"], tones, tmp_path, "transcribe", language="tr")
    assert "--general is taken to be in the run's language" in capsys.readouterr().err


def test_general_speech_for_another_task_is_refused_for_that(tmp_path, tones, pretrained):
    with pytest.raises(UsageError, match="every row of --general has another task"):
        build_with_general(pretrained["wav2vec2"], tones, tmp_path, "translate")


def test_general_speech_that_is_not_used_is_named(tmp_path, tones, pretrained, capsys):
    source = pretrained["wav2vec2"]
    build_with_general(source, tones, tmp_path, "transcribe", no_forgetting_check=True)
    assert "--general is not used" in capsys.readouterr().err


def test_without_the_voices_the_run_says_so_and_scores_the_rest(
    cli, tmp_path, tones, pretrained, monkeypatch
):
    def no_hub(_file):
        raise OSError("no route")

    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(piper, "PiperVoice", no_hub)
    monkeypatch.setattr(check, "_MIN_PARAMETERS", 0)
    run = tmp_path / "run"
    out, err = succeed(
        cli, "train", "whisper", tones, "--from", pretrained["whisper"], "--out", run, *QUICK
    )
    assert "General speech is not scored" in err
    assert "no route" in (run / "report.html").read_text()
    assert "WER on a long recording" in out
    assert "general speech" not in out


def test_the_built_in_sentences_are_spoken_once_on_a_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(piper, "PiperVoice", HummingVoice)
    first = sources.built_in(RATE)
    monkeypatch.setattr(piper, "PiperVoice", None)
    second = sources.built_in(RATE)

    assert sum(len(span.text.split()) for span in first.spans) > 500
    assert second.spans == first.spans
    assert second.is_built_in
    np.testing.assert_array_equal(second.samples, first.samples)


def test_a_clips_times_leave_out_its_silence():
    tone = 0.3 * np.sin(np.arange(RATE // 2, dtype=np.float32) / 3)
    samples = np.pad(tone, RATE)
    speech = Speech.join([LooseClip(samples, "hello", "en")] * 2, RATE)
    span = speech.spans[1]
    assert span.voice_start - span.start == pytest.approx(1.0, abs=0.06)
    assert span.end - span.voice_end == pytest.approx(1.0, abs=0.06)
    np.testing.assert_allclose(speech.samples_of(span), samples, atol=1e-4)


def forgetful_recipe(protected):
    """Each step gains a point on the validation data, and from the third loses five elsewhere."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)

    def evaluate(model):
        steps = model.weight.item()
        wer = 50 - steps
        return {"wer": wer, "general_wer": 5 + 5 * max(steps - 2, 0), "score": wer}

    return Recipe(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        loss=lambda model, _batch: -model.weight.sum(),
        data=Examples([0.0], [1.0], torch.tensor),
        evaluate=evaluate,
        objective="score",
        protected=protected,
        schedule=lambda _step, _total: 1.0,
        scores_first=True,
    )


def fit_forgetful(run, steps, protected):
    options = RunOptions(out=run, steps=steps, validate_every_steps=1, precision="fp32", workers=0)
    return fit(forgetful_recipe(protected), options, on_start=lambda: None)


def test_the_best_checkpoint_is_one_that_has_not_forgotten(tmp_path, capsys):
    fit_forgetful(tmp_path, 3, ["general_wer"])
    scores = fit_forgetful(tmp_path, 6, ["general_wer"])  # the starting scores outlast a resume

    assert scores["wer"] == 48
    assert scores["general_wer"] == scores["general_wer_before"]
    assert validations(tmp_path)[6]["valid_forgetting_penalty"] == 18
    assert "have forgotten more" in capsys.readouterr().err
    assert "Kept" in (tmp_path / "report.html").read_text()


def test_a_narrow_run_takes_the_best_on_its_data_and_shows_the_loss(tmp_path, capsys):
    scores = fit_forgetful(tmp_path, 6, protected=())

    assert scores["wer"] == 44
    assert "has forgotten" not in capsys.readouterr().err
    page = (tmp_path / "report.html").read_text()
    assert "has forgotten some of what it could do" in page
    assert "25.0%" in page


def test_a_loss_that_no_checkpoint_avoids_is_a_warning(tmp_path, capsys):
    options = RunOptions(out=tmp_path, steps=4, precision="fp32", workers=0)
    notices = NoticeLog()
    with notices.listening():
        fit(forgetful_recipe(["general_wer"]), options, on_start=lambda: None, notices=notices)
    assert "the WER on general speech went from 5.0% to 15.0%" in capsys.readouterr().err
    assert '"kind": "forgetting"' in (tmp_path / "events.jsonl").read_text()


@pytest.mark.parametrize(
    ("before", "after", "penalty"),
    [
        ({"general_wer": 5}, {"general_wer": 6.9}, 0),
        ({"general_wer": 5}, {"general_wer": 10}, 3),
        ({"general_wer": 90}, {"general_wer": 100}, 0),
        ({"general_punctuated": 100}, {"general_punctuated": 0}, 8.5),
        ({"general_punctuated": 0}, {"general_punctuated": 100}, 0),
        ({"silence_words": 0}, {"silence_words": 800}, 25),
        ({}, {"general_wer": 50}, 0),
    ],
)
def test_only_a_loss_beyond_chance_counts(before, after, penalty):
    assert forgetting.penalty(before, after, forgetting.MEASURES) == pytest.approx(penalty)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("Yes, it is.", True), ("it's well-known", False), ("YES.", False), ("你好。", True)],
)
def test_case_and_punctuation_are_noticed(text, expected):
    assert punctuation.is_punctuated(text) == expected


def test_timestamps_are_compared_with_the_times_of_their_words():
    spans = [
        Span(start=0, end=4, voice_start=1, voice_end=3, text="One fine day", language="en"),
        Span(start=4, end=9, voice_start=5, voice_end=8, text="we went home.", language="en"),
    ]

    def error(*segments):
        return forgetting_scores.timestamp_error(
            [TimedText(*segment) for segment in segments], spans, "en"
        )

    assert error((1, 3, "One fine day,"), (5, 8, "we went home.")) == 0
    assert error((1, 6, "one nice day we"), (6, 8, "went home")) == 0
    assert error((2, 4, "One fine day,"), (6, 9, "we went home.")) == 1
    assert error((0, 30, "")) == forgetting_scores.MAX_TIMESTAMP_ERROR


def at(seconds):
    return FIRST_TIMESTAMP + 50 * seconds


@pytest.mark.parametrize(
    ("tokens", "times", "advance"),
    [
        ([at(0), 7, at(4), at(5), 8, at(9)], [(0, 4), (5, 9)], 30),
        ([at(0), 7, at(4), at(5)], [(0, 4)], 4),
        ([at(0), 7, at(4), at(5), 8], [(0, 4)], 4),
        ([at(2), 7, 8], [(2, 30)], 30),
        ([7, 8], [(0, 30)], 30),
        ([], [], 30),
    ],
)
def test_timestamps_say_where_the_next_window_starts(tokens, times, advance):
    segments, found_advance = long_form.split(tokens, FIRST_TIMESTAMP, 30)
    assert [(segment.start, segment.end) for segment in segments] == times
    assert found_advance == advance


@pytest.mark.slow
@pytest.mark.corpora
def test_a_published_whisper_does_well_on_the_built_in_speech(shared):
    from halfstep.recipes.whisper.options import WhisperOptions
    from halfstep.recipes.whisper.recipe import DEFAULT_MODELS
    from halfstep.recipes.whisper.recogniser import WhisperRecogniser

    recogniser = WhisperRecogniser.load(DEFAULT_MODELS["cpu"], WhisperOptions(device="cpu"))
    scores = forgetting_scores.WhisperScorer(recogniser).long_form_scores(
        sources.built_in(RATE).opening(60)
    )
    assert scores["long_wer"] < 10
    assert scores["timestamp_error"] < 0.6
