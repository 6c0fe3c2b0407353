"""What a step asks of the host: how often it waits for the device, and how much it launches."""

import itertools
from contextlib import suppress
from dataclasses import dataclass

import meta_gpu
import numpy as np
import pytest
import torch
from checkpoints import save_ctc, save_whisper
from meta_gpu import DEVICE, HostWatch
from models.tiny_models import synthesizer, vocoder
from support import needs_triton
from workloads import RECIPE_NAMES, build_recipe

from halfstep import Stepper
from halfstep.data.features.augment import Augment
from halfstep.models import conformer
from halfstep.models.wavernn import generation
from halfstep.ops import ctc, packing
from halfstep.ops.recurrent import steps
from halfstep.recipes.conformer.clips import Clip, collate
from halfstep.runtime import checked, fast_paths, trees
from halfstep.runtime.cuda import graphs, kernels
from halfstep.runtime.timers import PhaseTimer

ALL_GRAPHS = frozenset({graphs.GRAPHS.name, *kernels.KERNEL_PATHS})

LAUNCH_BUDGETS = {
    "conformer": 1200,
    "conformer-mmi": 2150,
    "wav2vec2": 950,
    "whisper": 1000,
    "tacotron2": 5200,
    "tacotron": 7200,
    "wavernn": 570,
    "speaker-encoder": 460,
}
"""For two micro-batches and the update without a whole-pass graph, with about a fifth to spare."""

WAYS_TO_WAIT = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "condition": lambda x: bool(x[0]),
    "blocking copy": lambda x: torch.ones(3).to(DEVICE),
    "blocking copy into": lambda x: x.copy_(torch.ones(3)),
    "literal": lambda x: torch.tensor([1.0], device=DEVICE),
    "host's indices": lambda x: x[torch.tensor([0, 1])],
    "mask": lambda x: x[x > 0],
    "PyTorch's CTC": lambda x: ctc.ctc_losses(x.expand(1, 4, 3), [4], x[None, :1].long(), [1]),
}


@pytest.fixture
def on_meta_gpu(monkeypatch):
    meta_gpu.install(monkeypatch)
    yield
    graphs.release()


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_the_watch_notices_a_wait(way):
    with HostWatch() as watch, suppress(NotImplementedError, RuntimeError):
        WAYS_TO_WAIT[way](torch.ones(3, device=DEVICE))
    assert len(watch.waits) == 1


def test_the_watch_notices_a_tensor_left_on_the_host():
    with HostWatch() as watch, suppress(RuntimeError):
        torch.ones(3).to(DEVICE, non_blocking=True) + torch.ones(3)
    assert len(watch.device_mixups) == 1
    assert not watch.waits


def tiny_recipe(name, corpus, folder):
    """Build a recipe on the CPU, at its ``tiny`` preset or from a tiny pretrained model."""
    if name == "wav2vec2":
        options = {"start_from": save_ctc(folder)}
    elif name == "whisper":
        options = {"start_from": save_whisper(folder, seconds=3)}
    else:
        options = {"preset": "tiny"}
    return build_recipe(name, data=(corpus,), device="cpu", **options)


def move_to_meta_gpu(recipe):
    """Move the model, and point the optimizer at the new parameters that the move makes."""
    names = {parameter: name for name, parameter in recipe.model.named_parameters()}
    moved = dict(recipe.model.to(DEVICE).named_parameters(remove_duplicate=False))
    for group in recipe.optimizer.param_groups:
        group["params"] = [moved[names[parameter]] for parameter in group["params"]]


@pytest.mark.parametrize("name", RECIPE_NAMES)
@needs_triton
def test_a_healthy_step_waits_once_and_keeps_to_its_budget(name, voices, tmp_path, monkeypatch):
    recipe = tiny_recipe(name, voices, tmp_path / name)
    assert all(group["fused"] for group in recipe.optimizer.param_groups)
    micro_batches = recipe.data.load([np.arange(2), np.arange(2, 5)], seed=0, epoch=0)
    meta_gpu.install(monkeypatch)
    move_to_meta_gpu(recipe)
    stepper = Stepper(
        recipe.model, recipe.optimizer, recipe.loss, "fp32", clip_norm=recipe.clip_norm
    )
    stepper._run.state.paths = sorted(ALL_GRAPHS)

    for _ in range(2):  # the first step also records the graphs
        with HostWatch() as watch:
            report = stepper.step(*micro_batches)
        assert report.applied
        assert not report.events
        assert watch.waits == ["_to_copy in wait"]
        assert not watch.device_mixups
    assert watch.launches <= LAUNCH_BUDGETS[name]


