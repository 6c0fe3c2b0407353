"""The first Tacotron, with CBHG modules, as fatchord and SV2TTS have it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from halfstep.models.tacotron.attending import attend
from halfstep.models.tacotron.attention import Attention, Memory
from halfstep.models.tacotron.layers import Cbhg, Prenet
from halfstep.models.tacotron.synthesizer import State, Synthesizer
from halfstep.ops.dropout import Dropout
from halfstep.ops.recurrent.cells import Noise
from halfstep.ops.recurrent.chunked import recur
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import Steps

_LSTMS = ("first_rnn", "second_rnn")


@dataclass(frozen=True)
class TacotronConfig:
    """The defaults are fatchord's sizes. A CBHG's are its kernels, channels, projection and GRU."""

    embedding: int = 256
    encoder_prenet: tuple[int, int] = (256, 128)
    encoder: tuple[int, int, int, int] = (16, 128, 128, 128)
    highways: int = 4
    speaker: int = 0
    """The size of the embedding that conditions it. With one, the attention is SV2TTS's."""
    prenet: tuple[int, int] = (256, 128)
    attention: int = 256
    filters: int = 32
    """Without any, the attention is fatchord's first: a softmax with no location term."""
    taps: int = 31
    lstm: int = 512
    most_r: int = 20
    postnet: tuple[int, int, int, int] = (8, 128, 256, 128)
    dropout_always: tuple[bool, bool] = (False, True)
    """Whether the encoder's and the decoder's prenets drop out in evaluation mode."""
    has_stop: bool = True
    stop_threshold: float = -3.4
    masked: bool = True


class Tacotron(Synthesizer):
    silence, least_frames = -4.0, 10

    def __init__(self, shape: TacotronConfig, symbols: int, bands: int) -> None:
        super().__init__(bands, shape.most_r, shape.masked)
        self.shape, self.stop_threshold = shape, shape.stop_threshold
        self.embedding = nn.Embedding(symbols, shape.embedding)
        sizes = [shape.embedding, *shape.encoder_prenet]
        self.encoder_prenet = Prenet(sizes, True, shape.dropout_always[0])
        self.encoder = Cbhg(sizes[-1], *shape.encoder[:3], shape.highways, shape.encoder[3])
        memory = 2 * shape.encoder[3] + shape.speaker
        self.prenet = Prenet([bands, *shape.prenet], True, shape.dropout_always[1])
        self.attention_rnn = nn.GRUCell(memory + shape.prenet[1], shape.attention)
        self.attention = _attention(shape, memory)
        self.merge = nn.Linear(memory + shape.attention, shape.lstm)
        self.first_rnn, self.second_rnn = (nn.LSTMCell(shape.lstm, shape.lstm) for _ in _LSTMS)
        self.zoneout = Dropout(0.1)
        self.frames = nn.Linear(shape.lstm, bands * shape.most_r, bias=False)
        self.stop = nn.Linear(shape.lstm + memory, 1) if shape.has_stop else None
        self.postnet = Cbhg(bands, *shape.postnet[:3], shape.highways, shape.postnet[3])
        self.post_frames = nn.Linear(2 * shape.postnet[3], bands, bias=False)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)

    def padded_length(self, longest: int) -> int:
        return super().padded_length(longest + 1)

    def encode(self, text: Tensor, lengths: list[int], speakers: Tensor | None) -> Memory:
        steps = Steps(lengths if self.masked else [max(lengths)] * len(lengths), text.device)
        x = self.encoder(
            self.encoder_prenet(self.embedding(steps.pack(text))), steps, self.plain, self.masked
        )
        if speakers is not None:
            x = torch.cat([x, speakers.to(x.dtype).index_select(0, steps.owners)], 1)
        return self.attention.remember(steps.pad(x), lengths)

    def noises(self, frames: int) -> dict[str, Noise]:
        if not (self.training and self.zoneout.p):
            return {}
        ones = self.frames.weight.new_ones(()).expand(frames, self.shape.lstm)
        return {name: Noise((self.zoneout.mask(ones) == 0).to(ones), True) for name in _LSTMS}

    def step(self, x: Tensor, memory: Memory, state: State, noise: dict[str, Noise]) -> Tensor:
        last = self.context(memory, state)
        query = self.advance("attention_rnn", torch.cat([last, x], 1), state, noise)
        context = self.context(memory, state, query)
        x = self.merge(torch.cat([context, query], 1))
        for name in _LSTMS:
            x = x + self.advance(name, x, state, noise)
        return torch.cat([x, context], 1)

    def decode(
        self, x: Tensor, memory: Memory, steps: Steps, noise: dict[str, Noise]
    ) -> tuple[Tensor, Tensor]:
        """The attention never hears of the two LSTMs, which so run as layers of their own."""
        cell = Weights.of(self.attention_rnn)
        queries, contexts, weights = attend(
            self.attention, cell, x, memory, steps, None, context_first=True
        )
        x = self.merge(torch.cat([contexts, queries], 1))
        for name in _LSTMS:
            lstm = Weights.of(self.get_submodule(name))
            x = x + recur(lstm, lstm.project(x), steps, noise.get(name))
        return torch.cat([x, contexts], 1), weights

    def refine(self, rough: Tensor, steps: Steps) -> Tensor:
        mels: Tensor = self.post_frames(self.postnet(rough, steps, self.plain, self.masked))
        return mels


def _attention(shape: TacotronConfig, memory: int) -> Attention:
    sizes = shape.attention, memory, shape.attention, shape.filters, shape.taps
    if shape.speaker:
        padding = "masked" if shape.masked else "zero"
        return Attention(*sizes, ("cumulative",), ("query", "filters"), padding)  # type: ignore[arg-type]
    history, biased = (
        (("cumulative", "previous"), ("query", "location")) if shape.filters else ((), ())
    )
    return Attention(
        *sizes, history, biased, "masked" if shape.masked else "ignored", bool(history)
    )
