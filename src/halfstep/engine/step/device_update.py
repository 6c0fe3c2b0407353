"""An update that the device commits or skips by itself, so that the host need not wait first.

The optimizer's kernels are queued right behind the pass, with two scalars that the device computes:
whether to skip, and what to divide the gradient by. When told to skip they change no bit, and the
step goes on to recovery as if nothing had been queued.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.engine.step.attempt import DeviceResults
from halfstep.engine.step.update import CLIP_EPSILON, Updater
from halfstep.optim.muon import Muon
from halfstep.runtime import fast_paths, torch_compat
from halfstep.runtime.timers import PhaseTimer

_OPTIMIZERS_THAT_CAN_SKIP = (torch.optim.Adam, torch.optim.AdamW, Muon)
"""With ``fused=True``. A subclass may do more in its step, so it does not count."""


@dataclass
class DeviceUpdate:
    """The update of one step on a single process."""

    updater: Updater
    step: int
    lr_factor: float
    timer: PhaseTimer
    lr: float | None = None
    """The learning rate, once the update has been queued.

    The device then commits it exactly if the attempt is ``ok`` and its count is positive.
    """

    @torch.no_grad()
    def queue(self, results: DeviceResults, skip: Tensor | None = None) -> None:
        """Queue the optimizer's step behind the pass, if the optimizer can skip by itself.

        ``skip`` takes the place of ``must_skip(results)``.
        """
        if not self.is_possible():
            return
        with self.timer.device("update"):
            # ``GradScaler`` hands these to a fused optimizer in the same way.
            found_inf = must_skip(results) if skip is None else skip
            grad_scale = self._gradient_divisor(results)
            self.lr = self.updater.step_optimizer(
                self.step, self.lr_factor, found_inf=found_inf, grad_scale=grad_scale
            )

    def is_possible(self) -> bool:
        """Return whether the device could skip an update from the gradients that are in place."""
        trainable = self.updater.trainable
        optimizer = trainable.optimizer
        if not fast_paths.are_allowed(trainable.device):
            return False
        if type(optimizer) not in _OPTIMIZERS_THAT_CAN_SKIP:
            return False
        if not all(group.get("fused") for group in optimizer.param_groups):
            return False
        if torch_compat.runs_other_code_in_its_step(optimizer):
            return False
        # A parameter's first update allocates its state, which a skipped step must not do.
        return all(
            parameter in optimizer.state and parameter.device == trainable.device
            for parameter in trainable.parameters()
            if parameter.grad is not None
        )

    def _gradient_divisor(self, results: DeviceResults) -> Tensor:
        """Return what turns ``.grad`` into the clipped gradient of the mean loss."""
        to_mean = results.count / results.divisor * results.loss_scale
        clip_norm = self.updater.clip_norm
        if clip_norm is None:
            return to_mean.float()
        to_clipped = results.norm.add(to_mean, alpha=CLIP_EPSILON) / clip_norm
        return torch.maximum(to_mean, to_clipped).float()


def must_skip(results: DeviceResults) -> Tensor:
    """Return 1 for a pass that failed or had nothing to count, and otherwise 0."""
    largest = torch.linalg.vector_norm(results.stacked, ord=math.inf)
    is_finite = largest < math.inf  # which NaN is not
    is_good = is_finite & (results.count > 0)
    if results.newly_bad_buffers is not None:
        is_good &= results.newly_bad_buffers <= 0
    return torch.logical_not(is_good, out=torch.empty_like(is_good, dtype=torch.float32))
