"""Turning the rows of a table into utterances, all by one decision about its columns."""

from collections import Counter
from dataclasses import replace

from halfstep.data.audio.source import Source
from halfstep.data.corpus import locate
from halfstep.data.corpus.lists import cells, channels, roles, times
from halfstep.data.corpus.lists.table import Roles, Row, Table, spread
from halfstep.data.corpus.lists.values import Column
from halfstep.data.corpus.locate import AudioFinder
from halfstep.data.corpus.read_options import ROLES, ReadOptions
from halfstep.data.corpus.reading import Reading, quote
from halfstep.data.corpus.records import BadRow, Corpus, Utterance
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.runtime.errors import UsageError


def read(table: Table, options: ReadOptions, layout: str = "a list") -> Corpus:
    """Make a corpus of a table. Its ``readings`` say what was decided."""
    corpus = Corpus(problems=list(table.problems))
    if not table.rows:
        return corpus
    finder = AudioFinder(table.folders)
    column_of = roles.decide(table, options, finder)
    table = _with_whole_transcripts(table, column_of)
    notes = finder.settle([str(row.cell(column_of["path"])) for row in spread(table.rows)])
    for settle in (times.settle, channels.settle):
        column_of, more_notes = settle(table, column_of, options.columns, finder)
        notes += more_notes

    reader = _RowReader(table, column_of, finder, options)
    for row in table.rows:
        try:
            corpus.utterances.append(reader.utterance(row))
        except BadRow as cause:
            corpus.add_problem(row.where, str(cause))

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


class _RowReader:
    """Makes an utterance of each row of one table."""

    def __init__(
        self, table: Table, column_of: Roles, finder: AudioFinder, options: ReadOptions
    ) -> None:
        self.table = table
        self.column_of = column_of
        self.finder = finder
        self.width = _usual_width(table, column_of)
        self.rows_per_file = Counter(table.values(column_of["path"]))
        self.transcript_files = None
        if "text" in column_of and Column(table, column_of["text"]).has_transcript_files:
            paths = [finder.locate_other(name) for name in table.values(column_of["text"])]
            self.transcript_files = TranscriptFiles(paths, table.folders[0], options.encoding)

    def utterance(self, row: Row) -> Utterance:
        """Return a row's utterance, or raise ``BadRow``."""
        self._check_width(row)
        name = self._label(row, "path")
        if not name:
            raise BadRow("it names no audio file")
        path = self.finder.locate(name)
        placeholder = locate.placeholder_in(name)
        if placeholder and not locate.is_file(path):
            raise BadRow(
                f"{name} is not found. {placeholder} stands for a folder: put the list in that "
                "folder or below it, or write the folder in its place"
            )
        text = self._text(row, name)
        split = self._label(row, "split").lower()
        if split and not split_kind(split):
            raise BadRow(f"its split {quote(split)} is none of train, dev and test")
        source = times.segment(path, row, self.column_of)
        source = replace(source, channel=channels.channel_of(row, self.column_of))
        return Utterance(
            id=self._label(row, "id") or _id_of(source, self.rows_per_file[name] > 1),
            audio=source,
            text=text,
            speaker=self._label(row, "speaker") or None,
            split=split or None,
            language=self._label(row, "language") or None,
            task=self._label(row, "task") or None,
        )

    def _check_width(self, row: Row) -> None:
        delimiter = self.table.delimiter
        if delimiter is None:
            return
        count = len(row.cells)
        if any(row.cell(index) for index in range(self.width, count)):
            raise BadRow(
                f"it has more than the {self.width} fields of the other rows, so a {delimiter!r} "
                f"in it may be text: {quote(delimiter.join(map(str, row.cells)))}"
            )
        text_column = self.column_of.get("raw_text", self.column_of.get("text", 0))
        if count <= max(self.column_of["path"], text_column):
            raise BadRow(f"it has {count} of {self.width} fields: {quote(row.cells[0])}")

    def _label(self, row: Row, role: str) -> str:
        if role not in self.column_of:
            return ""
        return cells.label(row.cell(self.column_of[role]), role)

    def _text(self, row: Row, audio_name: str) -> str:
        if "text" not in self.column_of:
            return ""
        cell = row.cell(self.column_of["text"])
        if cell == "" and "raw_text" in self.column_of:
            cell = row.cell(self.column_of["raw_text"])
        text = cells.transcript(cell, audio_name)
        if self.transcript_files is None or not text:
            return text
        try:
            return self.transcript_files.read_transcript(self.finder.locate_other(text))
        except UsageError as error:
            raise BadRow(str(error).rstrip(".")) from None


def _id_of(source: Source, is_one_of_several: bool) -> str:
    """Name an utterance after its file, and after its place in a file that has several."""
    path = source.path
    name = path.stem if path.suffix else path.name
    if is_one_of_several and source.channel is not None:
        name += f"-channel{source.channel + 1}"
    if is_one_of_several and source.start:
        name += f"-{source.start:g}"
    return name


def _usual_width(table: Table, column_of: Roles) -> int:
    """Return the number of columns. Without a header, those that few rows have do not count."""
    if table.header is not None or table.delimiter is None:
        return table.width
    width = table.width
    while width - 1 not in column_of.values() and not Column(table, width - 1).is_dense:
        width -= 1
    return width


def _holds_anything(table: Table, column: int) -> bool:
    """An object does not count, since its members are columns of their own."""
    found = (row.cell(column) for row in table.rows)
    return any(cell != "" and not isinstance(cell, dict) for cell in found)


def _with_whole_transcripts(table: Table, column_of: Roles) -> Table:
    """Join again the transcripts that a bare delimiter has split, in a list with a header.

    If another column holds prose too, the delimiter may be that one's, and the row stays too wide.
    """
    if table.header is None or table.delimiter is None or "text" not in column_of:
        return table
    width = len(table.header)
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
