"""A made-up corpus with the sizes of read English, and pretrained models with random weights.

Nothing can be learnt from either. They give a step the shapes that real ones would.
"""

import csv
import functools
import string
import sys
from pathlib import Path

import numpy as np
import soundfile

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for its checkpoints.py

_SAMPLE_RATE = 16000
_SHORTEST_SECONDS = 1.0
_WORDS_PER_SECOND = 2.7
_WORD_LETTERS = (2, 8)
"""The range of a word's length. With its space, that makes 15 characters a second."""
_VOCABULARY_WORDS = 2000

WHISPER_TOKENS = 51865
WHISPER_SMALL = {
    "d_model": 768,
    "encoder_layers": 12,
    "encoder_attention_heads": 12,
    "encoder_ffn_dim": 3072,
    "decoder_layers": 12,
    "decoder_attention_heads": 12,
    "decoder_ffn_dim": 3072,
}
_BYTE_LEVEL_SPACE = "Ġ"


@functools.cache
def _vocabulary() -> list[str]:
    rng = np.random.default_rng(0)
    lengths = rng.integers(*_WORD_LETTERS, _VOCABULARY_WORDS)
    return ["".join(rng.choice(list(string.ascii_lowercase), length)) for length in lengths]


def write_corpus(folder: Path, count: int, longest_seconds: float, speakers: int = 1) -> Path:
    """Write clips whose lengths are evenly spread from 1 s on, and return their list's path."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    longest = round(longest_seconds * _SAMPLE_RATE)
    times = np.arange(2 * longest) / _SAMPLE_RATE
    syllables = 1.2 + np.sin(2 * np.pi * 4 * times)
    sound = syllables * (np.sin(2 * np.pi * 220 * times) + rng.normal(0, 0.3, len(times)))
    sound = (3000 * sound).astype(np.int16)

    clip_list = folder / "list.csv"
    with clip_list.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("path", "text", "speaker"))
        for number, seconds in enumerate(np.linspace(_SHORTEST_SECONDS, longest_seconds, count)):
            start = rng.integers(longest)
            name = f"clip{number}.wav"
            samples = sound[start : start + round(seconds * _SAMPLE_RATE)]
            soundfile.write(folder / name, samples, _SAMPLE_RATE)
            word_count = round(seconds * _WORDS_PER_SECOND * rng.uniform(0.8, 1.2))
            words = rng.choice(_vocabulary(), word_count)
            writer.writerow((name, " ".join(words), f"speaker{number % speakers}"))
    return clip_list


def save_pretrained(recipe_name: str, folder: Path, full_size: bool) -> Path:
    """Save the recipe's default model on a GPU with random weights, or a tiny one of its kind."""
    import transformers
    from checkpoints import LETTERS, save_ctc, save_whisper
    from ctc_checkpoints import full_size_parakeet, save, save_parakeet

    transformers.logging.disable_progress_bar()
    if recipe_name == "wav2vec2":
        base = transformers.Wav2Vec2Config(vocab_size=len(LETTERS))
        return save_ctc(folder, base if full_size else None)
    if recipe_name == "pretrained":
        if full_size:
            return save(folder, transformers.ParakeetForCTC, *full_size_parakeet())
        return save_parakeet(folder)
    if not full_size:
        return save_whisper(folder)
    return save_whisper(folder, merges=_merges(), tokens=WHISPER_TOKENS, **WHISPER_SMALL)


def _merges() -> list[tuple[str, str]]:
    """List BPE's merges that make three words in four one token, and the fourth two."""
    merges = []
    for number, word in enumerate(_vocabulary()):
        merged_letters = len(word) if number % 4 else len(word) - 1
        for index in range(merged_letters):
            merges.append((_BYTE_LEVEL_SPACE + word[:index], word[index]))
    return list(dict.fromkeys(merges))
