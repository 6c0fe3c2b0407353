"""The kernels of CTC and LF-MMI in Triton's interpreter, against the reference implementations."""

import math
from unittest import mock

import pytest
import torch
from gpu.loss_cases import by_kernels, by_reference, outcome, random_bigram, random_graphs
from support import needs_triton

from halfstep.ops.ctc import ctc_losses
from halfstep.ops.mmi import Graphs, mmi_losses
from halfstep.recipes.mmi import graphs
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import kernels
from halfstep.runtime.cuda.fixed_shapes import pad_to

# The interpreter computes with NumPy, which warns of the logarithm of 0.
pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

KERNELS_ON = frozenset({kernels.TRITON.name})
CLASSES = 5


@pytest.fixture(autouse=True)
def _small_blocks_and_poisoned_memory(monkeypatch):
    """Let tiny inputs span several blocks, and fill new tensors with NaN to show stray reads."""
    monkeypatch.setattr("halfstep.ops.ctc_kernels._RECURSION_POSITIONS", 4)
    monkeypatch.setattr("halfstep.ops.ctc_kernels._OCCUPANCY_POSITIONS", 4)
    monkeypatch.setattr("halfstep.ops.mmi_numerator_kernels._RECURSION_NODES", 8)
    monkeypatch.setattr("halfstep.ops.mmi_numerator_kernels._OCCUPANCY_NODES", 8)
    monkeypatch.setattr("halfstep.ops.mmi_denominator_kernels._CLASS_BLOCK", 4)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_agrees(losses_of, logits):
    actual = by_kernels(losses_of, logits)
    torch.testing.assert_close(actual, by_reference(losses_of, logits), atol=2e-5, rtol=2e-5)
    return actual


def ctc_of_two_rows(log_probs, frames=(4, 3)):
    return ctc_losses(log_probs, frames, torch.tensor([[1, 2], [3, 3]]), [2, 2])


def mmi_of_two_rows(log_probs, frames=(4, 3)):
    numerators = graphs.numerators([[[(2, 3)]], [[(3, 3)]]])
    bigram = torch.arange(CLASSES**2).view(CLASSES, CLASSES).sin().log_softmax(1)
    return mmi_losses(log_probs, frames, numerators, bigram, ctc_weight=0.1)


both_losses = pytest.mark.parametrize("losses_of", [ctc_of_two_rows, mmi_of_two_rows])
"""Their second rows repeat a label, and so need all of their three frames."""


def losses_and_gradient(losses_of, log_probs):
    """Run the kernels on log-probabilities as they are, with no softmax."""
    log_probs = log_probs.detach().requires_grad_()
    with fast_paths.enabled(KERNELS_ON):
        losses = losses_of(log_probs)
    losses.sum().backward()
    return losses.detach(), log_probs.grad


@pytest.mark.parametrize("blank", [0, 4])
def test_ctc_equals_pytorchs(blank):
    labels = torch.randint(1, 4, (5, 9))
    labels[0, :5] = torch.tensor([1, 2, 1, 3, 3])  # a repeat across two blocks
    labels[2] = 2  # repeats, which just fit their five frames
    labels[3, 1:] = -100  # padding that is no class
    frames = torch.tensor([10, 3, 5, 1, 0], dtype=torch.int32)
    counts = torch.tensor([5, 0, 3, 1, 0], dtype=torch.int32)
    losses, gradient = assert_agrees(
        lambda log_probs: ctc_losses(log_probs, frames, labels, counts, blank),
        2 * torch.randn(5, 11, CLASSES),
    )
    assert losses[-1] == 0
    assert not gradient[-1].any()


def test_ctc_takes_a_batch_without_labels():
    no_labels = torch.zeros(1, 0, dtype=torch.long)
    assert_agrees(lambda x: ctc_losses(x, [3], no_labels, [0]), torch.randn(1, 3, CLASSES))


def test_mmi_equals_its_reference_on_padded_graphs():
    many_variants = [(2,), (3,), (4,), (2, 2), (3, 2), (4, 3)]  # more arcs than are in registers
    numerators = graphs.numerators([[many_variants, [(2, 4), (3,)]], [], [[(4,)]]])
    numerators = Graphs(
        pad_to(numerators.phones, 4, 24), pad_to(numerators.neighbours, 4, 2, 8, 24, value=-1)
    )
    frames = torch.tensor([5, 2, 1, 0])
    bigram = random_bigram(CLASSES)
    losses, gradient = assert_agrees(
        lambda log_probs: mmi_losses(log_probs, frames, numerators, bigram, ctc_weight=0.1),
        2 * torch.randn(4, 6, CLASSES),
    )
    assert losses[-1] == 0
    assert not gradient[-1].any()


