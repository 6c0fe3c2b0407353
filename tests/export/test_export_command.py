"""``halfstep export``: adapters, the comparison, the model card, and what is refused."""

import json
import os
import shutil
import stat
import sys

import peft
import pytest
import soundfile
import transformers
import yaml
from checkpoints import save_ctc, save_whisper
from expect import refusal, succeed
from exports import QUICK, in_transformers_4, printed_lines, transcripts
from safetensors.torch import load_file, save_file
from support import ROOT

from halfstep.recipes.exporting import transformers_files

STORED = ROOT / "tests/formats"


def recognise_by_printed_lines(out, clip):
    """Run all but the last line, in which transformers would have ffmpeg read the file."""
    names = {}
    exec("\n".join(printed_lines(out, "", clip).splitlines()[:-1]), names)
    return " ".join(names["recognise"](soundfile.read(clip, dtype="float32")[0])["text"].split())


@pytest.fixture
def lora_run(cli, tones, tmp_path):
    """A wav2vec2 run whose head has grown, with awkward names, and its own copy of the data."""
    data = shutil.copytree(tones.parent, tmp_path / "private") / "``` <b>*a*.csv"
    data.write_text(tones.read_text().replace("do", "dö"), "utf-8")
    source = save_ctc(tmp_path / "private/source")
    weights = load_file(source / "model.safetensors")
    weights["lm_head.bias"][1:4] = -20  # as after training, which never asks for <s> or <unk>
    save_file(weights, tmp_path / "trained.safetensors", {"format": "pt"})
    (tmp_path / "trained.safetensors").replace(source / "model.safetensors")
    flags = ["--lora", "--steps=3", "--lr=0.003", "--batch-seconds=3", *QUICK]
    succeed(cli, "train", "wav2vec2", data, "--from", source, "--out", tmp_path / "run", *flags)
    return tmp_path / "run"


@pytest.mark.slow
def test_peft_loads_an_adapter_with_a_grown_head_also_when_its_base_is_gone(
    cli, lora_run, tones, tmp_path
):
    clip = tones.parent / "clip1.wav"
    [expected] = transcripts(cli, lora_run, clip)
    assert [expected] != transcripts(cli, tmp_path / "private/source", clip)
    out, said = succeed(cli, "export", lora_run, "--adapter", "--out", tmp_path / "adapter")
    assert "peft gives halfstep's transcripts on 3 clip(s) of the run's data" in said
    assert not list((tmp_path / "adapter").rglob("model.safetensors"))
    assert recognise_by_printed_lines(out, clip) == expected
    assert transcripts(cli, tmp_path / "adapter", clip) == [expected]
    assert str(tmp_path) not in (tmp_path / "adapter/README.md").read_text()

    shutil.rmtree(tmp_path / "private")
    out, said = succeed(cli, "export", lora_run, "--adapter", "--out", tmp_path / "with_base")
    assert "The run's data cannot be read here" in said
    assert "base model is written into its folder" in said
    assert recognise_by_printed_lines(out, clip) == expected
    moved = (tmp_path / "with_base").rename(tmp_path / "moved")
    assert transcripts(cli, moved, clip) == [expected]


@pytest.mark.slow
def test_a_whisper_adapter_brings_its_language(cli, tones, tmp_path):
    source = save_whisper(tmp_path / "source", seconds=3)
    flags = ["--lora", "--steps=3", "--lr=0.01", "--batch-seconds=3", "--language=de", *QUICK]
    succeed(cli, "train", "whisper", tones, "--from", source, "--out", tmp_path / "run", *flags)
    adapter = tmp_path / "adapter"
    _, said = succeed(cli, "export", tmp_path / "run", "--adapter", "--out", adapter)
    assert "peft gives halfstep's transcripts" in said
    assert "base model is written" not in said
    assert "would take the language and task from the base model" in said
    assert peft.AutoPeftModel.from_pretrained(adapter).config.model_type == "whisper"
    succeed(cli, "export", adapter, "--out", tmp_path / "merged", "--compare-on", tones)
    assert json.loads((tmp_path / "merged/generation_config.json").read_text())["language"] == "de"

    shutil.rmtree(source)
    succeed(cli, "export", tmp_path / "run", "--adapter", "--out", tmp_path / "with_base")
    recognise = transformers.pipeline("automatic-speech-recognition", str(tmp_path / "with_base"))
    assert recognise.model.peft_config
    assert recognise.model.generation_config.language == "de"


def test_the_card_has_the_data_scores_and_commands_and_no_folders(cli, lora_run, tmp_path):
    out = tmp_path / "a: [b]"
    config = json.loads((lora_run / "config.json").read_text())
    url = "https:/me:secret@127.0.0.1/private/dev.tar?signature=secret/1"
    (lora_run / "config.json").write_text(
        json.dumps(config).replace('"valid": []', f'"valid": ["{url}"]')
    )
    succeed(cli, "export", lora_run, f"--out={out}")
    card = (out / "README.md").read_text()
    metadata = yaml.safe_load(card.split("---")[1])
    assert metadata["library_name"] == "transformers"
    assert "base_model" not in metadata
    assert "- Training: ```` ``` <b>*a*.csv ```` (38 utterances" in card
    wer = json.loads((lora_run / "summary.json").read_text())["scores"]["wer"]
    [row] = [line for line in card.splitlines() if line.startswith("| WER (%)")]
    assert row.split("|")[3].strip() == f"{wer:.2f}"
    assert "halfstep export run '--out=a: [b]'" in card
    assert "transformers gives halfstep's transcripts" in card
    assert "- Validation: `dev.tar`" in card
    assert "secret" not in card
    assert str(tmp_path) not in card


