"""Whisper writes what it was trained on, in the right language, only where somebody speaks."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers
from checkpoints import WHISPER_VOCABULARY, save_whisper
from expect import refusal, succeed
from jobs import speak

from halfstep import Options
from halfstep.data.audio import activity
from halfstep.decoding.words import Word
from halfstep.recipes import building
from halfstep.recipes.common import corpora, phrases
from halfstep.recipes.common.assessment import assess
from halfstep.recipes.whisper import alignment
from halfstep.recipes.whisper.options import WhisperOptions
from halfstep.recipes.whisper.recogniser import WhisperRecogniser

RATE = 16000
QUICK = ["--precision=fp32", "--workers=0", "--no-augment"]
QUOTE, BRACKET, HASH, START = (
    WHISPER_VOCABULARY[token] for token in ('"', "[", "#", "<|startoftranscript|>")
)
ENGLISH = WHISPER_VOCABULARY["<|en|>"]
GERMAN = WHISPER_VOCABULARY["<|de|>"]


def edit_json(path, without=(), **changes):
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: fields[key] for key in fields if key not in without}))


def generation_config(folder):
    return json.loads((folder / "generation_config.json").read_text())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A Whisper that, like OpenAI's, may not write some marks."""
    folder = save_whisper(tmp_path_factory.mktemp("whisper"), seconds=4)
    edit_json(folder / "generation_config.json", suppress_tokens=[QUOTE, BRACKET, HASH, START])
    return folder


def corpus(folder, *rows):
    """Write a list with a clip of tones for each text and language."""
    lines = []
    for number, (text, language) in enumerate(rows):
        samples = speak(["do", "mi", "so"][number % 3 :], np.random.default_rng(number))
        soundfile.write(folder / f"{number}.wav", samples, RATE)
        row = {"audio_filepath": f"{number}.wav", "text": text, "language": language}
        lines.append(json.dumps({key: value for key, value in row.items() if value}))
    (folder / "list.jsonl").write_text("\n".join(lines))
    return folder / "list.jsonl"


def recording(*parts, noise=1e-3):
    """Join seconds of silence and lists of notes, in steady noise. Give the notes' spans too."""
    rng = np.random.default_rng(0)
    pieces = []
    spans = []
    for part in parts:
        start = sum(map(len, pieces)) / RATE
        pieces.append(speak(part, rng) if isinstance(part, list) else np.zeros(int(part * RATE)))
        if isinstance(part, list):
            spans.append((start, start + len(pieces[-1]) / RATE))
    samples = np.concatenate(pieces)
    return (samples + noise * rng.standard_normal(len(samples))).astype(np.float32), spans


# Suppressed tokens


@pytest.mark.slow
def test_marks_that_were_trained_on_are_written_by_the_run_and_its_export(cli, source, tmp_path):
    data = corpus(tmp_path, ('a "b" [c]', "en"))
    run = tmp_path / "run"
    flags = ["--from", source, "--valid", data, "--steps=120", "--lr=0.01", "--out", run, *QUICK]
    succeed(cli, "train", "whisper", data, *flags)
    out, _ = succeed(cli, "transcribe", run, tmp_path / "0.wav")
    assert out.endswith('\ta "b" [c]\n')

    succeed(cli, "export", run, "--out", tmp_path / "exported")
    assert generation_config(tmp_path / "exported")["suppress_tokens"] == [HASH, START]
    pipeline = transformers.pipeline("automatic-speech-recognition", str(tmp_path / "exported"))
    samples, _ = soundfile.read(tmp_path / "0.wav", dtype="float32")
    assert pipeline(samples)["text"].strip() == 'a "b" [c]'


@pytest.mark.slow
def test_a_run_of_the_last_release_may_write_any_text(cli, source, tmp_path):
    data = corpus(tmp_path, ('a "b"', None))
    run = tmp_path / "run"
    train = ["train", "whisper", data, "--from", source, "--valid", data, "--out", run, *QUICK]
    succeed(cli, *train, "--steps=1", "--language=en")
    edit_json(run / "model.json", without=("writes_its_texts", "languages"))
    edit_json(run / "pretrained/generation_config.json", suppress_tokens=[QUOTE, HASH, START])

    succeed(cli, "export", run, "--out", tmp_path / "exported")
    assert generation_config(tmp_path / "exported")["suppress_tokens"] == [START]
    succeed(cli, *train, "--steps=1")  # a resume has the texts at hand
    assert generation_config(run / "pretrained")["suppress_tokens"] == [HASH, START]


