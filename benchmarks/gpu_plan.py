"""``make gpu-plan``: what a healthy bf16 step of each recipe asks of a GPU, counted without one.

The real engine trains each recipe at full size on a fake GPU that computes nothing, with every fast
path on but compilation. Each line of the output is a JSON object with the fields of ``StepPlan``.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import fake_gpu
import imaginary_data
import numpy as np
import torch
from fake_gpu import GPU, Counts, FakeGpu
from workloads import FINE_TUNING_RECIPES, all_fast_paths, build_recipe, recipe_stepper

from halfstep import Recipe, Stepper
from halfstep.data.batching.loader import Examples
from halfstep.data.batching.shaped_plan import DrawsLengths, ShapedExamples
from halfstep.models.vits import VitsConfig
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.vits.batches import numbers_of
from halfstep.recipes.whisper.features import SILENT_FRAMES
from halfstep.runtime import fast_paths, seeding, trees
from halfstep.runtime.cuda import transfer
from halfstep.runtime.cuda.fixed_shapes import FixedBatch
from halfstep.runtime.cuda.graph_inputs import signature
from halfstep.runtime.cuda.kernels import TRITON

SEED = 0
STEP_CLIP_SECONDS = 10
"""The counts are those of the planned step whose clips are about this long."""

_WARM_UP_STEPS = 4
"""Under layerdrop it takes a few until the optimizer has made its state for every layer."""
_LORA_RANK = 8
_WHISPER_FRAMES_PER_SECOND = 100
_WHISPER_TOKENS_PER_SECOND = 3.6
"""Its imaginary tokenizer has a token for each character."""


class Frames(NamedTuple):
    """A batch's frames of audio, as the model works on them."""

    real: int
    padded: int


def _packed_frames(packing: Any) -> Frames:
    return Frames(int(packing.lengths.sum()), packing.batch * packing.time)


@dataclass(frozen=True)
class Case:
    """A recipe at full size, with its default batch for a corpus."""

    recipe: str
    hours: float
    """Enough for an epoch to reach nearly all shapes."""
    frames: Callable[[Any, Any], Frames]
    """Reads them from a batch and from what ``fixed_shapes`` has made of it."""
    options: dict[str, object] = field(default_factory=dict)
    characters_per_second: float = imaginary_data.CHARACTERS_PER_SECOND


def _conformer_frames(_batch: Any, inputs: Any) -> Frames:
    return _packed_frames(inputs.lengths)


def _wav2vec2_frames(_batch: Any, inputs: Any) -> Frames:
    return _packed_frames(inputs.lengths.packing)


def _whisper_frames(batch: Any, inputs: Any) -> Frames:
    """The silence after each clip is part of the model's input, whatever the batch."""
    real = sum(round(seconds * _WHISPER_FRAMES_PER_SECOND) for seconds in batch.seconds)
    silent = SILENT_FRAMES * len(batch.seconds)
    return Frames(real + silent, len(inputs.audio.samples) * inputs.audio.frames)


def _parakeet_frames(batch: Any, inputs: Any) -> Frames:
    return Frames(
        int(batch.inputs["attention_mask"].sum()), inputs.inputs["attention_mask"].numel()
    )


def _tacotron_frames(batch: Any, inputs: Any) -> Frames:
    rows, frames, _ = inputs.mels.shape
    return Frames(sum(batch.lengths), rows * frames)


