"""Lists in Excel workbooks."""

import warnings
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from halfstep.data.corpus.lists import headers, rows
from halfstep.data.corpus.lists.guesses import NoTextColumn
from halfstep.data.corpus.lists.table import MAX_COLUMNS, Row, Table
from halfstep.data.corpus.locate import AudioFinder, list_folders
from halfstep.data.corpus.read_options import ReadOptions
from halfstep.data.corpus.records import Corpus
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text.textfile import require_size
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system import witnesses

SUFFIXES = (".xlsx", ".xlsm")
UNREADABLE = (".xls", ".ods", ".numbers")

_FORMATS_AS_TYPED = ("General", "@", "0")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, ValueError, SyntaxError)


def read(path: Path, options: ReadOptions) -> Corpus:
    """Read every visible sheet that holds a list. One that is named after a split is that split."""
    sheets = {
        title: _as_table(path, title, found, options) for title, found in _sheets(path).items()
    }
    tables = {title: table for title, table in sheets.items() if table is not None}
    if not tables:
        raise UsageError(f"No sheet of {path} has a header with the columns 'path' and 'text'.")

    corpus = Corpus()
    refusals = {}
    for title, table in tables.items():
        try:
            sheet = rows.read(table, options)
        except NoTextColumn as error:
            refusals[table.name] = error
        else:
            corpus.add(sheet.as_split(title.lower() if split_kind(title) else None))

    if refusals and not corpus.utterances:
        raise next(iter(refusals.values()))
    for name, refusal in refusals.items():
        corpus.add_problem(name, str(refusal).rstrip("."))
    return corpus


def _sheets(path: Path) -> dict[str, list[Row]]:
    """Return the rows of each visible sheet, by its title."""
    import openpyxl

    witnesses.note(path, "content")
    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions that it drops
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: _rows(sheet, path) for sheet in sheets}
    except _DAMAGE as error:
        raise UsageError(
            f"{path} is damaged, has a password, or is not a workbook ({first_line(error)}). "
            "Save it again as .xlsx or as CSV."
        ) from None


def _rows(sheet: Any, path: Path) -> list[Row]:
    """Return the rows that hold anything."""
    sheet.reset_dimensions()  # other programs than Excel often write them wrongly
    found = []
    for number, cells in enumerate(sheet.iter_rows(), 1):
        values = [_value(cell) for cell in cells[:MAX_COLUMNS]]
        if any(str(value).strip() for value in values):
            found.append(Row(f"{path} sheet '{sheet.title}' row {number}", values))
    return found


def _as_table(path: Path, title: str, found: Sequence[Row], options: ReadOptions) -> Table | None:
    """Find a sheet's header, or else its first row that names audio. A sheet of notes has none."""
    folders = list_folders(path)
    finder = AudioFinder(folders)
    top = [[str(cell) for cell in row.cells] for row in found[: headers.HEADER_WITHIN_ROWS]]
    header = next((at for at, row in enumerate(top) if headers.is_full_header(row)), None)
    first = None
    if header is None:
        first = next((at for at, row in enumerate(top) if any(map(finder.names_audio, row))), None)
        first_row = None if first is None else top[first]
        header = headers.find_above(top[:first], first_row, options.columns)

    if header is not None:
        names = top[header]
        body = [row for row in found[header + 1 :] if row.cells != found[header].cells]
    elif first is not None:
        names = None
        body = [row for at, row in enumerate(found) if at >= first or headers.filled(top[at]) > 1]
    else:
        return None
    return Table(name=f"{path} sheet '{title}'", header=names, rows=body, folders=folders)


def _value(cell: Any) -> object:
    """Return a cell as the string that the user saw, or else as the number or date that it is.

    What a format makes of those, such as "50%" or "May 5", is not stored in the file.
    """
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "")  # an escaped carriage return
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and cell.number_format in _FORMATS_AS_TYPED:
        if float(value).is_integer():
            return str(int(value))
        return value if cell.number_format == "0" else str(value)
    return value
