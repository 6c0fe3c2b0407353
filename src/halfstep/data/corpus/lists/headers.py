"""The usual names of a list's columns, and recognising a header by them."""

import re
from collections.abc import Mapping, Sequence

from halfstep.data.corpus.lists.table import MAX_COLUMNS
from halfstep.data.corpus.locate import has_audio_extension

HEADER_WITHIN_ROWS = 50

# Each role's column names, without case or punctuation, the preferred first.
_NAMES = {
    "path": "path audiofilepath audiopath filepath wavpath wavfilename audiofilename audiofile "
    "filename wavfile audio wav file clip recording audiolocalpath",
    "text": "text transcript transcription sentence words wrd txt srctext transcriptpath textpath "
    "textfilepath",
    "normalised": "normalizedtext normalisedtext textnormalized normalizedtranscription "
    "normalizedtranscript",
    "label": "utterance target label",
    "id": "id uttid utteranceid utt key",
    "speaker": "speaker speakerid spk spkid speakername clientid",
    "language": "language lang locale languageid languagecode langcode sourcelang srclang",
    "target_language": "targetlang tgtlang",
    "channel": "channel channelid channelselector",
    "split": "split subset set partition",
    "task": "task",
    "start": "start starttime startseconds startsec starts begin begintime onset offset",
    "end": "end endtime endseconds endsec ends stop stoptime",
    "start_ms": "startms starttimems beginms offsetms",
    "end_ms": "endms endtimems",
    "start_sample": "startsample",
    "end_sample": "endsample",
    "duration": "duration dur durationseconds durationsec",
    "duration_ms": "durationms",
}
_MAX_NAME_CHARACTERS = 100


def columns_named(role: str, names: Sequence[str]) -> list[int]:
    """Return the columns that have one of a role's usual names, the preferred name first.

    Beside the roles of ``--columns`` there are ``target_language`` and two kinds of name for text:
    ``normalised``, and ``label`` for those that are just as often something else.
    """
    known = _NAMES.get(role, "").split()
    plain_names = [plain(name) for name in names[:MAX_COLUMNS]]
    columns = [column for column, name in enumerate(plain_names) if name in known]
    without_remarks = [column for column in columns if "(" not in names[column]]
    return sorted(without_remarks or columns, key=lambda column: known.index(plain_names[column]))


def plain(name: str) -> str:
    """Return a name without case, punctuation or a remark: ``text`` for "Text (final)"."""
    # A unit of time is no mere remark.
    without_remark = re.sub(r"\((?!ms\)).*\)\s*$", "", name[:_MAX_NAME_CHARACTERS])
    return re.sub(r"[\W_]", "", without_remark.lower())


def names_text(names: Sequence[str]) -> bool:
    """Tell whether one of these names is that of a column of transcripts."""
    return bool(columns_named("text", names) or columns_named("normalised", names))


def is_full_header(names: Sequence[str]) -> bool:
    """Tell whether a row names both the audio and the text, and so is a header beyond doubt."""
    names_audio = columns_named("path", names) or columns_named("id", names)
    return bool(names_audio) and names_text(names) and not any(map(has_audio_extension, names))


def find_above(
    rows: Sequence[Sequence[str]], first_row: Sequence[str] | None, chosen: Mapping[str, str]
) -> int | None:
    """Return the index of a header that lacks the usual name of the audio or of the text.

    Args:
        rows: Those above the first that names audio.
        first_row: That one, if there is one.
        chosen: The columns of ``--columns``.
    """
    chosen_names = {plain(name) for name in chosen.values() if not name.isdecimal()} - {""}
    for index, names in enumerate(rows):
        names_speakers = columns_named("id", names) and columns_named("speaker", names)
        has_usual_name = columns_named("path", names) or names_text(names) or names_speakers
        has_chosen_name = not chosen_names.isdisjoint(map(plain, names))
        if filled(names) > 1 and (has_usual_name or has_chosen_name):
            return index
    if rows and first_row and _is_foreign_header(rows[-1], first_row):
        return len(rows) - 1
    return None


def filled(row: Sequence[str]) -> int:
    """Count the cells that hold anything. A title has one."""
    return sum(1 for cell in row if cell.strip())


def of_well_known_list(row: Sequence[str]) -> list[str] | None:
    """Return the names of the columns of a published list that comes without a header."""
    if len(row) == 6 and all(cell.endswith(".npy") for cell in row[:3]):  # SV2TTS's
        return ["waveform", "path", "embedding", "samples", "frames", "text"]
    has_fleurs_shape = len(row) == 7 and row[0].isdecimal() and row[5].isdecimal()
    if has_fleurs_shape and row[1].endswith(".wav") and row[4].rstrip().endswith("|"):
        return [
            *("sentence_id", "file_name", "raw_transcription", "transcription"),
            *("characters", "num_samples", "gender"),
        ]
    return None


def _is_foreign_header(row: Sequence[str], first_row: Sequence[str]) -> bool:
    """Tell whether ``row`` has a word, such as "Datei", where the row below has a file's name."""
    for name, below in zip(row, first_row, strict=False):
        if has_audio_extension(below):
            return filled(row) > 1 and not re.search(r"[./\\\d]", name)
    return False
