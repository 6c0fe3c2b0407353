"""``halfstep demo``: the whole path, from making a corpus to a score, in a few minutes."""

from pathlib import Path

from halfstep.data.corpus import digits
from halfstep.engine.options import RunOptions
from halfstep.recipes.common import corpora
from halfstep.recipes.common.assessment import assess
from halfstep.recipes.training import train
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import shell
from halfstep.runtime.system.console import say

SIZES = {"train": 200, "dev": 15, "test": 50}
EPOCHS = 16


def demo(out: Path) -> dict[str, float]:
    corpus, run = out / "digits", out / "run"
    if not all((corpus / f"{split}.csv").exists() for split in SIZES):
        say(f"Making a corpus of {sum(SIZES.values())} digit strings in {corpus}.")
        try:
            digits.make_corpus(corpus, SIZES, {"": digits.find_voice()})
        except OSError as error:
            raise UsageError(f"Cannot make the corpus in {corpus}: {error}.") from None
    train("conformer", RunOptions(data=(corpus,), out=run, epochs=EPOCHS, batch_seconds=10))
    options = RunOptions(data=(corpus,))
    scores = assess(run, options, corpora.for_scoring(options, "test")).scores()
    sample = corpus / "wavs" / "test-0000.wav"
    say(f"Try it: {shell.command('halfstep', 'transcribe', run, sample)}")
    return scores
