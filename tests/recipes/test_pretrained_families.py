"""The recipe ``pretrained`` on transducers, and on models with a decoder."""

import csv
import json
import shutil
from functools import partial

import family_checkpoints as tiny
import numpy as np
import pytest
import soundfile
import torch
import transformers
from expect import refusal, succeed
from jobs import make_corpus

from halfstep.decoding.words import text_of
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.pretrained import loss_check
from halfstep.recipes.pretrained.batches import Clip
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.pretrained.recogniser import AnyRecogniser
from halfstep.recipes.store import saved

QUICK = ["--precision=fp32", "--workers=0", "--no-augment", "--batch-seconds=20"]
FAMILIES = {
    "rnnt": tiny.save_transducer,
    "tdt": partial(tiny.save_transducer, durations=(0, 1, 2, 3, 4)),
    "moonshine": tiny.save_moonshine,
    "canary": tiny.save_canary,
    "speech-to-text": tiny.save_speech_to_text,
    "qwen3-asr": tiny.save_qwen3_asr,
}
OTHERS = {
    "tdt-that-always-moves": partial(tiny.save_transducer, durations=(1, 2, 4)),
    **tiny.RELATIVES,
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives a family's folder, and saves it when it is first asked for."""
    root = tmp_path_factory.mktemp("families")

    def folder_of(family):
        folder = root / family
        return folder if folder.exists() else (FAMILIES | OTHERS)[family](folder)

    return folder_of


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("corpus"), 4, most_words=3)


def load(folder):
    return AnyRecogniser.of(Origin.of(folder, "pretrained"), PretrainedOptions(device="cpu"))


def noise_clips(kind):
    """Make clips whose audio, labels and languages all differ."""
    rng = np.random.default_rng(0)
    rows = [(0.45, "no", "en"), (1.3, "a fee", "de"), (0.8, "ten", None)]
    return [
        Clip(
            id=text,
            samples=rng.normal(0, 0.1, round(16000 * seconds)).astype(np.float32),
            labels=kind.labels(text, language),
            seconds=seconds,
            language=language,
        )
        for seconds, text, language in rows
    ]


def rows_of(corpus):
    with corpus.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def rewritten(corpus, folder, change):
    """Write a list of the same audio, with each row as ``change`` gives it."""
    rows = [row | {"path": corpus.parent / row["path"]} for row in rows_of(corpus)]
    rows = [row | change(number, row) for number, row in enumerate(rows)]
    with (folder / "list.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return folder / "list.csv"


def training(corpus, start, run, *flags):
    return ["train", "pretrained", corpus, "--valid", corpus, "--from", start, "--out", run, *flags]


def plain_transcript(folder, path, language=None):
    """Transcribe with the code of transformers' own documentation."""
    samples, _ = soundfile.read(path, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    [architecture] = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, architecture).from_pretrained(folder)
    if architecture.startswith("Qwen"):
        inputs = processor.apply_transcription_request(samples, language=language)
        answer = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(answer, return_format="transcription_only")
    if architecture.startswith("Canary"):
        inputs = processor.apply_transcription_request(samples, source_language=language or "en")
    else:
        inputs = processor(audio=samples, sampling_rate=16000, return_tensors="pt")
    output = model.generate(**inputs)
    tokens = getattr(output, "sequences", output)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


def word_starts_when_repeated(cli, model, clip, recording, seconds):
    """Transcribe a recording that has a clip at each of these times, and silence between."""
    samples, rate = soundfile.read(clip)
    whole = np.zeros((seconds[-1] + 2) * rate)
    for start in seconds:
        whole[start * rate :][: len(samples)] = samples
    soundfile.write(recording, whole, rate)
    out, _ = succeed(cli, "transcribe", model, recording, "--format=json")
    return [word["start"] for word in json.loads(out)["words"]]


# Losses and decoding


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(other, marks=pytest.mark.slow) for other in OTHERS)]
)
@torch.no_grad()
def test_each_row_of_a_batch_has_the_loss_that_decoding_gives_its_clip(checkpoint, family):
    recogniser = load(checkpoint(family))
    kind = recogniser.kind
    model = recogniser.hf_model
    clips = noise_clips(kind)
    alone = [kind.collate([clip]) for clip in clips]
    defined = [kind.plain_loss(model, batch) for batch in alone]
    assert np.isfinite(defined).all()
    assert [float(kind.losses(model, batch)) for batch in alone] == pytest.approx(defined, rel=1e-4)
    if family in FAMILIES and family != "speech-to-text":  # whose convolutions hear padding
        words, losses = kind.recognise(model, kind.collate(clips))
        assert losses.tolist() == pytest.approx(defined, rel=1e-4)
        assert text_of(words[0]) == text_of(kind.decode(model, alone[0])[0])


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
@pytest.mark.parametrize("family", ["rnnt", "tdt"])
@torch.no_grad()
def test_a_transducer_decodes_as_generate_does(checkpoint, family):
    recogniser = load(checkpoint(family))
    kind = recogniser.kind
    clips = noise_clips(kind)
    expected = []
    for clip in clips:
        tokens = recogniser.hf_model.generate(**kind.extract(clip.samples)).sequences[0]
        expected.append(kind.processor.decode(tokens, skip_special_tokens=True).split())
    decoded = kind.decode(recogniser.hf_model, kind.collate(clips))
    assert any(expected)
    assert [[word.text for word in words] for words in decoded] == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["moonshine", "canary", "qwen3-asr"])
