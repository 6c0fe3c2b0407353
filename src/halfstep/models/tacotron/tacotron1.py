"""The first Tacotron, with CBHG modules, as fatchord and SV2TTS have it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from halfstep.models.tacotron import layouts
from halfstep.models.tacotron.attention import Attention, Memory
from halfstep.models.tacotron.layers import Cbhg, CbhgSizes, Prenet
from halfstep.models.tacotron.synthesizer import DecoderState, NoiseByCell, Synthesizer
from halfstep.ops.attention_rnn.operands import Padding
from halfstep.ops.dropout import Dropout
from halfstep.ops.lengths import Lengths
from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import PackedSteps

_LSTMS = ("first_rnn", "second_rnn")


@dataclass(frozen=True)
class TacotronConfig:
    """The sizes and the variant of a Tacotron. The defaults are fatchord's sizes."""

    embedding: int = 256
    encoder_prenet: tuple[int, int] = (256, 128)
    encoder: tuple[int, int, int, int] = (16, 128, 128, 128)
    """The encoder's CBHG: its kernels, channels, projection and GRU."""
    highways: int = 4
    speaker: int = 0
    """The size of the embedding that conditions it. With one, the attention is SV2TTS's."""
    prenet: tuple[int, int] = (256, 128)
    attention: int = 256
    """The width of the attention, and of the GRU that makes its queries."""
    filters: int = 32
    """Location filters. Without any, the attention is fatchord's first: a plain softmax."""
    taps: int = 31
    lstm: int = 512
    most_r: int = 20
    """The most frames that a decoder step can emit."""
    postnet: tuple[int, int, int, int] = (8, 128, 256, 128)
    """The postnet's CBHG, as ``encoder``."""
    dropout_always: tuple[bool, bool] = (False, True)
    """Whether the encoder's and the decoder's prenets drop out in evaluation mode."""
    has_stop: bool = True
    """Whether a layer predicts the end. Without one, speech ends below ``stop_threshold``."""
    stop_threshold: float = -3.4
    masked: bool = True
    """Whether padding is left out, or computed as the original code did."""


