"""What spares the host work on a GPU, beside a step's graph, which ``test_gpu_plan.py`` counts."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from fake_gpu import GPU
from models.tiny_models import synthesizer, vocoder

from halfstep.data.features.augment import Augment
from halfstep.models import conformer
from halfstep.models.wavernn import generation
from halfstep.ops import packing
from halfstep.ops.recurrent import steps
from halfstep.recipes.conformer.clips import Clip, collate
from halfstep.runtime import checked, fast_paths, trees
from halfstep.runtime.cuda import graphs, transfer
from halfstep.runtime.timers import PhaseTimer


def test_generation_in_graphs_launches_under_2_operators_a_sample_and_never_waits(
    fake_gpu, monkeypatch
):
    samples_per_frame = 12
    model = vocoder("mol").float().eval().to(GPU)
    already_accepted = checked.CheckedFastPath(graphs.GRAPHS, tolerance=0, is_on=True)
    monkeypatch.setitem(generation._checks, model, already_accepted)

    def count_generation(frames):
        mels = torch.ones(frames, 7, device=GPU)
        with fake_gpu.counting() as counts:
            generation.generate(model, mels, target=10_000, overlap=12, generator=torch.Generator())
        return counts

    count_generation(frames=4)  # which records the graph
    short = count_generation(frames=4)
    long = count_generation(frames=20)
    added_samples = (20 - 4) * samples_per_frame
    assert long.waits == short.waits
    assert 0 < (len(long.host_calls) - len(short.host_calls)) / added_samples < 2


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
        packed = torch.ones(frames, 1, device="meta")
        return len(steps.PackedSteps([frames], packed.device).to_strip(packed))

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


def test_augmenting_a_batch_on_the_device_is_augmenting_each_clip_in_the_loader(fake_gpu):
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

    with fake_gpu.counting() as counts:
        on_device = transfer.send_batch(deferred, GPU).augmented
    assert not counts.waits
    torch.testing.assert_close(on_device.cpu(), in_loader.augmented)
