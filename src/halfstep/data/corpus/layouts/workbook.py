"""Lists in Excel workbooks."""

import datetime
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from halfstep.data.corpus.layouts import columns
from halfstep.data.corpus.layouts.delimited import Record
from halfstep.data.corpus.layouts.locate import is_file, list_folders, locate
from halfstep.data.corpus.layouts.rows import corpus_from_rows
from halfstep.data.corpus.records import Corpus, concatenate
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text.textfile import require_size
from halfstep.runtime.errors import UsageError, first_line

SUFFIXES = (".xlsx", ".xlsm")
UNREADABLE = (".xls", ".ods", ".numbers", ".parquet")

_MAX_COLUMNS = 256
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, ValueError, SyntaxError)


def read(path: Path, needs_text: bool = True) -> Corpus:
    """Read every visible sheet that holds a list. One that is named after a split is that split."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions that it drops
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            results = [_read_sheet(sheet, path, needs_text) for sheet in sheets]
    except _DAMAGE as error:
        raise UsageError(
            f"{path} is damaged, has a password, or is not a workbook ({first_line(error)}). "
            "Save it again as .xlsx or as CSV."
        ) from None

    lists = [result for result in results if isinstance(result, Corpus)]
    headers_without_text = [result for result in results if isinstance(result, str)]
    if not lists and headers_without_text:
        raise columns.no_transcripts_error(path, headers_without_text[0])
    if not lists:
        raise UsageError(f"No sheet of {path} has a header with the columns 'path' and 'text'.")
    corpus = concatenate(lists)
    for where in headers_without_text:
        cause = "its header has no column of transcripts; name that one 'text'"
        corpus.add_problem(f"{path} {where}", cause)
    return corpus


def _read_sheet(sheet: Any, path: Path, needs_text: bool) -> Corpus | str | None:
    """Return the sheet's list, or the place of a header that lacks transcripts, or nothing."""
    records = _records(sheet)
    top = list(itertools.islice(records, columns.HEADER_WITHIN_ROWS))
    header_without_text = None
    for number, names in top:
        where = f"sheet '{sheet.title}' row {number}"
        roles = columns.parse_header(names, f"{path} {where}", needs_text)
        if roles:
            body = itertools.chain(top[number:], records)
            without_headers = (record for record in body if record.fields != names)
            return _to_corpus(without_headers, roles, path, sheet.title)
        filled = [name for name in names if name]
        if not header_without_text and len(filled) > 1 and "path" in columns.roles_of(names):
            header_without_text = where

    if header_without_text:
        return header_without_text
    if _is_list_without_header([record.fields for record in top], list_folders(path)):
        return _to_corpus(itertools.chain(top, records), {"path": 0, "text": 1}, path, sheet.title)
    return None


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # other programs than Excel often write them wrongly
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        yield Record(number, [_cell_text(cell) for cell in cells[:_MAX_COLUMNS]])


def _to_corpus(records: Iterable[Record], roles: columns.Roles, path: Path, title: str) -> Corpus:
    rows = []
    for number, fields in records:
        if any(field.strip() for field in fields):
            row = {role: fields[column] for role, column in roles.items() if column < len(fields)}
            rows.append((f"{path} sheet '{title}' row {number}", row))
    split = title.lower() if split_kind(title) else None
    return corpus_from_rows(rows, list_folders(path)).as_split(split)


def _is_list_without_header(rows: Sequence[list[str]], folders: Sequence[Path]) -> bool:
    """Tell whether there are just two columns, of which the first names audio."""
    if any(any(row[2:]) for row in rows):
        return False
    return any(len(row) > 1 and is_file(locate(row[0], folders)) for row in rows)


def _cell_text(value: object) -> str:
    """Return a cell as it was typed: Excel turns 12 into a float, and 0:01:30 into a time."""
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    if isinstance(value, bool):
        return str(value).upper()
    return str(value).replace("_x000D_", "")  # an escaped carriage return
