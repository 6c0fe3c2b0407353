"""Monotonic rational-quadratic splines (Durkan et al., 2019), with the identity outside them.

Every element is computed both ways and then selected, so no shape depends on a value.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BINS = 10
BOUND = 5.0
"""The spline maps ``[-BOUND, BOUND]`` onto itself."""

_SMALLEST_BIN = 1e-3
"""As a share of the interval."""
_SMALLEST_SLOPE = 1e-3


class Spline:
    """One spline for each element of a tensor."""

    def __init__(self, widths: Tensor, heights: Tensor, slopes: Tensor) -> None:
        """Take unnormalised ``(..., BINS)`` sizes, and ``(..., BINS - 1)`` inner slopes."""
        self.knots_x = _knots(widths)
        self.knots_y = _knots(heights)
        # A slope of 1 at both ends joins the spline smoothly to the identity.
        self.slopes = _between(1.0, _SMALLEST_SLOPE + F.softplus(slopes), 1.0)

    def transform(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image of each element, and the logarithm of the derivative there."""
        inside = x.clamp(-BOUND, BOUND)
        in_bin = _one_hot_bin(self.knots_x, inside)
        left, right = _ends(self.knots_x, in_bin)
        bottom, top = _ends(self.knots_y, in_bin)
        first_slope, last_slope = _ends(self.slopes, in_bin)
        mean_slope = (top - bottom) / (right - left)

        t = (inside - left) / (right - left)
        bump = t * (1 - t)
        denominator = mean_slope + (first_slope + last_slope - 2 * mean_slope) * bump
        y = bottom + (top - bottom) * (mean_slope * t**2 + first_slope * bump) / denominator
        blend = last_slope * t**2 + 2 * mean_slope * bump + first_slope * (1 - t) ** 2
        log_derivative = blend.log() + 2 * (mean_slope / denominator).log()

        is_inside = x.abs() <= BOUND
        return torch.where(is_inside, y, x), torch.where(is_inside, log_derivative, 0.0)

    def inverse(self, y: Tensor) -> Tensor:
        """Return the element that ``transform`` maps to each of these."""
        inside = y.clamp(-BOUND, BOUND)
        in_bin = _one_hot_bin(self.knots_y, inside)
        left, right = _ends(self.knots_x, in_bin)
        bottom, top = _ends(self.knots_y, in_bin)
        first_slope, last_slope = _ends(self.slopes, in_bin)
        height = top - bottom
        mean_slope = height / (right - left)

        # The place in the bin solves a t² + b t + c = 0. This form of the root is stable as a → 0.
        rise = inside - bottom
        curvature = rise * (first_slope + last_slope - 2 * mean_slope)
        a = height * (mean_slope - first_slope) + curvature
        b = height * first_slope - curvature
        c = -mean_slope * rise
        t = 2 * c / (-b - (b**2 - 4 * a * c).clamp(min=0).sqrt())
        return torch.where(y.abs() <= BOUND, left + t * (right - left), y)


def _knots(sizes: Tensor) -> Tensor:
    """Turn unnormalised ``(..., BINS)`` sizes into the bins' ``(..., BINS + 1)`` edges."""
    shares = _SMALLEST_BIN + (1 - _SMALLEST_BIN * BINS) * sizes.softmax(-1)
    # Not ``cumsum``, which PyTorch may refuse on CUDA if it is to be deterministic.
    bins = torch.arange(BINS, device=sizes.device)
    is_before_edge = (bins < bins[1:, None]).to(shares.dtype)
    inner = 2 * BOUND * (shares.unsqueeze(-2) * is_before_edge).sum(-1) - BOUND
    return _between(-BOUND, inner, BOUND)


def _between(first: float, inner: Tensor, last: float) -> Tensor:
    end = torch.ones_like(inner[..., :1])
    return torch.cat([first * end, inner, last * end], dim=-1)


def _one_hot_bin(knots: Tensor, values: Tensor) -> Tensor:
    """Return ``(..., BINS)``, with a 1 at the bin of each value."""
    has_passed = (values.unsqueeze(-1) >= knots[..., 1:-1]).to(values.dtype)
    has_passed = _between(1.0, has_passed, 0.0)
    return has_passed[..., :-1] - has_passed[..., 1:]


def _ends(at_knots: Tensor, in_bin: Tensor) -> tuple[Tensor, Tensor]:
    """Pick a quantity at both ends of each bin. Unlike a gather's, this backward is repeatable."""
    return (at_knots[..., :-1] * in_bin).sum(-1), (at_knots[..., 1:] * in_bin).sum(-1)
