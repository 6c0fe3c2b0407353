"""The teacher: the model that a run started from, frozen."""

import copy
from dataclasses import replace

import safetensors.torch
import torch
from torch import Tensor, nn

from halfstep.models.whisper import Draws, Whisper
from halfstep.recipes.common.hugging_face import HfModel
from halfstep.recipes.whisper.keeping import store
from halfstep.recipes.whisper.recogniser import WhisperRecogniser
from halfstep.runtime import placement
from halfstep.runtime.autocast import autocast_dtype


class Teacher:
    """The starting model. It is no part of the trained model, nor of its checkpoints."""

    def __init__(self, model: Whisper) -> None:
        self.model = model.requires_grad_(False).eval()
        self._own_type = type(model.proj_out.weight)
        self._half_weights: dict[torch.dtype, dict[str, Tensor]] = {}

    @torch.no_grad()
    def outputs(
        self, mels: Tensor, tokens: Tensor, scored: Tensor, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        """Give the logits and the encoder's output, for its student's sample of the silence."""
        if self.model.model.decoder.layer_norm.weight.device != mels.device:  # it has waited
            self.model.to(mels.device)
        config = self.model.config
        draws = replace(
            draws,
            encoder_layers=(True,) * config.encoder_layers,
            decoder_layers=(True,) * config.decoder_layers,
        )
        dtype = autocast_dtype(mels.device)
        weights = self._weights_in(dtype) if dtype and mels.is_cuda else {}
        arguments = (mels, tokens, scored, draws, True)
        logits, memory = torch.func.functional_call(self.model, weights, arguments)
        return logits, memory

    def _weights_in(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Cast the layers' weights once, where autocast would launch a kernel for each use."""
        if dtype not in self._half_weights:
            self._half_weights[dtype] = {
                name: weight.to(dtype)
                for prefix, layer in self.model.model.named_modules(prefix="model")
                if isinstance(layer, nn.Linear)
                for name, weight in layer.named_parameters(prefix)
                if type(weight) is self._own_type  # not one that the student has sharded
            }
        return self._half_weights[dtype]


def build_with_model(
    recogniser: WhisperRecogniser, folder: store.TeacherFolder, device: str | None
) -> Teacher:
    """Build the recogniser's model, and give its teacher. A new run stores that in ``folder``.

    Weights that are not trained are shared, so with LoRA the teacher takes no memory.
    """
    hf_model = recogniser.hf_model
    placement.place(hf_model, device)
    stored = folder.read(store.WEIGHTS)
    if stored is None:
        folder.add(store.WEIGHTS, weights_file(hf_model))
    else:
        load_weights(hf_model, stored)  # the engine later loads the checkpoint over them

    _freeze(hf_model)
    if recogniser.lora_rank:
        hf_model.requires_grad_(False)
    model = Whisper(hf_model, recogniser.sinks)
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    teacher = Teacher(copy.deepcopy(model, shared))
    recogniser.build_model(device)
    return teacher


def _freeze(hf_model: HfModel) -> None:
    """Freeze the parts whose training loses more on other speech than it gains on the data."""
    encoder = hf_model.model.encoder
    lower_layers = encoder.layers[: len(encoder.layers) // 2]
    # The tokens' embeddings are also the output layer, where Adam would push all unseen words down.
    for part in (encoder.conv1, encoder.conv2, *lower_layers, hf_model.model.decoder.embed_tokens):
        part.requires_grad_(False)
    encoder.embed_positions.requires_grad_(False)


def weights_file(model: nn.Module) -> bytes:
    """Serialise the weights, in fp16 where that loses nothing, as it does not of OpenAI's."""
    tensors = {}
    for name, parameter in model.named_parameters():
        weight = parameter.detach().cpu().contiguous()
        half = weight.half()
        tensors[name] = half if torch.equal(half.float(), weight) else weight
    return safetensors.torch.save(tensors)


@torch.no_grad()
def load_weights(model: nn.Module, content: bytes) -> None:
    """Invert ``weights_file``."""
    tensors = safetensors.torch.load(content)
    for name, parameter in model.named_parameters():
        parameter.copy_(tensors[name])
