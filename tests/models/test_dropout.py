"""Dropout with masks from a tape."""

import pytest
import torch
import torch.nn.functional as F

from halfstep.ops.dropout import Dropout


def correlation(first, second):
    return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1]


def test_a_mask_drops_its_share_and_keeps_the_mean():
    mask = Dropout(0.1)(torch.ones(300, 2048))
    assert mask.unique().tolist() == [0, pytest.approx(1 / 0.9)]
    assert mask.mean().item() == pytest.approx(1, abs=0.003)


def test_masks_rows_and_columns_are_uncorrelated():
    dropout = Dropout(0.1)
    first = dropout(torch.ones(300, 2048))
    second = dropout(torch.ones(300, 2048))
    assert correlation(first, second).abs() < 0.01
    assert correlation(first[1:], first[:-1]).abs() < 0.01
    assert correlation(first[:, 1:], first[:, :-1]).abs() < 0.01


def test_masks_follow_torchs_seed():
    dropout = Dropout(0.1)
    ones = torch.ones(300, 2048)
    torch.manual_seed(0)
    first = dropout(ones)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)


def test_evaluation_mode_returns_the_input():
    ones = torch.ones(3, 4)
    assert Dropout(0.1).eval()(ones) is ones


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_dropout_after_an_activation_is_the_two_in_turn(activation):
    dropout = Dropout(0.3)
    x = torch.randn(9, 20, requires_grad=True)

    def output_and_gradient(compute):
        torch.manual_seed(0)
        output = compute()
        return output, torch.autograd.grad(output.sin().sum(), x)

    fused = output_and_gradient(lambda: dropout.after_activation(activation, x))
    in_turn = output_and_gradient(lambda: dropout(getattr(F, activation)(x)))
    torch.testing.assert_close(fused, in_turn)
