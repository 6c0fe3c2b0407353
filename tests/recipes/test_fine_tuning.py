"""The ``wav2vec2`` and ``whisper`` recipes, on tiny models with random weights."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers
from checkpoints import WHISPER_VOCABULARY, ctc_config, save_ctc, save_whisper
from expect import refusal, succeed
from jobs import speak, step_lines
from safetensors.torch import load_file

from halfstep import Options
from halfstep.checkpoint import bundle
from halfstep.data.text.normaliser import Normaliser
from halfstep.engine.options import RunOptions
from halfstep.recipes import building, loading
from halfstep.recipes.common import corpora
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary

SAMPLE_RATE = 16000
IGNORED_LABEL = -100


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A transformers folder for each recipe."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return {
        "wav2vec2": save_ctc(folder / "ctc"),
        "whisper": save_whisper(folder / "whisper", seconds=3),
    }


def scores_of(cli, model, data):
    out, _ = succeed(cli, "evaluate", model, data, "--json")
    return json.loads(out)


def noise_corpus(folder, *rows):
    """Write clips of noise and their list, from each one's name, seconds and text."""
    lines = ["path,text"]
    for name, seconds, text in rows:
        noise = np.random.default_rng(0).normal(0, 0.1, int(SAMPLE_RATE * seconds))
        soundfile.write(folder / f"{name}.wav", noise, SAMPLE_RATE)
        lines.append(f"{name}.wav,{text}")
    first_name = rows[0][0]
    list_path = folder / f"{first_name}.csv"
    list_path.write_text("\n".join(lines))
    return list_path


def last_weights(run):
    return bundle.read(max(run.glob("checkpoints/*"))).tensors["model"]


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def whisper_prompt(language, task):
    names = ["startoftranscript", language, task, "notimestamps"]
    return [WHISPER_VOCABULARY[f"<|{name}|>"] for name in names]


def assert_only_trainable_weights_changed(source, exported, uses_lora):
    before = load_file(source / "model.safetensors")
    after = load_file(exported / "model.safetensors")
    assert after.keys() == before.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert any("q_proj.weight" in key for key in changed)
    assert not any("feature_extractor" in key for key in changed)
    norms_changed = any("layer_norm" in key for key in changed)
    assert norms_changed == (not uses_lora)


def assert_pipeline_transcribes_alike(cli, recipe, run, exported, clips):
    out, _ = succeed(cli, "transcribe", run, *clips)
    pipeline = transformers.pipeline("automatic-speech-recognition", model=str(exported))
    for clip, line in zip(clips, out.splitlines(), strict=True):
        _, text = line.split("\t")
        samples, _ = soundfile.read(clip, dtype="float32")
        expected = " ".join(pipeline(samples)["text"].split())
        if recipe == "whisper":
            assert text
            if len(text) > 50:  # the decoder is in a loop, which halfstep ends sooner
                expected = expected[: len(text)]
        assert text == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "uses_lora", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["whole", "lora"]
)
@pytest.mark.parametrize("recipe", ["wav2vec2", "whisper"])
def test_training_lowers_the_loss_and_the_export_gives_the_same_transcripts(
    cli, pretrained, tones, tmp_path, recipe, uses_lora
):
    source = pretrained[recipe]
    run = tmp_path / "run"
    exported = tmp_path / "exported"
    flags = ["--steps=50", "--lr=0.01", "--batch-seconds=6", "--precision=fp32", "--workers=0"]
    if uses_lora:
        flags.append("--lora")

    out, _ = succeed(cli, "train", recipe, tones, "--from", source, "--out", run, *flags)
    assert "% before training)" in out.splitlines()[0]
    metrics = read_json_lines(run / "metrics.jsonl")
    assert metrics[0]["step"] == 0
    assert metrics[-1]["valid_loss"] < 0.96 * metrics[0]["valid_loss"]

    succeed(cli, "export", run, "--out", exported)
    assert_only_trainable_weights_changed(source, exported, uses_lora)
    clips = sorted(tones.parent.glob("clip[0-2].wav"))
    assert_pipeline_transcribes_alike(cli, recipe, run, exported, clips)

    run_scores = scores_of(cli, run, tones)
    exported_scores = scores_of(cli, exported, tones)
    assert run_scores.pop("wer_interval") == exported_scores.pop("wer_interval")
    assert run_scores == pytest.approx(exported_scores, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["wav2vec2", "whisper"])
