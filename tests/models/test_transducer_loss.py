"""The RNN-T and TDT losses without Triton: against brute force, the reference and a peer."""

import itertools
import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from transducer_cases import (
    RNNT,
    TDT,
    TOPOLOGIES,
    assert_same,
    awkward_case,
    by_reference,
    draw_case,
    losses_of,
    outcome,
    relative_errors,
)

from halfstep import Stepper
from halfstep.ops.transducer import ACTIVATIONS
from halfstep.ops.transducer.topology import Topology
from halfstep.precision.cpu_matmul import cpu_matmuls
from halfstep.precision.rehearsal import cuda_rules

every_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)


@pytest.fixture
def _tiny_blocks(monkeypatch):
    """Let blocks end in the middle of frames and of utterances."""
    monkeypatch.setattr("halfstep.ops.transducer.cells._CPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr("halfstep.ops.transducer.cells._FEWEST_BLOCK_CELLS", 7)


def all_logits(case):
    return case.joiner.logits(case.encoded[:, :, None], case.predicted[:, None])


def by_brute_force(case):
    """List every alignment of the one utterance, from the losses' definitions alone."""
    blank, durations, sigma, is_monotonic = case.topology
    [logits] = all_logits(case)
    frames = len(logits)
    labels = case.labels[0].tolist()
    classes = logits.shape[2] - len(durations)
    tokens = logits[..., :classes].softmax(2) * math.exp(-sigma)
    jumps = logits[..., classes:].softmax(2)
    if durations:
        moves = [move for move in itertools.product((0, 1), durations) if move != (0, 0)]
    else:
        moves = [(0, 1), (1, 1 if is_monotonic else 0)]

    def probabilities_from(t, u, ended_with_label):
        if t >= frames:
            is_complete = t == frames and u == len(labels)
            return [1] if is_complete and (is_monotonic or not ended_with_label) else []
        found = []
        for emitted, jump in moves:
            if u + emitted <= len(labels):
                step = tokens[t, u, labels[u] if emitted else blank]
                if durations:
                    step = step * jumps[t, u, durations.index(jump)]
                rests = probabilities_from(t + jump, u + emitted, ended_with_label=emitted == 1)
                found += [step * rest for rest in rests]
        return found

    return -torch.stack(probabilities_from(0, 0, ended_with_label=False)).sum().log()[None]


@every_topology
def test_a_loss_sums_over_all_alignments(topology):
    frames = 8 if topology.durations == (4, 2) else 4
    case = draw_case([frames], [2], topology).to(torch.float64)
    expected = outcome(case, by_brute_force)
    assert_same(by_reference(case), expected, 1e-12)
    assert_same(outcome(case), expected, 1e-12)


def test_rnnt_counts_the_alignments_of_a_long_utterance():
    case = draw_case([300], [70])
    uniform = replace(case, weight=0 * case.weight, bias=0 * case.bias)
    expected = 370 * math.log(5) - math.log(math.comb(299 + 70, 70))
    assert losses_of(uniform).item() == pytest.approx(expected, rel=1e-6)


def test_tdt_equals_that_of_transformers():
    peer = pytest.importorskip("transformers.loss.loss_tdt")
    case = draw_case([12, 7, 9], [5, 6, 0], Topology(4, durations=(0, 1, 2, 3, 4), sigma=0.02))

    def by_peer(case):
        tokens, durations = all_logits(case).split([5, 5], 3)
        lengths = (case.frames.long(), case.counts)
        labels = case.labels.clamp(min=0)
        return peer.tdt_loss(tokens, durations, labels, *lengths, 4, [0, 1, 2, 3, 4], 0.02, "none")

    assert_same(outcome(case), outcome(case, by_peer), 2e-5)


@every_topology
@pytest.mark.usefixtures("_tiny_blocks")
def test_awkward_rows_equal_the_reference_whatever_their_padding_holds(topology):
    case = awkward_case(topology)
    actual = outcome(case)
    assert_same(actual, by_reference(case), 1e-5)
    assert actual.losses[4:].tolist() == [0, math.inf]
    has_no_gradient = actual.losses.isinf() | (case.frames == 0)
    assert not actual.encoded[has_no_gradient].any()
    assert not actual.predicted[has_no_gradient].any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_equals_the_reference(activation):
    case = draw_case([9, 5], [3, 2], TDT, activation, width=128)
    assert_same(outcome(case), by_reference(case), 2e-5)


@pytest.mark.parametrize(("frames", "counts"), [([3, 2], [0, 0]), ([0, 0], [0, 1])])
def test_a_batch_may_have_no_labels_or_no_frames(frames, counts):
    case = draw_case(frames, counts)
    assert_same(outcome(case), by_reference(case), 1e-5)


def test_a_frozen_joiner_without_a_bias_passes_the_gradient_on():
    case = draw_case([5], [2])
    expected = outcome(replace(case, bias=0 * case.bias))
    encoded = case.encoded.requires_grad_()
    losses_of(replace(case, bias=None)).sum().backward()
    torch.testing.assert_close(encoded.grad, expected.encoded)


@every_topology
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_fault_gives_nan_in_its_own_row_even_off_every_path(topology, fault):
    case = draw_case([6, 6], [2, 2], topology)
    healthy = outcome(case)
    case.encoded[1, 3] = fault  # no path of even jumps meets this frame
    actual = outcome(case)
    assert actual.losses[1].isnan()
    assert actual.weight.isnan().any()
    torch.testing.assert_close(actual.losses[0], healthy.losses[0])
    torch.testing.assert_close(actual.encoded[0], healthy.encoded[0])


def test_a_logit_that_overflows_downwards_is_not_taken_for_a_transcript_that_does_not_fit():
    case = draw_case([3], [1])
    case.bias[0] = -1e5
    with torch.autocast("cpu", torch.float16):
        assert losses_of(case).isnan()


def test_cells_that_paths_avoid_get_no_backward_pass_and_lose_nothing(monkeypatch):
    case = draw_case([120], [30], classes=20, width=16)
    case = replace(case, weight=3 * case.weight)
    rows = []
    linear = F.linear
    monkeypatch.setattr(F, "linear", lambda x, *rest: rows.append(len(x)) or linear(x, *rest))
    actual = outcome(case)
    forward_rows, backward_rows = rows
    assert backward_rows < forward_rows / 2

    monkeypatch.setattr("halfstep.ops.transducer.lattice._NEGLIGIBLE_EPSILONS", 0)
    assert max(relative_errors(actual, outcome(case.to(torch.float64)))) < 3e-6


def test_no_tensor_has_a_vector_for_every_cell():
    case = draw_case([100] * 4, [24] * 4, classes=256, width=256)
    with profile(profile_memory=True) as recorded:
        outcome(case)
    largest = max(event.self_cpu_memory_usage for event in recorded.events())
    assert 0 < largest < 4 * (4 * 100 * 25 * 256) / 4


@pytest.mark.parametrize("is_rehearsed", [False, True])
@pytest.mark.parametrize(("half", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
@pytest.mark.parametrize("topology", [RNNT, TDT])
def test_half_precision_stays_close_over_a_long_utterance(topology, half, tolerance, is_rehearsed):
    case = draw_case([400], [40], topology, "tanh", classes=30, width=16)
    with (
        cuda_rules() if is_rehearsed else nullcontext(),
        cpu_matmuls(nn.Identity(), half, tf32=False),
        torch.autocast("cpu", half),
    ):
        actual = outcome(case)
    assert actual.losses.dtype == torch.float32
    loss_error, *gradient_errors = relative_errors(actual, outcome(case.to(torch.float64)))
    assert 0 < loss_error < tolerance / 20
    assert 1e-5 < max(gradient_errors) < tolerance


class Transducer(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.weight = nn.Parameter(case.weight.clone())
        self.bias = nn.Parameter(case.bias.clone())

    def forward(self, case):
        return losses_of(replace(case, weight=self.weight, bias=self.bias))


def test_a_step_whose_logits_overflow_fp16_is_healed():
    case = draw_case([5, 4], [2, 1])
    case = replace(case, encoded=1e3 * case.encoded, weight=1e3 * case.weight)
    model = nn.Sequential(Transducer(case))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    stepper = Stepper(model, optimizer, lambda model, _: model(case).mean(), precision="fp16")
    report = stepper.step(torch.zeros(2))
    assert report.events
    assert report.loss == pytest.approx(losses_of(case).mean().item())
    assert not torch.equal(model[0].weight, case.weight)


def test_a_rows_result_does_not_depend_on_its_micro_batch_and_repeats_its_bits():
    case = draw_case([30, 11, 20], [9, 4, 7], TDT)
    whole = outcome(case)
    assert_same(outcome(case), whole, 0)
    first = {name: getattr(case, name)[:1] for name in ("encoded", "predicted", "labels")}
    alone = outcome(replace(case, frames=[30], counts=[9], **first))
    assert_same([part[:1] for part in whole[:3]], list(alone[:3]), 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frames": [4]}, "each of 2 rows"),
        ({"frames": [5, 3]}, "0 to 4 frames"),
        ({"counts": [2, -1]}, "0 to 2 labels"),
        ({"labels": torch.tensor([[1, 5], [1, 1]])}, "A label is 5"),
        ({"labels": torch.tensor([[1, 0], [1, 1]])}, "not the blank"),
        ({"predicted": torch.zeros(2, 2, 6)}, "before the first label"),
        ({"weight": torch.zeros(5, 7)}, "7 wide"),
        ({"activation": "mish"}, "not one of relu"),
        ({"topology": Topology(blank=-1)}, "The blank is -1"),
        ({"topology": Topology(blank=4, durations=(0, 1))}, "not one of 3 classes"),
        ({"topology": Topology(blank=0, durations=(0,))}, "one must be positive"),
    ],
)
def test_wrong_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        losses_of(replace(draw_case([4, 3], [2, 1]), **change))
