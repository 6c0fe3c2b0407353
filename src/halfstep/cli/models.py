"""The commands that score, use or convert a model."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro
from tyro.conf import Positional

from halfstep.cli.common import (
    Audio,
    Model,
    OnDevice,
    Paths,
    for_each,
    options_of,
    print_scores,
    require,
)
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import shell
from halfstep.runtime.system.console import is_first_process, say

if TYPE_CHECKING:
    from halfstep.recipes.common.searching import Asked

_SUFFIXES = {"text": ".txt", "words": ".tsv", "json": ".json", "srt": ".srt", "vtt": ".vtt"}


@dataclass(frozen=True, kw_only=True)
class _AnyRecipe(OnDevice):
    recipe: str | None = None
    """The my_file.py:function that made the run, if it was not trained on this machine."""


@dataclass(frozen=True, kw_only=True)
class _Listens(_AnyRecipe):
    language: str | None = None
    """For Whisper: a code or a name. By default the run's, or the one that it hears."""
    task: Literal["transcribe", "translate"] | None = None
    """For Whisper."""
    lm: Path | None = None
    """Search with this ARPA or KenLM language model. A conformer-mmi run has one of its own."""
    rescore_lm: Path | None = None
    """Rank the search's hypotheses again with this larger model."""
    lexicon: Path | None = None
    """For conformer-mmi: other words and their phones than the run's."""
    lm_weight: float | None = None
    """By default tuned on the development set, and saved."""
    word_bonus: float | None = None
    """Added to the score for each word. By default tuned too."""
    valid: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="DATA...")] = ()
    """Tune on this data instead of the run's development set."""
    beam: int | None = None
    """Hypotheses kept at each frame, by default 100."""
    nbest: int | None = None
    """transcribe prints this many hypotheses. evaluate adds the WER of the best among them."""

    def asked(self) -> "Asked":
        from halfstep.recipes.common.searching import Asked

        return Asked(**{field.name: getattr(self, field.name) for field in fields(Asked)})


@dataclass(frozen=True)
class Evaluate(_Listens):
    """Score a model on a corpus."""

    model: Model
    """A run folder, one of its checkpoints, a model folder, or a name on the hub."""
    data: Paths
    """Corpus folders or lists."""
    split: str | None = None
    """train, dev, test or all. By default test, or all of a corpus that has no splits."""
    json: bool = False
    """Print the scores as JSON. Error rates are in percent."""
    allow_commands: bool = False
    """Run the shell commands that a Kaldi or Lhotse manifest gives for its audio."""
    cache_size: str = "20GB"
    """The disk budget of the feature cache."""
    recogniser: str | None = None
    """For a Tacotron: the model that listens, by default wav2vec2-base-960h, or none."""
    encoder: Path | None = None
    """For an imported synthesizer that has no speaker encoder of its own."""
    trials: Path | None = None
    """For a speaker encoder: a list of trials. By default the corpus's, or else all pairs."""
    errors: Path | None = None
    """For a recogniser: a file, to get each wrong transcript aligned with its reference."""
    against: Annotated[Path | None, tyro.conf.arg(metavar="MODEL")] = None
    """Another recogniser, searched alike where it can be, for a paired test of the difference."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes import using

        require(self.data, "the data to score on: a corpus folder, or a list")
        asked, name = self.asked(), using.recipe_of(self.model, self.recipe)
        if name in using.RECOGNISERS and not (self.recogniser or self.trials):
            self._assess(asked)
            return
        asked.refuse(f"is for recognisers, not for {name}. Leave it out.")
        if self.errors or self.against:
            raise UsageError(f"--errors and --against are for {', '.join(using.RECOGNISERS)}.")
        more = self.split, self.recipe, self.recogniser, self.trials
        print_scores(using.evaluate(self.model, options_of(self), *more), self.json)

    def _assess(self, asked: "Asked") -> None:
        from halfstep.recipes import using
        from halfstep.recipes.common import corpora
        from halfstep.runtime.system.files import require_new_file, write_output

        options = replace(options_of(self), lexicon=None, valid=())
        if self.errors:
            require_new_file(self.errors, "--errors")
        rival = self.against and using.recipe_of(self.against)
        if rival and rival not in using.RECOGNISERS:
            raise UsageError(f"{self.against} is a model of {rival}. Give --against a recogniser.")
        corpus = corpora.for_scoring(options, self.split)
        found = using.assess(self.model, options, corpus, asked)
        say(f"Recognised {found.speed:.0f} s of audio a second.")
        scores = found.scores(self.nbest)
        if self.against:
            theirs = using.assess(self.against, options, corpus, asked.for_another(str(rival)))
            scores["against"] = {"model": str(self.against)} | found.against(theirs)
        print_scores(scores, self.json)
        if self.errors and is_first_process():
            write_output(self.errors, found.aligned_errors().encode(errors="replace"), "--errors")


@dataclass(frozen=True)
class Transcribe(_Listens):
    """Print a line for each audio file: its path, a tab, and its text."""

    model: Model
    """A run folder, one of its checkpoints, a model folder, or a name on the hub."""
    audio: Audio
    """Audio files, of any length."""
    format: Literal["text", "words", "json", "srt", "vtt"] = "text"
    """words is a line for each word with its times, as in json. srt and vtt are subtitles."""
    out: Path | None = None
    """A folder, to get a file for each recording instead of standard output."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.decoding.words import render, render_guesses, text_of
        from halfstep.recipes.using import transcriber
        from halfstep.runtime.system.files import outputs_in, write_output

        require(self.audio, "at least one audio file")
        if self.format in ("srt", "vtt") and len(self.audio) > 1 and not self.out:
            raise UsageError("Subtitles of several recordings need a file each. Give --out FOLDER.")
        targets = self.out and outputs_in(self.out, self.audio, _SUFFIXES[self.format])
        if self.nbest and self.format not in ("text", "json"):
            raise UsageError("An n-best list needs --format text or json.")
        options, timed = replace(options_of(self), lexicon=None, valid=()), self.format != "text"
        transcribe = transcriber(self.model, options, self.recipe, timed, self.asked())

        def write(name: str) -> None:
            guesses = transcribe(Path(name))
            if self.nbest:
                text = render_guesses(name, guesses, self.format)
            elif targets and self.format == "text":
                text = f"{text_of(guesses[0].words)}\n"
            else:
                text = render(name, guesses[0].words, self.format)
            if targets:
                write_output(targets[name], text.encode(errors="replace"))
            print(f"{targets[name]}\n" if targets else text, end="", flush=True)

        for_each(self.audio, "transcribe", write)


