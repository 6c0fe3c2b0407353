"""``export --format onnx``, in ONNX Runtime and sherpa-onnx."""

import itertools
import json
import math
import re

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from checkpoints import ctc_config, save_ctc
from expect import succeed
from exports import QUICK, run_printed, transcripts
from jobs import WORDS, speak
from support import ROOT

from halfstep import RunOptions
from halfstep.decoding.beam import Alphabet, Weights
from halfstep.decoding.scoring import word_errors
from halfstep.models.ge2e import SpeakerEncoderConfig
from halfstep.recipes import loading
from halfstep.recipes.capabilities import Recogniser
from halfstep.recipes.exporting.onnx.decoding_graph import DecodingGraph, NGrams
from halfstep.recipes.exporting.onnx.format import OnnxFormat
from halfstep.recipes.speaker_encoder.embedder import SpeakerEmbedder, make_model

STORED = ROOT / "tests/formats"
RATE = 16000


def some_speech(samples, seed=0):
    rng = np.random.default_rng(seed)
    words = rng.choice(list(WORDS), samples // 2000 + 1).tolist()
    return speak(words, rng)[1500:][:samples]


def run_batch(folder, clips):
    """Give the outputs for a batch whose padding is loud, so that a layer which sees it shows."""
    lengths = np.array([len(clip) for clip in clips])
    rows = [np.pad(clip, (0, lengths.max() - len(clip)), constant_values=1) for clip in clips]
    inputs = {"samples": np.stack(rows), "lengths": lengths}
    if (folder / "features.onnx").exists():
        features = onnxruntime.InferenceSession(folder / "features.onnx").run(None, inputs)
        inputs = dict(zip(["features", "lengths"], features, strict=True))
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)


def assert_any_length_gives_the_models_frames(model, folder):
    recogniser = loading.load(model, Recogniser)
    clips = [some_speech(samples) for samples in (0, 1, 399, 1100, 7777, 5 * RATE, 65 * RATE + 77)]
    log_probs, frames = run_batch(folder, clips)
    written = [number for number, text in enumerate(recogniser.class_texts) if text] or slice(None)
    for clip, row, count in zip(clips, log_probs, frames, strict=True):
        [own] = recogniser.emissions([recogniser.unlabelled_clip(clip)])
        assert count == len(own.log_probs)
        assert np.isfinite(row).all()
        if RATE / 20 < len(clip) < 20 * RATE:  # a longer one is heard in windows
            np.testing.assert_allclose(row[:count, written], own.log_probs[:, written], atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["1/run", "1-mmi/model"])
def test_a_released_conformer_takes_any_length_in_any_batch(cli, tones, tmp_path, model):
    flags = ["--format=onnx", "--compare-on", tones]
    _, said = succeed(cli, "export", STORED / model, "--out", tmp_path, *flags)
    assert "ONNX Runtime gives halfstep's outputs on 3 clip(s)" in said
    assert_any_length_gives_the_models_frames(STORED / model, tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param({"stable": True}, marks=pytest.mark.slow),
        pytest.param({"kind": "hubert"}, marks=pytest.mark.slow),
        pytest.param({"kind": "wavlm"}, marks=pytest.mark.slow),
    ],
    ids=["wav2vec2", "xls-r", "hubert", "wavlm"],
)
def test_wav2vec2_and_its_relatives_run_in_both_programs(cli, tones, tmp_path, changes):
    model = save_ctc(tmp_path / "model", ctc_config(**changes))
    out = tmp_path / "onnx"
    lines, said = succeed(
        cli, "export", model, "--format=onnx", "--out", out, "--compare-on", tones
    )
    assert "sherpa-onnx gives halfstep's transcripts" in said
    assert_any_length_gives_the_models_frames(model, out)
    clip = tones.parent / "clip1.wav"
    [expected] = transcripts(cli, model, clip)
    assert expected
    for program in ("ONNX Runtime", "sherpa-onnx"):
        assert run_printed(lines, program, clip) == expected


def test_a_model_of_raw_waveforms_is_not_offered_to_sherpa_onnx(cli, tones, tmp_path):
    model = save_ctc(tmp_path / "model")
    path = model / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_normalize": False}))
    out = tmp_path / "onnx"
    lines, said = succeed(
        cli, "export", model, "--format=onnx", "--out", out, "--compare-on", tones
    )
    assert "ONNX Runtime gives halfstep's outputs" in said
    assert "sherpa-onnx cannot run this model: it normalises" in said
    assert "sherpa" not in lines


