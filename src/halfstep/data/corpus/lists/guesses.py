"""Telling the columns of a list by their values, where no header names them.

A column is taken only if the values leave no doubt. Otherwise the list is refused, with the
``--columns`` that settles it.
"""

import re
from collections.abc import Sequence

from halfstep.data.corpus.lists.table import Roles, Table, spread
from halfstep.data.corpus.lists.values import Column
from halfstep.data.corpus.locate import AudioFinder, has_audio_extension
from halfstep.data.corpus.reading import quote
from halfstep.data.corpus.split_names import split_kind
from halfstep.runtime.errors import UsageError

# The rarer codes are left out, since they are more often a speaker's initials.
_LANGUAGE_CODE = re.compile(
    "(?:ar|bg|bn|ca|cs|cy|da|de|el|en|es|et|eu|fa|fi|fr|he|hi|hr|hu|id|it|ja|jp|kk|ko|kr|lt|lv|ms"
    "|nb|nl|no|pl|pt|ro|ru|sk|sl|sr|sv|sw|ta|te|th|tr|uk|ur|uz|vi|zh|yue|cmn|eng|deu|fra|spa|jpn)"
    "(?:[-_][a-z]{2,4})?",
    re.IGNORECASE,
)
_NOT_SPEAKERS = (
    *("m", "f", "male", "female", "other", "true", "false", "yes", "no", "_", "-"),
    *("neutral", "happy", "sad", "angry", "fear", "disgust", "surprise", "calm"),
)
_OFTEN_SAID_ALONE = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("go", "stop", "start", "up", "down", "forward", "backward", "open", "close", "play", "pause"),
)
"""The words of corpora of digits and of commands."""
_LEAST_SHARE_OFTEN_SAID = 0.25
_ROWS_TO_SHOW_REPEATS = 4
"""In a shorter list, it means nothing that no value comes twice."""


class NoPathColumn(UsageError):
    """No column of a list names audio."""


class NoTextColumn(UsageError):
    """A list has no column of transcripts, or several that could be it."""


def path_column(table: Table, columns: Sequence[Column], finder: AudioFinder) -> int:
    """Return the column whose values end as audio files do, or else name files that exist."""
    candidates = [column for column in columns if column.mostly(has_audio_extension)]
    if len(candidates) > 1:
        raise several_error(table, "path", candidates)
    if candidates:
        return candidates[0].index

    def files_found(column: Column) -> int:
        return sum(finder.names_audio(str(row.cell(column.index))) for row in spread(table.rows))

    best = max(columns, key=files_found, default=None)
    if best is None or not files_found(best):
        raise NoPathColumn(
            f"No column of {table.name} names audio files that exist. Choose one, as in --columns "
            "path=1. Paths are absolute, or relative to the list."
        )
    return best.index


def text_roles(table: Table, columns: Sequence[Column]) -> Roles:
    """Return the column of the transcripts, and that of their raw form if there are both."""
    versions = _versions_of_texts([column for column in columns if column.has_words])
    last_dense = max((column.index for column in columns if column.is_dense), default=0)
    texts = {}
    for group in versions:
        fullest = max(group, key=lambda column: column.filled)
        # Only at the end of the rows is a sparse column likely to come of stray delimiters.
        has_gaps = fullest.has_prose and fullest.index < last_dense
        if fullest.is_dense or has_gaps or len(versions) == 1:
            texts[fullest] = group
    # Digits may be what is said, so whole numbers and codes count against a column of single words.
    others = [column for column in columns if column.is_dense and column.may_be_labels]
    rivals = [*texts, *(column for column in others if not column.has_words)]

    files = [column for column in columns if column.has_transcript_files]
    if len(files) == 1 and not any(column.has_prose for column in texts):
        return {"text": files[0].index}
    for column, group in texts.items():
        if all(_outweighs(column, rival) for rival in rivals if rival is not column):
            _refuse_classes(table, column)
            return _normalised_and_raw(group)
    if len(rivals) > 1 and texts:
        raise several_error(table, "text", rivals)
    raise no_text_error(table, columns)


def _normalised_and_raw(versions: Sequence[Column]) -> Roles:
    """Of several forms of one text, take the last of those with the fewest digits."""
    by_digits = sorted(versions, key=lambda column: (column.share(_has_digit), -column.index))
    roles = {"text": by_digits[0].index}
    fullest = max(by_digits, key=lambda column: column.filled)
    if fullest is not by_digits[0]:
        roles["raw_text"] = fullest.index
    return roles


def label_roles(columns: Sequence[Column], path: int) -> Roles:
    """Return the columns of the language, the split and the speaker, where there is just one."""
    candidates: dict[str, list[int]] = {"language": [], "split": [], "speaker": []}
    for column in columns:
        if not column.is_dense or column.holds_only(_NOT_SPEAKERS):
            continue
        if _has_languages(column):
            candidates["language"].append(column.index)
        elif _has_splits(column):
            candidates["split"].append(column.index)
        elif _may_be_speakers(column, path) and not _has_digits_or_commands(column):
            candidates["speaker"].append(column.index)
    return {role: found[0] for role, found in candidates.items() if len(found) == 1}


