"""Naming the tensors of an ONNX voice.

Most keep the names that they had in PyTorch. The exporter has folded the others into constants
with made-up names, and those are known by their place in the graph. No node's name is used.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.checkpoint.codec import Tensors
from halfstep.models.vits import VitsConfig
from halfstep.recipes.importing import weight_norm
from halfstep.recipes.vits.piper import shapes
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system import extras

_PACKAGES = "onnx onnxruntime"
_MODULES = ("enc_p.", "dp.", "flow.", "dec.", "emb_g.")
_EMBEDDING_OF_INPUT = {"input": "enc_p.emb.weight", "sid": "emb_g.weight"}
_AFFINE = "dp.flows.0"
_QUANTISED = {"ConvInteger", "QLinearConv", "DequantizeLinear"}


class NamedWeights(NamedTuple):
    """What an ONNX voice holds."""

    config: VitsConfig
    tensors: Tensors
    from_the_graph: int
    """How many of them had lost their names."""


class _Graph:
    """An ONNX graph's nodes and constant tensors."""

    def __init__(self, graph: Any) -> None:
        from onnx import numpy_helper

        self.nodes = list(graph.node)
        self.inputs = {value.name for value in graph.input}
        self.producers = {output: node for node in self.nodes for output in node.output}
        stored = {tensor.name: tensor for tensor in graph.initializer}
        # A tensor that equals another is stored once, and gets its own name from a copy.
        for node in self.nodes:
            if node.op_type == "Identity" and node.input[0] in stored:
                stored[node.output[0]] = stored[node.input[0]]
        self.constants = {
            name: torch.from_numpy(numpy_helper.to_array(tensor).copy())
            for name, tensor in stored.items()
        }

    def of_type(self, *types: str) -> list[Any]:
        return [node for node in self.nodes if node.op_type in types]


def read(path: Path) -> NamedWeights:
    """Read an ONNX voice's tensors under their names, and work out its config."""
    onnx = extras.require("onnx", "Reading an ONNX voice", _PACKAGES)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:  # protobuf has kinds of its own
        raise UsageError(
            f"{path} is cut short or is no ONNX file ({first_line(error)}). Download it again."
        ) from None
    if not model.graph.node:
        raise UsageError(f"{path} is empty or cut short. Download it again.")
    if any(tensor.external_data for tensor in model.graph.initializer):
        raise UsageError(f"{path} keeps its weights in other files, as no Piper voice does.")
    if any(node.op_type in _QUANTISED for node in model.graph.node):
        raise UsageError(f"{path} is quantised. Give the voice that it was made from.")
    try:
        return _name(_Graph(model.graph))
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise UsageError(
            f"{path} is not a VITS as Piper exports them, or its graph was rewritten ({error!r})."
        ) from None


def _name(graph: _Graph) -> NamedWeights:
    constants = graph.constants.items()
    kept = {
        weight_norm.classic_name(name): own for name, own in constants if name.startswith(_MODULES)
    }
    convolutions = _convolutions(graph)
    found = _embeddings(graph) | {f"{_AFFINE}.logs": _log_scale(graph)}
    for module, node in convolutions.items():
        if node.input[1] in graph.constants:
            found[f"{module}.weight"] = graph.constants[node.input[1]]
    tensors = found | kept

    stages = [convolutions[f"dec.ups.{stage}"] for stage in range(shapes.count(kept, "dec.ups"))]
    factors = [_attribute(stage, "strides") for stage in stages]
    dilations = [
        [_attribute(convolutions[module], "dilations") for module in block]
        for block in shapes.dilated_convolutions(tensors)
    ]
    config = shapes.config_of(tensors, factors, dilations)
    return NamedWeights(config, tensors, len(tensors) - len(kept))


def _convolutions(graph: _Graph) -> dict[str, Any]:
    """Give each convolution's node by the name of its module, which its bias has kept."""
    nodes = {}
    for node in graph.of_type("Conv", "ConvTranspose"):
        bias = node.input[2] if len(node.input) > 2 else ""
        if bias.startswith(_MODULES):
            nodes[bias.removesuffix(".bias")] = node
    return nodes


def _embeddings(graph: _Graph) -> Tensors:
    """Give the tables that the graph's inputs are looked up in."""
    tables = {}
    for node in graph.of_type("Gather"):
        table, index = node.input
        if table in graph.constants and index in graph.inputs and index in _EMBEDDING_OF_INPUT:
            tables[_EMBEDDING_OF_INPUT[index]] = graph.constants[table]
    return tables


def _log_scale(graph: _Graph) -> Tensor:
    """Give ``logs``, from where the duration predictor computes ``(x - m) * exp(-logs)``."""
    if f"{_AFFINE}.logs" in graph.constants:
        return graph.constants[f"{_AFFINE}.logs"]
    [shift] = [node for node in graph.of_type("Sub") if f"{_AFFINE}.m" in node.input]
    [product] = [node for node in graph.of_type("Mul") if shift.output[0] in node.input]
    [factor] = set(product.input) - {shift.output[0]}
    if factor in graph.constants:
        return -graph.constants[factor].log()
    return -graph.constants[graph.producers[factor].input[0]]


def _attribute(node: Any, name: str) -> int:
    """Give a one-dimensional convolution's stride or dilation."""
    values = [attribute.ints[0] for attribute in node.attribute if attribute.name == name]
    return int(values[0]) if values else 1
