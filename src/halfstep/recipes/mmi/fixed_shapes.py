"""A batch with its numerator graphs in fixed shapes, so that its pass can be one CUDA graph."""

from dataclasses import dataclass

from torch import nn

from halfstep.ops.mmi import Graphs
from halfstep.recipes.conformer import fixed_shapes as conformer
from halfstep.recipes.mmi.clips import Batch
from halfstep.runtime.cuda.fixed_shapes import pad_to
from halfstep.runtime.cuda.shapes import fixed_count

# These sizes hold nearly all batches. The kernels spend no time on what is padding.
_NODES_PER_FRAME = 1.25
_SPARE_NODES = 16
_USUAL_ARCS = 7
"""For a word with six pronunciations and a silence."""


@dataclass(frozen=True)
class PaddedBatch(conformer.PaddedBatch):
    """The Conformer's padded batch, with an empty graph for each filler row."""

    graphs: Graphs


def fixed_shapes(model: nn.Module, batch: Batch) -> PaddedBatch:
    """Pad a batch as the Conformer does, and its graphs to a size that follows from its frames."""
    padded = conformer.fixed_shapes(model, batch)
    rows = padded.lengths.batch
    _, directions, arcs, nodes = batch.graphs.neighbours.shape
    arcs = fixed_count(arcs, _USUAL_ARCS)
    nodes = fixed_count(nodes, usual=int(_NODES_PER_FRAME * padded.lengths.time) + _SPARE_NODES)
    graphs = Graphs(
        phones=pad_to(batch.graphs.phones, rows, nodes),
        neighbours=pad_to(batch.graphs.neighbours, rows, directions, arcs, nodes, value=-1),
    )
    return PaddedBatch(**vars(padded), graphs=graphs)
