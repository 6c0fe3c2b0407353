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
"""The number of digit strings in each split."""
EPOCHS = 16

_BATCH_SECONDS = 10


def demo(out: Path) -> dict[str, float]:
    """Train a Conformer on spoken digits in ``out``, and give its scores on the test split."""
    corpus = out / "digits"
    run = out / "run"
    _make_corpus_once(corpus)

    training = RunOptions(data=(corpus,), out=run, epochs=EPOCHS, batch_seconds=_BATCH_SECONDS)
    train("conformer", training)

    scoring = RunOptions(data=(corpus,))
    scores = assess(run, scoring, corpora.for_scoring(scoring, "test")).scores()
    sample = corpus / "wavs" / "test-0000.wav"
    say(f"Try it: {shell.command('halfstep', 'transcribe', run, sample)}")
    return scores


def _make_corpus_once(corpus: Path) -> None:
    if all((corpus / f"{split}.csv").exists() for split in SIZES):
        return
    say(f"Making a corpus of {sum(SIZES.values())} digit strings in {corpus}.")
    try:
        digits.make_corpus(corpus, SIZES, {"": digits.find_voice()})
    except OSError as error:
        raise UsageError(f"Cannot make the corpus in {corpus}: {error}.") from None
