"""Imported checkpoints against what their original code computed."""

import json

import numpy as np
import pytest
import torch

from halfstep.data import audio
from halfstep.data.features.speaker import VoiceFeatures
from halfstep.data.text import symbols
from halfstep.decoding.distances import equal_error_rate
from halfstep.models.tacotron import losses
from halfstep.models.wavernn import generation, outputs
from halfstep.precision.agreement import without_dropout
from halfstep.recipes import loading
from halfstep.recipes.capabilities import LoadedModel
from halfstep.recipes.importing import layouts, reading
from halfstep.recipes.wavernn.crops import Target

pytestmark = pytest.mark.corpora


@pytest.fixture
def golden(cli, shared, tmp_path):
    def load(name):
        path = shared / "reference/golden" / name
        status, out, _ = cli("import", path, "--out", tmp_path / "model")
        assert status == 0 and "Could not place" not in out
        assert ("Optimizer state for" in out) != name.startswith("fatchord_tacotron")
        loaded = loading.load(tmp_path / "model", LoadedModel)
        loaded = getattr(loaded, "voice", loaded)
        vectors = {k: torch.from_numpy(v) for k, v in np.load(path.parent / "vectors.npz").items()}
        asked = layouts.Asked(lambda settings, _: settings)
        names = layouts.recognise(reading.read(path).weights, asked).names
        order = json.loads((path.parent / "meta.json").read_text())["parameter_order"]
        return loaded, vectors, [names[key] for key in order if names[key]]

    return load


def close(found, wanted, within=2e-5):
    found, wanted = (torch.as_tensor(x).double() for x in (found, wanted))
    torch.testing.assert_close(found, wanted, atol=within, rtol=2e-5)


def check_gradients(model, loss, order, wanted, skip=()):
    loss.backward()
    for name, norm in zip(order, wanted.tolist(), strict=True):
        if name not in skip:
            assert model.get_parameter(name).grad.norm().item() == pytest.approx(
                norm, 1e-3, 1e-5
            ), name


def clip(shared, rate):
    return audio.read(shared / f"reference/golden/audio/clip_{rate}.wav", 9)[0]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "tacotron2/checkpoint_1000",
        "fatchord_tacotron/latest_weights.pyt",
        "fatchord_tacotron_old/weights.zip",
        "sv2tts_tacotron/synthesizer.pt",
    ],
)
def test_tacotrons(golden, shared, name, plain):
    voice, v, order = golden(name)
    model, settings = voice.model, voice.described.mels
    model.plain, mels, lengths = plain, v["mel"].mT, v["mel_lengths"].tolist()
    inputs = v["text"], (v["text"] != 0).sum(1).tolist(), mels, lengths, v.get("speaker_embedding")
    assert model.r == v.get("r", 1)
    if "clip_mel" in v:
        close(settings(clip(shared, settings.sample_rate)).T, v["clip_mel"], 2e-3)
    with without_dropout(model):
        close(model.encode(*inputs[:2], inputs[4]).values, v["encoder_out"])
        spoken = model(*inputs)
        for row, length in enumerate(lengths):
            close(spoken.rough[row, :length].T, v["mel_out"][row, :, :length])
            close(spoken.mels[row, :length].T, v["mel_post"][row, :, :length])
        close(spoken.attention, v["attention"])
        close(torch.div(*losses.reconstruction(model, spoken, mels, lengths)), v["loss"])
        loss = torch.div(*losses.reconstruction(model, model.train()(*inputs), mels, lengths))
    close(loss, v["train_loss"])
    # NVIDIA's code gets that one wrong.
    check_gradients(model, loss, order, v["grad_norms"], ["postnet.0.conv.weight"])


@pytest.mark.parametrize(
    "name",
    [
        "fatchord_wavernn_mol/latest_weights.pyt",
        "fatchord_wavernn_raw/latest_weights.pyt",
        "sv2tts_wavernn/vocoder.pt",
    ],
)
def test_vocoders(golden, shared, name):
    vocoder, v, order = golden(name)
    model, known = vocoder.model, vocoder.described
    shape, samples = known.shape, clip(shared, known.mels.sample_rate)
    close(known.to_model(known.mels(samples)).T, v["clip_mel"], 1e-3)
    target = torch.from_numpy(Target(known.mels)(samples)[:, 0] / 32768).double()
    labels = outputs.quantised(target, shape.label_bits, shape.is_companded)
    close(labels, v["clip_labels"][: len(labels)], 1)

    starts = [(offset + 2) * shape.hop for offset in v["crop_offsets"].tolist()]
    labels = torch.stack([v["clip_labels"][at : at + 5 * shape.hop + 1] for at in starts]).long()
    close(model(v["x"], v["mels"].mT)[v["time_index"]].transpose(0, 1), v["logits"])
    close(model.nll(labels, v["mels"].mT).T, v["nll"], 1e-2 if shape.mode == "mol" else 2e-5)
    loss = model.train().nll(labels, v["mels"].mT).mean()
    close(loss, v["train_loss"], 1e-4)
    check_gradients(model, loss, order, v["grad_norms"])
    if "mol_nll" in v:
        nll = outputs.mixture_nll(v["mol_params"], v["mol_y"])
        torch.testing.assert_close(nll, v["mol_nll"], atol=1e-2, rtol=1e-3)
    assert len(generation.fold_starts(47, 10, 7)) == len(v["fold_out"])
    if "fatchord" in name:  # SV2TTS's joins dip to silence, and both fade the ends
        close(generation.unfold(v["xfade_in"], 7)[7:-7], v["xfade_out"][7:-7])


def test_speaker_encoder(golden, shared):
    encoder, v, order = golden("ge2e/encoder.pt")
    model, features = encoder.model, VoiceFeatures().of_speech(clip(shared, 16000))
    np.testing.assert_allclose(np.exp(features), v["clip_mel"], rtol=1e-3, atol=1e-7)
    close(encoder.embed_features([features])[0], v["clip_embedding"], 1e-4)
    embeddings = model(v["mels"].log())
    close(embeddings, v["embeddings"])
    similarity = model.similarity(embeddings.view(4, 3, -1))
    close(similarity, v["similarity"], 1e-4)
    is_same = torch.eye(4, dtype=torch.bool)[:, None].expand(4, 3, 4)
    close(
        equal_error_rate(similarity.detach().flatten().numpy(), is_same.flatten().numpy()),
        100 * v["eer"],
    )
    loss = model.loss(embeddings.view(4, 3, -1), range(4)) / 12
    close(loss, v["loss"])
    check_gradients(model, loss, order, v["grad_norms"] * torch.tensor([0.01] * 2 + [1] * 14))


@pytest.mark.parametrize("size", [148, 66])
def test_text(shared, size):
    wanted = json.loads((shared / f"reference/golden/text/symbols_{size}.json").read_text())
    table = symbols.Symbols(symbols.PUBLISHED[size])
    assert list(table.table) == wanted["symbols"]
    for case in wanted["cases"]:
        # The originals read "£20" as "pstwenty", and keep a line's end as a space.
        text = case["text"].replace("£20", "pstwenty").replace("\n", " x")
        ids = [number for number in case["ids"] if number]  # and NVIDIA's lets "_" through
        [spelled] = table.spell([table.clean(text)])
        assert table.encode(spelled[:-1] if "\n" in case["text"] else spelled) == ids, text