def test_a_lora_run_resumes_exactly_without_its_source_and_can_be_built_upon(
    cli, pretrained, tones, tmp_path, recipe
):
    source = shutil.copytree(pretrained[recipe], tmp_path / "source")
    whole = tmp_path / "whole"
    resumed = tmp_path / "resumed"
    command = ["train", recipe, tones, "--from", source, "--lora"]
    command += ["--batch-seconds=4", "--precision=bf16"]
    whole_scores, _ = succeed(cli, *command, "--steps=6", "--save-every-steps=3", "--out", whole)

    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("best", "step-00000006"))
    shutil.rmtree(source)
    resumed_scores, _ = succeed(cli, *command, "--out", resumed)
    assert resumed_scores == whole_scores
    torch.testing.assert_close(last_weights(resumed), last_weights(whole), atol=0, rtol=0)

    averaged = tmp_path / "averaged"
    succeed(cli, "average", whole, "--last=2", "--out", averaged)
    next_run = tmp_path / "next"
    succeed(cli, "train", recipe, tones, "--from", averaged, "--steps=1", "--out", next_run)
    assert not any("lora" in key for key in last_weights(next_run))


def test_case_is_matched_and_new_letters_extend_the_head(cli, pretrained, tmp_path):
    source = pretrained["wav2vec2"]
    data = noise_corpus(tmp_path, ("a", 1, "hello wörld"), ("b", 1, "Привет"), ("c", 1, "it's"))
    options = Options(data=(data,), valid=(data,), start_from=source, no_augment=True)

    recipe = building.build("wav2vec2", options)

    classes = json.loads(recipe.files["pretrained/vocab.json"])
    assert classes["A"] == 5  # as in the checkpoint
    tokens = {number: token for token, number in classes.items()}
    clips = [recipe.data.dataset[index] for index in range(3)]
    texts = ["".join(tokens[label] for label in clip.labels) for clip in clips]
    assert texts == ["HELLO|WÖRLD", "ПРИВЕТ", "IT'S"]

    # The wider head starts out with the same transcripts.
    out, messages = succeed(cli, "evaluate", source, data, "--json")
    assert "cannot spell Ö" in messages
    assert recipe.evaluate(recipe.model.eval())["cer"] == json.loads(out)["cer"]

    body_group, *_, head_group = recipe.optimizer.param_groups
    assert head_group["params"][0].shape == (39, 32)
    assert head_group["lr"] > body_group["lr"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hubert", "wavlm", "data2vec-audio"])
def test_a_checkpoint_without_a_head_gets_one_in_the_datas_script(cli, tmp_path, kind):
    source = save_ctc(tmp_path / "source", ctc_config(kind, stable=True), head=False)
    data = noise_corpus(tmp_path, ("a", 1, "你好 世界"), ("b", 1.3, "नमस्ते"))
    assert "Fine-tune it first" in refusal(cli, "transcribe", source, tmp_path / "a.wav")

    flags = ["--from", source, "--valid", data, "--steps=2", "--out", tmp_path / "run"]
    succeed(cli, "train", "wav2vec2", data, *flags)
    succeed(cli, "export", tmp_path / "run", "--out", tmp_path / "exported")

    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "exported")
    assert processor.decode(processor.tokenizer("世界 नमस्ते").input_ids) == "世界 नमस्ते"
    assert processor.feature_extractor.return_attention_mask


def test_clips_that_ctc_cannot_align_are_named_before_training(cli, pretrained, tmp_path):
    source = pretrained["wav2vec2"]
    run = tmp_path / "run"
    data = noise_corpus(
        tmp_path,
        ("fits", 0.11, "abcde"),
        ("repeats", 0.11, "abbde"),
        ("short", 0.01, "a"),
        ("empty", 1, "!"),
    )

    out, _ = succeed(cli, "check", data, "--recipe=wav2vec2", "--from", source, "--json")
    causes = {problem["id"]: problem["cause"] for problem in json.loads(out)["problems"]}
    assert causes == {
        "empty": "its transcript is empty",
        "repeats": "its text needs 6 frames, but 0.11 s of audio give 5",
        "short": "its text needs 1 frames, but 0.01 s of audio give 0",
    }

    flags = ["--from", source, "--valid", data, "--steps=12", "--out", run]
    _, messages = succeed(cli, "train", "wav2vec2", data, *flags)
    assert messages.index("Left out repeats") < messages.index("step 1/")
    assert len(step_lines(run)) == 12  # though speed perturbation could shorten 'fits'
    succeed(cli, "transcribe", run, tmp_path / "short.wav")


