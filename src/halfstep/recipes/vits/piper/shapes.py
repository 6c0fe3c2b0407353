"""From a Piper model's named tensors to the config of a VITS, and to weights that fit it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep.checkpoint import weights
from halfstep.checkpoint.codec import Tensors
from halfstep.models.hifigan.generator import GeneratorConfig
from halfstep.models.vits import VitsConfig
from halfstep.recipes.importing import weight_norm
from halfstep.runtime.errors import UsageError


def kernel_shape(tensors: Tensors, module: str) -> torch.Size:
    """Give the shape of a convolution's kernel, with or without weight norm."""
    name = f"{module}.weight_v"
    return tensors[name if name in tensors else f"{module}.weight"].shape


def count(tensors: Tensors, modules: str) -> int:
    """Give the length of a list of modules, by the last of them that has tensors."""
    pattern = re.compile(rf"{re.escape(modules)}\.(\d{{1,3}})\.")
    matches = [pattern.match(name) for name in tensors]
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def dilated_convolutions(tensors: Tensors) -> list[list[str]]:
    """Name the dilated convolutions of each residual block in the decoder's first stage."""
    attribute = "convs1" if count(tensors, "dec.resblocks.0.convs1") else "convs"
    blocks = count(tensors, "dec.resblocks") // count(tensors, "dec.ups")
    lists = [f"dec.resblocks.{block}.{attribute}" for block in range(blocks)]
    return [[f"{name}.{index}" for index in range(count(tensors, name))] for name in lists]


def config_of(
    tensors: Tensors, factors: Sequence[int], dilations: Sequence[Sequence[int]]
) -> VitsConfig:
    """Work out a model's sizes. The decoder's factors and dilations show in no tensor's shape."""
    symbols, width = tensors["enc_p.emb.weight"].shape
    hidden, _, kernel = kernel_shape(tensors, "enc_p.encoder.ffn_layers.0.conv_1")
    _, distances, head_size = tensors["enc_p.encoder.attn_layers.0.emb_rel_k"].shape
    channels, latent, _ = kernel_shape(tensors, "dec.conv_pre")
    blocks = dilated_convolutions(tensors)
    stages = [f"dec.ups.{stage}" for stage in range(len(factors))]
    decoder = GeneratorConfig(
        channels=channels,
        factors=tuple(map(int, factors)),
        upsampling_kernels=tuple(kernel_shape(tensors, stage)[2] for stage in stages),
        block_type=1 if ".convs1." in blocks[0][0] else 2,
        block_kernels=tuple(kernel_shape(tensors, block[0])[2] for block in blocks),
        block_dilations=tuple(tuple(map(int, block)) for block in dilations),
    )
    optional: dict[str, Any] = {"posterior_width": width}
    if "emb_g.weight" in tensors:
        optional["speakers"], optional["speaker_width"] = tensors["emb_g.weight"].shape
    if "enc_q.pre.weight" in tensors:
        optional["spectrum_bins"] = kernel_shape(tensors, "enc_q.pre")[1]
        optional["posterior_layers"] = count(tensors, "enc_q.enc.in_layers")
    # In both flows, each coupling is followed by a flip, which has no tensors.
    return VitsConfig(
        symbols=symbols,
        latent=latent,
        width=width,
        hidden=hidden,
        heads=width // head_size,
        layers=count(tensors, "enc_p.encoder.attn_layers"),
        kernel=kernel,
        window=distances // 2,
        duration_width=kernel_shape(tensors, "dp.pre")[0],
        duration_flows=count(tensors, "dp.flows") // 2,
        flows=(count(tensors, "flow.flows") + 1) // 2,
        flow_layers=count(tensors, "flow.flows.0.enc.in_layers"),
        decoder=decoder,
        **optional,
    )


def fitted(
    path: Path, tensors: Tensors, model: nn.Module, may_lack: tuple[str, ...] = ()
) -> Tensors:
    """Give a model's weights from a file's, which must be finite, and fit it.

    Args:
        path: The file, for error messages.
        tensors: Its weights. Where weight norm has been folded in, it is taken out again.
        model: Only the shapes of its weights are used.
        may_lack: How the names start that the file need not have.
    """
    expected = weights.state_tensors(model)
    converted: Tensors = {}
    for name, tensor in tensors.items():
        tensor = tensor.float().clone(memory_format=torch.contiguous_format)
        if not tensor.isfinite().all():
            raise UsageError(f"{path} has NaN or infinite weights, in {name!r}. Take another.")
        if f"{name}_v" in expected and tensor.ndim == 3:
            converted |= weight_norm.split(name, tensor)
        else:
            converted[name] = tensor
    absent = {name: tensor for name, tensor in expected.items() if name.startswith(may_lack)}
    problem = weights.mismatch(model, absent | converted)
    if problem:
        raise UsageError(f"{path} is not a VITS as Piper trains them: {problem}.")
    return converted