def test_a_decoder_that_shifts_twice_or_scores_padding_is_found_out(checkpoint, family, capsys):
    recogniser = load(checkpoint(family))
    model = recogniser.hf_model
    clips = noise_clips(recogniser.kind)
    loss_check.check(recogniser.kind, model, clips)
    assert "own agrees" in capsys.readouterr().err

    def shifted_again(logits, labels, shift_labels=None, **_):
        targets = labels[:, 2:] if shift_labels is None else shift_labels[:, 1:]
        return torch.nn.functional.cross_entropy(logits[:, : targets.shape[1]].mT, targets)

    model.loss_function = shifted_again
    loss_check.check(recogniser.kind, model, clips)
    assert "shifts the labels twice" in capsys.readouterr().err

    def with_padding(logits, labels, shift_labels=None, **_):
        targets = labels[:, 1:] if shift_labels is None else shift_labels
        is_after_labels = (targets < 0) & ((targets >= 0).cumsum(1) > 0)
        targets = targets.masked_fill(is_after_labels, 0)
        return torch.nn.functional.cross_entropy(logits[:, : targets.shape[1]].mT, targets)

    model.loss_function = with_padding
    loss_check.check(recogniser.kind, model, clips)
    assert "counts the padding" in capsys.readouterr().err


def test_the_start_token_is_no_label_and_the_end_token_is_one(checkpoint):
    kind = load(checkpoint("moonshine")).kind
    start, *text = kind.tokenizer.encode("no")
    assert kind.prompt(None) == [start]
    assert kind.labels("no", None) == [*text, kind.config.eos_token_id]


def test_a_language_model_computes_logits_only_for_its_answer(checkpoint):
    recogniser = load(checkpoint("qwen3-asr"))
    kind = recogniser.kind
    clips = noise_clips(kind)
    shapes = []
    recogniser.hf_model.lm_head.register_forward_hook(lambda *call: shapes.append(call[2].shape))
    kind.losses(recogniser.hf_model, kind.collate(clips))
    assert [shape[1] for shape in shapes] == [len(clips[1].labels)]
    assert kind.tokenizer.decode(clips[1].labels) == "language German<asr_text>a fee<|im_end|>"


# Texts and languages


def test_a_new_letter_leaves_a_transducers_blank_and_durations_as_they_were(checkpoint):
    recogniser = load(checkpoint("tdt"))
    kind = recogniser.kind
    model = recogniser.hf_model
    classes = model.config.vocab_size
    inputs = kind.extract(noise_clips(kind)[0].samples)
    inputs["decoder_input_ids"] = torch.tensor([[kind.blank, 5]])
    before = model(**inputs).logits

    kind.units = kind.units.extended(["да"])
    assert kind.fit_head(model)
    after = model(**inputs).logits
    torch.testing.assert_close(after[..., :classes], before[..., :classes])
    torch.testing.assert_close(after[..., classes + 2 :], before[..., classes:])
    assert kind.units.tokenizer.convert_tokens_to_ids("<blank>") == model.config.blank_token_id
    assert model.generation_config.suppress_tokens == list(range(classes + 2, classes + 7))


@pytest.mark.parametrize("family", ["canary", "speech-to-text"])
def test_clips_that_a_decoder_cannot_learn_are_named(cli, tmp_path, checkpoint, corpus, family):
    soundfile.write(tmp_path / "long.wav", np.resize([0.1, -0.1], 41 * 16000), 16000)
    changes = [{"text": "do ж"}, {"path": tmp_path / "long.wav"}, {"text": "do re " * 200}, {}]
    data = rewritten(corpus, tmp_path, lambda number, _: changes[number])
    _, out, messages = cli("check", data, "--recipe=pretrained", "--from", checkpoint(family))
    for cause in ("cannot write ж", "limit of 40 s", "tokens, and the model takes"):
        assert cause in out + messages


