"""``--config FILE.toml``: flags from a file, which those on the command line override."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from halfstep.cli import grammar
from halfstep.runtime.errors import UsageError, unknown_name_error
from halfstep.runtime.flags import Flag
from halfstep.runtime.system import remote


def words_from(declarations: Mapping[str, Flag], words: Sequence[str]) -> list[str]:
    """Give the file's settings as more words for the command line, so one parser checks all."""
    scanned = grammar.scan(declarations.values(), words)
    file = scanned.value_of("--config")
    if file is None or "config" not in declarations:
        return []
    path = Path(file)
    by_key = {
        flag.spelling.removeprefix("--"): flag
        for flag in declarations.values()
        if not flag.positional and flag.name != "config"
    }
    more_words = []
    for key, value in _read(path, scanned.value_of("--encoding")).items():
        flag = by_key.get(key.replace("_", "-"))
        if flag is None:
            raise unknown_name_error(f"setting for {path} named", key, sorted(by_key))
        if flag.spelling not in scanned.values and value is not False:
            more_words += [flag.spelling, *_value_words(flag, value, path.parent)]
    return more_words


def _read(path: Path, encoding: str | None) -> dict[str, Any]:
    from halfstep.data.text.textfile import read_lines

    try:
        return tomllib.loads("\n".join(read_lines(path, encoding)))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def _value_words(flag: Flag, value: object, folder: Path) -> list[str]:
    """Give a setting's values as words. Paths are relative to the file, as those in a list are."""
    if value is True:
        return []
    parts = value if isinstance(value, list) else [value]
    words = [str(part) for part in parts]
    if flag.value_type is not Path:
        return words
    words = list(map(os.path.expanduser, words))  # as a shell would
    paths = [Path(word) if remote.is_url(word) else folder / word for word in words]
    if flag.may_be_hub_name and not all(path.exists() for path in paths):
        return words
    return [str(path) for path in paths]
