"""Finding the stretches of a list in which each text stands some rows away from its audio."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.decoding.mismatches.fits import distance

_OFFSETS = (0, 1, -1, 2, -2, 3, -3)
_FEWEST_ROWS = 3
_LEAST_SHARE_BETTER = 0.6
# Both are in units of ``distance``. Without them, chance would make shifts of a weak model's noise.
_COST_OF_A_SHIFTED_ROW = 0.08
_COST_OF_A_CHANGE = 0.4


class Shift(NamedTuple):
    """Rows whose audio says the text that is ``offset`` rows further down."""

    rows: list[int]
    offset: int


def find(texts: Sequence[str], heard: Sequence[str]) -> list[Shift]:
    """Find the shifts, from each row's transcript and what a recogniser wrote for its audio."""
    costs = np.array([_costs(texts, row, hypothesis) for row, hypothesis in enumerate(heard)])
    shifts = []
    start = 0
    for column, run in itertools.groupby(_cheapest_columns(costs)):
        stretch = range(start, start + len(list(run)))
        rows = [row for row in stretch if costs[row, column] < costs[row, 0]]
        # In a shuffled list, a few texts land beside their audio by chance.
        if len(rows) >= max(_FEWEST_ROWS, _LEAST_SHARE_BETTER * len(stretch)):
            shifts.append(Shift(rows, _OFFSETS[column]))
        start = stretch.stop
    return shifts


def _costs(texts: Sequence[str], row: int, heard: str) -> list[float]:
    own = distance(texts[row], heard)
    costs = [own]
    for offset in _OFFSETS[1:]:
        # The text that a shift has pushed off the list's end speaks neither for it nor against.
        is_listed = 0 <= row + offset < len(texts)
        shifted = distance(texts[row + offset], heard) if is_listed else own
        costs.append(shifted + _COST_OF_A_SHIFTED_ROW)
    return costs


def _cheapest_columns(costs: np.ndarray) -> list[int]:
    """Choose a column for each row of ``(rows, offsets)``, by Viterbi's algorithm."""
    change = _COST_OF_A_CHANGE * (1 - np.eye(len(_OFFSETS)))
    totals = change[0]
    predecessors = []
    for row_costs in costs:
        arrivals = totals[:, None] + change
        predecessors.append(arrivals.argmin(0))
        totals = arrivals.min(0) + row_costs
    columns = [int(totals.argmin())]
    for choices in reversed(predecessors[1:]):
        columns.append(int(choices[columns[-1]]))
    return columns[::-1]
