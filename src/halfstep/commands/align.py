"""``halfstep align``."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from halfstep.commands.shared.command import Command, Invocation, require
from halfstep.recipes import registry
from halfstep.recipes.common.options import DEFAULT_RECOGNISER
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import argument, flag
from halfstep.runtime.system.console import printable

if TYPE_CHECKING:
    from halfstep.recipes.aligning.listener import Listener
    from halfstep.recipes.aligning.recordings import Recording


@dataclass(frozen=True, kw_only=True)
class Align(Command):
    """Cut long recordings into a list of segments that 'train' reads.

    A recording's text is the subtitles or the .txt file of its name, which may have headings and
    missing or extra passages. Without one, the model writes it. No audio is copied, and after a
    kill the same command goes on.
    """

    name = "align"
    run_flags = ("columns", "encoding", "device", "precision", "cache_size")

    audio: tuple[Path, ...] = argument(
        "AUDIO_OR_FOLDER...", help="Audio or video files, or folders of them."
    )
    out: Path = flag(
        help="The list to write, such as list.tsv. A page for listening goes beside it."
    )
    model: Path = flag(
        DEFAULT_RECOGNISER,
        help="A CTC model of the language: a run, a model folder, or a name on the hub. For "
        "recordings without a text, any recogniser.",
    )
    text: Path | None = flag(
        None, help="The transcript or subtitles of one recording, if they are not beside it."
    )
    verbatim: bool = flag(
        False, help="Take no times, speakers' names, footnote marks or hyphens off a transcript."
    )
    words: Path | None = flag(None, help="A list to write with the start and end of each word.")
    max_seconds: float = flag(15.0, help="The longest segment.", at_least=2, at_most=300)
    min_confidence: float | None = flag(
        None,
        help="Leave out segments below this. By default 0.05, and 0.75 for model-labelled ones.",
        at_least=0,
        at_most=1,
    )

    def run(self, invocation: Invocation) -> None:
        """Cut the recordings, and print what the list holds."""
        from halfstep.data.corpus.read_options import parse_columns
        from halfstep.recipes.aligning import job, recordings, store
        from halfstep.recipes.aligning.outputs import Outputs
        from halfstep.report.analysis.phrases import counted, duration
        from halfstep.runtime.system import memory

        require(self.audio, "a recording, or a folder of them")
        options = invocation.run_options()
        cache_bytes = memory.parse_bytes(options.cache_size)
        settings = job.Settings(
            max_seconds=self.max_seconds,
            min_confidence=self.min_confidence,
            encoding=options.encoding,
            tier=parse_columns(options.columns).get("text"),
            verbatim=self.verbatim,
        )
        found = recordings.find(self.audio, self.text)
        outputs = Outputs(self.out, self.words)
        job.run(found, self._listener(invocation, found), settings, outputs)
        store.trim(cache_bytes)

        summary = f"{self.out} has {counted(len(outputs.rows), 'segment')}"
        summary += f", {duration(outputs.seconds)} in all."
        if outputs.model_labelled:
            summary += f" Of them, {outputs.model_labelled:,} are model-labelled."
        print(printable(f"{summary} Listen to the least confident in {outputs.page_path}"))

    def _listener(self, invocation: Invocation, found: "list[Recording]") -> "Listener":
        """Open the model, unless it cannot do what the recordings need."""
        from halfstep.recipes import loading
        from halfstep.recipes.aligning.listener import Listener
        from halfstep.recipes.capabilities import Recogniser
        from halfstep.recipes.common.ctc import CtcRecogniser
        from halfstep.recipes.common.recognition import TimedRecogniser

        recipe = loading.recipe_of(self.model)
        texts = [recording.text_path for recording in found if recording.text_path]
        needed = CtcRecogniser if texts else TimedRecogniser
        loaded_class = loading.class_of(self.model, recipe)
        if loaded_class is None or not issubclass(loaded_class, needed):
            task = f"Aligning {texts[0]}" if texts else "Writing a text"
            example = ", such as any CTC model in transformers" if texts else ""
            raise UsageError(
                f"{task} takes a model of {' or '.join(registry.offering(needed))}, and "
                f"{self.model} is one of {recipe}. Give another --model{example}."
            )
        options = invocation.options_for(recipe)
        if len(texts) == len(found):  # then a model of phones needs no search, which is tuned
            recogniser = loading.load(self.model, Recogniser, options, recipe)
        else:
            recogniser = loading.load_recogniser(self.model, options, recipe=recipe)
        assert isinstance(recogniser, TimedRecogniser)
        numerics = loading.numerics_for(self.model, recogniser.model, options.precision)
        return Listener(recogniser, numerics, language=invocation.values.get("language"))