# Languages


def build(source, data, **flags):
    options = Options(data=(data,), valid=(data,), start_from=source, no_augment=True, **flags)
    return building.build("whisper", options)


def test_each_row_is_trained_with_its_own_language(source, tmp_path, capsys):
    data = corpus(
        tmp_path, ("a", "EN-us"), ("b", "German"), ("c", "deu"), ("d", "kab"), ("e", None)
    )
    recipe = build(source, data, whole_window=True)
    messages = capsys.readouterr().err
    assert "2 utterance(s) in 'de', 1 utterance(s) in 'en'" in messages
    assert "no token for the language of 1 utterance(s) in 'kab'" in messages
    assert "no language for 1 utterance(s)" in messages
    clips = [recipe.data.dataset[index] for index in range(5)]
    assert [clip.language_token for clip in clips] == [ENGLISH, GERMAN, GERMAN, GERMAN, GERMAN]

    hf_model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(source)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    task = [WHISPER_VOCABULARY["<|transcribe|>"], WHISPER_VOCABULARY["<|notimestamps|>"]]
    expected = 0
    for clip in clips:
        mels = extractor(clip.samples, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = torch.tensor([[START, clip.language_token, *task, *clip.labels[:-1]]])
        labels = torch.tensor([[clip.language_token, -100, -100, *clip.labels]])
        loss = hf_model(mels, decoder_input_ids=tokens, labels=labels).loss
        expected += loss * (len(clip.labels) + 1)

    batch = recipe.data.collate(clips)
    in_fixed_shapes = recipe.fixed_shapes(recipe.model, batch)[0]
    for inputs in (batch, in_fixed_shapes):
        total, count = recipe.loss(recipe.model, inputs)
        assert count == sum(len(clip.labels) + 1 for clip in clips)
        torch.testing.assert_close(total, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("flag", "token", "message"),
    [(None, GERMAN, "The languages are the data's"), ("en", ENGLISH, "--language gives every")],
)
def test_a_lists_one_language_is_the_runs_unless_the_flag_overrides_it(
    source, tmp_path, capsys, flag, token, message
):
    recipe = build(source, corpus(tmp_path, ("a", "de_AT"), ("b", "de")), language=flag)
    assert message in capsys.readouterr().err
    assert recipe.loss.keywords["prompt"][1] == token
    assert recipe.data.collate([recipe.data.dataset[0]]).language_tokens is None


@pytest.mark.slow
def test_a_run_on_several_languages_resumes_and_notices_a_changed_language(cli, source, tmp_path):
    data = corpus(tmp_path, ("a", "en"), ("b", "de"), ("c", "de"))
    (tmp_path / "valid").mkdir()
    valid = corpus(tmp_path / "valid", ("a", "en"))
    run = tmp_path / "run"
    train = ["train", "whisper", data, "--from", source, "--valid", valid, "--out", run, *QUICK]
    succeed(cli, *train, "--steps=1")
    succeed(cli, *train, "--steps=2")
    assert json.loads((run / "model.json").read_text())["languages"] == ["de", "en"]
    assert not generation_config(run / "pretrained").get("language")

    corpus(tmp_path, ("a", "de"), ("b", "en"), ("c", "de"))
    assert "--accept-changes" in refusal(cli, *train, "--steps=3")


@pytest.fixture
def prompted_languages(monkeypatch):
    """The language of each row that is decoded."""
    languages = []
    generate = transformers.WhisperForConditionalGeneration.generate

    def spy(model, **arguments):
        languages.extend(arguments["language"])
        return generate(model, **arguments | {"max_new_tokens": 12})

    monkeypatch.setattr(transformers.WhisperForConditionalGeneration, "generate", spy)
    return languages


def test_evaluate_decodes_each_row_in_its_own_language(cli, source, tmp_path, prompted_languages):
    model = shutil.copytree(source, tmp_path / "model")
    edit_json(model / "generation_config.json", language="en")
    data = corpus(tmp_path, ("a", "de"), ("b", "de"), ("c", None))
    _, messages = succeed(cli, "evaluate", model, data)
    assert "The model is set to 'en'" in messages
    assert sorted(prompted_languages) == ["<|de|>", "<|de|>", "<|en|>"]
    prompted_languages.clear()
    succeed(cli, "evaluate", model, data, "--language=en")
    assert prompted_languages == ["<|en|>"] * 3


def test_a_file_has_one_language_and_words_only_near_its_sounds(
    cli, source, tmp_path, monkeypatch, prompted_languages
):
    guesses = iter(["en", "de", "de"])
    monkeypatch.setattr(WhisperRecogniser, "_likeliest_language", lambda *_: next(guesses))
    samples, spans = recording(1.5, ["do"], 11, ["mi", "so"], 5.5, ["re", "fa"], 6)
    soundfile.write(tmp_path / "talk.flac", samples, RATE)

    out, messages = succeed(cli, "transcribe", source, tmp_path / "talk.flac", "--format=json")

    assert prompted_languages == ["<|de|>"] * 3
    assert messages.count("The language sounds like 'de'") == 1
    words = json.loads(out)["words"]
    assert len(words) >= 3
    for word in words:
        assert word["end"] > word["start"]
        assert any(start - 0.1 < word["start"] < word["end"] < end + 0.1 for start, end in spans)


def test_align_keeps_to_one_language_in_a_recording(
    cli, source, tmp_path, monkeypatch, prompted_languages
):
    guesses = iter(["en", "de", "de"])
    monkeypatch.setattr(WhisperRecogniser, "_likeliest_language", lambda *_: next(guesses))
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    samples, _ = recording(1.5, ["do"], 11, ["mi", "so"], 5.5, ["re", "fa"], 6)
    soundfile.write(tmp_path / "talk.flac", samples, RATE)

    _, _, messages = cli("align", tmp_path, "--model", source, "--out", tmp_path / "list.tsv")

    assert prompted_languages == ["<|de|>"] * 3
    assert messages.count("The language sounds like") == 1


# Where there is speech


@pytest.mark.parametrize("level", [1e-3, 0.1])
@pytest.mark.parametrize("kind", ["white", "rumble", "hum", "switched on"])
def test_steady_noise_is_no_sound(kind, level):
    noise = np.random.default_rng(0).standard_normal(20 * RATE)
    time = np.arange(len(noise)) / RATE
    samples = {
        "white": noise,
        "rumble": np.cumsum(noise) / 300,
        "hum": np.sin(2 * np.pi * 150 * time) + 0.03 * noise,
        "switched on": noise * (time > 8),
    }[kind]
    assert not activity.sound((level * samples).astype(np.float32), RATE).any()


@pytest.mark.parametrize("gain", [1, 0.01])
def test_phrases_end_at_long_pauses_only(gain):
    samples, spans = recording(3, ["do"], 1, ["mi"], 4, ["so"], 0.2)
    found = list(phrases.phrases([(60.0, gain * samples)], RATE, voices_only=False))
    assert [phrase.start - 60 for phrase in found] == pytest.approx(
        [spans[0][0] - 1, spans[2][0] - 1], abs=0.3
    )


def test_sound_without_a_voice_is_skipped_and_that_is_said(capsys):
    pytest.importorskip("silero_vad")
    time = np.arange(3 * RATE) / RATE
    beeps = (0.3 * np.sin(2 * np.pi * 2000 * time) * (time % 0.5 < 0.2)).astype(np.float32)
    threads = torch.get_num_threads()
    assert not list(phrases.phrases([(0.0, beeps)], RATE, voices_only=True))
    assert "give --no-vad" in capsys.readouterr().err
    assert torch.get_num_threads() == threads
    assert list(phrases.phrases([(0.0, beeps)], RATE, voices_only=False))


@pytest.mark.corpora
def test_whisper_tiny_writes_and_times_two_sentences_around_a_long_pause(cli, shared, tmp_path):
    first, rate = soundfile.read(shared / "data/ljspeech/wavs/LJ001-0002.flac")
    second, _ = soundfile.read(shared / "data/ljspeech/wavs/LJ001-0008.flac")
    samples = np.concatenate([np.zeros(6 * rate), first, np.zeros(65 * rate), second])
    noise = 1e-3 * np.random.default_rng(0).standard_normal(len(samples))
    soundfile.write(tmp_path / "pause.flac", samples + noise, rate)

    command = ["transcribe", "openai/whisper-tiny", tmp_path / "pause.flac", "--format=json"]
    status, out, messages = cli(*command)

    if "the hub does not give it" in messages:
        pytest.skip("the hub cannot be reached")
    assert status == 0
    starts = [word["start"] for word in json.loads(out)["words"]]
    assert starts == pytest.approx([6, 6.2, 6.46, 7.25, 72.9, 73.1, 73.46, 73.7], abs=0.15)


# Word times


@pytest.mark.parametrize("seed", range(5))
def test_the_alignment_finds_known_boundaries(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 12, size=8)
    scores = np.eye(8).repeat(lengths, axis=1) + rng.uniform(0, 0.3, (8, lengths.sum()))
    assert alignment.monotonic_starts(scores).tolist() == [0, *np.cumsum(lengths)[:-1]]


def test_each_token_gets_some_time_in_too_few_frames():
    starts = alignment.monotonic_starts(np.random.default_rng(0).normal(size=(30, 4)))
    assert (np.diff([*starts, 4]) > 0).all()


def test_words_leave_the_pauses_out():
    is_speech = np.zeros(200, bool)
    is_speech[50:80] = True
    is_speech[150:170] = True
    words = [Word("a", 0, 1.2), Word("b", 1.2, 1.5), Word("c", 1.5, 3.3)]
    fitted = alignment.fitted_to_speech(words, is_speech)
    assert [(word.start, word.end) for word in fitted] == [(1, 1.2), (1.2, 1.6), (3, 3.4)]


def test_the_alignment_heads_weights_are_those_of_transformers(source):
    recogniser = WhisperRecogniser.load(source, WhisperOptions(device="cpu"))
    encoded = recogniser.encode([recording(["do", "mi"])[0]])
    tokens = [START, ENGLISH, 40, 41, 42]
    with torch.no_grad():
        _, scores = alignment._decode_with_attention(recogniser.hf_model, encoded, tokens)
    eager = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
        source, attn_implementation="eager"
    )
    output = eager(
        encoder_outputs=(encoded,), decoder_input_ids=torch.tensor([tokens]), output_attentions=True
    )
    torch.testing.assert_close(scores.softmax(-1), output.cross_attentions[1][0])


