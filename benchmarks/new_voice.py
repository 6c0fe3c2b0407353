"""Judge a voice that was fine-tuned to a new speaker: is it understood, and does it sound like her?

Each model speaks the texts of a list. A pretrained recogniser gives the WER. A published speaker
encoder says of each sentence whether it lies nearer to the new speaker, whom it knows by her
recordings in the list, or to the old voice, which it knows by its speech of the same texts.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from halfstep.data import audio
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding import scoring
from halfstep.engine.options import RunOptions
from halfstep.recipes import loading
from halfstep.recipes.capabilities import Embedder, Floats, Recogniser, Synthesizer
from halfstep.recipes.common.synthesis import MAX_RECORDING_SECONDS

RECOGNISER = Path("facebook/wav2vec2-base-960h")
REFERENCE_CLIPS = 20
"""How many clips the encoder knows each of the two speakers by."""

Speech = tuple[Floats, int]


def speak(model: Path, texts: Sequence[str]) -> list[Speech]:
    """Speak each text with the voice's own scales of noise, and a seed of its own."""
    synthesizer = loading.load(model, Synthesizer)
    return [synthesizer.speak(text, seed) for seed, text in enumerate(texts)]


def embeddings(judge: Embedder, clips: Sequence[Speech]) -> Floats:
    """Give a unit vector for each clip."""
    vectors = np.stack([judge.embed(*clip) for clip in clips])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def centroid(judge: Embedder, clips: Sequence[Speech]) -> Floats:
    """Give the unit vector of a speaker."""
    mean = embeddings(judge, clips[:REFERENCE_CLIPS]).mean(axis=0)
    return mean / np.linalg.norm(mean)


def word_error_rate(recogniser: Recogniser, texts: Sequence[str], clips: Sequence[Speech]) -> float:
    """Give the WER in percent, without case and punctuation."""
    comparable = Normaliser(language="en").for_scoring
    pairs = [
        (comparable(text.replace("-", " ")), comparable(recogniser.transcribe(*clip)))
        for text, clip in zip(texts, clips, strict=True)
    ]
    return scoring.error_rates(scoring.count_errors(pairs))["wer"]


@torch.no_grad()
def main() -> None:
    """Print a line of JSON for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*", help="runs or checkpoints")
    parser.add_argument("--data", type=Path, required=True, help="a list, or a corpus's test split")
    parser.add_argument("--old", type=Path, required=True, help="the imported voice")
    parser.add_argument("--judge", type=Path, required=True, help="an imported speaker encoder")
    parser.add_argument("--first", type=int, help="take only this many texts")
    parser.add_argument(
        "--baselines", action="store_true", help="also score the recordings and the old voice"
    )
    arguments = parser.parse_args()

    utterances = CorpusReader().split([arguments.data], "test", or_all=True).utterances
    utterances = utterances[: arguments.first]
    texts = [utterance.text for utterance in utterances]
    recordings = [audio.read(each.audio.path, MAX_RECORDING_SECONDS) for each in utterances]
    old_speech = speak(arguments.old, texts if arguments.baselines else texts[:REFERENCE_CLIPS])
    judge = loading.load(arguments.judge, Embedder)
    recogniser = loading.load_recogniser(RECOGNISER, RunOptions())
    new_speaker = centroid(judge, recordings)
    old_speaker = centroid(judge, old_speech)

    def report(name: str, clips: Sequence[Speech]) -> None:
        vectors = embeddings(judge, clips)
        to_new = vectors @ new_speaker
        to_old = vectors @ old_speaker
        scores = {
            "wer": word_error_rate(recogniser, texts, clips),
            "nearer_to_new": 100 * np.mean(to_new > to_old),
            "cosine_to_new": to_new.mean(),
            "cosine_to_old": to_old.mean(),
        }
        rounded = {key: round(float(value), 3) for key, value in scores.items()}
        print(json.dumps({"model": name, "sentences": len(texts), **rounded}), flush=True)

    if arguments.baselines:
        report("recordings", recordings)
        report(str(arguments.old), old_speech)
    for model in arguments.models:
        report(str(model), speak(model, texts))


if __name__ == "__main__":
    main()