@pytest.mark.slow
def test_what_whisper_cannot_take_is_named_before_training(cli, tmp_path):
    source = save_whisper(tmp_path / "source")
    run = tmp_path / "run"
    train = noise_corpus(tmp_path, ("a", 1, "one"), ("edge", 30, "x" * 443))
    valid = noise_corpus(
        tmp_path, ("b", 0.1, "two"), ("long", 35, "three"), ("wordy", 2, "x" * 444)
    )
    flags = ["--from", source, "--valid", valid, "--steps=2", "--language=German", "--out", run]

    _, messages = succeed(cli, "train", "whisper", train, *flags)

    assert messages.index("Left out 2 in all") < messages.index("step 1/")
    assert "long: it lasts 35.0 s" in messages
    assert "wordy: its text has 449 tokens" in messages
    generation_config = json.loads((run / "pretrained/generation_config.json").read_text())
    assert generation_config["language"] == "de"


def test_capitals_never_merge_two_letters():
    vocabulary = Vocabulary(("<pad>", "|", "A", "B"))
    assert vocabulary.normalise("s\u0131k sik Straße", Normaliser()) == "S\u0131K SIK STRAßE"


def test_the_validation_set_does_not_evict_the_training_set(
    pretrained, tones, tmp_path, monkeypatch
):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    options = Options(data=(tones,), start_from=pretrained["wav2vec2"], cache_size="300kB")

    recipe = building.build("wav2vec2", options)

    assert all(shard.exists() for shard in recipe.data.dataset.features.shards)


def test_a_whisper_without_a_generation_config_gets_its_prompt(
    pretrained, tones, tmp_path, monkeypatch
):
    monkeypatch.setattr("halfstep.recipes.whisper.prompt._MULTILINGUAL_VOCABULARY_SIZE", 0)
    source = shutil.copytree(pretrained["whisper"], tmp_path / "old")
    (source / "generation_config.json").unlink()

    recipe = building.build("whisper", Options(data=(tones,), start_from=source, language="de"))

    assert recipe.loss.keywords["prompt"] == whisper_prompt("de", "transcribe")
    assert recipe.evaluate(recipe.model.eval())["loss"] == pytest.approx(5.6, abs=0.2)


def test_whispers_loss_is_that_of_transformers_over_the_text_after_the_prompt(pretrained, tones):
    source = pretrained["whisper"]
    options = Options(
        data=(tones,),
        start_from=source,
        language="de",
        task="translate",
        whole_window=True,
        no_augment=True,
    )
    recipe = building.build("whisper", options)
    clips = [recipe.data.dataset[index] for index in range(3)]

    hf_model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(source)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    prompt = whisper_prompt("de", "translate")
    expected = 0
    for clip in clips:
        features = extractor(clip.samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        tokens = torch.tensor([prompt + clip.labels[:-1]])
        labels = torch.tensor([[IGNORED_LABEL] * (len(prompt) - 1) + clip.labels])
        output = hf_model(features.input_features, decoder_input_ids=tokens, labels=labels)
        expected += output.loss * len(clip.labels)

    total, count = recipe.loss(recipe.model, recipe.data.collate(clips))

    assert count == sum(len(clip.labels) for clip in clips)
    torch.testing.assert_close(total, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "seconds"), [("wav2vec2", 70), ("whisper", 7)])
def test_long_audio_gets_words_in_order_and_subtitles(cli, pretrained, tmp_path, recipe, seconds):
    samples = speak(["do", "mi"] * 150, np.random.default_rng(0))[: SAMPLE_RATE * seconds]
    path = tmp_path / "talk.flac"
    soundfile.write(path, samples, SAMPLE_RATE)
    command = ["transcribe", pretrained[recipe], path]

    out, _ = succeed(cli, *command, "--format=json")
    transcript = json.loads(out)
    times = [time for word in transcript["words"] for time in (word["start"], word["end"])]
    assert times == sorted(times)
    assert 0.5 * seconds < times[-1] <= seconds
    assert all(0 <= word["confidence"] <= 1 for word in transcript["words"])
    assert 0 < transcript["confidence"] < 1
    assert transcript["segments"][0]["start"] == times[0]

    out, _ = succeed(cli, *command)
    assert out == f"{path}\t{transcript['text']}\n"

    succeed(cli, *command, "--format=vtt", "--out", tmp_path)
    assert (tmp_path / "talk.vtt").read_text().startswith("WEBVTT\n\n00:")
    assert "exists already" in refusal(cli, *command, "--format=vtt", "--out", tmp_path)


