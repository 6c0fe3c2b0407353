"""The fast paths and the transfers, against their plain twins."""

import copy
import json
import statistics
import warnings
from functools import partial

import numpy as np
import torch
from common import in_turn
from gpu_rig import Rig, Skipped, gradient, stepper_of
from synthesis import first_tacotron, sentences
from torch import nn

from halfstep import Options, Stepper
from halfstep.data.features.augment import Augment
from halfstep.models import conformer
from halfstep.models.tacotron.tacotron2 import Tacotron2
from halfstep.models.wavernn import generation
from halfstep.models.wavernn.model import WaveRnn, WaveRnnConfig
from halfstep.ops import ctc, mmi
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.recipes import registry
from halfstep.recipes.conformer.clips import Clip, collate
from halfstep.recipes.tacotron import recipe as tacotron
from halfstep.recipes.tacotron.presets import PRESETS
from halfstep.runtime import fast_paths
from halfstep.runtime.checked import Checked
from halfstep.runtime.cuda import graphs, transfer


def _synthesizers() -> dict[str, nn.Module]:
    sizes = {name: PRESETS[name]["small"].shape for name in PRESETS}
    two, one = Tacotron2(sizes["tacotron2"], 66, 80), first_tacotron(sizes["tacotron"])
    return {"tacotron2": two, "tacotron": one}


def _within(errors: dict[str, float], limit: float):
    listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    return all(error < limit for error in errors.values()), f"gradient errors: {listed}"


def _least(error, *shape: int) -> float:
    """Over three batches of one shape. A fault shows in all of them. But now and then rounding
    turns the sign of one term of the L1 loss, which moves a small batch's gradient by 2e-3."""
    return min(error(sentences(*shape)) for _ in range(3))


def decoder_loops_equal_the_cpus_plain_path(rig: Rig):
    def error(model, batch) -> float:
        found = []
        for device, model.plain in (("cpu", True), (rig.device, False)):
            with without_dropout(model):
                found.append(gradient(model.to(device), tacotron.loss, batch))
        return relative_error(*found)

    models = _synthesizers().items()
    return _within({name: _least(partial(error, model), 3, 40) for name, model in models}, 1e-3)


def decoder_graphs_equal_the_loops(rig: Rig):
    """With dropout, on a shape that grows the arena, and on one that has been recorded before."""
    errors, shapes = {}, ((3, 120, 20), (11, 70, 45), (3, 90, 17), (10, 200, 40))
    for name, model in _synthesizers().items():
        of = partial(gradient, model.to(rig.device), tacotron.loss)
        batches = (sentences(*shape) for shape in shapes)
        errors[name] = max(relative_error(of(b, graphs.GRAPHS.name), of(b)) for b in batches)
    return _within(errors, 1e-3)


