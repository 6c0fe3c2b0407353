"""What a step asks of the host: how often it waits for the device, and how much it launches."""

from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
import torch
from checkpoints import save_ctc, save_whisper
from models.test_recurrent import synthesizer, vocoder
from stand_in import DEVICE, Watch

from halfstep import Options, Stepper
from halfstep.data.features.augment import Augment
from halfstep.models import conformer
from halfstep.models.wavernn import generation
from halfstep.ops import ctc, mmi, packing
from halfstep.ops.recurrent import steps
from halfstep.recipes import registry
from halfstep.recipes.conformer.clips import Clip, collate
from halfstep.runtime import checked, fast_paths, trees
from halfstep.runtime.cuda import graphs
from halfstep.runtime.timers import PhaseTimer

ALL = frozenset({graphs.GRAPHS.name, ctc.GRAPHED.name, mmi.GRAPHED.name})

LAUNCHES = {
    "conformer": 1200,
    "conformer-mmi": 2150,
    "wav2vec2": 950,
    "whisper": 1000,
    "tacotron2": 1550,
    "tacotron": 2300,
    "wavernn": 570,
    "speaker-encoder": 460,
}
"""For two micro-batches and the update, with about a fifth to spare."""
SOURCES = {"wav2vec2": save_ctc, "whisper": lambda folder: save_whisper(folder, 3)}


@pytest.fixture
def gpu(monkeypatch):
    stand_in.install(monkeypatch)
    yield
    graphs.release()


