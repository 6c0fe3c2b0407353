"""The CTC loss."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def ctc_losses(
    log_probs: Tensor, frames: Sequence[int], labels: Tensor, counts: Sequence[int], blank: int = 0
) -> Tensor:
    """Each utterance's negative log-likelihood, which is infinite if it cannot align.

    ``log_probs (batch, time, classes)``, ``labels (batch, units)``.
    """
    device = log_probs.device
    if torch.are_deterministic_algorithms_enabled():  # CUDA's backward pass is not
        log_probs = log_probs.cpu()
    lengths = torch.tensor(frames), torch.tensor(counts)
    time_first, labels = log_probs.transpose(0, 1), labels.to(log_probs.device)
    return F.ctc_loss(time_first, labels, *lengths, blank, reduction="none").to(device)
