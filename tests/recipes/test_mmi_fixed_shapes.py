"""The batches of ``conformer-mmi`` in fixed shapes."""

from dataclasses import replace

import numpy as np
import torch

from halfstep.recipes.conformer.clips import Clip
from halfstep.recipes.conformer.presets import PRESETS
from halfstep.recipes.mmi.clips import collate, with_pronunciations
from halfstep.recipes.mmi.fixed_shapes import fixed_shapes
from halfstep.recipes.mmi.graphs import shortest_pronunciation
from halfstep.recipes.mmi.recipe import loss
from halfstep.recipes.mmi.recogniser import MmiConformer
from halfstep.runtime import trees

CONFIG = replace(PRESETS["tiny"].config, dropout=0.0)
SHORT_WORD = [(2, 3)]
WORD_WITH_VARIANTS = [(2,), (3, 4), (4, 4, 2)]


def batch_of(lengths, word):
    """Make clips that say a word once in every 30 frames."""
    clips = []
    for frames in lengths:
        features = torch.randn(frames, CONFIG.bands).numpy()
        words = [word] * (frames // 30)
        clip = Clip("", features, shortest_pronunciation(words), seconds=1.0)
        clips.append(with_pronunciations(clip, words))
    return collate(clips)


def test_padding_changes_neither_the_loss_nor_the_gradient():
    model = MmiConformer(CONFIG, classes=5)
    batch = batch_of([86, 7, *range(20, 50, 2)], WORD_WITH_VARIANTS)
    padded = fixed_shapes(model, batch)
    assert np.greater(padded.graphs.phones.shape, batch.graphs.phones.shape).all()

    def loss_and_gradients(inputs):
        total, count = loss(model, inputs)
        return total, int(count), torch.autograd.grad(total / count, list(model.parameters()))

    expected = loss_and_gradients(batch)
    torch.testing.assert_close(loss_and_gradients(padded), expected, atol=1e-4, rtol=1e-4)


def test_the_transcripts_add_no_shapes():
    def shapes(word):
        padded = fixed_shapes(None, batch_of([400, 390], word))
        return [tensor.shape for tensor in trees.tensors(padded)]

    assert shapes(SHORT_WORD) == shapes(WORD_WITH_VARIANTS)


def test_a_graph_of_unusual_size_is_kept_whole():
    long_variants = [(phone,) * 5 for phone in range(2, 12)]
    batch = batch_of([60], long_variants)
    _, _, arcs, nodes = batch.graphs.neighbours.shape
    padded = fixed_shapes(None, batch).graphs
    assert torch.equal(padded.neighbours[:, :, :arcs, :nodes], batch.graphs.neighbours)
