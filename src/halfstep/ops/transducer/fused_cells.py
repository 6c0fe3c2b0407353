"""The scores of ``cells`` in shapes that do not depend on the lengths, for a CUDA graph.

The matmuls are cuBLAS's, over a block of frames at a time, and the work around them is in
``cell_kernels``. The backward pass computes every cell's logits again, padding included. No sum is
atomic, so a pass repeats its bits.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from halfstep.ops.transducer import cell_kernels
from halfstep.ops.transducer.joiner import Joiner
from halfstep.ops.transducer.topology import Topology
from halfstep.runtime.cuda import kernels

_BLOCK_ELEMENTS = 1 << 24
"""In a block's widest tensor, about. Its kernels then take longer than their launches."""
_OUTPUT_MULTIPLE = 8
"""Tensor cores are slow on rows of any other length."""
_JOIN_ROWS = 8
_JOIN_COLUMNS = 128
_LOGIT_TILE_ELEMENTS = 2048
_MOST_LOGIT_COLUMNS = 512


def cell_scores(
    encoded: Tensor,
    predicted: Tensor,
    joiner: Joiner,
    frames: Tensor,
    labels: Tensor,
    counts: Tensor,
    topology: Topology,
) -> Tensor:
    """Do as ``cells.cell_scores`` does, with contiguous lengths and labels on the device.

    A kernel cannot raise, so a label that is out of range, or is the blank, gives a score of NaN.
    """
    classes = len(joiner.weight) - len(topology.durations)
    extra = -len(joiner.weight) % _OUTPUT_MULTIPLE
    weight = F.pad(joiner.weight, (0, 0, 0, extra))
    bias = None if joiner.bias is None else F.pad(joiner.bias, (0, extra))
    settings = _Settings(joiner.activation, topology, classes)
    inputs = _Inputs(
        encoded.contiguous(), predicted.contiguous(), weight, bias, frames, labels, counts
    )
    scores: Tensor = _CellScores.apply(settings, *inputs)
    return scores


class _Inputs(NamedTuple):
    """The tensors of a pass. The joiner's outputs are padded to ``_OUTPUT_MULTIPLE``."""

    encoded: Tensor
    predicted: Tensor
    weight: Tensor
    bias: Tensor | None
    frames: Tensor
    labels: Tensor
    counts: Tensor


class _Settings(NamedTuple):
    activation: str
    topology: Topology
    classes: int


class _Block(NamedTuple):
    """Frames of the flattened ``(batch, time)``, and a row for each of their cells."""

    first: int
    size: int
    hidden: Tensor
    logits: Tensor


