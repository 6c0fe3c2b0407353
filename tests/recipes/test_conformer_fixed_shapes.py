"""The Conformer's batches in fixed shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from fake_gpu import GPU
from support import needs_triton

from halfstep import Stepper
from halfstep.data.features.augment import Augment
from halfstep.engine.autotune import path_agreement
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.models.conformer import FUSED, Conformer
from halfstep.ops.packing import Packing
from halfstep.precision.formats import Numerics
from halfstep.recipes.conformer.clips import Clip, collate
from halfstep.recipes.conformer.fixed_shapes import fixed_shapes
from halfstep.recipes.conformer.presets import PRESETS
from halfstep.recipes.conformer.recipe import loss
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda import kernels
from halfstep.runtime.cuda.capture import Recorder
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES
from halfstep.runtime.cuda.graphs import GRAPHS

CONFIG = replace(PRESETS["tiny"].config, dropout=0.0)


def batch_of(lengths, augments):
    clips = []
    for frames in lengths:
        features = np.random.normal(size=(frames, CONFIG.bands)).astype(np.float32)
        labels = [1 + index % 4 for index in range(frames // 20)]
        changes = Augment().draw(features.shape, 7) if augments else None
        clips.append(Clip("", features, labels, seconds=1.0, changes=changes))
    return collate(clips)


@pytest.mark.parametrize("paths", [set(), {FUSED.name}])
@pytest.mark.parametrize("augments", [False, True])
def test_padding_changes_neither_the_loss_nor_the_gradient(augments, paths):
    np.random.seed(0)
    model = Conformer(CONFIG, classes=5)
    batch = batch_of([86, 7, *range(20, 50, 2)], augments)
    padded = fixed_shapes(model, batch)
    assert 0 in padded.lengths.lengths
    assert padded.lengths.is_filler.any()

    def loss_and_gradients(inputs):
        total, count = loss(model, inputs)
        return total, int(count), torch.autograd.grad(total / count, list(model.parameters()))

    expected = loss_and_gradients(batch)
    with fast_paths.enabled(frozenset(paths)):
        torch.testing.assert_close(loss_and_gradients(padded), expected, atol=1e-4, rtol=1e-4)


def test_the_packing_decides_every_shape():
    np.random.seed(0)
    shapes = set()
    for _ in range(20):
        padded = fixed_shapes(None, batch_of(np.random.randint(380, 420, 8), augments=True))
        packing_sizes = (padded.lengths.time, padded.lengths.frames)
        shapes.add((packing_sizes, *(tensor.shape for tensor in trees.tensors(padded))))
    assert len(shapes) == len({packing_sizes for packing_sizes, *_ in shapes}) < 6


def test_only_a_batch_with_much_padding_has_a_size_of_its_own():
    assert Packing.fixed([96] * 8).frames == Packing.fixed([96, *[75] * 7]).frames == 8 * 96
    assert Packing.fixed([96, *[30] * 7]).frames == 4 * 96


@needs_triton
@pytest.mark.slow
def test_a_graph_replays_another_batch_as_the_eager_pass_runs_it(fake_gpu):
    np.random.seed(0)
    model = Conformer(replace(CONFIG, layers=1, heads=1, dropout=0.1), classes=5).to(GPU)
    first, second = (
        trees.map_tensors(lambda x: x.to(GPU), fixed_shapes(model, batch_of(lengths, False)))
        for lengths in ([34, 27], [30, 33])
    )
    results = {}

    def run(inputs):
        with fast_paths.enabled(kernels.KERNEL_PATHS), Numerics("fp16").forward(GPU):
            total, _ = loss(model, inputs)
        results["gradients"] = torch.autograd.grad(total, list(model.parameters()))

    torch.manual_seed(1)
    run(second)
    expected = [gradient.cpu() for gradient in results["gradients"]]
    replay = Recorder(GPU).record(lambda: run(first))
    for recorded, new in zip(trees.tensors(first), trees.tensors(second), strict=True):
        recorded.copy_(new)
    torch.manual_seed(1)
    replay()
    torch.testing.assert_close([gradient.cpu() for gradient in results["gradients"]], expected)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "kernel"),
    [
        (kernels.FUSED_LAYERS, "packing_kernels.gather_rows"),
        (kernels.TRITON_ATTENTION, "relative_attention_kernels.attention_forward"),
    ],
)
def test_a_broken_optional_kernel_costs_only_its_own_path(fake_gpu, monkeypatch, path, kernel):
    monkeypatch.setattr(kernels, "unavailable_reason", lambda _: None)
    monkeypatch.setattr(f"halfstep.ops.{kernel}", None)
    np.random.seed(0)
    model = Conformer(replace(CONFIG, layers=1, heads=1), classes=5).to(GPU)
    runner = Runner(model, torch.optim.SGD(model.parameters()), loss, fixed_shapes=fixed_shapes)
    micro_batch = MicroBatch(batch_of([20], augments=False), (0,))
    config = PassConfig(Numerics("tf32"))
    with runner.transaction(0):
        paths = set(path_agreement.runnable(runner, [micro_batch], config, banned=()))
    assert path.name not in paths
    assert paths >= {GRAPHS.name, *kernels.KERNEL_PATHS} - {path.name}


@pytest.fixture
def stepper_without_triton(fake_gpu, monkeypatch):
    monkeypatch.setattr(kernels, "unavailable_reason", lambda _: "Triton is not installed")
    monkeypatch.setattr(kernels, "launch", None)
    np.random.seed(0)
    model = Conformer(replace(CONFIG, layers=1), classes=5).to(GPU)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return Stepper(model, optimizer, loss, "fp32", fixed_shapes=fixed_shapes, seed=0)


@pytest.mark.slow
def test_one_line_says_what_goes_with_triton(stepper_without_triton, capsys):
    assert stepper_without_triton.step(batch_of([34, 27], augments=False)).applied
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if "Triton" in line or "graphs" in line] == [
        "Going on without Triton kernels and CUDA graphs: Triton is not installed."
    ]


@pytest.mark.slow
def test_fixed_shapes_train_without_triton(stepper_without_triton):
    stepper_without_triton._run.state.paths = [FIXED_SHAPES.name, FUSED.name]
    batch = batch_of([34, 27], augments=False)
    reports = [stepper_without_triton.step(batch) for _ in range(3)]
    assert reports[-1].loss < reports[0].loss
    assert FIXED_SHAPES.name in stepper_without_triton._run.state.paths
