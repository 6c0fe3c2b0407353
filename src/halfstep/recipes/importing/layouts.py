"""Telling the models of NVIDIA, fatchord and SV2TTS by their keys, and their sizes by shapes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from halfstep.data.features.mel_settings import PUBLISHED, MelSettings
from halfstep.data.text import symbols
from halfstep.data.text.symbols import Symbols
from halfstep.models.ge2e import SpeakerEncoderConfig
from halfstep.models.tacotron.tacotron1 import TacotronConfig
from halfstep.models.tacotron.tacotron2 import Tacotron2Config
from halfstep.models.wavernn.model import WaveRnnConfig
from halfstep.models.wavernn.outputs import MIXTURE_OUTPUTS
from halfstep.recipes.common import mels
from halfstep.recipes.common.options import MelOptions
from halfstep.recipes.importing import key_names
from halfstep.recipes.speaker_encoder import embedder
from halfstep.recipes.tacotron.description import Description as TacotronDescription
from halfstep.recipes.wavernn.description import Description as WaveRnnDescription
from halfstep.runtime.errors import UsageError

Weights = Mapping[str, Tensor]

NOT_A_WEIGHT = ""
"""In ``Layout.names``, marks an entry that halfstep keeps as a setting, such as the step."""

_EARLY_NVIDIA_SYMBOL_COUNT = 149
"""The size of the symbol table in NVIDIA's code before November 2018."""
_EARLY_NVIDIA_MELS = replace(PUBLISHED["nvidia"], high_hz=11025.0)
_EARLY_FATCHORD_STOP_THRESHOLD = -3.8
_LAST_FATCHORD_R = 2
_DEFAULT_RAW_BITS = 9


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What no checkpoint records, and so comes from the command line."""

    mel_options: MelOptions = field(default_factory=MelOptions)
    linear: bool = False
    """Whether a RAW vocoder was trained without mu-law."""
    symbols: tuple[str, ...] = ()
    has_fatchord_suffix: bool = False
    """Whether the file is named as fatchord's code does, which tells its WaveRNN from SV2TTS's."""

    def mel_settings(self, project_default: MelSettings, bands: int) -> MelSettings:
        """Give the original project's settings, as the flags and the weights' bands change them."""
        return mels.choose(replace(self.mel_options, bands=bands), project_default)

    def symbol_table(self, size: int) -> Symbols:
        """Give the symbols of ``--symbols``, or else the published table of this size."""
        table = self.symbols or symbols.PUBLISHED.get(size, ())
        if len(table) != size:
            raise UsageError(
                f"The model has {size} symbols, so its table was changed. Give it with --symbols "
                "FILE, as a JSON list in the model's order."
            )
        has_own_letters = any(symbol.isalpha() and not symbol.isascii() for symbol in table)
        return Symbols(table, language="other" if has_own_letters else "en")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a checkpoint was recognised as, and how it becomes one of halfstep's models."""

    recipe: str
    source: str
    """The original model, in words."""
    model: nn.Module
    """halfstep's model of the same sizes, with random weights."""
    files: dict[str, bytes]
    """The model folder's files, beside its weights and ``config.json``."""
    names: dict[str, str]
    """halfstep's name for each of the checkpoint's keys, or ``NOT_A_WEIGHT``."""
    extra_buffers: dict[str, Tensor] = field(default_factory=dict)
    """Entries of halfstep's state dict that the checkpoint lacks."""
    mel_settings: MelSettings | None = None
    """If the model has any."""
    assumes_mel_settings: bool = True
    """False if a file has given them."""
    usable_flags: tuple[str, ...] = ()
    """Which of ``--linear``, ``--symbols`` and ``--encoder`` apply."""
    notes: tuple[str, ...] = ()
    """Lines for the user."""


def recognise(weights: Weights, hints: Hints) -> Layout | None:
    """Give the layout of a state dict, or ``None`` if it is of no known model.

    It raises ``KeyError`` for a checkpoint that lacks a weight which tells a size.
    """
    if "decoder.decoder_rnn.weight_hh" in weights:
        return _tacotron2(weights, hints)
    if "decoder.res_rnn1.weight_hh" in weights:
        return _tacotron(weights, hints)
    if "upsample.resnet.conv_in.weight" in weights:
        return _wavernn(weights, hints)
    if "similarity_weight" in weights:
        return _speaker_encoder(weights)
    return None


