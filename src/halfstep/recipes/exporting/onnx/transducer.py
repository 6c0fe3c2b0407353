"""The ONNX export of a transducer: the three graphs of icefall's, which sherpa-onnx loads."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.models.transducer import BLANK, Decoder
from halfstep.recipes.capabilities import Floats
from halfstep.recipes.exporting.format import literal
from halfstep.recipes.exporting.onnx import sherpa
from halfstep.recipes.exporting.onnx.capability import TransducerExporter
from halfstep.recipes.exporting.onnx.format import OnnxFormat, open_session

_ENCODER = "encoder.onnx"
_DECODER = "decoder.onnx"
_JOINER = "joiner.onnx"
_EXAMPLE_ROWS = 2


class _Predictor(nn.Module):
    """Maps ``(batch, context)`` to ``(batch, width)``. sherpa-onnx starts its contexts with -1."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.predictor = decoder.predictor

    def forward(self, contexts: Tensor) -> Tensor:
        predicted: Tensor = self.predictor(contexts.clamp(min=BLANK))
        return predicted


class _Joiner(nn.Module):
    """Maps two ``(batch, width)`` to ``(batch, classes)`` logits."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        return self.decoder.joiner.logits(encoded, predicted)


class OnnxTransducerFormat(OnnxFormat):
    """``features.onnx``, then ``encoder.onnx``, and for each frame the decoder and the joiner."""

    capability = TransducerExporter
    network_file = _ENCODER
    sherpa_files = (("encoder", _ENCODER), ("decoder", _DECODER), ("joiner", _JOINER))

    def write(self, folder: Path) -> None:
        """Write the graphs and the tokens."""
        from halfstep.recipes.exporting.onnx import graph

        super().write(folder)
        decoder = self.loaded.decoder
        classes, width = decoder.head.weight.shape
        graph.write_for_rows(
            _Predictor(decoder),
            inputs={"contexts": torch.zeros(_EXAMPLE_ROWS, decoder.context, dtype=torch.long)},
            output="predicted",
            path=folder / _DECODER,
            metadata={"context_size": str(decoder.context), "vocab_size": str(classes)},
        )
        graph.write_for_rows(
            _Joiner(decoder),
            inputs={name: torch.zeros(_EXAMPLE_ROWS, width) for name in ("encoded", "predicted")},
            output="logits",
            path=folder / _JOINER,
            metadata={"joiner_dim": str(width)},
        )

    def _greedy_decoding_lines(self, folder: Path) -> list[str]:
        context = self.loaded.decoder.context
        tokens = literal(folder / sherpa.TOKENS)
        return [
            f"decoder = onnxruntime.InferenceSession({literal(folder / _DECODER)})",
            f"joiner = onnxruntime.InferenceSession({literal(folder / _JOINER)})",
            f"said = {[BLANK] * context}",
            "for frame in encoded[0]:",
            f"    [predicted] = decoder.run(None, {{'contexts': [said[-{context}:]]}})",
            "    [logits] = joiner.run(None, {'encoded': frame[None], 'predicted': predicted})",
            f"    if logits.argmax() != {BLANK}:",
            "        said.append(int(logits.argmax()))",
            f"tokens = [line.split()[0] for line in open({tokens}, encoding='utf-8')]",
            f"text = ''.join(tokens[label] for label in said[{context}:])",
            f"print(text.replace({sherpa.SPACE!a}, ' '))",
        ]

    def _own_output(self, samples: Floats) -> Floats:
        """Give each frame's probabilities after ``_contexts``."""
        decoder = self.loaded.decoder
        encoded = self.loaded.encode(samples)
        predicted = decoder.predictor(self._contexts(len(encoded)))
        probabilities: Floats = decoder.joiner.logits(encoded, predicted).softmax(1).numpy()
        return probabilities

    def _run(self, folder: Path, clips: Sequence[Floats]) -> list[Floats]:
        decoder = open_session(folder / _DECODER)
        joiner = open_session(folder / _JOINER)
        outputs = []
        for encoded, frames in zip(*self._run_networks(folder, clips), strict=True):
            [predicted] = decoder.run(None, {"contexts": self._contexts(frames).numpy()})
            [logits] = joiner.run(None, {"encoded": encoded[:frames], "predicted": predicted})
            outputs.append(torch.from_numpy(logits).softmax(1).numpy())
        return outputs

    def _contexts(self, frames: int) -> Tensor:
        """Give each frame an arbitrary context. A search's would part ways at every near tie."""
        decoder = self.loaded.decoder
        labels = np.arange(frames * decoder.context) % decoder.head.out_features
        return torch.from_numpy(labels).long().view(frames, decoder.context)
