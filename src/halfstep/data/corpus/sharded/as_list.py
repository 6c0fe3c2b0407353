"""Reading the rows of all a corpus's shards as one list, so that its columns are decided once."""

from collections.abc import Sequence
from dataclasses import replace

from halfstep.data.corpus import columns
from halfstep.data.corpus.columns import UtteranceColumns
from halfstep.data.corpus.lists import headers, rows
from halfstep.data.corpus.lists.table import MAX_COLUMNS, Row, Table
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.records import Corpus
from halfstep.data.corpus.split_names import split_kind

UNREAD: list[object] = []
"""The cell of a column that is named as unused, and never read."""

_SPLIT_COLUMN = "(its shard's split)"


def read(
    table: Table,
    splits: Sequence[str | None],
    options: ReadOptions,
    layout: str,
    audio_column: str | None,
) -> Corpus:
    """Make a corpus of a table, given the split of each row's shard."""
    chosen = dict(options.columns)
    if audio_column:
        chosen["path"] = audio_column
    # A list's column may only name the usual splits, and a shard's may be any.
    stand_ins = {split: f"train {n}" for n, split in enumerate(dict.fromkeys(splits)) if split}
    is_by_shard = "split" not in chosen and not (len(stand_ins) <= 1 and _has_own_splits(table))
    if not stand_ins or not is_by_shard:
        return rows.read(table, replace(options, columns=chosen), layout)

    width = min(table.width, MAX_COLUMNS - 1)
    padding = [None] * width
    extended = [
        Row(where, [*cells[:width], *padding[len(cells) :], stand_ins.get(split or "")])
        for (where, cells), split in zip(table.rows, splits, strict=True)
    ]
    table = replace(table, header=[*(table.header or ())[:width], _SPLIT_COLUMN], rows=extended)
    corpus = rows.read(table, replace(options, columns=chosen | {"split": _SPLIT_COLUMN}), layout)

    split_of = {stand_in: split for split, stand_in in stand_ins.items()}
    found = columns.values_of(corpus.utterances, "split")
    set_column(corpus, "split", [split_of.get(stand_in) for stand_in in found])
    corpus.problems = [
        replace(problem, split=split_of.get(problem.split or "", problem.split))
        for problem in corpus.problems
    ]
    [reading] = corpus.readings
    roles = {role: column for role, column in reading.columns.items() if role != "split"}
    return corpus.read_as(replace(reading, columns=roles))


def set_column(corpus: Corpus, name: str, values: Sequence[object]) -> None:
    """Replace one field of all utterances."""
    if corpus.utterances:
        existing = columns.as_columns(corpus.utterances).columns
        corpus.utterances = UtteranceColumns({**existing, name: values})


def _has_own_splits(table: Table) -> bool:
    named = headers.columns_named("split", table.header or [])
    return bool(named) and any(map(split_kind, table.counts(named[0])))