def _renamed(weights: Weights, names: Mapping[str, str]) -> Weights:
    return {names[key]: weight for key, weight in weights.items()}


def layer_count(weights: Weights, prefix: str) -> int:
    """Count the distinct numbers that follow a prefix in the keys."""
    matches = (re.match(rf"{re.escape(prefix)}(\d+)", key) for key in weights)
    return len({match[1] for match in matches if match})


def _output_size(weights: Weights, layer: str) -> int:
    return len(weights[f"{layer}.weight"])


def _input_size(weights: Weights, layer: str) -> int:
    return weights[f"{layer}.weight"].shape[1]


def _tacotron2(original: Weights, hints: Hints) -> Layout:
    """Read NVIDIA's Tacotron 2."""
    names = key_names.translate(original, key_names.TACOTRON2)
    weights = _renamed(original, names)
    symbol_count, width = weights["embedding.weight"].shape
    prenet, bands = weights["prenet.layers.0.weight"].shape
    filters, _, taps = weights["attention.filters.weight"].shape
    is_early = symbol_count == _EARLY_NVIDIA_SYMBOL_COUNT
    config = Tacotron2Config(
        encoder=width,
        encoder_layers=layer_count(weights, "convolutions."),
        prenet=prenet,
        attention_rnn=weights["attention_rnn.weight_hh"].shape[1],
        decoder_rnn=weights["decoder_rnn.weight_hh"].shape[1],
        attention=_input_size(weights, "attention.score"),
        filters=filters,
        taps=taps,
        postnet=_output_size(weights, "postnet.0.conv"),
        postnet_layers=layer_count(weights, "postnet."),
        masked=False,
        unmasked_loss=is_early,
        decoder_drives_attention=weights["attention_rnn.weight_ih"].shape[1] != prenet + width,
    )
    settings = hints.mel_settings(_EARLY_NVIDIA_MELS if is_early else PUBLISHED["nvidia"], bands)
    description = TacotronDescription(config, settings, hints.symbol_table(symbol_count))
    return Layout(
        recipe="tacotron2",
        source="NVIDIA's Tacotron 2",
        model=description.make_model(),
        files=description.to_files(),
        names=names,
        extra_buffers={"reduction": torch.tensor(1)},
        mel_settings=settings,
        usable_flags=("--symbols",),
    )


def _tacotron(original: Weights, hints: Hints) -> Layout:
    """Read fatchord's Tacotron, or SV2TTS's, which has a stop layer."""
    names = key_names.translate(original, key_names.TACOTRON)
    weights = _renamed(original, names)
    symbol_count = _output_size(weights, "embedding")
    bands = _input_size(weights, "prenet.layers.0")
    is_sv2tts = "stop.weight" in weights
    config = _tacotron_config(weights, bands, is_sv2tts, has_decoder_r="decoder.r" in original)

    r = int(weights["r"]) if "r" in weights else config.most_r
    notes: tuple[str, ...] = ()
    if not 1 <= r <= config.most_r:
        r = min(_LAST_FATCHORD_R, config.most_r)
        notes = (f"It never recorded its r, so it gets fatchord's last, {_LAST_FATCHORD_R}.",)
    for key, name in names.items():
        if name in ("r", "step", "stop_threshold"):
            names[key] = NOT_A_WEIGHT

    settings = hints.mel_settings(PUBLISHED["sv2tts" if is_sv2tts else "fatchord"], bands)
    description = TacotronDescription(config, settings, hints.symbol_table(symbol_count))
    source = "SV2TTS's synthesizer" if is_sv2tts else "fatchord's Tacotron"
    return Layout(
        recipe="tacotron",
        source=f"{source}, r={r}",
        model=description.make_model(),
        files=description.to_files(),
        names=names,
        extra_buffers={"reduction": torch.tensor(r)},
        mel_settings=settings,
        usable_flags=("--symbols", "--encoder"),
        notes=notes,
    )


