"""Deciding what each column of a list is: by ``--columns``, by its name, or by its values."""

from collections.abc import Callable, Mapping

from halfstep.data.corpus.lists import guesses, headers, unnamed_parts
from halfstep.data.corpus.lists.table import Roles, Table
from halfstep.data.corpus.lists.values import Column
from halfstep.data.corpus.locate import AudioFinder
from halfstep.data.corpus.read_options import NO_COLUMN, ROLES, ReadOptions, plain_role
from halfstep.data.corpus.reading import quote
from halfstep.data.corpus.split_names import split_kind
from halfstep.runtime.errors import UsageError

_NEMO_PATH = "audio_filepath"
_FLAGS = ("true", "false", "0", "1")
_TELLING_VALUES: dict[str, Callable[[str], object]] = {
    "split": split_kind,
    "task": lambda value: value.lower() in ("transcribe", "translate"),
}
"""These names are as often another column's, so some value must bear them out."""
_MOST_CLASSES = 20
"""In a list so short that few of them come twice."""


def decide(table: Table, options: ReadOptions, finder: AudioFinder) -> Roles:
    """Return the column of each role, or refuse a list that leaves the path or the text in doubt.

    Beside the roles of ``--columns`` there is ``raw_text``, for rows without a normalised text.
    """
    decision = _Decision(table, options)
    decision.take_named_columns()
    if "path" not in decision.roles:
        decision.find_path(finder)
    if decision.is_open("text"):
        try:
            decision.find_text()
        except guesses.NoTextColumn:
            if options.needs_text:
                raise
    decision.refuse_unused_parts(finder)
    decision.find_labels()
    return decision.roles