def test_mmi_holds_for_scores_that_are_confident_and_wrong():
    numerators = random_graphs([2], CLASSES)
    bigram = random_bigram(CLASSES)
    logits = 60 * torch.randn(1, 10, CLASSES)

    def losses_of(log_probs):
        return mmi_losses(log_probs, [10], numerators, bigram)

    actual = by_kernels(losses_of, logits)
    torch.testing.assert_close(actual, by_reference(losses_of, logits), atol=2e-4, rtol=1e-5)


@both_losses
def test_labels_that_cannot_align_give_infinity_and_no_gradient_in_their_row_alone(losses_of):
    logits = torch.randn(2, 4, CLASSES)
    losses, gradient = by_kernels(lambda x: losses_of(x, frames=[4, 2]), logits)
    expected = by_reference(losses_of, logits)
    assert losses[1] == math.inf
    assert not gradient[1].any()
    torch.testing.assert_close(gradient[0], expected.gradient[0])


@both_losses
def test_labels_without_frames_give_infinity(losses_of):
    logits = torch.randn(2, 4, CLASSES)
    for paths in ([], [kernels.TRITON]):
        losses, _ = outcome(lambda x: losses_of(x, frames=[0, 0]), logits, paths)
        assert losses.tolist() == [math.inf, math.inf]


@both_losses
def test_nan_spreads_from_a_real_frame_and_not_from_padding(losses_of):
    log_probs = torch.randn(2, 4, CLASSES).log_softmax(2)
    log_probs[:, 3] = math.nan
    losses, gradient = losses_and_gradient(losses_of, log_probs)
    assert losses[0].isnan()
    assert gradient[0].isnan().all()
    assert losses[1].isfinite()
    assert gradient[1].isfinite().all()
    assert not gradient[1, 3].any()


@both_losses
def test_a_class_of_probability_zero_is_avoided(losses_of):
    log_probs = torch.randn(2, 4, CLASSES).log_softmax(2)
    log_probs[0, 1, 2] = -math.inf
    log_probs[0, 2, 0] = -math.inf
    actual = losses_and_gradient(losses_of, log_probs)
    torch.testing.assert_close(actual, losses_and_gradient(losses_of, log_probs.clamp(min=-80)))


@both_losses
def test_half_precision_is_widened_and_strides_are_followed(losses_of):
    log_probs = torch.randn(4, 2, CLASSES).log_softmax(2).half().transpose(0, 1)
    losses, gradient = losses_and_gradient(losses_of, log_probs)
    wide_losses, wide_gradient = losses_and_gradient(losses_of, log_probs.float().contiguous())
    assert torch.equal(losses, wide_losses)
    assert torch.equal(gradient, wide_gradient.half())


@both_losses
def test_the_losses_are_the_same_without_a_gradient(losses_of):
    logits = torch.randn(2, 4, CLASSES)
    with fast_paths.enabled(KERNELS_ON):
        losses = losses_of(logits.log_softmax(2))
    torch.testing.assert_close(losses, by_reference(losses_of, logits).losses)


@both_losses
def test_a_length_that_is_out_of_range_gives_nan(losses_of):
    losses, _ = by_kernels(lambda x: losses_of(x, frames=[5, -1]), torch.randn(2, 4, CLASSES))
    assert losses.isnan().all()


def test_a_label_that_is_no_class_gives_nan():
    labels = torch.tensor([[1, CLASSES], [-1, 2], [1, 2]])
    logits = torch.randn(3, 3, CLASSES)
    losses, _ = by_kernels(lambda x: ctc_losses(x, [3, 3, 3], labels, [2, 2, 3]), logits)
    assert losses.isnan().all()

    numerators = graphs.numerators([[[(CLASSES,)]]])
    bigram = random_bigram(CLASSES)
    losses, _ = by_kernels(lambda x: mmi_losses(x, [3], numerators, bigram), logits[:1])
    assert losses.isnan().all()


@both_losses
def test_too_few_lengths_are_refused(losses_of):
    with pytest.raises(ValueError, match="each of 2 rows"):
        losses_of(torch.randn(2, 4, CLASSES), frames=[4])


def test_mmi_over_very_many_classes_is_left_to_the_reference():
    classes = 513
    numerators = graphs.numerators([[[(2, 500)]]])
    bigram = random_bigram(classes)
    with mock.patch.object(kernels, "launch", side_effect=AssertionError):
        assert_agrees(lambda x: mmi_losses(x, [3], numerators, bigram), torch.randn(1, 3, classes))
