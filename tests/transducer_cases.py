"""Inputs for the transducer losses, and the losses and gradients that each version gives."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.transducer import Joiner, rnnt_losses, tdt_losses
from halfstep.ops.transducer.reference import reference_losses
from halfstep.ops.transducer.topology import Topology
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.kernels import TRITON

RNNT = Topology(blank=0)
TDT = Topology(blank=4, durations=(0, 1, 2), sigma=0.05)
TOPOLOGIES = {
    "rnnt": RNNT,
    "monotonic": Topology(blank=2, is_monotonic=True),
    "tdt": TDT,
    "tdt in long jumps": Topology(blank=0, durations=(4, 2)),
}


class Outcome(NamedTuple):
    """Each row's loss, and the gradients of a sum that weighs each row differently."""

    losses: Tensor
    encoded: Tensor
    predicted: Tensor
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Case:
    """The arguments of a loss."""

    encoded: Tensor
    predicted: Tensor
    weight: Tensor
    bias: Tensor
    frames: Tensor
    labels: Tensor
    counts: Tensor
    topology: Topology
    activation: str

    def to(self, target):
        """Move all tensors to a device, or cast those that are floats to a dtype."""
        tensors = {
            name: value.to(target)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
            and (value.is_floating_point() or isinstance(target, torch.device))
        }
        return replace(self, **tensors)

    def copy_(self, other):
        """Overwrite the tensors with those of another case."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                value.copy_(getattr(other, name))

    @property
    def joiner(self):
        return Joiner(self.weight, self.bias, self.activation)


def draw_case(frames, counts, topology=RNNT, activation="relu", classes=5, width=6):
    """Draw a batch with these lengths, and with -100 as the labels' padding."""
    batch = len(frames)
    units = max(counts)
    outputs = classes + len(topology.durations)
    labels = (topology.blank + torch.randint(1, classes, (batch, units))) % classes
    counts = torch.tensor(counts)
    return Case(
        encoded=torch.randn(batch, max(frames), width),
        predicted=torch.randn(batch, units + 1, width),
        weight=2 * torch.randn(outputs, width) / width**0.5,
        bias=torch.randn(outputs),
        frames=torch.tensor(frames, dtype=torch.int32),
        labels=labels.masked_fill(torch.arange(units) >= counts[:, None], -100),
        counts=counts,
        topology=topology,
        activation=activation,
    )


def awkward_case(topology, activation="relu"):
    """Draw rows of every awkward kind, with NaN in their padding.

    After an ordinary row come an empty transcript, more labels than frames, a single frame, a
    padding row, and labels without frames.
    """
    case = draw_case([6, 4, 2, 1, 0, 0], [2, 0, 4, 1, 0, 2], topology, activation)
    case.encoded[torch.arange(6) >= case.frames[:, None]] = torch.nan
    case.predicted[:5][torch.arange(5) > case.counts[:5, None]] = torch.nan
    return case


def losses_of(case):
    """Call the public function for the case's topology."""
    arguments = (case.encoded, case.predicted, case.joiner, case.frames, case.labels, case.counts)
    blank, durations, sigma, is_monotonic = case.topology
    if durations:
        return tdt_losses(*arguments, durations=durations, blank=blank, sigma=sigma)
    return rnnt_losses(*arguments, blank=blank, monotonic=is_monotonic)


def outcome(case, compute=losses_of):
    """Run ``compute(case)`` forward and backward."""
    leaves = {name: getattr(case, name).detach().requires_grad_() for name in Outcome._fields[1:]}
    losses = compute(replace(case, **leaves))
    weights = torch.linspace(1, 2, len(losses), device=losses.device, dtype=losses.dtype)
    return Outcome(losses.detach(), *torch.autograd.grad(losses, list(leaves.values()), weights))


def by_kernels(case):
    """Give the outcome of the Triton kernels."""
    with fast_paths.enabled(frozenset({TRITON.name})):
        return outcome(case)


def by_reference(case):
    """Give the outcome of the reference implementation, in float64."""

    def compute(case):
        return reference_losses(
            case.encoded,
            case.predicted,
            case.joiner,
            frames=case.frames.tolist(),
            labels=case.labels,
            counts=case.counts.tolist(),
            topology=case.topology,
        )

    return outcome(case.to(torch.float64), compute)


def assert_same(actual, expected, tolerance):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def relative_errors(actual, expected):
    """Give the error of the losses and of each gradient, relative to its norm."""
    pairs = zip(actual, expected, strict=True)
    return [float((ours.double() - exact).norm() / exact.norm()) for ours, exact in pairs]
