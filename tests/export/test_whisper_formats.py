"""Whisper's exports, in transformers 4 and 5, faster-whisper and whisper.cpp."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import torch
import transformers
from checkpoints import save_whisper
from expect import refusal, succeed
from exports import in_transformers_4, printed_lines, run_printed, transcripts
from tokenizers.pre_tokenizers import ByteLevel
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from halfstep.data import audio
from halfstep.decoding.scoring import word_errors
from halfstep.recipes import loading
from halfstep.recipes.capabilities import Recogniser

RATE = 16000
TEXTS = ['"Grüße"', "do (re)"]
"""OpenAI's models may not write these marks, and the letters are split over tokens."""
HEADS = [[0, 1]]

needs_whisper_cpp = pytest.mark.skipif(
    not shutil.which("whisper-cli"), reason="whisper.cpp is missing. .ci/run installs it."
)

PIPELINE = """
import json, sys, numpy, transformers
recognise = transformers.pipeline("automatic-speech-recognition", model=sys.argv[1])
short, long = (numpy.load(path) for path in sys.argv[2:])
greedy = {"generate_kwargs": {"num_beams": 1}}
slow_tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], use_fast=False)
outputs = {
    "text": recognise(short, **greedy)["text"].strip(),
    "words": recognise(short, return_timestamps="word", **greedy)["chunks"],
    "long": recognise(long, return_timestamps=True, **greedy)["chunks"],
    "tokens": slow_tokenizer("Grüße, world").input_ids,
}
print(json.dumps(outputs))
"""


def tokenizer_of_openais_shape():
    """A multilingual tokenizer with every special token in its place, and bytes for text."""
    text = [*sorted(ByteLevel.alphabet()), *(f"unused{number}" for number in range(256, 50256))]
    text.append("")  # by which CTranslate2 tells a multilingual model
    names = ["endoftext", "startoftranscript", *list(LANGUAGES)[:99], "translate", "transcribe"]
    names += ["startoflm", "startofprev", "nocaptions", "notimestamps"]
    special = [f"<|{name}|>" for name in names]
    vocabulary = {token: number for number, token in enumerate([*text, special[0]])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], pad_token=special[0])
    tokenizer.add_special_tokens({"additional_special_tokens": special[1:]})
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    return tokenizer


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A tiny Whisper that translates two German noises into ``TEXTS``, and their files."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("taught")
    times = np.arange(14 * RATE) / RATE
    sounds = [0.3 * np.sin(2 * np.pi * hertz * times) for hertz in (300, 3000)]
    clips = [folder / "low.wav", folder / "high.wav"]
    for clip, sound in zip(clips, sounds, strict=True):
        soundfile.write(clip, sound, RATE)

    tokenizer = tokenizer_of_openais_shape()
    ids = {"eos_token_id": 50257, "pad_token_id": 50257, "decoder_start_token_id": 50258}
    sizes = {"d_model": 32, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**ids, **sizes))
    extractor = transformers.WhisperFeatureExtractor()
    heard = [soundfile.read(clip)[0] for clip in clips]
    features = extractor(heard, sampling_rate=RATE, return_tensors="pt").input_features
    tokenizer.set_prefix_tokens(language="de", task="translate")
    labels = tokenizer(TEXTS, padding=True, return_tensors="pt").input_ids[:, 1:]
    optimizer = torch.optim.Adam(model.parameters(), 0.01, betas=(0.8, 0.9))
    for _ in range(45):
        optimizer.zero_grad()
        model(features, labels=labels).loss.backward()
        optimizer.step()

    model.generation_config = transformers.GenerationConfig(
        **ids,
        language="de",
        task="translate",
        suppress_tokens=[tokenizer.convert_tokens_to_ids("#")],
        alignment_heads=HEADS,
    )
    model.generation_config._from_model_config = False
    for part in (model, tokenizer, extractor):
        part.save_pretrained(folder / "model")
    return folder / "model", clips


@pytest.mark.slow
def test_faster_whisper_gets_the_language_task_tokens_and_heads(cli, taught, tmp_path):
    model, clips = taught
    whisper = loading.load(model, Recogniser)
    assert [whisper.transcribe_window(audio.read(clip, 30)[0]) for clip in clips] == TEXTS

    flags = ["--format=ctranslate2", "--compare-on", *clips]
    _, said = succeed(cli, "export", model, "--out", tmp_path, *flags)
    assert "faster-whisper gives halfstep's transcripts on 2 clip(s)" in said
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["alignment_heads"] == HEADS
    assert config["suppress_ids"] == [2]
    settings = json.loads((tmp_path / "transcribe.json").read_text())
    assert settings == {"language": "de", "task": "translate", "suppress_tokens": [2]}


