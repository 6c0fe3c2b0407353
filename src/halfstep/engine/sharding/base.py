"""What the step asks of a sharding. These defaults are those of a run without one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Literal, TypeVar

import torch
from torch import Tensor

from halfstep.runtime.system.console import warn

if TYPE_CHECKING:
    from halfstep.engine.step.forward_backward import LossSums
    from halfstep.engine.step.gradient_sync import GradientSync

T = TypeVar("T")

Shard = Literal["none", "optimizer", "model"]


class Sharding:
    """How the processes divide the state of training. Here each of them holds all of it."""

    name: Shard = "none"
    ranks = 1
    """Among how many processes the optimizer's state is divided."""
    unusable_paths: frozenset[str] = frozenset()
    """The fast paths that must stay off."""
    reduces_in_the_pass = False
    """Whether the gradient that a training pass leaves is that of all processes already."""
    gradient_sync: "GradientSync | None" = None
    """What finishes such a gradient."""
    working_bytes = 0
    """The memory that communicating needs beside a pass's own tensors."""

    def warn_of_own_checkpoints(self) -> None:
        """Tell a user who may save the optimizer or the model that each process has a part only."""
        if self.name != "none":
            owners = "optimizer's" if self.name == "optimizer" else "model's and the optimizer's"
            warn(
                f"With shard='{self.name}', the {owners} state_dict() holds only this process's "
                "part. Give the Stepper a run_dir, whose checkpoints have all of them, or pass "
                "shard='none'."
            )

    def updating(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[None]:
        """Return the context of ``optimizer.step()``. All processes must enter it."""
        return nullcontext()

    def train(self, run_pass: Callable[[], T]) -> T:
        """Run a pass that is meant for the update. All processes must call it."""
        return run_pass()

    def micro_batch(self, sums: "LossSums") -> AbstractContextManager[None]:
        """Return the context of one micro-batch's forward and backward pass."""
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[None]:
        """Return a context in which the model can be run without gradients."""
        return nullcontext()

    def whole_on_host(self) -> AbstractContextManager[None]:
        """Return a context in which the model's state dict has whole tensors."""
        return nullcontext()

    def editing(self) -> AbstractContextManager[None]:
        """Return a context in which the model's weights are whole, to read and to change."""
        return nullcontext()

    def drop_gradients(self) -> None:
        """Forget whatever is kept of a pass's gradient outside of ``.grad``."""

    def own_gradients(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """Return this process's whole gradient for each parameter, after a measuring pass."""
        return [parameter.grad for parameter in parameters]

    def gradient_norms(self) -> list[Tensor]:
        """Return the norms of this process's gradients for sharded parameters."""
        return []

    def synced_norm(self, parameters: Sequence[Tensor]) -> float | None:
        """Return the norm of a synced gradient, if this process has only a part. All must ask."""
        return None

    def shards_are_finite(self) -> bool:
        """Check the sharded weights, on all processes. One process may ask alone."""
        return True

    def close(self, *, is_failing: bool) -> None:
        """End this process's part in the run."""
