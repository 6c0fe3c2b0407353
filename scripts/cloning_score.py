"""Clone each voice of a corpus on its test texts, and have other people's models judge that.

A published speaker encoder says whose real recordings each clone lies closest to, and a pretrained
recogniser what it says. The sample of a voice is its first training recording.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from halfstep.data import audio
from halfstep.data.audio.writing import wav_bytes
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.decoding import scoring, words
from halfstep.engine.options import RunOptions
from halfstep.recipes import loading
from halfstep.recipes.capabilities import Embedder, Vocoder
from halfstep.recipes.common import mels, recognition
from halfstep.recipes.common.options import DEFAULT_RECOGNISER
from halfstep.recipes.common.synthesis import MAX_RECORDING_SECONDS, MelSynthesizer

JUDGED_RECORDINGS = slice(1, 11)
"""The recordings that the judge knows a speaker by. They leave out the sample that is cloned."""


def recordings_by_speaker(corpus: Path) -> dict[str, list[Path]]:
    """List each speaker's audio files in the training split."""
    recordings = defaultdict(list)
    for utterance in CorpusReader().training([corpus])[0].utterances:
        recordings[utterance.speaker].append(utterance.audio.path)
    return recordings


def load_synthesizer(model: Path, vocoder: Path | None) -> MelSynthesizer:
    """Open a synthesizer. Without a vocoder, Griffin-Lim makes its audio."""
    synthesizer = loading.load(model, MelSynthesizer)
    if vocoder:
        synthesizer.vocoder = loading.load(vocoder, Vocoder)
        mels.require_same_settings(
            synthesizer.mel_settings,
            synthesizer.vocoder.mel_settings,
            names=f"{model} and {vocoder}",
            remedy=f"Train a vocoder with --features {model}.",
        )
    return synthesizer


def embed(judge: Embedder, path: Path) -> np.ndarray:
    """Return the speaker embedding of an audio file."""
    return judge.embed(*audio.read(path, MAX_RECORDING_SECONDS))


def closest_speaker(embedding: np.ndarray, centroids: dict[str, np.ndarray]) -> str:
    """Return the speaker whose mean embedding has the highest cosine with this one."""

    def similarity(speaker: str) -> float:
        return embedding @ centroids[speaker] / np.linalg.norm(centroids[speaker])

    return max(centroids, key=similarity)


@torch.no_grad()
def main() -> None:
    """Print how many clones have the right voice, and their word error rate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("synthesizer", type=Path)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("judge", type=Path, help="an imported speaker encoder")
    parser.add_argument("--vocoder", type=Path)
    arguments = parser.parse_args()

    synthesizer = load_synthesizer(arguments.synthesizer, arguments.vocoder)
    judge = loading.load(arguments.judge, Embedder)
    recogniser = loading.load_recogniser(DEFAULT_RECOGNISER, RunOptions())
    recordings = recordings_by_speaker(arguments.corpus)
    centroids = {}
    for speaker, paths in recordings.items():
        embeddings = [embed(judge, path) for path in paths[JUDGED_RECORDINGS]]
        centroids[speaker] = np.mean(embeddings, axis=0)

    utterances = CorpusReader().split([arguments.corpus], "test", or_all=True).utterances
    right_voices = 0
    references_and_hypotheses = []
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder, "clone.wav")
        for utterance in utterances:
            synthesizer.use_voice(recordings[utterance.speaker][:1])
            samples, sample_rate = synthesizer.speak(utterance.text, seed=0)
            clone.write_bytes(wav_bytes(samples, sample_rate))
            if closest_speaker(embed(judge, clone), centroids) == utterance.speaker:
                right_voices += 1
            with loading.in_fp32(recogniser.model):
                [best] = recognition.transcribe_file(recogniser, clone)
            hypothesis = words.text_of(best.words).lower()
            references_and_hypotheses.append((utterance.text, hypothesis))

    wer = scoring.error_rates(scoring.count_errors(references_and_hypotheses))["wer"]
    print(
        f"{right_voices} of {len(utterances)} lie closest to the voice asked for, "
        f"of {len(centroids)}. WER {wer:.1f}%"
    )


if __name__ == "__main__":
    main()
