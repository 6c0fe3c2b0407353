"""Telling the models of NVIDIA, fatchord and SV2TTS by their keys, and their sizes by shapes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from halfstep.data.features.mel_settings import PUBLISHED, MelSettings
from halfstep.data.text import symbols
from halfstep.data.text.symbols import Symbols
from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig
from halfstep.models.tacotron.tacotron1 import TacotronConfig
from halfstep.models.tacotron.tacotron2 import Tacotron2Config
from halfstep.models.wavernn.model import WaveRnnConfig
from halfstep.models.wavernn.outputs import MIXTURE_OUTPUTS
from halfstep.recipes.speaker_encoder.encoder import FEATURES, shape_file
from halfstep.recipes.tacotron import voice
from halfstep.recipes.wavernn import vocoder
from halfstep.runtime.errors import UsageError

Weights = Mapping[str, Tensor]

_TACOTRON2 = r"""
    \.linear_layer                                 =
    ^encoder\.(convolutions\.\d+)\.0               = \1
    ^encoder\.(convolutions\.\d+)\.1               = \1.norm
    ^postnet\.convolutions\.(\d+)\.0               = postnet.\1
    ^postnet\.convolutions\.(\d+)\.1               = postnet.\1.norm
    ^encoder\.lstm                                 = encoder_rnn
    ^decoder\.                                     =
    ^attention_layer\.query_layer                  = attention.query
    ^attention_layer\.memory_layer                 = attention.key
    ^attention_layer\.v                            = attention.score
    ^attention_layer.*location_conv\.conv          = attention.filters
    ^attention_layer.*location_dense               = attention.location
    ^linear_projection                             = frames
    ^gate_layer                                    = stop
"""
_TACOTRON = r"""
    ^encoder\.embedding  = embedding
    ^encoder\.pre_net    = encoder_prenet
    ^encoder\.cbhg       = encoder
    ^encoder_proj        = attention.key
    ^decoder\.           =
    prenet\.fc1          = prenet.layers.0
    prenet\.fc2          = prenet.layers.1
    conv1d_bank          = bank
    bnorm                = norm
    conv_project1        = first
    conv_project2        = second
    pre_highway          = widen
    \.W1\.               = .value.
    \.W2\.               = .gate.
    ^attn_net\.conv      = attention.filters
    ^attn_net\.L         = attention.location
    ^attn_net\.W         = attention.query
    ^attn_net\.v         = attention.score
    ^attn_rnn            = attention_rnn
    ^rnn_input           = merge
    ^res_rnn1            = first_rnn
    ^res_rnn2            = second_rnn
    ^mel_proj            = frames
    ^stop_proj           = stop
    ^post_proj           = post_frames
"""
_WAVERNN = r"""
    ^upsample\.resnet\.layers     = conditioning.blocks
    ^upsample\.resnet             = conditioning
    batch_norm                    = norm
    ^upsample\.up_layers\.(\d+).* = conditioning.filters.\1
    ^I\.                          = embed.
"""


@dataclass(frozen=True)
class Asked:
    """What no checkpoint records."""

    mels: Callable[[MelSettings, int], MelSettings]
    """From the original project's settings, and the bands that the weights have."""
    linear: bool = False
    symbols: tuple[str, ...] = ()
    is_fatchords: bool = False
    """By the name of its file."""


@dataclass(frozen=True)
class Layout:
    recipe: str
    source: str
    model: nn.Module
    files: dict[str, bytes]
    names: dict[str, str]
    """Our name for each of their keys. It is empty for a key that has become a setting."""
    settings: dict[str, Tensor] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def recognise(weights: Weights, asked: Asked) -> Layout | None:
    """It raises ``KeyError`` for a checkpoint that lacks a weight which tells a size."""
    marks = {
        "decoder.decoder_rnn.weight_hh": _tacotron2,
        "decoder.res_rnn1.weight_hh": _tacotron,
        "upsample.resnet.conv_in.weight": _wavernn,
        "similarity_weight": _encoder,
    }
    return next((read(weights, asked) for mark, read in marks.items() if mark in weights), None)


