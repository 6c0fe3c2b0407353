import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from checkpoints import ctc_config, save_ctc, save_whisper
from jobs import speak, step_lines
from safetensors.torch import load_file

from halfstep import Options
from halfstep.recipes import registry
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {"wav2vec2": save_ctc(folder / "ctc"), "whisper": save_whisper(folder / "whisper", 3)}


def listing(folder, *rows):
    """A list of clips of noise, from their names, seconds and texts."""
    for name, seconds, _ in rows:
        noise = np.random.default_rng(0).normal(0, 0.1, int(16000 * seconds))
        soundfile.write(folder / f"{name}.wav", noise, 16000)
    lines = ["path,text", *(f"{name}.wav,{text}" for name, _, text in rows)]
    (path := folder / f"{rows[0][0]}.csv").write_text("\n".join(lines))
    return path


def last_weights(run):
    return load_file(sorted(run.glob("checkpoints/*"))[-1] / "model.safetensors")


@pytest.mark.parametrize(
    "lora", [[], pytest.param(["--lora"], marks=pytest.mark.slow)], ids=["whole", "lora"]
)
@pytest.mark.parametrize("recipe", ["wav2vec2", "whisper"])
def test_training_helps_and_the_export_gives_our_transcripts(
    cli, sources, tones, tmp_path, recipe, lora
):
    run, exported = tmp_path / "run", tmp_path / "exported"
    flags = ["--steps=50", "--lr=0.01", "--batch-seconds=6", "--precision=fp32", "--workers=0"]
    status, out, _ = cli(
        "train", recipe, tones, "--from", sources[recipe], "--out", run, *flags, *lora
    )
    assert status == 0 and "% before training)" in out.splitlines()[0]
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert lines[0]["step"] == 0 and lines[-1]["valid_loss"] < 0.96 * lines[0]["valid_loss"]

    assert cli("export", run, "--out", exported)[0] == 0
    start, end = (load_file(folder / "model.safetensors") for folder in (sources[recipe], exported))
    changed = {key for key in start if not torch.equal(start[key], end[key])}
    assert end.keys() == start.keys() and any("q_proj.weight" in key for key in changed)
    assert not any("feature_extractor" in key for key in changed)
    assert any("layer_norm" in key for key in changed) != bool(lora)

    clips = sorted(tones.parent.glob("clip[0-2].wav"))
    ours = [line.split("\t")[1] for line in cli("transcribe", run, *clips)[1].splitlines()]
    pipeline = transformers.pipeline("automatic-speech-recognition", model=str(exported))
    theirs = [pipeline(soundfile.read(clip, dtype="float32")[0])["text"] for clip in clips]
    for mine, text in zip(ours, (" ".join(text.split()) for text in theirs), strict=True):
        is_loop = recipe == "whisper" and len(mine) > 50  # which we cut off sooner
        assert mine == (text[: len(mine)] if is_loop else text)
    assert recipe == "wav2vec2" or all(ours)
    scores = [json.loads(cli("evaluate", model, tones, "--json")[1]) for model in (run, exported)]
    assert scores[0].pop("wer_interval") == scores[1].pop("wer_interval")
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


@pytest.mark.parametrize("recipe", ["wav2vec2", "whisper"])
def test_a_resume_is_exact_and_needs_no_source_and_the_run_can_be_built_upon(
    cli, sources, tones, tmp_path, recipe
):
    source = shutil.copytree(sources[recipe], tmp_path / "source")
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    flags = [recipe, tones, "--from", source, "--lora", "--batch-seconds=4", "--precision=bf16"]
    first = cli("train", *flags, "--steps=6", "--save-every-steps=3", "--out", whole)
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("best", "step-00000006"))
    shutil.rmtree(source)
    assert cli("train", *flags, "--out", resumed)[:2] == first[:2] and first[0] == 0
    torch.testing.assert_close(last_weights(resumed), last_weights(whole), atol=0, rtol=0)

    assert cli("average", whole, "--last=2", "--out", tmp_path / "mean")[0] == 0
    again = ["--from", tmp_path / "mean", "--steps=1", "--out", tmp_path / "again"]
    assert cli("train", recipe, tones, *again)[0] == 0
    assert not any("lora" in key for key in last_weights(tmp_path / "again"))