def _vits_frames(batch: Any, inputs: Any) -> Frames:
    return Frames(int(numbers_of(batch).frames.sum()), inputs.samples.numel() // VitsConfig().hop)


def _crop_frames(batch: Any, inputs: Any) -> Frames:
    """Crops are all equally long, so only whole rows are padding."""
    return Frames(len(next(trees.tensors(batch))), len(next(trees.tensors(inputs))))


_BASE = {"preset": "base"}
_ENGLISH = {"language": "en"}
CASES = {
    # Characters are the most labels that a clip can have.
    "conformer": Case("conformer", 20, _conformer_frames, _BASE | {"units": "chars"}),
    "conformer-mmi": Case("conformer-mmi", 20, _conformer_frames, _BASE),
    "conformer-rnnt": Case("conformer-rnnt", 20, _conformer_frames, _BASE | {"units": "chars"}),
    "wav2vec2": Case("wav2vec2", 5, _wav2vec2_frames),
    "wav2vec2 --lora": Case("wav2vec2", 5, _wav2vec2_frames, {"lora": _LORA_RANK}),
    "whisper": Case("whisper", 5, _whisper_frames, _ENGLISH, _WHISPER_TOKENS_PER_SECOND),
    "whisper --lora": Case(
        "whisper", 5, _whisper_frames, _ENGLISH | {"lora": _LORA_RANK}, _WHISPER_TOKENS_PER_SECOND
    ),
    "whisper --narrow": Case(
        "whisper", 5, _whisper_frames, _ENGLISH | {"narrow": True}, _WHISPER_TOKENS_PER_SECOND
    ),
    "pretrained": Case(
        "pretrained", 5, _parakeet_frames, _ENGLISH | {"lora": True}, _WHISPER_TOKENS_PER_SECOND
    ),
    "tacotron2": Case("tacotron2", 20, _tacotron_frames, _BASE),
    "tacotron": Case("tacotron", 20, _tacotron_frames, _BASE),
    "vits": Case("vits", 20, _vits_frames, _BASE),
    "wavernn": Case("wavernn", 0.2, _crop_frames, _BASE),
    "hifigan": Case("hifigan", 0.2, _crop_frames, _BASE),
    "speaker-encoder": Case("speaker-encoder", 5, _crop_frames, _BASE),
}


@dataclass
class StepPlan:
    """What one recipe asks of a GPU."""

    recipe: str
    host_calls: int
    """Operators, Triton kernels and graphs that the host launches in a step, with the update."""
    host_waits: int
    kernels: int
    """Operators and Triton kernels that the device runs. A library may make several of one."""
    graphs: int
    """Those recorded in an epoch of clips of 1 to 20 s: one for each shape and loss."""
    padding: float
    """The share of that epoch's frames that are padding, within batches or for fixed shapes."""
    kernels_tf32: int
    kernels_for_ctc: int | None = None
    """Forward and backward."""
    kernels_per_frame: float | None = None
    """What each further frame of a Tacotron's longest clip costs, forward and backward."""


@contextmanager
def full_size(case: Case) -> Iterator[tuple[FakeGpu, Recipe]]:
    """Build a recipe on a fake GPU that has no values."""
    with ExitStack() as stack:
        gpu = stack.enter_context(fake_gpu.installed(computes=False))
        gpu.dispatcher.made_up_values = _healthy_results
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The fake GPU's timings must not reach the cache that real runs read.
        stack.enter_context(mock.patch.dict(os.environ, HALFSTEP_CACHE=str(folder / "cache")))
        stack.enter_context(imaginary_data.corpus(case.hours, case.characters_per_second))
        options = dict(case.options)
        if case.recipe in FINE_TUNING_RECIPES:
            pretrained = imaginary_data.pretrained(case.recipe, folder)
            options["start_from"] = stack.enter_context(pretrained)
        yield gpu, build_recipe(case.recipe, data=(folder,), device="cuda", **options)


def _healthy_results(tensor: torch.Tensor) -> torch.Tensor:
    """Give each loss's results: a loss, a count, a divisor and a norm of 1, and no bad buffer."""
    values = torch.zeros_like(tensor)
    torch.atleast_1d(values)[..., :4] = 1
    return values


def stepper_with_paths(recipe: Recipe, precision: str, paths: Sequence[str]) -> Stepper:
    """Make a ``Stepper`` that takes these fast paths, and holds no timed trial."""
    stepper = recipe_stepper(recipe, precision, lr_factor=0.5, seed=SEED)
    stepper._run.state.paths = list(paths)
    stepper._transaction.tuner.has_reported_costs = True
    return stepper


def planned_examples(recipe: Recipe) -> Examples:
    """Give the recipe's examples as a new run on a GPU plans them."""
    if isinstance(recipe.data.dataset, DrawsLengths):
        return ShapedExamples.of(recipe.data)
    return recipe.data


def load_step(recipe: Recipe, clip_seconds: float) -> Any:
    """Load the planned step whose clips are about so long, in pinned memory as the loader does."""
    examples = planned_examples(recipe)
    plan = examples.plan(recipe.batch_seconds, SEED, epoch=0)
    steps = [plan[index] for index in range(len(plan))]
    nearest = min(steps, key=lambda step: abs(plan.seconds[step].max() - clip_seconds))
    [batch] = examples.load([nearest], SEED, epoch=0)
    return trees.map_tensors(torch.Tensor.pin_memory, batch)


def count_step(gpu: FakeGpu, recipe: Recipe, batch: Any, precision: str) -> Counts:
    """Count a healthy step whose graph has been recorded."""
    with stepper_with_paths(recipe, precision, all_fast_paths()) as stepper:
        for _ in range(_WARM_UP_STEPS):
            stepper.step(batch)
        captures = gpu.captures
        with gpu.counting() as counts:
            report = stepper.step(batch)
    if not report.applied or report.events or gpu.captures != captures:
        raise RuntimeError(f"The step was not a healthy replay: {report}")
    return counts


def fixed_inputs(recipe: Recipe, batch: Any) -> Any:
    """Give what the engine makes of a batch to choose its graph."""
    assert recipe.fixed_shapes, "the recipe has no fixed shapes"
    with fast_paths.enabled(frozenset(all_fast_paths())):
        fixed = recipe.fixed_shapes(recipe.model, transfer.send_batch(batch, GPU))
    return fixed.inputs if isinstance(fixed, FixedBatch) else fixed


def count_epoch(case: Case, recipe: Recipe) -> tuple[int, float]:
    """Count an epoch's graphs by the engine's own key, and its share of padding."""
    examples = planned_examples(recipe)
    plan = examples.plan(recipe.batch_seconds, SEED, epoch=0)
    signatures = set()
    frames = []
    for index in range(len(plan)):
        [batch] = examples.load([plan[index]], SEED, epoch=0)
        with seeding.seeded(index, GPU):
            inputs = fixed_inputs(recipe, batch)
        signatures.add(signature(inputs))
        frames.append(case.frames(batch, inputs))
    real, padded = np.sum(frames, axis=0)
    loss_count = len(recipe.loss) if isinstance(recipe.loss, Mapping) else 1
    return len(signatures) * loss_count, float(1 - real / padded)


def count_ctc(gpu: FakeGpu) -> int:
    """Count the kernels of CTC's forward and backward pass, on 48 clips of 10 s."""
    log_probs = torch.empty(48, 256, 500, device=GPU, requires_grad=True)
    labels = torch.empty(48, 150, dtype=torch.long, device=GPU)
    frames, label_counts = torch.empty(2, 48, dtype=torch.long, device=GPU)
    loss_grads = torch.empty(48, device=GPU)
    with fast_paths.enabled(frozenset({TRITON.name})), gpu.counting() as counts:
        ctc_losses(log_probs, frames, labels, label_counts).backward(loss_grads)
    return len(counts.kernels)


def count_frame(gpu: FakeGpu, case: Case, recipe: Recipe, batch: Any, kernels: int) -> float:
    """Compare the kernels of a batch with those of the shortest clips."""

    def padded_length(batch: Any) -> float:
        inputs = fixed_inputs(recipe, batch)
        return case.frames(batch, inputs).padded / len(inputs.mels)

    short = load_step(recipe, imaginary_data.SHORTEST_SECONDS)
    added_kernels = kernels - len(count_step(gpu, recipe, short, "bf16").kernels)
    return round(added_kernels / (padded_length(batch) - padded_length(short)), 1)


def measure(name: str, explain: bool = False) -> StepPlan:
    """Count all that one case asks of a GPU. ``explain`` lists the calls on standard error."""
    case = CASES[name]
    with full_size(case) as (gpu, recipe):
        batch = load_step(recipe, STEP_CLIP_SECONDS)
        in_bf16 = count_step(gpu, recipe, batch, "bf16")
        in_tf32 = count_step(gpu, recipe, batch, "tf32")
        if explain:
            _explain(name, in_bf16, in_tf32)
        graphs, padding = count_epoch(case, recipe)
        result = StepPlan(
            recipe=name,
            host_calls=len(in_bf16.host_calls),
            host_waits=len(in_bf16.waits),
            kernels=len(in_bf16.kernels),
            graphs=graphs,
            padding=round(padding, 3),
            kernels_tf32=len(in_tf32.kernels),
        )
        if case.recipe in ("conformer", "wav2vec2"):
            result.kernels_for_ctc = count_ctc(gpu)
        if case.recipe.startswith("tacotron"):
            result.kernels_per_frame = count_frame(gpu, case, recipe, batch, result.kernels)
    return result


def _explain(name: str, in_bf16: Counts, in_tf32: Counts) -> None:
    lists = {
        "host calls": Counter(in_bf16.host_calls),
        "waits": Counter(in_bf16.waits),
        "kernels": Counter(in_bf16.kernels),
        "kernels that tf32 lacks": Counter(in_bf16.kernels) - Counter(in_tf32.kernels),
    }
    for title, calls in lists.items():
        print(f"{name}: {calls.total()} {title}", file=sys.stderr)
        for call, count in calls.most_common():
            print(f"{count:8}  {call}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Print a line for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="only these, with their LoRA variants")
    parser.add_argument("--explain", action="store_true", help="list the calls, by function")
    options = parser.parse_args(arguments)
    known = sorted({case.recipe for case in CASES.values()})
    if not set(options.recipes) <= set(known):
        parser.error(f"the recipes are {', '.join(known)}")
    reason = fake_gpu.why_unavailable()
    if reason:
        sys.exit(f"Nothing was counted: {reason}.")

    for name, case in CASES.items():
        if case.recipe in (options.recipes or known):
            fields = asdict(measure(name, options.explain))
            present = {key: value for key, value in fields.items() if value is not None}
            print(json.dumps(present), flush=True)


if __name__ == "__main__":
    main()
