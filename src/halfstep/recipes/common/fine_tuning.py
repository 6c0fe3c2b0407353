"""What the fine-tuning recipes share: LoRA's rank, the optimizer, the run's length and setup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfstep.data.batching.loader import Examples
from halfstep.engine.loss import LossFunction
from halfstep.engine.recipe import Recipe
from halfstep.recipes.common import ctc
from halfstep.recipes.common.hugging_face import HfModel
from halfstep.recipes.common.options import LoraOptions
from halfstep.recipes.common.recogniser_scores import Validation
from halfstep.recipes.spec import GpuDefaults
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.fixed_shapes import FixShapes
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.system.console import warn

GPU_DEFAULTS = GpuDefaults(busy_seconds=160, least_updates=3000)

_CLIP_NORM = 1.0
_DEFAULT_LORA_RANK = 16
_BETAS = (0.9, 0.98)
_WEIGHT_DECAY = 0.01
_HEAD_LR_FACTOR = 10
_MAX_HEAD_LR = 2e-3

# The fewest and the most epochs.
_CPU_EPOCHS = (1, 10)
_GPU_EPOCHS = (3, 30)
_MIN_BATCH_SECONDS = 8
_MAX_BATCH_SECONDS = 640
# A tiny corpus gets smaller batches still, down to this, so that an epoch has several steps.
_MIN_STEPS_PER_EPOCH = 4
_TINY_BATCH_SECONDS = 5


def lora_rank(options: LoraOptions) -> int | None:
    """Give the adapters' rank, or ``None`` if all weights are to be trained."""
    if options.lora_rank:
        return options.lora_rank
    return _DEFAULT_LORA_RANK if options.lora else None


def head_lr(lr: float) -> float:
    """Give the learning rate of a CTC head, which learns faster than the rest, and never slower."""
    return max(min(_HEAD_LR_FACTOR * lr, _MAX_HEAD_LR), lr)


def warn_of_no_graphs(hf_model: HfModel) -> None:
    """Tell a GPU's user that the model gets no CUDA graphs."""
    if fast_paths.are_allowed(hf_model.device):
        kind = hf_model.config.model_type
        reason = f"this {kind} model runs transformers' forward pass, which has no fixed shapes"
        warn(fast_paths.fallback_message(GRAPHS.name, reason))


def make_optimizer(
    model: nn.Module, lr: float, head: Sequence[nn.Parameter] = (), head_lr: float = 0
) -> torch.optim.Optimizer:
    """Make AdamW for the trainable parameters, with a learning rate of its own for ``head``."""
    in_head = set(head)
    body = [p for p in model.parameters() if p.requires_grad and p not in in_head]
    matrices = [p for p in body if p.ndim > 1]
    biases_and_gains = [p for p in body if p.ndim <= 1]
    groups: list[dict[str, Any]] = [
        {"params": matrices},
        {"params": biases_and_gains, "weight_decay": 0.0},
        {"params": list(head), "lr": head_lr},
    ]
    groups = [group for group in groups if group["params"]]
    return torch.optim.AdamW(groups, lr=lr, betas=_BETAS, weight_decay=_WEIGHT_DECAY, fused=True)


@dataclass(frozen=True)
class RunSize:
    """The fields of a ``Recipe`` that give a run's default length and batch size."""

    epochs: int
    batch_seconds: float


def default_run_size(
    corpus_seconds: float,
    device: str | None,
    *,
    cpu_hours: float,
    gpu_hours: float,
    batch_seconds_at_an_hour: float,
) -> RunSize:
    """Choose the epochs and the batch size for a corpus.

    Args:
        corpus_seconds: The length of the training set.
        device: The run's.
        cpu_hours: About how much audio a run on a CPU goes through, over all its epochs.
        gpu_hours: The same for any other device.
        batch_seconds_at_an_hour: The batch size of a run that goes through one hour.
    """
    hours = cpu_hours if device == "cpu" else gpu_hours
    min_epochs, max_epochs = _CPU_EPOCHS if device == "cpu" else _GPU_EPOCHS
    epochs = round(3600 * hours / corpus_seconds)
    epochs = min(max(epochs, min_epochs), max_epochs)

    # Many small updates teach more than few large ones, until there are some thousands.
    batch_seconds = batch_seconds_at_an_hour * (epochs * corpus_seconds / 3600) ** 0.5
    batch_seconds = min(max(batch_seconds, _MIN_BATCH_SECONDS), _MAX_BATCH_SECONDS)
    corpus_limit = max(corpus_seconds / _MIN_STEPS_PER_EPOCH, _TINY_BATCH_SECONDS)
    return RunSize(epochs=epochs, batch_seconds=float(round(min(batch_seconds, corpus_limit))))


def make_recipe(
    model: nn.Module,
    *,
    optimizer: torch.optim.Optimizer,
    loss: LossFunction,
    fixed_shapes: FixShapes | None,
    data: Examples,
    validation: Validation,
    run_size: RunSize,
    files: Mapping[str, bytes],
    has_blank: bool,
) -> Recipe:
    """Set up a fine-tuning run. A model that ``has_blank`` gets an alarm if it emits no more."""
    return Recipe(
        model=model.train(),
        optimizer=optimizer,
        loss=loss,
        fixed_shapes=fixed_shapes,
        data=data,
        evaluate=validation.evaluate,
        illustrate=validation.illustrate,
        objective=validation.objective,
        protected=validation.protected,
        batch_seconds=run_size.batch_seconds,
        epochs=run_size.epochs,
        clip_norm=_CLIP_NORM,
        alarm=ctc.blank_alarm if has_blank else None,
        scores_first=True,
        files=files,
    )
