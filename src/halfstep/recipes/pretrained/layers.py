"""Changes to a transformers model's layers: wider heads, and rows that ignore each other."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.replacement import Replacement
from halfstep.ops.linear import Joined, can_join
from halfstep.recipes.common.hugging_face import HfModel
from halfstep.runtime.autocast import to_autocast_dtype

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
_NOT_FOR_LORA = ("relative_k_proj", "linear_pos", "gru_rel_pos_linear", "adapter_layer")
"""Projections of positions, which hear no audio, and MMS's own adapters."""


class FrozenBatchNorm(Replacement):
    """Batch norm by its stored statistics, also in training. Its gain and bias can still learn.

    A batch's own statistics would include its padding, and change when a step is split.
    """

    def __init__(self, norm: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
        super().__init__(norm)
        for name, buffer in norm.named_buffers():
            self.register_buffer(name, buffer)
        self.eps = norm.eps

    def forward(self, x: Tensor) -> Tensor:
        """Normalise ``(batch, channels, ...)``."""
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class AdaptedLinear(Replacement):
    """peft's LoRA layer, which is the reference, without its casts to fp32 and back."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.scaling = layer.scaling

    @property
    def weight(self) -> Tensor:
        """The frozen weight."""
        weight: Tensor = self.base_layer.weight
        return weight

    @property
    def bias(self) -> Tensor | None:
        """The frozen bias."""
        bias: Tensor | None = self.base_layer.bias
        return bias

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., inputs)`` to ``(..., outputs)``."""
        if x.ndim > 1 and can_join(x, self):
            return Joined(self)(x)
        [x] = to_autocast_dtype(x)
        [(name, scale)] = self.scaling.items()
        output: Tensor = self.base_layer(x) + self.lora_B[name](scale * self.lora_A[name](x))
        return output


def use_lean_adapters(model: HfModel, targets: Iterable[str]) -> None:
    """Replace peft's layers of these names. The state dict stays the same."""
    for name in targets:
        model.set_submodule(name, AdaptedLinear(model.get_submodule(name)))


def make_rows_independent(model: HfModel) -> None:
    """Freeze batch norm, and turn off layerdrop and the model's own SpecAugment.

    The loader draws the masks instead, so that they do not depend on how a step is split.
    """
    for name, module in list(model.named_modules()):
        if isinstance(module, _BATCH_NORMS) and module.track_running_stats:
            model.set_submodule(name, FrozenBatchNorm(module))
        for holder in (module, getattr(module, "config", None)):
            if getattr(holder, "layerdrop", 0):
                setattr(holder, "layerdrop", 0.0)  # noqa: B010
            if getattr(holder, "apply_spec_augment", False):
                setattr(holder, "apply_spec_augment", False)  # noqa: B010


def linear_layers_of_blocks(model: nn.Module) -> list[str]:
    """Name the linear layers in a model's stacks of blocks, where LoRA's adapters go."""
    names = []
    for name, module in model.named_modules():
        parts = name.split(".")
        is_in_block = any(part.isdigit() for part in parts[:-1])
        if isinstance(module, nn.Linear) and is_in_block and set(parts).isdisjoint(_NOT_FOR_LORA):
            names.append(name)
    return names


@torch.no_grad()
def add_rows(layer: nn.Module, count: int, like: list[int], at: int | None = None) -> None:
    """Give a linear layer, a convolution or an embedding more rows, and keep the old ones.

    Args:
        layer: It is changed in place.
        count: The number of new rows.
        like: The rows whose mean each new one starts as. In a head, an average class never wins,
            so transcripts start out unchanged.
        at: The first new row, by default after all the old ones.
    """
    for name, old in list(layer.named_parameters(recurse=False)):
        place = len(old) if at is None else at
        new_rows = old[like].mean(0).expand(count, *old.shape[1:])
        setattr(layer, name, nn.Parameter(torch.cat([old[:place], new_rows, old[place:]])))
    _note_rows(layer)


def start_anew(layer: nn.Linear | nn.Conv1d, rows: int) -> None:
    """Give a head this many rows, with random weights."""
    for name, old in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, nn.Parameter(old.new_empty(rows, *old.shape[1:])))
    _note_rows(layer)
    layer.reset_parameters()


def _note_rows(layer: nn.Module) -> None:
    for size in ("out_features", "out_channels", "num_embeddings"):
        if hasattr(layer, size):
            setattr(layer, size, len(layer.get_parameter("weight")))