class _Decision:
    """The roles of a table's columns, as far as they are known."""

    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.table = table
        self.options = options
        self.roles = _chosen_roles(table, options.columns)
        self.names = table.header or []
        # A header in another language says no more than none.
        self.has_known_names = any(
            headers.columns_named(role, self.names) for role in ROLES if role != "task"
        )

    def is_open(self, role: str) -> bool:
        """Tell whether neither the user nor an earlier step has settled a role, in any unit."""
        settled = (*self.options.columns, *self.roles)
        return plain_role(role) not in map(plain_role, settled)

    def take_named_columns(self) -> None:
        """Give each role but the text the column that has its most usual name."""
        for role in ROLES:
            named = self._named(role)
            if role == "text" or not named or not self.is_open(role):
                continue
            if role == "path":
                self._refuse_namesakes(role, named)
            is_telling = _TELLING_VALUES.get(role)
            if is_telling is None or Column(self.table, named[0]).share(is_telling):
                self.roles[role] = named[0]

    def find_path(self, finder: AudioFinder) -> None:
        """Find the audio by the values, or else take the ids as the files' names."""
        try:
            self.roles["path"] = guesses.path_column(self.table, self._free_columns(), finder)
        except guesses.NoPathColumn:
            if "id" not in self.roles:
                raise
            self.roles["path"] = self.roles["id"]

    def find_text(self) -> None:
        """Find the transcripts. Where a header has usual names, theirs must be one too."""
        if not self.has_known_names:
            found = guesses.text_roles(self.table, self._free_columns())
            # To a recipe that needs no text, a column of single words is its speakers.
            if self.options.needs_text or Column(self.table, found["text"]).has_prose:
                self.roles |= found
            return
        self.roles |= self._named_text_roles()
        if self.options.needs_text:
            text = Column(self.table, self.roles["text"])
            guesses.refuse_misnamed_text(self.table, text, self._free_columns())
            self._refuse_translations(text)

    def refuse_unused_parts(self, finder: AudioFinder) -> None:
        """Refuse columns that seem to choose a segment or a channel, but are not named so."""
        path = Column(self.table, self.roles["path"])
        free = self._free_columns()
        starts = [index for role, index in self.roles.items() if plain_role(role) == "start"]
        if self.is_open("start") and self.is_open("end"):
            if path.repeats or not self.has_known_names:
                unnamed_parts.refuse_times(self.table, free, path)
            if path.repeats:
                unnamed_parts.refuse_time_ranges(self.table, free)
            if path.repeats and "path" not in self.options.columns:
                unnamed_parts.refuse_clips(self.table, free, path)
        elif starts and self.is_open("end") and self.is_open("duration"):
            unnamed_parts.refuse_open_ends(self.table, free, Column(self.table, starts[0]), path)
        if self.is_open("channel") and path.repeats:
            unnamed_parts.refuse_channels(self.table, free, finder.locate(path.example))

    def find_labels(self) -> None:
        """Find the speakers and whatever else has no usual name."""
        if self.has_known_names:
            self._take_label_as_speaker()
            return
        free = self._free_columns()
        if "text" in self.roles:
            text = Column(self.table, self.roles["text"])
            free = [column for column in free if not column.has_same_text(text)]
        for role, column in guesses.label_roles(free, self.roles["path"]).items():
            if self.is_open(role):
                self.roles[role] = column

    def _named_text_roles(self) -> Roles:
        """Return the column of the normalised text, with the raw one for its gaps, or the raw."""
        raw = self._named_text()
        for index in self._named("normalised"):
            normalised = Column(self.table, index)
            if not normalised.filled or normalised.holds_only(_FLAGS):
                continue
            if raw is None or normalised.filled == len(self.table.rows):
                return {"text": index}
            return {"text": index, "raw_text": raw}
        if raw is None:
            raise guesses.no_text_error(self.table, self._free_columns())
        return {"text": raw}

    def _named_text(self) -> int | None:
        """Return the column named ``text``, or else the only one with another name for that."""
        named = self._named("text")
        if named and headers.plain(self.names[named[0]]) == "text":
            self._refuse_namesakes("text", named)
            return named[0]
        if len(named) == 1:
            return named[0]
        candidates = [Column(self.table, index) for index in named]
        with_words = [column for column in candidates if column.filled and column.has_words]
        candidates = with_words or candidates[:1]
        if not candidates:
            labels = [Column(self.table, index) for index in self._named("label")]
            candidates = [column for column in labels if _is_said(column)]
        if not candidates:
            return None
        if not all(candidates[0].has_same_text(other) for other in candidates[1:]):
            raise guesses.several_error(self.table, "text", candidates)
        return candidates[0].index

    def _refuse_translations(self, text: Column) -> None:
        """Refuse a manifest for speech translation, unless its text is named as the source's."""
        targets = self._named("target_language")
        if not targets or "language" not in self.roles or headers.plain(text.label) == "srctext":
            return
        languages = Column(self.table, self.roles["language"])
        for source, target in sorted(languages.pairs_with(Column(self.table, targets[0]))):
            if source != target:
                raise guesses.NoTextColumn(
                    f"{self.table.name} has rows from {quote(source)} to {quote(target)}, so "
                    f"column {text.label} may hold translations. Take those rows out, or choose "
                    f"the column of what is said, as in --columns text={text.label}."
                )

    def _take_label_as_speaker(self) -> None:
        """Take ``label`` for the speaker, as NeMo means it. Elsewhere it may be any class."""
        is_nemo = self.table.is_json and self.names[self.roles["path"]] == _NEMO_PATH
        if self.is_open("speaker") and (is_nemo or not self.options.needs_text):
            for index in self._named("label"):
                if headers.plain(self.names[index]) == "label":
                    self.roles["speaker"] = index

    def _refuse_namesakes(self, role: str, named: list[int]) -> None:
        first = headers.plain(self.names[named[0]])
        same = [index for index in named if headers.plain(self.names[index]) == first]
        if len(same) > 1:
            columns = [Column(self.table, index) for index in same]
            raise guesses.several_error(self.table, role, columns)

    def _named(self, role: str) -> list[int]:
        """Return the free columns that have one of a role's names."""
        named = headers.columns_named(role, self.names)
        return [index for index in named if index not in self.roles.values()]

    def _free_columns(self) -> list[Column]:
        free = [index for index in range(self.table.width) if index not in self.roles.values()]
        return [Column(self.table, index) for index in free]


def _is_said(labels: Column) -> bool:
    """Tell whether a column of labels holds prose, or more different words than classes have."""
    is_word_list = labels.has_words and labels.distinct > _MOST_CLASSES and not labels.repeats
    return labels.has_prose or is_word_list


def _chosen_roles(table: Table, chosen: Mapping[str, str]) -> Roles:
    """Find the columns that ``--columns`` gives by name or by number."""
    roles = {}
    for role, column in chosen.items():
        index = _index_of(table, column)
        if index is not None:
            roles[role] = index
        elif column.lower() != NO_COLUMN or role == "path":
            labels = ", ".join(table.label(index) for index in range(table.width))
            raise UsageError(
                f"--columns has {role}={column}, but {table.name} has no such column. Its columns "
                f"are: {labels}. The flag holds for every list of the command, so give lists that "
                "differ a header each."
            )
    if "text" in roles and roles["text"] == roles.get("path"):
        raise UsageError("--columns gives one column as both the path and the text.")
    return roles


def _index_of(table: Table, column: str) -> int | None:
    names = [name.strip() for name in table.header or ()]
    if column in names:
        return names.index(column)
    if column.isdecimal():
        return int(column) - 1 if 1 <= int(column) <= table.width else None
    lower_names = [name.lower() for name in names]
    return lower_names.index(column.lower()) if column.lower() in lower_names else None