def _tacotron_config(
    weights: Weights, bands: int, is_sv2tts: bool, has_decoder_r: bool
) -> TacotronConfig:
    _, embedding = weights["embedding.weight"].shape
    max_r = _output_size(weights, "frames") // bands
    if "attention.filters.weight" in weights:
        filters, _, taps = weights["attention.filters.weight"].shape
    else:  # fatchord's first attention has no location term
        filters = 0
        taps = 1
    stop_threshold = float(weights.get("stop_threshold", _EARLY_FATCHORD_STOP_THRESHOLD))
    encoder_prenet = _prenet_sizes(weights, "encoder_prenet")
    encoder = _cbhg_sizes(weights, "encoder")
    encoder_outputs = 2 * encoder[-1]  # its GRU is bidirectional
    return TacotronConfig(
        embedding=embedding,
        encoder_prenet=encoder_prenet,
        encoder=encoder,
        highways=layer_count(weights, "encoder.highways."),
        speaker=_input_size(weights, "attention.key") - encoder_outputs,
        prenet=_prenet_sizes(weights, "prenet"),
        attention=_output_size(weights, "attention.key"),
        filters=filters,
        taps=taps,
        lstm=_output_size(weights, "merge"),
        most_r=max_r,
        postnet=_cbhg_sizes(weights, "postnet"),
        dropout_always=(is_sv2tts, is_sv2tts or not has_decoder_r),
        has_stop=is_sv2tts,
        stop_threshold=round(stop_threshold, 4),
        masked=False,
    )


def _prenet_sizes(weights: Weights, name: str) -> tuple[int, int]:
    return _output_size(weights, f"{name}.layers.0"), _output_size(weights, f"{name}.layers.1")


def _cbhg_sizes(weights: Weights, name: str) -> tuple[int, int, int, int]:
    kernels = layer_count(weights, f"{name}.bank.")
    channels = _output_size(weights, f"{name}.bank.0.conv")
    projection = _output_size(weights, f"{name}.first.conv")
    gru = weights[f"{name}.rnn.weight_hh_l0"].shape[1]
    return kernels, channels, projection, gru


def _wavernn(original: Weights, hints: Hints) -> Layout:
    """Read fatchord's WaveRNN, or SV2TTS's."""
    names = key_names.translate(original, key_names.WAVERNN)
    weights = _renamed(original, names)
    # The original numbers its upsampling filters 1, 3, 5, between layers that have no weights.
    filter_keys = [key for key, name in names.items() if name.startswith("conditioning.filters")]
    for number, key in enumerate(filter_keys):
        names[key] = f"conditioning.filters.{number}"
    if "step" in names:
        names["step"] = NOT_A_WEIGHT

    channels, bands, _ = weights["conditioning.conv_in.weight"].shape
    outputs, dense = weights["fc3.weight"].shape
    is_mixture = outputs == MIXTURE_OUTPUTS
    config = WaveRnnConfig(
        # A filter has 2 * factor + 1 taps.
        factors=tuple(original[key].shape[3] // 2 for key in filter_keys),
        mode="mol" if is_mixture else "raw",
        bits=_DEFAULT_RAW_BITS if is_mixture else outputs.bit_length() - 1,
        mu_law=not hints.linear,
        rnn=_output_size(weights, "embed"),
        dense=dense,
        channels=channels,
        blocks=layer_count(weights, "conditioning.blocks."),
        aux=_output_size(weights, "conditioning.conv_out"),
    )

    is_sv2tts = config.hop == PUBLISHED["sv2tts"].hop and not hints.has_fatchord_suffix
    settings = hints.mel_settings(PUBLISHED["sv2tts" if is_sv2tts else "fatchord"], bands)
    if settings.hop != config.hop:
        raise UsageError(
            f"The vocoder makes {config.hop} samples a frame, but the mel settings have a hop of "
            f"{settings.hop}. Give those that it was trained on: --features, --hop, --sample-rate."
        )
    description = WaveRnnDescription(config, settings, takes_raw_logs=True)
    project = "SV2TTS" if is_sv2tts else "fatchord"
    return Layout(
        recipe="wavernn",
        source=f"{project}'s WaveRNN, {config.mode.upper()}",
        model=description.make_model(),
        files=description.to_files(),
        names=names,
        mel_settings=settings,
        usable_flags=("--linear",),
    )


def _speaker_encoder(weights: Weights) -> Layout:
    """Read SV2TTS's speaker encoder, whose keys are halfstep's too."""
    embedding, hidden = weights["linear.weight"].shape
    layers = layer_count(weights, "lstm.weight_hh_l")
    config = SpeakerEncoderConfig(hidden=hidden, layers=layers, embedding=embedding)
    return Layout(
        recipe="speaker-encoder",
        source="the GE2E speaker encoder",
        model=embedder.make_model(config),
        files=embedder.config_files(config),
        names={key: key for key in weights},
    )