def test_generation_in_graphs_launches_under_2_operators_a_sample_and_never_waits(
    on_meta_gpu, monkeypatch
):
    samples_per_frame = 12
    model = vocoder("mol").eval().to(DEVICE)
    monkeypatch.setattr(fast_paths, "TRIED_ON", {DEVICE.type})
    already_accepted = checked.CheckedFastPath(graphs.GRAPHS, tolerance=0, is_on=True)
    monkeypatch.setitem(generation._checks, model, already_accepted)

    def watch_generation(frames):
        mels = torch.ones(frames, 7, dtype=torch.float64, device=DEVICE)
        with HostWatch() as watch:
            generation.generate(model, mels, target=10_000, overlap=12, generator=torch.Generator())
        assert not watch.device_mixups
        return watch

    watch_generation(frames=16)  # which records the graph
    short = watch_generation(frames=16)
    long = watch_generation(frames=48)
    added_samples = (48 - 16) * samples_per_frame
    assert long.waits == short.waits
    assert 0 < (long.launches - short.launches) / added_samples < 2


def test_the_timer_leaves_unfinished_work_for_the_next_step(monkeypatch):
    @dataclass
    class Event:
        """A CUDA event that the device passes at a whole second."""

        second: int

        def query(self):
            return self.second <= device_clock

        def elapsed_time(self, end):
            return 1000 * (end.second - self.second)

    timer = PhaseTimer(torch.device("cuda"))
    seconds = itertools.count()
    monkeypatch.setattr(timer, "_mark", lambda: Event(next(seconds)))
    with timer.device("forward"):  # from second 0 to 1
        pass
    with timer.device("update"):  # from second 2 to 3
        pass

    device_clock = 1
    first = timer.collect(wait=False)
    assert (first["forward"], first["update"]) == (1, 0)
    device_clock = 3
    second = timer.collect(wait=False)
    assert (second["forward"], second["update"]) == (0, 1)


def test_a_gpus_strips_come_in_four_sizes_an_octave():
    def strip_size(frames):
        packed = torch.ones(frames, 1, device=DEVICE)
        return len(steps.PackedSteps([frames], DEVICE).to_strip(packed))

    assert len({strip_size(frames) for frames in range(8200, 16_300, 100)}) == 4


def test_a_strips_size_changes_no_result(monkeypatch):
    model, inputs = synthesizer("tacotron", torch.float64)

    def mels_with(strip_multiple):
        monkeypatch.setattr(steps, "_STRIP_MULTIPLE", strip_multiple)
        torch.manual_seed(0)
        return model(*inputs).mels

    torch.testing.assert_close(mels_with(strip_multiple=1), mels_with(strip_multiple=512))


def test_the_conformer_is_the_same_with_rounded_lengths_and_fused_attention(monkeypatch):
    config = conformer.ConformerConfig(
        bands=20, front_channels=4, width=16, layers=2, heads=2, hidden=32, kernel=7, dropout=0
    )
    model = conformer.Conformer(config, 5).double()
    features = torch.randn(3, 90, config.bands).double()

    def frames_and_gradients():
        log_probs, _ = model(features, [90, 41, 7])
        gradients = torch.autograd.grad(log_probs.square().sum(), list(model.parameters()))
        return log_probs.shape[1], gradients

    frames, expected = frames_and_gradients()
    monkeypatch.setattr(packing, "_ROUNDED_ON", {"cpu"})
    with fast_paths.enabled(frozenset({conformer.FUSED.name})):
        rounded_frames, actual = frames_and_gradients()
    assert (frames, rounded_frames) == (21, 32)
    torch.testing.assert_close(actual, expected)


def test_augmenting_a_batch_on_the_device_is_augmenting_each_clip_in_the_loader():
    lengths = [300, 4, 90, 1]
    np.random.seed(0)
    augmented_clips = []
    clips_with_changes = []
    for frames in lengths:
        features = np.random.default_rng(frames).normal(size=(frames, 20)).astype(np.float32)
        changes = Augment().draw(features.shape, 3)
        augmented_clips.append(Clip("", changes.apply(features), labels=[1], seconds=1.0))
        clips_with_changes.append(Clip("", features, labels=[1], seconds=1.0, changes=changes))
    in_loader = collate(augmented_clips)
    deferred = collate(clips_with_changes)

    assert deferred.lengths == in_loader.lengths
    assert deferred.lengths != lengths
    torch.testing.assert_close(deferred.augmented, in_loader.augmented)
    torch.testing.assert_close(trees.take_rows(deferred, [2]).augmented, in_loader.features[2:3])

    with HostWatch() as watch:
        on_device = trees.map_tensors(lambda x: x.to(DEVICE, non_blocking=True), deferred)
        assert on_device.augmented.is_meta
    assert not watch.waits
    assert not watch.device_mixups
