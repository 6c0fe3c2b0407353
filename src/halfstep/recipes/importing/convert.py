"""From a foreign checkpoint to a model folder."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.checkpoint import bundle, weights
from halfstep.checkpoint.codec import Tensors
from halfstep.data.features.mel_settings import MelSettings
from halfstep.data.text.textfile import read_lines
from halfstep.recipes import registry
from halfstep.recipes.common import mels
from halfstep.recipes.importing import layouts, reading
from halfstep.recipes.importing.layouts import Layout
from halfstep.recipes.importing.reading import Foreign
from halfstep.recipes.store import saved
from halfstep.recipes.store.config import RunConfig
from halfstep.recipes.tacotron.options import TacotronOptions
from halfstep.recipes.tacotron.synthesizer import encoder_of
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def convert(
    path: Path, out: Path, flag_values: Mapping[str, Any], linear: bool, symbols: Path | None
) -> list[str]:
    """Write the model folder, and give the lines of a report."""
    options = TacotronOptions(**flag_values)  # it has the mel settings and --encoder
    saved.require_new_folder(out)
    foreign, used = reading.read(path), list[MelSettings]()

    def settings(default: MelSettings, bands: int) -> MelSettings:
        used.append(mels.choose(replace(options, bands=bands), default))
        return used[0]

    try:
        layout = layouts.recognise(
            foreign.weights, layouts.Asked(settings, linear, _table(symbols), path.suffix == ".pyt")
        )
    except (KeyError, ValueError, IndexError) as error:
        raise UsageError(f"{path} is incomplete, or its model was changed: {error!r}.") from None
    if layout is None:
        raise UsageError(
            f"{path} is none of NVIDIA's Tacotron 2, fatchord's Tacotron and WaveRNN, and SV2TTS's "
            f"three models. Its first keys are: {', '.join(list(foreign.weights)[:3]) or 'none'}."
        )
    given = {
        "--linear": linear and layout.recipe != "wavernn",
        "--symbols": symbols and "tacotron" not in layout.recipe,
        "--encoder": options.encoder and layout.recipe != "tacotron",
        "A mel setting": not used and (options.features or options.sample_rate or options.hop),
    }
    if unused := next((flag for flag, is_unused in given.items() if is_unused), None):
        raise UsageError(f"{unused} means nothing for {layout.source}. Leave it out.")
    placed, unplaced = _place(foreign, layout, path)
    moments = dict(_moments(foreign, layout))
    step = int(foreign.weights["step"].flatten()[0]) if "step" in foreign.weights else foreign.step
    tensors = {"model": placed} | ({"optimizer": moments} if moments else {})
    with files.new_folder(out) as folder:
        bundle.write(folder, bundle.Bundle({"source": layout.source, "step": step}, tensors))
        stored = registry.options_for(layout.recipe, {"preset": "base"})
        RunConfig.of(folder, layout.recipe, stored, default_epochs=1, hardware={}).write()
        for name, content in layout.files.items():
            files.write_atomically(folder / name, content)
        if options.encoder and (encoder := encoder_of(folder, options)):
            for name, content in encoder.files(saved.ENCODER).items():
                files.write_atomically(folder / name, content)

    state = f"for {len(moments) // 3} parameters" if moments else "was not found, or does not fit"
    lines = [
        f"{out} holds {layout.source}, at step {step or 0}.",
        f"Optimizer state {state}.",
        *layout.notes,
    ]
    for known in used:
        lines.append(
            f"Checkpoints record no audio settings, so these are assumed: {known.sample_rate} Hz, "
            f"hop {known.hop}, {known.bands} bands, {known.scale} scale."
        )
    return [*lines, *(f"Could not place: {key}" for key in [*unplaced, *foreign.others])]


def _table(path: Path | None) -> tuple[str, ...]:
    if path is None:
        return ()
    try:
        table = json.loads("\n".join(read_lines(path)))
    except ValueError:
        table = None
    if not isinstance(table, list) or not all(isinstance(symbol, str) for symbol in table):
        raise UsageError(f'{path} is not a JSON list of symbols, such as ["_", "a", "b"].')
    return tuple(table)


def _place(foreign: Foreign, layout: Layout, path: Path) -> tuple[Tensors, list[str]]:
    """Our weights, and their keys that have no place among those."""
    fresh = weights.of(layout.model)
    placed = {
        k: v for k, v in fresh.items() if k.endswith("num_batches_tracked")
    }  # old torch's lack
    unplaced = [key for key, name in layout.names.items() if name and name not in fresh]
    known = ((name, foreign.weights[key]) for key, name in layout.names.items() if name in fresh)
    placed |= {name: value.clone(memory_format=torch.contiguous_format) for name, value in known}
    placed |= layout.settings
    if problem := weights.mismatch(layout.model, placed):
        raise UsageError(f"{path} looks like {layout.source}, but does not fit it: {problem}.")
    if bad := next((name for name, value in placed.items() if not value.isfinite().all()), None):
        raise UsageError(f"{path} has NaN or infinite weights, in '{bad}'. Take an earlier one.")
    return placed, unplaced


def _moments(foreign: Foreign, layout: Layout) -> Iterator[tuple[str, Tensor]]:
    """Adam's state, which knows its parameters by their order only."""
    try:
        numbers = [n for group in foreign.optimizer["param_groups"] for n in group["params"]]
        states: list[Any] = [foreign.optimizer["state"].get(number) for number in numbers]
    except (KeyError, TypeError, AttributeError):
        return
    keys = [key for key in foreign.weights if not key.endswith(_STATISTICS)]
    if len(keys) != len(states):  # counters are buffers in some versions, and parameters in others
        keys = [key for key in keys if layout.names[key]]
    pairs = [(key, state) for key, state in zip(keys, states, strict=False) if state]
    moments = ("exp_avg", "exp_avg_sq")
    shapes = (
        (getattr(s.get(m), "shape", None), foreign.weights[k].shape)
        for k, s in pairs
        for m in moments
    )
    if len(keys) == len(states) and all(found == wanted for found, wanted in shapes):
        for key, state in pairs:
            yield f"{layout.names[key]}/step", torch.tensor(float(state.get("step", 0)))
            yield from (
                (f"{layout.names[key]}/{m}", state[m].float().contiguous().clone()) for m in moments
            )
