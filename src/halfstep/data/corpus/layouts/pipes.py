"""Shell commands in manifests. Those that merely decode one file are understood, and not run."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio.source import Source
from halfstep.data.corpus.locate import is_file, locate

_FILE = r"\0(?P<file>[^-\0][^\0]*)"
_SOX_FORMAT = r"(?:\0(?:-[trcbe]\0[\w.-]+|-[trcb]\w+|-[GRqsDV]\d?|--(?:type|rate|bits)[\0=]\w+))*"
_FFMPEG_FLAGS = (
    r"(?:\0(?:-(?:ar|ac|ab|f|acodec|c:a|v|loglevel)\0\w+|-(?:vn|y|nostdin|hide_banner)))*"
)

# The arguments that each program may have, each after a NUL.
# Changes of sample rate, width and format do not matter, as all is resampled.
_DECODERS = {
    "cat": _FILE,
    "flac": rf"(?:\0(?:-[cdsf]+|--(?:decode|stdout|silent|totally-silent)))*{_FILE}(?:\0-[cds]+)*",
    "sph2pipe": rf"(?:\0(?:-f\0\w+|-[pua]|-c\0(?P<channel>[12])))*{_FILE}",
    "sox": rf"{_SOX_FORMAT}{_FILE}{_SOX_FORMAT}\0-"
    r"(?:\0(?:remix\0(?P<channel>[1-9]\d?)|rate(?:\0-\w)?\0\w+|channels\0\d|dither))*",
    "ffmpeg": rf"{_FFMPEG_FLAGS}\0-i{_FILE}{_FFMPEG_FLAGS}\0(?:-|pipe:1?)",
}


def source(command: str, folders: Sequence[Path]) -> Source:
    """Return the file that ``command`` decodes, or else the command itself."""
    words = _split_words(command)
    decoding = _match_decoder(command, words)
    if decoding is None:
        return Source(_working_folder(words, folders).absolute(), command=command)
    channel = decoding.groupdict().get("channel")  # counted from 1
    path = locate(decoding["file"], folders)
    return Source(path, channel=int(channel) - 1 if channel else None)


def _split_words(command: str) -> list[str]:
    if sys.platform == "win32":
        command = command.replace("\\", "/")
    try:
        return shlex.split(command)
    except ValueError:
        return []


def _match_decoder(command: str, words: list[str]) -> re.Match[str] | None:
    if not words:
        return None
    program = Path(words[0]).name.removesuffix(".exe")
    unquoted = re.sub(r"'[^']*'|\"[^\"$`]*\"", "", command)
    needs_shell = re.search(r"[|&;<>$`*?(]", unquoted)
    if program not in _DECODERS or needs_shell:
        return None
    arguments = "".join(f"\0{word}" for word in words[1:])
    return re.fullmatch(_DECODERS[program], arguments)


def _working_folder(words: list[str], folders: Sequence[Path]) -> Path:
    """Return the first folder from which a relative path of the command leads to a file."""
    relative = [word for word in words if not Path(word).is_absolute()]
    for folder in folders:
        if any(is_file(folder / word) for word in relative):
            return folder
    return Path()
