"""``--config FILE.toml``: flags from a file, which those on the command line override."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any

from halfstep.data.text.textfile import read_lines
from halfstep.engine.options import flag
from halfstep.runtime.errors import UsageError, unknown

_PATH_FLAGS = ("--out", "--valid", "--from", "--encoder")


def expand(arguments: list[str], command: Any) -> list[str]:
    """The arguments with the file's settings appended, so that one parser checks them all."""
    words = [w for a in arguments for w in (a.split("=", 1) if a.startswith("--") else [a])]
    if "--config" not in words[:-1]:
        return arguments
    path = Path(words[words.index("--config") + 1])
    try:
        settings = tomllib.loads("\n".join(read_lines(path)))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    names = {field.name for field in dataclasses.fields(command)} - {"recipe", "data", "config"}
    known = sorted(flag(name).removeprefix("--") for name in names)
    given = {word.replace("_", "-") for word in words}
    for key, value in settings.items():
        if (name := key.replace("_", "-")) not in known:
            raise unknown(f"setting for {path} named", key, known)
        if (option := f"--{name}") in given or value is False:
            continue
        values = [] if value is True else value if isinstance(value, list) else [value]
        if option in _PATH_FLAGS:  # relative to the file, as the paths in a list are
            beside = [path.parent / str(part) for part in values]
            is_hub_name = option == "--from" and not all(map(Path.exists, beside))
            values = values if is_hub_name else beside
        arguments = [*arguments, option, *map(str, values)]
    return arguments
