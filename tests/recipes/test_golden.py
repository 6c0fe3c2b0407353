"""Imported checkpoints against what their original code computed."""

import json
from typing import NamedTuple

import numpy as np
import pytest
import torch

from halfstep.data import audio
from halfstep.data.features.speaker import VoiceFeatures
from halfstep.data.text import symbols
from halfstep.decoding.distances import equal_error_rate
from halfstep.models.tacotron import losses
from halfstep.models.wavernn import generation, outputs
from halfstep.models.wavernn.model import MARGIN
from halfstep.precision.agreement import without_dropout
from halfstep.recipes import loading
from halfstep.recipes.capabilities import LoadedModel
from halfstep.recipes.common.vocoder_clips import Target
from halfstep.recipes.importing import layouts, reading

pytestmark = pytest.mark.corpora


class Golden(NamedTuple):
    """An imported model, with the inputs and outputs that its original code recorded."""

    loaded: LoadedModel
    vectors: dict[str, torch.Tensor]
    parameter_names: list[str]
    """halfstep's, in the order of ``vectors["grad_norms"]``."""


@pytest.fixture
def golden(cli, shared, tmp_path):
    """Imports one of the golden checkpoints."""

    def load(name):
        path = shared / "reference/golden" / name
        status, out, _ = cli("import", path, "--out", tmp_path / "model")
        assert status == 0
        assert "Could not place" not in out
        has_optimizer_state = not name.startswith("fatchord_tacotron")
        assert ("Optimizer state for" in out) == has_optimizer_state

        arrays = np.load(path.parent / "vectors.npz")
        names = layouts.recognise(reading.read(path).weights, layouts.Hints()).names
        keys = json.loads((path.parent / "meta.json").read_text())["parameter_order"]
        return Golden(
            loaded=loading.load(tmp_path / "model", LoadedModel),
            vectors={key: torch.from_numpy(array) for key, array in arrays.items()},
            parameter_names=[names[key] for key in keys if names[key] != layouts.NOT_A_WEIGHT],
        )

    return load


def assert_close(actual, expected, atol=2e-5):
    actual = torch.as_tensor(actual).double()
    expected = torch.as_tensor(expected).double()
    torch.testing.assert_close(actual, expected, atol=atol, rtol=2e-5)


def assert_gradient_norms(model, loss, parameter_names, expected_norms, skip=()):
    loss.backward()
    for name, expected in zip(parameter_names, expected_norms.tolist(), strict=True):
        if name not in skip:
            norm = model.get_parameter(name).grad.norm().item()
            assert norm == pytest.approx(expected, rel=1e-3, abs=1e-5), name


def golden_clip(shared, sample_rate):
    samples, _ = audio.read(shared / f"reference/golden/audio/clip_{sample_rate}.wav", 9)
    return samples


@pytest.mark.parametrize("uses_reference", [False, True], ids=["fast", "reference"])
@pytest.mark.parametrize(
    "name",
    [
        "tacotron2/checkpoint_1000",
        "fatchord_tacotron/latest_weights.pyt",
        "fatchord_tacotron_old/weights.zip",
        "sv2tts_tacotron/synthesizer.pt",
    ],
)
def test_a_tacotron_computes_what_its_original_did(golden, shared, name, uses_reference):
    synthesizer, vectors, parameter_names = golden(name)
    model = synthesizer.model
    model.use_reference = uses_reference
    assert model.r == vectors.get("r", 1)
    if "clip_mel" in vectors:
        settings = synthesizer.mel_settings
        clip_mels = settings(golden_clip(shared, settings.sample_rate))
        assert_close(clip_mels.T, vectors["clip_mel"], atol=2e-3)

    text = vectors["text"]
    text_lengths = (text != 0).sum(1).tolist()
    mels = vectors["mel"].mT
    lengths = vectors["mel_lengths"].tolist()
    speakers = vectors.get("speaker_embedding")

    def mean_loss(output):
        total, frames = losses.reconstruction_loss(model, output, mels, lengths)
        return total / frames

    with without_dropout(model):
        assert_close(model.encode(text, text_lengths, speakers).values, vectors["encoder_out"])
        output = model(text, text_lengths, mels, lengths, speakers)
        for row, length in enumerate(lengths):
            assert_close(output.decoder_mels[row, :length].T, vectors["mel_out"][row, :, :length])
            assert_close(output.mels[row, :length].T, vectors["mel_post"][row, :, :length])
        assert_close(output.attention, vectors["attention"])
        assert_close(mean_loss(output), vectors["loss"])

        model.train()
        loss = mean_loss(model(text, text_lengths, mels, lengths, speakers))
    assert_close(loss, vectors["train_loss"])
    wrong_in_nvidias_code = ["postnet.0.conv.weight"]
    assert_gradient_norms(
        model, loss, parameter_names, vectors["grad_norms"], skip=wrong_in_nvidias_code
    )


