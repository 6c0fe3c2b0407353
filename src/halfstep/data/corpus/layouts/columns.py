"""The usual names of a list's columns, and recognising a header by them."""

import re
from collections.abc import Sequence
from pathlib import Path

from halfstep.runtime.errors import UsageError

HEADER_WITHIN_ROWS = 50

Roles = dict[str, int]
"""The index of the column that fills each role, such as ``path`` or ``text``."""

# Each role's column names, without case or punctuation, the preferred first.
_NAMES = {
    "path": "path audiofilepath audiopath filepath wavpath wavfilename audiofilename audiofile "
    "filename wavfile audio wav file clip recording",
    "text": "text transcript transcription sentence normalizedtext normalisedtext words wrd label",
    "id": "id uttid utteranceid utt key",
    "speaker": "speaker speakerid spk spkid speakername clientid",
    "language": "language lang locale languagecode langcode sourcelang",
    "split": "split subset set partition",
    "start": "start starttime startseconds starts begin begintime offset",
    "end": "end endtime endseconds ends",
    "startms": "startms starttimems beginms",
    "endms": "endms endtimems",
    "stop": "stop",
    "duration": "duration",
}
_UNMISTAKABLE_PATH_NAMES = ("path", "filename", "file")


def roles_of(names: Sequence[str]) -> Roles:
    """Find the column of each role that these column names fill."""
    plain_names = [_plain(name) for name in names]
    roles = {}
    for role, known_names in _NAMES.items():
        for known in known_names.split():
            if known in plain_names:
                roles[role] = plain_names.index(known)
                break
    if "path" in roles and "text" not in roles:
        text_columns = [column for column, name in enumerate(names) if _is_annotated_text(name)]
        if len(text_columns) == 1:
            roles["text"] = text_columns[0]
    return roles


def parse_header(names: Sequence[str], where: str, needs_text: bool = True) -> Roles | None:
    """Return the roles if this row is a header: it names the audio, and the text if needed."""
    roles = roles_of(names)
    if "path" not in roles and "id" not in roles:
        return None
    plain_names = [_plain(name) for name in names]
    if "text" not in roles:
        has_clear_path = "path" in roles and plain_names[roles["path"]] in _UNMISTAKABLE_PATH_NAMES
        if needs_text or not (has_clear_path or "speaker" in roles):
            return None
    if "path" not in roles:
        roles["path"] = roles["id"]

    essential_names = [plain_names[roles[role]] for role in ("path", "text") if role in roles]
    for name in essential_names:
        if plain_names.count(name) > 1:
            raise UsageError(
                f"{where} has two columns named '{name}'. Rename the one that is not meant."
            )
    return roles


def no_transcripts_error(path: Path, where: str) -> UsageError:
    """Make the error for a header, at ``where``, that names the audio but no transcripts."""
    return UsageError(
        f"The header of {path} ({where}) has no column of transcripts. Name that one 'text'."
    )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_annotated_text(name: str) -> bool:
    """Match names such as "Transcription (final)"."""
    without_remark = re.sub(r"\(.*\)\s*$", "", name)
    return _plain(without_remark) in _NAMES["text"].split()
