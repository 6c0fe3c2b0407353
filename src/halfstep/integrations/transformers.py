"""The Hugging Face ``Trainer`` and ``Seq2SeqTrainer``, with halfstep's forward and backward pass.

The Trainer's own ``training_step`` computes the loss, so its scaling for gradient accumulation is
whatever the installed version does. Only its call of ``accelerator.backward`` is taken over.
"""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from halfstep.engine.step.micro_batches import SplitRule
from halfstep.integrations import requirements, trainer_settings
from halfstep.integrations.backward import GuardedBackward, accumulate
from halfstep.integrations.evaluation import evaluating, numerics_for
from halfstep.integrations.example_names import ExampleFinder
from halfstep.integrations.shadowing import shadowed
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import extras
from halfstep.runtime.system.console import warn

if TYPE_CHECKING:
    import transformers
else:
    _PACKAGES = "transformers>=4.46 accelerate"
    extras.require("accelerate", "halfstep's Trainer", _PACKAGES)
    transformers = extras.require("transformers", "halfstep's Trainer", _PACKAGES)

__all__ = ["Seq2SeqTrainer", "Trainer"]

STATE_FILE = "halfstep.json"
"""halfstep's state, in each of the Trainer's checkpoint folders."""

_IGNORED_LABEL = -100

TrainingStep = Callable[..., Tensor]


@dataclass
class _Group:
    """The micro-batches since the last update."""

    loss: float = 0.0
    has_left_out: bool = False
    """Whether any process left out examples."""
    lost_items: int = 0
    """The labels of the examples that this process left out."""


class _Losses(NamedTuple):
    """The results of one call of ``training_step``, which need not be scaled alike."""

    differentiated: Tensor
    logged: Tensor

    def as_logged(self, differentiated: float) -> float:
        """Scale another loss for the log as this one was."""
        own = self.differentiated.item()
        return differentiated * self.logged.item() / own if own else differentiated


