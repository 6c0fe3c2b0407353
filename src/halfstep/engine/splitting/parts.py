"""Making parts of one batch, in the best way that the model accepts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from halfstep.data.batching.collated import Collated
from halfstep.engine.splitting.padding import PaddedAxis, find_padded_axes
from halfstep.engine.splitting.recollating import Recollator
from halfstep.engine.splitting.rows import Rows, rebuild
from halfstep.engine.splitting.trimming import Plan, Trimmer

Method = Recollator | Plan
Result = TypeVar("Result")

_MAX_TRIES = 40


class Parts:
    """Makes a batch of any of a batch's rows. It looks at the batch only when it is first asked.

    It collates the examples again if it has them, and otherwise trims the rows. When the model
    raises on a part, all of the batch's parts go on to the next method. Nothing is carried over to
    the next batch, so that a resumed run makes the same parts.
    """

    def __init__(self, batch: Any, made: Collated | None = None) -> None:
        self.batch = batch
        self.method_number = 0
        self.refusal: str | None = None
        """Why the batch is not to be split after all. It completes "It cannot be split: ..."."""
        self._made = made

    @cached_property
    def rows(self) -> Rows | None:
        """Where the batch keeps its examples, if that can be told."""
        rows = self._apparent_rows
        if rows and self._recollator and rows.count != len(self._recollator.examples):
            return None  # they are something else, such as the frames of packed sequences
        return rows

    @cached_property
    def padded_axes(self) -> list[PaddedAxis]:
        """The axes on which its examples differ in length."""
        return find_padded_axes(self.rows) if self.rows else []

    @property
    def count(self) -> int | None:
        """The number of examples, or ``None`` if they cannot be told apart."""
        if self.rows:
            return self.rows.count
        return len(self._recollator.examples) if self._recollator else None

    def index_of(self, row: int) -> Any:
        """Return the index of a row's example in the user's data set, or ``None`` if unknown."""
        indices = self._recollator and self._recollator.indices
        return indices[row] if indices else None

    def take(self, rows: Sequence[int]) -> Any:
        """Return a batch of these rows, by the present method."""
        method = self._methods[self.method_number]
        if isinstance(method, Recollator):
            return method.take(rows)
        return rebuild(self.batch, self._trimmer.take(rows, method))

    def next_method(self, rows: Sequence[int], refused: set[object]) -> bool:
        """Go on to a method that makes these rows differently, and return whether there is one.

        ``refused`` collects what has been tried on them.
        """
        refused.add(self._outcome(rows, self.method_number))
        for number in range(len(self._methods)):
            if self._outcome(rows, number) not in refused:
                self.method_number = number
                return True
        return False

    def stop_trimming(self) -> bool:
        """Keep all padding from now on, and return whether that is a change."""
        if not self.padded_axes:
            return False
        before = self.method_number
        self.method_number = self._methods.index(self._trimmer.untrimmed)
        return self.method_number != before

    @cached_property
    def _apparent_rows(self) -> Rows | None:
        return Rows.of(self.batch)

    @cached_property
    def _recollator(self) -> Recollator | None:
        return Recollator.checked(self._made, self._apparent_rows) if self._made else None

    @cached_property
    def _trimmer(self) -> Trimmer:
        assert self.rows is not None
        return Trimmer(self.rows, self.padded_axes)

    @cached_property
    def _methods(self) -> list[Method]:
        methods: list[Method] = [self._recollator] if self._recollator else []
        if self.rows:
            methods += self._trimmer.plans()
        return methods

    def _outcome(self, rows: Sequence[int], number: int) -> object:
        method = self._methods[number]
        if isinstance(method, Recollator):
            return tuple(rows), "collated"
        return tuple(rows), self._trimmer.outcome(rows, method)


Refused = tuple[Parts, Sequence[int]] | None
"""The part on which a model has raised, as its batch's ``Parts`` and its rows."""


def until_accepted(run: Callable[[], Result], refused: Callable[[Result], Refused]) -> Result:
    """Run again with the parts made in other ways, for as long as the model raises on one.

    If no way helps, the parts go back to what they were, and the first result is returned.
    """
    first = run()
    result = first
    methods_before: dict[Parts, int] = {}
    tried: dict[Parts, set[object]] = defaultdict(set)
    for _ in range(_MAX_TRIES):
        part = refused(result)
        if part is None:
            return result
        parts, rows = part
        methods_before.setdefault(parts, parts.method_number)
        if not parts.next_method(rows, tried[parts]):
            break
        result = run()
    if refused(result) is None:
        return result
    for parts, number in methods_before.items():
        parts.method_number = number
    return first