@pytest.mark.slow
def test_a_model_that_emits_only_blanks_raises_an_alarm_once(cli, tones, tmp_path):
    source = save_ctc(tmp_path / "source")
    model = transformers.AutoModelForCTC.from_pretrained(source)
    model.lm_head.bias.data[model.config.pad_token_id] = 20
    model.save_pretrained(source)
    flags = ["--from", source, "--steps=100", "--lr=1e-7", "--batch-seconds=1.5", "--workers=0"]

    _, messages = succeed(cli, "train", "wav2vec2", tones, *flags, "--out", tmp_path / "run")

    assert "only blanks" in messages
    events = read_json_lines(tmp_path / "run/events.jsonl")
    [alarm] = [event for event in events if event["kind"] == "alarm"]
    assert alarm["step"] == 50
    assert "learning rate" in alarm["message"]


@pytest.mark.parametrize(
    ("recipe", "flags", "cause"),
    [
        ("whisper", ["--from", "{wav2vec2}"], "is a model for the recipe wav2vec2"),
        ("whisper", ["--from", "{whisper}", "--language=germn"], "Did you mean 'german'"),
        ("wav2vec2", ["--from", "{wav2vec2}", "--task=translate"], "--task is for whisper"),
        ("wav2vec2", ["--from", "{wav2vec2}/none"], "does not exist"),
        ("conformer", ["--lora"], "--lora is for wav2vec2, whisper"),
    ],
)
def test_mistakes_are_named(cli, pretrained, tones, tmp_path, recipe, flags, cause):
    flags = [flag.format(**pretrained) for flag in flags]
    assert cause in refusal(cli, "train", recipe, tones, *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_another_kind_of_transformers_model_is_refused_with_the_kinds_that_work(
    cli, tones, tmp_path
):
    transformers.BertConfig().save_pretrained(tmp_path)

    messages = refusal(cli, "transcribe", tmp_path, tones.with_name("clip0.wav"))

    assert "is a bert model" in messages
    assert "HuBERT" in messages
    assert "Whisper" in messages


@pytest.mark.parametrize("recipe", ["wav2vec2", "whisper"])
def test_check_blames_no_row_for_a_model_that_has_learnt_nothing(cli, pretrained, tmp_path, recipe):
    texts = ["do re mi", "so fa re", "mi mi do", "fa so do", "re do so", "so mi fa", "do fa re"]
    data = noise_corpus(tmp_path, *((f"n{at}", 1, text) for at, text in enumerate(texts)))
    out, _ = succeed(cli, "check", data, "--model", pretrained[recipe], "--language=en", "--json")
    assert [problem["id"] for problem in json.loads(out)["problems"]] == ["the whole corpus"]


@pytest.mark.corpora
@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_a_name_on_the_hub_transcribes_and_times_real_speech(cli, shared, name):
    recording = next((shared / "data/ami").glob("*.wav"))

    status, out, messages = cli("transcribe", name, recording, "--format=json")

    if "the hub does not give it" in messages:
        pytest.skip("the hub cannot be reached")
    assert status == 0
    [word] = [word for word in json.loads(out)["words"] if word["word"].lower() == "call"]
    assert 3.36 < word["start"] < word["end"] < 4.36
    assert 0.3 < word["confidence"] <= 1


def test_wav2vec2_searches_with_a_language_model_and_whisper_refuses_one(
    cli, pretrained, tones, tmp_path
):
    lm = tmp_path / "lm.arpa"
    succeed(cli, "lm", tones, "--out", lm)
    arguments = [tones.with_name("clip0.wav"), "--lm", lm, "--word-bonus=5", "--lm-weight=0.1"]

    out, _ = succeed(cli, "transcribe", pretrained["wav2vec2"], *arguments)

    _, text = out.split("\t")
    assert text.split()
    assert set(text.split()) <= {"DO", "RE", "MI", "FA", "SO"}
    assert "--lm is for conformer" in refusal(cli, "transcribe", pretrained["whisper"], *arguments)


@pytest.mark.parametrize("recipe", ["wav2vec2", "pretrained"])
def test_a_clip_over_the_limit_may_share_its_batch_as_it_does_on_a_gpu(
    pretrained, tmp_path, recipe
):
    data = noise_corpus(tmp_path, ("long", 2.0, "a"), ("short", 0.5, "b"))
    options = RunOptions(data=(data,), device="cpu")
    recogniser = loading.load_recogniser(pretrained["wav2vec2"], options, recipe=recipe)
    recogniser.max_clip_seconds = 1.0
    long, short = recogniser.clips(corpora.for_scoring(options, "all").utterances, options)

    together = recogniser.recognise([long, short])

    assert together == recogniser.recognise([long]) + recogniser.recognise([short])
    assert [transcript.label_count for transcript in together] == [0, 1]