class Trainer(transformers.Trainer):
    """``transformers.Trainer``, in a measured precision, recovering from NaN and lack of memory.

    It takes all of that class's arguments, and these.

    Args:
        precision: ``auto``, ``fp32``, ``tf32``, ``bf16`` or ``fp16``. By default what the
            ``TrainingArguments`` ask for, and ``auto`` if they ask for nothing.
        split: How to split a batch, as for ``Stepper``.
        memory_limit: Bytes, or a size such as ``"4GB"``. It holds on a CPU too.

    Attributes:
        halfstep: Has the ``precision``, the ``pinned`` modules and the ``events``, from the first
            training step on.
    """

    def __init__(
        self,
        *args: Any,
        precision: str | None = None,
        split: SplitRule = "rows",
        memory_limit: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        requirements.require_known_precision(precision)
        self.halfstep: GuardedBackward | None = None
        self._given_precision = precision
        self._guard_options: dict[str, Any] = {"split": split, "memory_limit": memory_limit}
        self._saved_state: dict[str, Any] | None = None
        self._group = _Group()
        self._finder: ExampleFinder | None = None
        super().__init__(*args, **kwargs)
        requirements.require_replayable(self._plain_model, self.args.world_size > 1)
        requirements.widen_weights(self._plain_model)
        if _replaces_training_step(type(self)):
            vars(self)["training_step"] = partial(self._guarded_step, self.training_step)

    @property
    def _plain_model(self) -> nn.Module:
        assert isinstance(self.model, nn.Module)
        return self.model

    @property
    def _asked_precision(self) -> str:
        return self._given_precision or trainer_settings.precision_of(self.args, self.accelerator)

    def create_accelerator_and_postprocess(self) -> None:
        """Create the accelerator, and relieve it of mixed precision and of data parallelism."""
        trainer_settings.require_supported_arguments(self.args)
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        trainer_settings.require_supported_accelerator(accelerator)
        accelerator.native_amp = False
        accelerator.scaler = None
        # For evaluation it places and compiles a model, but does not wrap it.
        accelerator.prepare_model = partial(accelerator.prepare_model, evaluation_mode=True)
        accelerator.backward = _refuse_unguarded_backward

    def autocast_smart_context_manager(self, *_: Any, **__: Any) -> AbstractContextManager[None]:
        """Do nothing. Some versions turn autocast on here, which would undo a replay in fp32."""
        return nullcontext()

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """Make a new model with ``model_init``, and give it fp32 master weights."""
        model = super().call_model_init(*args, **kwargs)
        requirements.widen_weights(model)
        return model

    def get_train_dataloader(self) -> Any:
        """Return the Trainer's loader, whose indices are noted to name bad examples by."""
        prepared = super().get_train_dataloader()
        loader = getattr(prepared, "base_dataloader", prepared)
        has_indices = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
        is_first_of_this_run = self.is_in_train and self.halfstep is None
        if is_first_of_this_run and has_indices and loader.batch_sampler is not None:
            batches_in_use = self.args.gradient_accumulation_steps
            self._finder = ExampleFinder(loader, self.train_dataset, batches_in_use)
        return prepared

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the Trainer does. A checkpoint need not have halfstep's state."""
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            find_last: Any = transformers.trainer_utils.get_last_checkpoint  # which has no types
            checkpoint = find_last(self.args.output_dir)
        self._saved_state = _read_state(Path(checkpoint) / STATE_FILE) if checkpoint else None
        self.halfstep = None
        self._group = _Group()
        self._finder = None
        # An earlier Trainer may have put its autocast around the model's forward.
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Add a micro-batch's gradient to the accumulated one, and return its loss."""
        if self.accelerator.backward is not _refuse_unguarded_backward:  # already inside a pass
            return super().training_step(model, inputs, *args, **kwargs)
        return self._guarded_step(super().training_step, model, inputs, *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate a batch: in half precision if the user chose that, and otherwise in fp32."""
        has_cast_the_model = self.args.bf16_full_eval or self.args.fp16_full_eval
        if has_cast_the_model and not self.is_in_train:
            return super().prediction_step(model, inputs, *args, **kwargs)
        numerics = numerics_for(self.halfstep, self._asked_precision)
        with evaluating(self._plain_model, numerics):
            outputs = super().prediction_step(model, trees.widen(inputs), *args, **kwargs)
        return trees.widen(outputs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model, and in a checkpoint's folder halfstep's state too."""
        super().save_model(output_dir, *args, **kwargs)
        if output_dir is None or self.halfstep is None or not self.args.should_save:
            return
        if Path(output_dir).name == f"checkpoint-{self.state.global_step}":
            text = json.dumps(self.halfstep.state_dict(), default=str)
            (Path(output_dir) / STATE_FILE).write_text(text, encoding="utf-8")

    def _guard(self) -> GuardedBackward:
        """Return the guard, which is made at the first step: only then is there an optimizer."""
        if self.halfstep is None or self.halfstep.model is not self.model:
            optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # unwrapped
            self.halfstep = GuardedBackward(
                self._plain_model,
                optimizer,
                self._asked_precision,
                data_parallel=self.args.world_size > 1,
                **self._guard_options,
            )
            if self._saved_state is not None:
                self.halfstep.load_state_dict(self._saved_state)
        self.halfstep.steps = self.state.global_step
        return self.halfstep

    def _guarded_step(
        self,
        training_step: TrainingStep,
        model: nn.Module,
        inputs: Any,
        num_items_in_batch: Any = None,
    ) -> Tensor:
        guard = self._guard()
        name_rows = self._finder.namer(inputs) if self._finder else None
        calls: list[_Losses] = []
        loss_for = partial(self._loss_function, training_step, model, calls)
        model.train()
        outcome = guard.compute(loss_for(num_items_in_batch), inputs, name_rows)
        accumulate(outcome.gradients)
        last_call = calls[-1] if outcome.parts else None

        loss = outcome.loss
        group = self._group
        if math.isfinite(loss):
            group.loss += loss
        if outcome.has_left_out and num_items_in_batch is not None:
            group.has_left_out = True
            group.lost_items += self._items_in([inputs]) - self._items_in(outcome.parts)

        if self.accelerator.sync_gradients:  # which marks the last micro-batch of an update
            if group.has_left_out:
                loss += self._recount_items(guard, loss_for, num_items_in_batch)
            guard.finish()
            self._group = _Group()

        if last_call is None:
            return torch.full((), math.nan, device=self.args.device)  # which the logs filter out
        if len(outcome.parts) == 1 and not group.has_left_out:
            return last_call.logged
        return torch.full((), last_call.as_logged(loss), device=self.args.device)

    def _loss_function(
        self, training_step: TrainingStep, model: nn.Module, calls: list[_Losses], num_items: Any
    ) -> Callable[[nn.Module, Any], Tensor]:
        """Make a loss function of ``training_step``: it returns what that would differentiate."""
        takes_items = num_items is not None or len(inspect.signature(training_step).parameters) > 2
        arguments = [num_items] if takes_items else []

        def loss_fn(_: nn.Module, batch: Any) -> Tensor:
            losses: list[Tensor] = []
            with (
                shadowed(self.accelerator, backward=lambda loss, **_: losses.append(loss)),
                shadowed(model, train=partial(_keep_mode_once, model)),
            ):
                logged = training_step(model, batch, *arguments)
            if len(losses) != 1:
                raise UsageError(
                    "halfstep needs training_step to call self.accelerator.backward(loss) once, "
                    f"and it did so {len(losses)} times. Put your loss in compute_loss instead."
                )
            loss: Tensor = losses[0] / self.accelerator.gradient_accumulation_steps
            calls.append(_Losses(loss.detach(), logged.detach()))
            return loss

        return loss_fn

    def _items_in(self, batches: list[Mapping[str, Any]]) -> int:
        """Count the labels as the Trainer does for ``num_items_in_batch``."""
        first = 1 if getattr(self, "_loss_shifts_labels", False) else 0
        labels = [batch["labels"] for batch in batches if isinstance(batch.get("labels"), Tensor)]
        return sum(int(one[..., first:].ne(_IGNORED_LABEL).sum()) for one in labels)

    def _recount_items(
        self, guard: GuardedBackward, loss_for: Callable[[Any], Any], num_items: Any
    ) -> float:
        """Rescale the gradient if it was divided by a count that includes examples left out.

        Many models take ``num_items_in_batch`` and ignore it, so two passes find out. Returns what
        the update's loss grows by. All processes must call it.
        """
        loss = guard.loss_on_good_batch(loss_for(num_items))
        loss_at_double = guard.loss_on_good_batch(loss_for(2 * num_items))
        divides = loss != 0 and math.isclose(loss, 2 * loss_at_double, rel_tol=0.01)
        lost = self._group.lost_items
        ranks_dividing, lost_everywhere = guard.world.all_reduce_sum([divides, lost])  # COLLECTIVE
        if getattr(self.args, "average_tokens_across_devices", False):
            lost = int(lost_everywhere)
        remaining = float(num_items) - lost
        if not ranks_dividing or remaining <= 0:
            return 0.0
        factor = float(num_items) / remaining
        for parameter in self._plain_model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        return self._group.loss * (factor - 1)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """``transformers.Seq2SeqTrainer``, with all that halfstep's ``Trainer`` adds."""


def _keep_mode_once(model: nn.Module, mode: bool = True) -> nn.Module:
    """Stand in for the ``model.train()`` that begins a step. A measurement may need eval mode."""
    del vars(model)["train"]
    return model if mode else model.train(False)


def _replaces_training_step(trainer_class: type[Trainer]) -> bool:
    """Return whether a subclass has a ``training_step`` that does not lead to halfstep's."""
    for base in trainer_class.__mro__[: trainer_class.__mro__.index(Trainer)]:
        if "training_step" in vars(base):
            code = getattr(inspect.unwrap(vars(base)["training_step"]), "__code__", None)
            if code is not None and "training_step" not in code.co_names:
                return True
    return False


def _refuse_unguarded_backward(loss: Tensor, **_: Any) -> None:
    raise UsageError(
        "accelerator.backward was called outside of halfstep's pass, so its gradient would be "
        "neither checked nor scaled. Add that loss to the one that compute_loss returns."
    )


def _read_state(path: Path) -> dict[str, Any] | None:
    try:
        state: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:  # the checkpoint is from transformers' own Trainer
        return None
    except (OSError, ValueError):
        warn(f"halfstep: {path} cannot be read, so the precision and what fits are found anew.")
        return None
    return state
