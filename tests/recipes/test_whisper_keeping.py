"""Training that keeps what Whisper could do, on tiny models with random weights."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
import transformers
from checkpoints import save_whisper
from expect import refusal, succeed
from safetensors.torch import load_file

from halfstep import Options
from halfstep.data.audio import piper
from halfstep.recipes import building
from halfstep.recipes.whisper.keeping import joining, mixture, sounds
from halfstep.recipes.whisper.keeping.styling import Habits, Lacks, Styler, Unstyled
from halfstep.recipes.whisper.recogniser import WhisperRecogniser
from halfstep.runtime import seeding

RATE = 16000
WINDOW_SECONDS = 6
FAST = ("--precision=fp32", "--workers=0", "--batch-seconds=6")


class Beeper:
    """Stands in for a voice from the hub."""

    sample_rate = RATE

    def __init__(self, _file):
        pass

    def speak(self, phonemes, *_scales):
        return np.sin(np.arange(200 * len(phonemes), dtype=np.float32))


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setattr(piper, "PiperVoice", Beeper)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"), WINDOW_SECONDS, timed=True)


def burst(before, seconds, after):
    """A tone, with silence on both sides."""
    tone = 0.3 * np.sin(0.2 * np.arange(round(seconds * RATE)))
    return np.pad(tone, (round(before * RATE), round(after * RATE)))


def write_list(path, header, rows):
    """Write rows whose audio is a tone of 0.5 s, which starts 0.4 s into its clip."""
    lines = [header]
    for number, row in enumerate(rows):
        soundfile.write(path.with_name(f"{path.stem}{number}.wav"), burst(0.4, 0.5, 0.3), RATE)
        lines.append(f"{path.stem}{number}.wav,{row}")
    path.write_text("\n".join(lines))
    return path


def build(source, data, **flags):
    return building.build(
        "whisper", Options(data=(data,), valid=(data,), start_from=source, **flags)
    )


def examples_of(recipe, epochs=1):
    seeding.reseed(0)
    dataset = recipe.data.dataset
    return [dataset[index] for _ in range(epochs) for index in range(len(dataset))]


def spelled(recipe, tokens):
    return "".join(recipe.data.dataset.input_format.tokenizer.convert_ids_to_tokens(list(tokens)))


def times_of(recipe, example):
    timestamps = recipe.data.dataset.input_format.timestamps
    tokens = [target.token for target in example.sequence.targets]
    return [timestamps.index(token) / 50 for token in tokens if token in timestamps]


def is_users(example):
    return not example.clip.id.startswith(("synthetic", "generated"))


# Windows


def test_each_clip_is_whole_in_one_window_with_clips_of_its_own_prompt():
    rng = np.random.default_rng(0)
    segments = [
        joining.Segment(int(rng.integers(50, 1000)), int(rng.integers(30)), (number % 3,))
        for number in range(600)
    ]
    windows = joining.plan(segments, most_samples=3000, most_tokens=80, single_share=0.75, rng=rng)

    whole = [index for w in windows for index in (w.clips[:-1] if w.is_cut_off else w.clips)]
    assert sorted(whole) == list(range(600))
    for window in windows:
        members = [segments[index] for index in window.clips]
        ends = np.add(window.starts, [member.length for member in members])
        assert len({member.prompt for member in members}) == 1
        assert sum(member.tokens + 2 for member in members) <= 80
        assert all(ends[:-1] <= window.starts[1:])
        assert window.length == min(ends[-1], 3000)
        assert window.is_cut_off == (ends[-1] > 3000)
    assert any(window.is_cut_off for window in windows)
    assert 0.7 < sum(len(window.clips) == 1 for window in windows) / 600 < 0.9


@pytest.mark.slow
def test_timestamps_are_those_of_the_sound_at_any_speed_and_not_of_the_clips(
    source, tmp_path, monkeypatch
):
    monkeypatch.setattr(sounds, "in_a_room", lambda samples, _rate: samples)
    monkeypatch.setattr(mixture, "_SINGLE_SHARE_OF_DATA", 0)
    recipe = build(source, write_list(tmp_path / "list.csv", "path,text", ["Do."] * 60))
    timed = [e for e in examples_of(recipe, 4) if is_users(e) and times_of(recipe, e)]

    assert any(len(times_of(recipe, example)) > 4 for example in timed)
    assert any(len(times_of(recipe, example)) % 2 for example in timed)  # one is cut off
    for example in timed:
        samples = example.clip.samples
        is_loud = np.abs(samples[: len(samples) // 160 * 160]).reshape(-1, 160).max(1) > 0.2
        edges = np.flatnonzero(np.diff(is_loud, prepend=False)) / 100
        times = times_of(recipe, example)
        assert times[: len(edges)] == pytest.approx(edges[: len(times)], abs=0.05)
        assert abs(len(times) - len(edges)) <= 1  # a sound may begin or end at the window's edge


def test_the_parts_of_a_recording_keep_their_order_gaps_and_previous_text(source, tmp_path):
    starts = np.cumsum([0.5] + [1.0, 1.6, 1.2] * 6)
    samples = np.zeros(round((starts[-1] + 1) * RATE))
    lines = []
    for number, start in enumerate(starts):
        samples[round(start * RATE) :][: RATE // 2] = burst(0, 0.5, 0)
        lines.append(f"long.wav,{start - 0.2:.2f},{start + 0.7:.2f},{chr(65 + number)}oooo.")
    soundfile.write(tmp_path / "long.wav", samples, RATE)
    (tmp_path / "list.csv").write_text("\n".join(["path,start,end,text", *reversed(lines)]))
    recipe = build(source, tmp_path / "list.csv", no_augment=True)

    joined_count = 0
    previous_count = 0
    for example in filter(is_users, examples_of(recipe, 8)):
        text = spelled(recipe, example.sequence.tokens)
        numbers = [ord(letter) - 65 for letter in text if "A" <= letter <= "Z"]
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        previous_count += text.startswith("<|startofprev|>")
        times = times_of(recipe, example)
        if len(times) >= 4 and len(times) % 2 == 0:
            own = starts[numbers[-len(times) // 2 :]]
            assert times[::2] == pytest.approx(own - own[0] + 0.2, abs=0.05)
            joined_count += 1
    assert joined_count and previous_count


def test_trusted_durations_may_be_a_little_short_or_name_a_missing_clip(source, tmp_path):
    data = write_list(tmp_path / "list.csv", "path,text,duration", ["do,1.1"] * 40)
    (tmp_path / "list7.wav").unlink()
    recipe = build(source, data, durations="trust", no_augment=True, language="de")

    step = recipe.data.load_usable([np.arange(len(recipe.data.lengths))], 0, 0, slice(None))

    [batch] = step.micro_batches
    assert [error.example_id for error in step.left_out.values()] == ["list7"]
    assert any(" + " in name for name in batch.ids)
    assert max(batch.seconds) <= WINDOW_SECONDS


# Non-speech


def test_non_speech_is_varied_and_is_taught_as_no_speech_and_no_text(source, tones):
    recipe = build(source, tones)
    generated = [e for e in examples_of(recipe) if e.clip.id.startswith("generated")]
    assert generated
    for example in generated:
        taught = [target.token for target in example.sequence.targets if target.label_weight]
        assert spelled(recipe, taught) == "<|nospeech|><|0.00|><|endoftext|>"
        assert not any(target.teacher_weight for target in example.sequence.targets)

    levels = [np.abs(sounds.non_speech(length, RATE)).max() for length in range(1, 8000, 80)]
    assert min(levels) == 0
    assert 0.5 < max(levels) <= 1


@pytest.mark.parametrize("narrow", [False, True])
def test_empty_transcripts_are_left_out_unless_they_are_meant(source, tmp_path, capsys, narrow):
    data = write_list(tmp_path / "list.csv", "path,text", ["Do.", "Re.", "", "Mi."])
    build(source, data, narrow=narrow)
    assert "its transcript is empty" in capsys.readouterr().err

    recipe = build(source, data, narrow=narrow, keep_empty=True)
    assert "Left out" not in capsys.readouterr().err
    [batch] = recipe.data.load([np.arange(len(recipe.data.lengths))], seed=0, epoch=0)
    [row] = [row for row, name in enumerate(batch.ids) if "list2" in name]
    if narrow:
        labels = batch.labels[row, : batch.label_lengths[row]]
    else:
        labels = batch.targets[row, : batch.token_counts[row]][-2:]
    assert spelled(recipe, labels.tolist()) == "<|0.00|><|endoftext|>"


# Case and punctuation


@pytest.mark.parametrize(
    ("texts", "lacks"),
    [
        (["it's a dog", "so it is"], "case and punctuation"),
        (["It is Ann", "so it is"], "punctuation"),
        (["it is, ann.", "so it is"], "case"),
        (["It is.", "yes"], ""),
        (["\u4f60\u597d"], "punctuation"),
        (["\u4f60\u597d\u3002"], ""),
    ],
)
def test_what_transcripts_lack_is_judged_for_the_whole_corpus(texts, lacks):
    assert str(Lacks.of(texts)) == lacks


def test_transcripts_get_the_style_of_the_starting_model_and_keep_their_words(source):
    recogniser = WhisperRecogniser.load(source, Options(language="en", device="cpu"))
    input_format = recogniser.input_format
    prompt = recogniser.prompt.tokens()
    samples = burst(0, 0.5, 0).astype(np.float32)
    clips = [
        Unstyled(samples, text, prompt, str.upper) for text in ("x, z", "x z", "\u4f60\u597d x")
    ]
    model = recogniser.model
    styler = Styler(model, input_format, Lacks(case=True, punctuation=True))
    assert styler.styled(clips) == [clip.text for clip in clips]  # it has no opinion yet

    # A model that writes a comma after x and a full stop after z, whatever it hears.
    def decode(_memory, tokens, _scored, _draws):
        logits = torch.zeros(tokens.numel(), model.config.vocab_size)
        for letter, mark in ("x,", "z."):
            follows = tokens.flatten() == input_format.tokenize(letter)[0]
            logits[follows, input_format.tokenize(mark)[0]] = 20
        return logits

    model.decode = decode
    assert styler.styled(clips) == ["x, z", "x, z.", "\u4f60\u597d x,"]


def test_the_few_texts_that_the_model_left_bare_begin_and_end_as_the_others_do():
    both = Lacks(case=True, punctuation=True)
    habits = Habits.of(["It is.", "Is it?", "So.", "it is"], both)
    texts = [habits.applied_to(text, str.upper) for text in ("it is", "is it?", "")]
    assert texts == ["It is.", "Is it?", ""]
    assert Habits.of(["it is", "is it", "So."], both).applied_to("so", str.upper) == "so"


@pytest.mark.corpora
@pytest.mark.slow
def test_whisper_tiny_restores_capitals_and_marks_to_real_speech(shared, tmp_path):
    lines = (shared / "data/kathleen/train.tsv").read_text().splitlines()[1:21]
    rows = [line.split("\t") for line in lines]
    bare = [text.upper().replace(",", "").replace(".", "") for _, text in rows]
    data = tmp_path / "list.tsv"
    paths = [shared / "data/kathleen" / path for path, _ in rows]
    data.write_text("\n".join(["path\ttext", *map("{}\t{}".format, paths, bare)]))

    texts = build(Path("openai/whisper-tiny"), data, language="en").data.dataset.own.texts

    without_marks = str.maketrans("", "", ",.!?")
    assert [text.upper().translate(without_marks) for text in texts] == bare
    assert all(text[0].isupper() and text[-1] in ".!?" for text in texts)
    assert "Philip" in texts[0]
    assert "particular case" in texts[1]


# The teacher and the replay


def test_the_loss_is_that_of_transformers_model_and_is_the_same_in_fixed_shapes(source, tones):
    recipe = build(source, tones, whole_window=True)
    with torch.no_grad():
        for parameter in recipe.model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    teacher = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    student = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    student.load_state_dict(recipe.model.state_dict())
    [batch] = recipe.data.load([np.arange(len(recipe.data.lengths))[::2]], seed=0, epoch=0)

    mels = F.pad(batch.audio, (0, 100 * WINDOW_SECONDS - batch.audio.shape[2]), mode="replicate")
    for row, first in enumerate(batch.zeros_from):
        mels[row, :, first:] = 0
    teachers = teacher(mels, decoder_input_ids=batch.tokens)
    its = student(mels, decoder_input_ids=batch.tokens)
    wanted = (teachers.logits / 1.5).log_softmax(-1)
    found = (its.logits / 1.5).log_softmax(-1)
    divergence = (wanted.exp() * (wanted - found)).sum(-1)
    cross_entropy = F.cross_entropy(its.logits.mT, batch.targets, reduction="none")
    parts = (torch.stack([cross_entropy, 1.5 * divergence], -1) * batch.weights).sum((0, 1))
    its_losses = F.cross_entropy(teachers.logits.mT, batch.targets, reduction="none")
    parts = torch.cat([parts, its_losses[batch.weights[..., 1] > 0].sum()[None]])
    for row, heard in enumerate(batch.heard_positions):
        start, now = (output.encoder_last_hidden_state[row, :heard] for output in (teachers, its))
        distance = ((now - start).norm(dim=1) / start.norm(dim=1)).square().sum()
        parts = torch.cat([parts, 3 * distance[None]]) if heard else parts

    exact = recipe.loss(recipe.model, batch)
    fixed = recipe.loss(recipe.model, recipe.fixed_shapes(recipe.model, batch).inputs)
    assert len(parts) > 3
    assert parts.min() > 0.1
    assert exact.total.item() == pytest.approx(parts.sum().item(), rel=1e-5)
    assert fixed.total.item() == pytest.approx(exact.total.item(), rel=1e-5)
    assert fixed.count == exact.count == sum(batch.token_counts) - sum(batch.first_scored)


def test_synthetic_english_is_replayed_only_beside_english(source, tones, capsys):
    english = examples_of(build(source, tones, language="en"))
    replayed = [example for example in english if example.clip.id.startswith("synthetic")]
    assert replayed
    assert all(e.sequence.targets[-1].teacher_weight and e.heard_positions for e in replayed)

    german = examples_of(build(source, tones, language="de"))
    assert "in English only" in capsys.readouterr().err
    assert not any(example.clip.id.startswith("synthetic") for example in german)


def test_without_the_voices_a_run_warns_and_goes_on(source, tones, tmp_path, monkeypatch, capsys):
    def unreachable(_file):
        raise OSError("no network")

    monkeypatch.setattr(piper, "PiperVoice", unreachable)
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    assert examples_of(build(source, tones, language="en"))
    assert "not available (no network)" in capsys.readouterr().err


def test_replayed_data_keeps_its_own_language_and_all_of_it_takes_its_turn(source, tmp_path):
    data = write_list(tmp_path / "list.csv", "path,text", ["Do."] * 6)
    replay = write_list(tmp_path / "old.csv", "path,text,language", ["Re.,en"] * 8)
    recipe = build(source, data, language="de", replay=(replay,))

    replayed = [example for example in examples_of(recipe, 40) if "old" in example.clip.id]
    assert len({name for example in replayed for name in example.clip.id.split(" + ")}) == 8
    for example in replayed:
        assert "<|en|>" in spelled(recipe, example.sequence.tokens)
        assert example.sequence.targets[-1].label_weight > 0


def test_replay_is_refused_beside_narrow_and_when_it_is_unusable(cli, source, tones, tmp_path):
    train = ("train", "whisper", tones, "--from", source, "--out", tmp_path / "run")
    assert "leave out either" in refusal(cli, *train, "--narrow", "--replay", tones)
    empty = write_list(tmp_path / "old.csv", "path,text", ["?", "!"])
    assert "No utterance is left to replay" in refusal(cli, *train, "--replay", empty)


# A language and a task for each row


@pytest.mark.parametrize("narrow", [False, True])
def test_each_row_is_trained_and_scored_with_its_own_task(source, tmp_path, monkeypatch, narrow):
    rows = ["Aa.,de,transcribe", "Bb.,de,Translate", "Cc.,en,"] * 4 + ["Dd.,de,translate"] * 5
    data = write_list(tmp_path / "list.csv", "path,text,language,task", rows)
    recipe = build(source, data, narrow=narrow)
    prompts = {
        "Aa": "<|de|><|transcribe|>",
        "Bb": "<|de|><|translate|>",
        "Cc": "<|en|><|transcribe|>",
    }

    [batch] = recipe.data.load([np.arange(len(recipe.data.lengths))], seed=0, epoch=0)
    inputs = recipe.fixed_shapes(recipe.model, batch).inputs
    tokens = torch.cat([inputs.prompt, inputs.labels], 1) if narrow else inputs.tokens
    texts = [spelled(recipe, row).partition("<|startoftranscript|>")[2] for row in tokens.tolist()]
    for word, prompt in prompts.items():
        assert {text.startswith(prompt) for text in texts if word in text} == {True}

    scored = []
    monkeypatch.setattr(WhisperRecogniser, "most_tokens", lambda *_: 1)
    monkeypatch.setattr(
        WhisperRecogniser,
        "_teacher_forced_loss",
        lambda _self, _encoded, prompt, labels: scored.append([*prompt, *labels]) or 0.0,
    )
    recipe.evaluate(recipe.model.eval())
    for word, prompt in prompts.items():
        texts = [spelled(recipe, tokens) for tokens in scored]
        assert [prompt in text for text in texts if word in text] == [True] * 4


def test_replayed_capitals_are_lowered_by_the_rules_of_their_own_language(source, tmp_path):
    data = write_list(tmp_path / "list.csv", "path,text,language", ["Do.,tr"] * 2)
    replay = write_list(tmp_path / "old.csv", "path,text", ["IT IS IN THE BIN."] * 2)

    recipe = build(source, data, replay=(replay,))

    windows = recipe.data.dataset
    sources = [slot.speech for slot in windows.slots if slot.speech is not windows.own]
    replayed = next(filter(None, sources))
    assert replayed.clips.texts_in_use == ["it is in the bin."] * 2


def test_an_unknown_task_is_refused(cli, source, tmp_path):
    data = write_list(tmp_path / "list.csv", "path,text,task", ["Do.,transcribe", "Re.,sing"] * 2)
    train = ("train", "whisper", data, "--from", source, "--out", tmp_path / "run")
    assert "sing" in refusal(cli, *train)


# Runs


def last_weights(run):
    return load_file(max(run.glob("checkpoints/*")) / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--lora",)])
def test_a_run_resumes_exactly_without_its_source_the_cache_or_the_voices(
    cli, source, tones, tmp_path, monkeypatch, flags
):
    copy = shutil.copytree(source, tmp_path / "source")
    whole = tmp_path / "whole"
    resumed = tmp_path / "resumed"
    train = ("train", "whisper", tones, *FAST, "--language=en", "--save-every-steps=3", *flags)
    succeed(cli, *train, "--from", copy, "--steps=6", "--lr=0.01", "--out", whole)
    shutil.copytree(whole, resumed)
    for later in (resumed / "best", max(resumed.glob("checkpoints/*"))):
        shutil.rmtree(later)
    shutil.rmtree(copy)
    monkeypatch.setattr(piper, "PiperVoice", None)
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))

    succeed(cli, *train, "--out", resumed)

    torch.testing.assert_close(last_weights(resumed), last_weights(whole), rtol=0, atol=0)
    (resumed / "teacher/weights.safetensors").write_bytes(b"?")
    assert "it is damaged" in refusal(cli, *train, "--out", resumed)


@pytest.mark.slow
def test_two_processes_train_as_one_does(cli, source, tones, tmp_path):
    train = ["train", "whisper", tones, *FAST, "--from", source, "--language=de", "--steps=4"]
    train += ["--replay", tones, "--whole-window"]
    succeed(cli, *train, "--out", tmp_path / "one")
    command = [sys.executable, "-m", "halfstep", *train, "--devices=2", "--out", tmp_path / "two"]
    subprocess.run(command, check=True, capture_output=True)

    def losses(run):
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [line["loss"] for line in lines if "step_seconds" in line]

    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)


@pytest.mark.slow
def test_a_resume_keeps_the_replays_language_and_the_card_counts_utterances(
    cli, source, tones, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    train = ["train", "whisper", tones, *FAST, "--from", source, "--language=de", "--out", run]
    train += ["--replay", tones]
    _, messages = succeed(cli, *train, "--steps=1")
    assert " windows (" in messages
    assert "--format ctranslate2" in messages

    monkeypatch.delattr(WhisperRecogniser, "language_of_clips")
    _, messages = succeed(cli, *train, "--steps=2")
    assert "--replay sounds like" in messages

    succeed(cli, "export", run, "--out", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "(38 utterances;" in card
    assert "2 other utterance(s) of it, which were held out" in card
