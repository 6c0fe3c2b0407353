"""Writing a VITS as the ONNX graph that Piper runs."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from halfstep.models.hifigan.layers import Convolution, Upsampling
from halfstep.models.vits import Vits

_OPSET = 15
"""That of Piper's own voices, which every build of it can run."""
_TRACED_SYMBOLS = 12


class _Speaking(Vits):
    """A VITS with Piper's inputs and output. Its weights keep their names in the graph."""

    def forward(
        self, ids: Tensor, lengths: Tensor, scales: Tensor, speaker_ids: Tensor | None = None
    ) -> Tensor:
        """Give ``(batch, 1, 1, samples)``."""
        if speaker_ids is None:
            speaker_ids = torch.zeros_like(lengths)
        latents = self.latents(
            ids,
            lengths,
            speaker_ids,
            noise_scale=scales[0],
            length_scale=scales[1],
            duration_noise=scales[2],
        )
        samples: Tensor = self.dec(latents.z, self.speaker_vectors(speaker_ids))
        return samples[:, None, None]


def write(model: Vits, path: Path) -> None:
    """Trace a copy of the model, for any number of symbols."""
    speaking = _Speaking(model.config).eval()
    speaking.load_state_dict(model.state_dict())
    _fold_weight_norm(speaking)
    inputs = {
        "input": torch.zeros(1, _TRACED_SYMBOLS, dtype=torch.long),
        "input_lengths": torch.tensor([_TRACED_SYMBOLS]),
        "scales": torch.tensor([0.0, 1.0, 0.0]),
    }
    axes = {
        "input": {0: "batch_size", 1: "phonemes"},
        "input_lengths": {0: "batch_size"},
        "output": {0: "batch_size", 3: "time"},
    }
    if model.config.speakers > 1:
        inputs["sid"] = torch.tensor([0])
        axes["sid"] = {0: "batch_size"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            speaking,
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes=axes,
            opset_version=_OPSET,
            do_constant_folding=False,  # which would take the weights' names
            dynamo=False,
        )


def _fold_weight_norm(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Convolution | Upsampling) and module.norm == "weight":
            module.weight = nn.Parameter(module.kernel().detach())
            module.norm = "none"
            del module.weight_g, module.weight_v
