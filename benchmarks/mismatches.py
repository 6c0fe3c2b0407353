"""How many swapped transcripts ``check --model`` finds, and how many good ones it names."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

from timing import Row

from halfstep.data.corpus.check import Checked, check
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.recipes.common.verification import Verifier

MODEL = Path("facebook/wav2vec2-base-960h")
LISTS = ("kathleen/test.tsv", "speechocean/test.tsv")
"""The thresholds were chosen on clips of speechocean's training split."""
SWAPPED_SHARE = 0.05
DRAWS = 20


def swapped_transcripts(data: Path) -> list[Row]:
    """Measure each list, with its texts swapped among rows and with texts from outside it."""
    verifier = Verifier.open(MODEL, {})
    remember_emissions(verifier.recogniser, {})
    return [row for name in LISTS for row in measure(verifier, data / name)]


def remember_emissions(recogniser, store: dict) -> None:
    """Run the model once for each clip. What it hears does not depend on the clip's text."""
    compute = recogniser.emissions

    def emissions(clips):
        new = [clip for clip in clips if clip.id not in store]
        if new:
            store.update(zip([clip.id for clip in new], compute(new), strict=True))
        return [store[clip.id] for clip in clips]

    recogniser.emissions = emissions


def measure(verifier: Verifier, path: Path, draws: int = DRAWS) -> list[Row]:
    """Spoil a list in each way, and give a row of the table for each."""
    reader = CorpusReader()
    checked = check([path], reader)
    texts = [utterance.text for utterance, _ in checked.usable]
    training = reader.split([path.with_stem("train")], "all", or_all=True)
    foreign = [utterance.text for utterance in training.utterances if utterance.text not in texts]
    count = round(SWAPPED_SHARE * len(texts))

    swapped: Counter[str] = Counter()
    replaced: Counter[str] = Counter()
    for seed in range(draws):
        rng = random.Random(seed)
        rows = rng.sample(range(len(texts)), count)
        others = [texts[row] for row in rows[1:] + rows[:1]]
        swapped += _outcome(verifier, checked, dict(zip(rows, others, strict=True)))
        others = rng.sample(foreign, count)
        replaced += _outcome(verifier, checked, dict(zip(rows, others, strict=True)))
    shifted = _outcome(verifier, checked, dict(enumerate(texts[1:] + texts[:1])))

    name = f"check --model, {path.parent.name}"
    return [
        Row(f"{name}, 5% of texts swapped", _describe(swapped)),
        Row(f"{name}, 5% replaced by other texts", _describe(replaced)),
        Row(f"{name}, all shifted by a row", f"{shifted['found']} of {shifted['wrong']} found"),
    ]


def _outcome(verifier: Verifier, checked: Checked, new_texts: dict[int, str]) -> Counter[str]:
    usable = [
        (replace(utterance, text=new_texts.get(row, utterance.text)), seconds)
        for row, (utterance, seconds) in enumerate(checked.usable)
    ]
    named = {problem.id for problem in verifier.verify(replace(checked, usable=usable)).problems}
    pairs = zip(usable, checked.usable, strict=True)
    wrong = {new.id for (new, _), (old, _) in pairs if new.text != old.text}
    return Counter(
        wrong=len(wrong),
        found=len(named & wrong),
        good=len(usable) - len(wrong),
        blamed=len(named - wrong),
    )


def _describe(counts: Counter[str]) -> str:
    return (
        f"{counts['found'] / counts['wrong']:.1%} of {counts['wrong']} found, "
        f"{counts['blamed'] / counts['good']:.2%} of the good ones named"
    )