@pytest.mark.parametrize(
    "name",
    [
        "fatchord_wavernn_mol/latest_weights.pyt",
        "fatchord_wavernn_raw/latest_weights.pyt",
        "sv2tts_wavernn/vocoder.pt",
    ],
)
def test_a_vocoder_computes_what_its_original_did(golden, shared, name):
    vocoder, vectors, parameter_names = golden(name)
    model = vocoder.model
    config = vocoder.description.shape
    settings = vocoder.mel_settings

    samples = golden_clip(shared, settings.sample_rate)
    clip_mels = vocoder.description.to_model_scale(settings(samples))
    assert_close(clip_mels.T, vectors["clip_mel"], atol=1e-3)
    target = torch.from_numpy(Target(settings)(samples)[:, 0] / 32768).double()
    clip_labels = outputs.quantise(target, config.label_bits, config.is_companded)
    assert_close(clip_labels, vectors["clip_labels"][: len(clip_labels)], atol=1)

    crop_length = 5 * config.hop + 1
    starts = [(offset + MARGIN) * config.hop for offset in vectors["crop_offsets"].tolist()]
    crops = [vectors["clip_labels"][start : start + crop_length] for start in starts]
    labels = torch.stack(crops).long()
    mels = vectors["mels"].mT
    logits = model(vectors["x"], mels)
    assert_close(logits[vectors["time_index"]].transpose(0, 1), vectors["logits"])
    nll_tolerance = 1e-2 if config.mode == "mol" else 2e-5
    assert_close(model.nll(labels, mels).T, vectors["nll"], atol=nll_tolerance)

    model.train()
    loss = model.nll(labels, mels).mean()
    assert_close(loss, vectors["train_loss"], atol=1e-4)
    assert_gradient_norms(model, loss, parameter_names, vectors["grad_norms"])
    if "mol_nll" in vectors:
        nll = outputs.mixture_nll(vectors["mol_params"], vectors["mol_y"])
        torch.testing.assert_close(nll, vectors["mol_nll"], atol=1e-2, rtol=1e-3)

    overlap = 7
    assert len(generation.fold_starts(47, 10, overlap)) == len(vectors["fold_out"])
    if "fatchord" in name:  # SV2TTS's joins dip to silence
        inner = slice(overlap, -overlap)  # both originals fade the ends
        unfolded = generation.unfold(vectors["xfade_in"], overlap)
        assert_close(unfolded[inner], vectors["xfade_out"][inner])


def test_the_speaker_encoder_computes_what_its_original_did(golden, shared):
    embedder, vectors, parameter_names = golden("ge2e/encoder.pt")
    model = embedder.model
    features = VoiceFeatures().of_speech(golden_clip(shared, 16000))
    np.testing.assert_allclose(np.exp(features), vectors["clip_mel"], rtol=1e-3, atol=1e-7)
    assert_close(embedder.embed_features([features])[0], vectors["clip_embedding"], atol=1e-4)

    speakers = 4
    utterances = 3
    embeddings = model(vectors["mels"].log())
    assert_close(embeddings, vectors["embeddings"])
    embeddings = embeddings.view(speakers, utterances, -1)
    similarity = model.similarity(embeddings)
    assert_close(similarity, vectors["similarity"], atol=1e-4)
    is_same = torch.eye(speakers, dtype=torch.bool)[:, None].expand_as(similarity)
    percent = equal_error_rate(similarity.detach().flatten().numpy(), is_same.flatten().numpy())
    assert_close(percent, 100 * vectors["eer"])

    loss = model.loss(embeddings, range(speakers)) / (speakers * utterances)
    assert_close(loss, vectors["loss"])
    # The original scales down the gradients of the similarity's weight and bias after backward.
    expected_norms = vectors["grad_norms"].clone()
    expected_norms[:2] *= 0.01
    assert_gradient_norms(model, loss, parameter_names, expected_norms)


@pytest.mark.parametrize("table_size", [148, 66])
def test_text_gets_the_symbol_ids_that_the_originals_gave_it(shared, table_size):
    path = shared / f"reference/golden/text/symbols_{table_size}.json"
    recorded = json.loads(path.read_text())
    # Later versions of the rules do not read "$2.5" as two dollars and five cents.
    table = symbols.Symbols(symbols.PUBLISHED[table_size], version=1)
    assert list(table.table) == recorded["symbols"]
    for case in recorded["cases"]:
        # The originals read "£20" as "pstwenty", and keep a line's end as a space. The "x" keeps
        # that space from being stripped.
        text = case["text"].replace("£20", "pstwenty").replace("\n", " x")
        [spelling] = table.spell([table.clean(text)])
        if "\n" in case["text"]:
            spelling.pop()
        expected_ids = [number for number in case["ids"] if number]  # NVIDIA's lets "_" through
        assert table.encode(spelling) == expected_ids, text