@pytest.mark.slow
def test_transformers_4_loads_what_the_release_stored(cli, tones, tmp_path):
    clip = tones.parent / "clip1.wav"
    recipes = ["wav2vec2", "whisper"]
    for recipe in recipes:
        model = STORED / "1-recipes" / recipe
        succeed(cli, "export", model, "--out", tmp_path / recipe, "--compare-on", clip)
    code = """
import json, sys, soundfile
samples, _ = soundfile.read(sys.argv[1], dtype="float32")
for folder in sys.argv[2:]:
    transformers.AutoProcessor.from_pretrained(folder)
    recognise = transformers.pipeline("automatic-speech-recognition", model=folder)
print(json.dumps(recognise(samples)["text"]))
"""
    text = in_transformers_4(code, clip, tmp_path / "whisper", tmp_path / "wav2vec2")
    [expected] = transcripts(cli, STORED / "1-recipes/wav2vec2", clip)
    assert text.replace("<s>", "").replace("</s>", "").replace("<unk>", "") == expected


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
def test_whisper_has_the_converters_files_which_anyone_may_read(cli, tmp_path, monkeypatch):
    model = save_whisper(tmp_path / "model", seconds=1, merges=[("a", "b")])
    out = tmp_path / "out"
    monkeypatch.setenv("PATH", "")  # no espeak-ng
    umask = os.umask(0o022)
    try:
        _, said = succeed(cli, "export", model, "--out", out)
    finally:
        os.umask(umask)
    assert "of generated sound. That shows little" in said
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o644}
    assert json.loads((out / "vocab.json").read_bytes())["ab"] == 256
    assert (out / "merges.txt").read_text().splitlines()[1:] == ["a b"]
    assert isinstance(json.loads((out / "added_tokens.json").read_bytes()), dict)
    assert json.loads((out / "config.json").read_bytes())["max_length"] == 448
    heads = json.loads((out / "generation_config.json").read_bytes())["alignment_heads"]
    assert heads == [[1, 0], [1, 1]]


def test_a_wrong_export_is_said_and_a_failed_one_leaves_nothing(cli, tones, tmp_path, monkeypatch):
    command = ["export", save_ctc(tmp_path / "model"), "--compare-on", tones, "--out"]
    write_model = transformers_files.write_model

    def with_another_head(hf_model, folder):
        write_model(hf_model, folder)
        weights = load_file(folder / "model.safetensors")
        weights["lm_head.weight"] = weights["lm_head.weight"].roll(1, 0)
        save_file(weights, folder / "other.safetensors")
        (folder / "other.safetensors").replace(folder / "model.safetensors")

    monkeypatch.setattr(transformers_files, "write_model", with_another_head)
    _, said = succeed(cli, *command, tmp_path / "wrong")
    assert 'halfstep has "' in said
    assert (
        "transformers DIFFERS from halfstep on 3 of 3" in (tmp_path / "wrong/README.md").read_text()
    )

    monkeypatch.setattr(transformers_files, "write_model", lambda hf_model, folder: None)
    status, _, said = cli(*command, tmp_path / "unloadable")
    assert status == 1
    assert "transformers fails on the export" in said
    plain = str(tmp_path / "plain")
    out, said = succeed(cli, "export", tmp_path / "model", "--out", plain)
    assert out == f"pipeline('automatic-speech-recognition', model={plain!r}) loads it.\n"
    assert "transformers fails on the export" in said

    def without_room(hf_model, folder):
        write_model(hf_model, folder)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(transformers_files, "write_model", without_room)
    assert "No space left" in refusal(cli, *command, tmp_path / "full")
    assert {path.name for path in tmp_path.iterdir()} == {"model", "wrong", "unloadable", "plain"}


@pytest.mark.parametrize(
    ("model", "flags", "remedy"),
    [
        ("1/run", [], "Give --format onnx."),
        ("1-recipes/wav2vec2", ["--format=ggml"], "Give --format transformers or onnx."),
        ("1-recipes/whisper", ["--format=onnx"], "--format transformers or ctranslate2 or ggml."),
        ("1-recipes/tacotron2", ["--format=onnx"], "With --mels-of DATA"),
        ("1-recipes/wavernn", [], "No format takes it"),
        ("1-recipes/wav2vec2", ["--format=onnx", "--adapter"], "Without --adapter it is merged."),
        ("1/run", ["--format=onnx", "--compare-on=missing.wav"], "the file does not exist"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(cli, tmp_path, model, flags, remedy):
    assert remedy in refusal(cli, "export", STORED / model, "--out", tmp_path / "out", *flags)
    assert not list(tmp_path.iterdir())


def test_a_model_without_lora_has_no_adapter(cli, tmp_path):
    model = save_ctc(tmp_path / "model")
    assert "no adapter" in refusal(cli, "export", model, "--adapter", "--out", tmp_path / "out")
