"""That a Conformer's blocks compile once for all the shapes of a corpus."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from functorch.compile import aot_module_simplified, make_boxed_func

from halfstep.models.conformer import FUSED, Block, Conformer
from halfstep.models.subsampling import input_length
from halfstep.ops.packing import Packing
from halfstep.recipes.conformer.presets import PRESETS
from halfstep.runtime import fast_paths


@pytest.mark.slow
def test_one_graph_each_way_serves_every_block_and_shape(monkeypatch):
    graphs = []

    def record(graph, _inputs):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    backend = partial(aot_module_simplified, fw_compiler=record)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(Block, "forward", fast_paths.compilable(Block.forward.__wrapped__))
    model = Conformer(replace(PRESETS["tiny"].config, dropout=0.0), classes=5)

    def gradients(features, packing):
        log_probs, _ = model(features, packing)
        return torch.autograd.grad(log_probs.square().mean(), list(model.parameters()))

    for rows, longest in zip(range(14, 2, -1), range(18, 90, 6), strict=True):
        packing = Packing.fixed([longest - row for row in range(rows)])
        features = torch.randn(packing.batch, input_length(packing.time), model.config.bands)
        expected = gradients(features, packing)
        with fast_paths.enabled(frozenset({fast_paths.COMPILED.name, FUSED.name})):
            torch.testing.assert_close(gradients(features, packing), expected, atol=1e-4, rtol=1e-3)

    assert len(graphs) == 2
    # Inductor would fix the length for this operator, which the recording above does not.
    assert not any("convolution_backward" in graph.code for graph in graphs)
