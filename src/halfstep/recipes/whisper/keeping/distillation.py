"""The loss on windows: cross-entropy with the labels, and distillation from the teacher."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from halfstep.engine.loss import Loss
from halfstep.models.whisper import Draws, Whisper
from halfstep.recipes.whisper import inputs as plain
from halfstep.recipes.whisper.features import Waves
from halfstep.recipes.whisper.keeping.teacher import Teacher
from halfstep.recipes.whisper.keeping.windows import WindowBatch, most_previous_tokens
from halfstep.runtime import trees
from halfstep.runtime.cuda.fixed_shapes import FixedBatch, pad_to
from halfstep.runtime.cuda.shapes import fixed_count, fixed_rows, round_up
from halfstep.runtime.cuda.transfer import send

_TEMPERATURE = 1.5
_ENCODER_WEIGHT = 3.0
"""For each position, of which there are about 12 to a token."""

_FRAMES_PER_SECOND = 100
_PROMPT_AND_TIMESTAMPS = 8


@dataclass(frozen=True, kw_only=True)
class WindowInputs:
    """A batch's tensors, with its random draws."""

    audio: Tensor | Waves
    zeros_from: Tensor
    heard_positions: Tensor
    tokens: Tensor
    targets: Tensor
    weights: Tensor
    scored: Tensor
    """``(scored,)``: the decoder's flattened positions that have targets, and any that fill up."""
    count: Tensor
    """How many have targets."""
    taught_rows: Tensor | None
    """The rows that the teacher is run on. ``None`` is all of them."""
    taught: Tensor
    """The flattened positions, within those rows, that ``scored`` begins with."""
    draws: Draws

    def log_mels(self) -> Tensor:
        """Give ``(rows, bands, frames)``."""
        mels = self.audio if isinstance(self.audio, Tensor) else self.audio.log_mels()
        frames = torch.arange(mels.shape[2], device=mels.device)
        return mels.masked_fill(frames >= self.zeros_from[:, None, None], 0)


def loss(model: Whisper, batch: WindowBatch | WindowInputs, teacher: Teacher) -> Loss:
    """Sum the labels' cross-entropy, the divergence from the teacher and the encoders' distance."""
    inputs = batch if isinstance(batch, WindowInputs) else _exact_inputs(model, batch)
    mels = inputs.log_mels()
    logits, memory = model(mels, inputs.tokens, inputs.scored, inputs.draws, with_memory=True)
    logits = trees.widen(logits)
    targets = inputs.targets.flatten()[inputs.scored]
    label_weights, teacher_weights = inputs.weights.flatten(0, 1)[inputs.scored].unbind(1)
    total = (label_weights * F.cross_entropy(logits, targets, reduction="none")).sum()
    if not len(inputs.taught):
        return Loss(total, count=inputs.count)

    rows = slice(None) if inputs.taught_rows is None else inputs.taught_rows
    outputs = teacher.outputs(mels[rows], inputs.tokens[rows], inputs.taught, inputs.draws)
    its_logits, its_memory = trees.widen(outputs)
    count = len(its_logits)
    teacher_weights = teacher_weights[:count]
    total = total + (teacher_weights * _divergence(logits[:count], its_logits)).sum()
    # This has no gradient. Without it a first step's loss could be 0, and any rise an explosion.
    its_losses = F.cross_entropy(its_logits, targets[:count], reduction="none")
    total = total + (its_losses * (teacher_weights > 0)).sum()

    is_heard = inputs.draws.positions < inputs.heard_positions[rows, None]
    distances = _relative_distance(trees.widen(memory[rows]), its_memory)
    total = total + _ENCODER_WEIGHT * (distances * is_heard).sum()
    return Loss(total, count=inputs.count)


def fixed_shapes(model: Whisper, batch: WindowBatch) -> FixedBatch:
    """Make a batch's inputs in fixed shapes, which mostly follow from its rows and frames."""
    rows = fixed_rows(len(batch.token_counts))
    own_frames = plain.frames_of(batch.audio)
    frames = plain.fixed_frames(model, own_frames)
    usual_targets = plain.usual_tokens(frames) + _PROMPT_AND_TIMESTAMPS
    usual = round_up(usual_targets + most_previous_tokens(frames / _FRAMES_PER_SECOND), 8)
    positions = min(fixed_count(batch.tokens.shape[1], usual), model.config.max_target_positions)

    is_scored = _is_scored(batch, rows, positions).ravel()
    count = int(is_scored.sum())
    # The other positions have no weight.
    scored = np.argsort(~is_scored, kind="stable")[: fixed_count(count, rows * usual_targets)]
    draws, unused = model.fixed_draws(own_frames, frames)
    inputs = WindowInputs(
        audio=plain.padded(batch.audio, rows, frames),
        zeros_from=pad_to(batch.zeros_from, rows),
        heard_positions=pad_to(batch.heard_positions, rows),
        tokens=pad_to(batch.tokens, rows, positions),
        targets=pad_to(batch.targets, rows, positions),
        weights=pad_to(batch.weights, rows, positions),
        scored=torch.from_numpy(scored),
        count=torch.from_numpy(np.array(count)),
        taught_rows=None,
        taught=torch.from_numpy(scored),
        draws=draws,
    )
    return FixedBatch(inputs, unused)


def _exact_inputs(model: Whisper, batch: WindowBatch) -> WindowInputs:
    """Make a batch's inputs without padding them, on its device."""
    is_scored = _is_scored(batch, *batch.tokens.shape)
    needs_teacher = np.array(batch.needs_teacher)
    is_taught = is_scored & needs_teacher[:, None]
    scored = np.concatenate([np.flatnonzero(is_taught), np.flatnonzero(is_scored & ~is_taught)])
    inputs = WindowInputs(
        audio=batch.audio,
        zeros_from=batch.zeros_from,
        heard_positions=batch.heard_positions,
        tokens=batch.tokens,
        targets=batch.targets,
        weights=batch.weights,
        scored=torch.from_numpy(scored),
        count=torch.from_numpy(np.array(len(scored))),
        taught_rows=torch.from_numpy(np.flatnonzero(needs_teacher)),
        taught=torch.from_numpy(np.flatnonzero(is_scored[needs_teacher])),
        draws=model.draw(plain.frames_of(batch.audio)),
    )
    on_device: WindowInputs = trees.map_tensors(lambda x: send(x, batch.tokens.device), inputs)
    return on_device


def _is_scored(batch: WindowBatch, rows: int, positions: int) -> NDArray[np.bool_]:
    is_scored = np.zeros((rows, positions), bool)
    for row, (first, length) in enumerate(zip(batch.first_scored, batch.token_counts, strict=True)):
        is_scored[row, first:length] = True
    return is_scored


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    """Give each row's KL divergence, at a temperature that lets the runners-up count."""
    classes = min(logits.shape[1], wanted.shape[1])  # either may have added impossible ones
    found = (logits[:, :classes] / _TEMPERATURE).log_softmax(1)
    wanted = (wanted[:, :classes] / _TEMPERATURE).log_softmax(1)
    return _TEMPERATURE * F.kl_div(found, wanted, reduction="none", log_target=True).sum(1)


def _relative_distance(found: Tensor, wanted: Tensor) -> Tensor:
    """Give the squared distances along the last axis, over the squared norms of ``wanted``."""
    return (found - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-6)
