"""The joiner and its softmax, a block of cells at a time, in PyTorch's own operators.

Of a cell's logits only the few scores that its arcs use are kept. The backward pass computes the
logits again, but only for the cells that have a gradient. Padding costs nothing in either pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.tanh import tanh
from halfstep.ops.transducer.joiner import ACTIVATIONS, Joiner
from halfstep.ops.transducer.lattice import real_cells
from halfstep.ops.transducer.topology import BLANK, FIRST_DURATION, LABEL, Topology

aten = torch.ops.aten

# A block's widest tensor has about this many elements: on a CPU, so that it stays in the cache, and
# on a GPU, so that a kernel takes longer than its launch.
_CPU_BLOCK_ELEMENTS = 1 << 19
_GPU_BLOCK_ELEMENTS = 1 << 24
_FEWEST_BLOCK_CELLS = 512
"""Every block reads the whole weight and adds to its whole gradient."""


def cell_scores(
    encoded: Tensor,
    predicted: Tensor,
    joiner: Joiner,
    frames: Tensor,
    labels: Tensor,
    counts: Tensor,
    topology: Topology,
) -> Tensor:
    """Compute the scores ``(batch, time, units + 1, columns)``, which are 0 in the padding.

    The lengths and the labels are on the host. The matmuls run in the joiner's dtype.
    """
    positions = predicted.shape[1]
    is_real = real_cells(frames, counts, encoded.shape[1], positions)
    tokens = torch.full((len(labels), positions, FIRST_DURATION), topology.blank)
    has_label = torch.arange(positions - 1) < counts[:, None]
    tokens[:, :-1, LABEL] = labels.where(has_label, topology.blank)
    scores: Tensor = _CellScores.apply(  # type: ignore[no-untyped-call]
        encoded,
        predicted,
        joiner.weight,
        joiner.bias,
        tokens.to(encoded.device),
        is_real.to(encoded.device),
        _Settings(joiner.activation, topology),
    )
    return scores


class _Settings(NamedTuple):
    activation: str
    topology: Topology


class _Block(NamedTuple):
    """Some cells, and what the joiner computes for them. Each tensor has a row for each cell."""

    cells: Tensor
    """Indices into the flattened ``(batch, time, positions)``."""
    frames: Tensor
    """Indices into the flattened ``(batch, time)``."""
    positions: Tensor
    """Indices into the flattened ``(batch, positions)``."""
    summed: Tensor
    hidden: Tensor
    logits: Tensor


def _blocks(
    encoded: Tensor, predicted: Tensor, joiner: Joiner, is_wanted: Tensor
) -> Iterator[_Block]:
    """Run the joiner on the cells that ``is_wanted (batch, time, positions)`` marks."""
    _, time, position_count = is_wanted.shape
    encoded = encoded.flatten(0, 1).to(joiner.weight.dtype).contiguous()
    predicted = predicted.flatten(0, 1).to(joiner.weight.dtype).contiguous()
    activate = tanh if joiner.activation == "tanh" else ACTIVATIONS[joiner.activation]
    elements = _CPU_BLOCK_ELEMENTS if encoded.is_cpu else _GPU_BLOCK_ELEMENTS
    size = max(elements // max(joiner.weight.shape), _FEWEST_BLOCK_CELLS)

    wanted = is_wanted.flatten().nonzero().flatten()
    for start in range(0, len(wanted), size):
        cells = wanted[start : start + size]
        frames = cells // position_count
        positions = frames // time * position_count + cells % position_count
        summed = encoded.index_select(0, frames).add_(predicted.index_select(0, positions))
        hidden = activate(summed)
        logits = F.linear(hidden, joiner.weight, joiner.bias)
        yield _Block(cells, frames, positions, summed, hidden, logits)


class _CellScores(torch.autograd.Function):
    """``tokens (batch, positions, 2)`` holds the classes of the blank and of the next label."""

    @staticmethod
    def forward(
        ctx: Any,
        encoded: Tensor,
        predicted: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        is_real: Tensor,
        settings: _Settings,
    ) -> Tensor:
        """Compute the scores of the real cells."""
        ctx.save_for_backward(encoded, predicted, weight, bias, tokens)
        ctx.settings = settings
        topology = settings.topology
        joiner = Joiner(weight, bias, settings.activation)
        wide = at_least_fp32(weight.dtype)
        classes = len(weight) - len(topology.durations)
        tokens = tokens.flatten(0, 1)

        scores = encoded.new_zeros(is_real.numel(), topology.columns, dtype=wide)
        for block in _blocks(encoded, predicted, joiner, is_real):
            log_probs = block.logits[:, :classes].log_softmax(1, dtype=wide)
            picked = log_probs.gather(1, tokens.index_select(0, block.positions))
            if topology.durations:
                durations = block.logits[:, classes:].log_softmax(1, dtype=wide)
                picked = torch.cat([picked, durations], 1)
            scores.index_copy_(0, block.cells, picked)
        return scores.view(*is_real.shape, topology.columns)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        """Sum the blocks' gradients in at least fp32. Autograd then rounds the sums."""
        encoded, predicted, weight, bias, tokens = ctx.saved_tensors
        settings = ctx.settings
        joiner = Joiner(weight, bias, settings.activation)
        wide = grad_scores.dtype
        needs_weight, needs_bias = ctx.needs_input_grad[2:4]
        grad_encoded = encoded.new_zeros(encoded.shape, dtype=wide)
        grad_predicted = predicted.new_zeros(predicted.shape, dtype=wide)
        grad_weight = weight.new_zeros(weight.shape, dtype=wide) if needs_weight else None
        grad_bias = bias.new_zeros(bias.shape, dtype=wide) if needs_bias else None

        has_gradient = grad_scores.any(-1)  # as a NaN has
        grad_scores = grad_scores.flatten(0, 2)
        tokens = tokens.flatten(0, 1)
        with torch.autocast(encoded.device.type, enabled=False):
            for block in _blocks(encoded, predicted, joiner, has_gradient):
                grad_logits = _logit_gradients(
                    block.logits,
                    tokens.index_select(0, block.positions),
                    grad_scores.index_select(0, block.cells),
                )
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(0)
                grad_logits = grad_logits.to(weight.dtype)
                if grad_weight is not None:
                    grad_weight += grad_logits.T @ block.hidden
                grad_hidden = grad_logits @ joiner.weight
                grad_summed = _activation_backward(joiner.activation, grad_hidden, block).to(wide)
                grad_encoded.flatten(0, 1).index_add_(0, block.frames, grad_summed)
                grad_predicted.flatten(0, 1).index_add_(0, block.positions, grad_summed)
        return grad_encoded, grad_predicted, grad_weight, grad_bias, None, None, None


