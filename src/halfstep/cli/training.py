"""The commands that check data and train on it."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import Positional

from halfstep.cli.common import From, OnDevice, Paths, options_of, print_scores, require
from halfstep.engine.options import Options
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say


@dataclass(frozen=True)
class _Named:
    recipe: Annotated[Positional[str], tyro.conf.arg(metavar="RECIPE")]
    """conformer, conformer-mmi, wav2vec2, whisper, tacotron2, tacotron, wavernn, speaker-encoder,
    or your own as my_file.py:function."""
    data: Paths
    """Corpus folders or lists."""


@dataclass(frozen=True, kw_only=True)
class Train(Options, _Named):
    """Start a run, or go on with it."""

    data: Paths = ()
    """Corpus folders or lists."""
    start_from: From = None
    """Start from this model: a run, a model folder, or a name on the hub."""
    devices: int | None = None
    """How many local processes to start. By default one for each visible GPU."""
    config: Path | None = None
    """A TOML file of further flags, such as: batch_seconds = 60"""

    def run(self, arguments: Sequence[str]) -> None:
        from halfstep.cli import launch

        if launch.is_launched():
            from halfstep.runtime.system.signals import die_with_parent

            die_with_parent()
        elif (count := launch.process_count(self.devices, self.device)) > 1:
            launch.launch(count, arguments)
            return
        from halfstep.recipes.training import train
        from halfstep.runtime import distributed

        scores = train(self.recipe, options_of(self))
        distributed.leave()
        if scores:
            say("On the validation data:")
            print_scores(scores)


@dataclass(frozen=True)
class Doctor(OnDevice, _Named):
    """Say which precision is fastest here, what would overflow, and what limits speed."""

    preset: Literal["tiny", "small", "base"] | None = None
    """The model's size. By default small."""
    batch_seconds: float | None = None
    """Seconds of audio in one update."""
    max_duration: float | None = None
    """Padded seconds on the device at once."""
    start_from: From = None
    """Examine this model's weights instead of new ones."""
    lora: bool = False
    """Examine training with low-rank adapters."""
    encoder: Path | None = None
    """For tacotron: a speaker encoder to condition on."""
    lexicon: str | None = None
    """For conformer-mmi: a file of words and their phones, or letters."""
    allow_commands: bool = False
    """Run the shell commands that a Kaldi or Lhotse manifest gives for its audio."""
    json: bool = False
    """Print the findings as JSON."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.using import diagnose

        found = diagnose(self.recipe, options_of(self))
        print(json.dumps(found.to_json()) if self.json else found)


@dataclass(frozen=True)
class Check:
    """Say what a corpus holds, and name each file or line that cannot be used."""

    data: Paths
    """Corpus folders or lists."""
    recipe: str | None = None
    """Apply this recipe's own limits too, such as Whisper's 30 s."""
    start_from: From = None
    """The model that the recipe would start from."""
    features: str | None = None
    """The mel settings that the recipe would have: nvidia, fatchord, sv2tts or a model's."""
    bands: int | None = None
    """Change the mel settings' bands."""
    lexicon: str | None = None
    """The lexicon that conformer-mmi would have."""
    json: bool = False
    """Print the summary as JSON."""
    list: bool = False
    """Print a JSON line for each usable utterance."""
    allow_commands: bool = False
    """Run the shell commands that a Kaldi or Lhotse manifest gives for its audio."""
    cache_size: str = "20GB"
    """The disk budget of the feature cache."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.data.corpus.check import check
        from halfstep.data.corpus.utterance import say_problems

        require(self.data, "the data to check: a corpus folder, or a list")
        if self.recipe:
            from halfstep.recipes.using import examine

            checked = examine(options_of(self), self.recipe)
        elif self.start_from or self.features or self.bands or self.lexicon:
            raise UsageError("--from, --features, --bands and --lexicon need --recipe too.")
        else:
            checked = check(self.data, self.allow_commands)
        if self.list:
            say_problems(checked.problems, "Without --list, all are named.")
            sys.stdout.writelines(json.dumps(line) + "\n" for line in checked.listing())
        else:
            print(json.dumps(checked.summary()) if self.json else "\n".join(checked.lines()))


@dataclass(frozen=True)
class Demo:
    """Make a corpus of spoken digits, train a recogniser on it, and score it."""

    out: Path = Path("halfstep-demo")
    """A folder for the corpus and the run."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.demo import demo

        scores = demo(self.out)
        print(f"WER {scores['wer']:.2f}% on {scores['utterances']} unseen digit strings")