def refuse_misnamed_text(table: Table, text: Column, others: Sequence[Column]) -> None:
    """Refuse a column that is named as the text, but holds counts, ids or files such as a.json."""
    prose = [column for column in others if column.is_dense and column.has_prose]
    if prose and not text.has_words and not text.has_files:
        raise several_error(table, "text", [text, *prose])
    has_spaces = text.mostly(lambda value: " " in value)
    if text.has_files and not has_spaces and not text.has_transcript_files:
        raise NoTextColumn(
            f"Column {text.label} of {table.name} names files, such as {quote(text.example)}, and "
            "only .txt and .lab files are read as transcripts. Put the text in the list, or give "
            f"--columns text={text.label} if that is what is said."
        )


def no_text_error(table: Table, columns: Sequence[Column]) -> NoTextColumn:
    """Make the error for a list in which nothing is sure to be the transcripts."""
    message = f"{table.name} has no column of transcripts."
    filled = [column for column in columns if column.filled]
    if filled:
        likeliest = max(filled, key=_likeness_to_text)
        message += (
            f" Beside the audio it has {_with_examples(filled)}. If one of those is what is said, "
            f"choose it, as in --columns text={likeliest.label}."
        )
    return NoTextColumn(f"{message} Only vocoders and speaker encoders need none.")


def several_error(table: Table, role: str, candidates: Sequence[Column]) -> UsageError:
    """Make the error for a role that several columns could fill."""
    kind = NoTextColumn if role == "text" else UsageError
    in_order = sorted(candidates, key=lambda column: column.index)
    example = max(in_order, key=_likeness_to_text)
    return kind(
        f"Several columns of {table.name} could be the {role}: {_with_examples(in_order)}. Choose "
        f"one, as in --columns {role}={example.label}."
    )


def _likeness_to_text(column: Column) -> tuple[bool, bool, int]:
    """Rank columns, only to choose the one that a message gives as its example."""
    return column.has_prose, column.has_words and not _has_languages(column), column.distinct


def _with_examples(columns: Sequence[Column]) -> str:
    shown = [f"column {column.label} ({quote(column.example)})" for column in columns[:8]]
    return ", ".join(shown)


def _versions_of_texts(columns: Sequence[Column]) -> list[list[Column]]:
    """Group neighbours that hold the same text, as LJSpeech's raw and normalised columns do."""
    groups: list[list[Column]] = []
    for column in columns:
        if groups and groups[-1][-1].has_same_text(column):
            groups[-1].append(column)
        else:
            groups.append([column])
    return groups


def _outweighs(text: Column, rival: Column) -> bool:
    """Tell whether ``text`` is plainly the transcripts, and ``rival`` only a label on them."""
    if not rival.has_words:
        return text.has_prose or text.distinct > rival.distinct
    if not text.has_prose or not rival.may_be_names or _may_be_said(rival, text):
        return False
    if not rival.repeats:
        is_short_list = rival.filled < _ROWS_TO_SHOW_REPEATS
        # In another script than Latin, a word beside a sentence is as often what that translates.
        is_latin = rival.mostly(str.isascii)
        is_wordier = text.has_phrases and not rival.has_any_phrase
        return is_short_list and is_latin and is_wordier and text.distinct >= rival.distinct
    if rival.distinct > 1 and len(text.pairs_with(rival)) == text.distinct == rival.distinct:
        return False  # one may translate the other
    if text.has_sentences and not rival.has_any_phrase:
        return True
    margin = 2 if rival.has_any_phrase else 1
    return text.distinct > margin * rival.distinct


def _may_be_said(words: Column, sentences: Column) -> bool:
    """Tell whether a column of single words may be what is said, and the sentences about that.

    Speakers' names are not digits or commands, and do not follow from the text.
    """
    if words.holds_only(_NOT_SPEAKERS) or _has_languages(words) or _has_splits(words):
        return False
    if _has_digits_or_commands(words):
        return True
    pairs = words.pairs_with(sentences)
    if words.distinct > 1 and sentences.repeats and len(pairs) == sentences.distinct:
        return True  # a sentence always comes with the same word, as its translation would
    quoted = [word for word, sentence in pairs if _has_word(sentence.casefold(), word.casefold())]
    return len(quoted) > len(pairs) / 2


def _has_word(sentence: str, word: str) -> bool:
    return word in sentence and word in re.split(r"\W", sentence)


def _has_digits_or_commands(column: Column) -> bool:
    share = column.share(lambda value: value.lower() in _OFTEN_SAID_ALONE)
    return share >= _LEAST_SHARE_OFTEN_SAID


def _has_languages(column: Column) -> bool:
    return column.share(_LANGUAGE_CODE.fullmatch) == 1


def _has_splits(column: Column) -> bool:
    return column.share(lambda value: value.isalpha() and split_kind(value)) == 1


def _refuse_classes(table: Table, column: Column) -> None:
    """Refuse a column of a few different words. One alone, such as a wake word, is no class."""
    if column.repeats and column.distinct > 1 and not column.has_prose:
        raise NoTextColumn(
            f"Column {column.label} of {table.name} has {column.distinct} different values in "
            f"{column.filled} rows, such as {quote(column.example)}, as classes or speakers do. If "
            f"they are what is said, give --columns text={column.label}."
        )


def _may_be_speakers(column: Column, path: int) -> bool:
    if not column.may_be_labels or not column.may_be_names:
        return False
    if column.repeats:
        return True
    is_row_id = column.index < path
    return column.filled < _ROWS_TO_SHOW_REPEATS and not column.has_phrases and not is_row_id


def _has_digit(value: str) -> bool:
    return re.search(r"\d", value) is not None
