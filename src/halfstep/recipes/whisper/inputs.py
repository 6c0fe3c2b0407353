"""All that Whisper's loss reads, as tensors: of a batch's own sizes, or of fixed shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from halfstep.models.whisper import Draws, Whisper
from halfstep.recipes.whisper.clips import Batch
from halfstep.recipes.whisper.features import SILENT_FRAMES, Waves
from halfstep.recipes.whisper.prompt import LANGUAGE_POSITION, TASK_POSITION
from halfstep.runtime import trees
from halfstep.runtime.cuda.fixed_shapes import FixedBatch, pad_to
from halfstep.runtime.cuda.shapes import fixed_count, fixed_length, fixed_rows, round_up
from halfstep.runtime.cuda.transfer import send

# Few batches of English have a text of more than 5 tokens a second, plus 8.
_FRAMES_PER_TOKEN = 20
_SPARE_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A batch with its prompt and its random draws."""

    audio: Tensor | Waves
    prompt: Tensor
    """``(tokens,)``, or ``(rows, tokens)`` if the rows have languages or tasks of their own."""
    labels: Tensor
    """``(rows, tokens)``"""
    scored: Tensor
    """``(scored,)``: which of the decoder's flattened positions predict a label."""
    is_filler: Tensor
    """``(scored,)``: which of them do not, and only fill the shape."""
    draws: Draws

    def log_mels(self) -> Tensor:
        """Give ``(rows, bands, frames)``."""
        return self.audio if isinstance(self.audio, Tensor) else self.audio.log_mels()


def exact_inputs(model: Whisper, batch: Batch, prompt: Sequence[int]) -> Inputs:
    """Make a batch's inputs without padding them, on its device."""
    rows, tokens = batch.labels.shape
    scored = np.flatnonzero(_is_scored(batch, rows, tokens, len(prompt)))
    inputs = Inputs(
        audio=batch.audio,
        prompt=_prompts(batch, rows, prompt),
        labels=batch.labels,
        scored=torch.from_numpy(scored),
        is_filler=torch.zeros(len(scored), dtype=torch.bool),
        draws=model.draw(frames_of(batch.audio)),
    )
    on_device: Inputs = trees.map_tensors(lambda x: send(x, batch.labels.device), inputs)
    return on_device


def fixed_shapes(model: Whisper, batch: Batch, prompt: Sequence[int]) -> FixedBatch:
    """Make a batch's inputs in fixed shapes, which mostly follow from its rows and frames."""
    rows = fixed_rows(len(batch.label_lengths))
    own_frames = frames_of(batch.audio)
    frames = fixed_frames(model, own_frames)
    most_tokens = model.config.max_target_positions - len(prompt) + 1
    tokens = min(fixed_count(batch.labels.shape[1], usual_tokens(frames)), most_tokens)

    is_unscored = ~_is_scored(batch, rows, tokens, len(prompt)).ravel()
    scored_per_row = tokens + 1 if batch.language_tokens else tokens
    scored = np.argsort(is_unscored, kind="stable")[: rows * scored_per_row]
    draws, unused = model.fixed_draws(own_frames, frames)
    inputs = Inputs(
        audio=padded(batch.audio, rows, frames),
        prompt=_prompts(batch, rows, prompt),
        labels=pad_to(batch.labels, rows, tokens),
        scored=torch.from_numpy(scored),
        is_filler=torch.from_numpy(is_unscored[scored]),
        draws=draws,
    )
    return FixedBatch(inputs, unused)


def fixed_frames(model: Whisper, frames: int) -> int:
    """Round a batch's frames up to one of few sizes."""
    return min(fixed_length(frames - SILENT_FRAMES, 2) + SILENT_FRAMES, model.window_frames)


def usual_tokens(frames: int) -> int:
    """Give a number of tokens that holds the text of most clips of this many frames."""
    return round_up(frames // _FRAMES_PER_TOKEN + _SPARE_TOKENS, _SPARE_TOKENS)


def _prompts(batch: Batch, rows: int, prompt: Sequence[int]) -> Tensor:
    if not batch.language_tokens and not batch.task_tokens:
        return torch.from_numpy(np.array(prompt))
    prompts = np.tile(prompt, (rows, 1))
    if batch.language_tokens:
        prompts[: len(batch.language_tokens), LANGUAGE_POSITION] = batch.language_tokens
    if batch.task_tokens:
        prompts[: len(batch.task_tokens), TASK_POSITION] = batch.task_tokens
    return torch.from_numpy(prompts)


def _is_scored(batch: Batch, rows: int, tokens: int, prompt_length: int) -> NDArray[np.bool_]:
    """Tell which of the decoder's ``(rows, positions)`` predict a real label.

    A row's own language is one too, since the model will have to detect it.
    """
    label_lengths = batch.label_lengths + [0] * (rows - len(batch.label_lengths))
    # Each position predicts the next token, so the prompt's last predicts the label at index 0.
    label_indices = np.arange(1 - prompt_length, tokens)
    is_scored: NDArray[np.bool_] = label_indices < np.array(label_lengths)[:, None]
    is_scored &= label_indices >= 0
    if batch.language_tokens:
        is_scored[: len(batch.language_tokens), LANGUAGE_POSITION - 1] = True
    return is_scored


def frames_of(audio: Tensor | Waves) -> int:
    """Count the frames of a batch's log-mels."""
    return audio.shape[2] if isinstance(audio, Tensor) else audio.frames


def padded(audio: Tensor | Waves, rows: int, frames: int) -> Tensor | Waves:
    """Add rows, and frames of silence."""
    if isinstance(audio, Waves):
        return audio.padded(rows, frames)
    with_more_silence = F.pad(audio, (0, frames - audio.shape[2]), mode="replicate")
    return pad_to(with_more_silence, rows)