def test_c6_case_is_matched_and_new_letters_extend_the_head(cli, sources, tmp_path):
    data = listing(tmp_path, ("a", 1, "hello wörld"), ("b", 1, "Привет"), ("c", 1, "it's"))
    options = Options(data=(data,), valid=(data,), start_from=sources["wav2vec2"], no_augment=True)
    recipe = registry.build("wav2vec2", options)
    numbers = json.loads(recipe.files["pretrained/vocab.json"])
    spelled = {number: token for token, number in numbers.items()}
    texts = ["".join(spelled[n] for n in recipe.data.dataset[i].labels) for i in range(3)]
    assert texts == ["HELLO|WÖRLD", "ПРИВЕТ", "IT'S"] and numbers["A"] == 5
    before = json.loads(cli("evaluate", sources["wav2vec2"], data, "--json")[1])
    assert recipe.evaluate(recipe.model.eval())["cer"] == before["cer"]
    assert "cannot spell Ö" in cli("evaluate", sources["wav2vec2"], data)[2]
    head, rest = recipe.optimizer.param_groups[-1], recipe.optimizer.param_groups[0]
    assert head["params"][0].shape == (39, 32) and head["lr"] > rest["lr"]


@pytest.mark.parametrize("kind", ["hubert", "wavlm", "data2vec-audio"])
def test_a_checkpoint_without_a_head_gets_one_in_the_datas_script(cli, tmp_path, kind):
    source = save_ctc(tmp_path / "source", ctc_config(kind, stable=True), head=False)
    data = listing(tmp_path, ("a", 1, "你好 世界"), ("b", 1.3, "नमस्ते"))
    status, _, said = cli("transcribe", source, tmp_path / "a.wav")
    assert status == 2 and "Fine-tune it first" in said
    flags = ["--from", source, "--valid", data, "--steps=2", "--out", tmp_path / "run"]
    assert cli("train", "wav2vec2", data, *flags)[0] == 0
    assert cli("export", tmp_path / "run", "--out", tmp_path / "out")[0] == 0
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    assert processor.decode(processor.tokenizer("世界 नमस्ते").input_ids) == "世界 नमस्ते"
    assert processor.feature_extractor.return_attention_mask


def test_c3_c4_clips_that_ctc_cannot_align_are_named_before_training(cli, sources, tmp_path):
    rows = ("fits", 0.11, "abcde"), ("repeats", 0.11, "abbde"), ("short", 0.01, "a"), ("no", 1, "!")
    data, source = listing(tmp_path, *rows), sources["wav2vec2"]
    found = json.loads(cli("check", data, "--recipe=wav2vec2", "--from", source, "--json")[1])
    causes = {problem["id"]: problem["cause"] for problem in found["problems"]}
    assert causes == {
        "no": "its transcript is empty",
        "repeats": "its text needs 6 frames, but 0.11 s of audio give 5",
        "short": "its text needs 1 frames, but 0.01 s of audio give 0",
    }
    flags = ["--from", source, "--valid", data, "--steps=12", "--out", tmp_path / "run"]
    status, _, said = cli("train", "wav2vec2", data, *flags)
    assert status == 0 and said.index("Left out repeats") < said.index("step 1/")
    assert len(step_lines(tmp_path / "run")) == 12  # though augmentation would shorten 'fits'
    assert cli("transcribe", tmp_path / "run", tmp_path / "short.wav")[0] == 0


def test_c5_what_whisper_cannot_take_is_named_before_training(cli, tmp_path):
    source, run = save_whisper(tmp_path / "source"), tmp_path / "run"
    train = listing(tmp_path, ("a", 1, "one"), ("edge", 30, "x" * 443))
    valid = listing(tmp_path, ("b", 0.1, "two"), ("long", 35, "three"), ("wordy", 2, "x" * 444))
    flags = ["--from", source, "--valid", valid, "--steps=2", "--language=German", "--out", run]
    status, _, said = cli("train", "whisper", train, *flags)
    assert status == 0 and said.index("Left out 2 in all") < said.index("step 1/")
    assert "long: it lasts 35.0 s" in said and "wordy: its text has 449 tokens" in said
    assert json.loads((run / "pretrained/generation_config.json").read_text())["language"] == "de"


def test_capitals_never_merge_two_letters():
    vocabulary = Vocabulary(("<pad>", "|", "A", "B"))
    assert vocabulary.normalise("s\u0131k sik Straße") == "S\u0131K SIK STRAßE"


