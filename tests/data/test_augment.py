"""SpecAugment's masks, and stretching and warping features."""

import numpy as np
import pytest

from halfstep.data.features.augment import Augment


def test_spec_augment_masks_whole_bands_and_frames():
    np.random.seed(0)
    augment = Augment(stretch=0, tilt=0)
    ones = np.ones((300, 80), np.float32)
    masked = np.stack([augment.draw(ones.shape).apply(ones) for _ in range(50)]) == 0
    bands = masked.all(axis=1)
    frames = masked.all(axis=2)
    assert np.array_equal(masked, bands[:, None] | frames[:, :, None])
    assert 0.1 < bands.mean() < 0.2
    assert 0.03 < frames.mean() < 0.07


def test_stretching_and_warping_keep_the_order_of_things():
    np.random.seed(0)
    augment = Augment(band_masks=0, time_masks_per_100_frames=0, tilt=0)
    ramp = np.add.outer(np.arange(100), np.arange(40)).astype(np.float32)
    results = [augment.draw(ramp.shape, min_frames=95).apply(ramp) for _ in range(30)]
    assert min(map(len, results)) == 95
    assert 105 < max(map(len, results)) <= 115
    for result in results:
        assert (result[0, 0], result[-1, -1]) == pytest.approx((0, 138))
        assert (np.diff(result, axis=0) > 0).all()
        assert (np.diff(result, axis=1) > 0).all()
