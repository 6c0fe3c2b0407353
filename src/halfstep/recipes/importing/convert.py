"""From another project's checkpoint to a model folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from halfstep.checkpoint import bundle, weights
from halfstep.checkpoint.codec import Tensors
from halfstep.data.text.textfile import read_lines
from halfstep.recipes.importing import (
    adam_state,
    hifigan_files,
    hifigan_layout,
    layouts,
    model_folder,
    reading,
)
from halfstep.recipes.importing.layouts import NOT_A_WEIGHT, Hints, Layout
from halfstep.recipes.importing.reading import ForeignCheckpoint
from halfstep.recipes.store import saved
from halfstep.recipes.tacotron import speakers
from halfstep.recipes.tacotron.options import TacotronOptions
from halfstep.recipes.vits.piper import importing as piper_importing
from halfstep.recipes.vits.piper import sources as piper_sources
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files


def convert(
    path: Path, out: Path, flag_values: Mapping[str, Any], linear: bool, symbols: Path | None
) -> list[str]:
    """Write the model folder, and give the lines of a report.

    Args:
        path: The checkpoint.
        out: The new folder.
        flag_values: The mel flags, ``--encoder`` and ``--encoding``, by field name.
        linear: The value of ``--linear``.
        symbols: The value of ``--symbols``.
    """
    if piper_sources.is_source(path):
        if linear or any(flag_values.values()):
            raise UsageError("A Piper voice has its own settings. Give only --out and --symbols.")
        return piper_importing.convert(path, out, symbols)
    options = TacotronOptions(**flag_values)  # it has all of those flags
    saved.require_new_folder(out)
    checkpoint = reading.read(path)
    hints = Hints(
        mel_options=options,
        linear=linear,
        symbols=_read_symbols(symbols, options.encoding) if symbols else (),
        has_fatchord_suffix=path.suffix == ".pyt",
    )
    is_hifigan = hifigan_files.is_one(checkpoint)
    if is_hifigan:
        checkpoint = hifigan_files.read_pair(path, checkpoint)
    layout = _recognise(path, checkpoint, hints, is_hifigan)
    _refuse_unusable_flags(layout, options, linear, symbols)

    tensors = {"model": _convert_weights(path, checkpoint, layout)}
    optimizer_state = adam_state.convert(checkpoint, layout)
    if optimizer_state:
        tensors["optimizer"] = optimizer_state
    state = {"source": layout.source, "step": _step_of(checkpoint)}
    with files.new_folder(out) as folder:
        model_folder.write(folder, layout.recipe, bundle.Bundle(state, tensors), layout.files)
        if options.encoder:
            _add_encoder(folder, options)
    return _report(out, checkpoint, layout, optimizer_state)


def _read_symbols(path: Path, encoding: str | None) -> tuple[str, ...]:
    try:
        table = json.loads("\n".join(read_lines(path, encoding)))
    except ValueError:
        table = None
    if not isinstance(table, list) or not all(isinstance(symbol, str) for symbol in table):
        raise UsageError(f'{path} is not a JSON list of symbols, such as ["_", "a", "b"].')
    return tuple(table)


def _recognise(path: Path, checkpoint: ForeignCheckpoint, hints: Hints, is_hifigan: bool) -> Layout:
    try:
        if is_hifigan:
            return hifigan_layout.recognise(path, checkpoint.weights, hints)
        layout = layouts.recognise(checkpoint.weights, hints)
    except (KeyError, ValueError, IndexError) as error:
        raise UsageError(f"{path} is incomplete, or its model was changed: {error!r}.") from None
    if layout is None:
        first_keys = ", ".join(list(checkpoint.weights)[:3]) or "none"
        raise UsageError(
            f"{path} is none of NVIDIA's Tacotron 2, fatchord's Tacotron and WaveRNN, SV2TTS's "
            f"three models, and HiFi-GAN. Its first keys are: {first_keys}."
        )
    return layout


def _refuse_unusable_flags(
    layout: Layout, options: TacotronOptions, linear: bool, symbols: Path | None
) -> None:
    values = {"--linear": linear, "--symbols": symbols, "--encoder": options.encoder}
    for flag, value in values.items():
        if value and flag not in layout.usable_flags:
            raise UsageError(f"{flag} means nothing for {layout.source}. Leave it out.")
    if layout.mel_settings is None and (options.features or options.sample_rate or options.hop):
        raise UsageError(f"A mel setting means nothing for {layout.source}. Leave it out.")


def _convert_weights(path: Path, checkpoint: ForeignCheckpoint, layout: Layout) -> Tensors:
    """Give the state dict of halfstep's model, which must be complete and finite."""
    initial = weights.host_copies(layout.model)
    # Checkpoints of old PyTorch versions lack these counters.
    converted = {name: initial[name] for name in initial if name.endswith("num_batches_tracked")}
    for key, name in layout.names.items():
        if name in initial:
            converted[name] = checkpoint.weights[key].clone(memory_format=torch.contiguous_format)
    converted |= layout.extra_buffers

    problem = weights.mismatch(layout.model, converted)
    if problem:
        raise UsageError(f"{path} looks like {layout.source}, but does not fit it: {problem}.")
    for name, weight in converted.items():
        if not weight.isfinite().all():
            raise UsageError(
                f"{path} has NaN or infinite weights, in '{name}'. Take an earlier one."
            )
    return converted


def _step_of(checkpoint: ForeignCheckpoint) -> int | None:
    """Give the training step, which fatchord's and SV2TTS's models keep among their weights."""
    if "step" in checkpoint.weights:
        return int(checkpoint.weights["step"].flatten()[0])
    return checkpoint.step


def _add_encoder(folder: Path, options: TacotronOptions) -> None:
    """Copy the model in ``--encoder`` into a synthesizer's folder, or refuse it if it is unfit."""
    embedder = speakers.load_embedder(folder, options)
    assert embedder is not None
    for name, content in embedder.to_files(saved.ENCODER).items():
        files.write_atomically(folder / name, content)


def _report(
    out: Path, checkpoint: ForeignCheckpoint, layout: Layout, optimizer_state: Tensors
) -> list[str]:
    """Say what was imported, what was assumed, and what was left behind."""
    lines = [f"{out} holds {layout.source}, at step {_step_of(checkpoint) or 0}."]
    if optimizer_state:
        count = adam_state.parameter_count(optimizer_state)
        lines.append(f"Optimizer state for {count} parameters.")
    else:
        lines.append("Optimizer state was not found, or does not fit.")
    lines += layout.notes

    settings = layout.mel_settings
    if settings and layout.assumes_mel_settings:
        lines.append(
            "Checkpoints record no audio settings, so these are assumed: "
            f"{settings.sample_rate} Hz, hop {settings.hop}, {settings.bands} bands, "
            f"{settings.scale} scale."
        )

    known_names = {NOT_A_WEIGHT, *layout.model.state_dict()}
    unknown_keys = [key for key, name in layout.names.items() if name not in known_names]
    for key in [*unknown_keys, *checkpoint.other_keys]:
        lines.append(f"Could not place: {key}")
    return lines
