"""A HiFi-GAN's sizes and mel settings: from its ``config.json``, or else from its weights."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from halfstep.data.features.mel_settings import PUBLISHED, MelSettings
from halfstep.data.text.textfile import read_lines
from halfstep.models.hifigan.discriminators import DiscriminatorConfig, Discriminators
from halfstep.models.hifigan.generator import GeneratorConfig
from halfstep.recipes.hifigan.description import Description
from halfstep.recipes.importing.layouts import Hints, Layout, Weights, layer_count
from halfstep.runtime.errors import UsageError, first_line

_CONFIG_FILE = "config.json"
_V1 = GeneratorConfig()
_PUBLISHED_DILATIONS = {
    (1, _V1.block_kernels): _V1.block_dilations,
    (2, (3, 5, 7)): ((1, 2), (2, 6), (3, 12)),
}
"""Those of V1 and V2, and of V3, by the type and the kernels of their blocks."""
_MAX_SIZE = 2**18
_MAX_FFT = 2**14


def recognise(path: Path, weights: Weights, hints: Hints) -> Layout:
    """Give the layout of what ``hifigan_files.read_pair`` has read from ``path``."""
    config_file = path.with_name(_CONFIG_FILE)
    bands = weights["generator.conv_pre.weight_v"].shape[1]
    generator = _generator_by_shapes(weights)
    is_configured = config_file.is_file()
    if is_configured:
        generator, settings = _read_config(config_file, generator)
        if hints.mel_settings(settings, settings.bands) != settings:
            raise UsageError(
                f"{config_file} has other mel settings than the flags give. Leave them out, or "
                "correct that file."
            )
        notes = [
            f"From {config_file}: {settings.sample_rate} Hz, hop {settings.hop}, {settings.bands} "
            f"bands from {settings.low_hz:g} to {settings.high_hz:g} Hz."
        ]
    else:
        generator = _with_published_dilations(generator, path)
        settings = hints.mel_settings(PUBLISHED["nvidia"], bands)
        notes = [
            f"There is no {_CONFIG_FILE} beside it, so the published dilations are assumed, and "
            f"upsampling by {' x '.join(map(str, generator.factors))}."
        ]
    _require_fitting_mels(generator, settings)

    has_discriminators = any(name.startswith("discriminators.") for name in weights)
    discriminators = _discriminators(weights) if has_discriminators else DiscriminatorConfig()
    description = Description(
        generator=generator, discriminators=discriminators, mels=settings, delay=settings.hop // 2
    )
    model = nn.ModuleDict({"generator": description.make_generator()})
    if has_discriminators:
        model["discriminators"] = Discriminators(discriminators)
    else:
        notes.append("No do_STEP file is beside it, so fine-tuning starts new discriminators.")
    _refuse_other_layers(path, weights, model)
    return Layout(
        recipe="hifigan",
        source="HiFi-GAN's generator" + (" and discriminators" if has_discriminators else ""),
        model=model,
        files=description.to_files(),
        names={name: name for name in weights},
        mel_settings=settings,
        assumes_mel_settings=not is_configured,
        notes=tuple(notes),
    )


def _generator_by_shapes(weights: Weights) -> GeneratorConfig:
    """Read all but the dilations. The factors are taken to be half of their kernels."""
    stages = layer_count(weights, "generator.ups.")
    kernels = tuple(weights[f"generator.ups.{stage}.weight_v"].shape[2] for stage in range(stages))
    is_paired = "generator.resblocks.0.convs1.0.bias" in weights
    first_conv = "convs1.0" if is_paired else "convs.0"
    blocks_per_stage = layer_count(weights, "generator.resblocks.") // max(stages, 1)
    return GeneratorConfig(
        channels=len(weights["generator.conv_pre.bias"]),
        factors=tuple(kernel // 2 for kernel in kernels),
        upsampling_kernels=kernels,
        block_type=1 if is_paired else 2,
        block_kernels=tuple(
            weights[f"generator.resblocks.{block}.{first_conv}.weight_v"].shape[2]
            for block in range(blocks_per_stage)
        ),
    )


def _with_published_dilations(generator: GeneratorConfig, path: Path) -> GeneratorConfig:
    dilations = _PUBLISHED_DILATIONS.get((generator.block_type, generator.block_kernels))
    if dilations is None:
        raise UsageError(
            f"{path} is none of HiFi-GAN's V1, V2 and V3, so its dilations cannot be told. Put its "
            f"{_CONFIG_FILE} beside it."
        )
    return replace(generator, block_dilations=dilations)


def _read_config(file: Path, by_shapes: GeneratorConfig) -> tuple[GeneratorConfig, MelSettings]:
    """Add what only the config knows to the generator's sizes, and give its mel settings."""
    try:
        config = json.loads("\n".join(read_lines(file, None)))
        # The original's blocks have this many convolutions, however many dilations are listed.
        used = 3 if by_shapes.block_type == 1 else 2
        generator = replace(
            by_shapes,
            factors=_sizes(config["upsample_rates"]),
            block_dilations=tuple(_sizes(row)[:used] for row in config["resblock_dilation_sizes"]),
        )
        listed = (
            config["upsample_initial_channel"],
            _sizes(config["upsample_kernel_sizes"]),
            _sizes(config["resblock_kernel_sizes"]),
        )
        settings = _mel_settings(config)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UsageError(
            f"{file} is not a config of HiFi-GAN ({cause}). Put the right one there, or take it "
            "away to have the published settings assumed."
        ) from None
    if listed != (by_shapes.channels, by_shapes.upsampling_kernels, by_shapes.block_kernels):
        raise UsageError(
            f"{file} describes another generator than the checkpoint beside it. Put the config "
            "that this one was trained with there."
        )
    return generator, settings


