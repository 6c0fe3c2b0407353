"""Telling a corpus's layout from its files, and handing it to that layout's reader."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from halfstep.data import audio
from halfstep.data.audio.source import CUTTING_ADVICE
from halfstep.data.corpus import listings
from halfstep.data.corpus.columns import values_of, where
from halfstep.data.corpus.layouts import (
    by_id,
    fairseq,
    folders,
    kaldi,
    lhotse,
    librispeech,
    paired,
    sphinx,
    stm,
    subtitled,
)
from halfstep.data.corpus.lists import manifests, rows, text_lists, workbook
from halfstep.data.corpus.locate import StillPacked
from halfstep.data.corpus.read_options import ReadOptions, parse_columns
from halfstep.data.corpus.reading import Reading
from halfstep.data.corpus.records import Corpus, Utterance, concatenate
from halfstep.data.corpus.sharded import detect as sharded
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.corpus.subtitles.files import is_subtitles
from halfstep.data.text.encodings import require_text_encoding
from halfstep.data.text.textfile import read_lines
from halfstep.data.walking import NOT_DATA
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, garbage, remote, witnesses

MAX_TEXT_CHARACTERS = 20_000

_MAX_DEPTH = 3
_MAX_PLAIN_FILES_TRIED = 20
_EXPECTED = (
    "Give a CSV, TSV or XLSX list with the columns 'path' and 'text', a NeMo or Lhotse manifest, a "
    "folder of audio beside .txt files or subtitles, or a folder in the layout of Kaldi, Common "
    "Voice, Hugging Face, LJSpeech, LibriSpeech or another well-known corpus. Parquet, Arrow and "
    "tar shards will do too."
)


def read_corpus(
    source: Path,
    allow_commands: bool = False,
    needs_text: bool = True,
    encoding: str | None = None,
    columns: str | None = None,
) -> Corpus:
    """Read all splits of a list or a folder in any layout. ``CorpusReader`` has the options."""
    require_text_encoding(encoding)
    options = ReadOptions(needs_text=needs_text, encoding=encoding, columns=parse_columns(columns))
    # The collector would go through a long list's rows again and again, and find no cycle.
    with listings.shared(), garbage.uncollected():
        listed = _read_any(source, options)
    # A list whose rows are all bad is not refused, so that each gets named.
    is_list = any(reading.columns for reading in listed.readings)
    if not listed.utterances and not is_list:
        detail = ""
        if listed.problems:
            detail = f" ({listed.problems[0].id}: {listed.problems[0].cause})"
        raise UsageError(f"{remote.url_of(source)} holds no utterances{detail}. {_EXPECTED}")

    corpus = Corpus(problems=listed.problems, readings=listed.readings)
    if columns and not is_list:
        corpus.readings = [_noting_unused_columns(reading) for reading in corpus.readings]
    texts = values_of(listed.utterances, "text")
    commands = values_of(listed.utterances, "command")
    causes = list(map(partial(_reason_to_leave_out, allow_commands), texts, commands))
    left_out = where(listed.utterances, list(map(bool, causes)))
    for utterance, cause in zip(left_out, filter(None, causes), strict=True):
        corpus.add_problem(utterance.id, cause, utterance.split)
    corpus.utterances = where(listed.utterances, [not cause for cause in causes])
    return corpus


def _read_any(source: Path, options: ReadOptions) -> Corpus:
    """Read a corpus. Shards that lie among other files count only if those make no corpus."""
    if sharded.recognises(source):
        return sharded.read(source, options)
    if files.is_missing(source):
        raise UsageError(f"{source} does not exist. {_EXPECTED}")
    detector = _Detector(options)
    if not source.is_dir():
        return detector.read_file(source)
    try:
        corpus = detector.read_folder(source)
    except UsageError as error:
        if isinstance(error, StillPacked) or not sharded.has_shards(source):
            raise
        try:
            return sharded.read(source, options)
        except UsageError as of_shards:
            raise UsageError(f"{error} Its shards cannot be read either: {of_shards}") from None
    if not corpus.utterances and sharded.has_shards(source):
        return sharded.read(source, options)
    return corpus


def _noting_unused_columns(reading: Reading) -> Reading:
    if reading.layout == subtitled.LAYOUT:  # there, --columns chooses a TextGrid's tier
        return reading
    return dataclasses.replace(reading, notes=("It has no columns, so --columns does not apply.",))


def _reason_to_leave_out(allow_commands: bool, text: str, command: str | None) -> str | None:
    if command and not allow_commands:
        return f"its audio comes from the command '{command}', run only with --allow-commands"
    if len(text) > MAX_TEXT_CHARACTERS:
        limit = f"the limit of {MAX_TEXT_CHARACTERS:,} characters"
        return f"its transcript is over {limit}; {CUTTING_ADVICE}"
    return None


@dataclass(frozen=True)
class _Detector:
    """Tries the layouts in turn, with the options that their readers share."""

    options: ReadOptions

    def read_file(self, path: Path) -> Corpus:
        """Read a list or a manifest, or the corpus of which ``path`` is one file."""
        suffix = folders.suffix_of(path)
        if not path.is_file():
            raise UsageError(f"{path} is a device or a pipe. Save the list as a file.")
        if sharded.recognises_file(path):
            return sharded.read(path, self.options)
        if suffix in (".fileids", ".transcription"):
            return sphinx.read(
                path.with_suffix(".fileids"), split=None, encoding=self.options.encoding
            )
        if path.name.endswith(".trans.txt"):
            return librispeech.read([path], path.parent, self.options.encoding)
        if by_id.transcripts_in(path.parent) == path:
            return by_id.read(path, self.options.encoding)
        if path.name in kaldi.FILES and kaldi.is_data_folder(path.parent):
            return kaldi.read(path.parent, self.options.needs_text, self.options.encoding)
        if suffix in audio.EXTENSIONS:
            return subtitled.read_recording(path, self.options)
        if suffix in workbook.UNREADABLE:
            raise UsageError(f"{path} is in a format that halfstep does not read. Save it as CSV.")
        if suffix in workbook.SUFFIXES:
            return workbook.read(path, self.options)
        if suffix == stm.SUFFIX:
            return stm.read([path], path, self.options.encoding)
        if is_subtitles(path):
            return subtitled.read_subtitles(path, self.options)

        lines = read_lines(path, self.options.encoding)
        if suffix in manifests.SUFFIXES or manifests.recognises(lines):
            ahead, entries = itertools.tee(manifests.parse_entries(path, lines))
            if lhotse.recognises(ahead):
                return lhotse.read(path, list(entries), self.options.encoding)
            del ahead, lines  # which would keep a long manifest in memory twice more
            return rows.read(manifests.as_table(path, entries), self.options, "a JSON manifest")
        if fairseq.recognises(path, lines):
            return fairseq.read(path, lines, self.options)
        try:
            table = text_lists.parse(path, lines, self.options)
            del lines
            return rows.read(table, self.options)
        except text_lists.NotAList as error:
            if not any(path.with_suffix(ending).exists() for ending in audio.EXTENSIONS):
                raise
            advice = f"If it is the transcript of the recording beside it: {CUTTING_ADVICE}."
            raise text_lists.NotAList(f"{error} {advice}") from None

    def read_folder(self, folder: Path, depth: int = 0) -> Corpus:
        """Read a folder that lies ``depth`` levels below the one that the user named."""
        witnesses.note(folder)
        sphinx_lists = sphinx.lists_in(folder)
        if sphinx_lists:
            return concatenate(
                sphinx.read(path, split_kind(path.stem), self.options.encoding)
                for path in sphinx_lists
            )
        if kaldi.is_data_folder(folder):
            return kaldi.read(folder, self.options.needs_text, self.options.encoding)
        transcripts = by_id.transcripts_in(folder)
        if transcripts:
            return by_id.read(transcripts, self.options.encoding)
        transcripts = by_id.transcripts_of_split(folder)
        if transcripts:
            return by_id.read(transcripts, self.options.encoding).select(folder.resolve().name)
        # Excel keeps a lock file, ~$NAME, beside an open workbook.
        children = [p for p in sorted(folder.glob("[!.]*")) if not p.name.startswith("~$")]
        lists = folders.choose_lists(folder, [path for path in children if path.is_file()])
        if lists:
            return self._read_lists(lists, folder)
        if stm.is_ted_lium_3(folder):
            return self.read_folder(folder / stm.STANDARD_SPLITS, depth)
        stm_files = stm.files_in(folder)
        if stm_files:
            return stm.read(stm_files, folder, self.options.encoding)
        librispeech_lists = librispeech.lists_in(folder)
        if librispeech_lists:
            return librispeech.read(librispeech_lists, folder, self.options.encoding)

        try:
            corpus = self._read_subfolders(folder, children, depth) if depth < _MAX_DEPTH else None
            corpus = corpus or paired.read(folder, self.options)
        except paired.NoTranscripts:
            from_list = self._read_unusual_list(folder, children)
            if from_list is None:
                raise
            return from_list
        return corpus if corpus.utterances else self._read_unusual_list(folder, children) or corpus

    def _read_unusual_list(self, folder: Path, children: list[Path]) -> Corpus | None:
        """Read the only text file that turns out to be a list, such as ``transcript.txt``."""
        plain = [p for p in children if folders.suffix_of(p) in text_lists.PLAIN_SUFFIXES]
        found = {}
        for path in filter(Path.is_file, plain[:_MAX_PLAIN_FILES_TRIED]):
            with suppress(text_lists.NotAList):
                found[path.name] = self.read_file(path)
        if len(found) > 1:
            raise folders.ambiguity_error(folder, "lists", list(found))
        with_lists = [path.name for path in children if folders.has_usual_list(path)]
        if with_lists and not found:
            raise folders.ambiguity_error(folder, "corpora", with_lists)
        return next(iter(found.values()), None)

    def _read_subfolders(self, folder: Path, children: list[Path], depth: int) -> Corpus | None:
        """Read a folder for each split, or the only subfolder, if that is what there is."""
        subfolders = [p for p in children if p.is_dir() and p.name not in NOT_DATA]
        splits = [path for path in subfolders if _is_split_folder(path)]
        has_train = any(split_kind(path.name) == "train" for path in splits)
        if has_train or (splits and splits == subfolders):
            corpus = concatenate(
                self.read_folder(path, depth + 1).as_split(path.name.lower()) for path in splits
            )
            others = [path for path in children if path not in splits]
            corpus.problems += folders.stray_audio(others, corpus)
            return corpus

        if any(map(folders.is_audio, children)):
            return None
        if len(subfolders) == 1:
            return self.read_folder(subfolders[0], depth + 1)
        accessible = [path for path in subfolders if os.access(path, os.X_OK)]
        kaldi_names = [path.name for path in accessible if kaldi.is_data_folder(path)]
        if kaldi_names:
            raise folders.ambiguity_error(folder, "Kaldi folders", kaldi_names)
        return None

    def _read_lists(self, lists: dict[Path, str | None], folder: Path) -> Corpus:
        corpus = concatenate(self.read_file(path).as_split(split) for path, split in lists.items())
        first = next(iter(lists))
        if lhotse.is_manifest(first):
            # Cuts are often kept both before and after trimming.
            corpus.utterances = lhotse.without_repeats(corpus.utterances)
        elif corpus.readings and _is_hugging_face_metadata(first, corpus.readings[0]):
            corpus.utterances = _with_splits_from_folders(corpus.utterances, folder)
            corpus = corpus.read_as(corpus.readings[0])
        return corpus


def _is_split_folder(path: Path) -> bool:
    # Kaldi's lang_test is named like a split, but holds a lexicon.
    return split_kind(path.name) is not None and not (path / "phones.txt").exists()


def _is_hugging_face_metadata(path: Path, reading: Reading) -> bool:
    return folders.stem_of(path) == "metadata" and "file_name" in reading.columns.get("path", "")


def _with_splits_from_folders(utterances: Sequence[Utterance], root: Path) -> Sequence[Utterance]:
    """Tell splits by the audio's folders, as Hugging Face does, if one of them is for training."""
    splits = [_split_folder_name(u.audio.path, root) for u in utterances]
    if "train" not in map(split_kind, splits):
        return utterances
    return [
        dataclasses.replace(utterance, split=utterance.split or split)
        for utterance, split in zip(utterances, splits, strict=True)
    ]


def _split_folder_name(path: Path, root: Path) -> str | None:
    if not path.is_relative_to(root):
        return None
    names = path.relative_to(root).parts[:-1]
    return next((name for name in names if split_kind(name)), None)
