"""``--noise`` and ``--reverb``, with folders as people have them."""

import shutil

import numpy as np
import pytest
import soundfile
from expect import refusal, succeed
from support import assert_same_weights, last_weights, read_jsonl

from halfstep import UsageError
from halfstep.data.audio.acoustics import Acoustics, Disturbance, Noises, Rooms

RATE = 16000


def write(path, samples, rate=RATE, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **settings)


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    """One tree with noises and responses, as RIRS_NOISES is, and with all kinds of strays."""
    root = tmp_path_factory.mktemp("sounds")
    rng = np.random.default_rng(0)
    write(root / "point/deep/noise-short.flac", rng.normal(0, 0.1, (3000, 2)), 44100)
    write(root / "point/noise-long.WAV", rng.normal(0, 0.1, 400 * 8000), 8000)
    write(root / "point/noise-silent.wav", np.zeros(RATE))
    (root / "point/noise-broken.wav").write_text("no audio")
    (root / "point/._noise-long.wav").write_text("macOS")
    (root / "README").write_text("A licence.")
    (root / "point/loop").symlink_to(root)

    response = rng.normal(0, 0.01, (24000, 2)) * np.exp(-np.arange(24000) / 3000)[:, None]
    response[:900] = 0
    response[900, 0] = 0.6  # the direct path
    response[2400, 0] = 0.8  # a louder echo
    write(root / "simulated_rirs/room/Room001.wav", response, 48000, subtype="FLOAT")
    write(root / "simulated_rirs/hiss.wav", rng.normal(0, 0.1, RATE))
    return root


def acoustics(sounds):
    return Acoustics(
        noises=Noises([sounds]), rooms=Rooms([sounds]), noise_share=1, reverb_share=1, snr_db=(7, 7)
    )


def test_only_usable_sounds_of_each_kind_are_taken(sounds, capsys):
    found = acoustics(sounds)
    assert [path.name for path in found.noises.paths] == ["noise-short.flac", "noise-long.WAV"]
    assert [path.name for path in found.rooms.paths] == ["Room001.wav"]
    messages = capsys.readouterr().err
    assert "noise-silent.wav: it is silent" in messages and "noise-broken.wav" in messages
    assert "hiss.wav: its sound does not die away" in messages


def test_a_folder_without_usable_sound_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no audio file"):
        Noises([tmp_path])
    write(tmp_path / "quiet.wav", np.zeros(RATE))
    with pytest.raises(UsageError, match="no usable noise recording"):
        Noises([tmp_path])


@pytest.mark.parametrize("name", ["deep/noise-short.flac", "noise-long.WAV"])
def test_noise_is_added_all_through_at_the_ratio(sounds, name):
    noises = Noises([sounds / "point" / name])
    mixer = Acoustics(noises=noises, rooms=None, noise_share=1, reverb_share=0, snr_db=(7, 7))
    speech = (0.1 * np.sin(np.arange(20001) / 9)).astype(np.float32)
    np.random.seed(0)
    noise, other = (mixer.apply(speech, RATE, mixer.draw()) - speech for _ in range(2))
    assert 20 * np.log10(speech.std() / noise.std()) == pytest.approx(7, abs=0.01)
    assert noise[-2000:].std() == pytest.approx(noise.std(), rel=0.2)
    assert abs(np.corrcoef(noise, other)[0, 1]) < 0.5


def test_reverb_keeps_the_length_the_level_and_the_direct_path(sounds):
    click = np.zeros(9000, np.float32)
    click[3000] = 0.5
    wet = acoustics(sounds).apply(click, RATE, Disturbance(reverb=True, noise=False))
    assert wet.shape == click.shape and wet.std() == pytest.approx(click.std(), rel=1e-3)
    assert sorted(np.argsort(np.abs(wet))[-2:]) == [3000, 3500]


@pytest.mark.slow
def test_training_from_cached_features_is_disturbed_repeatably(cli, tones, sounds, tmp_path):
    def train(out, *flags):
        fixed = ("--preset", "tiny", "--precision", "fp32", "--no-augment", "--batch-seconds", 6)
        fixed += ("--schedule", "constant", "--warmup", 0, "--lr", 1e-20)
        return ("train", "conformer", tones, *fixed, "--out", tmp_path / out, *flags)

    def curve(out, name):
        return [line[name] for line in read_jsonl(tmp_path / out / "metrics.jsonl") if name in line]

    copy = shutil.copytree(sounds, tmp_path / "sounds", ignore=shutil.ignore_patterns("loop"))
    disturbing = ("--noise", copy, "--reverb", copy)
    succeed(cli, *train("clean", "--steps", 3, "--workers", 0))
    succeed(cli, *train("whole", "--steps", 3, "--workers", 0, *disturbing))
    assert all(a != b for a, b in zip(curve("whole", "loss"), curve("clean", "loss"), strict=True))
    assert curve("whole", "valid_loss") == pytest.approx(curve("clean", "valid_loss"), rel=1e-6)

    succeed(cli, *train("parts", "--steps", 1, "--workers", 1, *disturbing))
    moved = copy.rename(tmp_path / "moved")
    assert "does not exist" in refusal(cli, *train("parts", "--steps", 3))
    succeed(cli, *train("parts", "--steps", 3, "--noise", moved, "--reverb", moved))
    assert curve("parts", "loss") == curve("whole", "loss")
    assert_same_weights(last_weights(tmp_path / "parts"), last_weights(tmp_path / "whole"))

    (moved / "point/noise-long.WAV").unlink()
    assert "--noise has other recordings" in refusal(cli, *train("parts", "--steps", 4))


def test_a_vocoder_refuses_noise_before_it_reads_its_corpus(cli, sounds, tmp_path):
    words = ("train", "wavernn", tmp_path / "absent", "--noise", sounds, "--out", tmp_path / "run")
    assert "for recognisers and speaker encoders" in refusal(cli, *words)
