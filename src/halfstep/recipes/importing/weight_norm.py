"""Giving weight-normed kernels the parts and the names that halfstep stores."""

import torch
from torch import Tensor

_PARAMETRIZED = {
    ".parametrizations.weight.original0": ".weight_g",
    ".parametrizations.weight.original1": ".weight_v",
    ".parametrizations.weight.original": ".weight_orig",
    ".parametrizations.weight.0._u": ".weight_u",
    ".parametrizations.weight.0._v": ".weight_v",
}
"""The parts of weight norm and spectral norm, as ``torch.nn.utils.parametrizations`` names them."""


def classic_name(name: str) -> str:
    """Give a tensor the name that PyTorch's older ``weight_norm`` or ``spectral_norm`` gives it."""
    for newer, older in _PARAMETRIZED.items():
        name = name.replace(newer, older)
    return name


def split(name: str, kernel: Tensor) -> dict[str, Tensor]:
    """Split a kernel into its rows' norms and directions. A row of zeros gets any direction."""
    norms = torch.linalg.vector_norm(kernel, dim=(1, 2), keepdim=True)
    return {f"{name}_g": norms, f"{name}_v": torch.where(norms > 0, kernel, 1.0)}
