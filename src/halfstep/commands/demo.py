"""``halfstep demo``."""

from dataclasses import dataclass
from pathlib import Path

from halfstep.commands.shared.command import Command, Invocation
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class Demo(Command):
    """Make a corpus of spoken digits, train a recogniser on it, and score it."""

    name = "demo"

    out: Path = flag(Path("halfstep-demo"), help="A folder for the corpus and the run.")

    def run(self, invocation: Invocation) -> None:
        """Run the demo, and print its WER."""
        from halfstep.recipes.demo import demo

        scores = demo(self.out)
        print(f"WER {scores['wer']:.2f}% on {scores['utterances']} unseen digit strings")
