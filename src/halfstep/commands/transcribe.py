"""``halfstep transcribe``."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from halfstep.commands.shared.command import Invocation, ModelCommand, require
from halfstep.commands.shared.each_file import for_each
from halfstep.recipes import registry
from halfstep.recipes.common.options import SearchOptions
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import argument, flag
from halfstep.runtime.system import files
from halfstep.runtime.system.console import printable

if TYPE_CHECKING:
    from halfstep.decoding.words import NBestEntry

_SUFFIXES = {"text": ".txt", "words": ".tsv", "json": ".json", "srt": ".srt", "vtt": ".vtt"}


@dataclass(frozen=True, kw_only=True)
class Transcribe(SearchOptions, ModelCommand):
    """Print a line for each audio file: its path, a tab, and its text."""

    name = "transcribe"
    run_flags = ("columns", "encoding", "device", "precision")

    audio: tuple[str, ...] = argument("AUDIO...", help="Audio files, of any length.")
    format: Literal["text", "words", "json", "srt", "vtt"] = flag(
        "text",
        help="words is a line for each word, with times as in json. srt and vtt are subtitles.",
    )
    out: Path | None = flag(
        None, help="A folder, to get a file for each recording instead of standard output."
    )

    def run(self, invocation: Invocation) -> None:
        """Transcribe each file, and print or write its text."""
        from halfstep.precision import inference
        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Recogniser
        from halfstep.recipes.common import recognition

        require(self.audio, "at least one audio file")
        if self.format in ("srt", "vtt") and len(self.audio) > 1 and not self.out:
            raise UsageError("Subtitles of several recordings need a file each. Give --out FOLDER.")
        outputs = (
            files.output_paths(self.out, self.audio, _SUFFIXES[self.format]) if self.out else {}
        )
        if self.nbest and self.format not in ("text", "json"):
            raise UsageError("An n-best list needs --format text or json.")

        recipe = loading.recipe_of(self.model, self.recipe)
        spec = registry.spec(recipe)
        if spec.loaded is not None:
            loading.require(self.model, recipe, Recogniser)
        needs_times = self.format != "text"
        if needs_times and not spec.offers(recognition.TimedRecogniser):
            raise UsageError(f"{recipe} gives text without times. Use --format text.")
        options = invocation.options_for(recipe)
        recogniser = loading.load_recogniser(self.model, options, self.search_only(), recipe)
        numerics = loading.numerics_for(self.model, recogniser.model, options.precision)

        def transcribe(name: str) -> None:
            job = partial(
                recognition.transcribe_file,
                recogniser,
                Path(name),
                timed=needs_times,
                nbest=self.nbest,
            )
            guesses = inference.run(job, recogniser.model, numerics)
            text = self._render(name, guesses)
            if self.out:
                files.write_output(outputs[name], text.encode(errors="replace"))
                print(printable(outputs[name]), flush=True)
            else:
                print(text, end="", flush=True)

        for_each(self.audio, "transcribe", transcribe)

    def _render(self, name: str, guesses: "list[NBestEntry]") -> str:
        from halfstep.decoding.rendering import render, render_nbest
        from halfstep.decoding.words import text_of

        if self.format != "json":  # a tab or a line break in the name would shift the columns
            name = printable(name)
        if self.nbest:
            return render_nbest(name, guesses, self.format)
        if self.out and self.format == "text":  # the file's name already says whose text it is
            return f"{text_of(guesses[0].words)}\n"
        return render(name, guesses[0].words, self.format)