@pytest.mark.slow
@pytest.mark.parametrize(
    "training",
    [["conformer", "--units=chars"], ["conformer", "--units=20"], ["conformer-mmi"]],
    ids=["characters", "subwords", "phones"],
)
def test_sherpa_onnx_writes_what_a_trained_conformer_does(cli, tones, tmp_path, training):
    run = tmp_path / "run"
    flags = ["--preset=tiny", "--steps=120", "--batch-seconds=5", "--no-augment", *QUICK]
    succeed(cli, "train", training[0], tones, *training[1:], "--out", run, *flags)
    lines, said = succeed(cli, "export", run, "--format=onnx", "--out", tmp_path / "onnx")
    assert "sherpa-onnx gives halfstep's transcripts on 3 clip(s) of the run's data" in said

    clips = [tones.parent / f"clip{number}.wav" for number in range(3, 8)]
    expected = transcripts(cli, run, *clips)
    assert len(set(" ".join(expected).split())) >= 3
    assert [run_printed(lines, "sherpa-onnx", clip) for clip in clips] == expected

    rng = np.random.default_rng(1)
    words = list(itertools.islice(itertools.cycle(WORDS), 200))
    soundfile.write(tmp_path / "long.wav", speak(words, rng), RATE)
    assert soundfile.info(tmp_path / "long.wav").duration > 45
    heard = run_printed(lines, "sherpa-onnx", tmp_path / "long.wav")
    # So briefly trained on a few words at a time, a model of characters misses spaces in many.
    assert word_errors(" ".join(words), " ".join(re.findall("|".join(WORDS), heard))) <= 10


@pytest.mark.corpora
@torch.no_grad()
def test_sherpa_onnx_hears_real_speech_as_a_conformer_does(shared, tmp_path):
    """A random head whose classes all tie on average has a text that shows wrong features."""
    paths = sorted((shared / "data/an4/wav/an4test_clstk").rglob("*.flac"))[::26]
    paths += sorted((shared / "data/librispeech").rglob("*.flac"))[::3]
    clips = [soundfile.read(path, dtype="float32")[0] for path in paths]
    recogniser = loading.load(STORED / "1/run", Recogniser)
    head = recogniser.model.head
    head.weight.normal_(generator=torch.Generator().manual_seed(0))
    emissions = recogniser.emissions(list(map(recogniser.unlabelled_clip, clips)))
    head.bias -= torch.from_numpy(np.concatenate([each.log_probs for each in emissions]).mean(0))

    export = OnnxFormat(recogniser, STORED / "1/run")
    export.write(tmp_path)
    _, sherpa = export.consumers(tmp_path)

    def spaced(texts):
        return " ".join("".join("".join(texts).split()))

    expected = spaced(map(sherpa.reference, clips))
    characters = len(expected.split())
    assert characters > 200
    assert word_errors(expected, spaced(sherpa.run(clips))) <= characters / 100
    emphasised_twice = [np.append(clip[0], clip[1:] - 0.97 * clip[:-1]) for clip in clips]
    assert word_errors(expected, spaced(sherpa.run(emphasised_twice))) > characters / 20


@pytest.mark.parametrize(
    "config",
    [
        SpeakerEncoderConfig(hidden=16, layers=2, embedding=8),
        SpeakerEncoderConfig(16, 2, 8, 100, stacked_frames=3, reads="logs", pools="mean"),
    ],
    ids=["published", "stacked"],
)
def test_a_speaker_encoder_embeds_any_length_with_its_pauses_removed(tmp_path, config):
    embedder = SpeakerEmbedder(make_model(config).eval())
    with torch.no_grad():
        for weight in embedder.model.parameters():  # so that the input matters
            weight.normal_(0, 0.3)
        OnnxFormat(embedder, tmp_path).write(tmp_path)
    pause = np.random.default_rng(0).normal(0, 1e-4, 2 * RATE).astype(np.float32)
    clips = [some_speech(samples) for samples in (300, 3000, 20000, 38000, 44000, 40 * RATE)]
    clips.append(0.02 * np.concatenate([clips[2], pause, clips[3]]))
    [embeddings] = run_batch(tmp_path, clips)
    expected = np.stack([embedder.embed(clip, RATE) for clip in clips])
    assert np.ptp(expected, axis=0).max() > 0.05
    np.testing.assert_allclose(embeddings, expected, atol=2e-3)


def test_the_decoding_graph_costs_a_sentence_what_the_language_model_does():
    model = STORED / "1-mmi/model"
    language_model = loading.load_recogniser(model, RunOptions()).search.lm
    ngrams = NGrams.read(model / "lm.arpa", str.lower)
    phones = {word: [[number]] for number, word in enumerate(language_model.numbers, 2)}
    alphabet = Alphabet(blank=0, gap=1, gap_ends_words=False, frame_seconds=0.04)
    graph = DecodingGraph(ngrams, phones, alphabet, Weights(lm=0.5, word_bonus=2))

    def cheapest(state, classes):
        costs = [math.inf if classes else graph.final_cost(state)]
        for arc in graph.arcs(state):
            if not arc.label:
                costs.append(arc.cost + cheapest(arc.target, classes))
            elif classes and arc.label == classes[0] + 1:
                costs.append(arc.cost + cheapest(arc.target, classes[1:]))
        return min(costs)

    for sentence in itertools.product(phones, repeat=3):
        frames = [kind for word in sentence for kind in (*phones[word][0] * 2, 0)]
        expected = -0.5 * language_model.score(sentence) - 2 * len(sentence)
        assert cheapest(graph.start, frames) == pytest.approx(expected, abs=1e-4)
