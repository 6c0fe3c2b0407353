"""Mel spectrograms, Griffin-Lim, and trimming silence for the speaker encoder."""

import librosa
import numpy as np
import pytest
from jobs import speak

from halfstep import UsageError
from halfstep.data.features import mel
from halfstep.data.features.mel_settings import PUBLISHED
from halfstep.data.features.speaker import without_silence

SAMPLES = speak(["do", "mi", "so"], np.random.default_rng(0))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_mels_are_librosas_and_griffin_lim_inverts_them(name):
    settings = PUBLISHED[name]
    bank = librosa.filters.mel(
        sr=settings.sample_rate,
        n_fft=settings.fft,
        n_mels=80,
        fmin=settings.low_hz,
        fmax=settings.high_hz,
    )
    np.testing.assert_allclose(settings.bank.T, bank, atol=1e-7)
    padded = np.pad(SAMPLES, settings.fft // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, settings.fft)
    window = librosa.util.pad_center(
        librosa.filters.get_window("hann", settings.window), size=settings.fft
    )
    expected = np.abs(np.fft.rfft(frames[:: settings.hop] * window)) @ bank.T
    np.testing.assert_allclose(
        mel.spectrogram(SAMPLES, settings.bank, settings.window, settings.hop, 1),
        expected,
        atol=1e-5,
    )
    mels = settings(SAMPLES)
    rebuilt = settings(settings.griffin_lim(mels))[:-1]
    assert np.abs(settings.decibels(rebuilt) - settings.decibels(mels)).mean() < 2


def test_settings_that_would_leave_bands_empty_are_refused():
    assert PUBLISHED["sv2tts"].with_overrides(rate=8000, hop=None, bands=128).high_hz == 4000
    with pytest.raises(UsageError, match="some would be empty"):
        PUBLISHED["nvidia"].with_overrides(rate=None, hop=32, bands=128)


def test_long_pauses_are_trimmed_and_speech_is_kept():
    pause = np.random.default_rng(0).normal(0, 0.003, 32000).astype(np.float32)
    trimmed = without_silence(np.concatenate([pause, SAMPLES, pause, SAMPLES, pause]))
    assert 1.6 * len(SAMPLES) < len(trimmed) < 2.2 * len(SAMPLES)
    assert np.square(trimmed).sum() == pytest.approx(2 * np.square(SAMPLES).sum(), rel=0.01)
