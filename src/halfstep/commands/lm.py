"""``halfstep lm``."""

from dataclasses import dataclass
from pathlib import Path

from halfstep.commands.shared.command import Command, Invocation, require
from halfstep.runtime.flags import argument, flag


@dataclass(frozen=True, kw_only=True)
class Lm(Command):
    """Write a modified Kneser-Ney n-gram language model of a text, in ARPA format."""

    name = "lm"
    run_flags = ("columns", "encoding")

    text: tuple[Path, ...] = argument(
        "TEXT...",
        help="Files with a sentence on each line, or corpora, for their training transcripts.",
    )
    order: int = flag(3, help="The longest n-gram, from 1 to 6.")
    language: str | None = flag(
        None,
        help="The text's language, such as tr, which decides its case. By default a list's column, "
        "or else guessed.",
    )
    no_normalise: bool = flag(False, help="Keep the text's case, punctuation and tags.")
    out: Path | None = flag(
        None, help="A new file, gzipped if it ends in .gz. By default standard output."
    )

    def run(self, invocation: Invocation) -> None:
        """Estimate the language model, and write it."""
        from halfstep.recipes.common import language_models

        require(self.text, "a text, with a sentence on each line")
        options = invocation.run_options()
        language_models.write(
            self.text,
            self.order,
            self.out,
            encoding=options.encoding,
            columns=options.columns,
            language=self.language,
            normalise=not self.no_normalise,
        )
