"""Augmenting a batch of waveforms, against augmenting each clip in the loader."""

import numpy as np
import pytest
import torch

from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.features import batch_waveform, waveform
from halfstep.data.features.batch_waveform import Perturbation


def noise(length):
    return np.random.default_rng(length).normal(0.02, 0.1, length).astype(np.float32)


def perturbed(clips, perturbations, **options):
    length = max(perturbation.length for perturbation in perturbations) + 50
    table = batch_waveform.collate(perturbations)
    return batch_waveform.perturb(pad_and_stack(clips), table, length, **options).numpy()


def test_each_speed_gives_the_loaders_samples_and_then_zeros(monkeypatch):
    monkeypatch.setattr(waveform, "NOISY_SHARE", 0)
    clips = [noise(length) for length in (4000, 3333, 4321, 2000)]
    for clip in clips:
        clip[:100] = 0  # soxr cuts off what its first stage spreads before the start
    choices = [0, 1, 2, 2]
    min_samples = 1900  # which keeps the last clip from being sped up
    perturbations = [
        batch_waveform.draw(len(clip), min_samples, np.inf, choice)
        for clip, choice in zip(clips, choices, strict=True)
    ]
    assert [perturbation.speed_index for perturbation in perturbations] == [0, 1, 2, 0]

    for row, clip, choice in zip(perturbed(clips, perturbations), clips, choices, strict=True):
        expected = waveform.augmented(clip, min_samples, speed_index=choice)
        np.testing.assert_allclose(row[: len(expected)], expected, atol=1e-6)
        assert not row[len(expected) :].any()


@pytest.mark.parametrize(("colour", "slope"), [(0, 0.0), (4, 0.5), (8, 1.0)])
def test_the_noise_has_the_loaders_level_and_colour(colour, slope):
    clip = noise(1 << 16)
    perturbation = Perturbation(len(clip), 0, noise_gain=0.1, noise_colour=colour, noise_offset=2e5)
    added = perturbed([clip], [perturbation])[0, : len(clip)] - clip
    expected = waveform.coloured(np.random.default_rng(1).uniform(-1, 1, len(clip)), slope)
    expected *= 0.1 * clip.std() / expected.std()

    def band_levels(samples):
        return np.abs(np.fft.rfft(samples)[1:]).reshape(8, -1).mean(1)

    np.testing.assert_allclose(band_levels(added), band_levels(expected), rtol=0.1)


def test_a_clip_is_the_same_in_any_batch_and_is_normalised_over_its_own_samples():
    clips = [noise(5000), noise(900)]
    perturbations = [Perturbation(5556, 1, 0.1, 3, 77), Perturbation(818, 2, 0.1, 5, 1234)]
    together = perturbed(clips, perturbations, normalise=True)[1, :818]
    alone = perturbed(clips[1:], perturbations[1:])[0, :818]
    np.testing.assert_allclose(together, (alone - alone.mean()) / alone.std(), atol=1e-4)


def test_a_filler_row_stays_zero():
    waves = batch_waveform.perturb(torch.zeros(1, 500), torch.zeros(1, 5), 400, normalise=True)
    assert waves.shape == (1, 400)
    assert not waves.any()
