"""halfstep for Lightning, as one callback. It fits ``lightning`` and ``pytorch_lightning`` alike.

Lightning calls ``training_step``, then ``zero_grad``, then ``backward``. halfstep runs the forward
and the backward pass in the first of these, and holds the gradient back. Lightning gets a loss
without a graph, whose backward pass hands that gradient over. So every hook keeps its place.
"""

import importlib.util
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.step.micro_batches import SplitRule
from halfstep.integrations import lightning_settings, requirements
from halfstep.integrations.backward import GuardedBackward, Outcome, accumulate
from halfstep.integrations.evaluation import evaluating, numerics_for
from halfstep.integrations.example_names import RowNamer
from halfstep.integrations.lightning_calls import StepCall, merge_logs, merge_outputs
from halfstep.integrations.shadowing import shadowed
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import extras

__all__ = ["Halfstep"]


def _installed_packages() -> list[Any]:
    names = ["lightning.pytorch", "pytorch_lightning"]
    installed = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    return [
        extras.require(name, "halfstep's callback", "lightning") for name in installed or names[:1]
    ]


_PACKAGES = _installed_packages()
# Each package's Trainer takes only callbacks of its own class.
_CALLBACK_CLASSES: list[Any] = [package.Callback for package in _PACKAGES]
_MODULE_CLASSES = tuple(package.LightningModule for package in _PACKAGES)