def test_canary_is_prompted_with_each_rows_language(cli, tmp_path, checkpoint, corpus, capsys):
    kind = load(checkpoint("canary")).kind
    assert "<|de|><|de|>" in kind.tokenizer.decode(kind.prompt("German"))
    assert kind.prompt("sw") == kind.prompt(None) == kind.prompt("en-GB")
    kind.prompts.announce("sw")
    assert "no prompt for" in capsys.readouterr().err

    command = training(corpus, checkpoint("canary"), tmp_path / "run", "--language=sw")
    assert "no prompt for --language sw" in refusal(cli, *command)


def test_only_a_ctc_model_takes_a_new_head(cli, tmp_path, checkpoint, corpus):
    command = training(corpus, checkpoint("tdt"), tmp_path / "run", "--new-head")
    assert "--new-head is for CTC models" in refusal(cli, *command)


# Learning


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
@pytest.mark.parametrize(
    ("family", "language", "flags"),
    [
        ("rnnt", None, ["--steps=100"]),
        ("tdt", None, ["--steps=200", "--lora"]),
        ("moonshine", None, ["--steps=80"]),
        ("canary", "de", ["--steps=80"]),
        ("speech-to-text", None, ["--steps=80"]),
        ("qwen3-asr", "de", ["--steps=120", "--lr=4e-3"]),
    ],
)
def test_a_model_learns_clips_by_heart_and_its_export_writes_them(
    cli, tmp_path, checkpoint, corpus, family, language, flags
):
    if family in ("rnnt", "tdt"):
        corpus = rewritten(corpus, tmp_path, lambda _, row: {"text": row["text"].replace("i", "и")})
    if language:
        flags = [*flags, f"--language={language}"]
    run = tmp_path / "run"
    once = "--validate-every-steps=1000"
    succeed(cli, *training(corpus, checkpoint(family), run, *QUICK, once, "--lr=8e-3", *flags))
    out, _ = succeed(cli, "evaluate", run, corpus, "--json")
    assert json.loads(out)["wer"] == 0

    export = tmp_path / "export"
    _, messages = succeed(cli, "export", run, "--out", export)
    assert "transformers gives halfstep's transcripts" in messages
    rows = rows_of(corpus)
    paths = [corpus.parent / row["path"] for row in rows]
    texts = [row["text"] for row in rows]
    assert [plain_transcript(export, path, language) for path in paths] == texts

    models = [run]
    if json.loads((run / "model.json").read_text())["lora_rank"]:
        models.append(tmp_path / "adapter")
        _, messages = succeed(cli, "export", run, "--out", models[-1], "--adapter")
        assert "peft gives halfstep's transcripts" in messages
    for model in models:
        out, _ = succeed(cli, "transcribe", model, paths[0])
        assert out.strip().endswith(texts[0])
    if family == "canary":
        starts = word_starts_when_repeated(cli, run, paths[0], tmp_path / "long.wav", (1, 33, 63))
        assert sorted({round(start) // 30 for start in starts}) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision"), [("tdt", "fp16"), ("canary", "bf16"), ("qwen3-asr", "fp32")]
)
def test_a_run_heals_and_resumes_to_the_same_bits(
    cli, tmp_path, monkeypatch, checkpoint, corpus, family, precision
):
    kind = type(load(checkpoint(family)).kind)
    healthy = kind.losses

    def losses(kind, model, batch):
        is_bad = model.training and "clip2" in batch.ids
        return healthy(kind, model, batch) * (np.nan if is_bad else 1)

    def change(number, row):
        text = row["text"].replace("i", "и") if family == "tdt" else row["text"]
        return {"text": text, "language": ("en", "de")[number % 2]}

    data = rewritten(corpus, tmp_path, change)
    monkeypatch.setattr(kind, "losses", losses)
    flags = [f"--precision={precision}", "--workers=0", "--lora", "--general", corpus]
    flags += ["--steps=2", "--save-every-steps=1", "--batch-seconds=20"]
    run = tmp_path / "run"
    last = run / "checkpoints" / "step-00000002"
    _, messages = succeed(cli, *training(data, checkpoint(family), run, *flags))
    assert "Bad data in clip2:" in messages
    assert "general_wer" in messages
    uninterrupted = saved.read_model(last).weights
    shutil.rmtree(last)
    succeed(cli, *training(data, checkpoint(family), run, *flags))
    torch.testing.assert_close(saved.read_model(last).weights, uninterrupted, rtol=0, atol=0)
