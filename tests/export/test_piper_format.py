import json

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from expect import refusal, succeed
from piper_voices import needs_espeak, run_piper, tiny_description, write_voice

from halfstep.recipes import loading
from halfstep.recipes.common.synthesis import Delivery
from halfstep.recipes.vits.description import Description
from halfstep.recipes.vits.synthesizer import VitsSynthesizer

LONG = "Hello there, " + "the end of it all is near " * 15 + "now."


def _export(cli, tmp_path, description, *flags):
    voice = write_voice(tmp_path / "voice", description)
    out = tmp_path / "piper"
    printed, messages = succeed(cli, "export", voice, "--format=piper", "--out", out, *flags)
    assert "ONNX Runtime gives halfstep's outputs on 3 sentence(s)" in messages
    assert "piper --model" in printed
    return voice, out


def _without_noise(model, text, speaker=None):
    synthesizer = loading.load(model, VitsSynthesizer)
    synthesizer.adjust(Delivery(speaker=speaker, noise_scale=0, duration_noise=0))
    return synthesizer.speak(text, seed=0)[0]


@pytest.mark.slow
def test_an_export_takes_a_batch_and_noise_and_is_imported_again(cli, tmp_path, tones):
    description = tiny_description(speakers=("ann", "bob"))
    voice, out = _export(cli, tmp_path, description, "--compare-on", tones)
    assert 'pipeline_tag: "text-to-speech"' in (out / "README.md").read_text()
    settings = json.loads((out / "model.onnx.json").read_text())
    assert settings["speaker_id_map"] == {"ann": 0, "bob": 1}

    session = onnxruntime.InferenceSession(out / "model.onnx")
    ids = torch.randint(20, (2, 9)).numpy()
    inputs = {"input": ids, "input_lengths": np.array([9, 4]), "sid": np.array([1, 0])}
    inputs["scales"] = np.array([1, 1, 0], np.float32)
    [first] = session.run(None, inputs)
    [second] = session.run(None, inputs)
    assert first.shape[:3] == (2, 1, 1)
    assert not np.allclose(first, second)

    succeed(cli, "import", out, "--out", tmp_path / "again")
    again = Description.read(tmp_path / "again")
    assert (again.config, again.speakers) == (description.config, description.speakers)
    np.testing.assert_allclose(
        _without_noise(tmp_path / "again", "Hello 12.", "bob"),
        _without_noise(voice, "Hello 12.", "bob"),
        atol=1e-5,
    )


def test_without_the_format_the_right_one_is_named(cli, tmp_path):
    voice = write_voice(tmp_path / "voice", tiny_description())
    assert "Give --format piper" in refusal(cli, "export", voice, "--out", tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("espeak", "speakers"),
    [(False, ()), pytest.param(True, ("ann", "bob"), marks=needs_espeak)],
    ids=["letters", "phonemes"],
)
def test_piper_speaks_an_export_as_halfstep_does(cli, tmp_path, espeak, speakers):
    voice, out = _export(cli, tmp_path, tiny_description(espeak=espeak, speakers=speakers))
    (tmp_path / "text").write_text(LONG)
    flags = ["--noise-scale=0", "--noise-w-scale=0", "--no-normalize", "-i", tmp_path / "text"]
    if speakers:
        flags.append("--speaker=1")
    run_piper("-m", "piper", "-m", out / "model.onnx", "-f", tmp_path / "piper.wav", *flags)
    theirs, sample_rate = soundfile.read(tmp_path / "piper.wav")
    ours = _without_noise(voice, LONG, "bob" if speakers else None)
    assert sample_rate == 16_000
    assert ours.std() > 0.01
    np.testing.assert_allclose(theirs, ours, atol=1e-3)
