"""What the benchmarks and the GPU tests train: built-in recipes, and models with random batches."""

import sys
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import nn

from halfstep import Loss, Options, Recipe, Stepper
from halfstep.models.conformer import Conformer, ConformerConfig
from halfstep.models.tacotron.tacotron1 import Tacotron, TacotronConfig
from halfstep.recipes import building, registry
from halfstep.recipes.tacotron.clips import Batch as TacotronBatch
from halfstep.runtime import fast_paths

RECIPE_NAMES = tuple(registry.BUILT_IN)
FINE_TUNING_RECIPES = ("wav2vec2", "whisper", "pretrained")
"""These start from a pretrained model, and so have no presets."""

BASE_CONFORMER = ConformerConfig()
CONFORMER_CLASSES = 87
CONFORMER_CLIP_NORM = 2.0
AN4_CLIP_SECONDS = 2.7
"""The mean length of a clip in AN4."""

BANDS = 80
FRAMES_PER_SECOND = 100
TACOTRON_SYMBOLS = 66
_FRAMES_PER_LABEL = 20


def build_recipe(name: str, **options: object) -> Recipe:
    """Build a built-in recipe. The keywords are fields of ``halfstep.Options``."""
    return building.build(name, Options(**options))


def recipe_stepper(recipe: Recipe, precision: str, lr_factor: float, **options: object) -> Stepper:
    """Make a ``Stepper`` for a recipe, with a constant factor on its peak learning rate."""
    return Stepper(
        recipe.model,
        recipe.optimizer,
        recipe.loss,
        precision=precision,
        scheduler=lambda _step: lr_factor,
        clip_norm=recipe.clip_norm,
        split=recipe.split,
        fixed_shapes=recipe.fixed_shapes,
        **options,
    )


def all_fast_paths() -> list[str]:
    """Name the fast paths of the modules that are imported, but for compilation."""
    modules = [module for name, module in sys.modules.items() if name.startswith("halfstep.")]
    values = [value for module in modules for value in vars(module).values()]
    names = {value.name for value in values if isinstance(value, fast_paths.FastPath)}
    return sorted(names - {fast_paths.COMPILED.name})


def conformer_and_optimizer(
    config: ConformerConfig = BASE_CONFORMER, device: str = "cpu"
) -> tuple[Conformer, torch.optim.AdamW]:
    """Make a Conformer, with the same weights on every call, and a fused AdamW for it."""
    torch.manual_seed(0)
    model = Conformer(config, CONFORMER_CLASSES).to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def conformer_batch(clips: int, seconds: float = AN4_CLIP_SECONDS) -> dict:
    """Draw ``features (clips, frames, bands)`` and ``labels (clips, units)``, with ``lengths``."""
    frames = round(FRAMES_PER_SECOND * seconds)
    return {
        "features": torch.randn(clips, frames, BANDS),
        "lengths": [frames - clip % 8 for clip in range(clips)],
        "labels": torch.randint(1, CONFORMER_CLASSES, (clips, frames // _FRAMES_PER_LABEL)),
    }


def ctc_loss(model: nn.Module, batch: dict) -> Loss:
    """Compute the loss of a ``conformer_batch`` with PyTorch's own CTC."""
    log_probs, frames = model(batch["features"], batch["lengths"])
    labels = batch["labels"]
    device = log_probs.device
    if torch.are_deterministic_algorithms_enabled():  # CUDA has no deterministic CTC
        log_probs = log_probs.cpu()
        labels = labels.cpu()
    label_lengths = [labels.shape[1]] * len(labels)
    total = F.ctc_loss(log_probs.transpose(0, 1), labels, frames, label_lengths, reduction="sum")
    return Loss(total.to(device), sum(label_lengths))


def bare_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: dict,
    autocast: AbstractContextManager | None = None,
) -> None:
    """Train a Conformer for one step in plain PyTorch, as the baseline for the engine's cost."""
    optimizer.zero_grad()
    with autocast or nullcontext():
        total, count = ctc_loss(model, batch)
    (total / count).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), CONFORMER_CLIP_NORM, foreach=True)
    optimizer.step()


def tacotron1(config: TacotronConfig, reference: bool = False) -> Tacotron:
    """Make a Tacotron 1 with a reduction factor of 2, optimised or as the reference."""
    model = Tacotron(config, TACOTRON_SYMBOLS, BANDS)
    model.use_reference = reference
    model.set_r(2)
    return model


def tacotron_batch(
    clips: int, frames: int = 240, symbols: int = 45, speaker_width: int = 0
) -> TacotronBatch:
    """Draw sentences for either Tacotron. By default they last about 3 s, as in LJ Speech."""
    text = torch.randint(1, 60, (clips, symbols))
    mels = torch.randn(clips, frames, BANDS)
    speakers = torch.randn(clips, speaker_width) if speaker_width else None
    return TacotronBatch(
        text=text,
        text_lengths=[symbols] * clips,
        mels=mels,
        lengths=[frames - 2 * (clip % 16) for clip in range(clips)],
        speakers=speakers,
        ids=[""] * clips,
        seconds=[3.0] * clips,
    )