class Halfstep(*_CALLBACK_CLASSES):  # type: ignore[misc]
    """Trains in a measured precision, and recovers from NaN and from lack of memory.

    Args:
        precision: ``auto``, ``fp32``, ``tf32``, ``bf16`` or ``fp16``. By default the Trainer's
            mixed precision, and ``auto`` if it has none.
        split: How to split a batch, as for ``Stepper``.
        memory_limit: Bytes, or a size such as ``"4GB"``. It holds on a CPU too.

    Attributes:
        guard: Has the ``precision``, the ``pinned`` modules and the ``events``, from the first
            training step on.
    """

    def __init__(
        self,
        precision: str | None = None,
        *,
        split: SplitRule = "rows",
        memory_limit: int | str | None = None,
    ) -> None:
        requirements.require_known_precision(precision)
        self.guard: GuardedBackward | None = None
        self._given_precision = precision
        self._guard_options: dict[str, Any] = {"split": split, "memory_limit": memory_limit}
        self._saved_state: dict[str, Any] | None = None
        self._patches = ExitStack()
        self._logging_modules: list[Any] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Refuse what cannot work, and take over the training step and mixed precision."""
        self._patches.close()
        if self.guard is not None and self.guard.model is not pl_module:
            self.guard = None
            self._saved_state = None
        if stage != "fit" and self.guard is None:
            return
        plugin = trainer.precision_plugin
        if lightning_settings.has_fp32_weights(plugin):
            self._patch(
                plugin,
                scaler=None,
                train_step_context=nullcontext,
                forward_context=partial(self._evaluating, trainer),
            )
        if stage != "fit":
            return

        if sum(isinstance(callback, Halfstep) for callback in trainer.callbacks) > 1:
            raise UsageError("The Trainer has several Halfstep callbacks. Give it one.")
        lightning_settings.require_supported(trainer, pl_module)
        requirements.widen_weights(pl_module)
        strategy = trainer.strategy
        self._patch(strategy, training_step=partial(self._step, trainer, strategy.training_step))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Give the Trainer its own methods back."""
        self._patches.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Give the Trainer its own methods back, as Lightning then calls no ``teardown``."""
        self._patches.close()

    def state_dict(self) -> dict[str, Any]:
        """Return the state that Lightning puts into its checkpoints."""
        if self._saved_state is not None or self.guard is None:
            return self._saved_state or {}
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a checkpoint's state for the next training step."""
        self._saved_state = state_dict or None

    def __getstate__(self) -> dict[str, Any]:
        """Let a Trainer be pickled after ``fit``. The copy goes on as from a checkpoint."""
        return vars(self) | {
            "guard": None,
            "_saved_state": self.state_dict() or None,
            "_patches": ExitStack(),
            "_logging_modules": [],
        }

    def _patch(self, target: object, **replacements: Any) -> None:
        self._patches.enter_context(shadowed(target, **replacements))

    def _evaluating(self, trainer: Any) -> AbstractContextManager[None]:
        model = trainer.lightning_module if self.guard is None else self.guard.model
        return evaluating(model, numerics_for(self.guard, self._precision_of(trainer)))

    def _precision_of(self, trainer: Any) -> str:
        return self._given_precision or lightning_settings.precision_of(trainer)

    def _guard_for(self, trainer: Any) -> GuardedBackward:
        """Return the guard, which is made at the first step: only then is there an optimizer."""
        module = trainer.lightning_module
        if isinstance(trainer.strategy.model, nn.parallel.DistributedDataParallel):
            trainer.strategy.model = module
        optimizer = trainer.optimizers[0]
        if self.guard is None or self.guard.optimizer is not optimizer:
            self._saved_state = self.state_dict() or None  # a second fit goes on from the first
            self.guard = GuardedBackward(
                module,
                optimizer,
                self._precision_of(trainer),
                data_parallel=trainer.world_size > 1,
                **self._guard_options,
            )
            self._logging_modules = [m for m in module.modules() if isinstance(m, _MODULE_CLASSES)]
        if self._saved_state is not None:
            self.guard.load_state_dict(self._saved_state)
            self._saved_state = None
        self.guard.steps = trainer.global_step
        return self.guard

    def _step(self, trainer: Any, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Stand in for the strategy's ``training_step``, and run the backward pass too."""
        guard = self._guard_for(trainer)
        divisor = trainer.accumulate_grad_batches
        calls: list[StepCall] = []

        def loss_fn(module: nn.Module, part: Any) -> Tensor:
            call = StepCall(rows=trees.row_count(part) or 1)
            calls.append(call)
            with ExitStack() as stack:
                for owner in self._logging_modules:
                    stack.enter_context(shadowed(owner, log=partial(call.keep_log, owner.log)))
                loss = call.keep_output(training_step(part, *args))
            return torch.zeros(()) if loss is None else loss / divisor

        outcome = guard.compute(loss_fn, batch, _row_namer(trainer))
        counted = calls[len(calls) - len(outcome.parts) :]
        loss = self._loss_of(counted, outcome.loss * divisor, trainer.strategy.root_device)
        # A call with sync_dist is a collective, which a process without examples would not make.
        can_sync = outcome.trained_everywhere or not outcome.has_left_out
        for log in merge_logs(counted, loss):
            if can_sync or not log.arguments.get("sync_dist"):
                log.send()

        if any(call.is_skip for call in counted):
            self._hand_over(trainer, guard, outcome)
            return None
        stand_in = loss.clone().requires_grad_()
        stand_in.register_hook(partial(self._hand_over, trainer, guard, outcome))
        # Callbacks expect the usual keys, also of a batch that was skipped.
        completed = [call for call in calls if call.output is not None]
        return merge_outputs(counted or completed[:1], stand_in)

    @staticmethod
    def _loss_of(counted: list[StepCall], merged: float, device: torch.device) -> Tensor:
        if len(counted) == 1 and counted[0].loss is not None:
            return counted[0].loss
        return torch.full((), merged, device=device)

    @staticmethod
    def _hand_over(
        trainer: Any, guard: GuardedBackward, outcome: Outcome, weight: Tensor | None = None
    ) -> None:
        """Add the gradient to ``.grad``. ``weight`` is the factor that Lightning gave the loss."""
        if weight is not None and lightning_settings.has_own_backward(trainer.lightning_module):
            factor = weight.item() * trainer.accumulate_grad_batches
            if not math.isclose(factor, 1, rel_tol=1e-6):
                for _, gradient in outcome.gradients:
                    gradient.mul_(factor)
        accumulate(outcome.gradients)
        outcome.gradients.clear()  # or the loss, which callbacks may keep, would hold them
        if not lightning_settings.is_accumulating(trainer):
            guard.finish()


def _row_namer(trainer: Any) -> RowNamer:
    def name_rows(rows: Sequence[int] | None) -> list[str]:
        batch = f"batch {trainer.fit_loop.batch_idx} of epoch {trainer.current_epoch}"
        if trainer.world_size > 1:
            batch += f" on rank {trainer.global_rank}"
        return [f"row {row} of {batch}" for row in rows] if rows else [batch]

    return name_rows