class Tacotron(Synthesizer):
    """A CBHG encoder, an attending GRU, two residual LSTMs with zoneout, and a CBHG postnet."""

    silence = -4.0
    stops_after_frames = 10

    fixed_dropout = ("zoneout",)

    def __init__(self, config: TacotronConfig, symbols: int, bands: int) -> None:
        super().__init__(bands, most_r=config.most_r, masked=config.masked)
        self.config = config
        self.stop_threshold = config.stop_threshold
        encoder_sizes = CbhgSizes(*config.encoder)
        postnet_sizes = CbhgSizes(*config.postnet)
        encoder_always_drops, decoder_always_drops = config.dropout_always
        memory_width = 2 * encoder_sizes.rnn + config.speaker

        self.embedding = nn.Embedding(symbols, config.embedding)
        self.encoder_prenet = Prenet(
            [config.embedding, *config.encoder_prenet], bias=True, always_drops=encoder_always_drops
        )
        self.encoder = Cbhg(config.encoder_prenet[-1], encoder_sizes, config.highways)

        self.prenet = Prenet([bands, *config.prenet], bias=True, always_drops=decoder_always_drops)
        self.attention_rnn = nn.GRUCell(memory_width + config.prenet[1], config.attention)
        self.attention = _make_attention(config, memory_width)
        self.merge = nn.Linear(memory_width + config.attention, config.lstm)
        self.first_rnn = nn.LSTMCell(config.lstm, config.lstm)
        self.second_rnn = nn.LSTMCell(config.lstm, config.lstm)
        self.zoneout = Dropout(0.1)
        self.frames = nn.Linear(config.lstm, bands * config.most_r, bias=False)
        self.stop = nn.Linear(config.lstm + memory_width, 1) if config.has_stop else None

        self.postnet = Cbhg(bands, postnet_sizes, config.highways)
        self.post_frames = nn.Linear(2 * postnet_sizes.rnn, bands, bias=False)

        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)

    def padded_length(self, longest: int) -> int:
        """Compute how many frames the original code gave a batch: at least one is padding."""
        return super().padded_length(longest + 1)

    def encode(self, text: Tensor, lengths: Lengths, speakers: Tensor | None) -> Memory:
        """Encode ``text (batch, symbols)``, and put the speaker's embedding beside each symbol."""
        computed_lengths = lengths if self.masked else layouts.as_the_longest(lengths)
        steps = layouts.layout_for(computed_lengths, text.shape[1], text.device)
        x = self.encoder_prenet(self.embedding(steps.pack(text)))
        x = self.encoder(x, steps, self.use_reference, self.masked)
        if speakers is not None:
            x = torch.cat([x, layouts.repeated(speakers.to(x.dtype), steps)], 1)
        return self.attention.make_memory(steps.pad(x), lengths)

    def draw_noise(self, total_steps: int) -> NoiseByCell:
        """Draw zoneout's masks for both LSTMs."""
        if not self.training or not self.zoneout.p:
            return {}
        ones = self.frames.weight.new_ones(()).expand(total_steps, self.config.lstm)
        noise = {}
        for name in _LSTMS:
            keeps_previous = (self.zoneout.draw_mask(ones) == 0).to(ones)
            noise[name] = StateNoise(keeps_previous, is_zoneout=True)
        return noise

    def step(self, x: Tensor, memory: Memory, state: DecoderState, noise: NoiseByCell) -> Tensor:
        """Run one decoder step: ``(batch, prenet)`` to ``(batch, lstm + memory width)``."""
        query = self.run_cell("attention_rnn", torch.cat([state.context, x], 1), state, noise)
        context = self.attend(query, memory, state)
        x = self.merge(torch.cat([context, query], 1))
        for name in _LSTMS:
            x = x + self.run_cell(name, x, state, noise)
        return torch.cat([x, context], 1)

    def decode(
        self, x: Tensor, memory: Memory, steps: PackedSteps, noise: NoiseByCell
    ) -> tuple[Tensor, Tensor]:
        """Run all decoder steps. The LSTMs never feed the attention, so they run as layers."""
        queries, contexts, weights = self.attention.unroll(
            Weights.of(self.attention_rnn), x, memory, steps, noise=None, context_first=True
        )
        x = self.merge(torch.cat([contexts, queries], 1))
        for name in _LSTMS:
            x = x + layouts.run_lstm(self.get_submodule(name), x, steps, noise.get(name))
        return torch.cat([x, contexts], 1), weights

    def refine(self, mels: Tensor, steps: PackedSteps) -> Tensor:
        """Run the postnet on packed ``(frames, bands)``."""
        refined: Tensor = self.post_frames(
            self.postnet(mels, steps, self.use_reference, self.masked)
        )
        return refined


def _make_attention(config: TacotronConfig, memory_width: int) -> Attention:
    """Build the attention of the code base that the config describes."""
    history: tuple[str, ...]
    biased: tuple[str, ...]
    original_padding: Padding
    if config.speaker:  # SV2TTS's
        history = ("cumulative",)
        biased = ("query", "filters")
        original_padding = "zero"
        sigmoid = False
    elif config.filters:  # fatchord's
        history = ("cumulative", "previous")
        biased = ("query", "location")
        original_padding = "ignored"
        sigmoid = True
    else:  # fatchord's first, with no location term
        history = ()
        biased = ()
        original_padding = "ignored"
        sigmoid = False
    return Attention(
        query_width=config.attention,
        memory_width=memory_width,
        width=config.attention,
        filters=config.filters,
        taps=config.taps,
        history=history,
        biased=biased,
        padding="masked" if config.masked else original_padding,
        sigmoid=sigmoid,
    )
