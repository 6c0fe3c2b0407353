"""Shell commands in manifests. Those that merely decode one file are understood, and not run."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.locate import exists, locate

_FILE = r"\0(?P<file>[^-\0][^\0]*)"
_SOX_FORMAT = r"(?:\0(?:-[trcbe]\0[\w.-]+|-[trcb]\w+|-[GRqsDV]\d?|--(?:type|rate|bits)[\0=]\w+))*"
_FFMPEG_FLAGS = (
    r"(?:\0(?:-(?:ar|ac|ab|f|acodec|c:a|v|loglevel)\0\w+|-(?:vn|y|nostdin|hide_banner)))*"
)

# Words are joined by NUL. Changes of rate, width and format do not matter, as all is resampled.
_DECODERS = {
    "cat": _FILE,
    "flac": rf"(?:\0(?:-[cdsf]+|--(?:decode|stdout|silent|totally-silent)))*{_FILE}(?:\0-[cds]+)*",
    "sph2pipe": rf"(?:\0(?:-f\0\w+|-[pua]|-c\0(?P<channel>[12])))*{_FILE}",
    "sox": rf"{_SOX_FORMAT}{_FILE}{_SOX_FORMAT}\0-"
    r"(?:\0(?:remix\0(?P<channel>[1-9]\d?)|rate(?:\0-\w)?\0\w+|channels\0\d|dither))*",
    "ffmpeg": rf"{_FFMPEG_FLAGS}\0-i{_FILE}{_FFMPEG_FLAGS}\0(?:-|pipe:1?)",
}


def source(command: str, folders: Sequence[Path]) -> Source:
    """The file that ``command`` decodes, or else the command itself."""
    try:
        words = shlex.split(command.replace("\\", "/") if sys.platform == "win32" else command)
    except ValueError:
        words = []
    unquoted = re.sub(r"'[^']*'|\"[^\"$`]*\"", "", command)
    pattern = _DECODERS.get(Path(words[0]).name.removesuffix(".exe")) if words else None
    if pattern and not re.search(r"[|&;<>$`*?(]", unquoted):
        arguments = "".join(f"\0{word}" for word in words[1:])
        if found := re.fullmatch(pattern, arguments):
            channel = found.groupdict().get("channel")
            path = locate(found["file"], folders)
            return Source(path, channel=int(channel) - 1 if channel else None)
    # It runs where its relative paths lead somewhere.
    relative = [word for word in words if not Path(word).is_absolute()]
    roots = (folder for folder in folders if any(exists(folder / word) for word in relative))
    return Source(next(roots, Path()).absolute(), command=command)
