"""PNG pictures of what a model does."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=80, layout="constrained")


def _png(figure: Any) -> bytes:
    figure.savefig(content := io.BytesIO(), format="png")
    return content.getvalue()


def heat_maps(panels: Mapping[str, NDArray[np.floating]]) -> bytes:
    """``(time, rows)`` arrays above one another, by their titles."""
    figure = _figure(7, 2.2 * len(panels))
    every = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (title, values) in zip(every, panels.items(), strict=True):
        axes.imshow(values.T, aspect="auto", origin="lower", interpolation="none")
        axes.set_title(title, fontsize=10)
    return _png(figure)


def clusters(points: NDArray[np.floating], groups: Sequence[int]) -> bytes:
    """``(count, width)`` on its two principal components, with a colour for each group."""
    centred = points - points.mean(axis=0)
    flat = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    axes = (figure := _figure(5, 5)).subplots()
    axes.scatter(flat[:, 0], flat[:, -1], 18, np.array(groups) % 20, cmap="tab20", vmin=0, vmax=19)
    axes.set(xticks=[], yticks=[], title="Embeddings, coloured by speaker")
    return _png(figure)