class _Pass:
    """The inputs of one pass, forward or backward, and its launches."""

    def __init__(self, inputs: _Inputs, settings: _Settings) -> None:
        self.inputs = inputs
        self.settings = settings
        self.batch, self.time, self.width = inputs.encoded.shape
        self.positions = inputs.predicted.shape[1]
        self.width_tiles = triton.cdiv(self.width, _JOIN_COLUMNS)
        self.logit_columns = min(triton.next_power_of_2(len(inputs.weight)), _MOST_LOGIT_COLUMNS)
        self.logit_rows = _LOGIT_TILE_ELEMENTS // max(self.logit_columns, 32)

    def blocks(self) -> Iterator[_Block]:
        """Run the joiner on one block after another."""
        all_frames = self.batch * self.time
        most = max(_BLOCK_ELEMENTS // (self.positions * max(self.inputs.weight.shape)), 1)
        for first in range(0, all_frames, most):
            size = min(most, all_frames - first)
            hidden = self.inputs.weight.new_empty(size * self.positions, self.width)
            self._join(first, size, hidden, grad_encoded=None)
            logits = F.linear(hidden, self.inputs.weight, self.inputs.bias)
            yield _Block(first, size, hidden, logits)

    def score(self, block: _Block, scores: Tensor, log_sums: Tensor) -> None:
        """Write the block's part of ``scores`` and ``log_sums``."""
        kernels.launch(
            cell_kernels.score_cells,
            (triton.cdiv(len(block.logits), self.logit_rows),),
            scores,
            log_sums,
            *self._logit_arguments(block),
            ARCS=triton.next_power_of_2(max(len(self.settings.topology.durations), 1)),
            **self._logit_constants(),
        )

    def logit_gradients(
        self, block: _Block, grad_scores: Tensor, scores: Tensor, log_sums: Tensor
    ) -> Tensor:
        """Return the gradient of the block's logits, which takes their memory."""
        cells, outputs = block.logits.shape
        kernels.launch(
            cell_kernels.logit_gradients,
            (triton.cdiv(cells, self.logit_rows), triton.cdiv(outputs, self.logit_columns)),
            grad_scores,
            scores,
            log_sums,
            *self._logit_arguments(block),
            **self._logit_constants(),
        )
        return block.logits

    def input_gradients(
        self, block: _Block, grad_hidden: Tensor, grad_encoded: Tensor, grad_predicted: Tensor
    ) -> None:
        """Write the block's part of ``grad_encoded``, and add its share to ``grad_predicted``."""
        self._join(block.first, block.size, grad_hidden, grad_encoded)
        utterances = triton.cdiv(block.first + block.size, self.time) - block.first // self.time
        kernels.launch(
            cell_kernels.sum_over_frames,
            (self.positions, self.width_tiles, utterances),
            grad_predicted,
            grad_hidden,
            block.first,
            block.size,
            self.time,
            self.positions,
            WIDTH=self.width,
            ROWS=_JOIN_ROWS,
            COLUMNS=_JOIN_COLUMNS,
        )

    def _join(self, first: int, size: int, hidden: Tensor, grad_encoded: Tensor | None) -> None:
        kernels.launch(
            cell_kernels.join,
            (size, self.width_tiles),
            hidden,
            grad_encoded,
            self.inputs.encoded,
            self.inputs.predicted,
            self.inputs.frames,
            self.inputs.counts,
            first,
            self.time,
            self.positions,
            WIDTH=self.width,
            ACTIVATION=self.settings.activation,
            ROWS=_JOIN_ROWS,
            COLUMNS=_JOIN_COLUMNS,
        )

    def _logit_arguments(self, block: _Block) -> tuple[Any, ...]:
        tensors = (block.logits, self.inputs.frames, self.inputs.labels, self.inputs.counts)
        return (*tensors, block.first, block.size, self.time, self.positions)

    def _logit_constants(self) -> dict[str, int]:
        return {
            "BLANK_CLASS": self.settings.topology.blank,
            "CLASSES": self.settings.classes,
            "DURATIONS": len(self.settings.topology.durations),
            "OUTPUTS": len(self.inputs.weight),
            "ROWS": self.logit_rows,
            "COLUMNS": self.logit_columns,
        }


class _CellScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, *tensors: Tensor) -> Tensor:
        """Map the ``_Inputs`` to the scores, ``(batch, time, positions, columns)``."""
        work = _Pass(_Inputs(*tensors), settings)
        shape = (work.batch, work.time, work.positions)
        log_sums = torch.zeros(shape, dtype=torch.float32, device=work.inputs.encoded.device)
        scores = log_sums.new_zeros(*shape, settings.topology.columns)
        for block in work.blocks():
            work.score(block, scores, log_sums)
        ctx.save_for_backward(scores, log_sums, *tensors)
        ctx.settings = settings
        return scores

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        """Sum the blocks' gradients in fp32. Autograd then rounds the sums."""
        scores, log_sums, *tensors = ctx.saved_tensors
        inputs = _Inputs(*tensors)
        work = _Pass(inputs, ctx.settings)
        needs_weight, needs_bias = ctx.needs_input_grad[3:5]
        grad_scores = grad_scores.contiguous()
        grad_encoded = torch.empty_like(inputs.encoded)
        grad_predicted = scores.new_zeros(inputs.predicted.shape)
        grad_weight = scores.new_zeros(inputs.weight.shape) if needs_weight else None
        grad_bias = scores.new_zeros(len(inputs.weight)) if needs_bias else None
        with torch.autocast(scores.device.type, enabled=False):
            for block in work.blocks():
                grad_logits = work.logit_gradients(block, grad_scores, scores, log_sums)
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(0, dtype=torch.float32)
                if grad_weight is not None:
                    grad_weight += grad_logits.T @ block.hidden
                grad_hidden = grad_logits @ inputs.weight
                work.input_gradients(block, grad_hidden, grad_encoded, grad_predicted)
        return None, grad_encoded, grad_predicted, grad_weight, grad_bias, None, None, None
