"""What the Tacotrons share: teacher forcing by either decoder, and speaking freely."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.tacotron.attention import Attention, Memory
from halfstep.ops.recurrent.cells import Noise
from halfstep.ops.recurrent.steps import Steps

State = dict[str, Tensor]


@dataclass(frozen=True)
class Spoken:
    """Zero where nothing was computed."""

    rough: Tensor
    """``(batch, frames, bands)`` from the decoder."""
    mels: Tensor
    """The same from the postnet."""
    stops: Tensor | None
    """``(batch, steps)`` logits."""
    attention: Tensor
    """``(batch, steps, symbols)``"""


class Synthesizer(nn.Module, ABC):
    """A subclass has ``prenet``, ``attention``, ``frames`` and perhaps ``stop``, and five methods.

    Each decoder step emits ``r`` frames. With ``masked``, nothing depends on a batch's padding.
    Without, the padding is computed as the model's original code did.
    """

    prenet: nn.Module
    attention: Attention
    frames: nn.Linear
    stop: nn.Linear | None
    reduction: Tensor
    silence = 0.0
    """What frames are padded with."""
    stop_threshold = -math.inf
    """Without a ``stop`` layer, speech ends when a step's frames all lie below this."""
    least_frames = -1
    """The original code stops only after this many."""

    def __init__(self, bands: int, most_r: int, masked: bool) -> None:
        super().__init__()
        self.bands, self.most_r, self.masked = bands, most_r, masked
        self.plain = False
        """Use the step-by-step decoder and the stock recurrent layers."""
        self.register_buffer("reduction", torch.tensor(most_r))
        self.r = most_r
        """A copy of ``reduction`` that a GPU need not be asked for."""
        self.register_load_state_dict_post_hook(_read_r)  # type: ignore[no-untyped-call]

    def set_r(self, r: int) -> None:
        if r != self.r:
            self.r = r
            self.reduction.fill_(r)

    @abstractmethod
    def encode(self, text: Tensor, lengths: list[int], speakers: Tensor | None) -> Memory: ...

    @abstractmethod
    def noises(self, frames: int) -> dict[str, Noise]:
        """The masks for the recurrent states, by their names."""

    @abstractmethod
    def step(self, x: Tensor, memory: Memory, state: State, noise: dict[str, Noise]) -> Tensor:
        """What ``frames`` and ``stop`` read after one step of the stock modules on ``state``."""

    @abstractmethod
    def decode(
        self, x: Tensor, memory: Memory, steps: Steps, noise: dict[str, Noise]
    ) -> tuple[Tensor, Tensor]:
        """The same for all packed steps at once, with the attention weights."""

    @abstractmethod
    def refine(self, rough: Tensor, steps: Steps) -> Tensor: ...

    def padded_length(self, longest: int) -> int:
        """How many frames the original code gave a batch."""
        return -(-longest // self.r) * self.r

    def forward(
        self,
        text: Tensor,
        text_lengths: list[int],
        mels: Tensor,
        lengths: Sequence[int],
        speakers: Tensor | None = None,
    ) -> Spoken:
        """Teacher forcing on ``text (batch, symbols)`` and ``mels (batch, frames, bands)``."""
        r, device = self.r, mels.device
        memory = self.encode(text[:, : max(text_lengths)], text_lengths, speakers)
        if not self.masked:
            lengths = [self.padded_length(max(lengths))] * len(lengths)
        steps, frames = (
            Steps([-(-length // r) for length in lengths], device),
            Steps(lengths, device),
        )
        heard = F.pad(self.padded(mels, steps.time * r)[:, r - 1 :: r], (0, 0, 1, 0))
        x = self.prenet(steps.pack(heard))
        decode = self._decode_plainly if self.plain else self.decode
        outputs, weights = decode(x, memory, steps, self.noises(steps.frames))
        rough, stops = self._emit(outputs)
        rough = frames.pack(steps.pad(rough).flatten(1, 2))
        stops = None if stops is None else steps.pad(stops)
        mels = frames.pad(self.refine(rough, frames))
        return Spoken(frames.pad(rough), mels, stops, steps.pad(weights))

    def padded(self, mels: Tensor, frames: int) -> Tensor:
        return F.pad(mels, (0, 0, 0, frames - mels.shape[1]), value=self.silence)

    def _emit(self, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """``(rows, r, bands)`` and ``(rows,)``. Only the layer's first ``r`` frames count."""
        weight, bias = (
            None
            if p is None
            else p.unflatten(0, (self.bands, -1))[:, : self.r].transpose(0, 1).flatten(0, 1)
            for p in (self.frames.weight, self.frames.bias)
        )
        assert weight is not None
        rough = F.linear(outputs[:, : weight.shape[1]], weight, bias).view(-1, self.r, self.bands)
        return rough, None if self.stop is None else self.stop(outputs)[:, 0]

    def _decode_plainly(
        self, x: Tensor, memory: Memory, steps: Steps, noise: dict[str, Noise]
    ) -> tuple[Tensor, Tensor]:
        state: State = {}
        outputs, weights = [], []
        masks = {name: steps.pad(one.mask).unbind(1) for name, one in noise.items()}
        for t, row in enumerate(steps.pad(x).unbind(1)):
            now = {name: Noise(masks[name][t], one.is_zoneout) for name, one in noise.items()}
            outputs.append(self.step(row, memory, state, now))
            weights.append(state["weights"])
        return steps.pack(torch.stack(outputs, 1)), steps.pack(torch.stack(weights, 1))

    def advance(self, name: str, x: Tensor, state: State, noise: dict[str, Noise]) -> Tensor:
        """One step of the stock cell that has this name."""
        cell = self.get_submodule(name)
        zeros = self.frames.weight.new_zeros(len(x), cell.hidden_size)  # type: ignore[call-overload]
        old = state.get(name, zeros)
        if isinstance(cell, nn.LSTMCell):
            new, state[f"{name} cell"] = cell(x, (old, state.get(f"{name} cell", zeros)))
        else:
            new = cell(x, old)
        if one := noise.get(name):
            new = one.apply(one.mask, new, old.to(new.dtype))
        state[name] = new
        return state[name]

    def context(self, memory: Memory, state: State, query: Tensor | None = None) -> Tensor:
        """The last context, or with a query the next."""
        if "context" not in state:
            state["context"] = torch.zeros_like(memory.values[:, 0])
            state["weights"] = state["sums"] = self.frames.weight.new_zeros(memory.is_padding.shape)
        if query is not None:
            weights = state["weights"] = self.attention(
                query, memory, state["weights"], state["sums"]
            )
            state["sums"] = state["sums"] + weights
            state["context"] = (weights[:, None] @ memory.values)[:, 0]
        return state["context"]

    @torch.no_grad()
    def speak(self, text: Tensor, speaker: Tensor | None, most_frames: int) -> tuple[Spoken, bool]:
        """One ``(symbols,)`` text with the decoder's output fed back, and whether it stopped."""
        speakers = None if speaker is None else speaker[None]
        memory, state = self.encode(text[None], [len(text)], speakers), State()
        frame, parts, weights = self.frames.weight.new_zeros(1, self.bands), list[Tensor](), []
        stopped = False
        while not stopped and len(parts) * self.r < most_frames:
            rough, stop = self._emit(self.step(self.prenet(frame), memory, state, {}))
            frame = rough[:, -1]
            parts.append(rough[0])
            weights.append(state["weights"])
            stopped = bool(rough.max() < self.stop_threshold if stop is None else stop > 0)
            stopped &= self.masked or (len(parts) - 1) * self.r > self.least_frames
        rough = torch.cat(parts)
        mels = self.refine(rough, Steps([len(rough)], rough.device))
        return Spoken(rough[None], mels[None], None, torch.stack(weights, 1)), stopped


def _read_r(model: Synthesizer, _: Any) -> None:
    model.r = int(model.reduction)