def _mel_settings(config: dict[str, Any]) -> MelSettings:
    keys = ("sampling_rate", "n_fft", "win_size", "hop_size", "num_mels")
    sample_rate, fft, window, hop, bands = _sizes([config[key] for key in keys])
    low_hz = float(config["fmin"])
    high_hz = float(config["fmax"] or sample_rate / 2)
    is_framed = hop <= window <= fft <= _MAX_FFT and fft % 2 == 0
    if not (is_framed and 0 <= low_hz < high_hz <= sample_rate):
        raise ValueError("its mel settings are impossible")
    return MelSettings(sample_rate, fft, window, hop, bands, low_hz, high_hz, scale="log")


def _sizes(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and 0 < value <= _MAX_SIZE for value in values):
        raise ValueError(f"{values!r:.60} are not sizes")
    return tuple(values)


def _require_fitting_mels(generator: GeneratorConfig, settings: MelSettings) -> None:
    if settings != replace(settings, scale="log", peak=None, preemphasis=0.0):
        raise UsageError(
            "The original HiFi-GAN is trained on plain log-mels, as --features nvidia has them. "
            "Leave out --features."
        )
    if generator.hop != settings.hop:
        raise UsageError(
            f"The generator makes {generator.hop} samples a frame, but the mel settings have a hop "
            f"of {settings.hop}. Put the {_CONFIG_FILE} that it was trained with beside it, or "
            "give --hop and --sample-rate."
        )


def _discriminators(weights: Weights) -> DiscriminatorConfig:
    """Read the widths. Strides and periods cannot be seen, and are taken to be the original's."""
    original = DiscriminatorConfig()
    period_layers = range(len(original.period_channels))
    scale_kernels = [
        weights[f"discriminators.msd.0.convs.{layer}.weight_orig"]
        for layer in range(len(original.scale_channels))
    ]
    scale_channels = tuple(len(kernel) for kernel in scale_kernels)
    inputs = (1, *scale_channels[:-1])
    return replace(
        original,
        period_channels=tuple(
            len(weights[f"discriminators.mpd.0.convs.{layer}.bias"]) for layer in period_layers
        ),
        scale_channels=scale_channels,
        scale_groups=tuple(
            max(count // kernel.shape[1], 1)
            for count, kernel in zip(inputs, scale_kernels, strict=True)
        ),
    )


def _refuse_other_layers(path: Path, weights: Weights, model: nn.Module) -> None:
    """Refuse a fork's model, which would give noise without the layers that it has added."""
    known = model.state_dict().keys()
    unknown = [name for name in weights if name not in known]
    if unknown:
        raise UsageError(
            f"{path} has weights that the original HiFi-GAN lacks, such as '{unknown[0]}', so it "
            "is of another model."
        )