def test_a_model_for_english_alone_times_its_words_in_half_precision(cli, source, tmp_path):
    model = shutil.copytree(source, tmp_path / "model")
    edit_json(model / "generation_config.json", is_multilingual=False, without=["lang_to_id"])
    data = corpus(tmp_path, ("a", "en"), ("b", "de"))
    flags = ["--format=json", "--precision=bf16"]

    out, messages = succeed(cli, "transcribe", model, tmp_path / "0.wav", *flags)

    assert "The language" not in messages
    assert all(word["start"] < word["end"] for word in json.loads(out)["words"])
    assert (
        "no token for the language of 1 utterance(s) in 'de'"
        in succeed(cli, "evaluate", model, data)[1]
    )


def test_a_language_and_a_task_that_come_from_the_model_are_said(source, tmp_path, capsys):
    earlier = shutil.copytree(source, tmp_path / "earlier")
    edit_json(earlier / "generation_config.json", language="de", task="translate")

    build(earlier, corpus(tmp_path, ("a", None)))

    messages = capsys.readouterr().err
    assert "The language is the model's own, 'de'" in messages
    assert "The model translates" in messages


@pytest.mark.parametrize(
    ("task", "reference"), [("translate", "it is"), ("transcribe", "\u0131t is")]
)
def test_a_translation_is_scored_by_the_rules_of_english(source, tmp_path, task, reference):
    model = shutil.copytree(source, tmp_path / "model")
    edit_json(model / "generation_config.json", language="de", task=task)
    options = WhisperOptions(data=(corpus(tmp_path, ("It is", "tr")),), device="cpu")

    assessment = assess(model, options, corpora.for_scoring(options, "all"))

    assert [result.reference for result in assessment.results] == [reference]
