"""The fast paths and the transfers on a GPU, against their reference implementations."""

import copy
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from gpu_rig import TINY_LR_FACTOR, fp32_gradient
from torch import nn
from workloads import (
    BANDS,
    RECIPE_NAMES,
    all_fast_paths,
    build_recipe,
    recipe_stepper,
)

from halfstep import Stepper
from halfstep.data.features.augment import Augment
from halfstep.models import conformer
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.recipes.conformer.clips import Clip, collate
from halfstep.runtime.cuda import capture, transfer


@pytest.fixture
def assert_errors_below(record_finding):
    """A function that records gradient errors by name, and asserts that all are below a limit."""

    def check(limit, errors):
        listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        record_finding(f"gradient errors: {listed}")
        assert all(error < limit for error in errors.values()), listed

    return check


def fast_path_error(path, model, loss_fn, batch):
    """Return how far the gradient with a fast path is from the gradient without it."""
    with_path = fp32_gradient(model, loss_fn, batch, path.name)
    without_path = fp32_gradient(model, loss_fn, batch)
    return relative_error(with_path, without_path)


def count_warnings(caught, text):
    """Count the warnings that contain a text."""
    return len([warning for warning in caught if text in str(warning.message)])


def test_the_conformers_paths_equal_its_reference(rig, assert_errors_below):
    recipe = build_recipe("conformer-mmi", data=(rig.corpus(),), device=rig.device_type)
    [batch] = recipe.data.load([np.arange(5)], seed=0, epoch=0)
    with without_dropout(recipe.model):
        errors = {
            path.name: fast_path_error(path, recipe.model, recipe.loss, batch)
            for path in (conformer.FUSED,)
        }
    assert_errors_below(2e-3, errors)


def test_a_rejected_capture_leaves_the_gpu_usable(cuda_rig, record_finding):
    x = torch.ones(4, device=cuda_rig.device)
    doubled = torch.zeros_like(x)
    recorder = capture.Recorder(cuda_rig.device)
    with pytest.raises(RuntimeError):  # CUDA cannot record a graph that waits for the device
        recorder.record(lambda: x.sum().item())
    recorder.release()

    torch.cuda.empty_cache()
    kept = nn.functional.dropout(x.new_ones(10_000)).count_nonzero().item()
    replay = recorder.capture(lambda: doubled.copy_(2 * x))
    replay()
    result = doubled.mean().item()
    record_finding(f"dropout kept {kept} of 10,000; 2 x 1 gave {result}")
    assert 4500 < kept < 5500
    assert result == 2


def test_batches_arrive_whole_while_the_device_is_busy(rig, record_finding):
    size = 4096 if rig.is_gpu else 64
    busy = torch.randn(size, size, device=rig.device)
    wrong_elements = []
    for number in range(60):
        batch = transfer.send_batch(torch.full((size, 256), number), rig.device)
        torch.mm(busy, busy)  # so that the batch is read long after the host has freed it
        wrong_elements.append((batch != number).sum())

    damaged = [number for number, count in enumerate(wrong_elements) if count.item() > 0]
    record_finding(f"{len(damaged)} of {len(wrong_elements)} batches differ")
    assert not damaged


def test_augmentation_on_the_device_equals_the_loaders(rig, record_finding):
    rng = np.random.default_rng(0)
    augmented_in_loader = []
    augmented_later = []
    for frames in (900, 40, 310):
        features = rng.normal(size=(frames, BANDS)).astype(np.float32)
        changes = Augment().draw(features.shape)
        augmented_in_loader.append(Clip("", changes.apply(features), labels=[1], seconds=1))
        augmented_later.append(Clip("", features, labels=[1], seconds=1, changes=changes))

    expected = collate(augmented_in_loader).features
    on_device = transfer.send_batch(collate(augmented_later), rig.device).augmented
    difference = (on_device.cpu() - expected).abs().max().item()
    record_finding(f"largest difference {difference:.1e}")
    assert difference < 1e-5


def count_waits(stepper, micro_batches):
    """Take a step, and return how often it made the host wait. PyTorch warns of all but events."""
    event = torch.cuda.Event
    counted = mock.patch.object(event, "synchronize", autospec=True, side_effect=event.synchronize)
    with warnings.catch_warnings(record=True) as caught, counted as wait:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            stepper.step(*micro_batches)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return wait.call_count + count_warnings(caught, "called a synchronizing")


def test_a_step_waits_once_in_each_recipe(cuda_rig, record_finding):
    waits = {}
    for name in RECIPE_NAMES:
        try:
            recipe = cuda_rig.recipe(name, preset="tiny")
            micro_batches = cuda_rig.longest_clips(name, recipe)
        except ModuleNotFoundError:  # an extra is not installed
            continue
        stepper = recipe_stepper(recipe, "fp32", TINY_LR_FACTOR)
        stepper._run.state.paths = all_fast_paths()
        stepper.step(*micro_batches)  # which records the graphs
        waits[name] = count_waits(stepper, micro_batches)

    record_finding(", ".join(f"{name} {count}" for name, count in waits.items()))
    assert set(waits.values()) == {1}


def test_copied_recurrent_weights_bring_no_warning(rig, record_finding):
    def loss_fn(model, x):
        output, _ = model(x)
        return output.square().mean()

    # A copy's weights are no longer in the one block of memory that cuDNN wants.
    model = copy.deepcopy(nn.LSTM(8, 8, num_layers=2).to(rig.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for precision in ("fp32", "fp16"):
            Stepper(model, optimizer, loss_fn, precision).step(torch.randn(5, 3, 8))

    count = count_warnings(caught, "contiguous chunk")
    record_finding(f"{count} warnings")
    assert count == 0
