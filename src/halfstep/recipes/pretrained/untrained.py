"""Checkpoints whose weights are still as transformers drew them, such as those made for tests."""

import math

import torch
from torch import nn

from halfstep.recipes.common.hugging_face import HfModel

_RELU_GAIN = math.sqrt(2)


def is_untrained(model: HfModel) -> bool:
    """Tell whether the gain of every norm is still exactly 1."""
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    gains = [norm.weight for norm in norms if getattr(norm, "weight", None) is not None]
    return bool(gains) and all(bool((gain == 1).all()) for gain in gains)


def subsampling_gain(model: HfModel) -> float:
    """Estimate the factor by which a FastConformer's random subsampling scales its features.

    transformers draws all five convolutions with a deviation of 0.02, however few inputs they have,
    which makes it about 1e-6. A model without them has 1.
    """
    return math.prod(map(_gain, _subsampling_convolutions(model)))


@torch.no_grad()
def rescale_subsampling(model: HfModel) -> None:
    """Scale each of those convolutions to the deviation of He's initialisation."""
    for convolution in _subsampling_convolutions(model):
        convolution.weight *= _RELU_GAIN / _gain(convolution)


def _subsampling_convolutions(model: HfModel) -> list[nn.Conv2d]:
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Conv2d) and "subsampling" in name.split(".")
    ]


def _gain(convolution: nn.Conv2d) -> float:
    """Give the deviation of the output for white noise of deviation 1."""
    weight = convolution.weight.detach()
    return float(weight.norm()) / math.sqrt(len(weight))
