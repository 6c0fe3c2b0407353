"""Speaking phonemes with one of Piper's voices from the model hub."""

import json
import re
from pathlib import Path

import numpy as np
import torch

from halfstep.data.audio.source import Floats
from halfstep.data.text import piper_symbols

LJSPEECH = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
JOHN = "en/en_US/john/medium/en_US-john-medium.onnx"
KRISTIN = "en/en_US/kristin/medium/en_US-kristin-medium.onnx"
NORMAN = "en/en_US/norman/medium/en_US-norman-medium.onnx"

REPOSITORY = "rhasspy/piper-voices"
VOICE_NAME = re.compile(
    rf"(?:{REPOSITORY}/(?:.+/)?)?"
    r"(?P<name>(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})-(?P<speaker>\w+)"
    r"-(?P<quality>x_low|low|medium|high))(?:\.onnx)?"
)


def download(file: str) -> Path:
    """Fetch a voice's ONNX file, and the JSON beside it."""
    from huggingface_hub import hf_hub_download

    hf_hub_download(REPOSITORY, file + ".json")
    return Path(hf_hub_download(REPOSITORY, file))


class PiperVoice:
    """A voice in ONNX Runtime. Loading raises whatever the hub or a missing package does."""

    def __init__(self, file: str) -> None:
        import onnxruntime

        path = download(file)
        config = json.loads(path.with_name(path.name + ".json").read_bytes())
        self.sample_rate: int = config["audio"]["sample_rate"]
        self._phoneme_ids: dict[str, list[int]] = config["phoneme_id_map"]
        onnxruntime.set_seed(0)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(
            path, settings, providers=["CPUExecutionProvider"]
        )

    def speak(
        self,
        phonemes: str,
        noise_scale: float = 0.0,
        length_scale: float = 1.0,
        duration_noise: float = 0.0,
    ) -> Floats:
        """Speak espeak-ng's IPA. Without the two kinds of noise, it always sounds the same."""
        ids = piper_symbols.encode(phonemes, self._phoneme_ids)
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array([noise_scale, length_scale, duration_noise], np.float32),
        }
        samples: Floats = self._session.run(None, inputs)[0].reshape(-1)
        return samples
