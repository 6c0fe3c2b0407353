"""One dataclass for each command. They import what they need when run, to keep --help quick."""

import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional

from halfstep.engine.options import Options
from halfstep.runtime.console import is_first_process, say
from halfstep.runtime.errors import UsageError

Paths = Annotated[Positional[tuple[Path, ...]], tyro.conf.arg(metavar="DATA...")]
Model = Annotated[Positional[Path], tyro.conf.arg(metavar="MODEL")]

_MAX_TRANSCRIBED_SECONDS = 4 * 3600


def _print_scores(scores: Mapping[str, Any], as_json: bool = False) -> None:
    from halfstep.report.journal import strict

    if not is_first_process():
        return
    if as_json:
        print(json.dumps(strict(dict(scores))))
        return
    for name, value in scores.items():
        if name in ("wer", "cer"):
            print(f"{name.upper()} {value:.2f}%")
        else:
            print(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}")


def _require(values: Sequence[Path], what: str) -> None:
    if not values:
        raise UsageError(f"Give {what}.")


def _options(command: Any) -> Options:
    names = {field.name for field in dataclasses.fields(Options)}
    return Options(**{name: value for name, value in vars(command).items() if name in names})


@dataclass(frozen=True)
class _Named:
    recipe: Annotated[Positional[str], tyro.conf.arg(metavar="RECIPE")]
    """conformer, or your own as my_file.py:function."""
    data: Paths
    """Corpus folders or lists."""


@dataclass(frozen=True, kw_only=True)
class Train(Options, _Named):
    """Start a run, or go on with it."""

    data: Paths = ()
    """Corpus folders or lists."""
    start_from: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """Start from this model's weights."""
    devices: int | None = None
    """How many local processes to start. By default one for each visible GPU."""
    config: Path | None = None
    """A TOML file of further flags, such as: batch_seconds = 60"""

    def run(self, arguments: Sequence[str]) -> None:
        from halfstep.cli import launch

        if launch.is_launched():
            from halfstep.runtime.signals import die_with_parent

            die_with_parent()
        elif (count := launch.process_count(self.devices, self.device)) > 1:
            launch.launch(count, arguments)
            return
        from halfstep.recipes.training import train
        from halfstep.runtime import world

        scores = train(self.recipe, _options(self))
        world.leave()
        if scores:
            say("On the validation data:")
            _print_scores(scores)


@dataclass(frozen=True)
class Doctor(_Named):
    """Say which precision is fastest here, what would overflow, and what limits speed."""

    preset: Literal["tiny", "small", "base"] | None = None
    """The model's size. By default small."""
    batch_seconds: float | None = None
    """Seconds of audio in one update."""
    max_duration: float | None = None
    """Padded seconds on the device at once."""
    start_from: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """Examine this model's weights instead of new ones."""
    device: str | None = None
    """cpu, cuda or cuda:N."""
    json: bool = False
    """Print the findings as JSON."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.using import diagnose

        found = diagnose(self.recipe, _options(self))
        print(json.dumps(found.to_json()) if self.json else found)


@dataclass(frozen=True, kw_only=True)
class _UsesModel:
    device: str | None = None
    """cpu, cuda or cuda:N. By default a GPU if there is one."""
    recipe: str | None = None
    """The my_file.py:function that made the run, if it was not trained on this machine."""


@dataclass(frozen=True)
class Evaluate(_UsesModel):
    """Score a model on a corpus."""

    model: Model
    """A run folder, one of its checkpoints, or an averaged model."""
    data: Paths
    """Corpus folders or lists."""
    split: str | None = None
    """train, dev, test or all. By default test, or all of a corpus that has no splits."""
    json: bool = False
    """Print the scores as JSON. Error rates are in percent."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.using import evaluate

        _require(self.data, "the data to score on: a corpus folder, or a list")
        scores = evaluate(self.model, self.data, self.split, self.device, self.recipe)
        _print_scores(scores, self.json)


@dataclass(frozen=True)
class Transcribe(_UsesModel):
    """Print a line for each audio file: its path, a tab, and its text."""

    model: Model
    """A run folder, one of its checkpoints, or an averaged model."""
    audio: Annotated[Positional[tuple[str, ...]], tyro.conf.arg(metavar="AUDIO...")]
    """Audio files."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.data import audio
        from halfstep.recipes.using import transcriber

        _require(list(map(Path, self.audio)), "at least one audio file")
        transcribe, failed = transcriber(self.model, self.device, self.recipe), 0
        for name in self.audio:
            try:
                samples, rate = audio.read(Path(name), _MAX_TRANSCRIBED_SECONDS)
            except audio.BadAudio as cause:
                say(f"halfstep: Cannot transcribe {name}: {cause}.")
                failed += 1
            else:
                print(f"{name}\t{transcribe(samples, rate)}", flush=True)
        if failed:
            sys.exit(2)


@dataclass(frozen=True)
class Average:
    """Average a run's last checkpoints into a model folder."""

    folder: Annotated[Positional[Path], tyro.conf.arg(metavar="RUN")]
    """A run folder."""
    out: Path
    """A new folder for the model."""
    last: int = 5
    """How many checkpoints."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.saved import average

        steps = average(self.folder, self.last, self.out)
        print(f"{self.out} holds the average of steps {', '.join(map(str, steps))}.")


@dataclass(frozen=True)
class Replay(_UsesModel):
    """Run a saved bad batch again, and say where it fails. The exit status is 1 if it does."""

    failure: Positional[Path]
    """A folder in a run's failures."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.using import replay

        finding = replay(self.failure, self.device, self.recipe)
        print(finding or "The batch no longer fails.")
        if finding:
            sys.exit(1)


@dataclass(frozen=True)
class Check:
    """Say what a corpus holds, and name each file or line that cannot be used."""

    data: Paths
    """Corpus folders or lists."""
    json: bool = False
    """Print the summary as JSON."""
    list: bool = False
    """Print a JSON line for each usable utterance."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.data.check import check
        from halfstep.data.corpus import say_problems

        _require(self.data, "the data to check: a corpus folder, or a list")
        checked = check(self.data)
        summary = checked.summary()
        if self.list:
            say_problems(checked.problems, "Without --list, all are named.")
            sys.stdout.writelines(json.dumps(line) + "\n" for line in checked.listing())
        elif self.json:
            print(json.dumps(summary))
        else:
            for problem in checked.problems:
                print(f"{problem.id}: {problem.cause}")
            print(
                f"{summary['utterances']} usable utterances, {summary['seconds'] / 3600:.2f} h, "
                f"{summary['speakers']} named speakers, {len(checked.problems)} problems"
            )


@dataclass(frozen=True)
class Demo:
    """Make a corpus of spoken digits, train a recogniser on it, and score it."""

    out: Path = Path("halfstep-demo")
    """A folder for the corpus and the run."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.demo import demo

        scores = demo(self.out)
        print(f"WER {scores['wer']:.2f}% on {scores['utterances']} unseen digit strings")
