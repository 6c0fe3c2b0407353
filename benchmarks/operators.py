"""Counting a decoder's operator calls. Run as a script, it counts those of torchaudio's Tacotron 2.

It does not import halfstep, which the peers' environment lacks.
"""

from collections.abc import Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_FEW_FRAMES = 20
_MANY_FRAMES = 60


class _CallCounter(TorchDispatchMode):
    """Counts the operators that PyTorch dispatches while it is active."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def calls_per_frame(loss_of: Callable[[int], torch.Tensor]) -> float:
    """Count the operator calls that one more frame adds to ``loss_of(frames)`` and its backward.

    Views are included. Calls that do not grow with the frames are left out.
    """

    def count_calls(frames: int) -> int:
        with _CallCounter() as counter:
            loss_of(frames).backward()
        return counter.calls

    count_calls(_FEW_FRAMES)  # the first backward pass makes the gradients; later ones add to them
    added_calls = count_calls(_MANY_FRAMES) - count_calls(_FEW_FRAMES)
    return added_calls / (_MANY_FRAMES - _FEW_FRAMES)


def main() -> None:
    """Print the count for torchaudio's Tacotron 2."""
    from torchaudio.models import Tacotron2

    model = Tacotron2()
    text = torch.ones(2, 45, dtype=torch.long)

    def loss_of(frames: int) -> torch.Tensor:
        text_lengths = torch.tensor([45, 45])
        mels = torch.randn(2, 80, frames)
        mel_lengths = torch.tensor([frames, frames])
        *predictions, _alignments = model(text, text_lengths, mels, mel_lengths)
        return sum(prediction.sum() for prediction in predictions)

    print(calls_per_frame(loss_of))


if __name__ == "__main__":
    main()
