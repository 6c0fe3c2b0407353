"""Counting a decoder's operator calls. Run as a script, it counts those of torchaudio's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def calls_a_frame(loss_of) -> float:
    """Forward and backward, views included. What does not grow with the frames is left out."""

    def calls(frames: int) -> int:
        with Counter() as counter:
            loss_of(frames).backward()
        return counter.calls

    calls(20)  # the first backward pass makes the gradients, and the others add to them
    return (calls(60) - calls(20)) / 40


if __name__ == "__main__":
    from torchaudio.models import Tacotron2

    model, text = Tacotron2(), torch.ones(2, 45, dtype=torch.long)

    def loss(frames: int) -> torch.Tensor:
        found = model(
            text, torch.tensor([45, 45]), torch.randn(2, 80, frames), torch.tensor([frames] * 2)
        )
        return sum(part.sum() for part in found[:3])

    print(calls_a_frame(loss))