@dataclass(frozen=True)
class Lm:
    """Write a modified Kneser-Ney language model of a text, in ARPA format."""

    text: Annotated[Positional[tuple[Path, ...]], tyro.conf.arg(metavar="TEXT...")]
    """Files with a sentence on each line, or corpora, whose training transcripts are taken."""
    order: int = 3
    """The longest n-gram, from 1 to 6."""
    out: Path | None = None
    """A new file, gzipped if it ends in .gz. By default standard output."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.common import language_models

        require(self.text, "a text, with a sentence on each line")
        language_models.write(self.text, self.order, self.out)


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
        from halfstep.recipes.store.saved import average

        steps = average(self.folder, self.last, self.out)
        print(f"{self.out} holds the average of steps {', '.join(map(str, steps))}.")


@dataclass(frozen=True)
class Export(OnDevice):
    """Write a wav2vec2 or Whisper model for transformers, or a Tacotron's mels for a vocoder."""

    model: Model
    """A run folder, one of its checkpoints, or a model folder."""
    out: Path
    """A new folder."""
    mels_of: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="DATA...")] = ()
    """For a Tacotron: a corpus, whose teacher-forced mels 'halfstep train wavernn' then takes."""
    encoder: Path | None = None
    """The speaker encoder, for an imported synthesizer that has none of its own."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.using import export

        export(self.model, self.out, replace(options_of(self), data=self.mels_of))
        if self.mels_of:
            print(shell.command("halfstep", "train", "wavernn", self.out, "--out", "vocoder"))
        else:
            print(f"pipeline('automatic-speech-recognition', model={str(self.out)!r}) loads it.")


@dataclass(frozen=True)
class Replay(_AnyRecipe):
    """Run a saved bad batch again, and say where it fails. The exit status is 1 if it does."""

    failure: Positional[Path]
    """A folder in a run's failures."""

    def run(self, _: Sequence[str]) -> None:
        from halfstep.recipes.using import replay

        finding = replay(self.failure, self.device, self.recipe)
        print(finding or "The batch no longer fails.")
        if finding:
            sys.exit(1)
