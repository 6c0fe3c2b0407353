"""Turning the rows of a table into utterances, all by one decision about its columns."""

from dataclasses import replace

from halfstep.data.corpus.columns import MANY_UTTERANCES
from halfstep.data.corpus.lists import channels, many_rows, roles, times
from halfstep.data.corpus.lists.row_reader import RowReader
from halfstep.data.corpus.lists.table import Roles, Row, Table, spread
from halfstep.data.corpus.lists.values import Column
from halfstep.data.corpus.locate import AudioFinder
from halfstep.data.corpus.read_options import ROLES, ReadOptions, plain_role
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import BadRow, Corpus
from halfstep.runtime.system.console import warn

_ROWS_TO_WARN_EARLY = 100
"""The missing files of a shorter list are named soon enough."""


def read(table: Table, options: ReadOptions, layout: str = "a list") -> Corpus:
    """Make a corpus of a table. Its ``readings`` say what was decided."""
    corpus = Corpus(problems=list(table.problems))
    if not table.rows:
        return corpus
    finder = AudioFinder(table.folders)
    column_of = roles.decide(table, options, finder)
    table = _with_whole_transcripts(table, column_of)
    names = [str(row.cell(column_of["path"])) for row in spread(table.rows)]
    notes = finder.settle(names)
    if finder.found_none and len(table.rows) >= _ROWS_TO_WARN_EARLY:
        warn(
            f"Of {len(names)} audio files from all over {table.name}, none exists, such as "
            f"{finder.locate(names[0])}. Its paths must be absolute, or relative to the list."
        )
    durations = {role: at for role, at in column_of.items() if plain_role(role) == "duration"}
    for settle in (times.settle, channels.settle):
        column_of, more_notes = settle(table, column_of, options.columns, finder)
        notes += more_notes

    listed = {role: at for role, at in durations.items() if role not in column_of}
    reader = RowReader(table, column_of, listed, finder, options)
    if len(table.rows) >= MANY_UTTERANCES and many_rows.suits(reader):
        corpus.add(many_rows.read(reader))
    else:
        for row in table.rows:
            try:
                corpus.append(reader.utterance(row))
            except BadRow as cause:
                corpus.problems.append(reader.problem(row, cause))

    if "raw_text" in column_of:
        notes.append(
            f"Where that text is empty, it is column {table.label(column_of['raw_text'])}."
        )
    unused = [index for index in range(reader.width) if index not in column_of.values()]
    reading = Reading(
        source=table.name,
        layout=layout,
        columns={role: table.label(column_of[role]) for role in ROLES if role in column_of},
        unused=tuple(table.label(index) for index in unused if _holds_anything(table, index)),
        notes=tuple(notes),
    )
    return corpus.read_as(reading)


def _holds_anything(table: Table, column: int) -> bool:
    """Tell whether a column has a value. An object is none, since its members are columns."""
    found = (row.cell(column) for row in table.rows)
    return any(cell != "" and not isinstance(cell, dict) for cell in found)


def _with_whole_transcripts(table: Table, column_of: Roles) -> Table:
    """Join again the transcripts that a bare delimiter has split, in a list with a header.

    If another column holds prose too, the delimiter may be that one's, and the row stays too wide.
    """
    if table.header is None or table.delimiter is None or "text" not in column_of:
        return table
    width = len(table.header)
    if all(len(row.cells) <= width for row in table.rows):
        return table
    fitting = [row for row in table.rows if not any(map(row.cell, range(width, len(row.cells))))]
    if len(fitting) == len(table.rows):
        return table
    text = column_of["text"]
    evidence = replace(table, rows=fitting)
    others = [index for index in range(table.width) if index not in (text, column_of["path"])]
    if any(Column(evidence, index).has_prose for index in others):
        return table
    return replace(table, rows=[_joined(row, text, width, table.delimiter) for row in table.rows])


def _joined(row: Row, text: int, width: int, delimiter: str) -> Row:
    fields = [str(cell) for cell in row.cells]
    while len(fields) > width and not fields[-1].strip():
        fields.pop()
    end = text + len(fields) - width + 1
    if end <= text + 1:
        return row
    # In "Smith, John" the space shows whose comma it is.
    splits_a_later_field = any(field.startswith(" ") for field in fields[end:])
    if splits_a_later_field and not fields[end - 1].startswith(" "):
        return row
    return Row(row.where, [*fields[:text], delimiter.join(fields[text:end]), *fields[end:]])
