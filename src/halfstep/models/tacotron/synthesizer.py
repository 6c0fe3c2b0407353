"""What the Tacotrons share: teacher forcing by either decoder, and speaking freely."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.tacotron import layouts
from halfstep.models.tacotron.attention import Attention, Memory
from halfstep.ops.lengths import Lengths
from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.steps import PackedSteps
from halfstep.runtime.cuda.shapes import round_up

NoiseByCell = dict[str, StateNoise]
"""The noise on the recurrent cells' hidden states, by the cells' names."""


@dataclass(frozen=True)
class SynthesizerOutput:
    """A synthesizer's output. It is zero where nothing was computed."""

    decoder_mels: Tensor
    """``(batch, frames, bands)`` from the decoder."""
    mels: Tensor
    """The same from the postnet."""
    stops: Tensor | None
    """``(batch, steps)``: the logits that speech has ended."""
    attention: Tensor
    """``(batch, steps, symbols)``"""


@dataclass
class DecoderState:
    """What the step-by-step decoder carries from one step to the next."""

    context: Tensor
    """``(batch, memory width)``"""
    weights: Tensor
    """``(batch, symbols)``: the last step's attention."""
    cumulative_weights: Tensor
    hidden: dict[str, Tensor] = field(default_factory=dict)
    """The recurrent cells' hidden states, by name. One that has not run yet is missing."""
    cell_states: dict[str, Tensor] = field(default_factory=dict)
    """The same for the LSTMs' cell states."""