def test_the_validation_set_does_not_evict_the_training_set(sources, tones, tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    options = Options(data=(tones,), start_from=sources["wav2vec2"], cache_size="300kB")
    assert all(map(Path.exists, registry.build("wav2vec2", options).data.dataset.features.shards))


def test_a_whisper_without_generation_settings_gets_its_prompt(
    sources, tones, tmp_path, monkeypatch
):
    monkeypatch.setattr("halfstep.recipes.whisper.recogniser._MULTILINGUAL_TOKENS", 0)
    source = shutil.copytree(sources["whisper"], tmp_path / "old")
    (source / "generation_config.json").unlink()
    recipe = registry.build("whisper", Options(data=(tones,), start_from=source, language="de"))
    assert recipe.loss.keywords["prompt"] == [257, 260, 262, 264]
    assert recipe.evaluate(recipe.model.eval())["loss"] == pytest.approx(5.6, abs=0.2)


def test_whispers_loss_is_the_stock_one_over_the_text_after_the_prompt(sources, tones):
    asked = {"language": "de", "task": "translate", "whole_window": True, "no_augment": True}
    recipe = registry.build(
        "whisper", Options(data=(tones,), start_from=sources["whisper"], **asked)
    )
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(sources["whisper"])
    extractor = transformers.AutoFeatureExtractor.from_pretrained(sources["whisper"])
    clips, wanted = [recipe.data.dataset[i] for i in range(3)], 0
    for clip in clips:
        mels = extractor(clip.samples, sampling_rate=16000, return_tensors="pt").input_features
        tokens = torch.tensor([[257, 260, 261, 264, *clip.labels[:-1]]])
        labels = torch.tensor([[-100] * 3 + clip.labels])
        wanted += stock(mels, decoder_input_ids=tokens, labels=labels).loss * len(clip.labels)
    total, count = recipe.loss(recipe.model, recipe.data.collate(clips))
    assert count == sum(len(clip.labels) for clip in clips)
    torch.testing.assert_close(total, wanted)


@pytest.mark.parametrize("recipe", ["wav2vec2", "whisper"])
def test_long_audio_gets_words_in_order_and_subtitles(cli, sources, tmp_path, recipe):
    seconds = 70 if recipe == "wav2vec2" else 7
    samples = speak(["do", "mi"] * 150, np.random.default_rng(0))[: 16000 * seconds]
    soundfile.write(path := tmp_path / "talk.flac", samples, 16000)
    found = json.loads(cli("transcribe", sources[recipe], path, "--format=json")[1])
    times = [at for word in found["words"] for at in (word["start"], word["end"])]
    assert times == sorted(times) and 0.5 * seconds < times[-1] <= seconds
    assert cli("transcribe", sources[recipe], path)[1] == f"{path}\t{found['text']}\n"
    command = "transcribe", sources[recipe], path, "--format=vtt", "--out", tmp_path
    assert cli(*command)[0] == 0 and (tmp_path / "talk.vtt").read_text().startswith("WEBVTT\n\n00:")
    assert "exists already" in cli(*command)[2]


@pytest.mark.slow
def test_d1_a_model_that_emits_only_blanks_raises_an_alarm_once(cli, tones, tmp_path):
    source = save_ctc(tmp_path / "source")
    model = transformers.AutoModelForCTC.from_pretrained(source)
    model.lm_head.bias.data[0] = 20
    model.save_pretrained(source)
    flags = ["--from", source, "--steps=100", "--lr=1e-7", "--batch-seconds=1.5", "--workers=0"]
    said = cli("train", "wav2vec2", tones, *flags, "--out", tmp_path / "run")[2]
    events = map(json.loads, (tmp_path / "run/events.jsonl").read_text().splitlines())
    [alarm] = [event for event in events if event["kind"] == "alarm"]
    assert alarm["step"] == 50 and "only blanks" in said and "learning rate" in alarm["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["whisper", "--from", "{wav2vec2}"], "is a model for the recipe wav2vec2"),
        (["whisper", "--from", "{whisper}", "--language=germn"], "Did you mean 'german'"),
        (["wav2vec2", "--from", "{wav2vec2}", "--language=de"], "--language is for whisper"),
        (["wav2vec2", "--from", "{wav2vec2}/none"], "does not exist"),
        (["conformer", "--lora"], "--lora is for wav2vec2, whisper"),
    ],
)
def test_mistakes_are_named(cli, sources, tones, tmp_path, arguments, message):
    recipe, *flags = (argument.format(**sources) for argument in arguments)
    status, _, said = cli("train", recipe, tones, *flags, "--out", tmp_path / "run")
    assert status == 2 and message in said and not (tmp_path / "run").exists()


@pytest.mark.corpora
@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_a_name_on_the_hub_transcribes_and_times_real_speech(cli, shared, name):
    recording = next((shared / "data/ami").glob("*.wav"))
    status, out, said = cli("transcribe", name, recording, "--format=json")
    if "the hub does not give it" in said:
        pytest.skip("the hub cannot be reached")
    [word] = [word for word in json.loads(out)["words"] if word["word"].lower() == "call"]
    assert status == 0 and 3.36 < word["start"] < word["end"] < 4.36


def test_wav2vec2_searches_with_a_language_model_and_whisper_refuses_one(
    cli, sources, tones, tmp_path
):
    cli("lm", tones, "--out", lm := tmp_path / "lm.arpa")
    flags = tones.with_name("clip0.wav"), "--lm", lm, "--word-bonus", 5, "--lm-weight", 0.1
    status, out, _ = cli("transcribe", sources["wav2vec2"], *flags)
    heard = set(out.split("\t")[1].split())
    assert status == 0 and heard and heard <= {"DO", "RE", "MI", "FA", "SO"}
    assert "--lm is for conformer" in cli("transcribe", sources["whisper"], *flags)[2]
