"""A user's own vocoder and synthesizer, with ``halfstep vocode`` and ``halfstep speak``."""

import numpy as np
import pytest
import soundfile

NVIDIA_SAMPLE_RATE = 22050
NVIDIA_HOP = 256

# Both models hold one number, the level of their audio. One step takes it from 0 to about 0.25.
RECIPES = """
import numpy as np
import torch

from halfstep import Examples, Recipe, RecipeSpec, RunOptions, Synthesizer, Vocoder


def build(options):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return Recipe(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.25),
        loss=lambda model, batch: -model(batch).mean(),
        data=Examples(torch.ones(4, 1), [1.0] * 4),
        schedule=lambda step, total_steps: 1.0,
    )


class Level:
    def __init__(self, model):
        self.model = model

    @classmethod
    def create(cls, folder, options):
        return cls(torch.nn.Linear(1, 1, bias=False))

    def constant(self, length):
        return np.full(length, self.model.weight.item(), np.float32)


class LevelVocoder(Level, Vocoder):
    features = "nvidia"

    def vocode(self, mels, seed):
        assert mels.shape[1] == 80 and mels.dtype == np.float32
        return self.constant(len(mels) * 256)


class LevelSynthesizer(Level, Synthesizer):
    def speak(self, text, seed):
        return self.constant(100 * len(text) + seed), 8000


VOCODER = RecipeSpec(options=RunOptions, build=build, loaded=LevelVocoder)
SYNTHESIZER = RecipeSpec(options=RunOptions, build=build, loaded=LevelSynthesizer)
"""
TRAINED_LEVEL = 0.25


@pytest.fixture
def train(cli, tmp_path):
    """Trains a recipe for one step, and gives its run folder."""

    def run_of(recipe, *arguments):
        run = tmp_path / recipe.rpartition(":")[2]
        flags = ["--steps=1", "--workers=0", "--precision=fp32", "--out", run]
        status, _, messages = cli("train", recipe, *arguments, *flags)
        assert status == 0, messages
        return run

    return run_of


@pytest.fixture
def recipe_file(tmp_path):
    path = tmp_path / "level_recipes.py"
    path.write_text(RECIPES)
    return path


def test_vocode_takes_audio_and_mels_to_a_users_vocoder(cli, train, recipe_file, tmp_path):
    vocoder = train(f"{recipe_file}:VOCODER")
    soundfile.write(tmp_path / "audio.wav", np.sin(np.arange(16000)) / 2, 16000)
    np.save(tmp_path / "mels.npy", np.zeros((80, 10), np.float32))
    inputs = [tmp_path / "audio.wav", tmp_path / "mels.npy"]
    assert cli("vocode", vocoder, *inputs, "--out", tmp_path / "out")[0] == 0

    for name, length in (("audio.wav", NVIDIA_SAMPLE_RATE), ("mels.wav", 10 * NVIDIA_HOP)):
        samples, sample_rate = soundfile.read(tmp_path / "out" / name)
        assert sample_rate == NVIDIA_SAMPLE_RATE
        assert samples == pytest.approx(np.full(length, TRAINED_LEVEL), abs=1e-3)


def test_a_tacotron_speaks_through_a_users_vocoder(cli, train, recipe_file, tones, tmp_path):
    vocoder = train(f"{recipe_file}:VOCODER")
    synthesizer = train("tacotron2", tones, "--preset=tiny", "--features=nvidia")
    wav = tmp_path / "speech.wav"
    assert cli("speak", synthesizer, "Do re.\n\nMi.", "--vocoder", vocoder, "--out", wav)[0] == 0

    samples, sample_rate = soundfile.read(wav)
    assert sample_rate == NVIDIA_SAMPLE_RATE
    is_pause = samples == 0
    assert is_pause.sum() == NVIDIA_SAMPLE_RATE // 4
    assert samples[~is_pause].mean() == pytest.approx(TRAINED_LEVEL, abs=1e-3)


def test_a_users_vocoder_of_other_mel_settings_is_refused(cli, train, recipe_file, tones, tmp_path):
    vocoder = train(f"{recipe_file}:VOCODER")
    synthesizer = train("tacotron2", tones, "--preset=tiny", "--features=sv2tts")
    wav = tmp_path / "speech.wav"
    status, _, messages = cli("speak", synthesizer, "do", "--vocoder", vocoder, "--out", wav)
    assert status == 2
    assert "hop 200 against 256" in messages


def test_speak_takes_the_text_and_seed_to_a_users_synthesizer(cli, train, recipe_file, tmp_path):
    synthesizer = train(f"{recipe_file}:SYNTHESIZER")
    wav = tmp_path / "speech.wav"
    assert cli("speak", synthesizer, "Hello", "--seed=7", "--out", wav)[0] == 0
    samples, sample_rate = soundfile.read(wav)
    assert sample_rate == 8000
    assert samples == pytest.approx(np.full(507, TRAINED_LEVEL), abs=1e-3)

    status, _, messages = cli("speak", synthesizer, "Hello", "--vocoder", synthesizer, "--out", wav)
    assert status == 2
    assert "makes its audio itself" in messages
