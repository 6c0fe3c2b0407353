"""The Conformer's batches in fixed shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from halfstep.data.features.augment import Augment
from halfstep.models.conformer import FUSED, Conformer
from halfstep.recipes.conformer.clips import Clip, collate
from halfstep.recipes.conformer.fixed_shapes import fixed_shapes
from halfstep.recipes.conformer.presets import PRESETS
from halfstep.recipes.conformer.recipe import loss
from halfstep.runtime import fast_paths, trees

CONFIG = replace(PRESETS["tiny"].config, dropout=0.0)


def batch_of(lengths, augments):
    clips = []
    for frames in lengths:
        features = np.random.normal(size=(frames, CONFIG.bands)).astype(np.float32)
        labels = [1 + index % 4 for index in range(frames // 20)]
        changes = Augment().draw(features.shape, 7) if augments else None
        clips.append(Clip("", features, labels, seconds=1.0, changes=changes))
    return collate(clips)


@pytest.mark.parametrize("paths", [set(), {FUSED.name}])
@pytest.mark.parametrize("augments", [False, True])
def test_padding_changes_neither_the_loss_nor_the_gradient(augments, paths):
    np.random.seed(0)
    model = Conformer(CONFIG, classes=5)
    batch = batch_of([86, 7, *range(20, 50, 2)], augments)
    padded = fixed_shapes(model, batch)
    assert 0 in padded.lengths.lengths
    assert padded.lengths.is_filler.any()

    def loss_and_gradients(inputs):
        total, count = loss(model, inputs)
        return total, int(count), torch.autograd.grad(total / count, list(model.parameters()))

    expected = loss_and_gradients(batch)
    with fast_paths.enabled(frozenset(paths)):
        torch.testing.assert_close(loss_and_gradients(padded), expected, atol=1e-4, rtol=1e-4)


def test_batches_of_like_rows_and_lengths_have_the_same_shapes():
    np.random.seed(0)
    shapes = set()
    for _ in range(20):
        padded = fixed_shapes(None, batch_of(np.random.randint(380, 420, 8), augments=True))
        shapes.add((padded.lengths.time, *(tensor.shape for tensor in trees.tensors(padded))))
    assert len(shapes) == len({time for time, *_ in shapes})
