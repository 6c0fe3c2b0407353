import librosa
import numpy as np
import pytest
from jobs import speak

from halfstep import UsageError
from halfstep.data.features import mel
from halfstep.data.features.mel_settings import PUBLISHED
from halfstep.data.features.speaker import without_silence
from halfstep.decoding.distances import equal_error_rate, warped_distance

SAMPLES = speak(["do", "mi", "so"], np.random.default_rng(0))


@pytest.mark.parametrize("name", PUBLISHED)
def test_mels_are_librosas_and_griffin_lim_inverts_them(name):
    s = PUBLISHED[name]
    bank = librosa.filters.mel(
        sr=s.sample_rate, n_fft=s.fft, n_mels=80, fmin=s.low_hz, fmax=s.high_hz
    )
    np.testing.assert_allclose(s.bank.T, bank, atol=1e-7)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(SAMPLES, s.fft // 2, "reflect"), s.fft)
    window = librosa.util.pad_center(librosa.filters.get_window("hann", s.window), size=s.fft)
    wanted = np.abs(np.fft.rfft(frames[:: s.hop] * window)) @ bank.T
    np.testing.assert_allclose(
        mel.spectrogram(SAMPLES, s.bank, s.window, s.hop, 1), wanted, atol=1e-5
    )
    mels = s(SAMPLES)
    rebuilt = s(s.griffin_lim(mels))[:-1]
    assert np.abs(s.decibels(rebuilt) - s.decibels(mels)).mean() < 2


def test_settings_that_would_leave_bands_empty_are_refused():
    assert PUBLISHED["sv2tts"].changed(8000, None, 128).high_hz == 4000
    with pytest.raises(UsageError, match="some would be empty"):
        PUBLISHED["nvidia"].changed(None, 32, 128)


def test_long_pauses_are_trimmed_and_speech_is_kept():
    pause = np.random.default_rng(0).normal(0, 0.003, 32000).astype(np.float32)
    trimmed = without_silence(np.concatenate([pause, SAMPLES, pause, SAMPLES, pause]))
    assert 1.6 * len(SAMPLES) < len(trimmed) < 2.2 * len(SAMPLES)
    assert np.square(trimmed).sum() == pytest.approx(2 * np.square(SAMPLES).sum(), rel=0.01)


def test_the_warped_distance_ignores_tempo():
    frames = np.random.default_rng(0).normal(size=(20, 4))
    assert warped_distance(frames, frames.repeat([1, 3] * 10, axis=0)) == pytest.approx(0)
    assert warped_distance(np.zeros((5, 4)), np.full((9, 4), 2.0)) == pytest.approx(2)


@pytest.mark.parametrize(
    ("same", "other", "rate"),
    [
        ([3, 4], [1, 2], 0),
        ([1, 2], [3, 4], 100),
        ([1, 1], [1], 50),
        ([2, 4, 5, 6], [0, 1, 1, 3], 25),
    ],
)
def test_the_equal_error_rate(same, other, rate):
    is_same = np.arange(len(same + other)) < len(same)
    assert equal_error_rate(np.array(same + other, float), is_same) == pytest.approx(rate)