def _logit_gradients(logits: Tensor, tokens: Tensor, grad_scores: Tensor) -> Tensor:
    """Take the gradient of a block's scores back through the softmax of each head."""
    grad_tokens = grad_scores[:, :FIRST_DURATION]
    grad_durations = grad_scores[:, FIRST_DURATION:]
    classes = logits.shape[1] - grad_durations.shape[1]
    # Every arc has one token and one duration, so both heads' gradients have this sum.
    total = (grad_tokens[:, BLANK] + grad_tokens[:, LABEL])[:, None]
    gradients = logits[:, :classes].softmax(1, dtype=total.dtype).mul_(-total)
    gradients.scatter_add_(1, tokens, grad_tokens)
    if classes == logits.shape[1]:
        return gradients
    durations = logits[:, classes:].softmax(1, dtype=total.dtype)
    return torch.cat([gradients, grad_durations - durations * total], 1)


def _activation_backward(activation: str, grad_hidden: Tensor, block: _Block) -> Tensor:
    if activation == "relu":
        gradient = aten.threshold_backward(grad_hidden, block.hidden, 0)
    elif activation == "tanh":
        gradient = aten.tanh_backward(grad_hidden, block.hidden)
    elif activation == "sigmoid":
        gradient = aten.sigmoid_backward(grad_hidden, block.hidden)
    elif activation == "silu":
        gradient = aten.silu_backward(grad_hidden, block.summed)
    else:
        gradient = aten.gelu_backward(grad_hidden, block.summed)
    return cast(Tensor, gradient)
