"""Making an utterance of one row of a table, once its columns have been decided."""

import os
from contextlib import suppress
from dataclasses import replace

from halfstep.data.corpus import locate
from halfstep.data.corpus.lists import cells, channels, times
from halfstep.data.corpus.lists.table import Roles, Row, Table
from halfstep.data.corpus.lists.values import Column
from halfstep.data.corpus.locate import AudioFinder
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.reading import quote
from halfstep.data.corpus.records import BadRow, Problem, Utterance
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text.textfile import TranscriptFiles
from halfstep.runtime.errors import UsageError


class RowReader:
    """Makes an utterance of each row of one table.

    ``listed`` has the column of durations that the audio is not held to, if there is one.
    """

    def __init__(
        self,
        table: Table,
        column_of: Roles,
        listed: Roles,
        finder: AudioFinder,
        options: ReadOptions,
    ) -> None:
        self.table = table
        self.column_of = column_of
        self.listed = listed
        self.finder = finder
        self.width = _usual_width(table, column_of)
        self.rows_per_file = table.counts(column_of["path"])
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
        split = split_of(self._label(row, "split"))
        source = times.segment(path, row, self.column_of)
        source = replace(source, channel=channels.channel_of(row, self.column_of))
        own_id = self._label(row, "id")
        is_one_of_several = self.rows_per_file[name] > 1
        return Utterance(
            id=own_id or id_of(str(path), source.start, source.channel, is_one_of_several),
            audio=source,
            text=text,
            speaker=self._label(row, "speaker") or None,
            split=split,
            language=self._label(row, "language") or None,
            task=self._label(row, "task") or None,
            listed_seconds=self._listed_seconds(row),
        )

    def problem(self, row: Row, cause: BadRow) -> Problem:
        """Describe a row that gives no utterance, with its split if that can be read."""
        with suppress(BadRow):
            return Problem(row.where, str(cause), split_of(self._label(row, "split")))
        return Problem(row.where, str(cause))

    def _listed_seconds(self, row: Row) -> float | None:
        for role, column in self.listed.items():
            with suppress(BadRow):
                return times.seconds_in(row.cell(column), role)
        return None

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


def split_of(label: str) -> str | None:
    """Return the split that a row names, if it does, or raise ``BadRow``."""
    split = label.lower()
    if split and not split_kind(split):
        raise BadRow(f"its split {quote(split)} is none of train, dev and test")
    return split or None


def id_of(path: str, start: float, channel: int | None, is_one_of_several: bool) -> str:
    """Name an utterance after its file, and after its place in a file that has several."""
    name = path.rpartition("/")[2].rpartition(os.sep)[2]  # as Path.stem, which is slow
    stem, _, extension = name.rpartition(".")
    if stem and extension:
        name = stem
    if is_one_of_several and channel is not None:
        name += f"-channel{channel + 1}"
    if is_one_of_several and start:
        name += f"-{start:g}"
    return name


def _usual_width(table: Table, column_of: Roles) -> int:
    """Return the number of columns. Without a header, those that few rows have do not count."""
    if table.header is not None or table.delimiter is None:
        return table.width
    width = table.width
    while width - 1 not in column_of.values() and not Column(table, width - 1).is_dense:
        width -= 1
    return width
