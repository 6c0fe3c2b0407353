"""What fine-tuning whisper-tiny on accented speech gains, and what it costs on other input.

The starting model, halfstep's default run and the Trainer's usual recipe are scored alike. Long
recordings and non-speech go through faster-whisper with its defaults, which have no voice detector.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import long_recordings
import numpy as np
import soundfile
from long_recordings import SAMPLE_RATE
from timing import Row

from halfstep.data import audio
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding import scoring
from halfstep.recipes.common import corpora
from halfstep.recipes.common.forgetting.punctuation import is_punctuated
from halfstep.recipes.whisper.options import WhisperOptions
from halfstep.recipes.whisper.recogniser import WhisperRecogniser

MODEL = "openai/whisper-tiny"
PEER = Path(__file__).parent / "peers/whisper_fine_tuning.py"
PAUSE_SECONDS = 0.5


def halfstep(*words: object) -> None:
    """Run the command."""
    subprocess.run([sys.executable, "-m", "halfstep", *map(str, words)], check=True)


def wer(references: list[str], hypotheses: list[str]) -> float:
    """Score texts as ``evaluate`` does."""
    normalise = Normaliser(language="en").for_scoring
    pairs = zip(map(normalise, references), map(normalise, hypotheses), strict=True)
    return scoring.error_rates(scoring.count_errors(pairs))["wer"]


def transcribe_test_set(model: str | Path, corpus: Path) -> tuple[list[str], list[str]]:
    """Give the references, and what the model writes in greedy decoding in fp32."""
    options = WhisperOptions(data=(corpus,), language="en", device="cpu")
    recogniser = WhisperRecogniser.load(Path(model), options)
    clips = recogniser.clips(corpora.for_scoring(options, "test").utterances, options)
    transcripts = recogniser.recognise([clips[index] for index in range(len(clips))])
    return clips.texts_in_use, [transcript.text for transcript in transcripts]


def joined(clips: list[long_recordings.Clip]) -> np.ndarray:
    """Put clips one after another, with a pause after each."""
    pause = np.zeros(int(PAUSE_SECONDS * SAMPLE_RATE), np.float32)
    parts = []
    for clip in clips:
        parts += [audio.resample(*soundfile.read(clip.path, dtype="float32"), SAMPLE_RATE), pause]
    return np.concatenate(parts)


def minutes_without_speech() -> list[np.ndarray]:
    """Give two minutes: silence and then hiss, and hum, rumble and loud noise in turn."""
    rng = np.random.default_rng(0)
    length = 20 * SAMPLE_RATE
    hiss = rng.standard_normal(3 * length)
    spectrum = np.fft.rfft(rng.standard_normal(length))
    rumble = np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + 1))
    hum = 0.03 * np.sin(2 * np.pi * 50 * np.arange(length) / SAMPLE_RATE) + 0.002 * hiss[:length]
    quiet = 0.01 * hiss * (np.arange(3 * length) > 1.5 * length)
    loud = np.concatenate([hum, 0.05 * rumble / rumble.std(), 0.1 * hiss[:length]])
    return [quiet.astype(np.float32), loud.astype(np.float32)]


def in_faster_whisper(model: str | Path, clips: list[long_recordings.Clip]) -> dict[str, str]:
    """Score an export on the clips as one recording, and on non-speech."""
    import ctranslate2
    import faster_whisper

    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder) / "model"
        halfstep("export", model, "--format=ctranslate2", "--out", exported)
        consumer = faster_whisper.WhisperModel(str(exported), device="cpu")
    ctranslate2.set_random_seed(0)  # it samples when it finds its first try poor

    def text_of(samples: np.ndarray, **options: object) -> str:
        segments, _ = consumer.transcribe(samples, vad_filter=False, **options)
        return " ".join(segment.text for segment in segments)

    recording = joined(clips)
    reference = " ".join(clip.text for clip in clips)
    scores = {}
    for title, without in (("with", False), ("without", True)):
        error_rate = wer([reference], [text_of(recording, without_timestamps=without)])
        scores[f"WER on one recording, {title} timestamps"] = f"{error_rate:.1f}%"
        texts = [text_of(minute, without_timestamps=without) for minute in minutes_without_speech()]
        words = len(" ".join(texts).split())
        scores[f"words for 2 min of non-speech, {title} timestamps"] = str(words)
    return scores


def scores_of(model: str | Path, data: Path) -> dict[str, str]:
    """Give all of a model's figures, by their titles."""
    accented = transcribe_test_set(model, data / "speechocean")
    references, texts = transcribe_test_set(model, data / "kathleen")
    return {
        "WER on speechocean": f"{wer(*accented):.1f}%",
        "WER on kathleen": f"{wer(references, texts):.1f}%",
        "of those, with case and punctuation": f"{np.mean(list(map(is_punctuated, texts))):.0%}",
        **in_faster_whisper(model, long_recordings.read_list(data / "kathleen/test.tsv")),
    }


def figures_of(name: str, data: Path, folder: Path) -> dict[str, str]:
    """Train one of the models in ``folder`` and score it, unless its figures are there already."""
    stored = folder / f"{name}.json"
    if stored.exists():
        return json.loads(stored.read_text())
    model = MODEL if name == "start" else folder / name
    began = time.perf_counter()
    if name == "halfstep":
        halfstep("train", "whisper", data / "speechocean", "--device=cpu", "--out", model)
    elif name == "Trainer":
        listing = data / "speechocean/train.tsv"
        subprocess.run([sys.executable, PEER, listing, "--out", model], check=True)
    minutes = (time.perf_counter() - began) / 60
    figures = scores_of(model, data) | {"minutes of training": f"{minutes:.1f}"}
    stored.write_text(json.dumps(figures))
    return figures


def gains_and_losses(data: Path, keep_in: Path | None = None) -> list[Row]:
    """Give a row for each figure, with those of the three models."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep_in or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        figures = {
            name: figures_of(name, data, folder) for name in ("start", "halfstep", "Trainer")
        }
    rows = []
    for title in figures["start"]:
        results = [f"{name} {of_model[title]}" for name, of_model in figures.items()]
        rows.append(Row(f"forgetting: {title}", "; ".join(results)))
    return rows