@pytest.mark.slow
@needs_whisper_cpp
def test_whisper_cpp_gets_the_language_the_task_and_the_bytes_of_tokens(cli, taught, tmp_path):
    model, clips = taught
    flags = ["--format=ggml", "--compare-on", *clips]
    out, said = succeed(cli, "export", model, "--out", tmp_path, *flags)
    assert "whisper.cpp gives halfstep's transcripts on 2 clip(s)" in said
    assert "--language de --translate" in out


@pytest.mark.parametrize("name", ["ctranslate2", "ggml"])
def test_a_whisper_that_the_program_would_misread_is_refused(cli, tmp_path, name):
    model = save_whisper(tmp_path / "model", seconds=1)
    said = refusal(cli, "export", model, "--format", name, "--out", tmp_path / "out")
    assert "a vocabulary of its own" in said
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def openai():
    name = "openai/whisper-tiny"
    try:
        transformers.utils.cached_file(name, "model.safetensors")
    except OSError:
        pytest.skip(f"The hub does not give {name}")
    return name


@pytest.fixture
def sentence(shared):
    return shared / "data/ljspeech_wav/wavs/LJ001-0002.wav"


def plain(text):
    return " ".join("".join(c for c in text.lower() if c.isalpha() or c == " ").split())


@pytest.mark.corpora
def test_transformers_4_and_5_agree_on_texts_word_times_and_long_recordings(
    cli, openai, shared, sentence, tmp_path, monkeypatch, capsys
):
    out = tmp_path / "out"
    succeed(cli, "export", openai, "--out", out, "--compare-on", sentence)
    [expected] = transcripts(cli, openai, sentence)
    parts = sorted((shared / "data/ljspeech/wavs").iterdir())[:5]
    for name, paths in (("short", [sentence]), ("long", parts)):
        samples = np.concatenate([audio.resample(*audio.read(path, 60), RATE) for path in paths])
        np.save(tmp_path / name, samples)
    arguments = [out, tmp_path / "short.npy", tmp_path / "long.npy"]

    old = in_transformers_4(PIPELINE, *arguments)
    monkeypatch.setattr("sys.argv", ["", *map(str, arguments)])
    exec(PIPELINE, {})
    new = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert old["tokens"] == new["tokens"]
    for outputs in (old, new):
        assert outputs["text"] == expected
        assert len(outputs["words"]) == len(expected.split())
        assert 1.0 < outputs["words"][-1]["timestamp"][0] < 1.6
        assert outputs["long"][-1]["timestamp"][1] == pytest.approx(len(samples) / RATE, abs=1)
    old_text, new_text = ("".join(part["text"] for part in each["long"]) for each in (old, new))
    assert word_errors(plain(old_text), plain(new_text)) <= 2 < len(old_text.split()) / 30


@pytest.mark.corpora
def test_the_printed_lines_transcribe_speech_in_faster_whisper(cli, openai, sentence, tmp_path):
    flags = ["--format=ctranslate2", "--compare-on", sentence]
    out, said = succeed(cli, "export", openai, "--out", tmp_path / "it's here", *flags)
    assert "faster-whisper gives halfstep's transcripts" in said
    assert plain(run_printed(out, "faster-whisper", sentence)) == "in being comparatively modern"


@pytest.mark.corpora
@needs_whisper_cpp
def test_the_printed_line_transcribes_speech_in_whisper_cpp(
    cli, openai, sentence, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        flags = ["--format=ggml", "--compare-on", sentence]
        out, said = succeed(cli, "export", openai, "--out", tmp_path / "it's here", *flags)
    assert "not tried in whisper.cpp" in said
    # A build without AVX takes 15 s for each whole window.
    line = printed_lines(out, "whisper.cpp", sentence).strip()
    line += " --language en --audio-ctx 750 --no-flash-attn --no-timestamps --threads 1"
    ended = subprocess.run(["sh", "-c", line], capture_output=True, text=True, check=True)
    assert plain(ended.stdout) == plain(*transcripts(cli, openai, sentence))
