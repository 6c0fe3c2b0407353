"""Lists in Excel workbooks."""

import datetime
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from halfstep.data.corpus.layouts import columns
from halfstep.data.corpus.layouts.locate import beside, exists, locate
from halfstep.data.corpus.utterance import Corpus, Problem, joined, kind_of
from halfstep.data.text.textfile import require_size
from halfstep.runtime.errors import UsageError, first_line

SUFFIXES = (".xlsx", ".xlsm")
UNREADABLE = (".xls", ".ods", ".numbers", ".parquet")

_MOST_COLUMNS = 256
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, ValueError, SyntaxError)


def read(path: Path, needs_text: bool = True) -> Corpus:
    """Every visible sheet that holds a list. One that is named after a split is that split."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions that it drops
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            found = [_read_sheet(sheet, path, needs_text) for sheet in sheets]
    except _DAMAGE as error:
        raise UsageError(
            f"{path} is damaged, has a password, or is no workbook ({first_line(error)}). Save it "
            "again as .xlsx or as CSV."
        ) from None
    if lists := [part for part in found if isinstance(part, Corpus)]:
        cause = "its header has no column of transcripts; name that one 'text'"
        skipped = [Problem(f"{path} {part}", cause) for part in found if isinstance(part, str)]
        return joined([*lists, Corpus([], skipped)])
    if textless := next((part for part in found if isinstance(part, str)), None):
        raise columns.no_transcripts(path, textless)
    raise UsageError(f"No sheet of {path} has a header with the columns 'path' and 'text'.")


def _read_sheet(sheet: Any, path: Path, needs_text: bool) -> Corpus | str | None:
    """The sheet's list, or the place of a header that lacks transcripts, or nothing."""
    sheet.reset_dimensions()  # other programs than Excel often write them wrongly
    cells = sheet.iter_rows(values_only=True)
    rows: Iterator[tuple[int, list[str]]] = (
        (number, list(map(_text, row[:_MOST_COLUMNS]))) for number, row in enumerate(cells, 1)
    )
    folders, textless = beside(path), None
    top = list(itertools.islice(rows, columns.HEADER_WITHIN_ROWS))
    for at, (number, names) in enumerate(top):
        where = f"sheet '{sheet.title}' row {number}"
        if roles := columns.header(names, f"{path} {where}", needs_text):
            top = top[at + 1 :]
            break
        if "path" in columns.roles(names) and sum(map(bool, names)) > 1:
            textless = textless or where
    else:
        if textless or not _is_headless([row for _, row in top], folders):
            return textless
        roles, names = {"path": 0, "text": 1}, []
    filled = (row for row in itertools.chain(top, rows) if any(map(str.strip, row[1])))
    found = (
        (
            f"{path} sheet '{sheet.title}' row {n}",
            {k: row[at] for k, at in roles.items() if row[at:]},
        )
        for n, row in filled
        if row != names
    )
    corpus = columns.corpus(found, folders)
    return corpus.as_split(sheet.title.lower() if kind_of(sheet.title) else None)


def _is_headless(rows: Sequence[list[str]], folders: Sequence[Path]) -> bool:
    is_narrow = not any(any(row[2:]) for row in rows)
    return is_narrow and any(len(row) > 1 and exists(locate(row[0], folders)) for row in rows)


def _text(value: object) -> str:
    """A cell as it was typed: Excel turns 12 into a float, and 0:01:30 into a time."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else str(value).replace("_x000D_", "")
