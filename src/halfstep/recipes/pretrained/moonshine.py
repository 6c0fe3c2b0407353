"""Moonshine's encoder on a padded batch, with the output that each clip would have alone.

transformers' own takes its group norm's statistics over the padding too, and attends to frames that
are partly padding.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.recipes.common.hugging_face import HfModel
from halfstep.runtime.trees import widen


def encode(encoder: HfModel, waves: Tensor, sample_counts: Tensor) -> dict[str, Any]:
    """Run the encoder on ``(rows, samples)``, and give its output as the model's arguments."""
    convolutions = (encoder.conv1, encoder.conv2, encoder.conv3)
    lengths = [sample_counts]
    for convolution in convolutions:
        lengths.append((lengths[-1] - convolution.kernel_size[0]) // convolution.stride[0] + 1)
    # The encoder takes the mask of each frame from that frame's first sample.
    hop = math.prod(convolution.stride[0] for convolution in convolutions)
    mask = torch.arange(waves.shape[1], device=waves.device) < hop * lengths[-1][:, None]

    with encoder.groupnorm.register_forward_hook(partial(_without_padding, lengths=lengths[1])):
        output = encoder(waves, attention_mask=mask.long())
    return {"encoder_outputs": output, "attention_mask": mask.long()}


def _without_padding(
    norm: nn.GroupNorm, inputs: tuple[Tensor], _: Tensor, lengths: Tensor
) -> Tensor:
    """Normalise ``(rows, channels, time)`` as one group, by each row's real frames."""
    x = widen(inputs[0])
    is_real = torch.arange(x.shape[2], device=x.device) < lengths[:, None, None]
    count = x.shape[1] * lengths[:, None, None]
    centred = (x - (x * is_real).sum((1, 2), keepdim=True) / count) * is_real
    variance = centred.square().sum((1, 2), keepdim=True) / count
    scale = norm.weight[:, None] * (variance + norm.eps).rsqrt()
    return torch.addcmul(norm.bias[:, None], centred, scale)