def ctc_graphs_equal_pytorchs_kernel(rig: Rig):
    def loss(model, batch):
        x, labels = batch
        frames, counts = ([y.shape[1] - row for row in range(len(y))] for y in batch)
        return ctc.ctc_losses(model(x).log_softmax(2), frames, labels, counts).mean()

    errors, model = {}, nn.Linear(16, 40).to(rig.device)
    for time in (50, 250):
        batch = torch.randn(8, time, 16), torch.randint(1, 40, (8, time // 4))
        found = (gradient(model, loss, batch, *on) for on in ([ctc.GRAPHED.name], []))
        errors[f"{time} frames"] = relative_error(*found)
    return _within(errors, 2e-3)


def the_conformers_paths_equal_its_plain_code(rig: Rig):
    recipe = registry.build("conformer-mmi", Options(data=(rig.corpus(),), device=rig.device))
    [batch], errors = recipe.data.load([np.arange(5)], 0, 0), {}
    with without_dropout(recipe.model):
        of = partial(gradient, recipe.model, recipe.loss, batch)
        for path in (conformer.FUSED, mmi.GRAPHED):
            errors[path.name] = relative_error(of(path.name), of())
    return _within(errors, 2e-3)


def generation_takes_its_graphs(rig: Rig):
    rig.needs_a_gpu()
    model, mels = WaveRnn(WaveRnnConfig(), 80).to(rig.device), torch.rand(160, 80).to(rig.device)
    looping = copy.deepcopy(model.eval())
    generation._checks[looping] = Checked(graphs.GRAPHS, 0, is_on=False)
    jobs = {
        name: partial(generation.generate, network, mels, 2200, 550, torch.Generator())
        for name, network in (("graphs", model), ("the loop", looping))
    }
    seconds = {name: statistics.median(t) for name, t in in_turn(jobs, 3, rig.device).items()}
    listed = ", ".join(f"{name} {took:.2f} s" for name, took in seconds.items())
    return bool(generation._checks[model].is_on), f"2 s of audio: {listed}"


def a_rejected_capture_leaves_the_gpu_usable(rig: Rig):
    rig.needs_a_gpu()

    def doubled(x, waits):
        return {"y": x * (x.new_full((), 2).item() if waits else 2)}

    x = torch.ones(graphs.CHUNK, 4, device=rig.device)
    try:
        graphs.scan(doubled, {"waits": True}, {}, {"x": x})
        return False, "CUDA recorded a graph that waits for the device"
    except RuntimeError:
        pass
    torch.cuda.empty_cache()
    kept = nn.functional.dropout(x.new_ones(10_000)).count_nonzero().item()
    again = graphs.scan(doubled, {"waits": False}, {}, {"x": x})["y"].mean().item()
    return 4500 < kept < 5500 and again == 2, f"dropout kept {kept} of 10,000; 2 x 1 gave {again}"


def batches_arrive_whole_while_the_device_is_busy(rig: Rig):
    size = 4096 if rig.is_gpu else 64
    busy, sums = torch.randn(size, size, device=rig.place), []
    for number in range(60):
        batch = transfer.send_batch(torch.full((size, 256), number), rig.place)
        torch.mm(busy, busy)  # so that the batch is read long after the host has freed it
        sums.append((batch != number).sum())
    wrong = sum(count.item() > 0 for count in sums)
    return not wrong, f"{wrong} of {len(sums)} batches differ"


def augmentation_on_the_device_equals_the_loaders(rig: Rig):
    clips = [np.random.normal(size=(frames, 80)).astype(np.float32) for frames in (900, 40, 310)]
    draws = [(x, Augment().draw(x.shape)) for x in clips]
    wanted = collate([Clip("", changes.apply(x), [1], 1) for x, changes in draws]).features
    batch = collate([Clip("", x, [1], 1, changes) for x, changes in draws])
    gap = (transfer.send_batch(batch, rig.place).augmented.cpu() - wanted).abs().max().item()
    return gap < 1e-5, f"largest difference {gap:.1e}"


def a_step_waits_once_in_each_recipe(rig: Rig):
    """With all graphs on, by PyTorch's own count."""
    rig.needs_a_gpu()
    waits = {}
    for name in registry.BUILT_IN:
        try:
            recipe, batches = rig.recipe(name, "tiny")
        except ModuleNotFoundError:
            continue
        stepper = stepper_of(recipe, "fp32")
        stepper._run.state.paths = [graphs.GRAPHS.name, ctc.GRAPHED.name]
        stepper.step(*batches)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            stepper.step(*batches)
            torch.cuda.set_sync_debug_mode("default")
        waits[name] = sum("called a synchronizing" in str(warning.message) for warning in caught)
    return set(waits.values()) == {1}, ", ".join(f"{name} {n}" for name, n in waits.items())


def copied_recurrent_weights_bring_no_warning(rig: Rig):
    model = copy.deepcopy(nn.LSTM(8, 8, 2).to(rig.device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for precision in ("fp32", "fp16"):
            stepper = Stepper(model, optimizer, lambda m, x: m(x)[0].square().mean(), precision)
            stepper.step(torch.randn(5, 3, 8))
    count = sum("contiguous chunk" in str(warning.message) for warning in caught)
    return not count, f"{count} warnings"


def compilation_agrees(rig: Rig, name: str):
    """As at the start of a long run. Being slower is no failure."""
    rig.needs_a_gpu()
    recipe, _ = rig.recipe(name)
    with stepper_of(recipe, "auto", run_dir=(run := rig.folder / f"compiled-{name}")) as stepper:
        batches = stepper.batches(recipe.data, batch_seconds=200, steps=10**7)
        for _ in range(8):
            stepper.step(*next(batches))
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    if not (said := [e["message"] for e in events if fast_paths.COMPILED.name in e["message"]]):
        raise Skipped("the model offers none")
    return said[-1].startswith("Using") or "times as fast" in said[-1], said[-1]


CHECKS = [
    decoder_loops_equal_the_cpus_plain_path,
    decoder_graphs_equal_the_loops,
    ctc_graphs_equal_pytorchs_kernel,
    the_conformers_paths_equal_its_plain_code,
    generation_takes_its_graphs,
    a_rejected_capture_leaves_the_gpu_usable,
    batches_arrive_whole_while_the_device_is_busy,
    augmentation_on_the_device_equals_the_loaders,
    a_step_waits_once_in_each_recipe,
    copied_recurrent_weights_bring_no_warning,
]