WAITS = {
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


@pytest.mark.parametrize("name", WAITS)
def test_the_stand_in_notices_a_wait(name):
    with Watch() as watch, suppress(NotImplementedError, RuntimeError):
        WAITS[name](torch.ones(3, device=DEVICE))
    assert len(watch.waits) == 1


def test_the_stand_in_notices_a_tensor_left_on_the_host():
    with Watch() as watch, suppress(RuntimeError):
        torch.ones(3).to(DEVICE, non_blocking=True) + torch.ones(3)
    assert len(watch.strays) == 1 and not watch.waits


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_a_healthy_step_waits_once_and_keeps_to_its_budget(name, voices, tmp_path, monkeypatch):
    start = (
        {"start_from": SOURCES[name](tmp_path / name)} if name in SOURCES else {"preset": "tiny"}
    )
    recipe = registry.build(name, Options(data=(voices,), device="cpu", **start))
    batches = recipe.data.load([np.arange(2), np.arange(2, 5)], 0, 0)
    stand_in.install(monkeypatch)
    names = {parameter: key for key, parameter in recipe.model.named_parameters()}
    moved = dict(recipe.model.to(DEVICE).named_parameters(remove_duplicate=False))
    for group in recipe.optimizer.param_groups:
        assert group["fused"]
        group["params"] = [moved[names[parameter]] for parameter in group["params"]]
    stepper = Stepper(recipe.model, recipe.optimizer, recipe.loss, "fp32", None, recipe.clip_norm)
    stepper._run.state.paths = sorted(ALL)
    for _ in range(2):  # the first also records the graphs
        with Watch() as watch:
            report = stepper.step(*batches)
        assert report.applied and not report.events
        assert watch.waits == ["_to_copy in _read"] and not watch.strays
    assert watch.launches <= LAUNCHES[name]


@pytest.mark.parametrize("name", ["tacotron2", "tacotron"])
def test_a_decoder_in_graphs_launches_under_5_operators_a_step(gpu, name):
    def launches(chunks):
        model, inputs = synthesizer(name, lengths=(3 * chunks * graphs.CHUNK, 9, 7))
        model, inputs = model.to(DEVICE), trees.map_tensors(lambda x: x.to(DEVICE), inputs)
        with fast_paths.taking(ALL), Watch() as watch:
            model(*inputs).mels.sum().backward()
        return watch.launches

    launches(1)
    assert 0 < (launches(5) - launches(1)) / (4 * graphs.CHUNK) < 5


def test_generation_in_graphs_launches_under_2_operators_a_sample_and_never_waits(gpu, monkeypatch):
    model = vocoder("mol").eval().to(DEVICE)
    monkeypatch.setattr(fast_paths, "TRIED_ON", {DEVICE.type})
    monkeypatch.setitem(generation._checks, model, checked.Checked(graphs.GRAPHS, 0, is_on=True))

    def watched(frames):
        mels = torch.ones(frames, 7, dtype=torch.float64, device=DEVICE)
        with Watch() as watch:
            generation.generate(model, mels, 10_000, 12, torch.Generator())
        assert not watch.strays
        return watch

    _, short, long = watched(16), watched(16), watched(48)
    assert short.waits == long.waits and 0 < (long.launches - short.launches) / (32 * 12) < 2


def test_the_timer_leaves_unfinished_work_for_the_next_step(monkeypatch):
    timer, marks, reached = PhaseTimer(torch.device("cuda")), iter(range(9)), 1

    def mark():
        at = next(marks)
        elapsed = lambda end: 1000 * (end.at - at)  # noqa: E731
        return SimpleNamespace(at=at, query=lambda: at <= reached, elapsed_time=elapsed)

    monkeypatch.setattr(timer, "_mark", mark)
    for phase in ("forward", "update"):
        with timer.device(phase):
            pass
    first, reached = timer.collect(wait=False), 3
    second = timer.collect(wait=False)
    assert [(part["forward"], part["update"]) for part in (first, second)] == [(1, 0), (0, 1)]


def test_a_gpus_strips_come_in_few_sizes_and_their_size_changes_no_result(monkeypatch):
    def size(frames):
        packed = torch.ones(frames, 1, device=DEVICE)
        return len(steps.Steps([frames], DEVICE).to_strip(packed))

    assert len({size(frames) for frames in range(8200, 16_300, 100)}) == 4
    model, inputs = synthesizer("tacotron", torch.float64)
    found = []
    for multiple in (1, 512):
        monkeypatch.setattr(steps, "_STRIP_MULTIPLE", multiple)
        torch.manual_seed(0)
        found.append(model(*inputs).mels)
    torch.testing.assert_close(*found)


def test_the_conformer_is_the_same_with_rounded_lengths_and_fused_attention(monkeypatch):
    shape = conformer.ConformerConfig(20, 4, 16, 2, 2, 32, 7, dropout=0)
    model, features = conformer.Conformer(shape, 5).double(), torch.randn(3, 90, 20).double()

    def gradients():
        log_probs, _ = model(features, [90, 41, 7])
        total = log_probs.square().sum()
        return log_probs.shape[1], torch.autograd.grad(total, list(model.parameters()))

    time, wanted = gradients()
    monkeypatch.setattr(packing, "_ROUNDED_ON", {"cpu"})
    with fast_paths.taking(frozenset({conformer.FUSED.name})):
        longer, found = gradients()
    assert (time, longer) == (21, 32)
    torch.testing.assert_close(found, wanted)


def test_augmenting_a_batch_on_the_device_is_augmenting_each_clip_in_the_loader():
    features = [np.random.default_rng(n).normal(size=(n, 20)).astype("f") for n in (300, 4, 90, 1)]
    np.random.seed(0)
    in_loader = collate([Clip("", Augment().draw(x.shape, 3).apply(x), [1], 1.0) for x in features])
    np.random.seed(0)
    put_off = collate([Clip("", x, [1], 1.0, Augment().draw(x.shape, 3)) for x in features])
    assert put_off.lengths == in_loader.lengths != list(map(len, features))
    torch.testing.assert_close(put_off.augmented, in_loader.augmented)
    torch.testing.assert_close(trees.take_rows(put_off, [2]).augmented, in_loader.features[2:3])
    with Watch() as watch:
        assert trees.map_tensors(
            lambda x: x.to(DEVICE, non_blocking=True), put_off
        ).augmented.is_meta
    assert not watch.waits and not watch.strays