def _renamed(weights: Weights, rules: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The names, and the weights under the new ones."""
    names = {key: key for key in weights}
    for rule in rules.strip().splitlines():
        pattern, replacement = map(str.strip, rule.split("="))
        names = {key: re.sub(pattern, replacement, name) for key, name in names.items()}
    return names, {names[key]: value for key, value in weights.items()}


def _count(weights: Weights, prefix: str) -> int:
    return len({found[1] for key in weights if (found := re.match(rf"{prefix}(\d+)", key))})


def _symbols(rows: int, asked: Asked) -> Symbols:
    table = asked.symbols or symbols.PUBLISHED.get(rows, ())
    if len(table) != rows:
        raise UsageError(
            f"The model has {rows} symbols, so its table was changed. Give it with --symbols FILE, "
            "as a JSON list in the model's order."
        )
    has_own_letters = any(symbol.isalpha() and not symbol.isascii() for symbol in table)
    return Symbols(table, "other" if has_own_letters else "en")


def _tacotron2(weights: Weights, asked: Asked) -> Layout:
    names, w = _renamed(weights, _TACOTRON2)
    (rows, width), (prenet, bands) = w["embedding.weight"].shape, w["prenet.layers.0.weight"].shape
    query, decoder = (w[f"{name}_rnn.weight_hh"].shape[1] for name in ("attention", "decoder"))
    filters, _, taps = w["attention.filters.weight"].shape
    shape = Tacotron2Config(
        *(width, _count(w, r"convolutions\."), prenet, query, decoder),
        *(w["attention.score.weight"].shape[1], filters, taps),
        *(len(w["postnet.0.conv.weight"]), _count(w, r"postnet\.")),
        masked=False,
        unmasked_loss=rows == 149,
        decoder_drives_attention=w["attention_rnn.weight_ih"].shape[1] != prenet + width,
    )
    settings = replace(PUBLISHED["nvidia"], high_hz=11025.0) if rows == 149 else PUBLISHED["nvidia"]
    described = voice.Description(shape, asked.mels(settings, bands), _symbols(rows, asked))
    own = {"reduction": torch.tensor(1)}
    return Layout(
        "tacotron2", "NVIDIA's Tacotron 2", described.model(), described.file(), names, own
    )


def _tacotron(weights: Weights, asked: Asked) -> Layout:
    names, w = _renamed(weights, _TACOTRON)

    def sizes(*keys: str) -> tuple[int, ...]:
        return tuple(len(w[f"{key}.weight"]) for key in keys)

    def cbhg(name: str) -> tuple[int, ...]:
        widths = sizes(f"{name}.bank.0.conv", f"{name}.first.conv")
        return _count(w, rf"{name}\.bank\."), *widths, w[f"{name}.rnn.weight_hh_l0"].shape[1]

    (rows, embedding), bands = w["embedding.weight"].shape, w["prenet.layers.0.weight"].shape[1]
    is_sv2tts, most_r = "stop.weight" in w, len(w["frames.weight"]) // bands
    filters, _, taps = (
        w["attention.filters.weight"].shape if "attention.filters.weight" in w else (0, 0, 1)
    )
    threshold = float(w["stop_threshold"]) if "stop_threshold" in w else -3.8
    shape = TacotronConfig(
        embedding,
        sizes("encoder_prenet.layers.0", "encoder_prenet.layers.1"),  # type: ignore[arg-type]
        cbhg("encoder"),  # type: ignore[arg-type]
        _count(w, r"encoder\.highways\."),
        w["attention.key.weight"].shape[1] - 2 * cbhg("encoder")[3],
        sizes("prenet.layers.0", "prenet.layers.1"),  # type: ignore[arg-type]
        *(len(w["attention.key.weight"]), filters, taps, len(w["merge.weight"]), most_r),
        postnet=cbhg("postnet"),  # type: ignore[arg-type]
        dropout_always=(is_sv2tts, is_sv2tts or "decoder.r" not in weights),
        has_stop=is_sv2tts,
        stop_threshold=round(threshold, 4),
        masked=False,
    )
    r, notes = int(w["r"]) if "r" in w else most_r, tuple[str, ...]()
    if not 1 <= r <= most_r:
        r, notes = min(2, most_r), ("It never recorded its r, so it gets fatchord's last, 2.",)
    names |= {key: "" for key, name in names.items() if name in ("r", "step", "stop_threshold")}
    settings = asked.mels(PUBLISHED["sv2tts" if is_sv2tts else "fatchord"], bands)
    described = voice.Description(shape, settings, _symbols(rows, asked))
    source = "SV2TTS's synthesizer" if is_sv2tts else "fatchord's Tacotron"
    own = {"reduction": torch.tensor(r)}
    return Layout(
        "tacotron", f"{source}, r={r}", described.model(), described.file(), names, own, notes
    )


def _wavernn(weights: Weights, asked: Asked) -> Layout:
    names, w = _renamed(weights, _WAVERNN)
    filters = [key for key, name in names.items() if name.startswith("conditioning.filters")]
    names |= {key: f"conditioning.filters.{at}" for at, key in enumerate(filters)}
    names |= {"step": ""} if "step" in names else {}
    (channels, bands, _), (outputs, dense) = (
        w["conditioning.conv_in.weight"].shape,
        w["fc3.weight"].shape,
    )
    shape = WaveRnnConfig(
        tuple(weights[key].shape[3] // 2 for key in filters),
        "mol" if outputs == MIXTURE_OUTPUTS else "raw",
        9 if outputs == MIXTURE_OUTPUTS else outputs.bit_length() - 1,
        not asked.linear,
        *(len(w["embed.weight"]), dense, channels, _count(w, r"conditioning\.blocks\.")),
        aux=len(w["conditioning.conv_out.weight"]),
    )
    is_sv2tts = shape.hop == PUBLISHED["sv2tts"].hop and not asked.is_fatchords
    project = "sv2tts" if is_sv2tts else "fatchord"
    if (settings := asked.mels(PUBLISHED[project], bands)).hop != shape.hop:
        raise UsageError(
            f"The vocoder makes {shape.hop} samples a frame, but the mel settings have a hop of "
            f"{settings.hop}. Give those that it was trained on: --features, --hop, --sample-rate."
        )
    described = vocoder.Description(shape, settings, takes_raw_logs=True)
    source = f"{'SV2TTS' if project == 'sv2tts' else project}'s WaveRNN, {shape.mode.upper()}"
    return Layout("wavernn", source, described.model(), described.file(), names)


def _encoder(weights: Weights, asked: Asked) -> Layout:
    (embedding, hidden), layers = (
        weights["linear.weight"].shape,
        _count(weights, r"lstm\.weight_hh_l"),
    )
    shape, names = SpeakerEncoderConfig(hidden, layers, embedding), {key: key for key in weights}
    model = SpeakerEncoder(shape, FEATURES.bands)
    return Layout("speaker-encoder", "the GE2E speaker encoder", model, shape_file(shape), names)
