"""Running a voice in ONNX Runtime, to compare it with halfstep's model."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from halfstep.checkpoint.codec import Tensors
from halfstep.data.audio import Floats
from halfstep.data.text.piper_symbols import PiperSymbols
from halfstep.recipes.exporting.format import how_to_install
from halfstep.recipes.vits.description import Description
from halfstep.recipes.vits.synthesizer import VitsSynthesizer
from halfstep.runtime import seeding
from halfstep.runtime.errors import UsageError, first_line

_TOLERANCE = 0.01
"""As a share of the peak. Rounding leaves a hundredth of that."""
_LENGTH_SCALES = (1.0, 1.07, 1.13)
"""Rounding can tip a duration into one more frame. It does not do so at each of these."""
_PHONEMES = "ðis iz a tˈest."  # noqa: RUF001
_ERRORS_ONLY = 3


class Session:
    """An ONNX voice that speaks with the noise off."""

    def __init__(self, file: Path) -> None:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        settings.log_severity_level = _ERRORS_ONLY
        self._session = onnxruntime.InferenceSession(
            str(file), settings, providers=["CPUExecutionProvider"]
        )

    def speak(self, ids: Sequence[int], speaker: int, length_scale: float = 1.0) -> Floats:
        """Give one sentence's samples."""
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array([0, length_scale, 0], np.float32),
            "sid": np.array([speaker], np.int64),
        }
        taken = {value.name: inputs[value.name] for value in self._session.get_inputs()}
        samples: Floats = self._session.run(None, taken)[0].reshape(-1)
        return samples


def require_same_speech(file: Path, description: Description, weights: Tensors) -> str:
    """Refuse weights that do not speak as the file does. Give a sentence on how near they are."""
    remedy = how_to_install("onnxruntime", "onnxruntime")
    if remedy:
        return f"It was not compared with ONNX Runtime, which is not installed. {remedy}"
    with seeding.preserved():
        synthesizer = VitsSynthesizer(description)
        synthesizer.model.load_state_dict(synthesizer.own_weights(weights))
        synthesizer.model.eval()
        ids = made_up_ids(description.front_end, len(_PHONEMES))
        speaker = description.config.speakers - 1
        for length_scale in _LENGTH_SCALES:
            try:
                theirs = Session(file).speak(ids, speaker, length_scale)
            except Exception as error:  # ONNX Runtime has kinds of its own
                raise UsageError(f"ONNX Runtime cannot run {file}: {first_line(error)}.") from None
            ours = synthesizer.speak_ids(ids, speaker, length_scale=length_scale)
            if ours.shape != theirs.shape:
                continue
            difference = np.abs(ours - theirs).max()
            if difference <= _TOLERANCE * np.abs(theirs).max():
                return f"With the noise off, it gives ONNX Runtime's samples, to {difference:.1g}."
    raise UsageError(
        f"{file} has the tensors of a VITS, but ONNX Runtime makes other speech with it than "
        "halfstep does. Its model is not the one that Piper trains."
    )


def made_up_ids(front_end: PiperSymbols, length: int) -> list[int]:
    """Encode that many symbols, for which espeak-ng need not be installed."""
    symbols = _PHONEMES if front_end.espeak else filter(str.isalpha, front_end.ids)
    return front_end.encode(list(itertools.islice(itertools.cycle(symbols), length)))
