"""Draws PNG pictures of what a model does, for a validation's samples."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PALETTE = "tab20"
_PALETTE_SIZE = 20


def heat_maps(panels: Mapping[str, NDArray[np.floating]]) -> bytes:
    """Draw ``(time, rows)`` arrays above one another, each under its title."""
    figure = _new_figure(width_inches=7, height_inches=2.2 * len(panels))
    column = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (title, values) in zip(column, panels.items(), strict=True):
        axes.imshow(values.T, aspect="auto", origin="lower", interpolation="none")
        axes.set_title(title, fontsize=10)
    return _as_png(figure)


def clusters(points: NDArray[np.floating], groups: Sequence[int]) -> bytes:
    """Draw ``(count, width)`` points on their two principal components, coloured by group."""
    centred = points - points.mean(axis=0)
    _, _, components = np.linalg.svd(centred, full_matrices=False)
    projected = centred @ components[:2].T

    figure = _new_figure(width_inches=5, height_inches=5)
    axes = figure.subplots()
    axes.scatter(
        projected[:, 0],
        projected[:, -1],  # a single point has only one component
        s=18,
        c=np.array(groups) % _PALETTE_SIZE,
        cmap=_PALETTE,
        vmin=0,
        vmax=_PALETTE_SIZE - 1,
    )
    axes.set(xticks=[], yticks=[], title="Embeddings, coloured by speaker")
    return _as_png(figure)


def _new_figure(width_inches: float, height_inches: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and most commands draw nothing

    return Figure((width_inches, height_inches), dpi=80, layout="constrained")


def _as_png(figure: "Figure") -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()
