"""The model card: a ``README.md`` as the Hugging Face hub shows it."""

import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from halfstep.checkpoint.store import BEST
from halfstep.logs import journal
from halfstep.recipes.capabilities import Recogniser, Synthesizer
from halfstep.recipes.common import corpora, hf_checkpoints
from halfstep.recipes.exporting.comparison import Comparison
from halfstep.recipes.exporting.format import Format
from halfstep.recipes.store import data_record, saved
from halfstep.recipes.store.config import RunConfig
from halfstep.recipes.store.data_record import DataRecord
from halfstep.recipes.whisper.recogniser import WhisperRecogniser
from halfstep.report.analysis import forgetting
from halfstep.report.summary import Summary
from halfstep.runtime.system import remote, shell
from halfstep.runtime.system.console import printable, table
from halfstep.runtime.version import VERSION

FILE = "README.md"

_SCORES = {
    "wer": "WER (%)",
    "cer": "CER (%)",
    "eer": "EER (%)",
    "loss": "Loss",
}
_TASKS = {Recogniser: "automatic-speech-recognition", Synthesizer: "text-to-speech"}
_CHECKPOINT = re.compile(r"step-(\d+)")
_ENDED = ("finished", "stopped early")


def text(
    export: Format, name: str, arguments: Sequence[str], comparisons: Sequence[Comparison]
) -> str:
    """Write the card of an export whose folder has that name, and which those arguments made."""
    source = export.source
    is_run = not hf_checkpoints.is_transformers_model(source)
    config = RunConfig.read(saved.folder_of(source)) if is_run else None
    summary = Summary.read(config.folder) if config else Summary()
    base = config.values.get("start_from") if config else source.as_posix()

    parts = [_metadata(export, base), f"# {_code(name)}"]
    origin = f"Trained with the recipe {_code(config.recipe)}" if config else "Converted"
    origin += f" from {_code(_without_folders(str(base)))}" if base else ""
    parts.append(f"{origin}, and exported by halfstep {VERSION}.")

    parts.append("## Use")
    for usage in export.usage(Path(name)):
        lines = [_without_quoted_folders(line) for line in usage.lines]
        parts += [f"In {usage.program}:", _block(lines, usage.language)]
    parts += export.notes()
    if config:
        parts += ["## Data", _data(config, summary), "## Scores", _scores(source, summary)]
    commands = [*_training_commands(config, summary), ["halfstep", *arguments]]
    lines = [shell.command(*map(_without_folders, words)) for words in commands]
    parts += ["## Commands", _block(lines, "sh"), "## Comparison with halfstep"]
    parts.append("\n".join(f"- {comparison.summary}" for comparison in comparisons))
    return "\n\n".join(parts) + "\n"


def _metadata(export: Format, base: str | None) -> str:
    """Give the YAML at the top. Its values are JSON, which no text can break out of."""
    loaded = export.loaded
    tasks = (task for capability, task in _TASKS.items() if isinstance(loaded, capability))
    fields: dict[str, object] = {
        "library_name": export.library,
        "pipeline_tag": next(tasks, "feature-extraction"),
        "tags": ["halfstep"],
    }
    if base and not PurePath(base).is_absolute() and not Path(base).exists():
        fields["base_model"] = base
    languages: Sequence[str | None]
    if isinstance(loaded, WhisperRecogniser):
        languages = loaded.languages or [loaded.prompt.language]
    else:
        languages = [loaded.normaliser.language] if hasattr(loaded, "normaliser") else []
    if any(languages):
        fields["language"] = languages
    lines = [f"{key}: {json.dumps(value)}" for key, value in fields.items()]
    return "\n".join(["---", *lines, "---"])


def _data(config: RunConfig, summary: Summary) -> str:
    def names(flag: str) -> str:
        return ", ".join(_code(_without_folders(str(path))) for path in config.values[flag])

    if not config.values["data"]:
        return "The model's folder does not say what it was trained on."
    record = _data_record(config.folder)
    training = f"- Training: {names('data')}"
    count = record.training.utterances
    if count:
        # An epoch may be of crops, or of windows with replayed speech.
        hours = f"; an epoch has {summary.audio_seconds / 3600:.2f} h" if summary.utterances else ""
        training += f" ({count:,} utterances{hours})"
    validation = names("valid") or _part_for_validation(config.folder, record)
    return f"{training}\n- Validation: {validation}"


