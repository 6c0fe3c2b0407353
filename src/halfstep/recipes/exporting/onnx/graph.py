"""Making an ONNX file of a network, for a batch of recordings of any lengths.

The traced network knows one short recording. Two loops go around it: one over the batch, so that no
layer sees padding, and one over a recording's windows, so that attention's memory stays bounded.
"""

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from halfstep.recipes.exporting.onnx.capability import Network, Windows

_OPSET = 17
_IR_VERSION = 8
_PREFIX = "network/"
_PLACEHOLDER = "Network"
_ENDLESS = 2**40
_ONE_WINDOW = Windows(stride=_ENDLESS, size=_ENDLESS, context=0)
_LARGEST_FILE_BYTES = 1.9e9
"""A protocol buffer ends at 2 GB. More weights go into a second file."""

_LOOPS = """
<ir_version: {ir_version}, opset_import: ["" : {opset}]>
halfstep ({inputs}) => ({outputs})
<int64[1] zero = {{0}}, int64[1] one = {{1}}, bool always = {{1}}, int64[2] none = {{0, {width}}},
 int64[1] stride = {{{stride}}}, int64[1] size = {{{size}}}, int64[1] context = {{{context}}}>
{{
    rows = Shape<end = 1>({takes})
    longest = Shape<start = 1, end = 2>({takes})
    {find_lengths}
    whole_frames = Div(longest, stride)
    room = Add(whole_frames, one)
    frames_of_window = Div(size, stride)
    no_frames = ConstantOfShape(none)
    row_count = Squeeze(rows)
    padded, frame_counts = Loop(row_count, always) <body = each_row (int64 row, bool more_rows)
            => (bool rows_go_on, float[?, {width}] row_padded, int64 row_frames) {{
        rows_go_on = Identity(more_rows)
        row_input = Gather({takes}, row)
        row_length = Gather(row_lengths, row)
        length = Unsqueeze(row_length, zero)
        recording = Slice(row_input, zero, length)
        last_step = Sub(length, one)
        last_window = Div(last_step, size)
        windows = Add(last_window, one)
        window_count = Squeeze(windows)
        joined = Loop(window_count, always, no_frames) <body = each_window
                (int64 window, bool more_windows, float[?, {width}] so_far)
                => (bool windows_go_on, float[?, {width}] longer) {{
            windows_go_on = Identity(more_windows)
            start = Mul(window, size)
            end = Add(start, size)
            wanted_start = Sub(start, context)
            heard_start = Max(wanted_start, zero)
            heard_end = Add(end, context)
            heard = Slice(recording, heard_start, heard_end)
            answer = {placeholder}(heard)
            lead_in = Sub(start, heard_start)
            first_kept = Div(lead_in, stride)
            end_kept = Add(first_kept, frames_of_window)
            kept = Slice(answer, first_kept, end_kept)
            longer = Concat<axis = 0>(so_far, kept)
        }}>
        joined_frames = Shape<end = 1>(joined)
        row_frames = Squeeze(joined_frames)
        lacking = Sub(room, joined_frames)
        pads = Concat<axis = 0>(zero, zero, lacking, zero)
        row_padded = Pad(joined, pads)
    }}>
    {finish}
}}
"""
# sherpa-onnx gives a model of waveforms no lengths, and a model of features always.
_OPTIONAL_LENGTHS = """
    has_lengths = OptionalHasElement(lengths)
    row_lengths = If(has_lengths) <
        then_branch = given () => (int64[?] given_lengths) {
            given_lengths = OptionalGetElement(lengths)
        },
        else_branch = full () => (int64[?] full_lengths) {
            full_lengths = Expand(longest, rows)
        }>
"""
_FINISH_FRAMES = """
    frames = Identity(frame_counts)
    most_frames = ReduceMax(frame_counts)
    {gives} = Slice(padded, zero, most_frames, one)
"""


def write(network: Network, path: Path, metadata: Mapping[str, str]) -> None:
    """Trace a network, and write it with the loops around it."""
    traced = _traced(network, path.parent)
    model = onnx.parser.parse_model(_loops_for(network))
    _replace_placeholder(model.graph, traced)
    model.graph.initializer.extend(traced.initializer)
    model.producer_name = "halfstep"
    onnx.helper.set_model_props(model, dict(metadata))
    weight_bytes = sum(weight.nbytes for weight in network.module.parameters())
    is_large = weight_bytes > _LARGEST_FILE_BYTES
    onnx.save(model, path, save_as_external_data=is_large, location=f"{path.name}.data")


def write_for_rows(
    module: nn.Module,
    *,
    inputs: Mapping[str, Tensor],
    output: str,
    path: Path,
    metadata: Mapping[str, str],
) -> None:
    """Trace a module that treats each row of its inputs by itself, and so needs no loops."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=[output],
            dynamic_axes={name: {0: "batch"} for name in (*inputs, output)},
            opset_version=_OPSET,
            dynamo=False,
        )
    model = onnx.load(path)
    onnx.helper.set_model_props(model, dict(metadata))
    onnx.save(model, path)


def _traced(network: Network, folder: Path) -> onnx.GraphProto:
    """Give the network's graph, with a prefix on all of its names.

    The exporter of traces is the one that every torch that we allow has, and it takes seconds.
    """
    with tempfile.TemporaryDirectory(dir=folder) as work, warnings.catch_warnings(action="ignore"):
        path = Path(work, "traced.onnx")
        torch.onnx.export(
            network.module.eval(),
            (network.example,),
            str(path),
            input_names=["input"],
            output_names=["output"],
            dynamic_axes={"input": {0: "length"}, "output": {0: "frames"}},
            opset_version=_OPSET,
            dynamo=False,
        )
        graph = onnx.load(path).graph
    return onnx.compose.add_prefix_graph(graph, _PREFIX, inplace=True)


def _loops_for(network: Network) -> str:
    width = network.module(network.example).shape[1]
    if network.takes == "samples":
        inputs = "float[batch, time] samples, optional(int64[batch]) lengths"
        find_lengths = _OPTIONAL_LENGTHS
    else:
        inputs = f"float[batch, time, {network.example.shape[1]}] features, int64[batch] lengths"
        find_lengths = "row_lengths = Identity(lengths)"
    if network.windows:
        outputs = f"float[batch, most, {width}] {network.gives}, int64[batch] frames"
        finish = _FINISH_FRAMES.format(gives=network.gives)
    else:
        outputs = f"float[batch, {width}] {network.gives}"
        finish = f"{network.gives} = Squeeze(padded, one)"
    return _LOOPS.format(
        ir_version=_IR_VERSION,
        opset=_OPSET,
        inputs=inputs,
        outputs=outputs,
        takes=network.takes,
        width=width,
        find_lengths=find_lengths,
        placeholder=_PLACEHOLDER,
        finish=finish,
        **vars(network.windows or _ONE_WINDOW),
    )


def _replace_placeholder(graph: onnx.GraphProto, traced: onnx.GraphProto) -> None:
    """Put the traced nodes in the place of the placeholder, in whichever loop that is."""
    for place, node in enumerate(graph.node):
        if node.op_type == "Loop":
            _replace_placeholder(node.attribute[0].g, traced)
        elif node.op_type == _PLACEHOLDER:
            inward = onnx.helper.make_node("Identity", list(node.input), [traced.input[0].name])
            outward = onnx.helper.make_node("Identity", [traced.output[0].name], list(node.output))
            del graph.node[place]
            for offset, new in enumerate([inward, *traced.node, outward]):
                graph.node.insert(place + offset, new)
            return
