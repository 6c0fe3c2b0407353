"""The Muon optimizer."""

import pytest
import torch
from support import distance

from halfstep.optim.muon import Muon, orthogonalise


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalise_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrices = torch.randn(3, *shape) * 1e-4
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    orthogonalised = orthogonalise(matrices)
    singular_values = torch.linalg.svdvals(orthogonalised)
    assert 0.6 < singular_values.min() < singular_values.max() < 1.25
    assert distance(orthogonalised, left @ right) < 0.3


def test_a_group_that_is_not_orthogonal_gets_adamw():
    actual = torch.ones(4, 4, requires_grad=True)
    expected = torch.ones(4, 4, requires_grad=True)
    muon = Muon([{"params": [actual]}], lr=0.1, weight_decay=0.05)
    adamw = torch.optim.AdamW([expected], lr=0.1, betas=(0.9, 0.98), weight_decay=0.05)
    for _ in range(3):
        actual.grad = torch.randn(4, 4)
        expected.grad = actual.grad
        muon.step()
        adamw.step()
    torch.testing.assert_close(actual, expected)