def _data_record(run: Path) -> DataRecord:
    path = run / data_record.FILE
    return DataRecord.parse(path.read_bytes(), path) if path.is_file() else DataRecord()


def _part_for_validation(run: Path, record: DataRecord) -> str:
    """Say which part of its data a run without ``--valid`` validated on."""
    count = record.validation.utterances
    events = run / journal.EVENTS
    if count is None or not events.is_file():
        return "its development split, or else a part that was held out"
    if corpora.NO_DEVELOPMENT_SET.encode() in events.read_bytes():
        return f"{count:,} other utterance(s) of it, which were held out"
    return f"its development split, of {count:,} utterance(s)"


def _scores(source: Path, summary: Summary) -> str:
    after = _scores_of(source, summary)
    before = journal.scores_before_training(saved.folder_of(source))
    rows = [
        [label, _number(before.get(name)), _number(after[name])]
        for name, label in _SCORES.items()
        if name in after
    ]
    rows += [
        [row.label[:1].upper() + row.label[1:], row.before_text, row.after_text]
        for row in forgetting.comparisons(before, after)
    ]
    if not rows:
        return "The run has no scores of these very weights. `halfstep evaluate` gives some."
    caution = "These validation scores also chose the weights, so they are no test."
    return f"{table([['Score', 'Before training', 'This model'], *rows])}\n\n{caution}"


def _scores_of(source: Path, summary: Summary) -> Mapping[str, float]:
    """Give the validation scores of exactly the weights at ``source``, if the run has those."""
    run = saved.folder_of(source).resolve()
    weights = (source.parent if source.is_file() else source).resolve()
    if weights in (run, run / BEST):
        return summary.scores if summary.state in _ENDED else {}
    checkpoint = _CHECKPOINT.fullmatch(weights.name)
    scores: dict[str, float] = {}
    with suppress(OSError, ValueError), (run / journal.METRICS).open("rb") as file:
        for line in map(json.loads, file):
            if checkpoint and line.get("step") == int(checkpoint[1]):
                scores |= {
                    name.removeprefix(journal.VALID_PREFIX): value
                    for name, value in line.items()
                    if name.startswith(journal.VALID_PREFIX) and value is not None
                }
    return scores


def _number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.2f}"


def _training_commands(config: RunConfig | None, summary: Summary) -> list[list[str]]:
    """Give the commands that the run has recorded, or else the gist of its config."""
    with suppress(ValueError, AttributeError):
        commands = [shlex.split(command) for command in summary.commands]
        if commands:
            return commands
    if config is None or not config.values["data"]:
        return []
    words = ["halfstep", "train", config.recipe, *config.values["data"]]
    if config.values.get("start_from"):
        words += ["--from", config.values["start_from"]]
    return [[*words, "--out", config.folder.resolve().name]]


def _without_folders(word: str) -> str:
    """Cut an absolute path or a URL down to its name, since the rest may be private.

    A URL can hold a password or a signature. The hub's data sets keep their owner's name.
    """
    flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    if remote.is_url(value) and not remote.url_of(value).startswith(remote.HUB):
        location = value.partition("?")[0].rpartition("@")[2]
        return flag + equals + PurePath(location).name
    path = PurePath(value)
    return flag + equals + path.name if path.is_absolute() else word


def _without_quoted_folders(line: str) -> str:
    """Do the same to the strings in a line of Python."""
    return re.sub(r"""(?<=[(= ]['"])(?:[A-Za-z]:)?/[^'"]*/""", "", line)


def _code(text: str) -> str:
    """Make a user's text into Markdown that shows just that text."""
    ticks = _backticks_beyond(text, at_least=1)
    space = " " if "`" in text else ""
    return f"{ticks}{space}{printable(text)}{space}{ticks}"


def _block(lines: Sequence[str], language: str) -> str:
    code = "\n".join(map(printable, lines))
    fence = _backticks_beyond(code, at_least=3)
    return f"{fence}{language}\n{code}\n{fence}"


def _backticks_beyond(text: str, at_least: int) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(longest + 1, at_least)