class Synthesizer(nn.Module, ABC):
    """A model from text to mels, with an encoder, an attending decoder and a postnet.

    A subclass has the modules below, and the five abstract methods. Each decoder step emits ``r``
    frames, the reduction factor. With ``masked``, nothing depends on a batch's padding. Without,
    the padding is computed as the model's original code did.
    """

    prenet: nn.Module
    attention: Attention
    frames: nn.Linear
    """Maps a step's output to its frames."""
    stop: nn.Linear | None
    """Maps a step's output to the logit that speech has ended."""
    reduction: Tensor
    """``r``, as a buffer, so that it is saved with the weights."""

    silence = 0.0
    """What frames are padded with."""
    stop_threshold = -math.inf
    """Without a ``stop`` layer, speech ends when a step's frames all lie below this."""
    stops_after_frames = -1
    """The original code stops only after this many frames."""

    def __init__(self, bands: int, most_r: int, masked: bool) -> None:
        super().__init__()
        self.bands = bands
        self.most_r = most_r
        self.masked = masked
        self.use_reference = False
        """Whether to run the reference implementation: ``step``, and PyTorch's recurrent layers."""
        self.register_buffer("reduction", torch.tensor(most_r))
        self.r = most_r
        """A copy of ``reduction`` that a GPU need not be asked for."""
        self.register_load_state_dict_post_hook(_read_r)  # type: ignore[no-untyped-call]

    def set_r(self, r: int) -> None:
        """Set how many frames a decoder step emits, up to ``most_r``."""
        if r != self.r:
            self.r = r
            self.reduction.fill_(r)

    @abstractmethod
    def encode(self, text: Tensor, lengths: Lengths, speakers: Tensor | None) -> Memory:
        """Encode ``text (batch, symbols)``, with embeddings ``speakers (batch, width)`` or none."""

    @abstractmethod
    def draw_noise(self, total_steps: int) -> NoiseByCell:
        """Draw the masks on the decoder's states, each ``(total_steps, width)``."""

    @abstractmethod
    def step(self, x: Tensor, memory: Memory, state: DecoderState, noise: NoiseByCell) -> Tensor:
        """Run one decoder step with PyTorch's modules, and update ``state``.

        It maps the prenet's output to what ``frames`` and ``stop`` read, both ``(batch, width)``.
        """

    @abstractmethod
    def decode(
        self, x: Tensor, memory: Memory, steps: PackedSteps, noise: NoiseByCell
    ) -> tuple[Tensor, Tensor]:
        """Do what ``step`` does for all packed steps at once. Also return the attention weights."""

    @abstractmethod
    def refine(self, mels: Tensor, steps: PackedSteps) -> Tensor:
        """Run the postnet on the decoder's packed ``(frames, bands)``."""

    def forward(
        self,
        text: Tensor,
        text_lengths: Lengths,
        mels: Tensor,
        lengths: Lengths,
        speakers: Tensor | None = None,
    ) -> SynthesizerOutput:
        """Run teacher forcing on ``text (batch, symbols)`` and ``mels (batch, frames, bands)``.

        If the lengths are tensors on the device, the pass depends on their values alone, and the
        outputs keep the inputs' padding.
        """
        r = self.r
        if not isinstance(text_lengths, Tensor):
            text = text[:, : max(text_lengths)]
        memory = self.encode(text, text_lengths, speakers)
        lengths = self.computed_lengths(lengths)
        most_frames = mels.shape[1] if self.masked else self.padded_length(mels.shape[1])
        most_steps = math.ceil(most_frames / r)
        steps = layouts.layout_for(layouts.divided(lengths, r), most_steps, mels.device)
        frames = layouts.layout_for(lengths, most_frames, mels.device)

        # Each step reads the last frame of the step before, and the first reads zeros.
        previous_frames = self.pad_mels(mels, steps.time * r)[:, r - 1 :: r]
        previous_frames = F.pad(previous_frames, (0, 0, 1, 0))
        x = self.prenet(steps.pack(previous_frames))
        decode = self.decode_step_by_step if self.use_reference else self.decode
        outputs, weights = decode(x, memory, steps, self.draw_noise(steps.frames))

        decoder_mels, stops = self._emit(outputs)
        decoder_mels = frames.pack(steps.pad(decoder_mels).flatten(1, 2))
        if stops is not None:
            stops = steps.pad(stops)
        postnet_mels = frames.pad(self.refine(decoder_mels, frames))
        return SynthesizerOutput(frames.pad(decoder_mels), postnet_mels, stops, steps.pad(weights))

    @torch.no_grad()
    def speak(
        self, text: Tensor, speaker: Tensor | None, most_frames: int
    ) -> tuple[SynthesizerOutput, bool]:
        """Speak one ``(symbols,)`` text, with the decoder's output fed back.

        Also return whether it stopped by itself, before ``most_frames``.
        """
        speakers = None if speaker is None else speaker[None]
        memory = self.encode(text[None], [len(text)], speakers)
        state = self._initial_state(memory)
        previous_frame = self.frames.weight.new_zeros(1, self.bands)
        emitted: list[Tensor] = []
        weights = []
        has_stopped = False
        while not has_stopped and len(emitted) * self.r < most_frames:
            may_stop = self.masked or len(emitted) * self.r > self.stops_after_frames
            output = self.step(self.prenet(previous_frame), memory, state, noise={})
            new_frames, stop = self._emit(output)
            previous_frame = new_frames[:, -1]
            emitted.append(new_frames[0])
            weights.append(state.weights)
            has_stopped = self._signals_end(new_frames, stop) and may_stop

        decoder_mels = torch.cat(emitted)
        postnet_mels = self.refine(
            decoder_mels, PackedSteps([len(decoder_mels)], decoder_mels.device)
        )
        attention = torch.stack(weights, 1)
        spoken = SynthesizerOutput(
            decoder_mels=decoder_mels[None],
            mels=postnet_mels[None],
            stops=None,
            attention=attention,
        )
        return spoken, has_stopped

    def _signals_end(self, new_frames: Tensor, stop: Tensor | None) -> bool:
        if stop is None:
            return bool(new_frames.max() < self.stop_threshold)
        return bool(stop > 0)

    def padded_length(self, longest: int) -> int:
        """Compute how many frames the original code gave a batch."""
        return round_up(longest, self.r)

    def computed_lengths(self, lengths: Lengths) -> Lengths:
        """Give the frames that are computed for each clip: with padding, unless it is masked."""
        return lengths if self.masked else layouts.as_the_longest(lengths, self.padded_length)

    def pad_mels(self, mels: Tensor, frames: int) -> Tensor:
        """Bring ``(batch, time, bands)`` to this many frames, with silence."""
        return F.pad(mels, (0, 0, 0, frames - mels.shape[1]), value=self.silence)

    def _emit(self, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Map the steps' outputs to frames ``(rows, r, bands)`` and stop logits ``(rows,)``."""
        weight = self._rows_for_r_frames(self.frames.weight)
        bias = None if self.frames.bias is None else self._rows_for_r_frames(self.frames.bias)
        # The first Tacotron's frames do not read the context, which comes last.
        frames = F.linear(outputs[:, : weight.shape[1]], weight, bias).view(-1, self.r, self.bands)
        stops = None if self.stop is None else self.stop(outputs)[:, 0]
        return frames, stops

    def _rows_for_r_frames(self, parameter: Tensor) -> Tensor:
        """Keep the first ``r`` frames of ``(bands * most_r, ...)``, as ``(r * bands, ...)``."""
        by_band = torch.unflatten(parameter, 0, (self.bands, -1))
        return by_band[:, : self.r].transpose(0, 1).flatten(0, 1)

    # The step-by-step decoder, which is the reference implementation and what ``speak`` uses.

    def decode_step_by_step(
        self, x: Tensor, memory: Memory, steps: PackedSteps, noise: NoiseByCell
    ) -> tuple[Tensor, Tensor]:
        """Do what ``decode`` does, by calling ``step`` on the padded batch."""
        state = self._initial_state(memory)
        masks = {name: steps.pad(noise[name].mask).unbind(1) for name in noise}
        outputs = []
        weights = []
        for t, step_input in enumerate(steps.pad(x).unbind(1)):
            step_noise = {name: replace(noise[name], mask=masks[name][t]) for name in noise}
            outputs.append(self.step(step_input, memory, state, step_noise))
            weights.append(state.weights)
        return steps.pack(torch.stack(outputs, 1)), steps.pack(torch.stack(weights, 1))

    def _initial_state(self, memory: Memory) -> DecoderState:
        context = torch.zeros_like(memory.values[:, 0])
        weights = self.frames.weight.new_zeros(memory.is_padding.shape)
        return DecoderState(context, weights, cumulative_weights=weights)

    def run_cell(self, name: str, x: Tensor, state: DecoderState, noise: NoiseByCell) -> Tensor:
        """Run one step of the PyTorch cell that has this name, and return its hidden state."""
        cell = self.get_submodule(name)
        assert isinstance(cell, nn.RNNCellBase)
        zeros = self.frames.weight.new_zeros(len(x), cell.hidden_size)
        previous = state.hidden.get(name, zeros)
        if isinstance(cell, nn.LSTMCell):
            previous_cell_state = state.cell_states.get(name, zeros)
            hidden, state.cell_states[name] = cell(x, (previous, previous_cell_state))
        else:
            hidden = cell(x, previous)
        if name in noise:
            hidden = noise[name].apply(noise[name].mask, hidden, previous.to(hidden.dtype))
        state.hidden[name] = hidden
        return state.hidden[name]

    def attend(self, query: Tensor, memory: Memory, state: DecoderState) -> Tensor:
        """Run one step of the attention, and return the new context."""
        state.weights = self.attention(query, memory, state.weights, state.cumulative_weights)
        state.cumulative_weights = state.cumulative_weights + state.weights
        context: Tensor = (state.weights[:, None] @ memory.values)[:, 0]
        state.context = context
        return context


def _read_r(model: Synthesizer, _incompatible_keys: object) -> None:
    model.r = int(model.reduction)
