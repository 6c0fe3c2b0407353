"""The ONNX export of an embedder or a CTC recogniser."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from halfstep.recipes.capabilities import Floats
from halfstep.recipes.common.ctc import CtcRecogniser, PhoneRecogniser
from halfstep.recipes.exporting.format import (
    AUDIO,
    Consumer,
    Format,
    Usage,
    how_to_install,
    literal,
)
from halfstep.recipes.exporting.onnx import sherpa
from halfstep.recipes.exporting.onnx.capability import OnnxExporter, with_blank_for_unwritten

_FEATURES = "features.onnx"
_PROGRAM = "ONNX Runtime"


class OnnxFormat(Format):
    """``model.onnx``, after ``features.onnx`` unless it takes the waveform itself."""

    capability: ClassVar[type[OnnxExporter]] = OnnxExporter
    library = "onnx"
    packages = ("onnx",)
    network_file = sherpa.MODEL
    sherpa_files: ClassVar[Sequence[tuple[str, str]]] = (("model", sherpa.MODEL),)
    """The arguments of sherpa-onnx's loader that take a graph, each with its file."""

    def __init__(self, loaded: OnnxExporter, source: Path) -> None:
        super().__init__(loaded, source)
        loaded.model.cpu()
        self._model = loaded.onnx_model()
        self._sherpa = None
        if isinstance(loaded, CtcRecogniser):
            self._sherpa = sherpa.SherpaFiles(loaded, self._model, source, dict(self.sherpa_files))

    @property
    def sample_rate(self) -> int:
        """The rate that the graphs take."""
        return self._model.sample_rate

    def write(self, folder: Path) -> None:
        """Write the graphs, and what turns a recogniser's classes into text."""
        from halfstep.recipes.exporting.onnx import graph

        metadata = {"sample_rate": str(self.sample_rate)}
        if self._model.features:
            graph.write(self._model.features, folder / _FEATURES, metadata)
        if self._sherpa:
            self._sherpa.write(folder)
            metadata |= self._sherpa.metadata()
        graph.write(self._model.network, folder / self.network_file, metadata)

    def usage(self, folder: Path) -> list[Usage]:
        """Give the lines for ONNX Runtime, and for sherpa-onnx if that can run the model."""
        lines = [
            "import onnxruntime, soundfile, soxr",
            f"samples, rate = soundfile.read({AUDIO!r}, dtype='float32', always_2d=True)",
            f"samples = soxr.resample(samples.mean(1), rate, {self.sample_rate})",
            "inputs = {'samples': samples[None]}",
        ]
        session = "onnxruntime.InferenceSession({}).run(None, inputs)".format
        if self._model.features:
            lines.append(f"features, lengths = {session(literal(folder / _FEATURES))}")
            lines.append("inputs = {'features': features, 'lengths': lengths}")
        run = session(literal(folder / self.network_file))
        if self._sherpa is None:
            return [Usage(_PROGRAM, [*lines, f"[embeddings] = {run}", "print(embeddings[0])"])]
        lines.append(f"{self._model.network.gives}, frames = {run}")
        lines += self._greedy_decoding_lines(folder)
        return [Usage(_PROGRAM, lines), *self._sherpa.usage(folder)]

    def notes(self) -> list[str]:
        """Say where sherpa-onnx falls short of the model."""
        return self._sherpa.notes if self._sherpa else []

    def consumers(self, folder: Path) -> list[Consumer]:
        """Give ONNX Runtime, whose numbers are compared, and sherpa-onnx, whose texts are."""
        runtime = Consumer(
            name=_PROGRAM,
            run=partial(self._run, folder),
            reference=self._own_output,
            how_to_install=how_to_install("onnxruntime", "onnxruntime"),
        )
        return [runtime, *(self._sherpa.consumers(folder) if self._sherpa else [])]

    def _greedy_decoding_lines(self, folder: Path) -> list[str]:
        tokens = literal(folder / sherpa.TOKENS)
        unit = "phones" if isinstance(self.loaded, PhoneRecogniser) else "text"
        return [
            f"tokens = [line.split()[0] for line in open({tokens}, encoding='utf-8')]",
            "best = log_probs[0].argmax(1).tolist()",
            "said = [tokens[now] for before, now in zip([None, *best], best) if now != before]",
            f"{unit} = ''.join(token for token in said if token != {sherpa.BLANK!r})",
            f"print({unit}.replace({sherpa.SPACE!a}, ' '))",
        ]

    def _own_output(self, samples: Floats) -> Floats:
        """Give the embedding, or each frame's probabilities."""
        if not isinstance(self.loaded, CtcRecogniser):
            embedding: Floats = self.loaded.embed(samples, self.sample_rate)
            return embedding
        [emission] = self.loaded.emissions([self.loaded.unlabelled_clip(samples)])
        log_probs = torch.from_numpy(emission.log_probs)
        return with_blank_for_unwritten(log_probs, self.loaded).exp().numpy()

    def _run(self, folder: Path, clips: Sequence[Floats]) -> list[Floats]:
        """Give what ``_own_output`` does, from the export."""
        outputs = self._run_networks(folder, clips)
        if self._sherpa is None:
            return list(outputs[0])
        return [np.exp(log_probs[:frames]) for log_probs, frames in zip(*outputs, strict=True)]

    def _run_networks(self, folder: Path, clips: Sequence[Floats]) -> Any:
        """Run the clips as one padded batch."""
        lengths = np.array([len(clip) for clip in clips], np.int64)
        batch = np.stack([np.pad(clip, (0, lengths.max() - len(clip))) for clip in clips])
        inputs = {"samples": batch, "lengths": lengths}
        if self._model.features:
            features, lengths = open_session(folder / _FEATURES).run(None, inputs)
            inputs = {"features": features, "lengths": lengths}
        return open_session(folder / self.network_file).run(None, inputs)


def open_session(path: Path) -> Any:
    """Load a graph in ONNX Runtime, on the CPU."""
    from onnxruntime import InferenceSession

    return InferenceSession(str(path), providers=["CPUExecutionProvider"])
