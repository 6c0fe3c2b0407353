"""What a recipe hands to the training loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from halfstep.data.batching.loader import Examples
from halfstep.engine.step.micro_batches import SplitRule
from halfstep.engine.step.objective import ClipNorms
from halfstep.engine.step.optimizers import OneOrNamed
from halfstep.engine.step.runners import Losses
from halfstep.optim import schedules
from halfstep.runtime.cuda.fixed_shapes import FixShapes

Schedule = Callable[[int, int], float]


def warm_hold_decay(step: int, total: int) -> float:
    """Return the default factor on the learning rate at ``step`` of ``total``.

    It rises for 8% of the run (at most 5,000 steps), holds, and falls linearly over the last 60%.
    """
    return schedules.DEFAULT(step, total)


@dataclass(kw_only=True)
class Recipe:
    """All that ``fit`` needs to train a model. A recipe function builds one from ``Options``.

    Attributes:
        model: On ``options.device``, or on the host if it may be too large for that.
        optimizer: With its peak learning rates, from ``options.lr`` if that is set. Or several by
            name, as for ``Stepper``.
        loss: ``loss(model, batch)``, as for ``Stepper``: one for each optimizer.
        data: The training examples.
        evaluate: ``evaluate(model)`` gives scores on the validation data. It is called in
            evaluation mode without gradients, by every process.
        objective: The score that picks the best model and stops early. Lower is better.
        protected: Scores of the check for forgetting, such as ``general_wer``. What they lose
            from before the first step is added to the objective.
        schedule: ``schedule(step, total_steps)`` gives a factor on the learning rates. With several
            optimizers, it and ``clip_norm`` may each be a dict by name.
        batch_seconds: The default audio in one update.
        epochs: The default length of the run.
        clip_norm: The largest norm of the gradient.
        split: How a batch may be split, as for ``Stepper``.
        fixed_shapes: Pads a batch for a CUDA graph, as for ``Stepper``.
        transcribe: ``transcribe(model, samples, sample_rate)``, for ``halfstep transcribe``.
        alarm: ``alarm(scores, step, total_steps)`` gives a warning if a validation shows that the
            run only looks alive. It is logged once.
        validate_every_steps: The steps between validations, if that is more than an epoch.
        scores_first: Validate before the first step too, and report both scores at the end.
        prepare: ``prepare(model, step, total_steps)`` is called before each step, for whatever
            else follows a schedule. What it sets belongs in the model's state dict.
            ``--time-limit`` calls it for steps from all over the run, to time them.
        scheduled_buffers: The names of buffers in which ``prepare`` keeps a setting that has no
            meaningful mean. Checkpoints are averaged only if theirs are as at the run's end.
        unranked_steps: ``unranked_steps(total_steps)`` gives the length of a first stage, such as a
            GAN's without its discriminator. Its scores pick no best model and stop no run.
        illustrate: ``illustrate(model)`` gives PNG and WAV files by name, at each validation.
        files: Written to the run folder, by name: whatever the model needs beside its weights.
    """

    model: nn.Module
    optimizer: OneOrNamed
    loss: Losses
    data: Examples
    evaluate: Callable[[Any], Mapping[str, float]] | None = None
    objective: str = "loss"
    protected: Sequence[str] = ()
    schedule: Schedule | Mapping[str, Schedule] = warm_hold_decay
    batch_seconds: float = 60.0
    epochs: int = 10
    clip_norm: ClipNorms = 5.0
    split: SplitRule = "rows"
    fixed_shapes: FixShapes | None = None
    transcribe: Callable[[Any, NDArray[np.float32], int], str] | None = None
    alarm: Callable[[Mapping[str, float], int, int], str | None] | None = None
    validate_every_steps: int | None = None
    scores_first: bool = False
    prepare: Callable[[Any, int, int], None] | None = None
    scheduled_buffers: Sequence[str] = ()
    unranked_steps: Callable[[int], int] | None = None
    illustrate: Callable[[Any], Mapping[str, bytes]] | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    destination: torch.device | None = field(default=None, init=False)
    """The device of a model that waits on the host, since it fits there only in shards."""

    @property
    def device(self) -> torch.device:
        """The device that the model is trained on."""
        return self.destination or next(self.model.parameters()).device
